"""The damped Gauss–Newton system of a CP model of complete data, from Gram matrices alone.

Let Uₙ be the transposed factors, with unit-norm rows, and Cₙ = conj(Uₙ)Uₙᵀ their Gram matrices. Let
Γₙ and Γₙₘ be the Hadamard products of all C except those of the subscripts. With damping μ and
right-hand side g, the step P solves

    (Γₙ + μ) Pₙ + Wₙ Uₙ = gₙ,    Wₙ = Σₘ Γₙₘ ∘ (conj(Uₘ) Pₘᵀ),  m ≠ n.

So Pₙ = Kₙ(gₙ − Wₙ Uₙ) with Kₙ = (Γₙ + μ)⁻¹, and only the R × R coupling matrices Wₙ are unknown.
The size of this reduced system does not depend on the sizes of the modes.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from polyad.algebra import Array, compute_gram, get_identity_matrix, get_lapack_routine

# Up to this number of real unknowns, LU factorisation is faster than any iteration.
MAX_ALWAYS_DIRECT_UNKNOWNS = 110
# Above this number of unknowns, LU factorisation is too expensive even as a fallback.
MAX_DIRECT_UNKNOWNS = 1300
# The limit on conjugate gradient steps where there is no such fallback.
MAX_CG_STEPS = 200


@cache
def _build_pair_gram_indices(order: int) -> Array:
    """Return the indices of the matrices whose Hadamard product is Γₙₘ, for each pair of modes.

    They index the stack [C₀, …, C_{order−1}, ones, zeros, identity], and are padded with the index
    of the ones. Γ₀₀ = 0, and Γₙₙ = I for n > 0, which removes the scaling indeterminacy by
    penalising changes to the row norms in every mode but the first.

    Returns:
        An integer array of shape (order, order, max(order − 2, 1)).
    """
    ones_index, zeros_index, identity_index = range(order, order + 3)
    table = np.full((order, order, max(order - 2, 1)), ones_index)
    for n, m in np.ndindex(order, order):
        if n != m:
            indices = [k for k in range(order) if k not in (n, m)]
        else:
            indices = [zeros_index if n == 0 else identity_index]
        table[n, m, : len(indices)] = indices
    return table


def _solve_transposed_lu(lu: Array, pivots: Array, info: int, rhs: Array) -> Array:
    """Solve Ax = rhs.ravel() from LAPACK's `getrf` of Aᵀ, and return x in the shape of `rhs`.

    If `info` reports a singular matrix, x = 0: the block-diagonal step still reduces the loss.
    """
    if info:
        return np.zeros_like(rhs)
    solution, _ = get_lapack_routine("getrs", lu.dtype)(lu, pivots, rhs.ravel(), trans=1)
    return np.asarray(solution).reshape(rhs.shape)


class GaussNewtonSystem:
    """The Gauss–Newton system of unweighted least squares at one CP model.

    Args:
        factors_t: Transposed factors of shape (R, Iₙ), with unit-norm rows.
        ridge: The coefficient of the penalty on the squared component norms.
    """

    def __init__(self, factors_t: Sequence[Array], ridge: float = 0.0) -> None:
        """Compute the factors' Gram matrices, and their Hadamard products for each mode pair."""
        order = len(factors_t)
        rank = len(factors_t[0])
        stack = np.empty((order + 3, rank, rank), factors_t[0].dtype)
        for mode, factor_t in enumerate(factors_t):
            stack[mode] = compute_gram(factor_t)
        stack[order] = 1
        stack[order + 1] = 0
        stack[order + 2] = get_identity_matrix(rank)
        self._factors_t = factors_t
        self._factor_grams = stack[:order]  # Cₙ
        self._pair_grams = stack[_build_pair_gram_indices(order)].prod(axis=2)  # Γₙₘ
        if ridge:  # Σλ² is the sum of each component's squared error against a zero tensor.
            self._pair_grams += (
                ridge
                * (1 - get_identity_matrix(order))[:, :, None, None]
                * get_identity_matrix(rank)
            )
        self._diagonal_blocks = np.concatenate(  # Γₙ
            [self._pair_grams[0, 1:2] * stack[1], self._pair_grams[1:, 0] * stack[0]]
        )
        self._lu_by_damping: dict[float, tuple[Array, Array, int]] = {}  # Only the latest.

    def solve(self, gradient: Sequence[Array], damping: float, accuracy: float) -> list[Array]:
        """Return the Levenberg–Marquardt step, as one array of shape (R, Iₙ) per mode.

        The reduced system is solved by LU factorisation if it is small or is already factorised for
        this `damping`. Otherwise conjugate gradients are tried first.

        Args:
            gradient: The right-hand side g: the MTTKRP of the residual in each mode.
            damping: μ, the multiple of the identity that is added to the Gauss–Newton matrix.
            accuracy: The target for the step's relative squared error, in the norm of that matrix.
        """
        rank = len(self._factors_t[0])
        damped_blocks = self._diagonal_blocks + damping * get_identity_matrix(rank)
        inverses = np.linalg.inv(damped_blocks)
        # Start from the block-diagonal step Kₙgₙ, and correct it for the coupling between modes.
        step = [inverse @ g for inverse, g in zip(inverses, gradient, strict=True)]
        cross_grams = np.array([u.conj() @ p.T for u, p in zip(self._factors_t, step, strict=True)])
        rhs = (self._pair_grams * cross_grams).sum(axis=1)

        corrections = None
        n_real_unknowns = rhs.nbytes / 8
        if n_real_unknowns > MAX_ALWAYS_DIRECT_UNKNOWNS and damping not in self._lu_by_damping:
            gradient_dot_step = sum(np.vdot(g, p).real for g, p in zip(gradient, step, strict=True))
            corrections = self._solve_by_cg(
                damped_blocks, inverses, rhs, accuracy * gradient_dot_step
            )
        if corrections is None:
            if damping not in self._lu_by_damping:
                self._lu_by_damping = {damping: self._factorize_reduced_system(inverses)}
            corrections = inverses @ _solve_transposed_lu(*self._lu_by_damping[damping], rhs)
        for mode_step, correction, factor_t in zip(step, corrections, self._factors_t, strict=True):
            mode_step -= correction @ factor_t
        return step

    def _factorize_reduced_system(self, inverses: Array) -> Any:
        """LU-factorise the transpose of the map from W to Wₙ + Σₘ Γₙₘ ∘ (Cₘ Wₘᵀ Kₘᵀ).

        Args:
            inverses: The matrices Kₙ, of shape (order, R, R).

        Returns:
            The (lu, pivots, info) of LAPACK's `getrf`, for a matrix with order·R² rows.
        """
        blocks = self._factor_grams[:, :, None, None, :] * inverses[:, None, :, :, None]
        pair_grams = self._pair_grams.transpose(0, 2, 3, 1)[..., None, None]
        matrix = pair_grams * blocks.transpose(1, 2, 0, 3, 4)
        matrix = matrix.reshape(inverses.size, inverses.size)
        matrix.flat[:: inverses.size + 1] += 1
        return get_lapack_routine("getrf", matrix.dtype)(matrix.T, overwrite_a=True)

    def _solve_by_cg(
        self, damped_blocks: Array, inverses: Array, rhs: Array, tolerance: float
    ) -> Array | None:
        """Solve the reduced system for Yₙ = KₙWₙ by preconditioned conjugate gradients.

        The inner product is that of the corrections YₙUₙ. All arrays have shape (order, R, R).

        Args:
            damped_blocks: The matrices Γₙ + μ.
            inverses: Their inverses Kₙ, which are the preconditioner.
            rhs: The matrices Wₙ of the block-diagonal step.
            tolerance: The squared preconditioned norm of the residual at which to stop.

        Returns:
            Y, or None if LU factorisation is affordable and the iteration has not converged at
            about its cost.
        """
        can_factorize = rhs.size <= MAX_DIRECT_UNKNOWNS
        max_steps = 10 + rhs.size**2 // 2000 if can_factorize else MAX_CG_STEPS
        metric = self._factor_grams.conj()
        pair_grams = self._pair_grams
        solution = np.zeros_like(rhs)
        residual = rhs
        direction = solution
        previous_squared_norm = 1.0
        for _ in range(max_steps):
            preconditioned = inverses @ residual
            squared_norm = np.vdot(residual @ metric, preconditioned).real
            if squared_norm <= tolerance:
                return solution
            direction = preconditioned + (squared_norm / previous_squared_norm) * direction
            dual_direction = direction @ metric
            product = damped_blocks @ direction + (pair_grams * dual_direction.mT).sum(axis=1)
            curvature = np.vdot(dual_direction, product).real
            if curvature <= 0:
                break
            step_length = squared_norm / curvature
            solution = solution + step_length * direction
            residual = residual - step_length * product
            previous_squared_norm = squared_norm
        return None if can_factorize else solution
