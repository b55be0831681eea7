"""Conversion of the PLS_Toolbox `dataset` object: values, axes, and the slices to include."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from polyad.algebra import Array
from polyad.io.stored import Axis, StoredArray

# The columns of a field's cell array: a mode's values, and the name of those values.
VALUES_COLUMN = 0
NAME_COLUMN = 1


def read_pls_dataset(fields: dict[str, Any], path: Path, *, drop_excluded: bool) -> StoredArray:
    """Return the data of a PLS_Toolbox `dataset`, with its axes and a note on excluded slices.

    Args:
        fields: The fields of the MATLAB object, by name.
        path: The file, for the size checks.
        drop_excluded: Whether to return only the slices that the field `include` lists.

    Raises:
        TypeError: If the field `data` is not an array, as in a dataset of batches.
    """
    data = fields["data"]
    if not isinstance(data, StoredArray):
        raise TypeError(f"Expected an array in the field 'data', got {type(data).__name__}.")
    axes = []
    selected_indices = []
    exclusions = []
    for mode, size in enumerate(data.shape):
        read_cell = partial(_read_mode_cell, fields, path, mode)
        names = [
            *read_cell("title", VALUES_COLUMN),
            *read_cell("axisscale", NAME_COLUMN),
            *read_cell("label", NAME_COLUMN),
        ]
        name = next((str(name) for name in names if name), None)

        # The field has either spelling, and counts from 1.
        positions = [*read_cell("include", VALUES_COLUMN), *read_cell("includ", VALUES_COLUMN)]
        all_indices = np.arange(size)
        included = all_indices[np.isin(all_indices + 1, positions)] if positions else all_indices
        if len(included) < size:
            mode_name = name or f"mode {mode}"
            exclusions.append(f"{size - len(included)} of {size} along {mode_name}")
        indices = included if drop_excluded else all_indices
        selected_indices.append(indices)

        candidates = (read_cell(field, VALUES_COLUMN) for field in ("label", "axisscale"))
        coordinates = next((values[indices] for values in candidates if len(values) == size), None)
        axes.append(Axis(name, coordinates))

    note = ", ".join(exclusions)
    if drop_excluded:
        subset = StoredArray.of("", data.read_checked(path)[np.ix_(*selected_indices)], axes)
        return subset.with_note("excluded and dropped", note)
    if exclusions:
        note += ". To drop them, pass drop_excluded=True (--drop-excluded)"
    return replace(data, axes=axes.copy).with_note("excluded but kept", note)


def _read_mode_cell(
    fields: dict[str, Any], path: Path, mode: int, field: str, column: int
) -> Array:
    """Return the cell `fields[field][mode, column]` of a `dataset` as a vector of text or floats.

    A field is a cell array with a row for each mode. If it has a third axis of alternative sets,
    the first set is read. The result is empty if the cell is absent or of another type.
    """
    cells = fields.get(field)
    if not isinstance(cells, np.ndarray) or mode >= len(cells) or column >= cells.shape[1]:
        return np.zeros(0)
    cell = cells[mode, column] if cells.ndim == 2 else cells[mode, column, 0]
    if isinstance(cell, list):
        return np.array([text.strip() for text in cell])
    if isinstance(cell, StoredArray) and cell.dtype.kind in "iuf":
        return np.ravel(cell.read_checked(path)) * 1.0
    return np.zeros(0)
