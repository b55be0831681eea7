"""The structured Gauss–Newton system against the explicit Jacobian."""

import numpy as np
import pytest

from polyad.problems.gauss_newton import GaussNewtonSystem
from tests.support import reference
from tests.support.generators import draw_normal, draw_normal_factors


@pytest.mark.parametrize("field", ["real", "complex"])
@pytest.mark.parametrize(
    ("shape", "rank"), [((4, 5), 2), ((4, 5, 3), 4), ((8, 7, 9), 7), ((3,) * 4, 3)]
)
def test_gauss_newton_step_matches_explicit_jacobian(shape, rank, field):
    factors = draw_normal_factors(shape, rank, field)
    factors = [factor / np.linalg.norm(factor, axis=0) for factor in factors]
    jacobian = reference.compute_jacobian(factors)
    residual = draw_normal(9, shape, field)
    gradient = [reference.compute_mttkrp(residual, factors, mode).T for mode in range(len(shape))]
    system = GaussNewtonSystem([factor.T for factor in factors])
    step = np.concatenate([block.ravel() for block in system.solve(gradient, 1e-8, 1e-20)])
    expected_step = np.linalg.lstsq(jacobian, residual.ravel(), rcond=1e-10)[0]
    np.testing.assert_allclose(jacobian @ step, jacobian @ expected_step, atol=1e-4)
