"""Families of PARAFAC2 problems with known scores and loadings."""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.signal import lfilter


class Parafac2Problem(NamedTuple):
    slices: list[np.ndarray]
    scores: np.ndarray
    loadings: np.ndarray

    @property
    def rank(self):
        return self.loadings.shape[1]


def add_noise(slices, snr, rng, autocorrelation=0.0):
    """Add noise at `snr` dB, which is AR(1) along the rows with this `autocorrelation`."""
    noise_std = np.sqrt(np.mean(np.vstack(slices) ** 2) / 10 ** (snr / 10))
    innovation_std = noise_std * (1 - autocorrelation**2) ** 0.5
    return [
        matrix
        + lfilter([innovation_std], [1, -autocorrelation], rng.standard_normal(matrix.shape), 0)
        for matrix in slices
    ]


def draw_random_profiles(
    seed,
    shape=(30, 50, 30),
    rank=3,
    snr=20,
    congruence=0.4,
    min_score=0.1,
    height_variation=0,
    missing_fraction=0,
):
    """Return a problem whose random profiles satisfy the PARAFAC2 constraint exactly."""
    rng, (slice_count, height, width) = np.random.default_rng(seed), shape
    scores = rng.uniform(min_score, 1.1, (slice_count, rank))
    loadings = rng.random((width, rank)) ** 2
    loadings /= np.linalg.norm(loadings, axis=0)
    mixing = np.linalg.cholesky(congruence + (1 - congruence) * np.eye(rank)).T
    heights = rng.integers(height - height_variation, height + height_variation + 1, slice_count)
    profiles = [np.linalg.qr(rng.standard_normal((size, rank)))[0] @ mixing for size in heights]
    signal = [(profile * row) @ loadings.T for profile, row in zip(profiles, scores, strict=True)]
    slices = add_noise(signal, snr, rng)
    for matrix in slices:
        matrix[rng.random(matrix.shape) < missing_fraction] = np.nan
    return Parafac2Problem(slices, scores, loadings)


def draw_shifting_peaks(
    seed,
    shape=(20, 100, 40),
    rank=3,
    snr=30,
    jitter=0.0,
    absent_fraction=0.0,
    autocorrelation=0.0,
    negative_fraction=0.0,
):
    """Return overlapping peaks with a common shift, plus individual shifts of `jitter` widths."""
    rng, (slice_count, height, width) = np.random.default_rng(seed), shape
    scores = rng.uniform(0.2, 1.2, (slice_count, rank))
    scores *= rng.random((slice_count, rank)) >= absent_fraction
    scores[: round(negative_fraction * slice_count), -1] *= -1
    loadings = rng.random((width, rank)) ** 3
    loadings /= np.linalg.norm(loadings, axis=0)
    time, signal = np.linspace(-6, 6 + 1.5 * rank, height)[:, None], []
    for row in scores:
        centres = 1.5 * np.arange(rank) + rng.uniform(-2, 2) + jitter * rng.standard_normal(rank)
        profiles = np.exp(-((time - centres) ** 2) / 2)
        signal.append((profiles / np.linalg.norm(profiles, axis=0) * row) @ loadings.T)
    return Parafac2Problem(add_noise(signal, snr, rng, autocorrelation), scores, loadings)


FAMILIES = {
    "random profiles": draw_random_profiles,
    "unequal heights": partial(draw_random_profiles, height_variation=30),
    "rank 5": partial(draw_random_profiles, rank=5),
    "collinear profiles": partial(draw_random_profiles, congruence=0.9, snr=30),
    "5 dB": partial(draw_random_profiles, snr=5),
    "6 slices": partial(draw_random_profiles, shape=(6, 50, 30)),
    "scores of both signs": partial(draw_random_profiles, min_score=-1.1),
    "20% missing": partial(draw_random_profiles, missing_fraction=0.2),
    "shifting peaks": draw_shifting_peaks,
    "peaks that shift apart": partial(draw_shifting_peaks, jitter=0.15),
    "peaks of both signs": partial(draw_shifting_peaks, negative_fraction=0.35),
    "absent compounds": partial(draw_shifting_peaks, absent_fraction=0.25),
}
