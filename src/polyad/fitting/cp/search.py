"""The starts of a CP fit. Each is solved on the surrogate, and yields models of the data."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from polyad.fitting.cp.refine import NEAR_MINIMUM_DAMPING, LocalSolver
from polyad.fitting.cp.swaps import SwapSearch, compute_min_removal_cost
from polyad.fitting.multistart import TIE_RTOL
from polyad.problems.base import DataProblem, Problem
from polyad.problems.compression import SMALL_TENSOR_SIZE
from polyad.problems.expanded import expand_surrogate
from polyad.problems.surrogate import Surrogate
from polyad.solvers.als import run_als_sweep, run_batched_als
from polyad.solvers.constraints.base import Constraints
from polyad.solvers.cp import Terms
from polyad.solvers.gauss_newton import GaussNewtonSolver
from polyad.solvers.initialization import (
    initialize_gevd,
    initialize_random,
    initialize_svd,
    project_feasible,
)
from polyad.solvers.iterate import CPIterate
from polyad.solvers.loop import SolverRun, Status, run_solver
from polyad.solvers.stopping import StoppingCriteria

CPRuns = Iterator[SolverRun[Terms]]
"""The finished runs of one start, or of one batch of starts."""

# The norm of the random perturbation of each singular vector in a jittered SVD start: enough for
# starts to differ. In a plain SVD start, it only breaks the symmetry of a saddle point.
SVD_JITTER = 0.3
MIN_SVD_JITTER = 1e-3
# The weight, relative to the largest, that replaces a non-positive one in a constrained start.
FALLBACK_RELATIVE_WEIGHT = 1e-3
# The limits on the sweeps of a batch after its ridge schedule, per `max_iter` and in total.
BATCH_SWEEPS_PER_ITERATION = 4
MAX_BATCH_SWEEPS = 300
# The limit on unconstrained sweeps before a constrained batch, whose start can be approximate.
MAX_UNCONSTRAINED_SWEEPS = 12
# Below this squared error relative to ‖X‖², a batch may have missed components too weak to show.
CLOSE_FIT_RTOL = 1e-5
# Tied starts confirm a minimum only if their error is within this ratio of that after swaps.
MAX_SWAP_IMPROVEMENT_RATIO = 1.05


@dataclass(frozen=True)
class CPSearch:
    """The state that all starts of one CP fit share, with a method for each type of start.

    Attributes:
        source: The problem of the full data.
        surrogate: The problem on which the starts are solved, which may be `source` itself.
        get_initialization_core: Returns a compressed core without missing entries for the SVD
            and GEVD starts, or None if there is none.
        rank: The number of components.
        constraints: The constraint of each constrained mode.
        local_solver: Iterates from a start to a local minimum.
        ridge_schedule: The relative ridge of each of the first ALS sweeps from a random start.
        criteria: The stopping criteria of each start.
        rng: The source of random starts.
        n_candidates: The number of power-method starts with which `SwapSearch` tests a residual.
            0 disables swaps.
        has_many_minima: Whether several starts are likely to agree on a local minimum.
        deferred_starts: GEVD starts that were too poor to solve alone, and join the next batch.
    """

    source: DataProblem
    surrogate: Surrogate[DataProblem]
    get_initialization_core: Callable[[], Surrogate[DataProblem] | None]
    rank: int
    constraints: Constraints
    local_solver: LocalSolver
    ridge_schedule: Sequence[float]
    criteria: StoppingCriteria
    rng: np.random.Generator
    n_candidates: int = 0
    has_many_minima: bool = False
    deferred_starts: list[Terms] = field(default_factory=list, init=False)

    @cached_property
    def feasible_surrogate(self) -> Surrogate[Problem]:
        """`surrogate`, with its constrained modes expanded to the coordinates of the data."""
        return expand_surrogate(self.surrogate, self.constraints)

    @cached_property
    def swap_search(self) -> SwapSearch:
        """The search for missed components that follows each run, on `feasible_surrogate`."""
        return SwapSearch(
            problem=self.feasible_surrogate.problem,
            source=self.source,
            constraints=self.constraints,
            solve=self._solve_from_start,
            n_candidates=self.n_candidates,
            criteria=self.criteria,
            rng=self.rng,
        )

    def from_model(self, start: Terms) -> CPRuns:
        """Yield the run from `start`, a model of `source` that need not be feasible or scaled."""
        if self.constraints:
            # Constrained sweeps are inexact, and would distort a start of the wrong scale.
            factors_t = project_feasible(start, self.constraints).factors_t
            weights = CPIterate.from_optimal_weights(self.source, factors_t).terms.weights
            fallback_weight = FALLBACK_RELATIVE_WEIGHT * abs(weights).max()
            start = Terms(np.where(weights.real > 0, abs(weights), fallback_weight), factors_t)
        start = start.project_to_surrogate(self.feasible_surrogate)
        yield self._finalize_run(self._solve_from_start(start))

    def run_random_start(self) -> CPRuns:
        """Yield the run from Gaussian factors. With missing entries, `ridge_schedule` is first."""
        problem = self.surrogate.problem
        start = initialize_random(problem, self.rank, self.rng)
        if problem.missing_fraction:
            ((_, start),) = run_batched_als(problem, [start], self.ridge_schedule)
        yield self._finalize_run(self._solve_from_start(self._make_feasible(start, self.surrogate)))

    def run_svd_start(self) -> CPRuns:
        """Yield the run from the leading singular vectors of each unfolding.

        Without an initialization core, the start is random.
        """
        core = self.get_initialization_core()
        if core is None:
            yield from self.run_random_start()
            return
        start = initialize_svd(core.problem, self.rank, self.rng, MIN_SVD_JITTER)
        factors_t, _ = run_als_sweep(core.problem, start.factors_t)  # Sets the weights and signs.
        start = self._make_feasible(Terms.of(factors_t), core)
        yield self._finalize_run(self._solve_from_start(start))

    def run_gevd_start(self, *, always_refine: bool) -> CPRuns:
        """Yield at most one run, from the generalised eigenvalue decomposition of the core.

        The start is near a minimum if, after one sweep, its squared error within the core is
        below the cost of removing any of its components.

        Args:
            always_refine: If True, a start that is not near a minimum is solved anyway, and a
                random start replaces a GEVD that does not exist. If False, neither yields a run,
                and the former is added to `deferred_starts`.
        """
        core = self.get_initialization_core()
        start = None if core is None else initialize_gevd(core.problem.tensor, self.rank)
        if core is None or start is None:
            if always_refine:
                yield from self.run_random_start()
            return
        factors_t, explained = run_als_sweep(core.problem, start.factors_t)
        start = Terms.of(factors_t)
        core_error = core.problem.squared_norm - core.problem.projection_residual - explained.sum()
        is_near_minimum = core_error < compute_min_removal_cost(core.problem, start)
        if is_near_minimum:
            solver = GaussNewtonSolver(core.problem, start, damping=NEAR_MINIMUM_DAMPING)
            run = run_solver(solver, self.criteria.to_initialization_criteria())
            start = run.model
            has_converged = run.status is Status.CONVERGED
            if has_converged and run.squared_error > self.criteria.exact_fit_threshold:
                # The next step is already known, and is too short to need evaluating.
                start = Terms(start.weights, solver.compute_trial_factors())
            if has_converged and core is self.feasible_surrogate:
                yield self._finalize_run(replace(run, model=start), is_algebraic=True)
                return
        elif not always_refine:
            self.deferred_starts.append(start.change_surrogate(core, self.surrogate))
            return
        run = self._solve_from_start(self._make_feasible(start, core))
        yield self._finalize_run(run, is_algebraic=is_near_minimum)

    def run_greedy_start(self) -> CPRuns:
        """Yield the run from a model that is grown from the rank-one terms of its residual.

        Unlike a random start, this finds components that are much weaker than the others.
        """
        empty_terms = Terms.create_empty(self.feasible_surrogate.problem)
        start = self.swap_search.initialize_greedily(empty_terms, self.rank)
        yield self._finalize_run(self._solve_from_start(start))

    def run_start_batch(self, batch_size: int, n_solved: int = 1) -> CPRuns:
        """Run `batch_size` starts by batched ALS, and yield the runs with the lowest errors.

        The best `n_solved` continue with `local_solver`, in order of error. Instead, only the best
        is yielded, without `local_solver`, if `n_solved < batch_size`, the two lowest squared
        errors agree within `TIE_RTOL` and exceed `CLOSE_FIT_RTOL` times ‖X‖², and `has_many_minima`
        is False. That run is conclusive, so no further start is needed, unless component swaps
        reduce its squared error by a factor of `MAX_SWAP_IMPROVEMENT_RATIO` or more.
        """
        ranked_starts = self._run_batched_als(batch_size)
        errors = [error for error, _ in ranked_starts]
        is_confirmed = (
            batch_size > n_solved
            and errors[1] < (1 + TIE_RTOL) * errors[0]
            and not self.has_many_minima
            and errors[0] > CLOSE_FIT_RTOL * self.surrogate.problem.squared_norm
        )
        if not is_confirmed:
            for _, start in ranked_starts[:n_solved]:
                yield self._finalize_run(self._solve_from_start(start))
            return
        best_error, best_terms = ranked_starts[0]
        run = SolverRun(best_terms, Status.MAX_ITER, [best_error], is_conclusive=True)
        if best_terms.has_cancellation:
            # Removal costs are meaningless for cancelling components, so swaps are skipped.
            yield replace(run, model=best_terms.expand_from_surrogate(self.feasible_surrogate))
            return
        run = self._finalize_run(run)
        is_still_tied = best_error < MAX_SWAP_IMPROVEMENT_RATIO * run.squared_error
        yield replace(run, is_conclusive=run.is_conclusive or is_still_tied)

    def _run_batched_als(self, batch_size: int) -> list[tuple[float, Terms]]:
        """Return the squared error and model of `batch_size` starts after batched ALS, best first.

        The starts are `deferred_starts`, then jittered SVD starts, or random ones if there are
        many minima or no core. The sweeps of the ridge schedule are unconstrained, since a
        constraint can trap a start that is still far from a minimum.
        """
        problem = self.surrogate.problem
        core = None if self.has_many_minima else self.get_initialization_core()

        def draw_start() -> Terms:
            """Return a deferred start, else a jittered SVD of the core, else random factors."""
            if self.deferred_starts:
                return self.deferred_starts.pop()
            if core is None:
                return initialize_random(problem, self.rank, self.rng)
            jittered = initialize_svd(core.problem, self.rank, self.rng, SVD_JITTER)
            return jittered.change_surrogate(core, self.surrogate)

        starts = [draw_start() for _ in range(batch_size)]
        ridges = self.ridge_schedule
        if self.constraints:
            stride = 1 + len(ridges) // MAX_UNCONSTRAINED_SWEEPS
            unconstrained = run_batched_als(problem, starts, ridges[::stride])
            starts = [self._make_feasible(start, self.surrogate) for _, start in unconstrained]
            ridges = ()
        max_sweeps = min(BATCH_SWEEPS_PER_ITERATION * self.criteria.max_iter, MAX_BATCH_SWEEPS)
        return run_batched_als(
            self.feasible_surrogate.problem,
            starts,
            ridges,
            max_sweeps,
            self.constraints,
            # On small data, the refinement converges as cheaply as further sweeps would.
            stop_on_agreement=self.source.size <= SMALL_TENSOR_SIZE,
        )

    def _make_feasible(self, start: Terms, origin: Surrogate[DataProblem]) -> Terms:
        """Convert a model of `origin` to `feasible_surrogate`, and impose the constraints."""
        return project_feasible(
            start.change_surrogate(origin, self.feasible_surrogate), self.constraints
        )

    def _solve_from_start(self, start: Terms) -> SolverRun[Terms]:
        """Run `local_solver` on `feasible_surrogate` from `start`, a feasible model of it."""
        return self.local_solver(self.feasible_surrogate.problem, start, self.criteria)

    def _finalize_run(
        self, run: SolverRun[Terms], *, is_algebraic: bool = False
    ) -> SolverRun[Terms]:
        """Improve a run by component swaps, and expand its model to the coordinates of the data.

        An exact fit is marked conclusive. `is_algebraic` is as in `SwapSearch.swap_components`.
        """
        if self.n_candidates:
            run = self.swap_search.swap_components(run, is_algebraic=is_algebraic)
        is_exact = run.squared_error <= self.criteria.exact_fit_threshold
        return replace(
            run,
            model=run.model.expand_from_surrogate(self.feasible_surrogate),
            is_conclusive=run.is_conclusive or is_exact,
        )
