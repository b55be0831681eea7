"""Readers of NumPy's .npy and .npz files. Nothing is ever unpickled."""

import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from polyad.algebra import Array
from polyad.io.stored import OnDiskArray, StoredArray, as_dask

MEMMAP_THRESHOLD_BYTES = 2**26  # A larger array stays memory-mapped, to avoid a copy.


def read_npy_arrays(path: Path) -> Iterator[StoredArray]:
    """Yield the one array of a .npy file, memory-mapped if it exceeds `MEMMAP_THRESHOLD_BYTES`."""
    memmap = npy.open_memmap(path, mode="r")
    is_large = memmap.nbytes > MEMMAP_THRESHOLD_BYTES
    # A chunk that spans all but the slowest-varying axis is contiguous in the file.
    slowest_axis = memmap.ndim - 1 if np.isfortran(memmap) else 0
    chunks = tuple(1 if axis == slowest_axis else size for axis, size in enumerate(memmap.shape))
    read_slice = partial(_read_npy_slice, path.resolve())
    yield StoredArray(
        path.stem,
        memmap.shape,
        memmap.dtype,
        read=(lambda: memmap) if is_large else partial(np.array, memmap),
        is_compact=is_large,
        read_lazily=partial(as_dask, OnDiskArray(read_slice, memmap.shape, memmap.dtype, chunks)),
    )


def _read_npy_slice(path: Path, index: Any) -> Array:
    """Return a copy of array[index] for the array in a .npy file."""
    return np.array(npy.open_memmap(path, mode="r")[index])


def read_npz_arrays(path: Path) -> Iterator[StoredArray]:
    """Yield each array of a .npz archive. Only its header is read until its values are needed."""
    with zipfile.ZipFile(path) as archive:
        for member in archive.namelist():
            if not member.endswith(".npy") or member.startswith("__MACOSX/"):
                continue
            with archive.open(member) as stream:
                if npy.read_magic(stream) == (1, 0):
                    shape, _, dtype = npy.read_array_header_1_0(stream)
                else:
                    shape, _, dtype = npy.read_array_header_2_0(stream)
            name = member.removesuffix(".npy")
            yield StoredArray(name, shape, dtype, read=partial(_read_npz_member, path, member))


def _read_npz_member(path: Path, member: str) -> Array:
    """Return the array in the file `member` of a .npz archive, rejecting pickled objects."""
    with zipfile.ZipFile(path) as archive, archive.open(member) as stream:
        return npy.read_array(stream, allow_pickle=False)
