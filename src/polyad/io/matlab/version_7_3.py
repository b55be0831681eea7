"""Parser of MATLAB version 7.3 files, which are HDF5 with the axes of every array reversed."""

import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from scipy.sparse import csc_array

from polyad.algebra import Array
from polyad.io.cf.hdf5 import apply_to_hdf5_item
from polyad.io.stored import StoredArray, require_allocatable

# The values of the attribute MATLAB_class that denote a numeric array.
NUMERIC_CLASS_PATTERN = re.compile(r"double|single|logical|u?int\d+")


@dataclass(frozen=True)
class MatlabStruct:
    """A MATLAB struct, or an object of the class `class_name`, with its fields by name."""

    class_name: str
    fields: dict[str, Any]


def read_version_7_3(path: Path) -> dict[str, Any]:
    """Return the variables of a version 7.3 .mat file by name.

    A value is a `StoredArray` (a numeric array, or a placeholder for an unsupported object), a
    `MatlabStruct`, a list of strings (the rows of a char array), an array of dtype object (a cell
    array of such values), or None (a repeated reference, or a sparse matrix without entries).
    """
    with h5py.File(path) as file:
        return {
            name: _convert_item(file[name], path, visited=set())
            for name in file
            if not name.startswith("#")  # MATLAB's internal groups, such as #refs#.
        }


def _convert_item(item: Any, path: Path, visited: set[Any]) -> Any:
    """Convert an HDF5 dataset or group of the file `path` to a value of `read_version_7_3`.

    Dense numeric arrays are not read yet. `visited` is updated, to break cycles of references.
    """
    class_name = np.asarray(item.attrs.get("MATLAB_class", b"")).astype(str).item()
    if item.attrs.get("MATLAB_empty"):
        return StoredArray.of("", np.zeros((0, 0)))
    if "MATLAB_sparse" in item.attrs:
        return _read_sparse_matrix(item)
    if isinstance(item, h5py.Dataset) and NUMERIC_CLASS_PATTERN.fullmatch(class_name):
        is_complex = item.dtype.names is not None
        dtype = np.result_type(item.dtype["real"], np.complex64) if is_complex else item.dtype
        read = partial(apply_to_hdf5_item, path, item.name, _read_numeric_array)
        return StoredArray("", item.shape[::-1], dtype, read)
    if item in visited:
        return None
    visited.add(item)
    if isinstance(item, h5py.Group):
        fields = {name: _convert_item(item[name], path, visited) for name in item}
        return MatlabStruct(class_name, fields)
    require_allocatable(f"{item.name!r} in {path}", 8 * item.size, path)
    if class_name == "char":
        # MATLAB allows any 16-bit code units, and invalid text must not prevent reading the data.
        return [
            row.astype("<u2").tobytes().decode("utf-16-le", errors="backslashreplace")
            for row in item[()].T
        ]
    if item.dtype != h5py.ref_dtype:
        return StoredArray.create_placeholder("")
    references = item[()].T
    cells = np.empty(references.shape, object)
    for index, reference in np.ndenumerate(references):
        cells[index] = _convert_item(item.file[reference], path, visited)
    return cells


def _read_numeric_array(dataset: Any) -> Array:
    """Return an HDF5 dataset in MATLAB's axis order, with (real, imag) pairs as complex numbers."""
    values = dataset[()]
    if values.dtype.names:
        values = values["real"] + 1j * values["imag"]
    return np.asarray(values).T


def _read_sparse_matrix(group: Any) -> StoredArray | None:
    """Return the CSC matrix in an HDF5 group as a `coo_array`, or None if it has no entries."""
    if "data" not in group:
        return None
    values = _read_numeric_array(group["data"])
    row_indices = group["ir"][()]
    column_pointers = group["jc"][()]
    shape = (int(group.attrs["MATLAB_sparse"]), len(column_pointers) - 1)
    matrix = csc_array((values, row_indices, column_pointers), shape=shape)
    del values, row_indices, column_pointers  # The matrix may hold converted copies.
    matrix.check_format()
    return StoredArray.of("", matrix.tocoo())
