"""Plots that compare solvers: accuracy in simulations, and convergence."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from polyad.errors import InputError
from polyad.fitting.results import Fit
from polyad.plot.common import decorate_axes, escape_label, get_or_create_axes

# Longer histories get a logarithmic iteration axis, so that their first iterations stay visible.
MAX_LINEAR_ITERATIONS = 100


def index_against_snr(
    table: pd.DataFrame, *, mode: int | None = None, ax: Axes | None = None
) -> Axes:
    """Plot each solver's median performance index against the SNR, with the Cramér–Rao bound.

    The exact index is a solid line, and the optimistic index a dotted line below it.

    Args:
        table: The result of `simulate`, with a row for each run.
        mode: If given, only that mode's contribution to the exact index is drawn.
        ax: The axes to draw on.
    """
    error_column = "exact_index" if mode is None else f"error_{mode}"
    bound_column = "bound" if mode is None else f"bound_{mode}"
    if error_column not in table:
        raise InputError(
            f"table has no column {error_column!r}. Pass the table that simulate returns."
        )
    ax = get_or_create_axes(ax)
    for solver, runs in table.groupby("solver", sort=False):
        medians = runs.groupby("snr")[[error_column, "optimistic_index"]].median()
        (line,) = ax.semilogy(
            medians[error_column], marker="o", markersize=4, label=escape_label(solver)
        )
        if mode is None:
            ax.semilogy(medians["optimistic_index"], linestyle=":", color=line.get_color())
    if mode is None:
        # An empty line gives the dotted lines of all solvers one entry in the legend.
        ax.plot([], [], linestyle=":", color="grey", label="optimistic index")
    median_bounds = table.groupby("snr")[bound_column].median()
    ax.semilogy(median_bounds, "k--", linewidth=1, label="Cramér–Rao bound")
    error_label = "performance index" if mode is None else f"error in mode {mode}"
    return decorate_axes(ax, "SNR (dB)", f"median {error_label}", has_integer_ticks=False)


def convergence(fits: Fit | Mapping[str, Fit], *, ax: Axes | None = None) -> Axes:
    """Plot the `history` of fits: the relative error, or the deviance, after each iteration.

    Args:
        fits: One fit, or a mapping from legend labels to fits.
        ax: The axes to draw on.
    """
    ax = get_or_create_axes(ax)
    fits_by_name = fits if isinstance(fits, Mapping) else {"": fits}
    for name, fit in fits_by_name.items():
        iterations = np.arange(1, fit.n_iter + 1)
        label = escape_label(name)
        ax.plot(iterations, fit.history, marker="o", markersize=4, markevery=[-1], label=label)
    errors = np.concatenate([fit.history for fit in fits_by_name.values()])
    if errors.min() > 0 and errors.max() > 10 * errors.min():
        ax.set_yscale("log")
    else:
        ax.ticklabel_format(axis="y", useOffset=False)
    has_log_iterations = max(fit.n_iter for fit in fits_by_name.values()) > MAX_LINEAR_ITERATIONS
    if has_log_iterations:
        ax.set_xscale("log")
    is_least_squares = all(fit.specification.is_least_squares for fit in fits_by_name.values())
    return decorate_axes(
        ax,
        "iteration",
        "relative error" if is_least_squares else "deviance",
        has_integer_ticks=not has_log_iterations,
        has_legend=isinstance(fits, Mapping),
    )
