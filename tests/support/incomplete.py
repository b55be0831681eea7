"""Synthetic tensors with structured patterns of missing entries."""

import numpy as np

from tests.support.generators import make_noisy_cp


def make_disjoint_batches():
    """Return a tensor whose two observed blocks share no index in modes 0 and 1."""
    X, _ = make_noisy_cp((20, 25, 12), 2, 40)
    first, second, _ = np.indices(X.shape)
    return np.where((first < 10) == (second < 12), X, np.nan)
