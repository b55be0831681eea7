"""Parallel passes over a dense array in cache-sized slabs.

A slab is a range of consecutive slices along one mode. It is identified by that mode and by a
Python `slice`, its `index_range`.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, reduce
from math import ceil, prod
from typing import Any

import numpy as np

from polyad.algebra import (
    Array,
    compute_mode_product,
    compute_slice_squared_norms,
    reconstruct_cp_tensor,
)
from polyad.threads import map_parallel_batched

# The target number of entries in a slab: 2 MiB in float64, so that it stays in a core's cache.
SLAB_ENTRIES = 2**18
# Up to this size, converting the data once is better than converting it in every pass.
CONVERT_ONCE_BYTES = 2**26
# The index range that selects a whole mode.
FULL_SLICE = slice(None)

SlabReader = Callable[[int, slice], Array]
"""Maps `(mode, index_range)` to that slab of a tensor, which need not be stored in full."""
SlabTransform = Callable[[Array, int, slice], Array]
"""Maps `(slab, mode, index_range)` to a new slab of the same shape."""


def build_cp_slab_reader(factors_t: Sequence[Array]) -> SlabReader:
    """Return a function that reconstructs slabs of the CP model with factors of shapes (R, I_n)."""
    return lambda mode, index_range: reconstruct_cp_tensor(
        slice_factors(factors_t, mode, index_range)
    )


def slice_factors(factors_t: Sequence[Array], mode: int, index_range: slice) -> list[Array]:
    """Return the transposed CP factors of a slab: `factors_t[mode]` restricted to `index_range`."""
    return [
        factor_t[:, index_range] if n == mode else factor_t for n, factor_t in enumerate(factors_t)
    ]


@lru_cache(maxsize=256)
def _sort_modes_by_stride(strides: tuple[int, ...]) -> tuple[int, ...]:
    """Return the modes in descending order of absolute stride, the slowest-varying first."""
    return tuple(sorted(range(len(strides)), key=lambda n: -abs(strides[n])))


class DeferredArray:
    """A NumPy array with operations that are deferred until a slab is read.

    The operations are, in order: conversion to `dtype`, `slab_transform`, multiplication by `scale`
    and the mode products. The whole result therefore never has to be in memory.

    Attributes:
        values: The stored array, of any numeric dtype and memory layout.
        scale: The scalar factor.
        mode_matrices: By mode n, a matrix of shape (J_n, I_n) that multiplies the fibres of mode n.
        slab_transform: A function that is applied to each slab of `values`, or None.
        dtype: The dtype of the result: float64 or complex128.
        shape: The shape of the result.
        storage_order: The modes of `values`, from the slowest-varying to the fastest.
        is_materialized: Whether no operation is deferred, so that slabs are views of `values`.
    """

    def __init__(
        self,
        values: Array,
        scale: float = 1.0,
        mode_matrices: Mapping[int, Array] | None = None,
        slab_transform: SlabTransform | None = None,
    ) -> None:
        self.values = values
        self.scale = scale
        self.mode_matrices = {**(mode_matrices or {})}
        self.slab_transform = slab_transform
        self.dtype = np.dtype(np.complex128 if values.dtype.kind == "c" else np.float64)
        self.storage_order = _sort_modes_by_stride(values.strides)
        self.shape = values.shape
        if mode_matrices:
            self.shape = tuple(
                len(mode_matrices[mode]) if mode in mode_matrices else size
                for mode, size in enumerate(values.shape)
            )
        self.is_materialized = (
            values.dtype == self.dtype and scale == 1 and not (mode_matrices or slab_transform)
        )

    @property
    def nbytes(self) -> int:
        """The size in bytes of the array that `to_array` would return."""
        return prod(self.shape) * self.dtype.itemsize

    def with_mode_product(self, mode: int, matrix: Array) -> "DeferredArray":
        """Return this array with a deferred product along `mode` by `matrix`, of shape (J, I)."""
        if mode in self.mode_matrices:
            matrix = matrix @ self.mode_matrices[mode]
        return DeferredArray(
            self.values, self.scale, {**self.mode_matrices, mode: matrix}, self.slab_transform
        )

    def materialize_if_small(self) -> "DeferredArray":
        """Return the evaluated array, or `self` if the result would exceed `CONVERT_ONCE_BYTES`."""
        if self.is_materialized or self.nbytes > CONVERT_ONCE_BYTES:
            return self
        return DeferredArray(self.to_array())

    def with_slab_transform(self, slab_transform: SlabTransform) -> "DeferredArray":
        """Return `values` with `slab_transform` applied to each slab, deferred if they are large.

        The scale, mode products and transform of this array are not carried over.
        """
        return DeferredArray(self.values, slab_transform=slab_transform).materialize_if_small()

    def choose_slab_mode(self, candidate_modes: Sequence[int]) -> int:
        """Return the mode along which to split: the first candidate of size 16 or more.

        If there is none, it is the longest. A mode with a deferred product counts as size 2 at
        most, since each of its slabs reads all of `values`. Callers list the candidates in storage
        order, so that the slowest-varying mode is preferred.
        """
        return max(
            candidate_modes, key=lambda n: min(self.shape[n], 2 if n in self.mode_matrices else 16)
        )

    def read_slab(self, mode: int = 0, index_range: slice = FULL_SLICE) -> Array:
        """Evaluate the slices in `index_range` along `mode`; by default, the whole array.

        The result is a view of `values` if no operation is deferred.
        """
        mode_matrices = self.mode_matrices
        if mode in mode_matrices:
            # The range selects rows of the mode's matrix, and each row combines all stored slices.
            mode_matrices = {**mode_matrices, mode: mode_matrices[mode][index_range]}
            index_range = FULL_SLICE
        slab = self.values[(FULL_SLICE,) * mode + (index_range,)]
        if self.slab_transform:
            slab = self.slab_transform(slab.astype(self.dtype, copy=False), mode, index_range)
        if self.is_materialized:
            return slab
        return self.apply_deferred_operations(slab, mode_matrices)

    def apply_deferred_operations(self, slab: Array, mode_matrices: Mapping[int, Array]) -> Array:
        """Convert a `slab` of `values` to `dtype`, scale it, and multiply it by `mode_matrices`.

        The mode products that shrink the slab most come first. `slab_transform` is not applied.
        """
        slab = slab.transpose(self.storage_order).astype(self.dtype, copy=False)
        if self.scale != 1:
            slab = slab * self.scale
        for mode in sorted(
            mode_matrices, key=lambda n: len(mode_matrices[n]) / self.values.shape[n]
        ):
            slab = compute_mode_product(slab, mode_matrices[mode], self.storage_order.index(mode))
        return self._transpose_to_mode_order(slab)

    def _transpose_to_mode_order(self, array: Array) -> Array:
        """Return a view of `array`, whose axes are in `storage_order`, with axis n as mode n."""
        return array.transpose([self.storage_order.index(mode) for mode in range(array.ndim)])

    def reduce_slabs(
        self,
        mode: int,
        task: Callable[[Array, slice], Any],
        combine: Callable[[Any, Any], Any] = lambda total, term: total + term,
    ) -> Any:
        """Run `task(slab, index_range)` in parallel on slabs along `mode`, and reduce the results.

        `combine` merges the results in slab order, and by default adds them. The slabs and their
        grouping do not depend on the number of threads, so neither does the rounding.
        """
        if self.values.size <= SLAB_ENTRIES:
            return task(self.read_slab(), FULL_SLICE)
        mode_size = self.shape[mode]
        # Views can be larger, since no converted copy has to fit in the cache.
        slab_entries = 3 * SLAB_ENTRIES if self.is_materialized else SLAB_ENTRIES
        target_slab_count = min(mode_size, max(2, ceil(self.values.size / slab_entries)))
        # Each task reads one slab at a time. With about 16 to 32 slabs for each task, the copies
        # that exist at once are small compared with the array.
        task_count = min(target_slab_count, 2 ** max(target_slab_count // 32, 1).bit_length())
        slabs_per_task = target_slab_count // task_count
        slab_count = task_count * slabs_per_task
        boundaries = [mode_size * index // slab_count for index in range(slab_count + 1)]

        def reduce_task_slabs(task_index: int) -> Any:
            """Run `task` on the slabs of one parallel task, and `combine` the results."""
            total = None
            for slab_index in range(task_index * slabs_per_task, (task_index + 1) * slabs_per_task):
                index_range = slice(boundaries[slab_index], boundaries[slab_index + 1])
                term = task(self.read_slab(mode, index_range), index_range)
                total = term if total is None else combine(total, term)
            return total

        return reduce(combine, map_parallel_batched(reduce_task_slabs, task_count))

    def visit_slabs(self, mode: int, task: Callable[[Array, slice], object]) -> None:
        """Run `task(slab, index_range)` in parallel on slabs along `mode`, for its side effects."""
        self.reduce_slabs(mode, task, combine=lambda *_: None)

    def compute_slice_squared_norms(self, slab_transform: SlabTransform, mode: int) -> Array:
        """Return the squared norm of each slice along `mode`, after applying `slab_transform`."""
        slab_mode = self.choose_slab_mode(self.storage_order)

        def compute_slab_norms(slab: Array, index_range: slice) -> Array:
            """Return the squared norms of the transformed slab's slices along `mode`."""
            return compute_slice_squared_norms(slab_transform(slab, slab_mode, index_range), mode)

        combine = np.append if slab_mode == mode else np.add
        return np.asarray(self.reduce_slabs(slab_mode, compute_slab_norms, combine))

    def compute_max_abs_part(self) -> float:
        """Return the largest absolute value of the real or imaginary part of any entry."""

        def compute_slab_max(slab: Array, _: slice) -> Any:
            """Return the largest absolute real or imaginary part in `slab`."""
            parts = (slab.real, slab.imag) if self.dtype.kind == "c" else (slab,)
            return np.max([(part.max(), -part.min()) for part in parts])

        slab_mode = self.choose_slab_mode(self.storage_order)
        return float(self.reduce_slabs(slab_mode, compute_slab_max, combine=np.maximum))

    def to_array(self) -> Array:
        """Return the whole array with all deferred operations applied, or a view if it has none."""
        if self.is_materialized or self.values.size <= SLAB_ENTRIES:
            return self.read_slab()
        stored_shape = [self.shape[mode] for mode in self.storage_order]
        result = self._transpose_to_mode_order(np.empty(stored_shape, self.dtype))
        slab_mode = self.choose_slab_mode(self.storage_order)

        def copy_slab(slab: Array, index_range: slice) -> None:
            """Copy `slab` into `result`, at `index_range` along `slab_mode`."""
            np.copyto(result[(FULL_SLICE,) * slab_mode + (index_range,)], slab)

        self.visit_slabs(slab_mode, copy_slab)
        return result
