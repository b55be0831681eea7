"""`Parafac2Fit`, the result of `parafac2`."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from polyad.algebra import Array
from polyad.errors import DegeneracyWarning
from polyad.fitting.multistart import TIE_RTOL
from polyad.fitting.parafac2.cut_peaks import find_cut_peaks
from polyad.fitting.parafac2.plan import ResolvedParafac2Specification
from polyad.fitting.records import Record, build_field_error, to_storable_array
from polyad.fitting.results import Fit, read_degenerate_components, read_start_errors
from polyad.fitting.tables import build_slice_table
from polyad.models.common import copy_read_only
from polyad.models.layout import Layout
from polyad.problems.parafac2 import LOADINGS_MODE, PROFILES_MODE, SCORES_MODE
from polyad.solvers.degeneracy import format_degenerate_groups
from polyad.solvers.loop import Status
from polyad.summary import Summary, format_count, format_list, format_numbers

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Parafac2Fit(Fit):
    """A PARAFAC2 fit, whose model of slice k is `(profiles[k] * raw_scores[k]) @ loadings.T`.

    The rows of unobserved slices, rows and columns are NaN.

    Attributes:
        raw_scores: (K, R): `scores`, with the size in the observed rows where a peak is cut.
        profiles: For each slice, (Iₖ, R) unit columns, whose inner products are the same in all.
        loadings: (J, R) unit columns, which are common to all slices.
        positions: For each slice, the coordinates of its rows.
        start_errors: The relative error of each start. All but the first were stopped early.
        degenerate_components: The groups of components that diverge and cancel, by column index.
    """

    # The attributes that --json prints, in order.
    json_fields: ClassVar[tuple[str, ...]] = (
        "rank", "shape", "relative_error", "squared_error", "norm", "status", "converged", "n_iter",
        "history", "start_errors", "constraints", "degenerate_components", "weights", "scores",
        "profiles", "positions", "loadings",
    )  # fmt: skip

    kind = "parafac2"
    model_name = "PARAFAC2"

    raw_scores: Array
    profiles: tuple[Array, ...]
    loadings: Array
    positions: tuple[Array, ...]
    start_errors: tuple[float, ...]
    degenerate_components: tuple[tuple[int, ...], ...]

    @cached_property
    def scores(self) -> Array:
        """(K, R): the size of each component in each slice, the largest component first.

        It is NaN where missing rows cut the peak, or one that overlaps it.
        """
        scores = np.where(self._is_cut, np.nan, self.raw_scores)
        return copy_read_only(scores, self.raw_scores.dtype)

    @cached_property
    def _is_cut(self) -> Array:
        """(K, R): True for each score that missing rows leave undetermined."""
        loadings = self.layout.drop_unobserved(LOADINGS_MODE, self.loadings).astype(float)
        row_count = int(np.count_nonzero(~np.isnan(np.vstack(self.profiles)[:, 0])))
        n_observed = sum(self.heights) * len(self.loadings) - self.layout.n_missing
        residual_dof = max(n_observed - self.rank * (row_count + len(loadings) - self.rank), 1)
        noise_std = self.relative_error * self.norm / residual_dof**0.5
        noise_stds = noise_std * np.linalg.norm(np.linalg.pinv(loadings), axis=1)
        return find_cut_peaks(self.raw_scores, self.profiles, self.positions, noise_stds)

    @property
    def rank(self) -> int:
        """The number of components."""
        return int(self.raw_scores.shape[1])

    @property
    def weights(self) -> Array:
        """The norms of the components, descending."""
        return np.asarray(np.hypot.reduce(np.nan_to_num(self.raw_scores), initial=0))

    @property
    def heights(self) -> list[int]:
        """The number of rows of each slice."""
        return [len(profiles) for profiles in self.profiles]

    def to_slices(self) -> list[Array]:
        """Return the model of each slice, as a matrix of shape (Iₖ, J)."""
        return [
            (profiles * scores) @ self.loadings.T
            for profiles, scores in zip(self.profiles, self.raw_scores, strict=True)
        ]

    def to_dataframe(self, mode: int | str = 0) -> "pd.DataFrame":
        """Return the scores (mode 0), all profiles (mode 1) or the loadings (mode 2) as a table.

        It has a column for each component, and is indexed by the mode's coordinates. The profiles
        are indexed by slice and row.
        """
        import pandas as pd  # noqa: PLC0415

        layout = self.layout
        mode_index = layout.resolve_mode(mode)
        if mode_index != PROFILES_MODE:
            factor = self.scores if mode_index == SCORES_MODE else self.loadings
            return build_slice_table(layout, mode_index, factor)
        slice_labels = layout.get_coordinates(SCORES_MODE).repeat(self.heights)
        row_labels = np.concatenate(self.positions)
        index = pd.MultiIndex.from_arrays([slice_labels, row_labels], names=layout.dims[:2])
        columns = pd.RangeIndex(self.rank, name="component")
        return pd.DataFrame(np.vstack(self.profiles), index, columns)

    @property
    def cut_slices(self) -> list[int]:
        """The indices of the slices in which missing rows cut a peak."""
        return [int(index) for index in np.flatnonzero(self._is_cut.any(axis=1))]

    def get_warnings(self) -> list[Warning]:
        """Return the warnings of degeneracy, non-convergence and `cut_slices` that apply."""
        fit_warnings = super().get_warnings()
        if cut_slices := self.cut_slices:
            labels = format_list(self.layout.get_coordinates(SCORES_MODE)[cut_slices])
            message = (
                "Entire rows are missing from a peak, so its size cannot be determined in these "
                f"slices: {labels}. Its scores there are NaN, as are those of overlapping peaks."
            )
            fit_warnings.append(UserWarning(message))
        if self.status is Status.DEGENERATE:
            message = (
                f"Least squares appears to have no minimum at rank {self.rank}. "
                f"{format_degenerate_groups(self.degenerate_components)} The reported error is "
                "correct, but those components cannot be interpreted individually. Try a lower "
                "rank, or constraints."
            )
            fit_warnings.insert(0, DegeneracyWarning(message))
        return fit_warnings

    def notes(self) -> list[str]:
        """Return each warning's text, and notes on too few slices or an unconfirmed minimum."""
        notes = [str(warning) for warning in self.get_warnings()]
        min_slice_count = ResolvedParafac2Specification.min_sample_count
        observed_slice_count = len(self.layout.drop_unobserved(SCORES_MODE, self.raw_scores))
        if self.rank > 1 and observed_slice_count < min_slice_count:
            notes.append(
                f"With fewer than {min_slice_count} slices, other components may fit as well."
            )
        best_error, *other_errors = self.start_errors
        max_tied_squared_error = (1 + TIE_RTOL) * best_error**2 + 1e3 * np.finfo(float).eps
        if other_errors and min(other_errors) ** 2 > max_tied_squared_error:
            notes.append("No other start came near this error. More (n_init) may find a lower one.")
        return notes

    def build_summary(self) -> Summary:
        """Return the summary: the slices' sizes, errors, status, constraints and weights."""
        row_counts = self.heights
        column_count = self.shape[2]
        # This shape has the true number of entries, to which the missing fraction refers.
        stacked_layout = replace(self.layout, shape=(sum(row_counts), 1, column_count))
        fields = stacked_layout.get_summary_fields() | self._format_accuracy_and_status()
        if self.layout.has_named_modes:
            fields["shifting"] = self.layout.dims[PROFILES_MODE]
        if len(self.start_errors) > 1:
            fields["status"] += f", best of {len(self.start_errors)} starts"
        if self.constraints:
            factor_names = format_list(
                "scores" if mode == SCORES_MODE else "loadings" for mode in self.constraints
            )
            fields["constraints"] = f"nonnegative {factor_names}"
        fields["weights"] = format_numbers(self.weights)
        row_range = " to ".join(map(str, sorted({min(row_counts), max(row_counts)})))
        title = (
            f"PARAFAC2 fit of rank {self.rank} to {format_count(len(row_counts), 'slice')} of "
            f"{row_range} rows and {format_count(column_count, 'column')}"
        )
        return Summary(title, fields, self.notes())

    def to_tables(self) -> list[tuple[str, "pd.DataFrame"]]:
        """Return the tables "score", "profile" and "loading", each paired with that name."""
        return [
            (heading, self.to_dataframe(mode).add_prefix(f"{heading}_"))
            for mode, heading in enumerate(["score", "profile", "loading"])
        ]

    def to_export_record(self) -> Record:
        """Return the model and its errors, with the rows of all slices stacked vertically."""
        header = {
            "start_errors": self.start_errors,
            "degenerate_components": self.degenerate_components,
            # This is for other programs. Loading takes it from the specification.
            "constraints": self.constraints,
        }
        arrays = {
            "scores": self.scores,
            "profiles": np.vstack(self.profiles),
            "loadings": self.loadings,
            "positions": to_storable_array(np.concatenate(self.positions)),
            "heights": np.array(self.heights),
        }
        return super().to_export_record() | Record(header, arrays)

    def to_record(self) -> Record:
        # `scores` follows from these, so a saved fit needs no second array.
        return super().to_record() | Record({}, {"scores": self.raw_scores})

    @classmethod
    def _read_fields(cls, record: Record, layout: Layout) -> dict[str, Any]:
        """Read the constructor's arguments from `record`, splitting the profiles by slice."""
        fields = super()._read_fields(record, layout)
        if len(layout.shape) != 3:
            raise build_field_error("shape", "3 sizes", layout.shape)
        slice_count, _, column_count = layout.shape
        rank = fields["specification"].rank
        row_ends = record.read_array("heights", (slice_count,), "iu").cumsum()
        row_count = int(row_ends[-1])
        profiles = record.read_array("profiles", (row_count, rank), "f")
        positions = record.read_array("positions", (row_count,))
        return fields | {
            "raw_scores": record.read_array("scores", (slice_count, rank), "f"),
            "profiles": tuple(np.split(profiles, row_ends[:-1])),
            "loadings": record.read_array("loadings", (column_count, rank), "f"),
            "positions": tuple(np.split(positions, row_ends[:-1])),
            "start_errors": read_start_errors(record),
            "degenerate_components": read_degenerate_components(record),
        }
