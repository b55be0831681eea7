"""Levenberg–Marquardt for CP. The modes of the first pass over the data are solved exactly."""

from dataclasses import dataclass
from math import inf

import numpy as np

from polyad.algebra import EPS, Array, compute_squared_norm, normalize_rows
from polyad.problems.base import Problem
from polyad.solvers.als import run_als_sweep
from polyad.solvers.cp import CPSolver, Terms
from polyad.solvers.iterate import CPIterate

MIN_DAMPING = 1e-12  # Without damping, the system of a model that is not unique is singular.
MAX_DAMPING = 1e4  # If a step this short still raises the loss, the solver has stalled.
STEP_ACCURACY = 1e-2  # The relative error in the energy norm at which the inner solve stops.


@dataclass(frozen=True)
class _DampedStep:
    """A solution of the damped Gauss–Newton system.

    Attributes:
        tangents: The change of each transposed factor times the weights, of shape (R, Iₙ).
        predicted_decrease: The decrease of the loss in the quadratic model.
        damping_term: damping·‖tangents‖², which is a part of `predicted_decrease`.
    """

    tangents: list[Array]
    predicted_decrease: float
    damping_term: float


class GaussNewtonSolver(CPSolver):
    """Damped Gauss–Newton steps, with the damping adapted to actual / predicted decrease.

    Args:
        problem: The objective.
        start: The initial model.
        sweeps_per_step: The number of ALS sweeps after each Gauss–Newton step. They correct a long
            step that has left a narrow, curved region of low loss.
        damping: The initial damping.

    Attributes:
        iterate: The current model with its loss. It is set by the first `step`.
    """

    def __init__(
        self, problem: Problem, start: Terms, sweeps_per_step: int = 0, damping: float = 1e-3
    ) -> None:
        super().__init__(problem, start)
        self._sweeps_per_step = sweeps_per_step
        self._damping = damping
        self._cached_step: _DampedStep | None = None

    @property
    def terms(self) -> Terms:
        """The CP model of the last accepted iterate."""
        return self.iterate.terms

    def step(self) -> float | None:
        """Take one step, raising the damping until the loss decreases.

        The first call only evaluates the start.

        Returns:
            An estimate of the remaining decrease, which is 0 if rounding errors would hide it, or
            None if the step is rejected even at `MAX_DAMPING`.
        """
        if self.squared_error == inf:
            self.set_iterate(CPIterate.from_partial_sweep(self._problem, self._start.factors_t))
            return self._get_next_step().predicted_decrease

        damping_growth = 4.0
        while (trial := self._evaluate_trial()).squared_error >= self.squared_error:
            if self._get_next_step().predicted_decrease <= self._estimate_loss_roundoff():
                return 0.0
            if self._damping >= MAX_DAMPING:
                return None
            self._damping = max(self._damping * damping_growth, 1e-9)
            damping_growth *= 2
            self._cached_step = None

        predicted_decrease = self._get_next_step().predicted_decrease or inf
        damping_term = self._get_next_step().damping_term
        decrease_ratio = (self.squared_error - trial.squared_error) / predicted_decrease
        damping_multiplier = max(0.15, 1 - (2 * min(decrease_ratio, 1) - 1) ** 3)
        self._damping = max(self._damping * damping_multiplier, MIN_DAMPING)
        self.set_iterate(trial)

        # After a small, undamped step that the quadratic model predicted well, little decrease
        # remains. Estimating it saves the pass over the data that the next gradient would take.
        remaining_fraction = max(
            abs(1 - decrease_ratio), damping_term / predicted_decrease, 2 * STEP_ACCURACY
        )
        if remaining_fraction < 0.05 and predicted_decrease < 1e-3 * self.squared_error:
            return remaining_fraction * predicted_decrease
        # Sum the decreases as a geometric series, of at most ten times its first term.
        next_decrease = self._get_next_step().predicted_decrease
        return next_decrease / max(1 - next_decrease / predicted_decrease, 0.1)

    def set_iterate(self, iterate: CPIterate) -> None:
        """Make `iterate` the current model, and discard the cached step. The damping is kept."""
        self.iterate = iterate
        self.squared_error = iterate.squared_error
        self._cached_step = None

    def _get_next_step(self) -> _DampedStep:
        """Return the damped step from the current iterate, solving for it unless it is cached."""
        if self._cached_step is None:
            rhs = self.iterate.compute_residual_mttkrps()
            system = self._problem.build_gauss_newton_system(self.terms.factors_t)
            tangents = system.solve(rhs, self._damping, STEP_ACCURACY)
            damping_term = self._damping * sum(map(compute_squared_norm, tangents))
            predicted_decrease = abs(sum(map(np.vdot, rhs, tangents)).real) + damping_term
            self._cached_step = _DampedStep(tangents, float(predicted_decrease), damping_term)
        return self._cached_step

    def compute_trial_factors(self) -> list[Array]:
        """Return the transposed unit factors after the next step, without evaluating their loss."""
        weights = self.terms.weights[:, None]
        tangents = self._get_next_step().tangents
        return [
            normalize_rows(weights * factor_t + tangent)[0]
            for factor_t, tangent in zip(self.terms.factors_t, tangents, strict=True)
        ]

    def _evaluate_trial(self) -> CPIterate:
        """Return the iterate after the next step and its ALS sweeps, without accepting it."""
        factors_t = self.compute_trial_factors()
        for _ in range(self._sweeps_per_step):
            factors_t, _ = run_als_sweep(self._problem, factors_t)
        if self._sweeps_per_step:
            factors_t = Terms.of(factors_t).factors_t
        return CPIterate.from_partial_sweep(self._problem, factors_t)

    def _estimate_loss_roundoff(self) -> float:
        """Return 100·eps·(‖X‖² + Σ|λ|²), the smallest change of the loss that can be resolved."""
        return 100 * EPS * (self._problem.squared_norm + compute_squared_norm(self.terms.weights))
