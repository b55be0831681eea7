"""Greedy search for large, disjoint blocks in which every entry is observed."""

from collections.abc import Iterator, Sequence
from itertools import islice
from math import ceil, prod

import numpy as np

from polyad.algebra import Array, unfold_tensor

MAX_BLOCKS = 48
"""The maximum number of blocks that one search finds, which limits its cost."""

MAX_SUBMATRIX_SIZE = 2**20
"""A submatrix is copied, so it is split above this many entries or 1/32 of the data, if more."""

MIN_BLOCK_FRACTION = 0.002
"""A block with a smaller fraction of the entries adds too little to a bound to be used."""

BlockIndex = tuple[Array, ...]
"""An index array for each mode. They broadcast to the shape of a block."""


def iter_complete_submatrices(
    observed: Array, modes: Sequence[int], rank: int
) -> Iterator[BlockIndex]:
    """Yield the indices of disjoint, fully observed submatrices of an unfolding.

    Args:
        observed: A Boolean array of the shape of the data, True where an entry is observed.
        modes: The modes that the rows of the unfolding run over.
        rank: The rank whose tail will be computed. It decides the shapes of the submatrices.

    Yields:
        An index of the tensor, which selects a matrix.
    """
    transposed = np.moveaxis(observed, modes, range(len(modes)))
    row_shape = transposed.shape[: len(modes)]
    column_shape = transposed.shape[len(modes) :]
    inverse_order = np.argsort([*modes, *(n for n in range(observed.ndim) if n not in modes)])
    max_size = max(MAX_SUBMATRIX_SIZE, observed.size // 32)
    for rows, columns in _iter_complete_rectangles(transposed.reshape(prod(row_shape), -1), rank):
        chunk_count = ceil(len(rows) * len(columns) / max_size)
        is_tall = len(rows) > len(columns)
        for chunk in np.array_split(rows if is_tall else columns, chunk_count):
            row_indices = np.unravel_index(chunk if is_tall else rows, row_shape)
            column_indices = np.unravel_index(columns if is_tall else chunk, column_shape)
            transposed_index = [*(indices[:, None] for indices in row_indices), *column_indices]
            yield tuple(transposed_index[axis] for axis in inverse_order)


def find_complete_subtensors(observed: Array, rank: int) -> list[BlockIndex]:
    """Return the indices of disjoint, fully observed subtensors, found by a greedy search.

    The search starts from each mode in turn, and the result with the most residual degrees of
    freedom in total is returned.

    Args:
        observed: A Boolean array of the shape of the data, True where an entry is observed.
        rank: A CP rank. Each subtensor has many more entries than such a model has parameters.
    """

    def count_residual_dof(subtensor: Sequence[Array]) -> int:
        """Return the number of entries of a subtensor minus that of its CP factors."""
        return prod(map(len, subtensor)) - rank * sum(map(len, subtensor))

    min_residual_dof = MIN_BLOCK_FRACTION * observed.size
    partitions = []
    for mode in range(observed.ndim):
        subtensors = _iter_complete_subtensors(np.moveaxis(observed, mode, 0), rank)
        partitions.append(
            [
                [*subtensor[1 : mode + 1], subtensor[0], *subtensor[mode + 1 :]]
                for subtensor in islice(subtensors, MAX_BLOCKS)
                if count_residual_dof(subtensor) > min_residual_dof
            ]
        )
    best_partition = max(partitions, key=lambda partition: sum(map(count_residual_dof, partition)))
    return [np.ix_(*subtensor) for subtensor in best_partition]


def _iter_complete_subtensors(observed: Array, rank: int) -> Iterator[list[Array]]:
    """Yield disjoint subtensors in which `observed` is True, each as 1-D indices for every mode.

    Each complete submatrix of the mode-0 unfolding, chosen for `rank`, gives the indices of mode 0.
    Its columns are then partitioned along the other modes, by recursion.
    """
    if observed.ndim == 1:
        yield [np.flatnonzero(observed)]
        return
    for rows, columns in _iter_complete_rectangles(unfold_tensor(observed, 0), rank):
        is_selected = np.zeros(observed.shape[1:], bool)
        is_selected.flat[columns] = True
        for other_indices in _iter_complete_subtensors(is_selected, rank=0):
            yield [rows, *other_indices]


def _iter_complete_rectangles(observed: Array, rank: int) -> Iterator[tuple[Array, Array]]:
    """Yield the row and column indices of disjoint submatrices in which `observed` is all True.

    Each step takes the largest remaining region of the matrix, and selects its m most complete rows
    and the n columns that are observed in all of them. It chooses m to maximise
    (m − `rank`)(n − `rank`), the residual degrees of freedom of a matrix of that rank.
    """
    regions = [(np.arange(observed.shape[0]), np.arange(observed.shape[1]), observed)]
    for _ in range(MAX_BLOCKS):
        regions.sort(key=lambda region: region[2].size)
        if not regions or regions[-1][2].size <= MIN_BLOCK_FRACTION * observed.size:
            return
        rows, columns, mask = regions.pop()
        row_order = np.argsort(-np.count_nonzero(mask, axis=1), kind="stable")
        rows, mask = rows[row_order], mask[row_order]
        first_missing_rows = np.where(mask.all(axis=0), len(rows), mask.argmin(axis=0))
        # Entry m counts the columns that are observed in all of the first m rows.
        column_counts = np.bincount(first_missing_rows)[::-1].cumsum()[::-1]
        row_counts = np.arange(len(column_counts))
        residual_dofs = np.maximum(row_counts - rank, 0) * np.maximum(column_counts - rank, 0)
        row_count = int(residual_dofs.argmax())
        if row_count:
            is_selected = first_missing_rows >= row_count
            is_remaining = ~is_selected & mask.any(axis=0)
            regions.append((rows, columns[is_remaining], mask[:, is_remaining]))
            regions.append((rows[row_count:], columns[is_selected], mask[row_count:, is_selected]))
            del mask  # Free it before the caller copies the block.
            yield np.sort(rows[:row_count]), columns[is_selected]
