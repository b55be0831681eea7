"""The stored form of a result: a JSON header and named arrays, with validated access."""

import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import isfinite
from operator import index
from typing import Any, TypeVar

import numpy as np

from polyad.algebra import Array
from polyad.errors import InputError

Value = TypeVar("Value")

PARSE_ERRORS = (AttributeError, LookupError, OverflowError, TypeError, ValueError)
"""The exceptions from converting a JSON value of the wrong type or structure."""


@dataclass(frozen=True)
class Record:
    """The contents of a saved result, which docs/files.md describes.

    Attributes:
        header: Values that JSON can represent, by field name.
        arrays: Arrays that need no pickle, by name.
    """

    header: dict[str, Any] = field(default_factory=dict)
    arrays: dict[str, Array] = field(default_factory=dict)

    def __or__(self, other: "Record") -> "Record":
        """Return the merged headers and arrays, in which those of `other` take precedence."""
        return Record(self.header | other.header, self.arrays | other.arrays)

    def read_field(self, name: str, parse: Callable[[Any], Value], expected: str) -> Value:
        """Return `parse` applied to a header field.

        Args:
            name: The field. A dot separates the names of nested fields.
            parse: Converts the JSON value, and raises one of `PARSE_ERRORS` if it is invalid.
            expected: Describes a valid value, for the error message.

        Raises:
            InputError: If the field is absent or invalid.
        """
        value: Any = self.header
        for key in name.split("."):
            if not isinstance(value, Mapping) or key not in value:
                raise InputError(f"Missing header field {name!r}: expected {expected}.")
            value = value[key]
        try:
            return parse(value)
        except PARSE_ERRORS as error:
            raise build_field_error(name, expected, value) from error

    def read_optional_field(
        self, name: str, parse: Callable[[Any], Value], expected: str
    ) -> Value | None:
        """Return `parse` applied to the header field `name`, or None if its value is null."""
        return self.read_field(
            name, lambda value: None if value is None else parse(value), f"{expected} or null"
        )

    def read_nonnegative(self, name: str) -> float:
        """Return a header field that is a finite number ≥ 0."""
        return self.read_field(name, parse_nonnegative, "a finite number >= 0")

    def read_array(
        self, name: str, shape: tuple[int | None, ...] | None = None, kinds: str | None = None
    ) -> Array:
        """Return the array called `name`.

        Args:
            name: The array's name in the file.
            shape: Its expected shape, in which None matches any length. By default any shape.
            kinds: The allowed values of `dtype.kind`. By default any.

        Raises:
            InputError: If the array is absent, or has another shape or kind.
        """
        if name not in self.arrays:
            raise InputError(f"Missing array {name!r}: the file has {sorted(self.arrays)}.")
        array = self.arrays[name]
        if shape is not None and not _has_shape(array, shape):
            expected = str(shape).replace("None", "any")
            raise InputError(
                f"Invalid array {name!r}: expected shape {expected}, got {array.shape}."
            )
        if kinds is not None and array.dtype.kind not in kinds:
            raise InputError(
                f"Invalid array {name!r}: expected a dtype kind in {list(kinds)}, "
                f"got {array.dtype}."
            )
        return array


def _has_shape(array: Array, shape: tuple[int | None, ...]) -> bool:
    """Return True if `array` has `shape`, in which None matches any length."""
    if array.ndim != len(shape):
        return False
    sizes = zip(shape, array.shape, strict=True)
    return all(expected in (None, actual) for expected, actual in sizes)


def build_field_error(name: str, expected: str, value: Any) -> InputError:
    """Return the error for a header field `name` whose `value` is not what was `expected`."""
    return InputError(
        f"Invalid header field {name!r}: expected {expected}, got {reprlib.repr(value)}."
    )


def parse_nonnegative(value: Any) -> float:
    """Return `value` as a float, or raise ValueError unless it is finite and ≥ 0."""
    number = float(value)
    if not (isfinite(number) and number >= 0):
        raise ValueError(value)
    return number


def parse_integers(values: Any) -> tuple[int, ...]:
    """Return a JSON list of integers as a tuple."""
    return tuple(index(value) for value in values)


def parse_text_mapping(values: Any) -> dict[str, str]:
    """Return a JSON object with each value converted to text."""
    return {key: str(value) for key, value in values.items()}


def to_storable_array(values: Array) -> Array:
    """Return 1-D coordinates that need no pickle: Python objects become numbers, or else text."""
    if not values.dtype.hasobject:
        return values.view(values.dtype.str)  # pandas leaves metadata on the type of dates.
    items = values.tolist()
    is_numeric = all(isinstance(item, int | float) for item in items)
    if is_numeric:
        numbers = np.array(items)
        if not numbers.dtype.hasobject:  # Integers beyond 64 bits remain objects.
            return numbers
    return np.array(list(map(str, items)))
