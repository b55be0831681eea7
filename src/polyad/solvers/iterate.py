"""A CP model with its loss and gradient, computed from the passes over the data of one sweep."""

from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np

from polyad.algebra import Array, normalize_rows, solve_positive_semidefinite
from polyad.problems.base import NormalEquations, Problem
from polyad.problems.grams import compute_component_gram, multiply_gram, solve_normal_equations
from polyad.solvers.cp import Terms


class CPIterate:
    """A CP model whose loss costs one pass over the data, and whose gradient is computed lazily.

    Args:
        problem: The objective.
        terms: The model.
        first_equations: One mode's normal equations at `terms`. Its MTTKRP is overwritten.
        remaining_equations: Those of the other modes, which are consumed only for the gradient.

    Attributes:
        terms: The model.
        squared_error: Its loss.
    """

    def __init__(
        self,
        problem: Problem,
        terms: Terms,
        first_equations: NormalEquations,
        remaining_equations: Iterator[NormalEquations],
    ) -> None:
        """Compute the loss of `terms` from one mode's normal equations.

        The MTTKRP in `first_equations` is overwritten by that of the residual.
        """
        mode, gram, mttkrp = first_equations
        weights = terms.weights
        factor_t = terms.factors_t[mode]
        # For a model M, ‖X‖² − loss = Re(⟨M, X⟩ + ⟨M, X − M⟩).
        data_product = np.vdot(weights, np.vecdot(factor_t, mttkrp))
        mttkrp -= multiply_gram(gram, weights[:, None] * factor_t)
        residual_product = np.vdot(weights, np.vecdot(factor_t, mttkrp))
        explained = float((data_product + residual_product).real)
        self._residual_mttkrps = {mode: mttkrp}
        self._remaining_equations = remaining_equations
        self.terms = terms
        self.squared_error = terms.compute_accurate_loss(problem, problem.squared_norm - explained)

    @classmethod
    def from_terms(cls, problem: Problem, terms: Terms) -> "CPIterate":
        """Evaluate the loss of `terms`, without changing its weights or factors."""
        equations = problem.normal_equations(terms.factors_t)
        return cls(problem, terms, next(equations), equations)

    @classmethod
    def from_optimal_weights(cls, problem: Problem, factors_t: Sequence[Array]) -> "CPIterate":
        """Evaluate the model with these transposed unit factors and least-squares weights.

        The weights solve Gλ = f, where G holds the inner products of the rank-one components with
        each other, and f those with the data.
        """
        equations = problem.normal_equations(factors_t)
        first_equations = next(equations)
        mode, gram, mttkrp = first_equations
        component_gram = compute_component_gram(gram, factors_t[mode])
        weights = solve_positive_semidefinite(component_gram, np.vecdot(factors_t[mode], mttkrp))
        return cls(problem, Terms(weights, list(factors_t)), first_equations, equations)

    @classmethod
    def from_partial_sweep(cls, problem: Problem, factors_t: Sequence[Array]) -> "CPIterate":
        """Evaluate transposed unit factors after an ALS update of the modes of the first pass.

        Those modes share the pass over the data that the loss needs, so the update costs no other.
        If there are none, only the weights are solved for.
        """
        first_pass_modes, *later_passes = problem.tensor.modes_by_pass
        if not first_pass_modes:
            return cls.from_optimal_weights(problem, factors_t)
        factors_t = list(factors_t)
        # The gradient needs the earlier modes' equations again, at the updated factors.
        modes = [*first_pass_modes, *first_pass_modes[:-1], *chain(*later_passes)]
        equations = problem.normal_equations(factors_t, modes)
        for _ in first_pass_modes:
            mode, gram, mttkrp = next(equations)
            factors_t[mode], weights = normalize_rows(solve_normal_equations(gram, mttkrp))
        return cls(problem, Terms(weights, factors_t), (mode, gram, mttkrp), equations)

    def compute_residual_mttkrps(self) -> list[Array]:
        """Return each mode's MTTKRP of the weighted residual with the factors, of shape (R, Iₙ)."""
        weights = self.terms.weights
        factors_t = self.terms.factors_t
        for mode, gram, mttkrp in self._remaining_equations:
            self._residual_mttkrps[mode] = mttkrp - multiply_gram(
                gram, weights[:, None] * factors_t[mode]
            )
        return [self._residual_mttkrps[mode] for mode in range(len(factors_t))]

    def compute_negative_gradient(self) -> list[Array]:
        """Return −∂loss/∂conj(factor_t) for each mode, of shape (R, Iₙ), at fixed weights."""
        return [
            self.terms.weights.conj()[:, None] * residual_mttkrp
            for residual_mttkrp in self.compute_residual_mttkrps()
        ]
