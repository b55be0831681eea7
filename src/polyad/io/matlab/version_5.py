"""Parser of MATLAB files up to version 7, through SciPy."""

import warnings
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
from scipy.io.matlab import MatlabFunction, MatlabOpaque, matfile_version, varmats_from_mat

from polyad.io.matlab.version_7_3 import MatlabStruct
from polyad.io.stored import StoredArray, require_allocatable

OPAQUE_NAME = "None"  # The name of a string, a table or another newer object before SciPy 1.18.


def read_version_5(path: Path) -> dict[str, Any]:
    """Return the variables of a .mat file of version 4 to 7 by name, using SciPy.

    Their types are those that `read_version_7_3` returns.

    From version 5, each variable is loaded separately, so that an object that SciPy cannot parse
    does not affect the others.
    """
    variables = {}
    with path.open("rb") as stream:
        is_version_4 = matfile_version(path)[0] == 0
        named_streams: Any = [("all", stream)] if is_version_4 else varmats_from_mat(stream)
        while named_streams:
            name, variable_stream = named_streams.pop(0)  # Frees each buffer after its use.
            if name == OPAQUE_NAME:
                opaque: Any = scipy.io.loadmat(variable_stream)
                for record in opaque.get(OPAQUE_NAME, []):
                    variables[record[0].decode("latin1")] = StoredArray.create_placeholder("")
            elif name and not is_version_4 and _is_opaque(variable_stream):
                variables[name] = StoredArray.create_placeholder("")
            elif name:
                variables |= _load_variables(variable_stream, path)
    return variables


def _is_opaque(stream: Any) -> bool:
    """Return True if the one variable in `stream` is a function handle or a newer object.

    These contain no array to read, and SciPy fails to load some of them.
    """
    try:
        return any(class_name == "function" for _, _, class_name in scipy.io.whosmat(stream))
    except TypeError:  # The header of a newer object has no dimensions.
        return True


def _load_variables(stream: Any, path: Path) -> dict[str, Any]:
    """Load and convert the variables in `stream`, after checking their sizes against `path`."""
    for name, shape, class_name in scipy.io.whosmat(stream):
        if class_name != "sparse":
            require_allocatable(f"{name!r} in {path}", 8 * prod(shape), path)
    # MATLAB stores integer-valued doubles as integers. mat_dtype=True restores their class, but
    # drops imaginary parts with a warning, and a second load then recovers those.
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always", np.exceptions.ComplexWarning)
        values: Any = scipy.io.loadmat(stream, spmatrix=False, mat_dtype=True)
    raw_values: Any = scipy.io.loadmat(stream, spmatrix=False) if caught_warnings else values
    return {
        name: _convert_value(values[name], raw_values[name])
        for name in values
        if not name.startswith("__")
    }


def _convert_value(value: Any, raw_value: Any) -> Any:
    """Convert a value from `scipy.io.loadmat`, recursively, to the types of `read_version_7_3`.

    Args:
        value: The value with the dtypes of its MATLAB class, but without imaginary parts.
        raw_value: The same value with its imaginary parts, in any dtype.
    """
    if hasattr(value, "tocoo"):
        return StoredArray.of("", raw_value.tocoo().astype(np.result_type(raw_value.dtype, float)))
    if isinstance(value, MatlabOpaque | MatlabFunction) or not isinstance(value, np.ndarray):
        return StoredArray.create_placeholder("")
    if value.dtype.kind == "U":
        return [str(text) for text in value.ravel()]
    if not value.dtype.hasobject:
        if raw_value.dtype.kind == "c":
            value = raw_value.astype(np.result_type(value.dtype, np.complex64))
        return StoredArray.of("", value)

    field_names = value.dtype.names
    cells = np.empty(value.shape, object)
    for index in np.ndindex(value.shape):
        if field_names:
            fields = {
                name: _convert_value(value[name][index], raw_value[name][index])
                for name in field_names
            }
            cells[index] = MatlabStruct(getattr(value, "classname", "struct"), fields)
        else:
            cells[index] = _convert_value(value[index], raw_value[index])
    is_scalar_struct = bool(field_names) and value.size == 1
    return cells.flat[0] if is_scalar_struct else cells
