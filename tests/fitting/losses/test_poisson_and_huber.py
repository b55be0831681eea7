"""Fits under the Poisson and Huber losses, and their validation, scoring and saving."""

import numpy as np
import pytest
import pyttb
import scipy

import polyad
from tests.support.generators import make_noisy_cp, mask_random_entries


def make_count_problem(seed, shape=(20, 16, 12), rank=3, mean=1.0):
    """Return (X, true_model): Poisson counts from a CP model whose entries average `mean`."""
    rng = np.random.default_rng(seed)
    true_model = polyad.CPModel(None, [rng.gamma(0.5, size=(size, rank)) for size in shape])
    true_model = polyad.CPModel(
        np.full(rank, mean / true_model.to_tensor().mean()), true_model.factors
    )
    return rng.poisson(true_model.to_tensor()).astype(float), true_model


def compute_poisson_deviance(X, model, weights=1):
    return 2 * np.nansum(weights * scipy.special.kl_div(X, model.to_tensor()))


def make_outlier_problem(seed, shape=(24, 20, 16), rank=3, field="real", is_one_sided=False):
    """Return (clean, corrupted, is_outlier, true_model), with 5% outliers of 30 deviations."""
    clean, true_model = make_noisy_cp(shape, rank, 25, seed, field=field)
    rng = np.random.default_rng(seed)
    is_outlier = rng.random(shape) < 0.05
    signs = 1 if is_one_sided else rng.choice([-1, 1], shape)
    corrupted = clean + is_outlier * 30 * clean.std() * signs
    return clean, corrupted, is_outlier, true_model


def compute_model_distance(fit, true_model):
    """Return the Frobenius distance between the tensors of two models."""
    return np.linalg.norm(fit.to_tensor() - true_model.to_tensor())


@pytest.fixture(scope="module", params=["poisson", "huber"])
def fitted_problem(request):
    """(X, fit, true_model) of rank 3 for each loss."""
    if request.param == "poisson":
        X, true_model = make_count_problem(2, (40, 16, 12), mean=3)
    else:
        _, X, _, true_model = make_outlier_problem(1, (40, 16, 12))
    return X, polyad.cp(X, 3, loss=request.param, tol=1e-9), true_model


@pytest.mark.parametrize("shape", [(30, 25), (20, 16, 12), (9, 8, 7, 6)])
@pytest.mark.parametrize("input_kind", ["dense", "sparse", "missing", "stored", "weights"])
def test_poisson_fit_is_stationary_point_of_deviance(input_kind, shape):
    X, true_model = make_count_problem(0, shape, 2)
    X = mask_random_entries(X, 0.3 * (input_kind in ("missing", "stored")))
    weights = 1
    data = X
    options = {}
    if input_kind == "sparse":
        data = scipy.sparse.coo_array(X)
    elif input_kind == "stored":
        data = scipy.sparse.coo_array((X[~np.isnan(X)], np.nonzero(~np.isnan(X))), X.shape)
        options = {"mask": "stored"}
    elif input_kind == "weights":
        options["entry_weights"] = weights = np.linspace(1, 7, shape[-1])
    fit = polyad.cp(data, 2, loss="poisson", tol=1e-10, **options)
    assert (fit.loss, fit.status) == ("poisson", "converged")
    assert fit.deviance == pytest.approx(compute_poisson_deviance(X, fit, weights))
    assert fit.deviance <= compute_poisson_deviance(X, true_model, weights)
    entry_gradients = np.nan_to_num(weights * (1 - X / np.maximum(fit.to_tensor(), 1e-300)))
    for mode, factor in enumerate(fit.factors):
        gradient = pyttb.tensor(entry_gradients).mttkrp(list(fit.factors), mode)
        assert factor.min() >= 0
        assert gradient.min() > -2e-3
        assert abs(gradient * factor).max() < 2e-3


def test_poisson_fit_is_no_worse_than_pyttb():
    X, _ = make_count_problem(1, (10, 9, 8))
    np.random.seed(0)  # noqa: NPY002 (pyttb draws from the global state)
    pyttb_model = pyttb.cp_apr(pyttb.tensor(X), 3, printitn=0, maxiters=100)[0]
    fit = polyad.cp(X, 3, loss="poisson")
    assert fit.deviance <= (1 + 1e-5) * 2 * scipy.special.kl_div(X, pyttb_model.double()).sum()


def test_poisson_fit_reaches_lowest_known_deviance_on_enron(data_directory):
    X = polyad.load(data_directory / "enron.tns")
    assert polyad.cp(X, 10, loss="poisson").deviance < 405_500


@pytest.mark.parametrize("missing_fraction", [0, 0.3, 0.9])
@pytest.mark.parametrize("field", ["real", "complex"])
def test_huber_fit_flags_outliers_and_matches_clean_fit(field, missing_fraction):
    clean, X, is_outlier, true_model = make_outlier_problem(0, (30, 28, 26), 2, field)
    clean = mask_random_entries(clean, missing_fraction)
    X = mask_random_entries(X, missing_fraction)
    fit = polyad.cp(X, 2, loss="huber")
    clean_distance = compute_model_distance(polyad.cp(clean, 2), true_model)
    assert fit.converged
    assert compute_model_distance(fit, true_model) < 1.2 * clean_distance
    assert (
        compute_model_distance(polyad.cp(clean, 2, loss="huber"), true_model) < 1.1 * clean_distance
    )
    is_flagged = np.zeros(X.shape, bool)
    is_flagged[fit.discounted] = True
    assert (is_flagged != (is_outlier & ~np.isnan(X))).sum() <= 3


def test_huber_fit_is_unbiased_by_one_sided_outliers():
    rng = np.random.default_rng(0)
    true_model = polyad.CPModel(None, [rng.random((40, 3)) for _ in range(3)])
    clean = polyad.add_noise(true_model.to_tensor(), 25, rng=1)
    X = clean + 30 * clean.std() * (rng.random(clean.shape) < 0.05)
    fit = polyad.cp(X, 3, loss="huber", constraints="nonnegative")
    assert compute_model_distance(fit, true_model) < 1.15 * compute_model_distance(
        polyad.cp(clean, 3), true_model
    )


def test_huber_fit_matches_scipy_least_squares():
    X, true_model = make_noisy_cp((7, 6, 5), 1, 20)
    X += 0.05 * X.std() * np.random.default_rng(0).standard_t(4, X.shape)
    fit = polyad.cp(X, 1, loss="huber", tol=1e-12)

    def compute_residuals(parameters):
        return (np.einsum("i,j,k->ijk", *np.split(parameters, [7, 13])) - X).ravel()

    start = np.concatenate(
        [true_model.factors[0] * true_model.weights, *true_model.factors[1:]]
    ).ravel()
    scipy_result = scipy.optimize.least_squares(
        compute_residuals, start, loss="huber", f_scale=1.345 * fit.scale
    )
    assert fit.deviance == pytest.approx(2 * scipy_result.cost, 1e-6)


def test_select_rank_uses_loss(fitted_problem):
    X, fit, _ = fitted_problem
    choice = polyad.select_rank(X, loss=fit.loss)
    assert (choice.rank, choice.fit.loss, choice.evidence[2].lower) == (3, fit.loss, None)


def test_transform_uses_loss_of_fit(fitted_problem):
    X, fit, _ = fitted_problem
    assert fit.transform(X) == pytest.approx(fit.scores(), abs=2e-3 * fit.scores().max())


def test_bootstrap_replicate_and_certify_use_loss_of_fit(fitted_problem):
    X, fit, true_model = fitted_problem
    error_bars = polyad.bootstrap(fit, X, n_resamples=30)
    aligned_model = polyad.performance_index(fit, true_model).aligned
    scores = aligned_model.factors[0] * aligned_model.weights
    assert (
        0.85
        < ((error_bars.scores.lower <= scores) & (scores <= error_bars.scores.upper)).mean()
        < 1
    )
    assert polyad.replicate(fit, X, n_splits=1).replicated.all()
    assert polyad.core_consistency(fit, X) > 95
    certificate = polyad.certify(fit, X)
    assert certificate.determined.all()
    assert (certificate.gap, certificate.is_optimal) == (None, None)
    assert fit.loss in repr(certificate)


def test_save_preserves_loss(fitted_problem, tmp_path):
    X, fit, _ = fitted_problem
    polyad.save(fit, tmp_path / "fit.npz")
    loaded_fit = polyad.load_fit(tmp_path / "fit.npz")
    assert repr(loaded_fit) == repr(fit)
    assert np.array_equal(loaded_fit.discounted, fit.discounted)
    assert loaded_fit.transform(X[:3]) == pytest.approx(fit.transform(X[:3]))


@pytest.mark.parametrize("scale", [2.0**-300, 2.0**300])
def test_fit_is_equivariant_to_data_scale(fitted_problem, scale):
    X, fit, _ = fitted_problem
    scaled_fit = polyad.cp(X * scale, 3, loss=fit.loss)
    assert scaled_fit.weights / scale == pytest.approx(fit.weights, 1e-2)
    exponent = 1 if fit.loss == "poisson" else 2
    assert scaled_fit.deviance / scale**exponent == pytest.approx(fit.deviance, 1e-3)


@pytest.mark.parametrize("loss", ["poisson", "huber"])
def test_fit_handles_unobserved_slices_zeros_and_fixed_factors(loss):
    X, true_model = make_count_problem(3, mean=20)
    X[2] = np.nan
    X[:, 5] = 0
    fit = polyad.cp(X, 3, loss=loss, constraints={2: polyad.Fixed(true_model.factors[2])})
    assert fit.factors[2] == pytest.approx(
        true_model.factors[2] / np.linalg.norm(true_model.factors[2], axis=0)
    )
    assert not fit.factors[0][2].any()
    assert polyad.cp(np.zeros((3, 4, 5)), 2, loss=loss).deviance == 0


@pytest.mark.parametrize(
    ("X", "options", "message_pattern"),
    [
        (-np.ones((3, 3, 3)), {"loss": "poisson"}, "negative values"),
        (1j * np.ones((3, 3, 3)), {"loss": "poisson"}, "complex"),
        (np.ones((3, 3, 3)), {"loss": "poisson", "constraints": {0: "unimodal"}}, "unimodal"),
        (np.ones((3, 3, 3)), {"loss": "poisson", "ridge": 0.1}, "no ridge"),
        (np.ones((3, 3, 3)), {"loss": "huber", "solver": "als"}, "no solver"),
        (scipy.sparse.eye_array(4), {"loss": "huber"}, "NumPy array"),
        (np.ones((3, 3, 3)), {"loss": "absolute"}, "loss must be one of"),
    ],
)
def test_cp_rejects_data_and_options_unsupported_by_loss(X, options, message_pattern):
    with pytest.raises(polyad.InputError, match=message_pattern):
        polyad.cp(X, 2, **options)


@pytest.mark.parametrize("seed", range(12))
def test_huber_fit_recovers_weak_component_despite_outliers(seed):
    rng = np.random.default_rng(seed)
    true_model = polyad.CPModel(
        [1, 0.3, 0.1], polyad.random_model((16, 30, 25), 3, rng=rng).factors
    )
    X = polyad.add_noise(true_model.to_tensor(), 26, rng=rng)
    X += 30 * X.std() * rng.standard_normal(X.shape) * (rng.random(X.shape) < 0.05)
    assert polyad.factor_match_score(true_model, polyad.cp(X, 3, loss="huber")) > 0.95


@pytest.mark.parametrize("seed", range(3))
def test_huber_keeps_narrow_peaks_under_proportional_noise(seed):
    rng = np.random.default_rng(seed)
    peaks = [
        np.exp(-0.5 * (np.arange(size)[:, None] - rng.permutation([0.2, 0.5, 0.8]) * size) ** 2)
        for size in (36, 28)
    ]
    true_model = polyad.CPModel(None, [rng.uniform(0.2, 1, (12, 3)), *peaks])
    noise = rng.standard_normal((2, *true_model.shape))
    X = true_model.to_tensor() * (1 + 0.03 * noise[0]) + 1e-4 * noise[1]
    fit = polyad.cp(X, 3, loss="huber")
    assert polyad.factor_match_score(true_model, fit) > 0.98
    assert len(fit.discounted[0]) < 0.01 * X.size
