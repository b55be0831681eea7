"""Sequential HOSVD and HOOI, beside the peers."""

from functools import partial

import numpy as np

import polyad
from benchmarks.cases import TUCKER_CASES, UNUSUAL_TUCKER_CASES
from benchmarks.peer_comparison import PeerComparison, print_peer_table
from benchmarks.peers import prepare_pyttb_hosvd, select_hooi_peers
from benchmarks.requirements import import_optional, load_tensor
from benchmarks.tables import Table
from benchmarks.timing import time_fastest_peer, time_solver

ERROR_RTOL = 1e-6  # polyad's error may exceed the peer's by this fraction.


def compare_sthosvd(case, seed):
    X = case.build_tensor(seed)
    fit = partial(polyad.tucker, X, case.rank, solver="sthosvd")
    timing = time_solver("polyad", X, lambda: fit().to_tensor)
    peer_timing = time_solver("pyttb", X, prepare_pyttb_hosvd(X, case.rank))
    return PeerComparison(timing, peer_timing, peer_timing.error * (1 + ERROR_RTOL))


def compare_hooi(case, seed):
    X = case.build_tensor(seed)
    timing = time_solver("polyad", X, lambda: polyad.tucker(X, case.rank).to_tensor)
    ranks = np.broadcast_to(case.rank, X.ndim).tolist()
    peer_timing = time_fastest_peer(X, ranks, timing.error, select_hooi_peers(X))
    return PeerComparison(timing, peer_timing, peer_timing.error * (1 + ERROR_RTOL))


def count_stored_values(core, factors):
    return np.prod(core.shape) + sum(factor.size for factor in factors)


def print_compression(options):
    if not options.is_selected("indian_pines"):
        return
    X, pyttb = load_tensor("indian_pines"), import_optional("pyttb")
    fit = polyad.tucker(X, max_relative_error=0.05)
    peer_model = pyttb.hosvd(pyttb.tensor(X), 0.05, verbosity=0)
    Table("stored values at a relative error of 5%", "polyad", "pyttb's `hosvd`").print_row(
        "indian_pines",
        f"{fit.model.n_stored:,}",
        f"{count_stored_values(peer_model.core, peer_model.factor_matrices):,}",
    )


def prepare_fit(case, seed, **options):
    return partial(polyad.tucker, case.build_tensor(seed), case.rank, **options)


def prepare_compression(_seed):
    return partial(polyad.tucker, load_tensor("indian_pines"), max_relative_error=0.05)


TABLES = {
    "sthosvd": partial(print_peer_table, "sequential HOSVD", TUCKER_CASES, compare_sthosvd),
    "hooi": partial(print_peer_table, "HOOI", TUCKER_CASES, compare_hooi),
    "unusual": partial(
        print_peer_table, "HOOI, unusual shapes", UNUSUAL_TUCKER_CASES, compare_hooi
    ),
    "compression": print_compression,
}
WORKLOADS = {
    **{
        f"sequential HOSVD, {case.label}": partial(prepare_fit, case, solver="sthosvd")
        for case in TUCKER_CASES
    },
    **{
        f"HOOI, {case.label}": partial(prepare_fit, case)
        for case in [*TUCKER_CASES, *UNUSUAL_TUCKER_CASES]
    },
    "indian_pines, relative error 5%": prepare_compression,
}
