"""Contour plots of components and samples, over excitation and emission."""

from math import ceil
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from polyad.algebra import Array
from polyad.eem.publishing import compute_unscaled_factors, get_fit_eem_modes
from polyad.errors import InputError
from polyad.fitting.cp_fit.result import CPFit
from polyad.fitting.multilinear import solve_raw_scores
from polyad.models.layout import require_matching_layout
from polyad.models.selection import find_label_indices
from polyad.plot.common import MAX_LABEL_LENGTH, escape_label, get_or_create_axes_grid
from polyad.tensors.inputs import as_tensor_input

# The maximum number of components side by side, so that each stays legible on a page.
MAX_GRID_COLUMNS = 4
# The width and height, in inches, of one subplot in each kind of figure.
COMPONENT_SUBPLOT_SIZE = (3.0, 2.8)
SAMPLE_SUBPLOT_SIZE = (3.6, 3.0)
# A colour scale includes negative values only if they exceed this fraction of its maximum.
NEGATIVE_THRESHOLD = 0.1
# A colour scale ends at this percentile of the magnitudes, so that a few spikes of scatter do not
# take up its range.
COLOR_LIMIT_PERCENTILE = 99.5


def compute_subplot_grid(rank: int) -> tuple[int, int]:
    """Return `(n_rows, n_columns)` of the grid that `plot_components` uses for `rank` subplots."""
    n_rows = ceil(rank / MAX_GRID_COLUMNS)
    return n_rows, ceil(rank / n_rows)


def plot_components(fit: CPFit, *, axes: Any = None) -> Array:
    """Draw a contour plot of each component, scaled to a peak of 1.

    Each title gives the excitation and emission wavelengths of the peak.

    Args:
        fit: A CP fit of fluorescence scans.
        axes: Matplotlib axes, at least one for each component. By default a figure is created.

    Returns:
        The axes that were drawn on, of shape (rank,).
    """
    _, (emission, emission_factor), (excitation, excitation_factor) = compute_unscaled_factors(fit)
    if axes is None:
        n_rows, n_columns = compute_subplot_grid(fit.rank)
    else:
        n_rows, n_columns = 1, max(int(np.size(axes)), fit.rank)
    grid = get_or_create_axes_grid(axes, n_rows, n_columns, COMPONENT_SUBPLOT_SIZE).ravel()
    component_matrices = np.einsum("jr,kr->rjk", emission_factor, excitation_factor)
    is_signed = np.nanmin(component_matrices) < -NEGATIVE_THRESHOLD
    levels = np.linspace(-1, 1, 21) if is_signed else np.linspace(0, 1, 11)
    for component, (ax, matrix) in enumerate(zip(grid, component_matrices, strict=False)):
        peak_excitation = excitation[np.nanargmax(excitation_factor[:, component])]
        peak_emission = emission[np.nanargmax(emission_factor[:, component])]
        title = f"Component {component}: {peak_excitation:.0f} / {peak_emission:.0f} nm"
        contours = _draw_contours(ax, emission, excitation, matrix, levels, title)
    for ax in grid[fit.rank :]:
        ax.set_axis_off()
    grid[0].figure.colorbar(contours, ax=list(grid), label="relative intensity", aspect=20 * n_rows)
    return grid[: fit.rank]


def plot_sample(fit: CPFit, X: Any, sample: Any, *, axes: Any = None) -> Array:
    """Draw contour plots of one sample's data, model and residual. Missing entries are grey.

    The model uses the fit's spectra, with scores fitted to this sample. The data and the model
    share one colour scale.

    Args:
        fit: A CP fit of fluorescence scans.
        X: The data that was fitted, or other samples at the same wavelengths.
        sample: The sample's label, or its index if the samples have no labels.
        axes: Three Matplotlib axes. By default a figure is created.

    Returns:
        The three axes.
    """
    _, emission_mode, excitation_mode = get_fit_eem_modes(fit)
    label, data, model = _compute_sample_matrices(fit, X, sample)
    residual = data - model

    intensity_limit = _compute_color_limit(model)
    is_signed = np.nanmin(model) < -NEGATIVE_THRESHOLD * intensity_limit
    min_intensity = -intensity_limit if is_signed else 0
    intensity_levels = MaxNLocator(12).tick_values(min_intensity, intensity_limit)
    residual_limit = _compute_color_limit(residual)
    residual_ticks = np.array(
        MaxNLocator(12, symmetric=True).tick_values(-residual_limit, residual_limit)
    )
    # The levels lie between the ticks, so that the band around zero is white.
    residual_levels = (residual_ticks[1:] + residual_ticks[:-1]) / 2

    axes_row = get_or_create_axes_grid(axes, 1, 3, SAMPLE_SUBPLOT_SIZE)[0]
    emission = fit.layout.get_coordinates(emission_mode)
    excitation = fit.layout.get_coordinates(excitation_mode)
    data_ax, model_ax, residual_ax = axes_row[:3]
    title = f"Sample {escape_label(label, MAX_LABEL_LENGTH)}"
    _draw_contours(data_ax, emission, excitation, data, intensity_levels, title)
    contours = _draw_contours(model_ax, emission, excitation, model, intensity_levels, "Model")
    data_ax.figure.colorbar(contours, ax=model_ax)
    contours = _draw_contours(
        residual_ax, emission, excitation, residual, residual_levels, "Residual"
    )
    data_ax.figure.colorbar(contours, ax=residual_ax, ticks=residual_ticks[1:-1])
    return np.asarray(axes_row)


def _compute_sample_matrices(fit: CPFit, X: Any, sample: Any) -> tuple[Any, Array, Array]:
    """Select the scan of `sample` from `X`, and fit its scores with the spectra of `fit`.

    Returns:
        The sample's label, its data and its model. Both matrices have shape
        (n_emission, n_excitation), and are NaN where the data is missing.

    Raises:
        InputError: If `sample` does not select exactly one sample with observed entries.
    """
    sample_mode, emission_mode, excitation_mode = get_fit_eem_modes(fit)
    tensor_input = as_tensor_input(X, align_to=fit.layout, sample_mode=sample_mode)
    values = tensor_input.require_dense_values("Plotting a sample")
    layout = tensor_input.layout
    require_matching_layout(fit.layout, layout, skip_mode=sample_mode)

    labels = layout.get_coordinates(sample_mode)
    indices = find_label_indices(labels, sample, layout.format_mode_name(sample_mode))
    if len(indices) != 1:
        raise InputError(f"sample must select one sample, but {sample!r} selects {len(indices)}.")
    scan = np.ma.filled(values.take(indices, sample_mode).astype(float), np.nan)
    data = scan.transpose(sample_mode, emission_mode, excitation_mode)[0]
    if np.isnan(data).all():
        raise InputError(f"sample must have observed entries, but all of {sample!r} is missing.")

    emission_factor, excitation_factor = (
        fit.layout.mask_unobserved(mode, fit.model.factors[mode])
        for mode in (emission_mode, excitation_mode)
    )
    scores = solve_raw_scores(fit, scan, sample_mode)
    model = np.where(np.isnan(data), np.nan, (emission_factor * scores) @ excitation_factor.T)
    return labels[indices[0]], data, model


def _compute_color_limit(values: Array) -> float:
    """Return the `COLOR_LIMIT_PERCENTILE` of `abs(values)`, ignoring NaN, or 1 if that is 0."""
    return float(np.nanpercentile(abs(values), COLOR_LIMIT_PERCENTILE)) or 1


def _draw_contours(
    ax: Axes, emission: Array, excitation: Array, values: Array, levels: Any, title: str
) -> Any:
    """Draw filled contours of `values`, of shape (n_emission, n_excitation), and return them.

    Values are clipped to the range of `levels`. The colour map is diverging if the lowest level is
    negative. `emission` and `excitation` are the wavelengths, in any order.
    """
    emission_order = np.argsort(emission)
    excitation_order = np.argsort(excitation)
    # `contourf` does not fill values that equal the first level, or exceed the last.
    margin = 1e-6 * (levels[1] - levels[0])
    sorted_values = values[np.ix_(emission_order, excitation_order)]
    clipped_values = np.clip(sorted_values, levels[0] + margin, levels[-1] - margin)
    surface = excitation[excitation_order], emission[emission_order], clipped_values
    contours = ax.contourf(*surface, levels, cmap="RdBu_r" if levels[0] < 0 else "viridis")
    if levels[0] >= 0:
        ax.contour(*surface, levels[1:-1], colors="white", linewidths=0.3, alpha=0.5)
    ax.set(xlabel="excitation (nm)", ylabel="emission (nm)", facecolor="0.85")
    ax.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    ax.set_title(title, fontsize="medium")
    return contours
