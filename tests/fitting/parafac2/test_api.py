"""Recovery, constraints, missing entries and input validation of `parafac2`."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from tensorly.decomposition import parafac2 as tensorly_parafac2
from tensorly.parafac2_tensor import parafac2_to_slices

import polyad
from tests.support.parafac2 import compute_slices_error, make_parafac2_slices, match_components


@pytest.mark.parametrize("constraints", [None, "nonnegative", {0: "nonnegative"}])
@pytest.mark.parametrize(("rank", "missing"), [(1, 0), (3, 0), (1, 0.1), (2, 0.1)])
def test_parafac2_recovers_true_factors(rank, missing, constraints):
    slices, scores, loadings = make_parafac2_slices(rank=rank, missing=missing)
    fit = polyad.parafac2(slices, rank, constraints=constraints)
    order = match_components(fit, loadings)
    assert fit.converged
    assert compute_slices_error(slices, fit.to_slices()) < 1e-9
    np.testing.assert_allclose(fit.scores, scores[:, order], atol=1e-7)
    np.testing.assert_allclose(fit.loadings, loadings[:, order], atol=1e-7)


@pytest.mark.parametrize("missing", [0, 0.15])
def test_parafac2_satisfies_cross_product_constraint_and_reports_error(missing):
    slices = make_parafac2_slices(rank=3, noise=0.02, missing=missing)[0]
    fit = polyad.parafac2(slices, 3, constraints="nonnegative")
    assert fit.relative_error == pytest.approx(
        compute_slices_error(slices, fit.to_slices()), rel=1e-9
    )
    products = np.array([profile.T @ profile for profile in fit.profiles])
    np.testing.assert_allclose(products - products[0], 0, atol=1e-12)
    np.testing.assert_allclose(products[0].diagonal(), 1)
    assert min(fit.scores.min(), fit.loadings.min()) >= 0
    assert (np.diff(fit.weights) <= 0).all()


@pytest.mark.parametrize("nn_modes", [None, [0, 2]])
def test_parafac2_error_is_no_larger_than_tensorly(nn_modes):
    slices = make_parafac2_slices(1, n_slices=6, noise=0.02)[0]
    tensorly_fit = tensorly_parafac2(slices, 2, 100, nn_modes=nn_modes, random_state=0)
    fit = polyad.parafac2(slices, 2, constraints=nn_modes and "nonnegative")
    tensorly_error = compute_slices_error(slices, parafac2_to_slices(tensorly_fit))
    assert 0.99 * tensorly_error < fit.relative_error <= (1 + 1e-6) * tensorly_error


def test_parafac2_recovers_scores_of_both_signs():
    assert (
        polyad.parafac2(
            make_parafac2_slices(rank=3, n_slices=20, min_score=-1.2)[0], 3
        ).relative_error
        < 1e-9
    )


def test_parafac2_explains_shifting_peak_with_one_component(data_directory):
    hplc = np.load(data_directory / "hplc.npz")
    X = hplc["X"][:, (hplc["time"] >= 16.5) & (hplc["time"] <= 17.1)]
    assert polyad.parafac2(X, 1, constraints="nonnegative").relative_error ** 2 < 0.003
    assert polyad.cp(X, 1).relative_error ** 2 > 0.3


def test_parafac2_handles_padding_empty_slices_and_labels():
    slices = make_parafac2_slices(noise=0.01)[0]
    padded = np.full((13, 24, 16), np.nan)
    for k, matrix in enumerate(slices):
        padded[k + 1, : len(matrix), 1:] = matrix
    X = xr.DataArray(
        padded, {"run": list("abcdefghijklm"), "t": np.arange(24) / 2}, ("run", "t", "nm")
    )
    fit = polyad.parafac2(X, 2, constraints={"run": "nonnegative"})
    unpadded_fit = polyad.parafac2(slices, 2, constraints={0: "nonnegative"})
    np.testing.assert_allclose(fit.scores[1:], unpadded_fit.scores)
    np.testing.assert_array_equal(np.isnan(fit.to_slices()), np.isnan(padded))
    assert fit.to_dataframe("t").loc["c", 1.5].tolist() == pytest.approx(
        unpadded_fit.profiles[1][3]
    )
    frames = [
        pd.DataFrame(matrix, 10 + np.arange(len(matrix)), list("ABCDEFGHIJKLMNO"))
        for matrix in slices
    ]
    assert polyad.parafac2(frames, 2).to_dataframe(1).index[0] == (0, 10)
    with pytest.raises(polyad.InputError, match=r"Slice 1 .* other coordinates"):
        polyad.parafac2([frames[0], frames[1].iloc[:, ::-1]], 1)


def test_parafac2_mask_excludes_entries_without_modifying_data():
    incomplete = make_parafac2_slices(noise=0.01, missing=0.1)[0]
    corrupted = [np.nan_to_num(matrix, nan=99) for matrix in incomplete]
    fit = polyad.parafac2(corrupted, 2, mask=[matrix != 99 for matrix in corrupted])
    np.testing.assert_allclose(fit.scores, polyad.parafac2(incomplete, 2).scores)
    np.testing.assert_array_equal(np.vstack(corrupted) == 99, np.isnan(np.vstack(incomplete)))
    with pytest.raises(polyad.InputError, match="not the data of this fit"):
        polyad.bootstrap(fit, corrupted)


@pytest.mark.parametrize("scale", [1e-200, 1e200, np.float32(1)])
def test_parafac2_preserves_dtype_and_handles_extreme_scales(scale):
    slices = make_parafac2_slices(noise=0.01)[0]
    fit = polyad.parafac2([matrix.astype(type(scale)) * scale for matrix in slices], 2)
    assert fit.scores.dtype == type(scale)
    np.testing.assert_allclose(fit.scores / scale, polyad.parafac2(slices, 2).scores, atol=1e-3)


@pytest.mark.parametrize("constraints", [None, "nonnegative"])
def test_parafac2_handles_zero_slices_and_surplus_components(constraints):
    slices = [np.zeros((5, 15)), *make_parafac2_slices(rank=1, n_slices=5)[0]]
    fit = polyad.parafac2(slices, 3, constraints=constraints)
    assert compute_slices_error(slices, fit.to_slices()) < 1e-9
    assert abs(fit.scores[0]).max() < 1e-12


def test_parafac2_reports_nonconvergence_few_slices_and_degeneracy(load_dataset):
    with pytest.warns(polyad.ConvergenceWarning):
        assert (
            polyad.parafac2(make_parafac2_slices(noise=0.01)[0], 2, max_iter=1).status == "max_iter"
        )
    assert "fewer than 4 slices" in repr(
        polyad.parafac2(make_parafac2_slices(n_slices=3, noise=0.01)[0], 2)
    )
    with pytest.warns(polyad.DegeneracyWarning, match="cancel each other"):
        fit = polyad.parafac2(load_dataset("girls"), 3, constraints="nonnegative")
    assert fit.weights[list(fit.degenerate_components[0])].min() > fit.norm / 2


@pytest.mark.parametrize(
    ("slices", "options", "message"),
    [
        (np.ones((4, 5)), {}, "3-way array or a list"),
        ([], {}, "at least one matrix"),
        ([np.ones((3, 4)), np.ones((3, 5))], {}, r"Slice 1 .* \(any, 4\)"),
        ([np.ones((3, 4)), np.ones((1, 4))], {}, "at most 1"),
        (np.ones((3, 4, 5)) * 1j, {}, "real data"),
        (np.zeros((3, 4, 5)), {}, "is zero"),
        (np.full((3, 4, 5), np.inf), {}, "infinite"),
        (np.ones((3, 4, 5)), {"constraints": {1: "nonnegative"}}, "'nonnegative' on mode 1"),
        (np.ones((3, 4, 5)), {"constraints": "unimodal"}, "'unimodal'"),
        ([np.ones((3, 4))] * 2, {"mask": [True]}, "one mask for each slice: expected 2, got 1"),
    ],
)
def test_parafac2_rejects_invalid_input(slices, options, message):
    with pytest.raises(polyad.InputError, match=message):
        polyad.parafac2(slices, 2, **options)


def test_cp_only_functions_reject_parafac2_fit():
    X = np.array([matrix[:16] for matrix in make_parafac2_slices(noise=0.01)[0]])
    fit = polyad.parafac2(X, 2)
    functions = polyad.certify, polyad.replicate, polyad.core_consistency, polyad.slice_diagnostics
    for function in (*functions, polyad.explained_variance, polyad.performance_index):
        with pytest.raises(polyad.InputError, match="is a PARAFAC2 fit"):
            function(fit, X)


def test_parafac2_default_avoids_sign_flips_when_peaks_shift_apart():
    rng = np.random.default_rng(0)
    amounts = rng.uniform(0.2, 1, (12, 3))
    spectra = rng.random((3, 30))
    time = np.arange(80)
    centers = rng.uniform(20, 30, (12, 1, 1)) + rng.normal([0, 7, 14], 1, (12, 1, 3))
    X = (np.exp(-(((time[:, None] - centers) / 5) ** 2)) * amounts[:, None]) @ spectra
    unconstrained, fit = (
        polyad.parafac2(X, 3, constraints=constraints, n_init=8) for constraints in ({}, None)
    )
    assert unconstrained.scores.min() < 0
    assert fit.constraints == {0: "nonnegative"}
    assert np.corrcoef(fit.scores.T, amounts.T)[:3, 3:].max(axis=0).min() > 0.98


def test_parafac2_default_keeps_mixed_sign_scores_unconstrained():
    rng = np.random.default_rng(1)
    scores = rng.uniform(0.5, 1, (12, 2)) * np.array([[5, 1], [5, 1], [5, -1]] * 4)
    centers = rng.uniform(20, 30, (12, 1, 1)) + np.array([0, 5])
    profiles = np.exp(-(((np.arange(60)[:, None] - centers) / 5) ** 2))
    fit = polyad.parafac2((profiles * scores[:, None]) @ rng.random((2, 20)), 2)
    assert fit.constraints == {}
    assert fit.relative_error < 1e-6
