"""`cluster`: simultaneous K-means clustering and compression of slices (Ding et al.)."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from polyad import checks
from polyad.algebra import Array
from polyad.bounds.api import to_relative_lower_bound
from polyad.bounds.spectra import compute_max_mode_tail
from polyad.clustering.centroids import Centroids, TuckerCentroids
from polyad.clustering.embedding import SpectralEmbedding, project_on_unit_sphere
from polyad.clustering.lloyd import (
    LloydSolver,
    impute_cluster_means,
    initialize_rank_one_centroids,
    reassign_empty_clusters,
)
from polyad.clustering.result import Clustering
from polyad.errors import ConvergenceWarning, InputError
from polyad.fitting.progress import show_progress_bar
from polyad.fitting.tucker.ranks import Ranks, validate_ranks
from polyad.problems.complete import CompleteProblem
from polyad.problems.input_validation import validate_data
from polyad.problems.validated_data import ValidatedData
from polyad.solvers.loop import run_solver
from polyad.solvers.stopping import CLUSTERING_CRITERIA
from polyad.tensors.protocol import Subspace, Tensor
from polyad.threads import thread_budget

TRUNCATION_ERROR_FRACTION = 0.3
"""The error that the default `ranks` may add, as a fraction of the lower bound for K clusters."""

EIGENVALUE_RTOL = 1e-12
"""The relative size up to which an eigenvalue of a Gram matrix is lost in rounding error."""

MAX_SPARSE_CENTROID_BYTES = 2**28
"""The memory limit for the centroids of sparse data, which are dense and can be far larger."""

MIN_SPECTRUM_SIZE = 64
"""The eigenvalues to compute in each mode of a slice, from which the default `ranks` are chosen."""

EXTRA_EMBEDDING_DIMENSIONS = 10
"""The singular vectors beyond `n_clusters` that the initial K-means uses for distances."""

CANCELLATION_THRESHOLD = 1e-4
"""The fraction of ‖X‖² below which the final error is recomputed from the residual.

The solver's value is a difference from ‖X‖², which loses digits to cancellation.
"""


def cluster(
    X: Any,
    n_clusters: int,
    *,
    mode: int | str,
    on: str = "slices",
    centroids: str = "tucker",
    ranks: Ranks | None = None,
    mask: Any = None,
    n_init: int = 10,
    rng: checks.Seed = 0,
    progress: bool = False,
) -> Clustering:
    """Cluster the slices along a mode, and compress the centroids, in one least-squares problem.

    K-means is the decomposition whose factor in that mode is an indicator matrix. The spectral
    relaxation of the indicator gives the initial labels. Lloyd's algorithm then updates centroids
    and labels alternately, and the error never increases.

    Args:
        X: An array-like of order two or more.
        n_clusters: The number of clusters. No cluster is left empty.
        mode: The number or name of the mode whose slices are clustered.
        on: "slices" minimises their distances from the centroids. "factor" takes the labels from
            K-means on the unit rows of the relaxed indicator, in which all directions have equal
            weight: use it if the strongest directions, such as lighting, are irrelevant.
        centroids: "tucker" for U S Vᵀ with U and V in common, or "rank-one" for u vᵀ.
        ranks: For "tucker", the size of each other mode's subspace: one number, one for each other
            mode, or one for every mode, where that of `mode` is ignored. An entry of None leaves
            its mode untruncated. By default they are chosen from the spectra.
        mask: True where X was observed. If values are missing, there is no lower bound.
        n_init: The number of K-means starts, which run on the compressed slices.
        rng: A seed or a NumPy generator.
        progress: Whether to show a progress bar.

    Raises:
        InputError: If there are more clusters than slices, or an argument is invalid.

    Example:
        >>> X = np.array([np.eye(2), np.ones((2, 2)), 1.1 * np.eye(2)])
        >>> cluster(X, 2, mode=0).labels
        array([0, 1, 0])
    """
    n_clusters = checks.validate_integer("n_clusters", n_clusters)
    n_init = checks.validate_integer("n_init", n_init)
    is_tucker = checks.validate_choice("centroids", centroids, ["tucker", "rank-one"]) == "tucker"
    checks.validate_choice("on", on, ["slices", "factor"])
    if ranks is not None and not is_tucker:
        raise InputError(
            f'ranks applies to centroids="tucker" only, got ranks={ranks!r} with '
            f"centroids={centroids!r}."
        )
    generator = checks.validate_rng(rng)
    with thread_budget.acquire_threads(), show_progress_bar("Clustering", progress):
        data = validate_data(X, mask).to_dense()
        mode = data.layout.resolve_mode(mode)
        slice_count = data.problem.shape[mode]
        if n_clusters > slice_count:
            raise InputError(
                f"n_clusters is {n_clusters}, but {data.layout.format_mode_name(mode)} has only "
                f"{slice_count} slices."
            )
        _require_centroid_memory(data, entry_count=n_clusters * (data.problem.size // slice_count))
        result = _fit_clustering(
            data,
            mode,
            n_clusters,
            ranks=None if ranks is None else validate_ranks(ranks, data, skip_mode=mode),
            is_tucker=is_tucker,
            on=on,
            n_init=n_init,
            rng=generator,
        )
    if len(result.history) == CLUSTERING_CRITERIA.max_iter:
        warnings.warn(
            f"The clustering did not converge in {CLUSTERING_CRITERIA.max_iter} iterations: slices "
            "were still changing cluster.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return result


def _fit_clustering(
    data: ValidatedData,
    mode: int,
    n_clusters: int,
    *,
    ranks: dict[int, int] | None,
    is_tucker: bool,
    on: str,
    n_init: int,
    rng: np.random.Generator,
) -> Clustering:
    """Initialize the labels by spectral K-means, and run Lloyd's algorithm from them.

    The arguments are those of `cluster`, validated. `ranks` has the rank of each truncated mode of
    the centroids, or is None for the default. `is_tucker` is False for rank-one centroids.
    """
    single_cluster_labels = np.zeros(data.problem.shape[mode], int)
    imputed_tensor = impute_cluster_means(data.problem, mode, single_cluster_labels)
    # The rank of the model in each other mode, if it is known before the spectra are.
    model_ranks = ranks if is_tucker else dict.fromkeys(range(imputed_tensor.ndim), n_clusters)
    subspaces = _compute_mode_subspaces(imputed_tensor, mode, n_clusters, model_ranks or {})
    subspace = subspaces[mode]
    _require_distinguishable_slices(
        replace(data, problem=CompleteProblem(imputed_tensor)), mode, subspace
    )
    if model_ranks is None:
        model_ranks = _select_default_ranks(subspaces, mode, n_clusters)

    embedding = None
    if on == "factor" and subspace.eigenvalues[0] > 0:
        eigenvalues = subspace.eigenvalues[:n_clusters]
        eigenvalues = eigenvalues[eigenvalues > EIGENVALUE_RTOL * eigenvalues[0]]
        factor = subspace.get_basis(len(eigenvalues))
        labels = _run_kmeans(project_on_unit_sphere(factor), n_clusters, n_init, rng)
        labels = _rank_clusters_by_first_occurrence(labels)[labels]
        embedding = SpectralEmbedding.from_singular_vectors(
            imputed_tensor, mode, factor, eigenvalues, labels, data.data_scale
        )
    else:
        points = _compute_principal_coordinates(subspace, n_clusters + EXTRA_EMBEDDING_DIMENSIONS)
        labels = _run_kmeans(points, n_clusters, n_init, rng)

    initial_centroids: Centroids
    if is_tucker:
        bases = {n: subspaces[n].get_basis(rank) for n, rank in model_ranks.items()}
        initial_centroids = TuckerCentroids(mode, bases)
    else:
        initial_centroids = initialize_rank_one_centroids(imputed_tensor, mode, labels)
    solver = LloydSolver(
        data.problem, initial_centroids, labels, freeze_labels=embedding is not None
    )
    history = run_solver(solver, CLUSTERING_CRITERIA).history

    lower_bound = None
    if data.is_complete:
        lower_bound = compute_max_mode_tail(subspaces, {**model_ranks, mode: n_clusters})
    centroid_ranks = model_ranks if is_tucker else None
    return _build_clustering(data, solver, history, lower_bound, centroid_ranks, embedding)


def _compute_mode_subspaces(
    tensor: Tensor, mode: int, n_clusters: int, model_ranks: Mapping[int, int]
) -> dict[int, Subspace]:
    """Return the leading singular subspace of each mode's unfolding, with certified tail sums.

    That of the clustered `mode` has `EXTRA_EMBEDDING_DIMENSIONS` more dimensions than `n_clusters`.
    The others have `MIN_SPECTRUM_SIZE`, or their entry in `model_ranks` if that is larger.
    """
    sizes = {n: max(MIN_SPECTRUM_SIZE, model_ranks.get(n, 0)) for n in range(tensor.ndim)}
    sizes[mode] = n_clusters + EXTRA_EMBEDDING_DIMENSIONS
    return {n: tensor.compute_certified_subspace([n], size) for n, size in sizes.items()}


def _compute_principal_coordinates(subspace: Subspace, max_dimensions: int) -> Array:
    """Return each slice's coordinates on the leading singular vectors of a mode, as real rows.

    The vectors are scaled by σ / σ₁, so distances between rows are proportional to those between
    the projected slices. A complex coordinate gives two real columns.
    """
    eigenvalues = subspace.eigenvalues[:max_dimensions]
    points = subspace.get_basis(len(eigenvalues)) * np.sqrt(eigenvalues / (eigenvalues[0] or 1))
    return np.ascontiguousarray(points).view(np.float64)


def _require_centroid_memory(data: ValidatedData, entry_count: int) -> None:
    """Raise an error if dense centroids with `entry_count` entries in all take too much memory."""
    byte_count = entry_count * data.problem.dtype.itemsize
    if data.problem.tensor.has_implicit_zeros and byte_count > MAX_SPARSE_CENTROID_BYTES:
        raise InputError(
            f"Centroids are dense, and those of this sparse X would take {byte_count / 1e9:.3g} "
            f"GB, above the limit of {MAX_SPARSE_CENTROID_BYTES / 1e9:.3g} GB. Cluster the scores "
            "of a cp or tucker fit instead."
        )
    checks.require_memory("Storing the centroids", 3 * byte_count, "Reduce n_clusters.")


def _require_distinguishable_slices(data: ValidatedData, mode: int, subspace: Subspace) -> None:
    """Raise an `InputError` if the slices along `mode` differ, but too little beside their mean.

    Distances are computed from inner products, where rounding hides such differences. Identical
    slices are accepted. `subspace` is the leading subspace of `mode` in the complete `data`.
    """
    tensor = data.tensor
    rounding_threshold = EIGENVALUE_RTOL * tensor.squared_norm
    if subspace.compute_tail_sum(1) > rounding_threshold:
        return
    slice_count = tensor.shape[mode]
    constant_basis = {mode: np.full((slice_count, 1), slice_count**-0.5)}
    centered_squared_norm = tensor.compute_tucker_squared_error(
        tensor.project_modes(constant_basis).to_array(), constant_basis
    )
    if data.exact_fit_threshold < centered_squared_norm < rounding_threshold:
        raise InputError(
            f"The slices of X differ by only {data.to_relative_error(centered_squared_norm):.1g} "
            f"of their norm, and clustering needs at least {EIGENVALUE_RTOL**0.5:.1g}. "
            "Subtract their mean first."
        )


def _select_default_ranks(
    subspaces: Mapping[int, Subspace], mode: int, n_clusters: int
) -> dict[int, int]:
    """Return, for each mode except `mode`, the lowest rank whose truncation error is in budget.

    The budget is `TRUNCATION_ERROR_FRACTION` of the squared error that any `n_clusters` clusters
    must leave, divided equally among those modes. No rank exceeds the size of its subspace.
    """
    min_squared_error = subspaces[mode].compute_tail_sum(n_clusters)
    error_budget = TRUNCATION_ERROR_FRACTION * min_squared_error / (len(subspaces) - 1)
    ranks = {}
    for n, subspace in subspaces.items():
        if n != mode:
            max_rank = len(subspace.eigenvalues)
            sufficient_ranks = (
                rank
                for rank in range(1, max_rank)
                if subspace.compute_tail_sum(rank) <= error_budget
            )
            ranks[n] = next(sufficient_ranks, max_rank)
    return ranks


def _rank_clusters_by_first_occurrence(labels: Array) -> Array:
    """Return a new label for each cluster, of shape (K,), in order of first occurrence."""
    _, first_indices = np.unique(labels, return_index=True)
    return np.argsort(np.argsort(first_indices))


def _run_kmeans(points: Array, n_clusters: int, n_init: int, rng: np.random.Generator) -> Array:
    """Return scikit-learn's K-means labels for the rows of `points`, with no cluster empty."""
    # scikit-learn takes longer to import than most fits take, so it is imported on first use.
    from sklearn.cluster import KMeans  # noqa: PLC0415
    from sklearn.exceptions import ConvergenceWarning as KMeansWarning  # noqa: PLC0415

    kmeans = KMeans(n_clusters, n_init=n_init, random_state=int(rng.integers(2**31)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", KMeansWarning)  # Duplicate slices leave clusters empty.
        labels = kmeans.fit_predict(points)
    return reassign_empty_clusters(labels.astype(int), np.zeros(len(labels)), n_clusters)


def _build_clustering(
    data: ValidatedData,
    solver: LloydSolver,
    history: list[float],
    lower_bound: float | None,
    centroid_ranks: Mapping[int, int] | None,
    embedding: SpectralEmbedding | None,
) -> Clustering:
    """Convert the solver's final state to a `Clustering`, in the user's units and shape.

    Args:
        data: The clustered data.
        solver: The finished solver. Its clusters are renumbered in order of first occurrence.
        history: The squared error after each iteration. The last entry may be overwritten.
        lower_bound: A lower bound on that error, or None if values are missing.
        centroid_ranks: The rank of each truncated mode, or None for rank-one centroids.
        embedding: The embedding that gave the labels, if `on="factor"`.
    """
    problem = data.problem
    layout = data.layout
    mode = solver.centroids.mode
    new_labels = _rank_clusters_by_first_occurrence(solver.labels)
    labels = new_labels[solver.labels]
    centroids = solver.centroids.to_array().take(np.argsort(new_labels), mode)
    centroids = data.unscale_values(centroids)
    centroids = centroids.astype(data.dtype)
    if history[-1] < CANCELLATION_THRESHOLD * problem.squared_norm:
        indicator = np.eye(len(new_labels))[labels]
        history[-1] = problem.compute_tucker_loss(
            centroids.astype(problem.dtype) / data.data_scale, {mode: indicator}
        )

    for n in set(layout.unobserved) - {mode}:
        centroids = layout.insert_unobserved(n, centroids, np.nan, axis=n)
        if embedding is not None:
            embedding = embedding._replace(
                directions=layout.insert_unobserved(n, embedding.directions, axis=n),
                mean=layout.insert_unobserved(n, embedding.mean, axis=n),
            )
    ranks = None
    if centroid_ranks is not None:
        ranks = tuple(
            centroid_ranks.get(n, size) for n, size in enumerate(problem.shape) if n != mode
        )
    relative_lower_bound = None
    if lower_bound is not None:
        relative_lower_bound = to_relative_lower_bound(data, lower_bound)
    relative_errors = data.to_relative_error(history)
    return Clustering(
        layout=layout,
        mode=mode,
        host_labels=layout.insert_unobserved(mode, labels, -1),
        host_centroids=centroids,
        ranks=ranks,
        relative_error=float(relative_errors[-1]),
        relative_lower_bound=relative_lower_bound,
        norm=data.norm,
        history=relative_errors,
        space=embedding,
    )
