"""Explicit ridge penalties, and the automatic ridge that bounds diverging fits."""

import numpy as np
import pytest
from scipy.optimize import minimize

import polyad
from tests.support import reference
from tests.support.generators import draw_normal, make_noisy_cp, mask_random_entries
from tests.support.reference import compute_observed_error

pytestmark = pytest.mark.filterwarnings("ignore::polyad.DegeneracyWarning")


def compute_relative_weight_norm(fit):
    """Return the sum of the squared weights divided by the squared norm of the data."""
    return (fit.weights**2).sum() / fit.norm**2


def make_near_degenerate_problem(seed):
    """Return (X, c), where X is a⊗a⊗b + a⊗b⊗a + b⊗a⊗a + 0.8 c⊗c⊗c with noise at 15 dB."""
    a, b, c = np.linalg.qr(draw_normal(seed, (8, 3)))[0].T
    columns = [[a, a, b, c], [a, b, a, c], [b, a, a, c]]
    signal = reference.build_cp_tensor(
        [1, 1, 1, 0.8], [np.transpose(vectors) for vectors in columns]
    )
    return polyad.add_noise(signal, 15, rng=seed), c


def draw_counts(seed):
    """Return Poisson counts of shape (18, 16, 20) whose means have CP rank 3."""
    rng = np.random.default_rng([seed, 6])
    means = reference.build_cp_tensor(
        np.ones(3), [rng.gamma(0.7, 0.9, (n, 3)) for n in (18, 16, 20)]
    )
    return rng.poisson(means).astype(float)


@pytest.mark.parametrize("missing_fraction", [0, 0.3])
@pytest.mark.parametrize("constraints", [None, "nonnegative"])
@pytest.mark.parametrize("solver", ["auto", "als"])
def test_cp_minimizes_objective_with_explicit_ridge(missing_fraction, constraints, solver):
    X = mask_random_entries(abs(make_noisy_cp((4, 5, 4), 2, 10)[0]), missing_fraction)
    fit = polyad.cp(X, 2, ridge=0.05, constraints=constraints, solver=solver)

    def compute_objective(parameters):
        factors = np.split(parameters.reshape(-1, 2), [4, 9])
        penalty = 0.05 * np.prod([(factor**2).sum(axis=0) for factor in factors], axis=0).sum()
        return compute_observed_error(X, reference.build_cp_tensor(np.ones(2), factors)) + penalty

    start = np.vstack([fit.scores(0), *fit.factors[1:]]).ravel()
    optimum = minimize(
        compute_objective, start, bounds=[(0 if constraints else None, None)] * 26, tol=1e-13
    )
    assert compute_objective(start) == pytest.approx(optimum.fun, rel=1e-5)
    assert (fit.ridge, fit.converged) == (0.05, True)
    assert fit.squared_error == pytest.approx(compute_observed_error(X, fit.to_tensor()))


@pytest.mark.parametrize("missing_fraction", [0, 0.3])
def test_tucker_ridge_equals_weighted_fit_to_zeros(missing_fraction):
    X = mask_random_entries(make_noisy_cp((8, 9, 7), 2, 20)[0], missing_fraction)
    weights = ~np.isnan(X) + 0.2
    expected = polyad.tucker(np.nan_to_num(X) / weights, 2, entry_weights=weights, tol=1e-12)
    fit = polyad.tucker(X, 2, ridge=0.2, tol=1e-12)
    np.testing.assert_allclose(fit.to_tensor(), expected.to_tensor(), atol=1e-4)
    assert fit.squared_error == pytest.approx(compute_observed_error(X, fit.to_tensor()))


@pytest.mark.parametrize("seed", range(12))
def test_automatic_ridge_shrinks_diverging_weights_within_one_percent_of_error(seed):
    X, bounded_column = make_near_degenerate_problem(seed)
    unpenalized_fit = polyad.cp(X, 3, ridge=0)
    fit = polyad.cp(X, 3)
    assert fit.status == unpenalized_fit.status
    assert (unpenalized_fit.ridge, fit.ridge > 0) == (0, unpenalized_fit.status == "degenerate")
    assert fit.squared_error == pytest.approx(compute_observed_error(X, fit.to_tensor()))
    assert fit.squared_error <= 1.01 * unpenalized_fit.squared_error
    if fit.ridge:
        assert compute_relative_weight_norm(fit) < compute_relative_weight_norm(unpenalized_fit)
        bounded_index = abs(bounded_column @ fit.factors[0]).argmax()
        assert fit.degenerate_components == (tuple(sorted({0, 1, 2} - {bounded_index})),)
        assert "usable" not in repr(fit)
        assert "certify(fit, X).determined" in " ".join(repr(fit).split())
        assert polyad.certify(fit).degenerate_components


@pytest.mark.parametrize(
    ("name", "rank", "max_weight_norm"), [("covid_serology", 3, 2.5), ("att_faces", 8, 2.2)]
)
def test_automatic_ridge_bounds_real_fits_within_a_thousandth_of_error(
    load_dataset, name, rank, max_weight_norm
):
    unpenalized_fit = polyad.cp(load_dataset(name), rank, ridge=0)
    fit = polyad.cp(load_dataset(name), rank)
    assert (fit.status, compute_relative_weight_norm(fit) < max_weight_norm) == ("degenerate", True)
    assert fit.squared_error <= 1.001 * unpenalized_fit.squared_error


@pytest.mark.parametrize("decompose", [polyad.cp, polyad.tucker])
@pytest.mark.parametrize("missing_fraction", [0, 0.6, 0.9])
def test_automatic_ridge_is_zero_for_well_posed_fit(decompose, missing_fraction):
    X = mask_random_entries(make_noisy_cp((30, 30, 30), 3, 25)[0], missing_fraction)
    np.testing.assert_array_equal(decompose(X, 3).to_tensor(), decompose(X, 3, ridge=0).to_tensor())
    assert decompose(X, 3).ridge == 0


@pytest.mark.parametrize(
    ("decompose", "rank", "options"),
    [(polyad.cp, 9, {"constraints": "nonnegative"}), (polyad.tucker, 8, {})],
)
def test_automatic_ridge_bounds_imputed_values_at_excessive_rank(decompose, rank, options):
    max_unpenalized_ratio = 0
    for seed in range(3):
        complete = draw_counts(seed)
        X = mask_random_entries(complete, 0.4, seed)
        unpenalized = decompose(X, rank, ridge=0, **options).to_tensor()
        max_unpenalized_ratio = max(max_unpenalized_ratio, abs(unpenalized).max() / complete.max())
        model_tensor = decompose(X, rank, **options).to_tensor()
        assert abs(model_tensor).max() < 2.5 * complete.max()
    assert max_unpenalized_ratio > 4


@pytest.mark.parametrize("seed", range(2))
def test_cp_predicts_held_out_spike_counts(load_dataset, seed):
    complete = load_dataset("reach").astype(float)
    X = mask_random_entries(complete, 0.2, seed)
    held_out = np.isnan(X)
    model_tensor = polyad.cp(X, 15, constraints="nonnegative").to_tensor()
    assert reference.compute_relative_error(complete[held_out], model_tensor[held_out]) <= 0.85


@pytest.mark.parametrize("ridge", [-1, np.nan, np.inf, "auto", True])
def test_cp_rejects_invalid_ridge(ridge):
    with pytest.raises(polyad.InputError, match="ridge"):
        polyad.cp(np.ones((3, 3, 3)), 1, ridge=ridge)


@pytest.mark.parametrize("seed", range(10))
def test_automatic_ridge_is_zero_for_true_cancelling_components(seed):
    X, _ = make_noisy_cp((15, 16, 17), 2, 40, seed, weights=[1, -1], congruence=0.98)
    fit = polyad.cp(X, 2)
    assert (fit.converged, fit.ridge) == (True, 0)


@pytest.mark.parametrize("seed", range(4))
def test_automatic_ridge_bounds_imputed_values_with_few_observations(seed):
    rng = np.random.default_rng(seed)
    X = mask_random_entries(1 + rng.random((8, 8, 8)), 0.975, seed)
    assert abs(polyad.cp(X, 2).to_tensor()).max() < 20
