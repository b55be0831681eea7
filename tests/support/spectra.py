"""Synthetic spectra with shifting bands or heteroscedastic noise."""

import numpy as np


def make_spectra(seed, rank=3, drift=0.0, shape=(30, 40, 25)):
    """Return a unit-variance tensor of Gaussian bands, shifted with SD `drift`, and its rng."""
    rng = np.random.default_rng(seed)

    def draw_bands(size, shifts):
        centers = rng.permutation(np.linspace(0.2, 0.8, rank))
        return np.exp(-((np.linspace(0, 1, size)[:, None] - centers - shifts) ** 2) / 0.02)

    emission = draw_bands(shape[1], drift * rng.standard_normal((shape[0], 1, rank)))
    X = np.einsum("ir,ijr,kr->ijk", rng.random((shape[0], rank)), emission, draw_bands(shape[2], 0))
    return X / X.std(), rng


def make_heteroscedastic_spectra(seed, mode):
    """Return rank-3 spectra whose noise level varies log-normally along `mode`."""
    X, rng = make_spectra(seed)
    noise = rng.standard_normal(X.shape)
    noise.swapaxes(mode, -1)[...] *= rng.lognormal(0, 0.9, X.shape[mode])
    return X + 0.05 * noise
