"""The unfolding of a dense array, as an operator that reads the array in slabs."""

from collections.abc import Callable, Sequence
from math import prod

import numpy as np

from polyad.algebra import Array, compute_khatri_rao, compute_lq_triangle
from polyad.tensors.dense.slabs import SLAB_ENTRIES, DeferredArray
from polyad.tensors.operator import UnfoldingOperator

# Its multiples modulo 1 are evenly spread and aperiodic, so a sample of columns that follows them
# cannot alias with the sizes of the modes.
GOLDEN_RATIO = (1 + 5**0.5) / 2


class DenseUnfolding(UnfoldingOperator):
    """The unfolding B of a dense array, whose rows run over `row_modes` in storage order.

    Each pass splits B into blocks of columns: the slabs along the first of the column modes.

    Attributes:
        column_modes: The modes that the columns run over, from the slowest-varying to the fastest.
    """

    supports_lq = True

    def __init__(self, array: DeferredArray, row_modes: Sequence[int]) -> None:
        """Order the row and column modes by storage, and unfold now if there is only one slab."""
        self._array = array
        self.dtype = array.dtype
        self.nbytes = array.nbytes
        self.supports_column_sampling = not (array.mode_matrices or array.slab_transform)
        self.row_modes = [mode for mode in array.storage_order if mode in row_modes]
        other_modes = [mode for mode in array.storage_order if mode not in row_modes]
        is_single_slab = array.values.size <= SLAB_ENTRIES
        self._slab_mode = other_modes[0] if is_single_slab else array.choose_slab_mode(other_modes)
        self.column_modes = [self._slab_mode, *(n for n in other_modes if n != self._slab_mode)]
        self.n_rows = prod(array.shape[mode] for mode in self.row_modes)
        self.n_columns = prod(array.shape[mode] for mode in self.column_modes)
        # A small B is formed once, to avoid the overhead of slabs in every product.
        self._matrix = self._unfold_slab(array.read_slab()) if is_single_slab else None

    def _unfold_slab(self, slab: Array) -> Array:
        """Return the unfolding's block of columns that `slab` contains, with `n_rows` rows."""
        return slab.transpose(self.row_modes + self.column_modes).reshape(self.n_rows, -1)

    def _sum_over_blocks(self, task: Callable[[Array], Array]) -> Array:
        """Return the sum of `task(block)` over the unfolding's blocks of columns."""
        if self._matrix is not None:
            return task(self._matrix)
        return np.asarray(
            self._array.reduce_slabs(self._slab_mode, lambda slab, _: task(self._unfold_slab(slab)))
        )

    def compute_gram(self) -> Array:
        """Return BBᴴ for this unfolding B, as a sum over its blocks of columns."""
        return self._sum_over_blocks(lambda block: block @ block.conj().T)

    def apply_gram(self, vectors: Array) -> Array:
        """Return BBᴴ @ `vectors` for this unfolding B, in one pass and without forming BBᴴ."""
        adjoint = vectors.conj().T
        return self._sum_over_blocks(lambda block: block @ (adjoint @ block).conj().T)

    def compute_lq_triangle(self) -> Array:
        """Return the unfolding's LQ factor L, by merging those of its column blocks (TSQR)."""
        triangle = self._array.reduce_slabs(
            self._slab_mode,
            task=lambda slab, _: compute_lq_triangle(self._unfold_slab(slab)),
            combine=lambda left, right: compute_lq_triangle(np.hstack([left, right])),
        )
        return np.asarray(triangle)

    def contract_row_modes(self, matrix: Array) -> Array:
        """Return `matrix` @ B for this unfolding B, of shape (k, n_columns), slab by slab."""
        if self._matrix is not None:
            return np.asarray(matrix @ self._matrix)
        k = len(matrix)
        n_slices = self._array.shape[self._slab_mode]
        dtype = np.result_type(matrix, self.dtype)
        result = np.empty((k, n_slices, self.n_columns // n_slices), dtype)

        def contract_slab(slab: Array, index_range: slice) -> None:
            """Write `matrix` times the unfolded `slab` to `result[:, index_range]`."""
            np.matmul(matrix, self._unfold_slab(slab), out=result[:, index_range].reshape(k, -1))

        self._array.visit_slabs(self._slab_mode, contract_slab)
        return result.reshape(k, -1)

    def contract_column_modes(self, factors_t: Sequence[Array]) -> Array:
        """Return the Khatri–Rao product of `factors_t` times the unfoldingᵀ, (R, n_rows).

        `factors_t` has one array of shape (R, I_n) for each of `column_modes`, in that order.
        """
        if self._matrix is not None:
            return np.asarray(compute_khatri_rao(factors_t) @ self._matrix.T)

        def contract_slab(slab: Array, index_range: slice) -> Array:
            """Return the slab's term of the result: its Khatri–Rao rows times its unfoldingᵀ."""
            khatri_rao = compute_khatri_rao([factors_t[0][:, index_range], *factors_t[1:]])
            return np.asarray(khatri_rao @ self._unfold_slab(slab).T)

        return np.asarray(self._array.reduce_slabs(self._slab_mode, contract_slab))

    def sample_columns(self, sample_size: int) -> Array:
        """Return `sample_size` of the unfolding's columns, chosen by the golden-ratio sequence."""
        fractions = np.sort(np.arange(sample_size) * GOLDEN_RATIO % 1)
        column_indices = (fractions * self.n_columns).astype(int)
        column_shape = [self._array.shape[mode] for mode in self.column_modes]
        coordinates = np.unravel_index(column_indices, column_shape)
        transposed = self._array.values.transpose(self.column_modes + self.row_modes)
        columns_t = transposed[coordinates].reshape(sample_size, -1)
        return DeferredArray(columns_t, self._array.scale).read_slab().T
