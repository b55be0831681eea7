"""Report and component plot of a PARAFAC2 fit."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import polyad
from tests.support.parafac2 import make_parafac2_slices

NOISY_SLICES = make_parafac2_slices(noise=0.01)[0]


@pytest.fixture(scope="module")
def parafac2_fit():
    frames = [
        pd.DataFrame(matrix, [f"t{i}" for i in range(len(matrix))]) for matrix in NOISY_SLICES
    ]
    return polyad.parafac2(frames, 2, constraints="nonnegative")


def test_parafac2_plot_and_report_match_fit(parafac2_fit):
    grid = polyad.plot.shifting_components(parafac2_fit, axes=Figure().subplots(2, 3))
    plotted = grid[1, 1].lines[4].get_ydata()
    np.testing.assert_allclose(plotted, parafac2_fit.profiles[4][:, 1] * parafac2_fit.scores[4, 1])
    report = polyad.report(
        parafac2_fit, [matrix + 0.1 * (k == 7) for k, matrix in enumerate(NOISY_SLICES)]
    )
    assert "do not apply to PARAFAC2" in report.findings[-1].detail
    assert report.sections[1].table[1][0] == "7"
