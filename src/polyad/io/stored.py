"""`StoredArray`, which every reader yields, and the size checks and helpers that readers share."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import coo_array

from polyad.algebra import Array
from polyad.checks import MAX_ORDER, import_optional, require_memory
from polyad.errors import InputError, MissingLibraryError
from polyad.summary import format_shape

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".dat", ".asc")  # Files that are read as delimited text.
ZARR_METADATA_FILES = ("zarr.json", ".zarray", ".zgroup")  # One marks a Zarr array or group.
FIT_HEADER_KEY = "polyad_fit"  # The name of the array that identifies a file as a saved fit.
CHUNK_BYTES = 2**26  # The target size of a Dask chunk, which bounds the memory of one task.

# Limit on the ratio of an array's size to its file's. Deflate compresses by at most about 1000,
# and converting bytes to doubles multiplies that by 8.
MAX_EXPANSION_RATIO = 10_000
MAX_UNCHECKED_BYTES = 2**30  # An array up to this size is exempt from that limit.
# Limits on a table's cells: this many, plus a number per byte of its file. More indicates a few
# cells far outside the table.
MAX_UNCHECKED_CELLS = 10**7
MAX_CELLS_PER_BYTE = 20

# A tensor that is built from a list of entries is sparse if it has more than this many elements
# per listed entry, and more elements than the minimum for its kind of absent entry.
MIN_SPARSITY_RATIO = 20
MIN_SPARSE_SIZE_WITH_ZEROS = 10**7
MIN_SPARSE_SIZE_WITH_MISSING = 2**25
# The fraction of a large dense tensor that the list must fill. Less suggests wrong index columns.
MIN_LISTED_FRACTION = 1e-3

ReadingNotes = Mapping[str, str]


@dataclass(frozen=True)
class Axis:
    """The name and the coordinates of one mode, each None if the file does not give it."""

    name: str | None = None
    values: Array | None = None


@dataclass(frozen=True)
class StoredArray:
    """The metadata of an array in a file, with functions that read its values on demand.

    Attributes:
        name: The name by which `variable=` selects it.
        shape: The shape of its values.
        dtype: The dtype of its values.
        read: Returns its values, as a NumPy array or a `coo_array`.
        axes: Returns an `Axis` for each mode, or an empty list if the format has no labels.
        is_compact: Whether `read` allocates no dense array, so that its size needs no check. The
            values are then already in memory, sparse or memory-mapped.
        read_lazily: Returns its values as a Dask array. None if the format cannot be read in parts.
        reading: Notes on how the file was interpreted and what was omitted, by summary label.
        is_auxiliary: Whether it only describes another array, so that it is selected only by name.
        error_message: Why it cannot be read, if it might be the tensor nevertheless. The text
            continues a sentence that starts with the array's name.
        is_incomplete: Whether the entries that a sparse array does not store are missing, not zero.
    """

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[], Any]
    axes: Callable[[], list[Axis]] = field(default=list)
    is_compact: bool = False
    read_lazily: Callable[[], Any] | None = None
    reading: ReadingNotes = field(default_factory=dict)
    is_auxiliary: bool = False
    error_message: str = ""
    is_incomplete: bool = False

    @classmethod
    def of(
        cls, name: str, values: Any, axes: Iterable[Axis] = (), reading: ReadingNotes | None = None
    ) -> "StoredArray":
        """Wrap dense or sparse `values` that are already in memory."""
        return cls(
            name,
            values.shape,
            values.dtype,
            read=lambda: values,
            axes=list(axes).copy,
            is_compact=True,
            reading=reading or {},
        )

    @classmethod
    def create_placeholder(cls, name: str, error_message: str = "") -> "StoredArray":
        """Return a scalar of dtype object that stands for a non-numeric or unreadable variable."""
        return replace(cls.of(name, np.array(None)), error_message=error_message)

    @property
    def n_bytes(self) -> int:
        """The size in bytes of the values as a dense array."""
        return prod(self.shape) * self.dtype.itemsize

    def with_note(self, label: str, text: str) -> "StoredArray":
        """Return a copy with `reading[label] = text`, or `self` if `text` is empty."""
        return replace(self, reading={**self.reading, label: text}) if text else self

    def __str__(self) -> str:
        return f"{self.name!r} ({format_shape(self.shape) or 'scalar'}, {self.dtype})"

    def read_checked(self, path: Path) -> Any:
        """Return the values, after checking their size against memory and against the file `path`.

        Raises:
            InputError: If the array is not compact and fails `require_allocatable`.
        """
        if not self.is_compact:
            require_allocatable(f"{self} in {path}", self.n_bytes, path)
        return self.read()


@dataclass(frozen=True)
class OnDiskArray:
    """An indexable array for Dask that holds no open file, so that it can be sent to any worker.

    Attributes:
        read_slice: Opens the file and returns array[index].
        shape: The shape of the array.
        dtype: The dtype of the array.
        chunks: The shape of the chunks in the file, or None if it is not chunked.
    """

    read_slice: Callable[[Any], Array]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunks: tuple[int, ...] | None

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    def __getitem__(self, index: Any) -> Array:
        """Read the entries at `index` from the file, with `read_slice`."""
        return self.read_slice(index)


def as_dask(array: Any) -> Any:
    """Wrap an on-disk array in a Dask array, in chunks of about `CHUNK_BYTES`.

    The chunks are aligned with those of the file, `array.chunks`.
    """
    da = import_optional("dask.array")
    chunks = da.core.normalize_chunks(
        "auto", array.shape, limit=CHUNK_BYTES, dtype=array.dtype, previous_chunks=array.chunks
    )
    return da.from_array(array, chunks, name=False, meta=np.zeros((0,) * array.ndim, array.dtype))


def require_allocatable(description: str, n_bytes: int, path: Path) -> None:
    """Raise InputError if `n_bytes` exceeds memory, or is implausible for the file `path`.

    `description` names the array in the message.
    """
    require_memory(description, n_bytes, "Save a part of it.")
    require_plausible_size(description, n_bytes, path)


def require_plausible_size(description: str, n_bytes: int, path: Path) -> None:
    """Raise InputError if the file or directory `path` is too small to contain `n_bytes` of data.

    That is, if `n_bytes` exceeds both `MAX_UNCHECKED_BYTES` and `MAX_EXPANSION_RATIO` times the
    size of `path`. `description` names the array in the message.
    """
    if n_bytes <= MAX_UNCHECKED_BYTES:
        return
    files = path.rglob("*") if path.is_dir() else [path]
    file_bytes = sum(file.stat().st_size for file in files)
    if n_bytes > MAX_EXPANSION_RATIO * file_bytes:
        raise InputError(
            f"{description} would take {n_bytes / 1e9:.3g} GB of memory, but the file has only "
            f"{file_bytes:,} bytes. If it is nearly all zeros, save it as a sparse .tns file."
        )


def require_plausible_cell_count(source: str, n_cells: int, n_bytes: int) -> None:
    """Raise InputError if the table `source` spans far more cells than its `n_bytes` can fill."""
    if n_cells > MAX_UNCHECKED_CELLS + MAX_CELLS_PER_BYTE * n_bytes:
        raise InputError(
            f"{source} is nearly all empty cells: it spans at least {n_cells:,} cells in "
            f"{n_bytes:,} bytes. Delete the cells that are far from the table."
        )


def build_tensor_from_entries(
    source: str, indices: list[Array], entries: Array, *, absent_is_zero: bool
) -> Any:
    """Scatter the rows of a table into a tensor.

    Args:
        source: The name of the table, for error messages.
        indices: For each index mode, the index of every row, of shape (n_rows,).
        entries: The values, of shape (n_rows, n_columns). Several columns form a last mode.
        absent_is_zero: Whether an index combination without a row is zero, rather than missing.

    Returns:
        A `coo_array` if the tensor is large and nearly all absent. Otherwise a dense array, with 0
        or NaN in the absent entries.

    Raises:
        InputError: If there are too many modes, or a dense result is too large or nearly empty.
    """
    index_shape = tuple(int(mode_indices.max()) + 1 for mode_indices in indices)
    n_rows, n_columns = entries.shape
    shape = (*index_shape, n_columns) if n_columns > 1 else index_shape
    if len(shape) > MAX_ORDER:
        raise InputError(f"{source} has {len(shape)} modes, but a tensor has 2 to {MAX_ORDER}.")

    if absent_is_zero:
        supports_sparse = not np.isnan(entries).any()
        min_sparse_size = MIN_SPARSE_SIZE_WITH_ZEROS
    else:
        supports_sparse = n_rows > 2 * sum(index_shape)  # Over two observations per slice.
        min_sparse_size = MIN_SPARSE_SIZE_WITH_MISSING
    if supports_sparse and prod(shape) > max(MIN_SPARSITY_RATIO * entries.size, min_sparse_size):
        rows, columns = np.nonzero(entries if absent_is_zero else ~np.isnan(entries))
        coords: Any = tuple(mode_indices[rows] for mode_indices in indices)
        if n_columns > 1:
            coords = (*coords, columns)
        return coo_array((entries[rows, columns], coords), shape=shape)

    if MIN_LISTED_FRACTION * prod(shape) > max(entries.size, 1e4):
        raise InputError(
            f"{source} has only {n_rows:,} rows for {prod(index_shape):,} combinations of its "
            "index columns. For counts pass absent='zero' (--absent zero), and leave no value "
            "missing."
        )
    require_memory(source, 8 * prod(shape), "Save a part of it.")
    tensor = np.full((*index_shape, n_columns), 0.0 if absent_is_zero else np.nan)
    tensor[tuple(indices)] = entries
    return tensor.reshape(shape)


def build_dims_and_coords(
    axes: list[Axis], shape: tuple[int, ...]
) -> tuple[tuple[str, ...], Mapping[str, Array]]:
    """Return a distinct name for each mode, and the coordinates by name.

    An unnamed mode n is "mode_n", and a repeated name gets the suffix "_n". Coordinates whose
    length is not that of their mode in `shape` are dropped. `axes` may be empty.
    """
    axes = axes or [Axis()] * len(shape)
    dims: list[str] = []
    coords = {}
    for mode, (axis, size) in enumerate(zip(axes, shape, strict=True)):
        name = axis.name or f"mode_{mode}"
        while name in dims:
            name = f"{name}_{mode}"
        dims.append(name)
        if axis.values is not None and axis.values.shape == (size,):
            coords[name] = axis.values
    return tuple(dims), coords


def is_monotonic(values: Array) -> bool:
    """Return True if the vector `values` is real, and strictly increases or strictly decreases."""
    if values.dtype.kind not in "iuf":
        return False
    return bool((values[1:] > values[:-1]).all() or (values[1:] < values[:-1]).all())


@contextmanager
def wrap_read_errors(path: Path) -> Iterator[None]:
    """Convert an exception raised while reading `path` to an InputError that names the file.

    Every `Exception` is caught, since each library raises its own types for a corrupted file.
    `InputError` and `MissingLibraryError` propagate unchanged.
    """
    try:
        yield
    except (InputError, MissingLibraryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise InputError(f"{path} cannot be read: {os.strerror(error.errno)}.") from error
        file_type = path.suffix.lower() or "data"
        raise InputError(f"{path} is not a valid {file_type} file of numbers: {error}") from error
