"""Readers of the table in a text file, and of the tables in the sheets of a workbook."""

import io
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from unicodedata import normalize

import pandas as pd

from polyad.errors import InputError
from polyad.io.options import ReadOptions
from polyad.io.stacks import stack_samples
from polyad.io.stored import StoredArray, require_plausible_cell_count
from polyad.io.tables.numbers import AMBIGUOUS_NUMBER_PATTERN, is_number
from polyad.io.tables.parsing import parse_table, strip_leading_comments
from polyad.io.tables.roles import AGGREGATE_LABEL_PATTERN
from polyad.io.tables.tensors import convert_table_to_tensor
from polyad.io.text import read_text

# Ends the message for sheets that cannot be stacked.
SHEET_ADVICE = " To read one sheet, name it with variable= (--variable)."


def read_text_arrays(path: Path, options: ReadOptions) -> Iterator[StoredArray]:
    """Yield the one tensor of a delimited text file. `options.variable` names its value column."""
    table_options = options.with_value_column(options.variable)
    # The text is not bound to a name here, so that `parse_table` can free it.
    table = parse_table(
        strip_leading_comments(read_text(path, options.encoding)), str(path), table_options
    )
    yield replace(convert_table_to_tensor(table, table_options), name=options.variable or "")


def read_workbook_arrays(path: Path, options: ReadOptions) -> Iterator[StoredArray]:
    """Yield the one tensor of an .xlsx file: its visible data sheets, stacked if there are several.

    `options.variable` names a sheet, a value column, or both as "sheet/column".
    """
    import openpyxl  # noqa: PLC0415 (text files do not need it)

    stream = io.BytesIO(path.read_bytes())
    requested_title, _, requested_column = (options.variable or "").partition("/")
    # openpyxl warns about styles and extensions that it skips.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        workbook = openpyxl.load_workbook(stream, read_only=True, data_only=True)
        formula_workbook = openpyxl.load_workbook(stream, read_only=True, data_only=False)
        titles = [
            sheet.title for sheet in workbook if sheet.title.lower() == requested_title.lower()
        ]
        value_column = requested_column if titles else options.variable
        if not titles:
            titles = [sheet.title for sheet in workbook if sheet.sheet_state == "visible"]
        decimal = options.decimal or "."
        cells_by_title = {
            title: _read_sheet_cells(workbook[title], formula_workbook[title], path, decimal)
            for title in titles
        }
    table_options = options.with_value_column(value_column)
    data_titles = [title for title in titles if _is_data_sheet(cells_by_title[title])] or titles[:1]

    def read_sheet(title: str) -> StoredArray:
        """Return the tensor of one sheet, by parsing its cells as tab-separated text."""
        text = pd.DataFrame(cells_by_title[title]).to_csv(header=False, index=False, sep="\t")
        table = parse_table(text.encode(), f"{path}, sheet {title!r}", table_options)
        return convert_table_to_tensor(table, table_options)

    if len(data_titles) > 1:
        for title in data_titles:
            if AGGREGATE_LABEL_PATTERN.fullmatch(title):
                raise InputError(
                    f"{path}: the sheet {title!r} may be a total or mean of the others. "
                    f"Hide it.{SHEET_ADVICE}"
                )
        tensor = stack_samples(data_titles, read_sheet, options.ragged, SHEET_ADVICE)
    else:
        tensor = read_sheet(data_titles[0])
    omitted = ", ".join(repr(title) for title in workbook.sheetnames if title not in data_titles)
    yield replace(tensor, name=options.variable or "").with_note("sheets left out", omitted)


def _is_data_sheet(rows: list[list[str]]) -> bool:
    """Return True if a sheet has two or more rows of data, and False for a sheet of notes.

    A row of data contains a number, and is either all numbers or has over two non-empty cells. A
    note has at most a name and a value.
    """
    n_data_rows = 0
    for row in rows:
        is_numeric = [is_number(cell) for cell in row if cell]
        if any(is_numeric) and (len(is_numeric) > 2 or all(is_numeric)):
            n_data_rows += 1
    return n_data_rows > 1


def _read_sheet_cells(
    value_sheet: Any, formula_sheet: Any, path: Path, decimal: str
) -> list[list[str]]:
    """Return the cells of a worksheet as text, in rows of equal length.

    Args:
        value_sheet: The openpyxl sheet with the cached results of formulas.
        formula_sheet: The same sheet with the formulas. One that was never calculated is returned
            as its text, so that it is reported instead of being read as a missing value.
        path: The file, whose size limits the number of cells.
        decimal: The decimal mark with which numbers are written.
    """
    for sheet in (value_sheet, formula_sheet):
        sheet.reset_dimensions()  # The file may declare them incorrectly.
    file_bytes = path.stat().st_size
    value_rows = []
    width = 0
    for value_row in value_sheet.values:
        value_rows.append(value_row)
        width = max(width, len(value_row))
        require_plausible_cell_count(str(path), len(value_rows) * width, file_bytes)

    has_empty_cells = any(None in value_row for value_row in value_rows)
    formula_rows = formula_sheet.values if has_empty_cells else value_rows
    rows = []
    for value_row, formula_row in zip(value_rows, formula_rows, strict=True):
        cells = [
            _format_cell(formula if value is None else value, decimal)
            for value, formula in zip(value_row, formula_row, strict=True)
        ]
        rows.append(cells + [""] * (width - len(cells)))
    return rows


def _format_cell(value: Any, decimal: str) -> str:
    """Return a cell's value as NFC text, with the mark `decimal` in a float and "" for None.

    A float such as 1.234 gets a trailing zero, so that its mark cannot be a thousands separator.
    """
    text = normalize("NFC", "" if value is None else str(value))
    if not isinstance(value, float):
        return text
    if AMBIGUOUS_NUMBER_PATTERN.match(text):
        text += "0"
    return text.replace(".", decimal)
