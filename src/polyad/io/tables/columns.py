"""`Table` and its dictionary-encoded `Column`s, which store each distinct cell once."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn
from unicodedata import normalize

import numpy as np
import pandas as pd

from polyad.algebra import Array
from polyad.errors import InputError
from polyad.io.stored import is_monotonic
from polyad.io.tables.numbers import parse_number
from polyad.summary import format_list

# Column names that suggest labels rather than measurements: none, one of these words, or an "id" or
# "index", optionally followed by a unit.
LABEL_WORDS = (
    "unnamed.*|row.?(name|number)?s?|wave(length|number)|nm|date|time(stamp)?|sample|subject"
)
LABEL_NAME_PATTERN = re.compile(rf"(?i)(|{LABEL_WORDS}|(.*[ _.])?(id|index))( ?[(\[/].*|_nm)?")
# The start of a code that parses as a number but must keep its spelling, such as 007 or 2E3.
NUMERIC_CODE_PATTERN = re.compile(r"0\d|\d+E\d+$")
MIN_ROWS_PER_LEVEL = 1.5  # On average, for a column to be a candidate index of a long table.


class Column:
    """A table column, encoded as its distinct cells (levels) and the level of each row.

    Args:
        name: The column's header.
        cells: Floats, or strings of dtype object, of shape (n_rows,). Strings are stripped.
        decimal: The decimal mark with which strings are parsed.

    Attributes:
        levels: The distinct cells in order of first appearance, of shape (n_levels,).
        codes: The index in `levels` of each row's cell, of shape (n_rows,).
        numbers: The numeric value of each level, or NaN if it is missing or text.
        is_text: For each level, whether it is neither a number nor a missing value.
        is_filled: For each row, whether its cell is neither empty nor a float NaN.
        n_levels: The number of levels.
        has_numbers: Whether any level is a finite number.
        is_integer: Whether there are numbers, and all are integers.
        is_distinct: Whether no two rows have the same cell.
        has_repeated_levels: Whether there are several levels, with `MIN_ROWS_PER_LEVEL` rows each.
    """

    def __init__(self, name: str, cells: Any, decimal: str = ".") -> None:
        """Encode `cells` as codes of distinct levels, and parse each level as a number."""
        codes, distinct_cells = pd.factorize(cells, use_na_sentinel=False, size_hint=1024)
        self.name = name
        self.codes = codes.astype(np.min_scalar_type(len(distinct_cells)))
        self.levels = np.asarray(distinct_cells)
        if self.levels.dtype.hasobject:
            stripped_cells = np.array([cell.strip() for cell in self.levels], object)
            stripped_codes, self.levels = pd.factorize(stripped_cells)
            self.codes = stripped_codes.astype(self.codes.dtype)[self.codes]
            values = np.array([parse_number(text, decimal) for text in self.levels], object)
            self.numbers = values.astype(float)
            self.is_text = np.equal(values, np.array(None))
        else:
            self.numbers = self.levels
            self.is_text = np.zeros(len(self.levels), bool)
        n_rows = len(codes)
        self.n_levels = len(self.levels)
        self.has_numbers = bool(np.isfinite(self.numbers).any())
        self.is_integer = self.has_numbers and not (self.numbers > np.floor(self.numbers)).any()
        self.is_filled = (pd.notna(self.levels) & (self.levels != ""))[self.codes]
        self.is_distinct = self.n_levels == n_rows
        self.has_repeated_levels = (
            self.n_levels > 1 and n_rows >= MIN_ROWS_PER_LEVEL * self.n_levels
        )

    def is_label(self, *, is_first: bool = False) -> bool:
        """Return True if the column holds names, row numbers or timestamps, not measurements.

        A column without numbers does. One with distinct numbers does if they are consecutive
        integers or monotonic, and its name matches `LABEL_NAME_PATTERN`. If it `is_first` in its
        table, consecutive integers need no such name, and other integers need no order.
        """
        if not self.has_numbers:
            return True
        if not self.is_distinct:
            return False
        is_consecutive = self.is_integer and np.ptp(self.numbers) < self.n_levels
        if is_first and is_consecutive:
            return True
        is_ordered = is_consecutive or is_monotonic(self.numbers) or (is_first and self.is_integer)
        return bool(is_ordered and LABEL_NAME_PATTERN.fullmatch(self.name))

    def get_labels(self) -> Array:
        """Return the levels as integers or floats if that loses nothing, and otherwise as strings.

        Codes such as 007 or 2E3, and 1.1 together with 1.10, therefore remain strings.
        """
        has_codes = any(NUMERIC_CODE_PATTERN.match(str(level)) for level in self.levels)
        exact_numbers = self.numbers[abs(self.numbers) < 2**53]  # Also excludes NaN.
        if has_codes or len(np.unique(exact_numbers)) < self.n_levels:
            return self.levels.astype(str)
        return self.numbers.astype(np.int64) if self.is_integer else self.numbers


def count_distinct_rows(columns: Iterable[Column]) -> int:
    """Return the number of distinct combinations of levels in `columns`, or 1 for no columns."""
    row_keys: Any = np.zeros(1, np.int64)  # Mixed-radix numbers whose digits are the codes.
    for column in columns:
        if row_keys.max() > 2**31:  # Renumber, so that the next product cannot overflow.
            row_keys = pd.factorize(row_keys)[0]
        row_keys = row_keys * column.n_levels + column.codes
    row_keys.sort()
    return 1 + int(np.count_nonzero(row_keys[1:] != row_keys[:-1]))


def format_column_names(columns: Sequence[Column], limit: int = 30) -> str:
    """Return the quoted names of `columns` as a list in words, abbreviated beyond `limit` names."""
    names = (repr(column.name) if column.name else "(unnamed)" for column in columns)
    return format_list(names, limit)


@dataclass(frozen=True)
class Table:
    """A parsed table, with the location of its rows for error messages.

    Attributes:
        source: The file, or the file and the sheet.
        columns: The columns, from left to right.
        header_line: The line number of the header, counted from 1.
        line_numbers: The line number of each row, of shape (n_rows,).
        decimal: The decimal mark of its numbers.
    """

    source: str
    columns: list[Column]
    header_line: int
    line_numbers: Array
    decimal: str

    def raise_header_error(self, message: str) -> NoReturn:
        """Raise InputError with `message`, prefixed by the source and the header's line number."""
        raise InputError(f"{self.source}, line {self.header_line}: {message}")

    def require_valid_levels(self, column: Column, is_invalid: Any, message: str) -> None:
        """Raise InputError at the first row of `column` whose level is invalid, if there is one.

        Args:
            column: A column of this table.
            is_invalid: A boolean for each level of `column`.
            message: The rest of a sentence that starts with the cell and its column's name.
        """
        if np.any(is_invalid):
            row = np.asarray(is_invalid)[column.codes].argmax()
            cell = str(column.levels[column.codes[row]])[:60]
            location = f"{self.source}, line {self.line_numbers[row]}"
            raise InputError(f"{location}: {cell!r} under {column.name!r} {message}")

    def build_header_column(self, columns: Sequence[Column]) -> Column:
        """Return a `Column` whose cells are the names of `columns`, to parse them as labels."""
        names = np.array([column.name for column in columns], object)
        return Column("column", names, self.decimal)

    def select_columns(self, *selectors: str) -> list[Column]:
        """Return the columns that `selectors` name, in that order.

        A selector is a column name, a list "a,b" or an inclusive range "a:z". Case is ignored
        unless a name matches exactly.

        Raises:
            InputError: If a name matches no column, or several.
        """
        selected = []
        for selector in selectors:
            name = normalize("NFC", selector.strip())
            matches = [column for column in self.columns if column.name == name]
            if not matches:
                matches = [column for column in self.columns if column.name.lower() == name.lower()]
            if len(matches) == 1:
                selected += matches
            elif "," in name:
                selected += self.select_columns(*name.split(","))
            elif ":" in name:
                bounds = [self.columns.index(end) for end in self.select_columns(*name.split(":"))]
                selected += self.columns[min(bounds) : max(bounds) + 1]
            else:
                self.raise_header_error(
                    f"expected one column named {name!r}, but there are {len(matches)}. "
                    f"The columns are {format_column_names(self.columns)}."
                )
        return selected
