"""The file format of results: a .npz of arrays and one JSON header, described in docs/files.md.

Each class of result defines its own fields, in `to_record` and `from_record`. This module adds the
version and the layout, and reads and writes the file.
"""

import json
import os
from operator import index
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from polyad.clustering.result import Clustering
from polyad.errors import InputError
from polyad.fitting.cp_fit.result import CPFit
from polyad.fitting.parafac2.result import Parafac2Fit
from polyad.fitting.records import (
    PARSE_ERRORS,
    Record,
    build_field_error,
    parse_integers,
    parse_text_mapping,
    to_storable_array,
)
from polyad.fitting.results import Result
from polyad.fitting.tucker.result import TuckerFit
from polyad.io.migration import migrate_record
from polyad.io.numpy_files import read_npz_arrays
from polyad.io.stored import FIT_HEADER_KEY, wrap_read_errors
from polyad.io.tns import read_ktensor
from polyad.models.annotations import XarrayAnnotations
from polyad.models.layout import Layout

FORMAT_VERSION = 4  # The version that is written, and the newest that can be read.

# The class of each result, by the header field "kind".
RESULT_TYPES: dict[str, type[Result]] = {
    CPFit.kind: CPFit,
    TuckerFit.kind: TuckerFit,
    Parafac2Fit.kind: Parafac2Fit,
    Clustering.kind: Clustering,
}


def write_fit(result: Result, stream: BinaryIO) -> None:
    """Write `result` to `stream` in the current version of the format."""
    record = result.to_record() | _build_layout_record(result.layout)
    header = json.dumps(record.header | {"version": FORMAT_VERSION}, allow_nan=False)
    np.savez(stream, allow_pickle=False, **record.arrays, **{FIT_HEADER_KEY: np.array(header)})


def load_fit(path: str | os.PathLike[str]) -> Any:
    """Load the CP, Tucker or PARAFAC2 fit, or the clustering, that `save` wrote to a .npz file.

    A Tensor Toolbox `ktensor` in a .tns file opens as a `CPModel`. A fit whose loss or constraint
    is not registered opens too, but cannot be refitted.

    Raises:
        InputError: If the file is corrupted, contains no fit, or was saved by a newer polyad.
    """
    path = Path(path).expanduser()
    with wrap_read_errors(path):
        if path.suffix.lower() == ".tns":
            return read_ktensor(path)
        if path.suffix.lower() != ".npz":
            raise InputError(f"{path} is not a .npz file. Only fits saved as .npz can be loaded.")
        stored_arrays = {array.name: array for array in read_npz_arrays(path)}
        if FIT_HEADER_KEY not in stored_arrays:
            raise InputError(f"{path} contains no saved fit. If it contains data, use load.")
        header = json.loads(stored_arrays.pop(FIT_HEADER_KEY).read_checked(path).item())
        try:
            version = Record(header).read_field("version", index, "an integer")
            if version <= FORMAT_VERSION:
                arrays = {name: array.read_checked(path) for name, array in stored_arrays.items()}
                return _read_result(migrate_record(Record(header, arrays), version))
        except PARSE_ERRORS as error:
            raise InputError(f"{path} is not a valid saved fit: {error}") from error
        raise InputError(
            f"{path} is in version {version} of the format, from a newer polyad. "
            f"This installation reads up to version {FORMAT_VERSION}: upgrade polyad."
        )


def _read_result(record: Record) -> Result:
    """Return the result that a record of the current version describes."""
    expected = f"one of {list(RESULT_TYPES)}"
    result_type = record.read_field("kind", RESULT_TYPES.__getitem__, expected)
    return result_type.from_record(record, _read_layout(record))


def _build_layout_record(layout: Layout) -> Record:
    """Return the header fields and arrays that store the shape, labels and scales of `layout`."""
    annotations = layout.annotations
    header = {
        "shape": layout.shape,
        "dims": layout.dims,
        "unobserved": layout.unobserved,
        "n_missing": layout.n_missing,
        "had_mask": layout.had_mask,
        "reading": dict(layout.reading),
        "auxiliary": [(name, dims) for name, (dims, _) in annotations.auxiliary_coords.items()],
        "levels": annotations.multiindex_levels,
        # Attributes may contain NaN, which the header may not.
        "attrs": json.dumps(annotations.attrs, default=_to_json_value, skipkeys=True),
    }
    arrays = {}
    for mode, dim in enumerate(layout.dims):
        if dim in layout.coords:
            arrays[f"coords_{mode}"] = to_storable_array(layout.coords[dim])
        if dim in layout.scales:
            arrays[f"scales_{mode}"] = layout.scales[dim]
    for number, (_, values) in enumerate(annotations.auxiliary_coords.values()):
        arrays[f"auxiliary_{number}"] = to_storable_array(values.ravel()).reshape(values.shape)
    return Record(header, arrays)


def _to_json_value(value: Any) -> Any:
    """Convert NumPy numbers to Python's, and any other object to text."""
    is_numeric = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"
    return value.tolist() if is_numeric else str(value)


def _read_layout(record: Record) -> Layout:
    """Return the layout that `_build_layout_record` stored."""
    shape = record.read_field("shape", parse_integers, "a list of sizes")
    dims = record.read_field("dims", lambda names: tuple(map(str, names)), "a list of names")
    if not len(set(dims)) == len(dims) == len(shape):
        raise build_field_error("dims", f"{len(shape)} distinct names", dims)
    coords = {}
    scales = {}
    for mode, (dim, size) in enumerate(zip(dims, shape, strict=True)):
        if f"coords_{mode}" in record.arrays:
            coords[dim] = record.read_array(f"coords_{mode}", (size,))
        if f"scales_{mode}" in record.arrays:
            scales[dim] = record.read_array(f"scales_{mode}").reshape(size)
    return Layout(
        shape,
        dims,
        coords,
        record.read_field(
            "unobserved",
            lambda value: _parse_unobserved(value, shape),
            f"indices within the shape {shape}, by mode",
        ),
        record.read_field("n_missing", index, "an integer"),
        record.read_field("had_mask", bool, "true or false"),
        reading=record.read_field("reading", parse_text_mapping, "an object"),
        scales=scales,
        annotations=_read_annotations(record),
    )


def _parse_unobserved(value: Any, shape: tuple[int, ...]) -> dict[int, tuple[int, ...]]:
    """Return the indices of the unobserved slices by mode, which must lie within `shape`."""
    sizes = dict(enumerate(shape))
    unobserved = {int(mode): parse_integers(indices) for mode, indices in value.items()}
    for mode, indices in unobserved.items():
        if not all(0 <= slice_index < sizes[mode] for slice_index in indices):
            raise ValueError(indices)
    return unobserved


def _read_annotations(record: Record) -> XarrayAnnotations:
    """Return the auxiliary coordinates, index levels and attributes of a `DataArray`."""
    auxiliary_dims = record.read_field(
        "auxiliary",
        lambda pairs: {name: tuple(dims) for name, dims in pairs},
        "a list of [name, dims] pairs",
    )
    auxiliary = {
        name: (dims, record.read_array(f"auxiliary_{number}"))
        for number, (name, dims) in enumerate(auxiliary_dims.items())
    }
    levels = record.read_field(
        "levels",
        lambda value: {dim: tuple(names) for dim, names in value.items()},
        "a list of names by dimension",
    )
    return XarrayAnnotations(auxiliary, levels, record.read_field("attrs", json.loads, "JSON text"))
