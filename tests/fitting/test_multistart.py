"""The multi-start driver, the starts that a fit records, and closed-form shortcuts."""

import pickle

import numpy as np
import pytest

import polyad
from polyad.fitting.multistart import Plan, Start, run_multistart
from polyad.solvers.loop import SolverRun, Status
from tests.support.generators import draw_normal, make_unimodal_cp, mask_random_entries
from tests.support.reference import compute_observed_error


@pytest.mark.parametrize(
    ("errors", "n_agreeing", "conclusive_index", "expected_n_starts"),
    [
        ([5, 3, 3.001, 1], 2, None, 3),
        ([5, 3, 3.001, 1], None, 0, 4),
        ([5, 3, 3.001, 1], 2, 0, 1),
        ([3, 5, 4, 1], 2, 1, 4),
        ([3, 3, 4, 3, 1], 3, None, 4),
    ],
)
def test_multistart_stops_once_best_run_is_confirmed(
    errors, n_agreeing, conclusive_index, expected_n_starts
):
    runs = [
        SolverRun(index, Status.CONVERGED, [error], index == conclusive_index)
        for index, error in enumerate(errors)
    ]
    starts = [Start("given", lambda run=run: [run]) for run in runs]
    result = run_multistart(Plan("", starts, "", n_agreeing=n_agreeing))
    assert (result.n_starts, result.best_run.squared_error) == (
        expected_n_starts,
        min(errors[:expected_n_starts]),
    )


@pytest.mark.filterwarnings("ignore::polyad.DegeneracyWarning")
@pytest.mark.parametrize("options", [{}, {"constraints": "nonnegative"}, {"ridge": 0.01}])
@pytest.mark.parametrize("missing_fraction", [0, 0.01, 0.3])
def test_cp_records_true_error_of_each_start(options, missing_fraction):
    X = mask_random_entries(make_unimodal_cp((60, 45, 40), 5, 10)[0], missing_fraction)
    fit = polyad.cp(X, 3, n_init=7, **options)
    assert (len(fit.starts), fit.starts[0].model) == (7, fit.model)
    for start in fit.starts:
        assert start.squared_error == pytest.approx(
            compute_observed_error(X, start.model.to_tensor())
        )
    assert "6 × jittered SVD" in repr(fit.plan)
    assert str(pickle.loads(pickle.dumps(fit)).plan) == str(fit.plan)


def test_tucker_records_true_error_of_each_start():
    X = draw_normal(0, (6, 7, 8))
    fit = polyad.tucker(X, 2)
    errors = [compute_observed_error(X, start.model.to_tensor()) for start in fit.starts]
    assert [start.squared_error for start in fit.starts] == pytest.approx(errors)
    assert (len(errors) > 1, min(errors), "HOOI" in str(fit.plan)) == (True, errors[0], True)


@pytest.mark.parametrize("missing_fraction", [0, 0.2])
@pytest.mark.parametrize("constraints", [None, "nonnegative", {1: "nonnegative"}])
def test_cp_uses_closed_form_above_maximal_rank(constraints, missing_fraction):
    X = mask_random_entries(draw_normal(0, (9, 8, 7)), missing_fraction)
    fit = polyad.cp(X, 500, constraints=constraints)
    expected_error = np.nansum(np.minimum(X, 0) ** 2) * (constraints == "nonnegative")
    assert compute_observed_error(X, fit.to_tensor()) == pytest.approx(expected_error)
    assert not constraints or fit.factors[1].min() >= 0
    assert (fit.rank, fit.n_iter, fit.squared_error) == (500, 1, pytest.approx(expected_error))
