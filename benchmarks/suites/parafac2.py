"""PARAFAC2 beside TensorLy, and its scaling."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

import polyad
from benchmarks.families.parafac2 import FAMILIES, draw_random_profiles, draw_shifting_peaks
from benchmarks.peers import prepare_tensorly_parafac2
from benchmarks.requirements import load_dataset, load_tensor, skip_if_unavailable
from benchmarks.tables import Table
from benchmarks.timing import (
    compute_dense_error,
    measure_median_seconds,
    measure_peak_bytes,
    time_fastest_peer,
)

PEER_TIMEOUT_SECONDS = 2.0


class Parafac2Case(NamedTuple):
    name: str
    build_slices: Callable
    rank: int = 3
    constraints: str | None = None


def make_synthetic_case(name, draw_problem=None, **settings):
    """Return a case drawn by `draw_problem`, or by the family `name`."""
    return Parafac2Case(
        name, lambda seed: (draw_problem or FAMILIES[name])(seed).slices, **settings
    )


def load_hplc_window(_seed):
    time = load_dataset("hplc")["time"]
    return list(load_tensor("hplc")[:, (time >= 16.5) & (time <= 17.1)])


CASES = {
    f"{case.name}, rank {case.rank}": case
    for case in [
        make_synthetic_case("random profiles"),
        make_synthetic_case("unequal heights"),
        make_synthetic_case("rank 5", rank=5),
        make_synthetic_case("collinear profiles"),
        make_synthetic_case("shifting peaks"),
        make_synthetic_case("peaks that shift apart", constraints="nonnegative"),
        make_synthetic_case("absent compounds", constraints="nonnegative"),
        make_synthetic_case("200 slices", partial(draw_random_profiles, shape=(200, 50, 30))),
        make_synthetic_case("50×200×100", partial(draw_random_profiles, shape=(50, 200, 100))),
        make_synthetic_case(
            "peaks, 60×300×150",
            partial(draw_shifting_peaks, shape=(60, 300, 150)),
            constraints="nonnegative",
        ),
        Parafac2Case("hplc, 16.5 to 17.1", load_hplc_window, rank=1),
        Parafac2Case("hplc, 16.5 to 17.1", load_hplc_window, rank=2),
        Parafac2Case("hplc", lambda _: list(load_tensor("hplc")), 2, "nonnegative"),
    ]
}


def compute_slice_error(slices, to_slices):
    return compute_dense_error(np.vstack(slices), lambda: np.vstack(to_slices()))


def prepare_fit(case, seed):
    slices = case.build_slices(seed)
    return partial(polyad.parafac2, slices, case.rank, constraints=case.constraints)


def print_peers(options):
    table = Table("case", "rank", "constraints", "explained", "polyad", "TensorLy", "ratio")
    ratios = []
    for label, case in options.select_cases(CASES):
        with skip_if_unavailable(label):
            slices, fit = case.build_slices(options.seed), prepare_fit(case, options.seed)
            seconds = measure_median_seconds(fit)
            target = compute_slice_error(slices, fit().to_slices)
            peers = {
                f"TensorLy, {init}": partial(
                    prepare_tensorly_parafac2, init=init, constraints=case.constraints
                )
                for init in ("random", "svd")
            }
            peer = time_fastest_peer(
                slices, case.rank, target, peers, compute_slice_error, PEER_TIMEOUT_SECONDS
            )
            ratios.append(peer.seconds / seconds)
            table.print_row(
                case.name,
                case.rank,
                case.constraints or "",
                f"{1 - target:.3%}",
                f"{1e3 * seconds:.3g} ms",
                f"{peer.bound_prefix}{1e3 * peer.seconds:.4g} ms",
                f"{peer.bound_prefix}{ratios[-1]:.3g}×",
            )
    if ratios:
        print(f"\nGeometric mean {statistics.geometric_mean(ratios):.3g}×")


def print_scaling(options):
    table = Table("operation", "shape", "data", "time", "peak memory")
    for shape in [(50, 200, 100), (500, 200, 100)]:
        if not options.is_selected(str(shape)):
            continue
        X = np.array(draw_shifting_peaks(options.seed, shape).slices)
        for name, call in {
            "parafac2, rank 3": partial(polyad.parafac2, X, 3),
            "5 clusters on the factor": partial(polyad.cluster, X, 5, mode=0, on="factor"),
        }.items():
            seconds, (peak_bytes, _) = measure_median_seconds(call), measure_peak_bytes(call)
            table.print_row(
                name,
                shape,
                f"{X.nbytes / 1e6:.3g} MB",
                f"{1e3 * seconds:.4g} ms",
                f"{peak_bytes / 1e6:.3g} MB",
            )


TABLES = {"peers": print_peers, "scaling": print_scaling}
WORKLOADS = {label: partial(prepare_fit, case) for label, case in CASES.items()} | {
    "20% missing, rank 3": partial(prepare_fit, make_synthetic_case("20% missing"))
}
