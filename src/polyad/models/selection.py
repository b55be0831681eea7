"""Selection of slices by label, from dense, sparse or chunked arrays."""

from collections.abc import Iterable
from itertools import chain
from typing import Any, cast

import numpy as np
from scipy.sparse import coo_array, issparse

from polyad.algebra import Array
from polyad.errors import InputError
from polyad.summary import format_list


def find_label_indices(coordinates: Array, selector: Any, mode_name: str) -> Array:
    """Return the distinct indices of the `coordinates` that `selector` selects.

    Args:
        coordinates: The labels along one mode.
        selector: A label; an iterable of labels, whose order is kept; a `slice` of labels that
            includes both ends; or one boolean for each coordinate.
        mode_name: The mode's name in error messages.
    """
    if isinstance(selector, slice):
        return _find_range_indices(coordinates, selector, mode_name)
    if hasattr(selector, "dims"):  # A `DataArray`.
        selector = np.asarray(selector).tolist()
    is_collection = isinstance(selector, Iterable) and not isinstance(selector, str)
    labels = list(selector) if is_collection else [selector]
    if labels and all(isinstance(label, bool | np.bool_) for label in labels):
        if len(labels) != len(coordinates):
            raise InputError(
                f"A boolean selection along {mode_name} must have {len(coordinates)} values, one "
                f"for each slice, but has {len(labels)}."
            )
        return np.flatnonzero(labels)

    matches = [
        np.flatnonzero(coordinates == _convert_label(coordinates, label, mode_name))
        for label in labels
    ]
    unknown_labels = [
        repr(str(label)) for label, indices in zip(labels, matches, strict=True) if not indices.size
    ]
    if unknown_labels:
        raise InputError(
            f"There is no {format_list(unknown_labels, 5)} along {mode_name}, which has "
            f"{format_list(coordinates, 8)}."
        )
    distinct_indices = dict.fromkeys(chain.from_iterable(matches))
    return np.array(list(distinct_indices), int)


def _convert_label(coordinates: Array, label: Any, mode_name: str) -> Any:
    """Convert `label` to the type of `coordinates`, so that text can select a number or a date."""
    kind = coordinates.dtype.kind
    try:
        if kind in "iuf" and isinstance(label, str):
            return int(label) if label.isdecimal() else float(label)
        if kind == "M":
            return np.datetime64(label)
        return str(label) if kind == "U" else label
    except ValueError:
        raise InputError(
            f"{label!r} is not a valid label along {mode_name}, which has "
            f"{format_list(coordinates, 8)}."
        ) from None


def _find_range_indices(coordinates: Array, label_range: slice, mode_name: str) -> Array:
    """Return the ascending indices of the `coordinates` within `label_range`, ends included.

    Numbers and dates are compared by value, and other labels by position. The ends may be in either
    order, and an end of None is unbounded.
    """
    if label_range.step is not None:
        raise InputError(
            f"A range along {mode_name} must have no step, but has step {label_range.step!r}. "
            "List the labels instead."
        )
    bounds = [label_range.start, label_range.stop]
    if coordinates.dtype.kind in "iufM":
        keys = coordinates
        bounds = [
            None if bound is None else _convert_label(coordinates, bound, mode_name)
            for bound in bounds
        ]
    else:
        keys = np.arange(len(coordinates))
        bounds = [
            None if bound is None else find_label_indices(coordinates, bound, mode_name)[0]
            for bound in bounds
        ]
    if all(bound is not None for bound in bounds):
        bounds.sort()
    lower, upper = bounds

    is_in_range = np.ones(len(keys), bool) if lower is None else keys >= lower
    if isinstance(upper, np.datetime64):  # Include all of the last day or month.
        keys = keys.astype(upper.dtype)
    if upper is not None:
        is_in_range &= keys <= upper
    return np.flatnonzero(is_in_range)


def take_slices(values: Any, mode: int, slice_indices: Array) -> Any:
    """Return the slices `slice_indices`, which must be distinct, of `values` along `mode`.

    A sparse array gives a COO array, and a Dask array stays lazy.
    """
    if not issparse(values):
        return values[(slice(None),) * mode + (slice_indices,)]
    entries: Any = coo_array(cast("Any", values))
    new_indices = np.full(entries.shape[mode], -1)  # Unselected slices keep the index -1.
    new_indices[slice_indices] = np.arange(len(slice_indices))
    coordinates: Any = list(entries.coords)
    coordinates[mode] = new_indices[coordinates[mode]]
    is_selected = coordinates[mode] >= 0
    coordinates = tuple(indices[is_selected] for indices in coordinates)
    shape: Any = (*entries.shape[:mode], len(slice_indices), *entries.shape[mode + 1 :])
    return coo_array((entries.data[is_selected], coordinates), shape=shape)
