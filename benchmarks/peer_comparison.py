"""The table of polyad beside its fastest peer, which the CP and Tucker suites share."""

import statistics
from dataclasses import dataclass
from functools import partial

import polyad
from benchmarks.requirements import skip_if_unavailable
from benchmarks.tables import Table
from benchmarks.timing import Timing, compute_error_threshold, time_fastest_peer, time_solver


@dataclass(frozen=True)
class PeerComparison:
    polyad_timing: Timing
    peer_timing: Timing
    max_polyad_error: float
    is_degenerate: bool = False


def prepare_cp_fit(X, case):
    """Return the fit to time, and whether it is degenerate.

    A degenerate fit is timed with ridge=0, since no peer regularises it.
    """
    fit = partial(polyad.cp, X, case.rank, **case.options)
    is_degenerate = fit().ridge > 0
    return partial(fit, ridge=0) if is_degenerate else fit, is_degenerate


def build_cp_workloads(cases):
    def prepare_workload(case, seed):
        return prepare_cp_fit(case.build_tensor(seed), case)[0]

    return {case.label: partial(prepare_workload, case) for case in cases}


def compare_cp(case, seed, select_peers):
    """Time `polyad.cp` and the fastest of `select_peers(X)` to the target of `case`."""
    target, X = case.compute_target(seed), case.build_tensor(seed)
    fit, is_degenerate = prepare_cp_fit(X, case)
    polyad_timing = time_solver("polyad", X, lambda: fit().to_tensor)
    target = target or polyad_timing.error
    peer_timing = time_fastest_peer(X, case.rank, target, select_peers(X))
    max_error = compute_error_threshold(target)
    return PeerComparison(polyad_timing, peer_timing, max_error, is_degenerate)


def print_peer_table(title, cases, compare, options):
    """Print a row for the PeerComparison `compare(case, seed)` of each selected case."""
    table = Table(title, "rank", "polyad", "J/‖X‖²", "fastest peer", "J/‖X‖²", "ratio")
    ratios = []
    for label, case in options.select_cases({case.label: case for case in cases}):
        with skip_if_unavailable(label):
            comparison = compare(case, options.seed)
            timing, peer = comparison.polyad_timing, comparison.peer_timing
            ratio = peer.seconds / timing.seconds
            if peer.has_reached_target:
                ratios.append(ratio)
            is_accurate = timing.error <= comparison.max_polyad_error
            table.print_row(
                f"{case.name} †" if comparison.is_degenerate else case.name,
                case.rank,
                f"{timing.seconds:.3g} s",
                f"{timing.error:.6g}{'' if is_accurate else ' MISSED'}",
                f"{peer.seconds:.3g} s, {peer.solver}",
                f"{peer.error:.6g}" if peer.has_reached_target else "",
                f"{peer.bound_prefix}{ratio:.1f}×",
            )
    if ratios:
        mean_ratio = statistics.geometric_mean(ratios)
        print(f"\nGeometric mean {mean_ratio:.1f}×, minimum {min(ratios):.1f}×")
