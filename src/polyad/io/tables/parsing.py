"""Parser of delimited text: the first rows determine the dialect, and pandas parses the rest."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, takewhile, zip_longest
from typing import Any
from unicodedata import normalize

import numpy as np
import pandas as pd

from polyad.algebra import Array
from polyad.errors import InputError
from polyad.io.options import ReadOptions
from polyad.io.stored import require_plausible_cell_count
from polyad.io.tables.columns import Column, Table
from polyad.io.tables.header import find_header
from polyad.io.tables.numbers import MISSING_VALUE_STRINGS, infer_decimal_mark, is_number

# A header that is the last comment above the numbers, as numpy.savetxt writes it.
COMMENTED_HEADER_PATTERN = re.compile(r"\A(\s*(?:#.*\n)*)# (.*\n(?=[^#\n\t,;|].*\d *\n))")
# Comments at the top of the text. Further down, a line that starts with "#" may be a row.
LEADING_COMMENTS_PATTERN = re.compile(r"\A(?:(?:#+(?: (?!\d).*)?)?\n)*")
# Spellings of a missing value, for pandas, which matches them case-sensitively.
NA_VALUES = ["NaN", *MISSING_VALUE_STRINGS, *map(str.upper, MISSING_VALUE_STRINGS)]
# Before 3.1, pandas' default converter keeps 17 digits, and counts leading zeros among them.
FLOAT_OPTIONS: dict[str, Any] = (
    {"float_precision": "round_trip"} if np.lib.NumpyVersion(pd.__version__) < "3.1.0" else {}
)

# The header and the column types are inferred from the lines in the first bytes, and from some more
# in case the lines are very long.
HEAD_BYTES = 2**15
EXTRA_HEAD_LINES = 12
SEPARATORS = "\t;,|"  # In order of preference. A comma may also be a decimal mark.
# Limits on the text from which the separator is inferred, to keep that fast.
SEPARATOR_SAMPLE_BYTES = 2**18
SEPARATOR_SAMPLE_LINES = 200


def strip_leading_comments(text: str) -> bytes:
    """Return `text` in NFC form and UTF-8, with its leading comments replaced by empty lines.

    Line numbers are preserved. A header in a comment, as numpy.savetxt writes it, is uncommented.
    """
    text = normalize("NFC", text)
    text = COMMENTED_HEADER_PATTERN.sub(r"\1\2", text)
    return LEADING_COMMENTS_PATTERN.sub(lambda match: "\n" * match[0].count("\n"), text).encode()


def parse_table(data: bytes, source: str, options: ReadOptions) -> Table:
    """Parse delimited text, inferring its separator, its header and its decimal mark.

    Empty rows, and empty columns without a name, are dropped.

    Args:
        data: The text in UTF-8, without leading comments.
        source: The name of the file or sheet, for error messages.
        options: Only `axes` and `decimal` are used.

    Raises:
        InputError: If there is no table, a row has the wrong length, or a number is ambiguous.
    """
    separator = infer_separator(data)
    head_rows = _read_head_rows(data, separator)
    header = find_header(head_rows, source, is_headerless=options.axes is False)
    n_skipped = header.n_lines_before_data
    head_data_rows = (row for line, row in head_rows.items() if line > n_skipped)
    head_columns = list(zip_longest(*head_data_rows, fillvalue=""))
    head_cells = list(chain(header.names, *head_columns))
    header_width = max((n for n, name in enumerate(header.names, start=1) if name), default=1)
    width = max(header_width, len(head_columns))
    require_plausible_cell_count(source, width * data.count(b"\n"), len(data))

    head_decimal = options.decimal or infer_decimal_mark(head_cells, separator, source)
    float_columns = _find_float_columns(head_columns, head_decimal, options)
    is_decimal_known = bool(options.decimal) or _has_number_with_mark(head_cells)
    if separator == ";" and not is_decimal_known and b"." in data:
        float_columns = []  # A later 1.234 can be detected as ambiguous only if it is read as text.
    offset = _find_line_offset(data, n_skipped)
    cells = _read_columns(data, offset, separator, head_decimal, width, float_columns)
    if cells and data.count(separator.encode(), offset) == (width - 1) * len(cells[0]):
        data = b""  # Every row is complete, so the text is not needed again and can be freed.
    names = (header.names + [""] * width)[: len(cells)]
    columns = [Column(name, cells.pop(0), head_decimal) for name in names]  # Frees each in turn.

    is_filled_row = np.any([column.is_filled for column in columns], axis=0)
    # pandas pads a short row, which then looks like a row whose last cell is empty.
    if not columns or (is_filled_row & ~columns[header_width - 1].is_filled).any():
        _require_row_lengths(data, source, separator, n_skipped, header_width, width)
    if not is_filled_row.any():
        raise InputError(f"{source} has no rows of values, or has an unclosed quotation mark.")

    text_levels = (column.levels for column in columns if column.levels.dtype.hasobject)
    text_cells = chain(head_cells, *text_levels)
    decimal = options.decimal or infer_decimal_mark(text_cells, separator, source)
    if decimal != head_decimal or not is_filled_row.all():
        columns = [
            Column(column.name, column.levels[column.codes[is_filled_row]], decimal)
            for column in columns
        ]
    columns = [column for column in columns if column.name or column.is_filled.any()]
    first_line = n_skipped + 1
    line_numbers = np.arange(first_line, first_line + len(is_filled_row), dtype=np.uint32)
    return Table(source, columns, header.line_number, line_numbers[is_filled_row], decimal)


def infer_separator(data: bytes) -> str:
    """Return the separator of delimited text: one of `SEPARATORS`, or " " for whitespace.

    A candidate must occur, outside quotes, in over half of the first non-empty lines. The best one
    has the most lines with an equal count of it, less the lines without it. Ties go to the first.
    """
    unquoted = re.sub(rb'"[^"\n]*"', b"x", data[:SEPARATOR_SAMPLE_BYTES])
    lines = [line for line in unquoted.splitlines() if line.strip()][:SEPARATOR_SAMPLE_LINES]
    scores = {}
    for separator in SEPARATORS:
        n_lines_by_count = Counter(line.count(separator.encode()) for line in lines)
        n_lines_without = n_lines_by_count[0]
        if 2 * n_lines_without < len(lines):
            scores[separator] = max(n_lines_by_count.values()) - n_lines_without
    return max(scores, key=scores.__getitem__, default=" ")


def _iter_rows(data: bytes, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the stripped cells of each non-empty row of UTF-8 `data`."""
    lines = map(bytes.decode, io.BytesIO(data))
    if separator == " ":  # Leading and trailing spaces would add empty cells.
        lines = map(str.strip, lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    return ((reader.line_num, list(map(str.strip, row))) for row in reader if "".join(row).strip())


def _read_head_rows(data: bytes, separator: str) -> dict[int, list[str]]:
    """Return the cells of the non-empty rows in about the first `HEAD_BYTES`, by line number."""
    n_lines = data.count(b"\n", 0, HEAD_BYTES) + EXTRA_HEAD_LINES
    return dict(takewhile(lambda row: row[0] <= n_lines, _iter_rows(data, separator)))


def _find_line_offset(data: bytes, n_lines: int) -> int:
    """Return the byte offset in `data` that follows its first `n_lines` lines."""
    stream = io.BytesIO(data)
    return sum(len(stream.readline()) for _ in range(n_lines))


def _has_number_with_mark(cells: list[str]) -> bool:
    """Return True if one of `cells` is a number that contains a point or a comma."""
    return any(is_number(cell) for cell in cells if "." in cell or "," in cell)


def _find_float_columns(
    head_columns: list[tuple[str, ...]], decimal: str, options: ReadOptions
) -> list[int]:
    """Return the indices of the columns that pandas can parse as floats, from their first cells.

    Column 0 is included only if it is all digits and `options.axes` is not False. As text, it
    distinguishes a row of missing values from an empty line.
    """
    indices = [n for n, cells in enumerate(head_columns) if _is_float_column(cells, decimal)]
    if 0 in indices and (options.axes is False or not all(map(str.isdigit, head_columns[0]))):
        indices.remove(0)
    return indices


def _is_float_column(cells: tuple[str, ...], decimal: str) -> bool:
    """Return True if `cells` are measurements, and not labels or codes whose spelling matters.

    Apart from missing values, all must be numbers without leading zeros or thousands separators,
    and no value may have two spellings. Integers must be distinct in over half of the cells.
    """
    number_pattern = rf"[-+]?(?=[.,]?\d)(?!0\d)\d{{0,15}}([{decimal}]\d*)?([eE][-+]?\d+)?"
    texts = set(cells) - set(NA_VALUES)
    is_varied = 2 * len(texts) > len(cells) or decimal in "".join(texts)
    if not is_varied or not all(map(re.compile(number_pattern).fullmatch, texts)):
        return False
    return len({float(text.replace(",", ".")) for text in texts}) == len(texts)


def _read_columns(
    data: bytes, offset: int, separator: str, decimal: str, width: int, float_columns: list[int]
) -> list[Array]:
    """Parse `data` from the byte `offset` with pandas, into `width` vectors with a cell per line.

    The vectors at `float_columns` are floats, and the others strings. If that fails, all are read
    as strings, so that text among numbers can be reported later. If that fails too, return [].
    """
    stream = io.BytesIO(data)
    for float_indices in (float_columns, []):
        dtypes = dict.fromkeys(range(width), object) | dict.fromkeys(float_indices, "float64")
        with suppress(ValueError):
            stream.seek(offset)
            frame: Any = pd.read_csv(
                stream,
                sep=r"\s+" if separator == " " else separator,
                names=range(width),
                dtype=dtypes,
                na_values=dict.fromkeys(float_indices, NA_VALUES),  # type: ignore[arg-type]
                keep_default_na=False,
                decimal=decimal,
                skipinitialspace=True,
                skip_blank_lines=False,
                **FLOAT_OPTIONS,
            )
            return [column.to_numpy() for _, column in frame.items()]
    return []


def _require_row_lengths(
    data: bytes, source: str, separator: str, n_skipped: int, min_cells: int, max_cells: int
) -> None:
    """Raise InputError unless all rows after line `n_skipped` have `min_cells` to `max_cells`."""
    for line, row in _iter_rows(data, separator):
        if line > n_skipped and not min_cells <= len(row) <= max_cells:
            raise InputError(
                f"{source}, line {line} has {len(row)} cells, but {min_cells} are expected. The "
                "file may be truncated, or have notes or comments in or beside the table."
            )
