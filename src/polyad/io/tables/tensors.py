"""Conversion of a parsed table to a tensor with labelled axes."""

import re
from copy import copy
from dataclasses import replace
from unicodedata import normalize

import numpy as np
import pandas as pd
from scipy.sparse import issparse

from polyad.algebra import Array
from polyad.io.options import ReadOptions
from polyad.io.stored import Axis, StoredArray, build_tensor_from_entries
from polyad.io.tables.columns import Column, Table, count_distinct_rows, format_column_names
from polyad.io.tables.levels import argsort_text_labels
from polyad.io.tables.roles import AGGREGATE_LABEL_PATTERN, infer_column_roles
from polyad.summary import format_list

# Ends the message for text where a number is expected.
TEXT_CELL_ADVICE = (
    "Leave a missing value empty, put units in brackets, or delete a title or a note."
)
MAX_LABEL_LENGTH = 1000  # Characters. Labels are stored at the width of the longest.
MAX_LISTED_ITEMS = 8  # Columns or lines in one note, to keep the summary short.


def convert_table_to_tensor(table: Table, options: ReadOptions) -> StoredArray:
    """Return the tensor of `table`, with notes on the role of each column.

    Each index column is a mode. Without any, the rows are mode 0. Several value columns form a last
    mode, named "column". `options` may fix the roles, and gives the value of absent entries.

    Raises:
        InputError: If the roles are ambiguous, a label or value is invalid, or two rows have the
            same index.
    """
    index, values = infer_column_roles(table, options)
    value_names = table.build_header_column(values)
    if value_names.n_levels < len(values) or "" in value_names.levels:
        table.raise_header_error(
            f"each of the columns {format_column_names(values)} needs a distinct, non-empty name."
        )
    if index:
        axes, indices = _build_index_axes(table, index, value_names)
    else:
        _require_no_empty_rows(table)
        axes = [Axis("row")]
        indices = [np.arange(len(table.line_numbers))]
    for column in values:
        table.require_valid_levels(column, column.is_text, f"is not a number. {TEXT_CELL_ADVICE}")
    if index:
        _require_no_duplicate_rows(table, index)

    entries = np.column_stack([column.numbers[column.codes] for column in values])
    absent_is_zero = options.absent == "zero"
    data = build_tensor_from_entries(table.source, indices, entries, absent_is_zero=absent_is_zero)
    axes.append(Axis("column", None if options.axes is False else value_names.get_labels()))
    notes = _build_reading_notes(table, index, values)
    tensor = StoredArray.of(table.source, data, axes[: data.ndim], notes)
    return replace(tensor, is_incomplete=issparse(data) and not absent_is_zero)


def _build_index_axes(
    table: Table, index: list[Column], value_names: Column
) -> tuple[list[Axis], list[Array]]:
    """Return the `Axis` of each `index` column, and each row's position along it.

    Labels are sorted, except that a matrix, with one index column, keeps the order of its rows. Its
    axis is named "row" if that column is unnamed or all `value_names` are numbers, since its header
    is then only the matrix's corner cell.
    """
    is_matrix = len(index) == 1
    axes = []
    indices = []
    for column in index:
        _require_valid_labels(table, column)
        _require_consistent_spelling(table, column, index)
        labels = column.get_labels()
        if is_matrix:
            order = np.arange(len(labels))
        elif labels.dtype.kind == "U":
            order = argsort_text_labels(labels.tolist(), table.decimal)
        else:
            order = labels.argsort()
        is_corner = is_matrix and not (column.name and value_names.is_text.any())
        axes.append(Axis("row" if is_corner else column.name, labels[order]))
        position_by_code = order.argsort().astype(column.codes.dtype)
        indices.append(position_by_code[column.codes])
    return axes, indices


def _require_no_empty_rows(table: Table) -> None:
    """Raise InputError if empty lines make the rows of an unlabelled matrix unevenly spaced.

    Such a line could be a row of missing values, and dropping it would shift the later rows.
    """
    line_steps = np.diff(table.line_numbers)
    if len(set(line_steps)) > 1:
        empty_line = table.line_numbers[line_steps.argmax()] + 1
        table.raise_header_error(
            f"line {empty_line} is empty, and the rows have no labels. Delete it, or put NA in it."
        )


def _require_no_duplicate_rows(table: Table, index: list[Column]) -> None:
    """Raise InputError, with both line numbers, if two rows agree in all `index` columns."""
    if count_distinct_rows(index) == len(table.line_numbers):
        return
    codes = pd.DataFrame(dict(enumerate(column.codes for column in index)))
    first_duplicate = codes[codes.duplicated()].iloc[0]
    is_equal = (codes == first_duplicate).all(axis=1)
    first_line, second_line = table.line_numbers[is_equal][:2]
    table.raise_header_error(
        f"line {second_line} is a duplicate of line {first_line} in {format_column_names(index)}. "
        "Combine them, or name the columns that distinguish them with index= (--index)."
    )


def _require_valid_labels(table: Table, column: Column) -> None:
    """Raise InputError if an index column has a label that should not become a slice.

    Such a label is empty, overlong, a rare "Total" or the like, or a missing value or rare text in
    a column of mostly numbers. A level is rare if it occurs once, or under half the median count.
    """
    texts = list(map(str, column.levels))
    row_counts = np.bincount(column.codes)
    is_rare = (2 * row_counts < np.median(row_counts)) | (row_counts == 1)

    is_empty = [not text for text in texts]
    table.require_valid_levels(column, is_empty, "is an empty label. Fill it in.")
    is_overlong = [len(text) > MAX_LABEL_LENGTH for text in texts]
    table.require_valid_levels(column, is_overlong, f"has over {MAX_LABEL_LENGTH} characters.")
    is_aggregate = [bool(AGGREGATE_LABEL_PATTERN.fullmatch(text)) for text in texts]
    table.require_valid_levels(
        column, is_rare & is_aggregate, "is a total or mean of other rows. Delete it."
    )
    is_numeric = np.isfinite(column.numbers)
    if 2 * np.count_nonzero(is_numeric) > column.n_levels:
        is_invalid = ~is_numeric & (~column.is_text | is_rare)
        table.require_valid_levels(
            column, is_invalid, f"is not a number, unlike the other labels. {TEXT_CELL_ADVICE}"
        )


def _require_consistent_spelling(table: Table, column: Column, index: list[Column]) -> None:
    """Raise InputError if two labels of `column`, one of `index`, are spellings of the same label.

    They are if they differ only in case, punctuation or zeros, and if merging them leaves all rows
    distinct. Labels that really differ, such as CD4+ and CD4-, would give duplicate rows.
    """
    other_columns = [other for other in index if other is not column]
    if not other_columns:
        return
    canonical_texts = np.array(
        [re.sub(r"\W", "", normalize("NFKC", str(level)).casefold()) for level in column.levels]
    )
    is_numeric = np.isfinite(column.numbers)
    merged_codes, _ = pd.factorize(
        np.where(is_numeric, column.numbers.astype(str), canonical_texts)
    )
    has_variant = np.bincount(merged_codes)[merged_codes] > 1
    if not has_variant.any():
        return
    merged_column = copy(column)
    merged_column.codes = merged_codes[column.codes]
    if count_distinct_rows([merged_column, *other_columns]) == len(column.codes):
        row_counts = np.bincount(column.codes)
        is_rarest_variant = has_variant & (row_counts == row_counts[has_variant].min())
        table.require_valid_levels(
            column,
            is_rarest_variant,
            "differs from another label only in letter case, punctuation or zeros. "
            "Use one spelling.",
        )


def _build_reading_notes(table: Table, index: list[Column], values: list[Column]) -> dict[str, str]:
    """Return summary notes that list the index, value and unused columns, and the skipped lines."""
    used_columns = {*index, *values}
    columns_by_role = {
        "index columns": index,
        "value columns": values,
        "columns left out": [column for column in table.columns if column not in used_columns],
    }
    notes = {
        role: format_column_names(columns, MAX_LISTED_ITEMS)
        for role, columns in columns_by_role.items()
        if columns
    }
    skipped_lines = [line for line in range(1, table.line_numbers[0]) if line != table.header_line]
    if skipped_lines:
        notes["lines left out"] = format_list(skipped_lines, MAX_LISTED_ITEMS)
    return notes
