"""Files written by other software, from $POLYAD_DATA/files."""

import numpy as np
import pytest
import pyttb

import polyad


@pytest.mark.parametrize(
    ("name", "shape", "index", "value"),
    [
        ("mat/unfolded.mat", (20, 22, 26), (10, 0, 0), 9.6450707e-05),
        ("palette.tif", (72, 128, 3), (30, 60, 1), 255),
        ("r/meaudret.rda", (6, 10, 4), (3, 0, 0), 12),
        ("r/matrix.rds", (16, 3), (10, 1), 0.3394058),
        ("tns/with_sizes.tns", (4, 4, 3), (2, 1, 0), 5),
        ("tns/sptensor_from_0.tns", (5, 4, 3), (4, 3, 2), 18),
        ("tns/genten.txt", (4, 3, 2), (2, 0, 0), 3),
    ],
)
def test_load_returns_expected_shape_and_entry(data_directory, name, shape, index, value):
    loaded = polyad.load(data_directory.parent / "files" / name)
    assert loaded.shape == shape
    assert np.asarray(loaded)[index] == pytest.approx(value)
    assert len(loaded.coords) == len(shape) * name.startswith("r/")


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("mat/brod.mat", (10, 11, 8)),
        ("mat/dorrit.mat", (27, 551, 24)),
        ("mat73/array.mat", (2, 2, 2)),
        ("mat73/testfile14.mat", (3, 1, 4, 2)),
        ("mat73/complex.mat", (1, 7)),
        ("eem/comma", (5, 104, 46)),
        ("eem/tab", (3, 116, 43)),
        ("faces", (30, 112, 92)),
        ("fmri.csv", (14, 19, 2, 2)),
        ("basin_mask.nc", (33, 180, 360)),
        ("mri.tif", (27, 128, 128)),
        ("tns/small.tns", (2, 3, 2)),
        ("tns/small4_zeroidx.tns", (3, 3, 4, 3)),
        ("tns/med.tns", (2425, 10816, 29567)),
    ],
)
def test_load_returns_expected_shape(data_directory, name, shape):
    assert polyad.load(data_directory.parent / "files" / name).shape == shape


def test_load_returns_expected_values(data_directory, load_dataset):
    def load(name):
        return polyad.load(data_directory.parent / "files" / name)

    for name in ("mat/claus.mat", "mat/aminoacids.mat"):
        np.testing.assert_allclose(load(name), load_dataset("amino"), atol=1e-3)
    faces = np.moveaxis(load_dataset("att_faces_112x92"), 2, 0)
    np.testing.assert_array_equal(load("faces"), faces[np.r_[:20, 90:100]])
    assert load("mat/dorrit.mat").dims == ("Sample", "Emission", "Excitation")
    assert load("mat73/complex.mat").data.imag.any()
    assert np.isnan(load("basin_mask.nc")).any()
    assert load("fmri.csv").data[13, 18, 1, 1] == -0.017551581538
    model = data_directory.parent / "files/tns/ktensor.tns"
    np.testing.assert_allclose(polyad.load(model), pyttb.import_data(str(model)).double())
    assert polyad.load_fit(model).weights.tolist() == [3, 2]
    for name, message in [("mat73/struct.mat", "no tensor"), ("vendor", "sample1.csv, line")]:
        with pytest.raises(polyad.InputError, match=message):
            load(name)
