"""Bootstrap intervals of CP fits."""

import numpy as np
import pytest
import scipy

import polyad
from tests.support.generators import (
    draw_normal,
    make_noisy_cp,
    make_unimodal_cp,
    mask_random_entries,
)
from tests.support.incomplete import make_disjoint_batches


def compute_coverage(X, truth, **options):
    """Return the fractions of true mode-1 loadings and true scores inside their intervals."""
    fit = polyad.cp(X, truth.rank, **options)
    intervals = polyad.bootstrap(fit, X, n_resamples=40)
    aligned_truth = polyad.performance_index(fit, truth).aligned
    pairs = (
        (intervals.factors[1], aligned_truth.factors[1]),
        (intervals.scores, aligned_truth.factors[0] * aligned_truth.weights),
    )
    return [
        ((interval.lower.real <= values.real) & (values.real <= interval.upper.real)).mean()
        for interval, values in pairs
    ]


@pytest.mark.parametrize(
    "noise", ["white", "heteroscedastic", "autocorrelated", "missing", "complex"]
)
def test_bootstrap_intervals_have_nominal_coverage(noise):
    field = "complex" if noise == "complex" else "real"
    coverages = []
    for seed in range(8):
        rng = np.random.default_rng(seed)
        X, truth = make_noisy_cp((40, 25, 12), 2, None, seed, field=field)
        errors = draw_normal(seed, X.shape, field)
        if noise == "heteroscedastic":
            errors *= rng.lognormal(0, 0.6, (40, 1, 1)) * rng.lognormal(0, 0.6, (25, 1))
        if noise == "autocorrelated":
            truth = polyad.CPModel(truth.weights, [abs(factor) for factor in truth.factors])
            X = truth.to_tensor()
            errors = scipy.signal.lfilter([0.5], [1, -0.7], errors, 1)
        X = X + 0.05 * X.std() * errors
        coverages.append(
            compute_coverage(mask_random_entries(X, 0.5 * (noise == "missing"), seed), truth)
        )
    assert np.mean(coverages, axis=0) == pytest.approx([0.95, 0.95], abs=0.035)


def test_bootstrap_respects_constraint_data_scale_and_unobserved_slices():
    rng = np.random.default_rng(0)
    X = polyad.CPModel(None, [rng.random((n, 2)) ** 4 for n in (20, 9, 8)]).to_tensor()
    X += 0.01 * rng.standard_normal(X.shape)
    X[:, 3] = np.nan
    small, large = (
        polyad.bootstrap(polyad.cp(Y, 2, constraints="nonnegative"), Y, n_resamples=20)
        for Y in (X, X * 2.0**200)
    )
    assert np.isnan(small.lower[1][3]).all()
    assert np.nanmin(small.lower[1]) == 0
    assert large.scores.standard_errors / 2.0**200 == pytest.approx(
        small.scores.standard_errors, 0.02
    )
    assert small.to_dataframe(1)["upper"].shape == (9, 2)


def test_bootstrap_gives_infinite_errors_for_undetermined_components():
    X = make_disjoint_batches()
    fit = polyad.cp(X, 2)
    intervals = polyad.bootstrap(fit, X, n_resamples=5)
    assert intervals.unbounded == (0, 1)
    assert np.isinf(intervals.standard_errors[1]).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [({"level": 95}, "level"), ({"n_resamples": 1}, "n_res"), ({"mode": 2}, "needs 4")],
)
def test_bootstrap_rejects_invalid_options(options, message):
    X, _ = make_noisy_cp((8, 7, 3), 2, 20)
    with pytest.raises(polyad.InputError, match=message):
        polyad.bootstrap(polyad.cp(X, 2), X, **options)


def test_bootstrap_gives_infinite_errors_only_for_sample_with_one_entry():
    X, _ = make_noisy_cp((30, 9, 8), 2, 30)
    X[4].flat[1:] = np.nan
    errors = polyad.bootstrap(polyad.cp(X, 2, ridge=0), X, n_resamples=10).standard_errors[0]
    assert np.isinf(errors[4]).all()
    assert np.delete(errors, 4, axis=0).max() < 0.1


def test_bootstrap_poisson_intervals_are_nonnegative_and_nonempty():
    rng = np.random.default_rng(0)
    X = rng.poisson(
        polyad.CPModel(None, [rng.gamma(1, size=(n, 2)) for n in (20, 9, 8)]).to_tensor()
    )
    X[3] = 0
    scores = polyad.bootstrap(polyad.cp(X, 2, loss="poisson"), X, n_resamples=10).scores
    assert scores.lower.min() == 0 < scores.upper[3].min()


def test_bootstrap_handles_component_present_in_one_sample():
    weights, factors = polyad.random_model((12, 9, 8), 2, rng=0)
    factors[0][1:, 1] = 0
    X = polyad.add_noise(polyad.CPModel(weights, factors).to_tensor(), 30, rng=1)
    fit = polyad.cp(X, 2, constraints={0: polyad.Fixed(factors[0])})
    assert polyad.bootstrap(fit, X, n_resamples=10).standard_errors[1][:, 0].max() < 0.05
    assert polyad.replicate(fit, X).replicated[0]


def test_bootstrap_keeps_free_columns_nonnegative_beside_fixed_columns():
    X, truth = make_unimodal_cp((14, 20, 9), 2, 20)
    fixed = polyad.Fixed(truth.factors[1] * [1, np.nan])
    fit = polyad.cp(X, 2, constraints={1: (fixed, "nonnegative")})
    assert polyad.bootstrap(fit, X, n_resamples=10).lower[1].min() == 0


@pytest.mark.parametrize("missing_fraction", [0, 0.2])
def test_bootstrap_scores_have_nominal_coverage_in_smooth_noise(missing_fraction):
    coverages = []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        peaks = [np.exp(-((np.linspace(0, 5, n)[:, None] - [1, 4]) ** 2)) for n in (14, 10)]
        truth = polyad.CPModel(None, [rng.uniform(0.2, 1, (50, 2)), *peaks])
        noise = scipy.ndimage.gaussian_filter(rng.standard_normal(truth.shape), (0, 2, 2))
        X = mask_random_entries(truth.to_tensor() + 0.1 * noise, missing_fraction, seed)
        coverages.append(compute_coverage(X, truth)[1])
    assert np.mean(coverages) == pytest.approx(0.95, abs=0.035)


def test_bootstrap_widens_intervals_of_loadings_that_few_samples_observe():
    X, _ = make_noisy_cp((30, 9, 8), 2, 30)
    X[1:, 0] = X[3:, 1] = np.nan
    intervals = polyad.bootstrap(polyad.cp(X, 2), X, n_resamples=30).factors[1]
    assert np.isinf(intervals.standard_errors[0]).all()
    quantiles = (intervals.upper - intervals.estimate)[1:3, 0] / intervals.standard_errors[1:3, 0]
    assert quantiles == pytest.approx(scipy.stats.t.ppf(0.975, [2, 28]))


@pytest.mark.parametrize("field", ["real", "complex"])
def test_bootstrap_intervals_include_ridge_bias(field):
    X, truth = make_noisy_cp((40, 25, 12), 2, 30, field=field)
    assert min(compute_coverage(X, truth, ridge=0.2)) > 0.88
