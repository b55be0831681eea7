"""Assignment of CP components to analytes, by their scores in the standards."""

from dataclasses import dataclass

import numpy as np
import scipy

from polyad.algebra import EPS, Array, normalize_rows
from polyad.calibration.scatter import compute_slope_weights
from polyad.errors import InputError
from polyad.fitting.cp_fit.result import CPFit

# Two vectors over the standards count as proportional if their |cosine| is at least this.
MIN_PROPORTIONAL_COSINE = 0.98
# An interferent can leak into the standards in proportion to an analyte, but only weakly. So a
# component matches an analyte only if its |slope| exceeds this fraction of the largest one.
MIN_RELATIVE_SLOPE = 0.01
# The level of the F test that tells scores that are constant from scores that follow the standards.
CONSTANT_SIGNIFICANCE_LEVEL = 0.01


def compute_absolute_cosines(matrix: Array, vector: Array) -> Array:
    """Return the |cosine| of each row of a (K, N) `matrix` with `vector`, or 0 for a zero row."""
    unit_rows, _ = normalize_rows(matrix)
    unit_vectors, _ = normalize_rows(vector[None])
    return np.where(matrix.any(axis=1), abs(unit_rows @ unit_vectors[0]), 0.0)


def compare_with_constant(scores_t: Array, known: Array) -> Array:
    """Test whether each row of the (R, S) `scores_t` follows the S concentrations `known`.

    Standards of a narrow range are nearly proportional to a constant background too.

    Returns:
        (R,): 1 where a multiple of `known` fits significantly better than a constant, −1 where it
        fits significantly worse, and otherwise 0.
    """
    dof = len(known) - 1
    if not dof:
        return np.zeros(len(scores_t), int)
    proportional_errors, constant_errors = (
        abs(1 - compute_absolute_cosines(scores_t, regressor) ** 2) + 10 * EPS
        for regressor in (known, np.ones_like(known))
    )
    log_ratios = np.log(constant_errors / proportional_errors)
    critical_ratio = scipy.special.fdtri(dof, dof, 1 - CONSTANT_SIGNIFICANCE_LEVEL)
    return np.where(abs(log_ratios) > np.log(critical_ratio), np.sign(log_ratios), 0).astype(int)


@dataclass(frozen=True)
class AnalyteAssignment:
    """A CP fit of I samples, with a distinct component assigned to each of A analytes.

    Attributes:
        fit: The fit of all samples.
        components: The index of each analyte's component.
        is_matched: (A,): whether that component is proportional to the analyte in the standards.
        predicted: (A, I): the concentrations, as scores over the slope of the standards' line.
    """

    fit: CPFit
    components: tuple[int, ...]
    is_matched: Array
    predicted: Array

    @classmethod
    def from_fit(
        cls, fit: CPFit, mode: int, concentrations: Array, sample_scales: Array
    ) -> "AnalyteAssignment":
        """Assign to each analyte the strongest component that is proportional to it.

        This is a linear assignment in which a match scores 1 plus its relative slope, and any
        other pair scores half of its cosine. A component that is constant is no match.

        Args:
            fit: The fit of all samples.
            mode: The mode of the samples.
            concentrations: (A, I), with NaN for the samples that are not standards.
            sample_scales: (I,): the multipliers that undo any scaling of the samples.
        """
        n_analytes = len(concentrations)
        if fit.rank < n_analytes:
            raise InputError(
                f"rank must be at least {n_analytes}, the number of analytes, but is {fit.rank}."
            )
        scores_t = (fit.model.factors[mode] * fit.model.weights).T.astype(float) * sample_scales
        standards = [
            (scores_t[:, ~np.isnan(known)], known[~np.isnan(known)]) for known in concentrations
        ]
        cosines = np.array([compute_absolute_cosines(*pair) for pair in standards])
        is_constant = np.array([compare_with_constant(*pair) < 0 for pair in standards])
        slopes = np.array([scores_t @ compute_slope_weights(known) for known in concentrations])
        magnitudes = abs(slopes) * ~is_constant
        relative_slopes = magnitudes / (magnitudes.max(axis=1, keepdims=True) + 1e-300)  # No 0/0.
        is_match = (cosines >= MIN_PROPORTIONAL_COSINE) & (relative_slopes > MIN_RELATIVE_SLOPE)
        match_scores = np.where(is_match, 1 + relative_slopes, cosines / 2)
        analytes, components = scipy.optimize.linear_sum_assignment(match_scores, maximize=True)
        with np.errstate(divide="ignore", invalid="ignore"):
            predicted = scores_t[components] / slopes[analytes, components][:, None]
        return cls(fit, tuple(components.tolist()), is_match[analytes, components], predicted)
