"""OpenFluor export and contour plots of fluorescence fits."""

import matplotlib.figure
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import polyad
from polyad import InputError, eem
from tests.support.eem import (
    AMOUNTS,
    EMISSION,
    EXCITATION,
    SCAN,
    SPECTRA,
    compute_gaussian,
    label_scans,
)


def test_openfluor_export_and_contour_plots_match_fit(tmp_path):
    X = label_scans(np.tensordot(AMOUNTS, SPECTRA, 1))
    fit = polyad.cp(X, 2)
    path = tmp_path / "model.txt"
    eem.write_openfluor(fit, path)
    text = eem.write_openfluor(fit, path, name="Lake\tone\nEx\t1").read_text().splitlines()
    assert text[:4] == ["#", "# Fluorescence Model", "#", "name\tLake one Ex 1"]
    assert text[12] == "nSample\t4"
    assert text[19] == "description\t"
    assert text[22] == "#"
    table = pd.read_csv(path, sep="\t", skiprows=23, header=None, index_col=[0, 1])
    assert list(table.index) == [("Ex", x) for x in EXCITATION] + [("Em", e) for e in EMISSION]
    assert_allclose(
        table.loc["Em", 2],
        compute_gaussian(EMISSION, 460, 30) / np.linalg.norm(compute_gaussian(EMISSION, 460, 30)),
        atol=1e-6,
    )
    user_path = tmp_path / "notes.txt"
    user_path.write_text("mine")
    for protected_path in (path, user_path):
        with pytest.raises(InputError, match="never replaced"):
            eem.write_openfluor(fit, protected_path)

    axes = eem.plot_components(fit, axes=matplotlib.figure.Figure().subplots(1, 2))
    assert [ax.get_title()[-12:] for ax in axes] == ["330 / 460 nm", "280 / 380 nm"]
    X[2] += 0.5 * np.random.default_rng(0).choice([-1, 1], SCAN.shape)
    axes = eem.plot_sample(fit, X.transpose(), "s2", axes=matplotlib.figure.Figure().subplots(1, 3))
    assert 0.45 < axes[2].collections[0].levels[-1] < 0.7
