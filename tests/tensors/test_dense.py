"""`DenseTensor` operations against their definitions, in every memory layout and slab size."""

import numpy as np
import pytest

from polyad.tensors.dense import slabs, unfolding
from polyad.tensors.dense import tensor as dense
from polyad.tensors.dense.tensor import DenseTensor
from polyad.threads import thread_budget
from tests.support import reference
from tests.support.generators import draw_normal, draw_normal_factors, make_noisy_cp

SHAPES = [(9, 7), (6, 7, 8), (3, 70, 4), (60, 3, 4), (2, 3, 50), (4, 1, 5, 6), (3, 4, 3, 4, 3)]
MEMORY_LAYOUTS = {
    "C": lambda X: X,
    "Fortran": np.asfortranarray,
    "rolled": lambda X: np.moveaxis(np.moveaxis(X, 0, -1).copy(), -1, 0),
    "strided": lambda X: np.repeat(X[::-1], 2, axis=-1)[::-1, ..., ::2],
    "single": lambda X: X.astype(np.complex64 if np.iscomplexobj(X) else np.float32),
}


@pytest.fixture(params=["single slab", "slabs", "deferred"])
def _slab_mode(request, monkeypatch):
    """Process the tensor in one slab, in slabs of 10 entries, or also with deferred projections."""
    if request.param != "single slab":
        monkeypatch.setattr(slabs, "SLAB_ENTRIES", 10)
        monkeypatch.setattr(unfolding, "SLAB_ENTRIES", 10)
    if request.param == "deferred":
        monkeypatch.setattr(dense, "WORKSPACE_BYTES", 0)
    with thread_budget.acquire_threads():
        yield


def make_spiked_tensor():
    """Return a rank-4 tensor with one large fibre, which a sample of fibres is likely to miss."""
    X, _ = make_noisy_cp((80, 60, 60), 4, 40)
    X[:, 17, 31] += 0.2 * np.linalg.norm(X) * draw_normal(1, 80) / 80**0.5
    return X


@pytest.mark.usefixtures("_slab_mode")
@pytest.mark.parametrize("layout", MEMORY_LAYOUTS)
@pytest.mark.parametrize("field", ["real", "complex"])
def test_dense_tensor_operations_match_definitions(layout, field):
    for shape in SHAPES:
        stored = MEMORY_LAYOUTS[layout](draw_normal(0, shape, field))
        X = reference.as_double(stored)
        tensor = DenseTensor(stored)
        assert tensor.squared_norm == pytest.approx(np.linalg.norm(X) ** 2)

        factors = draw_normal_factors(shape, 3, field)
        factors_t = [factor.T for factor in factors]
        expected = np.linalg.norm(X - reference.build_cp_tensor(np.ones(3), factors)) ** 2
        assert tensor.compute_cp_slice_errors(factors_t, 0).sum() == pytest.approx(expected)
        visited_modes = []
        for mode, mttkrp_t in tensor.iter_mttkrps(factors_t):
            np.testing.assert_allclose(mttkrp_t.T, reference.compute_mttkrp(X, factors, mode))
            factors[mode] = draw_normal(10 + mode, factors[mode].shape, field)
            factors_t[mode] = factors[mode].T
            visited_modes.append(mode)
        assert sorted(visited_modes) == list(range(X.ndim))

        bases = [np.linalg.qr(factor)[0] for factor in factors]
        core = reference.build_tucker_tensor(X, [basis.conj().T for basis in bases])
        np.testing.assert_allclose(tensor.project_modes(dict(enumerate(bases))).to_array(), core)
        expected = np.linalg.norm(X - reference.build_tucker_tensor(core, bases)) ** 2
        assert tensor.compute_tucker_squared_error(core, dict(enumerate(bases))) == pytest.approx(
            expected
        )

        projected = tensor.project_modes({0: bases[0]})
        for mode in range(X.ndim):
            matrix = reference.unfold(projected.to_array(), mode)
            tail_error = (np.linalg.svd(matrix, compute_uv=False)[1:] ** 2).sum()
            for precise in (False, True):
                subspace = projected.compute_leading_subspace(mode, 1, precise=precise)
                residual = matrix - subspace.get_basis(1) @ (
                    subspace.get_basis(1).conj().T @ matrix
                )
                assert subspace.compute_tail_sum(1) == pytest.approx(tail_error)
                assert np.linalg.norm(residual) ** 2 == pytest.approx(tail_error)


@pytest.mark.parametrize(
    ("X", "rank"),
    [
        pytest.param(make_noisy_cp((80, 60, 60), 4, 30)[0], 4, id="gap"),
        pytest.param(make_noisy_cp((80, 60, 60), 4, 30, field="complex")[0], 4, id="complex gap"),
        pytest.param(make_spiked_tensor(), 4, id="outlying fibre"),
        pytest.param(make_noisy_cp((300, 320), 3, 20)[0], 3, id="square matrix with gap"),
        pytest.param(draw_normal(0, (700, 750)), 3, id="large Gram matrix"),
    ],
)
def test_leading_subspace_matches_svd_on_large_inputs(X, rank):
    matrix = reference.unfold(X, 0)
    basis = DenseTensor(X).compute_leading_subspace(0, rank).get_basis(rank)
    tail_error = (np.linalg.svd(matrix, compute_uv=False)[rank:] ** 2).sum()
    projection_error = np.linalg.norm(matrix - basis @ (basis.conj().T @ matrix)) ** 2
    assert projection_error == pytest.approx(tail_error, rel=1e-6)
