"""Synthetic excitation-emission matrices (EEMs) and their text exports."""

import numpy as np
import xarray as xr

EMISSION = np.arange(300.0, 561, 4)
EXCITATION = np.arange(250.0, 401, 10)


def compute_gaussian(x, center, width):
    """Return a Gaussian of height 1 and standard deviation `width`, evaluated at `x`."""
    return np.exp(-0.5 * ((x - center) / width) ** 2)


SPECTRA = np.array(
    [
        np.outer(compute_gaussian(EMISSION, e, 30), compute_gaussian(EXCITATION, x, 25))
        for e, x in [(460, 330), (380, 280)]
    ]
)
AMOUNTS = np.array([[5.0, 1], [2, 3], [40, 10], [1, 0.2]])
SCAN = np.tensordot(AMOUNTS[0], SPECTRA, 1).round(5)
# The Raman peak of water has the integral 10·√(2π) over emission.
RAMAN_SCATTER = compute_gaussian(EMISSION[:, None], 1 / (1 / EXCITATION - 0.00034), 5) * 2
RAYLEIGH_SCATTER = 50 * compute_gaussian(EMISSION[:, None], EXCITATION, 3)
WATER_SCATTER = RAMAN_SCATTER + RAYLEIGH_SCATTER


def label_scans(values):
    """Return `values`, of shape (sample, emission, excitation), as a labelled DataArray."""
    names = [f"s{n}" for n in range(len(values))]
    return xr.DataArray(
        values, [("sample", names), ("emission", EMISSION), ("excitation", EXCITATION)]
    )


def format_rows(rows, sep=","):
    """Return `rows` as delimited text."""
    return "".join(sep.join(map(str, row)) + "\n" for row in rows)


def format_matrix(values=SCAN, rows=EMISSION, columns=EXCITATION, sep=",", corner=("",)):
    """Return `values` as delimited text, with wavelengths in the first row and column."""
    return format_rows([[*corner, *columns], *np.c_[rows, values]], sep)
