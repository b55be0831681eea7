"""The Poisson loss for counts, under which every factor is non-negative."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, cast

import numpy as np

from polyad.algebra import Array
from polyad.errors import InputError
from polyad.fitting.cp.plan import FitOptions
from polyad.fitting.cp.search import CPRuns
from polyad.fitting.losses.base import FactorSolver, LinearizedProblem, Loss, with_noise
from polyad.fitting.multistart import Plan, Start
from polyad.problems.base import DataProblem
from polyad.problems.cells import Cells
from polyad.problems.complete import CompleteProblem
from polyad.problems.validated_data import ValidatedData
from polyad.solvers.constraints.base import Constraints
from polyad.solvers.cp import Terms
from polyad.solvers.loop import SolverRun, run_solver
from polyad.solvers.poisson import PoissonObjective, PoissonSolver
from polyad.solvers.stopping import POISSON_SCORING_CRITERIA, StoppingCriteria
from polyad.tensors.dense.tensor import DenseTensor
from polyad.tensors.sparse.entries import SparseEntries
from polyad.tensors.sparse.tensor import SparseTensor

# The multiplicative sweeps before coordinate descent, which keep entries from reaching zero too
# early: from a start with random components, and from the user's model.
RANDOM_START_SWEEPS = 10
WARM_START_SWEEPS = 2
# The default number of starts is SEARCH_COST_BUDGET / (rank · non-zero counts), in this range.
MIN_STARTS = 4
MAX_STARTS = 32
SEARCH_COST_BUDGET = 1e8
# The number of runs that must agree to end the search. As many independent starts come first.
N_AGREEING = 3
# Deviances within this relative difference agree. It is stricter than for least squares, since
# noise is most of the deviance, and distinct minima differ little.
DEVIANCE_AGREEMENT_RTOL = 1e-4
# A deviance below this fraction of the total count is an exact fit.
EXACT_FIT_RTOL = 1e-9
# The fraction of the best model's components that a partial restart draws at random.
REDRAWN_FRACTION = 0.4
# The floor on a rate, in counts, in the weight 1/rate, which would otherwise be unbounded.
MIN_WEIGHTING_RATE = 0.01
# The most entries of sparse data to make dense for linearisation, at 40 bytes each.
MAX_LINEARIZED_SIZE = 1e7


class PoissonLoss(Loss):
    """The Poisson deviance 2 Σ W·(X log(X/M) − X + M) of counts X with rates M."""

    name = "poisson"
    lower_bound = 0.0
    has_known_variance = True
    requires_elementwise_data = False

    @classmethod
    def from_data(cls, data: ValidatedData) -> Self:
        """Return the loss for `data`, or raise `InputError` unless X is real, ≥ 0 and in memory."""
        tensor = data.problem.tensor
        values = tensor.get_stored_values()
        if values is None:
            raise InputError(
                'loss="poisson" needs a NumPy array or a sparse one, '
                f"but X is a {tensor.storage_name}."
            )
        if values.dtype.kind == "c" or (values < 0).any():
            defect = "is complex" if values.dtype.kind == "c" else "has negative values"
            raise InputError(
                f'loss="poisson" needs counts of at least 0, but X {defect}. Use loss="squares".'
            )
        return super().from_data(data)

    def require_supported_options(
        self, constraints: Constraints, option_names: Collection[str] = ()
    ) -> None:
        """Raise `InputError` for an option or a constraint that the Poisson loss does not support.

        The only supported constraints are "nonnegative", and a fully `Fixed` factor that is ≥ 0.
        """
        for constraint in constraints.values():
            fixed_factor_t = constraint.fixed_factor_t
            has_negative_entries = fixed_factor_t is not None and fixed_factor_t.min() < 0
            is_supported = constraint.is_nonnegativity or constraint.is_fully_fixed
            if has_negative_entries or not is_supported:
                raise InputError(
                    'With loss="poisson", every factor is non-negative, and constraints must be '
                    '"nonnegative" or a Fixed factor without free columns or negative entries, '
                    f"but one is {constraint.name!r}."
                )
        super().require_supported_options(constraints, option_names)

    def plan(
        self, problem: DataProblem, rank: int, constraints: Constraints, options: FitOptions
    ) -> Plan[Terms]:
        """Return the plan that alternates random starts with partial restarts of the best run.

        The deviance has many local minima, which random starts alone rarely escape.
        """
        if isinstance(options.init, str) and options.init not in ("auto", "random"):
            raise InputError(
                'loss="poisson" starts at random or from a model, so init must be "auto", '
                f'"random" or a model, but is {options.init!r}.'
            )
        fixed_factors_t = {
            mode: constraint.fixed_factor_t
            for mode, constraint in constraints.items()
            if constraint.fixed_factor_t is not None
        }
        search = _PoissonSearch(_build_objective(problem), rank, fixed_factors_t, options)
        return Plan(
            search_description="the counts that are not zero",
            starts=search.build_starts(),
            solver_description="multiplicative updates, then coordinate descent",
            refinement_description="to a stationary point of the deviance",
            refine=search.refine_run,
            n_agreeing=None if options.n_init else N_AGREEING,
            agreement_rtol=DEVIANCE_AGREEMENT_RTOL,
            max_agreement_rtol=2 * DEVIANCE_AGREEMENT_RTOL,
        )

    def unscale_deviance(self, deviances: Any) -> Any:
        """Convert deviances to the user's units. They are linear in the scale of the data."""
        return np.multiply(deviances, self.unit * self.weight_scale)

    def estimate_noise_decrease(self, problem: DataProblem, rank: int, deviance: float) -> float:
        """Return the decrease from noise, with a dispersion of at least 1 per degree of freedom.

        Counts may be overdispersed, whereas a lower deviance is due to their zeros.
        """
        nominal_deviance = problem.count_residual_dof(rank) / self.unscale_deviance(1.0)
        return problem.estimate_noise_decrease(rank, max(deviance, nominal_deviance))

    def compute_null_deviance(self, problem: DataProblem) -> float:
        """Return the deviance of the model whose rate is the weighted mean count in all entries."""
        objective = _build_objective(problem)
        factors_t = [np.ones((1, size)) for size in problem.shape]
        factors_t[0] *= objective.total_count / (problem.mean_weight * problem.size)
        return objective.compute_deviance(factors_t)

    def linearised(self, problem: DataProblem, terms: Terms) -> LinearizedProblem | None:
        """Return least squares with weights proportional to 1/rate, as in Fisher scoring.

        The variance is the larger of the Poisson variance and the estimate from the residuals.
        Returns None for sparse data with over `MAX_LINEARIZED_SIZE` entries, zeros included.
        """
        if problem.is_complete and problem.size <= MAX_LINEARIZED_SIZE:
            problem = CompleteProblem(DenseTensor(problem.tensor.materialize()))
        entries = Cells.of(problem)
        if entries is None:
            return None
        min_rate = MIN_WEIGHTING_RATE / self.unit
        # The factor min_rate keeps the weights at most 1.
        weights = (
            entries.weights
            * min_rate
            / np.maximum(entries.evaluate_cp_model(terms.to_weighted_factors()), min_rate)
        )
        weighted_problem, estimated_variance = with_noise(
            entries.problem(entries.values, weights), terms
        )
        poisson_variance = min_rate / (self.unit * self.weight_scale)
        return weighted_problem, max(estimated_variance, poisson_variance)

    def rescored(
        self, problem: DataProblem, rows: list[Array], mode: int, solve: FactorSolver, scale: float
    ) -> Array:
        """Return the maximum-likelihood scores, by coordinate descent from scores of 1."""
        factors_t = list(rows)
        factors_t[mode] = np.ones_like(rows[mode])
        start = Terms(np.ones(len(factors_t[0])), factors_t)
        # A count where every component is zero carries no information on the scores.
        objective = _build_objective(problem, support_factors_t=factors_t)
        solver = PoissonSolver(objective, start, [mode], RANDOM_START_SWEEPS)
        terms = run_solver(solver, POISSON_SCORING_CRITERIA).model
        # The solver has moved the norms of the fixed factors into the weights.
        fixed_norms = [
            np.linalg.norm(factor_t, axis=1) + 1e-300
            for n, factor_t in enumerate(rows)
            if n != mode
        ]
        score_norms = terms.weights / np.prod(fixed_norms, axis=0)
        return np.asarray(score_norms[:, None] * terms.factors_t[mode])


def _build_objective(
    problem: DataProblem, support_factors_t: list[Array] | None = None
) -> PoissonObjective:
    """Return the Poisson objective of `problem`, from a list of its observed positive counts.

    If `support_factors_t` is given, counts at which that CP model is zero are omitted.
    """
    entries = Cells.of(problem)
    if entries is None:
        stored_entries = cast("SparseTensor", problem.tensor).entries
        entries = Cells(stored_entries.values, np.ones(1, bool), stored_entries)
    weights = np.broadcast_to(entries.weights, entries.values.shape)
    is_included = (entries.values > 0) & (weights > 0)
    if support_factors_t is not None:
        is_included &= entries.evaluate_cp_model(support_factors_t) > 0
    coordinates = np.ascontiguousarray(entries.get_coordinates(is_included), np.int32)
    counts = SparseEntries(coordinates, entries.values[is_included], problem.shape)
    return PoissonObjective(problem, counts, weights[is_included])


@dataclass
class _PoissonSearch:
    """The starts and the refinement of one fit under the Poisson loss.

    Attributes:
        fixed_factors_t: The (R, Iₙ) transposed factor of each fixed mode.
        best_run: The run from which partial restarts begin, or None before the first.
    """

    objective: PoissonObjective
    rank: int
    fixed_factors_t: dict[int, Array]
    options: FitOptions
    best_run: SolverRun[Terms] | None = None

    def build_starts(self) -> list[Start[Terms]]:
        """Return `n_init` starts, the first of which is `init` if that is a model.

        Without `n_init`, a model is the only start. Otherwise the number then depends on the cost
        of one start, and after the first few, partial restarts alternate with random starts.
        """
        n_init = self.options.n_init
        random_start = Start("random", partial(self._solve_from_start, None, self.rank))
        if isinstance(self.options.init, Terms):
            solve_from_model = partial(self._solve_from_start, self.options.init, n_redrawn=0)
            n_random = n_init - 1 if n_init else 0
            return [Start("the given model", solve_from_model)] + [random_start] * n_random
        if n_init:
            return [random_start] * n_init
        cost_per_start = self.rank * len(self.objective.entries.values)
        n_starts = int(np.clip(SEARCH_COST_BUDGET / cost_per_start, MIN_STARTS, MAX_STARTS))
        partial_restart = Start("redrawn", self._restart_from_best)
        starts = [random_start] * N_AGREEING + [partial_restart, random_start] * n_starts
        return starts[:n_starts]

    def refine_run(self, run: SolverRun[Terms]) -> SolverRun[Terms]:
        """Continue `run` by coordinate descent, under the user's relative tolerance."""
        criteria = self.options.criteria.with_max_absolute_decrease(np.inf)
        return run.continue_with(partial(self._run_solver, n_multiplicative_sweeps=0), criteria)

    def _restart_from_best(self) -> CPRuns:
        """Solve from the best model so far, with `REDRAWN_FRACTION` of its components random."""
        best_run = cast("SolverRun[Terms]", self.best_run)
        return self._solve_from_start(best_run.model, max(round(REDRAWN_FRACTION * self.rank), 1))

    def _solve_from_start(self, base_terms: Terms | None, n_redrawn: int) -> CPRuns:
        """Solve from `base_terms` with `n_redrawn` random components, and update `best_run`.

        A run from `base_terms` is yielded only if it improves on `best_run`: returning to the
        same minimum is not independent confirmation of it.
        """
        start = self._draw_start(base_terms, n_redrawn)
        n_sweeps = RANDOM_START_SWEEPS if n_redrawn else WARM_START_SWEEPS
        run = self._run_solver(start, self.options.criteria.to_search_criteria(), n_sweeps)
        is_improvement = (
            self.best_run is None
            or run.squared_error < (1 - DEVIANCE_AGREEMENT_RTOL) * self.best_run.squared_error
        )
        if is_improvement:
            self.best_run = run
        if is_improvement or base_terms is None:
            is_exact = run.squared_error < EXACT_FIT_RTOL * self.objective.total_count
            yield replace(run, is_conclusive=is_exact)

    def _draw_start(self, base_terms: Terms | None, n_redrawn: int) -> Terms:
        """Return a positive model with nearly constant random columns, and the fixed factors.

        If `base_terms` is given, it supplies the weights and all but `n_redrawn` components.
        """
        rng = self.options.rng
        shape = self.objective.problem.shape
        factors_t = [1 + 0.1 * rng.random((self.rank, size)) for size in shape]
        weights = np.ones(self.rank)
        if base_terms is not None:
            # The offsets make all entries positive, since multiplicative updates preserve zeros.
            retained = rng.permutation(self.rank)[n_redrawn:]
            weights = abs(base_terms.weights) + 1e-9
            for factor_t, base_factor_t in zip(factors_t, base_terms.factors_t, strict=True):
                magnitudes = abs(base_factor_t[retained])
                factor_t[retained] = magnitudes + 0.01 * magnitudes.mean(axis=1, keepdims=True)
        factors_t = Terms.of(factors_t).factors_t
        for mode, fixed_factor_t in self.fixed_factors_t.items():
            factors_t[mode] = fixed_factor_t
        return Terms(weights, factors_t)

    def _run_solver(
        self, start: Terms, criteria: StoppingCriteria, n_multiplicative_sweeps: int
    ) -> SolverRun[Terms]:
        """Minimise the deviance over the free modes: multiplicative sweeps, then descent."""
        free_modes = [
            mode for mode in range(self.objective.problem.ndim) if mode not in self.fixed_factors_t
        ]
        solver = PoissonSolver(self.objective, start, free_modes, n_multiplicative_sweeps)
        return run_solver(solver, criteria)
