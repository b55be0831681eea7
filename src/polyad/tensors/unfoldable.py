"""The subspace methods of `Tensor`, for any storage format that provides unfoldings."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod

import numpy as np

from polyad.algebra import Array, orthonormalize_columns
from polyad.tensors import eigen
from polyad.tensors.operator import UnfoldingOperator
from polyad.tensors.protocol import Subspace, SubspaceAccuracy, Tensor

# An intermediate result of up to this size may always be stored, whatever the size of the data.
# `DenseTensor` raises the limit to a quarter of the size of its array, if that is larger.
WORKSPACE_BYTES = 24 * 2**20


class UnfoldableTensor(Tensor):
    """A tensor whose subspaces are computed by `eigen`. Subclasses implement `_build_unfolding`."""

    _workspace_bytes = WORKSPACE_BYTES

    @abstractmethod
    def _build_unfolding(self, modes: Sequence[int]) -> UnfoldingOperator:
        """Return the operator of the unfolding whose rows run over `modes`."""

    def compute_leading_subspace(self, mode: int, k: int, *, precise: bool = False) -> Subspace:
        """Return at least k leading eigenpairs of the Gram matrix of the unfolding along `mode`.

        The method is chosen by `eigen.solve_leading_subspace`.
        """
        return self._solve_subspace(
            [mode],
            lambda operator: eigen.solve_leading_subspace(
                operator, k, self.squared_norm, self._workspace_bytes, precise
            ),
        )

    def compute_certified_subspace(self, modes: Sequence[int], k: int) -> Subspace:
        """Return at least k leading Gram eigenpairs of the unfolding whose rows are `modes`.

        The result includes a bound on the error of its tail sums.
        """
        return self._solve_subspace(
            modes,
            lambda operator: eigen.solve_certified_subspace(
                operator, k, self.squared_norm, self._workspace_bytes
            ),
        )

    def estimate_subspace(
        self, mode: int, k: int, accuracy: SubspaceAccuracy = "quick"
    ) -> Subspace:
        """Estimate the k leading left singular vectors of `mode`'s unfolding, to `accuracy`."""
        return self._solve_subspace(
            [mode],
            lambda operator: eigen.estimate_leading_subspace(
                operator, k, self._workspace_bytes, accuracy
            ),
        )

    def refine_subspace(self, mode: int, basis: Array) -> Subspace:
        """Apply one step of subspace iteration to `basis`, with the Gram matrix of `mode`."""
        operator = self._build_unfolding([mode])
        return eigen.run_subspace_iteration(operator.apply_gram, basis, n_steps=1)

    def compute_slice_inner_products(self, slices: Array, mode: int) -> Array:
        """Return the inner product of each slice of `slices` with each of X, along `mode`.

        It is one product of the conjugated, flattened `slices` with the unfolding of X.
        """
        operator = self._build_unfolding([n for n in self.storage_order if n != mode])
        flat_slices = slices.transpose([mode, *operator.row_modes]).reshape(slices.shape[mode], -1)
        return operator.contract_row_modes(flat_slices.conj())

    def _solve_subspace(
        self, modes: Sequence[int], solve: Callable[[UnfoldingOperator], Subspace]
    ) -> Subspace:
        """Apply the eigensolver `solve` to the unfolding whose rows run over `modes`.

        If that unfolding is tall, its transpose is solved instead, which has the same non-zero
        eigenvalues and a smaller Gram matrix. `get_basis` then multiplies the eigenvectors of the
        transpose by the data, and orthonormalizes them.
        """
        n_rows = prod(self.shape[mode] for mode in modes)
        if n_rows**2 <= self.size:
            return solve(self._build_unfolding(modes))
        transpose = self._build_unfolding([n for n in self.storage_order if n not in modes])
        transpose_subspace = solve(transpose)

        def compute_basis(k: int) -> Array:
            """Return k orthonormal left singular vectors, from those of the transpose."""
            n_known = min(k, len(transpose_subspace.eigenvalues))
            basis = np.zeros((n_rows, k), self.dtype, order="F")
            basis[:, :n_known] = transpose.contract_row_modes(
                transpose_subspace.get_basis(n_known).conj().T
            ).T
            return orthonormalize_columns(basis)  # QR replaces zero columns with orthonormal ones.

        return replace(transpose_subspace, get_basis=compute_basis)
