"""Initial CP models. The SVD and GEVD starts expect a core in bases of leading singular vectors."""

from math import sqrt

import numpy as np
import scipy

from polyad.algebra import (
    Array,
    draw_gaussian,
    normalize_rows,
    orthonormalize_columns,
    solve_positive_semidefinite,
)
from polyad.models.common import compute_phases
from polyad.problems.base import Problem
from polyad.solvers.constraints.base import Constraints
from polyad.solvers.cp import Terms
from polyad.tensors.protocol import Tensor


def initialize_random(problem: Problem, rank: int, rng: np.random.Generator) -> Terms:
    """Return a model of normalized Gaussian factors, with equal weights and about the data's norm.

    The norm matters because a constrained sweep cannot rescale a model in one update.
    """
    factors_t = [
        normalize_rows(draw_gaussian(rng, (rank, size), problem.dtype))[0] for size in problem.shape
    ]
    weight = sqrt(problem.squared_norm / problem.mean_weight / rank) or 1.0
    return Terms(np.full(rank, weight), factors_t)


def initialize_svd(core: Problem, rank: int, rng: np.random.Generator, jitter: float) -> Terms:
    """Return each mode's leading singular vectors, plus random perturbations of norm `jitter`.

    `core` is expressed in bases of singular vectors, so those are its coordinate vectors. Where a
    mode has fewer than `rank` dimensions, the remaining components are random.
    """
    start = initialize_random(core, rank, rng)
    for factor_t in start.factors_t:
        factor_t[: factor_t.shape[1]] *= jitter
        factor_t[:] = normalize_rows(factor_t + np.eye(*factor_t.shape))[0]
    return start


def pad_to_rank(
    problem: Problem, terms: Terms, rank: int, constraints: Constraints, rng: np.random.Generator
) -> Terms:
    """Append random feasible components of weight zero to `terms`, until it has `rank` of them.

    If there are no constraints and some mode has at least `rank` dimensions, the new components
    are orthogonal to all others.
    """
    current_rank = len(terms.weights)
    if current_rank == rank:
        return terms
    padding = project_feasible(initialize_random(problem, rank - current_rank, rng), constraints)
    terms = terms.concatenate_components(Terms(np.zeros(rank - current_rank), padding.factors_t))
    if max(problem.shape) >= rank and not constraints:
        longest_mode = problem.shape.index(max(problem.shape))
        factor_t = terms.factors_t[longest_mode]
        factor_t[current_rank:] = orthonormalize_columns(factor_t.T).T[current_rank:]
    return terms


def project_feasible(start: Terms, constraints: Constraints) -> Terms:
    """Return a model near `start` that satisfies `constraints`, with weights |start.weights|.

    The components are first permuted to match any fixed columns. In each sign-sensitive mode, a
    column's phase is then aligned with its fixed column, or else with the positive orthant. The
    first other mode, if any, absorbs those phases. Last, each constrained factor is projected.
    """
    if not constraints:
        return start
    fixed_factors_t = {
        mode: constraint.fixed_factor_t
        for mode, constraint in constraints.items()
        if constraint.fixed_factor_t is not None
    }
    if fixed_factors_t:
        start = _match_fixed_columns(start, fixed_factors_t)

    factors_t = list(start.factors_t)
    remaining_phases = compute_phases(start.weights)
    signed_modes = [
        mode for mode, constraint in constraints.items() if constraint.is_sign_sensitive
    ]
    for mode in signed_modes:
        fixed_factor_t = fixed_factors_t.get(mode, np.zeros_like(factors_t[mode]))
        is_fixed = fixed_factor_t.any(axis=1, keepdims=True)
        reference = np.where(is_fixed, fixed_factor_t, abs(factors_t[mode]))
        phases = compute_phases(np.vecdot(reference, factors_t[mode]))
        factors_t[mode] = factors_t[mode] * phases.conj()[:, None]
        remaining_phases = remaining_phases * phases
    unsigned_modes = [mode for mode in range(len(factors_t)) if mode not in signed_modes]
    if unsigned_modes:
        factors_t[unsigned_modes[0]] = factors_t[unsigned_modes[0]] * remaining_phases[:, None]

    for mode, constraint in constraints.items():
        factors_t[mode] = constraint.project_factor(factors_t[mode])
    return Terms(abs(start.weights), Terms.of(factors_t).factors_t)


def _match_fixed_columns(start: Terms, fixed_factors_t: dict[int, Array]) -> Terms:
    """Permute the components to maximize their total |cosine| with each mode's fixed factor."""
    similarities = np.sum(
        [
            abs(fixed_factor_t.conj() @ start.factors_t[mode].T)
            for mode, fixed_factor_t in fixed_factors_t.items()
        ],
        axis=0,
    )
    _, permutation = scipy.optimize.linear_sum_assignment(similarities, maximize=True)
    return start.select_components(permutation)


def initialize_gevd(tensor: Tensor, rank: int) -> Terms | None:
    """Estimate CP factors by a generalized eigenvalue problem (Leurgans, Ross and Abel 1993).

    Two slices S = ADBᵀ and S' = AD'Bᵀ give A as the eigenvectors of S'S⁻¹, which is exact without
    noise. The slices span the first `rank` dimensions of the two longest modes of `tensor`.

    Returns:
        A model whose weights are all 1. None if fewer than two modes have at least `rank`
        dimensions, or if the pencil is singular or defective.
    """
    core = tensor.to_array()
    modes = sorted(range(core.ndim), key=lambda mode: -core.shape[mode])
    if core.shape[modes[1]] < rank:
        return None
    permuted = core.transpose(modes)
    slices = permuted[:rank, :rank].reshape(rank, rank, -1)
    if slices.shape[2] == 1:  # A matrix, for which the singular vectors are optimal.
        first_factor = np.linalg.svd(permuted.reshape(len(permuted), -1))[0][:, :rank]
        unmixed = first_factor.conj().T @ permuted.reshape(len(permuted), -1)
    else:
        try:
            eigenvectors = _compute_pencil_eigenvectors(slices)
            unmixed = np.linalg.solve(eigenvectors, permuted[:rank].reshape(rank, -1))
        except np.linalg.LinAlgError:
            return None
        first_factor = np.eye(len(permuted), rank) @ eigenvectors

    # Slice r of `unmixed` is approximately the outer product of component r's other vectors.
    unmixed = unmixed.reshape(rank, *permuted.shape[1:])
    factors_t = {modes[0]: first_factor.T}
    for axis, mode in enumerate(modes[1:], start=1):
        unfoldings = unmixed.swapaxes(1, axis).reshape(rank, core.shape[mode], -1)
        factors_t[mode] = _estimate_leading_singular_vectors(unfoldings)
    refined = _refine_by_dual_contraction(tensor, [factors_t[mode] for mode in range(core.ndim)])
    start = Terms(np.ones(rank), refined)
    # A defective pencil repeats an eigenvector, and no solver can separate identical components.
    return start if start.coherence < 1 - 1e-9 else None


def _refine_by_dual_contraction(tensor: Tensor, factors_t: list[Array]) -> list[Array]:
    """Replace each factor by the normalized MTTKRP of `tensor` with the other modes' dual bases.

    The duals isolate the components however collinear they are. Two slices leave some components
    mixed by noise, whereas this uses all slices, and converges in a few sweeps. The list
    `factors_t`, of arrays of shape (R, Iₙ), is updated in place and returned.
    """
    duals = [_compute_dual_basis(normalize_rows(factor_t)[0]) for factor_t in factors_t]
    rank = len(duals[0])
    sweep_count = 3 if rank > 8 else 2
    for _ in range(sweep_count):
        for mode, mttkrp in tensor.iter_mttkrps(duals):
            factors_t[mode] = normalize_rows(mttkrp)[0]
            duals[mode] = _compute_dual_basis(factors_t[mode])
    return factors_t


def _compute_dual_basis(factor_t: Array) -> Array:
    """Return (FFᴴ)⁻¹F for F = `factor_t` of shape (R, I), or F itself if R > I."""
    if len(factor_t) > factor_t.shape[1]:
        return factor_t
    return solve_positive_semidefinite(factor_t @ factor_t.conj().T, factor_t)


def _compute_pencil_eigenvectors(slices: Array) -> Array:
    """Return the eigenvectors of S'S⁻¹, for two linear combinations S and S' of the `slices`.

    `slices` has shape (R, R, K). The result has shape (R, R), and is real if `slices` is.
    """
    # Single slices of structured data are often singular, so all are mixed, with irregular
    # coefficients. S is dominated by the slice of largest norm, which is the best conditioned.
    indices = np.arange(slices.shape[2])
    norms = np.linalg.norm(slices, axis=(0, 1))
    norms /= norms.max() or 1
    denominator = slices @ np.where(indices == norms.argmax(), 1, 0.3 * np.cos(indices) * norms**2)
    numerator = slices @ (np.cos(2.4 * indices + 0.3) * norms)
    eigenvalues, eigenvectors = np.linalg.eig(np.linalg.solve(denominator.T, numerator.T).T)
    if slices.dtype.kind == "c":
        return eigenvectors
    # Noise can turn two real eigenvectors into a complex conjugate pair that spans the same plane.
    return np.where(eigenvalues.imag < 0, eigenvectors.imag, eigenvectors.real)


def _estimate_leading_singular_vectors(matrices: Array) -> Array:
    """Estimate the leading left singular vector of each matrix, by one power step.

    `matrices` has shape (R, I, J). The result has shape (R, I), and the largest magnitude in each
    non-zero row is 1.
    """
    grams = matrices.conj() @ matrices.mT
    largest_row_indices = grams.diagonal(axis1=1, axis2=2).real.argmax(axis=1)
    vectors = grams[np.arange(len(grams)), largest_row_indices]
    return np.asarray(vectors / (abs(vectors).max(axis=1, keepdims=True) + np.finfo(float).tiny))
