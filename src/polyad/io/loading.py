"""`load`: dispatch on the file format, select the tensor among the arrays, and label its axes."""

import os
from collections.abc import Iterator
from math import prod
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Literal

from polyad.checks import get_memory_limit
from polyad.errors import InputError
from polyad.io.hints import suggest_eem_on_error
from polyad.io.options import ColumnNames, ReadOptions, as_name_tuple
from polyad.io.stored import (
    FIT_HEADER_KEY,
    TEXT_SUFFIXES,
    ZARR_METADATA_FILES,
    Axis,
    StoredArray,
    build_dims_and_coords,
    is_monotonic,
    require_plausible_size,
    wrap_read_errors,
)
from polyad.io.tns import is_tensor_text
from polyad.models.labeled import LabelledTensor
from polyad.summary import format_list

# A reader function as "module:function", and the fields of `ReadOptions` that it accepts. It is
# called as reader(path, options) if it accepts any, and otherwise as reader(path).
ReaderEntry = tuple[str, tuple[str, ...]]

COMMON_OPTIONS = ("variable", "ragged")  # Allowed with every format.
TABLE_OPTIONS = ("index", "values", "axes", "absent", "decimal", "encoding")
# Readers by suffix. They are given by name, so that a format's library is imported only on use.
READERS: dict[str, ReaderEntry] = {
    ".npy": ("polyad.io.numpy_files:read_npy_arrays", ()),
    ".npz": ("polyad.io.numpy_files:read_npz_arrays", ()),
    ".mat": ("polyad.io.matlab.variables:read_mat_arrays", ("drop_excluded",)),
    **dict.fromkeys([".h5", ".hdf5"], ("polyad.io.cf.hdf5:read_hdf5_arrays", ())),
    **dict.fromkeys([".nc", ".nc4", ".netcdf"], ("polyad.io.cf.netcdf:read_netcdf_arrays", ())),
    ".zarr": ("polyad.io.cf.zarr_stores:read_zarr_arrays", ()),
    **dict.fromkeys([".rda", ".rdata", ".rds"], ("polyad.io.r_files:read_r_arrays", ("encoding",))),
    **dict.fromkeys(TEXT_SUFFIXES, ("polyad.io.tables.files:read_text_arrays", TABLE_OPTIONS)),
    ".xlsx": ("polyad.io.tables.files:read_workbook_arrays", TABLE_OPTIONS),
    **dict.fromkeys([".tif", ".tiff"], ("polyad.io.images.tiff:read_tiff_arrays", ())),
    **dict.fromkeys([".tns", ".tns.gz"], ("polyad.io.tns:read_tns_arrays", ("absent", "encoding"))),
}
DIRECTORY_READER: ReaderEntry = ("polyad.io.directories:read_directory_arrays", TABLE_OPTIONS)

MAX_LISTED_ARRAYS = 20  # Keeps an error message readable.
MIN_LAZY_BYTES = 2**28  # By default, an array up to this size is always read into memory.
MIN_INFERRED_AXIS_LENGTH = 4  # A shorter vector is too often monotonic by chance.


def load(
    path: str | os.PathLike[str],
    *,
    variable: str | None = None,
    index: ColumnNames | None = None,
    values: ColumnNames | None = None,
    axes: bool | None = None,
    absent: Literal["missing", "zero"] | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    drop_excluded: bool = False,
    ragged: int | str | None = None,
    lazy: bool | None = None,
) -> LabelledTensor:
    """Read the tensor in a file or a directory, with the names and coordinates of its modes.

    The formats are NumPy, MATLAB, R, HDF5, NetCDF, Zarr, tables in CSV or xlsx, TIFF, .tns, and
    directories of matrices or images, which are stacked on axis 0. Nothing is ever unpickled.

    Args:
        path: The file or directory.
        variable: The array, sheet or value column to read. The default is the only array of
            highest order.
        index: The columns of a table that index its modes. "a:d" is a range of columns.
        values: The columns of a table that contain its values. Several form a last mode.
        axes: False for a table with no header and no row labels, whose columns are numbered from
            0. True to use its first row and column as coordinates, whatever they contain.
        absent: The value of an index combination that has no row: "missing", the default for a
            table, or "zero", the default for sparse text.
        decimal: The decimal mark of a table, "." or ",", if its numbers are ambiguous.
        encoding: The encoding of text. The default is UTF-8.
        drop_excluded: Whether to drop the slices that a PLS_Toolbox dataset excludes.
        ragged: The mode, by name or number, along which the samples of a directory or a workbook
            may differ, such as the time of chromatographic runs. They are padded with NaN.
        lazy: Whether `.data` is a Dask array, which leaves the values on disk. By default it is for
            a Zarr, HDF5, NetCDF or .npy array above a third of this machine's memory.

    Raises:
        InputError: If the file cannot be read, or its layout is ambiguous.
    """
    path = Path(path).expanduser()
    options = ReadOptions(
        variable=variable,
        index=as_name_tuple(index),
        values=as_name_tuple(values),
        axes=axes,
        absent=absent,
        decimal=decimal,
        encoding=encoding,
        drop_excluded=drop_excluded,
        ragged=ragged,
    )
    with suggest_eem_on_error(path), wrap_read_errors(path):
        arrays = list(_iter_arrays(path, options))
        if variable is None and any(array.name == FIT_HEADER_KEY for array in arrays):
            raise InputError(
                f"{path} contains a saved fit, not data. A fit saved as .npz can be opened with "
                "load_fit or polyad info."
            )
        tensor = _select_tensor(path, arrays, variable)
        data = _read_values(path, tensor, lazy)
        tensor_axes = tensor.axes() or _infer_axes_from_vectors(path, tensor, arrays)
        dims, coords = build_dims_and_coords(tensor_axes, tensor.shape)
    return LabelledTensor(data, dims, coords, path.resolve(), tensor.reading, tensor.is_incomplete)


def _read_values(path: Path, tensor: StoredArray, lazy: bool | None) -> Any:
    """Return the values of `tensor`, from the file `path`, in memory or as a Dask array.

    With `lazy=None` it is a Dask array if the format supports that, and if the size exceeds both
    `MIN_LAZY_BYTES` and a third of the memory limit.
    """
    n_bytes = tensor.n_bytes
    if lazy and tensor.read_lazily is None:
        raise InputError(
            f"{path} cannot be read lazily: lazy=True needs a Zarr, HDF5, NetCDF or .npy file."
        )
    if lazy is None:
        lazy = n_bytes > MIN_LAZY_BYTES and 3 * n_bytes > get_memory_limit()
    if not lazy or tensor.read_lazily is None:
        return tensor.read_checked(path)
    require_plausible_size(f"{tensor} in {path}", n_bytes, path)
    return tensor.read_lazily()


def list_array_names(path: Path) -> list[str]:
    """Return the names of the arrays in a file, or an empty list if it cannot be read."""
    try:
        with wrap_read_errors(path):
            return [array.name for array in _iter_arrays(path, ReadOptions())]
    except InputError:
        return []


def _iter_arrays(path: Path, options: ReadOptions) -> Iterator[StoredArray]:
    """Yield the arrays in `path`, using the reader of its format.

    Raises:
        InputError: If an option is set that the reader does not accept.
    """
    reader_name, reader_options = _select_reader(path, options)
    accepted_options = (*COMMON_OPTIONS, *reader_options)
    unsupported = [name for name in options.non_default_names if name not in accepted_options]
    if unsupported:
        raise InputError(f"{format_list(unsupported)} cannot be applied to the format of {path}.")
    reader = resolve_name(reader_name)
    if reader_options:
        yield from reader(path, options)
    else:
        yield from reader(path)


def _select_reader(path: Path, options: ReadOptions) -> ReaderEntry:
    """Return the reader for `path`: by suffix, and by content for a directory or a text file."""
    path.stat()  # Report a path that does not exist before its suffix.
    if path.is_dir():
        is_zarr = any((path / name).exists() for name in ZARR_METADATA_FILES)
        return READERS[".zarr"] if is_zarr else DIRECTORY_READER
    suffix = next((suffix for suffix in READERS if path.name.lower().endswith(suffix)), None)
    if suffix is None:
        raise InputError(
            f"{path} has an unsupported suffix. The supported ones are {format_list(READERS)}."
        )
    if suffix in TEXT_SUFFIXES and is_tensor_text(path, options):
        return READERS[".tns"]
    return READERS[suffix]


def _format_arrays(arrays: list[StoredArray]) -> str:
    """Return the names, shapes and dtypes of `arrays` as a list for an error message."""
    return format_list(arrays, MAX_LISTED_ARRAYS) if arrays else "no numeric array"


def _select_tensor(path: Path, arrays: list[StoredArray], variable: str | None) -> StoredArray:
    """Return the only tensor of highest order among those `arrays` that match `variable`.

    With `variable=None`, all arrays that are not auxiliary match. `path` is for error messages.

    Raises:
        InputError: If a matching array is unreadable, or if no tensor or several tensors qualify.
    """
    if variable is None:
        matches = [array for array in arrays if not array.is_auxiliary]
    else:
        matches = _find_arrays_by_name(arrays, variable)
        if not matches:
            raise InputError(
                f"{path} has no variable {variable!r}. It contains {_format_arrays(arrays)}."
            )
    for array in matches:
        if array.error_message:
            message = f"{array.name!r} in {path} {array.error_message}"
            if len(matches) > 1:
                message += " To read another array, name it with variable= (--variable)."
            raise InputError(message)

    tensors = _filter_tensors(matches)
    if not tensors:
        cause = "contains no tensor" if variable is None else f"has no tensor named {variable!r}"
        raise InputError(
            f"{path} {cause} (a numeric array with 2 or more modes). "
            f"It contains {_format_arrays(arrays)}."
        )
    max_order = max(len(tensor.shape) for tensor in tensors)
    candidates = [tensor for tensor in tensors if len(tensor.shape) == max_order]
    if len(candidates) > 1:
        raise InputError(
            f"{path} contains several arrays of order {max_order}: {_format_arrays(candidates)}. "
            "Choose one with variable= (--variable on the command line)."
        )
    selected = candidates[0]
    return selected.with_note("variable", repr(selected.name)) if len(tensors) > 1 else selected


def _filter_tensors(arrays: list[StoredArray]) -> list[StoredArray]:
    """Return the non-empty numeric arrays of order >= 2.

    MATLAB stores scalars and vectors as matrices, so an array with at most one mode longer than 1
    is returned only if it is the sole such numeric array.
    """
    numeric_arrays = [
        array
        for array in arrays
        if array.dtype.kind in "biufc" and len(array.shape) > 1 and all(array.shape)
    ]
    if len(numeric_arrays) == 1:
        return numeric_arrays
    return [array for array in numeric_arrays if max(array.shape) < prod(array.shape)]


def _find_arrays_by_name(arrays: list[StoredArray], variable: str) -> list[StoredArray]:
    """Return the arrays named exactly `variable`, or else those whose name ends with it.

    The second match ignores case, and must cover the name or start after a "/", "." or "$".
    """
    name = str(variable).lstrip("/")
    exact_matches = [array for array in arrays if array.name == name]
    if exact_matches:
        return exact_matches
    endings = tuple(f"{separator}{name}".casefold() for separator in "/.$")
    return [array for array in arrays if f"/{array.name}".casefold().endswith(endings)]


def _infer_axes_from_vectors(
    path: Path, tensor: StoredArray, arrays: list[StoredArray]
) -> list[Axis]:
    """Return an axis for each mode of `tensor`, from the vectors among the file's `arrays`.

    A mode takes the name and values of a real, strictly monotonic vector of its length, if no other
    mode and no other such vector has that length. Any other mode gets an empty `Axis`.
    """
    axes = []
    for size in tensor.shape:
        candidates = []
        if size >= MIN_INFERRED_AXIS_LENGTH and tensor.shape.count(size) == 1:
            for array in arrays:
                is_vector = size == prod(array.shape) == max(array.shape)
                if array is tensor or array.dtype.kind not in "iuf" or not is_vector:
                    continue
                values = array.read_checked(path).ravel()
                if is_monotonic(values):
                    base_name = array.name.replace(".", "/").rpartition("/")[2]
                    candidates.append(Axis(base_name, values))
        axes.append(candidates[0] if len(candidates) == 1 else Axis())
    return axes
