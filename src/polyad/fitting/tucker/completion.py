"""Plans for Tucker fits with missing entries or entry weights."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from polyad.fitting.multistart import Plan, Start
from polyad.fitting.residual import MAX_WHITE_NOISE_RATIO, find_residual_terms
from polyad.fitting.tucker.truncate import compute_max_squared_error, truncate_to_error
from polyad.problems.complete import CompleteProblem
from polyad.problems.dense_weighted import DenseWeightedProblem
from polyad.problems.validated_data import ValidatedData
from polyad.solvers.hooi import OrthonormalTucker, compute_hosvd
from polyad.solvers.initialization import initialize_random
from polyad.solvers.loop import SolverRun, Status, run_solver
from polyad.solvers.stopping import (
    TUCKER_RANK_GROWTH_CRITERIA,
    TUCKER_RIDGE_PATH_CRITERIA,
    StoppingCriteria,
)
from polyad.solvers.tucker_completion import (
    TuckerCompletionSolver,
    compute_tucker_missing_energy_ratio,
)

COMPLETION_SOLVER_NAME = "Levenberg–Marquardt"
"""The display name of `TuckerCompletionSolver` in a plan."""

N_RANDOM_STARTS = 4
"""The usual number of random starts of a Tucker fit. With weights, one of them is the HOSVD."""

N_RESIDUAL_STARTS = 4
"""The number of power-method starts that search a residual for a remaining rank-one term."""

MAX_CONCLUSIVE_ENERGY_RATIO = 2
"""A model with this many times the observed mean square has grown in the missing entries."""

FINAL_CONTINUATION_RIDGE = 0.003
"""The last ridge of the continuation that initializes a start, relative to the mean weight."""

TuckerRuns = Iterator[SolverRun[OrthonormalTucker]]
"""The finished runs of one start."""


def build_fixed_rank_plan(
    problem: DenseWeightedProblem, ranks: Mapping[int, int], criteria: StoppingCriteria
) -> Plan[OrthonormalTucker]:
    """Return the multi-start Levenberg–Marquardt plan for a weighted Tucker fit of given ranks.

    A model with excess rank keeps whatever it first imputes in the missing entries. So every start
    is a continuation, either in the ranks from 1 or in a decreasing ridge.

    Args:
        problem: The weighted data.
        ranks: The rank of each truncated mode.
        criteria: The stopping criteria of the final refinement.
    """
    rng = np.random.default_rng(0)
    max_rank = max(ranks.values(), default=1)

    def solve_from_start(
        start: OrthonormalTucker, stage_criteria: StoppingCriteria
    ) -> SolverRun[OrthonormalTucker]:
        """Run Levenberg–Marquardt on `problem` from `start`."""
        return run_solver(TuckerCompletionSolver(problem, start), stage_criteria)

    def refine_run(run: SolverRun[OrthonormalTucker]) -> SolverRun[OrthonormalTucker]:
        """Continue `run` to the final criteria, unless it is diverging."""
        if run.status is Status.DEGENERATE:
            return run
        return run.continue_with(solve_from_start, criteria)

    def run_from_start(start: OrthonormalTucker) -> TuckerRuns:
        """Yield the run from `start` under the search criteria, marked if it is conclusive.

        It is conclusive if it is exact, or if its residual is like white noise and the model has
        not grown in the missing entries.
        """
        run = solve_from_start(start, criteria.to_search_criteria())
        _, decreases = find_residual_terms(
            problem,
            problem.compute_model_residual(run.model.slab_reader),
            N_RESIDUAL_STARTS,
            {},
            rng,
        )
        noise_decrease = problem.estimate_noise_decrease(max_rank, run.squared_error)
        is_white_noise = decreases[0] < MAX_WHITE_NOISE_RATIO * noise_decrease
        energy_ratio = compute_tucker_missing_energy_ratio(problem, run.model)
        is_bounded = energy_ratio < MAX_CONCLUSIVE_ENERGY_RATIO
        is_exact = run.squared_error <= criteria.exact_fit_threshold
        yield replace(run, is_conclusive=is_exact or (is_white_noise and is_bounded))

    def run_rank_growth_start() -> TuckerRuns:
        """Start at rank 1, and refit with each rank raised by half until `ranks` are reached."""
        model = None
        current_ranks = dict.fromkeys(ranks, 0)
        while model is None or current_ranks != ranks:
            current_ranks = {
                mode: min(rank + max(rank // 2, 1), ranks[mode])
                for mode, rank in current_ranks.items()
            }
            model = _refit_at_ranks(problem, model, current_ranks).model
        return run_from_start(model)

    def run_ridge_path_start(*, is_random: bool) -> TuckerRuns:
        """Start from random bases or the HOSVD of imputed data, under a decreasing ridge."""
        imputed = problem.estimate_complete_tensor()
        model = compute_hosvd(imputed, ranks)
        if is_random:
            factors_t = initialize_random(problem, max_rank, rng).factors_t
            model = OrthonormalTucker.from_factor_spans(imputed, factors_t, ranks)
        for relative_ridge in np.geomspace(1, FINAL_CONTINUATION_RIDGE, num=10 if is_random else 5):
            penalized = problem.with_ridge(problem.ridge + relative_ridge * problem.mean_weight)
            model = run_solver(
                TuckerCompletionSolver(penalized, model, damping=relative_ridge),
                TUCKER_RIDGE_PATH_CRITERIA,
            ).model
        return run_from_start(model)

    random_start = Start(
        "random, under a fading ridge", partial(run_ridge_path_start, is_random=True)
    )
    starts = [
        Start("ranks grown from 1", run_rank_growth_start),
        Start("the HOSVD, under a fading ridge", partial(run_ridge_path_start, is_random=False)),
        *[random_start] * (N_RANDOM_STARTS - 1),
    ]
    return Plan("the data", starts, COMPLETION_SOLVER_NAME, "to a stationary point", refine_run)


def build_target_error_plan(
    data: ValidatedData,
    problem: DenseWeightedProblem,
    max_relative_error: float,
    criteria: StoppingCriteria,
) -> Plan[OrthonormalTucker]:
    """Return the plan that raises the ranks of a weighted Tucker fit until it meets a target error.

    Each step imputes the data from the current model, and raises the ranks by up to a quarter
    toward those that a sequentially truncated HOSVD of the imputed data needs.

    Args:
        data: The validated data.
        problem: `data.problem`.
        max_relative_error: The limit on the weighted ‖X − M‖ / ‖X‖.
        criteria: The stopping criteria of the fit at the final ranks.
    """

    def run_rank_growth_start() -> TuckerRuns:
        """Yield the fit at the first ranks that meet the target."""
        max_squared_error = compute_max_squared_error(data, max_relative_error)
        ranks = dict.fromkeys(range(problem.ndim), 1)
        run = _refit_at_ranks(problem, None, ranks)
        truncation_error = max_relative_error
        while run.squared_error > max_squared_error and run.model.bases:
            imputed = CompleteProblem(problem.impute_from_model(run.model.slab_reader))
            norm_ratio = (problem.squared_norm / imputed.squared_norm) ** 0.5
            truncated = truncate_to_error(
                replace(data, problem=imputed), truncation_error * norm_ratio, is_sequential=True
            )
            next_ranks = {
                mode: max(rank, min(rank + max(rank // 4, 1), truncated.core.shape[mode]))
                for mode, rank in ranks.items()
            }
            if next_ranks == ranks:
                # With a mask this meets the target. Other weights may need a smaller error.
                run = run_solver(
                    TuckerCompletionSolver(problem, truncated),
                    criteria.to_initialization_criteria(),
                )
                truncation_error /= 2
            else:
                ranks = next_ranks
                run = _refit_at_ranks(problem, run.model, ranks)
        yield run_solver(TuckerCompletionSolver(problem, run.model), criteria)

    starts = [Start("ranks grown from 1", run_rank_growth_start)]
    return Plan("the data", starts, COMPLETION_SOLVER_NAME, n_agreeing=None)


def _refit_at_ranks(
    problem: DenseWeightedProblem, model: OrthonormalTucker | None, ranks: Mapping[int, int]
) -> SolverRun[OrthonormalTucker]:
    """Impute the data from `model`, and take a few solver steps from its HOSVD at `ranks`.

    If `model` is None, the data is imputed by `problem.estimate_complete_tensor`.
    """
    if model is None:
        imputed = problem.estimate_complete_tensor()
    else:
        # A residual scale of 1/mean_weight would remove the bias toward `model`.
        residual_scale = max(0.7 / problem.mean_weight, 1)
        imputed = problem.impute_from_model(model.slab_reader, residual_scale)
    return run_solver(
        TuckerCompletionSolver(problem, compute_hosvd(imputed, ranks), damping=0.1),
        TUCKER_RANK_GROWTH_CRITERIA,
    )
