"""Groups of dependent samples, which halves and resamples keep together."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from polyad.algebra import Array
from polyad.errors import InputError
from polyad.models.layout import Layout
from polyad.summary import format_count, format_list

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False)
class SampleGroups:
    """A partition of the observed samples into groups that are independent of each other.

    Attributes:
        indices: The group of each sample, numbered from 0 in order of first appearance.
        is_detected: Whether the groups were inferred from residuals, rather than given.
    """

    indices: Array
    is_detected: bool = False

    @classmethod
    def from_labels(cls, labels: Array, *, is_detected: bool = False) -> "SampleGroups":
        """Group the samples that have equal integer `labels`."""
        _, first_indices, inverse = np.unique(labels, return_index=True, return_inverse=True)
        return cls(np.argsort(np.argsort(first_indices))[inverse], is_detected)

    @property
    def group_count(self) -> int:
        """The number of groups."""
        return int(self.indices.max()) + 1

    @property
    def has_replicates(self) -> bool:
        """Whether any group has more than one sample."""
        return self.group_count < len(self.indices)

    @property
    def variance_correction(self) -> float:
        """Bessel's correction, without which a bootstrap of few groups gives too low a variance."""
        return self.group_count / (self.group_count - 1)

    def draw_resample(self, rng: np.random.Generator) -> Array:
        """Draw the groups with replacement, and return their samples' ascending indices."""
        group_count = self.group_count
        draw_counts = np.bincount(rng.integers(group_count, size=group_count), None, group_count)
        return np.repeat(np.arange(len(self.indices)), draw_counts[self.indices])

    def draw_halves(self, rng: np.random.Generator) -> tuple[Array, Array]:
        """Return the sample indices of two halves, each with one of every two adjacent groups."""
        # For each pair, the position (0 or 1) of the group that goes to the first half.
        selected_positions = rng.integers(2, size=(self.group_count + 1) // 2)
        is_in_first_half = selected_positions[self.indices // 2] == self.indices % 2
        return np.flatnonzero(is_in_first_half), np.flatnonzero(~is_in_first_half)

    def expand_indices(self, layout: Layout, mode: int) -> Array | None:
        """Return `indices` with −1 for unobserved samples, or None if there are no replicates."""
        return layout.insert_unobserved(mode, self.indices, -1) if self.has_replicates else None

    def format_size(self) -> str:
        """Return text such as "24 samples" or "24 samples in 6 groups", for an error message."""
        text = format_count(len(self.indices), "sample")
        if self.has_replicates:
            text += f" in {format_count(self.group_count, 'group')}"
            if self.is_detected:
                text += " (detected from near-identical residuals; groups= overrides them)"
        return text


def format_group_fields(group_indices: Array | None) -> dict[str, str]:
    """Return a summary's field for the result of `SampleGroups.expand_indices`, if not None."""
    if group_indices is None:
        return {}
    sample_count = np.count_nonzero(group_indices >= 0)
    return {"groups": f"{group_indices.max() + 1}, of {sample_count} samples, each kept together"}


def validate_groups(groups: Any, layout: Layout, mode: int) -> SampleGroups | None:
    """Convert the argument `groups` for the observed slices of `mode`. None is kept.

    Args:
        groups: One label per sample; a pandas Series, `DataArray` or mapping, which is aligned by
            the samples' labels; or the name of a coordinate along `mode`.
        layout: The layout of the data.
        mode: The sample mode.

    Raises:
        InputError: Unless `groups` gives exactly one label for each observed sample.
    """
    if groups is None:
        return None
    import pandas as pd  # noqa: PLC0415

    if isinstance(groups, str):
        groups = _get_coordinate(groups, layout, mode)
    if not isinstance(groups, Mapping) and np.asarray(groups, object).ndim != 1:
        raise InputError(
            "groups must be one-dimensional, with a label for each sample, but has shape "
            f"{np.asarray(groups, object).shape}."
        )
    series = groups.to_pandas() if hasattr(groups, "to_pandas") else groups
    if isinstance(series, pd.Series | Mapping):
        series = _align_by_label(pd.Series(series), layout, mode)
    if len(series) != layout.shape[mode]:
        raise InputError(
            f"groups must have a label for each of the {layout.shape[mode]} samples of "
            f"{layout.format_mode_name(mode)}, but has {len(series)}."
        )
    try:
        codes = layout.drop_unobserved(mode, pd.factorize(pd.Series(series))[0])
    except TypeError as error:
        raise InputError(f"groups must hold numbers or strings, but has an {error}.") from error
    if (codes < 0).any():
        sample_labels = layout.drop_unobserved(mode, layout.get_coordinates(mode))
        raise InputError(
            "groups must have a label for every sample, but has a missing value for "
            f"{format_list(sample_labels[codes < 0], 5)}."
        )
    return SampleGroups.from_labels(codes)


def _get_coordinate(name: str, layout: Layout, mode: int) -> Array:
    """Return the values of the coordinate `name`, which must lie along `mode` alone."""
    dim = layout.dims[mode]
    coordinates = {
        coordinate_name: values
        for coordinate_name, (dims, values) in layout.annotations.auxiliary_coords.items()
        if dims == (dim,)
    }
    if dim in layout.coords:
        coordinates[dim] = layout.coords[dim]
    if name not in coordinates:
        raise InputError(
            f"groups must name a coordinate along {layout.format_mode_name(mode)}, but is "
            f"{name!r}. X has {format_list(map(repr, coordinates)) if coordinates else 'none'}."
        )
    return coordinates[name]


def _align_by_label(series: "pd.Series[Any]", layout: Layout, mode: int) -> "pd.Series[Any]":
    """Return `series` in the order of the samples, whose labels are compared as text.

    If the labels do not match, and `series` or `mode` has only default ones, the order is kept.
    """
    import pandas as pd  # noqa: PLC0415

    sample_labels = pd.Index(list(layout.get_coordinates(mode))).to_flat_index().map(str)
    series_labels = series.index.to_flat_index().map(str)
    if series_labels.equals(sample_labels):
        return series
    is_listed = sample_labels.isin(series_labels)
    if is_listed.all() and series_labels.is_unique:
        return series.set_axis(series_labels).reindex(sample_labels)
    if layout.dims[mode] not in layout.coords or series.index.equals(pd.RangeIndex(len(series))):
        return series
    if is_listed.all():
        problem = f"repeats {format_list(series_labels[series_labels.duplicated()], 5)}"
    else:
        problem = f"lacks {format_list(sample_labels[~is_listed], 5)}"
    raise InputError(
        f"groups must list each label of {layout.format_mode_name(mode)} once, but {problem}. "
        "To match the samples by position, pass an array."
    )
