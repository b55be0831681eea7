"""Normal equations and Gauss–Newton steps of a masked dense problem."""

import numpy as np
import pytest

from polyad.problems.dense_weighted import DenseWeightedProblem
from polyad.problems.grams import get_slice_grams
from tests.support import reference
from tests.support.generators import draw_normal, draw_normal_factors
from tests.support.reference import unfold

for_both_fields = pytest.mark.parametrize("field", ["real", "complex"])


@for_both_fields
@pytest.mark.parametrize("shape", [(6, 7), (4, 5, 6), (3, 4, 3, 4)])
def test_normal_equations_and_step_match_explicit_jacobian(shape, field):
    observed = draw_normal(5, shape) > -0.6
    values = draw_normal(9, shape, field) * observed
    factors = draw_normal_factors(shape, 2, field)
    factors = [factor / np.linalg.norm(factor, axis=0) for factor in factors]
    problem = DenseWeightedProblem(values, observed)
    factors_t = [factor.T for factor in factors]
    for mode, gram, _ in problem.normal_equations(factors_t):
        design = reference.build_design_matrix(factors, mode)
        expected_grams = [design[mask].conj().T @ design[mask] for mask in unfold(observed, mode)]
        np.testing.assert_allclose(get_slice_grams(gram), expected_grams)

    jacobian = reference.compute_jacobian(factors)[observed.ravel()]
    gradient = [reference.compute_mttkrp(values, factors, mode).T for mode in range(len(shape))]
    step_blocks = problem.build_gauss_newton_system(factors_t).solve(gradient, 1e-6, 0)
    step = np.concatenate([block.ravel() for block in step_blocks])
    expected = jacobian @ np.linalg.lstsq(jacobian, values[observed], rcond=1e-10)[0]
    assert np.linalg.norm(jacobian @ step - expected) < 0.02 * np.linalg.norm(expected)
