"""The plan of a PARAFAC2 fit: search on compressed slices, and refine on the data."""

from dataclasses import dataclass
from functools import partial
from itertools import chain, cycle, islice
from typing import Any

from polyad.fitting.cp.plan import FitOptions
from polyad.fitting.cp.regularization import CPSolution
from polyad.fitting.cp_fit.resolved_specification import ResolvedSpecification
from polyad.fitting.multistart import AGREEMENT_RTOL, TIE_RTOL, Plan, Start, run_multistart
from polyad.fitting.parafac2.search import Parafac2Search
from polyad.fitting.ridge import RidgeResult
from polyad.problems.parafac2 import LOADINGS_MODE, PROFILES_MODE, SCORES_MODE, Parafac2Problem
from polyad.solvers.constraints.base import Constraints
from polyad.solvers.cp import Terms
from polyad.solvers.loop import SolverRun, Status
from polyad.solvers.parafac2 import run_parafac2_als
from polyad.solvers.stopping import StoppingCriteria

MAX_STARTS = 12
"""The number of starts after which a search ends even if none agree, unless `n_init` is given."""

MAX_COARSE_STARTS = 5
"""The same for coarse stopping criteria, as in the many refits of a validation."""

SOLVER_NAME = "Procrustes steps and ALS"
"""The display name of `run_parafac2_als` in a plan."""


@dataclass(frozen=True)
class ResolvedParafac2Specification(ResolvedSpecification):
    """A PARAFAC2 specification bound to one data set, with which that or a subset is fitted."""

    is_trilinear = False
    min_sample_count = 4  # With fewer slices, the components need not be unique.

    def fit(self, problem: Any, rank: int, options: FitOptions) -> CPSolution:
        """Fit a `Parafac2Problem` at `rank` by multi-start ALS. The result has a ridge of 0."""
        multistart_result = run_multistart(_build_plan(problem, rank, self.constraints, options))
        run = multistart_result.best_run
        return multistart_result, RidgeResult(0.0, run.model, run.squared_error)


def _build_plan(
    problem: Parafac2Problem, rank: int, constraints: Constraints, options: FitOptions
) -> Plan[Terms]:
    """Return the plan of a PARAFAC2 fit of `rank` to `problem`.

    A model in `options.init` is the only start. Rank 1 is solved by the SVD, unless entries are
    missing or the loadings are constrained. Otherwise several starts run on compressed slices, and
    the best is refined on the data.
    """
    criteria = options.criteria
    solve = partial(run_parafac2_als, problem, constraints=constraints)
    initial_model = options.init
    if isinstance(initial_model, Terms):
        start = Start("the given model", lambda: [solve(initial_model, criteria)])
        return Plan("the data", [start], SOLVER_NAME)
    search = Parafac2Search(problem, rank, constraints, criteria, options.rng)
    if rank == 1 and not (problem.missing_fraction or LOADINGS_MODE in constraints):
        return Plan("the data", [Start("SVD", search.solve_rank_one)], "none is needed")
    max_starts = MAX_COARSE_STARTS if criteria.is_coarse else MAX_STARTS
    starts = _list_starts(search, constraints, options.n_init or max_starts)
    surrogate = search.surrogate
    is_compressed = surrogate is not problem

    def solve_by_single_sweeps(start: Terms, stage_criteria: StoppingCriteria) -> SolverRun[Terms]:
        """Run ALS on the data from `start`, and test for convergence after every sweep."""
        return run_parafac2_als(problem, start, stage_criteria, constraints, sweeps_per_step=1)

    def refine_run(run: SolverRun[Terms]) -> SolverRun[Terms]:
        """Continue `run` to convergence on the compressed slices, and then on the data.

        The compressed problem has the same plateaus, so few sweeps over the data remain.
        """
        if is_compressed:
            solve_surrogate = partial(run_parafac2_als, surrogate, constraints=constraints)
            surrogate_run = run.continue_with(solve_surrogate, criteria)
            if surrogate_run.status is Status.CONVERGED:
                return surrogate_run.continue_with(solve_by_single_sweeps, criteria)
        return run.continue_with(solve, criteria)

    search_description = "the data"
    if is_compressed:
        search_description = f"slices shortened to {surrogate.shape[PROFILES_MODE]} rows"
    return Plan(
        search_description,
        starts,
        SOLVER_NAME,
        "to a stationary point of the data",
        refine_run,
        n_agreeing=None if options.n_init else 2,
        agreement_rtol=AGREEMENT_RTOL if criteria.is_coarse else AGREEMENT_RTOL / 10,
        max_agreement_rtol=TIE_RTOL if criteria.is_coarse else AGREEMENT_RTOL,
    )


def _list_starts(
    search: Parafac2Search, constraints: Constraints, start_count: int
) -> list[Start[Terms]]:
    """Return `start_count` starts of `search`: those derived from the data, then random ones.

    The starts that try scores of both signs are included only if the scores are unconstrained.
    """
    data_starts = [Start("joint diagonalisation", search.run_joint_diagonalization_start)]
    random_starts = [Start("random", search.run_random_start)] * 2
    if SCORES_MODE not in constraints:
        data_starts.append(Start("CP of aligned slices", search.run_aligned_cp_start))
        random_starts.insert(0, Start("random signs", search.run_random_sign_start))
    return list(islice(chain(data_starts, cycle(random_starts)), start_count))
