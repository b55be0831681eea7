"""Detection of technical replicates: samples whose residuals are near copies."""

from collections.abc import Iterator

import numpy as np
import scipy

from polyad.algebra import Array
from polyad.problems.base import DataProblem
from polyad.problems.parafac2 import Parafac2Problem
from polyad.solvers.cp import Terms
from polyad.validation.groups import SampleGroups

SKETCH_WIDTH = 256
"""The number of random projections of a residual. They give a correlation to about ±1/16."""

SKETCH_BATCH_WIDTH = 16
"""The number of projections per pass over the data, which limits the memory of an MTTKRP."""

MAX_COPY_DISTANCE = 0.5
"""The largest squared distance between near copies, as a fraction of the median over all pairs."""

SIGNIFICANCE_LEVEL = 0.001
"""The nominal probability that any two independent samples are grouped."""

REPLICATED_DESIGN_LEVEL = 0.05
"""The nominal probability per sample that applies instead if most samples have a copy at it."""

MAX_BLOCK_SIZE = 1024
"""The most samples of which all pairs are compared, so that the cost is linear in their number."""

MIN_RELATIVE_LOSS = 1e-12
"""The loss, as a fraction of ‖X‖², below which a residual may be only the solver's error."""


def detect_groups(problem: DataProblem, terms: Terms, mode: int) -> SampleGroups:
    """Group the slices of `mode` whose residuals from the CP model `terms` are near copies.

    Each residual is contracted with random rank-one tensors, which works for any storage of X.
    """
    factors_t = terms.to_weighted_factors()
    if problem.compute_loss(factors_t) <= MIN_RELATIVE_LOSS * problem.squared_norm:
        return SampleGroups(np.arange(problem.shape[mode]))
    residual = problem.compute_residual(factors_t)
    rng = np.random.default_rng(0)  # The groups depend on the data, and not on the caller's seed.
    sketches_t = []
    # Samples with few entries need fewer projections, which keeps the memory linear in the data.
    width = min(SKETCH_WIDTH, 4 * problem.n_observed // problem.shape[mode])
    for _ in range(0, width, SKETCH_BATCH_WIDTH):
        signs_t = [
            rng.choice([-1, 1], (SKETCH_BATCH_WIDTH, size)).astype(problem.dtype)
            for size in problem.shape
        ]
        ((_, sketch_t),) = residual.iter_mttkrps(signs_t, [mode])
        sketches_t.append(np.array(sketch_t))
    return cluster_near_copies(np.vstack(sketches_t).T)


def detect_parafac2_groups(problem: Parafac2Problem, terms: Terms) -> SampleGroups:
    """Group PARAFAC2's slices as `detect_groups` does, with their first rows aligned."""
    tensor = problem.tensor
    residual = problem.compute_residual(terms.to_weighted_factors()).to_array()
    if np.vdot(residual, residual) <= MIN_RELATIVE_LOSS * problem.squared_norm:
        return SampleGroups(np.arange(len(tensor.heights)))
    rng = np.random.default_rng(0)
    row_signs = rng.choice([-1.0, 1.0], (tensor.heights.max(), SKETCH_WIDTH))
    column_signs = rng.choice([-1.0, 1.0], (residual.shape[1], SKETCH_WIDTH))
    sketches = [
        ((rows @ column_signs) * row_signs[: len(rows)]).sum(axis=0)
        for rows in np.split(residual, tensor.row_offsets[1:-1])
    ]
    return cluster_near_copies(np.array(sketches))


def cluster_near_copies(sketches: Array) -> SampleGroups:
    """Group the rows of `sketches`, of shape (I, K), that are near copies."""
    labels = np.zeros(len(sketches), int)
    for sample_indices in _iter_blocks(sketches, np.arange(len(sketches)), depth=0):
        labels[sample_indices] = labels.max() + 1 + _cluster_block(sketches[sample_indices])
    return SampleGroups.from_labels(labels, is_detected=True)


def _iter_blocks(sketches: Array, sample_indices: Array, depth: int) -> Iterator[Array]:
    """Yield the leaves of a random projection tree, in which near copies mostly share a leaf."""
    if len(sample_indices) <= MAX_BLOCK_SIZE:
        yield sample_indices
        return
    sorted_indices = sample_indices[np.argsort(sketches[sample_indices, depth].real)]
    for half in np.array_split(sorted_indices, 2):
        yield from _iter_blocks(sketches, half, depth + 1)


def _cluster_block(sketches: Array) -> Array:
    """Return a label for each row of `sketches`, by average linkage.

    Near copies a and b pass two tests. Their squared distance ‖a − b‖² / (‖a‖² + ‖b‖²) is small,
    and their cosine is an outlier among all pairs, on Fisher's z scale. The second test rejects the
    chance matches of residuals with few degrees of freedom, such as smooth noise.
    """
    sample_count = len(sketches)
    if sample_count < 4:  # Too few pairs to estimate their distribution.
        return np.arange(sample_count)
    gram = (sketches @ sketches.conj().T).real
    norms = gram.diagonal() ** 0.5 + 1e-145
    first, second = np.triu_indices(sample_count, 1)
    distances = 1 - 2 * gram[first, second] / (norms[first] ** 2 + norms[second] ** 2)
    cosines = np.clip(gram[first, second] / (norms[first] * norms[second]), -1 + 1e-12, 1 - 1e-12)

    # The scale comes from the lower tail, which contains no copies.
    lower_z, median_z = np.quantile(np.arctanh(cosines), [scipy.special.ndtr(-2), 0.5])
    pair_count = len(cosines)
    max_distance = max(MAX_COPY_DISTANCE * min(np.median(distances), 1), 1e-15)

    def compute_dissimilarities(pair_level: float) -> Array:
        """Return a value for each pair, which is at most 1 if it passes both tests."""
        critical_value = -scipy.special.stdtrit(pair_count, pair_level)
        min_cosine = min(np.tanh(median_z + critical_value * (median_z - lower_z) / 2), 1 - 1e-12)
        return np.asarray(np.maximum(distances / max_distance, (1 - cosines) / (1 - min_cosine)))

    dissimilarities = compute_dissimilarities(REPLICATED_DESIGN_LEVEL / sample_count)
    is_copy = dissimilarities <= 1
    if len(np.union1d(first[is_copy], second[is_copy])) <= sample_count / 2:
        dissimilarities = compute_dissimilarities(SIGNIFICANCE_LEVEL / pair_count)
    if dissimilarities.min() > 1:
        return np.arange(sample_count)
    linkage = scipy.cluster.hierarchy.linkage(dissimilarities, "average")
    return np.asarray(scipy.cluster.hierarchy.fcluster(linkage, 1, "distance"))
