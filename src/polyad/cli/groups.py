"""Read the file of --groups."""

import csv
from dataclasses import replace
from pathlib import Path

from polyad.algebra import Array
from polyad.cli.preprocessing_options import PreparedData
from polyad.errors import InputError
from polyad.io.text import read_text
from polyad.validation.groups import validate_groups


def read_groups(path: Path | None, data: PreparedData) -> Array | None:
    """Return the group index of each sample of `data`, or None if `path` is None.

    Each row of the file is a sample's name, or its index if samples have no names, and its group.
    Other rows, such as a header or an excluded sample, are ignored.
    """
    if path is None:
        return None
    import pandas as pd  # noqa: PLC0415

    if not path.expanduser().is_file():
        raise InputError(f"--groups must be a CSV file, but there is no file {path}.")
    lines = [line for line in read_text(path.expanduser()).splitlines() if line.strip()]
    delimiter = max("\t;,", key=lambda candidate: sum(candidate in line for line in lines))
    rows = [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=delimiter)]
    if column_counts := set(map(len, rows)) - {2}:
        raise InputError(
            f"--groups must have 2 columns, the sample and its group, but a row of {path} has "
            f"{min(column_counts)}."
        )
    labels = pd.Series([group or None for _, group in rows], [sample for sample, _ in rows])
    layout, mode = data.layout, data.sample_mode
    # Indices count as labels here, so that rows are never matched by position.
    layout = replace(layout, coords={layout.dims[mode]: layout.get_coordinates(mode)})
    groups = validate_groups(labels, layout, mode)
    return None if groups is None else groups.indices
