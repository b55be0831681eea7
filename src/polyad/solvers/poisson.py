"""CP under the Poisson loss (Chi and Kolda 2012), at a cost proportional to the non-zero counts."""

from collections.abc import Collection, Sequence
from functools import partial

import numpy as np

from polyad.algebra import Array
from polyad.compiled import load_kernels
from polyad.problems.base import DataProblem
from polyad.solvers.als import extrapolate_factors
from polyad.solvers.cp import CPSolver, Terms
from polyad.solvers.loop import estimate_remaining_decrease
from polyad.tensors.sparse.entries import SparseEntries, stack_conjugate_factors


class PoissonObjective:
    """The deviance 2 Σ W·(x log(x/m) − x + m) of counts x, model rates m and entry weights W.

    Args:
        problem: The dense or sparse problem, which supplies the weights of all entries.
        counts: Its observed entries that are above zero.
        weights: The weights of those entries, which broadcast to `counts.values`.

    Attributes:
        problem: As given.
        entries: `counts`, with each value multiplied by its weight.
        total_count: The sum of those products.
    """

    def __init__(self, problem: DataProblem, counts: SparseEntries, weights: Array) -> None:
        self.problem = problem
        self._unweighted_counts = counts.values
        self.entries = SparseEntries(counts.indices, counts.values * weights, counts.shape)
        self.total_count = float(self.entries.values.sum())

    def compute_deviance(self, factors_t: Sequence[Array]) -> float:
        """Return the deviance of the CP model with these transposed factors, of shape (R, Iₙ)."""
        rates = np.maximum(self.entries.evaluate_cp_model(factors_t), 1e-300)
        total_rate = float((self.problem.compute_weight_mttkrp(factors_t, 0) * factors_t[0]).sum())
        log_term = self.entries.values @ np.log(self._unweighted_counts / rates)
        return max(2 * (log_term - self.total_count + total_rate), 0)

    def update_factor(self, factors_t: Sequence[Array], mode: int, *, is_newton: bool) -> Array:
        """Return the transposed factor of `mode`, of shape (R, I), after one descent update.

        A slice with no counts gets zeros.

        Args:
            factors_t: The non-negative transposed factors of all modes, which are not modified.
            mode: The mode to update.
            is_newton: Whether to take coordinate-wise Newton steps, rather than a multiplicative
                step.
        """
        other_modes = [other for other in range(len(factors_t)) if other != mode]
        groups = self.entries.group_by_modes([mode], other_modes)
        slice_indices = groups.group_indices[0]
        factor = np.zeros(factors_t[mode].shape[::-1])
        factor[slice_indices] = factors_t[mode].T[slice_indices]
        stacked_factors = stack_conjugate_factors(
            [factors_t[other].T for other in other_modes], factor.dtype
        )
        exposures = np.ascontiguousarray(self.problem.compute_weight_mttkrp(factors_t, mode).T)
        update_groups = partial(
            load_kernels("solvers").update_poisson_slices,
            groups.group_offsets,
            slice_indices,
            groups.factor_indices,
            groups.values,
            stacked_factors,
            exposures,
            factor,
            is_newton,
        )
        groups.map_groups_parallel(update_groups)
        return factor.T


class PoissonSolver(CPSolver):
    """Coordinate descent (Hsieh and Dhillon 2011) with momentum. `squared_error` is the deviance.

    Args:
        objective: The counts and their deviance.
        start: The initial non-negative model.
        free_modes: The modes to update. The factors of the others are constant.
        n_multiplicative: The number of multiplicative sweeps to run first. They keep every entry
            above zero while the model is still far from a minimum.
    """

    def __init__(
        self,
        objective: PoissonObjective,
        start: Terms,
        free_modes: Collection[int],
        n_multiplicative: int,
    ) -> None:
        """Initialize from `start`, and run `n_multiplicative` multiplicative sweeps on it."""
        super().__init__(objective.problem, start)
        self._objective = objective
        self._free_modes = free_modes
        self._error_history: list[float] = []
        self._factors_t = start.to_weighted_factors()
        for _ in range(n_multiplicative):
            self._factors_t = self._run_sweep(self._factors_t, is_newton=False)
        self._previous_factors_t = self._factors_t
        self._steps_since_restart = 0

    @property
    def terms(self) -> Terms:
        """The current CP model of the rates, with the factors' norms moved into the weights."""
        return Terms.of(self._factors_t)

    def _run_sweep(self, factors_t: list[Array], *, is_newton: bool = True) -> list[Array]:
        """Return the transposed factors after one Newton or multiplicative update per free mode."""
        factors_t = list(factors_t)
        for mode in self._free_modes:
            factors_t[mode] = self._objective.update_factor(factors_t, mode, is_newton=is_newton)
        return factors_t

    def step(self) -> float:
        """Run two sweeps from the extrapolated factors, and estimate the remaining decrease.

        If the deviance does not decrease, the step is repeated without momentum.
        """
        extrapolated = extrapolate_factors(
            self._factors_t, self._previous_factors_t, self._steps_since_restart
        )
        # Momentum may at most halve an entry: at zero, a positive count could get a rate of zero.
        factors_t = [
            np.maximum(extrapolated_t, factor_t / 2)
            for factor_t, extrapolated_t in zip(self._factors_t, extrapolated, strict=True)
        ]
        for _ in range(2):
            factors_t = self._run_sweep(factors_t)
        deviance = self._objective.compute_deviance(factors_t)
        if deviance < self.squared_error:
            self._previous_factors_t = self._factors_t
            self._factors_t = factors_t
            self.squared_error = deviance
            if self._error_history:  # The first step is not a direction to extrapolate in.
                self._steps_since_restart += 1
        elif self._steps_since_restart:
            self._steps_since_restart = 0
            return self.step()
        self._error_history.append(self.squared_error)
        return estimate_remaining_decrease(self._error_history, convergence_window=2)
