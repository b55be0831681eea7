"""The unimodal HALS update against a general-purpose optimizer."""

import numpy as np
import pytest
from scipy.optimize import minimize

from polyad.solvers.constraints.hals import HALSConstraint
from tests.support.generators import draw_normal
from tests.support.reference import is_feasible


@pytest.mark.parametrize("lower_bound", [0, None])
@pytest.mark.parametrize("seed", range(10))
def test_unimodal_update_matches_exhaustive_search_over_peaks(seed, lower_bound):
    target = draw_normal(seed, 7)
    weights = draw_normal(seed + 50, 7) ** 2 + 0.1

    def compute_cost(values):
        return weights @ (values - target) ** 2

    def minimize_with_peak(peak_index):
        signs = np.where(np.arange(6) < peak_index, 1, -1)
        monotonicity = {"type": "ineq", "fun": lambda values: np.diff(values) * signs}
        bounds = [(lower_bound, None)] * 7
        return minimize(
            compute_cost, np.zeros(7), constraints=monotonicity, bounds=bounds, tol=1e-12
        )

    constraint = HALSConstraint(-np.inf if lower_bound is None else lower_bound, is_unimodal=True)
    (column,) = constraint.update_factor(
        weights[None, None], (weights * target)[None], target[None]
    )
    min_cost = min(minimize_with_peak(peak_index).fun for peak_index in range(7))
    assert is_feasible(column[:, None], "unimodal")
    assert compute_cost(column) == pytest.approx(min_cost, abs=1e-7)
