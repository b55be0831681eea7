"""CP with an upper limit on the coherence ν, the largest |cosine| between two components."""

from dataclasses import dataclass, replace
from functools import partial
from math import inf, sqrt
from typing import Any, NamedTuple

import numpy as np

from polyad import checks
from polyad.errors import InputError
from polyad.fitting.cp.plan import FitOptions
from polyad.fitting.cp.refine import SubspaceSolver, should_project
from polyad.fitting.cp.search import SVD_JITTER, CPRuns
from polyad.fitting.multistart import AGREEMENT_RTOL, TIE_RTOL, Plan, Start
from polyad.problems.base import DataProblem, Problem
from polyad.problems.compression import SMALL_TENSOR_SIZE
from polyad.problems.surrogate import Surrogate
from polyad.problems.validated_data import ValidatedData
from polyad.solvers.coherence import (
    ORTHOGONALITY_ATOL,
    CoherenceConstrainedSolver,
    enforce_coherence_limit,
)
from polyad.solvers.cp import Terms
from polyad.solvers.initialization import initialize_svd
from polyad.solvers.loop import SolverRun, run_solver
from polyad.solvers.stopping import StoppingCriteria
from polyad.summary import format_shape

# The default number of starts. It is low because the first is already the unconstrained optimum.
MAX_STARTS = 4
# The number of initial models to try to make feasible before falling back on single entries.
MAX_FEASIBILITY_ATTEMPTS = 12
# "auto" is this fraction of 1/(R − 1), below which a best fit of rank R is guaranteed to exist.
EXISTENCE_BOUND_FRACTION = 0.99
# Caps "auto" if the fit diverges: at rank 2, 1/(R − 1) = 1 still admits near-total cancellation.
MAX_NONDEGENERATE_COHERENCE = 0.85


class CoherenceLimit(NamedTuple):
    """The upper limit on the coherence that solvers enforce.

    Attributes:
        value: The limit, or infinity for none.
        is_automatic: Whether it comes from `max_coherence="auto"`, and so may be tightened.
    """

    value: float = inf
    is_automatic: bool = False


def validate_max_coherence(max_coherence: Any, rank: int, data: ValidatedData) -> CoherenceLimit:
    """Convert the argument `max_coherence` (None, "auto" or 0 to 1) to the limit for solvers.

    The limit is lowered by the rounding error of the result's dtype, so that the returned model
    still satisfies `max_coherence`.

    Raises:
        InputError: If it is invalid, or below the Welch bound for `rank` components.
    """
    if max_coherence is None:
        return CoherenceLimit()
    is_automatic = isinstance(max_coherence, str) and max_coherence == "auto"
    if is_automatic:
        max_coherence = EXISTENCE_BOUND_FRACTION / max(rank - 1, 1)
    max_coherence = checks.validate_real('max_coherence, unless "auto",', max_coherence, 0, 1)
    size = data.problem.size
    welch_bound = sqrt((rank - size) / (size * (rank - 1))) if rank > size else 0
    if max_coherence < welch_bound:
        raise InputError(
            f"max_coherence={max_coherence:.4g} cannot be met: any {rank} components of a tensor "
            f"with {size} entries have a coherence of at least {welch_bound:.4g}. "
            "Raise max_coherence."
        )
    if max_coherence == 1:
        return CoherenceLimit(inf, is_automatic)
    limit = max(float(max_coherence) - data.relative_rounding_error, ORTHOGONALITY_ATOL)
    return CoherenceLimit(limit, is_automatic)


def build_coherence_limited_plan(
    problem: DataProblem, unconstrained_terms: Terms, limit: float, options: FitOptions
) -> Plan[Terms]:
    """Return the plan that minimises `problem` subject to a coherence of at most `limit`.

    The first start is `unconstrained_terms`, the fit without the limit, and the others are
    random. Each is made feasible and solved by an augmented Lagrangian method, on a compressed
    core if the data is large.
    """
    rank = len(unconstrained_terms.weights)
    surrogate = _choose_surrogate(problem, rank)
    search = _CoherenceLimitedSearch(problem, surrogate, rank, limit, options)
    n_starts = options.n_init or (MAX_STARTS if options.init in ("auto", "random") else 1)
    first_model = unconstrained_terms.project_to_surrogate(surrogate)
    first_start = Start("the free fit", partial(search.solve_from_start, first_model))
    random_start = Start(
        "jittered SVD" if surrogate.bases else "random", partial(search.solve_from_start, None)
    )
    plan = Plan(
        search_description="the data",
        starts=[first_start] + [random_start] * (n_starts - 1),
        solver_description="augmented Lagrangian",
        n_agreeing=None if options.n_init else 2,
        agreement_rtol=TIE_RTOL if surrogate.bases else AGREEMENT_RTOL,
    )
    if not surrogate.bases:
        return plan
    return replace(
        plan,
        search_description=f"a {format_shape(surrogate.problem.shape)} core",
        refinement_description="on the data",
        refine=search.refine_run,
    )


def _choose_surrogate(problem: DataProblem, rank: int) -> Surrogate[DataProblem]:
    """Return a compressed core if passes over the data are expensive, or else `problem` itself.

    Every compressed mode must have room for `rank` orthogonal columns.
    """
    if problem.size > SMALL_TENSOR_SIZE or problem.tensor.has_high_latency:
        core = problem.build_surrogate(rank)
        if core is not None and all(core.problem.shape[mode] >= rank for mode in core.bases):
            return core
    return Surrogate(problem)


@dataclass
class _CoherenceLimitedSearch:
    """The starts and the refinement of one coherence-limited fit.

    Attributes:
        previous_solver: Supplies the initial Lagrange multipliers of the next refinement solve.
            It is the solver of the best start, and then that of the latest refinement solve.
    """

    problem: DataProblem
    surrogate: Surrogate[DataProblem]
    rank: int
    limit: float
    options: FitOptions
    previous_solver: CoherenceConstrainedSolver | None = None

    def solve_from_start(self, initial_terms: Terms | None) -> CPRuns:
        """Yield the run from a model of the surrogate, or from a random one if it is None."""
        problem = self.surrogate.problem
        start = _find_feasible_start(
            problem, initial_terms, self.rank, self.limit, self.options.rng
        )
        criteria = self.options.criteria
        if self.surrogate.bases:
            criteria = criteria.to_search_criteria()
        solver = CoherenceConstrainedSolver(problem, start, self.limit)
        run = run_solver(solver, criteria)
        best_solver = self.previous_solver
        if best_solver is None or solver.squared_error < best_solver.squared_error:
            self.previous_solver = solver
        yield replace(run, model=run.model.expand_from_surrogate(self.surrogate))

    def refine_run(self, run: SolverRun[Terms]) -> SolverRun[Terms]:
        """Solve on the data from `run.model`, through projections if those are cheaper."""
        criteria = self.options.criteria
        if not criteria.tol or not should_project(self.problem, self.rank, {}):
            return self._solve_warm_started(self.problem, run.model, criteria)
        solver = SubspaceSolver(
            self.problem,
            run.model,
            self._solve_warm_started,
            criteria,
            constraints={},
            search_bases=self.surrogate.bases,
        )
        return run_solver(solver, criteria)

    def _solve_warm_started(
        self, problem: Problem, start: Terms, criteria: StoppingCriteria
    ) -> SolverRun[Terms]:
        """Solve `problem` from `start` and the multipliers of `previous_solver`.

        Orthonormal bases preserve the coherence, so the multipliers apply in every projection.
        """
        self.previous_solver = CoherenceConstrainedSolver(
            problem, start, self.limit, self.previous_solver
        )
        return run_solver(self.previous_solver, criteria)


def _find_feasible_start(
    problem: Problem, start: Terms | None, rank: int, limit: float, rng: np.random.Generator
) -> Terms:
    """Return a model of `rank` components with a coherence of at most `limit`.

    It tries to make `start` feasible, then SVD starts with increasing jitter. If all fail, each
    component is one random entry of the tensor, which gives a coherence of 0.

    Raises:
        InputError: If all attempts fail and `rank` exceeds the number of entries.
    """
    for attempt in range(MAX_FEASIBILITY_ATTEMPTS):
        if start is None or attempt > 0:
            start = initialize_svd(problem, rank, rng, SVD_JITTER + attempt)
        factors_t = enforce_coherence_limit(start.factors_t, limit)
        if factors_t is not None:
            return Terms(start.weights, factors_t)
    if rank > problem.size:
        raise InputError(
            f"max_coherence={limit:.4g} cannot be met: no {rank} components of shape "
            f"{problem.shape} were found with so low a coherence. Raise max_coherence or lower "
            "the rank."
        )
    coordinates = np.unravel_index(rng.choice(problem.size, rank, replace=False), problem.shape)
    factors_t = [
        (indices[:, None] == np.arange(size)).astype(problem.dtype)
        for indices, size in zip(coordinates, problem.shape, strict=True)
    ]
    return Terms(np.ones(rank), factors_t)
