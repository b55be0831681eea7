"""The two kinds of low-rank centroid of Ding et al.: Tucker and rank-one."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from polyad.algebra import Array, compute_khatri_rao, normalize_rows, unfold_tensor
from polyad.problems.base import DataProblem
from polyad.solvers.hooi import iter_partial_projections
from polyad.tensors.dense.slabs import DeferredArray
from polyad.tensors.protocol import Tensor

RANK_ONE_SWEEP_COUNT = 4
"""The sweeps of the higher-order power method per refit. Each refit continues from the last."""


class Centroids(ABC):
    """The centroids of K clusters of the I slices along `mode`."""

    mode: int

    @abstractmethod
    def refit(self, scaled_sums: Tensor, sqrt_sizes: Array) -> "Centroids":
        """Return centroids that fit the clusters at least as well as these.

        Args:
            scaled_sums: K slices along `mode`: each cluster's sum, divided by its `sqrt_sizes`.
            sqrt_sizes: The square root of each cluster's number of slices, of shape (K,).
        """

    @abstractmethod
    def compute_inner_products(self, tensor: Tensor) -> Array:
        """Return Re⟨centroid, slice⟩ for each centroid and slice of `tensor`, of shape (K, I)."""

    @property
    @abstractmethod
    def squared_norms(self) -> Array:
        """The squared Frobenius norm of each centroid, of shape (K,)."""

    @abstractmethod
    def to_array(self) -> Array:
        """Return a dense array with the K centroids as its slices along `mode`."""

    def compute_error_reductions(self, problem: DataProblem) -> Array:
        """Return ‖slice‖² − ‖slice − centroid‖² over the observed entries, of shape (K, I)."""
        if not problem.is_complete:
            return compute_dense_error_reductions(self.to_array(), self.mode, problem)
        inner_products = self.compute_inner_products(problem.tensor)
        return np.asarray(2 * inner_products - self.squared_norms[:, None])


def compute_dense_error_reductions(
    centroids: Array, mode: int, problem: DataProblem, data_scale: float = 1.0
) -> Array:
    """Return ‖slice‖² − ‖slice − centroid‖² over the observed entries, for dense centroids.

    Args:
        centroids: The K centroids, as slices along `mode`.
        mode: The mode of the I slices.
        problem: The data.
        data_scale: Converts the values of `problem` to the units of `centroids`.

    Returns:
        The reductions in those units, divided by `data_scale`, of shape (K, I).
    """
    squared_entries = abs(unfold_tensor(centroids, mode)) ** 2
    weights = problem.get_dense_weights()
    if weights is None:
        squared_norms = squared_entries.sum(axis=1, keepdims=True)
    else:
        broadcast_weights = np.broadcast_to(weights, problem.shape)
        squared_norms = squared_entries @ unfold_tensor(broadcast_weights, mode).T
    inner_products = problem.tensor.compute_slice_inner_products(centroids, mode).real
    return np.asarray(2 * inner_products - squared_norms / data_scale)


@dataclass(frozen=True)
class TuckerCentroids(Centroids):
    """Centroids U Sₖ Vᵀ, with one core Sₖ per cluster and orthonormal bases U, V in common.

    Attributes:
        mode: The mode of the slices.
        bases: The (Iₙ, Rₙ) basis of each other mode that is truncated.
        cores: The K cores, as slices along `mode`. None until the first `refit`.
    """

    mode: int
    bases: Mapping[int, Array]
    cores: Array | None = None

    def refit(self, scaled_sums: Tensor, sqrt_sizes: Array) -> "TuckerCentroids":
        """Update the bases by one HOOI sweep on `scaled_sums`, and project the means on them."""
        bases = dict(self.bases)
        for mode, projection in iter_partial_projections(scaled_sums, bases, list(bases)):
            rank = bases[mode].shape[1]
            bases[mode] = projection.compute_leading_subspace(mode, rank).get_basis(rank)
        other_modes = [mode for mode in range(scaled_sums.ndim) if mode != self.mode]
        scaled_cores = scaled_sums.project_modes(bases).to_array()
        cores = scaled_cores / np.expand_dims(sqrt_sizes, other_modes)
        return TuckerCentroids(self.mode, bases, cores)

    def compute_inner_products(self, tensor: Tensor) -> Array:
        """Return Re⟨centroid, slice⟩, of shape (K, I), from `tensor` projected on the bases."""
        projection = tensor.project_modes(self.bases)
        return projection.compute_slice_inner_products(np.asarray(self.cores), self.mode).real

    @property
    def squared_norms(self) -> Array:
        """The squared norm of each centroid, of shape (K,), which equals that of its core."""
        unfolded_cores = unfold_tensor(np.asarray(self.cores), self.mode)
        return np.asarray(np.vecdot(unfolded_cores, unfolded_cores).real)

    def to_array(self) -> Array:
        """Return the dense centroids, as slices along `mode`: the cores times the bases."""
        return DeferredArray(np.asarray(self.cores), mode_matrices=self.bases).read_slab()


@dataclass(frozen=True)
class RankOneCentroids(Centroids):
    """Centroids λₖ uₖ vₖᵀ, with separate unit vectors for each cluster.

    Attributes:
        mode: The mode of the slices.
        factors_t: For each other mode, the K unit vectors as rows, of shape (K, Iₙ).
        weights: The norms λₖ, of shape (K,).
    """

    mode: int
    factors_t: Mapping[int, Array]
    weights: Array

    def refit(self, scaled_sums: Tensor, sqrt_sizes: Array) -> "RankOneCentroids":
        """Run the higher-order power method on each cluster's sum, from the current vectors."""
        # The identity in `self.mode` pairs component k with cluster k alone.
        identity = np.eye(len(sqrt_sizes))
        factors_t = [self.factors_t.get(mode, identity) for mode in range(scaled_sums.ndim)]
        sweep_order = list(self.factors_t) * RANK_ONE_SWEEP_COUNT
        for mode, mttkrp in scaled_sums.iter_mttkrps(factors_t, sweep_order):
            factors_t[mode], norms = normalize_rows(mttkrp)
        updated_factors_t = {mode: factors_t[mode] for mode in self.factors_t}
        return RankOneCentroids(self.mode, updated_factors_t, norms / sqrt_sizes)

    def compute_inner_products(self, tensor: Tensor) -> Array:
        """Return Re⟨centroid, slice⟩, of shape (K, I), from one MTTKRP of `tensor`."""
        # The MTTKRP of `self.mode` does not read that mode's factor.
        placeholder = np.empty((len(self.weights), tensor.shape[self.mode]))
        factors_t = [self.factors_t.get(mode, placeholder) for mode in range(tensor.ndim)]
        ((_, mttkrp),) = tensor.iter_mttkrps(factors_t, [self.mode])
        return np.asarray(self.weights[:, None] * mttkrp.real)

    @property
    def squared_norms(self) -> Array:
        """The squared norm of each centroid, of shape (K,), which is its squared weight."""
        return self.weights**2

    def to_array(self) -> Array:
        """Return the dense centroids, as slices along `mode`: weighted outer products."""
        unfolding = self.weights[:, None] * compute_khatri_rao(list(self.factors_t.values()))
        slice_shape = [factor_t.shape[1] for factor_t in self.factors_t.values()]
        return np.moveaxis(unfolding.reshape(len(unfolding), *slice_shape), 0, self.mode)
