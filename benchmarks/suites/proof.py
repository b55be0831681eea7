"""How often `certify` proves a fit optimal, its cost, and its bound with missing entries."""

from collections.abc import Callable
from functools import partial
from statistics import median
from typing import NamedTuple

import numpy as np

import polyad
from benchmarks.cases import draw_noisy_cp
from benchmarks.requirements import load_dataset, load_tensor, skip_if_unavailable
from benchmarks.tables import Table, format_shape
from benchmarks.timing import time_repeated_calls

MAX_TIMED_PROBLEMS = 5


class ProofCase(NamedTuple):
    name: str
    rank: int
    build_tensor: Callable
    problem_count: int | None = None  # None for a data set, which has no seed.


def make_synthetic_case(shape, rank, snr, problem_count, **model_options):
    def build_tensor(seed):
        return draw_noisy_cp(shape, rank, snr, seed, **model_options)[0]

    details = [
        value if key == "field" else f"{key} {value}" for key, value in model_options.items()
    ]
    name = ", ".join([format_shape(shape), *details, f"{snr} dB"])
    return ProofCase(name, rank, build_tensor, problem_count)


def make_measured_case(dataset_name, rank):
    return ProofCase(dataset_name, rank, lambda _: load_tensor(dataset_name))


CASES = {
    f"{case.name}, rank {case.rank}": case
    for case in [
        make_synthetic_case((10, 10, 10), 5, 30, 40, field="complex"),
        make_synthetic_case((10, 10, 10), 5, 20, 200, field="complex"),
        make_synthetic_case((10, 10, 10), 5, 15, 40, field="complex"),
        make_synthetic_case((30, 30, 30), 5, 10, 30),
        make_synthetic_case((30, 30, 30), 5, 5, 100),
        make_synthetic_case((30, 30, 30), 5, 0, 10),
        make_synthetic_case((30, 30, 30), 5, 30, 20, congruence=0.9),
        make_synthetic_case((20, 20, 20, 20), 4, 10, 10),
        make_synthetic_case((100, 100, 100), 10, 10, 3),
        make_synthetic_case((100, 100, 100), 20, 20, 2),
        make_synthetic_case((250, 250, 250), 10, 10, 1),
        *(make_measured_case("amino", rank) for rank in (2, 3, 4)),
        *(make_measured_case("att_faces", rank) for rank in (1, 2)),
    ]
}
# The rank and the constraints for each data set with missing entries.
INCOMPLETE_CASES = {
    "sugar": (4, None),
    "kinetic": (4, None),
    "portsurvey": (6, "nonnegative"),
    "dorrit": (4, "nonnegative"),
}


def prepare_certify(case, seed, **options):
    X = case.build_tensor(seed)
    return partial(polyad.certify, polyad.cp(X, case.rank), X, **options)


def prepare_incomplete_certify(dataset_name, _seed):
    X, (rank, constraints) = load_dataset(dataset_name)["X"], INCOMPLETE_CASES[dataset_name]
    return partial(polyad.certify, polyad.cp(X, rank, constraints=constraints), X)


def measure_proof_cost(certify):
    """Return the seconds of `certify()`, and their ratio to the seconds without the proof."""
    from benchmarks.internals import disable_proof  # noqa: PLC0415

    with disable_proof():
        seconds_without_proof = min(time_repeated_calls(certify, 5, 0))
    seconds = min(time_repeated_calls(certify, 5, 0))
    return seconds, seconds / seconds_without_proof


def print_success_rates(options):
    table = Table("data", "rank", "proved", "with `tighten`", "`certify`", "against no proof")
    for label, case in options.select_cases(CASES):
        with skip_if_unavailable(label):
            seeds = options.get_seeds(case.problem_count) if case.problem_count else [None]
            proved_count, tightened_count, costs = 0, 0, []
            for seed in seeds:
                certify = prepare_certify(case, seed)
                is_proved = bool(certify().is_optimal)
                proved_count += is_proved
                tightened_count += is_proved or bool(certify(tighten=True).is_optimal)
                if len(costs) < MAX_TIMED_PROBLEMS:
                    costs.append(measure_proof_cost(certify))
            seconds, ratio = map(median, zip(*costs, strict=True))
            counts = (f"{count} of {len(seeds)}" for count in (proved_count, tightened_count))
            cost_cells = f"{1e3 * seconds:.1f} ms", f"{ratio:.1f}×"
            table.print_row(case.name, case.rank, *counts, *cost_cells)


def print_incomplete(options):
    table = Table("data", "missing", "fit", "`lower_bound` ÷ J")
    for name, (rank, constraints) in options.select_cases(INCOMPLETE_CASES):
        with skip_if_unavailable(name):
            certificate = prepare_incomplete_certify(name, options.seed)()
            table.print_row(
                name,
                f"{np.isnan(load_tensor(name)).mean():.1%}",
                f"{constraints or 'free'}, rank {rank}",
                f"{1 - certificate.gap:.2f}",
            )


TABLES = {"success": print_success_rates, "incomplete": print_incomplete}
WORKLOADS = {
    **{label: partial(prepare_certify, case) for label, case in CASES.items()},
    "amino, rank 2, tighten": partial(prepare_certify, CASES["amino, rank 2"], tighten=True),
    **{name: partial(prepare_incomplete_certify, name) for name in INCOMPLETE_CASES},
}
