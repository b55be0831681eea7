"""Device arrays are never copied to the host implicitly. CUDA is used if it is available."""

import numpy as np
import pytest
import xarray as xr
from typer.testing import CliRunner

import polyad
from polyad.checks import copy_to_host
from polyad.cli.app import app
from polyad.sklearn import CP, TensorKMeans, Tucker
from polyad.tensors.on_device import SLAB_ENTRIES, DeviceTensor
from tests.support.generators import make_noisy_cp

torch = pytest.importorskip("torch")
X, _ = make_noisy_cp((12, 6, 8), 2, 30)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


@pytest.fixture(autouse=True)
def _forbid_implicit_copies(monkeypatch):
    """Make implicit conversion of CPU tensors to NumPy raise, as it does for GPU tensors."""

    def raise_type_error(*_, **__):
        raise TypeError("An implicit copy to the host.")

    monkeypatch.setattr(torch.Tensor, "__array__", raise_type_error)


@pytest.fixture(params=[*DEVICES, pytest.param("cupy", marks=needs_gpu)])
def copy_to_device(request):
    if request.param == "cupy":
        return pytest.importorskip("cupy").asarray
    return lambda values: torch.tensor(values, device=request.param)


def test_labelled_device_array_supports_fit_transform_and_validation(copy_to_device):
    data = polyad.LabelledTensor(copy_to_device(X), ("a", "b", "c"))
    fit = polyad.cp(data, 2)
    scores = copy_to_host(fit.transform(data.transpose("c", "a", "b")))
    assert scores == pytest.approx(copy_to_host(fit.scores()), abs=1e-4)
    assert polyad.certify(fit, data).is_optimal
    assert polyad.replicate(fit, data, n_splits=1).replicated.all()
    assert polyad.bootstrap(fit, data, n_resamples=3).standard_errors[1].max() < 0.1
    assert polyad.report(fit, data).findings
    assert fit.to_xarray().factor_b.values == pytest.approx(copy_to_host(fit.factors[1]))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("command", ["cp", "tucker --ranks 2", "cluster --n-clusters 2 --mode 0"])
def test_commands_write_reports_on_device(device, command, tmp_path):
    coords = [("a", range(12)), ("b", range(300, 306)), ("c", range(400, 408))]
    input_path = tmp_path / "x.nc"
    xr.DataArray(X, coords, name="v").to_netcdf(input_path)
    arguments = [
        *command.split(),
        str(input_path),
        "--device",
        device,
        "--report",
        str(tmp_path / "a.html"),
    ]
    assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0
    assert "<img" in (tmp_path / "a.html").read_text("utf-8")


def test_estimators_on_device_match_host(copy_to_device):
    data = copy_to_device(X)
    for estimator in (CP(), Tucker(), TensorKMeans(2)):
        assert estimator.fit(data).score(data) == pytest.approx(estimator.fit(X).score(X))
    assert TensorKMeans(2).fit(X).score(X) == pytest.approx(-TensorKMeans(2).fit(X).inertia_)
    assert Tucker().fit(data).transform(data).shape == (12, 4)
    model = CP().fit(data)
    restored = copy_to_host(model.inverse_transform(model.transform(data)))
    assert restored == pytest.approx(model.fit_.model.to_tensor(), abs=1e-4)


def test_slab_size_is_constant_with_short_modes():
    tensor = DeviceTensor(torch.empty((16,) * 8, device="meta"))
    sizes = [slab.numel() for *_, slab in tensor.iter_slabs(tensor.storage_order)]
    assert max(sizes) == SLAB_ENTRIES
    assert sum(sizes) == 16**8


@pytest.mark.parametrize("weights", [[3, 2, 1], [1, 1e-2, 1e-4]])
def test_cp_on_device_matches_host_in_single_precision(copy_to_device, weights):
    single = make_noisy_cp((30, 28, 26), 3, 110, weights=weights)[0].astype(np.float32)
    expected = polyad.cp(single, 3).relative_error
    assert polyad.cp(copy_to_device(single), 3).relative_error == pytest.approx(expected, 1e-2)


@pytest.mark.parametrize("device", DEVICES)
def test_cp_ignores_autocast(device):
    with torch.autocast(device, torch.bfloat16):
        fit = polyad.cp(torch.tensor(X, dtype=torch.float32, device=device), 2)
    assert fit.relative_error == pytest.approx(polyad.cp(X, 2).relative_error, 1e-5)


def test_cp_raises_input_error_on_out_of_memory(monkeypatch):
    def raise_out_of_memory(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch.Tensor, "to", raise_out_of_memory)
    with pytest.raises(polyad.InputError, match="too little free memory"):
        polyad.cp(torch.tensor(X, dtype=torch.float32), 2)


@needs_gpu
@pytest.mark.parametrize("function", [polyad.cp, polyad.tucker, polyad.cp_bounds])
def test_fit_raises_input_error_when_gpu_memory_is_exhausted(function):
    data = torch.randn((400, 400, 400), device="cuda")
    torch.cuda.empty_cache()
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**20) / total)
    try:
        with pytest.raises(polyad.InputError, match="too little free memory"):
            function(data, 2)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
