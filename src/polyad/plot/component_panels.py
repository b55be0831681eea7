"""`component_rows`: a grid of loadings with a row per component and a column per mode."""

from collections.abc import Mapping
from math import ceil
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize, to_rgba
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from polyad import checks
from polyad.algebra import Array
from polyad.errors import InputError
from polyad.models.cp import as_cp_model
from polyad.models.layout import Layout
from polyad.plot.common import (
    MAX_LABEL_LENGTH,
    escape_label,
    get_interval_limits,
    get_model_layout,
    get_or_create_axes_grid,
)

LOADING_COLOR = "#1f4e79"
# A lighter shade for bars, so that error bars in LOADING_COLOR are visible on them.
BAR_COLOR_WITH_INTERVALS = "#8fb3d4"
# The grey of samples that have no value in `color_by`.
MISSING_VALUE_COLOR = "0.75"
# The loadings of split halves: thin and translucent, over those of the model.
HALF_STYLE: dict[str, Any] = {
    "color": "#e8833a",
    "lw": 0.5,
    "markersize": 1.8,
    "alpha": 0.5,
    "zorder": 4,
}
# The size of each panel, in inches.
PANEL_WIDTH = 3.4
PANEL_HEIGHT = 1.15
# Beyond these counts, bars become points and tick labels are thinned out, to remain legible.
MAX_BARS = 100
MAX_TEXT_TICKS = 24
MAX_NUMERIC_TICKS = 6
# The halves of a longer mode are rasterized, which keeps vector files small.
MAX_VECTOR_POINTS = 300
# The number of colours in the "tab20" palette.
MAX_GROUPS = 20
# Integers with more distinct values than this are measurements, and not codes of groups.
MAX_INTEGER_GROUPS = 10
# Loadings are smooth if their roughness is below the first value, or is below the second and
# their differences are smooth too. A random order has a roughness of 1.
SMOOTH_ROUGHNESS = 0.05
MAX_ORDERED_ROUGHNESS = 0.25


def component_rows(
    model: Any,
    *,
    ordered: Any = None,
    color_by: Any = None,
    mode: int | str | None = None,
    bands: Any = None,
    halves: Any = None,
    modes: Any = None,
    max_components: int = 12,
    axes: Any = None,
) -> Array:
    """Plot the loadings of a CP model, with a row per component and a column per mode.

    An ordered mode is drawn as a line. Any other is drawn as bars or, if it is long or coloured,
    as points.

    Args:
        model: A CP fit or model. Complex factors show their magnitude.
        ordered: The mode or modes whose order is meaningful. By default they are those with dates
            or measured coordinates, and those with integer coordinates and smooth loadings.
        color_by: A value for each sample, such as a column of metadata. A Series or a dict is
            aligned by label. Text, and integers with at most ten distinct values, get a colour for
            each group. Other numbers get a continuous colour scale.
        mode: The mode of those samples. By default it is the only one that `color_by` matches.
        bands: An object with `lower[n]` and `upper[n]`, shaped as factor n, such as `bootstrap`
            returns. They are drawn as bands or error bars, unless the model is complex.
        halves: The result of `replicate`. The halves' loadings are drawn over the model's.
        modes: The mode or modes to draw. By default, all.
        max_components: The maximum number of components to draw.
        axes: A grid with a row for each component drawn and a column for each mode.

    Returns:
        The grid of axes.
    """
    cp_model = as_cp_model("model", model)
    layout = get_model_layout(model, cp_model.shape)
    n_rows = min(cp_model.rank, checks.validate_integer("max_components", max_components))
    is_complex = cp_model.dtype.kind == "c"
    factors = [
        layout.mask_unobserved(n, abs(factor) if is_complex else factor)
        for n, factor in enumerate(cp_model.factors)
    ]
    all_modes = list(range(len(factors)))
    sample_mode = color_values = None
    if color_by is not None:
        sample_mode, color_values = _align_color_values(color_by, layout, mode)
    if ordered is None:
        ordered_modes = [
            n for n in all_modes if n != sample_mode and _is_ordered(layout, n, factors[n])
        ]
    else:
        ordered_modes = _resolve_modes(layout, ordered)
    drawn_modes = all_modes if modes is None else _resolve_modes(layout, modes)
    if is_complex:
        bands = None
    interval_limits = [get_interval_limits(bands, layout, n, cp_model.rank) for n in all_modes]

    # The extra height holds the title and the tick labels, which all rows share.
    panel_size = (PANEL_WIDTH, PANEL_HEIGHT + 0.8 / n_rows)
    grid = get_or_create_axes_grid(axes, n_rows, len(drawn_modes), panel_size)
    sample_colors = None if color_values is None else _assign_colors(color_values, grid)
    for n, column_axes in zip(drawn_modes, grid.T, strict=True):
        half_loadings = halves.loadings.get(n) if halves else None
        if half_loadings is not None and is_complex:
            half_loadings = abs(half_loadings)
        _draw_mode_column(
            column_axes,
            layout.get_coordinates(n),
            factors[n],
            interval_limits[n],
            half_loadings,
            colors=sample_colors if n == sample_mode else None,
            is_ordered=n in ordered_modes,
        )
        column_axes[-1].set_xlabel(escape_label(layout.dims[n].replace(f"mode_{n}", f"mode {n}")))
    _label_component_rows(grid)
    return grid


def _draw_mode_column(
    column_axes: Array,
    coordinates: Array,
    factor: Array,
    interval_limits: Array | None,
    half_loadings: Array | None,
    *,
    colors: Array | None,
    is_ordered: bool,
) -> None:
    """Draw column r of one mode's `factor` on `column_axes[r]`, for each of those axes.

    Args:
        column_axes: The axes, from top to bottom. Only the last has x tick labels.
        coordinates: The labels of the mode's slices, with shape (I,).
        factor: The real loadings, with shape (I, R).
        interval_limits: Their lower and upper limits, with shape (2, I, R), or None.
        half_loadings: The loadings of split halves, with shape (n_halves, I, R), or None.
        colors: An RGBA colour for each slice, with shape (I, 4), or None.
        is_ordered: Whether to connect the loadings by lines.
    """
    for r, ax in enumerate(column_axes):
        positions = _set_slice_ticks(ax, coordinates, is_ordered=is_ordered)
        band = None if interval_limits is None else interval_limits[..., r]
        _draw_loadings(ax, positions, factor[:, r], band, colors, is_ordered=is_ordered)
        if half_loadings is not None:
            order = np.argsort(positions)
            ax.plot(
                positions[order],
                half_loadings[..., r].T[order],
                "-" if is_ordered else ".",
                rasterized=len(positions) > MAX_VECTOR_POINTS,
                **HALF_STYLE,
            )
        ax.tick_params(labelbottom=r == len(column_axes) - 1, labelsize="small")


def _label_component_rows(grid: Array) -> None:
    """Write each component's index to the left of its row of `grid`, under one heading."""
    for r, ax in enumerate(grid[:, 0]):
        ax.set_ylabel(f"{r}", rotation=0, labelpad=12, va="center", fontweight="bold")
    grid[0, 0].set_title("component", loc="left", x=-0.12, fontsize="small")
    grid[0, 0].figure.align_ylabels(grid[:, 0])


def _resolve_modes(layout: Layout, modes: Any) -> list[int]:
    """Convert one mode's number or name, or a sequence of them, to a list of mode numbers."""
    if np.isscalar(modes):
        modes = [modes]
    return [layout.resolve_mode(mode) for mode in modes]


def _is_ordered(layout: Layout, mode: int, factor: Array) -> bool:
    """Return True if the order of the slices of `mode` appears to be meaningful.

    Dates and times are ordered, and so are fractional coordinates and evenly spaced ones with a
    step above 1. Text is not, nor are numbers in a mode named "sample". Other integers may be
    identifiers, and count as ordered only if the (I, R) loadings `factor` are smooth along them.
    """
    coordinates = layout.get_coordinates(mode)
    if coordinates.dtype.kind not in "iuf" or layout.dims[mode] == "sample":
        return coordinates.dtype.kind in "Mm"
    steps = np.diff(np.sort(coordinates))
    is_fractional = (coordinates % 1).any()
    is_regular_grid = len(steps) > 1 and steps[0] > 1 and np.ptp(steps) == 0
    if is_fractional or is_regular_grid:
        return True
    loadings = factor[np.argsort(coordinates)]
    loadings = loadings[~np.isnan(loadings[:, 0])]
    if len(loadings) < 4:
        return False
    roughness = _compute_roughness(loadings)
    # The second limit is 2.5 standard deviations below the roughness of a random order.
    if roughness > min(MAX_ORDERED_ROUGHNESS, 1 - 2.5 / np.sqrt(len(loadings))):
        return False
    # Samples that are sorted by group have low roughness too, but their differences do not.
    return roughness < SMOOTH_ROUGHNESS or _compute_roughness(np.diff(loadings, axis=0)) < 1


def _compute_roughness(columns: Array) -> float:
    """Return the median over the columns of an (n, R) array of half von Neumann's ratio.

    That is the mean squared successive difference over twice the variance, or 0 for a constant
    column. In a random order its mean is 1, and its standard deviation is about 1/√n.
    """
    mean_squared_steps = (np.diff(columns, axis=0) ** 2).mean(axis=0)
    expected_squared_steps = 2 * columns.var(axis=0)
    ratios = np.divide(
        mean_squared_steps,
        expected_squared_steps,
        out=np.zeros(len(mean_squared_steps)),
        where=expected_squared_steps > 0,
    )
    return float(np.median(ratios))


def _align_color_values(
    color_by: Any, layout: Layout, mode: int | str | None
) -> tuple[int, "pd.Series[Any]"]:
    """Return the mode that `color_by` describes, and its values in the order of that mode.

    Labelled values match a labelled mode with which they share a label. Otherwise the lengths
    must be equal. Only `mode` is considered, unless it is None.

    Raises:
        InputError: If `color_by` is not one-dimensional, or does not match exactly one mode.
    """
    if hasattr(color_by, "to_pandas"):
        color_by = color_by.to_pandas()
    if np.ndim(color_by) != 1 and not isinstance(color_by, Mapping):
        raise InputError(
            "color_by must have one value for each sample, such as metadata['site'], "
            f"but has shape {np.shape(color_by)}."
        )
    values = pd.Series(color_by)
    has_labels = not isinstance(values.index, pd.RangeIndex)
    value_labels = values.index.astype(str)
    candidate_modes = range(len(layout.shape)) if mode is None else [layout.resolve_mode(mode)]
    values_by_mode = {}
    for n in candidate_modes:
        mode_labels = pd.Index(layout.get_coordinates(n)).astype(str)
        if has_labels and layout.dims[n] in layout.coords:
            if value_labels.is_unique and mode_labels.isin(value_labels).any():
                values_by_mode[n] = values.set_axis(value_labels).reindex(mode_labels)
        elif len(values) == layout.shape[n]:
            if set(value_labels) == set(mode_labels):
                values_by_mode[n] = values.set_axis(value_labels).reindex(mode_labels)
            else:
                values_by_mode[n] = values
    if len(values_by_mode) != 1:
        raise InputError(
            f"color_by must match one mode of shape {layout.shape}, but its {len(values)} values "
            f"match {len(values_by_mode) or 'none'}. Pass one value for each sample, and name "
            "their mode with mode=."
        )
    return values_by_mode.popitem()


def _assign_colors(values: "pd.Series[Any]", grid: Array) -> Array:
    """Return the RGBA colours (n_samples, 4) of `values`, and add their key to `grid`'s figure.

    The key is a colour bar for measurements, and a legend for groups. Missing values are grey.

    Raises:
        InputError: If there are more than `MAX_GROUPS` groups.
    """
    figure = grid[0, 0].figure
    title = escape_label("" if values.name is None else values.name, MAX_LABEL_LENGTH)
    codes, groups = pd.factorize(values, sort=True)
    is_numeric = values.dtype.kind in "iuf"
    if is_numeric and (len(groups) > MAX_INTEGER_GROUPS or (values.dropna() % 1).any()):
        color_scale = ScalarMappable(Normalize(values.min(), values.max()), "viridis")
        shrink = min(1, 3 / len(grid))  # The bar is at most three rows high.
        figure.colorbar(color_scale, ax=list(grid.flat), label=title, aspect=30, shrink=shrink)
        palette = color_scale.to_rgba(np.asarray(groups, float))
    elif len(groups) > MAX_GROUPS:
        raise InputError(
            f"color_by must have at most {MAX_GROUPS} groups, so that their colours can be "
            f"distinguished, but has {len(groups)}."
        )
    else:
        # "tab20" alternates dark and light shades. The dark ones are used first.
        color_indices = np.r_[0:MAX_GROUPS:2, 1:MAX_GROUPS:2]
        palette = colormaps["tab20"](color_indices[: len(groups)])
        handles = [Line2D([], [], marker="o", linestyle="", color=color) for color in palette]
        labels = [
            escape_label(f"{group:g}" if isinstance(group, float) else group, MAX_LABEL_LENGTH)
            for group in groups
        ]
        location = "outside right upper" if figure.get_constrained_layout() else "upper right"
        figure.legend(handles, labels, title=title, loc=location, frameon=False)
    # Missing values have the code -1, which selects the last row.
    return np.vstack([palette, to_rgba(MISSING_VALUE_COLOR)])[codes]


def _set_slice_ticks(ax: Axes, coordinates: Array, *, is_ordered: bool) -> Array:
    """Set the x ticks of `ax` for a mode's `coordinates`, and return the x position of each slice.

    Ordered dates and numbers, and consecutive numbers, are their own positions. Any others become
    the tick labels of the positions 0, 1, 2, ….
    """
    if coordinates.dtype.kind == "M" and is_ordered:
        locator = AutoDateLocator(maxticks=7)  # type: ignore[no-untyped-call]
        formatter = ConciseDateFormatter(locator, show_offset=False)  # type: ignore[no-untyped-call]
        ax.xaxis.set_major_locator(locator)
        ax.xaxis.set_major_formatter(formatter)
        return coordinates
    is_numeric = coordinates.dtype.kind in "iuf"
    if is_numeric and (is_ordered or (np.diff(coordinates) == 1).all()):
        is_integer = not (coordinates % 1).any()
        ax.xaxis.set_major_locator(MaxNLocator(nbins=5, steps=[1, 2, 5, 10], integer=is_integer))
        return coordinates
    max_ticks = MAX_NUMERIC_TICKS if is_numeric else MAX_TEXT_TICKS
    ticks = np.arange(0, len(coordinates), ceil(len(coordinates) / max_ticks))
    labels = [escape_label(label, 16) for label in pd.Index(coordinates[ticks]).astype(str)]
    would_overlap = len(labels) * max(map(len, labels)) > 32
    ax.set_xticks(ticks, labels, rotation=90 if would_overlap else 0)
    return np.arange(len(coordinates))


def _draw_loadings(
    ax: Axes,
    positions: Array,
    loadings: Array,
    band: Array | None,
    colors: Array | None,
    *,
    is_ordered: bool,
) -> None:
    """Draw one column of a factor as a line if `is_ordered`, and otherwise as bars or points.

    Args:
        ax: The axes to draw on.
        positions: The x position of each slice, with shape (I,).
        loadings: The values, with shape (I,), and NaN in unobserved slices.
        band: The lower and upper limits, with shape (2, I), or None.
        colors: An RGBA colour for each slice, with shape (I, 4), to draw coloured points, or None.
        is_ordered: Whether to draw a line with a shaded band, rather than error bars.
    """
    ax.axhline(0, color="0.6", linewidth=0.6, zorder=0)
    marker_area = float(np.clip(1500 / len(loadings), 3, 16))
    order = np.argsort(positions)
    point_colors = LOADING_COLOR if colors is None else colors
    if is_ordered:
        # Without markers, a slice between two unobserved ones would be invisible.
        has_markers = len(loadings) <= 12 or np.isnan(loadings).any()
        ax.plot(
            positions[order],
            loadings[order],
            color=LOADING_COLOR,
            linewidth=1.8,
            marker="o" if has_markers else "",
            markersize=marker_area**0.5,
        )
    if colors is not None or (not is_ordered and len(loadings) > MAX_BARS):
        ax.scatter(positions, loadings, s=marker_area, c=point_colors, linewidths=0, zorder=3)
    elif not is_ordered:
        bar_color = LOADING_COLOR if band is None else BAR_COLOR_WITH_INTERVALS
        ax.bar(positions, loadings, width=0.8, color=bar_color, linewidth=0)
    if band is not None:
        lower, upper = band
        if is_ordered:
            ax.fill_between(
                positions[order],
                lower[order],
                upper[order],
                color=LOADING_COLOR,
                alpha=0.25,
                linewidth=0,
            )
        else:
            ax.vlines(positions, lower, upper, color=point_colors, linewidth=marker_area / 20)
    ax.margins(x=0.02, y=0.08)
    ax.yaxis.set_major_locator(MaxNLocator(nbins=3, steps=[1, 2, 5, 10]))
    ax.spines[["top", "right"]].set_visible(False)
