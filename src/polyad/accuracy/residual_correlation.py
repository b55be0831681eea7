"""How correlation and unequal variance in a CP fit's residual inflate the errors of its factors.

The noise covariance is modeled as a Kronecker product of one matrix Σ for each mode, of mean
variance 1. An inflation is a sandwich variance under it, over the variance under white noise.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from polyad.accuracy.debiasing import compute_squared_distances
from polyad.accuracy.fisher_information import INFORMATION_RIDGE, invert_slice_blocks
from polyad.algebra import (
    EPS,
    Array,
    compute_gram,
    compute_hadamard_gram,
    compute_squared_norm,
    draw_gaussian,
    normalize_rows,
    orthonormalize_columns,
)
from polyad.fitting.residual import MAX_WHITE_NOISE_RATIO, find_residual_terms
from polyad.models.common import compute_phases
from polyad.problems.base import DataProblem
from polyad.problems.cells import Cells
from polyad.solvers.cp import Terms

# The residual is contracted with this many batches of random vectors. Batching limits memory.
N_PROBE_BATCHES = 4
PROBE_BATCH_SIZE = 32


class NoiseInflation(NamedTuple):
    """The inflations of a CP fit of order d and rank R. All are at least 1.

    Attributes:
        by_column: (d, R): that of each column's error, given the other modes' factors.
        by_pair: (d, R, R): the variance of each Σ along the difference of two columns. If that
            difference is noise, it has about I / `by_pair` independent values, in a mode of size I.
    """

    by_column: Array
    by_pair: Array

    def select_components(self, mask: Array) -> "NoiseInflation":
        """Return the inflations of the components at which the (R,) `mask` is True."""
        return NoiseInflation(self.by_column[:, mask], self.by_pair[:, mask][:, :, mask])


def estimate_noise_inflation(problem: DataProblem, terms: Terms) -> NoiseInflation:
    """Estimate the inflations from the residual of `terms`, which has non-zero weights.

    `by_column` is the diagonal of H⁻¹CH⁻¹ over that of H⁻¹. H is the entrywise product of the other
    modes' Gram matrices AᴴA, and C is that of their AᴴΣA. The cost is that of `N_PROBE_BATCHES` ALS
    sweeps at rank `PROBE_BATCH_SIZE`, for any kind of data.
    """
    rank = len(terms.weights)
    if np.result_type(problem.dtype, *terms.factors_t) != problem.dtype:
        # Real data cannot be contracted with complex vectors, so it is converted if it can be.
        cells = Cells.of(problem)
        if cells is None:
            return NoiseInflation(
                np.ones((problem.ndim, rank)), np.ones((problem.ndim, rank, rank))
            )
        problem = cells.problem(cells.values.astype(complex), cells.weights)
    modes = range(problem.ndim)
    ones = [np.ones((1, size)) for size in problem.shape]
    # White noise gives a slice of the weighted residual a variance proportional to its weight.
    slice_scales = [np.sqrt(problem.compute_weight_mttkrp(ones, mode).real) for mode in modes]
    factorizations = [
        np.linalg.qr(normalize_rows(factor_t * scales)[0].T)
        for factor_t, scales in zip(terms.factors_t, slice_scales, strict=True)
    ]
    covariances = _estimate_covariances(
        problem, terms, [qr.Q for qr in factorizations], slice_scales
    )

    probed_sizes = [size - rank if size > rank else size for size in problem.shape]
    grams = []
    colored_grams = []
    max_variances = np.ones(problem.ndim)
    for mode, (_, triangle) in enumerate(factorizations):
        variances, directions = np.linalg.eigh(covariances[mode])
        n_fibers = prod(probed_sizes) / probed_sizes[mode]
        if not _exceeds_white_noise(variances, n_fibers):
            variances = np.ones_like(variances)
        variances = np.maximum(variances, 1)
        coordinates_t = triangle.T @ directions.conj()
        grams.append(compute_gram(coordinates_t))
        colored_grams.append(compute_gram(coordinates_t * np.sqrt(variances)))
        max_variances[mode] = variances[-1]

    by_column = np.ones((problem.ndim, rank))
    for mode in modes:
        inverse = invert_slice_blocks(compute_hadamard_gram(grams, mode), INFORMATION_RIDGE)
        sandwich = inverse @ compute_hadamard_gram(colored_grams, mode) @ inverse
        ratios = sandwich.diagonal().real / inverse.diagonal().real
        # Only rounding error in a nearly singular H can exceed the upper limit.
        by_column[mode] = np.clip(ratios, 1, np.delete(max_variances, mode).prod())
    if problem.tensor.is_matrix:
        by_column = np.maximum(by_column, _estimate_matrix_inflation(problem, terms))
    by_pair = np.ones((problem.ndim, rank, rank))
    for mode, (gram, colored_gram) in enumerate(zip(grams, colored_grams, strict=True)):
        phases = compute_phases(gram)
        distances = np.maximum(compute_squared_distances(gram, phases), EPS)
        ratios = compute_squared_distances(colored_gram, phases) / distances
        by_pair[mode] = np.clip(ratios, 1, max_variances[mode])
    return NoiseInflation(by_column, by_pair)


def _estimate_covariances(
    problem: DataProblem, terms: Terms, bases: Sequence[Array], slice_scales: Sequence[Array]
) -> list[Array]:
    """Return QᴴΣQ for each mode's matrix Q in `bases`, of shape (Iₙ, Kₙ).

    Σ is sampled by contracting the weighted residual with random vectors in all other modes, and
    dividing by `slice_scales`. The fit has absorbed the noise along its own factors, so
    the vectors are orthogonal to those, in every mode that is longer than the rank.
    """
    rng = np.random.default_rng(0)
    residual = problem.compute_residual(terms.to_weighted_factors())
    spans = {
        mode: orthonormalize_columns(factor_t.T)
        for mode, factor_t in enumerate(terms.factors_t)
        if factor_t.shape[1] > len(factor_t)
    }
    covariances = [np.zeros((basis.shape[1],) * 2, problem.dtype) for basis in bases]
    total_variances = np.zeros(problem.ndim)
    for _ in range(N_PROBE_BATCHES):
        probes = [
            draw_gaussian(rng, (PROBE_BATCH_SIZE, size), problem.dtype) for size in problem.shape
        ]
        for mode, span in spans.items():
            probes[mode] = probes[mode] - probes[mode] @ span.conj() @ span.T
        for mode, mttkrp in residual.iter_mttkrps(probes):
            fibers = mttkrp / np.where(slice_scales[mode] > 0, slice_scales[mode], 1)
            coordinates = fibers @ bases[mode].conj()
            covariances[mode] += coordinates.T @ coordinates.conj()
            total_variances[mode] += compute_squared_norm(fibers)
    return [
        covariance * size / (total or 1)
        for covariance, size, total in zip(covariances, problem.shape, total_variances, strict=True)
    ]


def _exceeds_white_noise(variances: Array, n_fibers: float) -> bool:
    """Return True if white noise in `n_fibers` fibers is unlikely to give these sample eigenvalues.

    The limit is the Davidson–Szarek bound on the norm of a Gaussian matrix.
    """
    sampling_error = (1 / n_fibers + 1 / (N_PROBE_BATCHES * PROBE_BATCH_SIZE)) ** 0.5
    return bool(variances.max() > (1 + (len(variances) ** 0.5 + 2) * sampling_error) ** 2)


def _estimate_matrix_inflation(problem: DataProblem, terms: Terms) -> float:
    """Return the residual's squared spectral norm over that of white noise, or 1 if it is white.

    The fit of a matrix absorbs all noise along its factors, so the residual cannot show Σ there.
    """
    factors_t = terms.to_weighted_factors()
    residual = problem.compute_residual(factors_t)
    _, decreases = find_residual_terms(problem, residual, 4, {}, np.random.default_rng(0))
    squared_error = problem.compute_loss(factors_t)
    white_decrease = problem.estimate_noise_decrease(len(terms.weights), squared_error)
    ratio = float(decreases[0] / (white_decrease or 1))
    return ratio if ratio > MAX_WHITE_NOISE_RATIO else 1.0
