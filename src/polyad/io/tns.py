"""Reader of the text formats of FROSTT, the Tensor Toolbox and GenTen, in blocks of lines."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from math import prod
from pathlib import Path
from typing import TextIO

import numpy as np
from scipy.sparse import coo_array

from polyad.algebra import Array
from polyad.checks import MAX_ORDER
from polyad.errors import InputError
from polyad.io.options import ReadOptions
from polyad.io.stored import StoredArray
from polyad.io.text import open_text
from polyad.models.cp import CPModel

# The first lines of the Tensor Toolbox's formats, and GenTen's name for a factor matrix.
MATRIX_KEYWORDS = ("matrix", "facmatrix")
KEYWORDS = ("tensor", "sptensor", "ktensor", *MATRIX_KEYWORDS)
LINES_PER_BLOCK = 4096  # Lines parsed at once, which bounds the text in memory.
MAX_EXACT_INTEGER = 2.0**53  # Indices are parsed as float64, which is exact up to here.
FORMAT_DETECTION_CHARACTERS = 2**14  # The start of a file that is enough to detect its format.
TABLE_ONLY_OPTIONS = {"index", "values", "axes", "decimal"}  # Any of these implies a table.

NumberedLine = tuple[int, str]


class _LineReader:
    """A parser with lookahead over the non-blank lines of a file, without "#" and "//" comments.

    Attributes:
        path: The file, for error messages.
        last_lines: The line numbers and texts that the last `read_lines` consumed.
    """

    def __init__(self, path: Path, stream: TextIO) -> None:
        """Prepare a lazy iterator over the numbered lines, without comments and empty lines."""
        self.path = path
        self.last_lines: list[NumberedLine] = []
        lines = enumerate((line.partition("#")[0].partition("//")[0] for line in stream), start=1)
        self._lines = (line for line in lines if line[1].strip())
        self._lookahead: list[NumberedLine] = []

    def peek_lines(self, count: int) -> list[str]:
        """Return the next `count` lines, or as many as remain, without consuming them."""
        self._lookahead += islice(self._lines, max(count - len(self._lookahead), 0))
        return [line for _, line in self._lookahead[:count]]

    def peek_line(self) -> str:
        """Return the next line without consuming it, or "" at the end of the file."""
        return "".join(self.peek_lines(1))

    @property
    def next_field_count(self) -> int:
        """The number of whitespace-separated fields in the next line."""
        return len(self.peek_line().split())

    def read_lines(self, count: int) -> list[str]:
        """Consume and return the next `count` lines, or as many as remain."""
        lines = self.peek_lines(count)
        self.last_lines = self._lookahead[:count]
        self._lookahead = self._lookahead[count:]
        return lines

    def read_keyword(self) -> str | None:
        """Consume the next line and return it in lower case if it is in `KEYWORDS`, else None."""
        keyword = self.peek_line().strip().lower()
        if keyword not in KEYWORDS:
            return None
        self.read_lines(1)
        return keyword

    def format_location(self, row: int = 0) -> str:
        """Return the path and the line number of `last_lines[row]`, for an error message."""
        line_number, _ = self.last_lines[row]
        return f"{self.path}, line {line_number}"

    def iter_blocks(self, n_lines: int | None, n_fields: int) -> Iterator[Array]:
        """Parse `n_lines` lines, or all if None, and yield arrays of shape (lines, n_fields).

        Raises:
            InputError: If a line is not `n_fields` numbers, or the file ends before `n_lines`.
        """
        n_remaining = 2**62 if n_lines is None else n_lines
        while n_remaining:
            lines = self.read_lines(min(n_remaining, LINES_PER_BLOCK))
            if not lines:
                break
            try:
                block = np.loadtxt(lines, ndmin=2).reshape(len(lines), n_fields)
            except ValueError:
                row = next(n for n, line in enumerate(lines) if not _is_numeric_row(line, n_fields))
                raise InputError(
                    f"{self.format_location(row)}: expected {n_fields} numbers, "
                    f"got {lines[row].strip()[:60]!r}."
                ) from None
            n_remaining -= len(lines)
            yield block
        if n_remaining and n_lines is not None:
            raise InputError(f"{self.path} ends early: expected {n_remaining:,} more lines.")

    def convert_to_integers(self, block: Array, maximum: Array | float) -> Array:
        """Return `block`, parsed from `last_lines`, as int32, or as int64 if that is too small.

        Raises:
            InputError: If a value is not an integer from 0 to `maximum` (one, or one per column).
        """
        is_valid_row = ((block == np.floor(block)) & (block >= 0) & (block <= maximum)).all(axis=1)
        if not is_valid_row.all():
            row = int(is_valid_row.argmin())
            _, line = self.last_lines[row]
            raise InputError(
                f"{self.format_location(row)}: an index or size is out of range or not an integer "
                f"in {line.strip()[:60]!r}."
            )
        return block.astype(np.int32 if block.max() < 2**31 else np.int64)

    def read_integers(self, count: int) -> list[int]:
        """Parse one line of `count` non-negative integers."""
        block = next(self.iter_blocks(n_lines=1, n_fields=count))
        return [int(value) for value in self.convert_to_integers(block, MAX_EXACT_INTEGER)[0]]

    def read_integer(self) -> int:
        """Parse one line with one non-negative integer."""
        return self.read_integers(1)[0]

    def read_shape(self, order: int | None = None) -> tuple[int, ...]:
        """Parse a line with the order, unless `order` is passed, and a line of mode sizes."""
        if order is None:
            order = self.read_integer()
        _require_valid_order(order, self.format_location())
        return tuple(self.read_integers(order))

    def read_dense_values(self, shape: tuple[int, ...]) -> Array:
        """Parse prod(shape) numbers, in lines of equal length, into a vector in file order."""
        size = prod(shape)
        n_fields = self.next_field_count or 1
        if size % n_fields:
            raise InputError(
                f"{self.path}: expected {size} entries, which is not a multiple of the {n_fields} "
                "in each row."
            )
        blocks = self.iter_blocks(size // n_fields, n_fields)
        return np.concatenate([np.zeros((0, n_fields)), *blocks]).ravel()


@contextmanager
def _open_line_reader(path: Path, encoding: str | None = None) -> Iterator[_LineReader]:
    """Open a `_LineReader`, and raise InputError if the file is empty or not read to its end."""
    with open_text(path, encoding) as stream:
        reader = _LineReader(path, stream)
        if not reader.peek_line():
            raise InputError(f"{path} is empty.")
        yield reader
        if reader.read_lines(1):
            raise InputError(
                f"{reader.format_location()}: there are more entries than the header declares."
            )


def _require_valid_order(order: int, location: str) -> None:
    """Raise InputError, citing `location`, unless 2 <= order <= MAX_ORDER."""
    if not 2 <= order <= MAX_ORDER:
        raise InputError(f"{location}: expected 2 to {MAX_ORDER} indices per entry, got {order}.")


def _is_numeric_row(line: str, n_fields: int) -> bool:
    """Return True if `line` consists of exactly `n_fields` numbers."""
    try:
        return np.loadtxt([line], ndmin=1).size == n_fields
    except ValueError:
        return False


def is_tensor_text(path: Path, options: ReadOptions) -> bool:
    """Return True if a text file is in a .tns format, and False if it is a delimited table.

    It is if it starts with a Tensor Toolbox keyword, or with an order and the mode sizes. Lines of
    indices and a value, without a header, qualify only if `options.absent` is set. The result is
    False if any option for tables only is set.
    """
    if TABLE_ONLY_OPTIONS & set(options.non_default_names):
        return False
    with open_text(path, options.encoding) as stream:
        head = stream.read(FORMAT_DETECTION_CHARACTERS).lower()
    body = re.sub(r"(?m)^\s*((#|//).*)?\n", "", head)  # Without blank lines and comment lines.
    if re.match(rf"({'|'.join(KEYWORDS)})\s+\d+\s*\n", body):
        return True

    lines = body.splitlines()
    rows = [line.split() for line in lines[:-1] or lines]  # The last line may be truncated.
    # The order, optionally with the number of entries, and then that many sizes.
    if len(rows) > 1 and 1 <= len(rows[0]) <= 2 and rows[0][0] == str(len(rows[1])):
        return all(map(str.isdecimal, rows[0] + rows[1]))
    if not rows or not all(len(row) > 2 and "".join(row[:-1]).isdecimal() for row in rows):
        return False
    # A last comment with one word per column is a table's header, as numpy.savetxt writes it.
    comments = re.findall(r"#(.*)", head)
    has_header = bool(comments) and len(comments[-1].split()) == len(rows[0])
    # The lines could equally be the rows of a matrix, so only the user can resolve the ambiguity.
    return not has_header and options.absent is not None


def read_tns_arrays(path: Path, options: ReadOptions) -> Iterator[StoredArray]:
    """Yield the one tensor of a .tns file. A `ktensor` is expanded to the sum of its components.

    With `options.absent == "missing"`, a sparse tensor is marked as incomplete, and duplicate
    entries raise InputError.
    """
    tensor = _read_tensor(path, options.encoding)
    values = tensor.read() if tensor.is_compact else None
    if options.absent == "missing" and isinstance(values, coo_array):
        n_distinct_entries = np.unique(np.array(values.coords), axis=1).shape[1]
        if n_distinct_entries < values.nnz:
            raise InputError(
                f"{path} lists an entry twice, which absent='missing' does not allow. Combine the "
                "observations of each entry."
            )
        tensor = replace(tensor, is_incomplete=True).with_note("absent entries", "missing")
    yield tensor


def _read_tensor(path: Path, encoding: str | None) -> StoredArray:
    """Parse a .tns file, whose first line determines its format."""
    with _open_line_reader(path, encoding) as reader:
        keyword = reader.read_keyword()
        if keyword == "ktensor":
            model = _parse_ktensor(reader)
            return StoredArray(path.stem, model.shape, model.dtype, read=model.to_tensor)
        if keyword == "tensor":
            shape = reader.read_shape()
            values = reader.read_dense_values(shape).reshape(shape, order="F")
            return StoredArray.of(path.stem, values)
        if keyword in MATRIX_KEYWORDS:
            return _parse_matrix(reader)
        if keyword == "sptensor":
            shape = reader.read_shape()
            return _parse_sparse_entries(reader, shape, n_entries=reader.read_integer())
        if reader.next_field_count <= 2:  # The order, optionally with the number of entries.
            header = reader.read_integers(reader.next_field_count)
            shape = reader.read_shape(order=header[0])
            n_entries = header[1] if len(header) == 2 else None
            return _parse_sparse_entries(reader, shape, n_entries)
        return _parse_sparse_entries(reader, shape=None, n_entries=None)


def _parse_matrix(reader: _LineReader) -> StoredArray:
    """Parse the shape and the entries that follow the keyword `matrix`.

    MATLAB writes them in column-major order. pyttb writes them in row-major order, and is detected
    by several entries per line, or by 16 decimals with no trailing space after the sizes.
    """
    shape = reader.read_shape()
    _, shape_line = reader.last_lines[0]
    has_trailing_space = shape_line.rstrip("\n").endswith(" ")
    has_pyttb_precision = re.search(r"\.\d{16}e[-+]\d\d$", reader.peek_line()) is not None
    if reader.next_field_count > 1 or (has_pyttb_precision and not has_trailing_space):
        values = reader.read_dense_values(shape).reshape(shape, order="C")
        note = "by rows, as pyttb writes them"
    else:
        values = reader.read_dense_values(shape).reshape(shape, order="F")
        note = "by columns, as MATLAB writes them"
    return StoredArray.of(reader.path.stem, values).with_note("entries", note)


def _parse_sparse_entries(
    reader: _LineReader, shape: tuple[int, ...] | None, n_entries: int | None
) -> StoredArray:
    """Parse lines of indices and a value into a `coo_array`.

    Indices count from 1, or from 0 if any is 0.

    Args:
        reader: Positioned at the first entry.
        shape: The declared shape, or None to infer it from the largest indices.
        n_entries: The declared number of entries, or None to read to the end of the file.
    """
    order = reader.next_field_count - 1 if shape is None else len(shape)
    _require_valid_order(order, str(reader.path))
    max_indices = MAX_EXACT_INTEGER if shape is None else np.array(shape)
    index_blocks = [np.zeros((order, 0), np.int32)]
    value_blocks = [np.zeros(0)]
    for block in reader.iter_blocks(n_entries, n_fields=order + 1):
        index_blocks.append(reader.convert_to_integers(block[:, :-1], max_indices).T)
        value_blocks.append(block[:, -1].copy())  # A view would keep the block in memory.
    indices = np.concatenate(index_blocks, axis=1)
    values = np.concatenate(value_blocks)
    del index_blocks, value_blocks

    is_one_based = indices.all()
    if is_one_based:
        indices -= 1
    min_shape = tuple(int(index) + 1 for index in indices.max(axis=1, initial=0))
    if shape is not None and (np.array(min_shape) > shape).any():
        raise InputError(
            f"{reader.path} has both an index of 0 and an index equal to its mode's size. Indices "
            "must all count from 0 or all from 1."
        )
    tensor = coo_array((values, tuple(indices)), shape=shape or min_shape)
    stored = StoredArray.of(reader.path.stem, tensor)
    return stored if is_one_based else stored.with_note("indices", "from 0")


def read_ktensor(path: Path) -> CPModel:
    """Return the CP model in a Tensor Toolbox `ktensor` text file, or raise InputError."""
    with _open_line_reader(path) as reader:
        if reader.read_keyword() != "ktensor":
            raise InputError(f"{path} contains data, not a ktensor. Open it with load.")
        return _parse_ktensor(reader)


def _parse_ktensor(reader: _LineReader) -> CPModel:
    """Parse the shape, rank, weights and factor matrices that follow the keyword `ktensor`."""
    shape = reader.read_shape()
    rank = reader.read_integer()
    weights = reader.read_dense_values((rank,))
    factors = []
    for mode, size in enumerate(shape):
        if reader.read_keyword() not in MATRIX_KEYWORDS or reader.read_shape() != (size, rank):
            raise InputError(f"{reader.path}: expected a {size}×{rank} matrix for factor {mode}.")
        factors.append(reader.read_dense_values((size, rank)).reshape(size, rank))
    return CPModel(weights, factors)
