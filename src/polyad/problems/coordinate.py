"""Least squares on a coordinate list of observed entries, at a cost linear in their number."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import cast

import numpy as np
import scipy

from polyad.algebra import (
    Array,
    evaluate_tucker_entries,
    get_seeded_gaussian,
    orthonormalize_columns,
)
from polyad.checks import require_memory
from polyad.problems.base import DataProblem, ElementwiseArrays
from polyad.problems.compression import MAX_PROJECTION_PASSES
from polyad.problems.dense_weighted import DenseWeightedProblem
from polyad.problems.weighted import WeightedProblem
from polyad.tensors.protocol import Contractible, Tensor
from polyad.tensors.sparse.entries import SparseEntries
from polyad.tensors.sparse.tensor import SparseTensor


class CoordinateProblem(WeightedProblem):
    """Weighted least squares in which only the listed entries are observed.

    Attributes:
        entries: The coordinates and values of the observed entries.
        weights: Their weights, of shape (n_observed,), which are at most 1.
    """

    tensor: SparseTensor

    def __init__(self, entries: SparseEntries, weights: Array) -> None:
        """Build the sparse tensors W and W·X from the observed `entries` and their `weights`."""
        self.entries = entries
        self.weights = weights
        self.weight_tensor = SparseTensor(entries.with_values(weights.astype(entries.values.dtype)))
        tensor = self._apply_weights(entries.values)
        super().__init__(
            tensor,
            squared_norm=float(abs(entries.values) ** 2 @ weights),
            n_observed=len(weights),
            mean_weight=float(weights.sum()) / tensor.size,
        )

    def to_dense(self) -> DenseWeightedProblem:
        """Return the same data as dense arrays, with zero weight at the unlisted entries."""
        require_memory("X, as a dense array,", 24 * self.size, "Only cp works on entries alone.")
        values = np.zeros(self.shape, self.dtype)
        weights = np.zeros(self.shape, self.weights.dtype)
        coordinates = tuple(self.entries.indices)
        values[coordinates] = self.entries.values
        weights[coordinates] = self.weights
        return DenseWeightedProblem(values, weights)

    @property
    def dense_copy_size(self) -> int:
        """The size of the full tensor, all of which conversion to dense arrays allocates."""
        return self.size

    def get_elementwise_arrays(self) -> ElementwiseArrays:
        """Return the observed values and weights, of shape (n_observed,), and their entries."""
        return self.entries.values, self.weights, self.entries

    def to_dense_values(self) -> Array:
        """Convert to dense, and return X with zeros at the missing entries."""
        return self.to_dense().values

    def get_dense_weights(self) -> Array:
        """Convert to dense, and return W with zeros at the missing entries."""
        return self.to_dense().weights

    def get_weights_loader(self) -> Callable[[], Array]:
        """Return the method `get_dense_weights`, which converts to dense only when called."""
        return self.get_dense_weights

    def impute_missing(self, compute_estimate: Callable[[], Array]) -> Tensor:
        """Convert to dense, and return W·X + (1 − W)·E, where E is `compute_estimate()`."""
        return self.to_dense().impute_missing(compute_estimate)

    def multiply_modes(self, matrices: Mapping[int, Array]) -> DataProblem:
        """Convert to dense, and return the problem of X times `matrices[n]` along each mode n.

        The matrices are square and are not conjugated, and the weights are unchanged.
        """
        return self.to_dense().multiply_modes(matrices)

    def _apply_weights(self, values: Array) -> SparseTensor:
        """Return the sparse tensor with `values * weights` at the observed coordinates."""
        return SparseTensor(self.entries.with_values(values * self.weights))

    def compute_residual(self, factors_t: Sequence[Array]) -> SparseTensor:
        """Return the sparse tensor W·(X − M) of a CP model M, at the observed entries."""
        return self._apply_weights(self.entries.values - self.entries.evaluate_cp_model(factors_t))

    def downweight_outliers(self, residual: Contractible) -> Contractible:
        """Return sign(residual) * |residual|**0.2.

        The elementwise power preserves rank one and down-weights outliers.
        """
        entries = cast("SparseTensor", residual).entries
        return SparseTensor(
            entries.with_values(np.sign(entries.values) * abs(entries.values) ** 0.2)
        )

    def compute_weighted_tangent(
        self, factors_t: Sequence[Array], tangents: Sequence[Array]
    ) -> SparseTensor:
        """Return the sparse tensor W times the CP model's derivative along `tangents`."""
        # By the product rule, the derivative is a CP model of rank ndim·R.
        modes = range(self.ndim)
        derivative_factors_t = [
            np.vstack([tangents[n] if m == n else factors_t[n] for m in modes]) for n in modes
        ]
        return self._apply_weights(self.entries.evaluate_cp_model(derivative_factors_t))

    def compute_weighted_tucker(self, core: Array, bases: Mapping[int, Array]) -> SparseTensor:
        """Return the sparse tensor W·M of a Tucker model M, at the observed entries."""
        return self._apply_weights(evaluate_tucker_entries(core, bases, self.entries.indices))

    def _compute_model_slice_losses(self, model_values: Array, mode: int) -> Array:
        """Return Σ W·|X − M|² per slice along `mode`, from M's values at the observed entries."""
        losses = abs(self.entries.values - model_values) ** 2 * self.weights
        return np.bincount(self.entries.indices[mode], weights=losses, minlength=self.shape[mode])

    def compute_slice_losses(self, factors_t: Sequence[Array], mode: int) -> Array:
        """Return Σ W·|X − M|² per slice along `mode`, for a CP model M at the observed entries."""
        return self._compute_model_slice_losses(self.entries.evaluate_cp_model(factors_t), mode)

    def compute_tucker_slice_losses(
        self, core: Array, bases: Mapping[int, Array], mode: int
    ) -> Array:
        """Return Σ W·|X − M|² per slice along `mode`, for the Tucker model M."""
        model_values = evaluate_tucker_entries(core, bases, self.entries.indices)
        return self._compute_model_slice_losses(model_values, mode)

    def count_observed_per_slice(self, mode: int) -> Array:
        """Return the number of listed entries in each slice along `mode`."""
        return np.bincount(self.entries.indices[mode], minlength=self.shape[mode])

    def select_slices(self, mode: int, slice_indices: Array) -> "CoordinateProblem":
        """Return the problem, without a ridge, of the entries in `slice_indices` along `mode`."""
        entries, entry_indices = self.entries.take_slices(mode, slice_indices)
        return CoordinateProblem(entries, self.weights[entry_indices])

    def estimate_complete_tensor(self) -> Tensor:
        """Return W·X / `mean_weight`, an unbiased estimate of X under uniform sampling."""
        return self._apply_weights(self.entries.values / self.mean_weight)

    def estimate_spectral_bases(self, width: int) -> dict[int, Array] | None:
        """Return the leading eigenvectors of each mode's Gram matrix with its diagonal set to zero.

        The diagonal is mostly sampling noise (Montanari and Sun 2018). The values are replaced by
        their signed square roots, which down-weights heavy tails.

        Returns:
            An orthonormal basis of shape (Iₙ, width) for each mode, or the identity if
            Iₙ ≤ width + 2. None if projection on them is too expensive, or if ARPACK fails.
        """
        if self.tensor.estimate_projection_passes(width) > MAX_PROJECTION_PASSES:
            return None
        values = self.entries.values
        signed_roots = np.sign(values) * abs(values) ** 0.5
        try:
            return {
                mode: _compute_off_diagonal_eigenvectors(self.entries, signed_roots, mode, width)
                for mode in range(self.ndim)
            }
        except scipy.sparse.linalg.ArpackError:  # No two entries share a fibre.
            return None

    def with_weights(self, weights: Array) -> "CoordinateProblem":
        """Return the problem of the same entries under `weights` (n_observed,), with no ridge."""
        return CoordinateProblem(self.entries, weights)

    @cached_property
    def max_observed_magnitude(self) -> float:
        """The largest absolute real or imaginary part of the listed values."""
        return SparseTensor(self.entries).compute_max_abs_part()

    def split_held_out(
        self, fraction: float, rng: np.random.Generator
    ) -> tuple[WeightedProblem, WeightedProblem]:
        """Return (training, validation), with each entry held out with probability `fraction`."""
        is_held_out = rng.random(self.n_observed) < fraction
        return self._select_entries(~is_held_out), self._select_entries(is_held_out)

    def _select_entries(self, mask: Array) -> "CoordinateProblem":
        """Return the problem of the entries at which `mask`, of shape (n_observed,), is True."""
        entries = SparseEntries(
            self.entries.indices[:, mask], self.entries.values[mask], self.shape
        )
        return CoordinateProblem(entries, self.weights[mask])


def _compute_off_diagonal_eigenvectors(
    entries: SparseEntries, values: Array, mode: int, width: int
) -> Array:
    """Return the `width` leading eigenvectors of a mode's Gram matrix without its diagonal.

    The tensor has `values` at the coordinates of `entries`. ARPACK is run to a loose tolerance.

    Returns:
        Orthonormal columns, of shape (I, width), or the identity if I ≤ width + 2.
    """
    size = entries.shape[mode]
    if size <= width + 2:
        return np.eye(size)
    other_modes = [n for n in range(len(entries.shape)) if n != mode]
    groups = SparseEntries(entries.indices, values, entries.shape).group_by_modes(other_modes, [])
    entries_per_fiber = np.diff(groups.group_offsets)
    fibers = scipy.sparse.csr_array(
        (groups.values, groups.row_indices, groups.group_offsets), (len(entries_per_fiber), size)
    )
    fibers = fibers[entries_per_fiber > 1]  # A single entry contributes only to the diagonal.
    diagonal = (abs(fibers) ** 2).sum(axis=0)
    conjugate_fibers = fibers.conj()
    gram = scipy.sparse.linalg.LinearOperator(
        (size, size), lambda x: fibers.T @ (conjugate_fibers @ x) - diagonal * x, dtype=values.dtype
    )
    initial_vector = get_seeded_gaussian(size, 1, values.dtype)[:, 0]
    eigenvalues, eigenvectors = scipy.sparse.linalg.eigsh(
        gram, width, which="LA", tol=1e-2, v0=initial_vector
    )
    return orthonormalize_columns(eigenvectors[:, np.argsort(-eigenvalues)])
