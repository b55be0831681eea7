"""Bootstrap intervals of PARAFAC2 fits."""

import numpy as np
import pytest

import polyad
from tests.support.parafac2 import make_parafac2_slices, make_shifted_peaks, match_components


def test_bootstrap_intervals_have_nominal_coverage():
    covered = []
    for seed in range(8):
        slices, scores, loadings = make_parafac2_slices(
            seed, n_slices=20, noise=0.01, missing=0.05 * (seed == 0)
        )
        fit = polyad.parafac2(slices, 2, constraints={0: "nonnegative"})
        intervals = polyad.bootstrap(fit, slices, level=0.8, n_resamples=20)
        order = match_components(fit, loadings)
        pairs = (intervals.scores, scores[:, order]), (intervals.factors[2], loadings[:, order])
        covered.append(
            [
                ((interval.lower <= true_values) & (true_values <= interval.upper)).mean()
                for interval, true_values in pairs
            ]
        )
    np.testing.assert_allclose(np.mean(covered, axis=0), 0.8, atol=0.09)
    assert "profiles have no intervals" in repr(intervals)
    with pytest.raises(polyad.InputError, match="needs 8 slices"):
        polyad.bootstrap(polyad.parafac2(slices[:6], 2), slices[:6])


def test_bootstrap_gives_infinite_errors_for_slice_with_missing_peak_rows():
    X = make_shifted_peaks(np.random.default_rng(0))
    X[2, 17:21] = X[5, 1:4] = np.nan
    with pytest.warns(UserWarning, match="in these slices: 2\\."):
        fit = polyad.parafac2(X, 2, constraints="nonnegative")
    errors = polyad.bootstrap(fit, X, n_resamples=5).scores.standard_errors
    assert np.flatnonzero(np.isinf(errors).any(axis=1)).tolist() == [2]


def test_bootstrap_coverage_is_valid_under_row_correlated_noise():
    rng = np.random.default_rng(0)
    covered = []
    for _ in range(3):
        scores = rng.uniform(0.3, 1.2, (16, 1))
        loadings = rng.random((20, 1))
        loadings /= np.linalg.norm(loadings)
        profiles = np.exp(-(((np.arange(60) - rng.uniform(20, 40, (16, 1))) / 6) ** 2))
        profiles /= np.linalg.norm(profiles, axis=1, keepdims=True)
        noise = 0.001 * rng.standard_normal((16, 6, 20)).repeat(10, axis=1)
        X = (scores * profiles)[..., None] * loadings.T + noise
        intervals = polyad.bootstrap(polyad.parafac2(X, 1), X, n_resamples=40).scores
        covered.append((intervals.lower <= scores) & (scores <= intervals.upper))
    assert np.mean(covered) > 0.88
    assert np.median(intervals.standard_errors) < 2 * 0.001 * 10**0.5
