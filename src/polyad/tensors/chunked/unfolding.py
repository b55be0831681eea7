"""The unfolding of a Dask array, as an operator."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from polyad.algebra import Array, compute_lq_triangle
from polyad.checks import import_optional
from polyad.tensors.operator import UnfoldingOperator

da = import_optional("dask.array")

# The chunks that share columns of the unfolding are merged only if the merged block has at most
# this size, since a worker must hold all of it in memory.
MAX_COLUMN_BLOCK_BYTES = 2**28
# Without merged blocks, the Gram matrix is computed in this many batches of columns, to limit the
# size of the intermediate product.
GRAM_BATCH_COUNT = 8


class ChunkedUnfolding(UnfoldingOperator):
    """The unfolding B of a Dask array, whose rows run over `modes` in ascending order.

    A product BBᴴV takes one pass if the chunks that share columns of B fit in memory together.
    Otherwise it takes two, and only BᴴV is stored between them.
    """

    # Passes are expensive, so block Lanczos stops early.
    tolerance = 1e-9
    max_iterations = 10
    nbytes = 0  # So that an error bound uses the exact Gram matrix, even from several passes.

    def __init__(self, array: Any, modes: Sequence[int]) -> None:
        """Move `modes` to the front lazily, and check if blocks of whole columns fit in memory."""
        self.row_modes = sorted(modes)
        self.dtype = array.dtype
        column_modes = [mode for mode in range(array.ndim) if mode not in modes]
        self._array = array.transpose(self.row_modes + column_modes)
        self._row_axes = list(range(len(modes)))
        self._column_axes = list(range(len(modes), array.ndim))
        self.n_rows = prod(array.shape[mode] for mode in modes)
        self.n_columns = array.size // self.n_rows

        columns_per_block = prod(array.chunksize[mode] for mode in column_modes)
        block_bytes = self.n_rows * columns_per_block * array.dtype.itemsize
        has_whole_columns = all(array.numblocks[mode] == 1 for mode in modes)
        can_merge_chunks = has_whole_columns or block_bytes <= MAX_COLUMN_BLOCK_BYTES
        self.has_cheap_gram = can_merge_chunks
        self.supports_lq = can_merge_chunks

    def _map_column_blocks(self, task: Callable[[Array], Array]) -> Any:
        """Return a lazy array of `task(block)` for each block of the unfolding's whole columns.

        `task` returns a matrix of shape (n_rows, n_rows). The result has an axis for each mode,
        which indexes the blocks, and then the two axes of that matrix.
        """
        merged = self._array.rechunk(dict.fromkeys(self._row_axes, -1))
        return merged.map_blocks(
            partial(_apply_to_unfolded_block, task, len(self._row_axes)),
            chunks=(*((1,) * n_blocks for n_blocks in merged.numblocks), self.n_rows, self.n_rows),
            new_axis=[merged.ndim, merged.ndim + 1],
            meta=np.zeros((0,) * (merged.ndim + 2), self.dtype),
        )

    def compute_gram(self) -> Array:
        """Return BBᴴ for this unfolding B, as a NumPy array of shape (n_rows, n_rows).

        It is a sum over the column blocks if `has_cheap_gram`, and otherwise `apply_gram` of
        batches of the identity's columns.
        """
        if self.has_cheap_gram:
            block_axes = tuple(range(self._array.ndim))
            block_grams = self._map_column_blocks(_compute_block_gram)
            return np.asarray(block_grams.sum(axis=block_axes).compute())
        batches = np.array_split(np.eye(self.n_rows), min(GRAM_BATCH_COUNT, self.n_rows), axis=1)
        return np.hstack([self.apply_gram(batch) for batch in batches])

    def compute_lq_triangle(self) -> Array:
        """Return the unfolding's LQ factor L, by a tree reduction over column blocks (TSQR)."""
        triangles = self._map_column_blocks(_compute_padded_lq_triangle)
        triangle = da.reduction(
            triangles,
            chunk=_merge_lq_triangles,
            aggregate=_merge_lq_triangles,
            axis=tuple(range(self._array.ndim)),
            keepdims=True,
            dtype=self.dtype,
            meta=triangles._meta,
        )
        return np.asarray(triangle.compute()).reshape(self.n_rows, self.n_rows)

    def _contract_row_modes_lazily(self, matrix: Array) -> Any:
        """Return `matrix`, of shape (k, n_rows), times this unfolding B, as a lazy array.

        The result has an axis for each column mode, and then an axis of size k.
        """
        n_row_modes = len(self._row_axes)
        folded = matrix.T.reshape(*self._array.shape[:n_row_modes], len(matrix))
        chunked = da.from_array(folded, chunks=(*self._array.chunks[:n_row_modes], -1))
        return da.tensordot(self._array, chunked, axes=(self._row_axes, self._row_axes))

    def contract_row_modes(self, matrix: Array) -> Array:
        """Return `matrix` @ B for this unfolding B, as a NumPy array of shape (k, n_columns)."""
        product = self._contract_row_modes_lazily(matrix).compute()
        return np.asarray(product).reshape(-1, len(matrix)).T

    def apply_gram(self, vectors: Array) -> Array:
        """Return B(Bᴴ @ `vectors`) for this unfolding B, as a NumPy array of shape (n_rows, k)."""
        adjoint_product = self._contract_row_modes_lazily(vectors.conj().T).conj()
        if not self.has_cheap_gram:
            adjoint_product = adjoint_product.persist()
        leading_axes = list(range(len(self._column_axes)))
        image = da.tensordot(self._array, adjoint_product, axes=(self._column_axes, leading_axes))
        return np.asarray(image.compute()).reshape(self.n_rows, -1)


def _apply_to_unfolded_block(
    task: Callable[[Array], Array], n_row_modes: int, block: Array
) -> Array:
    """Unfold `block` with its first `n_row_modes` axes as the rows, and apply `task`.

    The resulting matrix gets `block.ndim` leading axes of size 1, as `map_blocks` expects.
    """
    result = task(block.reshape(prod(block.shape[:n_row_modes]), -1))
    return np.expand_dims(result, tuple(range(block.ndim)))


def _compute_block_gram(matrix: Array) -> Array:
    """Return `matrix` @ `matrix`ᴴ."""
    return np.asarray(matrix @ matrix.conj().T)


def _compute_padded_lq_triangle(matrix: Array) -> Array:
    """Return the factor L of `matrix` = LQ, padded with zero columns to be square."""
    triangle = compute_lq_triangle(matrix)
    n_rows, n_columns = triangle.shape
    return np.pad(triangle, [(0, 0), (0, n_rows - n_columns)])


def _merge_lq_triangles(triangles: Array, **_: Any) -> Array:
    """Return the LQ triangle of all `triangles`, of shape (…, n, n), placed side by side.

    The leading axes are kept with size 1, as `dask.array.reduction` expects.
    """
    n_rows = triangles.shape[-1]
    merged = _compute_padded_lq_triangle(np.moveaxis(triangles, -2, 0).reshape(n_rows, -1))
    return merged.reshape((1,) * (triangles.ndim - 2) + merged.shape)
