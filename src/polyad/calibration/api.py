"""`calibrate`: second-order calibration (Booksh and Kowalski 1994)."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from polyad.algebra import Array
from polyad.calibration.assignment import (
    MIN_PROPORTIONAL_COSINE,
    AnalyteAssignment,
    compute_absolute_cosines,
)
from polyad.calibration.noise import ScoreNoise
from polyad.calibration.propagation import CalibrationLine
from polyad.calibration.rank import add_interferents
from polyad.calibration.result import Calibration
from polyad.calibration.uncertainty import estimate_uncertainty
from polyad.checks import validate_numeric_array
from polyad.errors import InputError
from polyad.fitting.cp_fit.api import cp
from polyad.fitting.warning import without_fit_warnings
from polyad.models.layout import Layout
from polyad.models.selection import find_label_indices
from polyad.problems.input_validation import validate_data
from polyad.tensors.inputs import as_tensor_input
from polyad.validation.rank.api import select_rank

# The options of `cp` that `select_rank` takes too.
RANK_OPTIONS = ("constraints", "loss", "rng")


def calibrate(
    X: Any,
    concentrations: Any,
    *,
    rank: int | None = None,
    mode: int | str = 0,
    mask: Any = None,
    entry_weights: Any = None,
    **options: Any,
) -> Calibration:
    """Predict concentrations in unknown samples, even if they contain uncalibrated interferents.

    All samples are fitted by one CP model, in which each interferent has a separate component.
    An analyte's component is the strongest one whose scores are proportional to its
    concentrations in the standards. The slope of that line converts scores to concentrations.

    A standard error is infinite if another component could be the analyte, if the data does not
    separate the analyte from an interferent, or if the value is far above a single standard.

    Args:
        X: Standards and unknowns together: real, not centred, and of order three or more.
        concentrations: One for each sample, with NaN for the unknown ones, or a column of them for
            each analyte. A dict or a pandas table may list only the standards, by X's labels.
        rank: The number of analytes and interferents. The default is that of `select_rank`, or a
            higher one that halves the residual variance or leaves only noise.
        mode: The mode of the samples.
        mask: True where X was observed.
        entry_weights: As in `cp`.
        **options: Further options of `cp`, such as `constraints`.

    Raises:
        InputError: If no component is proportional to an analyte in the standards.

    Example:
        >>> spectra = np.random.default_rng(0).random((2, 20, 2))
        >>> amounts = [[1, 0], [2, 0], [1.5, 9]]  # Only the unknown holds the interferent.
        >>> X = np.einsum("ir,jr,kr->ijk", amounts, *spectra)
        >>> calibrate(X, [1, 2, np.nan]).predicted.round(6)
        array([1. , 2. , 1.5])
    """
    tensor_input = as_tensor_input(X)
    values = tensor_input.require_dense_values("Calibration")
    layout = tensor_input.layout
    _require_calibration_data(values, layout, options)
    mode = layout.resolve_mode(mode)
    n_samples = layout.shape[mode]
    known, analytes = _validate_concentrations(concentrations, layout, mode)
    data = validate_data(tensor_input, mask, entry_weights)
    is_observed = ~np.isnan(data.layout.mask_unobserved(mode, np.zeros(n_samples)))
    known_by_analyte = np.where(is_observed, np.atleast_2d(known.T), np.nan)
    _require_distinct_standards(known_by_analyte, analytes)
    sample_scales = layout.scales.get(layout.dims[mode], np.ones(n_samples))

    def fit_and_assign(rank: int) -> AnalyteAssignment:
        """Fit CP at `rank` without warnings, and assign a component to each analyte."""
        fit = without_fit_warnings(cp)(
            tensor_input, rank, mask=mask, entry_weights=entry_weights, **options
        )
        return AnalyteAssignment.from_fit(fit, mode, known_by_analyte, sample_scales)

    if rank is None:
        rank_options = {name: options[name] for name in RANK_OPTIONS if name in options}
        choice = select_rank(
            tensor_input, mode=mode, mask=mask, entry_weights=entry_weights, **rank_options
        )
        assignment = add_interferents(
            fit_and_assign(max(choice.rank, len(analytes))), choice.candidates, fit_and_assign, data
        )
    else:
        assignment = fit_and_assign(rank)
    _require_matched_analytes(assignment, analytes)
    fit = assignment.fit
    # Interferents that occur in a fixed ratio often diverge, which does not affect the analytes.
    degenerate_components = set().union(*fit.degenerate_components)
    if not degenerate_components or degenerate_components & set(assignment.components):
        for warning in fit.get_warnings():
            warnings.warn(warning, stacklevel=2)

    standard_errors, detection_limits = np.full((2, *known_by_analyte.shape), np.nan)
    notes = []
    if data.problem.count_residual_dof(fit.rank) > 0:
        noise = ScoreNoise.from_fit(fit, data, mode)
        lines = [
            CalibrationLine(noise, sample_scales[is_observed], component, standards[is_observed])
            for component, standards in zip(assignment.components, known_by_analyte, strict=True)
        ]
        for index, (name, line) in enumerate(zip(analytes, lines, strict=True)):
            uncertainty = estimate_uncertainty(line, lines)
            standard_errors[index, is_observed] = uncertainty.standard_errors
            detection_limits[index, is_observed] = uncertainty.detection_limits
            notes += [f"The error of {name} is infinite {cause}" for cause in uncertainty.causes]

    def to_input_shape(by_analyte: Array) -> Array:
        """Convert an (A, I) array to the shape of `known`, with NaN for unobserved samples."""
        return np.where(is_observed, by_analyte, np.nan).T.reshape(known.shape)

    return Calibration(
        known=known,
        predicted=to_input_shape(assignment.predicted),
        standard_errors=to_input_shape(standard_errors),
        detection_limits=to_input_shape(detection_limits),
        analytes=analytes,
        components=assignment.components,
        fit=fit,
        mode=mode,
        notes=tuple(notes),
    )


def _require_calibration_data(values: Array, layout: Layout, options: Mapping[str, Any]) -> None:
    """Reject data that is complex, centred or of order below 3, and a `noise_covariance` option."""
    if values.ndim < 3 or values.dtype.kind == "c":
        raise InputError(
            "calibrate needs real data, with at least a matrix for each sample, but X has shape "
            f"{values.shape} and dtype {values.dtype}."
        )
    if options.get("noise_covariance"):
        raise InputError(
            "calibrate takes no noise_covariance: it estimates the noise correlation from the "
            "residual."
        )
    if "centred across" in layout.reading:
        raise InputError(
            "X is centred, so its scores are not proportional to concentrations. Pass the "
            "uncentred data."
        )


def _validate_concentrations(
    concentrations: Any, layout: Layout, mode: int
) -> tuple[Array, tuple[str, ...]]:
    """Convert the argument `concentrations` to an array in the order of the I samples of `mode`.

    A mapping, or a pandas or xarray object, is aligned by its labels, unless it has I rows and
    either a default index, or a non-integer index where the samples have no labels.

    Returns:
        An (I,) or (I, A) array with NaN for unknown samples, and the names of the A analytes.
    """
    n_samples = layout.shape[mode]
    mode_name = layout.format_mode_name(mode)
    if isinstance(concentrations, Mapping):
        concentrations = pd.Series(concentrations)
    if hasattr(concentrations, "to_pandas"):
        concentrations = concentrations.to_pandas()
    values = np.array(validate_numeric_array("concentrations", concentrations), float)
    if isinstance(concentrations, pd.Series | pd.DataFrame):
        labels = concentrations.index
        can_match_labels = layout.dims[mode] in layout.coords or labels.dtype.kind in "iu"
        is_positional = len(labels) == n_samples and (
            isinstance(labels, pd.RangeIndex) or not can_match_labels
        )
        if not is_positional:
            sample_indices = find_label_indices(layout.get_coordinates(mode), labels, mode_name)
            if len(sample_indices) != len(labels):
                raise InputError(
                    "concentrations and X must each name a sample only once, but "
                    f"{len(labels)} labels match {len(sample_indices)} samples."
                )
            aligned_values = np.full((n_samples, *values.shape[1:]), np.nan)
            aligned_values[sample_indices] = values
            values = aligned_values
    if values.ndim not in (1, 2) or len(values) != n_samples or not values.size:
        raise InputError(
            f"concentrations must have a row for each of the {n_samples} samples in {mode_name}, "
            f"with NaN for the unknown ones, but has shape {values.shape}."
        )
    is_invalid = np.isinf(values) | (values < 0)
    if is_invalid.any():
        raise InputError(
            "concentrations must be finite and at least 0, or NaN if unknown, but contains "
            f"{values[is_invalid][0]:g}."
        )
    if values.ndim == 1:
        return values, (str(getattr(concentrations, "name", None) or "the analyte"),)
    default_names = [f"analyte {index}" for index in range(values.shape[1])]
    return values, tuple(map(str, getattr(concentrations, "columns", default_names)))


def _require_distinct_standards(concentrations: Array, analytes: tuple[str, ...]) -> None:
    """Raise an `InputError` if an analyte is in no standard, or is proportional to another in all.

    `concentrations` has shape (A, I), with NaN for the samples that are not standards.
    """
    for index, (name, known) in enumerate(zip(analytes, concentrations, strict=True)):
        if not (known > 0).any():
            raise InputError(
                f"No observed standard contains {name}: concentrations must have a value above 0 "
                "for it."
            )
        is_standard = ~np.isnan(known)
        cosines = compute_absolute_cosines(
            np.nan_to_num(concentrations[:, is_standard]), known[is_standard]
        )
        cosines[index] = 0
        if cosines.max() >= MIN_PROPORTIONAL_COSINE:
            raise InputError(
                f"The concentrations of {name} and {analytes[cosines.argmax()]} are proportional "
                "in the standards, so their components cannot be distinguished. Add a standard "
                "with a different ratio."
            )


def _require_matched_analytes(assignment: AnalyteAssignment, analytes: tuple[str, ...]) -> None:
    """Raise an `InputError` unless each analyte's component is proportional to its standards."""
    for name, is_matched in zip(analytes, assignment.is_matched, strict=True):
        if not is_matched:
            raise InputError(
                f"No component of a fit of rank {assignment.fit.rank} is proportional to {name} in "
                "the standards. Check the concentrations and their order, or pass a higher rank=."
            )
