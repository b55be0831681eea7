"""The findings at the top of a report: one conclusion per topic, with its severity."""

from collections.abc import Callable
from dataclasses import replace
from math import ceil, floor, log10
from typing import Any

import numpy as np

from polyad.accuracy.certificate import Certificate, format_unsupported_loss_note
from polyad.bounds.api import NO_USEFUL_BOUND_NOTE
from polyad.bounds.optimality import MAX_INFORMATIVE_GAP, MAX_OPTIMAL_GAP, OptimalityCertificate
from polyad.fitting.cp_fit.result import CPFit
from polyad.fitting.multilinear import MultilinearFit
from polyad.models.labeled import LabelledTensor
from polyad.reporting.assessment import CPAssessment, get_scatter_warning
from polyad.reporting.page import Finding
from polyad.solvers.degeneracy import format_degenerate_groups
from polyad.summary import format_components
from polyad.validation.rank.choice import RankChoice
from polyad.validation.replication import Replication

OPTIMALITY_TOPIC = "Distance from the best"
"""The heading of the finding on the optimality gap, which is the same in all reports."""

MAX_GOOD_GAP = 0.1
"""The optimality gap below which the finding is marked as good."""

MAX_QUANTIFIED_GAP = 0.5
"""The gap above which no percentage is given: the squared error could be over twice the optimum."""


def format_explained_percentage(
    relative_error: float, rounding: Callable[[float], int] = round
) -> str:
    """Format 100 (1 − `relative_error`²) as a percentage, with enough decimals to differ from 100.

    There are at most 6 decimals. `rounding` is `round`, or `ceil` or `floor` for a proved bound.
    """
    unexplained_percentage = 100 * relative_error**2
    decimals = 0
    if unexplained_percentage > 1e-10:
        significant_digits = 2 if unexplained_percentage >= 0.1 else 3
        decimals = significant_digits - 1 - floor(log10(unexplained_percentage))
        decimals = min(max(1, decimals), 6)
    percentage = rounding((100 - unexplained_percentage) * 10**decimals) / 10**decimals
    return f"{percentage:.{decimals}f}%"


def build_rank_finding(fit: CPFit, choice: RankChoice | None) -> Finding:
    """Return the finding on the evidence for the rank. `choice` is None if the user gave it."""
    if choice is None:
        return Finding("Rank", f"{fit.rank}, as asked", "It was given, and has not been tested.")
    if choice.is_weak:
        detail = f"{choice.reason} {choice.caveat()}"
        return Finding("Rank", f"{fit.rank}, on weak evidence", detail, "warning")
    return Finding("Rank", f"{fit.rank}, on clear evidence", choice.reason, "good")


def build_scatter_findings(X: LabelledTensor) -> list[Finding]:
    """Return a finding if `X` is fluorescence data that contains scatter, or else an empty list."""
    text = get_scatter_warning(X).replace("`", "")
    return [Finding("Scatter", "Left in", text, "bad")] if text else []


def build_data_findings(assessment: CPAssessment) -> list[Finding]:
    """Return the findings that precede the verdict: on a fill value, and on scatter."""
    findings = build_scatter_findings(assessment.X)
    if warning := assessment.fill_value_warning:
        findings.insert(0, Finding("Fill value", "Suspected", warning, "bad"))
    return findings


def build_deviance_finding(fit: CPFit) -> Finding:
    """Return the finding on the deviance and convergence of a fit that is not least squares."""
    detail = "Variance explained and the outlying slices are left out: they go by least squares."
    if fit.discounted is not None:
        detail = (
            f"{len(fit.discounted[0]):,} of the entries were discounted, at a scale of "
            f"{fit.scale:.3g}. {detail}"
        )
    if not fit.converged:
        detail += f" The fit did not converge: its status is {fit.status}."
    severity = "neutral" if fit.converged else "warning"
    return Finding("Deviance", f"{fit.deviance:,.6g}", detail, severity)


def build_variance_finding(result: Any) -> Finding:
    """Return the finding on the percentage of ‖X‖² that `result`, a fit or clustering, explains."""
    entries = "observed entries'" if result.layout.n_missing else "data's"
    if getattr(result, "noise_covariance", None):
        entries = f"whitened {entries}"
    detail = f"Of the {entries} sum of squares. The relative error is {result.relative_error:.3g}."
    return Finding("Variance explained", format_explained_percentage(result.relative_error), detail)


def build_fit_variance_finding(fit: MultilinearFit[Any]) -> Finding:
    """Return the finding on the variance explained, noting any failure to converge, or ridge."""
    finding = build_variance_finding(fit)
    if not fit.converged:
        detail = f"{finding.detail} The fit did not converge: its status is {fit.status}."
        return replace(finding, detail=detail, severity="warning")
    if fit.ridge:
        detail = f"{finding.detail} It was fitted with a ridge of {fit.ridge:.3g}."
        return replace(finding, detail=detail)
    return finding


def build_cp_variance_finding(assessment: CPAssessment) -> Finding:
    """Return the finding on the variance explained, with that about the mean of the samples."""
    finding = build_fit_variance_finding(assessment.fit)
    centred_error = assessment.centred_relative_error
    if centred_error is None:
        return finding
    if centred_error > 1:
        mean_percentage = format_explained_percentage(assessment.fit.relative_error / centred_error)
        text = f"The mean of the samples alone explains more: {mean_percentage}."
        return replace(finding, detail=f"{finding.detail} {text}", severity="warning")
    text = f"About the mean of the samples it is {format_explained_percentage(centred_error)}."
    return replace(finding, detail=f"{finding.detail} {text}")


def build_gap_finding(relative_lower_bound: float | None, gap: float) -> Finding:
    """Return the finding on how far a model's error can be above that of the best of its size.

    Args:
        relative_lower_bound: A lower bound on the best relative error, or None if there is none.
        gap: The optimality gap, 1 − (`relative_lower_bound` / the model's relative error)².
    """
    if relative_lower_bound is None:
        return Finding(
            OPTIMALITY_TOPIC, "Not known", "No bound can be proved where values are missing."
        )
    if gap < MAX_OPTIMAL_GAP:
        detail = (
            f"None of this size fits better, to within {MAX_OPTIMAL_GAP:g} of the squared error."
        )
        return Finding(OPTIMALITY_TOPIC, "Proved the best", detail, "good")
    max_explained = format_explained_percentage(relative_lower_bound, rounding=ceil)
    detail = (
        f"No model of this size explains more than {max_explained}. This is a proved limit, and a "
        "better model need not exist."
    )
    if gap > MAX_QUANTIFIED_GAP:
        return Finding(OPTIMALITY_TOPIC, "Not proved close", detail)
    excess_percentage = ceil(1000 * gap / (1 - gap)) / 10  # Rounded up to one decimal.
    answer = f"Squared error at most {excess_percentage:g}% above it"
    return Finding(OPTIMALITY_TOPIC, answer, detail, "good" if gap < MAX_GOOD_GAP else "neutral")


def build_optimality_finding(certificate: OptimalityCertificate) -> Finding:
    """Return the finding on the optimality gap of a certificate that was computed with the data."""
    measurement = certificate.measurement
    if measurement is None or certificate.gap is None:
        detail = format_unsupported_loss_note(getattr(certificate, "loss", ""))
        return Finding(OPTIMALITY_TOPIC, "Not known", detail)
    if not measurement.is_complete and certificate.gap > MAX_INFORMATIVE_GAP:
        return Finding(OPTIMALITY_TOPIC, "Not known", NO_USEFUL_BOUND_NOTE)
    finding = build_gap_finding(measurement.relative_lower_bound, certificate.gap)
    return replace(finding, detail=certificate.proof()) if certificate.is_optimal else finding


def build_identifiability_finding(fit: CPFit, certificate: Certificate) -> Finding:
    """Return the finding on whether the components are degenerate, unique and determined."""
    topic = "Components"
    determined = certificate.determined
    if certificate.degenerate_components:
        detail = (
            f"{format_degenerate_groups(certificate.degenerate_components)} Do not interpret them. "
        )
        if determined is not None and determined.any():
            detail += f"The data determines {format_components(np.flatnonzero(determined))}."
        return Finding(topic, "Degenerate", detail, "bad")
    reason = f"{certificate.reason[0].upper()}{certificate.reason[1:]}."
    # Constraints can make a model unique although its tensor has other decompositions.
    is_constrained_at_full_rank = bool(fit.constraints) and fit.model.weights.all()
    if certificate.unique is False and not is_constrained_at_full_rank:
        detail = f"{reason} Other components fit just as well. {certificate.determinacy()}"
        return Finding(topic, "Not unique", detail, "bad")
    if determined is None:
        return Finding(topic, "Not known", certificate.determinacy(), "warning")
    if determined.all():
        return Finding(topic, "Determined", certificate.determinacy(), "good")
    if determined.any():
        answer = f"{determined.sum()} of {fit.rank} determined"
        return Finding(topic, answer, certificate.determinacy(), "warning")
    severity = "warning" if fit.constraints else "bad"
    return Finding(topic, "Not determined", certificate.determinacy(), severity)


def build_replication_finding(replication: Replication | None, detail: str) -> Finding:
    """Return the finding on how many components halves of the samples reproduce.

    `detail` is the verdict of `replication`, or the reason why that is None.
    """
    topic = "Split-half validation"
    if replication is None:
        return Finding(topic, "Not done", detail)
    is_replicated = replication.replicated
    if is_replicated.all():
        return Finding(topic, "Validated", detail, "good")
    answer = f"{is_replicated.sum()} of {len(is_replicated)} come back"
    return Finding(topic, answer, detail, "warning" if is_replicated.any() else "bad")
