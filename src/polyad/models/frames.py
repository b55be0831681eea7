"""Conversion between pandas objects and tensors. Each index level and column level is a mode."""

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from polyad.algebra import Array
from polyad.checks import require_memory
from polyad.errors import InputError


def is_pandas_object(X: Any) -> bool:
    """Return True if `X` is a DataFrame or a Series, without importing pandas."""
    return hasattr(X, "iloc") and hasattr(X, "to_numpy")


@dataclass(frozen=True)
class FrameIndexer:
    """The mapping from the cells of a DataFrame or Series to the entries of a tensor.

    Attributes:
        names: The name of each mode, or None.
        labels: The labels along each mode.
        cell_indices: For each mode, the index of each cell, of shape (n_rows, 1) for an index level
            and (1, n_columns) for a column level.
    """

    names: list[Any]
    labels: list[Array]
    cell_indices: tuple[Array, ...]

    @classmethod
    def from_pandas(cls, X: Any) -> "FrameIndexer":
        """Build the indexer of a DataFrame or Series, with the index levels as the first modes.

        The columns are not a mode if there is only one and the index is a MultiIndex.
        """
        has_column_modes = X.ndim == 2 and (X.index.nlevels == 1 or X.shape[1] != 1)
        axes = X.axes if has_column_modes else [X.index]
        names, labels, cell_indices = [], [], []
        for axis, broadcast_shape in zip(axes, [(-1, 1), (1, -1)], strict=False):
            levels = _factorize_levels(axis)
            for name, (level_labels, codes) in zip(axis.names, levels, strict=True):
                names.append(name)
                labels.append(level_labels)
                cell_indices.append(codes.reshape(broadcast_shape))
        return cls(names, labels, tuple(cell_indices))

    def build_tensor(self, X: Any) -> Array:
        """Return the values of the pandas object `X` as a tensor, with NaN for absent cells."""
        cells = _to_numeric_matrix(X.to_frame() if X.ndim == 1 else X)
        if all(axis.nlevels == 1 for axis in X.axes):
            return cells.reshape(X.shape)
        shape = tuple(map(len, self.labels))
        require_memory(
            "The tensor of X", 8 * prod(shape), "Drop the index levels that are not modes."
        )
        tensor = np.full(shape, np.nan, np.result_type(cells.dtype, np.float32))
        tensor[self.cell_indices] = cells
        return tensor

    def build_frame(self, X: Any, tensor: Array) -> Any:
        """Return a pandas object with the type and labels of `X`, and the values of `tensor`."""
        return type(X)(tensor[self.cell_indices].reshape(X.shape), *X.axes)


def _factorize_levels(axis: Any) -> list[tuple[Array, Array]]:
    """Return (labels, codes) for each level of the pandas Index `axis`, without unused labels.

    `labels[codes]` is the level's label at each position along `axis`.
    """
    if axis.nlevels == 1:
        return [(np.array(axis), np.arange(len(axis)))]
    if not axis.is_unique:
        raise InputError(
            f"The MultiIndex of X must be unique, but has the labels {axis[axis.duplicated()][0]} "
            "twice. Combine the duplicates."
        )
    if any((codes < 0).any() for codes in axis.codes):
        raise InputError("The MultiIndex of X has missing labels. Fill them in.")
    levels = []
    for level, codes in zip(axis.levels, axis.codes, strict=True):
        used_codes, compacted_codes = np.unique(codes, return_inverse=True)
        levels.append((np.array(level)[used_codes], compacted_codes))
    return levels


def _to_numeric_matrix(frame: Any) -> Array:
    """Return the cells of a DataFrame, whose columns must be numeric, with NaN for `pandas.NA`."""
    for name, dtype in frame.dtypes.items():
        if dtype.kind not in "biufc":
            raise InputError(
                f"The column {name!r} of X is not numeric: its dtype is {dtype}. Convert it to "
                "numbers, drop it, or make it a mode with set_index."
            )
    cells = frame.to_numpy()
    return np.asarray(frame.to_numpy(float, na_value=np.nan) if cells.dtype.hasobject else cells)
