"""The lack of fit that a residual shows, as a variance along the model's components.

A fit absorbs any error that lies along its components, so the residual cannot show that error.
Where the residual has structure beyond noise, the absorbed part is taken to be as large.
"""

from collections.abc import Sequence

import numpy as np
import scipy

from polyad.accuracy.score_noise import MIN_VARIANCE
from polyad.algebra import Array

# Noise, even if smooth, seldom has a first singular value above this multiple of its third.
MAX_NOISE_SINGULAR_VALUE_RATIO = 2


def estimate_misfit_variances(
    residual: Array, is_observed: Array, residual_dofs: Array, loadings_t: Sequence[Array]
) -> Array:
    """Return the (R, I) variances of each sample's lack of fit along each component.

    Each channel is standardized first, so that a noisy one is not taken for structure. The result
    is scaled back by the variance of the channels that the component occupies.

    Args:
        residual: The weighted residual, with the I samples in mode 0, and 0 where it is missing.
        is_observed: False at the missing entries.
        residual_dofs: (I,): the residual degrees of freedom of each sample.
        loadings_t: The transposed unit-norm factors of the other modes.
    """
    component_scales = np.ones(len(loadings_t[0]))
    for mode, loading_t in enumerate(loadings_t, start=1):
        axes = tuple(axis for axis in range(residual.ndim) if axis != mode)
        variances = (residual**2).sum(axes, keepdims=True) / is_observed.sum(axes, keepdims=True)
        residual = residual / np.sqrt(variances + MIN_VARIANCE)
        component_scales *= loading_t**2 @ variances.ravel()
    axes = tuple(range(1, residual.ndim))
    noise_variances = (residual**2).sum(axes) / np.maximum(residual_dofs, 1)
    misfit_variances = np.maximum(
        _estimate_shared_misfit(residual, noise_variances * is_observed.sum(axes)),
        _estimate_sample_misfit(residual, noise_variances),
    )
    return np.outer(component_scales, misfit_variances)


def _estimate_shared_misfit(residual: Array, noise_squared_norms: Array) -> Array:
    """Return the (I,) variances of the samples' residuals along the directions that they share.

    I independent rows of norm 1, whose covariance has the largest eigenvalue λ, have a spectral
    norm of at most about 1 + √(Iλ) (Chevet's inequality). That is solved for λ at each singular
    value above the limit for white noise, whose λ is subtracted, and the results are summed.

    Args:
        residual: The residual, with the samples in mode 0.
        noise_squared_norms: (I,): each sample's squared error, corrected for degrees of freedom.
    """
    rows = residual.reshape(len(residual), -1)
    rows = rows / np.sqrt(noise_squared_norms + MIN_VARIANCE)[:, None]
    n_samples, n_entries = rows.shape
    excesses = np.maximum(scipy.linalg.svdvals(rows) - 1 - np.sqrt(n_samples / n_entries), 0)
    return np.asarray(excesses @ excesses / n_samples * noise_squared_norms)


def _estimate_sample_misfit(residual: Array, noise_variances: Array) -> Array:
    """Return the (I,) squared norms of a component that each sample's residual has beyond noise.

    That is the excess of its first singular value, unfolded along its longest mode, over what
    white noise of `noise_variances` gives, and over what its third singular value suggests.
    """
    longest_mode = 1 + int(np.argmax(residual.shape[1:]))
    matrices = np.moveaxis(residual, longest_mode, 1)
    matrices = matrices.reshape(*matrices.shape[:2], -1)
    singular_values = np.linalg.svd(matrices, compute_uv=False)
    noise_norms = np.maximum(
        np.sqrt(noise_variances) * np.sqrt(matrices.shape[1:]).sum(),
        MAX_NOISE_SINGULAR_VALUE_RATIO * singular_values[:, :3][:, -1],
    )
    return np.asarray(np.maximum(singular_values[:, 0] - noise_norms, 0) ** 2)
