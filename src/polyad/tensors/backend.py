"""The base class of sparse, chunked and device tensors."""

from abc import abstractmethod
from collections.abc import Collection, Sequence
from math import inf, prod
from typing import Any

import numpy as np

from polyad.algebra import Array
from polyad.checks import require_memory
from polyad.errors import InputError
from polyad.summary import format_shape
from polyad.tensors.unfoldable import WORKSPACE_BYTES, UnfoldableTensor

# The workspace of chunked and device tensors: enough to decompose the exact Gram matrix of a
# real mode of size 4096.
MAX_GRAM_BYTES = 2**29


class BackendTensor(UnfoldableTensor):
    """Data that stays in its own storage format. Only small projections become NumPy arrays.

    Attributes:
        stored_dtype: The dtype of the user's array.
        source_size: If this tensor is a projection, the number of entries of the original data.
            Otherwise None.
    """

    stored_dtype: np.dtype[Any]
    source_size: int | None = None

    @abstractmethod
    def compute_max_abs_part(self) -> float:
        """Return the largest absolute real or imaginary part of any entry, to choose a scale."""

    @abstractmethod
    def scale_values(self, factor: float) -> "BackendTensor":
        """Return the data times `factor`, which is a power of two so that no rounding occurs."""

    def precompute_sketch(self, rank: int) -> None:
        """Start `sketch_bases(rank)` now, if its first pass can compute `squared_norm` as well.

        It is called before a CP fit, to save a pass over the data. By default it does nothing.
        """

    @property
    def modes_by_pass(self) -> tuple[Sequence[int], ...]:
        """One group for each mode, since each MTTKRP takes a separate pass over the data."""
        return tuple([mode] for mode in self.storage_order)

    def estimate_projection_passes(self, width: int) -> float:
        """Return 1, or infinity if a core of `width` per mode is too large to materialize."""
        core_shape = tuple(min(size, width) for size in self.shape)
        return 1.0 if self._should_materialize(core_shape, range(self.ndim)) else inf

    def to_array(self) -> Array:
        """Return all entries as a dense NumPy array on the host.

        Raises `InputError` if the array exceeds `WORKSPACE_BYTES` without being a compression of
        the data, or if two copies of it exceed the memory.
        """
        n_bytes = self.size * self.dtype.itemsize
        is_compressed = self.source_size is not None and self.size < self.source_size
        if n_bytes > WORKSPACE_BYTES and not is_compressed:
            raise InputError(
                f"A core of shape {self.shape} would convert all of the {self.storage_name} X to a "
                "NumPy array. Request lower ranks, or a larger max_relative_error."
            )
        require_memory(f"A {format_shape(self.shape)} core", 2 * n_bytes, "Request lower ranks.")
        return self.materialize()

    def _should_materialize(self, shape: tuple[int, ...], projected_modes: Collection[int]) -> bool:
        """Return True if a projection of this `shape` should be converted to a NumPy array.

        It must fit in `WORKSPACE_BYTES`. The limit is 16 times higher if at most one mode is not
        projected, and the projection is under a quarter of the size of the original data.
        """
        if not projected_modes:
            return False
        size = prod(shape)
        is_nearly_core = len(projected_modes) >= self.ndim - 1
        is_compressed = 4 * size < (self.source_size or self.size)
        max_bytes = 16 * WORKSPACE_BYTES if is_nearly_core and is_compressed else WORKSPACE_BYTES
        return size * self.dtype.itemsize <= max_bytes


def get_working_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return complex128 for a complex `dtype`, and float64 for a real, integer or boolean one."""
    if dtype.kind not in "biufc":
        raise InputError(f"X must be a numeric array, but has dtype {dtype}.")
    return np.dtype(np.complex128 if dtype.kind == "c" else np.float64)
