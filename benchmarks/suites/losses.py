"""The Poisson loss beside the peers, and the scaling of the Poisson and Huber losses."""

import itertools
import statistics
from functools import partial

import numpy as np
from scipy.sparse import coo_array

import polyad
from benchmarks.families.generators import make_cp_sampler, with_outliers
from benchmarks.peers import convert_to_pyttb_sparse, seed_global_rng
from benchmarks.requirements import get_data_path, import_optional, skip_if_unavailable
from benchmarks.tables import Table
from benchmarks.timing import measure_peak_bytes, suppress_native_stdout, time_call

RANK = 10
MAX_ENRON_DEVIANCE = 1.002 * 405_500  # Within 0.2% of the target.
PEER_TIMEOUT_SECONDS = 30
SCALING_LOSSES = {
    "100,000 counts": "poisson",
    "1,000,000 counts": "poisson",
    "70³, 3 MB": "huber",
    "150³, 27 MB": "huber",
}


def load_enron():
    return polyad.load(get_data_path("data/enron.tns")).data.tocoo().astype(float)


def compute_deviance(X, weights, factors):
    """Return the Poisson deviance of a CP model on the sparse counts X, computed without polyad."""
    rows = [factor[indices] for factor, indices in zip(factors, X.coords, strict=True)]
    rates = np.maximum(np.prod(rows, axis=0) @ weights, 1e-10)
    total_rate = np.prod([factor.sum(axis=0) for factor in factors], axis=0) @ weights
    return 2 * (X.data @ np.log(X.data / rates) - X.data.sum() + total_rate)


def fit_cp_apr(pyttb, tensor, seed):
    seed_global_rng(seed)
    return pyttb.cp_apr(tensor, RANK, maxiters=100, printitn=0)[0]


def fit_gcp(pygenten, tensor, seed):
    options = {"type": "poisson", "printitn": 0, "seed": seed + 1, "gcp_seed": seed + 1}
    model = pygenten.gcp_sgd(pygenten.make_gt_sptensor(tensor), rank=RANK, **options)[0]
    return pygenten.make_ttb_ktensor(model, copy=True)


def time_restarts(X, fit, first_seed):
    """Restart `fit` until MAX_ENRON_DEVIANCE or the timeout; return the seconds and deviance."""
    tensor = convert_to_pyttb_sparse(X)
    seeds, total_seconds, min_deviance = itertools.count(first_seed), 0.0, np.inf
    while min_deviance > MAX_ENRON_DEVIANCE and total_seconds <= PEER_TIMEOUT_SECONDS:
        with suppress_native_stdout():
            seconds, model = time_call(partial(fit, tensor, next(seeds)))
        total_seconds += seconds
        min_deviance = min(min_deviance, compute_deviance(X, model.weights, model.factor_matrices))
    return total_seconds, min_deviance


def print_peers(options):
    if not options.is_selected("enron"):
        return
    table, X = Table("enron, rank 10", "seconds", "deviance", "ratio"), load_enron()
    polyad.cp(X, 2, loss="poisson")  # Loads the compiled kernels.
    runs = [time_call(partial(polyad.cp, X, RANK, loss="poisson", rng=seed)) for seed in range(5)]
    polyad_seconds = statistics.median(seconds for seconds, _ in runs)
    table.print_row(
        "polyad: median time and worst deviance of five seeds",
        f"{polyad_seconds:.2g}",
        f"{max(compute_deviance(X, *fit) for _, fit in runs):,.0f}",
        "",
    )
    for name, module_name, fit, first_seeds in [
        ("pyttb `cp_apr`", "pyttb", fit_cp_apr, (0, 100, 200)),
        ("pygenten GCP", "pygenten", fit_gcp, (0,)),
    ]:
        with skip_if_unavailable(name):
            fit_peer = partial(fit, import_optional(module_name))
            results = sorted(time_restarts(X, fit_peer, seed) for seed in first_seeds)
            seconds, deviance = results[len(results) // 2]
            prefix = "" if deviance <= MAX_ENRON_DEVIANCE else "≥ "
            ratio = seconds / polyad_seconds
            table.print_row(
                name, f"{prefix}{seconds:.2g}", f"{deviance:,.0f}", f"{prefix}{ratio:.0f}×"
            )


def draw_events(rng, event_count, size=2000):
    factors = [rng.gamma(0.1, size=(size, RANK)) for _ in range(3)]
    coordinates = [
        np.concatenate([rng.choice(size, event_count // RANK, p=p / p.sum()) for p in factor.T])
        for factor in factors
    ]
    return coo_array((np.ones(event_count), tuple(coordinates)), (size,) * 3)


def prepare_scaling_fit(case_name, seed):
    """Return the fit of one case. All four tensors are drawn, since they share a generator."""
    rng = np.random.default_rng(seed)
    samplers = [make_cp_sampler(3, (size, size), (RANK, RANK), 0.1) for size in (70, 150)]
    dense_tensors = [with_outliers(sampler)(rng).X for sampler in samplers]
    count_tensors = [draw_events(rng, event_count) for event_count in (10**5, 10**6)]
    tensors = dict(zip(SCALING_LOSSES, [*count_tensors, *dense_tensors], strict=True))
    return partial(polyad.cp, tensors[case_name], RANK, loss=SCALING_LOSSES[case_name])


def print_scaling(options):
    table = Table("rank 10", "data", "seconds", "peak extra memory")
    for name, loss in options.select_cases(SCALING_LOSSES):
        fit = prepare_scaling_fit(name, options.seed)
        fit(max_iter=2)  # Loads the compiled kernels.
        peak_bytes, (seconds, _) = measure_peak_bytes(partial(time_call, fit))
        table.print_row(loss, name, f"{seconds:.2g}", f"{peak_bytes / 1e6:.0f} MB")


TABLES = {"peers": print_peers, "scaling": print_scaling}
WORKLOADS = {
    "poisson, enron": lambda _: partial(polyad.cp, load_enron(), RANK, loss="poisson"),
    "poisson, 100,000 counts": partial(prepare_scaling_fit, "100,000 counts"),
    "huber, 70³": partial(prepare_scaling_fit, "70³, 3 MB"),
}
