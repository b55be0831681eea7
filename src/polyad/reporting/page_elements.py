"""The figures, sections and headings that several kinds of report use."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import polyad
from polyad import plot
from polyad.fitting.multilinear import MultilinearFit
from polyad.reporting import verdict
from polyad.reporting.overview import DataOverview
from polyad.reporting.page import FigureSpec, Section
from polyad.summary import format_count, format_shape

MAX_TABLE_ROWS = 50
"""The number of rows or list items after which a table is truncated, to keep the page short."""

EXTRA_PLOTTED_RANKS = 4
"""The number of ranks above the requested one whose error bounds are plotted for comparison."""

MIN_PLOTTED_RELATIVE_DECREASE = 1e-5
"""The relative range of a fit's error history up to which its convergence plot would be flat."""


def build_single_axes_figure(
    caption: str, draw: Callable[..., object], *args: Any, **kwargs: Any
) -> FigureSpec:
    """Return a figure with one axes, which is rendered by `draw(*args, ax=ax, **kwargs)`."""
    return FigureSpec(caption, lambda figure: draw(*args, ax=figure.subplots(), **kwargs))


def build_grid_figure(
    caption: str,
    draw: Callable[..., object],
    *,
    grid_shape: tuple[int, int],
    size: tuple[float, float],
) -> FigureSpec:
    """Return a figure with a grid of axes, which is rendered by `draw(axes=axes)`.

    `grid_shape` is (rows, columns), and `size` is (width, height) in inches.
    """
    return FigureSpec(caption, lambda figure: draw(axes=figure.subplots(*grid_shape)), size)


def format_subject(result_name: str, X: polyad.LabelledTensor) -> str:
    """Return a report's title: `result_name`, with the shape of `X` and any source file's name."""
    shape = format_shape(X.shape)
    if X.source:
        return f"{result_name} of {X.source.name}, {shape}"
    return f"{result_name} of a {shape} tensor"


def format_explained_phrase(fit: MultilinearFit[Any]) -> str:
    """Return the percentage of ‖X‖² that `fit` explains, as in "99.5% of the data"."""
    return f"{verdict.format_explained_percentage(fit.relative_error)} of the data"


def format_headline(fit: MultilinearFit[Any], rank: int) -> str:
    """Return a headline such as "3 components explain 99.5% of the data"."""
    verb = "explains" if rank == 1 else "explain"
    return f"{format_count(rank, 'component')} {verb} {format_explained_phrase(fit)}"


def _is_identity(factor: Any) -> bool:
    """Return True if `factor` is square with a unit diagonal, as in an untruncated Tucker mode."""
    return bool(len(factor) == factor.shape[1] and (factor.diagonal() == 1).all())


def build_factor_figures(fit: MultilinearFit[Any], parts: list[str]) -> list[FigureSpec]:
    """Return a figure of each factor for each of `parts`, such as "magnitude" or "phase".

    `parts` affects complex factors only. Modes of size 1 and identity factors are skipped.
    """
    return [
        build_single_axes_figure(f"{dim}: {part}", plot.factor, fit, mode, part=part)
        for part in parts
        for mode, dim in enumerate(fit.dims)
        if fit.shape[mode] > 1 and not _is_identity(fit.model.factors[mode])
    ]


def build_outlier_section(
    fit: MultilinearFit[Any], X: polyad.LabelledTensor, weighting_kwargs: Mapping[str, Any]
) -> Section:
    """Return a section that plots residual against leverage for each mode with over two slices.

    `weighting_kwargs` has the `mask` and `entry_weights` of the fit.
    """
    text = (
        "A slice that lies high fits badly, and one far to the right pulls the model toward "
        "itself. Those that stand out are red."
    )
    figures = [
        build_single_axes_figure(
            dim, plot.residual_against_leverage, fit, X, mode, **weighting_kwargs
        )
        for mode, dim in enumerate(fit.dims)
        if fit.shape[mode] > 2
    ]
    return Section("Outliers", text, figures)


def build_spectrum_figures(X: polyad.LabelledTensor, overview: DataOverview) -> list[FigureSpec]:
    """Return a figure of each mode's spectrum, or an empty list if `X` has missing entries."""
    caption = "Each mode's spectrum. It levels off where noise takes over."
    return [build_single_axes_figure(caption, plot.mode_spectra, X)] if overview.is_complete else []


def build_convergence_figures(fit: MultilinearFit[Any]) -> list[FigureSpec]:
    """Return a figure of the error at each iteration, or an empty list if it hardly changed."""
    if np.ptp(fit.history) > MIN_PLOTTED_RELATIVE_DECREASE * fit.history[-1]:
        return [build_single_axes_figure("The error at each iteration.", plot.convergence, fit)]
    return []


def build_detail_sections(overview: DataOverview, *results: Any) -> list[Section]:
    """Return the sections "Details" and "Data": the summary fields of `results` and `overview`."""
    result_fields = {
        name: text for result in results for name, text in result.build_summary().fields.items()
    }
    if "unique" in result_fields:
        # This tests the model's tensor, so it must not be mistaken for the identifiability finding.
        result_fields = {"unique by Kruskal's test": result_fields.pop("unique"), **result_fields}
    data_fields = overview.build_summary().fields
    result_fields = {name: text for name, text in result_fields.items() if name not in data_fields}
    return [Section("Details", fields=result_fields), Section("Data", fields=data_fields)]
