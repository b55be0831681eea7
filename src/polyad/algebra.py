"""Small dense linear and multilinear algebra, shared by every layer.

Solvers store a CP factor transposed, as `factor_t` of shape (R, I), so that each component is
contiguous in memory and the factors of several starts stack into one matrix.
"""

from collections.abc import Mapping, Sequence
from functools import cache, lru_cache, reduce
from math import prod
from operator import add, mul
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import get_blas_funcs, get_lapack_funcs

Array = NDArray[Any]

EPS = float(np.finfo(np.float64).eps)  # The machine epsilon of float64.

# A Cholesky pivot of at most this fraction of its diagonal entry marks a singular matrix.
MIN_RELATIVE_PIVOT = 1e-13

# Seeded Gaussian matrices of this many entries or more are not cached, to bound the cache's memory.
MAX_CACHED_GAUSSIAN_SIZE = 2**16

# The number of elements in the temporary arrays of `evaluate_tucker_entries`.
TUCKER_BATCH_ELEMENTS = 2**20


@cache
def get_lapack_routine(name: str, dtype: np.dtype[Any]) -> Any:
    """Return the LAPACK routine `name`, such as "potrf", for arrays of `dtype`.

    On small matrices, SciPy's high-level wrappers cost more than the routine itself.
    """
    return get_lapack_funcs(name, dtype=dtype)


@cache
def _get_triangular_solver(dtype: np.dtype[Any]) -> Any:
    """Return the BLAS routine trsm, which solves triangular systems, for arrays of `dtype`."""
    return get_blas_funcs("trsm", dtype=dtype)


@cache
def get_identity_matrix(size: int) -> Array:
    """Return a cached identity matrix of shape (size, size), which must not be modified."""
    return np.eye(size)


def compute_squared_norm(array: Array) -> float:
    """Return the squared Frobenius norm Σ|array|² of an array of any shape."""
    flat = array.ravel("K")
    return float(np.vdot(flat, flat).real)


def compute_slice_squared_norms(values: Array, mode: int) -> Array:
    """Return the squared Frobenius norm of each slice of `values` along `mode`, of shape (Iₙ,)."""
    blocks = values.reshape(prod(values.shape[:mode]), values.shape[mode], -1)
    return np.asarray(np.einsum("aib,aib->i", blocks.conj(), blocks).real)


def unfold_tensor(values: Array, mode: int) -> Array:
    """Return the unfolding along `mode`, of shape (Iₙ, size / Iₙ), with its columns in C order."""
    return np.moveaxis(values, mode, 0).reshape(values.shape[mode], -1)


def compute_khatri_rao(factors_t: Sequence[Array]) -> Array:
    """Return the transposed Khatri–Rao product, of shape (R, ΠIₙ), of factors of shape (R, Iₙ).

    Row r is the Kronecker product of the factors' rows r, with the last factor varying fastest.
    """
    product = factors_t[0]
    for factor_t in factors_t[1:]:
        product = (product[:, :, None] * factor_t[:, None, :]).reshape(
            len(factor_t), product.shape[1] * factor_t.shape[1]
        )
    return product


def compute_gram(factor_t: Array) -> Array:
    """Return the Gram matrix conj(factor_t) @ factor_t.T, of shape (R, R), of an (R, I) array."""
    return np.dot(factor_t.conj(), factor_t.T)  # type: ignore[no-any-return]


def compute_hadamard_gram(grams: Sequence[Array], skip_mode: int | None = None) -> Array:
    """Return the elementwise product of the modes' Gram matrices, omitting that of `skip_mode`."""
    if skip_mode is not None:
        grams = [*grams[:skip_mode], *grams[skip_mode + 1 :]]
    return reduce(mul, grams)


def compute_max_off_diagonal(matrix: Array) -> float:
    """Return the largest off-diagonal magnitude of a square matrix, capped at 1.

    For the Gram matrix of unit vectors this is their coherence, which is 0 for a single vector.
    """
    return min(float(abs(matrix - np.diag(matrix.diagonal())).max()), 1.0)


def normalize_rows(matrix: Array) -> tuple[Array, Array]:
    """Return `matrix` (R, I) with rows of Euclidean norm 1, and the original norms (R,).

    A zero row becomes (1, 0, …, 0), and its norm is returned as 0.
    """
    norms = np.sqrt(np.vecdot(matrix, matrix).real)
    if all(norms.tolist()):
        return matrix / norms[..., None], norms
    is_zero = norms == 0
    normalized = matrix / np.where(is_zero, 1, norms)[..., None]
    normalized[is_zero, 0] = 1
    return normalized, norms


def is_positive_definite(matrix: Array) -> bool:
    """Return True if the Cholesky factorization of the Hermitian `matrix` succeeds."""
    _, info = get_lapack_routine("potrf", matrix.dtype)(matrix)
    return not info


def solve_positive_semidefinite(matrix: Array, rhs: Array) -> Array:
    """Solve matrix @ x = rhs by Cholesky, or by a pseudoinverse if `matrix` is nearly singular.

    The pseudoinverse is taken after scaling `matrix` to a unit diagonal.

    Args:
        matrix: A Hermitian positive semidefinite matrix of shape (R, R).
        rhs: The right-hand side, of shape (R,) or (R, K). The solution has the same shape.
    """
    # Transposed, both arrays are already in Fortran order, so LAPACK needs no reordered copy.
    # The positional arguments are lower=False and clean=False.
    cholesky, info = get_lapack_routine("potrf", rhs.dtype)(matrix.T, 0, 0)
    if not info:
        relative_pivots = (cholesky.diagonal() ** 2 / matrix.diagonal()).real
        if min(relative_pivots.tolist()) > MIN_RELATIVE_PIVOT:
            solve_triangular = _get_triangular_solver(rhs.dtype)
            intermediate = solve_triangular(1, cholesky, rhs.reshape(len(rhs), -1).T, side=1)
            solution: Array = solve_triangular(
                1, cholesky, intermediate, side=1, trans_a=2, overwrite_b=1
            )
            return solution.T.reshape(rhs.shape)
    norms = np.sqrt(matrix.diagonal().real)
    norms[norms == 0] = 1
    scales = np.outer(norms, norms)
    inverse = np.linalg.pinv(matrix / scales, rtol=len(matrix) * EPS, hermitian=True)
    return np.asarray((inverse / scales) @ rhs)


def orthonormalize_columns(matrix: Array) -> Array:
    """Return the factor Q of the thin QR factorization of `matrix`, of shape (I, K) with K ≤ I."""
    reflectors, tau, *_ = get_lapack_routine("geqrf", matrix.dtype)(matrix)
    q, *_ = get_lapack_routine("orgqr", matrix.dtype)(reflectors, tau, overwrite_a=True)
    return np.asarray(q)


def compute_lq_triangle(matrix: Array) -> Array:
    """Return the lower triangular factor L of the LQ factorization of `matrix`, of shape (R, I).

    L has shape (R, min(R, I)), and its rows have the same inner products as those of `matrix`.
    """
    return np.asarray(np.linalg.qr(matrix.T, mode="r")).T


def build_real_basis(size: int, dtype: np.dtype[Any]) -> Array:
    """Return columns that are a basis over the reals of the vectors of this `size` and `dtype`.

    This is the identity I, or [I, iI] of shape (size, 2·size) for a complex `dtype`.
    """
    return np.hstack([np.eye(size), 1j * np.eye(size)]) if dtype.kind == "c" else np.eye(size)


def absorb_weights(weights: Array, factors_t: Sequence[Array]) -> list[Array]:
    """Return the transposed factors (R, Iₙ), with the first's rows scaled by `weights` (R,)."""
    return [weights[:, None] * factors_t[0], *factors_t[1:]]


def draw_gaussian(rng: np.random.Generator, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Draw a standard normal array in double precision, which is complex if `dtype` is.

    The real and imaginary parts of a complex entry each have variance 1.
    """
    if dtype.kind == "c":
        return rng.standard_normal((*shape, 2)).view(np.complex128)[..., 0]
    return rng.standard_normal(shape)


def get_seeded_gaussian(n_rows: int, n_columns: int, dtype: np.dtype[Any]) -> Array:
    """Return a read-only Gaussian matrix drawn with seed 0, from a cache if it is small."""
    if n_rows * n_columns < MAX_CACHED_GAUSSIAN_SIZE:
        return _get_cached_gaussian(n_rows, n_columns, dtype)
    return _draw_seeded_gaussian(n_rows, n_columns, dtype)


def _draw_seeded_gaussian(n_rows: int, n_columns: int, dtype: np.dtype[Any]) -> Array:
    """Draw a read-only standard normal matrix from a new generator with seed 0."""
    matrix = draw_gaussian(np.random.default_rng(0), (n_rows, n_columns), dtype)
    matrix.flags.writeable = False
    return matrix


_get_cached_gaussian = lru_cache(maxsize=16)(_draw_seeded_gaussian)


def compute_mode_product(values: Array, matrix: Array, mode: int) -> Array:
    """Return the mode-n product: each fibre of `values` along `mode`, multiplied by `matrix`.

    `matrix` has shape (J, Iₙ), and the result has size J in `mode`.
    """
    leading_shape = values.shape[:mode]
    trailing_shape = values.shape[mode + 1 :]
    size = values.shape[mode]
    if prod(trailing_shape) != 1:
        product = matrix @ values.reshape(prod(leading_shape), size, -1)
    elif len(matrix) < size:  # BLAS is faster at a wide product than at a tall one.
        product = (matrix @ values.reshape(-1, size).T).T
    else:
        product = values.reshape(-1, size) @ matrix.T
    return np.asarray(product).reshape(*leading_shape, len(matrix), *trailing_shape)


def reconstruct_cp_tensor(factors_t: Sequence[Array]) -> Array:
    """Return the dense tensor Σᵣ a₁ᵣ ⊗ … ⊗ a_Nᵣ, from transposed CP factors of shape (R, Iₙ)."""
    shape = [factor_t.shape[1] for factor_t in factors_t]
    split = _choose_balanced_split(shape)
    unfolding = compute_khatri_rao(factors_t[:split]).T @ compute_khatri_rao(factors_t[split:])
    return np.asarray(unfolding).reshape(shape)


def compute_cp_tangent(factors_t: Sequence[Array], tangents: Sequence[Array]) -> Array:
    """Return the directional derivative of `reconstruct_cp_tensor(factors_t)`, as a dense tensor.

    `tangents` holds the direction of each transposed factor, with the same shape (R, Iₙ).
    """
    shape = [factor_t.shape[1] for factor_t in factors_t]

    def differentiate_khatri_rao(modes: range) -> tuple[Array, Array]:
        """Return the Khatri–Rao product of these modes, and its derivative by the product rule."""
        product = compute_khatri_rao([factors_t[mode] for mode in modes])
        summands = (
            compute_khatri_rao([tangents[n] if n == varied_mode else factors_t[n] for n in modes])
            for varied_mode in modes
        )
        return product, reduce(add, summands)

    split = _choose_balanced_split(shape)
    left, left_derivative = differentiate_khatri_rao(range(split))
    right, right_derivative = differentiate_khatri_rao(range(split, len(shape)))
    unfolding = np.vstack([left, left_derivative]).T @ np.vstack([right_derivative, right])
    return np.asarray(unfolding).reshape(shape)


def _choose_balanced_split(shape: Sequence[int]) -> int:
    """Return the n that minimizes prod(shape[:n]) + prod(shape[n:]): the most square unfolding."""
    return min(range(1, len(shape)), key=lambda n: prod(shape[:n]) + prod(shape[n:]))


def reconstruct_tucker_tensor(core: Array, factors: Mapping[int, Array]) -> Array:
    """Return the product of `core` with each mode's matrix in `factors`, of shape (Iₙ, Rₙ).

    The modes that expand least come first, which keeps the intermediate arrays small.
    """
    for mode in sorted(factors, key=lambda n: len(factors[n]) / core.shape[n]):
        core = compute_mode_product(core, factors[mode], mode)
    return core


def evaluate_tucker_entries(core: Array, bases: Mapping[int, Array], indices: Array) -> Array:
    """Return a Tucker model's values at given entries, without forming the dense tensor.

    Args:
        core: The core, of order N.
        bases: The factor (Iₙ, Rₙ) of each truncated mode. Other modes index the core directly.
        indices: The coordinates of the entries, of shape (N, n_entries).
    """
    untruncated_modes = [mode for mode in range(core.ndim) if mode not in bases]
    permuted_core = core.transpose([*untruncated_modes, *bases])
    elements_per_entry = prod(permuted_core.shape[len(untruncated_modes) :])
    batch_size = max(TUCKER_BATCH_ELEMENTS // elements_per_entry, 1)
    batches = [np.zeros(0, core.dtype)]
    for offset in range(0, indices.shape[1], batch_size):
        coordinates = indices[:, offset : offset + batch_size]
        if untruncated_modes:
            values = permuted_core[tuple(coordinates[untruncated_modes])]
        else:
            values = permuted_core[None]
        for mode, basis in bases.items():
            # `vecmat` conjugates its first argument.
            values = np.vecmat(
                basis[coordinates[mode]].conj(), values.reshape(len(values), basis.shape[1], -1)
            )
        batches.append(values.ravel())
    return np.concatenate(batches)


def compute_grid_indices(differences: Array, step: float) -> Array:
    """Return the indices of K + 1 points on a regular grid, from their K consecutive `differences`.

    The first index is 0. Each difference is rounded to a multiple of `step`, and counts as at least
    one step. The indices are returned as floats.
    """
    return np.append(0, np.maximum(np.rint(differences / step), 1).cumsum())
