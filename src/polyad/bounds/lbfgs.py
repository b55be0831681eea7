"""L-BFGS for a variable as large as the data.

It stores 2·history_size + 2 copies of the variable, real or complex, where SciPy's stores dozens.
"""

from collections import deque
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np
from scipy.linalg import get_blas_funcs

from polyad.algebra import Array, compute_squared_norm

OutputT = TypeVar("OutputT")

CorrectionPair = tuple[Array, Array, float]
"""A step s, the change y of the gradient over that step, and the curvature Re⟨s, y⟩."""

MAX_LINE_SEARCH_TRIALS = 8
"""The step lengths that are tried along one direction. The last is 2e-4 of the first."""

BACKTRACKING_FACTOR = 0.3
"""Multiplies a step that did not decrease the objective."""


def add_scaled_in_place(target: Array, scale: float, addend: Array) -> None:
    """Add `scale` · `addend` to the C-contiguous `target` by BLAS axpy, with no temporary array."""
    get_blas_funcs("axpy", dtype=target.dtype)(addend.ravel(), target.ravel(), a=scale)


def iterate_lbfgs(
    evaluate_objective: Callable[[Array], tuple[float, Array, OutputT]], x: Array, history_size: int
) -> Iterator[OutputT]:
    """Minimise by L-BFGS with a backtracking line search, and yield after every evaluation.

    The iteration ends if the gradient is zero, or a line search finds no decrease. Any other
    stopping criterion is the caller's.

    Args:
        evaluate_objective: Returns the objective at a point, its gradient as a new array, and an
            output to yield.
        x: The initial point. It is updated in place, and at each yield is the point just evaluated.
        history_size: The number of correction pairs that approximate the inverse Hessian.
    """
    value, gradient, output = evaluate_objective(x)
    corrections: deque[CorrectionPair] = deque()
    yield output
    while compute_squared_norm(gradient) > 0:
        step = _compute_search_direction(gradient, corrections)
        if len(corrections) == history_size:
            corrections.popleft()
        x += step
        for _ in range(MAX_LINE_SEARCH_TRIALS):
            trial_value, trial_gradient, output = evaluate_objective(x)
            yield output
            if trial_value < value:
                break
            del trial_gradient  # Free it before the next evaluation allocates another.
            add_scaled_in_place(x, BACKTRACKING_FACTOR - 1, step)
            step *= BACKTRACKING_FACTOR
        else:
            return
        gradient_change = np.subtract(trial_gradient, gradient, out=gradient)
        curvature = float(np.vdot(step, gradient_change).real)
        if curvature > 0:  # Otherwise the inverse Hessian would not stay positive definite.
            corrections.append((step, gradient_change, curvature))
        value, gradient = trial_value, trial_gradient
        del step, gradient_change


def _compute_search_direction(gradient: Array, corrections: deque[CorrectionPair]) -> Array:
    """Return −H·`gradient` by the two-loop recursion, with the inverse Hessian H of the pairs."""
    direction = -gradient
    alphas = []
    for step, gradient_change, curvature in reversed(corrections):
        alpha = np.vdot(step, direction).real / curvature
        add_scaled_in_place(direction, -alpha, gradient_change)
        alphas.append(alpha)
    if corrections:
        _, last_gradient_change, last_curvature = corrections[-1]
        direction *= last_curvature / compute_squared_norm(last_gradient_change)
    for correction, alpha in zip(corrections, reversed(alphas), strict=True):
        step, gradient_change, curvature = correction
        beta = np.vdot(gradient_change, direction).real / curvature
        add_scaled_in_place(direction, alpha - beta, step)
    return direction
