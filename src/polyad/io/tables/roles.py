"""Inference of a table's index columns and value columns, where its layout is unambiguous.

The layouts are a long table (index columns and one value column), an unfolded table (index columns
and several value columns) and a matrix (value columns, with at most one column of row labels). A
key is a set of columns whose levels together identify each row.
"""

import re
import shlex
from itertools import combinations
from math import prod
from typing import NoReturn

import numpy as np

from polyad.io.options import ReadOptions
from polyad.io.stored import is_monotonic
from polyad.io.tables.columns import Column, Table, count_distinct_rows, format_column_names
from polyad.io.tables.levels import parse_sort_keys
from polyad.io.tables.numbers import is_number

MAX_INDEX_CANDIDATES = 12  # Only the first columns with repeated levels are searched for a key.
MAX_SUGGESTED_NAMES = 8  # An error message suggests more value columns than this as a range.
# The label of a row, column or sheet that aggregates the others. "All" is pandas' name for margins.
AGGREGATE_LABEL_PATTERN = re.compile(r"(?i)(grand )?total|sum|mean|average|(?-i:All)")
# The names of columns that identify an observation, with an optional unit or suffix. A subject's
# name counts only above integers, since "sample" may also be the header of a spectrum.
SUBJECT_NAME_PATTERN = re.compile(
    r"(?i)(subj(ect)?|patient|participant|person|individual|animal|mouse|rat|sample|site|station"
    r"|batch|run|trial|session|visit|rep(licate)?|barcode)[ _.]?(id|no\.?|nr|num(ber)?|code|#)?"
    r"|(.*[ _.])?id|.*(?-i:[a-z]I[Dd])"
)
TIME_NAME_PATTERN = re.compile(
    r"(?i)((elapsed|sampling)[ _.]?)?"
    r"(time([ _.]?(point|stamp))?|date(time)?|(second|minute|hour|day|week|month|year)s?)"
    r"( ?[(\[/].*|[ _.]+(ms|s|secs?|seconds|mins?|minutes|h|hrs?|hours|d|days|weeks|years)\.?)?"
)


def infer_column_roles(table: Table, options: ReadOptions) -> tuple[list[Column], list[Column]]:
    """Return the index columns and the value columns of `table`.

    `options.index`, `options.values` and `options.axes` take precedence, and the rest is inferred.
    The index is empty for a matrix without row labels.

    Raises:
        InputError: If a column is named twice, or the roles are ambiguous.
    """
    index = table.select_columns(*(options.index or ()))
    values = table.select_columns(*(options.values or ()))
    if len({*index, *values}) < len(index) + len(values):
        table.raise_header_error(
            "index and values must name each column only once, but name "
            f"{format_column_names(index + values)}."
        )
    if options.axes and options.index is None:
        index = table.columns[:1]
    assigned = {*index, *values}
    unassigned = [column for column in table.columns if column not in assigned]
    if options.axes is not None:
        return index, values or unassigned

    if len(unassigned) > 1:
        first, second = unassigned[:2]
        if not first.name and second.is_distinct and not second.has_numbers:
            unassigned = unassigned[1:]  # Drop row numbers that precede row names.

    # Columns named by numbers, such as wavelengths, are the values if no other numbers follow.
    number_named = [column for column in unassigned if is_number(column.name)]
    text_named = [column for column in unassigned if not is_number(column.name)]
    if len(number_named) > 1 and not values:
        trailing_columns = text_named[unassigned.index(number_named[0]) :]
        if not any(column.has_numbers for column in trailing_columns):
            values = number_named
            unassigned = text_named

    if options.index is None:
        if number_named and options.values is None and _is_header_data(table, unassigned, values):
            table.raise_header_error(
                "this looks like data, not a header. For a table without a header pass axes=False "
                "(--no-axes). If the first row and column are the axes, pass axes=True (--axes). "
                "If it lists a sparse tensor's entries, pass absent='zero' (--absent zero)."
            )
        index = _infer_index_columns(table, unassigned, values)
    if not values:
        non_index_columns = [column for column in unassigned if column not in index]
        values = _infer_value_columns(table, index, non_index_columns)
        if len(non_index_columns) > 1:  # A single column has no other possible role.
            _require_no_identifiers(table, index, values)
    return index, values


def _is_header_data(table: Table, unassigned: list[Column], values: list[Column]) -> bool:
    """Return True if a header that contains numbers is probably the first row of data.

    It is if its corner cell is a number, if the name of an `unassigned` column looks like that
    column's cells, or if the names of the `values` columns do not look like coordinates.
    """
    corner = table.build_header_column(table.columns[:1])
    has_corner = bool(corner.levels[0])
    if has_corner and not corner.is_text[0]:
        return True
    if any(map(_is_name_like_cells, unassigned)):
        return True
    value_names = table.build_header_column(values)
    is_axis = is_monotonic(value_names.numbers) or (value_names.is_integer and not has_corner)
    has_row_names = unassigned == table.columns[:1] and not unassigned[0].has_numbers
    if is_axis and has_corner and has_row_names:
        # The header could be one more named row, unless its numbers are evenly spaced.
        is_axis = np.allclose(np.diff(value_names.numbers, n=2), 0)
    return not is_axis


def _is_name_like_cells(column: Column) -> bool:
    """Return True if a column's name equals one of its first 50 levels, apart from their digits."""
    name, *levels = (re.sub(r"\d+", "0", str(text)) for text in (column.name, *column.levels[:50]))
    return bool(name) and name in levels


def _infer_index_columns(
    table: Table, unassigned: list[Column], values: list[Column]
) -> list[Column]:
    """Return the index columns: a key of two or more columns, or else a matrix's row labels.

    Args:
        table: The table.
        unassigned: The columns that have no role yet.
        values: The value columns, or [] if they are not known yet.

    Raises:
        InputError: If the index is ambiguous.
    """
    n_rows = len(table.line_numbers)
    candidates = _find_index_candidates(unassigned)
    key = _find_minimal_key(candidates, n_rows)
    row_labels = [] if len(values) == 1 else _find_row_label_columns(unassigned)[:1]
    has_row_names = bool(row_labels) and not row_labels[0].has_numbers
    measurements = [
        column
        for column in unassigned
        if column.n_levels > 1
        and not column.has_repeated_levels
        and not column.is_label(is_first=column is unassigned[0])
    ]

    # With no surplus column, the table can only be long or unfolded, even if it has duplicate rows.
    n_expected_measurements = 0 if values else 1
    is_minimal_layout = (
        key == candidates and len(measurements) == n_expected_measurements and not has_row_names
    )
    is_plausible = len(key) > 1 and _is_key_plausible(
        key, n_rows, is_minimal_layout=is_minimal_layout, has_row_labels=bool(row_labels)
    )
    if is_plausible and (is_minimal_layout or count_distinct_rows(key) == n_rows):
        may_be_matrix = has_row_names and (len(values) > 1 or n_rows < 8)
        if may_be_matrix or _has_alternative_key(key, candidates, n_rows):
            _raise_ambiguous_roles(table, "index", key, values)
        return key

    is_matrix = _is_matrix(unassigned, candidates, row_labels, has_row_names=has_row_names)
    if values and len(unassigned) < 2:
        return row_labels or unassigned
    # Row labels are the index if no other column could be one, or a further value.
    has_only_values = (not measurements) if values else is_matrix
    if row_labels and has_only_values:
        return row_labels
    first = unassigned[0]
    may_be_labels = first.is_integer or first.is_label() or is_monotonic(first.numbers)
    if values or may_be_labels or not is_matrix:
        text_columns = [column for column in unassigned if not column.has_numbers]
        suggested_index = key if len(key) > 1 else (row_labels or text_columns or [first])
        _raise_ambiguous_roles(table, "index", suggested_index, values)
    return []


def _find_index_candidates(columns: list[Column]) -> list[Column]:
    """Return up to `MAX_INDEX_CANDIDATES` columns with repeated levels, without equivalent ones.

    Unnamed integers are row numbers, and are excluded. Of two columns whose levels correspond one
    to one, such as a name and its numeric code, the text column or else the first is kept.
    """
    candidates = [
        column
        for column in columns
        if column.has_repeated_levels and (column.name or not column.is_integer)
    ][:MAX_INDEX_CANDIDATES]
    redundant = set()
    for first, second in combinations(candidates, 2):
        if first.n_levels == second.n_levels == count_distinct_rows([first, second]):
            redundant.add(first if first.has_numbers and not second.has_numbers else second)
    return [column for column in candidates if column not in redundant]


def _find_minimal_key(candidates: list[Column], n_rows: int) -> list[Column]:
    """Return the shortest prefix of `candidates` that is a key, without its redundant columns.

    The prefix has at least two columns. If none identifies all `n_rows`, all candidates are used. A
    column is redundant if removing it alone leaves the number of distinct rows unchanged.
    """
    prefixes = (candidates[:length] for length in range(2, len(candidates)))
    key = next((prefix for prefix in prefixes if count_distinct_rows(prefix) == n_rows), candidates)
    n_distinct_rows = count_distinct_rows(key)
    return [column for column in key if count_distinct_rows(set(key) - {column}) < n_distinct_rows]


def _find_row_label_columns(columns: list[Column]) -> list[Column]:
    """Return the columns with a distinct label in each row. Only the first may be numeric."""
    return [
        column
        for column in columns
        if column.is_distinct
        and column.is_label(is_first=True)
        and (column is columns[0] or not column.has_numbers)
    ]


def _is_key_plausible(
    key: list[Column], n_rows: int, *, is_minimal_layout: bool, has_row_labels: bool
) -> bool:
    """Return True if `n_rows` fill enough of the grid of `key`'s levels for it to be the index.

    Random rows are distinct by chance in a grid of the order of n_rows² cells, so the grid must be
    smaller than a fraction of that, or nearly full.

    Args:
        key: The candidate index columns.
        n_rows: The number of rows of the table.
        is_minimal_layout: Whether the table has no other candidate, surplus measurement or row
            names. The grid may then be larger, and of any size if the levels are text or integers
            and there are 100 rows or three columns.
        has_row_labels: Whether another column labels the rows. A small grid must then be full.
    """
    max_grid_size = max(n_rows if has_row_labels else 2 * n_rows, n_rows * n_rows / 20)
    if is_minimal_layout:
        is_categorical = all(column.is_integer or not column.has_numbers for column in key)
        if is_categorical and (n_rows >= 100 or len(key) > 2):
            return True
        max_grid_size = max(max_grid_size, 4 * n_rows if n_rows < 100 else n_rows * n_rows / 2)
    return prod(column.n_levels for column in key) <= max_grid_size


def _has_alternative_key(key: list[Column], candidates: list[Column], n_rows: int) -> bool:
    """Return True if `candidates` that depend on a part of `key` can replace one of its columns.

    They can if the remaining columns and they still identify all `n_rows` rows.
    """
    dependents = {
        column for column in candidates if column not in key and _is_partial_dependent(column, key)
    }
    if not dependents:
        return False
    return any(count_distinct_rows({*key, *dependents} - {column}) == n_rows for column in key)


def _is_matrix(
    columns: list[Column],
    candidates: list[Column],
    row_labels: list[Column],
    *,
    has_row_names: bool,
) -> bool:
    """Return True if all `columns` except `row_labels` are the numeric columns of a matrix.

    Two integer columns among the index `candidates` might be an index. They are accepted only if
    the columns are many or named as a series and the row labels are text (`has_row_names`), or if
    they are both and the row labels are numbers.
    """
    if not all(column.has_numbers for column in set(columns) - set(row_labels)):
        return False
    integer_candidates = [column for column in candidates if column.is_integer]
    if len(integer_candidates) < 2:
        return True
    is_wide = len(columns) > MAX_INDEX_CANDIDATES
    if has_row_names:
        return is_wide or _is_series(columns[1:])
    return bool(row_labels) and is_wide and _is_series(columns[1:])


def _is_series(columns: list[Column]) -> bool:
    """Return True if the names of `columns` form a series, such as t1, t2 or Jan, Feb."""
    return bool(parse_sort_keys([column.name for column in columns]))


def _infer_value_columns(
    table: Table, index: list[Column], unassigned: list[Column]
) -> list[Column]:
    """Return the columns of measurements among `unassigned`, given the `index` columns.

    Labels, and columns that depend on only a part of the index, are excluded.

    Raises:
        InputError: If the value columns are ambiguous, or include a total or a mean.
    """
    first = table.columns[0]
    varying = [column for column in unassigned if not _is_partial_dependent(column, index)]
    values = [column for column in varying if not column.is_label(is_first=column is first)]
    # A member of a series is a value column even if it is constant, as a baseline is, or empty.
    # A series that includes the index is only default names, such as V1, V2.
    if values and index and not _is_series([index[-1], values[0]]):
        values = [
            column for column in unassigned if column in values or _is_series([column, values[0]])
        ]

    if len(index) < 2 or not values:
        is_unambiguous = values == unassigned
    elif len(values) == 1:
        # If it is the first column, or a text column may be the outcome, it must not be a counter.
        (column,) = values
        is_only_outcome = column is not first and all(other.has_numbers for other in varying)
        is_counter = column.is_integer and is_monotonic(column.numbers[column.codes])
        is_unambiguous = is_only_outcome or not (is_counter or column.is_label(is_first=True))
    elif _is_series(values):
        is_unambiguous = not _is_series([index[-1], *values])
    else:
        # Two columns may be a value and its error, and integers alone may have any role.
        trailing_columns = unassigned[unassigned.index(values[0]) :]
        numeric_columns = [column for column in trailing_columns if column.has_numbers]
        allows_counts = sum(not column.is_integer for column in values) > 1
        is_unambiguous = len(numeric_columns) > 2 and all(
            column.n_levels == 1
            or (
                column in values
                and (not column.is_integer or (allows_counts and _is_count(column)))
            )
            for column in numeric_columns
        )
        if is_unambiguous:
            values = numeric_columns

    non_aggregates = [
        column for column in values if not AGGREGATE_LABEL_PATTERN.fullmatch(column.name)
    ]
    if len(values) > 1 and non_aggregates != values:
        suggested_values = non_aggregates if len(non_aggregates) > 1 else values
        _raise_ambiguous_roles(table, "values", index, suggested_values)
    if not values or not is_unambiguous:
        _raise_ambiguous_roles(table, "values", index, values)
    return values


def _is_count(column: Column) -> bool:
    """Return True if an integer column is unlike a code, a counter or a permutation of the rows.

    Its values then rarely repeat, are not sorted, and fill under half of their range.
    """
    numbers = column.numbers[np.isfinite(column.numbers)]
    is_dense = np.ptp(numbers) < 2 * len(numbers)
    return not (column.has_repeated_levels or is_monotonic(numbers) or is_dense)


def _require_no_identifiers(table: Table, index: list[Column], values: list[Column]) -> None:
    """Raise InputError if one of the inferred `values` may be a column of subjects or times.

    It may be by its name. In a matrix whose columns are no series, it also may be if its integers
    divide the rows into groups, as the subjects of a long table with irregular times do.
    """
    may_be_long = len(index) < 2 and not _is_series(values)
    identifiers = [
        column
        for column in values
        if TIME_NAME_PATTERN.fullmatch(column.name)
        or (column.is_integer and SUBJECT_NAME_PATTERN.fullmatch(column.name))
        or (column.is_integer and may_be_long and _is_grouping(column))
    ]
    if not identifiers:
        return
    measurements = [column for column in values if column not in identifiers]
    if len(index) < 2 and (len(identifiers) > 1 or not index):
        varying = [
            column for column in measurements if not _is_partial_dependent(column, identifiers)
        ]
        _raise_ambiguous_roles(table, "index", identifiers, varying)
    _raise_ambiguous_roles(table, "values", index, measurements)


def _is_grouping(column: Column) -> bool:
    """Return True if `column` has three or more levels, each in one run of two or more rows."""
    run_count = 1 + np.count_nonzero(column.codes[1:] != column.codes[:-1])
    return bool(run_count == column.n_levels > 2 and np.bincount(column.codes).min() > 1)


def _is_partial_dependent(column: Column, index: list[Column]) -> bool:
    """Return True if `index` less one column determines `column`, as a subject does its age."""
    if len(index) < 2 or column.is_distinct:
        return False
    return any(
        count_distinct_rows([*subset, column]) == count_distinct_rows(subset)
        for subset in combinations(index, len(index) - 1)
        if column.n_levels <= prod(member.n_levels for member in subset)
    )


def _raise_ambiguous_roles(
    table: Table, role: str, index: list[Column], values: list[Column]
) -> NoReturn:
    """Raise InputError that the columns with `role` ("index" or "values") cannot be inferred.

    The message suggests `index` and `values` as arguments. If `values` is empty, it suggests all
    other columns that are not labels.
    """
    if not values:
        values = [
            column for column in table.columns if column not in index and not column.is_label()
        ]
    index_names = [column.name for column in index]
    value_names = [column.name for column in values] or ["NAME"]
    if len(value_names) > MAX_SUGGESTED_NAMES:
        value_names = [f"{value_names[0]}:{value_names[-1]}"]
    flags = shlex.join(["--index", ",".join(index_names), "--values", ",".join(value_names)])
    table.raise_header_error(
        f"it is not clear which of the columns {format_column_names(table.columns)} are the "
        f"{role}. Give their roles, for example index={index_names}, values={value_names} "
        f"(on the command line, {flags})."
    )
