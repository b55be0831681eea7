"""Alternating least squares (ALS), with Nesterov momentum (Mitchell, Ye and De Sterck 2020)."""

from collections.abc import Iterable, Sequence
from math import inf

import numpy as np

from polyad.algebra import Array
from polyad.problems.base import NormalEquations, Problem, compute_component_squared_norms
from polyad.problems.grams import multiply_gram, solve_normal_equations
from polyad.solvers.constraints.base import UNCONSTRAINED, Constraints
from polyad.solvers.cp import CPSolver, Terms
from polyad.solvers.loop import estimate_remaining_decrease

# Under constraints, a component that vanishes in one mode grows in another without bound. Factors
# with an entry above this are rebalanced before they overflow.
MAX_FACTOR_MAGNITUDE = 1e25

# Batched ALS tests for convergence once in this many sweeps, since one decrease is too noisy.
BATCH_CHECK_INTERVAL = 8

# A start has converged if its loss changes by at most this fraction between two tests. The
# tolerance is loose because the batch only has to rank its starts.
BATCH_RTOL = 5e-4


def update_factors(
    equations: Iterable[NormalEquations], factors_t: list[Array], constraints: Constraints
) -> Array:
    """Update the factor of each mode in `equations`, replacing the items of `factors_t`.

    An unconstrained mode solves its normal equations exactly. A constrained mode takes one update
    of its constraint.

    Args:
        equations: The (mode, Γ, MTTKRP) of at least one mode, computed lazily from `factors_t`.
        factors_t: The transposed factors of S stacked starts, each of shape (S·R, Iₙ).
        constraints: The constraint of each constrained mode.

    Returns:
        Each component's contribution to ‖X‖² − loss, of shape (S·R,).
    """
    for mode, gram, mttkrp in equations:
        if mode in constraints:
            factors_t[mode] = constraints[mode].update_factor(gram, mttkrp, factors_t[mode])
        else:
            factors_t[mode] = solve_normal_equations(gram, mttkrp)
    if mode in constraints or gram.ndim == 3:  # Γ·factor = MTTKRP does not hold exactly.
        mttkrp = 2 * mttkrp - multiply_gram(gram, factors_t[mode])
    return np.asarray(np.vecdot(factors_t[mode], mttkrp).real)


def run_als_sweep(
    problem: Problem,
    factors_t: Sequence[Array],
    constraints: Constraints = UNCONSTRAINED,
    n_starts: int = 1,
) -> tuple[list[Array], Array]:
    """Update every mode once, starting from transposed factors of shape (n_starts·R, Iₙ).

    Returns:
        The new transposed factors, and each component's contribution to ‖X‖² − loss, of shape
        (n_starts·R,).
    """
    factors_t = list(factors_t)
    equations = problem.normal_equations(factors_t, None, n_starts)
    explained = update_factors(equations, factors_t, constraints)
    return factors_t, explained


def extrapolate_factors(
    factors_t: list[Array], previous_factors_t: list[Array], steps_since_restart: int | Array
) -> list[Array]:
    """Return factors_t + β(factors_t − previous_factors_t), with Nesterov's β = k/(k + 3).

    k is `steps_since_restart`: a scalar, or an array of shape (R, 1) with one count per component.
    """
    momentum = steps_since_restart / (steps_since_restart + 3)
    return [
        current + momentum * (current - previous)
        for current, previous in zip(factors_t, previous_factors_t, strict=True)
    ]


class ALSSolver(CPSolver):
    """ALS with momentum. A sweep that does not lower the loss is discarded, and restarts it.

    Args:
        problem: The objective.
        start: The initial model.
        sweeps_per_step: The number of sweeps in one `step`.
        constraints: The constraint of each constrained mode.
        convergence_window: The decrease over this many steps is taken as the remaining decrease.
            The default is 1 + 4 // sweeps_per_step.
    """

    def __init__(
        self,
        problem: Problem,
        start: Terms,
        sweeps_per_step: int = 1,
        constraints: Constraints = UNCONSTRAINED,
        convergence_window: int | None = None,
    ) -> None:
        super().__init__(problem, start)
        self._sweeps_per_step = sweeps_per_step
        self._constraints = constraints
        self._convergence_window = convergence_window or 1 + 4 // sweeps_per_step
        self._factors_t = start.to_weighted_factors()
        self._previous_factors_t = self._factors_t
        self._steps_since_restart = 0
        self._error_history: list[float] = []

    @property
    def terms(self) -> Terms:
        """The current CP model, with the norms of its factors moved into the weights."""
        return Terms.of(self._factors_t)

    def step(self) -> float:
        """Run `sweeps_per_step` sweeps, and return an estimate of the remaining decrease."""
        for _ in range(self._sweeps_per_step):
            if not self._try_sweep():
                self._try_sweep()  # The momentum has restarted, so this sweep does not extrapolate.
        if self._constraints:
            max_magnitude = max(abs(factor_t).max() for factor_t in self._factors_t)
            if max_magnitude > MAX_FACTOR_MAGNITUDE:
                self._factors_t = self.terms.to_weighted_factors()
                self._steps_since_restart = 0
        self._error_history.append(self.squared_error)
        is_steady = self._steps_since_restart >= max(self._sweeps_per_step, 2)
        return estimate_remaining_decrease(
            self._error_history, self._convergence_window, is_steady=is_steady
        )

    def _try_sweep(self) -> bool:
        """Run one sweep from the extrapolated factors, and return True if it lowers the loss.

        Otherwise the factors are left unchanged, and the momentum is restarted.
        """
        factors_t = self._factors_t
        if self._steps_since_restart:
            factors_t = extrapolate_factors(
                factors_t, self._previous_factors_t, self._steps_since_restart
            )
        factors_t, explained = run_als_sweep(self._problem, factors_t, self._constraints)
        squared_error = self._problem.squared_norm - sum(explained.tolist())
        if not self._problem.is_above_roundoff(squared_error):
            squared_error = self._problem.compute_loss(factors_t)
        if squared_error >= self.squared_error:
            self._steps_since_restart = 0
            return False
        # The first sweep only sets the scale, so it is not a direction to extrapolate in.
        if self.squared_error < inf:
            self._steps_since_restart += 1
        self._previous_factors_t = self._factors_t
        self._factors_t = factors_t
        self.squared_error = squared_error
        return True

    def get_result(self) -> tuple[Terms, float]:
        """Return the current model and its loss, recomputed from residuals if near roundoff."""
        terms = self.terms
        return terms, terms.compute_accurate_loss(self._problem, self.squared_error)


def run_batched_als(
    problem: Problem,
    starts: Sequence[Terms],
    ridges: Sequence[float],
    max_extra_sweeps: int = 0,
    constraints: Constraints = UNCONSTRAINED,
    *,
    stop_on_agreement: bool = False,
) -> list[tuple[float, Terms]]:
    """Run ALS with momentum on several starts at once, sharing each pass over the data.

    Args:
        problem: The objective.
        starts: The initial models, all of the same rank.
        ridges: The additional ridge in each of the first sweeps, relative to
            `problem.mean_weight`. It stops components from growing where no data determines them.
        max_extra_sweeps: The maximum number of sweeps after those, with no additional ridge. They
            end once the two most promising starts have converged.
        constraints: The constraint of each constrained mode.
        stop_on_agreement: Whether to loosen the tolerance tenfold if those two losses agree.

    Returns:
        The (loss, model) of each start, in increasing order of loss.
    """
    n_starts = len(starts)
    rank = len(starts[0].weights)
    factors_t = [
        np.vstack(mode_factors_t)
        for mode_factors_t in zip(*(start.to_weighted_factors() for start in starts), strict=True)
    ]
    previous_factors_t = factors_t
    start_indices = np.repeat(np.arange(n_starts), rank)  # The start of each stacked component.
    steps_since_restart = np.zeros(n_starts)
    losses: Array = np.full(n_starts, np.finfo(float).max / 100)  # Finite, to avoid inf − inf.
    penalized_losses = losses

    ridge_schedule = [*ridges, *[0.0] * max_extra_sweeps]
    for sweep_count, relative_ridge in enumerate(ridge_schedule, start=1):
        ridge = relative_ridge * problem.mean_weight
        extrapolated = extrapolate_factors(
            factors_t, previous_factors_t, steps_since_restart[start_indices, None]
        )
        previous_factors_t = factors_t
        factors_t, explained = run_als_sweep(
            problem.with_ridge(problem.ridge + ridge), extrapolated, constraints, n_starts
        )
        previous_penalized_losses = penalized_losses
        penalized_losses = problem.squared_norm - np.bincount(start_indices, explained)
        if sweep_count > 1:  # The first sweep only sets the scale.
            has_decreased = penalized_losses < previous_penalized_losses
            steps_since_restart = np.where(has_decreased, steps_since_restart + 1, 0.0)

        extra_sweep_count = sweep_count - len(ridges)
        if extra_sweep_count % BATCH_CHECK_INTERVAL == 0 or sweep_count == len(ridge_schedule):
            previous_losses = losses
            squared_norms = np.bincount(start_indices, compute_component_squared_norms(factors_t))
            losses = penalized_losses - ridge * squared_norms
            if extra_sweep_count >= 0 and _has_batch_converged(
                losses, previous_losses, stop_on_agreement=stop_on_agreement
            ):
                break

    terms = Terms.of(factors_t)
    return [
        (losses[index], terms.select_components(start_indices == index))
        for index in np.argsort(losses)
    ]


def _has_batch_converged(losses: Array, previous_losses: Array, *, stop_on_agreement: bool) -> bool:
    """Return True if the losses of the two most promising starts changed by at most `BATCH_RTOL`.

    Starts are ranked by their loss minus eight times its latest change. With `stop_on_agreement`,
    the tolerance is ten times larger if those two losses are within `BATCH_RTOL` of each other.
    Both arrays have shape (n_starts,).
    """
    decreases = abs(previous_losses - losses)
    best_two = np.argsort(losses - 8 * decreases)[:2]
    rtol = BATCH_RTOL
    if stop_on_agreement and np.ptp(losses[best_two]) < BATCH_RTOL * losses.min():
        rtol = 10 * BATCH_RTOL
    return bool((decreases <= rtol * losses)[best_two].all())
