"""Elementwise access to a problem's values and weights, for losses that are not quadratic."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from polyad.algebra import Array, reconstruct_cp_tensor
from polyad.problems.base import DataProblem
from polyad.problems.complete import CompleteProblem
from polyad.problems.coordinate import CoordinateProblem
from polyad.problems.dense_weighted import DenseWeightedProblem
from polyad.tensors.dense.tensor import DenseTensor
from polyad.tensors.sparse.entries import SparseEntries


@dataclass(frozen=True)
class Cells:
    """The values and weights of a problem, as arrays for elementwise operations.

    Attributes:
        values: The dense tensor, or the values of a coordinate list, of shape (n_observed,).
        weights: The entry weights, which broadcast to `values`.
        entries: The coordinate list, or None if `values` is dense.
    """

    values: Array
    weights: Array
    entries: SparseEntries | None = None

    @classmethod
    def of(cls, problem: DataProblem) -> "Cells | None":
        """Return the values and weights of `problem`.

        Returns None for complete data that is sparse, on disk or on a device.
        """
        arrays = problem.get_elementwise_arrays()
        return None if arrays is None else cls(*arrays)

    def evaluate_cp_model(self, factors_t: Sequence[Array]) -> Array:
        """Return the CP model with transposed factors (R, Iₙ) as an array shaped like `values`."""
        if self.entries:
            return self.entries.evaluate_cp_model(factors_t)
        return reconstruct_cp_tensor(factors_t)

    def select_observed(self, values: Array) -> Array:
        """Return the elements of `values`, shaped like `self.values`, that have non-zero weight.

        The result is flat, unless every weight is non-zero and `values` itself is returned.
        """
        observed = self.weights > 0
        return values if observed.all() else values[np.broadcast_to(observed, values.shape)]

    def get_coordinates(self, mask: Array) -> Array:
        """Return the indices, of shape (ndim, count), of the `values` at which `mask` is True."""
        return self.entries.indices[:, mask] if self.entries else np.array(mask.nonzero())

    def problem(self, values: Array, weights: Array) -> DataProblem:
        """Build the least-squares problem of new `values` and `weights` at the same coordinates."""
        if self.entries:
            return CoordinateProblem(self.entries.with_values(values), weights)
        if not weights.all():
            return DenseWeightedProblem(values * (weights > 0), weights)
        if weights.dtype == bool:
            return CompleteProblem(DenseTensor(values))
        return DenseWeightedProblem(values, weights)
