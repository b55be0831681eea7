"""Synthetic tensors whose slices have known cluster labels."""

import numpy as np

import polyad
from tests.support import reference
from tests.support.generators import draw_normal


def make_clustered_tensor(shape, mode, field, seed=0):
    """Return a tensor and its labels: each slice is one of three rank-one centroids plus noise."""
    labels = np.arange(shape[mode]) % 3
    factors = [
        np.eye(3)[labels] if n == mode else draw_normal(n, (size, 3), field)
        for n, size in enumerate(shape)
    ]
    return polyad.add_noise(reference.build_cp_tensor(np.ones(3), factors), 15, rng=seed), labels


def make_nuisance_tensor(seed, field="real"):
    """Return a tensor and its labels: three weak patterns plus a strong, randomly scaled term."""
    rng = np.random.default_rng(seed)
    labels = np.arange(60) % 3
    nuisance, *patterns = draw_normal(0, (4, 8, 9), field)
    X = np.array(patterns)[labels] + 10 * rng.standard_normal((60, 1, 1)) * nuisance
    return X + 0.05 * draw_normal(seed + 1, X.shape, field), labels
