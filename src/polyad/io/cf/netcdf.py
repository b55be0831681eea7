"""Reader of NetCDF files, through xarray."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import xarray as xr

from polyad.checks import import_optional
from polyad.errors import InputError
from polyad.io.cf.variables import apply_cf_decoding, decode_coordinates, find_auxiliary_names
from polyad.io.stored import Axis, StoredArray
from polyad.models.packing import get_default_fill_attribute

# Disables xarray's decoding, so that NetCDF is decoded by the same code as HDF5 and Zarr.
RAW_OPEN_OPTIONS: dict[str, Any] = {
    "mask_and_scale": False,
    "decode_times": False,
    "decode_timedelta": False,
    "decode_coords": False,
    "create_default_indexes": False,
}
CDF5_SIGNATURE = b"CDF\x05"  # Starts a file in the 64-bit data format, which SciPy cannot read.


def read_netcdf_arrays(path: Path) -> Iterator[StoredArray]:
    """Yield the data variables of every group, each of which reopens the file when it is read."""
    for group_name, dataset in _open_groups(path).items():
        with dataset:
            variable_attrs = [variable.attrs for variable in dataset.variables.values()]
            auxiliary_names = find_auxiliary_names([dataset.attrs, *variable_attrs])
            for name, variable in dataset.data_vars.items():
                raw = StoredArray(
                    f"{group_name}/{name}".lstrip("/"),
                    variable.shape,
                    variable.dtype,
                    read=partial(_apply_and_close, dataset, np.array, variable),
                    axes=partial(_apply_and_close, dataset, _read_axes, variable),
                    read_lazily=partial(_read_lazily, variable),
                )
                attrs = get_default_fill_attribute(variable.dtype) | variable.attrs
                yield replace(apply_cf_decoding(raw, attrs), is_auxiliary=name in auxiliary_names)


def _open_groups(path: Path) -> dict[str, xr.Dataset]:
    """Open the groups of a NetCDF file, undecoded, by name. A classic file has one, named ""."""
    if h5py.is_hdf5(path):
        return xr.open_groups(path, engine="h5netcdf", **RAW_OPEN_OPTIONS)
    with path.open("rb") as stream:
        if stream.read(len(CDF5_SIGNATURE)) == CDF5_SIGNATURE:
            raise InputError(
                f"{path} is in the unsupported CDF-5 format. Convert it with nccopy -k nc4."
            )
    return {"": xr.open_dataset(path, engine="scipy", mmap=False, **RAW_OPEN_OPTIONS)}


def _read_lazily(variable: xr.DataArray) -> Any:
    """Return the values of `variable` as a Dask array with automatic chunks."""
    import_optional("dask.array")  # Raises MissingLibraryError if Dask is not installed.
    return variable.chunk("auto").data


def _apply_and_close(
    dataset: xr.Dataset, function: Callable[[Any], Any], variable: xr.DataArray
) -> Any:
    """Return `function(variable)`, and close the file of `dataset`, which xarray reopens for it."""
    with dataset:
        return function(variable)


def _read_axes(variable: xr.DataArray) -> list[Axis]:
    """Return an `Axis` for each dimension, with its decoded coordinate variable if it has one."""
    coords = {
        name: decode_coordinates(np.array(coordinate), coordinate.attrs)
        for name, coordinate in variable.coords.items()
        if coordinate.dims == (name,)
    }
    return [Axis(str(name), coords.get(name)) for name in variable.dims]
