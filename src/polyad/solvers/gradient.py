"""The three gradient descent algorithms of Comon et al., section 5.

The paper gives no rule for the step size. Here it is halved until Armijo's condition holds, and the
next line search begins at twice the last step size.
"""

from abc import abstractmethod

import numpy as np

from polyad.algebra import compute_squared_norm
from polyad.problems.base import Problem
from polyad.solvers.cp import CPSolver, Terms
from polyad.solvers.iterate import CPIterate
from polyad.solvers.loop import estimate_remaining_decrease

MAX_HALVINGS = 60  # Per line search: 2⁻⁶⁰ is below the precision of float64.
ARMIJO_FRACTION = 1e-4  # A step must achieve this fraction of its first-order decrease.


def _scale_to_data_norm(problem: Problem, start: Terms) -> Terms:
    """Rescale `start` to the norm of the data, so that no step depends on the data's units."""
    weights = start.weights if start.weights.any() else np.ones(len(start.weights))
    squared_norm = max(np.vdot(weights, start.component_gram @ weights).real, 1e-12)
    return Terms(weights * (problem.squared_norm / squared_norm) ** 0.5, start.factors_t)


class _GradientDescent(CPSolver):
    """Steepest descent on the factors at fixed weights, with a backtracking line search."""

    default_init = "random"

    def __init__(self, problem: Problem, start: Terms) -> None:
        """Scale `start` to the data's norm, evaluate it, and set the step size to 1/Σ|λ|²."""
        super().__init__(problem, start)
        self._iterate = self._build_initial_iterate(_scale_to_data_norm(problem, start))
        self._step_size = 1 / (compute_squared_norm(self._iterate.terms.weights) or 1.0)
        self.squared_error = self._iterate.squared_error
        self._error_history = [self.squared_error]

    def _build_initial_iterate(self, start: Terms) -> CPIterate:
        """Convert `start` to the algorithm's parametrization, and evaluate its loss."""
        return self._build_iterate(start)

    @abstractmethod
    def _build_iterate(self, terms: Terms) -> CPIterate:
        """Apply the algorithm's scaling to a model after a gradient step, and evaluate its loss."""

    @property
    def terms(self) -> Terms:
        """The current CP model, with the norms of its factors moved into the weights."""
        return self._iterate.terms.normalize_factors()

    def step(self) -> float | None:
        """Run one line search, and return an estimate of the remaining decrease."""
        self._run_line_search()
        self._error_history.append(self.squared_error)
        remaining_decrease = estimate_remaining_decrease(self._error_history, convergence_window=5)
        if remaining_decrease > 1e-5 * self.squared_error:
            return remaining_decrease
        # Short steps may only reflect ill conditioning, so test an exact block update as well.
        block_update = CPIterate.from_partial_sweep(self._problem, self.terms.factors_t)
        return max(remaining_decrease, self.squared_error - block_update.squared_error)

    def _run_line_search(self) -> None:
        """Backtrack along the negative gradient, and accept a step that meets Armijo's rule."""
        terms = self._iterate.terms
        directions = self._iterate.compute_negative_gradient()
        slope = 2 * sum(map(compute_squared_norm, directions))
        self._step_size *= 2
        for _ in range(MAX_HALVINGS):
            factors_t = [
                factor_t + self._step_size * direction
                for factor_t, direction in zip(terms.factors_t, directions, strict=True)
            ]
            trial = self._build_iterate(Terms(terms.weights, factors_t))
            min_decrease = ARMIJO_FRACTION * self._step_size * slope
            if trial.squared_error <= self.squared_error - min_decrease:
                self._iterate = trial
                self.squared_error = trial.squared_error
                return
            if self._step_size * slope < 1e-16 * self.squared_error:  # Lost in rounding.
                return
            self._step_size /= 2

    def get_result(self) -> tuple[Terms, float]:
        """Return the current factors with their least-squares weights, and that model's loss."""
        iterate = CPIterate.from_optimal_weights(self._problem, self.terms.factors_t)
        return iterate.terms, iterate.squared_error


class GradientSolver(_GradientDescent):
    """Algorithm 0: the factors are not normalized, and the weights are equal and constant."""

    def _build_initial_iterate(self, start: Terms) -> CPIterate:
        """Set all weights to the largest magnitude, and spread the ratios evenly over the modes."""
        magnitudes = abs(start.weights)
        common_weight = magnitudes.max() or 1.0  # The paper's 1, in the units of the data.
        row_norms = (magnitudes / common_weight)[:, None] ** (1 / len(start.factors_t))
        signed_factors_t = Terms(np.sign(start.weights), start.factors_t).to_weighted_factors()
        factors_t = [row_norms * factor_t for factor_t in signed_factors_t]
        return self._build_iterate(Terms(np.full(len(magnitudes), common_weight), factors_t))

    def _build_iterate(self, terms: Terms) -> CPIterate:
        """Evaluate the loss of `terms`, without normalizing its factors."""
        return CPIterate.from_terms(self._problem, terms)


class ProjectedGradientSolver(_GradientDescent):
    """Algorithm 1: each step renormalizes the columns, and moves their norms into the weights."""

    def _build_iterate(self, terms: Terms) -> CPIterate:
        """Move the norms of the factors of `terms` into its weights, and evaluate the loss."""
        return CPIterate.from_terms(self._problem, terms.normalize_factors())


class OptimalScalingSolver(_GradientDescent):
    """Algorithm 2: each step renormalizes the columns, and solves Gλ = f for the weights."""

    def _build_iterate(self, terms: Terms) -> CPIterate:
        """Normalize the factors of `terms`, and evaluate the loss at least-squares weights."""
        return CPIterate.from_optimal_weights(self._problem, terms.normalize_factors().factors_t)
