"""Fits of arrays of any dtype, memory layout, scale and degenerate content."""

import tracemalloc

import numpy as np
import pytest

import polyad
from tests.support import reference
from tests.support.generators import draw_normal, make_noisy_cp

parametrize_decomposition = pytest.mark.parametrize("decompose", [polyad.cp, polyad.tucker])
X, _ = make_noisy_cp((6, 7, 8), 2, 30)


def make_read_only_copy(array):
    array = array.copy()
    array.flags.writeable = False
    return array


@parametrize_decomposition
@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        ((X * 100).astype(np.int16), np.float64),
        ((X * 10 + 150).astype(np.uint8), np.float64),
        (
            np.einsum("i,j,k", [1, 0, 1], [1, 1, 0], [0, 1, 1])
            + np.eye(3)[0] * np.eye(3)[2, :, None]
            > 0,
            np.float64,
        ),
        (X.astype(np.float16), np.float32),
        (X.astype(np.float32), np.float32),
        (X.astype(np.complex64) * 1j, np.complex64),
        (X.astype(">f8"), np.float64),
        (X.astype(np.longdouble), np.float64),
        (X.tolist(), np.float64),
        (np.asfortranarray(X), np.float64),
        (np.repeat(X, 2, axis=1)[::-1, ::2], np.float64),
        (make_read_only_copy(X), np.float64),
        (np.ma.masked_array(X), np.float64),
    ],
)
def test_fit_is_independent_of_dtype_and_memory_layout(decompose, data, dtype):
    original = np.array(data)
    result = decompose(data, 2)
    expected = decompose(
        original.astype(complex if np.iscomplexobj(original) else float, order="C"), 2
    )
    assert result.model.dtype == dtype
    assert result.relative_error == pytest.approx(expected.relative_error, rel=1e-4, abs=1e-12)
    np.testing.assert_allclose(result.to_tensor(), expected.to_tensor(), atol=1e-5 * result.norm)
    np.testing.assert_array_equal(data, original)


@parametrize_decomposition
@pytest.mark.parametrize(
    ("scale", "dtype"),
    [
        (1e200, float),
        (1e-200, float),
        (1e300, complex),
        (1e-305, float),
        (1e25, "f4"),
        (1e-25, "f4"),
    ],
)
def test_fit_is_equivariant_to_extreme_scales(decompose, scale, dtype):
    result = decompose((X * scale).astype(dtype), 2)
    expected = decompose(X, 2)
    assert result.relative_error == pytest.approx(expected.relative_error, rel=1e-5)
    assert result.norm / scale == pytest.approx(np.linalg.norm(X), rel=1e-6)
    np.testing.assert_allclose(result[0] / scale, expected[0], atol=1e-3 * expected.norm)


@parametrize_decomposition
@pytest.mark.parametrize("shape", [(4, 5, 6), (70, 70, 70), (4, 5)])
def test_fit_of_zero_tensor_is_exact(decompose, shape):
    result = decompose(np.zeros(shape), 2)
    assert (result.converged, result.relative_error, result.squared_error) == (True, 0, 0)
    assert not result[0].any()
    np.testing.assert_allclose(np.linalg.norm(result.factors[0], axis=0), 1)


@pytest.mark.parametrize("shape", [(4, 5, 6), (70, 70, 70), (1, 1, 1), (1, 9, 1), (4, 5)])
def test_cp_of_constant_tensor_has_one_nonzero_component(shape):
    fit = polyad.cp(np.full(shape, -2.0), 3)
    np.testing.assert_allclose(fit.weights, [2 * np.prod(shape) ** 0.5, 0, 0])
    assert fit.converged


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.complex128])
@pytest.mark.parametrize("shape", [(10, 11, 12), (70, 80, 90), (6, 6, 6, 6)])
def test_cp_sets_surplus_components_of_exact_data_to_zero(shape, dtype):
    exact, truth = make_noisy_cp(shape, 3, None)
    fit = polyad.cp(exact.astype(dtype), 5)
    np.testing.assert_allclose(fit.weights, [*truth.weights, 0, 0], rtol=1e-5)
    assert fit.converged


@pytest.mark.parametrize("solver", ["auto", "als", "gauss-newton"])
@pytest.mark.parametrize(("shape", "rank"), [((2, 2, 2), 9), ((3, 4, 5), 40), ((3, 4), 6)])
def test_cp_is_exact_when_rank_exceeds_maximal_rank(shape, rank, solver):
    values = draw_normal(0, shape)
    fit = polyad.cp(values, rank, solver=solver)
    assert (fit.rank, fit.converged) == (rank, True)
    assert reference.compute_relative_error(values, fit.to_tensor()) < 1e-12


@parametrize_decomposition
def test_fit_gives_zero_factor_row_for_zero_slice(decompose):
    result = decompose(np.insert(X, 2, 0, axis=1), 2)
    np.testing.assert_allclose(result.factors[1][2], 0, atol=1e-12)
    assert result.relative_error == pytest.approx(decompose(X, 2).relative_error)


def test_fit_is_unaffected_by_singleton_modes():
    padded = X[None, :, :, None, :]
    np.testing.assert_allclose(polyad.cp(padded, 2).weights, polyad.cp(X, 2).weights, 1e-4)
    fit = polyad.tucker(padded, (1, 2, 2, 1, 2))
    assert fit.relative_error == pytest.approx(polyad.tucker(X, 2).relative_error)


@pytest.mark.parametrize(
    ("shape", "dtype", "scale"),
    [
        ((235,) * 3, "f8", 1),
        ((235,) * 3, "f8", 1e200),
        ((295,) * 3, "f4", 1),
        ((10, 160_000, 8), "f8", 1),
    ],
)
def test_large_fit_allocates_under_half_of_input_size(shape, dtype, scale):
    large = (make_noisy_cp(shape, 5, 20)[0] * scale).astype(dtype)
    for decompose, array in [(polyad.cp, large), (polyad.tucker, large), (polyad.cp, large.T)]:
        tracemalloc.start()
        result = decompose(array, 5)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak <= large.nbytes / 2
        assert result.relative_error == pytest.approx(101**-0.5, rel=0.05)
