"""Adapters that give the peer libraries one interface.

`prepare_*(X, rank)` imports the library and converts the data, outside the timed region. It returns
`run(iteration_count, seed)`, which fits and returns a function that reconstructs the model.
"""

import contextlib
import io
from functools import partial

import numpy as np

from benchmarks.requirements import import_optional

# TensorLy disables its line search at tol=0.
LINE_SEARCH_OPTIONS = {"init": "random", "tol": 1e-300, "linesearch": True}


def seed_global_rng(seed):
    """Seed NumPy's global state, from which pyttb and TensorFox draw."""
    np.random.seed(seed)  # noqa: NPY002


def convert_to_pyttb_sparse(X):
    coordinates = np.ascontiguousarray(np.transpose(X.coords), np.int64)
    return import_optional("pyttb").sptensor(coordinates, X.data[:, None], X.shape)


def prepare_tensorly(X, rank, method, **options):
    decompose = getattr(import_optional("tensorly.decomposition"), method)
    if np.isnan(X).any():
        X, options = np.nan_to_num(X), options | {"mask": (~np.isnan(X)).astype(float)}

    def run(iteration_count, seed):
        model = decompose(X, rank, n_iter_max=iteration_count, random_state=seed, **options)
        return model.to_tensor

    return run


def prepare_tensorly_parafac2(slices, rank, init, constraints):
    parafac2 = import_optional("tensorly.decomposition").parafac2
    reconstruct = import_optional("tensorly.parafac2_tensor").parafac2_to_slices
    options = {"init": init, "nn_modes": [0, 2] if constraints else None, "tol": 1e-14}

    def run(iteration_count, seed):
        model = parafac2(slices, rank, iteration_count, random_state=seed, **options)
        return partial(reconstruct, model)

    return run


def prepare_tensortools(X, rank, method):
    decompose = getattr(import_optional("tensortools"), method)
    options = {"tol": -np.inf, "verbose": False}
    if np.isnan(X).any():
        X, options = np.nan_to_num(X), options | {"mask": ~np.isnan(X)}

    def run(iteration_count, seed):
        fit = decompose(X, rank, max_iter=iteration_count, random_state=seed, **options)
        return fit.factors.full

    return run


def prepare_pyttb(X, rank, method):
    pyttb = import_optional("pyttb")
    decompose, tensor = getattr(pyttb, method), pyttb.tensor(X)

    def run(iteration_count, seed):
        seed_global_rng(seed)
        model, *_ = decompose(tensor, rank, maxiters=iteration_count, stoptol=0, printitn=0)
        return model.double

    return run


def prepare_pyttb_hosvd(X, ranks):
    """Return a function of no arguments, since the HOSVD does not iterate."""
    pyttb = import_optional("pyttb")
    tensor = pyttb.tensor(X)
    return lambda: pyttb.hosvd(tensor, tol=0, ranks=list(ranks), verbosity=0).double


def run_pygenten_als(pygenten, tensor, rank, iteration_count, seed):
    model, *_ = pygenten.cp_als(
        tensor, rank=rank, maxiters=iteration_count, tol=0.0, printitn=0, seed=seed + 1
    )
    return pygenten.make_ttb_ktensor(model, copy=True)


def prepare_pygenten_dense(X, rank):
    pygenten = import_optional("pygenten")
    tensor = pygenten.make_gt_tensor(import_optional("pyttb").tensor(X), copy=True)

    def run(iteration_count, seed):
        return run_pygenten_als(pygenten, tensor, rank, iteration_count, seed).double

    return run


def prepare_pygenten_sparse(X, rank):
    """Return a `run` whose result is (weights, factors): the dense tensor would be too large."""
    pygenten = import_optional("pygenten")
    tensor = pygenten.make_gt_sptensor(convert_to_pyttb_sparse(X))

    def run(iteration_count, seed):
        model = run_pygenten_als(pygenten, tensor, rank, iteration_count, seed)
        return model.weights, model.factor_matrices

    return run


def prepare_tensorfox(X, rank):
    tensorfox, tensorly = import_optional("TensorFox"), import_optional("tensorly")
    options = dict.fromkeys(("tol", "tol_step", "tol_improv", "tol_grad", "display"), 0)

    def run(iteration_count, seed):
        seed_global_rng(seed)
        with contextlib.redirect_stdout(io.StringIO()):
            factors, _ = tensorfox.cpd(X, rank, {"maxiter": iteration_count, **options})
        return lambda: tensorly.cp_to_tensor((None, factors))

    run(2, seed=0)  # Compiles its kernels.
    return run


TENSORLY_CP = {
    "TensorLy, line search": partial(prepare_tensorly, method="parafac", **LINE_SEARCH_OPTIONS),
    "TensorLy, SVD": partial(prepare_tensorly, method="parafac", init="svd", tol=0),
}
MISSING = {**TENSORLY_CP, "tensortools": partial(prepare_tensortools, method="mcp_als")}
NONNEGATIVE_MISSING = {"tensortools HALS": partial(prepare_tensortools, method="ncp_hals")}
_prepare_tensorly_hals = partial(prepare_tensorly, method="non_negative_parafac_hals", tol=0)
NONNEGATIVE = {
    **NONNEGATIVE_MISSING,
    "tensortools BCD": partial(prepare_tensortools, method="ncp_bcd"),
    "TensorLy HALS, random": partial(_prepare_tensorly_hals, init="random"),
    "TensorLy HALS, SVD": partial(_prepare_tensorly_hals, init="svd"),
}


def select_cp_peers(X):
    """Return the peers for unconstrained CP. All but TensorLy need float64 and order 3 or more."""
    if X.ndim == 2 or X.dtype != float:
        return dict(TENSORLY_CP)
    return {
        "pyttb": partial(prepare_pyttb, method="cp_als"),
        "TensorFox": prepare_tensorfox,
        **TENSORLY_CP,
        "tensortools": partial(prepare_tensortools, method="cp_als"),
        "pygenten": prepare_pygenten_dense,
    }


def select_hooi_peers(X):
    """Return the peers for HOOI. pyttb rejects complex data, and forms each mode's Gram matrix."""
    peers = {"TensorLy": partial(prepare_tensorly, method="tucker", init="random", tol=0)}
    if not np.iscomplexobj(X) and max(X.shape) < 10_000:
        peers["pyttb"] = partial(prepare_pyttb, method="tucker_als")
    return peers
