"""The validated options of `load`, which are passed to the readers."""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace

from polyad.checks import validate_choice
from polyad.errors import InputError
from polyad.io.text import get_codec_name

ColumnNames = str | int | Iterable[str | int]


@dataclass(frozen=True)
class ReadOptions:
    """The keyword arguments of `load` that determine how a file is parsed. `load` documents them.

    Raises:
        InputError: If `absent`, `decimal`, `axes`, `values` or `encoding` is invalid.
    """

    variable: str | None = None
    index: tuple[str, ...] | None = None
    values: tuple[str, ...] | None = None
    axes: bool | None = None
    absent: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    drop_excluded: bool = False
    ragged: int | str | None = None

    def __post_init__(self) -> None:
        """Raise `InputError` if `absent`, `decimal`, `axes`, `values` or `encoding` is invalid."""
        if self.absent is not None:
            validate_choice("absent", self.absent, ["missing", "zero"])
        if self.decimal is not None:
            validate_choice("decimal", self.decimal, [".", ","])
        if self.axes not in (None, True, False):
            raise InputError(f"axes must be True or False, but is {self.axes!r}.")
        if self.values == ():
            raise InputError("values must name at least one column, but is empty.")
        get_codec_name(self.encoding)  # Raises for an unknown name, before any file is opened.

    def with_value_column(self, column: str | None) -> "ReadOptions":
        """Return a copy with `values=(column,)`, or `self` if `column` is None or empty.

        Raises:
            InputError: If `column`, which comes from `variable=`, and `values` are both set.
        """
        if not column:
            return self
        if self.values:
            raise InputError(
                f"Pass either variable={column!r} or values={list(self.values)}, not both."
            )
        return replace(self, values=(column,))

    @property
    def non_default_names(self) -> list[str]:
        """The names of the options that differ from their defaults."""
        return [field.name for field in fields(self) if getattr(self, field.name) != field.default]


def as_name_tuple(names: ColumnNames | None) -> tuple[str, ...] | None:
    """Return one column name or number, or an iterable of them, as a tuple of strings."""
    if names is None:
        return None
    if isinstance(names, Iterable) and not isinstance(names, str):
        return tuple(map(str, names))
    return (str(names),)
