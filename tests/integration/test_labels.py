"""Mode names and coordinates of xarray and pandas inputs propagate to results."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import polyad
from polyad.sklearn import CP
from tests.support.generators import make_unimodal_cp

VALUES, TRUTH = make_unimodal_cp((24, 10, 8), 3, 30)
COORDS = {"sample": [f"s{n}" for n in range(24)], "nm": np.arange(300.0, 310)}
X = xr.DataArray(VALUES, COORDS, ("sample", "nm", "time"))


def test_cp_keeps_labels():
    fit = polyad.cp(X, 3, constraints={"nm": "nonnegative"})
    _, factors = fit
    assert type(factors[1]) is np.ndarray
    table = fit.to_dataframe("sample", weighted=True)
    assert table.index.name == "sample"
    assert table.index[3] == "s3"
    np.testing.assert_array_equal(table, fit.scores(0))
    dataset = fit.to_xarray()
    reconstruction = xr.dot(*dataset.data_vars.values(), dim="component")
    xr.testing.assert_allclose(reconstruction.drop_attrs(), X.copy(data=fit.to_tensor()))


def test_tucker_accepts_ranks_by_mode_name():
    fit = polyad.tucker(X, {"nm": 3, "time": 2})
    dataset = fit.to_xarray()
    assert fit.ranks == (24, 3, 2)
    np.testing.assert_allclose(
        xr.dot(*dataset.data_vars.values()).transpose(*X.dims), fit.to_tensor()
    )


def test_modes_are_aligned_by_name_and_coordinates_must_match():
    fit = polyad.cp(X, 3)
    transposed = X.transpose("time", "sample", "nm")
    np.testing.assert_allclose(fit.transform(transposed, "sample"), fit.transform(VALUES))
    assert polyad.certify(fit, transposed).relative_error == pytest.approx(fit.relative_error)
    masked = polyad.cp(X, 3, mask=X.nm > 300)
    assert masked.unobserved == {1: (0,)}
    with pytest.raises(polyad.InputError, match="other coordinates along 'nm'"):
        fit.transform(X.sortby("nm", ascending=False))
    with pytest.raises(polyad.InputError, match="'sample', 'nm' and 'time'"):
        fit.scores("wavelength")


def test_renamed_mode_is_aligned_and_reordered_coordinates_are_rejected():
    fit = polyad.cp(X.assign_coords(time=2024010100 + np.arange(8)), 3)
    renamed = X.rename(sample="new").transpose("time", "new", "nm")
    np.testing.assert_allclose(fit.transform(renamed), fit.transform(X))
    with pytest.raises(polyad.InputError, match="coordinates along 'time'"):
        fit.transform(X.assign_coords(time=2024010107 - np.arange(8)))
    with pytest.raises(polyad.InputError, match="another order"):
        polyad.cp(X, 3, constraints={"nm": polyad.Fixed(fit.to_dataframe("nm")[::-1])})


def test_analyses_accept_mode_names():
    assert polyad.cluster(X, 2, mode="nm").mode == polyad.cp_bounds(X, 2, mode="nm").mode == 1
    Z, _ = polyad.preprocess(X, center_across="sample")
    xr.testing.assert_allclose(Z, X - X.mean("sample"))
    assert polyad.slice_diagnostics(polyad.cp(X, 3), X, "nm").index[0] == 300
    assert polyad.split_half(X, 3, mode="sample").fits[0].to_dataframe().index[0] in ("s0", "s1")


def test_dataframe_columns_are_aligned_and_row_order_is_kept():
    frame = pd.DataFrame(VALUES[:, :, 3], COORDS["sample"], list("abcdefghij"))
    model = CP(2).fit(frame)
    shuffled = frame.iloc[::-1, ::-1]
    assert model.fit_.to_dataframe(1).index.tolist() == list("abcdefghij")
    np.testing.assert_allclose(model.transform(shuffled), model.transform(frame.to_numpy())[::-1])
    centered, steps = polyad.preprocess(frame, center_across=0)
    pd.testing.assert_frame_equal(centered, frame - frame.mean())
    pd.testing.assert_frame_equal(steps.apply(shuffled), centered[::-1])
    with pytest.raises(polyad.InputError, match="other coordinates"):
        model.transform(frame.rename(columns={"a": "z"}))
    with pytest.raises(polyad.InputError, match="column 'note' of X is not numeric"):
        polyad.cp(frame.assign(note="ok"), 1)


def test_multiindex_levels_become_modes():
    series = X.to_series().iloc[:0:-1]
    incomplete = VALUES.copy()
    incomplete[0, 0, 0] = np.nan
    expected = polyad.cp(incomplete, 2).to_tensor()
    for frame in (series, series.to_frame(), series.astype("Float64"), series.unstack()):
        fit = polyad.cp(frame, 2)
        assert fit.dims == X.dims
        assert fit.layout.n_missing == 1
        row_indices = pd.Index(fit.layout.get_coordinates(0)).get_indexer(COORDS["sample"])
        np.testing.assert_allclose(fit.to_tensor()[row_indices], expected, atol=1e-4)
    with pytest.raises(polyad.InputError, match="twice"):
        polyad.cp(pd.concat([series, series[:1]]), 1)


def test_coordinates_are_compared_by_value_across_time_units(tmp_path):
    days = pd.date_range("2024", periods=8)
    fit = polyad.cp(X.assign_coords(time=days.as_unit("ns")).assign_attrs(source="a " * 200), 1)
    assert fit.transform(X.assign_coords(time=days.as_unit("s"))).shape == (24, 1)
    assert polyad.save(fit, tmp_path / "a.npz")
    stacked = X.stack(pair=["nm", "time"])
    assert polyad.cp(stacked, 1).transform(stacked).shape == (24, 1)
