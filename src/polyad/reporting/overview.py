"""Summary statistics of a tensor, for `polyad info` and for reports."""

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from polyad.models.labeled import LabelledTensor
from polyad.problems.input_validation import validate_data
from polyad.summary import Summary, SummaryMixin


@dataclass(frozen=True, eq=False, repr=False)
class DataOverview(SummaryMixin):
    """A labelled tensor with its norm, its range and its number of missing entries.

    Attributes:
        tensor: The data.
        norm: ‖X‖, over the observed entries.
        value_range: The minimum and the maximum, or None for complex data.
        n_missing: The number of missing entries.
        is_complete: Whether the data has no missing entries, apart from wholly unobserved slices.
        layout_fields: The layout's summary fields, such as that of the missing entries.
    """

    tensor: LabelledTensor
    norm: float
    value_range: tuple[float, float] | None
    n_missing: int
    is_complete: bool
    layout_fields: dict[str, str]

    @classmethod
    def from_tensor(cls, X: LabelledTensor, mask: Any = None) -> "DataOverview":
        """Validate `X` and compute its statistics. `mask` is True where X was observed."""
        data = validate_data(X, mask)
        value_range = None
        if data.dtype.kind != "c":
            values = X.data.data if X.is_incomplete else X.data
            if isinstance(values, np.ndarray):
                value_range = (float(np.nanmin(values)), float(np.nanmax(values)))
            else:
                value_range = (float(values.min()), float(values.max()))
        layout_fields = {  # `build_summary` describes the modes in more detail.
            name: text for name, text in data.layout.get_summary_fields().items() if name != "modes"
        }
        return cls(
            tensor=X,
            norm=data.norm,
            value_range=value_range,
            n_missing=data.layout.n_missing,
            is_complete=data.is_complete,
            layout_fields=layout_fields,
        )

    @property
    def _real_values(self) -> Any:
        """The stored values as a NumPy array, or None if they are complex or not in memory."""
        values = self.tensor.data.data if self.tensor.is_sparse else self.tensor.data
        return values if isinstance(values, np.ndarray) and self.value_range else None

    @cached_property
    def negative_fraction(self) -> float | None:
        """The fraction of ‖X‖² that is in negative entries, or None if it is not known."""
        values = self._real_values
        if values is not None and self.norm:
            return float(((values[values < 0] / self.norm) ** 2).sum())
        is_nonnegative = self.value_range is not None and self.value_range[0] >= 0
        return 0.0 if is_nonnegative else None

    @property
    def is_sparse_counts(self) -> bool:
        """Whether the data is in memory, and consists of integers ≥ 0 of which most are 0."""
        values = self._real_values
        if values is None or self.negative_fraction != 0:
            return False
        positive_values = values[values > 0]
        observed_count = prod(self.tensor.shape) - self.n_missing
        is_mostly_zero = 2 * positive_values.size < observed_count
        return is_mostly_zero and not np.mod(positive_values, 1.0).any()

    def to_json_fields(self) -> dict[str, Any]:
        """Return the fields that `polyad info --json` prints."""
        X = self.tensor
        return {
            "shape": X.shape,
            "dtype": str(X.data.dtype),
            "dims": X.dims,
            "coords": X.coords,
            "norm": self.norm,
            "range": self.value_range,
            "n_missing": self.n_missing,
            "reading": X.reading,
        }

    def build_summary(self) -> Summary:
        """Return the summary: the modes' sizes, the range of values, the norm and the layout."""
        tensor_summary = self.tensor.build_summary()
        fields = {
            f"{dim} (mode {mode})": tensor_summary.fields[dim]
            for mode, dim in enumerate(self.tensor.dims)
        }
        if self.value_range is not None:
            minimum, maximum = self.value_range
            fields["values"] = f"from {minimum:.6g} to {maximum:.6g}"
        fields["norm"] = f"{self.norm:.6g}"
        return Summary(tensor_summary.title, fields | self.layout_fields)
