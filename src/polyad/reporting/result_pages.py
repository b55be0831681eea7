"""The reports of a Tucker fit, a clustering and error bounds."""

from collections.abc import Mapping
from functools import partial
from math import ceil, floor, prod
from typing import Any, cast

import pandas as pd

import polyad
from polyad import plot
from polyad.bounds.api import NO_USEFUL_BOUND_NOTE
from polyad.plot.factors import MAX_CENTROIDS, compute_centroid_grid_shape
from polyad.reporting import page_elements, verdict
from polyad.reporting.advice import build_convergence_advice, build_outlier_advice
from polyad.reporting.assessment import RerunFormatter, is_split_bound_affordable
from polyad.reporting.overview import DataOverview
from polyad.reporting.page import Advice, Finding, Report, Section
from polyad.summary import format_count, format_list, format_shape

EXACT_CLUSTERING_RELATIVE_ERROR = 1e-7
"""The relative error up to which a clustering is exact, and its gap would be rounding error."""


def build_tucker_report(
    X: polyad.LabelledTensor,
    fit: polyad.TuckerFit,
    max_relative_error: float | None,
    mode: int,
    format_rerun: RerunFormatter,
    **weighting_kwargs: Any,
) -> Report:
    """Return the report of a Tucker fit. This computes its certificate and slice diagnostics.

    Args:
        X: The data.
        fit: The fit of `X`.
        max_relative_error: The target that selected the ranks, or None if the user gave them.
        mode: The sample mode, whose outliers the advice lists.
        format_rerun: Formats the command that repeats the fit with other options.
        **weighting_kwargs: The `mask` and `entry_weights` of the fit.
    """
    overview = DataOverview.from_tensor(X, weighting_kwargs.get("mask"))
    certificate = polyad.certify(fit, X, tighten=is_split_bound_affordable(X), **weighting_kwargs)
    if max_relative_error is None:
        rank_reason = "They were given."
    else:
        rank_reason = f"They were chosen to meet an error of {max_relative_error}."
    size_note = f"The model holds {fit.model.n_stored:,} numbers, and the data {prod(fit.shape):,}."
    rotation_note = "A Tucker model's factors can be rotated. Only their subspaces mean something."
    findings = [
        Finding("Ranks", format_shape(fit.ranks), f"{rank_reason} {size_note}"),
        verdict.build_fit_variance_finding(fit),
        verdict.build_optimality_finding(certificate),
        Finding("Uniqueness", "Not unique", rotation_note),
    ]

    advice = build_convergence_advice(fit, format_rerun)
    if fit.status == "degenerate":
        advice += [Advice(str(warning)) for warning in fit.get_warnings()]
    diagnostics = polyad.slice_diagnostics(fit, X, mode, **weighting_kwargs)
    advice += build_outlier_advice(diagnostics, format_rerun)
    advice.append(
        Advice("For components that can be read one by one, fit CP.", format_rerun(command="cp"))
    )

    text = "Each mode's directions are orthonormal, and strongest first. At most ten are drawn."
    parts = ["magnitude", "phase"] if fit.model.dtype.kind == "c" else ["magnitude"]
    sections = [Section("Components", text, page_elements.build_factor_figures(fit, parts))]
    figures = page_elements.build_spectrum_figures(X, overview)
    figures += page_elements.build_convergence_figures(fit)
    if figures:
        sections.append(Section("Ranks and fit", figures=figures))
    sections.append(page_elements.build_outlier_section(fit, X, weighting_kwargs))
    sections += page_elements.build_detail_sections(overview, certificate, fit)

    subject = page_elements.format_subject("Tucker model", X)
    headline = (
        f"A {format_shape(fit.ranks)} core explains {page_elements.format_explained_phrase(fit)}"
    )
    return Report(subject, headline, findings, advice, sections, X.source)


def build_clustering_report(X: polyad.LabelledTensor, clustering: polyad.Clustering) -> Report:
    """Return the report of a clustering of `X`: its error, its centroids and their members."""
    lower_bound = clustering.relative_lower_bound
    gap = 0.0
    if lower_bound is not None and clustering.relative_error > EXACT_CLUSTERING_RELATIVE_ERROR:
        gap = 1 - (lower_bound / clustering.relative_error) ** 2
    findings = [
        Finding("Clusters", f"{clustering.n_clusters}, as asked", "Their number was not tested."),
        verdict.build_variance_finding(clustering),
        verdict.build_gap_finding(lower_bound, gap),
    ]
    advice = [Advice("Run again with another seed. Clusters that are real come back.")]

    row_count, column_count = compute_centroid_grid_shape(clustering)
    caption = (
        f"The centroids (at most {MAX_CENTROIDS}), from black for the lowest value to white for "
        "the highest, with the size of each cluster."
    )
    centroid_figure = page_elements.build_grid_figure(
        caption,
        partial(plot.centroids, clustering),
        grid_shape=(row_count, column_count),
        size=(1.1 * max(column_count, 4), 1.4 * row_count),
    )
    slice_names = clustering.layout.get_coordinates(clustering.mode)
    member_lists = {}
    for label in range(clustering.n_clusters):
        member_names = pd.Index(slice_names[clustering.host_labels == label]).astype(str)
        member_lists[f"cluster {label}"] = format_list(member_names, page_elements.MAX_TABLE_ROWS)
    sections = [
        Section("Centroids", figures=[centroid_figure]),
        Section("Members", fields=member_lists),
        *page_elements.build_detail_sections(DataOverview.from_tensor(X), clustering),
    ]

    assigned_count = (clustering.host_labels >= 0).sum()
    subject = page_elements.format_subject("Clustering", X)
    headline = (
        f"{assigned_count} slices along {clustering.layout.dims[clustering.mode]} fall into "
        f"{format_count(clustering.n_clusters, 'cluster')}"
    )
    return Report(subject, headline, findings, advice, sections, X.source)


def build_bounds_report(
    X: polyad.LabelledTensor, bounds: polyad.Bounds, weighting_kwargs: Mapping[str, Any]
) -> Report:
    """Return the report of error `bounds`: how much of `X` the best model of their rank explains.

    `weighting_kwargs` has the `mask` and `entry_weights` that the bounds were computed with.
    """
    overview = DataOverview.from_tensor(X, weighting_kwargs.get("mask"))
    lower_bound, upper_bound = bounds.relative
    max_explained = verdict.format_explained_percentage(lower_bound, rounding=ceil)
    has_useful_bound = lower_bound > 0 or upper_bound is not None
    detail = "No model of this size explains more." if has_useful_bound else NO_USEFUL_BOUND_NOTE
    findings = [Finding("At most", max_explained, detail)]
    explained_range = f"at most {max_explained}"
    if upper_bound is not None:
        min_explained = verdict.format_explained_percentage(upper_bound, rounding=floor)
        detail = "Some model of this size explains that much."
        findings.append(Finding("At least", min_explained, detail))
        explained_range = f"from {min_explained} to {max_explained}"
    advice = [Advice(f"Fit the {'CP' if bounds.is_cp else 'Tucker'} model.")]

    figures = []
    if bounds.is_cp and lower_bound > 0:
        max_rank = cast("int", bounds.rank) + page_elements.EXTRA_PLOTTED_RANKS
        bounds_by_rank = polyad.cp_bounds_by_rank(X, max_rank, **weighting_kwargs)
        figures.append(
            page_elements.build_single_axes_figure(
                "The bounds of each rank.", plot.error_against_rank, bounds_by_rank
            )
        )
    figures += page_elements.build_spectrum_figures(X, overview)
    sections = [Section("Evidence", figures=figures)] if figures else []
    sections += page_elements.build_detail_sections(overview, bounds)

    subject = page_elements.format_subject("Error bounds", X)
    headline = f"The best model of rank {bounds.rank} explains {explained_range} of the data"
    return Report(subject, headline, findings, advice, sections, X.source)
