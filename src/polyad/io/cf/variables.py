"""Decoding of variables by their CF (Climate and Forecast) attributes, for any file format."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from polyad.algebra import Array
from polyad.io.stored import StoredArray
from polyad.models.packing import CF_PACKING_ATTRIBUTES, CFDecoder

# Attributes whose values name variables that only describe another variable.
AUXILIARY_ATTRIBUTES = (
    "bounds",
    "climatology",
    "coordinates",
    "cell_measures",
    "ancillary_variables",
)
TIME_ATTRIBUTES = ("units", "calendar")  # They define how numbers map to dates.


def find_auxiliary_names(attrs_by_variable: Iterable[Mapping[Any, Any]]) -> set[str]:
    """Return the names, without group paths, that any variable's `AUXILIARY_ATTRIBUTES` list.

    These are variables such as cell bounds, coordinates and quality flags.
    """
    names: set[str] = set()
    for attrs in attrs_by_variable:
        for attribute in AUXILIARY_ATTRIBUTES:
            if attribute in attrs:
                value = attrs[attribute]
                text = value.decode() if isinstance(value, bytes) else str(value)
                names.update(path.rpartition("/")[2] for path in text.split())
    return names


def apply_cf_decoding(raw: StoredArray, attrs: Mapping[Any, Any]) -> StoredArray:
    """Return a copy of `raw` whose eager and lazy reads unpack values and set missing ones to NaN.

    If the CF attributes `attrs` require no decoding, return `raw` itself.
    """
    decoder = CFDecoder.from_attributes(raw.dtype, attrs)
    if decoder is None:
        return raw
    decoded = replace(
        raw,
        dtype=np.result_type(raw.dtype, np.float32),
        read=lambda: _decode_values(raw.read(), decoder),
    )
    read_raw_lazily = raw.read_lazily
    if read_raw_lazily is None:
        return decoded
    return replace(decoded, read_lazily=lambda: decoder.decode_lazily(read_raw_lazily()))


def _decode_values(raw_values: Array, decoder: CFDecoder) -> Array:
    """Return the decoded values, or `raw_values`, in their dtype, if none is packed or missing."""
    values = decoder(np.asarray(raw_values))
    is_packed = bool(decoder.attrs.keys() & CF_PACKING_ATTRIBUTES)
    return values if is_packed or np.isnan(values).any() else raw_values


def decode_coordinates(raw_values: Array, attrs: Mapping[Any, Any]) -> Array:
    """Return the values of a coordinate variable, decoded by its CF attributes `attrs`.

    Times ("days since ...") become datetime64 if NumPy supports their calendar and range.
    Character arrays and variable-width strings become fixed-width text.
    """
    if raw_values.dtype.kind in "SOT":
        return np.array([_decode_label(label) for label in raw_values.tolist()])
    decoder = CFDecoder.from_attributes(raw_values.dtype, attrs)
    values = raw_values if decoder is None else _decode_values(raw_values, decoder)
    if " since " in str(attrs.get("units")):
        import xarray as xr  # noqa: PLC0415 (slow to load)

        time_attrs = {
            name: np.array(attrs[name]).astype(str).item()
            for name in TIME_ATTRIBUTES
            if name in attrs
        }
        with suppress(ValueError, OverflowError):
            times = xr.Variable("axis", values, time_attrs)
            values = np.array(xr.coders.CFDatetimeCoder(use_cftime=False).decode(times))
    return values


def _decode_label(label: Any) -> Any:
    """Return bytes as UTF-8 text without trailing padding, and any other `label` unchanged.

    C pads with null bytes, and Fortran with spaces. An invalid byte becomes a backslash escape.
    """
    if not isinstance(label, bytes):
        return label
    return label.partition(b"\0")[0].rstrip(b" ").decode(errors="backslashreplace")
