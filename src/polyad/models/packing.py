"""Decoding of packed and missing values by the CF conventions (sections 2.5.1 and 8.1)."""

import base64
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from polyad.algebra import Array
from polyad.checks import get_array_library, import_optional, require_memory

# The attributes that convert stored numbers to values.
CF_PACKING_ATTRIBUTES = ("scale_factor", "add_offset", "_Unsigned")
# The attributes that list the stored numbers which mean "missing".
CF_FILL_ATTRIBUTES = ("_FillValue", "missing_value")
# The attributes that give a range, outside which an entry is missing.
CF_RANGE_ATTRIBUTES = ("valid_min", "valid_max", "valid_range")
CF_ENCODING_ATTRIBUTES = (*CF_PACKING_ATTRIBUTES, *CF_FILL_ATTRIBUTES, *CF_RANGE_ATTRIBUTES)
# A larger HDF5 or Zarr variable is decoded lazily, with Dask, so that it can stay on disk.
MAX_EAGER_DECODE_BYTES = 2**28
# The netCDF library's value for unwritten entries of a variable with no `_FillValue`, by dtype.
# Bytes are omitted, since all their values are valid.
DEFAULT_FILL_VALUES = {
    **dict.fromkeys(["f4", "f8"], 9.969209968386869e36),
    "i2": 1 - 2**15,
    "i4": 1 - 2**31,
    "i8": 2 - 2**63,
    "u2": 2**16 - 1,
    "u4": 2**32 - 1,
    "u8": 2**64 - 2,
}


def get_default_fill_attribute(dtype: np.dtype[Any]) -> dict[str, Any]:
    """Return {"_FillValue": NetCDF's default for `dtype`}, or {} if that dtype has no default."""
    fill_value = DEFAULT_FILL_VALUES.get(dtype.str[1:])
    return {"_FillValue": dtype.type(fill_value)} if fill_value else {}


def read_variable_attributes(array: Any, library: str | None = None) -> dict[str, Any]:
    """Return the attributes of a file's variable, with its implicit `_FillValue` added.

    That is the default fill value in NetCDF, and the array's `fill_value` in Zarr 2 as xarray
    writes it. Zarr's default fill value of 0 is a valid value, and is never treated as missing.

    Args:
        array: A variable in an open HDF5, NetCDF or Zarr file.
        library: The library of `array`, if the caller has already identified it.
    """
    attrs = dict(getattr(array, "attrs", {}))
    library = library or get_array_library(array)
    if library == "h5netcdf" or (library == "h5py" and "_NCProperties" in array.file.attrs):
        return get_default_fill_attribute(np.dtype(array.dtype)) | attrs
    if "_ARRAY_DIMENSIONS" in attrs and getattr(array, "fill_value", None):  # xarray's Zarr 2.
        return {"_FillValue": array.fill_value} | attrs
    return attrs


@dataclass(frozen=True)
class CFDecoder:
    """A callable that unpacks stored numbers, and replaces those that are missing with NaN.

    Attributes:
        stored_dtype: The dtype of the stored numbers.
        attrs: The variable's attributes that are among `CF_ENCODING_ATTRIBUTES`.
    """

    stored_dtype: np.dtype[Any]
    attrs: dict[str, Any]

    @classmethod
    def from_attributes(cls, dtype: np.dtype[Any], attrs: Mapping[Any, Any]) -> "CFDecoder | None":
        """Return the decoder for a variable with this stored `dtype` and these `attrs`.

        Returns None if `attrs` has no CF encoding attribute, or `dtype` is not integer or real.
        """
        encoding = {name: attrs[name] for name in CF_ENCODING_ATTRIBUTES if name in attrs}
        return cls(dtype, encoding) if encoding and dtype.kind in "iuf" else None

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the decoded values."""
        return self(np.zeros(0, self.stored_dtype)).dtype

    def __call__(self, stored: Array) -> Array:
        """Return `stored` unpacked to floats, with NaN at fill values and out-of-range entries."""
        values = self._unpack_numbers(stored, CF_PACKING_ATTRIBUTES)
        is_missing = np.zeros(stored.shape, bool)
        for name in CF_FILL_ATTRIBUTES:
            for fill_value in self._parse_numeric_attribute(name):
                is_missing |= stored == fill_value

        valid_min = self._parse_numeric_attribute("valid_min")
        valid_max = self._parse_numeric_attribute("valid_max")
        valid_range = self._parse_numeric_attribute("valid_range")
        if len(valid_range) == 2:
            valid_min, valid_max = valid_range[:1], valid_range[1:]
        for limit, is_beyond in ((valid_min, np.less), (valid_max, np.greater)):
            if not len(limit):
                continue
            # A limit is in stored units, unless it is a float and the stored numbers are integers.
            if limit.dtype.kind == "f" and self.stored_dtype.kind != "f":
                is_missing |= is_beyond(values, limit[0])
            else:
                is_missing |= is_beyond(
                    self._unpack_numbers(stored, ["_Unsigned"]),
                    self._unpack_numbers(limit[:1], ["_Unsigned"]),
                )

        values = values.astype(np.result_type(values.dtype, np.float32))
        values[is_missing] = np.nan
        return values

    def decode_lazily(self, array: Any) -> Any:
        """Return a Dask array that decodes each block of the Dask array `array` on demand."""
        return array.map_blocks(self, meta=np.zeros((0,) * array.ndim, self.dtype))

    def unpack_attributes(self, attrs: Mapping[str, Any]) -> dict[str, Array]:
        """Convert the valid limits and fill values in `attrs` to the units of the unpacked values.

        A negative `scale_factor` swaps `valid_min` and `valid_max`.
        """
        is_reversed = (self._parse_numeric_attribute("scale_factor") < 0).any()
        new_names = {"valid_min": "valid_max", "valid_max": "valid_min"} if is_reversed else {}
        parser = CFDecoder(self.stored_dtype, dict(attrs))
        unpacked_attrs = {}
        for name in attrs:
            numbers = parser._parse_numeric_attribute(name)
            is_in_stored_units = numbers.dtype.kind != "f" or self.stored_dtype.kind == "f"
            if self.attrs and is_in_stored_units:
                numbers = numbers.astype(self.stored_dtype)
                numbers = self._unpack_numbers(numbers, CF_PACKING_ATTRIBUTES)
            unpacked_attrs[new_names.get(name, name)] = np.sort(numbers)
        return unpacked_attrs

    def _unpack_numbers(self, stored: Array, attribute_names: Iterable[str]) -> Array:
        """Apply the packing attributes in `attribute_names` to `stored`, by `xarray.decode_cf`."""
        attrs = {
            name: np.ravel(self.attrs[name])[0] for name in attribute_names if name in self.attrs
        }
        if "_Unsigned" in attrs:
            attrs["_Unsigned"] = np.array(attrs["_Unsigned"]).astype(str).item().lower()
        if not attrs:
            return stored
        import xarray as xr  # noqa: PLC0415 (slow to load)

        packed = xr.Dataset({"values": ("entry", stored.ravel(), attrs)})
        return xr.decode_cf(packed)["values"].to_numpy().reshape(stored.shape)

    def _parse_numeric_attribute(self, name: str) -> Array:
        """Return the attribute `name` as a 1-D array, empty if it is absent or not numeric.

        If the stored numbers are floats, it is rounded to their dtype so that it compares equal.
        """
        numbers = np.ravel(self.attrs.get(name, []))
        if numbers.dtype.kind in "SUO":
            try:
                numbers = numbers.astype(float)
            except ValueError:
                # In Zarr 3, xarray writes a float fill value as 8 bytes in 12 characters of base64.
                is_base64 = name == "_FillValue" and len(str(numbers[0])) == 12
                numbers = np.frombuffer(base64.b64decode(numbers[0]) if is_base64 else b"", "<f8")
        with np.errstate(over="ignore"):
            return numbers.astype(self.stored_dtype) if self.stored_dtype.kind == "f" else numbers


def decode_file_variable(variable: Any, library: str) -> Any:
    """Return the values of a variable that `library` has opened, with its CF attributes applied.

    An h5py or Zarr variable stays on disk if it needs no decoding, and becomes a Dask array if it
    is large. Any other is read into memory. Only netCDF4 applies the attributes itself.
    """
    decoder = CFDecoder.from_attributes(
        np.dtype(variable.dtype), read_variable_attributes(variable, library)
    )
    if library in ("h5py", "zarr"):
        if decoder is None:
            return variable
        if variable.nbytes > MAX_EAGER_DECODE_BYTES:
            return decoder.decode_lazily(import_optional("dask.array").from_array(variable))
    require_memory("X", 8 * prod(variable.shape), "Open its file with load(path, lazy=True).")
    return variable[...] if decoder is None else decoder(variable[...])


def decode_data_array(X: Any) -> Any:
    """Return the values of the `DataArray` `X`, with the CF attributes applied that xarray left.

    xarray moves the attributes that it has applied from `X.attrs` to `X.encoding`. It never applies
    a valid range or NetCDF's default fill value. Only NumPy and Dask arrays are decoded.
    """
    pending_attrs = {
        name: X.attrs[name]
        for name in (*CF_PACKING_ATTRIBUTES, *CF_FILL_ATTRIBUTES)
        if name in X.attrs
    }
    # Arithmetic keeps a valid range that may no longer apply, but drops the encoding. So the range
    # is used only while the encoding is present.
    encoding = X.encoding
    if "dtype" in encoding and np.dtype(encoding["dtype"]).kind in "iuf":
        stored_dtype = np.dtype(encoding["dtype"])
        validity_attrs = {name: X.attrs[name] for name in CF_RANGE_ATTRIBUTES if name in X.attrs}
        if "_FillValue" not in encoding and ("source" in encoding or stored_dtype.kind == "f"):
            validity_attrs |= get_default_fill_attribute(stored_dtype)
        applied_attrs = {name: encoding[name] for name in CF_PACKING_ATTRIBUTES if name in encoding}
        applied_decoder = CFDecoder(stored_dtype, applied_attrs)
        pending_attrs = applied_decoder.unpack_attributes(validity_attrs) | pending_attrs

    decoder = CFDecoder.from_attributes(X.dtype, pending_attrs)
    if decoder is None:
        return X.data
    if isinstance(X.data, np.ndarray):
        return decoder(X.data)
    return decoder.decode_lazily(X.data) if get_array_library(X.data) == "dask" else X.data
