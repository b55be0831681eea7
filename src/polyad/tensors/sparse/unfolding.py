"""The unfolding of a sparse tensor, as an operator."""

from collections.abc import Sequence
from functools import reduce
from itertools import pairwise
from math import inf, prod
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from polyad.algebra import Array, compute_squared_norm
from polyad.checks import require_memory
from polyad.compiled import load_kernels
from polyad.tensors.backend import BackendTensor
from polyad.tensors.dense.slabs import DeferredArray
from polyad.tensors.dense.unfolding import DenseUnfolding
from polyad.tensors.operator import UnfoldingOperator
from polyad.tensors.sparse.entries import SparseEntries, stack_conjugate_factors

# A sparse tensor with up to this many entries, zeros included, is converted to a dense array to
# compute its errors and singular values, which avoids cancellation.
MAX_DENSIFIED_SIZE = 2**21
# The norm of a Gram matrix only tightens a bound, so it is skipped if it needs more products of
# two entries than this.
MAX_GRAM_NORM_PRODUCTS = 2e8
# That norm is computed in batches of rows with about this many products, to limit its memory.
GRAM_NORM_BATCH_PRODUCTS = 2**20


class SparseUnfolding(UnfoldingOperator):
    """The unfolding B of a sparse tensor with deferred projections.

    `n_columns` is not the nominal width of B, but a bound on the number of terms in a sum over its
    columns, which determines the rounding error.

    Args:
        tensor: The projected tensor.
        entries: Its stored entries, before projection.
        bases: Its deferred projections: by mode n, a basis of shape (I_n, k_n).
        modes: The modes that the rows of B run over. If there are several, none may be in `bases`.
    """

    # Sparse data usually has a flat spectrum, on which block Lanczos converges slowly, so it stops
    # early. The certified bounds allow for that.
    tolerance = 1e-7
    max_iterations = 12

    def __init__(
        self,
        tensor: BackendTensor,
        entries: SparseEntries,
        bases: dict[int, Array],
        modes: Sequence[int],
    ) -> None:
        self._tensor = tensor
        self._entries = entries
        self.row_modes = sorted(modes)
        self.dtype = tensor.dtype
        self._row_basis = bases.get(modes[0])
        self._column_bases = {mode: basis for mode, basis in bases.items() if mode not in modes}
        self._unprojected_column_modes = [
            mode for mode in tensor.storage_order if mode not in modes and mode not in bases
        ]
        self.n_rows = prod(tensor.shape[mode] for mode in modes)
        nnz = len(entries.values)
        max_nonzero_columns = nnz * prod(basis.shape[1] for basis in self._column_bases.values())
        self.n_columns = min(max_nonzero_columns, tensor.size // self.n_rows) + nnz
        self.supports_lq = tensor.size <= MAX_DENSIFIED_SIZE
        self.has_cheap_gram = not self._column_bases or self.n_rows <= 64

    @property
    def _is_projected(self) -> bool:
        """Whether any mode has a deferred projection."""
        return bool(self._column_bases) or self._row_basis is not None

    def _build_sparse_matrix(self) -> Any:
        """Return the unfolding, which must not be projected, as CSC without its empty columns."""
        groups = self._entries.group_by_modes(self._unprojected_column_modes, contracted_modes=[])
        transposed_shape = len(groups.group_offsets) - 1, self.n_rows
        csr_arrays = groups.values, groups.row_indices, groups.group_offsets
        return csr_array(csr_arrays, transposed_shape).T

    def compute_gram(self) -> Array:
        """Return the dense BBᴴ of this unfolding B, by a sparse product unless B is projected.

        A projected B uses `apply_gram` on the identity.
        """
        if self._is_projected:
            return self.apply_gram(np.eye(self.n_rows))
        matrix = self._build_sparse_matrix()
        return np.asarray((matrix @ matrix.conj().T).toarray())

    def compute_gram_squared_norm(self) -> float:
        """Return the squared Frobenius norm of BBᴴ for this unfolding B, from sparse products.

        Returns infinity if B is projected, or needs over `MAX_GRAM_NORM_PRODUCTS` multiplications.
        """
        if self._is_projected:
            return inf
        groups = self._entries.group_by_modes(self._unprojected_column_modes, contracted_modes=[])
        product_count = float((np.diff(groups.group_offsets) ** 2.0).sum())
        if product_count > MAX_GRAM_NORM_PRODUCTS:
            return inf
        matrix = self._build_sparse_matrix()
        csr_matrix = matrix.tocsr()
        adjoint = matrix.conj().T
        batch_count = 1 + int(product_count / GRAM_NORM_BATCH_PRODUCTS)
        boundaries = np.linspace(0, self.n_rows, batch_count + 1).astype(int)
        return sum(
            compute_squared_norm((csr_matrix[start:stop] @ adjoint).data)
            for start, stop in pairwise(boundaries)
        )

    def apply_gram(self, vectors: Array) -> Array:
        """Return BBᴴ @ `vectors` for this unfolding B, by a parallel kernel over the entries."""
        # Block Lanczos and the threads' partial results need many arrays of this size.
        require_memory("A subspace of X", 24 * vectors.nbytes, "Request a lower rank.")
        if self._row_basis is not None:
            vectors = self._row_basis @ vectors
        vectors = np.ascontiguousarray(vectors, self.dtype)
        groups = self._entries.group_by_modes(
            self._unprojected_column_modes, contracted_modes=list(self._column_bases)
        )
        column_bases = list(self._column_bases.values())
        widths = np.array([basis.shape[1] for basis in column_bases], np.int64)
        stacked_bases = stack_conjugate_factors(column_bases, self.dtype)

        def compute_partial_image(start_group: int, stop_group: int) -> Array:
            """Return the terms of BBᴴ @ `vectors` from one range of the groups of entries."""
            partial_image = np.zeros_like(vectors)
            load_kernels("tensors.sparse").add_gram_product(
                groups.group_offsets,
                groups.factor_indices,
                groups.values,
                stacked_bases,
                widths,
                groups.row_indices,
                vectors,
                partial_image,
                start_group,
                stop_group,
            )
            return partial_image

        image = reduce(np.add, groups.map_groups_parallel(compute_partial_image))
        if self._row_basis is not None:
            image = self._row_basis.conj().T @ image
        return np.asarray(image)

    def contract_row_modes(self, matrix: Array) -> Array:
        """Return `matrix` @ B for this unfolding B, of shape (k, n_columns).

        B must not be projected, and its columns must run over one mode.
        """
        (column_mode,) = (n for n in self._tensor.storage_order if n not in self.row_modes)
        shape = len(matrix), self._tensor.shape[column_mode]
        result = np.zeros(shape, np.result_type(matrix, self.dtype))
        groups = self._entries.group_by_modes(self._unprojected_column_modes, contracted_modes=[])
        result[:, groups.group_indices[0]] = matrix @ self._build_sparse_matrix()
        return result

    def compute_lq_triangle(self) -> Array:
        """Return the factor L of B = LQ for this unfolding B, from a dense copy of the tensor."""
        dense_array = DeferredArray(self._tensor.to_array())
        return DenseUnfolding(dense_array, self.row_modes).compute_lq_triangle()
