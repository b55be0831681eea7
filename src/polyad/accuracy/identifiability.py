"""Cramér–Rao bounds on the angular errors of a fit's components, from its observed entries."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from polyad.accuracy.cramer_rao import cramer_rao_bound
from polyad.accuracy.debiasing import compute_slice_covariances, debias_factor
from polyad.accuracy.factor_variances import (
    MAX_ARRAY_ELEMENTS,
    MAX_PARAMETERS,
    compute_column_variances,
    compute_entry_variances,
)
from polyad.accuracy.fisher_information import INFORMATION_RIDGE
from polyad.accuracy.residual_correlation import NoiseInflation, estimate_noise_inflation
from polyad.algebra import Array
from polyad.fitting.cp_fit.resolved_specification import ResolvedSpecification
from polyad.problems.base import DataProblem
from polyad.solvers.constraints.base import Constraints
from polyad.solvers.cp import Terms

# The largest angular error of a determined component, in radians: a congruence of 0.989.
MAX_DETERMINED_ANGLE = 0.15


class IdentifiabilityAnalysis:
    """The Cramér–Rao bound of a CP fit, for noise like its residual.

    The bound for white noise is evaluated at the fit and at its debiased factors, and the larger is
    taken. The variance that correlation in the residual causes is then added.

    The bound can cost more than the fit, so it is computed on first use. The caller may have
    modified X by then, so only the residual's statistics and the entry weights are retained.

    Args:
        linearized: The least-squares problem and noise variance that `Loss.linearised` returns
            for `terms`, or None if that problem is too large.
        terms: The fitted model, in the units of that problem.
        resolved_specification: The fit's constraints, loss and whitening.

    Attributes:
        is_saturated: Whether no residual degrees of freedom remain to estimate the noise from.
            It is False if the loss implies the variance, or there are equality constraints.
        ignores_constraints: Whether `angular_errors`, once evaluated, are those without the
            equality constraints, which make the problem too large. They are then overestimates.
    """

    def __init__(
        self,
        linearized: tuple[DataProblem, float] | None,
        terms: Terms,
        resolved_specification: ResolvedSpecification,
    ) -> None:
        """Store a loader of the entry weights, and the noise variance if the data is small.

        If `linearized` is None, there is no data, and neither is stored.
        """
        self._terms = terms
        self._bound_specification = resolved_specification
        self._noise_variance: float | None = None  # None if the problem is too large for a bound.
        self._load_entry_weights: Callable[[], Array] | None = None
        self.is_saturated = False
        self.ignores_constraints = False
        if linearized is None:
            return
        problem, noise_variance = linearized
        self._mean_entry_weight = problem.mean_weight
        rank = int(np.count_nonzero(terms.weights))
        self.is_saturated = (
            problem.count_residual_dof(rank) <= 0
            and not resolved_specification.loss.has_known_variance
            and not self._get_equality_constrained_modes()
        )
        self._load_entry_weights = problem.get_weights_loader()
        if rank and problem.dense_copy_size <= MAX_ARRAY_ELEMENTS:
            self._noise_variance = noise_variance
            self._inflation = estimate_noise_inflation(
                problem, terms.select_components(terms.weights > 0)
            )

    def _get_equality_constrained_modes(self) -> set[int]:
        """Return the modes whose factor is under an equality constraint."""
        constraints = self._bound_specification.constraints
        return {mode for mode, constraint in constraints.items() if constraint.is_equality}

    @cached_property
    def _retained_slices(self) -> tuple[Array | None, list[Array]]:
        """The entry weights without the underdetermined slices, and each mode's mask of the rest.

        A slice with fewer observed entries than components would make the bound infinite. Such
        slices are dropped if they are under half of their mode, unless whitening or an equality
        constraint couples that mode's slices. The weights are None for complete data, and if the
        problem is too large.
        """
        shape = [factor_t.shape[1] for factor_t in self._terms.factors_t]
        slice_masks = [np.ones(size, bool) for size in shape]
        if self._load_entry_weights is None or self._noise_variance is None:
            return None, slice_masks
        rank = np.count_nonzero(self._terms.weights)
        entry_weights = self._load_entry_weights()
        modes = set(range(len(shape)))
        whitened_modes = self._bound_specification.whitening.covariance_roots
        coupled_modes = {*self._get_equality_constrained_modes(), *whitened_modes}
        for mode in modes - coupled_modes:
            observed_counts = np.count_nonzero(
                np.broadcast_to(entry_weights, shape), axis=tuple(modes - {mode})
            )
            if 0 < (observed_counts < rank).sum() < shape[mode] / 2:
                slice_masks[mode] = observed_counts >= rank
        for mode, is_retained in enumerate(slice_masks):
            if not is_retained.all():
                entry_weights = entry_weights.compress(is_retained, axis=mode)
        return entry_weights, slice_masks

    @property
    def underdetermined_slices(self) -> dict[int, Array]:
        """By mode, the indices of the slices dropped for having fewer entries than components."""
        _, slice_masks = self._retained_slices
        return {
            mode: np.flatnonzero(~is_retained)
            for mode, is_retained in enumerate(slice_masks)
            if not is_retained.all()
        }

    @cached_property
    def angular_errors(self) -> Array | None:
        """The (R,) square roots of each component's largest bound over the modes, in radians.

        They are infinite for a component of zero weight, and for all if `is_saturated`. The result
        is None if the problem is too large.
        """
        entry_weights, slice_masks = self._retained_slices
        factors_t = [
            factor_t[:, is_retained]
            for factor_t, is_retained in zip(self._terms.factors_t, slice_masks, strict=True)
        ]
        terms = Terms(self._terms.weights, factors_t).normalize_factors()
        angular_errors = np.full(len(terms.weights), np.inf)
        is_nonzero = terms.weights > 0
        if self.is_saturated or not is_nonzero.any():
            return angular_errors
        if self._noise_variance is None:
            return None
        constraints = self._bound_specification.constraints
        if not is_nonzero.all():
            # A fixed factor has a column for every component, so it does not apply to a subset.
            constraints = {
                mode: constraint
                for mode, constraint in constraints.items()
                if constraint.fixed_factor_t is None
            }
        terms = terms.select_components(is_nonzero)
        bounds = self._compute_column_bounds(
            terms, entry_weights, constraints, self._noise_variance
        )
        if bounds is None:
            return None
        inflation = self._inflation.select_components(is_nonzero[self._terms.weights > 0])
        variances = self._correct_column_bounds(
            bounds, terms, entry_weights, constraints, self._noise_variance, inflation
        )
        angular_errors[is_nonzero] = np.sqrt(variances.max(axis=0))
        return angular_errors

    def _correct_column_bounds(
        self,
        bounds: Array,
        terms: Terms,
        entry_weights: Array | None,
        constraints: Constraints,
        noise_variance: float,
        inflation: NoiseInflation,
    ) -> Array:
        """Correct the (d, R) `bounds` for the bias of the factors and the residual's correlation.

        `inflation` is that of the components of `terms`. The other arguments are those from which
        `_compute_column_bounds` computed `bounds`.
        """
        debiased_factors_t = list(terms.factors_t)
        # The variances given the other modes. The whole bound stands in where slices are coupled.
        conditional_variances = np.where(np.isfinite(bounds), bounds, 0)
        for mode, factor_t in enumerate(terms.factors_t):
            is_free = np.ones(len(factor_t), bool)
            if mode in constraints and constraints[mode].is_equality:
                fixed_factor_t = constraints[mode].fixed_factor_t
                if fixed_factor_t is None:
                    continue
                is_free = np.asarray(~fixed_factor_t.any(axis=1))
            covariances = compute_slice_covariances(terms, entry_weights, mode, is_free)
            covariances *= noise_variance
            if mode not in self._bound_specification.whitening.covariance_roots:
                # The inflation is that of a typical slice, and overstates a barely observed one's.
                slice_variances = np.median(covariances.diagonal(0, 1, 2).real, axis=0)
                conditional_variances[mode] = (factor_t.shape[1] - 1) * slice_variances
            covariances *= np.sqrt(np.outer(inflation.by_column[mode], inflation.by_column[mode]))
            debiased_factors_t[mode] = debias_factor(factor_t, covariances, inflation.by_pair[mode])
        debiased_bounds = self._compute_column_bounds(
            Terms(terms.weights, debiased_factors_t), entry_weights, constraints, noise_variance
        )
        if debiased_bounds is not None:
            bounds = np.maximum(bounds, debiased_bounds)
        return np.asarray(bounds + (inflation.by_column - 1) * conditional_variances)

    def _compute_column_bounds(
        self,
        terms: Terms,
        entry_weights: Array | None,
        constraints: Constraints,
        noise_variance: float,
    ) -> Array | None:
        """Return the (d, R) bounds on the columns' squared angular errors, or None if too large.

        `terms` has non-zero weights, and `entry_weights` is None for complete data. If complete
        data without whitening is too large for the constrained bound, `constraints` are ignored.
        """
        covariance_roots = self._bound_specification.whitening.covariance_roots
        # This floor makes the bound on an unidentifiable direction large even without noise.
        min_noise_variances = 100 * INFORMATION_RIDGE * self._mean_entry_weight * terms.weights**2
        noise_variances = np.maximum(noise_variance, min_noise_variances)
        if entry_weights is not None:
            variances = compute_entry_variances(terms, entry_weights, constraints, covariance_roots)
            if variances is None:
                return None
            return np.array(
                [noise_variances * mode_variances.sum(axis=1) for mode_variances in variances]
            )
        if covariance_roots or any(constraint.is_equality for constraint in constraints.values()):
            column_variances = compute_column_variances(terms, constraints, covariance_roots)
            if column_variances is not None:
                return np.asarray(noise_variances * column_variances)
        rank = len(terms.weights)
        n_parameters = rank * sum(min(factor_t.shape) for factor_t in terms.factors_t)
        if covariance_roots or n_parameters > MAX_PARAMETERS:
            return None
        self.ignores_constraints = any(c.is_equality for c in constraints.values())
        factors = [factor_t.T for factor_t in terms.factors_t]
        return np.asarray(noise_variances * cramer_rao_bound((terms.weights, factors), 1))
