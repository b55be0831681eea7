"""The test of which scores of new samples their observed entries leave undetermined."""

from dataclasses import dataclass

import numpy as np

from polyad.algebra import Array
from polyad.fitting.scoring import GramBatches, NewSamples

MAX_RELATIVE_SCORE_ERROR = 0.1
"""A score is determined if its error is at most this fraction: the limit of quantification."""

MAX_ERROR_INFLATION = 3.0
"""A score is also determined if its error is at most this multiple of a typical fitted sample's."""


@dataclass(frozen=True)
class FittedSamples:
    """The statistics of a fit's own samples, with which new samples are compared.

    Attributes:
        score_norms: The norm of each of the R columns of scores, in the user's units.
        count: The number of samples with an observed entry.
        parameter_count: The number of parameters of a component, apart from its scores.
        observed_fraction: The observed fraction of the entries, in the observed slices.
        mean_weight: The mean entry weight in the user's units, which is 0 for a missing entry.
        noise_std: The standard deviation of the noise in an entry of weight 1.
        ridge: The coefficient of the ridge penalty, in the user's units.
        has_comparable_weights: Whether the fit and the new samples both have entry weights. If not,
            only the ratios of a new sample's weights count.
    """

    score_norms: Array
    count: int
    parameter_count: float
    observed_fraction: float
    mean_weight: float
    noise_std: float
    ridge: float
    has_comparable_weights: bool


def find_undetermined_scores(
    samples: NewSamples,
    fitted: FittedSamples,
    complete_gram: Array,
    gram_batches: GramBatches,
    scores: Array,
    squared_errors: Array | None,
) -> Array:
    """Return True for each score that is imprecise because of missing entries or entry weights.

    That holds if its standard error or its bias exceeds both `MAX_RELATIVE_SCORE_ERROR` and
    `MAX_ERROR_INFLATION` times that of a typical fitted sample with the same noise. Errors
    are relative to the score, or to the RMS of the fitted scores if that is larger.

    Args:
        samples: The new samples.
        fitted: The statistics of the fitted samples.
        complete_gram: The (R, R) Gram matrix of the scores of a complete, unweighted sample.
        gram_batches: Those of `samples`, without a ridge.
        scores: The scores, of shape (n_samples, R) and in the problem's scale.
        squared_errors: Each sample's squared error, from which a larger noise than the fit's is
            estimated. None if outliers would dominate it.

    Returns:
        A Boolean array of the shape of `scores`. It is False for a component of weight zero.
    """
    data = samples.data
    problem = data.problem
    is_active = fitted.score_norms > np.finfo(float).eps * fitted.score_norms.max()
    active_indices = np.flatnonzero(is_active)
    is_undetermined = np.zeros(scores.shape, bool)
    if not is_active.any():
        return is_undetermined
    score_norms = fitted.score_norms[is_active]
    complete_gram = complete_gram[np.ix_(is_active, is_active)]

    ones_t = [np.ones((1, size), problem.dtype) for size in problem.shape]
    weight_sums = next(problem.iter_grams(ones_t, [samples.mode], 1)).real.ravel()
    weight_sums = np.broadcast_to(weight_sums, len(scores)).astype(float)
    observed_counts = problem.count_observed_per_slice(samples.mode)
    # These multipliers give a typical fitted sample the mean weight 1, and so `complete_gram`.
    multipliers = np.full(len(scores), data.weight_scale / fitted.mean_weight)
    if not fitted.has_comparable_weights:
        multipliers = observed_counts / np.where(weight_sums, weight_sums, 1)
        multipliers /= fitted.observed_fraction
    mean_weights = multipliers * weight_sums * len(scores) / problem.size

    fit_noise_std = fitted.noise_std / fitted.mean_weight**0.5
    noise_stds = np.full(len(scores), fit_noise_std / data.data_scale)
    if squared_errors is not None:
        residual_dofs = np.maximum(observed_counts - len(score_norms), 1)
        noise_stds = np.maximum(
            noise_stds, np.sqrt(abs(squared_errors) * multipliers / residual_dofs)
        )
    typical_scores = score_norms / fitted.count**0.5 / data.data_scale
    noise_ratios = noise_stds[:, None] / np.maximum(abs(scores[:, is_active]), typical_scores)

    # Noise in the fitted loadings adds to the Gram matrix, and shrinks scores as a ridge does.
    loading_noise = fitted.parameter_count * (fit_noise_std / score_norms) ** 2
    ridge_diagonal = fitted.ridge * complete_gram.diagonal().real
    eps = float(np.finfo(problem.dtype).eps)
    typical_variances, typical_biases = _compute_error_terms(
        complete_gram[None], ridge_diagonal / fitted.mean_weight, loading_noise, score_norms, eps
    )
    for batch, grams in gram_batches:
        variances, biases = _compute_error_terms(
            grams[:, active_indices[:, None], active_indices] * multipliers[batch, None, None],
            np.outer(multipliers[batch] / data.weight_scale, ridge_diagonal),
            np.outer(mean_weights[batch], loading_noise),
            score_norms,
            eps,
        )
        is_noisy = _exceeds_error_limit(
            noise_ratios[batch] * variances**0.5, noise_ratios[batch] * typical_variances**0.5
        )
        is_undetermined[batch, is_active] = is_noisy | _exceeds_error_limit(biases, typical_biases)
    return is_undetermined


def _exceeds_error_limit(errors: Array, typical_errors: Array) -> Array:
    """Return True where relative `errors` are large, both in themselves and beside typical ones."""
    return errors > np.maximum(MAX_RELATIVE_SCORE_ERROR, MAX_ERROR_INFLATION * typical_errors)


def _compute_error_terms(
    grams: Array, ridges: Array, loading_noise: Array, score_norms: Array, eps: float
) -> tuple[Array, Array]:
    """Return the variance of each score per unit noise variance, and its relative bias.

    They are the diagonal of Γ⁻¹, and the RMS of (Γ + P)⁻¹(P + N)·s for uncorrelated typical scores
    s. Both have shape (n, R). In a direction where Γ is singular, the relative bias is 1.

    Args:
        grams: The Gram matrices Γ, of shape (n, R, R).
        ridges: The diagonal of the ridge penalty P, which broadcasts to (n, R).
        loading_noise: The diagonal of the part N of Γ that is noise, which broadcasts to (n, R).
        score_norms: The relative sizes of the typical scores, of shape (R,).
        eps: The relative roundoff in Γ.
    """
    identity = np.eye(len(score_norms))
    shifts = 100 * eps * np.trace(grams, axis1=1, axis2=2).real[:, None] + 1e-100
    inverses = np.linalg.inv(grams + shifts[..., None] * identity)
    variances = abs(inverses.diagonal(axis1=1, axis2=2))
    if ridges.any():
        inverses = np.linalg.inv(grams + (shifts + ridges)[..., None] * identity)
    sizes = score_norms / score_norms.max()
    bias_terms = inverses * ((shifts + ridges + loading_noise) * sizes)[:, None]
    return variances, np.linalg.norm(bias_terms, axis=2) / sizes
