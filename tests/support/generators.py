"""Seeded generators of random arrays and CP test problems."""

import numpy as np

import polyad


def draw_normal(seed, shape, field="real"):
    """Return standard normal entries, plus standard normal imaginary parts if "complex"."""
    rng = np.random.default_rng(seed)
    values = rng.standard_normal(shape)
    return values + 1j * rng.standard_normal(shape) if field == "complex" else values


def draw_normal_factors(shape, rank, field="real"):
    """Return a standard normal factor of shape (size, rank) for each mode, seeded by the mode."""
    return [draw_normal(mode, (size, rank), field) for mode, size in enumerate(shape)]


def make_noisy_cp(shape, rank, snr, seed=0, weights=None, **options):
    """Return (X, true_model): a random CP model's tensor with Gaussian noise at `snr` dB.

    With `snr=None` the tensor is exact. `weights` replaces the model's weights, and `options`
    are passed to `polyad.random_model`.
    """
    true_model = polyad.random_model(shape, rank, rng=[seed, 0], **options)
    if weights is not None:
        true_model = polyad.CPModel(weights, true_model.factors)
    return _build_noisy_tensor(true_model, snr, seed), true_model


def make_unimodal_cp(shape, rank, snr, seed=0):
    """Return (X, true_model) as `make_noisy_cp` does, with Gaussian peaks as factor columns."""
    rng = np.random.default_rng([seed, 3])
    centers_by_mode = [rng.permutation(np.linspace(0.2, 0.8, rank)) for _ in shape]
    factors = [
        np.exp(-((np.linspace(0, 1, size)[:, None] - centers) ** 2) / 0.05)
        for size, centers in zip(shape, centers_by_mode, strict=True)
    ]
    true_model = polyad.CPModel(rng.uniform(1, 2, rank), factors)
    return _build_noisy_tensor(true_model, snr, seed), true_model


def mask_random_entries(X, missing_fraction, seed=0):
    """Return a copy of X in which each entry is NaN with probability `missing_fraction`."""
    is_missing = np.random.default_rng([seed, 2]).random(X.shape) < missing_fraction
    return np.where(is_missing, np.nan, X)


def _build_noisy_tensor(model, snr, seed):
    """Return the model's tensor with Gaussian noise at `snr` dB, or exact if `snr` is None."""
    X = model.to_tensor()
    return X if snr is None else polyad.add_noise(X, snr, rng=[seed, 1])
