"""The plots contain the values of the results that they show."""

import numpy as np
import pytest
import xarray as xr
from matplotlib.figure import Figure

import polyad
from polyad import plot
from tests.support.generators import make_unimodal_cp
from tests.support.reference import unfold

SPECIAL_LABELS = [
    "<script>alert(1)</script>",
    "$x$",
    "[red]",
    "=SUM(A1)",
    "$\\frac$",
    "\x1b[31m",
    "日本語",
]
VALUES, _ = make_unimodal_cp((7, 12, 5), 2, 30)
X = xr.DataArray(
    VALUES, {"<b>$s$": SPECIAL_LABELS, "nm": np.arange(300, 324, 2)}, ("<b>$s$", "nm", "k")
)


def make_axes(*grid):
    return Figure().subplots(*grid)


def test_components_uses_coordinates_and_leaves_gaps_at_unobserved_indices():
    fit = polyad.cp(X.where(X.nm != 304), 2)
    line = plot.components(fit, axes=make_axes(1, 3))[1].lines[1]
    np.testing.assert_array_equal(line.get_xdata(), X.nm)
    np.testing.assert_array_equal(
        line.get_ydata(), np.where(X.nm == 304, np.nan, fit.factors[1][:, 1])
    )


def test_components_shows_magnitude_and_phase_of_complex_factors():
    model = polyad.random_model((4, 5, 6), 2, field="complex")
    magnitude, phase = (
        ax.lines[0].get_ydata() for ax in plot.components(model, axes=make_axes(2, 3))[:, 2]
    )
    np.testing.assert_allclose(magnitude * np.exp(1j * phase), model.factors[2][:, 0])


def test_diagnostic_plots_match_computed_values():
    choice = polyad.select_rank(X)
    ax = plot.error_against_rank(choice, ax=make_axes())
    assert ax.lines[0].get_ydata().tolist() == [row.relative_error for row in choice.evidence]
    assert choice.evidence[1].lower in ax.collections[0].get_paths()[0].vertices
    variance_fractions = np.linalg.svd(unfold(VALUES, 1), compute_uv=False) ** 2 / np.sum(VALUES**2)
    np.testing.assert_allclose(
        plot.mode_spectra(X, ax=make_axes()).lines[1].get_ydata(), variance_fractions
    )
    points = (
        plot.residual_against_leverage(choice.fit, X, ax=make_axes()).collections[0].get_offsets()
    )
    table = polyad.slice_diagnostics(choice.fit, X)
    np.testing.assert_allclose(points, table[["leverage", "error_ratio"]])
    clustering = polyad.cluster(X, 2, mode=0)
    image = plot.centroids(clustering, axes=make_axes(1, 2))[1].images[0].get_array()
    assert np.corrcoef(image.ravel(), clustering.centroids[1].ravel())[0, 1] == pytest.approx(1)
