"""NaN for the scores that a new sample does not determine, against those of the complete sample."""

import numpy as np
import pytest

import polyad
from polyad.sklearn import CP

PEAK_CENTERS = np.array([6, 18, 30])
ROW_COUNT = 36


def make_peak_data(seed=0, noise_std=0.005):
    """Return 24 samples of three components whose peaks in mode 1 are at `PEAK_CENTERS`."""
    rng = np.random.default_rng(seed)
    peaks = np.exp(-0.5 * ((np.arange(ROW_COUNT)[:, None] - PEAK_CENTERS) / 2.5) ** 2)
    model = polyad.CPModel(None, [rng.uniform(0.3, 1, (24, 3)), peaks, rng.random((12, 3))])
    return model.to_tensor() + noise_std * rng.standard_normal(model.shape)


def mask_rows_from(samples, first_missing_row):
    return np.where(np.arange(ROW_COUNT)[:, None] < first_missing_row, samples, np.nan)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"constraints": "nonnegative"},
        {"ridge": 1e-3},
        {"loss": "huber"},
        {"loss": "poisson"},
        {"entry_weights": np.geomspace(1e3, 1e5, 12)},
        {"noise_covariance": {2: 0.5 + np.eye(12)}},
    ],
    ids=lambda options: "-".join(options),
)
def test_transform_gives_nan_only_for_unobserved_component(options):
    X = make_peak_data()
    if options.get("loss") == "poisson":
        X = np.random.default_rng(1).poisson(300 * make_peak_data(noise_std=0)).astype(float)
    fit = polyad.cp(X[:20], 3, **options)
    weights = options.get("entry_weights")
    expected = fit.transform(X[20:], entry_weights=weights)
    samples = mask_rows_from(X[20:], 20)
    scores = fit.transform(samples, entry_weights=weights)
    is_unobserved = abs(fit.factors[1]).argmax(axis=0) == PEAK_CENTERS[2]
    assert np.isnan(scores[:, is_unobserved]).all()
    np.testing.assert_allclose(scores[:, ~is_unobserved], expected[:, ~is_unobserved], rtol=0.1)
    assert np.isfinite(fit.residuals(samples, entry_weights=weights)).all()


@pytest.mark.parametrize("noise_std", [0, 0.005, 0.05])
@pytest.mark.parametrize("method", ["cp", "tucker", "compress"])
def test_finite_scores_are_accurate_for_any_truncation(method, noise_std):
    X = make_peak_data(2, noise_std)
    fit = polyad.cp(X[:20], 3) if method == "cp" else polyad.tucker(X[:20], (3, 3, 3))
    score_samples = fit.compress if method == "compress" else fit.transform
    expected = score_samples(X[20:])
    for first_missing_row in range(1, ROW_COUNT, 2):
        errors = abs(score_samples(mask_rows_from(X[20:], first_missing_row)) - expected)
        assert not (errors > 0.3 * abs(expected).max()).any()
    assert np.isfinite(errors).all()


@pytest.mark.parametrize("scale", [1e-150, 1, 1e150])
def test_transform_keeps_scores_under_randomly_missing_entries(scale):
    X = scale * make_peak_data()
    fit = polyad.cp(X[:20], 3)
    mask = np.random.default_rng(0).random(X[20:].shape) < 0.15
    np.testing.assert_allclose(fit.transform(X[20:], mask=mask), fit.transform(X[20:]), rtol=0.1)
    assert np.isnan(fit.transform(mask_rows_from(X[20:], 20))).sum() == 4


def test_transform_gives_nan_for_fewer_entries_than_components():
    X = polyad.random_model((8, 7, 6), 3, rng=0).to_tensor()
    mask = np.zeros((1, 7, 6), bool)
    mask[0, [1, 2], [3, 4]] = True
    assert np.isnan(polyad.cp(X, 3).transform(X[:1], mask=mask)).all()


def test_transform_gives_nan_for_component_with_negligible_weights():
    X = make_peak_data()
    weights = np.where(np.arange(ROW_COUNT)[:, None] < 20, 1, 1e-12)
    scores = polyad.cp(X[:20], 3).transform(X[20:], entry_weights=weights)
    assert np.isnan(scores).sum(axis=1).tolist() == [1] * 4


def test_transform_detects_unobserved_component_whose_loadings_are_noise():
    rng = np.random.default_rng(0)
    loadings = np.zeros((3000, 2))
    loadings[:2900, 0] = loadings[2900:, 1] = 1
    model = polyad.CPModel(None, [rng.uniform(0.5, 1, (5, 2)), loadings, rng.random((4, 2))])
    X = model.to_tensor() + 0.01 * rng.standard_normal(model.shape)
    scores = polyad.cp(X[:4], 2).transform(X[4:], mask=loadings[None, :, :1] > 0)
    assert np.isnan(scores).tolist() == [[False, True]]


def test_estimator_scores_samples_with_undetermined_scores():
    X = make_peak_data()
    estimator = CP(rank=3).fit(X[:20])
    samples = mask_rows_from(X[20:], 20)
    assert estimator.score(samples) > 0.99
    assert np.isnan(estimator.inverse_transform(estimator.transform(samples))).all()
