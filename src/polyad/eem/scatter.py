"""Detect and remove Rayleigh and Raman scatter, which is diagonal and so is not trilinear."""

from collections.abc import Iterable, Sequence
from itertools import permutations
from math import ceil
from typing import TYPE_CHECKING, Any

import numpy as np

from polyad.algebra import Array
from polyad.checks import copy_to_host, validate_real
from polyad.eem.axes import (
    EMISSION,
    EXCITATION,
    find_spectral_modes,
    get_processing_steps,
    is_in_wavelength_range,
    record_processing_steps,
    validate_scans,
)
from polyad.errors import InputError
from polyad.models.labeled import LabelledTensor
from polyad.models.layout import Layout, is_labeled

if TYPE_CHECKING:
    import xarray as xr

# The Raman shift of the O–H stretch of water, as a wavenumber in 1/nm (3400 per cm).
WATER_RAMAN_SHIFT = 3.4e-4
# The scatter lines, in the order of `_compute_scatter_wavelengths`.
SCATTER_LINE_NAMES = ("Rayleigh", "second-order Rayleigh", "Raman", "second-order Raman")
# Detection compares a window on a scatter line with one on each side of it. These are the windows'
# half-width and the distance between their centres, in nm.
DETECTION_HALF_WIDTH = 5
DETECTION_OFFSET = 20
# A line has been removed if all entries within this many nm of it are missing.
REMOVED_HALF_WIDTH = 3
# Detection reads at most this many slices along each non-spectral mode, so that it stays cheap.
MAX_DETECTION_SLICES = 8

LineWidths = float | tuple[float, float]
"""The width in nm on both sides of a scatter line, or the widths below and above it."""
HalfWidths = float | tuple[LineWidths, LineWidths]
"""A half-width in nm for both orders of a scatter line, or the widths of each order."""


def remove_scatter(X: Any, *, rayleigh: HalfWidths = 20, raman: HalfWidths = 15) -> "xr.DataArray":
    """Return the scans with NaN along the scatter lines, and with that step in their attributes.

    At an excitation x, Rayleigh scatter is emitted at x and 2x, and the Raman scatter of water at r
    and 2r, where 1/r = 1/x − 0.00034 per nm.

    Args:
        X: Scans, such as the result of `read` or `correct`.
        rayleigh: The half-width to remove around Rayleigh scatter, in nm, or a pair for the first
            and second order. Each of these may itself be a pair: the widths below and above the
            line in emission, as in `((30, 10), 15)`. A half-width of 0 keeps that line.
        raman: The same, for Raman scatter.
    """
    X = validate_scans(X)
    half_widths = _validate_half_widths("rayleigh", rayleigh) + _validate_half_widths(
        "raman", raman
    )
    lines = _compute_scatter_wavelengths(X[EXCITATION].values)
    is_scatter = np.zeros(X.shape[1:], bool)
    removed_lines = []
    for name, centers, (below, above) in zip(SCATTER_LINE_NAMES, lines, half_widths, strict=True):
        if below or above:
            offsets = np.subtract.outer(X[EMISSION].values, centers)
            is_scatter |= (offsets >= -below) & (offsets <= above)
            width_text = f"±{above:g}" if below == above else f"−{below:g} to +{above:g}"
            removed_lines.append(f"{name} {width_text} nm")
    description = f"missing: {', '.join(removed_lines)}" if removed_lines else "left in"
    if previous_description := get_processing_steps(X).get("scatter"):
        description = f"{previous_description}; then {description}"
    masked = X.copy(data=np.where(is_scatter, np.nan, X.values))
    return record_processing_steps(masked, {"scatter": description})


def is_scatter_removed(X: "xr.DataArray") -> bool:
    """Return True if the scans `X` have entries on the scatter lines, and all are missing."""
    lines = np.array(_compute_scatter_wavelengths(X[EXCITATION].values))
    distances = abs(np.subtract.outer(X[EMISSION].values, lines)).min(axis=1)
    line_values = X.values[:, distances <= REMOVED_HALF_WIDTH]
    return bool(line_values.size and np.isnan(line_values).all())


def has_scatter(X: Any) -> bool:
    """Return True if labelled data appears to be fluorescence whose scatter has not been removed.

    That is the case if two modes have wavelengths as coordinates, whatever their names, and the
    intensity has a ridge along one of the scatter lines. Only a few samples are read. The result is
    False for unlabelled or sparse data.
    """
    if not is_labeled(X):
        return False
    tensor = LabelledTensor.of(X)
    if tensor.is_sparse:
        return False
    layout = Layout.from_data(tensor, tensor.shape)
    for spectral_modes in _find_candidate_mode_pairs(layout):
        subsample_index = tuple(
            slice(None, None, 1 if mode in spectral_modes else ceil(size / MAX_DETECTION_SLICES))
            for mode, size in enumerate(tensor.shape)
        )
        magnitudes = abs(np.asarray(copy_to_host(tensor.data[subsample_index])) * 1.0)
        emission, excitation = (layout.get_coordinates(mode) * 1.0 for mode in spectral_modes)
        scans = np.moveaxis(magnitudes, spectral_modes, (0, 1))
        scans = scans.reshape(len(emission), len(excitation), -1)
        lines = _compute_scatter_wavelengths(excitation)
        if any(_has_ridge_along_line(scans, emission, centers) for centers in lines):
            return True
    return False


def _validate_half_widths(parameter_name: str, raw_value: HalfWidths) -> list[list[float]]:
    """Return the non-negative widths below and above the line, for the first and second order."""

    def broadcast_to_pair(value: Any) -> list[Any]:
        """Return the two items of `value`, or `value` twice if it is a scalar."""
        items = np.asarray(value, object)
        if items.ndim == 0:
            return [items.item()] * 2
        if len(items) != 2:
            raise InputError(
                f"{parameter_name} must be one or two half-widths in nm, each a number or a pair "
                f"(below, above), but is {raw_value!r}."
            )
        return list(items)

    return [
        [validate_real(parameter_name, width, 0) for width in broadcast_to_pair(line_widths)]
        for line_widths in broadcast_to_pair(raw_value)
    ]


def _compute_scatter_wavelengths(excitation: Array) -> list[Array]:
    """Return the emission wavelengths of each of `SCATTER_LINE_NAMES`, at `excitation`, in nm."""
    raman = 1 / (1 / excitation - WATER_RAMAN_SHIFT)
    return [excitation, 2 * excitation, raman, 2 * raman]


def _find_candidate_mode_pairs(layout: Layout) -> Iterable[Sequence[int]]:
    """Return the possible (emission mode, excitation mode) pairs of `layout`.

    It is one pair if the names identify both modes, and otherwise every ordered pair of modes whose
    coordinates are wavelengths.
    """
    named_modes = find_spectral_modes(layout)
    if len(named_modes) == 2:
        return [named_modes]
    wavelength_modes = [
        mode
        for mode in range(len(layout.shape))
        if is_in_wavelength_range(layout.get_coordinates(mode))
    ]
    return permutations(wavelength_modes, 2)


def _has_ridge_along_line(scans: Array, emission: Array, centers: Array) -> bool:
    """Return True if the intensity on a line is mostly over twice that on both sides of it.

    The maxima of three windows are compared for each excitation and sample at which all three are
    observed. That must include at least three excitations.

    Args:
        scans: Absolute intensities, of shape (n_emission, n_excitation, n_samples).
        emission: The emission wavelengths, of shape (n_emission,).
        centers: The emission wavelength of the line at each excitation, of shape (n_excitation,).
    """
    distances = np.subtract.outer(emission, centers)[..., None]

    def compute_window_maxima(offset: float) -> Array:
        """Return the maxima of `scans` in the window at `offset` from the line, ignoring NaN."""
        is_in_window = abs(distances - offset) <= DETECTION_HALF_WIDTH
        return np.asarray(np.fmax.reduce(np.where(is_in_window, scans, np.nan)))

    on_line = compute_window_maxima(0)
    below_line = compute_window_maxima(-DETECTION_OFFSET)
    above_line = compute_window_maxima(DETECTION_OFFSET)
    is_observed = ~np.isnan(on_line + below_line + above_line)
    is_peak = on_line > 2 * np.maximum(below_line, above_line)
    return bool(is_observed.any(axis=1).sum() >= 3 and is_peak[is_observed].mean() > 0.5)
