"""`Fixed` constraints in which NaN columns are free."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import polyad
from polyad import InputError

SPECTRA = [
    np.exp(-0.5 * ((np.linspace(0, 1, size)[:, None] - centers) / 0.15) ** 2)
    for size, centers in [(16, [0.4, 0.55, 0.8]), (12, [0.5, 0.35, 0.7])]
]
AMOUNTS = np.array([[1.0, 0, 0], [2, 0, 0], [3, 0, 0], [1.5, 4, 1], [0, 3, 2], [5, 1, 3]])


def simulate_measurements(amounts=AMOUNTS, noise=0.01, seed=0):
    """Return the trilinear tensor of `amounts` and SPECTRA plus Gaussian noise of SD `noise`."""
    X = np.einsum("ir,jr,kr->ijk", amounts, *SPECTRA)
    return X + noise * np.random.default_rng(seed).standard_normal(X.shape)


@pytest.mark.parametrize("constraint", [None, "nonnegative"])
@pytest.mark.parametrize("has_missing", [False, True])
def test_cp_keeps_fixed_columns_and_recovers_free_columns(constraint, has_missing):
    X = simulate_measurements(noise=0.002)
    fixed_columns = SPECTRA[0] * [np.nan, 2, np.nan]
    if has_missing:
        X[np.random.default_rng(1).random(X.shape) < 0.2] = X[:, 3] = np.nan
    fixed = polyad.Fixed(fixed_columns)
    fit = polyad.cp(X, 3, constraints={1: (constraint, fixed) if constraint else fixed})
    normalized = SPECTRA[0] / np.linalg.norm(SPECTRA[0], axis=0)
    observed = ~np.isnan(X).all(axis=(0, 2))
    assert_allclose(fit.factors[1][:, 1], normalized[:, 1])
    estimate, truth = (
        f[observed] / np.linalg.norm(f[observed], axis=0) for f in (fit.factors[1], normalized)
    )
    assert abs(truth.T @ estimate).max(axis=1).min() > 0.9999
    assert constraint is None or fit.factors[1].min() >= 0


def test_fixed_rejects_invalid_nan_patterns():
    for matrix, message in [([[1, np.nan], [1, 1]], "finite"), ([[np.nan]], "fixes nothing")]:
        with pytest.raises(InputError, match=message):
            polyad.Fixed(matrix)
    constraints = {
        n: polyad.Fixed(f * [1, np.nan, np.nan]) for n, f in enumerate([AMOUNTS, *SPECTRA])
    }
    with pytest.raises(InputError, match="Every mode"):
        polyad.cp(simulate_measurements(), 3, constraints=constraints)
