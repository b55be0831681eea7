"""Calibration in the presence of interferents, against simulated truth and Monte Carlo."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats
from scipy.ndimage import gaussian_filter

import polyad
from polyad import InputError

SPECTRA = [
    np.exp(-0.5 * ((np.linspace(0, 1, size)[:, None] - centers) / 0.15) ** 2)
    for size, centers in [(16, [0.4, 0.55, 0.8]), (12, [0.5, 0.35, 0.7])]
]
AMOUNTS = np.array([[1.0, 0, 0], [2, 0, 0], [3, 0, 0], [1.5, 4, 1], [0, 3, 2], [5, 1, 3]])
CONCENTRATIONS = np.array([1, 2, 3, np.nan, np.nan, np.nan])


def simulate_measurements(amounts=AMOUNTS, noise=0.01, seed=0):
    """Return the trilinear tensor of `amounts` and SPECTRA plus Gaussian noise of SD `noise`."""
    X = np.einsum("ir,jr,kr->ijk", amounts, *SPECTRA)
    return X + noise * np.random.default_rng(seed).standard_normal(X.shape)


@pytest.mark.parametrize("strength", [1, 0.02])
def test_calibrate_is_unbiased_by_strong_or_weak_interferents(strength):
    calibration = polyad.calibrate(
        simulate_measurements(AMOUNTS * [1, strength, strength], 0.003), CONCENTRATIONS
    )
    assert calibration.fit.rank == 3
    assert (abs(calibration.predicted - AMOUNTS[:, 0]) < 4 * calibration.standard_errors).all()
    assert calibration.standard_errors.max() < 0.01


def test_calibrate_standard_errors_and_detection_limits_match_monte_carlo():
    mask = np.add.outer(np.arange(16), np.arange(12))[None] % 7 > 0
    truth = None, [AMOUNTS, *SPECTRA]
    runs = [
        polyad.calibrate(
            simulate_measurements(seed=seed), CONCENTRATIONS, rank=3, mask=mask, init=truth
        )
        for seed in range(200)
    ]
    empirical_std = np.std([run.predicted for run in runs], axis=0)
    assert_allclose(
        np.median([run.standard_errors for run in runs], axis=0), empirical_std, rtol=0.15
    )
    assert_allclose(
        np.median([run.detection_limits[4] for run in runs]), 3.3 * empirical_std[4], rtol=0.15
    )


def test_calibrate_standard_errors_include_errors_in_standards():
    perturbed = CONCENTRATIONS * [1.05, 0.95, 1.02, 1, 1, 1]
    calibration = polyad.calibrate(simulate_measurements(noise=0.001), perturbed, rank=3)
    known = perturbed[:3]
    ratios = CONCENTRATIONS[:3] / known
    relative_std = ratios.std(ddof=1) * stats.t.ppf(0.975, 2) / stats.norm.ppf(0.975)
    expected = 5 * relative_std * np.sqrt(1 + (known**4).sum() / (known**2).sum() ** 2)
    assert_allclose(calibration.standard_errors[5], expected, rtol=0.07)


def test_calibrate_predicts_several_labelled_analytes_in_scaled_samples():
    amounts = AMOUNTS + np.outer([2, 0, 1, 0, 0, 0], [0, 1, 0])
    X = xr.DataArray(
        simulate_measurements(amounts), {"sample": list("abcdef")}, ["sample", "y", "z"]
    )
    standards = pd.DataFrame(amounts[:3, :2], list("abc"), ["p", "q"])[::-1]
    Z = polyad.preprocess(X, scale_within="sample")[0].transpose()
    calibration = polyad.calibrate(Z, standards, mode="sample")
    assert_allclose(calibration.predicted, amounts[:, :2], atol=0.05)
    assert calibration.to_dataframe().loc["d", ("q", "predicted")] == calibration.predicted[3, 1]
    assert "3 standards" in repr(calibration)


@pytest.mark.parametrize(
    ("concentrations", "message"),
    [
        (CONCENTRATIONS[:3], "each of the 6 samples"),
        (CONCENTRATIONS * 0, "No observed standard"),
        (-CONCENTRATIONS, "at least 0"),
        (np.c_[CONCENTRATIONS, 2 * CONCENTRATIONS], "are proportional in the standards"),
        (CONCENTRATIONS[[2, 0, 1, 3, 4, 5]], "No component"),
        ({9: 1.0}, "no '9'"),
    ],
)
def test_calibrate_rejects_invalid_standards(concentrations, message):
    with pytest.raises(InputError, match=message):
        polyad.calibrate(simulate_measurements(), concentrations, rank=3)


@pytest.mark.parametrize("decompose", [polyad.cp, polyad.tucker])
def test_transform_warns_about_samples_with_interferent(decompose):
    fit = decompose(simulate_measurements()[:3], 1)
    with pytest.warns(polyad.MisfitWarning, match="3 samples: 3, 4 and 5"):
        fit.transform(simulate_measurements(seed=1))
    for scale in (1e-3, 1, 1e3):
        fit.transform(scale * simulate_measurements(AMOUNTS * [1, 0, 0], seed=1)[[0, 2, 5]])
    fit.transform(simulate_measurements(AMOUNTS * 0))


def test_calibrate_predicts_hydroquinone_with_three_unknown_interferents(data_directory):
    stored = np.load(data_directory / "dorrit.npz")
    X = stored["X"]
    truth = stored["concentrations"]
    standards = np.flatnonzero((truth[:, 1:] == 0).all(axis=1))
    mixtures = np.flatnonzero(truth.all(axis=1))
    calibration = polyad.calibrate(X[[*standards, *mixtures]], dict(enumerate(truth[standards, 0])))
    assert np.sqrt(np.mean((calibration.predicted[2:] - truth[mixtures, 0]) ** 2)) < 1.5
    with pytest.warns(polyad.MisfitWarning, match="15 samples"):
        polyad.cp(X[standards], 1).transform(X[mixtures])


def test_calibrate_standard_errors_are_valid_under_spectrally_correlated_noise():
    rng = np.random.default_rng(0)
    ratios = []
    bands = np.exp(-(((np.arange(40)[:, None] - [15, 24]) / 7) ** 2))
    for _ in range(10):
        amounts = rng.uniform(1, 3, (12, 2))
        amounts[0] = 3, 0
        noise = gaussian_filter(rng.standard_normal((12, 40, 40)), (0, 2, 2), mode="wrap")
        X = np.einsum("ir,jr,kr->ijk", amounts, bands, bands) + 0.05 * noise
        calibration = polyad.calibrate(
            X, np.where(np.arange(12) < 1, amounts[:, 0], np.nan), rank=2
        )
        ratios += [*(calibration.predicted - amounts[:, 0])[1:] / calibration.standard_errors[1:]]
    assert 0.6 < np.sqrt(np.mean(np.square(ratios))) < 1.6


def test_calibration_summary_notes_extrapolated_predictions():
    X = np.einsum("i,j,k->ijk", [1, 2, 2.2, 9], [1, 2, 3], [2, 1, 1])
    assert "In 1 sample," in " ".join(
        polyad.calibrate(X, [1, 2, np.nan, np.nan]).build_summary().notes
    )
