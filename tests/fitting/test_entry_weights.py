"""CP and Tucker fits with a weight for each entry."""

import numpy as np
import pytest
import xarray as xr
from scipy.sparse import coo_array

import polyad
from tests.support import reference
from tests.support.generators import (
    draw_normal,
    make_noisy_cp,
    make_unimodal_cp,
    mask_random_entries,
)
from tests.support.reference import unfold

for_cp_and_tucker = pytest.mark.parametrize("decompose", [polyad.cp, polyad.tucker])
X, _ = make_noisy_cp((12, 13, 14), 3, 15)


def add_heteroscedastic_noise(model, pattern, span, seed):
    """Return (X, weights): the model's tensor plus noise of precision `weights` in [1, span]."""
    rng = np.random.default_rng(seed)
    shape = model.shape
    exponents = {
        "slices": rng.random((shape[0], 1, 1)),
        "one slice": np.eye(shape[0], 1)[..., None],
        "entries": rng.random(shape) < 0.02,
    }[pattern]
    weights = span ** (exponents / exponents.max())
    signal = model.to_tensor()
    return signal + 0.3 * signal.std() * rng.standard_normal(shape) / weights**0.5, weights


@pytest.mark.parametrize("field", ["real", "complex"])
@pytest.mark.parametrize("weights_shape", [(40, 9, 8), (40, 1, 1), (9, 8), (8,)])
@pytest.mark.parametrize("missing_fraction", [0, 0.2])
def test_weighted_cp_solves_least_squares_in_every_slice(field, weights_shape, missing_fraction):
    data = mask_random_entries(make_noisy_cp((40, 9, 8), 2, 15, field=field)[0], missing_fraction)
    weights = np.exp(draw_normal(1, weights_shape))
    fit = polyad.cp(data, 2, entry_weights=weights, tol=1e-12)
    sqrt_weights = np.sqrt(weights * ~np.isnan(data))
    values = np.nan_to_num(data)
    assert fit.squared_error == pytest.approx(
        np.linalg.norm(sqrt_weights * (values - fit.to_tensor())) ** 2
    )
    assert fit.norm == pytest.approx(np.linalg.norm(sqrt_weights * values))
    for mode in range(3):
        design = reference.build_design_matrix(fit.factors, mode)
        rows = zip(unfold(values, mode), unfold(sqrt_weights, mode), strict=True)
        optimal_scores = [
            np.linalg.lstsq(row_scales[:, None] * design, row_scales * row)[0]
            for row, row_scales in rows
        ]
        np.testing.assert_allclose(fit.scores(mode), optimal_scores, atol=1e-4 * fit.weights[0])


@for_cp_and_tucker
def test_slice_weights_are_equivalent_to_scaling_the_data(decompose):
    scales = np.exp(draw_normal(0, (12, 1, 1)))
    weighted = decompose(X, 3, entry_weights=scales**2, tol=1e-12)
    scaled = decompose(X * scales, 3, tol=1e-12)
    np.testing.assert_allclose(weighted.to_tensor() * scales, scaled.to_tensor(), atol=1e-3)
    assert weighted.squared_error == pytest.approx(scaled.squared_error)


@for_cp_and_tucker
@pytest.mark.parametrize("weight", [1, 1e-200, 1e200])
def test_constant_weights_are_equivalent_to_mask(decompose, weight):
    observed = ~np.isnan(mask_random_entries(X, 0.3))
    weighted = decompose(X, 3, entry_weights=weight * observed)
    masked = decompose(X, 3, mask=observed)
    np.testing.assert_array_equal(weighted.to_tensor(), masked.to_tensor())
    assert weighted.squared_error == pytest.approx(weight * masked.squared_error)


def test_inverse_variance_weights_improve_factor_recovery():
    signal, true_model = make_unimodal_cp((20, 25, 22), 3, None)
    deviations = 0.03 * np.exp(1.2 * draw_normal(3, signal.shape))
    data = signal + deviations * draw_normal(4, signal.shape)
    unweighted, weighted = (
        polyad.performance_index(
            true_model, polyad.cp(data, 3, constraints="nonnegative", entry_weights=weights)
        )
        for weights in (None, deviations**-2)
    )
    assert weighted.value < unweighted.value / 20


def test_labelled_weights_are_aligned_and_split_with_samples():
    labelled = xr.DataArray(X, dims=list("ijk"))
    weights = np.exp(draw_normal(0, 12))
    labelled_fit = polyad.cp(labelled, 3, entry_weights=xr.DataArray(weights, dims="i"))
    assert (
        labelled_fit.squared_error
        == polyad.cp(X, 3, entry_weights=weights[:, None, None]).squared_error
    )
    split = polyad.split_half(X, 3, entry_weights=weights[:, None, None], n_splits=1)
    half = split.halves[0]
    assert split.fits[0].norm ** 2 == pytest.approx(
        (weights[half, None, None] * X[half] ** 2).sum()
    )


@for_cp_and_tucker
@pytest.mark.parametrize(
    ("weights", "message_pattern"),
    [
        (np.where(X > 0, 1, -1), "negative"),
        (np.where(X > 0, 1, np.nan), "NaN"),
        (np.inf, "infinite"),
        (np.zeros(14), "all zero"),
        (np.ones(12), r"shape \(12,\)"),
        (1j, "real"),
        ("heavy", "numeric"),
    ],
)
def test_fit_rejects_invalid_entry_weights(decompose, weights, message_pattern):
    with pytest.raises(polyad.InputError, match=f"entry_weights.*{message_pattern}"):
        decompose(X, 2, entry_weights=weights)


@for_cp_and_tucker
def test_small_weights_are_not_treated_as_missing_entries(decompose):
    rng = np.random.default_rng(3)
    data = reference.build_cp_tensor(
        [1], [np.exp(1.5 * rng.normal(size=(size, 1))) for size in (9, 8, 7)]
    )
    data *= 1 + 0.01 * rng.normal(size=data.shape)
    fit = decompose(data, 1, entry_weights=data**-2)
    assert (fit.converged, fit.ridge) == (True, 0)
    np.testing.assert_allclose(fit.to_tensor(), data, rtol=0.05)


@for_cp_and_tucker
@pytest.mark.parametrize("ridge", [0, 0.3])
def test_scoring_requires_entry_weights_and_reuses_ridge(decompose, ridge):
    weights = np.exp(draw_normal(0, X.shape))
    fit = decompose(X, 3, entry_weights=weights, ridge=ridge, tol=1e-12)
    scores = fit.transform(X, entry_weights=weights)
    np.testing.assert_allclose(scores, fit.scores(), atol=1e-3 * abs(scores).max())
    for errors in (
        fit.residuals(X, entry_weights=weights),
        polyad.slice_diagnostics(fit, X, entry_weights=weights)["squared_error"],
    ):
        assert errors.sum() == pytest.approx(fit.squared_error, rel=1e-4)
    with pytest.raises(polyad.InputError, match="same entry_weights"):
        polyad.certify(fit, X)


def test_tucker_converges_despite_one_dominant_weight():
    weights = np.ones(X.shape)
    weights[0, 0, 0] = 1e10
    tucker_fit = polyad.tucker(X, 3, entry_weights=weights)
    cp_fit = polyad.cp(X, 3, entry_weights=weights)
    assert tucker_fit.squared_error <= cp_fit.squared_error


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("pattern", "span"), [("slices", 1e8), ("one slice", 1e9), ("entries", 1e6)]
)
@pytest.mark.parametrize("kind", ["cp", "nonnegative", "stored", "tucker"])
def test_fit_is_no_worse_than_true_model_for_wide_weight_range(kind, pattern, span, seed):
    rng = np.random.default_rng([seed, 7])
    true_model = polyad.CPModel(None, [rng.random((size, 3)) ** 2 for size in (16, 15, 14)])
    if kind != "nonnegative":
        true_model = polyad.random_model(true_model.shape, 3, rng=rng)
    X, weights = add_heteroscedastic_noise(true_model, pattern, span, seed)
    if kind == "tucker":
        fit = polyad.tucker(X, 3, entry_weights=weights)
    elif kind == "stored":
        fit = polyad.cp(coo_array(X), 3, mask="stored", entry_weights=weights)
    else:
        fit = polyad.cp(X, 3, entry_weights=weights, constraints=None if kind == "cp" else kind)
    assert fit.converged
    assert (weights * (X - fit.to_tensor()) ** 2).sum() == pytest.approx(fit.squared_error)
    assert fit.squared_error < (weights * (X - true_model.to_tensor()) ** 2).sum()


@pytest.mark.parametrize("pattern", ["slices", "entries"])
def test_ranks_are_recovered_for_wide_weight_range(pattern):
    true_model = polyad.random_model((14, 13, 12), 2, rng=3)
    X, weights = add_heteroscedastic_noise(true_model, pattern, 1e6, 0)
    max_error = 1.1 * np.sqrt(
        (weights * (X - true_model.to_tensor()) ** 2).sum() / (weights * X**2).sum()
    )
    assert polyad.tucker(X, max_relative_error=max_error, entry_weights=weights).ranks == (2, 2, 2)
    choice = polyad.select_rank(X, entry_weights=weights, max_rank=4)
    assert choice.rank == 2
    assert max(max(row.start_errors) for row in choice.evidence) < 1


def test_tucker_ignores_slices_of_negligible_weight():
    X = make_noisy_cp((14, 9, 8), 2, 30)[0]
    weights = np.where(np.arange(14) < 9, 1, 1e-40)[:, None, None]
    expected = polyad.tucker(X[:9], 2).squared_error
    assert polyad.tucker(X, 2, entry_weights=weights).squared_error == pytest.approx(expected, 1e-4)
