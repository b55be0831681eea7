"""The base classes `Result`, of everything that can be saved, and `Fit`, of all fitted models."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

from polyad.algebra import Array
from polyad.errors import ConvergenceWarning, InputError
from polyad.fitting.records import Record, build_field_error, parse_integers, parse_text_mapping
from polyad.fitting.specification import ModelSpecification
from polyad.models.layout import Layout
from polyad.solvers.loop import Status
from polyad.summary import Summary, SummaryMixin, format_count

if TYPE_CHECKING:
    import pandas as pd

_CONVERGENCE_MESSAGES = {
    Status.MAX_ITER: "The error was still decreasing at the last iteration. Raise max_iter.",
    Status.STALLED: "No step lowered the error, yet the fit is not stationary. Try a lower rank.",
}
"""The text of the `ConvergenceWarning` for each status that causes one."""

MAX_RELATIVE_ERROR = 1e100
"""A saved relative error must be below this. No fit reaches it, so such a file is corrupt."""


class SquaredErrorMixin:
    """Provides `squared_error` for a class with the attributes `relative_error` and `norm`."""

    relative_error: float
    norm: float

    @property
    def squared_error(self) -> float:
        """‖X − M‖². At extreme scales it overflows or underflows, and `relative_error` does not."""
        distance = self.relative_error * self.norm
        return distance * distance


class Result(SummaryMixin, SquaredErrorMixin):
    """The base class of fits and clusterings: their errors, layout and serialisation.

    Attributes:
        kind: Identifies the class in a saved file.
        relative_error: ‖X − M‖ / ‖X‖, or 0 if X is all zeros.
        norm: ‖X‖.
        history: The relative error after each iteration.
        layout: The names, coordinates and missing entries of the data.
    """

    kind: ClassVar[str]
    history: Array
    layout: Layout

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the data. For PARAFAC2, mode 1 has the size of the longest slice."""
        return self.layout.shape

    @abstractmethod
    def to_tables(self) -> list[tuple[str, "pd.DataFrame"]]:
        """Return the tables of a CSV export, as (name of the tabulated quantity, DataFrame)."""

    def get_export_factors(self) -> tuple[Array, ...]:
        """Return the (Iₙ, Rₙ) factor of each mode for a MATLAB export, or () if there are none.

        The base class always returns ().
        """
        return ()

    def to_export_record(self) -> Record:
        """Return the record for a MATLAB export: `kind`, `relative_error`, `norm` and `history`.

        Subclasses add their model's arrays and options.
        """
        header = {"kind": self.kind, "relative_error": self.relative_error, "norm": self.norm}
        return Record(header, {"history": self.history})

    def to_record(self) -> Record:
        """Return everything that `from_record` needs, apart from the layout."""
        return self.to_export_record()

    @classmethod
    def from_record(cls, record: Record, layout: Layout) -> Self:
        """Return the result that `to_record` stored, for data with this `layout`.

        Raises:
            InputError: If a field or an array is absent or invalid.
        """
        return cls(**cls._read_fields(record, layout))

    @classmethod
    def _read_fields(cls, record: Record, layout: Layout) -> dict[str, Any]:
        """Read and validate the constructor's arguments from `record`. Subclasses add theirs."""
        history = record.read_array("history", (None,), "iuf")
        if not (history >= 0).all():
            raise InputError(f"Invalid array 'history': expected values >= 0, got {history.min()}.")
        relative_error = record.read_nonnegative("relative_error")
        if relative_error >= MAX_RELATIVE_ERROR:
            expected = f"a number below {MAX_RELATIVE_ERROR:g}"
            raise build_field_error("relative_error", expected, relative_error)
        return {
            "relative_error": relative_error,
            "norm": record.read_nonnegative("norm"),
            "history": history,
            "layout": layout,
        }


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fit(Result):
    """The base class of CP, Tucker and PARAFAC2 fits.

    Attributes:
        model_name: The kind of model, for display.
        specification: The ranks, constraints, loss and penalties that the model was fitted with.
        status: Why the fit stopped.
        plan: How it was fitted, for display. A fit that version 0.1.0 saved has None.
    """

    model_name: ClassVar[str]
    relative_error: float
    norm: float
    history: Array
    layout: Layout
    specification: ModelSpecification
    status: Status
    plan: Summary | None = None

    @property
    def constraints(self) -> dict[int, str]:
        """The display name of each constrained mode's constraint."""
        return self.specification.format_constraints()

    @property
    def loss(self) -> str:
        """The name of the minimised loss. Except in `history`, errors are still least squares."""
        return self.specification.loss

    @property
    def ridge(self) -> float:
        """The ridge coefficient that the model was fitted with. Its errors exclude the penalty."""
        return self.specification.ridge or 0.0

    @property
    def converged(self) -> bool:
        """Whether the status is "converged"."""
        return self.status is Status.CONVERGED

    @property
    def n_iter(self) -> int:
        """The number of iterations."""
        return len(self.history)

    def get_warnings(self) -> list[Warning]:
        """Return the warnings that apply to the fit: one if it hit `max_iter` or stalled."""
        if self.status not in _CONVERGENCE_MESSAGES:
            return []
        return [ConvergenceWarning(_CONVERGENCE_MESSAGES[self.status])]

    def _format_accuracy_and_status(self) -> dict[str, str]:
        """Return the summary's fields "relative error", "squared error" and "status"."""
        explained_percent = 100 * (1 - self.relative_error**2)
        return {
            "relative error": (
                f"{self.relative_error:.6g} (explains {explained_percent:.4f}% of ‖X‖²)"
            ),
            "squared error": f"{self.squared_error:.6g}",
            "status": f"{self.status} after {format_count(self.n_iter, 'iteration')}",
        }

    def to_export_record(self) -> Record:
        """Return the base record plus the solver's `status`, as text."""
        return super().to_export_record() | Record({"status": str(self.status)})

    def to_record(self) -> Record:
        """Return the base record plus the plan's summary and the model specification."""
        plan = None if self.plan is None else {"title": self.plan.title, "lines": self.plan.fields}
        return super().to_record() | Record({"plan": plan}) | self.specification.to_record()

    @classmethod
    def _read_fields(cls, record: Record, layout: Layout) -> dict[str, Any]:
        """Read the constructor's arguments, adding the specification, status and plan."""
        return super()._read_fields(record, layout) | {
            "specification": ModelSpecification.from_record(record, layout),
            "status": record.read_field("status", Status, f"one of {[*map(str, Status)]}"),
            "plan": record.read_optional_field(
                "plan",
                lambda plan: Summary(str(plan["title"]), parse_text_mapping(plan["lines"])),
                'an object with "title" and "lines"',
            ),
        }


def read_start_errors(record: Record) -> tuple[float, ...]:
    """Return the relative error of each start, from the `record` of a saved fit."""
    return record.read_field(
        "start_errors", lambda errors: tuple(map(float, errors)), "a list of numbers"
    )


def read_degenerate_components(record: Record) -> tuple[tuple[int, ...], ...]:
    """Return the indices of each group of diverging components, from the `record` of a fit."""
    return record.read_field(
        "degenerate_components",
        lambda groups: tuple(map(parse_integers, groups)),
        "a list of lists of components",
    )
