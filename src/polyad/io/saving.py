"""`save`: write a result in the format given by the suffix of the path."""

import os
import re
from functools import partial
from pathlib import Path
from typing import Any

from polyad.errors import InputError
from polyad.fitting.results import Result
from polyad.io.fit_files import write_fit
from polyad.io.loading import list_array_names
from polyad.io.manifests import add_manifest_writer, find_unchanged_files
from polyad.io.stored import FIT_HEADER_KEY
from polyad.io.writing import Writer, require_replaceable, require_writable, write_files

# The names of the arrays that `save` writes to .npz and .mat files. A file with any other array
# contains a user's data, and is not replaced.
SAVED_ARRAY_NAME_PATTERN = re.compile(
    r"(polyad_fit|(relative|squared)_error|relative_lower_bound|norm|status|n_starts|mode|history"
    r"|ridge|is_weighted|labels|centroids|coords|scales|dims|unobserved"
    r"|auxiliary|sample_mode|means|loss|scale|discounted|generators|noise_covariance|fixed"
    r"|scores|profiles|loadings|positions|heights|directions|centres|mean"
    r"|(start_\d+_)?(weights|core|factors?))(_\d+|(\{\d+\})*)"
)


def save(result: Result, path: str | os.PathLike[str]) -> list[Path]:
    """Save a CP, Tucker or PARAFAC2 fit or a clustering, with its labels.

    The write is atomic. It replaces an earlier result, and never any other file.

    Args:
        result: The return value of `cp`, `tucker`, `parafac2` or `cluster`.
        path: A .npz file stores the complete result, for `load_fit`. A .mat file is for MATLAB.
            "fit.csv" writes each mode's loadings and scores, as "fit_sample.csv" and
            "fit_sample_scores.csv", and the weights or the core. It removes the other tables of an
            earlier "fit.csv", unless they have been modified.

    Returns:
        The paths of the files written.

    Raises:
        InputError: If a file cannot be written, or exists and is not an earlier result.
    """
    path = Path(path).expanduser()
    writers = build_result_writers(result, path)
    return write_files(writers, result.layout.source, stale_paths=find_previous_tables(path))


def build_result_writers(result: Result, path: Path, **extra_tables: Any) -> dict[Path, Writer]:
    """Return a writer, by output path, for each file that `save(result, path)` creates.

    `extra_tables` are DataFrames that a CSV export also writes, as `<stem>_<keyword>.csv`.

    Raises:
        InputError: If `result` is not a `Result`, or a file may not be written.
    """
    if not isinstance(result, Result):
        hint = " Pass its .fit." if hasattr(result, "fit") else ""
        raise InputError(
            "result must be a result of cp, tucker, parafac2 or cluster, "
            f"not a {type(result).__name__}.{hint}"
        )
    require_savable(path, result.layout.source)
    suffix = path.suffix.lower()
    if suffix == ".npz":
        return {path: partial(write_fit, result)}
    if suffix == ".mat":
        from polyad.io.matlab.export import write_mat  # noqa: PLC0415 (loads scipy.io)

        return {path: partial(write_mat, result)}
    from polyad.io.csv_tables import build_result_tables, write_csv  # noqa: PLC0415 (loads pandas)

    tables = build_result_tables(result, path)
    for name, table in extra_tables.items():
        tables[path.with_stem(f"{path.stem}_{name}")] = table
    for table_path in tables:
        require_writable(table_path, result.layout.source)
    writers = {table_path: partial(write_csv, table) for table_path, table in tables.items()}
    return add_manifest_writer(path, writers)


def require_savable(path: Path, source: Path | None) -> None:
    """Raise InputError if `save` may not write to `path`, given the input data's path `source`.

    It needs no result, so it can run before a fit. The tables of a CSV export are checked later.
    """
    suffix = path.suffix.lower()
    if suffix not in (".npz", ".mat", ".csv"):
        raise InputError(f"The output path {path} must end in .npz, .mat or .csv.")
    require_writable(path, source)
    if suffix != ".csv":
        require_replaceable(path, is_saved_result)


def find_previous_tables(path: Path) -> list[Path]:
    """Return the unmodified tables of an earlier CSV export to `path`, or [] for other formats."""
    return find_unchanged_files(path) if path.suffix.lower() == ".csv" else []


def is_saved_result(path: Path) -> bool:
    """Return True if a .npz or .mat file has a fit's header, and only arrays that `save` writes."""
    names = list_array_names(path)
    return FIT_HEADER_KEY in names and all(map(SAVED_ARRAY_NAME_PATTERN.fullmatch, names))
