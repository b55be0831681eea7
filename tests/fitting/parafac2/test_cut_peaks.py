"""PARAFAC2 scores of peaks that missing rows cut, against the true sizes of the peaks."""

import numpy as np
import pytest

import polyad
from tests.support.parafac2 import match_components

ROW_COUNT = 70


def make_runs(peak_offset):
    """Return 10 runs of two peaks that shift together, and their scores, loadings and apexes."""
    rng = np.random.default_rng(3)
    apexes = rng.integers(15, 23, (10, 1)) + np.array([0, peak_offset])
    profiles = np.exp(-(((np.arange(ROW_COUNT)[:, None] - apexes[:, None]) / 4) ** 2))
    profiles /= np.linalg.norm(profiles, axis=1, keepdims=True)
    scores = rng.uniform(2, 6, (10, 2))
    loadings = rng.random((15, 2)) ** 2
    loadings /= np.linalg.norm(loadings, axis=0)
    runs = (profiles * scores[:, None]) @ loadings.T + 0.002 * rng.standard_normal((10, 70, 15))
    return runs, scores, loadings, apexes


def fit_cut_runs(runs):
    with pytest.warns(UserWarning, match="missing from a peak"):
        return polyad.parafac2(runs, 2, constraints="nonnegative")


def assert_scores_match(fit, true_scores, loadings, is_cut):
    """Assert that the scores are NaN where `is_cut`, and otherwise within 1% of `true_scores`."""
    expected = np.where(is_cut, np.nan, true_scores)[:, match_components(fit, loadings)]
    assert fit.cut_slices == np.flatnonzero(is_cut.any(axis=1)).tolist()
    np.testing.assert_allclose(fit.scores, expected, rtol=0.01)


@pytest.mark.parametrize(
    ("first", "last"), [(-2, 2), (-12, 12), (1, ROW_COUNT), (-12, ROW_COUNT)], ids=str
)
def test_parafac2_cuts_only_peak_with_missing_rows(first, last):
    runs, scores, loadings, apexes = make_runs(peak_offset=28)
    runs[4, apexes[4, 1] + first : apexes[4, 1] + last] = np.nan
    is_cut = np.outer(np.arange(10) == 4, [False, True])
    assert_scores_match(fit_cut_runs(runs), scores, loadings, is_cut)


@pytest.mark.parametrize("is_start", [False, True])
def test_short_slice_does_not_bias_overlapping_peaks_of_others(is_start):
    runs, scores, loadings, apexes = make_runs(peak_offset=5)
    slices = list(runs)
    slices[4] = runs[4, apexes[4, 0] :] if is_start else runs[4, : apexes[4, 1]]
    is_cut = np.outer(np.arange(10) == 4, [True, True])
    assert_scores_match(fit_cut_runs(slices), scores, loadings, is_cut)


@pytest.mark.parametrize("last", [2, ROW_COUNT])
def test_parafac2_detects_peak_cut_in_every_slice(last):
    runs, scores, loadings, apexes = make_runs(peak_offset=28)
    for run, apex in zip(runs, apexes[:, 1], strict=True):
        run[apex : apex + last] = np.nan
    assert_scores_match(fit_cut_runs(runs), scores, loadings, np.tile([False, True], (10, 1)))


@pytest.mark.parametrize("kind", ["peaks", "baseline", "decay", "oscillation", "interleaved"])
def test_parafac2_finds_no_cut_in_whole_profiles(kind):
    runs, _, _, _ = make_runs(peak_offset=12)
    time = np.arange(ROW_COUNT)[:, None]
    profile = {"baseline": time**0, "decay": np.exp(-time / 8), "oscillation": np.sin(time / 3)}
    if kind in profile:
        runs = runs + 0.3 * profile[kind] * np.linspace(0, 1, 15)
    slices = [run[: ROW_COUNT - index] for index, run in enumerate(runs)]
    if kind == "interleaved":
        slices = np.full((10, 2 * ROW_COUNT, 15), np.nan)
        slices[::2, ::2], slices[1::2, 1::2] = runs[::2], runs[1::2]
    fit = polyad.parafac2(slices, 2 + (kind in profile), constraints={0: "nonnegative"}, tol=1e-5)
    assert fit.cut_slices == []


def test_fit_with_cut_peak_can_be_saved_resampled_and_reported(tmp_path):
    runs, _, _, apexes = make_runs(peak_offset=28)
    runs[4, apexes[4, 1] :] = np.nan
    fit = fit_cut_runs(runs)
    assert np.nanmax(abs(np.array(fit.to_slices()) - runs)) < 0.02
    polyad.save(fit, tmp_path / "fit.npz")
    loaded = polyad.load_fit(tmp_path / "fit.npz")
    np.testing.assert_array_equal(loaded.scores, fit.scores)
    np.testing.assert_array_equal(loaded.to_slices(), fit.to_slices())
    intervals = polyad.bootstrap(fit, runs, n_resamples=5)
    assert np.isinf(intervals.scores.standard_errors[4]).any()
    assert np.isfinite(np.delete(intervals.scores.standard_errors, 4, axis=0)).all()
    assert "missing from a peak" in polyad.report(fit, runs, bands=intervals).to_html()
