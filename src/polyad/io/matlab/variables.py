"""Reader of MATLAB files, including the arrays in their structs, cells and toolbox objects."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import scipy.io
from scipy.sparse import coo_array

from polyad.algebra import Array
from polyad.io.matlab.datasets import read_pls_dataset
from polyad.io.matlab.version_5 import read_version_5
from polyad.io.matlab.version_7_3 import MatlabStruct, read_version_7_3
from polyad.io.options import ReadOptions
from polyad.io.stored import StoredArray
from polyad.models.cp import CPModel
from polyad.models.tucker import TuckerModel
from polyad.summary import format_shape

T = TypeVar("T")
# Converts the fields of a toolbox object, from the file at a path, to one array. It raises KeyError
# if a field is absent, and TypeError if a field has an unexpected type.
ObjectReader = Callable[[dict[str, Any], Path], StoredArray]

HDF5_MAJOR_VERSION = 2  # What `matfile_version` returns for a version 7.3 file.


def read_mat_arrays(path: Path, options: ReadOptions) -> Iterator[StoredArray]:
    """Yield every array of a .mat file, named by its MATLAB expression, such as `s.data{2}`."""
    major_version, _ = scipy.io.matlab.matfile_version(str(path))
    read_variables = read_version_7_3 if major_version == HDF5_MAJOR_VERSION else read_version_5
    workspace = MatlabStruct("struct", read_variables(path))
    read_dataset = partial(read_pls_dataset, drop_excluded=options.drop_excluded)
    object_readers: dict[str, ObjectReader] = {**TENSOR_TOOLBOX_READERS, "dataset": read_dataset}
    return _iter_node_arrays("", workspace, path, object_readers)


def _iter_node_arrays(
    name: str, node: Any, path: Path, object_readers: Mapping[str, ObjectReader]
) -> Iterator[StoredArray]:
    """Yield the arrays in a MATLAB value, recursing into cells and structs.

    Args:
        name: The MATLAB expression for the value, or "" for the workspace.
        node: The value, of one of the types that `read_version_7_3` documents.
        path: The file, for the size checks.
        object_readers: By class name, the functions that convert an object to a single array.
    """
    if isinstance(node, MatlabStruct) and node.class_name in object_readers:
        with suppress(KeyError, TypeError):  # An object with unexpected fields is read as a struct.
            node = object_readers[node.class_name](node.fields, path)
    if isinstance(node, StoredArray):
        yield replace(node, name=name)
    elif isinstance(node, list):
        yield StoredArray.of(name, np.array(node, str))
    elif isinstance(node, np.ndarray):
        for position, cell in enumerate(node.ravel(order="F"), start=1):
            yield from _iter_node_arrays(f"{name}{{{position}}}", cell, path, object_readers)
    elif isinstance(node, MatlabStruct):
        for field, value in node.fields.items():
            child = _fold_nway_matrix(value, node.fields.get(f"Dim{field}"), path)
            child_name = f"{name}.{field}" if name else field
            yield from _iter_node_arrays(child_name, child, path, object_readers)


def _fold_nway_matrix(matrix: Any, sizes: Any, path: Path) -> Any:
    """Fold a tensor that the N-way toolbox stores as its mode-0 unfolding X and its shape DimX.

    Args:
        matrix: The MATLAB value X.
        sizes: The MATLAB value DimX, or None.
        path: The file, for the size checks.

    Returns:
        The tensor, if `matrix` is a matrix and `sizes` is three or more sizes that match it.
        Otherwise `matrix`, with a note if the sizes do not match.
    """
    if not (isinstance(matrix, StoredArray) and isinstance(sizes, StoredArray)):
        return matrix
    if len(matrix.shape) != 2 or sizes.dtype.kind not in "iuf" or prod(sizes.shape) < 3:
        return matrix
    shape = tuple(int(size) for size in np.nan_to_num(sizes.read_checked(path)).ravel())
    if (shape[0], prod(shape[1:])) != matrix.shape:
        note = f"its Dim variable is {format_shape(shape)}, and does not fit"
        return matrix.with_note("not folded", note)
    tensor = _reshape_array(matrix, shape)
    return tensor.with_note("folded", "by its Dim variable, as the N-way toolbox does")


def _reshape_array(array: StoredArray, shape: tuple[int, ...]) -> StoredArray:
    """Return a copy of `array` whose values are reshaped in column-major order when read."""
    return replace(array, shape=shape, read=lambda: array.read().reshape(shape, order="F"))


def _validate_type(value: object, expected_type: type[T]) -> T:
    """Return `value` if it is an instance of `expected_type`, and raise TypeError otherwise."""
    if not isinstance(value, expected_type):
        raise TypeError(f"Expected {expected_type.__name__}, got {type(value).__name__}.")
    return value


def _read_dense_array(node: object, path: Path) -> Array:
    """Return the values of a MATLAB value, or raise TypeError if it is not a dense array."""
    return _validate_type(_validate_type(node, StoredArray).read_checked(path), np.ndarray)


def _read_shape(fields: dict[str, Any], path: Path) -> tuple[int, ...]:
    """Return the field `size` of a Tensor Toolbox object."""
    return tuple(map(int, _read_dense_array(fields["size"], path).ravel()))


def _read_tensor(fields: dict[str, Any], path: Path) -> StoredArray:
    """Convert a Tensor Toolbox `tensor`, with the trailing modes of size 1 that MATLAB drops."""
    data = fields["data"]
    shape = _read_shape(fields, path)
    return _reshape_array(_validate_type(data, StoredArray), shape)


def _read_sptensor(fields: dict[str, Any], path: Path) -> StoredArray:
    """Convert a Tensor Toolbox `sptensor`, whose subscripts count from 1, to a `coo_array`."""
    shape = _read_shape(fields, path)
    indices = _read_dense_array(fields["subs"], path).reshape(-1, len(shape)).astype(np.int64) - 1
    values = _read_dense_array(fields["vals"], path).ravel() * 1.0
    coords: Any = tuple(indices.T)
    return StoredArray.of("", coo_array((values, coords), shape=shape))


def _read_factored_tensor(fields: dict[str, Any], path: Path) -> StoredArray:
    """Convert a Tensor Toolbox `ktensor` or `ttensor` to an array that is expanded when read."""
    cells = _validate_type(fields["u"], np.ndarray).ravel()
    factors = [_validate_type(cell, StoredArray).read_checked(path) for cell in cells]
    model: CPModel | TuckerModel
    if "core" in fields:
        core = fields["core"]
        if isinstance(core, MatlabStruct):
            core = TENSOR_TOOLBOX_READERS[core.class_name](core.fields, path)
        model = TuckerModel(_validate_type(core, StoredArray).read_checked(path), factors)
    else:
        model = CPModel(_read_dense_array(fields["lambda"], path).ravel(), factors)
    return StoredArray("", model.shape, model.dtype, read=model.to_tensor)


# The reader of each Tensor Toolbox class, by its MATLAB name.
TENSOR_TOOLBOX_READERS: dict[str, ObjectReader] = {
    "tensor": _read_tensor,
    "sptensor": _read_sptensor,
    "ktensor": _read_factored_tensor,
    "ttensor": _read_factored_tensor,
}
