"""Diagnostic plots: the evidence for a rank, outlying slices, and the spectra of the modes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from polyad import checks
from polyad.algebra import Array
from polyad.bounds.api import Bounds
from polyad.errors import InputError
from polyad.fitting.cp_fit.result import CPFit
from polyad.plot.common import MAX_LABEL_LENGTH, decorate_axes, escape_label, get_or_create_axes
from polyad.problems.input_validation import validate_data
from polyad.threads import thread_budget
from polyad.validation.diagnostics import slice_diagnostics
from polyad.validation.rank.choice import RankChoice, RankEvidence
from polyad.validation.rank.search import MIN_REPLICATION_CONGRUENCE

# The most points to label in a scatter plot, and the most to test for room. More are illegible.
MAX_ANNOTATIONS = 8
MAX_ANNOTATION_CANDIDATES = 200
# The approximate size of a point's label, as fractions of the axes.
ANNOTATION_WIDTH = 0.2
ANNOTATION_HEIGHT = 0.06
# Larger scatter plots are rasterized, which keeps vector files small.
MAX_VECTOR_POINTS = 2000
# Eigenvalues below this fraction of ‖X‖² are rounding error, and are not drawn.
MIN_EIGENVALUE_FRACTION = 1e-15


def error_against_rank(
    evidence: RankChoice | Mapping[int, Bounds], *, fit: CPFit | None = None, ax: Axes | None = None
) -> Axes:
    """Plot the error of the fit at each rank, within the bounds on the least possible error.

    The error is the relative error, or the deviance under another loss. The errors of the other
    finished starts are drawn as dashes, and the held-out errors as a second line.

    Args:
        evidence: The result of `select_rank` or `cp_bounds_by_rank`.
        fit: A fit to mark. By default it is that of the recommended rank.
        ax: The axes to draw on.
    """
    if isinstance(evidence, RankChoice):
        rows = list(evidence.evidence)
        fit = fit or evidence.fit
    else:
        rows = [RankEvidence(rank, *bounds.relative) for rank, bounds in evidence.items()]
    is_deviance = any(row.deviance is not None for row in rows)
    ranks = np.array([row.rank for row in rows])
    # Values that are None become NaN, and are not drawn.
    table = np.array(
        [
            (row.lower, row.upper, row.deviance or row.relative_error, row.held_out_error)
            for row in rows
        ],
        dtype=float,
    )
    lower, upper, errors, held_out_errors = table.T
    ax = get_or_create_axes(ax)
    if np.isfinite(upper).any():
        ax.fill_between(ranks, lower, upper, alpha=0.2, linewidth=1.5, label="the best lies here")
    elif (lower > 0).any():
        ax.plot(ranks, lower, "--", color="0.5", linewidth=1, label="none is below", zorder=1)
    if np.isfinite(errors).any():
        ax.plot(ranks, errors, "o-C0", markersize=4, label="fitted")
    start_points = [(row.rank, error) for row in rows for error in row.start_errors[1:]]
    if start_points:
        ax.plot(*np.transpose(start_points), "_k", markersize=9, alpha=0.6, label="other starts")
    if np.isfinite(held_out_errors).any():
        ax.plot(ranks, held_out_errors, "s-C1", markersize=4, label="held out")
    if fit is not None:
        fit_error = fit.deviance if is_deviance else fit.relative_error
        if getattr(fit, "discounted", None):  # The ranks were compared without the outliers.
            fit_error = errors[ranks == fit.rank].sum()
        ax.plot(fit.rank, fit_error, "oC3", markersize=10, fillstyle="none", label="this fit")
    _set_log_scale_if_wide(ax, table)
    return decorate_axes(
        ax, "rank", "deviance" if is_deviance else "relative error", has_integer_ticks=True
    )


def replication_against_rank(choice: RankChoice, *, ax: Axes | None = None) -> Axes:
    """Plot the lowest congruence of each split half at each rank, and their median.

    A dashed line marks the congruence of close replication, and a circle the chosen rank.

    Args:
        choice: The result of `select_rank`.
        ax: The axes to draw on.

    Raises:
        InputError: If `select_rank` fitted no halves.
    """
    rows = [row for row in choice.evidence if row.half_congruences]
    if not rows:
        raise InputError(
            "choice must have split-half results to plot, but select_rank fitted no halves."
        )
    ax = get_or_create_axes(ax)
    half_points = [(row.rank, congruence) for row in rows for congruence in row.half_congruences]
    ax.axhline(MIN_REPLICATION_CONGRUENCE, color="0.5", linestyle="--", linewidth=1)
    ax.plot(*np.transpose(half_points), ".C1", alpha=0.6, label="one half")
    median_points = np.array([(row.rank, row.replication) for row in choice.evidence], float)
    last_rank = rows[-1].rank
    ax.plot(*median_points[:last_rank].T, "o-C0", markersize=4, label="median")
    ax.plot(*median_points[choice.rank - 1], "oC3", markersize=10, fillstyle="none", label="chosen")
    return decorate_axes(ax, "rank", "worst congruence", has_integer_ticks=True)


def _set_log_scale_if_wide(ax: Axes, values: Array) -> None:
    """Make the y axis logarithmic, with decimal labels, if the positive `values` span over 5×."""
    positive_values = values[values > 0]
    if not positive_values.size:
        return
    min_value = positive_values.min()
    max_value = positive_values.max()
    if max_value <= 5 * min_value:
        return
    ax.set_yscale("log")
    ax.set_ylim(min_value / 1.5, max_value * 1.5)
    if max_value < 1e3 * min_value:  # Powers of ten alone would give too few ticks.
        ax.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    ax.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    ax.yaxis.set_minor_formatter(NullFormatter())


def residual_against_leverage(
    model: Any,
    X: Any,
    mode: int | str = 0,
    *,
    mask: Any = None,
    entry_weights: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot each slice's squared error against its leverage, as `slice_diagnostics` computes them.

    Slices with a high residual or leverage are red, and up to eight are labelled. In a mode of
    at most eight slices, all are labelled where there is room.

    Args:
        model: A fit or model of X.
        X: The data.
        mode: The number or name of the mode whose slices are drawn.
        mask: The mask that was used in the fit.
        entry_weights: The weights that were used in the fit.
        ax: The axes to draw on.
    """
    table = slice_diagnostics(model, X, mode, mask=mask, entry_weights=entry_weights).dropna()
    is_flagged = (table["high_leverage"] | table["high_residual"]).to_numpy()
    leverages = table["leverage"].to_numpy()
    error_ratios = table["error_ratio"].to_numpy()
    ax = get_or_create_axes(ax)
    ax.scatter(
        leverages,
        error_ratios,
        s=16,
        c=np.where(is_flagged, "C3", "C0").tolist(),
        alpha=0.75,
        linewidths=0,
        rasterized=len(table) > MAX_VECTOR_POINTS,
    )
    is_small = len(table) <= MAX_ANNOTATIONS
    candidate_indices = np.arange(len(table)) if is_small else np.flatnonzero(is_flagged)
    for index in _select_annotated_points(leverages, error_ratios, candidate_indices):
        # Each label extends towards the centre, so that it stays within the axes.
        is_in_right_half = leverages[index] > leverages.max() / 2
        ax.annotate(
            escape_label(table.index[index], MAX_LABEL_LENGTH),
            xy=(leverages[index], error_ratios[index]),
            xytext=(-4 if is_in_right_half else 4, 3),
            textcoords="offset points",
            ha="right" if is_in_right_half else "left",
            size="small",
        )
    ax.set(
        xlabel=f"leverage in {escape_label(table.index.name)}",
        ylabel="squared error (1 is average)",
    )
    ax.margins(0.1)
    ax.locator_params("x", nbins=5)
    ax.set_xlim(left=0)
    ax.set_ylim(0, 1.12 * error_ratios.max() or 1)
    ax.grid(alpha=0.3)
    return ax


def _select_annotated_points(x: Array, y: Array, candidate_indices: Array) -> list[int]:
    """Return up to `MAX_ANNOTATIONS` of `candidate_indices` whose labels do not overlap.

    The points (x, y) are scaled by their maxima, and taken greedily by distance from the origin.
    """
    points = x / (x.max() or 1) + 1j * y / (y.max() or 1)
    farthest_first = candidate_indices[np.argsort(-abs(points[candidate_indices]))]
    selected_indices: list[int] = []
    for index in farthest_first[:MAX_ANNOTATION_CANDIDATES]:
        offsets = points[selected_indices] - points[index]
        overlaps = (abs(offsets.real) < ANNOTATION_WIDTH) & (abs(offsets.imag) < ANNOTATION_HEIGHT)
        if not overlaps.any():
            selected_indices.append(index)
    return selected_indices[:MAX_ANNOTATIONS]


def mode_spectra(X: Any, *, n_values: int = 30, ax: Axes | None = None) -> Axes:
    """Plot the squared singular values of each unfolding of X, as fractions of ‖X‖².

    An elbow in a mode's curve suggests its rank.

    Args:
        X: The data.
        n_values: The maximum number of leading values to draw for each mode.
        ax: The axes to draw on.
    """
    n_values = checks.validate_integer("n_values", n_values)
    with thread_budget.acquire_threads():
        data = validate_data(X)
        tensor = data.tensor
        spectra = []
        for mode in range(tensor.ndim):
            eigenvalues = tensor.compute_certified_subspace([mode], n_values).eigenvalues
            fractions = eigenvalues[:n_values] / (tensor.squared_norm or 1)
            spectra.append(np.where(fractions > MIN_EIGENVALUE_FRACTION, fractions, np.nan))
    ax = get_or_create_axes(ax)
    lines = []
    for spectrum in spectra:
        lines += ax.plot(range(1, len(spectrum) + 1), spectrum, marker="o", markersize=3)
    _set_log_scale_if_wide(ax, np.concatenate(spectra))
    mode_labels = [escape_label(name, MAX_LABEL_LENGTH) for name in data.layout.dims]
    ax.legend(lines, mode_labels, fontsize="small")
    return decorate_axes(
        ax, "direction", "share of the sum of squares", has_integer_ticks=True, has_legend=False
    )
