"""The report of a PARAFAC2 fit."""

from functools import partial
from typing import Any

import numpy as np

import polyad
from polyad import plot
from polyad.algebra import Array
from polyad.fitting.parafac2.data import validate_slices_for_fit
from polyad.problems.parafac2 import LOADINGS_MODE, SCORES_MODE
from polyad.reporting import page_elements, verdict
from polyad.reporting.advice import build_convergence_advice
from polyad.reporting.assessment import RerunFormatter
from polyad.reporting.page import Advice, Finding, Report, Section
from polyad.summary import format_shape

CP_ONLY_DIAGNOSTICS_NOTE = (
    "Error bounds, the proof of optimality, determinacy and the core consistency are those of CP, "
    "and do not apply to PARAFAC2."
)
"""Explains why the report has no finding on optimality."""


def build_parafac2_report(
    X: Any,
    fit: Any,
    choice: polyad.RankChoice | None,
    format_rerun: RerunFormatter,
    bands: Any,
    mask: Any = None,
) -> Report:
    """Return the report of a PARAFAC2 fit: its components, its rank and the error of each slice.

    Args:
        X: The slices, as `parafac2` takes them.
        fit: The `Parafac2Fit` of `X`.
        choice: The rank selection that gave the fit, or None if the user gave the rank.
        format_rerun: Formats the command that repeats the fit with other options.
        bands: The result of `bootstrap` for the fit, or None.
        mask: True where X was observed.
    """
    findings = [verdict.build_rank_finding(fit, choice), verdict.build_variance_finding(fit)]
    if notes := " ".join(fit.notes()):
        answer = "Degenerate" if fit.status == "degenerate" else "In doubt"
        findings.append(Finding("Components", answer, notes, "warning"))
    findings.append(Finding(verdict.OPTIMALITY_TOPIC, "Not known", CP_ONLY_DIAGNOSTICS_NOTE))

    advice = build_convergence_advice(fit, format_rerun)
    if (fit.scores < 0).any():
        text = "Some scores are negative. If they are amounts, that only fits a flaw in the data."
        advice.append(Advice(text, format_rerun(nonnegative=True)))
    if choice is None:
        advice.append(Advice("Let the data choose the rank.", format_rerun(rank=None)))

    component_figure = page_elements.build_grid_figure(
        "Each slice has a colour, for its score and for its profile.",
        partial(plot.shifting_components, fit, bands=bands),
        grid_shape=(fit.rank, 3),
        size=(9.5, 0.6 + 1.8 * fit.rank),
    )
    sections = [Section("Components", figures=[component_figure])]
    if choice is not None:
        error_figure = page_elements.build_single_axes_figure(
            "The error at each rank.", plot.error_against_rank, choice
        )
        sections.append(Section("Rank", figures=[error_figure], table=choice.build_summary().table))
    sections.append(_build_slice_section(fit, X, mask))
    sections.append(Section("Details", fields=fit.build_summary().fields))

    source = fit.layout.source
    subject = f"PARAFAC2 model of {source.name if source else 'slices'}, {format_shape(fit.shape)}"
    headline = page_elements.format_headline(fit, fit.rank)
    return Report(subject, headline, findings, advice, sections, source)


def _compute_slice_errors(fit: polyad.Parafac2Fit, X: Any, mask: Any) -> Array:
    """Return the squared error of `fit` on each observed slice of `X`, in the solver's units."""
    validated_slices = validate_slices_for_fit(fit, X, mask)
    problem = validated_slices.problem
    model_values = validated_slices.stacked_layout.drop_unobserved(0, np.vstack(fit.to_slices()))
    model_values = fit.layout.drop_unobserved(LOADINGS_MODE, model_values, axis=1)
    residual = problem.tensor.values - model_values / validated_slices.data.data_scale
    residual.put(problem.missing_indices, 0)
    return np.add.reduceat((residual**2).sum(axis=1), problem.tensor.row_offsets[:-1])


def _build_slice_section(fit: polyad.Parafac2Fit, X: Any, mask: Any) -> Section:
    """Return a table of the worst-fitted slices, with their fractions of the error and scores."""
    layout = fit.layout
    errors = _compute_slice_errors(fit, X, mask)
    total_error = errors.sum() or 1
    labels = layout.drop_unobserved(SCORES_MODE, layout.get_coordinates(SCORES_MODE))
    scores = layout.drop_unobserved(SCORES_MODE, fit.scores)
    score_headings = [f"score {component}" for component in range(fit.rank)]
    table = [[layout.dims[SCORES_MODE], "share of the error", *score_headings]]
    for index in np.argsort(-errors, kind="stable")[: page_elements.MAX_TABLE_ROWS]:
        score_cells = ["cut" if np.isnan(score) else f"{score:.4g}" for score in scores[index]]
        table.append([str(labels[index]), f"{errors[index] / total_error:.1%}", *score_cells])
    text = f"The worst fitted come first, {page_elements.MAX_TABLE_ROWS} at most."
    return Section("Slices", text, table=table)
