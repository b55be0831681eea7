"""Comparison of the working tree with a git revision, each in a worker process.

Both workers run the working tree's benchmarks, and differ only in the source of polyad. This module
must not import polyad at import time: a worker imports it before `initialize_worker` has run.
"""

import io
import multiprocessing
import os
import subprocess
import sys
import tarfile
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from benchmarks.requirements import skip_if_unavailable
from benchmarks.suites import load_suite
from benchmarks.tables import Table
from benchmarks.timing import measure_min_seconds

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
MAX_TIME_RATIO = 1.1
MIN_REPEATS, MAX_REPEATS = 2, 4
MIN_REPEAT_SECONDS = 0.1  # A repeat calls a fast workload for at least this long.
MAX_CASE_SECONDS = 3  # After MIN_REPEATS, a case stops once its repeats have taken this long.
MAX_RETRIES = 2

_worker_state = {}


class Workers(NamedTuple):
    """Executors of one process each. A submitted function must be defined at module level."""

    baseline: ProcessPoolExecutor
    current: ProcessPoolExecutor


@dataclass
class ComparisonResult:
    compared_count: int = 0
    skipped_count: int = 0
    regressions: list[str] = field(default_factory=list)


def compare_with_baseline(revision, selection, options):
    """Compare the selected (suite name, table name) pairs, and return the exit status."""
    results = []
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        export_revision(revision, directory / "baseline")
        for suite_name in dict.fromkeys(name for name, _ in selection):
            suite = load_suite(suite_name)
            if hasattr(suite, "WORKLOADS"):
                results.append(compare_times(suite_name, directory, options))
            elif hasattr(suite, "COMPARISONS"):
                with start_workers(directory) as workers:
                    for table_name, compare in suite.COMPARISONS.items():
                        if (suite_name, table_name) in selection:
                            results.append(compare(workers, options))
            else:
                print(f"Skipped {suite_name}: it does not support --baseline.", file=sys.stderr)
    regressions = [regression for result in results for regression in result.regressions]
    compared_count = sum(result.compared_count for result in results)
    skipped_count = sum(result.skipped_count for result in results)
    print(
        f"\nAgainst {revision}: {compared_count} cases compared, {skipped_count} skipped, "
        f"{len(regressions)} regressed."
    )
    for regression in regressions:
        print(f"- {regression}")
    return 1 if regressions or compared_count == 0 else 0


def export_revision(revision, output_directory):
    command = ["git", "archive", "--end-of-options", revision, "src"]
    process = subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True, check=False)
    if process.returncode != 0:
        sys.exit(f"Cannot export --baseline {revision!r}: {process.stderr.decode().strip()}")
    with tarfile.open(fileobj=io.BytesIO(process.stdout)) as archive:
        archive.extractall(output_directory, filter="data")


@contextmanager
def start_workers(directory):
    """Yield Workers for the revision exported to `directory`/baseline and for the working tree."""

    def create_executor(source_root, scratch_directory):
        context = multiprocessing.get_context("spawn")
        return ProcessPoolExecutor(1, context, initialize_worker, (source_root, scratch_directory))

    workers = Workers(
        create_executor(directory / "baseline/src", directory / "baseline"),
        create_executor(REPOSITORY_ROOT / "src", directory / "current"),
    )
    try:
        yield workers
    finally:
        for worker in workers:
            worker.shutdown(cancel_futures=True)


def initialize_worker(source_root, scratch_directory):
    """Make this process and its children import polyad from `source_root`.

    Numba's cache and temporary files go to `scratch_directory`, which outlives the worker.
    """
    scratch_directory.mkdir(exist_ok=True)
    tempfile.tempdir = str(scratch_directory)
    sys.path.insert(0, str(source_root))
    os.environ["PYTHONPATH"] = str(source_root)
    os.environ["NUMBA_CACHE_DIR"] = str(scratch_directory / "numba")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    warnings.simplefilter("ignore")

    import polyad  # noqa: PLC0415

    if not Path(polyad.__file__).is_relative_to(source_root):
        raise ImportError(f"Expected polyad under {source_root}, got {polyad.__file__}.")


def prepare_workload(suite_name, case_name, seed):
    """In a worker, build a workload and call it once to fill Numba's and Python's caches."""
    _worker_state.clear()
    _worker_state["workload"] = load_suite(suite_name).WORKLOADS[case_name](seed)
    _worker_state["workload"]()


def time_workload():
    """In a worker, return the minimum seconds per call of the prepared workload."""
    return measure_min_seconds(_worker_state["workload"], MIN_REPEAT_SECONDS)


def time_both_versions(workers, suite_name, case_name, seed):
    """Return the minimum seconds of the baseline and of the working tree, timed alternately."""
    for future in [w.submit(prepare_workload, suite_name, case_name, seed) for w in workers]:
        future.result()
    times = {worker: [] for worker in workers}
    for repeat in range(MAX_REPEATS):
        if repeat >= MIN_REPEATS and sum(map(sum, times.values())) > MAX_CASE_SECONDS:
            break
        for worker in reversed(workers) if repeat % 2 else workers:
            times[worker].append(worker.submit(time_workload).result())
    return min(times[workers.baseline]), min(times[workers.current])


def time_case(workers, directory, *workload_key):
    """Time both versions, and retry in new processes while the ratio exceeds MAX_TIME_RATIO.

    A process can be slower for its whole lifetime, for example through its memory layout.
    """
    baseline_seconds, current_seconds = time_both_versions(workers, *workload_key)
    for _ in range(MAX_RETRIES):
        if current_seconds <= MAX_TIME_RATIO * baseline_seconds:
            break
        with start_workers(directory) as new_workers:
            retry_times = time_both_versions(new_workers, *workload_key)
        baseline_seconds = min(baseline_seconds, retry_times[0])
        current_seconds = min(current_seconds, retry_times[1])
    return baseline_seconds, current_seconds


def compare_times(suite_name, directory, options):
    table = Table(suite_name, "baseline", "current", "current ÷ baseline")
    cases = options.select_cases(load_suite(suite_name).WORKLOADS)
    regressions = []
    with start_workers(directory) as workers:
        for case_name, _ in cases:
            with skip_if_unavailable(case_name):
                times = time_case(workers, directory, suite_name, case_name, options.seed)
                ratio = times[1] / times[0]
                ratio_cell = f"{ratio:.2f}"
                if ratio > MAX_TIME_RATIO:
                    regressions.append(f"{suite_name}: {case_name}: {ratio:.2f}× the baseline time")
                    ratio_cell += " SLOWER"
                table.print_row(case_name, *(f"{1e3 * t:.4g} ms" for t in times), ratio_cell)
    return ComparisonResult(table.row_count, len(cases) - table.row_count, regressions)
