"""The bootstrap of a PARAFAC2 fit."""

from functools import partial
from typing import Any

import numpy as np

from polyad.algebra import Array, compute_lq_triangle
from polyad.errors import InputError
from polyad.fitting.parafac2.data import validate_slices_for_fit
from polyad.fitting.parafac2.plan import ResolvedParafac2Specification
from polyad.fitting.parafac2.result import Parafac2Fit
from polyad.problems.parafac2 import LOADINGS_MODE, PROFILES_MODE, SCORES_MODE, Parafac2Problem
from polyad.solvers.cp import Terms
from polyad.solvers.parafac2 import run_parafac2_als
from polyad.solvers.stopping import PARAFAC2_RESAMPLE_CRITERIA
from polyad.validation.group_detection import detect_parafac2_groups
from polyad.validation.groups import SampleGroups, validate_groups
from polyad.validation.resampling.intervals import (
    MAX_IDENTIFIABLE_ANGLE,
    RandomGenerators,
    accumulate_deviation_moments,
    build_intervals,
    compute_t_quantile,
)
from polyad.validation.resampling.result import Bootstrap, Intervals

BIAS_RESAMPLE_COUNT = 20
"""The maximum number of refits that estimate the bias. A mean needs fewer than a variance."""


class Parafac2Resampler:
    """Refits resamples of a PARAFAC2 fit.

    The variance of the loadings comes from drawing slices with replacement. The scores also vary
    with the noise in their slice, which the wild bootstrap simulates: the residual is added to the
    model with random signs (Wu 1986).

    Attributes:
        data: The validated slices.
        resolved_specification: The constraints of the fit.
        groups: The groups of slices, which are drawn as units.
    """

    def __init__(self, fit: Parafac2Fit, X: Any, mask: Any, groups: Any = None) -> None:
        """Validate `X` against `fit`, and compute the model and the residuals to resample."""
        validated_slices = validate_slices_for_fit(fit, X, mask)
        self.data = data = validated_slices.data
        self.resolved_specification = ResolvedParafac2Specification.from_specification(
            fit.specification, data
        )
        problem = validated_slices.problem
        tensor = problem.tensor

        # The fit's transposed factors, on the observed slices and in the solver's units.
        profiles = validated_slices.stacked_layout.drop_unobserved(0, np.vstack(fit.profiles))
        profiles_t = profiles.T.astype(float)
        scores = data.layout.drop_unobserved(SCORES_MODE, fit.raw_scores)
        scores_t = scores.T.astype(float) / data.data_scale
        loadings_t = data.layout.drop_unobserved(LOADINGS_MODE, fit.loadings).T.astype(float)
        # The profiles of all slices have one Gram matrix, so the first slice's gives its root.
        profile_gram_root = compute_lq_triangle(profiles_t[:, : tensor.heights[0]])
        self._terms = Terms.of([scores_t, profile_gram_root, loadings_t])

        # The model and the residual have the slices stacked by rows.
        self._model_values = tensor.scale_profiles(scores_t, profiles_t).T @ loadings_t
        problem = problem.with_imputed_values(self._model_values.take(problem.missing_indices))
        self._problem = problem
        dof_correction = problem.n_observed / max(problem.count_residual_dof(fit.rank), 1)
        self._residual = (problem.tensor.values - self._model_values) * dof_correction**0.5
        self.groups = validate_groups(groups, data.layout, SCORES_MODE) or detect_parafac2_groups(
            problem, self._terms
        )
        # Random signs remove the correlation between rows, so its effect is restored by a factor.
        inflation = _estimate_variance_inflation(self._residual, profiles_t, tensor.row_offsets)
        self._score_deviation_scales = inflation[:, None] ** 0.5

        # The loadings were fitted without the cut slices, so those are not drawn, if enough remain.
        is_cut = np.isnan(data.layout.drop_unobserved(SCORES_MODE, fit.scores)).any(axis=1)
        uncut_group_count = len(np.unique(self.groups.indices[~is_cut]))
        has_enough_slices = uncut_group_count >= 2 * self.resolved_specification.min_sample_count
        self._candidate_indices = np.flatnonzero(~(is_cut & has_enough_slices))
        self._candidate_groups = SampleGroups.from_labels(
            self.groups.indices[self._candidate_indices]
        )
        self._compressed_problem = problem.compress_slices(np.eye(loadings_t.shape[1]))
        criteria = PARAFAC2_RESAMPLE_CRITERIA.to_resample_criteria(fit.rank, problem.n_observed)
        self._criteria = criteria.with_exact_fit_threshold(data.exact_fit_threshold)

    def draw_deviations(self, rng: np.random.Generator) -> list[Array]:
        """Refit one resample of the slices, and then the scores alone to a wild bootstrap sample.

        Returns:
            The deviations from the fit of the unit-norm scores, of shape (R, K) for K slices; of
            the loadings, (R, J); and of the scores, (R, K).
        """
        terms = self._terms
        slice_indices = self._candidate_indices[self._candidate_groups.draw_resample(rng)]
        resampled_scores_t = terms.to_weighted_factors()[SCORES_MODE][:, slice_indices]
        refit_terms = self._refit_terms(
            self._compressed_problem.select_slices(SCORES_MODE, slice_indices),
            start=Terms.of([resampled_scores_t, *terms.factors_t[1:]]),
        )

        wild_problem = self._draw_wild_problem(rng)
        wild_problem.sweep_order = [SCORES_MODE]  # The other factors stay those of the refit.
        start = Terms(terms.weights, [terms.factors_t[SCORES_MODE], *refit_terms.factors_t[1:]])
        unit_score_deviations, loading_deviations, score_deviations = self._compute_deviations(
            self._refit_terms(wild_problem, start)
        )
        return [
            self._score_deviation_scales * unit_score_deviations,
            loading_deviations,
            self._score_deviation_scales * score_deviations,
        ]

    def draw_bias_deviations(self, rng: np.random.Generator) -> list[Array]:
        """Refit all factors to a wild bootstrap sample, and return their deviations from the fit.

        The arrays are as in `draw_deviations`. Their means estimate the bias of the fit.
        """
        refit_terms = self._refit_terms(self._draw_wild_problem(rng), start=self._terms)
        return self._compute_deviations(refit_terms)

    def _draw_wild_problem(self, rng: np.random.Generator) -> Parafac2Problem:
        """Return the problem of the model plus its residual, with a random sign for each entry."""
        shape = self._residual.shape
        values = self._model_values + self._residual * (1 - 2 * rng.integers(2, size=shape))
        return Parafac2Problem(values, self._problem.tensor.heights, self._problem.is_missing)

    def _refit_terms(self, problem: Parafac2Problem, start: Terms) -> Terms:
        """Fit `problem` by ALS from `start`, with the constraints of the original fit."""
        constraints = self.resolved_specification.constraints
        return run_parafac2_als(problem, start, self._criteria, constraints).model

    def _compute_deviations(self, refit_terms: Terms) -> list[Array]:
        """Return `refit_terms` minus the fit, for the unit-norm scores, loadings and scores."""
        terms = self._terms
        refit_scores_t = refit_terms.to_weighted_factors()[SCORES_MODE]
        return [
            refit_terms.factors_t[SCORES_MODE] - terms.factors_t[SCORES_MODE],
            refit_terms.factors_t[LOADINGS_MODE] - terms.factors_t[LOADINGS_MODE],
            refit_scores_t - terms.to_weighted_factors()[SCORES_MODE],
        ]


def _estimate_variance_inflation(residual: Array, profiles_t: Array, row_offsets: Array) -> Array:
    """Return the factor by which noise correlation between rows increases each score's variance.

    It is the squared norm of the residual's projections on a component's profiles, divided by its
    expected value for uncorrelated rows.

    Args:
        residual: The residuals of all slices, stacked by rows, of shape (N, J).
        profiles_t: The stacked profiles, transposed, of shape (R, N).
        row_offsets: The first row of each slice, followed by N.

    Returns:
        One factor of at least 1 per component, of shape (R,).
    """
    slice_profiles = np.split(profiles_t, row_offsets[1:-1], axis=1)
    slice_residuals = np.split(residual, row_offsets[1:-1])
    actual_variances = sum(
        ((profile_t @ slice_residual) ** 2).sum(axis=1)
        for profile_t, slice_residual in zip(slice_profiles, slice_residuals, strict=True)
    )
    uncorrelated_variances = profiles_t**2 @ (residual**2).sum(axis=1)
    return np.asarray(np.maximum(actual_variances / (uncorrelated_variances + 1e-290), 1))


def bootstrap_parafac2(
    fit: Parafac2Fit,
    resampler: Parafac2Resampler,
    level: float,
    rngs: RandomGenerators,
    progress: bool,
) -> Bootstrap:
    """Return bootstrap confidence intervals for a PARAFAC2 fit's scores and loadings.

    A squared standard error is the variance over one resample per generator in `rngs`, plus the
    squared bias. Each slice's profiles fit some of its noise, which biases the fit however many
    slices there are. The intervals of the profiles are NaN.

    Raises:
        InputError: If there are too few slices for the rank.
    """
    layout = fit.layout
    resolved_specification = resampler.resolved_specification
    groups = resampler.groups
    min_slice_count = fit.rank + 2
    if fit.rank > 1:
        min_slice_count = max(min_slice_count, 2 * resolved_specification.min_sample_count)
    if groups.group_count < min_slice_count:
        raise InputError(
            f"Resampling a PARAFAC2 fit of rank {fit.rank} needs {min_slice_count} slices or more, "
            f"but X has {groups.format_size()}."
        )

    moments = accumulate_deviation_moments(resampler.draw_deviations, rngs, progress=progress)
    bias_moments = accumulate_deviation_moments(
        resampler.draw_bias_deviations, rngs[:BIAS_RESAMPLE_COUNT], progress=False
    )
    # Mean squared errors, each of shape (R, I).
    unit_score_mse, loading_mse, score_mse = (
        deviations.compute_variance() * groups.variance_correction + biases.compute_mean() ** 2
        for deviations, biases in zip(moments, bias_moments, strict=True)
    )
    is_cut_t = np.isnan(layout.drop_unobserved(SCORES_MODE, fit.scores)).T
    unit_score_mse[is_cut_t] = np.inf
    score_mse[is_cut_t] = np.inf
    is_unidentified = (loading_mse.sum(axis=1) > MAX_IDENTIFIABLE_ANGLE**2) | (fit.weights == 0)
    unidentified = set(np.flatnonzero(is_unidentified).tolist())
    unbounded = sorted(unidentified.union(*fit.degenerate_components))

    quantile = compute_t_quantile(level, groups.group_count - fit.rank, len(rngs))
    build_mode_intervals = partial(
        build_intervals, layout, resolved_specification, unbounded, quantiles_t=quantile
    )
    unit_scores = fit.scores / np.where(fit.weights > 0, fit.weights, 1)
    return Bootstrap(
        layout=layout,
        mode=SCORES_MODE,
        level=level,
        n_resamples=len(rngs),
        factors=(
            build_mode_intervals(SCORES_MODE, unit_scores, unit_score_mse),
            Intervals(*np.full((4, layout.shape[PROFILES_MODE], fit.rank), np.nan)),
            build_mode_intervals(LOADINGS_MODE, fit.loadings, loading_mse),
        ),
        scores=build_mode_intervals(
            SCORES_MODE, fit.scores, score_mse, data_scale=resampler.data.data_scale
        ),
        unbounded=tuple(unbounded),
        angles={},
        groups=groups.expand_indices(layout, SCORES_MODE),
    )
