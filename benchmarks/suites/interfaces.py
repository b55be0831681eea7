"""Command start-up, the overhead of the estimators and commands, and loading files."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import numpy as np

import polyad
from benchmarks.cases import draw_noisy_cp
from benchmarks.requirements import (
    get_data_path,
    import_optional,
    load_dataset,
    skip_if_unavailable,
)
from benchmarks.tables import Table
from benchmarks.timing import measure_median_seconds, time_call

# The second word is a data set, which is passed as a .npy file.
COMMANDS = (
    "cp amino --rank 3",
    "cp amino --rank 3 --nonnegative",
    "cp portsurvey --rank 6 --nonnegative",
    "cp shao2019 --rank 2",
    "cp girls --rank 2 --report report.html",
)
# For each command: its arguments, and the equivalent function and class of `polyad.sklearn`.
OPERATIONS = {
    "cp": ("--rank 5", lambda X: polyad.cp(X, 5), "CP"),
    "tucker": ("--ranks 5", lambda X: polyad.tucker(X, 5), "Tucker"),
    "cluster": ("--n-clusters 5 --mode 0", lambda X: polyad.cluster(X, 5, mode=0), "TensorKMeans"),
}
# Paths under POLYAD_DATA/files.
FILES = (
    "tns/med.tns",
    "mat/dorrit.mat",
    "basin_mask.nc",
    "mri.tif",
    "tables/sheet_per_sample.xlsx",
    "faces",
    "eem/comma",
)


def prepare_command(directory, X, subcommand, arguments):
    """Save X in `directory`, and return a function that runs the command on it there."""
    np.save(Path(directory, "x.npy"), X)
    command = [sys.executable, "-m", "polyad", subcommand, "x.npy", *arguments.split()]
    return partial(subprocess.run, command, cwd=directory, check=True, capture_output=True)


def prepare_dataset_command(directory, command):
    subcommand, dataset_name, arguments = command.split(maxsplit=2)
    return prepare_command(directory, load_dataset(dataset_name)["X"], subcommand, arguments)


def prepare_operation(directory, name, size, seed):
    """Return the same operation through the function, the estimator and the command."""
    X, _ = draw_noisy_cp((size,) * 3, 5, 20, seed)
    arguments, function, estimator_name = OPERATIONS[name]
    return {
        "function": partial(function, X),
        "estimator": partial(getattr(polyad.sklearn, estimator_name)(5).fit, X),
        "command": prepare_command(directory, X, name, arguments),
    }


def write_long_table(directory, seed):
    """Write a 100³ tensor as a CSV file with one row per entry, and return its path."""
    pandas, path = import_optional("pandas"), Path(directory, "x.csv")
    index = pandas.MultiIndex.from_product([range(100)] * 3, names=list("ijk"))
    pandas.Series(np.random.default_rng(seed).random(len(index)), index, name="x").to_csv(path)
    return path


def print_startup(options):
    table = Table("command, in seconds", "first run", "later runs")
    for command in filter(options.is_selected, COMMANDS):
        with skip_if_unavailable(command), TemporaryDirectory() as directory:
            environment = os.environ | {"NUMBA_CACHE_DIR": str(Path(directory, "numba"))}
            environment.pop("PYTHONDONTWRITEBYTECODE", None)
            run = partial(prepare_dataset_command(directory, command), env=environment)
            times = time_call(run)[0], measure_median_seconds(run)
            table.print_row(f"`{command}`", *(f"{seconds:.2g}" for seconds in times))


def print_overhead(options):
    table = Table("seconds", "data", "function", "estimator", "command")
    cases = {f"{name}, {size}³": (name, size) for size in (30, 200) for name in OPERATIONS}
    for _, (name, size) in options.select_cases(cases):
        with TemporaryDirectory() as directory:
            calls = prepare_operation(directory, name, size, options.seed)
            times = [measure_median_seconds(call) for call in calls.values()]
        table.print_row(name, f"{size}³", *(f"{seconds:.2g}" for seconds in times))


def print_loading(options):
    name = "CSV, a million rows"
    if not options.is_selected(name):
        return
    read_csv = partial(import_optional("pandas").read_csv, index_col=list("ijk"))
    with TemporaryDirectory() as directory:
        path = write_long_table(directory, options.seed)
        calls = partial(polyad.load, path), lambda: read_csv(path).to_xarray()
        times = [measure_median_seconds(call) for call in calls]
    Table("seconds", "`load`", "pandas").print_row(name, *(f"{seconds:.2g}" for seconds in times))


# Workloads run in a baseline worker, whose temporary directory is removed with its contents.
def prepare_startup_workload(command, _seed):
    return prepare_dataset_command(mkdtemp(), command)


def prepare_operation_workload(name, interface, seed):
    return prepare_operation(mkdtemp(), name, 30, seed)[interface]


def prepare_file_workload(relative_path, _seed):
    return partial(polyad.load, get_data_path(f"files/{relative_path}"))


def prepare_table_workload(seed):
    return partial(polyad.load, write_long_table(mkdtemp(), seed))


TABLES = {"startup": print_startup, "overhead": print_overhead, "loading": print_loading}
WORKLOADS = {
    **{f"command {command}": partial(prepare_startup_workload, command) for command in COMMANDS},
    **{
        f"{interface} {name}, 30³": partial(prepare_operation_workload, name, interface)
        for interface, names in [("command", ("tucker", "cluster")), ("estimator", OPERATIONS)]
        for name in names
    },
    "load CSV, a million rows": prepare_table_workload,
    **{f"load {path}": partial(prepare_file_workload, path) for path in FILES},
}
