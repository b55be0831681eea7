"""`report`: build the command line's HTML report for a result, by dispatch on its type."""

from dataclasses import dataclass, replace
from functools import partial, singledispatch
from typing import Any

import numpy as np

import polyad
from polyad.errors import InputError
from polyad.fitting.cp.constraints import CONSTRAINTS, combine_constraints, get_constraint_key
from polyad.models.labeled import align_to_layout
from polyad.models.layout import Layout
from polyad.problems.parafac2 import SCORES_MODE
from polyad.reporting.assessment import CPAssessment
from polyad.reporting.cp_page import build_cp_report
from polyad.reporting.page import Report
from polyad.reporting.parafac2_page import build_parafac2_report
from polyad.reporting.result_pages import (
    build_bounds_report,
    build_clustering_report,
    build_tucker_report,
)
from polyad.tensors.inputs import as_tensor_input
from polyad.validation.groups import validate_groups

COMMAND_LINE_ONLY_OPTIONS = frozenset({"command", "exclude", "validate"})
"""The changes that advice can suggest, but that no argument of `cp` or `select_rank` expresses."""


def report(
    fit: Any,
    X: Any,
    *,
    mode: int | str | None = None,
    groups: Any = None,
    mask: Any = None,
    entry_weights: Any = None,
    validate: bool | None = None,
    bands: Any = None,
) -> Report:
    """Certify and validate a result, and return the conclusions and evidence as a web page.

    A notebook shows the page, and `.save("report.html")` writes it.

    Args:
        fit: A CP, Tucker or PARAFAC2 fit, a `RankChoice`, a clustering, or bounds.
        X: The data that it was computed from.
        mode: The number or name of the sample mode. By default it is "sample", or else mode 0.
        groups: As in `bootstrap`, for the halves that validate a CP fit.
        mask: True where X was observed.
        entry_weights: As in `cp`. Required if the fit was made with them.
        validate: Whether to `replicate` a CP fit. By default that is done unless X is large.
        bands: The result of `bootstrap`, whose intervals are drawn on the components.

    Example:
        >>> X = polyad.add_noise(polyad.random_model((9, 8, 7), 2, rng=0).to_tensor(), 30, rng=1)
        >>> report(polyad.cp(X, 2), X).headline
        '2 components explain 99.9...% of the data'
    """
    return _build_report(fit, _ReportRequest(X, mode, groups, mask, entry_weights, validate, bands))


@dataclass(frozen=True)
class _ReportRequest:
    """The arguments of `report`, and the rank selection that gave the fit, if there was one."""

    X: Any
    mode: int | str | None
    groups: Any
    mask: Any
    entry_weights: Any
    validate: bool | None
    bands: Any
    choice: polyad.RankChoice | None = None

    @property
    def weighting_kwargs(self) -> dict[str, Any]:
        """`mask` and `entry_weights` as keyword arguments, unless they are None."""
        options = {"mask": self.mask, "entry_weights": self.entry_weights}
        return {name: value for name, value in options.items() if value is not None}

    def prepare_data(self, layout: Layout | None) -> tuple[polyad.LabelledTensor, int]:
        """Return X with labels, in the order of a result's `layout`, and its sample mode."""
        X = _as_labeled_tensor(self.X if layout is None else align_to_layout(layout, self.X))
        return X, Layout.from_data(X, X.shape).resolve_sample_mode(self.mode)


@singledispatch
def _build_report(result: Any, request: _ReportRequest) -> Report:
    """Return the page for `result`, by the function that is registered for its type."""
    raise InputError(
        "fit must be a CP, Tucker or PARAFAC2 fit, a RankChoice, a Clustering or Bounds, "
        f"got {type(result).__name__}."
    )


@_build_report.register
def _build_rank_choice_report(choice: polyad.RankChoice, request: _ReportRequest) -> Report:
    """Return the report of the selected rank's fit, with the evidence for that rank."""
    return _build_report(choice.fit, replace(request, choice=choice))


@_build_report.register
def _build_cp_report(fit: polyad.CPFit, request: _ReportRequest) -> Report:
    """Return the report of a CP fit, whose advice has Python calls as its commands."""
    X, mode = request.prepare_data(fit.layout)
    weighting_kwargs = request.weighting_kwargs
    # Arrays appear in a call as variables, as in `mask=mask`.
    arguments = _format_fit_arguments(fit) | {name: name for name in weighting_kwargs}
    groups = None
    if request.groups is not None:
        # The conversion of X drops auxiliary coordinates, which `groups` may name.
        layout = as_tensor_input(request.X, align_to=fit.layout).layout
        layout = replace(layout, unobserved=fit.layout.unobserved)
        if sample_groups := validate_groups(request.groups, layout, mode):
            groups = layout.insert_unobserved(mode, sample_groups.indices, -1)
        arguments["groups"] = "groups"
    assessment = CPAssessment(
        X=X,
        fit=fit,
        rank_choice=request.choice,
        mode=mode,
        format_rerun=partial(_format_rerun_call, arguments, mode),
        weighting_kwargs=weighting_kwargs,
        validate=request.validate,
        bands=request.bands,
        groups=groups,
    )
    return build_cp_report(assessment)


@_build_report.register
def _build_tucker_report(fit: polyad.TuckerFit, request: _ReportRequest) -> Report:
    """Return the report of a Tucker fit, whose advice has no commands."""
    X, mode = request.prepare_data(fit.layout)
    return build_tucker_report(
        X,
        fit,
        max_relative_error=None,
        mode=mode,
        format_rerun=_format_empty_rerun,
        **request.weighting_kwargs,
    )


@_build_report.register
def _build_parafac2_report(fit: polyad.Parafac2Fit, request: _ReportRequest) -> Report:
    """Return the report of a PARAFAC2 fit, after rejecting the options that apply only to CP."""
    if request.entry_weights is not None:
        raise InputError("entry_weights must be None in the report of a PARAFAC2 fit.")
    if request.validate:
        raise InputError(
            "validate must be None or False in the report of a PARAFAC2 fit, "
            f"got {request.validate!r}."
        )
    if fit.layout.resolve_mode(request.mode or 0) != SCORES_MODE:
        raise InputError(f"mode must be 0 in the report of a PARAFAC2 fit, got {request.mode!r}.")
    return build_parafac2_report(
        request.X, fit, request.choice, _format_empty_rerun, request.bands, request.mask
    )


@_build_report.register
def _build_clustering_report(clustering: polyad.Clustering, request: _ReportRequest) -> Report:
    """Return the report of a clustering of `request.X`."""
    X, _ = request.prepare_data(clustering.layout)
    return build_clustering_report(X, clustering)


@_build_report.register
def _build_bounds_report(bounds: polyad.Bounds, request: _ReportRequest) -> Report:
    """Return the report of error bounds for `request.X`."""
    X, _ = request.prepare_data(layout=None)
    return build_bounds_report(X, bounds, request.weighting_kwargs)


def _as_labeled_tensor(X: Any) -> polyad.LabelledTensor:
    """Convert any supported tensor to a `LabelledTensor`, with whatever labels it has."""
    if isinstance(X, polyad.LabelledTensor):
        return X
    tensor_input = as_tensor_input(X)
    layout = tensor_input.layout
    return polyad.LabelledTensor(
        tensor_input.values,
        layout.dims,
        layout.coords,
        layout.source,
        layout.reading,
        scales=layout.scales,
    )


def _format_fit_arguments(fit: polyad.CPFit) -> dict[str, str]:
    """Return the keyword arguments of `cp` that repeat `fit`, with source code as the values."""
    specification = fit.specification
    arguments = {"rank": str(fit.rank)}
    if specification.regularizers:
        arguments["constraints"] = _format_constraints_argument(specification)
    if specification.noise_covariance:
        arguments["noise_covariance"] = "fit.noise_covariance"
    if not specification.is_least_squares:
        arguments["loss"] = repr(specification.loss)
    if fit.ridge and not fit.ridge_reason:  # A ridge with a reason was chosen automatically.
        arguments["ridge"] = repr(fit.ridge)
    if fit.is_coherence_limit_active:
        arguments["max_coherence"] = f"{polyad.certify(fit).component_coherence:.4g}"
    elif specification.max_coherence is not None:
        arguments["max_coherence"] = repr(np.asarray(specification.max_coherence).item())
    return arguments


def _format_constraints_argument(specification: polyad.ModelSpecification) -> str:
    """Return the argument `constraints` as source code, or "" if one is not in `CONSTRAINTS`."""
    if len(specification.nonnegative_modes) == len(specification.ranks):
        return '"nonnegative"'
    keys = {}
    for mode, constraints in sorted(specification.regularizers.items()):
        combined = combine_constraints(constraints)
        if combined is None:
            return ""
        keys[mode] = get_constraint_key(combined)
        if keys[mode] not in CONSTRAINTS:
            return ""
    return repr(keys)


def _format_rerun_call(arguments: dict[str, str], mode: int, **changes: Any) -> str:
    """Return the source code of the call that repeats a CP fit with `changes`, or "" if none does.

    Args:
        arguments: The fit's keyword arguments as source code, with "" for one that has none.
        mode: The sample mode, for `select_rank`.
        **changes: New values of options, by their command-line names. None removes an argument, and
            `rank=None` gives a call of `select_rank` instead of `cp`.
    """
    if "" in arguments.values() or not COMMAND_LINE_ONLY_OPTIONS.isdisjoint(changes):
        return ""
    if "nonnegative" in changes:
        is_nonnegative = changes.pop("nonnegative")
        changes["constraints"] = "nonnegative" if is_nonnegative else None
    arguments = arguments | {name: repr(value) for name, value in changes.items()}
    arguments = {name: code for name, code in arguments.items() if code != "None"}
    function_name = "cp"
    if "rank" not in arguments:
        function_name = "select_rank"
        arguments.pop("ridge", None)
        arguments.pop("max_coherence", None)
        arguments["mode"] = str(mode)
    if function_name == "cp" or arguments.get("criterion") == repr("held-out"):
        arguments.pop("groups", None)
    keyword_arguments = ", ".join(f"{name}={code}" for name, code in arguments.items())
    return f"polyad.{function_name}(X, {keyword_arguments})"


def _format_empty_rerun(**changes: Any) -> str:
    """Return "" for any `changes`: the `RerunFormatter` of reports that suggest no commands."""
    return ""
