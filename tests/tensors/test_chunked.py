"""Dask arrays and lazily loaded files are read in chunks, in few passes."""

import os

import dask
import dask.array as da
import h5py
import numpy as np
import pytest
import xarray as xr
import zarr
from distributed import Client, LocalCluster

import polyad
from polyad.problems.input_validation import validate_data
from tests.support.cli import run_cli_json
from tests.support.generators import make_noisy_cp

X, _ = make_noisy_cp((60, 70, 80), 4, 20)
CHUNKS = (30, 35, 40)


class ReadCountingArray:
    """An array that counts the entries that are read from it."""

    shape = X.shape
    dtype = X.dtype
    ndim = X.ndim
    n_read = 0

    def __getitem__(self, index):
        self.n_read += X[index].size
        return X[index]


@pytest.fixture(scope="module")
def array_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("large")
    np.save(directory / "x.npy", np.asfortranarray(X))
    zarr.create_array(directory / "x.zarr", data=X, chunks=CHUNKS)
    xr.DataArray(X, name="x").to_netcdf(directory / "x.nc", engine="h5netcdf")
    with h5py.File(directory / "x.h5", "w") as file:
        file.create_dataset("x", data=X, chunks=CHUNKS)
    return directory


@pytest.fixture
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with LocalCluster(n_workers=2, processes=True, **options) as cluster, Client(cluster) as client:
        yield client


def test_tucker_bounds_of_long_dask_mode_match_dense():
    values, _ = make_noisy_cp((1000, 35, 35), 3, 10)
    bounds, expected = (
        polyad.tucker_bounds(d, (3, None, None)) for d in (da.array(values), values)
    )
    assert bounds.lower == pytest.approx(expected.lower)


def test_dask_array_is_never_fully_materialized(monkeypatch):
    monkeypatch.setattr("polyad.tensors.backend.WORKSPACE_BYTES", 2000)
    values, _ = make_noisy_cp((4,) * 5, 2, 30)
    with pytest.raises(polyad.InputError, match="all of the Dask array"):
        polyad.tucker(da.array(values), 4)
    assert validate_data(da.array(values)).tensor.sketch_bases(2) is None


@pytest.mark.parametrize(
    ("decompose", "max_passes"),
    [
        (lambda data: polyad.cp(data, 4), 6),
        (lambda data: polyad.tucker(data, 4, solver="sthosvd"), 3),
        (lambda data: polyad.tucker(data, 4), 7),
    ],
)
def test_fit_reads_data_in_few_passes(decompose, max_passes):
    source = ReadCountingArray()
    with dask.config.set(scheduler="synchronous"):
        fit = decompose(da.from_array(source, CHUNKS, name=False))
    assert source.n_read <= max_passes * X.size
    assert fit.squared_error == pytest.approx(decompose(X).squared_error, rel=2e-6)


@pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)
def test_distributed_cp_reads_files_and_recovers_from_worker_failure(
    array_directory, client, monkeypatch
):
    expected = pytest.approx(polyad.cp(X, 4).squared_error, rel=2e-6)
    monkeypatch.setattr("polyad.io.stored.CHUNK_BYTES", X.nbytes // 8)
    for name in ("x.npy", "x.zarr", "x.h5", "x.nc"):
        assert (
            polyad.cp(polyad.load(array_directory / name, lazy=True), 4).squared_error == expected
        )
    assert all(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
    address = client.scheduler.address
    assert (
        run_cli_json("cp", array_directory / "x.zarr", "--rank", 4, "--scheduler", address)[
            "squared_error"
        ]
        == expected
    )

    counter_path = array_directory / "tally"

    def exit_worker_once(chunk):
        with counter_path.open("a") as stream:
            stream.write(".")
        if counter_path.stat().st_size > 18 and not (array_directory / "killed").exists():
            (array_directory / "killed").touch()
            os._exit(1)
        return chunk

    chunked = da.from_zarr(array_directory / "x.zarr")
    assert (
        polyad.cp(chunked.map_blocks(exit_worker_once, meta=chunked._meta), 4).squared_error
        == expected
    )
    assert (array_directory / "killed").exists()


def test_cp_command_runs_on_device(array_directory):
    pytest.importorskip("torch")
    output = run_cli_json(
        "cp",
        array_directory / "x.npy",
        "--rank",
        4,
        "--device",
        "cpu",
        "--report",
        array_directory / "a.html",
    )
    assert output["squared_error"] == pytest.approx(polyad.cp(X, 4).squared_error, rel=2e-6)
