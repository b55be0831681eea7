"""Component swaps, which move a CP fit out of a local minimum."""

import numpy as np
import pytest

import polyad
from polyad.fitting.cp.refine import run_als_then_gauss_newton
from polyad.fitting.cp.swaps import SwapSearch, compute_min_removal_cost
from polyad.problems.input_validation import validate_data
from polyad.solvers.cp import Terms
from polyad.solvers.stopping import StoppingCriteria
from tests.support import reference
from tests.support.generators import make_noisy_cp, mask_random_entries

pytestmark = pytest.mark.filterwarnings("ignore::polyad.DegeneracyWarning")


def run_swaps(X, factors, max_iter=50):
    """Return the run obtained by solving from `factors` and then swapping components."""
    problem = validate_data(X).problem
    criteria = StoppingCriteria(1e-4, max_iter)

    def solve(start):
        return run_als_then_gauss_newton(problem, start, criteria)

    swaps = SwapSearch(problem, problem, {}, solve, 4, criteria, np.random.default_rng(0))
    return swaps.swap_components(solve(Terms.of([factor.T for factor in factors])))


def compute_optimal_error(X, true_model):
    """Return the squared error of a Gauss–Newton fit started from `true_model`."""
    return polyad.cp(X, true_model.rank, init=true_model, solver="gauss-newton").squared_error


def test_swaps_replace_duplicated_component_with_missing_one():
    X, true_model = make_noisy_cp((20, 20, 20), 6, 20)
    duplicated_factors = [factor[:, [0, 1, 2, 3, 4, 4]] for factor in true_model.factors]
    duplicated_factors[0][:, 5] = np.linspace(1, 2, 20)
    run = run_swaps(X, duplicated_factors, max_iter=3)
    assert run.is_conclusive
    assert run.squared_error <= 1.001 * compute_optimal_error(X, true_model)


@pytest.mark.parametrize("rank", [3, 5])
def test_swaps_are_inconclusive_when_rank_is_too_low(rank):
    X, _ = make_noisy_cp((20, 20, 20), 6, 20, weights=np.ones(6))
    assert not run_swaps(X, polyad.random_model(X.shape, rank, rng=1).factors).is_conclusive


@pytest.mark.parametrize("missing_fraction", [0, 0.3])
def test_min_removal_cost_equals_smallest_error_increase_after_refit(missing_fraction):
    complete, _ = make_noisy_cp((6, 7, 8), 3, None, congruence=0.6, weights=[3, 2, 1])
    fit = polyad.cp(complete, 3)
    X = mask_random_entries(complete, missing_fraction)
    error_increases = []
    for component, mode in np.ndindex(3, 3):
        design = np.delete(reference.build_design_matrix(fit.factors, mode), component, axis=1)
        squared_error = 0
        for row in reference.unfold(X, mode):
            observed = ~np.isnan(row)
            squared_error += np.linalg.lstsq(design[observed], row[observed])[1][0]
        error_increases.append(squared_error)
    terms = Terms(fit.weights, [factor.T for factor in fit.factors])
    assert compute_min_removal_cost(validate_data(X).problem, terms) == pytest.approx(
        min(error_increases)
    )
