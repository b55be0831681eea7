"""Calibration's errors under ambiguous standards, lack of fit and uneven noise."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose

import polyad
from polyad.calibration.covariance import ScoreCovariance
from polyad.calibration.scatter import estimate_excess_scatter


def build_peaks(size, centers):
    return np.exp(-0.5 * ((np.linspace(0, 1, size)[:, None] - centers) / 0.15) ** 2)


EMISSION = build_peaks(24, [0.5, 0.3, 0.7])
EXCITATION = build_peaks(14, [0.45, 0.7, 0.3])


def draw_amounts(levels):
    """Return pure standards of `levels`, five mixtures of three components, and the known ones."""
    amounts = np.random.default_rng(0).uniform(0.2, 0.9, (len(levels) + 5, 3))
    amounts[: len(levels)] = np.outer(levels, [1, 0, 0])
    return amounts, np.r_[levels, np.full(5, np.nan)]


def simulate(amounts, emission=EMISSION, excitation=EXCITATION, noise=0.005, seed=0):
    X = np.einsum("ir,jr,kr->ijk", amounts, emission, excitation)
    return X + noise * np.random.default_rng(seed).standard_normal(X.shape)


@pytest.mark.parametrize("levels", [[1], [1, 1, 1]])
@pytest.mark.parametrize("background", [0.5, 40])
def test_errors_are_infinite_if_background_matches_standards(levels, background):
    amounts, known = draw_amounts(levels)
    amounts[:, 2] = background
    calibration = polyad.calibrate(simulate(amounts), known, rank=3)
    assert np.isinf(calibration.standard_errors[-5:]).all()
    assert np.isinf(calibration.detection_limits[-5:]).all()
    assert "matches the standards too" in " ".join(calibration.build_summary().notes)


@pytest.mark.parametrize("levels", [[1, 0], [1, 0.9, 0.8]])
def test_blank_or_narrow_range_identifies_analyte_beside_background(levels):
    amounts, known = draw_amounts(levels)
    amounts[:, 2] = 20
    calibration = polyad.calibrate(simulate(amounts), known, rank=3)
    assert_allclose(calibration.predicted, amounts[:, 0], atol=0.01)
    assert calibration.standard_errors.max() < 0.02


@pytest.mark.parametrize(("fraction", "is_finite"), [(0.02, True), (0.3, False), (3, False)])
def test_proportional_interferent_is_ambiguous_unless_minor(fraction, is_finite):
    amounts, known = draw_amounts([0.2, 0.5, 1])
    amounts[:3, 1] = fraction * amounts[:3, 0]
    errors = polyad.calibrate(simulate(amounts), known, rank=3).standard_errors[3:]
    assert (np.isfinite(errors) == is_finite).all()


@pytest.mark.parametrize("noise", [0, 0.005])
def test_errors_are_infinite_if_interferent_shares_profile(noise):
    amounts, known = draw_amounts([0.2, 0.5, 1])
    X = simulate(amounts, excitation=EXCITATION[:, [0, 0, 2]], noise=noise)
    assert np.isinf(polyad.calibrate(X, known, rank=3).standard_errors[3:]).all()


def test_error_is_infinite_for_sample_with_too_few_entries():
    amounts, known = draw_amounts([0.2, 0.5, 1])
    X = simulate(amounts)
    X[-1].flat[:160] = X[-1].flat[162:] = np.nan
    X[-2] = np.nan
    errors = polyad.calibrate(X, known, rank=3).standard_errors
    assert np.isinf(errors[-1])
    assert np.isnan(errors[-2])
    assert errors[:-2].max() < 0.02


@pytest.mark.parametrize("levels", [[1], [1, 1]])
def test_error_is_infinite_above_single_level(levels):
    amounts, known = draw_amounts(levels)
    amounts[-1, 0] = 2
    calibration = polyad.calibrate(simulate(amounts), known, rank=3)
    assert np.isinf(calibration.standard_errors[-1])
    assert np.isfinite(calibration.standard_errors[:-1]).all()
    assert np.isfinite(calibration.detection_limits[-1])


@pytest.mark.parametrize("rank", [1, 2])
def test_errors_include_interferent_that_rank_omits(rank):
    amounts, known = draw_amounts([0.2, 0.5, 1])
    calibration = polyad.calibrate(simulate(amounts * [1, 0.3, 0.3]), known, rank=rank)
    assert (abs(calibration.predicted - amounts[:, 0]) < 4 * calibration.standard_errors)[3:].all()


@pytest.mark.parametrize(
    ("disturbance", "rtol"), [("preparation", 0.5), ("outliers", 0.5), ("noisy channel", 2)]
)
def test_detection_limit_ignores_errors_that_do_not_move_blank(disturbance, rtol):
    amounts, known = draw_amounts([0.1, 0.3, 1, 3, 10])
    X = simulate(amounts)
    expected = polyad.calibrate(X, known, rank=3).detection_limits
    rng = np.random.default_rng(1)
    if disturbance == "preparation":
        known[:5] *= [1.02, 0.97, 1.01, 1.03, 0.98]
    elif disturbance == "outliers":
        X[rng.random(X.shape) < 0.02] += 2
    else:
        X[:, 0] += 0.05 * rng.standard_normal(X[:, 0].shape)
    loss = "huber" if disturbance == "outliers" else "squares"
    actual = polyad.calibrate(X, known, rank=3, loss=loss).detection_limits
    assert_allclose(actual, expected, rtol=rtol)


@pytest.mark.parametrize(("additive", "proportional"), [(1e-4, 0), (0, 1e-2), (1e-4, 1e-2)])
def test_excess_scatter_recovers_simulated_variances(additive, proportional):
    known = np.geomspace(1e-3, 1, 400)
    deviations = np.sqrt(1e-8 + additive + proportional * known**2)
    predicted = np.random.default_rng(0).normal(known, deviations)
    scatter = estimate_excess_scatter(predicted, known, np.full(400, 1e-8))
    assert_allclose(scatter.additive, additive, rtol=0.3)
    assert_allclose(scatter.proportional, proportional, rtol=0.3, atol=1e-4)


def test_deviation_variances_match_dense_propagation():
    diagonal, predicted, slope_weights, *root = np.random.default_rng(0).random((6, 5))
    root = np.transpose(root)
    jacobian = np.eye(5) - np.outer(predicted, slope_weights)
    assert_allclose(
        ScoreCovariance(diagonal, root).compute_deviation_variances(predicted, slope_weights),
        np.diag(jacobian @ (np.diag(diagonal) + root @ root.T) @ jacobian.T),
    )


@pytest.mark.parametrize("shape", [(4000, 6, 5), (6, 4000, 5)])
def test_memory_is_linear_in_longest_mode(shape):
    rng = np.random.default_rng(0)
    factors = [rng.random((size, 2)) for size in shape]
    X = simulate(*factors)
    known = np.where(np.arange(shape[0]) % 2, factors[0][:, 0], np.nan)
    tracemalloc.start()
    try:
        polyad.calibrate(X, known, rank=2)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 30 * X.nbytes


@pytest.mark.parametrize(
    ("dtype", "scale"), [(np.float32, 1), (np.longdouble, 1), (float, 1e-150), (float, 1e150)]
)
def test_errors_do_not_depend_on_dtype_or_units(dtype, scale):
    amounts, known = draw_amounts([0.2, 0.5, 1])
    X = simulate(amounts)
    expected = polyad.calibrate(X, known, rank=3).standard_errors
    actual = polyad.calibrate((scale * X).astype(dtype), known, rank=3, entry_weights=7)
    assert_allclose(actual.standard_errors, expected, rtol=0.01)


def test_rank_includes_interferent_of_each_unknown():
    rng = np.random.default_rng(0)
    amounts = np.c_[rng.uniform(0.2, 1, 13), np.eye(13, 10, -3)]
    X = simulate(amounts, rng.random((20, 11)), rng.random((14, 11)))
    calibration = polyad.calibrate(X, dict(enumerate(amounts[:3, 0])))
    assert_allclose(calibration.predicted, amounts[:, 0], atol=0.02)


def test_rank_includes_interferent_that_does_not_replicate():
    amounts, known = draw_amounts([0.2, 0.5, 1])
    calibration = polyad.calibrate(simulate(amounts, excitation=EXCITATION[:, [0, 1, 1]]), known)
    assert calibration.fit.rank == 3
    assert_allclose(calibration.predicted, amounts[:, 0], atol=0.02)
    assert calibration.standard_errors.max() < 0.02


def test_errors_cover_dorrit_mixtures(data_directory):
    stored = np.load(data_directory / "dorrit.npz")
    truth = stored["concentrations"]
    is_mixture = truth.all(axis=1)
    known = np.where(~is_mixture[:, None] & (truth > 0), truth, np.nan)
    calibration = polyad.calibrate(stored["X"], known, rank=4)
    errors = calibration.standard_errors[is_mixture]
    assert np.isfinite(errors).mean() > 0.8
    assert (abs(calibration.predicted - truth)[is_mixture] < 3 * errors).all()
