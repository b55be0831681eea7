"""Flattenings of a core that have a low rank for CP models, but not for Tucker models.

Each bound here splits u·M + E into parts, as in `split_inequality`, and returns an upper bound on
their retained squared norm Σ sₙ². M is the core of a CP model, E is its residual, and u is the
fraction of the model that is assigned to the core. E is mapped to matrices that are orthogonal to
the rows and columns of M's flattenings, so that if it is small enough, only M is retained.
docs/proof.md has the derivation.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations, permutations
from math import inf, prod, sqrt

import numpy as np
import scipy

from polyad.algebra import (
    Array,
    compute_gram,
    compute_khatri_rao,
    compute_squared_norm,
    orthonormalize_columns,
    reconstruct_cp_tensor,
)
from polyad.bounds.split_inequality import bound_leading_eigenvalue_sum, bound_retained_squared_norm
from polyad.solvers.cp import Terms
from polyad.tensors.dense.tensor import DenseTensor

MAX_GRAM_SIZE = 1024
"""The maximum side of a flattening's Gram matrix, whose eigenvalues cost O(R⁶) at rank R."""

CG_DAMPING = 1e-5
"""Regularises the sum of the projections, which is singular along the tangents of the model."""


def iter_core_split_bounds(terms: Terms, residual: Array, model_fraction: float) -> Iterator[float]:
    """Yield an upper bound on Σ sₙ² for each split of a core that applies, most promising first.

    With three modes longer than 1, the splits are Koszul flattenings, one for each admissible order
    of the modes. With more, there is one split, into the unfoldings over pairs of modes. A split
    for which the residual is too large yields infinity.

    Args:
        terms: The CP model M of the core.
        residual: E, the core of the data minus M.
        model_fraction: u, the fraction of the model that is assigned to the core.
    """
    rank = len(terms.weights)
    shape = residual.shape
    modes = [mode for mode, size in enumerate(shape) if size > 1]
    if len(modes) > 3 and prod(sorted(shape)[-2:]) <= MAX_GRAM_SIZE:
        yield _bound_mode_pair_split(terms, residual, model_fraction, modes)
    elif len(modes) == 3 and 2 < rank <= sqrt(MAX_GRAM_SIZE):
        # The first mode needs no independent columns, so it suits the most collinear factor.
        modes.sort(key=lambda mode: abs(np.linalg.det(compute_gram(terms.factors_t[mode]))))
        singleton_modes = [mode for mode in range(len(shape)) if mode not in modes]
        weights = terms.weights * np.prod(
            [terms.factors_t[mode][:, 0] for mode in singleton_modes], axis=0
        )
        for order in permutations(modes):
            if shape[order[0]] > 2 and shape[order[1]] == shape[order[2]] == rank:
                transposed = residual.transpose([*order, *singleton_modes]).reshape(-1, rank, rank)
                transposed_terms = Terms(weights, [terms.factors_t[mode] for mode in order])
                yield _bound_koszul_split(transposed_terms, transposed, model_fraction)


def _bound_koszul_split(terms: Terms, residual: Array, model_fraction: float) -> float:
    """Return an upper bound on the retained squared norm of a core's Koszul flattening.

    The flattening K(T)[a, j; p, q, k] = (δ(a, p) T[q, j, k] − δ(a, q) T[p, j, k]) / √(2I − 2)
    preserves norms, and has rank at most R(I − 1) for a CP model of rank R. The part is
    (K(S) + UZ) / √u, with UZ from `_compute_koszul_preimage` and S = u·M + E − K*(UZ). Only its
    Gram matrix is formed.

    Args:
        terms: The CP model M of the core, of rank R.
        residual: E, of shape (I, R, R).
        model_fraction: u, the fraction of the model that is assigned to the core.

    Returns:
        The bound, or infinity if E is too large for it to reach the model's error.
    """
    size = len(residual)
    rank = len(terms.weights)
    # The weakest term limits the least non-zero singular value of K(u·M), which UZ must not exceed.
    max_eigenvalue = (model_fraction * abs(terms.weights).min()) ** 2 / (size - 1)
    if compute_squared_norm(residual) > rank * max_eigenvalue:
        return inf
    U, Z = _compute_koszul_preimage(terms.factors_t, residual)
    z_gram = compute_gram(Z.reshape(rank, -1)).T
    if np.linalg.eigvalsh(z_gram)[-1] > max_eigenvalue:
        return inf
    scale = sqrt(2 / (size - 1))
    adjoint_image = scale * np.tensordot(U.reshape(size, rank, rank), Z, ([2, 0], [0, 1]))  # K*(UZ)
    S = (
        model_fraction * reconstruct_cp_tensor(terms.to_weighted_factors())
        + residual
        - adjoint_image.swapaxes(0, 1)
    )
    # The Gram matrix of K(S).
    slice_products = np.tensordot(S, S.conj(), (2, 2)) / (size - 1)
    gram = np.kron(np.eye(size), np.trace(slice_products, axis1=0, axis2=2))
    gram -= slice_products.transpose(2, 1, 0, 3).reshape(gram.shape)
    # The cross terms and the Gram matrix of UZ are one matrix plus its conjugate transpose.
    cross_products = scale * np.tensordot(S, Z.conj(), ([0, 2], [2, 3])).transpose(2, 0, 1)
    half_update = (cross_products.reshape(-1, rank) + U @ z_gram / 2) @ U.conj().T
    gram += half_update + half_update.conj().T
    squared_norm = 2 * (compute_squared_norm(S) + compute_squared_norm(Z))
    retained_squared_norm = bound_leading_eigenvalue_sum(
        gram, rank * (size - 1), summation_length=Z[0].size, squared_norm=squared_norm
    )
    return retained_squared_norm / model_fraction


def _compute_koszul_preimage(factors_t: Sequence[Array], residual: Array) -> tuple[Array, Array]:
    """Return factors U and Z of a matrix that the adjoint Koszul flattening K* maps to a residual.

    If the model M is stationary, K*(UZ) = E, and UZ is orthogonal to the rows and columns of K(M).

    Args:
        factors_t: M's transposed factors, with unit rows, of shapes (R, I), (R, R) and (R, R).
        residual: E, of shape (I, R, R).

    Returns:
        U, of shape (I·R, R), with orthonormal columns; and Z, of shape (R, I, I, R), which is
        antisymmetric in its two middle axes.
    """
    a_t, b_t, c_t = factors_t
    residual_fibers = (b_t.conj() @ residual @ c_t.conj().T).transpose(1, 2, 0)
    cosines = compute_gram(a_t).T[..., None]
    # Entry (r, s) is the shortest vector whose inner products with aᵣ and aₛ are 1 and 0.
    pair_duals = (a_t[:, None] - cosines * a_t) / np.maximum(1 - abs(cosines) ** 2, 1e-8)
    b_duals, c_duals = np.linalg.pinv(np.array([b_t, c_t])).conj().mT
    U, triangle = np.linalg.qr(compute_khatri_rao([a_t.conj(), b_duals]).T)
    outer_products = np.tensordot(
        pair_duals[..., None] * residual_fibers[:, :, None], c_duals, (1, 0)
    )
    Z = np.tensordot(triangle * sqrt((a_t.shape[1] - 1) / 2), outer_products, 1)
    return U, Z - Z.swapaxes(1, 2)


def _bound_mode_pair_split(
    terms: Terms, residual: Array, model_fraction: float, modes: Sequence[int]
) -> float:
    """Return an upper bound on Σ sₙ² for a core's unfoldings whose rows run over two modes.

    Each has rank at most R for a CP model. Conjugate gradients find the minimum-norm parts that
    sum to E and are orthogonal to the rows and columns of M's unfoldings. The remainder of
    u·M + E is divided equally among the unfoldings.

    Args:
        terms: The CP model M of the core, of rank R.
        residual: E, the core of the data minus M.
        model_fraction: u, the fraction of the model that is assigned to the core.
        modes: The modes that are longer than 1, of which there are at least four.

    Returns:
        The bound, or infinity if E is too large for it to reach the model's error.
    """
    pairs = list(combinations(modes, 2))
    if len(modes) == 4:  # The last three pairs give the transposes of the first three.
        pairs = pairs[:3]
    # Above this limit, no parts that sum to E can all be smaller than the weakest term.
    max_squared_norm = sqrt(residual.size) * (model_fraction * abs(terms.weights).min()) ** 2
    if compute_squared_norm(residual) > max_squared_norm:
        return inf

    def compute_model_basis(side_modes: Sequence[int]) -> Array:
        """Return an orthonormal basis of the Khatri–Rao product of these modes' factors."""
        product = compute_khatri_rao([terms.factors_t[mode] for mode in side_modes]).T
        return orthonormalize_columns(product[:, : len(product)])

    unfoldings = [(pair, [n for n in range(residual.ndim) if n not in pair]) for pair in pairs]
    bases = [[compute_model_basis(side_modes) for side_modes in sides] for sides in unfoldings]

    def iter_orthogonal_projections(values: Array) -> Iterator[Array]:
        """Yield `values` as a tensor, with M's row and column spaces in each unfolding removed."""
        for (pair, other_modes), (left_basis, right_basis) in zip(unfoldings, bases, strict=True):
            order = [*pair, *other_modes]
            transposed = values.reshape(residual.shape).transpose(order)
            matrix = transposed.reshape(len(left_basis), -1)
            matrix = matrix - left_basis @ (left_basis.conj().T @ matrix)
            matrix -= (matrix @ right_basis.conj()) @ right_basis.T
            yield matrix.reshape(transposed.shape).transpose(np.argsort(order))

    def sum_damped_projections(values: Array) -> Array:
        """Return the sum of the projections of the flat `values`, plus `CG_DAMPING` · `values`."""
        projections = iter_orthogonal_projections(values)
        return sum((projection.ravel() for projection in projections), start=CG_DAMPING * values)

    operator = scipy.sparse.linalg.LinearOperator(
        (residual.size, residual.size), sum_damped_projections, dtype=residual.dtype
    )
    multipliers = scipy.sparse.linalg.cg(operator, residual.ravel(), rtol=1e-4, maxiter=40)[0]
    parts = list(iter_orthogonal_projections(multipliers))
    common_part = (
        model_fraction * reconstruct_cp_tensor(terms.to_weighted_factors()) + residual - sum(parts)
    ) / len(parts)
    retained_squared_norm = sum(
        bound_retained_squared_norm(DenseTensor(common_part + part), pair, len(terms.weights))
        for part, pair in zip(parts, pairs, strict=True)
    )
    return retained_squared_norm * len(parts) / model_fraction
