"""Factors as labelled tables. pandas and xarray are imported only when one is built."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from polyad.algebra import Array
from polyad.checks import import_optional
from polyad.models.labeled import VALUE_ENCODING_ATTRIBUTES
from polyad.models.layout import Layout

if TYPE_CHECKING:
    import pandas as pd


def build_slice_table(
    layout: Layout, mode: int, columns: Array | Mapping[str, Array]
) -> "pd.DataFrame":
    """Return a DataFrame with a row for each slice along `mode`, indexed by its coordinates.

    Args:
        layout: The names and coordinates of the data.
        mode: The mode whose Iₙ slices are the rows.
        columns: An (Iₙ, R) array with a column for each component, or (Iₙ,) arrays by column name.
    """
    import pandas as pd  # noqa: PLC0415

    index = pd.Index(layout.get_coordinates(mode), name=layout.dims[mode], tupleize_cols=False)
    if isinstance(columns, Mapping):
        return pd.DataFrame(dict(columns), index)
    return pd.DataFrame(columns, index, pd.RangeIndex(columns.shape[1], name="component"))


def build_long_table(
    column_name: str, values: Array, axis_indexes: list[Any]
) -> tuple[str, "pd.DataFrame"]:
    """Return `column_name`, and a long-format DataFrame of `values` in one column of that name.

    It has a row for each entry, indexed by the product of the pandas indexes `axis_indexes`.
    """
    import pandas as pd  # noqa: PLC0415

    return column_name, pd.DataFrame(
        {column_name: values.ravel()}, pd.MultiIndex.from_product(axis_indexes)
    )


def build_range_index(size: int, name: str) -> "pd.RangeIndex":
    """Return the pandas index 0, …, size − 1, called `name`."""
    import pandas as pd  # noqa: PLC0415

    return pd.RangeIndex(size, name=name)


def build_factor_dataset(
    layout: Layout,
    factors: Sequence[Array],
    component_dims: list[str],
    coefficient_name: str,
    coefficients: Array,
    **attrs: Any,
) -> Any:
    """Return an `xarray.Dataset` of a model's weights or core, and its factors as `factor_<dim>`.

    A name that collides with one of `layout.dims` gets a trailing underscore.

    Args:
        layout: The names and coordinates of the data. Rows of unobserved slices become NaN.
        factors: Each mode's factor, of shape (Iₙ, Rₙ).
        component_dims: The name of each factor's column dimension. For CP they are all the same.
        coefficient_name: The name of the variable that holds `coefficients`.
        coefficients: The weights or the core, with an axis for each distinct component dimension.
        **attrs: The attributes of the dataset.
    """
    component_dims = [f"{dim}_" if dim in layout.dims else dim for dim in component_dims]
    if coefficient_name in layout.dims:
        coefficient_name += "_"
    variables = {coefficient_name: (list(dict.fromkeys(component_dims)), np.array(coefficients))}
    coords = dict(layout.coords)
    for mode, (dim, factor) in enumerate(zip(layout.dims, factors, strict=True)):
        component_dim = component_dims[mode]
        variables[f"factor_{dim}"] = [dim, component_dim], layout.mask_unobserved(mode, factor)
        coords[component_dim] = np.arange(factor.shape[1])
    dataset = import_optional("xarray").Dataset(variables, coords, attrs)
    dataset = layout.annotations.annotate_dataset(dataset, coefficient_name)
    dataset.attrs = {
        name: value
        for name, value in dataset.attrs.items()
        if name not in VALUE_ENCODING_ATTRIBUTES
    }
    return dataset
