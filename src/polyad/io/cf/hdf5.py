"""Reader of HDF5 datasets, with their dimension labels and scales."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import h5py

from polyad.io.cf.variables import apply_cf_decoding, decode_coordinates, find_auxiliary_names
from polyad.io.stored import Axis, OnDiskArray, StoredArray, as_dask
from polyad.models.packing import read_variable_attributes

T = TypeVar("T")


def read_hdf5_arrays(path: Path) -> Iterator[StoredArray]:
    """Yield every dataset of an HDF5 file, including those behind external links.

    A dataset is auxiliary if CF attributes name it, or if it was already yielded under another
    name. A NetCDF-4 file is passed to the NetCDF reader, whatever its suffix.
    """
    with h5py.File(path) as file:
        if "_NCProperties" in file.attrs:
            from polyad.io.cf.netcdf import read_netcdf_arrays  # noqa: PLC0415 (xarray is slow)

            yield from read_netcdf_arrays(path)
            return
        datasets = dict(_iter_datasets(file, prefix="", visited_groups={file}))
        auxiliary_names = find_auxiliary_names(
            dataset.attrs for dataset in datasets.values() if dataset is not None
        )
        visited_datasets = set()
        for name, dataset in datasets.items():
            if dataset is None:
                error_message = "is a link to a file or a dataset that is absent."
                yield StoredArray.create_placeholder(name, error_message)
            elif dataset.shape is not None:  # A null dataspace has no shape.
                base_name = name.rpartition("/")[2]
                is_auxiliary = dataset in visited_datasets or base_name in auxiliary_names
                yield replace(_wrap_dataset(path, name, dataset), is_auxiliary=is_auxiliary)
                visited_datasets.add(dataset)


def _iter_datasets(group: Any, prefix: str, visited_groups: set[Any]) -> Iterator[tuple[str, Any]]:
    """Yield (prefix + path, dataset) for each dataset under `group`, recursively.

    The dataset is None for a broken external link. `visited_groups` is updated, to avoid cycles.
    """
    for name in group:
        item = group.get(name)
        is_external = isinstance(group.get(name, getlink=True), h5py.ExternalLink)
        if isinstance(item, h5py.Dataset) or (item is None and is_external):
            yield prefix + name, item
        elif isinstance(item, h5py.Group) and item not in visited_groups:
            visited_groups.add(item)
            yield from _iter_datasets(item, f"{prefix}{name}/", visited_groups)


def _wrap_dataset(path: Path, name: str, dataset: Any) -> StoredArray:
    """Return a `StoredArray` that reopens `path` to read the dataset `name`, with CF decoding."""
    read_slice = partial(_read_dataset_slice, path.resolve(), name)
    on_disk = OnDiskArray(read_slice, dataset.shape, dataset.dtype, dataset.chunks)
    raw = StoredArray(
        name,
        dataset.shape,
        dataset.dtype,
        read=partial(apply_to_hdf5_item, path, name, _read_dataset),
        axes=partial(apply_to_hdf5_item, path, name, _read_axes),
        read_lazily=partial(as_dask, on_disk),
    )
    decoded = apply_cf_decoding(raw, read_variable_attributes(dataset))
    return replace(decoded, error_message=_get_storage_error(dataset))


def _get_storage_error(dataset: Any) -> str:
    """Return an error message if `dataset` has raw external storage or an absent virtual source.

    Otherwise return "". HDF5 itself silently returns zeros for values whose file is absent.
    """
    if dataset.external:
        return "stores its values in raw external files. Copy them into the file with h5repack."
    dataset_path = Path(dataset.file.filename)
    directory = dataset_path.parent
    sources = dataset.virtual_sources() if dataset.is_virtual else []
    for file_name, name in {(source.file_name, source.dset_name) for source in sources}:
        declared_path = dataset_path.resolve() if file_name == "." else Path(file_name)
        search_paths = (directory / declared_path, directory / declared_path.name, declared_path)
        source_path = next((path for path in search_paths if path.is_file()), None)
        if source_path is None or not _has_dataset(source_path, name):
            return f"is virtual, and its source {name!r} in {file_name!r} is absent."
    return ""


def _has_dataset(path: Path, name: str) -> bool:
    """Return True if the HDF5 file `path` contains a dataset called `name`."""
    return apply_to_hdf5_item(path, "/", lambda root: isinstance(root.get(name), h5py.Dataset))


def apply_to_hdf5_item(path: Path, name: str, function: Callable[[Any], T]) -> T:
    """Open the HDF5 file `path`, return `function(file[name])`, and close the file."""
    with h5py.File(path) as file:
        return function(file[name])


def _read_dataset_slice(path: Path, name: str, index: Any) -> Any:
    """Return file[name][index] for the HDF5 file `path`."""
    return apply_to_hdf5_item(path, name, lambda dataset: dataset[index])


def _read_dataset(dataset: Any) -> Any:
    """Return all values of an h5py dataset, with strings decoded to `str`."""
    if h5py.check_string_dtype(dataset.dtype):
        return dataset.asstr()[()]
    return dataset[()]


def _read_axes(dataset: Any) -> list[Axis]:
    """Return an `Axis` for each dimension of an h5py dataset, or [] if none has a name.

    The first dimension scale of the right length gives the coordinates, and also the name if the
    dimension has no label.
    """
    axes = []
    for dimension, size in zip(dataset.dims, dataset.shape, strict=True):
        scales = [scale for scale in dimension.values() if scale.shape == (size,)]
        if scales:
            scale = scales[0]
            name = dimension.label or scale.name.rpartition("/")[2]
            axes.append(Axis(name, decode_coordinates(scale[()], scale.attrs)))
        else:
            axes.append(Axis(dimension.label or None))
    return axes if any(axis.name for axis in axes) else []
