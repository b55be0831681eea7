"""Selection by label in `LabelledTensor.sel` and `drop_sel`."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.sparse import coo_array

import polyad
from polyad import InputError, LabelledTensor

VALUES = polyad.random_model((5, 6, 4), 2, rng=0).to_tensor() * np.c_[[1, 10, 0.1, 5, 300]][:, None]
COORDS = {"sample": np.array(list("abcde")), "nm": np.arange(350.0, 299, -10)}
LABELLED = LabelledTensor(VALUES, ("sample", "nm", "time"), COORDS, reading={"variable": "X"})


@pytest.mark.parametrize("convert", [np.asarray, coo_array, da.from_array])
def test_sel_and_drop_sel_accept_labels_and_ranges(convert):
    tensor = LabelledTensor(convert(VALUES), LABELLED.dims, COORDS)
    subset = tensor.sel({-1: ["3", 1]}, nm=slice(310, "330")).drop_sel(sample=["b", "e"])
    assert_allclose(np.asarray(subset), VALUES[np.ix_([0, 2, 3], [2, 3, 4], [3, 1])])
    assert type(subset.data) is type(tensor.data)
    assert subset.reading == {
        "kept": "time 3 and 1; nm 330.0 to 310.0",
        "left out": "sample b and e",
    }
    assert_allclose(np.asarray(subset.sel(time=3, sample=slice("c", None))), VALUES[2:4, 2:5, 3:])


def test_sel_includes_entire_month_at_end_of_range():
    days = np.arange("2024-01-30", "2024-02-04", dtype="M8[D]").astype("M8[ns]")
    dated = LabelledTensor(VALUES, LABELLED.dims, {"sample": days})
    assert dated.sel(sample=slice(None, "2024-01")).shape == (2, 6, 4)
    assert dated.drop_sel(sample="2024-02-01").shape == (4, 6, 4)


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        ({"sample": ["a", "z"]}, "no 'z' along mode 'sample'"),
        ({"nm": slice(0, 5)}, "leaves nothing"),
        ({"nm": "red"}, "not a valid label"),
        ({"day": 1}, "no mode named"),
    ],
)
def test_sel_rejects_unknown_labels_and_modes(selection, message):
    with pytest.raises(InputError, match=message):
        LABELLED.sel(selection)
