"""The Monte Carlo table of `simulate`, and its plots."""

import pandas as pd
import pytest
from matplotlib.figure import Figure

import polyad

OPTIONS = {"snrs": [20, 40], "solvers": ["als", "auto"], "n_runs": 4, "field": "complex"}


@pytest.fixture(scope="module")
def table():
    return polyad.simulate((6, 5, 4), 2, n_jobs=1, **OPTIONS)


def test_simulate_returns_one_consistent_row_per_fit(table):
    assert len(table) == len(table.groupby(["solver", "snr", "run"])) == 16
    assert list(table.exact_index) == pytest.approx(list(table.filter(like="error_").sum(axis=1)))
    assert (table.optimistic_index <= table.exact_index).all()
    auto_rows = table[table.solver == "auto"]
    assert (auto_rows.relative_error * 10 ** (auto_rows.snr / 20)).between(0.8, 1).all()


def test_simulate_reports_which_fits_are_proved_optimal():
    options = {"snrs": [-10, 30], "solvers": ["auto", "gradient"], "n_runs": 3, "max_iter": 5}
    table = polyad.simulate((8, 8, 8), 3, n_jobs=1, **options)
    assert list(table.groupby(["solver", "snr"]).proved.mean()) == [0, 1, 0, 0]


def test_simulate_is_independent_of_n_jobs(table):
    pd.testing.assert_frame_equal(polyad.simulate((6, 5, 4), 2, n_jobs=2, **OPTIONS), table)


def test_plots_draw_median_errors_and_convergence_history(table):
    ax = Figure().subplots()
    assert polyad.plot.index_against_snr(table, mode=1, ax=ax) is ax
    medians = table[table.solver == "als"].groupby("snr").error_1.median()
    assert list(ax.lines[0].get_ydata()) == list(medians)
    X = polyad.add_noise(polyad.random_model((5, 5, 5), 2, rng=0).to_tensor(), 20, rng=1)
    fit = polyad.cp(X, 2)
    (line,) = polyad.plot.convergence({"$x": fit}, ax=Figure().subplots()).lines
    assert list(line.get_ydata()) == list(fit.history)


@pytest.mark.parametrize(
    ("options", "message_pattern"),
    [
        ({"solvers": ["newton"]}, "solver"),
        ({"snrs": []}, "snrs"),
        ({"field": "R"}, "field"),
        ({"n_runs": 0}, "n_runs"),
    ],
)
def test_simulate_rejects_invalid_options(options, message_pattern):
    with pytest.raises(polyad.InputError, match=message_pattern):
        polyad.simulate((4, 4, 4), 2, **options)
