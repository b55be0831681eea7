"""The metadata of a tensor: its shape, mode names, coordinates and unobserved slices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from polyad.algebra import Array
from polyad.checks import validate_mode_index
from polyad.errors import InputError
from polyad.models.annotations import (
    READING_ATTRIBUTE_PREFIX,
    SCALE_COORDINATE_PREFIX,
    XarrayAnnotations,
)
from polyad.models.device import Device
from polyad.models.frames import FrameIndexer, is_pandas_object
from polyad.summary import format_list, format_numbers


@dataclass(frozen=True, eq=False)
class Layout:
    """The metadata of the user's tensor, which results retain.

    Attributes:
        shape: The size of each mode.
        dims: The name of each mode.
        coords: The coordinates of each mode that has any, by mode name.
        unobserved: The indices of the slices with no observed entry, for each mode that has any.
        n_missing: The number of missing entries.
        had_mask: Whether entries are missing and `mask=` was passed, so that the data alone may not
            identify them.
        source: The file or directory that the data was read from.
        device: The device of the data, if it is a PyTorch or CuPy array.
        reading: How `load` interpreted the file and what was excluded, as fields of a summary.
        scales: The divisor that `preprocess` applied to each slice of a mode, by mode name.
        annotations: The auxiliary coordinates and the attributes of a `DataArray`.
    """

    shape: tuple[int, ...]
    dims: tuple[str, ...]
    coords: Mapping[str, Array] = field(default_factory=dict)
    unobserved: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    n_missing: int = 0
    had_mask: bool = False
    source: Path | None = None
    device: Device | None = None
    reading: Mapping[str, str] = field(default_factory=dict)
    scales: Mapping[str, Array] = field(default_factory=dict)
    annotations: XarrayAnnotations = field(default_factory=XarrayAnnotations)

    @classmethod
    def from_data(cls, X: Any, shape: Sequence[int]) -> "Layout":
        """Return the layout of `X`, whose values form a tensor of this `shape`.

        Labels are read from a `DataArray`, a pandas object or a `LabelledTensor`. Other data gets
        the default mode names. The device and the missing entries are not set.
        """
        if is_pandas_object(X):
            indexer = FrameIndexer.from_pandas(X)
            default_dims = get_default_dims(len(shape))
            dims = tuple(
                str(name or default)
                for name, default in zip(indexer.names, default_dims, strict=True)
            )
            if len(set(dims)) != len(dims):
                dims = default_dims
            return cls(tuple(shape), dims, dict(zip(dims, indexer.labels, strict=True)))
        if not is_labeled(X):
            return cls(tuple(map(int, shape)), get_default_dims(len(shape)))

        # A `DataArray`'s encoding, or a `LabelledTensor`'s fields. `getattr` would also find
        # xarray's attrs, where CF's "source" is not a path.
        metadata = X.encoding if hasattr(X, "encoding") else getattr(X, "__dict__", {})
        source = metadata.get("source")
        reading_from_attrs = {
            name.removeprefix(READING_ATTRIBUTE_PREFIX): str(text)
            for name, text in getattr(X, "attrs", {}).items()
            if str(name).startswith(READING_ATTRIBUTE_PREFIX)
        }
        scales_from_coords = {  # Keyed by the coordinate's dimension, which may have been renamed.
            str(coord.dims[0]): np.array(coord)
            for name, coord in X.coords.items()
            if str(name).startswith(SCALE_COORDINATE_PREFIX) and coord.ndim == 1
        }
        return cls(
            shape=tuple(shape),
            dims=tuple(map(str, X.dims)),
            coords={str(dim): np.array(X.coords[dim]) for dim in X.dims if dim in X.coords},
            source=Path(source) if isinstance(source, str | Path) else None,
            reading=metadata.get("reading", reading_from_attrs),
            scales=metadata.get("scales", scales_from_coords),
            annotations=XarrayAnnotations.from_data_array(X),
        )

    @property
    def has_named_modes(self) -> bool:
        """True if `dims` differs from the default names."""
        return self.dims != get_default_dims(len(self.shape))

    def resolve_mode(self, mode: Any) -> int:
        """Return the non-negative index of `mode`, which is a name or an index, maybe negative."""
        if not isinstance(mode, str):
            return validate_mode_index(mode, len(self.shape))
        if mode not in self.dims:
            names = format_list(map(repr, self.dims))
            raise InputError(f"There is no mode named {mode!r}. The modes are {names}.")
        return self.dims.index(mode)

    def resolve_sample_mode(self, mode: int | str | None) -> int:
        """Return the index of `mode`. None means the mode named "sample", or else the first."""
        if mode is None:
            mode = "sample" if "sample" in self.dims else 0
        return self.resolve_mode(mode)

    def resolve_mode_keys(self, name: str, mapping: Mapping[Any, Any]) -> dict[int, Any]:
        """Return `mapping` with its keys, which are mode names or indices, converted to indices.

        Raises:
            InputError: If a key is not a mode, or if the argument `name` has two for one mode.
        """
        values_by_mode = {}
        for key, value in mapping.items():
            try:
                mode = self.resolve_mode(key)
            except InputError as error:
                raise InputError(f"{name} has the invalid key {key!r}: {error}") from error
            if mode in values_by_mode:
                raise InputError(f"{name} names {self.format_mode_name(mode)} twice.")
            values_by_mode[mode] = value
        return values_by_mode

    def format_mode_name(self, mode: int) -> str:
        """Return text such as "mode 'time'" for messages, or "mode 2" if modes have no names."""
        return f"mode {self.dims[mode]!r}" if self.has_named_modes else f"mode {mode}"

    def get_coordinates(self, mode: int) -> Array:
        """Return a mode's coordinates, or its indices if it has none."""
        return self.coords.get(self.dims[mode], np.arange(self.shape[mode]))

    def drop_unobserved(self, mode: int, values: Array, axis: int = 0) -> Array:
        """Return `values` without the unobserved slices of `mode`, which runs along `axis`."""
        return np.delete(values, self.unobserved[mode], axis) if mode in self.unobserved else values

    def insert_unobserved(self, mode: int, values: Array, fill: float = 0, axis: int = 0) -> Array:
        """Return `values` with `fill` inserted along `axis` at the unobserved slices of `mode`."""
        if mode not in self.unobserved:
            return values
        slice_indices = np.array(self.unobserved[mode])
        # `np.insert` takes indices into the array before any insertion.
        return np.insert(values, slice_indices - np.arange(len(slice_indices)), fill, axis)

    def mask_unobserved(self, mode: int, values: Array) -> Array:
        """Return a copy of `values`, with NaN in the rows of the unobserved slices of `mode`."""
        return np.array(self.insert_unobserved(mode, self.drop_unobserved(mode, values), np.nan))

    def convert_to_input_backend(self, values: Array) -> Any:
        """Return `values` on the PyTorch or CuPy `device` of the input, or unchanged if none."""
        return values if self.device is None else self.device.copy_to_device(values)

    def get_summary_fields(self) -> dict[str, str]:
        """Return the summary's fields for the mode names, `reading` and the missing entries."""
        fields = {"modes": ", ".join(self.dims)} if self.has_named_modes else {}
        fields |= self.reading
        if self.n_missing:
            fraction = self.n_missing / prod(self.shape)
            count = f"{self.n_missing:,} {'entry' if self.n_missing == 1 else 'entries'}"
            fields["missing"] = f"{count} ({100 * fraction:.3g}%), left out of all errors"
        if self.unobserved:
            fields["unobserved"] = "; ".join(
                f"{self.format_mode_name(mode)}: {format_numbers(slice_indices)}"
                for mode, slice_indices in self.unobserved.items()
            )
        return fields


def get_default_dims(order: int) -> tuple[str, ...]:
    """Return the default names ("mode_0", "mode_1", …) for a tensor with `order` modes."""
    return tuple(f"mode_{mode}" for mode in range(order))


def is_labeled(X: Any) -> bool:
    """Return True if `X` is a `DataArray` or a `LabelledTensor`, without importing xarray."""
    return hasattr(X, "dims") and hasattr(X, "coords") and hasattr(X, "shape")


def require_matching_layout(
    expected: Layout, actual: Layout, skip_mode: int | None = None, name: str = "X"
) -> None:
    """Raise an `InputError` unless `actual` has the shape, mode order and coordinates `expected`.

    Names and coordinates are compared only where both layouts have them.

    Args:
        expected: The layout of a model, or of the data that it was fitted to.
        actual: The layout of the argument to validate.
        skip_mode: A mode whose size and coordinates may differ, such as that of new samples.
        name: The argument's name in error messages.
    """
    expected_sizes, actual_sizes = (
        ["any" if mode == skip_mode else size for mode, size in enumerate(layout.shape)]
        for layout in (expected, actual)
    )
    if expected_sizes != actual_sizes:
        expected_shape = ", ".join(map(str, expected_sizes))
        raise InputError(f"{name} must have shape ({expected_shape}), but has {actual.shape}.")
    for mode, dim in enumerate(expected.dims):
        if dim in actual.dims and actual.dims[mode] != dim:
            raise InputError(
                f"{name} has the modes {actual.dims}, where {expected.dims} are expected."
            )
        if mode == skip_mode:
            continue
        if not has_same_coordinates(expected.coords.get(dim), actual.coords.get(dim)):
            raise InputError(
                f"{name} has other coordinates along {dim!r} than expected: "
                f"{format_list(actual.coords[dim], 5)}, instead of "
                f"{format_list(expected.coords[dim], 5)}. Reorder or interpolate it first."
            )


def has_same_coordinates(expected: Array | None, actual: Array | None) -> bool:
    """Return True if two coordinate arrays of equal length match, or if either is None.

    Numbers may differ by rounding to float32, but by no more than a tenth of the smallest spacing
    in `expected`. Dates and durations are compared in a common unit, and other labels as text.
    """
    if expected is None or actual is None:
        return True
    if expected.dtype.kind in "iuf" and actual.dtype.kind in "iuf":
        expected = expected * 1.0  # Differences of integers could wrap around.
        spacings = np.diff(np.unique(expected[np.isfinite(expected)]))
        tolerance = np.minimum(2e-7 * abs(expected), 0.1 * spacings.min(initial=np.inf))
        is_close = abs(expected - actual) <= tolerance
        return bool((is_close | (np.isnan(expected) & np.isnan(actual))).all())
    if expected.dtype.kind == actual.dtype.kind and expected.dtype.kind in "Mm":
        return bool(np.array_equal(expected, actual, equal_nan=True))
    return list(map(str, expected)) == list(map(str, actual))
