"""Escape from local minima by swapping weak components for rank-one terms of the residual.

A poor minimum nearly always has a component that fits noise or lies in the missing entries, or two
that duplicate each other, and leaves a true component in the residual. If removing even the weakest
component costs far more than adding any term of the residual saves, no other start can do much
better, and the run is conclusive.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from polyad.algebra import Array, get_identity_matrix
from polyad.fitting.multistart import AGREEMENT_RTOL
from polyad.fitting.residual import MAX_WHITE_NOISE_RATIO, find_residual_terms
from polyad.problems.base import Problem
from polyad.problems.compression import MAX_UNCOMPRESSED_SIZE
from polyad.problems.grams import get_slice_grams
from polyad.solvers.als import ALSSolver
from polyad.solvers.constraints.base import Constraints
from polyad.solvers.cp import CPSolver, Terms
from polyad.solvers.gauss_newton import GaussNewtonSolver
from polyad.solvers.loop import SolverRun, run_solver
from polyad.solvers.stopping import StoppingCriteria

# A run is conclusive only if the least removal cost is this many times the largest decrease that
# a term of the residual, or of white noise, offers.
CONCLUSIVE_COST_RATIO = 10
# A swap is tried if a term's decrease exceeds this fraction of the least removal cost. It is
# below 1 because refitting all components adds to the decrease.
MIN_SWAP_DECREASE_RATIO = 0.5
# From this `Problem.compute_missing_energy_ratio`, a component lies mostly in missing entries.
MAX_MISSING_ENERGY_RATIO = 5
# A term with this fraction of the residual indicates duplicated components, and is not noise.
MAX_NOISE_TERM_FRACTION = 0.25
# A margin on the squared error within a compressed core, which omits the residual outside it.
CORE_ERROR_MARGIN = 3
# Components with a higher congruence are the same, so a swap that leaves all so changed nothing.
SAME_COMPONENT_CONGRUENCE = 0.99
# Keeps the Gram matrices of duplicated components invertible. Relative to the mean entry weight.
GRAM_RIDGE = 1e-12


def compute_min_removal_cost(problem: Problem, terms: Terms) -> float:
    """Return the least increase in squared error from removing a component and refitting a mode.

    The minimum is over components and modes, and assumes that `terms` is a stationary point.
    """
    return float(_compute_removal_costs(problem, terms, _compute_grams(problem, terms)).min())


def drop_weakest_components(problem: Problem, terms: Terms, n_dropped: int) -> Terms:
    """Return `terms` without `n_dropped` components, by backward elimination.

    Each step removes the component of least removal cost. The others are not refitted.
    """
    grams = _compute_grams(problem, terms)
    for _ in range(n_dropped):
        weakest_index = _compute_removal_costs(problem, terms, grams).argmin()
        remaining = np.delete(np.arange(len(terms.weights)), weakest_index)
        terms = terms.select_components(remaining)
        grams = [gram[:, remaining[:, None], remaining] for gram in grams]
    return terms


def _compute_grams(problem: Problem, terms: Terms) -> list[Array]:
    """Return the Gram matrices of the normal equations of each mode in `problem.sweep_order`.

    Each has shape (Iₙ, R, R), or (1, R, R) if all slices of the mode share one.
    """
    return [
        get_slice_grams(gram)
        for gram in problem.iter_grams(terms.factors_t, problem.sweep_order, n_starts=1)
    ]


def _compute_removal_costs(problem: Problem, terms: Terms, grams: list[Array]) -> Array:
    """Return the increase in squared error from removing each component, with shape (R,).

    If the factor A of one mode is refitted, it is |λᵣ|²·Σᵢ |Aᵢᵣ|² / (Γᵢ⁻¹)ᵣᵣ, where Γᵢ is the
    Gram matrix of slice i in `grams`. The mode with the least increase is used.
    """
    ridge_matrix = GRAM_RIDGE * problem.mean_weight * get_identity_matrix(len(terms.weights))
    costs_by_mode = []
    for mode, gram in zip(problem.sweep_order, grams, strict=True):
        inverse_diagonals = np.linalg.inv(gram + ridge_matrix).diagonal(axis1=1, axis2=2).T
        costs_by_mode.append(abs(terms.factors_t[mode] ** 2 / inverse_diagonals).sum(axis=1))
    return np.asarray(np.min(costs_by_mode, axis=0) * abs(terms.weights) ** 2)


@dataclass(frozen=True)
class SwapSearch:
    """A local search that adds rank-one terms of a model's residual and removes weak components.

    Attributes:
        problem: The problem to minimise, which may be a surrogate of `source`.
        source: The problem of the full data, whose size determines the noise level.
        constraints: The constraint of each constrained mode.
        solve: Iterates from a model of `problem` to a local minimum.
        n_candidates: The number of power-method starts on each residual.
        criteria: The stopping criteria, from which those of intermediate fits are derived.
        rng: The source of the power method's starts.
    """

    problem: Problem
    source: Problem
    constraints: Constraints
    solve: Callable[[Terms], SolverRun[Terms]]
    n_candidates: int
    criteria: StoppingCriteria
    rng: np.random.Generator

    @property
    def supports_swaps(self) -> bool:
        """Whether all constraints apply per column, so that components can be added or removed."""
        return all(constraint.get_column_constraint() for constraint in self.constraints.values())

    def initialize_greedily(self, terms: Terms, rank: int) -> Terms:
        """Extend `terms` to `rank` components with the strongest rank-one terms of the residual.

        Each round adds the terms that offer over half the largest decrease in squared error. All
        components are refitted coarsely between rounds, but not after the last.
        """
        while len(terms.weights) < rank:
            n_remaining = rank - len(terms.weights)
            candidates, decreases = self._find_candidates(terms)
            n_strong = (decreases > decreases[0] / 2).sum()
            n_added = min(max(n_strong, 1), n_remaining)
            terms = terms.concatenate_components(candidates.select_components(np.arange(n_added)))
            if n_added < n_remaining:
                terms = self._fit_coarsely(terms)
        return terms

    def swap_components(
        self, run: SolverRun[Terms], *, is_algebraic: bool = False
    ) -> SolverRun[Terms]:
        """Swap components of `run.model` for terms of its residual while the error decreases.

        Components that lie mostly in missing entries are replaced first. The returned run is
        marked conclusive if it is exact, or if its residual is like white noise and offers far
        less than its weakest component costs to remove.

        Args:
            run: A run that has reached a local minimum of `problem`.
            is_algebraic: Whether the model is known, as a GEVD start is, not to have three
                components in place of two. Each of those has a high removal cost, so they show
                only as a residual of one dominant term. If True, a small residual is accepted
                without searching it.
        """
        rank = len(run.model.weights)
        while run.squared_error > self.criteria.exact_fit_threshold:
            error = run.squared_error
            # If the model explains little, a decrease is measured against the explained part.
            explained = self.problem.squared_norm - error
            required_error = error - AGREEMENT_RTOL * min(error, explained)

            missing_energy_ratios = self.problem.compute_missing_energy_ratio(run.model.factors_t)
            is_observed = missing_energy_ratios < MAX_MISSING_ENERGY_RATIO
            are_all_observed = is_observed.all()
            if not are_all_observed and self.supports_swaps:
                observed_terms = run.model.select_components(is_observed)
                trial = self.solve(self.initialize_greedily(observed_terms, rank))
                if trial.squared_error < required_error:
                    run = trial
                    continue

            removal_cost = compute_min_removal_cost(self.problem, run.model)
            noise_decrease = self.source.estimate_noise_decrease(rank, error)
            is_above_noise = (
                are_all_observed and removal_cost > CONCLUSIVE_COST_RATIO * noise_decrease
            )
            is_residual_small = removal_cost > CONCLUSIVE_COST_RATIO * self._bound_decrease(error)
            if is_algebraic and is_above_noise and is_residual_small:
                break

            candidates, decreases = self._find_candidates(run.model)
            max_decrease = decreases[0]
            is_like_white_noise = max_decrease < MAX_WHITE_NOISE_RATIO * noise_decrease
            if (
                is_above_noise
                and removal_cost > CONCLUSIVE_COST_RATIO * max_decrease
                and (is_like_white_noise or is_residual_small)
                and max_decrease < MAX_NOISE_TERM_FRACTION * error
            ):
                break
            if max_decrease <= MIN_SWAP_DECREASE_RATIO * removal_cost or not self.supports_swaps:
                return run

            n_swapped = max((decreases > removal_cost).sum(), 1)
            swapped_run = self._try_swap(run, candidates.select_components(np.arange(n_swapped)))
            if swapped_run is None or swapped_run.squared_error >= required_error:
                return run
            run = swapped_run
        return replace(run, is_conclusive=True)

    def _bound_decrease(self, squared_error: float) -> float:
        """Return a heuristic upper bound on how far one more term can lower `squared_error`."""
        if self.problem.missing_fraction:
            return squared_error
        return CORE_ERROR_MARGIN * (squared_error - self.problem.projection_residual)

    def _try_swap(self, run: SolverRun[Terms], new_terms: Terms) -> SolverRun[Terms] | None:
        """Add `new_terms` to `run.model`, refit, drop as many weak components, and solve.

        Returns None, without solving, if the remaining components are the original ones.
        """
        extended = self._fit_coarsely(run.model.concatenate_components(new_terms))
        swapped = drop_weakest_components(self.problem, extended, len(new_terms.weights))
        if run.model.compute_congruences(swapped).diagonal().min() > SAME_COMPONENT_CONGRUENCE:
            return None
        return self.solve(swapped)

    def _find_candidates(self, terms: Terms) -> tuple[Terms, Array]:
        """Return rank-one terms of the residual of `terms` and their decreases, largest first."""
        residual = self.problem.compute_residual(terms.to_weighted_factors())
        return find_residual_terms(
            self.problem, residual, self.n_candidates, self.constraints, self.rng, terms
        )

    def _fit_coarsely(self, start: Terms) -> Terms:
        """Return `start` after a few iterations of ALS, or of Gauss–Newton if small and free."""
        solver: CPSolver
        if self.constraints or self.problem.size > MAX_UNCOMPRESSED_SIZE:
            sweeps_per_step = 2
            solver = ALSSolver(self.problem, start, sweeps_per_step, self.constraints)
        else:
            solver = GaussNewtonSolver(self.problem, start, sweeps_per_step=1)
        return run_solver(solver, self.criteria.to_initialization_criteria()).model
