"""Reader of Zarr stores: a single array, a group, or one array of a group by its path."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from polyad.algebra import Array
from polyad.checks import import_optional
from polyad.errors import InputError
from polyad.io.cf.variables import apply_cf_decoding, decode_coordinates, find_auxiliary_names
from polyad.io.stored import ZARR_METADATA_FILES, Axis, StoredArray, as_dask
from polyad.models.packing import read_variable_attributes


def read_zarr_arrays(path: Path) -> Iterator[StoredArray]:
    """Yield every array of a Zarr store, with CF decoding, named by its path within the store."""
    directories = dict(_iter_array_directories(path.resolve()))
    arrays = {name: _open_array(directory) for name, directory in directories.items()}
    auxiliary_names = find_auxiliary_names(array.attrs for array in arrays.values())
    for name, array in arrays.items():
        raw = StoredArray(
            name.strip("/") or path.stem,
            array.shape,
            array.dtype,
            read=partial(np.asarray, array),
            axes=partial(_read_axes, array, directories[name].parent),
            read_lazily=partial(as_dask, array),
        )
        decoded = apply_cf_decoding(raw, read_variable_attributes(array))
        yield replace(decoded, is_auxiliary=name.rpartition("/")[2] in auxiliary_names)


def _iter_array_directories(directory: Path, name: str = "") -> Iterator[tuple[str, Path]]:
    """Yield (name, directory) for the Zarr array in `directory`, or for each array in its group.

    A member's name is `name` + "/" + its relative path. Consolidated metadata is ignored, since it
    can disagree with the directories.
    """
    zarr = import_optional("zarr")
    if isinstance(zarr.open(directory, mode="r"), zarr.Array):
        yield name, directory
        return
    for child in sorted(filter(_is_zarr_node, directory.iterdir())):
        yield from _iter_array_directories(child, f"{name}/{child.name}")


def _is_zarr_node(directory: Path) -> bool:
    """Return True if `directory` has the metadata file of a Zarr array or group."""
    return any((directory / name).is_file() for name in ZARR_METADATA_FILES)


def _open_array(directory: Path) -> Any:
    """Open a Zarr array read-only, and raise InputError if one of its codecs is pickle."""
    array = import_optional("zarr").open_array(directory, mode="r")
    metadata = array.metadata.to_dict()
    codecs = [metadata.get(key) for key in ("filters", "compressor", "codecs")]
    if "pickle" in str(codecs).lower():
        raise InputError(f"{directory} is pickled, and polyad never unpickles.")
    return array


def _read_axes(array: Any, parent_directory: Path) -> list[Axis]:
    """Return an `Axis` for each dimension of a Zarr array, or [] if it has no dimension names.

    The coordinates of a dimension are the array of that name in the group `parent_directory`.
    """
    names = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    siblings = {}
    if _is_zarr_node(parent_directory):
        siblings = {path.name: path for path in parent_directory.iterdir()}
    return [
        Axis(name, _read_coordinates(siblings[name], size) if name in siblings else None)
        for name, size in zip(names or [], array.shape, strict=False)
    ]


def _read_coordinates(directory: Path, size: int) -> Array | None:
    """Return the decoded Zarr array in `directory`, or None unless it is one of shape (size,)."""
    is_array = "" in dict(_iter_array_directories(directory))
    if not is_array:
        return None
    array = _open_array(directory)
    if array.shape != (size,):
        return None
    return decode_coordinates(np.asarray(array), read_variable_attributes(array))
