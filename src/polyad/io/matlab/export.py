"""Export of a result as a MATLAB file."""

from collections.abc import Iterable
from typing import Any, BinaryIO

import numpy as np
import scipy.io
from scipy.sparse import eye_array

from polyad.algebra import Array
from polyad.fitting.records import to_storable_array
from polyad.fitting.results import Result
from polyad.io.stored import FIT_HEADER_KEY
from polyad.models.tucker import is_large_implicit_identity

SCALAR_TYPES = (str, int, float)  # Header fields of these types become MATLAB variables.


def write_mat(result: Result, stream: BinaryIO) -> None:
    """Write `result` as MATLAB variables: its arrays, its scalar header fields and its labels.

    Factors form the cell array `factors`, so that the Tensor Toolbox builds the model with
    `ktensor(weights, factors)` or `ttensor(core, factors)`.
    """
    record = result.to_export_record()
    arrays = record.arrays
    layout = result.layout
    variables: dict[str, Any] = {
        name: value for name, value in record.header.items() if isinstance(value, SCALAR_TYPES)
    }
    variables[FIT_HEADER_KEY] = variables.pop("kind")
    variables["squared_error"] = result.squared_error
    factors = result.get_export_factors()
    if factors:
        variables["factors"] = _to_cell_array(
            eye_array(len(factor)) if is_large_implicit_identity(factor) else factor
            for factor in factors
        )
        arrays = {name: array for name, array in arrays.items() if not name.startswith("factor_")}
    if "positions" in arrays:
        arrays["positions"] = _to_matlab_labels(arrays["positions"])
    if "discounted" in arrays:  # One row per entry, with MATLAB's indices from 1.
        arrays["discounted"] = arrays["discounted"].T + 1
    variables["dims"] = _to_cell_array(layout.dims)
    coords = (to_storable_array(layout.coords.get(name, np.zeros(0))) for name in layout.dims)
    variables["coords"] = _to_cell_array(map(_to_matlab_labels, coords))
    variables["unobserved"] = _to_cell_array(
        np.isin(range(size), layout.unobserved.get(mode, ()))
        for mode, size in enumerate(layout.shape)
    )
    scipy.io.savemat(stream, variables | arrays, oned_as="column")  # type: ignore[arg-type]


def _to_cell_array(items: Iterable[Any]) -> Array:
    """Return `items` as a vector of dtype object, which SciPy saves as a cell array."""
    return np.fromiter(items, object)


def _to_matlab_labels(labels: Array) -> Array:
    """Return real or boolean `labels` unchanged, and any others as a cell array of strings."""
    return labels if labels.dtype.kind in "biuf" else _to_cell_array(labels.astype(str).tolist())
