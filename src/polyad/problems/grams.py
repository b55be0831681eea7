"""Operations on the Gram matrices Γ of the normal equations.

For S starts of rank R, Γ has shape (S·R, R): the starts' matrices are stacked, like their
transposed factors of shape (S·R, I). If the entry weights differ between the I slices of the mode,
each slice has its own matrix, and Γ has shape (S·R, R, I).
"""

import numpy as np

from polyad.algebra import Array, compute_gram, get_identity_matrix, solve_positive_semidefinite
from polyad.compiled import load_kernels


def multiply_gram(gram: Array, factor_t: Array) -> Array:
    """Return Γ times `factor_t`, of shape (S·R, I), with the matrix of each start and slice."""
    rank = gram.shape[1]
    if gram.ndim == 2 and len(gram) == rank:
        return np.asarray(gram @ factor_t)
    gram_blocks = gram.reshape(-1, rank, *gram.shape[1:])
    factor_blocks = factor_t.reshape(-1, rank, factor_t.shape[1])
    if gram.ndim == 2:
        product = gram_blocks @ factor_blocks
    else:
        product = np.einsum("nrsi,nsi->nri", gram_blocks, factor_blocks)
    return np.asarray(product).reshape(factor_t.shape)


def solve_normal_equations(gram: Array, mttkrp: Array) -> Array:
    """Return the transposed factor Γ⁻¹·mttkrp, of shape (S·R, I), for each start and slice.

    The result stays finite if Γ is singular: a single system is solved by least norm, and a batch
    with a tiny shift of the diagonal.
    """
    rank = gram.shape[1]
    if gram.ndim == 3:
        solution = np.array(mttkrp, gram.dtype, order="C")
        load_kernels("problems").solve_slice_systems(gram, solution)
        return solution
    if rank == 1:
        return np.asarray(mttkrp / (gram.real + 1e-290))
    if len(gram) == rank:
        return solve_positive_semidefinite(gram, mttkrp)
    blocks = gram.reshape(-1, rank, rank).copy()
    diagonals = blocks.reshape(len(blocks), -1)[:, :: rank + 1]  # A view into `blocks`.
    diagonals += 1e-12 * diagonals + 1e-290
    solution = np.linalg.inv(blocks) @ mttkrp.reshape(len(blocks), rank, -1)
    return np.asarray(solution).reshape(mttkrp.shape)


def add_to_diagonal(gram: Array, values: Array) -> Array:
    """Return Γ with `values`, of shape (S·R,), added to the diagonal of each start's matrices."""
    rank = gram.shape[1]
    diagonal = (values.reshape(-1, rank, 1) * get_identity_matrix(rank)).reshape(-1, rank)
    return np.asarray(gram + (diagonal if gram.ndim == 2 else diagonal[..., None]))


def get_slice_grams(gram: Array) -> Array:
    """Return one start's Γ as a view of shape (I, R, R), or (1, R, R) if all slices share it."""
    return np.moveaxis(np.atleast_3d(gram), 2, 0)


def compute_component_gram(gram: Array, factor_t: Array) -> Array:
    """Return the (R, R) weighted inner products of a CP model's rank-one components.

    They are computed from the Γ and the transposed factor (R, I) of any one mode.
    """
    if gram.ndim == 2:
        return np.asarray(gram * compute_gram(factor_t))
    return np.asarray(np.einsum("rsi,ri,si->rs", gram, factor_t.conj(), factor_t))
