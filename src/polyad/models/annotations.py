"""The metadata of an `xarray.DataArray` other than its dimension coordinates."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from polyad.algebra import Array

# A `DataArray` stores each item of `reading` as an attribute, and each mode's `scales` as a
# coordinate, under these prefixes. Both are then preserved by slicing and saving to NetCDF.
READING_ATTRIBUTE_PREFIX = "polyad_"
SCALE_COORDINATE_PREFIX = "polyad_scale_"


@dataclass(frozen=True)
class XarrayAnnotations:
    """Metadata of the input that a fit retains, saves and restores in `to_xarray`.

    Attributes:
        auxiliary_coords: The dimensions and values of each non-dimension coordinate, by name.
        multiindex_levels: For each mode with a MultiIndex, the names of its level coordinates.
        attrs: The attributes of each coordinate, by name, and those of the data under the key "".
    """

    auxiliary_coords: Mapping[str, tuple[tuple[str, ...], Array]] = field(default_factory=dict)
    multiindex_levels: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    attrs: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    @classmethod
    def from_data_array(cls, X: Any) -> "XarrayAnnotations":
        """Extract the metadata of a `DataArray`, except polyad's own. For other `X` it is empty."""
        if not hasattr(X, "xindexes"):
            return cls()
        coords = {
            str(name): coord
            for name, coord in X.coords.items()
            if not str(name).startswith(SCALE_COORDINATE_PREFIX)
        }
        auxiliary_coords = {
            name: (tuple(map(str, coord.dims)), np.array(coord))
            for name, coord in coords.items()
            if name not in X.dims
        }
        multiindex_levels = {
            str(dim): tuple(map(str, X.indexes[dim].names))
            for dim in X.dims
            if dim in X.indexes and X.indexes[dim].nlevels > 1
        }
        data_attrs = {
            name: value
            for name, value in X.attrs.items()
            if not str(name).startswith(READING_ATTRIBUTE_PREFIX)
        }
        all_attrs = {"": data_attrs} | {name: dict(coord.attrs) for name, coord in coords.items()}
        nonempty_attrs = {name: attrs for name, attrs in all_attrs.items() if attrs}
        return cls(auxiliary_coords, multiindex_levels, nonempty_attrs)

    def annotate_dataset(self, dataset: Any, units_variable: str) -> Any:
        """Return an `xarray.Dataset` with these coordinates, MultiIndexes and attributes added.

        The data's "units" attribute is also set on the variable named `units_variable`.
        """
        dataset = dataset.drop_vars(list(self.multiindex_levels))
        dataset = dataset.assign_coords(
            {
                name: coord
                for name, coord in self.auxiliary_coords.items()
                if name not in dataset.variables
            }
        )
        dataset = dataset.set_index(
            {dim: list(names) for dim, names in self.multiindex_levels.items()}
        )
        for name in self.attrs.keys() & dataset.coords.keys():
            dataset[name].attrs.update(self.attrs[name])
        data_attrs = dict(self.attrs.get("", {}))
        if "units" in data_attrs:
            dataset[units_variable].attrs["units"] = data_attrs["units"]
        dataset.attrs = data_attrs | dataset.attrs
        return dataset
