"""Extract the block of numbers from an instrument's export, between its header and its log."""

import csv
import os
import re
from collections import Counter
from dataclasses import dataclass
from fnmatch import fnmatch
from math import isinf
from pathlib import Path
from typing import NoReturn

import numpy as np
import pandas as pd

from polyad.algebra import Array
from polyad.eem.axes import MAX_WAVELENGTH, MIN_WAVELENGTH, is_in_wavelength_range
from polyad.errors import InputError
from polyad.io.directories import UNSUPPORTED_SUFFIXES, iter_files
from polyad.io.options import ReadOptions
from polyad.io.stored import TEXT_SUFFIXES, is_monotonic, wrap_read_errors
from polyad.io.tables.numbers import infer_decimal_mark, is_number, parse_number
from polyad.io.tables.parsing import infer_separator
from polyad.io.text import read_text, require_decoded

PathLike = str | os.PathLike[str]
NumberedRows = dict[int, list[str]]
"""The cells of a file's non-empty lines, by line number from 1."""

# The unit that may follow a wavelength, as in "250 nm" or "250(nm)".
UNIT_SUFFIX_PATTERN = re.compile(r"(?i)\s*\(?nm\)?$")
# A line that begins with a digit, and has another after a possible separator. Only such lines are
# used to infer the separator, since titles may contain any punctuation.
NUMERIC_LINE_PATTERN = re.compile(r"[\s,;|\"]*\d.*[\s,;|].*\d")
# The labels that pandas and R give a row index, and the labels of a column of wavelengths.
INDEX_LABEL_PATTERN = re.compile(r"(?i)|unnamed: 0|index|x|\.\.\.1")
WAVELENGTH_HEADER_PATTERN = re.compile(
    r"(?i)(wave.?length|lambda|wl|nm|em(ission)?|ex(citation)?)\D*"
)
# The Aqualog writes this for the absorbance where the transmittance is negative.
UNDEFINED_VALUE = "--"


@dataclass(frozen=True)
class NumericBlock:
    """The numeric rows of a file, each of which begins with a wavelength.

    Attributes:
        path: The file.
        header_rows: The cells of the non-empty lines above the block.
        values: The numbers, of shape (n_rows, n_columns), including the column of wavelengths.
            Empty cells are NaN.
    """

    path: Path
    header_rows: list[list[str]]
    values: Array

    @property
    def is_spectrum(self) -> bool:
        """Whether it is a single spectrum: monotonic wavelengths, and one column of values."""
        return self.values.shape[1] == 2 and is_monotonic(self.values[:, 0])

    def raise_input_error(self, message: str) -> NoReturn:
        """Raise an `InputError` whose text is the file's path followed by `message`."""
        raise InputError(f"{self.path} {message}")

    def require_wavelengths(self, first_column: Array) -> None:
        """Raise an `InputError` unless `first_column` has distinct wavelengths in nm."""
        if not is_in_wavelength_range(first_column):
            self.raise_input_error(
                f"must have wavelengths from {MIN_WAVELENGTH} to {MAX_WAVELENGTH} nm in its first "
                f"column, but has values from {first_column.min():g} to {first_column.max():g}."
            )
        wavelength, count = Counter(first_column.tolist()).most_common(1)[0]
        if count > 1:
            self.raise_input_error(
                f"must have each wavelength only once in its first column, but has {wavelength:g} "
                f"nm {count} times."
            )


def read_numeric_blocks(path: Path, pattern: str, options: ReadOptions) -> list[NumericBlock]:
    """Read the numeric block of one file, or of each table in a directory tree, in natural order.

    In a directory, only text and spreadsheet files whose names match the glob `pattern` are read.
    """
    with wrap_read_errors(path):
        if not path.is_dir():
            return [read_numeric_block(path, options)]
        # Unsupported spreadsheets are included so that they raise, and are not skipped silently.
        suffixes = {*TEXT_SUFFIXES, *UNSUPPORTED_SUFFIXES, ".xlsx"}
        files = [file for file in iter_files(path) if file.suffix.lower() in suffixes]
    matching_files = [file for file in files if is_pattern_match(file.name, pattern)]
    if not matching_files:
        raise InputError(
            f"{path} contains no CSV, text or xlsx files that match pattern={pattern!r}."
        )
    return [read_numeric_block(file, options) for file in matching_files]


def index_by_sample_name(blocks: list[NumericBlock], directory: Path) -> dict[str, NumericBlock]:
    """Return `blocks` by sample name: the name of the file, without its suffix.

    If several files have the same name, each is named by its path relative to `directory`.

    Raises:
        InputError: If two paths differ only in their suffix.
    """
    stem_counts = Counter(block.path.stem for block in blocks)
    blocks_by_name: dict[str, NumericBlock] = {}
    for block in blocks:
        name = block.path.stem
        if stem_counts[name] > 1:
            name = block.path.relative_to(directory).with_suffix("").as_posix()
        if name in blocks_by_name:
            block.raise_input_error(
                f"and {blocks_by_name[name].path} are the same sample in two formats. Keep only "
                "one of them."
            )
        blocks_by_name[name] = block
    return blocks_by_name


def is_pattern_match(name: str, pattern: str) -> bool:
    """Return True if `name` matches a glob `pattern` such as "*blank*", ignoring case."""
    return fnmatch(name.casefold(), pattern.casefold())


def read_numeric_block(path: Path, options: ReadOptions) -> NumericBlock:
    """Locate and parse the rows of numbers that begin with a wavelength, in a text or xlsx file.

    The lines above and below them may be in any language and encoding. `options` gives the encoding
    and the decimal mark; the latter is inferred if it is None.

    Raises:
        InputError: If there are fewer than two such rows, or one is incomplete or has an invalid
            cell.
    """
    with wrap_read_errors(path):
        lines = _read_as_text(path, options).splitlines()
        numeric_text = "\n".join(_select_numeric_lines(lines))
        separator = infer_separator(numeric_text.encode(errors="surrogateescape"))
        all_rows = (_split_line(line, separator) for line in lines)
        rows = {number: cells for number, cells in enumerate(all_rows, start=1) if any(cells)}
    rows = _drop_row_index(_drop_leading_empty_columns(rows), path)

    first_line, last_line = _find_block_line_range(rows, path)
    header_rows = [cells for number, cells in rows.items() if number < first_line]
    block_rows = {
        number: [UNIT_SUFFIX_PATTERN.sub("", cells[0]), *cells[1:]]
        for number, cells in rows.items()
        if first_line <= number <= last_line
    }
    n_columns = max(_find_nonempty_columns(cells)[-1] + 1 for cells in block_rows.values())
    if n_columns > 3 and len(block_rows[first_line]) == n_columns - 1:
        # R omits the top-left cell, so the column labels look like a short row of data.
        header_rows.append(["", *block_rows.pop(first_line)])

    block_cells = (cell for cells in block_rows.values() for cell in cells)
    decimal = options.decimal or infer_decimal_mark(block_cells, separator, str(path))
    values = [
        _parse_row(cells, n_columns, decimal, location=f"{path}, line {number}")
        for number, cells in block_rows.items()
    ]
    return NumericBlock(path, header_rows, np.array(values))


def _read_as_text(path: Path, options: ReadOptions) -> str:
    """Return the contents of a text file, or the one numeric sheet of an xlsx file as CSV text."""
    suffix = path.suffix.lower()
    if suffix in UNSUPPORTED_SUFFIXES:
        raise InputError(
            f"{path} has the unsupported format {suffix}. Save it as .xlsx or .csv, or move it out "
            "of the directory."
        )
    if suffix != ".xlsx":
        # Instruments write their title lines in the local code page, and these are not used.
        return read_text(path, options.encoding, errors="surrogateescape")
    sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=str, na_filter=False)
    sheet_texts = [sheet.to_csv(header=False, index=False) for sheet in sheets.values()]
    numeric_texts = [
        text for text in sheet_texts if len(_select_numeric_lines(text.splitlines())) > 1
    ]
    if len(numeric_texts) > 1:
        raise InputError(
            f"{path} must have numbers on one sheet, but has them on {len(numeric_texts)}. Save "
            "each sheet as a separate file."
        )
    return numeric_texts[0] if numeric_texts else ""


def _select_numeric_lines(lines: list[str]) -> list[str]:
    """Return the `lines` that begin with a number, and appear to contain a second."""
    return [line for line in lines if NUMERIC_LINE_PATTERN.match(line)]


def _split_line(line: str, separator: str) -> list[str]:
    """Split one CSV line into stripped cells. If `separator` is a space, any whitespace separates.

    Lines are parsed separately, so that an unmatched quotation mark in a title affects no others.
    """
    if separator == " ":
        line = " ".join(line.split())
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return ["nan" if cell.strip() == UNDEFINED_VALUE else cell.strip() for cell in cells]


def _find_nonempty_columns(cells: list[str]) -> list[int]:
    """Return the indices of the non-empty `cells`."""
    return [column for column, cell in enumerate(cells) if cell]


def _drop_leading_empty_columns(rows: NumberedRows) -> NumberedRows:
    """Remove the leading columns that are empty in all numeric rows, and any row left empty.

    A row is numeric here if at least two of its first six cells are numbers.
    """
    numeric_rows = [cells for cells in rows.values() if sum(map(is_number, cells[:6])) > 1]
    first_column = min((_find_nonempty_columns(cells)[0] for cells in numeric_rows), default=0)
    return {
        number: cells[first_column:] for number, cells in rows.items() if any(cells[first_column:])
    }


def _drop_row_index(rows: NumberedRows, path: Path) -> NumberedRows:
    """Remove the first column of `rows` if it is a row index, such as pandas and R write.

    An index consists of integers, and precedes the wavelengths in every data row. Either several of
    them are too small to be wavelengths, or the header labels the second column as the wavelengths.

    Raises:
        InputError: If the rows are numbered from 0 or 1, but no wavelengths follow.
    """
    numbered_rows = {
        number: cells for number, cells in rows.items() if len(cells) > 1 and cells[0].isdecimal()
    }
    indices = {
        number: int(cells[0])
        for number, cells in numbered_rows.items()
        if len(cells) > 2 and _is_wavelength(cells[1])
    }
    if len(indices) > 1 and all(
        number in indices for number, cells in rows.items() if _is_data_row(cells)
    ):
        first_line = min(indices)
        n_columns = len(rows[first_line])
        header = rows.get(first_line - 1, [])
        header = header if len(header) >= n_columns else ["", *header, ""]  # R omits the corner.
        if sum(index < MIN_WAVELENGTH for index in indices.values()) > 1 or (
            INDEX_LABEL_PATTERN.fullmatch(header[0])
            and WAVELENGTH_HEADER_PATTERN.fullmatch(header[1])
        ):
            unindexed_rows = {
                number: cells if number < first_line and len(cells) < n_columns else cells[1:]
                for number, cells in rows.items()
            }
            return {number: cells for number, cells in unindexed_rows.items() if any(cells)}
    if {int(cells[0]) for cells in numbered_rows.values()} >= {*range(1, MIN_WAVELENGTH + 1)}:
        raise InputError(
            f"{path} must have wavelengths in nm in its first column, or in the second after a row "
            "index, but has only the row index."
        )
    return rows


def _find_block_line_range(rows: NumberedRows, path: Path) -> tuple[int, int]:
    """Return the first and the last line number of the data in `rows`, read from `path`.

    An adjacent line that begins with a wavelength is included even if its other cells are invalid,
    so that a corrupted first or last row raises an error later, and is not dropped silently.

    Raises:
        InputError: If there are fewer than two data rows.
    """
    data_lines = [number for number, cells in rows.items() if _is_data_row(cells)]
    if len(data_lines) < 2:
        raise InputError(
            f"{path} has no rows of numbers that begin with a wavelength in nm, or only one. In a "
            "directory, select the files with pattern=. For UTF-16 text, pass encoding='utf-16'."
        )
    first_line = data_lines[0]
    last_line = data_lines[-1]
    previous_row = rows.get(first_line - 1)
    if previous_row and _is_wavelength(previous_row[0]) and any(previous_row[1:]):
        first_line -= 1
    next_row = rows.get(last_line + 1)
    if next_row and _is_wavelength(next_row[0]):
        last_line += 1
    return first_line, last_line


def _is_wavelength(cell: str) -> bool:
    """Return True if `cell` is a wavelength, with either decimal mark and an optional "nm"."""
    text = UNIT_SUFFIX_PATTERN.sub("", cell)
    values = (parse_number(text, decimal) for decimal in ".,")
    return any(value is not None and MIN_WAVELENGTH <= value <= MAX_WAVELENGTH for value in values)


def _is_data_row(cells: list[str]) -> bool:
    """Return True if `cells` is a wavelength followed by any number, or by missing values only."""
    first_cell, *value_cells = cells
    if not value_cells:
        return False
    has_values = any(map(is_number, value_cells)) or all(
        parse_number(cell) is not None for cell in value_cells
    )
    return has_values and _is_wavelength(first_cell)


def _parse_row(cells: list[str], n_columns: int, decimal: str, location: str) -> Array:
    """Parse the first `n_columns` of `cells` as floats, with NaN for missing values.

    Args:
        cells: The cells of one line. The first is a wavelength, and must not be empty.
        n_columns: The expected number of cells.
        decimal: The decimal mark.
        location: The file and line, for error messages.

    Raises:
        InputError: If there are too few cells, or one is infinite or is not a number.
    """
    if len(cells) < n_columns:
        raise InputError(
            f"{location} has {len(cells)} cells, but {n_columns} are expected. The file may be "
            "truncated."
        )
    values = [parse_number(cell, decimal) for cell in cells[:n_columns]]
    for cell, value in zip(cells, values, strict=False):
        if value is None or isinf(value) or not cells[0]:
            require_decoded(cell, location)
            raise InputError(
                f"{location}: {cell!r} is not a finite number. Leave a missing intensity empty."
            )
    return np.array(values, float)
