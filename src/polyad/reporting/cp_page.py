"""The report of a CP fit."""

from cmath import phase
from functools import partial
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

import polyad
from polyad import plot
from polyad.eem.axes import find_spectral_modes
from polyad.eem.contours import compute_subplot_grid
from polyad.preprocessing import CENTERING_KEY
from polyad.reporting import page_elements, verdict
from polyad.reporting.advice import build_cp_advice
from polyad.reporting.assessment import CPAssessment
from polyad.reporting.overview import DataOverview
from polyad.reporting.page import FigureSpec, Report, Section
from polyad.summary import format_count

MAX_PLOTTED_COMPONENTS = 12
"""The number of components that a figure shows. Each has separate axes, so more would not fit."""


def build_cp_report(assessment: CPAssessment) -> Report:
    """Return the report of a CP fit. This computes its certificate, replication and diagnostics."""
    X = assessment.X
    fit = assessment.fit
    weighting_kwargs = assessment.weighting_kwargs
    overview = DataOverview.from_tensor(X, weighting_kwargs.get("mask"))
    is_least_squares = fit.specification.is_least_squares
    diagnostics = None
    if is_least_squares:
        diagnostics = polyad.slice_diagnostics(fit, X, assessment.mode, **weighting_kwargs)

    sections = [
        _build_component_section(assessment),
        *_build_fluorescence_sections(assessment, diagnostics),
        *_build_rank_sections(assessment, overview),
    ]
    if is_least_squares:
        headline = page_elements.format_headline(fit, fit.rank)
        error_finding = verdict.build_cp_variance_finding(assessment)
        sections.append(page_elements.build_outlier_section(fit, X, weighting_kwargs))
    else:
        headline = f"{format_count(fit.rank, 'component')}, by the {fit.loss.title()} loss"
        error_finding = verdict.build_deviance_finding(fit)
    sections += page_elements.build_detail_sections(overview, assessment.tight_certificate, fit)

    findings = [
        *verdict.build_data_findings(assessment),
        verdict.build_rank_finding(fit, assessment.rank_choice),
        error_finding,
        verdict.build_identifiability_finding(fit, assessment.certificate),
        verdict.build_replication_finding(assessment.replication, assessment.replication_verdict),
        verdict.build_optimality_finding(assessment.tight_certificate),
    ]
    advice = build_cp_advice(assessment, overview, diagnostics)
    subject = page_elements.format_subject("CP (PARAFAC) model", X)
    return Report(subject, headline, findings, advice, sections, X.source)


def _build_component_section(assessment: CPAssessment) -> Section:
    """Return the section with a figure of each mode's profiles, and the table of components."""
    fit = assessment.fit
    replication = assessment.replication
    plotted_count = min(fit.rank, MAX_PLOTTED_COMPONENTS)

    def draw_profiles(mode: int, figure: Figure) -> None:
        """Draw the profiles of `mode` on `figure`, with one axes per component."""
        plot.component_rows(
            fit,
            modes=mode,
            halves=replication,
            bands=assessment.bands,
            max_components=plotted_count,
            axes=figure.subplots(plotted_count, 1, sharex=True),
        )

    row_height = 1.3 if plotted_count < 4 else 0.8
    figures = [
        FigureSpec(
            fit.dims[mode],
            partial(draw_profiles, mode),
            size=(3.9, 0.9 + plotted_count * row_height),
        )
        for mode, mode_size in enumerate(fit.shape)
        if mode_size > 1
    ]
    text = "Each component has a profile of unit norm in every mode."
    if fit.model.dtype.kind == "c":
        text += " Their magnitudes come first, and then their phases."
        figures += page_elements.build_factor_figures(fit, ["phase"])
    if replication is not None:
        text += " Those that halves of the samples gave are drawn over it, in orange."
    if assessment.bands:
        text += f" Bands and bars are {100 * assessment.bands.level:g}% intervals."
    if fit.rank > plotted_count:
        text += f" The first {plotted_count} are drawn."
    return Section("Components", text, figures, _build_component_table(assessment))


def _build_component_table(assessment: CPAssessment) -> list[tuple[str, ...]]:
    """Return a header and a row of statistics per component, up to `MAX_TABLE_ROWS` rows."""
    fit = assessment.fit
    columns = {
        "component": [str(component) for component in range(fit.rank)],
        "weight": [f"{weight:.4g}" for weight in fit.model.weights],
    }
    for mode, generators in fit.generators.items():
        columns[f"angle in {fit.dims[mode]}"] = [f"{phase(z):.4f} rad" for z in generators]
    if fit.specification.is_least_squares:
        fractions = polyad.explained_variance(fit, assessment.X, **assessment.weighting_kwargs)
        columns["explains alone"] = [f"{100 * fraction:.3g}%" for fraction in fractions["alone"]]
        columns["lost without it"] = [f"{100 * fraction:.3g}%" for fraction in fractions["unique"]]
    determined = assessment.certificate.determined
    if determined is not None:
        columns["determined"] = ["yes" if is_determined else "no" for is_determined in determined]
    if assessment.replication is not None:
        congruences = assessment.replication.congruences
        columns["congruence of halves"] = [f"{congruence:.3f}" for congruence in congruences]
    rows = list(zip(*columns.values(), strict=True))
    return [tuple(columns), *rows[: page_elements.MAX_TABLE_ROWS]]


def _build_fluorescence_sections(
    assessment: CPAssessment, diagnostics: pd.DataFrame | None
) -> list[Section]:
    """Return a section with contour maps and Fmax for excitation-emission data, or an empty list.

    `diagnostics`, the samples' `slice_diagnostics`, selects the worst sample to plot.
    """
    X = assessment.X
    fit = assessment.fit
    spectral_modes = find_spectral_modes(fit.layout)
    is_eem = len(fit.shape) == 3 and len(spectral_modes) == 2 and fit.model.dtype.kind != "c"
    if not is_eem or fit.rank > MAX_PLOTTED_COMPONENTS:
        return []

    row_count, column_count = compute_subplot_grid(fit.rank)
    figures = [
        page_elements.build_grid_figure(
            "Each component, with the excitation and emission of its peak.",
            partial(polyad.eem.plot_components, fit),
            grid_shape=(row_count, column_count),
            size=(max(2.9 * column_count + 0.8, 5.1), 2.7 * row_count),
        )
    ]
    is_dense_unweighted = not X.is_sparse and all(
        value is None for value in assessment.weighting_kwargs.values()
    )
    if diagnostics is not None and assessment.mode not in spectral_modes and is_dense_unweighted:
        caption = (
            "The sample that fits worst. Ridges in its residual are scatter that was left in, and "
            "peaks are components that the model lacks."
        )
        draw = partial(polyad.eem.plot_sample, fit, X, [diagnostics["error_ratio"].idxmax()])
        figures.append(
            page_elements.build_grid_figure(caption, draw, grid_shape=(1, 3), size=(9.6, 2.9))
        )
    if CENTERING_KEY in fit.layout.reading:  # Centred scores are not intensities.
        return [Section("Fluorescence", figures=figures)]

    fmax = polyad.eem.fmax(fit)
    rows = [
        (str(label), *(f"{intensity:.4g}" for intensity in intensities))
        for label, *intensities in fmax[: page_elements.MAX_TABLE_ROWS // 2].itertuples()
    ]
    text = "The table gives Fmax, each component's intensity at its peak, in the data's own units."
    if len(rows) < len(fmax):
        text += f" Its first {len(rows)} samples are shown."
    header = ("sample", *map(str, fmax.columns))
    return [Section("Fluorescence", text, figures, [header, *rows])]


def _build_rank_sections(assessment: CPAssessment, overview: DataOverview) -> list[Section]:
    """Return a section on the rank, spectra and convergence, unless it has no figures."""
    fit = assessment.fit
    choice = assessment.rank_choice
    is_ordinary_least_squares = fit.specification.is_least_squares and not (
        fit.is_weighted or fit.noise_covariance
    )
    errors_by_rank: Any = choice
    if choice is None and is_ordinary_least_squares and overview.is_complete:
        max_rank = fit.rank + page_elements.EXTRA_PLOTTED_RANKS
        errors_by_rank = polyad.cp_bounds_by_rank(assessment.X, max_rank)

    figures = []
    if errors_by_rank:
        caption = "The error of each rank. Any band or dashed line is proved."
        figures.append(
            page_elements.build_single_axes_figure(
                caption, plot.error_against_rank, errors_by_rank, fit=fit
            )
        )
    if choice is not None and any(evidence.half_congruences for evidence in choice.evidence):
        caption = "How well halves of the samples repeat each rank's components."
        figures.append(
            page_elements.build_single_axes_figure(caption, plot.replication_against_rank, choice)
        )
    figures += page_elements.build_spectrum_figures(assessment.X, overview)
    figures += page_elements.build_convergence_figures(fit)
    if not figures:
        return []
    if choice is None:
        return [Section("Rank and fit", figures=figures)]
    legend = (
        "A gain above 1 is more than white noise would give. A core consistency near 100 suits CP, "
        "but a low one is usual where components overlap. An agreement of 1 means that another "
        "start found the same components, and a replication of 1 that halves of the samples did."
    )
    return [Section("Rank and fit", legend, figures, choice.build_summary().table)]
