"""CF conventions (fill values, packing, valid ranges) in netCDF, HDF5 and Zarr files."""

from functools import partial

import h5netcdf
import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_array_equal

import polyad
from polyad.tensors.libraries import unwrap_array

VALUES = np.arange(60).reshape(3, 4, 5)


def write_packed(path, **options):
    """Write an array packed as int16 (as Zarr if `options` is given) and return it unpacked."""
    values = np.where(VALUES == 7, np.nan, VALUES / 4)
    array = xr.DataArray(values, {"b": [2.0, 4, 6, 8]}, list("abc"), name="x")
    packing = {"x": {"dtype": "i2", "scale_factor": 0.25, "add_offset": 5.0, "_FillValue": -99}}
    (array.to_zarr if options else array.to_netcdf)(path, encoding=packing, **options)
    return array


@pytest.mark.parametrize(
    ("dtype", "attrs"),
    [
        *((dtype, {}) for dtype in ("i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8")),
        ("f4", {"valid_range": np.float32([3, 30])}),
        ("f8", {"valid_min": 3.0, "missing_value": [7.0, 9.0]}),
        ("i2", {"valid_max": np.int16(30), "scale_factor": 0.5, "add_offset": 100.0}),
    ],
)
@pytest.mark.filterwarnings("ignore:variable .x. has multiple fill values")
def test_load_masks_and_unpacks_netcdf_like_netcdf4(tmp_path, dtype, attrs):
    path = tmp_path / "a.nc"
    with netCDF4.Dataset(path, "w") as file:
        for name, size in zip("abc", VALUES.shape, strict=True):
            file.createDimension(name, size)
        file.createVariable("x", dtype, tuple("abc"))[:2] = VALUES[:2]
        file["x"].setncatts(attrs)
    with netCDF4.Dataset(path) as file:
        expected = file["x"][:].astype(float).filled(np.nan)
        assert polyad.tucker(file["x"], 1).layout.n_missing == np.isnan(expected).sum() >= 20
    assert_array_equal(polyad.load(path), expected)
    assert_array_equal(polyad.load(path, lazy=True), expected)
    for open_file in (
        h5py.File,
        h5netcdf.File,
        xr.open_dataset,
        partial(xr.open_dataset, chunks={}),
    ):
        with open_file(path) as file:
            assert_array_equal(unwrap_array(file["x"])[0], expected)


@pytest.mark.parametrize("version", [2, 3])
def test_load_unpacks_zarr_from_group_or_array_path(tmp_path, version):
    path = tmp_path / "a.zarr"
    expected = write_packed(path, zarr_format=version, consolidated=False)
    zarr.open_group(path).create_array("unnamed", shape=(7,), dtype="f4")
    for loaded in (polyad.load(path), polyad.load(path / "x"), polyad.load(path, lazy=True)):
        xr.testing.assert_equal(loaded.to_xarray(), expected)
    assert polyad.cp(zarr.open_array(path / "x"), 1).norm == pytest.approx(
        np.sqrt((expected**2).sum())
    )
    encoding = {"x": {"_FillValue": -9.5}}
    expected.to_zarr(path, mode="w", zarr_format=version, consolidated=False, encoding=encoding)
    assert_array_equal(polyad.load(path), expected)


def test_load_keeps_zarr_zeros_and_accepts_multiscale_arrays(tmp_path):
    group = zarr.open_group(tmp_path / "2.zarr", mode="w", zarr_format=2)
    group.create_array("x", data=VALUES, attributes={"_ARRAY_DIMENSIONS": list("abc")})
    assert_array_equal(polyad.load(tmp_path / "2.zarr"), VALUES)
    group = zarr.open_group(tmp_path / "3.zarr", mode="w")
    for name, values in {"full": VALUES, "half": VALUES[:, ::2]}.items():
        group.create_array(name, data=values, dimension_names=[None, "y", "x"])
    assert polyad.load(tmp_path / "3.zarr", variable="half").dims == ("mode_0", "y", "x")


def test_load_does_not_select_cell_bounds_by_default(tmp_path):
    latitude = (("y", "x"), VALUES[..., 0], {"bounds": "corners"})
    grid = xr.Dataset(
        {"t": (("y", "x"), -VALUES[..., 0]), "corners": (("y", "x", "n"), VALUES)},
        {"lat": latitude},
    )
    grid.to_netcdf(tmp_path / "a.nc")
    grid.to_zarr(tmp_path / "a.zarr", consolidated=False)
    for name in ("a.nc", "a.zarr"):
        assert_array_equal(polyad.load(tmp_path / name), grid.t)
        assert_array_equal(polyad.load(tmp_path / name, variable="corners"), VALUES)


def test_preprocess_drops_packing_attributes(tmp_path):
    write_packed(tmp_path / "a.nc")
    packed = xr.load_dataarray(tmp_path / "a.nc").assign_attrs(valid_min=0)
    centered, _ = polyad.preprocess(packed, center_across="a", scale_within="b")
    centered.to_netcdf(tmp_path / "b.nc")
    assert_array_equal(polyad.load(tmp_path / "b.nc"), centered)


def test_load_resolves_hdf5_links_virtual_datasets_and_attributes(tmp_path):
    source = tmp_path / "source.h5"
    with h5py.File(source, "w") as file:
        file["run/x"] = VALUES.astype("i1") - 30
        file["run/x"].attrs.update(_Unsigned="true", _FillValue=np.int8(-1), scale_factor=2.0)
        expected = np.where(VALUES == 29, np.nan, (VALUES - 30) % 256 * 2)
        assert polyad.cp(file["run/x"], 1).norm == pytest.approx(np.sqrt(np.nansum(expected**2)))
    with h5py.File(tmp_path / "linked.h5", "w") as file:
        file["run"] = h5py.ExternalLink("source.h5", "run")
        file["dark"] = VALUES[0]
        file["same"] = h5py.SoftLink("/run/x")
    with h5py.File(tmp_path / "virtual.h5", "w") as file:
        layout = h5py.VirtualLayout(VALUES.shape, "i1")
        layout[...] = h5py.VirtualSource("source.h5", "run/x", VALUES.shape)
        file.create_virtual_dataset("x", layout)
    assert_array_equal(polyad.load(tmp_path / "linked.h5"), expected)
    assert_array_equal(polyad.load(tmp_path / "virtual.h5"), VALUES - 30)
    source.unlink()
    for name in ("linked.h5", "virtual.h5"):
        with pytest.raises(polyad.InputError, match="is absent"):
            polyad.load(tmp_path / name)
    assert_array_equal(polyad.load(tmp_path / "linked.h5", variable="dark"), VALUES[0])


def test_cp_and_preprocess_unpack_undecoded_data_array(tmp_path):
    values = xr.DataArray(np.where(VALUES == 7, np.nan, VALUES / 4 + 100), name="v")
    packing = {"dtype": "i2", "scale_factor": 0.25, "add_offset": 100.0, "_FillValue": -999}
    values.to_netcdf(tmp_path / "a.nc", engine="scipy", encoding={"v": packing})
    with xr.open_dataarray(tmp_path / "a.nc", engine="scipy", mask_and_scale=False) as raw:
        fits = [polyad.cp(X, 1).model.to_tensor() for X in (raw, values)]
        centered = [polyad.preprocess(X, center_across=0)[0] for X in (raw, values)]
    np.testing.assert_allclose(*centered, atol=1e-4)
    np.testing.assert_allclose(*fits, rtol=1e-5)


def test_valid_range_is_ignored_after_arithmetic(tmp_path):
    xr.DataArray(VALUES * 1.0, attrs={"valid_min": 3.0}).to_netcdf(tmp_path / "a.nc")
    opened = xr.load_dataarray(tmp_path / "a.nc")
    assert_array_equal(unwrap_array(opened)[0], np.where(VALUES < 3, np.nan, VALUES))
    assert_array_equal(unwrap_array((opened - 10).assign_attrs(opened.attrs))[0], VALUES - 10)


def test_load_unpacks_hdf5_dimension_scale(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = np.ones((3, 2))
        file["t"] = np.int16([10, 20, 30])
        file["t"].attrs["scale_factor"] = 0.1
        file["t"].make_scale("t")
        file["x"].dims[0].attach_scale(file["t"])
    assert polyad.load(tmp_path / "a.h5").coords["t"].tolist() == [1, 2, 3]


@pytest.mark.parametrize("file_format", ["NETCDF3_CLASSIC", "NETCDF4"])
def test_load_reads_character_labels_as_text(tmp_path, file_format):
    labels = np.array([b"north   ", "côte".encode(), b"caf\xe9"], "S8")
    with netCDF4.Dataset(tmp_path / "a.nc", "w", format=file_format) as dataset:
        for name, size in {"site": 3, "b": 4, "c": 5, "length": 8}.items():
            dataset.createDimension(name, size)
        dataset.createVariable("site", "S1", ("site", "length"))[:] = labels.view("S1").reshape(
            3, 8
        )
        dataset.createVariable("x", "f8", ("site", "b", "c"))[:] = VALUES
    loaded = polyad.load(tmp_path / "a.nc")
    assert loaded.coords["site"].tolist() == ["north", "côte", "caf\\xe9"]
    assert_array_equal(loaded.sel(site=["côte"]), VALUES[1:2])
