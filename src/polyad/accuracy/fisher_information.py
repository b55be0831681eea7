"""Assembly and inversion of the Fisher information of a CP model under Gaussian noise.

The information is F = KᴴWK, where K is the Jacobian of the model's tensor with respect to the
entries of its factors and W holds the entry weights. K is never formed. Parameters are ordered by
mode, then by component, then by slice: each transposed factor, of shape (R, Iₙ), is flattened.
"""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
import scipy.linalg

from polyad.algebra import EPS, Array, build_real_basis, get_lapack_routine

# The ridge for an information matrix of unit-norm factors and entry weights of mean 1. It is above
# the rounding error of that matrix, and gives an unidentifiable direction a variance of 1e11.
INFORMATION_RIDGE = 1e-11
# Without a ridge, a reciprocal condition number below this calls for a rank-revealing method.
MIN_CHOLESKY_RCOND = 1e-11


class InverseInformation(NamedTuple):
    """The inverse of an information matrix over P parameters, in factored form.

    Attributes:
        root: (P, K). The covariance is root @ rootᴴ, apart from the null space.
        null_space: (P, P − K): an orthonormal basis of the directions of infinite variance.
    """

    root: Array
    null_space: Array


class SchurComplement(NamedTuple):
    """The result of eliminating one mode, of size I, from the information. P parameters remain.

    Attributes:
        information: (P, P): the information on the remaining modes.
        slice_covariances: (I, R, R): each eliminated slice's covariance, given the remaining modes.
        regression: (R·I, P). An error e in the remaining modes causes an error of
            −regression @ e in the eliminated one.
    """

    information: Array
    slice_covariances: Array
    regression: Array


class FisherInformation:
    """The Fisher information for noise of variance 1, stored as one block for each pair of modes.

    Args:
        factors_t: The transposed factors, of shapes (R, Iₙ). Component weights, if any, must have
            been multiplied into them.
        entry_weights: The weight of each entry, 0 where it is missing. A mode along which the
            weights are constant may have size 1, and then costs only a Gram matrix. None stands
            for complete, unweighted data.
    """

    def __init__(self, factors_t: Sequence[Array], entry_weights: Array | None = None) -> None:
        """Compute the per-slice and cross-mode blocks. `entry_weights=None` means all ones."""
        if entry_weights is None:
            entry_weights = np.ones((1,) * len(factors_t))
        self._factors_t = factors_t
        # The diagonal block of a mode is itself block diagonal, with an (R, R) block per slice.
        self._slice_blocks: dict[int, Array] = {}
        self._cross_blocks: dict[tuple[int, int], Array] = {}
        rank = len(factors_t[0])
        products = [(f.conj()[:, None] * f).reshape(rank**2, -1) for f in factors_t]
        for n, m in combinations(range(len(factors_t)), 2):
            contracted = _contract_other_modes(entry_weights, products, n, m)
            self._slice_blocks[n] = np.matvec(contracted, products[m]).T.reshape(-1, rank, rank)
            self._slice_blocks[m] = np.matvec(contracted.mT, products[n]).T.reshape(-1, rank, rank)
            contracted = contracted.reshape(rank, rank, *contracted.shape[1:])
            block = np.einsum("rsij,si,rj->risj", contracted, factors_t[n], factors_t[m].conj())
            self._cross_blocks[n, m] = block.reshape(factors_t[n].size, -1)

    def to_matrix(self, *, scale_mode: int | None = None) -> Array:
        """Return the information as a Hermitian matrix of order R·ΣIₙ.

        Args:
            scale_mode: The mode that carries each component's scale. In every other mode aaᴴ is
                added for each column a, which must have unit norm. That removes the scaling
                indeterminacy and changes the variance of no direction. None returns KᴴWK itself.
        """
        return self._assemble_modes(range(len(self._factors_t)), scale_mode)

    def eliminate_mode(self, mode: int, ridge: float) -> SchurComplement:
        """Eliminate `mode` slice by slice, at a cost linear in its size.

        The factors must have unit-norm columns, and `mode` acts as the `scale_mode` of `to_matrix`.
        `ridge` is added to the diagonal of each of its slices' blocks.
        """
        remaining_modes = [n for n in range(len(self._factors_t)) if n != mode]
        information = self._assemble_modes(remaining_modes, scale_mode=mode)
        slice_covariances = invert_slice_blocks(self._slice_blocks[mode], ridge)
        coupling = np.hstack([self._get_cross_block(mode, n) for n in remaining_modes])
        coupling_by_slice = coupling.reshape(*self._factors_t[mode].shape, -1).swapaxes(0, 1)
        regression = (slice_covariances @ coupling_by_slice).swapaxes(0, 1).reshape(coupling.shape)
        information -= coupling.conj().T @ regression
        return SchurComplement(information, slice_covariances, regression)

    def _get_cross_block(self, n: int, m: int) -> Array:
        """Return the (R·Iₙ, R·Iₘ) block of two different modes."""
        return self._cross_blocks[n, m] if n < m else self._cross_blocks[m, n].conj().T

    def _assemble_modes(self, modes: Sequence[int], scale_mode: int | None) -> Array:
        """Return the principal submatrix for `modes`, with `scale_mode` as in `to_matrix`."""
        offsets = np.cumsum([0, *(self._factors_t[n].size for n in modes)])
        spans = {n: slice(offsets[k], offsets[k + 1]) for k, n in enumerate(modes)}
        matrix = np.zeros((offsets[-1], offsets[-1]), self._slice_blocks[0].dtype)
        for n, m in combinations(modes, 2):
            matrix[spans[n], spans[m]] = self._get_cross_block(n, m)
            matrix[spans[m], spans[n]] = self._get_cross_block(m, n)
        for n in modes:
            factor_t = self._factors_t[n]
            diagonal_block = matrix[spans[n], spans[n]]
            by_component = np.arange(factor_t.size).reshape(factor_t.shape)
            by_slice = by_component.T
            diagonal_block[by_slice[:, :, None], by_slice[:, None, :]] = self._slice_blocks[n]
            if scale_mode is not None and n != scale_mode:
                projectors = np.einsum("ri,rj->rij", factor_t, factor_t.conj())
                diagonal_block[by_component[:, :, None], by_component[:, None, :]] += projectors
        return matrix


def _contract_other_modes(entry_weights: Array, products: Sequence[Array], n: int, m: int) -> Array:
    """Contract `entry_weights` with `products` over every mode but n and m.

    `products[k]`, of shape (R², Iₖ), holds the entrywise products of all pairs of mode k's columns.
    The result has shape (R², Iₙ, Iₘ), and may be a broadcast view.
    """
    order = len(products)
    n_pairs = len(products[0])
    pair_axis = order
    # The vector of ones supplies the pair axis for a matrix, which has no other mode.
    operands: list[object] = [entry_weights, range(order), np.ones(n_pairs), [pair_axis]]
    for k in range(order):
        if k not in (n, m):
            is_constant = entry_weights.shape[k] == 1
            operand = products[k].sum(axis=1, keepdims=True) if is_constant else products[k]
            operands += [operand, [pair_axis, k]]
    contracted = np.einsum(*operands, [pair_axis, n, m], optimize=True)  # type: ignore[call-overload]
    return np.broadcast_to(contracted, (n_pairs, products[n].shape[1], products[m].shape[1]))


def invert_information(
    information: Array, *, ridge: float = 0.0, rtol: float = 20 * EPS, indices: Array | None = None
) -> InverseInformation:
    """Invert `information` + `ridge`·I, by Cholesky if that is reliable and otherwise by `eigh`.

    An eigenvalue of `information` within rounding error of zero counts as exactly zero. Its
    eigenvector then has variance 1/`ridge`, or, if `ridge` is 0, belongs to the null space.

    Args:
        information: (P, P), Hermitian and positive semidefinite up to rounding. It is not modified.
        ridge: A non-negative precision that is added in every direction.
        rtol: The rounding error of an eigenvalue, relative to the largest one.
        indices: The parameters whose rows of the result are computed. By default, all are.
    """
    size = len(information)
    dtype = information.dtype
    cholesky = np.array(information, order="F")
    cholesky[np.diag_indices(size)] += ridge
    cholesky, has_failed = get_lapack_routine("potrf", dtype)(cholesky, overwrite_a=True)
    if not has_failed and (ridge > 0 or _is_well_conditioned(information, cholesky)):
        if indices is None:
            root = get_lapack_routine("trtri", dtype)(cholesky, overwrite_c=True)[0]
        else:
            unit_vectors = np.equal.outer(np.arange(size), indices).astype(dtype)
            root = scipy.linalg.solve_triangular(cholesky, unit_vectors, trans="T").T
        return InverseInformation(root, np.empty((len(root), 0), dtype))
    del cholesky  # Release its memory before the eigendecomposition.

    eigenvalues, eigenvectors = scipy.linalg.eigh(information)
    tolerance = rtol * eigenvalues[-1]
    if eigenvalues[0] < -tolerance:
        # Cancellation in a Schur complement: the negative eigenvalue measures the rounding error.
        tolerance = -10 * eigenvalues[0]
    precisions = np.where(eigenvalues > tolerance, eigenvalues, 0) + ridge
    is_null = precisions == 0
    if indices is not None:
        eigenvectors = eigenvectors[indices]
    root = eigenvectors[:, ~is_null] / np.sqrt(precisions[~is_null])
    return InverseInformation(root, eigenvectors[:, is_null])


def _is_well_conditioned(matrix: Array, cholesky: Array) -> bool:
    """Return True if LAPACK's estimate of 1/cond₁(`matrix`) exceeds `MIN_CHOLESKY_RCOND`."""
    rcond = get_lapack_routine("pocon", matrix.dtype)(cholesky, np.linalg.norm(matrix, 1))[0]
    return bool(rcond > MIN_CHOLESKY_RCOND)


def invert_slice_blocks(blocks: Array, ridge: float) -> Array:
    """Return (B + `ridge`·I)⁻¹ for each (R, R) block B on the last two axes, with `ridge` > 0.

    This is `invert_information` for a block-diagonal matrix, vectorized over the blocks.
    """
    return np.linalg.inv(blocks + ridge * np.eye(blocks.shape[-1]))


def compute_constrained_covariance_root(
    information: Array, factors_t: Mapping[int, Array], tangents: Mapping[int, Array], ridge: float
) -> Array:
    """Return C such that CCᴴ = U(UᴴFU + `ridge`·I)⁻¹Uᴴ, the bound under equality constraints.

    U is a block-diagonal basis, over the reals, of the perturbations that preserve the constraints.

    Args:
        information: F, of shape (P, P).
        factors_t: The transposed factor of each mode that F covers, in F's order.
        tangents: The (R, Iₙ, Kₙ) block of U for each constrained mode. Other modes are free.
        ridge: As in `invert_information`, and positive.
    """
    if not tangents:
        return invert_information(information, ridge=ridge).root
    basis = scipy.linalg.block_diag(
        *(
            tangents[n].reshape(f.size, -1) if n in tangents else build_real_basis(f.size, f.dtype)
            for n, f in factors_t.items()
        )
    )
    # Circular noise has half of its variance in the real part and half in the imaginary part.
    noise_variance = 0.5 if information.dtype.kind == "c" else 1.0
    restricted = (basis.conj().T @ information @ basis).real
    return np.asarray(
        basis @ invert_information(restricted, ridge=ridge).root * noise_variance**0.5
    )
