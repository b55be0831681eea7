"""The text representation of results (a title, labelled fields, a table and notes), and formats."""

import html
import sys
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from numbers import Integral

LINE_WIDTH = 88  # Fields and notes are wrapped to this many characters, to fit a notebook's cell.


@dataclass(frozen=True, repr=False)
class Summary:
    """The text of a result, which `repr` lays out.

    Attributes:
        title: The first line.
        fields: The text of each label, printed in two aligned columns.
        notes: Paragraphs, printed last.
        table: Rows of cells, printed right-aligned between the fields and the notes.
    """

    title: str
    fields: dict[str, str]
    notes: list[str] = field(default_factory=list)
    table: Sequence[Sequence[str]] = ()

    def __repr__(self) -> str:
        """Return the title, fields, table and notes as wrapped lines of text."""
        title = escape_unprintable(self.title)
        notes = [textwrap.fill(escape_unprintable(note), LINE_WIDTH) for note in self.notes]
        return "\n".join([title, *self._format_fields(), *self._format_table(), *notes])

    def _format_fields(self) -> list[str]:
        """Return one wrapped paragraph per field, with the labels padded to a common width."""
        label_width = max((len(escape_unprintable(label)) for label in self.fields), default=0)
        paragraphs = []
        for label, text in self.fields.items():
            prefix = f"  {escape_unprintable(label):<{label_width}}  "
            paragraph = textwrap.fill(
                escape_unprintable(text),
                LINE_WIDTH,
                initial_indent=prefix,
                subsequent_indent=" " * len(prefix),
            )
            paragraphs.append(paragraph)
        return paragraphs

    def _format_table(self) -> list[str]:
        """Return one line per row of `table`, with each column right-aligned."""
        rows = [[escape_unprintable(cell) for cell in row] for row in self.table]
        widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
        return ["".join(map(str.rjust, row, widths)).rstrip() for row in rows]

    def __str__(self) -> str:
        """Return `repr`, with backslash escapes for the characters that stdout cannot encode."""
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        return repr(self).encode(encoding, "backslashreplace").decode(encoding)


class SummaryMixin(ABC):
    """Derives `repr`, `str` and the notebook display of a result from its `build_summary`."""

    @abstractmethod
    def build_summary(self) -> Summary:
        """Return the title, fields, table and notes that describe this result."""

    def __repr__(self) -> str:
        return repr(self.build_summary())

    def __str__(self) -> str:
        return str(self.build_summary())

    def _repr_html_(self) -> str:
        """Return the summary as preformatted HTML, for Jupyter."""
        return f"<pre>{html.escape(repr(self))}</pre>"


def escape_unprintable(text: object) -> str:
    """Return `str(text)` with backslash escapes, so that a label cannot emit terminal controls."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))


def format_shape(shape: Iterable[object]) -> str:
    """Format a shape as "5×201×61"."""
    return "×".join(map(str, shape))


def format_numbers(values: Iterable[float], limit: int = 12) -> str:
    """Format numbers on one line: integers in full, and others to four significant digits.

    If there are more than `limit`, the first `limit` − 2 are followed by "…" and the last.
    """
    texts = [str(value) if isinstance(value, Integral) else f"{value:.4g}" for value in values]
    if len(texts) > limit:
        texts = [*texts[: limit - 2], "…", texts[-1]]
    return "  ".join(texts)


def format_list(items: Iterable[object], limit: int | None = None) -> str:
    """Format one or more items as "0, 2 and 5", or beyond `limit` items as "0, 2 and 9 more"."""
    item_list = list(items)
    if limit is not None and len(item_list) > limit:
        item_list[limit:] = [f"{len(item_list) - limit} more"]
    *leading, last = map(str, item_list)
    return f"{', '.join(leading)} and {last}" if leading else last


def format_components(indices: Iterable[int], limit: int = 12) -> str:
    """Format component indices as "component 2" or "components 0 and 2", listing up to `limit`."""
    index_list = list(indices)
    noun = "components" if len(index_list) > 1 else "component"
    return f"{noun} {format_list(index_list, limit)}"


def format_count(count: int, noun: str) -> str:
    """Format a count with its noun, as "1 start" or "3 starts"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
