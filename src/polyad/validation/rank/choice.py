"""The input and the result of every method of rank selection."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from polyad.bounds.api import to_relative_lower_bound, to_relative_upper_bound
from polyad.bounds.lower import compute_cp_lower_bounds_by_rank
from polyad.bounds.spectra import CPSpectra
from polyad.fitting.cp_fit.resolved_specification import ResolvedSpecification
from polyad.fitting.cp_fit.result import CPFit
from polyad.problems.validated_data import ValidatedData
from polyad.solvers.cp import Terms
from polyad.summary import Summary, SummaryMixin, format_list, format_shape
from polyad.validation.groups import SampleGroups


@dataclass(frozen=True)
class RankSearchContext:
    """The data, options and callbacks that a method of rank selection works with.

    Attributes:
        data: The validated data.
        fit_rank: Returns the full fit of a rank, with the user's data and options: `cp`, or its
            equivalent for another model. It takes an initial model as `init`.
        get_specification: Returns the same options, validated for a rank and bound to `data`.
        max_rank: The highest rank to consider.
        requested_max_rank: `max_rank` before it was reduced to what the shape of the data allows.
        mode: The sample mode.
        rng: The source of random starts and splits.
        report_progress: Shows a description of the current step.
        has_bounds: Whether CP error bounds of `data` apply to the final fit.
        initial_max_rank: The rank above which the default method needs evidence to continue.
        groups: The groups that halves keep together, or None to detect them.
    """

    data: ValidatedData
    fit_rank: Callable[..., Any]
    get_specification: Callable[[int], ResolvedSpecification]
    max_rank: int
    requested_max_rank: int
    mode: int
    rng: np.random.Generator
    report_progress: Callable[[str], None]
    has_bounds: bool = True
    initial_max_rank: int = 12
    groups: SampleGroups | None = None

    @property
    def is_unconstrained(self) -> bool:
        """Whether the fits are least squares without constraints, as the upper bounds assume."""
        return self.is_least_squares and not self.get_specification(1).constraints

    @property
    def is_least_squares(self) -> bool:
        """Whether the ranks are compared by their squared errors."""
        return self.get_specification(1).loss.is_least_squares

    @property
    def supports_core_consistency(self) -> bool:
        """Whether the fits are least-squares CP, for which the core consistency is defined."""
        return self.is_least_squares and self.get_specification(1).is_trilinear

    @cached_property
    def _incomplete_data_lower_bounds(self) -> dict[int, float]:
        """The nonzero lower bounds on the relative error, by rank, from fully observed blocks."""
        if not self.has_bounds:
            return {}
        bounds = compute_cp_lower_bounds_by_rank(self.data.problem, self.max_rank)
        return {
            rank: to_relative_lower_bound(self.data, bound)
            for rank, bound in bounds.items()
            if bound
        }

    def refine_fit(self, terms: Terms) -> Any:
        """Return the full fit that starts from `terms`, an approximate model of `data.problem`."""
        rank = len(terms.weights)
        if not self.get_specification(1).is_trilinear:
            return self.fit_rank(rank, init=terms)
        # `cp` takes its start in the user's coordinates.
        terms = terms.transform_factors(self.data.whitening.unwhiten_factors)
        factors = [
            self.data.layout.insert_unobserved(mode, factor_t.T)
            for mode, factor_t in enumerate(terms.factors_t)
        ]
        return self.fit_rank(rank, init=(terms.weights, factors))

    def build_rank_evidence(
        self, spectra: CPSpectra | None, rank: int, **measurements: Any
    ) -> "RankEvidence":
        """Return the evidence for `rank`: its available error bounds, and `measurements`.

        Args:
            spectra: The spectra of complete data, or None if they were not computed.
            rank: The rank that the evidence is for.
            **measurements: The other fields of `RankEvidence`.
        """
        if spectra is None:
            lower_bound = self._incomplete_data_lower_bounds.get(rank)
            return RankEvidence(rank, lower=lower_bound, upper=None, **measurements)
        lower_bound = to_relative_lower_bound(self.data, spectra.compute_lower_bound(rank))
        if not self.is_unconstrained:
            return RankEvidence(rank, lower=lower_bound, upper=None, **measurements)
        upper_bound = to_relative_upper_bound(self.data, spectra.compute_upper_bound(rank))
        if "relative_error" in measurements:  # The model that attains the bound is a fit too.
            measurements["relative_error"] = min(measurements["relative_error"], upper_bound)
        return RankEvidence(rank, lower=lower_bound, upper=upper_bound, **measurements)


@dataclass(frozen=True)
class RankEvidence:
    """The bounds and diagnostics of one rank. Errors are relative; None means not measured.

    Attributes:
        rank: The number of components.
        lower: No model of this rank has a smaller error.
        upper: Some model of this rank has this error. It is not known under constraints.
        relative_error: The error of the best model that was found.
        gain: The decrease in squared error from the previous rank, divided by the largest decrease
            that white noise would give.
        core_consistency: As `core_consistency` gives it. Without `max_relative_error`, it is the
            minimum over the modes that could carry the weights.
        degenerate: Whether components cancel each other.
        agreement: How closely another start found the same components: 1 is exactly.
        start_errors: The final error of each completed start.
        half_congruences: For each half of the samples, its lowest congruence with the full fit.
        has_copy: Whether one component only shifts or splits another.
        held_out_error: The error on entries that were held out from the fit.
        deviance: The deviance, if the loss is not least squares. Gains are then decreases in it.
    """

    rank: int
    lower: float | None
    upper: float | None
    relative_error: float | None = None
    gain: float | None = None
    core_consistency: float | None = None
    degenerate: bool | None = None
    agreement: float | None = None
    start_errors: tuple[float, ...] = ()
    half_congruences: tuple[float, ...] = ()
    has_copy: bool | None = None
    held_out_error: float | None = None
    deviance: float | None = None
    replication: float | None = field(init=False)
    """The median of `half_congruences`."""

    def __post_init__(self) -> None:
        """Set `replication` to the median of `half_congruences`, or None if there are none."""
        replication = float(np.median(self.half_congruences)) if self.half_congruences else None
        object.__setattr__(self, "replication", replication)

    def format_table_row(self, *, is_selected: bool) -> dict[str, str]:
        """Return this rank's cells in the printed table, by heading. Unmeasured ones are empty."""
        consistency = _format_cell(self.core_consistency, ".0f")
        if self.core_consistency is not None and self.core_consistency < 0:
            consistency = "< 0"
        remark = ""
        if self.degenerate:
            remark = "degenerate"
        elif self.has_copy:
            remark = "a copy"
        return {
            "rank": f"→ {self.rank}" if is_selected else str(self.rank),
            "at least": _format_cell(self.lower),
            "error": _format_cell(self.relative_error),
            "at most": _format_cell(self.upper),
            "held out": _format_cell(self.held_out_error),
            "deviance": _format_cell(self.deviance, ".7g"),
            "gain": _format_cell(self.gain, ".3g"),
            "consistency": consistency,
            "agreement": _format_cell(self.agreement, ".2f"),
            "replication": _format_cell(self.replication, ".3f"),
            "": remark,
        }


def _format_cell(value: float | None, format_spec: str = ".4g") -> str:
    """Return `value` formatted for a table, or "" if it is None."""
    return "" if value is None else format(value, format_spec)


@dataclass(frozen=True, eq=False, repr=False)
class RankChoice(SummaryMixin):
    """A recommended rank, with its fit and the evidence.

    Attributes:
        fit: A full fit of that rank: a `CPFit`, or from `select_parafac2_rank` a `Parafac2Fit`.
        reason: Text that explains why this rank was selected.
        doubts: A description of each weakness of the evidence, if it has any.
        evidence: The bounds and diagnostics of each rank that was examined.
        alternatives: Other ranks that weak evidence does not exclude.
    """

    # The attributes that --json prints, in order.
    json_fields: ClassVar[tuple[str, ...]] = (
        "rank", "reason", "is_weak", "doubts", "candidates", "evidence",
    )  # fmt: skip

    fit: Any
    reason: str
    doubts: tuple[str, ...]
    evidence: tuple[RankEvidence, ...]
    alternatives: tuple[int, ...] = ()

    @property
    def rank(self) -> int:
        """The recommended rank."""
        return int(self.fit.rank)

    @property
    def candidates(self) -> tuple[int, ...]:
        """The recommended rank and its `alternatives`, in increasing order."""
        return tuple(sorted({self.rank, *self.alternatives}))

    @property
    def is_weak(self) -> bool:
        """Whether there are `doubts`."""
        return bool(self.doubts)

    def caveat(self) -> str:
        """Return text that lists the `doubts`, and the `candidates` if there are several."""
        text = f"The evidence is weak: {'; '.join(self.doubts)}."
        if self.alternatives:
            text += f" The candidates are ranks {format_list(self.candidates)}."
        return text

    def build_summary(self) -> Summary:
        """Return the summary: a table of the evidence by rank, the reason and any caveat."""
        rows = [
            evidence.format_table_row(is_selected=evidence.rank == self.rank)
            for evidence in self.evidence
        ]
        headings = tuple(heading for heading in rows[0] if any(row[heading] for row in rows))
        table = [headings, *(tuple(row[heading] for heading in headings) for row in rows)]
        notes = [self.reason, self.caveat()] if self.is_weak else [self.reason]
        title = (
            f"{self.fit.model_name} rank {self.rank} for a {format_shape(self.fit.shape)} tensor"
        )
        return Summary(title, {}, notes, table)


def get_fit_caveats(fit: CPFit) -> list[str]:
    """Return an entry for `RankChoice.doubts` if `fit` is degenerate or did not converge."""
    if fit.degenerate_components:
        return ["the fit is degenerate, so it approximates but its components mean nothing"]
    return [] if fit.converged else ["the fit did not converge"]
