"""Values and coordinates of binary formats, and rejection of malformed files."""

import json

import h5py
import numpy as np
import pytest
import scipy.io
import xarray as xr
import zarr

import polyad
from tests.support.generators import draw_normal

X = draw_normal(0, (4, 5, 6))
DAYS = np.arange("2024-01-01", "2024-01-05", dtype="datetime64[D]").astype("datetime64[ns]")
LABELLED = xr.DataArray(X, {"day": DAYS, "nm": np.arange(5) * 2.5}, ("day", "nm", "k"), name="x")


def write_hdf5(path):
    with h5py.File(path, "w") as file:
        file["run/x"] = X
        file["nm"] = LABELLED.nm
        file["nm"].make_scale()
        file["run/x"].dims[1].attach_scale(file["nm"])


WRITERS = {
    "a.h5": write_hdf5,
    "a.nc": lambda path: LABELLED.to_netcdf(path, engine="h5netcdf", group="run"),
    "classic.NC": lambda path: LABELLED.to_netcdf(path, engine="scipy"),
    "a.mat": lambda path: scipy.io.savemat(path, {"s": {"x": X, "nm": LABELLED.nm.values}}),
    "a.npz": lambda path: np.savez(path, x=X, nm=LABELLED.nm, y=draw_normal(1, 6)),
}


@pytest.mark.parametrize("name", WRITERS)
def test_load_keeps_values_and_coordinates_and_rejects_truncated_file(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](path)
    for loaded in (polyad.load(path), polyad.load(path, variable="x")):
        np.testing.assert_array_equal(loaded, X)
        np.testing.assert_array_equal(loaded.coords[loaded.dims[1]], LABELLED.nm)
        assert loaded.dims[2] not in loaded.coords
    content = path.read_bytes()
    for length in (0, 100, len(content) // 2, len(content) - 9):
        truncated_path = tmp_path / f"{length}{name}"
        truncated_path.write_bytes(content[:length])
        with pytest.raises(polyad.InputError, match=name):
            polyad.load(truncated_path)


@pytest.mark.parametrize("version", [2, 3])
def test_load_reads_labelled_and_unlabelled_zarr(tmp_path, version):
    LABELLED.to_zarr(tmp_path / "a.zarr", zarr_format=version, consolidated=False)
    xr.testing.assert_equal(polyad.load(tmp_path / "a.zarr").to_xarray(), LABELLED)
    zarr.save_array(tmp_path / "bare", X, zarr_format=version)
    np.testing.assert_array_equal(polyad.load(tmp_path / "bare"), X)


def test_load_masks_fill_values_regardless_of_suffix(tmp_path):
    incomplete = LABELLED.where(LABELLED > -1)
    packing = {"x": {"dtype": "i2", "scale_factor": 1e-3, "_FillValue": -9999}}
    incomplete.to_netcdf(tmp_path / "a.h5", engine="h5netcdf", encoding=packing)
    default_filled = incomplete.fillna(9.969209968386869e36)
    default_filled.to_netcdf(
        tmp_path / "a.nc", engine="h5netcdf", encoding={"x": {"_FillValue": None}}
    )
    for name in ("a.h5", "a.nc"):
        np.testing.assert_allclose(polyad.load(tmp_path / name), incomplete, atol=1e-3)


def test_load_rejects_pickled_zarr_array(tmp_path):
    options = {"shape": (2, 2), "dtype": float, "zarr_format": 2, "compressors": None}
    zarr.create_array(tmp_path / "a.zarr", **options)
    metadata = tmp_path / "a.zarr/.zarray"
    metadata.write_text(
        json.dumps(json.loads(metadata.read_text()) | {"compressor": {"id": "pickle"}})
    )
    with pytest.raises(polyad.InputError, match=r"a\.zarr.*pickle"):
        polyad.load(tmp_path / "a.zarr")


@pytest.mark.parametrize("mode_size", [800, 10**5])
def test_load_rejects_small_file_declaring_huge_shape(tmp_path, mode_size):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (mode_size,) * 3, "f8", chunks=(8, 8, 8))
    (tmp_path / "a.tns").write_text(f"tensor\n3\n{mode_size} {mode_size} {mode_size}\n1\n")
    for name, message in [("a.h5", "GB of memory"), ("a.tns", "ends early")]:
        with pytest.raises(polyad.InputError, match=message):
            polyad.load(tmp_path / name)
