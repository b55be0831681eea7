"""A tensor with the names and coordinates of its modes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import issparse

from polyad.algebra import Array
from polyad.checks import copy_to_host, get_array_library, import_optional, require_memory
from polyad.errors import InputError
from polyad.models.annotations import READING_ATTRIBUTE_PREFIX, SCALE_COORDINATE_PREFIX
from polyad.models.frames import FrameIndexer, is_pandas_object
from polyad.models.layout import Layout, is_labeled
from polyad.models.packing import CF_ENCODING_ATTRIBUTES
from polyad.models.selection import find_label_indices, take_slices
from polyad.summary import Summary, SummaryMixin, format_list, format_shape

# The attributes that describe particular values, and must be dropped when the values change.
VALUE_ENCODING_ATTRIBUTES = (*CF_ENCODING_ATTRIBUTES, "actual_range")


@dataclass(frozen=True, eq=False, repr=False)
class LabelledTensor(SummaryMixin):
    """A tensor with named modes and coordinates. Every function accepts it in place of an array.

    Attributes:
        data: The values.
        dims: The name of each mode.
        coords: The coordinates of each mode that has any, by mode name.
        source: The file or directory that it was read from, which `save` never overwrites.
        reading: How `load` interpreted the file and what was excluded, as fields of a summary.
        is_incomplete: Whether the entries that sparse `data` does not store are missing, not zero.
        scales: The divisor that `preprocess` applied to each slice of a mode, by mode name.
    """

    data: Any
    dims: tuple[str, ...]
    coords: Mapping[str, Array] = field(default_factory=dict)
    source: Path | None = None
    reading: Mapping[str, str] = field(default_factory=dict)
    is_incomplete: bool = False
    scales: Mapping[str, Array] = field(default_factory=dict)

    @classmethod
    def of(cls, X: Any) -> "LabelledTensor":
        """Convert an `xarray.DataArray`, with its coordinates, `source`, `reading` and `scales`."""
        if isinstance(X, LabelledTensor):
            return X
        layout = Layout.from_data(X, X.shape)
        return cls(
            X.data, layout.dims, layout.coords, layout.source, layout.reading, scales=layout.scales
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each mode."""
        return tuple(self.data.shape)

    @property
    def is_sparse(self) -> bool:
        """Whether `data` is a SciPy sparse array."""
        return issparse(self.data)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """Return a dense NumPy array, with NaN at the unstored entries if `is_incomplete`."""
        n_bytes = prod(self.shape) * self.data.dtype.itemsize
        require_memory("The dense tensor", n_bytes, "Work with its .data, or a subset of that.")
        values = self.data.toarray() if self.is_sparse else copy_to_host(self.data)
        if self.is_incomplete:
            is_stored = np.zeros(self.shape, bool)
            is_stored[self.data.tocoo().coords] = True
            values = np.where(is_stored, values, np.nan)
        return np.array(values, dtype=dtype, copy=copy)

    def transpose(self, *dims: str) -> "LabelledTensor":
        """Return the tensor with its modes in the order of the names `dims`."""
        if dims == self.dims:
            return self
        axes = [self.dims.index(dim) for dim in dims]
        if get_array_library(self.data) == "torch":
            return replace(self, data=self.data.permute(axes), dims=dims)
        return replace(self, data=self.data.transpose(axes), dims=dims)

    def sel(self, by_mode: Mapping[Any, Any] | None = None, /, **by_name: Any) -> "LabelledTensor":
        """Select slices by label or by a range of labels, and record the selection in `reading`.

        A mode with no coordinates is labelled by its indices, which the selected slices retain. No
        mode is ever dropped, even for a single label.

        Args:
            by_mode: A mapping from a mode's index or name to a label, a list of labels, a
                `slice(low, high)` that includes both ends, or one boolean for each slice.
            **by_name: The same, with mode names as keywords.

        Example:
            >>> X = LabelledTensor(np.eye(3), ("day", "nm"), {"nm": np.array([300, 350, 400])})
            >>> X.sel(nm=slice(340, None)).drop_sel(day=1).coords
            {'nm': array([350, 400]), 'day': array([0, 2])}
        """
        return self._apply_selection({**(by_mode or {}), **by_name}, invert=False)

    def drop_sel(
        self, by_mode: Mapping[Any, Any] | None = None, /, **by_name: Any
    ) -> "LabelledTensor":
        """Return the tensor without the slices at the given labels or ranges of labels.

        The arguments are those of `sel`.
        """
        return self._apply_selection({**(by_mode or {}), **by_name}, invert=True)

    def _apply_selection(self, selectors: Mapping[Any, Any], *, invert: bool) -> "LabelledTensor":
        """Return the slices that `selectors` matches in each mode, or the others if `invert`.

        `coords` and `scales` are sliced too, and the selection is recorded in `reading`.
        """
        layout = Layout.from_data(self, self.shape)
        data = self.data
        coords = dict(self.coords)
        scales = dict(self.scales)
        reading = dict(self.reading)
        for mode, selector in layout.resolve_mode_keys("The selection", selectors).items():
            dim = self.dims[mode]
            labels = layout.get_coordinates(mode)
            mode_name = layout.format_mode_name(mode)
            matches = find_label_indices(labels, selector, mode_name)
            slice_indices = np.delete(np.arange(len(labels)), matches) if invert else matches
            if not len(slice_indices):
                raise InputError(
                    f"The selection leaves nothing of {mode_name}, whose labels run from "
                    f"{labels[0]} to {labels[-1]}."
                )
            data = take_slices(data, mode, slice_indices)
            coords[dim] = labels[slice_indices]
            if dim in scales:
                scales[dim] = scales[dim][slice_indices]
            if len(slice_indices) < len(labels):
                if isinstance(selector, slice):
                    text = f"{dim} {labels[matches[0]]!s} to {labels[matches[-1]]!s}"
                else:
                    text = f"{dim} {format_list(labels[matches], 20)}"
                key = "left out" if invert else "kept"
                reading[key] = f"{reading[key]}; {text}" if key in reading else text
        return replace(self, data=data, coords=coords, scales=scales, reading=reading)

    def to_xarray(self) -> Any:
        """Return an `xarray.DataArray` with the same labels and `reading`. Dask stays lazy."""
        values = self.data if get_array_library(self.data) == "dask" else np.asarray(self)
        array = import_optional("xarray").DataArray(values, dict(self.coords), self.dims)
        if self.source is not None:
            array.encoding["source"] = str(self.source)
        return attach_provenance(array, self.reading, self.scales)

    def build_summary(self) -> Summary:
        """Return the summary: the shape, dtype, each mode's coordinate range, and `reading`."""
        kind = f"sparse tensor, with {self.data.nnz:,} entries" if self.is_sparse else "tensor"
        fields = {name: str(size) for name, size in zip(self.dims, self.shape, strict=True)}
        for name, values in self.coords.items():
            fields[name] += f", from {values[0]} to {values[-1]}"
        fields |= {key: text for key, text in self.reading.items() if key not in fields}
        return Summary(f"{format_shape(self.shape)} {kind} of {self.data.dtype}", fields)


def align_to_layout(layout: Layout, X: Any, sample_mode: int = 0) -> Any:
    """Return labelled `X` with its modes, or a DataFrame's columns, in the order of `layout`.

    A `DataArray` or `LabelledTensor` is transposed if its mode names are those of `layout`, with at
    most one exception. A DataFrame's columns are reordered if they are a permutation of the last
    mode's coordinates, unless that is the `sample_mode`. Otherwise `X` itself is returned.
    """
    if is_pandas_object(X):
        expected_columns = layout.coords.get(layout.dims[-1])
        if expected_columns is None or X.ndim == 1 or sample_mode == len(layout.dims) - 1:
            return X
        is_permutation = (
            X.columns.is_unique
            and len(expected_columns) == X.shape[1]
            and set(expected_columns) == set(X.columns)
        )
        if is_permutation and list(expected_columns) != list(X.columns):
            return X[list(expected_columns)]
        return X
    if not (is_labeled(X) and layout.has_named_modes and len(X.dims) == len(layout.dims)):
        return X
    renamed_dims = [dim for dim in X.dims if dim not in layout.dims]
    if len(renamed_dims) > 1:
        return X
    dims = tuple(dim if dim in X.dims else renamed_dims[0] for dim in layout.dims)
    return X if dims == tuple(X.dims) else X.transpose(*dims)


def attach_provenance(X: Any, reading: Mapping[str, str], scales: Mapping[str, Array]) -> Any:
    """Return a `LabelledTensor` or `DataArray` like `X`, with its `reading` and `scales` replaced.

    A `DataArray` stores them as prefixed attributes and coordinates. Other `X` is unchanged.
    """
    if isinstance(X, LabelledTensor):
        return replace(X, reading=reading, scales=scales)
    if not is_labeled(X):
        return X
    X = X.drop_vars([name for name in X.coords if str(name).startswith(SCALE_COORDINATE_PREFIX)])
    X = X.assign_coords(
        {SCALE_COORDINATE_PREFIX + dim: (dim, values) for dim, values in scales.items()}
    )
    X.attrs = {
        name: value
        for name, value in X.attrs.items()
        if not str(name).startswith(READING_ATTRIBUTE_PREFIX)
    }
    X.attrs |= {READING_ATTRIBUTE_PREFIX + key: text for key, text in reading.items()}
    return X


def wrap_with_labels(X: Any, values: Array) -> Any:
    """Return `values` with the container type and labels of `X`, or unchanged if `X` has none."""
    if isinstance(X, LabelledTensor):
        return replace(X, data=values)
    if is_pandas_object(X):
        return FrameIndexer.from_pandas(X).build_frame(X, values)
    if not is_labeled(X):
        return values
    # The packing and valid range of the old values do not apply to the new ones.
    data_array = X.copy(data=values)
    data_array.attrs = {
        name: value for name, value in X.attrs.items() if name not in VALUE_ENCODING_ATTRIBUTES
    }
    data_array.encoding = {name: value for name, value in X.encoding.items() if name == "source"}
    return data_array
