"""Plans for Tucker fits whose entry weights span orders of magnitude, which slows the solver."""

from bisect import bisect_left
from collections.abc import Mapping
from functools import cache, partial
from itertools import chain

import numpy as np

from polyad.algebra import Array, compute_mode_product, reconstruct_cp_tensor
from polyad.fitting.multistart import Plan, Start, run_multistart
from polyad.fitting.tucker.completion import (
    COMPLETION_SOLVER_NAME,
    TuckerRuns,
    build_fixed_rank_plan,
)
from polyad.problems.dense_weighted import DenseWeightedProblem
from polyad.solvers.hooi import OrthonormalTucker
from polyad.solvers.loop import SolverRun, Status, run_solver
from polyad.solvers.stopping import StoppingCriteria
from polyad.solvers.tucker_completion import TuckerCompletionSolver
from polyad.tensors.dense.tensor import DenseTensor

MAX_WEIGHT_RATIO = 30
"""The ratio of the largest to the smallest weight up to which the solver needs no rescaling."""

MIN_SLICE_WEIGHT = 1e-12
"""The floor on a slice's relative weight. A slice scaled for less would be lost to rounding."""


def has_ill_scaled_weights(problem: DenseWeightedProblem) -> bool:
    """Return True if a positive weight is below 1/`MAX_WEIGHT_RATIO`, where the largest is 1."""
    min_weight = problem.weights.min(initial=1, where=problem.weights > 0)
    return bool(min_weight < 1 / MAX_WEIGHT_RATIO)


def build_rescaled_plan(
    problem: DenseWeightedProblem, ranks: Mapping[int, int], criteria: StoppingCriteria
) -> Plan[OrthonormalTucker]:
    """Return the plan for a Tucker fit of given ranks under ill-scaled weights.

    Each slice of the data is multiplied by the square root of its geometric mean weight, which
    changes no rank and makes the weights more uniform. That problem is fitted, under increasing
    caps on its weights if they still vary widely. Its model is unscaled, and refined on `problem`.

    Args:
        problem: The weighted data.
        ranks: The rank of each truncated mode.
        criteria: The stopping criteria of the final refinement.
    """
    scales = _compute_slice_scales(problem.weights)
    entry_scales = reconstruct_cp_tensor([slice_scales[None] for slice_scales in scales])
    weights = problem.weights / entry_scales**2
    rescaled = DenseWeightedProblem(problem.values * entry_scales, weights / weights.max())
    rescaled = rescaled.with_ridge(problem.ridge * rescaled.mean_weight / problem.mean_weight)

    def run_rescaled_start() -> TuckerRuns:
        """Yield the fit of `problem` that starts from the fit of the rescaled problem."""
        stages = chain(rescaled.iter_capped_problems(), [rescaled])
        run = run_multistart(
            build_fixed_rank_plan(next(stages), ranks, criteria.without_callback())
        ).best_run
        # The later stages start near a minimum, and need little damping.
        coarse_criteria = criteria.to_search_criteria().without_callback()
        for stage in stages:
            run = run_solver(
                TuckerCompletionSolver(stage, run.model, damping=1e-6), coarse_criteria
            )
        yield run_solver(
            TuckerCompletionSolver(problem, _unscale_model(run.model, scales), damping=1e-9),
            criteria,
        )

    starts = [Start("a fit with evened weights", run_rescaled_start)]
    return Plan("the data", starts, COMPLETION_SOLVER_NAME, n_agreeing=None)


def build_rescaled_target_error_plan(
    problem: DenseWeightedProblem, max_squared_error: float, criteria: StoppingCriteria
) -> Plan[OrthonormalTucker]:
    """Return the plan that finds Tucker ranks within `max_squared_error` under ill-scaled weights.

    All ranks are raised until a fit meets the target, and then each is lowered by bisection while
    it still does. Imputed data, which suggests the ranks under a mask, is of no use under such
    weights. Every fit runs to `criteria`.
    """
    shape = problem.shape

    @cache
    def fit_at_ranks(ranks: tuple[int, ...]) -> SolverRun[OrthonormalTucker]:
        """Return the fit of `build_rescaled_plan`, or the data itself if no mode is truncated."""
        truncated_ranks = {mode: rank for mode, rank in enumerate(ranks) if rank < shape[mode]}
        if not truncated_ranks:
            exact_model = OrthonormalTucker({}, DenseTensor(problem.values))
            return SolverRun(exact_model, Status.CONVERGED, history=[0.0])
        plan = build_rescaled_plan(problem, truncated_ranks, criteria.without_callback())
        return run_multistart(plan).best_run

    def run_rank_search() -> TuckerRuns:
        """Yield the fit at the smallest ranks that the search finds."""
        ranks = [1] * len(shape)

        def is_sufficient_rank(mode: int, rank: int) -> bool:
            """Return True if the target is met with `rank` in `mode`, and the other `ranks`."""
            trial_ranks = (*ranks[:mode], rank, *ranks[mode + 1 :])
            return fit_at_ranks(trial_ranks).squared_error <= max_squared_error

        while not is_sufficient_rank(0, ranks[0]):
            ranks = [
                min(rank + max(rank // 2, 1), size) for rank, size in zip(ranks, shape, strict=True)
            ]
        for mode, rank in enumerate(ranks):
            ranks[mode] = bisect_left(
                range(rank), True, lo=1, key=partial(is_sufficient_rank, mode)
            )
        yield fit_at_ranks(tuple(ranks))

    starts = [Start("fits of rising ranks", run_rank_search)]
    return Plan("the data", starts, COMPLETION_SOLVER_NAME, n_agreeing=None)


def _compute_slice_scales(weights: Array) -> list[Array]:
    """Return, for each mode, the square root of each slice's geometric mean positive weight.

    The means of a mode are relative to their largest, and are divided out before the next mode's.
    """
    is_observed = weights > 0
    log_weights = np.log(np.where(is_observed, weights, 1))
    scales = []
    for mode in range(weights.ndim):
        other_modes = tuple(n for n in range(weights.ndim) if n != mode)
        log_means = log_weights.mean(other_modes, keepdims=True, where=is_observed)
        log_means = np.maximum(log_means - log_means.max(), np.log(MIN_SLICE_WEIGHT))
        log_weights -= log_means
        scales.append(np.exp(log_means.ravel() / 2))
    return scales


def _unscale_model(model: OrthonormalTucker, scales: list[Array]) -> OrthonormalTucker:
    """Return `model` with each mode's slices divided by `scales`, and orthonormal bases."""
    core = model.core.to_array()
    bases = {}
    for mode, slice_scales in enumerate(scales):
        if mode in model.bases:
            bases[mode], triangle = np.linalg.qr(model.bases[mode] / slice_scales[:, None])
            core = compute_mode_product(core, triangle, mode)
        else:
            core = core / slice_scales.reshape(-1, *[1] * (core.ndim - mode - 1))
    return OrthonormalTucker(bases, DenseTensor(core))
