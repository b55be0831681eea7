"""The result of `bootstrap`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

from polyad.algebra import Array
from polyad.fitting.tables import build_slice_table
from polyad.models.layout import Layout
from polyad.summary import Summary, SummaryMixin, format_components, format_numbers
from polyad.validation.groups import format_group_fields

if TYPE_CHECKING:
    import pandas as pd


class Intervals(NamedTuple):
    """Estimates with their confidence limits and standard errors, as arrays of one shape.

    Complex limits bound the real and imaginary parts separately.
    """

    estimate: Array
    lower: Array
    upper: Array
    standard_errors: Array


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap(SummaryMixin):
    """Bootstrap confidence intervals for each entry of a CP or PARAFAC2 fit's factors.

    Attributes:
        layout: The labels of the data.
        mode: The mode that was resampled.
        level: The confidence level: the probability that an interval contains its true value.
        n_resamples: The number of refits.
        factors: The intervals of each mode's unit columns. The phase of an unconstrained complex
            column is arbitrary, so they hold for a true column aligned by `performance_index`.
        scores: The intervals of `fit.scores(mode)`, which include each component's weight.
        unbounded: The components that the data does not determine, or that are degenerate. Their
            standard errors are infinite.
        angles: For each vandermonde mode, the intervals of arg z for its generators, in radians.
        groups: The index of each sample's group, given or detected, with −1 for an unobserved
            sample. It is None if every sample was treated as independent.
    """

    # The attributes that --json prints, in order.
    json_fields: ClassVar[tuple[str, ...]] = (
        "level", "n_resamples", "lower", "upper", "standard_errors", "unbounded", "groups",
    )  # fmt: skip

    layout: Layout
    mode: int
    level: float
    n_resamples: int
    factors: tuple[Intervals, ...]
    scores: Intervals
    unbounded: tuple[int, ...]
    angles: dict[int, Intervals]
    groups: Array | None = None

    @property
    def lower(self) -> list[Array]:
        """The lower confidence limits, for each of `fit.factors`."""
        return [intervals.lower for intervals in self.factors]

    @property
    def upper(self) -> list[Array]:
        """The upper confidence limits, for each of `fit.factors`."""
        return [intervals.upper for intervals in self.factors]

    @property
    def standard_errors(self) -> list[Array]:
        """The standard errors, for each of `fit.factors`."""
        return [intervals.standard_errors for intervals in self.factors]

    def to_dataframe(self, mode: int | str = 0) -> "pd.DataFrame":
        """Return a mode's loadings, or the resampled mode's scores, with their intervals.

        There is a row per slice. The columns have two levels: "estimate", "lower", "upper" or
        "standard_errors", and then the component.
        """
        import pandas as pd  # noqa: PLC0415

        mode = self.layout.resolve_mode(mode)
        intervals = self.scores if mode == self.mode else self.factors[mode]
        tables = {
            name: build_slice_table(self.layout, mode, values)
            for name, values in intervals._asdict().items()
        }
        return pd.concat(tables, axis=1)

    def tables(self) -> dict[str, "pd.DataFrame"]:
        """Return the tables of a CSV export, by name: "intervals_<mode>" and "angles_<mode>"."""
        import pandas as pd  # noqa: PLC0415

        tables = {}
        for mode in self._modes_with_intervals:
            table = self.to_dataframe(mode)
            table.columns = [f"{name}_{component}" for name, component in table.columns.to_numpy()]
            tables[f"intervals_{mode}"] = table
        for mode, intervals in self.angles.items():
            tables[f"angles_{mode}"] = pd.DataFrame(intervals._asdict()).rename_axis("component")
        return tables

    @property
    def _modes_with_intervals(self) -> list[int]:
        """All modes except that of PARAFAC2's profiles, whose intervals are NaN."""
        return [
            mode
            for mode, intervals in enumerate(self.factors)
            if not np.isnan(intervals.estimate).all()
        ]

    def build_summary(self) -> Summary:
        """Return the summary: the standard error of each unit column, about in radians.

        It also lists those of any generators' angles, and the components that have no bounds.
        """
        dims = self.layout.dims
        fields = {}
        for mode in self._modes_with_intervals:
            finite_errors = np.nan_to_num(self.standard_errors[mode], posinf=0)
            column_errors = np.linalg.norm(finite_errors, axis=0)
            column_errors[list(self.unbounded)] = np.inf
            fields[dims[mode]] = format_numbers(column_errors)
        notes = [
            "A mode's figures are the standard errors of whole unit columns, about in radians."
        ]
        if len(fields) < len(self.factors):
            notes.append("The profiles have no intervals, since each belongs to one slice.")
        for mode, intervals in self.angles.items():
            fields[f"arg z in {dims[mode]}"] = format_numbers(intervals.standard_errors)
        if self.unbounded:
            notes.append(f"The data sets no bounds on {format_components(self.unbounded)}.")
        mode_name = self.layout.format_mode_name(self.mode)
        title = f"{100 * self.level:g}% intervals from {self.n_resamples} resamples of {mode_name}"
        return Summary(title, format_group_fields(self.groups) | fields, notes)
