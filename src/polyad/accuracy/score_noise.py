"""The variance of each sample's scores due to its noise, conditional on the loadings."""

import numpy as np

from polyad.accuracy.fisher_information import INFORMATION_RIDGE, invert_slice_blocks
from polyad.algebra import (
    Array,
    compute_gram,
    compute_mode_product,
    compute_slice_squared_norms,
    orthonormalize_columns,
    unfold_tensor,
)
from polyad.problems.base import DataProblem
from polyad.problems.cells import Cells
from polyad.problems.grams import get_slice_grams
from polyad.solvers.cp import Terms

MIN_VARIANCE = 1e-290  # Added to a divisor, so that a zero residual does not give 0/0.


def estimate_score_variances(
    problem: DataProblem,
    terms: Terms,
    mode: int,
    min_noise_variance: float = 0.0,
    *,
    variance_inflation: Array | None = None,
) -> Array:
    """Return the (R, I) variances of the weighted factor of `mode`, given the other factors.

    For data that is stored entry by entry this is White's sandwich estimator, multiplied by
    `estimate_variance_inflation` if the data is dense. Otherwise each slice's noise is taken to be
    white, with the variance of its residual. Both are corrected for degrees of freedom.

    Args:
        problem: The least-squares problem that `terms` was fitted to.
        terms: The fitted model.
        mode: The mode of the I samples. A sample with at most R observed entries gets infinity.
        min_noise_variance: A floor on the noise variance of an entry of weight 1.
        variance_inflation: (R,) factors to use instead of `estimate_variance_inflation`.
    """
    factors_t = terms.factors_t
    weighted_factors_t = terms.to_weighted_factors()
    observed_counts = problem.count_observed_per_slice(mode)
    rank = len(factors_t[0])
    grams = _compute_slice_grams(problem, factors_t, mode)
    cells = Cells.of(problem)
    if cells is not None:
        residual = cells.weights * (cells.values - cells.evaluate_cp_model(weighted_factors_t))
        noise_grams = _compute_slice_grams(
            cells.problem(residual, abs(residual) ** 2), factors_t, mode
        )
        if variance_inflation is None and not cells.entries:
            variance_inflation = estimate_variance_inflation(residual, factors_t, mode)
    else:
        slice_variances = problem.compute_slice_losses(weighted_factors_t, mode) / observed_counts
        noise_grams = grams * slice_variances[:, None, None]
    if variance_inflation is None:
        variance_inflation = np.ones(rank)
    inverses = invert_slice_blocks(grams, INFORMATION_RIDGE * problem.mean_weight)
    variances = np.maximum(
        _compute_sandwich_variances(inverses, noise_grams) * variance_inflation,
        min_noise_variance * _compute_sandwich_variances(inverses, grams),
    ).T
    variances = variances * problem.n_observed / max(problem.count_residual_dof(rank), 1)
    return np.where(observed_counts > rank, variances, np.inf)


def _compute_slice_grams(problem: DataProblem, factors_t: list[Array], mode: int) -> Array:
    """Return the (R, R) matrices of the normal equations of the slices of `mode`, stacked."""
    return get_slice_grams(next(problem.iter_grams(factors_t, [mode], 1)))


def _compute_sandwich_variances(inverse_gram: Array, noise_gram: Array) -> Array:
    """Return the real diagonal of `inverse_gram` @ `noise_gram` @ `inverse_gram`.

    Both have shape (..., R, R), and the result has shape (..., R).
    """
    covariance = inverse_gram @ noise_gram @ inverse_gram
    return np.asarray(covariance.diagonal(axis1=-2, axis2=-1).real)


def estimate_variance_inflation(residual: Array, factors_t: list[Array], mode: int) -> Array:
    """Return the (R,) factors ≥ 1 by which noise correlation within a sample inflates variances.

    The noise covariance is modeled as a Kronecker product over the modes other than `mode`, and
    each of its factors is estimated from the residual of all samples. The result is the ratio of
    a score's sandwich variance under that covariance to the one under its diagonal.

    Args:
        residual: The dense weighted residual, with zeros at missing entries. Its scale is ignored.
        factors_t: The transposed unit-norm factors, of shapes (R, Iₙ).
        mode: The mode of the samples.
    """
    rank = len(factors_t[0])
    gram, correlated_gram, uncorrelated_gram = np.ones((3, rank, rank), residual.dtype)
    residual = residual / (np.linalg.norm(residual) or 1)
    loading_modes = set(range(residual.ndim)) - {mode}
    for n in loading_modes:
        # The fit absorbed the noise that lies along its components. The part of the residual that
        # is orthogonal to another mode's factor is free of that bias.
        noise = residual
        other_mode = max(loading_modes - {n}, key=residual.shape.__getitem__, default=None)
        if other_mode is not None and residual.shape[other_mode] > rank:
            basis = orthonormalize_columns(factors_t[other_mode].T)
            noise = residual - compute_mode_product(
                compute_mode_product(residual, basis.conj().T, other_mode), basis, other_mode
            )
        gram = gram * compute_gram(factors_t[n])
        projected_gram = compute_gram(
            unfold_tensor(compute_mode_product(noise, factors_t[n].conj(), n), n)
        )
        correlated_gram = correlated_gram * projected_gram.conj()
        slice_norms = compute_slice_squared_norms(noise, n) ** 0.5
        uncorrelated_gram = uncorrelated_gram * compute_gram(factors_t[n] * slice_norms)
    inverse_gram = invert_slice_blocks(gram, INFORMATION_RIDGE)
    correlated_variances = _compute_sandwich_variances(inverse_gram, correlated_gram)
    uncorrelated_variances = _compute_sandwich_variances(inverse_gram, uncorrelated_gram)
    return np.maximum(correlated_variances / (uncorrelated_variances + MIN_VARIANCE), 1)
