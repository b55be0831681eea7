"""Standard errors and detection limits, which are infinite where the data supports no value."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from polyad.algebra import Array
from polyad.calibration.identifiability import (
    find_inseparable_components,
    predict_from_alternatives,
)
from polyad.calibration.propagation import CalibrationLine
from polyad.summary import format_count, format_list

# The detection limit in standard errors, for 5% of false positives and 5% of false negatives.
DETECTION_LIMIT_FACTOR = 3.3
# A prediction above this multiple of the highest standard is an extrapolation.
MAX_EXTRAPOLATION_RATIO = 1.2


class Uncertainty(NamedTuple):
    """The uncertainty of one analyte's concentrations in I samples.

    Attributes:
        standard_errors: (I,).
        detection_limits: (I,), with NaN for the standards.
        causes: For each cause of infinite errors, a clause that says where and why.
    """

    standard_errors: Array
    detection_limits: Array
    causes: list[str]


def estimate_uncertainty(
    line: CalibrationLine, all_lines: Sequence[CalibrationLine]
) -> Uncertainty:
    """Return the uncertainty of the analyte of `line`, which is one of `all_lines`.

    A single standard cannot show its error of preparation, so it gets the mean proportional
    scatter of the analytes that have several.
    """
    scatter = line.scatter
    replicated = [other.scatter.proportional for other in all_lines if len(other.levels) > 1]
    if len(line.levels) == 1 and replicated:
        scatter = scatter._replace(proportional=float(np.mean(replicated)))
    errors = line.compute_standard_errors(scatter)
    is_unknown = ~line.is_standard
    limits = np.where(is_unknown, DETECTION_LIMIT_FACTOR * line.compute_blank_errors(), np.nan)
    causes = []

    def mark_unsupported(is_unsupported: Array, cause: str) -> None:
        """Give the unknowns in the (I,) mask `is_unsupported` infinite errors, and record why."""
        is_unsupported = is_unsupported & is_unknown
        if is_unsupported.any():
            errors[is_unsupported] = np.inf
            causes.append(f"in {format_count(int(is_unsupported.sum()), 'sample')}: {cause}")

    if inseparable := find_inseparable_components(line.noise, line.component).tolist():
        mark_unsupported(
            is_unknown,
            f"its profile in some mode is that of component {format_list(inseparable)}, so the "
            "data does not separate them.",
        )
    else:
        mark_unsupported(np.isinf(errors), "the observed entries do not determine its score.")
        assigned_components = [other.component for other in all_lines]
        for index, alternative in predict_from_alternatives(line, assigned_components).items():
            if (abs(alternative - line.predicted) > DETECTION_LIMIT_FACTOR * errors).any():
                mark_unsupported(
                    is_unknown,
                    f"component {index} matches the standards too, and predicts other values. Add "
                    "a blank, or a standard in which the two have another ratio.",
                )
    limits[is_unknown & np.isinf(errors)] = np.inf
    if line.levels.max() < MAX_EXTRAPOLATION_RATIO * line.levels.min():
        mark_unsupported(
            line.predicted > MAX_EXTRAPOLATION_RATIO * line.levels.max(),
            "the standards have one level, which does not show that the response is linear above "
            "it. Add a higher standard.",
        )
    return Uncertainty(errors, limits, causes)
