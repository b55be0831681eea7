"""Export of a result as CSV tables."""

import csv
import re
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pandas as pd

from polyad.fitting.results import Result

# The name of a table, by the quantity that it lists. {} stands for the mode of its first column.
TABLE_NAME_TEMPLATES = {
    "loading": "{}",
    "score": "{}_scores",
    "profile": "profiles",
    "weight": "weights",
    "core": "core",
    "cluster": "labels",
    "centroid": "centroids",
}
MAX_MODE_NAME_LENGTH = 60  # Characters, since file systems limit the length of a file name.
FORMULA_PREFIXES = ("=", "+", "-", "@")  # A spreadsheet evaluates a cell that starts with one.


def build_result_tables(result: Result, path: Path) -> dict[Path, pd.DataFrame]:
    """Return the tables of `result` by output path, such as fit_weights.csv for `path` fit.csv.

    A name that equals an earlier one, ignoring case, gets "+" appended until it is unique.
    """
    tables = {}
    used_names = set()
    for quantity_name, table in result.to_tables():
        mode_name = _sanitize_mode_name(str(table.index.names[0]))
        name = TABLE_NAME_TEMPLATES[quantity_name].format(mode_name)
        while name.casefold() in used_names:
            name += "+"
        used_names.add(name.casefold())
        tables[path.with_stem(f"{path.stem}_{name}")] = table
    return tables


def _sanitize_mode_name(mode_name: str) -> str:
    """Return `mode_name` truncated, with "_" for each run of characters unsafe in a file name."""
    return re.sub(r"[^\w-]+", "_", mode_name.lstrip("'"))[:MAX_MODE_NAME_LENGTH]


def write_csv(table: pd.DataFrame, stream: BinaryIO) -> None:
    """Write `table` as CSV in UTF-8, with the byte-order mark that spreadsheets need.

    The index levels are the first columns. A complex column is split into `<name>_real` and
    `<name>_imag`. Text is quoted, and labels that look like formulas are escaped.
    """
    levels = [table.index.get_level_values(level) for level in range(table.index.nlevels)]
    columns: list[tuple[Any, Any]] = [(level.name, level.map(_escape_formula)) for level in levels]
    for name, column in table.items():
        values = column.to_numpy()
        if values.dtype.kind == "c":
            imaginary_part = np.where(np.isnan(values), np.nan, values.imag)
            columns += [(f"{name}_real", values.real), (f"{name}_imag", imaginary_part)]
        else:
            columns.append((name, values))
    # Columns are keyed by position, since their names need not be distinct.
    flat_table = pd.DataFrame(dict(enumerate(values for _, values in columns)))
    header = [_escape_formula(name) for name, _ in columns]
    flat_table.to_csv(
        stream, header=header, index=False, encoding="utf-8-sig", quoting=csv.QUOTE_NONNUMERIC
    )


def _escape_formula(label: Any) -> Any:
    """Return `label`, prefixed with an apostrophe if a spreadsheet would evaluate it."""
    is_formula = isinstance(label, str) and label.lstrip().startswith(FORMULA_PREFIXES)
    return f"'{label}" if is_formula else label
