"""Synthetic PARAFAC2 data and error measures."""

import numpy as np


def make_parafac2_slices(seed=0, n_slices=12, rank=2, noise=0.0, min_score=0.2, missing=0.0):
    """Return PARAFAC2 slices of unequal height, and their true scores and loadings."""
    rng = np.random.default_rng(seed)
    scores = rng.uniform(min_score, 1.2, (n_slices, rank))
    loadings = rng.random((15, rank)) ** 2
    loadings /= np.linalg.norm(loadings, axis=0)
    gram_root = np.linalg.cholesky(0.4 + 0.6 * np.eye(rank)).T
    slices = []
    for row in scores:
        profiles = np.linalg.qr(rng.standard_normal((rng.integers(16, 24), rank)))[0] @ gram_root
        matrix = (profiles * row) @ loadings.T + noise * rng.standard_normal((len(profiles), 15))
        slices.append(np.where(rng.random(matrix.shape) < missing, np.nan, matrix))
    return slices, scores, loadings


def compute_slices_error(slices, models):
    """Return the relative Frobenius error of `models` over the observed entries of `slices`."""
    X = np.vstack(slices)
    return np.sqrt(np.nansum((X - np.vstack(models)) ** 2) / np.nansum(X**2))


def match_components(fit, loadings):
    """Return, for each component of `fit`, the index of the closest column of `loadings`."""
    return abs(fit.loadings.T @ loadings).argmax(axis=1)


def make_shifted_peaks(rng):
    """Return a (12, 40, 15) tensor of two Gaussian peaks that shift between slices."""
    times = np.arange(40)[:, None] - rng.uniform(14, 22, (12, 1, 1))
    profiles = np.exp(-(((times - [0, 6]) / 4) ** 2)) * rng.uniform(0.2, 1, (12, 1, 2))
    return profiles @ rng.random((2, 15)) + 0.002 * rng.standard_normal((12, 40, 15))
