"""Detection of a table's header, below any title lines and above any row of units."""

import re
from collections import Counter
from typing import NamedTuple

from polyad.errors import InputError
from polyad.io.tables.numbers import is_number, parse_number

# A unit: text in brackets, text with %, ° or / (but not n/a, N/D or the like, which mark missing
# values), an SI unit with an optional prefix, or a common unit in words.
UNIT_PATTERN = re.compile(
    r"[(\[].*[)\]]|(?!n/.$|N/[DR]$)\D*[%°/]\D*|[pnµμumcdkMG]?([mgslLVAMWJKNS]|Hz|Pa|mol|eV)"
    r"|(?i:sec|min|h|d|(hour|day|week|year|count|unit)s?|pp[mb]|[ar]\.?u\.?|cps|dB|deg ?[CF]?)"
)
# What a row of units may contain in a column of labels: nothing, "-", "units" or text in brackets.
UNIT_ROW_FILLER_PATTERN = re.compile(r"(?i)-?|units?|[(\[].*[)\]]")
MAX_SAMPLED_ROWS = 200  # Data rows that are enough to show which columns are used and numeric.
MAX_TITLE_ROWS = 100  # Rows beyond this many are not tested for being a title.


class Header(NamedTuple):
    """The header of a table.

    Attributes:
        names: The column names, possibly followed by empty strings.
        line_number: The line of the names, or the first line of data if there is no header.
        n_lines_before_data: The number of lines above the data, including titles and units.
    """

    names: list[str]
    line_number: int
    n_lines_before_data: int


def find_header(rows: dict[int, list[str]], source: str, *, is_headerless: bool) -> Header:
    """Locate the header among the first rows of a table.

    The search starts at the first row that fills nearly all columns of the data. That row is
    skipped as a title if it is not a complete header and the next row looks like one.

    Args:
        rows: The cells of the first non-empty rows, by line number.
        source: The name of the table, for error messages.
        is_headerless: Whether the table has no header. Its columns are then named "0", "1", ...

    Raises:
        InputError: If there are fewer than two rows or two columns.
    """
    line_numbers = list(rows)
    data_rows = list(rows.values())[len(rows) // 2 :][-MAX_SAMPLED_ROWS:]
    used_columns = _find_used_columns(data_rows)
    if len(rows) < 2 or len(used_columns) < 2:
        raise InputError(f"{source} has no table: expected rows of values in several columns.")
    width = used_columns[-1] + 1
    if is_headerless:
        first_line = next(
            line
            for line, cells in rows.items()
            if any(cells[width - 1 :]) or any(map(is_number, cells))
        )
        n_margin_columns = used_columns[0]
        names = [""] * n_margin_columns + list(map(str, range(width - n_margin_columns)))
        return Header(names, first_line, n_lines_before_data=first_line - 1)

    numeric_columns = {
        column
        for column in used_columns
        if any(is_number(row[column]) for row in data_rows if column < len(row))
    }
    padded_rows = {line: _pad_row(cells, width) for line, cells in rows.items()}
    position = _find_first_wide_row(list(rows.values()), len(used_columns))
    line_pairs = zip(
        line_numbers[position:MAX_TITLE_ROWS], line_numbers[position + 1 : -1], strict=False
    )
    for line, next_line in line_pairs:
        row = padded_rows[line]
        next_row = padded_rows[next_line]
        is_complete = next_line == line + 1 and _is_complete_header(row, used_columns)
        if is_complete and _is_unit_row(next_row, used_columns, numeric_columns):
            return Header(row, line, n_lines_before_data=next_line)
        if is_complete or not _is_header_like(next_row, used_columns, numeric_columns):
            break
        position += 1
    header_line = line_numbers[position]
    return Header(padded_rows[header_line], header_line, n_lines_before_data=header_line)


def _find_used_columns(rows: list[list[str]]) -> list[int]:
    """Return the sorted indices of the columns that are non-empty in at least 10% of `rows`."""
    filled_counts = Counter(column for row in rows for column, cell in enumerate(row) if cell)
    return sorted(column for column, count in filled_counts.items() if 10 * count >= len(rows))


def _pad_row(cells: list[str], width: int) -> list[str]:
    """Return `cells` with `width` empty cells appended.

    A row of `width` - 1 cells is also shifted right, since R omits the corner cell of a header.
    """
    corner = [""] if len(cells) == width - 1 else []
    return corner + cells + [""] * width


def _find_first_wide_row(rows: list[list[str]], n_columns: int) -> int:
    """Return the index of the first row with nearly `n_columns` non-empty cells, or 0 if none has.

    A row needs at least two. It may lack one cell, or two if there are over five columns.
    """
    max_empty_cells = 2 if n_columns > 5 else 1
    min_filled_cells = max(n_columns - max_empty_cells, 2)
    for index, cells in enumerate(rows):
        if len(cells) - cells.count("") >= min_filled_cells:
            return index
    return 0


def _is_complete_header(row: list[str], used_columns: list[int]) -> bool:
    """Return True if `row` has distinct, non-empty names in all `used_columns` after the first.

    Either none of those names is a number, or the last two thirds all are.
    """
    names = [row[column] for column in used_columns[1:]]
    if not all(names) or len(set(names)) < len(names):
        return False
    return all(map(is_number, names[len(names) // 3 :])) or not any(map(is_number, names))


def _find_text_cells(row: list[str], columns: set[int]) -> list[str]:
    """Return the cells of `row` in `columns` that are neither numbers nor missing values."""
    return [row[column] for column in columns if parse_number(row[column]) is None]


def _is_unit_row(row: list[str], used_columns: list[int], numeric_columns: set[int]) -> bool:
    """Return True if `row` has a unit in a numeric column, no number, and no label in the rest."""
    has_unit = any(map(UNIT_PATTERN.fullmatch, _find_text_cells(row, numeric_columns)))
    label_cells = (row[column] for column in used_columns if column not in numeric_columns)
    has_label = not all(map(UNIT_ROW_FILLER_PATTERN.fullmatch, label_cells))
    return has_unit and not has_label and not any(map(is_number, row))


def _is_header_like(row: list[str], used_columns: list[int], numeric_columns: set[int]) -> bool:
    """Return True if `row` looks like a header, and not like data.

    It does if it is numeric coordinates after a corner cell that is empty or, in a numeric column,
    text. It also does if it has no numbers, fills all columns after the first, and has text in a
    numeric column.
    """
    corner, *names = (row[column] for column in used_columns)
    text_cells = _find_text_cells(row, numeric_columns)
    if all(map(is_number, names)) and corner in ("", *text_cells):
        return True
    return all(names) and bool(text_cells) and not any(map(is_number, row))
