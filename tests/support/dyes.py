"""Synthetic fluorescence scans of two dyes."""

import numpy as np
import xarray as xr

DYE_EMISSION = np.arange(300, 541, 6)
DYE_EXCITATION = np.arange(240, 401, 10)


def make_dye_scans(seed, n_samples=16):
    """Return labelled noisy scans of two fluorophores, and their true amounts."""
    rng = np.random.default_rng(seed)
    emission = np.exp(-(((DYE_EMISSION[:, None] - [380, 470]) / 40) ** 2))
    excitation = np.exp(-(((DYE_EXCITATION[:, None] - [280, 340]) / 35) ** 2))
    amounts = rng.uniform(0.2, 3, (n_samples, 2))
    values = np.einsum("ir,jr,kr->ijk", amounts, emission, excitation)
    names = [f"site {number}" for number in range(n_samples)]
    coords = [("sample", names), ("emission", DYE_EMISSION), ("excitation", DYE_EXCITATION)]
    noise = 0.002 * rng.standard_normal(values.shape)
    return xr.DataArray(values + noise, coords, name="X"), amounts
