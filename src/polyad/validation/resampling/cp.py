"""The bootstrap of a CP fit."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from polyad.accuracy.factor_variances import propagate_variances_through_normalization
from polyad.accuracy.identifiability import IdentifiabilityAnalysis
from polyad.accuracy.index import performance_index
from polyad.accuracy.score_noise import estimate_score_variances
from polyad.algebra import Array
from polyad.errors import InputError
from polyad.fitting.cp.plan import FitOptions
from polyad.fitting.cp_fit.resolved_specification import ResolvedSpecification
from polyad.fitting.losses.base import LinearizedProblem
from polyad.fitting.specification import get_specification
from polyad.models.cp import CPModel
from polyad.problems.base import DataProblem
from polyad.problems.cells import Cells
from polyad.problems.grams import solve_normal_equations
from polyad.problems.validated_data import ValidatedData
from polyad.solvers.constraints.vandermonde import VandermondeConstraint
from polyad.solvers.cp import Terms
from polyad.solvers.degeneracy import find_degenerate_groups
from polyad.solvers.stopping import CP_RESAMPLE_CRITERIA
from polyad.validation.group_detection import detect_groups
from polyad.validation.groups import SampleGroups
from polyad.validation.replication import align_to_reference
from polyad.validation.resampling.correlated_noise import estimate_noise_correction
from polyad.validation.resampling.intervals import (
    MAX_IDENTIFIABLE_ANGLE,
    RandomGenerators,
    accumulate_deviation_moments,
    build_intervals,
    compute_t_quantile,
    extend_to_biased_estimate,
)
from polyad.validation.resampling.result import Bootstrap, Intervals

UNPENALIZED_CRITERIA = replace(CP_RESAMPLE_CRITERIA, tol=1e-8)
"""The refit without a ridge. It centers the intervals, so its `tol` is below a resample's."""


@dataclass(frozen=True)
class CPResampler:
    """Refits bootstrap resamples of a CP fit, and computes the variances that they do not show.

    Attributes:
        data: The data of all samples.
        resolved_specification: The constraints, loss and whitening of the fit, without its ridge.
        mode: The sample mode.
        groups: The groups of samples, which are drawn as units.
        whitened_terms: The fit, in the coordinates of `data.problem`. A fit with a ridge is first
            refitted without it, since resamples do not show the bias of a penalty.
        terms: The fit with unwhitened factors, from which deviations are measured.
        linearization: The least-squares approximation of the loss at the fit, with its noise
            variance.
        has_ridge: Whether the original fit has a ridge.
        vandermonde_constraints: The constraint of each mode that has generators.
    """

    data: ValidatedData
    resolved_specification: ResolvedSpecification
    mode: int
    groups: SampleGroups
    whitened_terms: Terms
    terms: Terms
    linearization: LinearizedProblem
    has_ridge: bool
    vandermonde_constraints: dict[int, VandermondeConstraint]

    @classmethod
    def from_fit(
        cls, fit: Any, model: CPModel, data: ValidatedData, mode: int, groups: SampleGroups | None
    ) -> "CPResampler":
        """Prepare to resample `mode` of `data`, for `fit` and its CP model `model`.

        If `groups` is None, they are detected from the residuals.

        Raises:
            InputError: If the samples are dependent or too few, or the loss cannot be linearized.
        """
        layout = data.layout
        whitened_terms = Terms.from_cp_model(data, model)
        resolved_specification = ResolvedSpecification.from_fit(fit, data)
        mode_name = layout.format_mode_name(mode)
        if sampling_error := resolved_specification.get_sampling_error(mode):
            raise InputError(f"The fit cannot be resampled along {mode_name}: {sampling_error}.")
        has_ridge = bool(resolved_specification.ridge)
        resolved_specification = replace(resolved_specification, ridge=0.0)
        if has_ridge:
            whitened_terms = _refit_without_ridge(data, resolved_specification, whitened_terms)
        groups = groups or detect_groups(data.problem, whitened_terms, mode)
        if groups.group_count < model.rank + 2:
            raise InputError(
                f"Resampling a fit of rank {model.rank} needs {model.rank + 2} independent samples "
                f"or more, but {mode_name} has {groups.format_size()}. "
                "Use cramer_rao_bound instead."
            )
        loss = resolved_specification.loss
        linearization = loss.linearised(data.problem, whitened_terms)
        if linearization is None:
            raise InputError(
                f"X, of shape {layout.shape}, is too large for the error bars of a fit with "
                f"loss={loss.name!r}."
            )
        return cls(
            data=data,
            resolved_specification=resolved_specification,
            mode=mode,
            groups=groups,
            whitened_terms=whitened_terms,
            terms=whitened_terms.transform_factors(data.whitening.unwhiten_factors),
            linearization=linearization,
            has_ridge=has_ridge,
            vandermonde_constraints={
                n: VandermondeConstraint.from_layout(layout, n)
                for n in get_specification(fit, model).generator_modes
            },
        )

    def draw_deviations(self, rng: np.random.Generator) -> list[Array]:
        """Refit one resample, and return its deviations from the fit.

        The scores of all original samples are solved by least squares for the refit's loadings.

        Returns:
            The deviations of each mode's unit-norm transposed factor, of shape (R, Iₙ), which are
            NaN for slices that the resample did not observe; then of the scores, (R, I); and last
            of the generators' angles, with a row of length R for each Vandermonde mode.
        """
        mode = self.mode
        reference_factors_t = self.terms.factors_t
        refit_terms, resample_problem = self._refit_resample(rng)
        factors_t = align_to_reference(self.terms, refit_terms, mode, resample_problem).factors_t
        factors_t[mode] = reference_factors_t[mode]
        filled_factors_t = [
            np.where(np.isnan(factor_t), reference_t, factor_t)
            for factor_t, reference_t in zip(factors_t, reference_factors_t, strict=True)
        ]

        angle_differences = []
        for n, constraint in self.vandermonde_constraints.items():
            # Give these profiles the fit's phase convention, in which they begin at 1.
            reference_phases = constraint.estimate_phases(reference_factors_t[n])
            phase_ratios = reference_phases / constraint.estimate_phases(filled_factors_t[n])
            factors_t[n] = filled_factors_t[n] = filled_factors_t[n] * phase_ratios[:, None]
            reference_angles = constraint.estimate_angles(reference_factors_t[n])
            angle_differences.append(constraint.estimate_angles(factors_t[n]) - reference_angles)
        angle_deviations = np.angle(np.exp(1j * np.array(angle_differences)))  # Wraps to (−π, π].

        scores_t = self._solve_scores(filled_factors_t)
        factors_t[mode] = Terms.of([scores_t]).factors_t[0]
        factor_deviations = [
            factor_t - reference_t
            for factor_t, reference_t in zip(factors_t, reference_factors_t, strict=True)
        ]
        score_deviations = scores_t - self.terms.weights[:, None] * reference_factors_t[mode]
        return [*factor_deviations, score_deviations, angle_deviations]

    def _refit_resample(self, rng: np.random.Generator) -> tuple[Terms, DataProblem]:
        """Draw groups with replacement, and return their unwhitened refit and their problem."""
        mode = self.mode
        terms = self.whitened_terms
        rank = len(terms.weights)
        slice_indices = self.groups.draw_resample(rng)
        resample_problem = self.data.problem.select_slices(mode, slice_indices)

        factors_t = list(terms.factors_t)
        factors_t[mode] = factors_t[mode][:, slice_indices]
        start = Terms(terms.weights, factors_t).normalize_factors()
        loading_count = rank * (sum(resample_problem.shape) - len(slice_indices))
        criteria = CP_RESAMPLE_CRITERIA.to_resample_criteria(
            loading_count, resample_problem.n_observed
        ).with_exact_fit_threshold(self.data.exact_fit_threshold)
        resample_specification = self.resolved_specification.select_slices(mode, slice_indices)
        _, result = resample_specification.fit(
            resample_problem, rank, FitOptions(criteria, rng, init=start)
        )
        unwhiten = self.resolved_specification.whitening.unwhiten_factors
        return result.model.transform_factors(unwhiten), resample_problem

    def _solve_scores(self, factors_t: list[Array]) -> Array:
        """Return the (R, I) least-squares scores of all samples, for the unwhitened `factors_t`."""
        linearized_problem, _ = self.linearization
        whitened_factors_t = self.resolved_specification.whitening.whiten_factors(factors_t)
        ((_, gram, mttkrp),) = linearized_problem.normal_equations(whitened_factors_t, [self.mode])
        return solve_normal_equations(gram, mttkrp)

    def estimate_score_noise_variances(self, variance_inflation: Array) -> Array:
        """Return the (R, I) variances of the scores from each sample's noise, for fixed loadings.

        They come from White's sandwich formula, and are infinite for a sample with too few entries.
        `variance_inflation` is that of `NoiseCorrection`.
        """
        linearized_problem, noise_variance = self.linearization
        has_known_variance = self.resolved_specification.loss.has_known_variance
        min_noise_variance = noise_variance if has_known_variance else 0.0
        whitened_variances = estimate_score_variances(
            linearized_problem,
            self.whitened_terms,
            self.mode,
            min_noise_variance,
            variance_inflation=variance_inflation,
        )
        whitened_weights = self.whitened_terms.weights
        weight_ratios = np.divide(
            self.terms.weights,
            whitened_weights,
            out=np.ones(len(whitened_weights)),
            where=whitened_weights > 0,
        )
        return np.asarray(whitened_variances * weight_ratios[:, None] ** 2)

    def correct_factor_variances(
        self, bootstrap_variances: list[Array], score_noise_variances: Array
    ) -> list[Array]:
        """Correct the bootstrap variances of the unit factors for what resampling does not show.

        The sample mode gets the noise of each sample added, loadings near zero get a floor if the
        loss implies a noise variance, and fixed columns get zero. All arrays have shape (R, Iₙ).
        """
        variances = list(bootstrap_variances)
        if self.resolved_specification.loss.has_known_variance:
            for n in range(len(variances)):
                if n != self.mode:
                    variances[n] = self._floor_variances_near_zero(variances[n], n)

        weights = np.where(self.terms.weights > 0, self.terms.weights, np.inf)[:, None]
        is_undetermined = np.isinf(score_noise_variances)
        unit_score_variances = propagate_variances_through_normalization(
            self.terms.factors_t[self.mode],
            np.where(is_undetermined, 0, score_noise_variances) / weights / weights,
        )
        variances[self.mode] += np.where(is_undetermined, np.inf, unit_score_variances)

        for n, constraint in self.resolved_specification.constraints.items():
            if constraint.fixed_factor_t is not None:
                variances[n][constraint.fixed_factor_t.any(axis=1)] = 0
        return variances

    def _floor_variances_near_zero(self, variances: Array, mode: int) -> Array:
        """Raise the (R, I) `variances` of loadings near zero to those that the loss implies.

        A loading with no counts is zero in every resample, so its bootstrap variance is too low.
        Near zero means within 3 of the implied standard errors.
        """
        linearized_problem, noise_variance = self.linearization
        terms = self.whitened_terms
        squared_weights = terms.weights[:, None] ** 2 + 1e-100  # A weight may be zero.
        implied_variances = (
            estimate_score_variances(linearized_problem, terms, mode, noise_variance)
            / squared_weights
        )
        is_near_zero = terms.factors_t[mode] ** 2 < 9 * implied_variances
        return np.where(is_near_zero, np.maximum(variances, implied_variances), variances)

    def count_loading_dof(self, mode: int) -> Array:
        """Return the degrees of freedom of the bootstrap variance of each slice's loadings.

        They are limited by the number of groups, by the number that observe the slice, and by the
        slice's number of entries. Under 1, resampling does not measure the variance.
        """
        problem = self.data.problem
        rank = len(self.terms.weights)
        dof = np.full(problem.shape[mode], self.groups.group_count - rank)
        cells = Cells.of(problem) if problem.missing_fraction else None
        if cells is None or mode == self.mode:
            return dof
        if cells.entries:
            sample_indices, slice_indices = cells.entries.indices[[self.mode, mode]]
        else:
            weights = np.moveaxis(
                np.broadcast_to(cells.weights, problem.shape), (self.mode, mode), (0, 1)
            )
            sample_indices, slice_indices = np.nonzero(weights.any(tuple(range(2, problem.ndim))))
        pair_codes = np.unique(self.groups.indices[sample_indices] * len(dof) + slice_indices)
        group_counts = np.bincount(pair_codes % len(dof), minlength=len(dof))
        entry_counts = problem.count_observed_per_slice(mode)
        return np.asarray(np.min([dof, group_counts - 1, entry_counts - rank], axis=0))

    def find_unidentified_components(self) -> set[int]:
        """Return the components whose angular error exceeds `MAX_IDENTIFIABLE_ANGLE`.

        If the angular errors are not available, return the components of zero weight.
        """
        angular_errors = IdentifiabilityAnalysis(
            self.linearization, self.whitened_terms, self.resolved_specification
        ).angular_errors
        if angular_errors is None:
            return set(np.flatnonzero(self.terms.weights == 0).tolist())
        return set(np.flatnonzero(angular_errors > MAX_IDENTIFIABLE_ANGLE).tolist())


def _refit_without_ridge(
    data: ValidatedData, resolved_specification: ResolvedSpecification, terms: Terms
) -> Terms:
    """Return the unpenalized fit that starts from `terms`, with their order and signs."""
    criteria = UNPENALIZED_CRITERIA.with_exact_fit_threshold(data.exact_fit_threshold)
    options = FitOptions(criteria, np.random.default_rng(0), init=terms)
    _, result = resolved_specification.fit(data.problem, len(terms.weights), options)
    reference, refit = (
        (model.weights, [factor_t.T for factor_t in model.factors_t])
        for model in (terms, result.model)
    )
    return Terms(*performance_index(reference, refit).aligned.unit_terms())


def bootstrap_cp(
    fit: Any,
    model: CPModel,
    data: ValidatedData,
    mode: int,
    groups: SampleGroups | None,
    level: float,
    rngs: RandomGenerators,
    progress: bool,
) -> Bootstrap:
    """Return bootstrap confidence intervals for a CP fit's factors, scores and generator angles.

    Args:
        fit: The user's fit or model, which gives the constraints and loss of the refits.
        model: Its CP model.
        data: The data that it was fitted to.
        mode: The sample mode, which is resampled with replacement.
        groups: The groups of samples, or None to detect them.
        level: The confidence level.
        rngs: The generator of each resample.
        progress: Whether to show a progress bar.
    """
    layout = data.layout
    resampler = CPResampler.from_fit(fit, model, data, mode, groups)
    groups = resampler.groups
    moments = accumulate_deviation_moments(resampler.draw_deviations, rngs, progress=progress)
    *factor_variances, score_variances, angle_variances = (
        array_moments.compute_variance() * groups.variance_correction for array_moments in moments
    )
    correction = estimate_noise_correction(
        resampler.linearization[0], resampler.whitened_terms, mode, groups.group_count
    )
    score_noise_variances = resampler.estimate_score_noise_variances(correction.variance_inflation)

    dof = groups.group_count - model.rank
    quantile = compute_t_quantile(level, dof, len(rngs))
    quantiles = []
    for n, variances in enumerate(factor_variances):
        loading_dof = resampler.count_loading_dof(n)
        quantiles.append(compute_t_quantile(level, loading_dof, len(rngs)))
        if n not in resampler.vandermonde_constraints:  # Their slices share the generators.
            variances[:, loading_dof < 1] = np.inf
    # The two parts of a score's variance each have their own quantile (Banerjee 1961).
    noise_quantiles = compute_t_quantile(level, np.minimum(correction.dof, dof), len(rngs))
    noise_quantiles = (noise_quantiles * correction.quantile_scale)[:, None]
    resampled_fractions = np.nan_to_num(score_variances) / (
        np.nan_to_num(score_variances + score_noise_variances) + 1e-290
    )
    quantiles[mode] = np.sqrt(
        resampled_fractions * quantile**2 + (1 - resampled_fractions) * noise_quantiles**2
    )
    factor_variances = resampler.correct_factor_variances(factor_variances, score_noise_variances)

    terms = resampler.terms
    degenerate_groups = getattr(fit, "degenerate_components", ())  # A bare model has none.
    if resampler.has_ridge:
        degenerate_groups += find_degenerate_groups(terms.weights, terms.component_gram)
    unbounded = sorted(resampler.find_unidentified_components().union(*degenerate_groups))

    def build_mode_intervals(
        n: int, estimate: Array, center_t: Array, variances_t: Array, scale: float = 1.0
    ) -> Intervals:
        """Return the intervals of `estimate`, which under a ridge are built on `center_t`."""
        center = estimate
        if resampler.has_ridge:
            center = layout.insert_unobserved(n, scale * center_t.T, np.nan)
        intervals = build_intervals(
            layout,
            resampler.resolved_specification,
            unbounded,
            n,
            center,
            variances_t,
            quantiles[n],
            scale,
        )
        return extend_to_biased_estimate(intervals, estimate)

    weights, unit_factors_t = model.unit_terms()
    factors = [layout.mask_unobserved(n, factor_t.T) for n, factor_t in enumerate(unit_factors_t)]
    factor_intervals = tuple(
        build_mode_intervals(n, factor, terms.factors_t[n], factor_variances[n])
        for n, factor in enumerate(factors)
    )
    score_intervals = build_mode_intervals(
        mode,
        factors[mode] * weights,
        terms.weights[:, None] * terms.factors_t[mode],
        score_variances + score_noise_variances,
        data.data_scale,
    )

    angle_intervals = {}
    for (n, constraint), variances in zip(
        resampler.vandermonde_constraints.items(), angle_variances, strict=True
    ):
        centers = angles = np.angle(fit.generators[n])
        if resampler.has_ridge:
            shifts = constraint.estimate_angles(terms.factors_t[n]) - angles
            centers = angles + np.angle(np.exp(1j * shifts))
        standard_errors = np.sqrt(variances)
        standard_errors[unbounded] = np.inf
        half_widths = quantile * standard_errors
        angle_intervals[n] = extend_to_biased_estimate(
            Intervals(centers, centers - half_widths, centers + half_widths, standard_errors),
            angles,
        )
    return Bootstrap(
        layout=layout,
        mode=mode,
        level=level,
        n_resamples=len(rngs),
        factors=factor_intervals,
        scores=score_intervals,
        unbounded=tuple(unbounded),
        angles=angle_intervals,
        groups=groups.expand_indices(layout, mode),
    )
