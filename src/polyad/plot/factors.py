"""Plots of the factors of a CP or Tucker model, and of the centroids of a clustering."""

from math import ceil
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from polyad import checks
from polyad.algebra import Array, unfold_tensor
from polyad.clustering.result import Clustering
from polyad.models.cp import as_cp_model
from polyad.models.layout import Layout
from polyad.models.tucker import as_tucker_model
from polyad.plot.common import (
    MAX_LABEL_LENGTH,
    escape_label,
    get_interval_limits,
    get_model_layout,
    get_or_create_axes,
    get_or_create_axes_grid,
)

# The values of the argument `part`, with the function that makes a complex factor real.
COMPLEX_PARTS: dict[str, Any] = {"magnitude": np.abs, "phase": np.angle}
# The most text labels on an axis, and the most centroids in a new figure, that stay legible.
MAX_TICKS = 30
MAX_CENTROIDS = 100
# The colour of NaN in a centroid, which differs from every grey.
MISSING_PIXEL_COLOR = "#f3d9c8"
# A more elongated image is stretched to fill its axes.
MAX_IMAGE_ASPECT_RATIO = 3


def _get_factors_and_layout(model: Any) -> tuple[tuple[Array, ...], Layout]:
    """Return the (Iₙ, Rₙ) factors of a Tucker or CP fit or model, and the labels of its modes."""
    validated_model = as_tucker_model(model) or as_cp_model("model", model)
    return validated_model.factors, get_model_layout(model, validated_model.shape)


def factor(
    model: Any,
    mode: int | str = 0,
    *,
    part: str = "magnitude",
    bands: Any = None,
    max_components: int = 10,
    ax: Axes | None = None,
) -> Axes:
    """Plot the first columns of one mode's factor against its coordinates, one line for each.

    Unobserved slices are gaps.

    Args:
        model: A CP or Tucker fit or model.
        mode: The mode's number or name.
        part: For a complex factor, "magnitude" or "phase".
        bands: The result of `bootstrap`, whose intervals are drawn around real factors.
        max_components: The maximum number of components to draw.
        ax: The axes to draw on.
    """
    factors, layout = _get_factors_and_layout(model)
    mode = layout.resolve_mode(mode)
    ax = get_or_create_axes(ax)
    max_components = checks.validate_integer("max_components", max_components)
    loadings = layout.mask_unobserved(mode, factors[mode][:, :max_components])
    is_complex = loadings.dtype.kind == "c"
    is_phase = is_complex and part == "phase"
    ylabel = "loading"
    if is_complex:
        loadings = COMPLEX_PARTS[checks.validate_choice("part", part, COMPLEX_PARTS)](loadings)
        ylabel = "phase (rad)" if is_phase else part

    positions, is_ordered = set_coordinate_ticks(ax, layout.get_coordinates(mode))
    order = np.argsort(positions, kind="stable")
    style: dict[str, Any] = {"linewidth": 1.4 if is_ordered else 0.5}
    if len(loadings) <= 60 or mode in layout.unobserved or is_phase:
        style |= {"marker": "o", "markersize": 4 if len(loadings) <= 30 else 2}
    if is_phase:
        style["linestyle"] = "none"  # A line would jump wherever the phase wraps.
    lines = ax.plot(positions[order], loadings[order], **style)

    rank = factors[mode].shape[1]
    interval_limits = None if is_complex else get_interval_limits(bands, layout, mode, rank)
    if interval_limits is not None:
        for r, line in enumerate(lines):
            lower, upper = interval_limits[:, order, r]
            ax.fill_between(
                positions[order], lower, upper, color=line.get_color(), alpha=0.25, linewidth=0
            )
    ax.set(xlabel=escape_label(layout.dims[mode]), ylabel=ylabel)
    ax.grid(alpha=0.3)
    _add_component_legend(ax, lines)
    return ax


def _add_component_legend(ax: Axes, lines: list[Line2D]) -> None:
    """Add a compact legend above `ax` that labels each of `lines` with its index."""
    ax.legend(
        lines,
        [str(index) for index in range(len(lines))],
        ncols=10,
        fontsize="small",
        frameon=False,
        loc="lower left",
        bbox_to_anchor=(0, 1),
        borderaxespad=0,
        handlelength=1,
        handletextpad=0.3,
        columnspacing=0.8,
    )


def set_coordinate_ticks(ax: Axes, coordinates: Array) -> tuple[Array, bool]:
    """Set the x ticks of `ax` for a mode's `coordinates`, of shape (I,).

    Returns:
        The x position of each slice, and whether the coordinates are numbers or dates. Those are
        their own positions. Any others become the tick labels of the positions 0, 1, 2, ….
    """
    if coordinates.dtype.kind in "iuf":
        is_integer = coordinates.dtype.kind != "f"
        ax.xaxis.set_major_locator(MaxNLocator(nbins=7, steps=[1, 2, 5, 10], integer=is_integer))
        return coordinates, True
    if coordinates.dtype.kind == "M":
        locator = AutoDateLocator()  # type: ignore[no-untyped-call]
        ax.xaxis.set_major_locator(locator)
        ax.xaxis.set_major_formatter(ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
        return coordinates, True
    ticks = np.arange(0, len(coordinates), ceil(len(coordinates) / MAX_TICKS))
    labels = [escape_label(coordinates[tick], MAX_LABEL_LENGTH) for tick in ticks]
    would_overlap = len(labels) * max(map(len, labels)) > 40
    ax.set_xticks(ticks, labels, rotation=90 if would_overlap else 0, fontsize="small")
    return np.arange(len(coordinates)), False


def components(
    model: Any, *, bands: Any = None, max_components: int = 10, axes: Any = None
) -> Array:
    """Plot the factor of every mode side by side, with a line for each of its first columns.

    Args:
        model: A CP or Tucker fit or model.
        bands: The result of `bootstrap`, whose intervals are drawn around real factors.
        max_components: The maximum number of components to draw.
        axes: One axes for each mode, or two if the model is complex.

    Returns:
        The axes, with shape (ndim,). For a complex model the shape is (2, ndim): magnitudes, and
        then phases.
    """
    factors, _ = _get_factors_and_layout(model)
    is_complex = factors[0].dtype.kind == "c"
    parts = list(COMPLEX_PARTS) if is_complex else ["magnitude"]
    grid = get_or_create_axes_grid(axes, len(parts), len(factors), size=(4, 3.2))
    for (row, mode), ax in np.ndenumerate(grid):
        factor(model, mode, part=parts[row], bands=bands, max_components=max_components, ax=ax)
    return grid if is_complex else grid[0]


def compute_centroid_grid_shape(clustering: Clustering) -> tuple[int, int]:
    """Return (n_rows, n_columns) of the axes that `centroids` creates: rows of five, or square."""
    n_images = min(clustering.n_clusters, MAX_CENTROIDS)
    n_columns = min(n_images, max(5, ceil(n_images**0.5)))
    return ceil(n_images / n_columns), n_columns


def centroids(clustering: Clustering, *, axes: Any = None) -> Array:
    """Plot the centroids of a clustering as images on one intensity scale, one on each axes.

    Complex centroids show their magnitude. A centroid of shape (height, width, 3) is an RGB
    image, and in any other the further modes are laid side by side.

    Args:
        clustering: The result of `cluster`.
        axes: The axes to draw on, whose number limits that of the centroids. By default a grid is
            created for the first hundred.

    Returns:
        The axes, as a one-dimensional array.
    """
    if axes is None:
        n_rows, n_columns = compute_centroid_grid_shape(clustering)
    else:
        n_rows, n_columns = 1, int(np.size(axes))
    flat_axes = get_or_create_axes_grid(axes, n_rows, n_columns, size=(1.6, 1.8)).ravel()
    images = np.moveaxis(clustering.host_centroids, clustering.mode, 0)
    if images.dtype.kind == "c":
        images = abs(images)
    min_value = np.nanmin(images)
    value_range = np.nanmax(images) - min_value
    images = (images - min_value) / (value_range or 1)
    cluster_sizes = np.bincount(clustering.host_labels[clustering.host_labels >= 0])
    colormap = colormaps["gray"].with_extremes(bad=MISSING_PIXEL_COLOR)
    for ax in flat_axes:
        ax.set_axis_off()
    for index, (ax, image) in enumerate(zip(flat_axes, images, strict=False)):
        is_rgb = image.ndim == 3 and image.shape[2] == 3
        pixels = image if is_rgb else unfold_tensor(np.atleast_2d(image).T, -1)
        is_elongated = max(pixels.shape[:2]) > MAX_IMAGE_ASPECT_RATIO * min(pixels.shape[:2])
        ax.imshow(pixels, cmap=colormap, vmin=0, vmax=1, aspect="auto" if is_elongated else "equal")
        ax.set_title(f"{index} (n={cluster_sizes[index]})", fontsize="small")
    return flat_axes
