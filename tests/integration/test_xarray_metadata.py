"""Coordinates and attributes of xarray input through fitting, saving and loading."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import polyad
from tests.support.generators import make_noisy_cp

X, TRUE_MODEL = make_noisy_cp((12, 6, 8), 2, 30)


@pytest.mark.parametrize("decompose", [polyad.cp, polyad.tucker])
def test_xarray_metadata_is_preserved_by_fit_and_save(decompose, tmp_path):
    days = pd.date_range("2020", periods=6)
    coords = {"day": days.as_unit("ns"), "y": [1, 2], "x": [*"pqrs"], "height": 2.0}
    data = xr.DataArray(X.reshape(12, 6, 2, 4), coords, ("station", "day", "y", "x"))
    data = data.stack(cell=["y", "x"]).assign_coords(
        lat=("station", np.arange(12.0), {"units": "degrees_north"})
    )
    data.attrs = {"units": "K", "long_name": "warmth", "flags": np.array([1.5, np.nan])}
    result = decompose(data, 2)
    polyad.save(result, tmp_path / "a.npz")
    for fit in (result, polyad.load_fit(tmp_path / "a.npz")):
        dataset = fit.to_xarray()
        assert dataset.factor_cell.unstack("cell").shape == (2, 2, 4)
        assert dataset.lat.attrs["units"] == "degrees_north"
        assert dataset.lat.values[3] == 3
        assert dataset.height == 2
        assert dataset["weights" if decompose is polyad.cp else "core"].units == "K"
        assert dataset.attrs["long_name"] == "warmth"
        scores = fit.transform(data.assign_coords(day=days.as_unit("s")))
        assert scores == pytest.approx(result.scores(), abs=1e-3)
