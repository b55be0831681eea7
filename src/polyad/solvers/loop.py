"""The iteration loop that runs every solver, with its tests for convergence and divergence."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from math import inf
from typing import Any, Generic, TypeVar

from polyad.solvers.degeneracy import (
    DEGENERACY_THRESHOLD,
    MAX_CONVERGED_CANCELLATION,
    MAX_RESOLVABLE_CANCELLATION,
)
from polyad.solvers.stopping import StoppingCriteria

ModelT = TypeVar("ModelT")

# Once the relative decrease per iteration is below this, growing cancellation means divergence.
STAGNATION_RTOL = 1e-4

# Cancellation that is still present when at least this many iterations run out is divergence.
MIN_ITERATIONS_FOR_DEGENERACY = 200


class Status(StrEnum):
    """Why a fit stopped."""

    CONVERGED = "converged"
    """The error stopped decreasing, or reached the precision of the data."""
    MAX_ITER = "max_iter"
    """The limit on iterations was reached while the error was still decreasing."""
    STALLED = "stalled"
    """No step lowered the error, although the model is not stationary."""
    DEGENERATE = "degenerate"
    """Components were growing and cancelling each other."""


class Solver(ABC, Generic[ModelT]):
    """The state of an iterative minimization, which `run_solver` advances by calling `step`.

    Attributes:
        squared_error: The loss of the current model, once a step has been taken.
    """

    squared_error: float

    @abstractmethod
    def step(self) -> float | None:
        """Take one iteration, and return the predicted further decrease of `squared_error`.

        None means that no step lowered the loss, although the model is not stationary.
        """

    @abstractmethod
    def get_result(self) -> tuple[ModelT, float]:
        """Return the current model and its loss, computed without catastrophic cancellation."""

    @property
    def has_small_residual(self) -> bool:
        """True if the loss is so small that components which cancel may be true components.

        The base class always returns False.
        """
        return False

    def compute_divergence(self) -> float:
        """Return the model's growth beyond the data, on the scale of the cancellation ratio.

        About 1 is normal, and a value above `DEGENERACY_THRESHOLD` marks a degenerate model.

        The base class always returns 1.
        """
        return 1.0


@dataclass(frozen=True)
class SolverRun(Generic[ModelT]):
    """The result of running a solver from one start.

    Attributes:
        model: The final model.
        status: Why the solver stopped.
        history: The loss after each iteration.
        is_conclusive: Whether the run has shown that no other start needs to be tried.
    """

    model: ModelT
    status: Status
    history: list[float]
    is_conclusive: bool = False

    @property
    def squared_error(self) -> float:
        """The loss of the final model."""
        return self.history[-1]

    def continue_with(
        self,
        solve: Callable[[ModelT, StoppingCriteria], "SolverRun[ModelT]"],
        criteria: StoppingCriteria,
    ) -> "SolverRun[ModelT]":
        """Run `solve` from this run's model, and return its run with both histories joined.

        `criteria.max_iter` limits the joined history. `solve` gets at least one iteration, for
        which this run's history is truncated if necessary.
        """
        history = self.history[: criteria.max_iter - 1]
        run = solve(self.model, criteria.with_max_iter(criteria.max_iter - len(history)))
        return replace(run, history=history + run.history)


def estimate_remaining_decrease(
    errors: Sequence[float], convergence_window: int, *, is_steady: bool = False
) -> float:
    """Estimate how much more the loss will decrease, as its decrease over the last few steps.

    Args:
        errors: The loss after each step.
        convergence_window: The number of steps to look back, since one decrease is unreliable.
            Until there are that many, the estimate is infinite.
        is_steady: Whether the last steps are comparable, with no restart among them. If the last
            decrease is then below a third of the one before, it bounds the rest and is returned.
    """
    if is_steady and len(errors) > 2:
        previous_decrease = errors[-3] - errors[-2]
        last_decrease = errors[-2] - errors[-1]
        if last_decrease < previous_decrease / 3:
            return last_decrease
    if len(errors) <= convergence_window:
        return inf
    return errors[-1 - convergence_window] - errors[-1]


def run_solver(solver: Solver[ModelT], criteria: StoppingCriteria) -> SolverRun[ModelT]:
    """Iterate `solver` until it meets `criteria`, stalls or diverges, and for at least one step."""
    status, history = _run_until_stopped(solver, criteria)
    model, squared_error = solver.get_result()
    return SolverRun(model, status, [*history[:-1], squared_error])


def _run_until_stopped(
    solver: Solver[ModelT], criteria: StoppingCriteria
) -> tuple[Status, list[float]]:
    """Call `solver.step` until a stopping test holds, and return the status and the losses."""
    history: list[float] = []
    monitor = _DivergenceMonitor(solver)
    for iteration in range(1, criteria.max_iter + 1):
        predicted_decrease = solver.step()
        error = solver.squared_error
        decrease = history[-1] - error if history else error
        history.append(error)
        criteria.callback(error)
        if criteria.tol == 0:
            continue
        if error <= criteria.exact_fit_threshold:
            return Status.CONVERGED, history
        if predicted_decrease is None:
            return _resolve_status(solver, Status.STALLED, DEGENERACY_THRESHOLD), history
        if predicted_decrease <= criteria.compute_decrease_threshold(error):
            return _resolve_status(solver, Status.CONVERGED, MAX_CONVERGED_CANCELLATION), history
        is_stagnating = decrease <= STAGNATION_RTOL * error and predicted_decrease > decrease / 10
        if monitor.has_diverged(iteration, is_stagnating=is_stagnating):
            return Status.DEGENERATE, history
    if criteria.tol and criteria.max_iter >= MIN_ITERATIONS_FOR_DEGENERACY:
        return _resolve_status(solver, Status.MAX_ITER, DEGENERACY_THRESHOLD), history
    return Status.MAX_ITER, history


class _DivergenceMonitor:
    """Measures a solver's divergence at intervals, since each measurement costs a small sweep."""

    def __init__(self, solver: Solver[Any]) -> None:
        self._solver = solver
        self._divergence = inf
        self._onset_divergence = inf  # The smallest value from which a suspect increase began.

    def has_diverged(self, iteration: int, *, is_stagnating: bool) -> bool:
        """Return True if the divergence is measured at `iteration`, and is excessive and growing.

        The limit is `DEGENERACY_THRESHOLD` while the loss stagnates, and otherwise
        `MAX_RESOLVABLE_CANCELLATION`. With a small residual, the divergence must also have tripled
        or exceed `MAX_CONVERGED_CANCELLATION`.
        """
        if is_stagnating:
            interval = 1 if self._divergence > 2 else 4
            limit = DEGENERACY_THRESHOLD
        else:
            interval = 8
            limit = MAX_RESOLVABLE_CANCELLATION
        if (iteration - 1) % interval:
            return False
        previous_divergence = self._divergence
        self._divergence = self._solver.compute_divergence()
        if self._divergence <= max(limit, 1.001 * previous_divergence):
            return False
        self._onset_divergence = min(self._onset_divergence, previous_divergence)
        if not self._solver.has_small_residual:
            return True
        return self._divergence > min(3 * self._onset_divergence, MAX_CONVERGED_CANCELLATION)


def _resolve_status(solver: Solver[ModelT], status: Status, max_divergence: float) -> Status:
    """Return `status`, or `DEGENERATE` if the solver's divergence exceeds `max_divergence`."""
    return Status.DEGENERATE if solver.compute_divergence() > max_divergence else status
