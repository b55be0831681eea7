"""CP fits with orthogonal factors."""

import numpy as np
import pytest

import polyad
from tests.support import reference
from tests.support.generators import draw_normal_factors

pytestmark = pytest.mark.filterwarnings(
    "ignore::polyad.DegeneracyWarning", "ignore::polyad.ConvergenceWarning"
)


def compute_squared_singular_values(matrix):
    return np.linalg.svd(matrix, compute_uv=False) ** 2


@pytest.mark.parametrize("orthogonal_modes", [[0], [2], [0, 1, 2]])
@pytest.mark.parametrize("shape", [(7, 8, 9), (50, 60, 70)])
def test_orthogonal_cp_is_no_worse_than_true_model(shape, orthogonal_modes):
    factors = draw_normal_factors(shape, 3, "complex")
    signal = reference.build_cp_tensor(
        [3, 2, 1],
        [
            np.linalg.qr(factor)[0] if n in orthogonal_modes else factor
            for n, factor in enumerate(factors)
        ],
    )
    X = polyad.add_noise(signal, 20, rng=1)
    fit = polyad.cp(X, 3, constraints=dict.fromkeys(orthogonal_modes, "orthogonal"))
    assert fit.converged
    assert fit.squared_error < np.linalg.norm(X - signal) ** 2
    assert fit.squared_error == pytest.approx(np.linalg.norm(X - fit.to_tensor()) ** 2)
    for mode in orthogonal_modes:
        np.testing.assert_allclose(
            fit.factors[mode].conj().T @ fit.factors[mode], np.eye(3), atol=1e-13
        )
    if len(orthogonal_modes) == 1:  # Theorem 3.1: the orthogonal factor alone determines the error.
        slices = np.tensordot(fit.factors[mode].conj().T, X, (1, mode))
        assert fit.squared_error == pytest.approx(
            fit.norm**2 - sum(compute_squared_singular_values(matrix)[0] for matrix in slices),
            rel=1e-5,
        )
