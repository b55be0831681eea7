"""Sparse, chunked and device arrays give the same results as dense NumPy arrays."""

import dask.array as da
import numpy as np
import pytest
import pyttb
import sparse
import zarr
from scipy.sparse import coo_array

import polyad
from polyad.checks import copy_to_host
from polyad.problems.input_validation import validate_data
from polyad.threads import thread_budget
from tests.support import reference
from tests.support.generators import draw_normal, make_noisy_cp, make_unimodal_cp


def to_coo_with_duplicates(X):
    """Return `X` as a COO array that stores each nonzero as two duplicate halves."""
    coo = coo_array(X)
    return coo_array((np.tile(coo.data / 2, 2), np.tile(coo.coords, 2)), shape=X.shape)


def make_torch_converter(device):
    def convert(X):
        torch = pytest.importorskip("torch")
        if device == "cuda" and not torch.cuda.is_available():
            pytest.skip("needs a GPU")
        return torch.tensor(X, device=device, requires_grad=True)

    return convert


CONVERTERS = {
    "scipy": to_coo_with_duplicates,
    "pydata": sparse.COO.from_numpy,
    "pyttb": lambda X: pyttb.sptensor(np.argwhere(X), X[X != 0][:, None], X.shape),
    "dask": lambda X: da.from_array(X, chunks=[size // 2 + 1 for size in X.shape]),
    "zarr": lambda X: zarr.array(X),
    "torch": make_torch_converter("cpu"),
    "cuda": make_torch_converter("cuda"),
    "cupy": lambda X: pytest.importorskip("cupy").asarray(X),
}
MAIN_BACKENDS = ["scipy", "dask", "torch", "cuda", "cupy"]


@pytest.fixture(params=["small", "large"])
def _size_regime(request, monkeypatch):
    """Lower the size thresholds in the "large" case, so that the large-data code paths run."""
    if request.param == "large":
        for name, value in {
            "sparse.tensor.MAX_DENSIFIED_SIZE": 0,
            "sparse.unfolding.MAX_DENSIFIED_SIZE": 0,
            "backend.WORKSPACE_BYTES": 2000,
            "chunked.unfolding.MAX_COLUMN_BLOCK_BYTES": 0,
            "on_device.SLAB_ENTRIES": 700,
            "sparse.entries.MAX_SERIAL_ENTRIES": 0,
        }.items():
            monkeypatch.setattr(f"polyad.tensors.{name}", value)


def sparsify(X):
    """Return `X` with the 30% of entries of smallest magnitude set to zero."""
    return X * (abs(X) > np.quantile(abs(X), 0.3))


X = sparsify(make_unimodal_cp((12, 14, 16), 3, 30)[0])


@pytest.mark.usefixtures("_size_regime")
@pytest.mark.parametrize("field", ["real", "complex"])
@pytest.mark.parametrize("shape", [(9, 40), (30, 3, 4), (5, 4, 1, 6, 7)])
@pytest.mark.parametrize("backend", MAIN_BACKENDS)
def test_tensor_operations_match_reference(backend, shape, field):
    values = sparsify(draw_normal(0, shape, field))
    factors = [draw_normal(n, (size, 3), field) for n, size in enumerate(shape)]
    bases = [np.linalg.qr(factor)[0] for factor in factors]
    factors_t = [factor.T for factor in factors]
    last_mode = len(shape) - 1
    with thread_budget.acquire_threads():
        tensor = validate_data(CONVERTERS[backend](values)).tensor
        assert tensor.squared_norm == pytest.approx(np.linalg.norm(values) ** 2)
        for mode, contracted in tensor.iter_mttkrps(factors_t):
            np.testing.assert_allclose(
                contracted.T, reference.compute_mttkrp(values, factors, mode)
            )
            factors_t[mode] = (factors[mode] * 2).T
            factors[mode] = factors_t[mode].T
        residual = reference.unfold(
            values - reference.build_cp_tensor(np.ones(3), factors), last_mode
        )
        np.testing.assert_allclose(
            tensor.compute_cp_slice_errors(factors_t, last_mode), (abs(residual) ** 2).sum(axis=1)
        )
        core = reference.build_tucker_tensor(values, [basis.conj().T for basis in bases])
        np.testing.assert_allclose(tensor.project_modes(dict(enumerate(bases))).to_array(), core)
        expected = np.linalg.norm(values - reference.build_tucker_tensor(2 * core, bases)) ** 2
        assert tensor.compute_tucker_squared_error(
            2 * core, dict(enumerate(bases))
        ) == pytest.approx(expected)
        projected = tensor.project_modes({1: bases[1]})
        projected_values = np.moveaxis(np.tensordot(bases[1].conj(), values, (0, 1)), 0, 1)
        for mode in (0, 1):
            for operand, array in [(tensor, values), (projected, projected_values)]:
                matrix = reference.unfold(array, mode)
                tail_energy = (np.linalg.svd(matrix, compute_uv=False)[1:] ** 2).sum()
                basis = operand.compute_leading_subspace(mode, 1, precise=mode == 0).get_basis(1)
                projection_error = np.linalg.norm(matrix - basis @ (basis.conj().T @ matrix)) ** 2
                assert projection_error == pytest.approx(tail_energy, rel=1e-5)
                assert (
                    operand.compute_certified_subspace([mode], 1).compute_tail_lower_bound(1)
                    <= tail_energy
                )


@pytest.mark.usefixtures("_size_regime")
@pytest.mark.parametrize("backend", MAIN_BACKENDS)
def test_results_match_dense_array(backend):
    array = CONVERTERS[backend](X)
    for decompose in (
        lambda data: polyad.cp(data, 3),
        lambda data: polyad.cp(data, 3, constraints="nonnegative"),
        lambda data: polyad.tucker(data, (3, 4, 3)),
    ):
        fit = decompose(array)
        expected = decompose(X)
        assert fit.converged
        assert fit.squared_error == pytest.approx(expected.squared_error, rel=2e-5)
        np.testing.assert_allclose(copy_to_host(fit.to_tensor()), expected.to_tensor(), atol=2e-3)
        assert polyad.certify(fit, array).gap == pytest.approx(polyad.certify(fit, X).gap, abs=1e-5)
        np.testing.assert_allclose(
            copy_to_host(fit.residuals(array, 1)), fit.residuals(X, 1), rtol=1e-6
        )
    for compute_bounds in (polyad.cp_bounds, polyad.tucker_bounds):
        assert compute_bounds(array, 3).relative == pytest.approx(
            compute_bounds(X, 3).relative, rel=1e-5
        )
    assert polyad.select_rank(array, max_rank=4).rank == polyad.select_rank(X, max_rank=4).rank
    for centroids in ("tucker", "rank-one"):
        clustering, expected = (
            polyad.cluster(d, 3, mode=2, centroids=centroids) for d in (array, X)
        )
        assert (
            clustering.labels.tolist()
            == expected.labels.tolist()
            == clustering.predict(array).tolist()
        )
        assert clustering.squared_error == pytest.approx(expected.squared_error, rel=1e-5)


@pytest.mark.parametrize("backend", CONVERTERS)
@pytest.mark.parametrize(("scale", "dtype"), [(1, "f4"), (1e200, "f8"), (1e-200, "f8"), (0, "f8")])
def test_cp_preserves_dtype_and_handles_extreme_scales(backend, scale, dtype):
    values = (X * scale).astype(dtype)
    fit, expected = (polyad.cp(data, 2) for data in (CONVERTERS[backend](values), values))
    assert fit.model.dtype == dtype
    assert (fit.relative_error, fit.norm) == pytest.approx(
        (expected.relative_error, expected.norm), 1e-5
    )


@pytest.mark.parametrize("backend", MAIN_BACKENDS)
def test_cp_fits_exact_data_exactly(backend):
    exact, _ = make_noisy_cp((9, 10, 11), 3, None, field="complex")
    assert polyad.cp(CONVERTERS[backend](exact), 3).relative_error < 1e-12


@pytest.mark.parametrize("backend", MAIN_BACKENDS)
def test_unsupported_operations_raise_input_error(backend, monkeypatch):
    monkeypatch.setattr("polyad.tensors.backend.WORKSPACE_BYTES", 2000)
    array = CONVERTERS[backend](X)
    for call, message in [
        (lambda: polyad.cp(array, 2, mask=X > 0), "Missing values"),
        (lambda: polyad.cp(CONVERTERS[backend](np.where(X > 1, np.nan, X)), 2), "NaN"),
        (lambda: polyad.cp_bounds(array, 2, tighten=True), "tighten"),
        (lambda: polyad.tucker(array, [None] * 3), "all of the"),
        (lambda: polyad.preprocess(array, center_across=0), "Preprocessing"),
        (lambda: polyad.split_half(array, 2), "Split-half"),
    ]:
        with pytest.raises(polyad.InputError, match=message):
            call()


@pytest.mark.parametrize("backend", ["torch", "cuda", "cupy"])
def test_results_use_array_type_device_and_dtype_of_input(backend, tmp_path):
    data = CONVERTERS[backend](X.astype("f4"))
    fit = polyad.cp(data, 2)
    clustering = polyad.cluster(data, 2, mode=0)
    weights, factors = fit
    arrays = [weights, *factors, fit.scores(), fit.transform(data), polyad.tucker(data, 2).core]
    for array in [*arrays, clustering.centroids]:
        assert type(array) is type(data)
        assert array.device == data.device
        assert array.dtype == data.dtype
    assert polyad.performance_index(fit, (weights, factors)).value < 1e-10
    for result in (fit, clustering):
        assert all(polyad.save(result, tmp_path / name) for name in ("a.npz", "a.mat", "a.csv"))
