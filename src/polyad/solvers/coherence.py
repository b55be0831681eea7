"""CP least squares subject to |Gₚq| ≤ limit for all p ≠ q, by an augmented Lagrangian method.

G, of shape (R, R), is the Gram matrix of the unit rank-one components: the Hadamard product of the
Gram matrices of all modes. Its largest off-diagonal magnitude is the model's coherence.
"""

from collections.abc import Sequence
from math import inf
from typing import Any, Self

import numpy as np
import scipy

from polyad.algebra import (
    Array,
    compute_gram,
    compute_hadamard_gram,
    compute_max_off_diagonal,
    compute_squared_norm,
    get_identity_matrix,
    normalize_rows,
    orthonormalize_columns,
)
from polyad.problems.base import Problem
from polyad.solvers.cp import CPSolver, Terms
from polyad.solvers.iterate import CPIterate

ORTHOGONALITY_ATOL = 2e-15  # Inner products below this are zero to within rounding.
MAX_ORTHOGONALIZED_LIMIT = 1e-10  # Up to this limit, pairs are orthogonalized explicitly.
MAX_FEASIBILITY_STEPS = 400  # After this many Newton steps, the limit counts as unreachable.
MAX_LBFGS_ITERATIONS = 25  # Per update of the multipliers, which needs no exact minimum.
MAX_STALLED_STEPS = 15  # The solver stops after this many steps without a better feasible model.


def _compute_excess(matrix: Array, limit: float) -> Array:
    """Return sign(matrix)·max(|matrix| − limit, 0), of shape (R, R), with a zero diagonal."""
    off_diagonal = 1 - get_identity_matrix(len(matrix))
    return np.asarray(np.sign(matrix) * np.maximum(abs(matrix) - limit, 0) * off_diagonal)


def _compute_constraint_gradients(
    factors_t: Sequence[Array], grams: Sequence[Array], multipliers: Array
) -> list[Array]:
    """Return the gradient of Re⟨multipliers, G⟩ / 2 with respect to each conjugate factor.

    Args:
        factors_t: Transposed factors with unit rows, each of shape (R, Iₙ).
        grams: Their Gram matrices, each of shape (R, R).
        multipliers: A Hermitian matrix of shape (R, R).

    Returns:
        Arrays of shape (R, Iₙ), whose rows are tangent to the unit sphere.
    """
    gradients = []
    for mode, factor_t in enumerate(factors_t):
        gradient = (multipliers.conj() * compute_hadamard_gram(grams, skip_mode=mode)) @ factor_t
        gradients.append(_project_on_sphere_tangent(gradient, factor_t))
    return gradients


def _project_on_sphere_tangent(vectors: Array, factor_t: Array) -> Array:
    """Subtract from each row of `vectors` its radial part along that unit row of `factor_t`."""
    return np.asarray(vectors - np.vecdot(factor_t, vectors).real[:, None] * factor_t)


def enforce_coherence_limit(factors_t: Sequence[Array], limit: float) -> list[Array] | None:
    """Return nearby factors whose coherence is at most `limit`, or None if none are found.

    `factors_t` and the result are transposed factors with unit rows, each of shape (R, Iₙ).
    """
    if limit > MAX_ORTHOGONALIZED_LIMIT:
        return _reduce_coherence(factors_t, limit)
    # Newton steps stagnate near zero where a pair is nearly orthogonal in two modes at once.
    nearly_orthogonal = _reduce_coherence(factors_t, limit=1e-5) or factors_t
    return _reduce_coherence(_orthogonalize_component_pairs(nearly_orthogonal), limit)


def _orthogonalize_component_pairs(factors_t: Sequence[Array]) -> list[Array]:
    """Orthogonalize each pair of components in the mode where its |cosine| is smallest.

    This is Gram–Schmidt on copies of the transposed unit factors, each of shape (R, Iₙ). A
    component is skipped in a mode that has too few dimensions for all of its pairs.
    """
    pair_modes = abs(np.array([compute_gram(factor_t) for factor_t in factors_t])).argmin(axis=0)
    factors_t = [factor_t.copy() for factor_t in factors_t]
    for mode, factor_t in enumerate(factors_t):
        for r in range(1, len(pair_modes)):
            preceding = factor_t[:r][pair_modes[r, :r] == mode]
            if 0 < len(preceding) < factor_t.shape[1]:
                basis = orthonormalize_columns(preceding.T)
                remainder = factor_t[None, r] - factor_t[r] @ basis.conj() @ basis.T
                factor_t[r] = normalize_rows(remainder)[0]
    return factors_t


def _reduce_coherence(factors_t: Sequence[Array], limit: float) -> list[Array] | None:
    """Take damped Newton steps on all pairs of components until the coherence is at most `limit`.

    Returns:
        Transposed factors with unit rows, each of shape (R, Iₙ) like `factors_t`, or None if
        `MAX_FEASIBILITY_STEPS` steps do not suffice.
    """
    factors_t = list(factors_t)
    target = limit * (1 - 1e-9)  # Strictly inside the limit, which is then reached in finite time.
    step_size = 1.0
    violation = inf
    for _ in range(MAX_FEASIBILITY_STEPS):
        grams = [compute_gram(factor_t) for factor_t in factors_t]
        component_gram = compute_hadamard_gram(grams)
        if compute_max_off_diagonal(component_gram) <= max(limit, ORTHOGONALITY_ATOL):
            return factors_t
        excess = _compute_excess(component_gram, target)
        previous_violation = violation
        violation = compute_squared_norm(excess)
        step_size = min(1.2 * step_size, 1.5) if violation < previous_violation else step_size / 2
        # The Newton step of each pair, as if it were the only one.
        squared_gradient_norms = sum(
            abs(compute_hadamard_gram(grams, skip_mode=mode)) ** 2 * (1 - abs(gram) ** 2)
            for mode, gram in enumerate(grams)
        )
        multipliers = (
            step_size * excess / np.maximum(2 * squared_gradient_norms, abs(excess) + 1e-300)
        )
        steps = _compute_constraint_gradients(factors_t, grams, multipliers)
        factors_t = [
            normalize_rows(factor_t - step)[0]
            for factor_t, step in zip(factors_t, steps, strict=True)
        ]
    return None


class CoherenceConstrainedSolver(CPSolver):
    """The method of multipliers for CP under a limit on coherence, with L-BFGS as inner solver.

    The iterates may be infeasible, but `terms` is always the best feasible model found.

    Args:
        problem: The objective.
        start: The initial model, whose coherence must be at most `limit`.
        limit: The maximum coherence.
        previous_solver: A solver of nearly the same problem, whose multipliers and penalty
            parameter are reused.
    """

    def __init__(
        self, problem: Problem, start: Terms, limit: float, previous_solver: Self | None = None
    ) -> None:
        """Evaluate the feasible `start`, and reuse any multipliers of `previous_solver`."""
        super().__init__(problem, start)
        self._limit = limit
        self._loss_scale = problem.squared_norm or 1.0
        self._iterate = CPIterate.from_optimal_weights(problem, start.factors_t)
        self._best_feasible = self._iterate
        self.squared_error = self._best_feasible.squared_error
        self._multipliers = np.zeros_like(self._iterate.terms.component_gram)
        self._penalty = 1e-3 * self._loss_scale / len(start.weights)
        if previous_solver:
            self._multipliers = previous_solver._multipliers
            self._penalty = previous_solver._penalty
        self._violation = inf
        self._stalled_step_count = 0

    @property
    def terms(self) -> Terms:
        """The model with the lowest loss so far that satisfies the coherence limit."""
        return self._best_feasible.terms

    def compute_divergence(self) -> float:
        """Return 1: the caller's limit already decides how much cancellation is acceptable."""
        return 1.0

    def step(self) -> float | None:
        """Minimize the Lagrangian, update the multipliers, and restore feasibility.

        Returns:
            The change in the iterate's loss plus its gap to the feasible loss. After
            `MAX_STALLED_STEPS` steps without improvement, 0 if that is small, and otherwise None.
        """
        previous_error = self._iterate.squared_error
        self._iterate = self._minimize_lagrangian()
        self._update_multipliers()

        feasible_error = self.squared_error
        self._stalled_step_count += 1
        factors_t = enforce_coherence_limit(self._iterate.terms.factors_t, self._limit)
        if factors_t is not None:
            feasible = CPIterate.from_optimal_weights(self._problem, factors_t)
            feasible_error = feasible.squared_error
            if feasible_error < self.squared_error:
                self._best_feasible = feasible
                self.squared_error = feasible_error
                self._stalled_step_count = 0

        error = self._iterate.squared_error
        predicted_decrease = abs(previous_error - error) + abs(feasible_error - error)
        if self._stalled_step_count < MAX_STALLED_STEPS:
            return predicted_decrease
        return 0.0 if predicted_decrease < 1e-4 * error else None

    def _update_multipliers(self) -> None:
        """Take the dual ascent step, and triple the penalty unless the violation has halved."""
        component_gram = self._iterate.terms.component_gram
        self._multipliers = self._penalty * self._compute_shifted_excess(component_gram)
        violation = float(abs(_compute_excess(component_gram, self._limit)).max())
        if violation > max(self._violation / 2, 1e-7):
            self._penalty = min(3 * self._penalty, 1e3 * self._loss_scale)
        self._violation = violation

    def _compute_shifted_excess(self, component_gram: Array) -> Array:
        """Return the excess of G + multipliers / penalty over the limit, of shape (R, R)."""
        return _compute_excess(component_gram + self._multipliers / self._penalty, self._limit)

    def evaluate_lagrangian(
        self, factors_t: Sequence[Array]
    ) -> tuple[CPIterate, float, list[Array]]:
        """Evaluate the augmented Lagrangian loss + penalty·‖shifted excess‖²/2 at optimal weights.

        Args:
            factors_t: Transposed factors, each of shape (R, Iₙ), whose rows may have any norm.

        Returns:
            The iterate with normalized factors, the value of the Lagrangian, and its gradient with
            respect to each conjugate factor, of shape (R, Iₙ).
        """
        unit_factors_t, norms = zip(*map(normalize_rows, factors_t), strict=True)
        iterate = CPIterate.from_optimal_weights(self._problem, unit_factors_t)
        grams = [compute_gram(factor_t) for factor_t in unit_factors_t]
        excess = self._compute_shifted_excess(compute_hadamard_gram(grams))
        penalty_gradients = _compute_constraint_gradients(
            unit_factors_t, grams, self._penalty * excess
        )
        gradient = [
            (penalty_gradient - negative_loss_gradient) / row_norms[:, None]
            for penalty_gradient, negative_loss_gradient, row_norms in zip(
                penalty_gradients, iterate.compute_negative_gradient(), norms, strict=True
            )
        ]
        value = iterate.squared_error + self._penalty * compute_squared_norm(excess) / 2
        return iterate, value, gradient

    def _minimize_lagrangian(self) -> CPIterate:
        """Run preconditioned L-BFGS on the Lagrangian from the current iterate, and return its end.

        The variables are the preconditioned changes of all factors, as one real vector.
        """
        start = self._iterate.terms
        dtype = self._problem.dtype
        scale = max(self._iterate.squared_error, 1e-12 * self._loss_scale)
        preconditioners = [
            self._build_preconditioner(start, mode, scale) for mode in range(len(start.factors_t))
        ]
        sizes = [factor_t.size for factor_t in start.factors_t]
        split_indices = np.cumsum(sizes)[:-1]

        def unpack_factors(variables: Array) -> list[Array]:
            """Return the start's transposed factors plus the preconditioned real `variables`."""
            blocks = np.split(variables.view(dtype), split_indices)
            return [
                factor_t + preconditioner @ block.reshape(factor_t.shape)
                for factor_t, preconditioner, block in zip(
                    start.factors_t, preconditioners, blocks, strict=True
                )
            ]

        def evaluate_objective(variables: Array) -> tuple[float, Array]:
            """Return the Lagrangian over `scale`, and its gradient in the real `variables`."""
            _, value, gradient = self.evaluate_lagrangian(unpack_factors(variables))
            blocks = [
                (preconditioner @ block).ravel()
                for preconditioner, block in zip(preconditioners, gradient, strict=True)
            ]
            return value / scale, np.concatenate(blocks).view(np.float64) * (2 / scale)

        origin = np.zeros(sum(sizes), dtype).view(np.float64)
        options: Any = {"maxiter": MAX_LBFGS_ITERATIONS, "ftol": 1e-8, "gtol": 0}
        result = scipy.optimize.minimize(
            evaluate_objective, origin, jac=True, method="L-BFGS-B", options=options
        )
        unit_factors_t = Terms.of(unpack_factors(result.x)).factors_t
        return CPIterate.from_optimal_weights(self._problem, unit_factors_t)

    def _build_preconditioner(self, terms: Terms, mode: int, scale: float) -> Array:
        """Return (H / scale)^(−1/2), of shape (R, R), for the Hessian block H of one mode.

        H is the Gauss–Newton block of the loss, plus a diagonal for the active constraints.
        """
        grams = [compute_gram(factor_t) for factor_t in terms.factors_t]
        gram = compute_hadamard_gram(grams, skip_mode=mode)
        loss_curvature = terms.weights.conj()[:, None] * gram * terms.weights
        is_active = self._multipliers != 0
        penalty_curvature = self._penalty * (abs(gram) ** 2 * is_active).sum(axis=1)
        min_curvature = 1e-6 * self._loss_scale
        eigenvalues, eigenvectors = np.linalg.eigh(
            loss_curvature + np.diag(0.1 * penalty_curvature + min_curvature)
        )
        return np.asarray((eigenvectors * np.sqrt(scale / eigenvalues)) @ eigenvectors.conj().T)
