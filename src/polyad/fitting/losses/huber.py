"""Huber's loss for data with outliers, with a scale that is estimated from the residuals."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast

import numpy as np

from polyad.algebra import Array
from polyad.fitting.cp.plan import FitOptions, fit_cp
from polyad.fitting.cp.refine import refine_model
from polyad.fitting.cp.search import CPRuns
from polyad.fitting.cp.swaps import SAME_COMPONENT_CONGRUENCE
from polyad.fitting.losses.base import FactorSolver, LinearizedProblem, Loss, with_noise
from polyad.fitting.multistart import Plan, Start
from polyad.problems.base import DataProblem
from polyad.problems.cells import Cells
from polyad.problems.validated_data import ValidatedData
from polyad.solvers.constraints.base import Constraints
from polyad.solvers.cp import Terms
from polyad.solvers.huber import HUBER_THRESHOLD, HuberResiduals, IRLSSolver
from polyad.solvers.initialization import project_feasible
from polyad.solvers.iterate import CPIterate
from polyad.solvers.loop import SolverRun, run_solver
from polyad.solvers.stopping import StoppingCriteria

# A residual above this many scales is an outlier. Gaussian noise exceeds it in 1 of 16,000 entries.
OUTLIER_THRESHOLD = 4.0
# The search clips residuals at this many scales, which leaves nearly all Gaussian noise unchanged.
CLIPPING_THRESHOLD = 3.0
# The limit on searches after the first. They normally end sooner, when one repeats the best model.
MAX_CLIPPING_ROUNDS = 4
# A component that is concentrated on at most this many entries fits outliers.
MAX_SPIKE_ENTRIES = 10
# Before there is a model, values are clipped at twice this quantile of their distance from the
# median. That tolerates up to 20% of outliers.
WINSORIZING_QUANTILE = 0.8
# Reweighting the scores of new samples ends when none changes by this many scales, or at the limit.
SCORING_TOL = 1e-4
MAX_SCORING_ITERATIONS = 200


class HuberLoss(Loss):
    """Huber's loss: quadratic up to `HUBER_THRESHOLD` scales and linear beyond, with a taper."""

    name = "huber"
    supported_options = ("ridge",)
    discounts_outliers = True

    def plan(
        self, problem: DataProblem, rank: int, constraints: Constraints, options: FitOptions
    ) -> Plan[Terms]:
        """Return the plan that alternates least-squares searches on clipped data with IRLS.

        The best model so far determines the clipping, until a search reproduces that model.
        """
        search = _HuberSearch(problem, _get_elementwise_data(problem), rank, constraints, options)
        first_start = Start("clipped data", search.run_clipped_start)
        later_starts = [Start("cleaned data", search.run_clipped_start)] * MAX_CLIPPING_ROUNDS
        if isinstance(options.init, Terms):
            first_start = Start("the given model", partial(search.run_model_start, options.init))
            n_init = options.n_init or 1
            if n_init == 1:
                later_starts = []
        return Plan(
            search_description="the data, with its outliers clipped",
            starts=[first_start, *later_starts],
            solver_description="reweighted least squares",
            refinement_description="to a stationary point of Huber's loss",
            refine=search.refine_run,
        )

    def build_reweighted_problem(self, problem: DataProblem, terms: Terms) -> DataProblem:
        """Return the least-squares problem with the IRLS weights of the model `terms`."""
        return _compute_residuals(problem, terms).build_reweighted_problem()

    def mask_outliers(self, problem: DataProblem, terms: Terms) -> DataProblem:
        """Return `problem` with zero weight at residuals above `OUTLIER_THRESHOLD`·scale.

        The residuals are those of `terms` without any components that only fit spikes.
        """
        residuals = _compute_residuals(problem, _remove_spike_components(problem, terms))
        entries = residuals.cells
        is_inlier = residuals.magnitudes <= OUTLIER_THRESHOLD * residuals.scale
        return entries.problem(entries.values, entries.weights * is_inlier)

    def compute_fit_attributes(
        self, data: ValidatedData, terms: Terms, history: list[float]
    ) -> dict[str, Any]:
        """Return `deviance` and `history`, and the `scale` and `discounted` entries of `terms`."""
        residuals = _compute_residuals(data.problem, terms)
        is_outlier = residuals.magnitudes > OUTLIER_THRESHOLD * residuals.scale
        outlier_indices = []
        for mode, indices in enumerate(residuals.cells.get_coordinates(is_outlier)):
            # The problem omits unobserved slices, so its indices differ from those of X.
            observed_indices = data.layout.drop_unobserved(mode, np.arange(data.layout.shape[mode]))
            outlier_indices.append(observed_indices[indices])
        history = [*history[:-1], residuals.deviance]
        return super().compute_fit_attributes(data, terms, history) | {
            "scale": residuals.scale * self._residual_unit,
            "discounted": tuple(outlier_indices),
        }

    def linearised(self, problem: DataProblem, terms: Terms) -> LinearizedProblem:
        """Return least squares on Huber's pseudo-observations, which has the same covariance.

        They are the model plus the clipped residuals, over the fraction that was not clipped.
        """
        residuals = _compute_residuals(problem, terms)
        is_unclipped = residuals.magnitudes <= HUBER_THRESHOLD * residuals.scale
        unclipped_fraction = float(residuals.cells.select_observed(is_unclipped).mean())
        pseudo_problem = residuals.build_clipped_problem(
            HUBER_THRESHOLD, 1 / (unclipped_fraction or 1)
        )
        return with_noise(pseudo_problem, terms)

    def rescored(
        self, problem: DataProblem, rows: list[Array], mode: int, solve: FactorSolver, scale: float
    ) -> Array:
        """Return the scores by IRLS at the fit's `scale`: first convex, and then with the taper."""
        factors_t = list(rows)
        scale = scale / self._residual_unit
        for is_tapered in (False, True):
            for _ in range(MAX_SCORING_ITERATIONS):
                previous_scores = factors_t[mode]
                factors_t[mode] = solve(
                    _compute_residuals(
                        problem, Terms.of(factors_t), scale, is_tapered=is_tapered
                    ).build_reweighted_problem()
                )
                if abs(factors_t[mode] - previous_scores).max() <= SCORING_TOL * scale:
                    break
        return factors_t[mode]

    @property
    def _residual_unit(self) -> float:
        """The factor that converts a weighted residual from the solver's units to the user's."""
        return float(self.unit * self.weight_scale**0.5)


@dataclass(frozen=True)
class _HuberSearch:
    """The starts and the refinement of one fit under Huber's loss.

    Attributes:
        entries: The values and weights of `problem`.
        finished_runs: The runs so far. The best determines which entries the next start clips.
    """

    problem: DataProblem
    entries: Cells
    rank: int
    constraints: Constraints
    options: FitOptions
    finished_runs: list[SolverRun[Terms]] = field(default_factory=list)

    def run_clipped_start(self) -> CPRuns:
        """Yield the IRLS run from a least-squares fit of the data with its outliers clipped.

        If that fit has the components of the best run, the best run is yielded as conclusive.
        """
        best_run = min(self.finished_runs, key=lambda run: run.squared_error, default=None)
        options = replace(
            self.options, criteria=self.options.criteria.to_search_criteria().without_callback()
        )
        if best_run is None:
            clipped_problem = _build_winsorized_problem(self.entries)
        else:
            clipped_problem = _compute_residuals(
                self.problem, _remove_spike_components(self.problem, best_run.model)
            ).build_clipped_problem(CLIPPING_THRESHOLD)
            options = replace(options, init="auto")
        start = fit_cp(
            clipped_problem.with_ridge(self.problem.ridge), self.rank, self.constraints, options
        ).best_run.model
        if best_run is not None:
            best_matches = best_run.model.compute_congruences(start).max(axis=1)
            if best_matches.min() > SAME_COMPONENT_CONGRUENCE:
                yield replace(best_run, is_conclusive=True)
                return
        yield self._solve_and_record(start)

    def run_model_start(self, model: Terms) -> CPRuns:
        """Yield the IRLS run from the user's `model`, which need not be feasible or scaled."""
        start = project_feasible(model, self.constraints)
        # The weights are fitted to winsorized data, so that outliers do not determine them.
        rescaled = CPIterate.from_optimal_weights(
            _build_winsorized_problem(self.entries), start.factors_t
        ).terms
        if (rescaled.weights.real > 0).all():
            start = rescaled
        yield self._solve_and_record(start)

    def refine_run(self, run: SolverRun[Terms]) -> SolverRun[Terms]:
        """Continue `run` by IRLS under the user's criteria, with gross outliers tapered."""
        return run.continue_with(partial(self._run_irls, is_tapered=True), self.options.criteria)

    def _solve_and_record(self, start: Terms) -> SolverRun[Terms]:
        """Run coarse IRLS from `start`, and append the run to `finished_runs`."""
        # The taper adds local minima, so only the refinement uses it.
        run = self._run_irls(start, self.options.criteria.to_search_criteria(), is_tapered=False)
        self.finished_runs.append(run)
        return run

    def _run_irls(
        self, start: Terms, criteria: StoppingCriteria, *, is_tapered: bool
    ) -> SolverRun[Terms]:
        """Minimise Huber's loss from `start` by iteratively reweighted least squares."""
        solve_weighted = partial(refine_model, constraints=self.constraints, search_bases={})
        solver = IRLSSolver(
            self.problem, self.entries, start, solve_weighted, is_tapered=is_tapered
        )
        return run_solver(solver, criteria.with_max_absolute_decrease(np.inf))


def _get_elementwise_data(problem: DataProblem) -> Cells:
    """Return the values and weights of `problem`, which `Loss.from_data` has shown to exist."""
    return cast("Cells", Cells.of(problem))


def _compute_residuals(
    problem: DataProblem, terms: Terms, scale: float = 0.0, *, is_tapered: bool = True
) -> HuberResiduals:
    """Return the residuals of `terms` in `problem`. A `scale` of 0 is estimated from them."""
    return HuberResiduals(
        problem, _get_elementwise_data(problem), terms, scale, is_tapered=is_tapered
    )


def _remove_spike_components(problem: DataProblem, terms: Terms) -> Terms:
    """Return `terms` with zero weight on components that are concentrated on a few entries.

    A surplus or weak component tends to fit a few outliers, which hides them from the residual.
    The effective number of entries of a unit component is 1/Σ|entry|⁴.
    """
    effective_sizes = np.prod(
        [1 / (abs(factor_t) ** 4).sum(axis=1) for factor_t in terms.factors_t], axis=0
    )
    is_spread_out = effective_sizes > min(MAX_SPIKE_ENTRIES, problem.size / 100)
    return Terms(terms.weights * is_spread_out, terms.factors_t)


def _build_winsorized_problem(entries: Cells) -> DataProblem:
    """Return least squares on the values, with their distance from the median clipped.

    The limit is twice the `WINSORIZING_QUANTILE` of that distance. If that is 0, none is clipped.
    """
    median = np.median(entries.select_observed(entries.values).real)
    distances = abs(entries.values - median)
    max_distance = 2 * np.quantile(entries.select_observed(distances), WINSORIZING_QUANTILE)
    if not max_distance:
        max_distance = distances.max() or 1.0
    return entries.problem(
        median + (entries.values - median) * max_distance / np.maximum(distances, max_distance),
        entries.weights,
    )
