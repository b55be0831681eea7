"""Measurement of time and memory, and of the time that a peer needs to reach a target error."""

import os
import statistics
import sys
import time
import tracemalloc
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from math import inf

import numpy as np

from benchmarks.requirements import UnavailableError, skip_if_unavailable

PEER_TIMEOUT_SECONDS = 6.0
SEEDS = (0, 1, 2)


@dataclass(frozen=True)
class Timing:
    """The time that a solver takes, and the error J/‖X‖² that it reaches."""

    solver: str
    seconds: float
    error: float
    has_reached_target: bool = True

    @property
    def bound_prefix(self):
        """The prefix of a printed time or ratio: after a timeout, both are lower bounds."""
        return "" if self.has_reached_target else "≥ "


@contextmanager
def suppress_native_stdout():
    """Redirect file descriptor 1, to which compiled peers write."""
    sys.stdout.flush()
    saved_descriptor = os.dup(1)
    with open(os.devnull, "w") as null_device:
        os.dup2(null_device.fileno(), 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved_descriptor, 1)
        os.close(saved_descriptor)


def compute_dense_error(X, to_tensor):
    """Return J/‖X‖² of the reconstruction `to_tensor()`, independent of any reported error."""
    return float(np.nansum(abs(X - to_tensor()) ** 2) / np.nansum(abs(X) ** 2))


def compute_error_threshold(target):
    """Return `target` plus 0.2% of it, or plus 2% of the explained fraction if that is less."""
    return target + min(0.002 * target, 0.02 * (1 - target))


def time_call(function):
    """Return the seconds that one call takes, and its result."""
    start_time = time.perf_counter()
    result = function()
    return time.perf_counter() - start_time, result


def time_repeated_calls(function, min_calls, min_total_seconds):
    times = []
    while len(times) < min_calls or sum(times) < min_total_seconds:
        times.append(time_call(function)[0])
    return times


def measure_min_seconds(function, min_total_seconds):
    return min(time_repeated_calls(function, 1, min_total_seconds))


def measure_median_seconds(function):
    """Return the median time over at least three calls and one second, after a warm-up call."""
    time.sleep(0.3)  # The idle threads of the previous library busy-wait for a while.
    function()
    return statistics.median(time_repeated_calls(function, 3, 1))


def measure_peak_bytes(function):
    """Return the peak of the memory that one call allocates through Python, and its result."""
    tracemalloc.start()
    try:
        result = function()
        return tracemalloc.get_traced_memory()[1], result
    finally:
        tracemalloc.stop()


def time_solver(solver, X, run):
    """Return the Timing of `run()`, which returns a function that reconstructs X."""
    return Timing(solver, measure_median_seconds(run), compute_dense_error(X, run()))


def time_to_target(evaluate, run, target, time_limit, timeout):
    """Return the seconds and the error at the smallest iteration count that reaches `target`.

    The count is bracketed to within 10%, and the time is scaled to the bracket's lower end, in the
    peer's favour. The result is (inf, nan) if the target is not reached within `time_limit`.

    Args:
        evaluate: Maps an iteration count to (seconds, error), with caching.
        run: Runs the solver for an iteration count, without caching.
        target: The error J/‖X‖² to reach, within `compute_error_threshold`.
        time_limit: The seconds after which this search stops.
        timeout: The largest `time_limit` of any search, which sets the growth of the count.
    """
    threshold = compute_error_threshold(target)
    lower_count, upper_count, previous_error = 0, 1, inf
    while True:
        seconds, error = evaluate(upper_count)
        if error <= threshold:
            break
        has_stalled = lower_count > 20 and not abs(previous_error - error) > 1e-10 * error
        if seconds > time_limit or has_stalled or upper_count > 10**5:
            return inf, np.nan
        growth_factor = np.clip(1.1 * timeout / seconds, 1.4, 3)
        lower_count, upper_count = upper_count, 1 + int(upper_count * growth_factor)
        previous_error = error
    while upper_count - lower_count > max(1, upper_count // 10):
        middle_count = (lower_count + upper_count) // 2
        middle_seconds, middle_error = evaluate(middle_count)
        if middle_error <= threshold:
            upper_count, seconds, error = middle_count, middle_seconds, middle_error
        elif middle_seconds > time_limit:
            return inf, np.nan
        else:
            lower_count = middle_count
    if seconds < 0.3:
        seconds = statistics.median(time_repeated_calls(partial(run, upper_count), 5, 0))
    return seconds * (lower_count + 1) / upper_count, error


def prepare_available_peers(X, rank, peers):
    runs = {}
    for name, prepare in peers.items():
        with skip_if_unavailable(f"the peer {name}"):
            runs[name] = prepare(X, rank)
    if not runs:
        raise UnavailableError("no peer is installed.")
    return runs


def time_fastest_peer(
    X, rank, target, peers, compute_error=compute_dense_error, timeout=PEER_TIMEOUT_SECONDS
):
    """Return the Timing of the peer with the lowest median time to `target` over SEEDS.

    The time limit triples up to `timeout`, so no peer runs much longer than the fastest one.
    """
    with suppress_native_stdout():
        runs = prepare_available_peers(X, rank, peers)

        @cache
        def evaluate(name, seed, iteration_count):
            seconds, model = time_call(partial(runs[name], iteration_count, seed=seed))
            return seconds, compute_error(X, model)

        for time_limit in timeout / 3.0 ** np.arange(6, -1, -1):
            fastest = Timing("timeout", time_limit, np.nan, has_reached_target=False)
            for name, run in runs.items():
                results = []
                for seed in SEEDS:
                    functions = partial(evaluate, name, seed), partial(run, seed=seed)
                    results.append(time_to_target(*functions, target, fastest.seconds, timeout))
                    if sum(seconds >= fastest.seconds for seconds, _ in results) > len(SEEDS) // 2:
                        break
                else:
                    fastest = Timing(name, *sorted(results)[len(SEEDS) // 2])
            if fastest.has_reached_target:
                break
    return fastest
