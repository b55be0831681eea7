"""The representation of a CP model inside the solvers, and the base class of CP solvers."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf
from operator import is_
from typing import ClassVar

import numpy as np

from polyad.algebra import (
    Array,
    absorb_weights,
    compute_gram,
    compute_hadamard_gram,
    compute_max_off_diagonal,
    compute_squared_norm,
    normalize_rows,
)
from polyad.models.cp import CPModel
from polyad.problems.base import Problem
from polyad.problems.surrogate import Surrogate
from polyad.problems.validated_data import ValidatedData
from polyad.solvers import degeneracy
from polyad.solvers.loop import Solver

# Below this loss relative to ‖X‖², components that cancel may well be true components.
SMALL_RELATIVE_ERROR = 2e-3

# A ridge penalty above this fraction of the loss bounds the weights, so they cannot diverge.
MIN_EFFECTIVE_PENALTY_FRACTION = 1e-5


@dataclass(frozen=True)
class Terms:
    """A CP model in the solvers' representation: a weighted sum of R unit rank-one tensors.

    Attributes:
        weights: The weights λ, of shape (R,). They may have any sign or phase.
        factors_t: The transposed factor of each mode, of shape (R, Iₙ), with rows of norm 1.
    """

    weights: Array
    factors_t: list[Array]

    @classmethod
    def of(cls, rows: Sequence[Array]) -> "Terms":
        """Build a model from unnormalized factors, moving their norms into the weights.

        Args:
            rows: The transposed factor of each mode, of shape (R, Iₙ).
        """
        unit_factors_t, norms = zip(*map(normalize_rows, rows), strict=True)
        return cls(np.prod(norms, axis=0), list(unit_factors_t))

    @classmethod
    def from_cp_model(cls, data: ValidatedData, model: CPModel) -> "Terms":
        """Convert a model of the user's X to the coordinates of `data.problem`."""
        return cls.of(data.to_problem_factors(*model.unit_terms()))

    @classmethod
    def create_empty(cls, problem: Problem) -> "Terms":
        """Return the model of rank 0 with the shape and dtype of `problem`."""
        return cls(np.zeros(0), [np.zeros((0, size), problem.dtype) for size in problem.shape])

    @cached_property
    def component_gram(self) -> Array:
        """G, of shape (R, R): the inner products of the unit rank-one components."""
        return compute_hadamard_gram([compute_gram(factor_t) for factor_t in self.factors_t])

    def to_weighted_factors(self) -> list[Array]:
        """Return the transposed factors, with the weights multiplied into that of mode 0."""
        return absorb_weights(self.weights, self.factors_t)

    def get_imputed_values(self) -> Array | None:
        """Return the values at the missing entries, if the solver estimated them explicitly.

        The base class stores none, and returns None.
        """
        return None

    def normalize_factors(self) -> "Terms":
        """Return the same tensor, with the row norms of the factors moved into the weights."""
        normalized = Terms.of(self.factors_t)
        return Terms(self.weights * normalized.weights, normalized.factors_t)

    def transform_factors(self, transform: Callable[[Sequence[Array]], list[Array]]) -> "Terms":
        """Apply a linear map, such as whitening, to the transposed factors, and renormalize them.

        Returns `self` if `transform` returns the same array objects.
        """
        factors_t = transform(self.factors_t)
        if all(map(is_, factors_t, self.factors_t)):
            return self
        return Terms(self.weights, factors_t).normalize_factors()

    @property
    def coherence(self) -> float:
        """ν, the largest |cosine| between two different rank-one components."""
        return compute_max_off_diagonal(self.component_gram)

    def compute_congruences(self, other: "Terms") -> Array:
        """Return the |cosine| between the components of two models, of shape (R, R of `other`)."""
        cross_grams = [
            factor_t.conj() @ other_factor_t.T
            for factor_t, other_factor_t in zip(self.factors_t, other.factors_t, strict=True)
        ]
        return abs(compute_hadamard_gram(cross_grams))

    def select_components(self, components: Array) -> "Terms":
        """Return the model of the `components`, an array of indices or a boolean mask."""
        factors_t = [factor_t[components] for factor_t in self.factors_t]
        return Terms(self.weights[components], factors_t)

    def concatenate_components(self, other: "Terms") -> "Terms":
        """Return the sum of two models: the components of `self`, and then those of `other`."""
        factors_t = [np.vstack(pair) for pair in zip(self.factors_t, other.factors_t, strict=True)]
        return Terms(np.append(self.weights, other.weights), factors_t)

    def expand_from_surrogate(self, surrogate: Surrogate[Problem]) -> "Terms":
        """Multiply the factors by the bases of `surrogate`, giving a model of the full data."""
        return Terms(self.weights, surrogate.expand_factors(self.factors_t))

    def project_to_surrogate(self, surrogate: Surrogate[Problem]) -> "Terms":
        """Project a model of the full data on the orthonormal bases of `surrogate`."""
        if not surrogate.bases:
            return self
        return Terms.of(surrogate.project_factors(self.to_weighted_factors()))

    def change_surrogate(self, origin: Surrogate[Problem], target: Surrogate[Problem]) -> "Terms":
        """Convert a model of the surrogate `origin` to the bases of `target`, by projection."""
        if origin is target:
            return self
        return self.expand_from_surrogate(origin).project_to_surrogate(target)

    @property
    def has_cancellation(self) -> bool:
        """True if Σ|λ|² exceeds 1.5·‖model‖², a sign that components have begun to cancel."""
        model_squared_norm = np.vdot(self.weights, self.component_gram @ self.weights).real
        return bool(compute_squared_norm(self.weights) > 1.5 * model_squared_norm)

    @cached_property
    def cancellation_ratio(self) -> float:
        """The largest Σ‖term‖² / ‖Σ term‖² of a degenerate group of components, or 1 if none."""
        return degeneracy.compute_cancellation_ratio(self.weights, self.component_gram)

    def compute_divergence(self, problem: Problem) -> float:
        """Return the larger of `cancellation_ratio` and the divergence into missing entries.

        A value above `degeneracy.DEGENERACY_THRESHOLD` marks a degenerate model.
        """
        cancellation_ratio = self.cancellation_ratio
        missing_divergence = float(self._compute_missing_divergence(problem).max(initial=0))
        return max(cancellation_ratio, missing_divergence)

    def find_diverging_groups(self, problem: Problem) -> tuple[tuple[int, ...], ...]:
        """Return the indices of the degenerate components, in groups.

        The groups that cancel come first. Each other component that lies almost entirely in the
        missing entries of `problem` follows as a group of one.
        """
        groups = degeneracy.find_degenerate_groups(self.weights, self.component_gram)
        is_unobserved = self._compute_missing_divergence(problem) > degeneracy.DEGENERACY_THRESHOLD
        ungrouped = set(np.flatnonzero(is_unobserved).tolist()).difference(*groups)
        return (*groups, *((component,) for component in sorted(ungrouped)))

    def _compute_missing_divergence(self, problem: Problem) -> Array:
        """Return how far each component is concentrated in the missing entries, of shape (R,).

        This is a fifth of `problem.compute_missing_energy_ratio`, so that it shares the thresholds
        of the cancellation ratio. It is 0 for a component of negligible weight.
        """
        is_significant = abs(self.weights) > 1e-8 * abs(self.weights).max(initial=0)
        return np.asarray(is_significant * problem.compute_missing_energy_ratio(self.factors_t) / 5)

    def compute_accurate_loss(self, problem: Problem, estimate: float) -> float:
        """Return the model's loss: `estimate` if it is above roundoff, or else from the residuals.

        Args:
            problem: The objective.
            estimate: The loss computed as ‖X‖² − ‖M‖², which loses its digits in a close fit.
        """
        if problem.is_above_roundoff(estimate, compute_squared_norm(self.weights)):
            return estimate
        return problem.compute_loss(self.to_weighted_factors())


class CPSolver(Solver[Terms]):
    """The base class of CP solvers, which minimize the loss of `problem` from the model `start`.

    Attributes:
        default_init: The initialization that `cp` uses with this solver, unless `init` is given.
    """

    default_init: ClassVar[str] = "auto"

    def __init__(self, problem: Problem, start: Terms) -> None:
        self._problem = problem
        self._start = start
        self.squared_error = inf

    @property
    @abstractmethod
    def terms(self) -> Terms:
        """The current model."""

    def get_result(self) -> tuple[Terms, float]:
        """Return the current `terms` and the stored `squared_error`, without recomputing it."""
        return self.terms, self.squared_error

    @property
    def has_small_residual(self) -> bool:
        """True if the squared error is below `SMALL_RELATIVE_ERROR`·‖X‖²."""
        return self.squared_error < SMALL_RELATIVE_ERROR * self._problem.squared_norm

    def compute_divergence(self) -> float:
        """Return the divergence of `terms`, or 1 if a ridge penalty bounds the weights."""
        terms = self.terms
        penalty = self._problem.ridge * compute_squared_norm(terms.weights)
        if penalty > MIN_EFFECTIVE_PENALTY_FRACTION * self.squared_error:
            return 1.0
        return terms.compute_divergence(self._problem)
