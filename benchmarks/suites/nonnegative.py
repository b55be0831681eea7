"""Non-negative CP, beside the peers."""

from functools import partial

from benchmarks import peers
from benchmarks.cases import NONNEGATIVE_CASES
from benchmarks.peer_comparison import build_cp_workloads, compare_cp, print_peer_table

compare_case = partial(compare_cp, select_peers=lambda _: peers.NONNEGATIVE)

TABLES = {"peers": partial(print_peer_table, "non-negative", NONNEGATIVE_CASES, compare_case)}
WORKLOADS = build_cp_workloads(NONNEGATIVE_CASES)
