"""Detection of a code for missing values, such as 1e20 or −9999, that was read as data."""

from typing import Any, NamedTuple

import numpy as np

from polyad.problems.entry_weights import compute_observed_mask, validate_entry_weights
from polyad.tensors.inputs import TensorInput

MIN_FILL_RATIO = 50
"""The multiple of every other magnitude from which the largest one may be a fill value."""


class FillValue(NamedTuple):
    """A value that is far outside the range of all other entries.

    Attributes:
        value: The value.
        entry_count: The number of entries of its magnitude.
        ratio: Its magnitude over the largest other one.
    """

    value: float
    entry_count: int
    ratio: float

    def format_description(self) -> str:
        """Return a clause that names the value and gives the remedy."""
        return (
            f"the value {self.value:g}, in {self.entry_count:,} of the entries, is "
            f"{self.ratio:.3g} times as large as any other, so set it to NaN if it marks "
            "missing entries"
        )


def find_fill_value(
    tensor_input: TensorInput, mask: Any = None, entry_weights: Any = None
) -> FillValue | None:
    """Return the observed value that exceeds all others `MIN_FILL_RATIO` times, or else None.

    Only real NumPy arrays are searched. Entries with a weight of 0 are ignored.
    """
    if not tensor_input.is_dense or tensor_input.values.dtype.kind not in "fi":
        return None
    layout = tensor_input.layout
    is_included = compute_observed_mask(tensor_input.values, mask, layout)
    if entry_weights is not None:
        is_included &= validate_entry_weights(entry_weights, layout) > 0
    values = np.asarray(tensor_input.values)

    def find_extreme_value() -> float:
        """Return the included value of the largest magnitude, without a copy of the values."""
        bounds = (reduce(values, where=is_included, initial=0) for reduce in (np.max, np.min))
        return max(map(float, bounds), key=abs)

    value = find_extreme_value()
    included_count = np.count_nonzero(is_included)
    is_included &= values < abs(value)
    is_included &= values > -abs(value)
    next_magnitude = abs(find_extreme_value())
    if not next_magnitude or abs(value) < MIN_FILL_RATIO * next_magnitude:
        return None
    entry_count = int(included_count - np.count_nonzero(is_included))
    return FillValue(value, entry_count, abs(value) / next_magnitude)
