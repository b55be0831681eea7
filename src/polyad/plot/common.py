"""Utilities for all plots: creation and decoration of axes, error bands and labels."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from polyad.algebra import Array
from polyad.checks import validate_numeric_array
from polyad.errors import InputError
from polyad.models.layout import Layout
from polyad.summary import escape_unprintable

# Tick, point and legend labels are truncated to this many characters, to leave room for the plot.
MAX_LABEL_LENGTH = 24


def get_or_create_axes(ax: Axes | None) -> Axes:
    """Return `ax`, or the axes of a new 6×4 inch figure if it is None."""
    grid = get_or_create_axes_grid(ax, n_rows=1, n_columns=1, size=(6, 4))
    return grid.item()  # type: ignore[no-any-return]


def get_or_create_axes_grid(
    axes: Any, n_rows: int, n_columns: int, size: tuple[float, float]
) -> Array:
    """Return `axes` as an object array of shape (n_rows, n_columns).

    If `axes` is None, a figure is created with `size`, (width, height) in inches, for each panel.

    Raises:
        InputError: If `axes` has another number of elements.
    """
    if axes is None:
        from matplotlib import pyplot  # noqa: PLC0415 (it starts a GUI back end)

        panel_width, panel_height = size
        figure_size = (panel_width * n_columns, panel_height * n_rows)
        _, axes = pyplot.subplots(n_rows, n_columns, figsize=figure_size, layout="constrained")
    if np.size(axes) != n_rows * n_columns:
        raise InputError(f"axes must hold {n_rows * n_columns} axes, but holds {np.size(axes)}.")
    return np.reshape(np.asarray(axes, object), (n_rows, n_columns))


def get_interval_limits(bands: Any, layout: Layout, mode: int, rank: int) -> Array | None:
    """Return `bands.lower[mode]` and `bands.upper[mode]` as one array of shape (2, Iₙ, rank).

    Infinite limits become ±1, and unobserved slices NaN. Returns None if `bands` is None.

    Raises:
        InputError: If a limit does not have the shape of the mode's factor.
    """
    if bands is None:
        return None
    limits = [validate_numeric_array("bands", side[mode]) for side in (bands.lower, bands.upper)]
    factor_shape = (layout.shape[mode], rank)
    for limit in limits:
        if limit.shape != factor_shape:
            raise InputError(
                f"bands must have the shape {factor_shape} of the factor of "
                f"{layout.format_mode_name(mode)}, but has shape {limit.shape}."
            )
    # The entries of a unit column lie within ±1, so an infinite band is drawn to those values.
    finite_limits = [
        np.nan_to_num(limit * 1.0, nan=np.nan, posinf=1, neginf=-1) for limit in limits
    ]
    return np.array([layout.mask_unobserved(mode, limit) for limit in finite_limits])


def get_model_layout(model: Any, shape: tuple[int, ...]) -> Layout:
    """Return the `layout` of a fit, or default names and coordinates for a model of `shape`."""
    return getattr(model, "layout", None) or Layout.from_data(None, shape)


def decorate_axes(
    ax: Axes, xlabel: str, ylabel: str, *, has_integer_ticks: bool, has_legend: bool = True
) -> Axes:
    """Add axis labels, a grid and optionally a legend and integer x ticks, and return `ax`."""
    if has_integer_ticks:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.set(xlabel=xlabel, ylabel=ylabel)
    ax.grid(alpha=0.3)
    if has_legend:
        ax.legend(fontsize="small")
    return ax


def escape_label(label: object, limit: int = 60) -> str:
    """Return `label` as text that Matplotlib draws literally, truncated to `limit` characters.

    Unprintable characters are escaped, and so is "$", which would start mathtext.
    """
    text = escape_unprintable(label)
    if len(text) > limit:
        text = f"{text[: limit - 1]}…"
    return text.replace("$", r"\$")
