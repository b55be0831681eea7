"""Saving and export of PARAFAC2 fits."""

import numpy as np
import pandas as pd
import pytest
import scipy.io

import polyad
from tests.support.parafac2 import compute_slices_error, make_parafac2_slices
from tests.support.paths import SAVED_FITS_DIRECTORY

NOISY_SLICES = make_parafac2_slices(noise=0.01)[0]


@pytest.fixture(scope="module")
def parafac2_fit():
    frames = [
        pd.DataFrame(matrix, [f"t{i}" for i in range(len(matrix))]) for matrix in NOISY_SLICES
    ]
    return polyad.parafac2(frames, 2, constraints="nonnegative")


def test_save_round_trips_and_overwrites_parafac2_fit(parafac2_fit, tmp_path):
    for _ in range(2):
        polyad.save(parafac2_fit, tmp_path / "fit.npz")
    saved = polyad.load_fit(tmp_path / "fit.npz")
    assert repr(saved) == repr(parafac2_fit)
    assert saved.plan == parafac2_fit.plan
    for mode in range(3):
        pd.testing.assert_frame_equal(saved.to_dataframe(mode), parafac2_fit.to_dataframe(mode))
    np.savez(tmp_path / "bad.npz", **{**np.load(tmp_path / "fit.npz"), "heights": [3, 4]})
    with pytest.raises(polyad.InputError, match="not a valid saved fit"):
        polyad.load_fit(tmp_path / "bad.npz")


def test_load_fit_reads_parafac2_format_version_3():
    saved = polyad.load_fit(SAVED_FITS_DIRECTORY / "version-3-parafac2.npz")
    slices = [np.arange(3.0 * height).reshape(height, 3) % 5 for height in (3, 4, 2, 5)]
    assert compute_slices_error(slices, saved.to_slices()) == pytest.approx(saved.relative_error)


def test_mat_and_csv_exports_reproduce_parafac2_model(parafac2_fit, tmp_path):
    for name in ("fit.mat", "fit.mat", "fit.csv"):
        polyad.save(parafac2_fit, tmp_path / name)
    mat = scipy.io.loadmat(tmp_path / "fit.mat")
    height = len(NOISY_SLICES[0])
    tables = ["profiles", "mode_0_scores", "mode_2"]
    csv = [pd.read_csv(tmp_path / f"fit_{name}.csv").to_numpy()[:, -2:] for name in tables]
    for profiles, scores, loadings in (csv, [mat[n] for n in ("profiles", "scores", "loadings")]):
        model = (profiles[:height] * scores[0]) @ loadings.T
        np.testing.assert_allclose(model.astype(float), parafac2_fit.to_slices()[0], atol=1e-12)
