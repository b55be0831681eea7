"""Lloyd's algorithm for low-rank centroids: update the centroids and the labels alternately."""

import numpy as np

from polyad.algebra import Array, compute_mode_product
from polyad.clustering.centroids import Centroids, RankOneCentroids
from polyad.problems.base import DataProblem
from polyad.solvers.loop import Solver
from polyad.solvers.rank_one import compute_slice_rank_one_factors
from polyad.tensors.protocol import Tensor


def reassign_empty_clusters(labels: Array, error_reductions: Array, n_clusters: int) -> Array:
    """Move one slice from the largest cluster to each empty one, in place, and return `labels`.

    Args:
        labels: The cluster of each slice, of shape (I,).
        error_reductions: How much of each slice's squared norm its centroid explains, of shape
            (I,). The member with the lowest value is moved.
        n_clusters: The number of clusters.
    """
    for empty_cluster in np.flatnonzero(np.bincount(labels, minlength=n_clusters) == 0):
        member_indices = np.flatnonzero(labels == np.bincount(labels).argmax())
        labels[member_indices[error_reductions[member_indices].argmin()]] = empty_cluster
    return labels


def _compute_scaled_cluster_sums(tensor: Tensor, mode: int, labels: Array) -> tuple[Tensor, Array]:
    """Project `mode` on the orthonormal indicator matrix of `labels`.

    Returns:
        Each cluster's sum of slices, divided by the square root of its size; and those roots.
    """
    sqrt_sizes = np.sqrt(np.bincount(labels))
    indicator = labels[:, None] == np.arange(len(sqrt_sizes))
    return tensor.project_modes({mode: indicator / sqrt_sizes}), sqrt_sizes


def impute_cluster_means(problem: DataProblem, mode: int, labels: Array) -> Tensor:
    """Return the data with each missing entry set to its mean over the slices of the same cluster.

    Where a cluster has no observation of an entry, the mean over all slices along `mode` is used.
    """
    weights = problem.get_dense_weights()
    if weights is None:
        return problem.tensor
    indicator_t = (np.arange(labels.max() + 1)[:, None] == labels).astype(float)
    observed = np.broadcast_to(weights, problem.shape)
    sums = compute_mode_product(problem.to_dense_values(), indicator_t, mode)
    counts = compute_mode_product(observed, indicator_t, mode)
    overall_means = sums.sum(mode, keepdims=True) / np.maximum(counts.sum(mode, keepdims=True), 1)
    means = np.where(counts > 0, sums / np.maximum(counts, 1), overall_means)
    return problem.impute_missing(lambda: means.take(labels, mode))


def initialize_rank_one_centroids(tensor: Tensor, mode: int, labels: Array) -> RankOneCentroids:
    """Return unit-norm centroids along the leading rank-one term of each cluster's mean slice."""
    scaled_sums, sqrt_sizes = _compute_scaled_cluster_sums(tensor, mode, labels)
    factors_t = compute_slice_rank_one_factors(scaled_sums, mode)
    return RankOneCentroids(mode, factors_t, weights=np.ones(len(sqrt_sizes)))


class LloydSolver(Solver[Array]):
    """Refits the centroids to the labels, and then assigns each slice to its nearest centroid.

    With `freeze_labels`, only the centroids are updated.

    Attributes:
        centroids: The centroids of the last accepted step.
        labels: The labels that they were fitted to, of shape (I,).
        squared_error: The error of those centroids and labels, or infinity before the first step.
    """

    def __init__(
        self,
        problem: DataProblem,
        centroids: Centroids,
        labels: Array,
        *,
        freeze_labels: bool = False,
    ) -> None:
        self._problem = problem
        self._freeze_labels = freeze_labels
        self._next_labels = labels
        self.centroids = centroids
        self.labels = labels
        self.squared_error = np.inf

    def get_result(self) -> tuple[Array, float]:
        """Return the current cluster label of each slice, and the total squared error."""
        return self.labels, self.squared_error

    def _impute_missing(self) -> Tensor:
        """Fill the missing entries from the centroids, or from cluster means in the first step.

        As in EM, a better fit of the filled tensor is a better fit of the observed entries.
        """
        mode = self.centroids.mode
        if self.squared_error == np.inf:
            return impute_cluster_means(self._problem, mode, self._next_labels)
        return self._problem.impute_missing(
            lambda: self.centroids.to_array().take(self._next_labels, mode)
        )

    def step(self) -> float:
        """Run one iteration, and return the decrease in squared error.

        The result is infinity while labels still change, so that the loop continues. A step that
        does not decrease the error is discarded, and returns 0.
        """
        labels = self._next_labels
        centroids = self.centroids.refit(
            *_compute_scaled_cluster_sums(self._impute_missing(), self.centroids.mode, labels)
        )
        reductions = centroids.compute_error_reductions(self._problem)  # Shape (K, I).
        assigned_reductions = reductions[labels, np.arange(len(labels))]
        squared_error = max(self._problem.squared_norm - float(assigned_reductions.sum()), 0.0)
        if squared_error >= self.squared_error:
            return 0.0

        decrease = self.squared_error - squared_error
        self.squared_error = squared_error
        self.centroids = centroids
        self.labels = labels
        if self._freeze_labels:
            return decrease

        # A slice moves only to a strictly nearer centroid, so that ties cannot cycle.
        max_reductions = reductions.max(axis=0)
        is_improved = max_reductions > assigned_reductions
        nearest_labels = np.where(is_improved, reductions.argmax(axis=0), labels)
        self._next_labels = reassign_empty_clusters(nearest_labels, max_reductions, len(reductions))
        return np.inf if (self._next_labels != labels).any() else decrease
