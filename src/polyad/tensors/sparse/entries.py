"""The stored entries of a sparse tensor in coordinate format, and their groupings for kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any, TypeVar

import numpy as np

from polyad.algebra import Array
from polyad.compiled import load_kernels
from polyad.threads import map_parallel, thread_budget

T = TypeVar("T")

# A kernel runs in one thread for up to this many entries, since more threads would only add cost.
MAX_SERIAL_ENTRIES = 20_000
# In a tensor with this many entries or more, a flat index could overflow int64.
FLAT_INDEX_LIMIT = 2**63


@dataclass(frozen=True)
class EntryGroups:
    """Sparse entries, sorted into groups that have equal indices in the grouping modes.

    Attributes:
        group_offsets: Shape (n_groups + 1,). Group g has the entries from `group_offsets[g]` up to
            `group_offsets[g + 1]`, like `indptr` of a CSR matrix.
        group_indices: Shape (n_grouping_modes, n_groups). Each group's index in each grouping mode.
        factor_indices: Shape (nnz, n_contracted_modes). Each entry's index in each contracted mode,
            offset to give its row in the array from `stack_conjugate_factors`.
        row_indices: Shape (nnz,). Each entry's flat index in the modes that are neither grouped nor
            contracted. It is empty if there are no such modes.
        order: Shape (nnz,). Each entry's position before the sorting.
        values: Shape (nnz,). The sorted values.
    """

    group_offsets: Array
    group_indices: Array
    factor_indices: Array
    row_indices: Array
    order: Array
    values: Array

    def map_groups_parallel(self, task: Callable[[int, int], T]) -> list[T]:
        """Return `task(start_group, stop_group)` for ranges of groups, one range for each thread.

        The ranges have about equal numbers of entries. A small input is run as one range.
        """
        start_entry, stop_entry = self.group_offsets[[0, -1]]
        task_count = _choose_task_count(stop_entry - start_entry)
        entry_boundaries = np.linspace(start_entry, stop_entry, task_count + 1)
        boundaries = np.searchsorted(self.group_offsets, entry_boundaries).tolist()
        return map_parallel(lambda i: task(boundaries[i], boundaries[i + 1]), task_count)


class SparseEntries:
    """The stored entries of a sparse tensor, without duplicates and in any order.

    Attributes:
        indices: The coordinates of the entries, of shape (ndim, nnz).
        values: Their values, of shape (nnz,).
        shape: The shape of the tensor.
    """

    def __init__(self, indices: Array, values: Array, shape: tuple[int, ...]) -> None:
        self.indices = indices
        self.values = values
        self.shape = shape
        self._grouping_cache: dict[tuple[tuple[int, ...], ...], EntryGroups] = {}
        # Entries with the same indices, whose sort orders are reused.
        self._grouping_source: SparseEntries | None = None
        self._compaction_cache: dict[int, tuple[Array, SparseEntries | None]] = {}

    @classmethod
    def from_coo(cls, indices: Array, values: Array, shape: tuple[int, ...]) -> "SparseEntries":
        """Build the entries from `indices` (ndim, nnz) and `values` (nnz,), summing duplicates."""
        if prod(shape) < FLAT_INDEX_LIMIT:
            are_distinct = np.diff(np.sort(_ravel_indices(indices, shape))).all()
            if are_distinct:
                return cls(indices, values, shape)
        order, group_offsets = _sort_into_groups(indices, shape)
        group_starts = group_offsets[:-1]
        distinct_indices = indices[:, order[group_starts]]
        return cls(distinct_indices, np.add.reduceat(values[order], group_starts), shape)

    def with_values(self, values: Array) -> "SparseEntries":
        """Return entries with the same indices and new `values`, which share the sort orders."""
        entries = SparseEntries(self.indices, values, self.shape)
        entries._grouping_source = self
        return entries

    def take_slices(self, mode: int, slice_indices: Array) -> tuple["SparseEntries", Array]:
        """Select the slices along `mode` at `slice_indices`, which are sorted and may repeat.

        Returns:
            The entries of the tensor of those slices, and the position of each in `self.values`.
        """
        first_new_indices = np.searchsorted(slice_indices, self.indices[mode])
        copy_counts = (
            np.searchsorted(slice_indices, self.indices[mode], side="right") - first_new_indices
        )
        source_positions = np.repeat(np.arange(len(copy_counts)), copy_counts)
        indices = self.indices.take(source_positions, axis=1)
        # The copies of an entry are consecutive, and go to consecutive new slices. An entry's first
        # copy is at position `cumsum(copy_counts) - copy_counts`.
        indices[mode] = (
            np.arange(len(source_positions))
            + (first_new_indices + copy_counts - np.cumsum(copy_counts))[source_positions]
        )
        shape = (*self.shape[:mode], len(slice_indices), *self.shape[mode + 1 :])
        return SparseEntries(indices, self.values[source_positions], shape), source_positions

    def evaluate_cp_model(self, factors_t: Sequence[Array]) -> Array:
        """Return the values (nnz,) at `indices` of the CP model with factors of shapes (R, I_n)."""
        stacked_factors = np.ascontiguousarray(np.hstack(factors_t).T)
        mode_offsets = np.cumsum([0, *self.shape[:-1]])
        model_values = np.empty(len(self.values), stacked_factors.dtype)
        task_count = _choose_task_count(len(model_values))
        boundaries = np.linspace(0, len(model_values), task_count + 1).astype(int)
        kernel = load_kernels("tensors.sparse").evaluate_cp_entries
        evaluate_range = partial(kernel, self.indices, mode_offsets, stacked_factors, model_values)
        map_parallel(lambda i: evaluate_range(boundaries[i], boundaries[i + 1]), task_count)
        return model_values

    def drop_empty_slices(self, mode: int) -> tuple[Array, "SparseEntries | None"]:
        """Find the slices along `mode` that have entries, and renumber them. The result is cached.

        Returns:
            The sorted indices of the non-empty slices, and the entries of the tensor of only those
            slices. The latter is None if no slice, or at least half of the slices, have entries.
        """
        if mode not in self._compaction_cache:
            nonempty_indices, new_indices = np.unique(self.indices[mode], return_inverse=True)
            compact_entries = None
            if 0 < 2 * len(nonempty_indices) < self.shape[mode]:
                indices = self.indices.copy()
                indices[mode] = new_indices
                shape = (*self.shape[:mode], len(nonempty_indices), *self.shape[mode + 1 :])
                compact_entries = SparseEntries(indices, self.values, shape)
            self._compaction_cache[mode] = nonempty_indices, compact_entries
        return self._compaction_cache[mode]

    def group_by_modes(
        self, grouping_modes: Sequence[int], contracted_modes: Sequence[int]
    ) -> EntryGroups:
        """Sort the entries into groups with equal indices in `grouping_modes`.

        `contracted_modes` are the modes that get a column in `EntryGroups.factor_indices`. The
        latest ndim + 1 groupings are cached, which covers one sweep.
        """
        key = tuple(grouping_modes), tuple(contracted_modes)
        groups = self._grouping_cache.get(key)
        if groups is None:
            if self._grouping_source is None:
                groups = self._build_groups(*key)
            else:
                groups = self._grouping_source.group_by_modes(*key)
            groups = replace(groups, values=self.values.take(groups.order))
            recent_items = list(self._grouping_cache.items())[-len(self.shape) :]
            self._grouping_cache = {**dict(recent_items), key: groups}
        return groups

    def _build_groups(
        self, grouping_modes: Sequence[int], contracted_modes: Sequence[int]
    ) -> EntryGroups:
        """Return the index arrays for `group_by_modes`. The result's `values` are not sorted."""
        order, group_offsets = _sort_into_groups(
            self.indices[list(grouping_modes)], [self.shape[mode] for mode in grouping_modes]
        )

        factor_indices = np.empty((len(order), len(contracted_modes)), np.uint32)
        mode_offset = 0
        for column, mode in enumerate(contracted_modes):
            factor_indices[:, column] = self.indices[mode].take(order) + mode_offset
            mode_offset += self.shape[mode]

        row_modes = [
            mode
            for mode in range(len(self.shape))
            if mode not in grouping_modes and mode not in contracted_modes
        ]
        row_indices = np.zeros(0, np.int64)
        if row_modes:
            row_shape = [self.shape[mode] for mode in row_modes]
            row_indices = _ravel_indices(self.indices[row_modes], row_shape).take(order)

        group_indices = self.indices[list(grouping_modes)][:, order[group_offsets[:-1]]]
        if len(order) < 2**31:
            order = order.astype(np.int32)  # It is cached, so halve its memory.
        return EntryGroups(
            group_offsets, group_indices, factor_indices, row_indices, order, self.values
        )


def _choose_task_count(entry_count: int) -> int:
    """Return the number of parallel tasks for a kernel that processes `entry_count` entries."""
    return thread_budget.thread_count if entry_count > MAX_SERIAL_ENTRIES else 1


def _ravel_indices(indices: Array, shape: Sequence[int]) -> Array:
    """Return the C-order flat indices (nnz,) of `indices` (len(shape), nnz), in int64."""
    flat_indices = np.zeros(indices.shape[1], np.int64)
    for mode_indices, size in zip(indices, shape, strict=True):
        flat_indices *= size
        flat_indices += mode_indices
    return flat_indices


def _sort_into_groups(indices: Array, shape: Sequence[int]) -> tuple[Array, Array]:
    """Sort the columns of `indices`, of shape (len(shape), nnz), lexicographically.

    Returns:
        The permutation (nnz,) that sorts them, and the offsets (n_groups + 1,) of the groups of
        equal columns in the sorted order.
    """
    if prod(shape) >= FLAT_INDEX_LIMIT:
        order = np.lexsort(indices[::-1])
        is_group_end = np.diff(indices[:, order]).any(axis=0)
    else:
        flat_indices = _ravel_indices(indices, shape)
        if prod(shape) < 2**16:
            # NumPy's stable sort of 16-bit integers is a radix sort, several times as fast.
            order = flat_indices.astype(np.uint16).argsort(stable=True)
        else:
            order = flat_indices.argsort()
        is_group_end = np.diff(flat_indices.take(order)) != 0
    if len(order) == 0:
        return order, np.zeros(1, int)
    group_stops = np.append(np.flatnonzero(is_group_end) + 1, len(order))
    return order, np.append(0, group_stops)


def stack_conjugate_factors(factors: Sequence[Array], dtype: np.dtype[Any]) -> Array:
    """Stack the conjugates of `factors`, of shapes (I_n, k_n), in an array (Σ I_n, max k_n).

    Narrower factors are padded with zeros. `EntryGroups.factor_indices` indexes the rows.
    """
    width = max((factor.shape[1] for factor in factors), default=1)
    stacked_factors = np.zeros((sum(map(len, factors)), width), dtype)
    start = 0
    for factor in factors:
        stop = start + len(factor)
        np.conjugate(factor, out=stacked_factors[start:stop, : factor.shape[1]])
        start = stop
    return stacked_factors
