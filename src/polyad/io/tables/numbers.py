"""Parsing of numbers with a decimal point or comma, and optional thousands separators."""

import re
from collections.abc import Iterable
from contextlib import suppress
from math import isfinite

from polyad.errors import InputError

# Cells, in lower case, that denote a missing value.
MISSING_VALUE_STRINGS = frozenset(["", "na", "n/a", "#n/a", "nan", "null", "none", "-"])
# Digits in groups of three, with one separator throughout: the mark %s, a space or an apostrophe.
GROUPED_DIGITS_TEMPLATE = r"[1-9]\d{0,2}(?P<separator>[%s \xa0\u202f'’])\d{3}((?P=separator)\d{3})*"
# A sign, digits, a fraction and an exponent. It takes the thousands mark and the decimal mark.
NUMBER_TEMPLATE = rf"[-+−]?(?=[.,]?\d)({GROUPED_DIGITS_TEMPLATE}|\d*)([%s]\d*)?([eE][-+−]?\d+)?"
# The pattern of a number, by decimal mark.
NUMBER_PATTERNS = {".": NUMBER_TEMPLATE % (",", "."), ",": NUMBER_TEMPLATE % (".", ",")}
# A number such as 1,234 or 1.234, whose mark may be decimal or separate thousands.
AMBIGUOUS_NUMBER_PATTERN = re.compile(r"(?m)^[-+−]?[1-9]\d{0,2}[.,]\d{3}$")


def parse_number(text: str, decimal: str = ".") -> float | None:
    """Parse a cell whose decimal mark is `decimal`. Return NaN if it is missing, None if text."""
    if decimal == "." and "_" not in text:  # `float` would read the label 1_2 as 12.
        with suppress(ValueError):
            return float(text)
    if re.fullmatch(NUMBER_PATTERNS[decimal], text):
        ungrouped = re.sub(rf"[^\deE{decimal}+-]", "", text.replace("−", "-"))
        return float(ungrouped.replace(",", "."))
    return float("nan") if text.lower() in MISSING_VALUE_STRINGS else None


def is_number(text: str) -> bool:
    """Return True if `text` is a finite number with either decimal mark."""
    for decimal in NUMBER_PATTERNS:
        value = parse_number(text, decimal)
        if value is not None and isfinite(value):
            return True
    return False


def infer_decimal_mark(cells: Iterable[str], separator: str, source: str) -> str:
    """Return the decimal mark of a table, "." or ",", from its unambiguous numbers.

    If those do not decide it, the mark is ".". Numbers such as 1.234 are then accepted if commas
    separate the cells, or if semicolons do not and no other number has a mark.

    Args:
        cells: Cells of the table.
        separator: The character between its cells.
        source: The name of the table, for the error message.

    Raises:
        InputError: If a number such as 1,234 remains ambiguous.
    """
    text = "\n".join(cell for cell in cells if "." in cell or "," in cell)
    ambiguous_numbers = AMBIGUOUS_NUMBER_PATTERN.findall(text)
    unambiguous_text = AMBIGUOUS_NUMBER_PATTERN.sub("", text)
    marks_in_use = [
        mark
        for mark, pattern in NUMBER_PATTERNS.items()
        if re.search(rf"(?m)^{pattern}$", unambiguous_text)
    ]
    if len(marks_in_use) == 1:
        return marks_in_use[0]
    if not ambiguous_numbers:
        return "."
    has_ambiguous_comma = any("," in number for number in ambiguous_numbers)
    is_point_likely = separator == "," or (separator != ";" and not marks_in_use)
    if is_point_likely and not has_ambiguous_comma:
        return "."
    raise InputError(
        f"{source}: the mark in {ambiguous_numbers[0]!r} may separate decimals or thousands. "
        "Pass decimal='.' or decimal=',' (--decimal on the command line)."
    )
