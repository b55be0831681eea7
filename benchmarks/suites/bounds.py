"""The cost of the error bounds and of the split bound."""

from functools import partial

import numpy as np

import polyad
from benchmarks.cases import draw_noisy_cp
from benchmarks.requirements import load_tensor, skip_if_unavailable
from benchmarks.tables import Table
from benchmarks.timing import measure_median_seconds, time_call

TENSORS = {
    "30³, rank 5": lambda seed: draw_noisy_cp((30,) * 3, 5, 20, seed)[0],
    "200³, rank 10": lambda seed: draw_noisy_cp((200,) * 3, 10, 20, seed)[0],
    "att_faces": lambda _: load_tensor("att_faces"),
}
BOUND_OPERATIONS = {
    "bounds, rank 1": lambda X: polyad.cp_bounds(X, 1),
    "bounds, rank 20": lambda X: polyad.cp_bounds(X, 20),
    "bounds, ranks 1–20": lambda X: polyad.cp_bounds_by_rank(X, 20),
}
REFERENCE_OPERATIONS = {
    "`select_rank` to 10": lambda X: polyad.select_rank(X, max_rank=10),
    "ten fits": lambda X: [polyad.cp(X, rank) for rank in range(1, 11)],
}


def compute_split_bound(X, ranks=5):
    return polyad.tucker_bounds(X, ranks, tighten=True)


def print_times(options):
    operations = BOUND_OPERATIONS | REFERENCE_OPERATIONS
    table = Table("seconds", *operations)
    for name, build_tensor in options.select_cases(TENSORS):
        with skip_if_unavailable(name):
            X = build_tensor(options.seed)
            times = [measure_median_seconds(partial(call, X)) for call in operations.values()]
            table.print_row(name, *(f"{seconds:.2g}" for seconds in times))


def print_split_costs(options):
    from benchmarks.internals import record_split_step_times  # noqa: PLC0415

    table = Table("split bound, in sequential HOSVDs", "ranks", "steps", "ten steps", "total")
    for name, build_tensor in options.select_cases(TENSORS):
        with skip_if_unavailable(name):
            X = build_tensor(options.seed)
            for ranks in (5, 20):
                sthosvd = partial(polyad.tucker, X, ranks, solver="sthosvd")
                sthosvd_seconds = measure_median_seconds(sthosvd)
                with record_split_step_times() as step_times:
                    total_seconds, _ = time_call(partial(compute_split_bound, X, ranks))
                costs = np.array([10 * np.mean(step_times), total_seconds]) / sthosvd_seconds
                table.print_row(name, ranks, len(step_times), *(f"{cost:.0f}" for cost in costs))


def prepare_operation(tensor_name, operation, seed):
    return partial(operation, TENSORS[tensor_name](seed))


TABLES = {"times": print_times, "split": print_split_costs}
WORKLOADS = {
    f"{tensor_name}: {name}": partial(prepare_operation, tensor_name, operation)
    for tensor_name in TENSORS
    for name, operation in BOUND_OPERATIONS.items()
} | {
    f"{name}: split bound, ranks 5": partial(prepare_operation, name, compute_split_bound)
    for name in ("30³, rank 5", "att_faces")
}
