"""CP of a PyTorch tensor beside TensorLy, on a CUDA device if there is one."""

from functools import partial

import polyad
from benchmarks.requirements import import_optional
from benchmarks.tables import Table
from benchmarks.timing import measure_median_seconds, time_fastest_peer

RANK = 32


def draw_device_tensor(torch, size, device, seed):
    """Return a float32 CP model plus noise at 20 dB."""
    truth = polyad.random_model((size,) * 3, RANK, rng=seed)
    weights, *factors = (
        torch.tensor(array, dtype=torch.float32, device=device)
        for array in (truth.weights, *truth.factors)
    )
    X = torch.einsum("ir,jr,kr->ijk", factors[0] * weights, *factors[1:])
    generator = torch.Generator(device).manual_seed(seed)
    X += 0.1 * X.std() * torch.randn(X.shape, device=device, generator=generator)
    return X


def compute_device_error(X, model):
    reconstruction = import_optional("tensorly").cp_to_tensor(model)
    return float(((X - reconstruction) ** 2).sum() / (X**2).sum())


def prepare_tensorly(X, rank, init):
    parafac = import_optional("tensorly.decomposition").parafac

    def run(iteration_count, seed):
        model = parafac(X, rank, n_iter_max=iteration_count, init=init, tol=0, random_state=seed)
        float(model.factors[0][0, 0])  # Synchronises with the device.
        return model

    return run


def print_peers(options):
    torch, tensorly = import_optional("torch"), import_optional("tensorly")
    device, size = ("cuda", 1000) if torch.cuda.is_available() else ("cpu", 200)
    name = f"{size}³ on {torch.cuda.get_device_name() if device == 'cuda' else 'the CPU'}"
    if not options.is_selected(name):
        return
    X = draw_device_tensor(torch, size, device, options.seed)
    fit = partial(polyad.cp, X, RANK)
    peers = {
        f"TensorLy, {init}": partial(prepare_tensorly, init=init) for init in ("random", "svd")
    }
    with tensorly.backend_context("pytorch"):
        seconds, error = measure_median_seconds(fit), compute_device_error(X, tuple(fit()))
        peer = time_fastest_peer(X, RANK, error, peers, compute_device_error)
    Table("float32, rank 32", "polyad", "J/‖X‖²", "TensorLy on PyTorch", "ratio").print_row(
        name,
        f"{seconds:.2g} s",
        f"{error:.6f}",
        f"{peer.bound_prefix}{peer.seconds:.2g} s",
        f"{peer.bound_prefix}{peer.seconds / seconds:.1f}×",
    )


TABLES = {"peers": print_peers}
