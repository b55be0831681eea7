"""CP fits with a closed form, and exact fits with fewer components than the requested rank."""

from dataclasses import replace
from functools import partial
from math import prod
from typing import cast

import numpy as np

from polyad.algebra import compute_squared_norm, unfold_tensor
from polyad.fitting.cp.refine import refine_model
from polyad.fitting.cp.search import CPRuns, CPSearch
from polyad.fitting.multistart import Start
from polyad.problems.base import DataProblem
from polyad.problems.complete import CompleteProblem
from polyad.problems.grams import solve_normal_equations
from polyad.solvers.constraints.base import Constraints
from polyad.solvers.cp import Terms
from polyad.solvers.initialization import pad_to_rank
from polyad.solvers.loop import SolverRun, Status

# Multiplies a threshold on a squared error, to allow ten times the rounding error in each entry.
ROUNDOFF_MARGIN = 100
# A projection residual below this fraction of ‖X‖² may be cancellation in ‖X‖² − ‖core‖².
PROJECTION_RTOL = 1e-12
# On a core with at most this many entries, even a poor GEVD start is cheap to refine.
MAX_TINY_CORE_SIZE = 64


def get_closed_form_starts(search: CPSearch, n_init: int | None) -> list[Start[Terms]]:
    """Return the starts that solve `search.source` without iteration, or [] if there are none.

    Closed forms exist for all-zero data, for a complete matrix without constraints or ridge
    (the truncated SVD, unless the user set `n_init`), and for a rank of at least the number of
    fibres along some mode.
    """
    problem = search.source
    if not problem.squared_norm:
        return [Start("zero", partial(_fit_zero_tensor, search))]
    is_unregularized = not search.constraints and not problem.ridge
    if problem.is_complete and is_unregularized and problem.tensor.is_matrix:
        if problem.tensor.has_exact_subspaces and not n_init:
            return [Start("SVD", partial(_fit_truncated_svd, search))]
        return []
    mode = _find_fiber_mode(problem, search.rank, search.constraints)
    if mode is None:
        return []
    fiber_start = Start("a component for each fibre", partial(_fit_fibers, search, mode))
    return [*get_lower_rank_starts(search), fiber_start]


def get_lower_rank_starts(search: CPSearch) -> list[Start[Terms]]:
    """Return a start that tries an exact fit below `search.rank`, or [] if none can exist.

    Its rank is the largest rank of an unfolding, which is a lower bound on the CP rank.
    """
    rank = _find_exact_rank_bound(search)
    if rank is None:
        return []
    return [Start(f"an exact fit of rank {rank}", partial(_fit_exact_rank, search, rank))]


def _fit_zero_tensor(search: CPSearch) -> CPRuns:
    """Yield the fit of all-zero data: zero weights and random feasible factors."""
    empty_terms = Terms.create_empty(search.source)
    terms = pad_to_rank(search.source, empty_terms, search.rank, search.constraints, search.rng)
    yield SolverRun(terms, Status.CONVERGED, [0.0])


def _fit_truncated_svd(search: CPSearch) -> CPRuns:
    """Yield the truncated SVD of a matrix, from the SVD of its compressed core.

    The matrix may have further modes of size 1. Singular values at rounding level are dropped.
    """
    surrogate = search.feasible_surrogate
    core = surrogate.problem
    values = cast("CompleteProblem", core).tensor.to_array()
    row_mode, column_mode = sorted(range(core.ndim), key=lambda mode: -core.shape[mode])[:2]
    left_vectors, singular_values, right_vectors_h = np.linalg.svd(
        unfold_tensor(values, row_mode), full_matrices=False
    )
    factors_t = [np.ones((len(singular_values), 1), core.dtype)] * core.ndim
    factors_t[row_mode] = left_vectors.T
    factors_t[column_mode] = right_vectors_h
    terms = Terms(singular_values, factors_t).expand_from_surrogate(surrogate)
    terms = terms.select_components(singular_values**2 > search.criteria.exact_fit_threshold)
    squared_error = terms.compute_accurate_loss(search.source, core.projection_residual)
    yield SolverRun(terms, Status.CONVERGED, [squared_error], is_conclusive=True)


def _find_fiber_mode(problem: DataProblem, rank: int, constraints: Constraints) -> int | None:
    """Return a mode for which one component per fibre is an optimal model, or None.

    That requires at most `rank` fibres along the mode, no ridge, and constraints that admit
    standard basis vectors as columns. The longest unconstrained mode is chosen, or the longest
    of all if every mode has a slice-separable constraint.
    """
    admits_basis_vectors = all(
        constraint.get_column_constraint() and not constraint.is_equality
        for constraint in constraints.values()
    )
    if problem.ridge or not admits_basis_vectors:
        return None
    modes = [mode for mode in range(problem.ndim) if mode not in constraints]
    if not modes and all(constraint.is_slice_separable for constraint in constraints.values()):
        modes = list(constraints)
    if not modes:
        return None
    longest_mode = max(modes, key=lambda mode: problem.shape[mode])
    fiber_count = problem.size // problem.shape[longest_mode]
    return longest_mode if fiber_count <= rank else None


def _fit_fibers(search: CPSearch, mode: int) -> CPRuns:
    """Yield the model with one component for each fibre along `mode`.

    The other factors are standard basis vectors. The components are then orthogonal, so one
    least-squares solve for `mode`, projected on its constraint, is optimal.
    """
    problem = search.source
    other_sizes = [size for n, size in enumerate(problem.shape) if n != mode]
    fiber_count = prod(other_sizes)
    coordinates = np.unravel_index(np.arange(fiber_count), other_sizes)
    factors_t = [
        np.equal.outer(indices, range(size)).astype(problem.dtype)
        for size, indices in zip(other_sizes, coordinates, strict=True)
    ]
    factors_t.insert(mode, np.zeros((fiber_count, problem.shape[mode]), problem.dtype))
    # Treating each component as a start of rank 1 avoids forming the diagonal Gram matrix.
    ((_, gram, mttkrp),) = problem.normal_equations(factors_t, [mode], n_starts=fiber_count)
    factors_t[mode] = solve_normal_equations(gram, mttkrp)
    if mode in search.constraints:
        factors_t[mode] = search.constraints[mode].project_factor(factors_t[mode])
    yield SolverRun(
        Terms.of(factors_t), Status.CONVERGED, [problem.compute_loss(factors_t)], is_conclusive=True
    )


def _find_exact_rank_bound(search: CPSearch) -> int | None:
    """Return the largest numerical rank of an unfolding, if it is positive and below the rank.

    Returns None unless the fit has no constraints or ridge, and the data is complete and is
    compressed without loss.
    """
    surrogate = search.feasible_surrogate
    core = surrogate.problem
    exact_fit_threshold = search.criteria.exact_fit_threshold
    roundoff = PROJECTION_RTOL * core.squared_norm + ROUNDOFF_MARGIN * exact_fit_threshold
    if search.constraints or core.ridge:
        return None
    if not surrogate.bases or not core.is_complete or core.projection_residual > roundoff:
        return None
    tensor = cast("CompleteProblem", core).tensor
    values = tensor.to_array()
    # The bases are sorted by eigenvalue, so one non-zero slice shows that the rank is needed.
    for mode, size in enumerate(core.shape):
        if size >= search.rank:
            last_slice = values.take(search.rank - 1, mode)
            if compute_squared_norm(last_slice) > ROUNDOFF_MARGIN * roundoff:
                return None
    subspaces = (
        tensor.compute_leading_subspace(mode, size, precise=True)
        for mode, size in enumerate(core.shape)
    )
    max_mode_rank = max(
        int((subspace.eigenvalues > exact_fit_threshold / 4).sum()) for subspace in subspaces
    )
    return max_mode_rank if 0 < max_mode_rank < search.rank else None


def _fit_exact_rank(search: CPSearch, rank: int) -> CPRuns:
    """Yield the GEVD fit of the lower `rank`, refined on the data, only if it is exact.

    The caller pads it to the requested rank with components of weight zero.
    """
    is_tiny = search.feasible_surrogate.problem.size <= MAX_TINY_CORE_SIZE
    refine = partial(refine_model, search.source, constraints={}, search_bases={})
    for run in replace(search, rank=rank).run_gevd_start(always_refine=is_tiny):
        if run.squared_error <= ROUNDOFF_MARGIN * search.criteria.exact_fit_threshold:
            yield replace(run.continue_with(refine, search.criteria), is_conclusive=True)
