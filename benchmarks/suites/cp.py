"""Unconstrained CP of complete data, beside the peers."""

from functools import partial

import polyad
from benchmarks.cases import CP_CASES, UNUSUAL_CP_CASES
from benchmarks.peer_comparison import build_cp_workloads, compare_cp, print_peer_table
from benchmarks.peers import select_cp_peers
from benchmarks.requirements import load_tensor


def select_unusual_peers(X):
    """Return the CP peers but TensorFox, which takes minutes per case at high rank."""
    return {name: peer for name, peer in select_cp_peers(X).items() if name != "TensorFox"}


def prepare_regularized_fit(dataset_name, rank, _seed):
    """Return the default fit of a degenerate case, which the tables time with ridge=0."""
    return partial(polyad.cp, load_tensor(dataset_name), rank)


compare_standard_case = partial(compare_cp, select_peers=select_cp_peers)
compare_unusual_case = partial(compare_cp, select_peers=select_unusual_peers)

TABLES = {
    "standard": partial(print_peer_table, "CP", CP_CASES, compare_standard_case),
    "unusual": partial(print_peer_table, "unusual shapes", UNUSUAL_CP_CASES, compare_unusual_case),
}
WORKLOADS = build_cp_workloads([*CP_CASES, *UNUSUAL_CP_CASES]) | {
    f"{name}, rank {rank}, default ridge": partial(prepare_regularized_fit, name, rank)
    for name, rank in [("att_faces", 8), ("covid_serology", 3)]
}
