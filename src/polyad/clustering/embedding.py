"""The spectral embedding of `cluster(on="factor")`, which weights all singular vectors equally."""

from typing import NamedTuple

import numpy as np

from polyad.algebra import Array, compute_mode_product, normalize_rows
from polyad.problems.base import DataProblem
from polyad.tensors.protocol import Tensor


def project_on_unit_sphere(factor: Array) -> Array:
    """Scale each row of an (I, R) factor to norm 1 (Ng, Jordan and Weiss 2001).

    This removes the effect of each slice's magnitude. A complex factor becomes a real (I, 2R) array
    of its real and imaginary parts.
    """
    return normalize_rows(np.ascontiguousarray(factor).view(np.float64))[0]


class SpectralEmbedding(NamedTuple):
    """The map from a slice to its row in a mode's R leading singular vectors, and K centres.

    The field names are keys in saved files.

    Attributes:
        directions: R slices, whose inner products with a slice give its row, up to a scale.
        centres: The mean of each cluster's unit rows: shape (K, R), or (K, 2R) for complex data.
        mean: The mean slice in the user's units, which fills the missing entries of a new slice.
    """

    directions: Array
    centres: Array
    mean: Array

    @classmethod
    def from_singular_vectors(
        cls,
        tensor: Tensor,
        mode: int,
        factor: Array,
        eigenvalues: Array,
        labels: Array,
        data_scale: float,
    ) -> "SpectralEmbedding":
        """Return the embedding of the slices of `tensor` along `mode`.

        Args:
            tensor: The complete, or imputed, data.
            mode: The mode of the I slices.
            factor: The leading left singular vectors of that mode's unfolding, of shape (I, R).
            eigenvalues: Their squared singular values, of shape (R,), in decreasing order.
            labels: The cluster of each slice, of shape (I,).
            data_scale: Converts the values of `tensor` to the user's units.
        """
        whitening = np.diag(eigenvalues[0] ** 0.5 / eigenvalues)
        directions = compute_mode_product(
            tensor.project_modes({mode: factor}).to_array(), whitening, mode
        )
        indicator = np.eye(labels.max() + 1)[labels]
        centers = (indicator / indicator.sum(axis=0)).T @ project_on_unit_sphere(factor)
        sqrt_slice_count = len(labels) ** 0.5
        constant_basis = np.full((len(labels), 1), 1 / sqrt_slice_count)
        scaled_sum = tensor.project_modes({mode: constant_basis}).to_array()
        return cls(directions, centers, mean=scaled_sum / sqrt_slice_count * data_scale)

    def compute_error_reductions(self, problem: DataProblem, mode: int, data_scale: float) -> Array:
        """Return 1 − ‖point − centre‖² for each centre and each embedded slice, of shape (K, I).

        The slices are those of `problem` along `mode`, with missing entries filled from `mean`.
        `data_scale` converts their values to the user's units.
        """
        tensor = problem.impute_missing(
            lambda: np.broadcast_to(self.mean / data_scale, problem.shape)
        )
        coordinates = tensor.compute_slice_inner_products(self.directions, mode).T
        points = project_on_unit_sphere(coordinates)
        squared_norms = (self.centres**2).sum(axis=1, keepdims=True)
        return np.asarray(2 * self.centres @ points.T - squared_norms)
