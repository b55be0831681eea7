"""Automatic choice of the ridge penalty, for fits in which least squares is unbounded."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import inf, sqrt
from typing import Any, Generic

import numpy as np

from polyad import checks
from polyad.errors import InputError
from polyad.problems.base import DataProblem
from polyad.problems.validated_data import ValidatedData
from polyad.solvers.degeneracy import DEGENERACY_THRESHOLD
from polyad.solvers.loop import ModelT, SolverRun, Status
from polyad.solvers.stopping import StoppingCriteria
from polyad.summary import Summary

# The relative increase in squared error that a ridge may cause: normally, and in order to end
# cancellation. Only the control of imputed values can exceed the latter.
TARGET_ERROR_INCREASE = 1e-3
MAX_ERROR_INCREASE = 1e-2
# A model's largest value is out of range above this multiple of the largest observed value. The
# second multiple is tolerated in a model that held-out entries support.
MAX_IMPUTED_RATIO = 2.0
MAX_VALIDATED_IMPUTED_RATIO = 5 * MAX_IMPUTED_RATIO
# A ridge biases the model, so it is kept only if it divides an out-of-range value by this ratio,
# or shrinks the penalty of a diverging model below this fraction.
MIN_MAGNITUDE_REDUCTION = 1.5
MAX_REMAINING_PENALTY = 0.9
# The fraction of the observed entries to hold out, and the minimum count to compare two models.
HELD_OUT_FRACTION = 0.15
MIN_HELD_OUT_COUNT = 20
# Held-out errors within this relative difference do not distinguish two ridges.
HELD_OUT_RTOL = 3e-3
# The grid of ridges, relative to the mean entry weight: where a descending search starts, where
# an ascending one starts, and the ratio of neighbours.
MAX_RELATIVE_RIDGE = 0.3
MIN_RELATIVE_RIDGE = 1e-5
RIDGE_STEP = 3.0
# The search for the ridge that uses up an error budget aims at BUDGET_AIM of it, to stay below
# it. It ends above MIN_BUDGET_USE of it, within MIN_BRACKET_RATIO, or after MAX_BRACKET_STEPS.
BUDGET_AIM = 0.85
MIN_BUDGET_USE = 0.7
MIN_BRACKET_RATIO = 1.15
MAX_BRACKET_STEPS = 12
# An extrapolated ridge within this ratio of a bracket's end would barely narrow the bracket.
BRACKET_MARGIN = 1.05
# Larger ridges all give the zero model, and could overflow the Gram matrices.
MAX_RIDGE = 1e30


def validate_ridge(ridge: Any, data: ValidatedData) -> float | None:
    """Convert the argument `ridge` to the units of `data.problem`. None, for automatic, is kept.

    Raises:
        InputError: If it is not None or a finite number of at least 0.
    """
    if ridge is None:
        return None
    if checks.validate_real("ridge", ridge) < 0:
        raise InputError(f"ridge must be at least 0, but is {ridge!r}.")
    return min(float(ridge) / data.weight_scale, MAX_RIDGE)


@dataclass(frozen=True)
class RidgeResult(Generic[ModelT]):
    """A model that was fitted under a ridge penalty.

    Attributes:
        ridge: The coefficient of the penalty, in the units of the problem.
        model: The fitted model.
        squared_error: Its squared error, without the penalty.
        status: The status to report for the fit, or None for that of the least-squares search.
        reason: Why and how the ridge was chosen, for the summary, or "" if it was not.
        is_coherence_limit_active: Whether a limit on coherence changed the model.
    """

    ridge: float
    model: ModelT
    squared_error: float
    status: Status | None = None
    reason: str = ""
    is_coherence_limit_active: bool = False

    def annotate_plan(self, plan: Summary) -> Summary:
        """Return the summary `plan` with a field "ridge" that gives `reason`, if there is one."""
        return replace(plan, fields=plan.fields | {"ridge": self.reason}) if self.reason else plan


@dataclass(frozen=True)
class RidgeSelector(Generic[ModelT]):
    """Chooses the ridge of one type of model, given functions that fit and measure that type.

    Attributes:
        refit: Iterates from a model to a minimum of a problem.
        compute_loss: Returns a model's loss in a problem.
        compute_penalty: Returns the squared norm that the ridge multiplies.
        compute_cancellation: Returns a model's cancellation ratio.
        compute_max_magnitude: Returns a model's largest absolute value, or an estimate of it.
    """

    refit: Callable[[DataProblem, ModelT, StoppingCriteria], SolverRun[ModelT]]
    compute_loss: Callable[[DataProblem, ModelT], float]
    compute_penalty: Callable[[ModelT], float]
    compute_cancellation: Callable[[ModelT], float]
    compute_max_magnitude: Callable[[DataProblem, ModelT], float]

    def select_ridge(
        self,
        problem: DataProblem,
        run: SolverRun[ModelT],
        criteria: StoppingCriteria,
        rng: np.random.Generator,
    ) -> RidgeResult[ModelT]:
        """Refit `run.model` under a ridge if it diverges or imputes out-of-range values.

        With missing entries, the ridge is chosen on held-out entries. Otherwise it is the largest
        within a small increase in squared error. A model that needs none has a ridge of 0.

        Args:
            problem: The problem without a ridge.
            run: Its least-squares fit.
            criteria: The stopping criteria of refits. Their callback is not called.
            rng: Selects the held-out entries.
        """
        unpenalized = RidgeResult(0.0, run.model, run.squared_error)
        is_diverging = run.status is Status.DEGENERATE
        criteria = criteria.without_callback()
        if problem.missing_fraction and criteria.tol:
            return self._select_for_missing_entries(
                problem, unpenalized, criteria, rng, is_diverging=is_diverging
            )
        if not is_diverging:
            return unpenalized
        result = self._select_by_error_budget(problem, unpenalized, criteria)
        max_penalty = MAX_REMAINING_PENALTY * self.compute_penalty(unpenalized.model)
        if self.compute_penalty(result.model) >= max_penalty:
            return unpenalized
        increase = max(_compute_error_increase(result, unpenalized), 0)
        return replace(
            result, status=None, reason=f"chosen to cost {increase:.2%} of the squared error"
        )

    def _select_for_missing_entries(
        self,
        problem: DataProblem,
        unpenalized: RidgeResult[ModelT],
        criteria: StoppingCriteria,
        rng: np.random.Generator,
        *,
        is_diverging: bool,
    ) -> RidgeResult[ModelT]:
        """Return the fit under a ridge chosen on held-out entries, and raised if it is too weak.

        Unless it `is_diverging`, `unpenalized` is returned if its values are in range, or if the
        ridge barely lowers the largest.
        """
        max_magnitude = self.compute_max_magnitude(problem, unpenalized.model)
        imputed_ratio = max_magnitude / (problem.max_observed_magnitude or 1)
        is_out_of_range = imputed_ratio > MAX_IMPUTED_RATIO
        if not is_diverging and not is_out_of_range:
            return unpenalized
        result = self._select_by_held_out_error(problem, unpenalized, criteria, rng)
        if is_diverging or imputed_ratio > MAX_VALIDATED_IMPUTED_RATIO:
            # The ridge is still 0 only if there were too few entries to hold out.
            max_ratio = MAX_VALIDATED_IMPUTED_RATIO if result.ridge else MAX_IMPUTED_RATIO
            result = self._limit_imputed_magnitude(problem, result, criteria, max_ratio)
        if is_diverging:
            return replace(result, status=None)
        required_magnitude = max_magnitude / MIN_MAGNITUDE_REDUCTION
        if self.compute_max_magnitude(problem, result.model) < required_magnitude:
            cause = f"least squares fills in {imputed_ratio:.3g} times the largest observed value"
            return replace(result, reason=f"{result.reason}, since {cause}")
        return unpenalized

    def _limit_imputed_magnitude(
        self,
        problem: DataProblem,
        result: RidgeResult[ModelT],
        criteria: StoppingCriteria,
        max_ratio: float,
    ) -> RidgeResult[ModelT]:
        """Triple the ridge until max|model| <= max_ratio·max|observed|, or ridge >= mean weight.

        Held-out entries do not reveal large values in regions without observations.
        """
        while (
            self._is_out_of_range(problem, result.model, max_ratio)
            and result.ridge < problem.mean_weight
        ):
            ridge = max(RIDGE_STEP * result.ridge, MIN_RELATIVE_RIDGE * problem.mean_weight)
            result = self._refit_with_ridge(problem, ridge, result.model, criteria)
            result = replace(result, reason="the smallest that keeps the imputed values in range")
        return result

    def _is_out_of_range(self, problem: DataProblem, model: ModelT, max_ratio: float) -> bool:
        """Return True if max|model| exceeds `max_ratio` times the largest observed magnitude."""
        max_magnitude = self.compute_max_magnitude(problem, model)
        return max_magnitude > max_ratio * problem.max_observed_magnitude

    def _refit_with_ridge(
        self, problem: DataProblem, ridge: float, start: ModelT, criteria: StoppingCriteria
    ) -> RidgeResult[ModelT]:
        """Return the fit of `problem` under `ridge` from `start`, with its unpenalised error."""
        run = self.refit(problem.with_ridge(ridge), start, criteria)
        penalty = self.compute_penalty(run.model)
        squared_error = run.squared_error - ridge * penalty
        if not problem.is_above_roundoff(squared_error, penalty):
            squared_error = self.compute_loss(problem, run.model)
        return RidgeResult(ridge, run.model, squared_error, run.status)

    def _select_by_held_out_error(
        self,
        problem: DataProblem,
        unpenalized: RidgeResult[ModelT],
        criteria: StoppingCriteria,
        rng: np.random.Generator,
    ) -> RidgeResult[ModelT]:
        """Return the fit under the largest ridge that predicts held-out entries as well as any.

        That ridge is then lowered while it raises the squared error by over `MAX_ERROR_INCREASE`
        and the imputed values stay in range. With too few entries, `unpenalized` is returned.
        """
        training_set, validation_set = problem.split_held_out(HELD_OUT_FRACTION, rng)
        if validation_set.n_observed < MIN_HELD_OUT_COUNT:
            return unpenalized
        # A ridge far below the relative squared error, which measures the noise, has no effect.
        min_relative_ridge = max(1e-4 * unpenalized.squared_error / problem.squared_norm, 1e-12)
        min_ridge = min_relative_ridge * problem.mean_weight

        # The squared errors along this path are those of the validation set.
        path: list[RidgeResult[ModelT]] = []
        ridge = MAX_RELATIVE_RIDGE * problem.mean_weight
        model = unpenalized.model
        search_criteria = criteria.to_search_criteria()
        while len(path) < 2 or (ridge > min_ridge and _has_improved(path[-2], path[-1])):
            model = self.refit(training_set.with_ridge(ridge), model, search_criteria).model
            path.append(RidgeResult(ridge, model, self.compute_loss(validation_set, model)))
            ridge /= RIDGE_STEP
        max_tied_error = (1 + HELD_OUT_RTOL) * min(trial.squared_error for trial in path)
        best = next(trial for trial in path if trial.squared_error <= max_tied_error)

        # The path may have moved to a worse local minimum, so both models are tried as starts.
        refits = [
            self._refit_with_ridge(problem, best.ridge, start, criteria)
            for start in (best.model, unpenalized.model)
        ]
        result = min(refits, key=self._compute_penalized_loss)

        # A few large entries can dominate the held-out error, and so select too large a ridge.
        while result.squared_error > (1 + MAX_ERROR_INCREASE) * unpenalized.squared_error:
            trial = self._refit_with_ridge(
                problem, result.ridge / RIDGE_STEP, result.model, criteria
            )
            if trial.ridge < min_ridge:
                break
            if self._is_out_of_range(problem, trial.model, MAX_IMPUTED_RATIO):
                break
            result = trial
        return replace(result, reason="chosen on held-out entries")

    def _compute_penalized_loss(self, result: RidgeResult[ModelT]) -> float:
        """Return the objective that `result` minimises: its squared error plus ridge·penalty."""
        return result.squared_error + result.ridge * self.compute_penalty(result.model)

    def _has_cancellation(self, result: RidgeResult[ModelT]) -> bool:
        """Return True if the components of `result.model` cancel enough to be degenerate."""
        return self.compute_cancellation(result.model) > DEGENERACY_THRESHOLD

    def _select_by_error_budget(
        self, problem: DataProblem, unpenalized: RidgeResult[ModelT], criteria: StoppingCriteria
    ) -> RidgeResult[ModelT]:
        """Return the fit under about the largest ridge that keeps the error within a budget.

        The budget is `TARGET_ERROR_INCREASE` over `unpenalized`, or up to `MAX_ERROR_INCREASE` if
        the components otherwise still cancel.
        """
        final_criteria = criteria.to_ridge_criteria()
        coarse_criteria = final_criteria.with_min_tol(TARGET_ERROR_INCREASE / 30)
        best, upper = self._bracket_ridge(problem, unpenalized, coarse_criteria)
        if (
            upper is not None
            and self._has_cancellation(best)
            and not self._has_cancellation(upper)
            and _compute_error_increase(upper, unpenalized) <= MAX_ERROR_INCREASE
        ):
            best = upper
        if not best.ridge:
            return best
        is_within_target = _compute_error_increase(best, unpenalized) <= TARGET_ERROR_INCREASE
        budget = TARGET_ERROR_INCREASE if is_within_target else MAX_ERROR_INCREASE
        # Full convergence can take the error over the budget, so a smaller ridge is also tried.
        for ridge in (best.ridge, 0.75 * best.ridge):
            result = self._refit_with_ridge(problem, ridge, best.model, final_criteria)
            is_within_budget = _compute_error_increase(result, unpenalized) <= budget
            if is_within_budget and (
                self._has_cancellation(best) or not self._has_cancellation(result)
            ):
                return result
        return best

    def _bracket_ridge(
        self, problem: DataProblem, unpenalized: RidgeResult[ModelT], criteria: StoppingCriteria
    ) -> tuple[RidgeResult[ModelT], RidgeResult[ModelT] | None]:
        """Bracket the ridge that uses up the error budget, by extrapolation and bisection.

        Returns:
            The last fit within its budget, which may be `unpenalized`, and the last fit beyond
            it, or None. A fit whose components cancel has the larger budget.
        """
        # A tenth of this ridge cannot raise the error by more than the target.
        penalty = self.compute_penalty(unpenalized.model)
        ridge = 10 * TARGET_ERROR_INCREASE * unpenalized.squared_error / penalty
        if not ridge:
            return unpenalized, None
        lower = trial = unpenalized
        upper = None
        for _ in range(MAX_BRACKET_STEPS):
            trial = self._refit_with_ridge(problem, ridge, trial.model, criteria)
            increase = _compute_error_increase(trial, unpenalized)
            budget = MAX_ERROR_INCREASE if self._has_cancellation(trial) else TARGET_ERROR_INCREASE
            if increase > budget:
                upper = trial
            else:
                lower = trial
            upper_ridge = inf if upper is None else upper.ridge
            is_near_budget = MIN_BUDGET_USE * budget < increase <= budget
            if is_near_budget or upper_ridge < MIN_BRACKET_RATIO * lower.ridge:
                break
            # The increase grows slightly faster than the ridge, hence the exponent below 1.
            ridge *= min(BUDGET_AIM * budget / max(increase, 1e-9), 10) ** 0.8
            if not BRACKET_MARGIN * lower.ridge < ridge < upper_ridge / BRACKET_MARGIN:
                ridge = _bisect_geometrically(lower.ridge, upper_ridge)
        return lower, upper


def _compute_error_increase(result: RidgeResult[ModelT], unpenalized: RidgeResult[ModelT]) -> float:
    """Return the relative increase of the squared error of `result` over that of `unpenalized`."""
    return result.squared_error / unpenalized.squared_error - 1


def _bisect_geometrically(lower: float, upper: float) -> float:
    """Return √(lower·upper), or 2·lower if `upper` is infinite, or upper/2 if `lower` is 0."""
    if upper == inf:
        return 2 * lower
    return sqrt(lower * upper) if lower else upper / 2


def _has_improved(earlier: RidgeResult[ModelT], later: RidgeResult[ModelT]) -> bool:
    """Return True if the held-out error of `later` is lower by over a third of `HELD_OUT_RTOL`."""
    return later.squared_error < (1 - HELD_OUT_RTOL / 3) * earlier.squared_error
