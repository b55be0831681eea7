"""The constraint that a factor has orthogonal columns."""

from typing import Any

import numpy as np
import scipy

from polyad.algebra import Array, build_real_basis
from polyad.errors import InputError
from polyad.models.layout import Layout
from polyad.problems.grams import get_slice_grams, multiply_gram
from polyad.solvers.constraints.base import TRACE, Constraint
from polyad.solvers.rank_one import compute_slice_rank_one_factors
from polyad.tensors.protocol import Tensor

# Majorization steps in one update under entry weights. They reuse the MTTKRP, which costs far more.
MAJORIZATION_STEP_COUNT = 4


class OrthogonalConstraint(Constraint):
    """Orthogonal columns, updated by a Procrustes step (Ding et al., theorem 3.1)."""

    name = "orthogonal"
    is_sign_sensitive = False
    enforces_orthogonality = True

    def bind_to_mode(
        self, layout: Layout, mode: int, rank: int, dtype: np.dtype[Any]
    ) -> Constraint:
        """Return this constraint, or raise `InputError` if `rank` exceeds the observed slices."""
        observed_count = layout.shape[mode] - len(layout.unobserved.get(mode, ()))
        if rank > observed_count:
            raise InputError(
                f"The {layout.format_mode_name(mode)} has {observed_count} observed slices, so it "
                f"cannot hold {rank} orthogonal columns. Lower the rank, or constrain a longer "
                "mode."
            )
        return self

    def compute_guaranteed_start(self, tensor: Tensor, mode: int, rank: int) -> list[Array]:
        """Return the transposed unit factors of the model whose error is Ding et al.'s bound B1.

        The factor of `mode` holds its `rank` leading singular vectors. The other factors are the
        rank-one approximations of the slices of `tensor` projected on those vectors.
        """
        basis = tensor.compute_certified_subspace([mode], rank).get_basis(rank)
        other_factors_t = compute_slice_rank_one_factors(tensor.project_modes({mode: basis}), mode)
        return [other_factors_t.get(n, basis.T) for n in range(tensor.ndim)]

    def compute_tangents(self, factor_t: Array) -> Array:
        """Return the null space (R, I, K) of the Jacobian of the columns' mutual inner products."""
        directions = build_real_basis(factor_t.size, factor_t.dtype).reshape(*factor_t.shape, -1)
        products = np.einsum("ri,sik->rsk", factor_t.conj(), directions)
        jacobian = (products + products.conj().swapaxes(0, 1))[np.triu_indices(len(factor_t), 1)]
        null_space = scipy.linalg.null_space(np.vstack([jacobian.real, jacobian.imag]))
        return np.asarray(directions @ null_space)

    def update_factor(self, gram: Array, mttkrp: Array, factor_t: Array) -> Array:
        """Update each of the stacked starts by Procrustes steps."""
        n_starts = len(gram) // gram.shape[1]
        blocks = (np.split(array, n_starts) for array in (gram, mttkrp, factor_t))
        return np.vstack(list(map(_update_orthogonal_factor, *blocks)))


def _update_orthogonal_factor(gram: Array, mttkrp: Array, factor_t: Array) -> Array:
    """Return one start's transposed factor (R, I) after a descent update with orthogonal rows.

    A shared `gram`, of shape (R, R), takes one Procrustes step. One per slice, of shape (R, R, I),
    takes `MAJORIZATION_STEP_COUNT` steps on a majorizer of the loss.
    """
    if gram.ndim == 2:
        return _solve_procrustes(gram, mttkrp, factor_t)
    # A matrix above every slice's Γ gives an upper bound of the loss that is tight at `factor_t`.
    majorizer = _compute_majorizing_gram(get_slice_grams(gram))
    for _ in range(MAJORIZATION_STEP_COUNT):
        rhs = mttkrp + multiply_gram(majorizer[..., None] - gram, factor_t)
        factor_t = _solve_procrustes(majorizer, rhs, factor_t)
    return factor_t


def _solve_procrustes(gram: Array, mttkrp: Array, factor_t: Array) -> Array:
    """Return orthogonal rows (R, I): optimal directions at the current norms, and then rescaled.

    The directions are the polar factor of diag(row norms of `factor_t`)·`mttkrp`. The scales are
    their least-squares values under `gram`, of shape (R, R), and are kept away from zero.
    """
    norms = np.linalg.norm(factor_t, axis=1, keepdims=True)
    u, _, vh = np.linalg.svd(norms * mttkrp, full_matrices=False)
    directions = u @ vh
    gram_diagonal = gram.diagonal().real
    scales = np.vecdot(directions, mttkrp) / np.where(gram_diagonal > 0, gram_diagonal, 1)
    min_scale = TRACE * abs(scales).max() or TRACE**3
    return np.asarray(np.where(abs(scales) > min_scale, scales, min_scale)[:, None] * directions)


def _compute_majorizing_gram(grams: Array) -> Array:
    """Return the smallest multiple B of the mean of `grams` (I, R, R) with B − Γ ⪰ 0 for each Γ."""
    mean_gram = grams.mean(axis=0)
    mean_gram += np.diag(1e-9 * mean_gram.diagonal() + 1e-290)  # Ensures a Cholesky factor.
    whitener = np.linalg.inv(np.linalg.cholesky(mean_gram))
    return np.asarray(mean_gram * np.linalg.eigvalsh(whitener @ grams @ whitener.conj().T).max())
