"""Plot type, colours and error bands of each mode in `component_rows`."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.figure import Figure

import polyad

RNG = np.random.default_rng(0)
TIME = np.linspace(0, 3, 20)
FACTORS = [RNG.random((30, 2)), np.c_[np.sin(TIME), TIME], RNG.random((120, 2))]


def plot_component_rows(model, **options):
    axes = Figure(layout="constrained").subplots(2, 3)
    return polyad.plot.component_rows(model, axes=axes, **options)


def get_plot_types(row):
    return ["bars" if ax.patches else "line" if ax.lines[1:] else "points" for ax in row]


def fit_with_coordinates(**coords):
    X = polyad.CPModel(None, FACTORS).to_tensor()
    return polyad.cp(xr.DataArray(X, coords, ["cell", "time", "trial"]), 2)


def test_component_rows_draws_lines_only_for_ordered_modes():
    assert get_plot_types(plot_component_rows((None, FACTORS))[1]) == ["bars", "line", "points"]
    assert get_plot_types(plot_component_rows((None, FACTORS), ordered=0)[1]) == [
        "line",
        "bars",
        "points",
    ]
    fit = fit_with_coordinates(
        cell=np.arange(30) ** 2, time=[f"$t{n}" for n in TIME], trial=np.arange(120) / 2
    )
    grid = plot_component_rows(fit)
    assert get_plot_types(grid[0]) == ["bars", "bars", "line"]
    grid[0, 0].figure.draw_without_rendering()


def test_component_rows_treats_grouped_samples_as_unordered():
    groups = np.repeat([[0, 1], [1, 3], [3, 0]], 40, axis=0) + FACTORS[2]
    assert get_plot_types(plot_component_rows((None, [*FACTORS[:2], groups]))[0])[2] == "points"


def test_component_rows_colors_by_label_and_draws_error_bands():
    fit = fit_with_coordinates(cell=[f"c{n}" for n in range(30)])
    site = pd.Series({f"c{n}": "north" if n < 10 else "south" for n in range(29, 0, -1)})
    bands = SimpleNamespace(lower=[f - 1 for f in fit.factors], upper=[f + 2 for f in fit.factors])
    grid = plot_component_rows(fit, color_by=site, bands=bands)
    points, bars = grid[1, 0].collections
    assert list(pd.factorize(points.get_facecolors().sum(axis=1))[0]) == [0] + [1] * 9 + [2] * 20
    np.testing.assert_allclose(points.get_offsets()[:, 1], fit.factors[0][:, 1])
    np.testing.assert_allclose(bars.get_segments()[4][:, 1], fit.factors[0][4, 1] + np.r_[-1, 2])
    band = grid[1, 1].collections[0].get_paths()[0].vertices[:, 1]
    assert band.max() == pytest.approx(fit.factors[1][:, 1].max() + 2)
    with pytest.raises(polyad.InputError, match="3 values match none"):
        plot_component_rows(fit, color_by=[1, 2, 3])
