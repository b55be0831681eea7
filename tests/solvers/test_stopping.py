"""The user's stopping criteria, and those derived from them."""

from math import inf

import numpy as np
import pytest

from polyad.problems.input_validation import validate_data
from polyad.solvers.stopping import CP_RESAMPLE_CRITERIA, build_user_criteria


@pytest.fixture
def data():
    return validate_data(np.ones((2, 3, 4)))


def test_only_default_tolerance_limits_absolute_decrease(data):
    default_criteria = build_user_criteria(data, None, 500)
    explicit_criteria = build_user_criteria(data, default_criteria.tol, 500)
    assert default_criteria.compute_decrease_threshold(24.0) == pytest.approx(1e-8 * 24)
    assert explicit_criteria.compute_decrease_threshold(24.0) == pytest.approx(1e-6 * 24)


@pytest.mark.parametrize(("tol", "max_iter"), [(None, 500), (0.0, 5), (0.1, 3)])
def test_search_criteria_are_never_stricter_than_user_criteria(data, tol, max_iter):
    user_criteria = build_user_criteria(data, tol, max_iter)
    search_criteria = user_criteria.to_search_criteria()
    assert search_criteria.tol >= user_criteria.tol
    assert search_criteria.max_iter <= user_criteria.max_iter
    assert search_criteria.max_absolute_decrease == inf


def test_initialization_criteria_do_not_invoke_callback(data):
    reported_errors = []
    user_criteria = build_user_criteria(data, None, 500, reported_errors.append)
    user_criteria.to_initialization_criteria().callback(2.0)
    user_criteria.to_search_criteria().callback(1.0)
    assert reported_errors == [1.0]


def test_inner_criteria_test_convergence_when_tol_is_zero(data):
    assert build_user_criteria(data, 0.0, 500).to_inner_criteria().tol > 0


@pytest.mark.parametrize(("n_observed", "expected_tol"), [(100, 1e-5), (10**6, 1e-8)])
def test_resample_tolerance_decreases_with_observation_count(n_observed, expected_tol):
    criteria = CP_RESAMPLE_CRITERIA.to_resample_criteria(10, n_observed)
    assert criteria.tol == pytest.approx(expected_tol)
