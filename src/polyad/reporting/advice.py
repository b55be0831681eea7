"""A report's suggestions for the next fit, each with a command that keeps the other options."""

from typing import Any

import numpy as np
import pandas as pd

from polyad.eem.axes import find_spectral_modes
from polyad.fitting.multilinear import MultilinearFit
from polyad.reporting.assessment import CPAssessment, RerunFormatter, get_scatter_warning
from polyad.reporting.overview import DataOverview
from polyad.reporting.page import Advice
from polyad.summary import format_list
from polyad.validation.rank.choice import RankChoice

MAX_LISTED_OUTLIERS = 10
"""The number of outlying samples to list, so that the text and its command stay short."""

MAX_LISTED_ALTERNATIVES = 3
"""The number of alternative ranks to suggest, for the same reason."""

SEVERE_ERROR_RATIO = 4
"""The multiple of the median error above which a sample is an outlier even at a low leverage."""

DOMINANT_LEVERAGE = 0.9
"""The leverage above which a sample has a component to itself, and so an error that is too low."""

NEGLIGIBLE_NEGATIVE_FRACTION = 0.01
"""The fraction of ‖X‖² in negative entries below which the data counts as non-negative."""

NEGATIVE_LOADING_THRESHOLD = -0.02
"""The entry, relative to its factor's largest magnitude, below which a factor is negative."""


def build_convergence_advice(
    fit: MultilinearFit[Any], format_rerun: RerunFormatter
) -> list[Advice]:
    """Suggest a higher `max_iter` if `fit` stopped at that limit, or else return an empty list."""
    if fit.status != "max_iter":
        return []
    text = "The error was still falling. Allow more iterations."
    return [Advice(text, format_rerun(max_iter=max(10 * fit.n_iter, 1000)))]


def build_outlier_advice(diagnostics: pd.DataFrame, format_rerun: RerunFormatter) -> list[Advice]:
    """Suggest excluding the outliers in `diagnostics`, a table from `slice_diagnostics`, if any.

    An outlier has a high residual that is severe or comes with a high leverage; or it has a high
    leverage above `DOMINANT_LEVERAGE`.
    """
    errors = diagnostics["mean_squared_error"]
    has_high_leverage = diagnostics["high_leverage"]
    has_severe_error = errors > SEVERE_ERROR_RATIO * errors.median()
    is_misfit = diagnostics["high_residual"] & (has_high_leverage | has_severe_error)
    is_dominant = has_high_leverage & (diagnostics["leverage"] > DOMINANT_LEVERAGE)
    outliers = diagnostics[is_misfit | is_dominant].sort_values("error_ratio", ascending=False)
    labels = outliers.index[:MAX_LISTED_OUTLIERS].sort_values()
    if labels.empty:
        return []
    text = (
        f"Outliers along {diagnostics.index.name}, which fit far worse than the rest or have a "
        f"component to themselves: {format_list(labels)}. Check them, and leave them out if they "
        "are faulty."
    )
    # A backtick in a label would start a code span in the page.
    return [Advice(text.replace("`", "'"), format_rerun(exclude=labels.tolist()))]


def build_cp_advice(
    assessment: CPAssessment, overview: DataOverview, diagnostics: pd.DataFrame | None
) -> list[Advice]:
    """Return all suggestions for a CP fit, with the most important first.

    Args:
        assessment: The fit and its evidence.
        overview: The statistics of its data.
        diagnostics: The samples' `slice_diagnostics`, or None if the loss is not least squares.
    """
    X = assessment.X
    fit = assessment.fit
    format_rerun = assessment.format_rerun
    if fit.norm == 0:
        return [Advice("The data is all zeros. Check the file, or which variable was read.")]

    advice = []
    if assessment.fill_value_warning:
        advice.append(Advice(assessment.fill_value_warning))
    if scatter_warning := get_scatter_warning(X):
        is_directory = X.source is not None and X.source.is_dir()
        supports_eem_command = is_directory or len(find_spectral_modes(fit.layout)) == 2
        command = format_rerun(command="eem") if supports_eem_command else ""
        advice.append(Advice(scatter_warning, command))
    advice += build_convergence_advice(fit, format_rerun)
    if diagnostics is not None:
        outlier_advice = build_outlier_advice(diagnostics, format_rerun)
        sample_mode = fit.layout.dims.index(str(diagnostics.index.name))
        if sample_mode in fit.generators:  # Excluding slices would break a Vandermonde mode's grid.
            outlier_advice = [
                Advice(f"{suggestion.text} To do so, set their values to NaN.")
                for suggestion in outlier_advice
            ]
        advice += outlier_advice
    advice += _build_component_advice(assessment)
    advice += _build_model_advice(assessment, overview)

    if assessment.rank_choice is None:
        advice.append(Advice("See which rank the data supports.", format_rerun(rank=None)))
    else:
        for rank in assessment.rank_choice.alternatives[:MAX_LISTED_ALTERNATIVES]:
            text = f"The evidence leaves rank {rank} open. See whether it makes more sense."
            advice.append(Advice(text, format_rerun(rank=rank)))
    if not assessment.should_validate:
        text = "See that halves of the samples find the components too."
        advice.append(Advice(text, format_rerun(validate=True)))
    return advice or [Advice(_format_closing_advice(assessment.rank_choice))]


def _format_closing_advice(choice: RankChoice | None) -> str:
    """Return the text for a fit with no other advice, which depends on what its rank leaves."""
    if choice is None or choice.is_weak:
        return "The rank is not settled. Look at the residuals before you interpret the components."
    if any(row.rank == choice.rank + 1 and (row.gain or 0) > 1 for row in choice.evidence):
        return (
            "The residuals hold more than white noise, though no higher rank is supported. Look at "
            "them for artifacts."
        )
    return "Nothing here calls for another fit."


def _build_component_advice(assessment: CPAssessment) -> list[Advice]:
    """Return suggestions if components are degenerate, non-unique, undetermined or unreplicated."""
    fit = assessment.fit
    certificate = assessment.certificate
    format_rerun = assessment.format_rerun
    is_matrix = sum(size > 1 for size in fit.shape) < 3
    if is_matrix and not fit.constraints and fit.rank > 1:
        return [Advice("Do not interpret the components one by one: a matrix has no unique ones.")]

    if certificate.degenerate_components:
        advice = []
        if fit.rank > 1:
            command = format_rerun(rank=fit.rank - 1)
            advice.append(Advice("Components diverge. Fit a lower rank.", command))
        supports_coherence_limit = fit.specification.is_least_squares and not (
            fit.constraints or fit.layout.n_missing or fit.noise_covariance
        )
        if supports_coherence_limit:
            command = format_rerun(rank=fit.rank, max_coherence="auto")
            advice.append(Advice("Or hold them apart.", command))
        return advice

    replication = assessment.replication
    has_undetermined = certificate.determined is not None and not certificate.determined.all()
    has_unreplicated = replication is not None and not replication.replicated.all()
    if fit.rank > 1 and (has_undetermined or has_unreplicated):
        text = "Not every component can be relied on. Try one fewer."
        return [Advice(text, format_rerun(rank=fit.rank - 1))]
    return []


def _build_model_advice(assessment: CPAssessment, overview: DataOverview) -> list[Advice]:
    """Suggest the Poisson loss, or adding or removing non-negativity, where the data suits that."""
    fit = assessment.fit
    specification = fit.specification
    format_rerun = assessment.format_rerun
    nonnegative_modes = specification.nonnegative_modes
    supports_poisson = nonnegative_modes == specification.regularizers.keys()
    if specification.is_least_squares and overview.is_sparse_counts and supports_poisson:
        text = (
            "The data is sparse counts. Least squares follows the few largest, and the Poisson "
            "loss does not."
        )
        command = format_rerun(loss="poisson", ridge=None, max_coherence=None, solver=None)
        return [Advice(text, command)]

    negative_fraction = overview.negative_fraction
    if negative_fraction is None:
        return []
    advice = []
    min_relative_loading = min(
        float(np.real(factor).min() / (abs(factor).max() or 1)) for factor in fit.model.factors
    )
    is_data_nonnegative = negative_fraction < NEGLIGIBLE_NEGATIVE_FRACTION
    has_negative_loadings = min_relative_loading < NEGATIVE_LOADING_THRESHOLD
    if is_data_nonnegative and has_negative_loadings and not fit.constraints:
        text = "The data is hardly ever negative, yet the components are. Keep them non-negative."
        advice.append(Advice(text, format_rerun(nonnegative=True, max_coherence=None, solver=None)))

    # Noise around a zero baseline has at most half of its sum of squares in negative entries.
    max_noise_fraction = max(NEGLIGIBLE_NEGATIVE_FRACTION, 0.6 * fit.relative_error**2)
    if negative_fraction > max_noise_fraction and len(nonnegative_modes) == len(fit.shape):
        text = "The data is well below zero in places. Try without non-negativity."
        advice.append(Advice(text, format_rerun(nonnegative=False)))
    return advice
