"""Fits of read-only inputs of random shape, scale, precision and layout report true errors."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import polyad
from tests.support import reference
from tests.support.generators import make_noisy_cp, mask_random_entries

pytestmark = pytest.mark.filterwarnings(
    "ignore::polyad.DegeneracyWarning", "ignore::polyad.ConvergenceWarning"
)
MEMORY_LAYOUTS = [
    np.array,
    np.asfortranarray,
    lambda X: np.repeat(X[::-1], 2, axis=-1)[::-1, ..., ::2],
]


def make_random_problem(seed):
    """Return (X, scale, rng): a read-only tensor with NaN at missing entries, times `scale`."""
    rng = np.random.default_rng([seed, 8])
    shape = rng.integers(1, 7, rng.integers(2, 5))
    field = str(rng.choice(["real", "complex"]))
    X, _ = make_noisy_cp(
        shape, int(rng.integers(1, 4)), rng.choice([None, 40, 0]), seed, field=field
    )
    X = [X, abs(X), np.round(X.real), np.ones_like(X), X * (X.real > 0)][rng.integers(5)]
    X = mask_random_entries(X, rng.choice([0, 0, 0.1, 0.6]), seed)
    X.flat[0] = 1
    if rng.random() < 0.3:
        scale = rng.choice([1, 1e25, 1e-25])
        X = (X * scale).astype("F" if np.iscomplexobj(X) else "f")
    else:
        scale = rng.choice([1, 1e200, 1e-200])
        X = X * scale
    X = MEMORY_LAYOUTS[rng.integers(3)](X)
    X.flags.writeable = False
    return X, scale, rng


def assert_true_error(X, scale, model_tensor, relative_error):
    """Check `relative_error` against the error of `model_tensor` on X's observed entries."""
    values = reference.as_double(X) / scale
    error = reference.compute_observed_error(values, model_tensor / scale) / np.nansum(
        abs(values) ** 2
    )
    assert relative_error == pytest.approx(error**0.5, rel=1e-3, abs=1e-6)


def assert_nan_only_for_incomplete_samples(fit, X, mode):
    """Assert that unobserved samples have NaN scores and residuals, and complete ones no NaN."""
    is_missing = np.isnan(reference.unfold(X, mode))
    is_unobserved = is_missing.all(axis=1)
    is_complete = ~is_missing[:, ~is_missing.all(axis=0)].any(axis=1)
    scores = fit.transform(X, mode)
    assert np.isnan(scores[is_unobserved]).all()
    assert not np.isnan(scores[is_complete]).any()
    np.testing.assert_array_equal(np.isnan(fit.residuals(X, mode)), is_unobserved)


@pytest.mark.parametrize("seed", [*range(60), 1100, 2428, 2699, 3779])  # Four extreme cases.
def test_cp_and_diagnostics_are_consistent_on_random_input(seed):
    X, scale, rng = make_random_problem(seed)
    choices = [None, None, "nonnegative", {0: "unimodal"}]
    constraints = None if np.iscomplexobj(X) else choices[rng.integers(4)]
    fit = polyad.cp(X, int(rng.integers(1, 5)), constraints=constraints, max_iter=15, n_init=2)
    weights, factors = fit
    assert_true_error(
        X, 1.0 * scale, reference.build_cp_tensor(weights, factors), fit.relative_error
    )
    assert polyad.certify(fit, X).relative_error == pytest.approx(fit.relative_error, 1e-3, 1e-6)
    assert np.isfinite(polyad.explained_variance(fit, X)).all(axis=None)
    assert not np.isnan(polyad.core_consistency(fit, X))
    unobserved_count = len(fit.unobserved.get(1, ()))
    assert_nan_only_for_incomplete_samples(fit, X, mode=1)
    assert polyad.slice_diagnostics(fit, X, 1)["leverage"].isna().sum() == unobserved_count


@pytest.mark.parametrize("seed", range(60))
def test_tucker_and_cluster_report_true_error_on_random_input(seed):
    X, scale, rng = make_random_problem(seed)
    observed_sizes = [
        (~np.isnan(reference.unfold(X, mode))).any(axis=1).sum() for mode in range(X.ndim)
    ]
    ranks = [rng.choice([None, int(rng.integers(1, size + 1))]) for size in observed_sizes]
    for options in ({"ranks": ranks}, {"max_relative_error": 0.3}):
        fit = polyad.tucker(X, max_iter=15, **options)
        assert_true_error(X, scale, reference.build_tucker_tensor(*fit), fit.relative_error)
        assert_nan_only_for_incomplete_samples(fit, X, mode=0)
    assert fit.relative_error <= 0.3
    clustering = polyad.cluster(X, int(rng.integers(1, observed_sizes[0] + 1)), mode=0, n_init=1)
    assert_true_error(
        X,
        scale,
        reference.as_double(clustering.centroids[clustering.labels]),
        clustering.relative_error,
    )


@pytest.mark.parametrize("seed", range(20))
def test_select_rank_reports_true_error_on_random_input(seed):
    X, scale, _ = make_random_problem(seed)
    fit = polyad.select_rank(X, max_rank=3).fit
    assert_true_error(X, scale, reference.build_cp_tensor(*fit), fit.relative_error)


def test_concurrent_fits_match_sequential_fits():
    X = mask_random_entries(abs(make_noisy_cp((20, 21, 22), 3, 20)[0]), 0.2)
    calls = [
        lambda: polyad.cp(X, 3),
        lambda: polyad.cp(X, 3, constraints="nonnegative"),
        lambda: polyad.tucker(X, 3),
    ]
    expected = [call().relative_error for call in calls]
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda call: call().relative_error, calls * 3))
    assert actual == pytest.approx(expected * 3, rel=1e-9)
