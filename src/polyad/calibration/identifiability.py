"""Tests of whether the standards identify an analyte, and the data separates it from the rest."""

from collections.abc import Sequence

import numpy as np
import scipy

from polyad.accuracy.fisher_information import INFORMATION_RIDGE, invert_slice_blocks
from polyad.algebra import EPS, Array, compute_gram
from polyad.calibration.assignment import (
    MIN_PROPORTIONAL_COSINE,
    compare_with_constant,
    compute_absolute_cosines,
)
from polyad.calibration.covariance import compute_score_covariances
from polyad.calibration.noise import ScoreNoise
from polyad.calibration.propagation import CalibrationLine
from polyad.calibration.scatter import SIGNIFICANCE_LEVEL, compute_slope_weights

# A component is present in the standards if its slope is this many standard errors from 0.
MIN_PRESENCE_Z_SCORE = 4
# A component that follows the standards with at most this fraction of the analyte's slope is taken
# for an impurity.
MAX_IMPURITY_FRACTION = 0.05
# The margin on the norm of a profile's standardized noise. It is over five standard deviations,
# since a fit picks, among equivalent rotations, the one whose profiles differ most.
PROFILE_NOISE_MARGIN = 4
# A profile counts as unknown if its noise could give it a squared sine above this with any other.
MAX_PROFILE_SQUARED_SINE = 0.5


def predict_from_alternatives(
    line: CalibrationLine, assigned_components: Sequence[int]
) -> dict[int, Array]:
    """Return the (I,) predictions of each other component that could be the analyte, by index.

    Such a component is significantly present in the standards, and its scores there are not
    constant, and are proportional to the concentrations or within their noise of that.

    Args:
        line: The analyte's line.
        assigned_components: The indices of all analytes' components.
    """
    noise, component, is_standard = line.noise, line.component, line.is_standard
    sample_scales = line.sample_scales
    highest_level = line.levels.max()
    known = line.concentrations[is_standard] / highest_level
    slope_weights = compute_slope_weights(line.concentrations / highest_level)
    scores_t = noise.terms.weights[:, None] * noise.terms.factors_t[0] * sample_scales
    standard_scores_t = scores_t[:, is_standard]
    slopes = scores_t @ slope_weights
    score_variances = noise.sensitivities * noise.sample_variances * sample_scales**2
    deviations = standard_scores_t - np.outer(slopes, known)
    chi_squared = (deviations**2 / score_variances[:, is_standard]).sum(axis=1)
    is_candidate = compute_absolute_cosines(standard_scores_t, known) >= MIN_PROPORTIONAL_COSINE
    is_candidate |= chi_squared < scipy.special.chdtri(len(known), SIGNIFICANCE_LEVEL)
    trends = compare_with_constant(standard_scores_t, known)
    is_candidate &= trends >= 0
    is_candidate[list(assigned_components)] = False
    is_narrow = compute_absolute_cosines(np.ones((1, len(known))), known) >= MIN_PROPORTIONAL_COSINE
    is_absent = abs(line.predicted) < MAX_IMPURITY_FRACTION * highest_level
    if trends[component] > 0 or not is_narrow[0] or is_absent.any():
        # The analyte's component is no background, so a far weaker one is an impurity.
        is_candidate &= abs(slopes) > MAX_IMPURITY_FRACTION * abs(slopes[component])
    candidates = np.flatnonzero(is_candidate).tolist()
    if not candidates:
        return {}
    covariances = compute_score_covariances(noise.terms.factors_t, noise.entry_weights, candidates)
    predictions = {}
    for index, covariance in zip(candidates, covariances, strict=True):
        contrast = slope_weights * sample_scales
        variance = contrast**2 @ covariance.diagonal + ((contrast @ covariance.root) ** 2).sum()
        variance *= max(noise.pooled_variances[index], *noise.sample_variances[index, is_standard])
        if slopes[index] ** 2 > MIN_PRESENCE_Z_SCORE**2 * variance:
            predictions[index] = highest_level * scores_t[index] / slopes[index]
    return predictions


def find_inseparable_components(noise: ScoreNoise, component: int) -> Array:
    """Return the indices of the components whose amounts can be exchanged with `component`'s.

    Two components are separable only if their profiles differ in at least two modes besides that
    of the samples. Noise separates the estimates of equal profiles, so the Fisher information at
    the fit is not singular. Profiles therefore count as equal unless the squared sine between them
    is above what noise would give, by `PROFILE_NOISE_MARGIN`.
    """
    terms = noise.terms
    grams = [compute_gram(factor_t) for factor_t in terms.factors_t]
    weights = np.maximum(terms.weights, EPS * terms.weights.max())
    deviations = np.sqrt(noise.pooled_variances) / weights
    distinct_mode_counts = np.zeros(len(weights), int)
    for mode in range(1, len(grams)):
        normal_matrix = np.prod(grams[:mode] + grams[mode + 1 :], axis=0)
        covariance = invert_slice_blocks(normal_matrix, INFORMATION_RIDGE)
        covariance *= np.outer(deviations, deviations)
        cosines = grams[mode][component]
        difference_variances = (
            covariance[component, component]
            + covariance.diagonal()
            - 2 * np.sign(cosines) * covariance[component]
        )
        dof = terms.factors_t[mode].shape[1] - 1
        thresholds = np.maximum(
            difference_variances * (np.sqrt(dof) + PROFILE_NOISE_MARGIN) ** 2, 10 * EPS
        )
        squared_sines = 1 - cosines**2
        distinct_mode_counts += squared_sines > np.minimum(thresholds, MAX_PROFILE_SQUARED_SINE)
    is_inseparable = (distinct_mode_counts < 2) & (terms.weights > 0)
    is_inseparable[component] = False
    return np.flatnonzero(is_inseparable)
