"""The effect on White's variance of the scores of noise that is correlated within a sample.

White's estimator ignores the correlation, and the noise that the scores absorbed, which is most of
it if the noise is smooth. Both are measured by simulating noise with the residual's covariance.
"""

from collections.abc import Mapping
from functools import reduce
from math import ceil, prod
from typing import NamedTuple

import numpy as np
import scipy

from polyad.accuracy.fisher_information import INFORMATION_RIDGE, invert_slice_blocks
from polyad.algebra import Array, compute_mode_product, orthonormalize_columns, unfold_tensor
from polyad.problems.base import DataProblem
from polyad.problems.cells import Cells
from polyad.solvers.cp import Terms

SIMULATED_SAMPLE_COUNT = 1024
"""The number of simulated samples, which gives a standard error to about 2%."""

MAX_ENTRY_COUNT = 2**18
MIN_SAMPLE_COUNT = 16
"""The covariance is estimated from a subset of the samples: the larger of these two sizes."""

KRIGING_NUGGETS = np.geomspace(1, 0.01, 25)
"""The white-noise variance in each iteration of the imputation, relative to the mean variance."""


class NoiseCorrection(NamedTuple):
    """Corrections to White's variance of each component's scores.

    Attributes:
        variance_inflation: (R,): the factor, at least 1, by which it is too low.
        dof: (R,): the degrees of freedom of the Student's t whose 95% quantile is that of an error
            divided by its standard error. One sample of smooth noise has few.
        quantile_scale: (R,): that quantile over the normal one, if it is lower, and otherwise 1. It
            is lower in very smooth noise, where the standard error varies with the error.
    """

    variance_inflation: Array
    dof: Array
    quantile_scale: Array


def estimate_noise_correction(
    problem: DataProblem, terms: Terms, mode: int, group_count: int
) -> NoiseCorrection:
    """Return the corrections for a noise covariance that is a Kronecker product over the modes.

    Each sample may have its own noise level. Data that is not a dense array gets no correction.
    `group_count` is the number of independent groups among the samples, which lie along `mode`.
    """
    rank = len(terms.weights)
    no_correction = NoiseCorrection(np.ones(rank), np.full(rank, np.inf), np.ones(rank))
    cells = Cells.of(problem)
    if cells is None or cells.entries:
        return no_correction
    sample_indices = np.flatnonzero(problem.count_observed_per_slice(mode) > rank)
    max_sample_count = max(MAX_ENTRY_COUNT * problem.shape[mode] // problem.size, MIN_SAMPLE_COUNT)
    sample_indices = sample_indices[:: ceil(len(sample_indices) / max_sample_count) or 1]

    # From here on the samples are axis 0.
    factors_t = terms.to_weighted_factors()
    factors_t[mode] = factors_t[mode][:, sample_indices]
    errors = cells.values.take(sample_indices, mode) - cells.evaluate_cp_model(factors_t)
    weights = np.moveaxis(np.broadcast_to(cells.weights, problem.shape), mode, 0)[sample_indices]
    root_weights = np.sqrt(weights / problem.mean_weight)
    residual = root_weights * np.moveaxis(errors, mode, 0)
    if not residual.any():
        return no_correction
    residual = residual / abs(residual).max()
    loadings = dict(enumerate((f.T for n, f in enumerate(terms.factors_t) if n != mode), start=1))
    if not weights.all():
        residual = _impute_residual(residual, weights > 0)
    roots = {n: _estimate_covariance_root(residual, loadings, n) for n in loadings}
    correction = _simulate_correction(
        reduce(scipy.linalg.khatri_rao, loadings.values()), root_weights, roots
    )
    # Near their span, the loadings absorbed the noise of one group. That lowers the estimate of
    # each mode's covariance, and White's estimate too.
    absorption = (group_count / (group_count - 1)) ** problem.ndim
    return correction._replace(
        variance_inflation=1 + (correction.variance_inflation - 1) * absorption
    )


def _compute_spectrum(tensor: Array, mode: int) -> tuple[Array, Array]:
    """Return the left singular vectors of an unfolding, and its singular values at unit norm."""
    unfolding = unfold_tensor(tensor, mode)
    if len(unfolding) < unfolding.shape[1]:
        eigenvalues, vectors = np.linalg.eigh(unfolding @ unfolding.conj().T)
        singular_values = np.sqrt(abs(eigenvalues))
    else:
        vectors, singular_values, _ = np.linalg.svd(unfolding, full_matrices=False)
    return vectors, singular_values / (np.linalg.norm(singular_values) or 1)


def _filter_modes(tensor: Array, bases: Mapping[int, Array], gains: Array) -> Array:
    """Return `tensor` with its coefficients in the orthonormal `bases` multiplied by `gains`."""
    for mode, basis in bases.items():
        tensor = compute_mode_product(tensor, basis.conj().T, mode)
    tensor = tensor * gains
    for mode, basis in bases.items():
        tensor = compute_mode_product(tensor, basis, mode)
    return tensor


def _impute_residual(residual: Array, is_observed: Array) -> Array:
    """Fill the missing entries by kriging, since zeros would make smooth noise look white.

    Each iteration estimates the covariance, and applies its Wiener filter to the filled residual.
    """
    for nugget in KRIGING_NUGGETS:
        spectra = {n: _compute_spectrum(residual, n) for n in range(1, residual.ndim)}
        variances = reduce(np.multiply.outer, [values**2 for _, values in spectra.values()])
        gains = variances / (variances + nugget / variances.size)
        bases = {n: basis for n, (basis, _) in spectra.items()}
        residual = np.where(is_observed, residual, _filter_modes(residual, bases, gains))
    return residual


def _estimate_covariance_root(
    residual: Array, loadings: Mapping[int, Array], mode: int
) -> tuple[Array, Array]:
    """Return the eigenvectors of the noise covariance of `mode`, and its root eigenvalues.

    The scores absorbed the noise that lies along the components. The part of the residual that is
    orthogonal to another mode's loadings is free of that bias.
    """
    other_mode = max(loadings.keys() - {mode}, key=residual.shape.__getitem__, default=None)
    if other_mode is not None and residual.shape[other_mode] > loadings[mode].shape[1]:
        basis = orthonormalize_columns(loadings[other_mode])
        residual = residual - _filter_modes(residual, {other_mode: basis}, np.ones(1))
    return _compute_spectrum(residual, mode)


def _simulate_correction(
    design: Array, root_weights: Array, roots: Mapping[int, tuple[Array, Array]]
) -> NoiseCorrection:
    """Compare the errors of the scores with White's estimate of them, in simulated samples.

    The ratio is divided by that for white noise from the same random numbers, which removes most of
    the Monte Carlo error, and the loss of degrees of freedom that is corrected elsewhere.

    Args:
        design: (J, R): the Khatri–Rao product of the loadings.
        root_weights: The square roots of the entry weights of I samples, each of J entries.
        roots: The result of `_estimate_covariance_root` for each mode but the first.
    """
    rng = np.random.default_rng(0)
    bases = {n: basis for n, (basis, _) in roots.items()}
    gains = reduce(np.multiply.outer, [values for _, values in roots.values()])
    sample_count, *sample_shape = root_weights.shape
    batch_count = min(sample_count, MIN_SAMPLE_COUNT)
    shape = (SIMULATED_SAMPLE_COUNT // batch_count, *sample_shape)
    errors, estimates = [], []
    for index in np.linspace(0, sample_count - 1, batch_count).astype(int):
        weighted_design = root_weights[index].reshape(-1, 1) * design
        gram = weighted_design.conj().T @ weighted_design
        dual = (weighted_design @ invert_slice_blocks(gram, INFORMATION_RIDGE)).conj()
        dual_norms = np.linalg.norm(dual, axis=0) + 1e-145  # Gives each sample the same weight.
        white_noise = rng.standard_normal(shape)
        if design.dtype.kind == "c":
            white_noise = white_noise + 1j * rng.standard_normal(shape)
        noise = np.array([_filter_modes(white_noise, bases, gains), white_noise])
        noise = noise.reshape(2, -1, prod(sample_shape))
        score_errors = noise @ dual
        residual = noise - score_errors @ weighted_design.T
        errors.append(score_errors / dual_norms)
        estimates.append(abs(residual) ** 2 @ abs(dual / dual_norms) ** 2 + 1e-145)

    # Both have shape (2, simulated samples, R): correlated noise first, and then white noise.
    all_errors, all_estimates = np.hstack(errors), np.hstack(estimates)
    ratios = (abs(all_errors) ** 2).sum(axis=1) / all_estimates.sum(axis=1) + 1e-145
    part_count = 2 if design.dtype.kind == "c" else 1
    variances = all_estimates[0] * ratios.max(axis=0) / part_count
    quantiles = np.quantile(abs(all_errors[0].real) / np.sqrt(variances), 0.95, axis=0)
    dof_grid = np.geomspace(1e4, 1, 100)
    return NoiseCorrection(
        variance_inflation=np.maximum(ratios[0] / ratios[1], 1),
        dof=np.interp(quantiles, scipy.special.stdtrit(dof_grid, 0.975), dof_grid),
        quantile_scale=np.minimum(quantiles / scipy.special.ndtri(0.975), 1),
    )
