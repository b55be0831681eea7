"""Which components the observed entries determine, as reported by `certify`."""

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

import polyad
from polyad.accuracy import factor_variances
from polyad.solvers.cp import Terms
from tests.support.generators import make_noisy_cp, mask_random_entries
from tests.support.incomplete import make_disjoint_batches


@pytest.mark.parametrize("snr", [None, 40])
def test_certify_finds_no_component_determined_by_disjoint_batches(snr):
    X, _ = make_noisy_cp((20, 25, 12), 2, snr)
    assert polyad.certify(polyad.cp(X, 2), X).determined.all()
    X = np.where(np.isnan(make_disjoint_batches()), np.nan, X)
    certificate = polyad.certify(polyad.cp(X, 2), X)
    assert certificate.unique
    assert not certificate.determined.any()
    assert "does not determine any component" in repr(certificate)


@pytest.mark.parametrize("missing_fraction", [0, 0.3])
def test_certify_finds_component_determined_beside_collinear_pair(missing_fraction):
    weights, factors = polyad.random_model((20, 15, 10), 3, rng=0).normalised()
    factors[2][:, 2] = factors[2][:, 1] + 1e-4 * factors[2][:, 2]
    X = mask_random_entries(
        polyad.add_noise(polyad.CPModel([9, 2, 1], factors).to_tensor(), 35, rng=1),
        missing_fraction,
    )
    certificate = polyad.certify(([9, 2, 1], factors), X)
    assert certificate.determined.tolist() == [True, False, False]
    assert "does determine component 0" in certificate.determinacy()
    assert polyad.certify((weights, factors)).determined is None


def test_certify_finds_matrix_model_determined_with_fixed_factor():
    X, truth = make_noisy_cp((20, 15), 2, 30)
    assert not polyad.certify(polyad.cp(X, 2), X).determined.any()
    fit = polyad.cp(X, 2, constraints={1: polyad.Fixed(truth.factors[1])})
    assert polyad.certify(fit, X).determined.all()


def test_certify_excludes_and_reports_sample_with_one_entry():
    X, _ = make_noisy_cp((30, 9, 8), 2, 30)
    X[4].flat[1:] = np.nan
    certificate = polyad.certify(polyad.cp(X, 2, ridge=0), X)
    other_samples = np.delete(X, 4, axis=0)
    expected = polyad.certify(polyad.cp(other_samples, 2), other_samples).angular_errors
    np.testing.assert_allclose(np.sort(certificate.angular_errors), np.sort(expected), 0.02)
    assert "1 of the slices of mode 0 (4)" in certificate.determinacy()


def test_certify_finds_no_component_determined_in_saturated_model():
    X = np.random.default_rng(2).normal(size=(2, 2, 2)) + 3 * np.eye(2)[:, None] * np.eye(2)
    fit = polyad.cp(X, 2)
    assert fit.relative_error < 1e-6
    assert not polyad.certify(fit, X).determined.any()


def test_certificate_is_unaffected_by_later_mutation_of_data():
    X, _ = make_noisy_cp((12, 9, 8), 2, 30)
    fit = polyad.cp(X, 2)
    evaluated_before = polyad.certify(fit, X)
    evaluated_after = polyad.certify(fit, X)
    expected = evaluated_before.angular_errors
    X[:] = 1
    np.testing.assert_array_equal(evaluated_after.angular_errors, expected)


VARIANTS = ["complete", "missing", "weighted", "nonnegative", "complex"]


def draw_noise(rng, shape, smoothing, variant):
    """Return Gaussian noise of variance 1, filtered with the width `smoothing` in each mode."""
    noise = rng.standard_normal(shape)
    if variant == "complex":
        noise = noise + 1j * rng.standard_normal(shape)
    noise = gaussian_filter(noise, smoothing, mode="wrap")
    return noise / noise.std()


def certify_variant(rng, signal, noise, rank, variant):
    """Fit `signal` + `noise` under `variant`, and return the fit and its certificate."""
    deviations = rng.uniform(0.5, 2, noise.shape) if variant == "weighted" else 1
    entry_weights = deviations**-2 if variant == "weighted" else None
    X = mask_random_entries(signal + deviations * noise, 0.25 * (variant == "missing"))
    constraints = "nonnegative" if variant == "nonnegative" else None
    fit = polyad.cp(X, rank, constraints=constraints, entry_weights=entry_weights, n_init=2)
    return fit, polyad.certify(fit, X, entry_weights=entry_weights)


@pytest.mark.filterwarnings("ignore::polyad.ConvergenceWarning", "ignore::polyad.DegeneracyWarning")
@pytest.mark.parametrize("smoothing", [0, (0, 4, 1)])
@pytest.mark.parametrize("variant", VARIANTS)
def test_certify_rejects_only_components_that_share_a_long_profile(variant, smoothing):
    rng = np.random.default_rng(0)
    shape = (12, 300, 10)
    factors = [rng.uniform(size=(size, 3)) ** 3 for size in shape]
    if variant == "complex":
        factors = [factor * np.exp(2j * rng.uniform(size=factor.shape)) for factor in factors]
    noise = 0.005 * draw_noise(rng, shape, smoothing, variant)
    _, certificate = certify_variant(
        rng, polyad.CPModel(None, factors).to_tensor(), noise, 3, variant
    )
    assert certificate.determined.all()

    factors[1][:, 1] = factors[1][:, 0]
    fit, certificate = certify_variant(
        rng, polyad.CPModel(None, factors).to_tensor(), noise, 3, variant
    )
    distinct_index = abs(factors[1][:, 2].conj() @ fit.factors[1]).argmax()
    assert np.flatnonzero(certificate.determined).tolist() == [distinct_index]


@pytest.mark.filterwarnings("ignore::polyad.ConvergenceWarning")
def test_certify_rejects_components_whose_profiles_are_coplanar_in_two_modes():
    rng = np.random.default_rng(0)
    factors = [
        rng.normal(size=(size, 2)) @ [[1, 0, 1], [0, 1, sign]]
        for size, sign in [(200, 1), (200, -1)]
    ]
    model = polyad.CPModel(None, [*factors, rng.normal(size=(4, 3))])
    X = polyad.add_noise(model.to_tensor(), 30, rng=1)
    assert not polyad.certify(polyad.cp(X, 3, init=model, max_iter=20), X).determined.any()


@pytest.mark.filterwarnings("ignore::polyad.ConvergenceWarning", "ignore::polyad.DegeneracyWarning")
@pytest.mark.parametrize(("shape", "rank"), [((30, 40, 25), 2), ((60, 80), 1)])
@pytest.mark.parametrize("variant", VARIANTS)
def test_certify_finds_no_component_determined_in_smoothed_noise(variant, shape, rank):
    rng = np.random.default_rng(0)
    noise = draw_noise(rng, shape, (0, 3, 3)[-len(shape) :], variant)
    _, certificate = certify_variant(rng, 0, noise, rank, variant)
    assert not certificate.determined.any()


@pytest.mark.parametrize("variant", ["complete", "complex"])
def test_angular_errors_match_actual_errors_under_smoothed_noise(variant):
    rng = np.random.default_rng(0)
    shape = (40, 30, 30)
    factors = [draw_noise(rng, (size, 1), (3, 0), variant) for size in shape]
    factors = [factor / np.linalg.norm(factor) for factor in factors]
    signal = polyad.CPModel([1000], factors).to_tensor()
    squared_angles, estimates = [], []
    for _ in range(10):
        noise = draw_noise(rng, shape, (0, 2, 2), variant)
        fit, certificate = certify_variant(rng, signal, noise, 1, variant)
        squared_angles.append(1 - abs(np.vdot(factors[0], fit.factors[0])) ** 2)
        estimates.append(certificate.angular_errors[0])
    assert np.mean(estimates) == pytest.approx(np.mean(squared_angles) ** 0.5, rel=0.2)


def test_certify_rejects_nearly_shared_profile_without_noise():
    weights, factors = polyad.random_model((9, 8, 7), 2, rng=0).normalised()
    factors[2][:, 1] = factors[2][:, 0] + 1e-6 * factors[2][:, 1]
    model = polyad.CPModel(weights, factors)
    assert not polyad.certify(model, model.to_tensor()).determined.any()


@pytest.mark.parametrize("n_free", [0, 1])
def test_angular_errors_count_fixed_columns_of_long_mode(n_free):
    X, truth = make_noisy_cp((10, 2500, 1 + 5 * n_free), 2, 30)
    fixed_factor = truth.factors[1].copy()
    fixed_factor[:, :n_free] = np.nan
    fit = polyad.cp(X, 2, constraints={1: polyad.Fixed(fixed_factor)})
    assert polyad.certify(fit, X).determined.all()


def test_certify_does_not_reject_components_by_ignoring_constraints(monkeypatch):
    X, _ = make_noisy_cp((20, 15), 2, 30)
    fit = polyad.cp(X, 2, constraints={0: "orthogonal", 1: "orthogonal"})
    assert polyad.certify(fit, X).determined is not None
    monkeypatch.setattr(factor_variances, "MAX_PARAMETERS", 10)
    certificate = polyad.certify(fit, X)
    assert certificate.determined is None
    assert "too large" in certificate.determinacy()


def test_determinacy_says_that_data_was_not_passed():
    assert "X was not passed" in polyad.certify((None, [np.eye(2)] * 3)).determinacy()


@pytest.mark.parametrize("n_free", [0, 1, 2])
def test_compression_of_fixed_mode_preserves_column_variances(n_free):
    terms = Terms.of([factor.T for factor in polyad.random_model((6, 9, 5), 3, rng=0).factors])
    fixed_factor = terms.factors_t[1].T.copy()
    fixed_factor[:, :n_free] = np.nan
    constraints = {1: polyad.Fixed(fixed_factor)}
    uncompressed = factor_variances.compute_entry_variances(
        terms, np.ones((6, 9, 5)), constraints, {}
    )
    np.testing.assert_allclose(
        factor_variances.compute_column_variances(terms, constraints, {}),
        [variances.sum(axis=1) for variances in uncompressed],
        rtol=1e-6,
        atol=1e-9,
    )


@pytest.mark.parametrize("missing_fraction", [0, 0.3])
def test_certify_accepts_complex_model_of_real_data(missing_fraction):
    X, truth = make_noisy_cp((12, 9, 8), 2, 30)
    X = mask_random_entries(X, missing_fraction)
    first, second, third = truth.factors
    errors = polyad.certify((truth.weights, [1j * first, -1j * second, third]), X).angular_errors
    np.testing.assert_allclose(errors, polyad.certify(truth, X).angular_errors, 0.05)
