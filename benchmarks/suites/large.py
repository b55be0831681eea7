"""Sparse, out-of-core and PyTorch data: time beside pygenten, and time and memory by size."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from scipy.sparse import coo_array

import polyad
from benchmarks.peers import prepare_pygenten_sparse
from benchmarks.requirements import get_data_path, import_optional, skip_if_unavailable
from benchmarks.tables import Table
from benchmarks.timing import (
    measure_median_seconds,
    measure_peak_bytes,
    suppress_native_stdout,
    time_call,
    time_fastest_peer,
)

RANK = 16
SPARSE_SHAPE = (20_000, 10_000, 1000)
ZARR_RANK = 10
ZARR_CHUNK_SIZE = 200


def draw_sparse_tensor(entry_count, seed):
    """Return RANK noisy dense blocks that hold half the entries, plus uniformly random entries."""
    rng, block_size = np.random.default_rng(seed), round((entry_count / 2 / RANK) ** (1 / 3))
    coordinates, values = [], []
    for _ in range(RANK):
        supports = [rng.choice(size, block_size, replace=False) for size in SPARSE_SHAPE]
        coordinates.append([grid.ravel() for grid in np.meshgrid(*supports, indexing="ij")])
        vectors = [rng.uniform(0.5, 1.5, (block_size, 1)) for _ in SPARSE_SHAPE]
        block = polyad.CPModel(None, vectors).to_tensor()
        values.append(block.ravel() + 0.1 * rng.standard_normal(block.size))
    remaining_count = entry_count - RANK * block_size**3
    coordinates.append([rng.integers(size, size=remaining_count) for size in SPARSE_SHAPE])
    values.append(rng.uniform(0, 1, remaining_count))
    X = coo_array((np.concatenate(values), tuple(np.hstack(coordinates))), shape=SPARSE_SHAPE)
    X.sum_duplicates()
    return X


def draw_torch_tensor(size, seed):
    signal = polyad.random_model((size,) * 3, RANK, rng=seed).to_tensor()
    X = polyad.add_noise(signal.astype(np.float32), 20, rng=1)
    return import_optional("torch").from_numpy(X)


SPARSE_TENSORS = {
    "20000×10000×1000, 2M entries": partial(draw_sparse_tensor, 2_000_000),
    "med.tns": lambda _: polyad.load(get_data_path("files/tns/med.tns")).data,
}
SCALING_TENSORS = {
    "sparse, 200,000 entries": partial(draw_sparse_tensor, 200_000),
    "sparse, 2,000,000 entries": partial(draw_sparse_tensor, 2_000_000),
    "PyTorch on the CPU, 200³ float32": partial(draw_torch_tensor, 200),
    "PyTorch on the CPU, 431³ float32": partial(draw_torch_tensor, 431),
}


def compute_sparse_error(X, model):
    """Return J/‖X‖² of a CP model, computed without polyad."""
    weights, factors = model
    rows = [factor[indices] for factor, indices in zip(factors, X.coords, strict=True)]
    inner_product = X.data @ (np.prod(rows, axis=0) @ weights)
    model_squared_norm = weights @ np.prod([f.T @ f for f in factors], axis=0) @ weights
    return 1 + (model_squared_norm - 2 * inner_product) / (X.data @ X.data)


def run_sweeps(X, sweep_count):
    return polyad.cp(X, RANK, solver="als", init="random", n_init=1, tol=0, max_iter=sweep_count)


def measure_sweep_seconds(run):
    """Return the seconds per sweep, from the difference between 13 and 3 sweeps."""
    return (measure_median_seconds(partial(run, 13)) - measure_median_seconds(partial(run, 3))) / 10


def print_sparse(options):
    sweep_headings = "sweep", "pygenten's sweep", "ratio"
    table = Table("sparse, rank 16", *sweep_headings, "fit", "J/‖X‖²", "pygenten's fit", "ratio")
    for name, build_tensor in options.select_cases(SPARSE_TENSORS):
        with skip_if_unavailable(name):
            X = build_tensor(options.seed)
            with suppress_native_stdout():
                run_peer = partial(prepare_pygenten_sparse(X, RANK), seed=0)
                sweep_seconds = measure_sweep_seconds(partial(run_sweeps, X))
                peer_sweep_seconds = measure_sweep_seconds(run_peer)
            fit = partial(polyad.cp, X, RANK)
            seconds, error = measure_median_seconds(fit), compute_sparse_error(X, fit())
            peers = {"pygenten": prepare_pygenten_sparse}
            peer = time_fastest_peer(X, RANK, error, peers, compute_sparse_error)
            table.print_row(
                name,
                f"{sweep_seconds:.2g} s",
                f"{peer_sweep_seconds:.2g} s",
                f"{peer_sweep_seconds / sweep_seconds:.1f}×",
                f"{seconds:.2g} s",
                f"{error:.5f}",
                f"{peer.bound_prefix}{peer.seconds:.2g} s",
                f"{peer.bound_prefix}{peer.seconds / seconds:.1f}×",
            )


def print_completion(options):
    cases = options.select_cases({"free": None, "nonnegative": "nonnegative"})
    if not cases:
        return
    table = Table(
        "10⁴×10⁴×10³, 5M entries, rank 10", "seconds", "peak extra memory", "held-out error"
    )
    rng, shape = np.random.default_rng(options.seed), (10**4, 10**4, 10**3)
    truth = polyad.CPModel(None, [rng.random((size, 10)) for size in shape])
    flat_indices = rng.choice(np.prod(shape), 5 * 10**6 + 10**5, replace=False)
    held_out, observed = np.split(np.array(np.unravel_index(flat_indices, shape)), [10**5], axis=1)
    values = polyad.add_noise(truth.entries(observed), 35, rng=rng)
    X, expected = coo_array((values, tuple(observed)), shape=shape), truth.entries(held_out)
    for name, constraints in cases:
        call = partial(polyad.cp, X, 10, mask="stored", constraints=constraints)
        peak_bytes, (seconds, fit) = measure_peak_bytes(partial(time_call, call))
        error = np.linalg.norm(fit.predict(held_out.T) - expected) / np.linalg.norm(expected)
        table.print_row(name, f"{seconds:.3g}", f"{peak_bytes / 1e9:.2f} GB", f"{error:.2g}")


def print_scaling(options):
    table = Table("CP of rank 16", "data", "seconds", "peak extra memory")
    for name, build_tensor in options.select_cases(SCALING_TENSORS):
        with skip_if_unavailable(name):
            X = build_tensor(options.seed)
            arrays = [X.data, *X.coords] if isinstance(X, coo_array) else [X]
            fit = partial(polyad.cp, X, RANK)
            seconds, (peak_bytes, _) = measure_median_seconds(fit), measure_peak_bytes(fit)
            data_size = f"{sum(array.nbytes for array in arrays) / 1e6:.0f} MB"
            table.print_row(name, data_size, f"{seconds:.2g}", f"{peak_bytes / 1e6:.0f} MB")


def write_zarr(path, shape, seed):
    """Write a CP model plus noise at 20 dB, and return the squared error of the true model."""
    truth, rng = polyad.random_model(shape, ZARR_RANK, rng=seed), np.random.default_rng([seed, 1])
    noise_std, squared_error = 0.1 * np.linalg.norm(truth.weights) / np.prod(shape) ** 0.5, 0.0
    store = import_optional("zarr").create_array(
        path, shape=shape, chunks=(ZARR_CHUNK_SIZE,) * 3, dtype=float, compressors=None
    )
    for chunk_index in np.ndindex(store.cdata_shape):
        region = tuple(slice(ZARR_CHUNK_SIZE * i, ZARR_CHUNK_SIZE * (i + 1)) for i in chunk_index)
        factors = [factor[rows] for factor, rows in zip(truth.factors, region, strict=True)]
        signal = polyad.CPModel(truth.weights, factors).to_tensor()
        noise = noise_std * rng.standard_normal(signal.shape)
        store[region] = signal + noise
        squared_error += float(np.vdot(noise, noise))
    return squared_error


def read_peak_resident_bytes():
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def print_zarr(options):
    table = Table(
        "Zarr, rank 10, two workers of 1.5 GB",
        "one read",
        "fit",
        "fit ÷ read",
        "J over the true model's",
        "peak memory of a worker",
    )
    cluster_options = {"threads_per_worker": 1, "memory_limit": "1.5GB", "dashboard_address": None}
    cases = {f"{size}³, {8e-9 * size**3:.1f} GB": size for size in (464, 1000)}
    for name, size in options.select_cases(cases):
        dask_array, distributed = import_optional("dask.array"), import_optional("distributed")
        with (
            TemporaryDirectory() as directory,
            distributed.LocalCluster(n_workers=2, host="127.0.0.1", **cluster_options) as cluster,
            distributed.Client(cluster) as client,
        ):
            path = Path(directory, "x.zarr")
            true_error = write_zarr(path, (size,) * 3, options.seed)
            X = polyad.load(path, lazy=True)
            polyad.cp(dask_array.ones((4, 4, 4), chunks=2), 1)  # The workers import polyad.
            read_seconds = min(time_call(X.data.sum().compute)[0] for _ in range(2))
            fit_seconds, fit = time_call(partial(polyad.cp, X, ZARR_RANK))
            peak_bytes = max(client.run(read_peak_resident_bytes).values())
        table.print_row(
            name,
            f"{read_seconds:.2g} s",
            f"{fit_seconds:.3g} s",
            f"{fit_seconds / read_seconds:.1f}×",
            f"{fit.squared_error / true_error:.5f}",
            f"{peak_bytes / 1e9:.2f} GB",
        )


def prepare_fit(tensor_name, seed):
    return partial(polyad.cp, SCALING_TENSORS[tensor_name](seed), RANK)


def prepare_sweeps(tensor_name, seed):
    return partial(run_sweeps, SPARSE_TENSORS[tensor_name](seed), 13)


TABLES = {
    "sparse": print_sparse,
    "completion": print_completion,
    "zarr": print_zarr,
    "scaling": print_scaling,
}
WORKLOADS = {
    name: partial(prepare_fit, name)
    for name in ("sparse, 200,000 entries", "PyTorch on the CPU, 200³ float32")
} | {f"{name}, 13 sweeps": partial(prepare_sweeps, name) for name in SPARSE_TENSORS}
