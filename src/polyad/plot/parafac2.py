"""The plot of the scores, profiles and loadings of a PARAFAC2 fit."""

from math import ceil
from typing import Any

import numpy as np
from matplotlib import colormaps

from polyad.algebra import Array
from polyad.errors import InputError
from polyad.fitting.parafac2.result import Parafac2Fit
from polyad.plot.common import escape_label, get_interval_limits, get_or_create_axes_grid
from polyad.plot.factors import set_coordinate_ticks
from polyad.problems.parafac2 import LOADINGS_MODE, SCORES_MODE

# The most profiles to draw in one panel. More would hide each other.
MAX_PROFILES = 100


def shifting_components(fit: Parafac2Fit, *, bands: Any = None, axes: Any = None) -> Array:
    """Plot a row for each PARAFAC2 component: scores, profiles times scores, and loadings.

    A slice's score and profile have the same colour. At most 100 profiles are drawn, of evenly
    spaced slices.

    Args:
        fit: The result of `parafac2`.
        bands: The result of `bootstrap`, whose intervals are drawn on the scores and loadings.
        axes: Three axes for each component.

    Returns:
        The axes, with shape (rank, 3).
    """
    if not isinstance(fit, Parafac2Fit):
        raise InputError(f"fit must be the result of parafac2, but is a {type(fit).__name__}.")
    layout = fit.layout
    n_slices = fit.shape[SCORES_MODE]
    grid = get_or_create_axes_grid(axes, fit.rank, n_columns=3, size=(3.6, 2))
    colors = colormaps["viridis"](np.linspace(0, 0.9, n_slices))
    loading_limits = get_interval_limits(bands, layout, LOADINGS_MODE, fit.rank)
    for r, (scores_ax, profiles_ax, loadings_ax) in enumerate(grid):
        slice_positions, _ = set_coordinate_ticks(scores_ax, layout.get_coordinates(SCORES_MODE))
        scores_ax.scatter(slice_positions, fit.scores[:, r], s=16, c=colors, zorder=2)
        scores_ax.axhline(0, color="0.7", linewidth=0.8)
        scores_ax.set_ylabel(f"component {r}")

        set_coordinate_ticks(profiles_ax, max(fit.positions, key=len))
        for k in range(0, n_slices, ceil(n_slices / MAX_PROFILES)):
            positions = fit.positions[k]
            if positions.dtype.kind not in "iufM":
                positions = np.arange(len(positions))
            scaled_profile = fit.profiles[k][:, r] * fit.raw_scores[k, r]
            profiles_ax.plot(positions, scaled_profile, color=colors[k], linewidth=1)

        channels, _ = set_coordinate_ticks(loadings_ax, layout.get_coordinates(LOADINGS_MODE))
        order = np.argsort(channels, kind="stable")
        loadings_ax.plot(channels[order], fit.loadings[order, r])

        if loading_limits is not None:
            lower, upper = loading_limits[:, order, r]
            loadings_ax.fill_between(channels[order], lower, upper, alpha=0.25, linewidth=0)
            scores_ax.vlines(
                slice_positions, bands.scores.lower[:, r], bands.scores.upper[:, r], colors
            )
    for mode, title in enumerate(["scores", "profiles × scores", "loadings"]):
        grid[0, mode].set_title(title, fontsize="medium")
        grid[-1, mode].set_xlabel(escape_label(layout.dims[mode]))
    return grid
