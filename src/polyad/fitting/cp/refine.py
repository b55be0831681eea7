"""Local optimisation of a CP model: on the data, or on small projections of large data."""

from collections.abc import Callable, Mapping
from functools import partial
from math import inf, prod

import numpy as np

from polyad.algebra import Array, orthonormalize_columns
from polyad.problems.base import DataProblem, Problem
from polyad.problems.compression import SMALL_TENSOR_SIZE
from polyad.problems.expanded import expand_surrogate
from polyad.problems.surrogate import Surrogate
from polyad.solvers.als import ALSSolver
from polyad.solvers.constraints.base import Constraints
from polyad.solvers.cp import CPSolver, Terms
from polyad.solvers.degeneracy import DEGENERACY_THRESHOLD
from polyad.solvers.gauss_newton import GaussNewtonSolver
from polyad.solvers.iterate import CPIterate
from polyad.solvers.loop import STAGNATION_RTOL, SolverRun, Status, run_solver
from polyad.solvers.stopping import StoppingCriteria

# Above this many entries, a pass over the data costs far more than the rest of an iteration.
LARGE_TENSOR_SIZE = 2**19
# Below this size·rank, several ALS sweeps cost about as much as one Gauss–Newton step.
MAX_CHEAP_SWEEP_COST = 1e5
# Below this missing fraction, masked sweeps converge in so few iterations that one per step does.
SINGLE_SWEEP_MISSING_FRACTION = 0.8
# Above this ndim·rank², a Gauss–Newton step is too expensive for a coarse search.
MAX_COARSE_GAUSS_NEWTON_COST = 500
# ALS that converges within this many sweeps needs no confirming Gauss–Newton step in a search.
FAST_CONVERGENCE_SWEEPS = 8
# The initial Levenberg–Marquardt damping after ALS, and from a model that is near a minimum.
# The closer the start, the more the undamped step can be trusted.
POST_ALS_DAMPING = 1e-4
NEAR_MINIMUM_DAMPING = 1e-5
# A projection basis has this many columns per component: factor, gradient and previous factor.
BASIS_COLUMNS_PER_COMPONENT = 3
# A projection saves time only if it takes at most this many passes and has this compression ratio.
MAX_PROJECTION_PASSES = 5
MIN_COMPRESSION_RATIO = 3
# The relative tolerance of the solve in the first projection, and of later ones as a multiple
# of the last relative decrease. The next projection would undo any further accuracy.
INITIAL_INNER_TOL = 1e-5
INNER_TOL_FACTOR = 1e-3
# The assumed ratio of the decreases from two successive projections, which converge quickly.
PROJECTION_CONVERGENCE_RATIO = 30
# Gauss–Newton on the data is slow if a predicted decrease exceeds this fraction of the squared
# error, or this fraction of the previous prediction.
FAR_FROM_MINIMUM_RTOL = 1e-3
SLOW_CONVERGENCE_RATE = 0.1
# Within this multiple of the stopping threshold, too few steps remain to amortise a projection.
NEAR_CONVERGENCE_FACTOR = 10

LocalSolver = Callable[[Problem, Terms, StoppingCriteria], SolverRun[Terms]]
"""Iterates from an initial model towards a local minimum of a problem."""


def run_als_then_gauss_newton(
    problem: Problem, start: Terms, criteria: StoppingCriteria
) -> SolverRun[Terms]:
    """Minimise an unconstrained problem from a distant start: coarse ALS, then Gauss–Newton.

    Under the coarse `criteria` of a search, Gauss–Newton is skipped if its steps are expensive,
    or if entries are missing and ALS converges in a few sweeps.
    """
    rank = len(start.weights)
    is_sweep_cheap = problem.size * rank < MAX_CHEAP_SWEEP_COST and problem.mean_weight == 1
    if 0 < problem.missing_fraction < SINGLE_SWEEP_MISSING_FRACTION:
        sweeps_per_step = 1  # Masked sweeps form one Gram matrix per slice.
    elif is_sweep_cheap:
        sweeps_per_step = min(4 + rank, 14)  # About the cost of one Gauss–Newton step.
    else:
        sweeps_per_step = 2

    has_missing = problem.missing_fraction > 0
    is_gauss_newton_expensive = problem.ndim * rank**2 > MAX_COARSE_GAUSS_NEWTON_COST or (
        has_missing and problem.n_observed > LARGE_TENSOR_SIZE
    )
    is_als_only = criteria.is_coarse and is_gauss_newton_expensive
    if is_als_only:
        als_criteria = criteria.to_search_criteria()
    else:
        als_criteria = criteria.to_initialization_criteria()
    als_run = run_solver(
        ALSSolver(problem, start, sweeps_per_step), als_criteria.with_callback(criteria.callback)
    )
    has_converged_quickly = sweeps_per_step * len(als_run.history) <= FAST_CONVERGENCE_SWEEPS
    if is_als_only or (criteria.is_coarse and has_missing and has_converged_quickly):
        return als_run

    def run_gauss_newton(terms: Terms, remaining_criteria: StoppingCriteria) -> SolverRun[Terms]:
        """Run damped Gauss–Newton on `problem` from `terms`, with ALS sweeps after each step."""
        solver = GaussNewtonSolver(
            problem, terms, sweeps_per_step=2 if is_sweep_cheap else 1, damping=POST_ALS_DAMPING
        )
        return run_solver(solver, remaining_criteria)

    return als_run.continue_with(run_gauss_newton, criteria)


def build_constrained_als_solver(
    constraints: Constraints, sweeps_per_step: int = 2, convergence_window: int | None = None
) -> LocalSolver:
    """Return a `LocalSolver` that runs ALS with momentum under `constraints`.

    Args:
        constraints: The constraint of each constrained mode.
        sweeps_per_step: The number of sweeps in one iteration.
        convergence_window: The number of recent iterations whose total decrease is tested for
            convergence. None uses the default of `ALSSolver`.
    """

    def run_als(problem: Problem, start: Terms, criteria: StoppingCriteria) -> SolverRun[Terms]:
        """Run ALS with momentum on `problem` from `start`, under the enclosing `constraints`."""
        return run_solver(
            ALSSolver(problem, start, sweeps_per_step, constraints, convergence_window), criteria
        )

    return run_als


def refine_model(
    problem: DataProblem,
    start: Terms,
    criteria: StoppingCriteria,
    constraints: Constraints,
    search_bases: Mapping[int, Array],
) -> SolverRun[Terms]:
    """Iterate from a nearby `start` to a stationary point, in few passes over the data.

    The method is Gauss–Newton, or ALS if there are `constraints`. If `should_project` holds,
    slowly converging iterations run on projections of the data.

    Args:
        problem: The least-squares problem.
        start: The initial model, which must be feasible.
        criteria: When to stop.
        constraints: The constraint of each constrained mode.
        search_bases: The (Iₙ, Kₙ) bases of the surrogate that `start` was found on, if any. The
            projections of a constrained fit include them.
    """
    is_projected = should_project(problem, len(start.weights), constraints)
    if not constraints:
        if is_projected:
            return run_solver(_SubspaceGaussNewtonSolver(problem, start, criteria), criteria)
        if start.cancellation_ratio > DEGENERACY_THRESHOLD:
            return run_als_then_gauss_newton(problem, start, criteria)
        sweeps_per_step = 1 if problem.mean_weight < 1 else 0
        return run_solver(
            GaussNewtonSolver(problem, start, sweeps_per_step, damping=NEAR_MINIMUM_DAMPING),
            criteria,
        )
    run_als = build_constrained_als_solver(constraints)
    if not is_projected:
        return run_als(problem, start, criteria)
    run = run_solver(
        SubspaceSolver(problem, start, run_als, criteria, constraints, search_bases), criteria
    )
    if run.status is Status.CONVERGED:
        # Momentum has converged in the projections, so single sweeps suffice to confirm it.
        run_als = build_constrained_als_solver(constraints, sweeps_per_step=1, convergence_window=1)
    return run.continue_with(partial(run_als, problem), criteria)


def should_project(problem: DataProblem, rank: int, constraints: Constraints) -> bool:
    """Return True if a model of `rank` is cheaper to refine by `SubspaceSolver` than directly.

    The projection must take few passes. In addition, either each pass has a high fixed cost, or
    the data is large and the projection is much smaller.
    """
    modes = problem.compressible_modes
    basis_size = BASIS_COLUMNS_PER_COMPONENT * rank
    if not modes or problem.tensor.estimate_projection_passes(basis_size) > MAX_PROJECTION_PASSES:
        return False
    if problem.tensor.has_high_latency:
        return True
    relative_size = prod(min(basis_size / problem.shape[mode], 1) for mode in modes)
    # Constrained sweeps of complete data are cheap, so only larger data amortises a projection.
    has_cheap_sweeps = bool(constraints) and not problem.missing_fraction
    min_size = LARGE_TENSOR_SIZE if has_cheap_sweeps else SMALL_TENSOR_SIZE
    return problem.size > min_size and MIN_COMPRESSION_RATIO * relative_size < 1


class SubspaceSolver(CPSolver):
    """Each step runs `local_solver` on a projection of the data that is exact to first order.

    In each compressible mode, the projection is on the span of the factor, its gradient, its
    previous value and `search_bases[mode]`. Three passes over the data thus give hundreds of
    inner iterations.

    Attributes:
        iterate: The current model with its error and gradient, or None before the first step.
    """

    _problem: DataProblem

    def __init__(
        self,
        problem: DataProblem,
        start: Terms,
        local_solver: LocalSolver,
        criteria: StoppingCriteria,
        constraints: Constraints,
        search_bases: Mapping[int, Array],
    ) -> None:
        super().__init__(problem, start)
        self._local_solver = local_solver
        self._constraints = constraints
        self._search_bases = search_bases
        self._inner_criteria = criteria.to_inner_criteria()
        self._inner_tol = INITIAL_INNER_TOL
        self.iterate: CPIterate | None = None

    @property
    def terms(self) -> Terms:
        """The best CP model so far, which is `start` before the first step."""
        return self._start if self.iterate is None else self.iterate.terms

    def step(self) -> float | None:
        """Solve a projected problem, and accept its model if that lowers the loss on the data.

        Returns the estimated remaining decrease of the loss, or None if the inner run is degenerate
        and the loss has stagnated.
        """
        if self.iterate is None:
            self.iterate = self._evaluate_model(self._start)
        current = self.iterate
        projection = self._build_projection(current)
        criteria = self._inner_criteria
        if self._search_bases and self._inner_tol > criteria.tol:
            criteria = criteria.with_min_tol(self._inner_tol)
        inner_run = self._local_solver(
            projection.problem, current.terms.project_to_surrogate(projection), criteria
        )
        trial = self._evaluate_model(inner_run.model.expand_from_surrogate(projection))
        decrease = current.squared_error - trial.squared_error
        if decrease > 0:
            self._start = current.terms  # The previous model, for the next projection.
            self.iterate = trial
        self.squared_error = self.iterate.squared_error
        self._inner_tol = INNER_TOL_FACTOR * decrease / (self.squared_error or 1)
        # Divergence in the projection ends the run, unless the data still offers a real decrease.
        decrease_outside = inner_run.squared_error - trial.squared_error
        is_stagnating = decrease_outside < 3 * STAGNATION_RTOL * trial.squared_error
        if inner_run.status is Status.DEGENERATE and is_stagnating:
            return None
        return max(decrease, 0) / PROJECTION_CONVERGENCE_RATIO

    def _evaluate_model(self, terms: Terms) -> CPIterate:
        """Evaluate `terms` on the data, in one pass.

        Without constraints or search bases, the modes that this pass serves are also refitted.
        """
        if self._search_bases or self._constraints:
            return CPIterate.from_terms(self._problem, terms)
        return CPIterate.from_partial_sweep(self._problem, terms.factors_t)

    def _build_projection(self, iterate: CPIterate) -> Surrogate[Problem]:
        """Return the projected problem that has the loss and gradient of the data at `iterate`."""
        gradients = iterate.compute_residual_mttkrps()
        bases = {}
        for mode in self._problem.compressible_modes:
            factor_t = iterate.terms.factors_t[mode]
            previous_factor_t = self._start.factors_t[mode]
            directions = [factor_t, gradients[mode]]
            if previous_factor_t is not factor_t:
                directions.append(previous_factor_t)
            if mode in self._search_bases:
                directions.append(self._search_bases[mode].T)
            mode_size = self._problem.shape[mode]
            bases[mode] = orthonormalize_columns(np.vstack(directions)[:mode_size].T)
        return expand_surrogate(
            self._problem.project_on_bases(bases, iterate.terms.to_weighted_factors()),
            self._constraints,
        )


class _SubspaceGaussNewtonSolver(GaussNewtonSolver):
    """Gauss–Newton on the data, which changes to `SubspaceSolver` steps once it converges slowly.

    A start with cancelling components takes subspace steps from the beginning.
    """

    def __init__(self, problem: DataProblem, start: Terms, criteria: StoppingCriteria) -> None:
        super().__init__(problem, start, damping=NEAR_MINIMUM_DAMPING)
        self._subspace_solver = SubspaceSolver(
            problem, start, run_als_then_gauss_newton, criteria, constraints={}, search_bases={}
        )
        self._outer_criteria = criteria
        self._previous_prediction = inf
        self._is_slow = start.cancellation_ratio > DEGENERACY_THRESHOLD

    def step(self) -> float | None:
        """Take a Gauss–Newton step, or a subspace step once convergence has become slow.

        Returns the predicted further decrease of the loss, or None if no progress is possible.
        """
        if self._is_slow:
            return self._take_subspace_step()
        predicted_decrease = super().step()
        if predicted_decrease is None:
            return None
        threshold = self._outer_criteria.compute_decrease_threshold(self.squared_error)
        is_nearly_converged = predicted_decrease < NEAR_CONVERGENCE_FACTOR * threshold
        is_far_from_minimum = predicted_decrease > FAR_FROM_MINIMUM_RTOL * self.squared_error
        has_slow_rate = predicted_decrease > SLOW_CONVERGENCE_RATE * self._previous_prediction
        self._is_slow = is_far_from_minimum or (has_slow_rate and not is_nearly_converged)
        self._previous_prediction = predicted_decrease
        return predicted_decrease

    def _take_subspace_step(self) -> float | None:
        """Take a subspace step, and return the decrease that Gauss–Newton predicts after it.

        If the step does not lower the error, a Gauss–Newton step on the data follows. Returns
        None if the model diverges in the subspace.
        """
        is_first_step = self.squared_error == inf
        self._subspace_solver.iterate = None if is_first_step else self.iterate
        subspace_prediction = self._subspace_solver.step()
        self.set_iterate(self._subspace_solver.iterate or self.iterate)
        if subspace_prediction is None:
            return None
        if subspace_prediction == 0:
            return super().step()
        return self._get_next_step().predicted_decrease
