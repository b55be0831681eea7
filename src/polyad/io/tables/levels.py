"""Sorting of the text labels of an index column: by value if possible, else in natural order."""

import calendar
import re
from contextlib import suppress
from datetime import datetime
from itertools import product
from typing import Any

import numpy as np
from natsort import index_natsorted

# A prefix, a number and a suffix. A hyphen after a letter, as in "well-2", is not a minus sign.
QUANTITY_PATTERN = re.compile(r"(\D*?)((?:(?<!\w)[-+])?\d+(?:\.\d+)?)(\D*)")
# A thousands separator: "." or "," before three digits, unless it is the decimal mark %s.
THOUSANDS_SEPARATOR_TEMPLATE = r"(?<=\d)(?<!\b0)(?![%s])[.,](?=\d{3}(?!\d))"
# The length of each unit of time, by a pattern for its singular spellings.
SECONDS_PER_UNIT = {
    "[uµμ]s": 1e-6,
    "ms(ec)?": 1e-3,
    "s(ec|econd)?": 1,
    "m(in|inute)?": 60,
    "hr?|hour": 3600,
    "d(ay)?": 86400,
    "wk?|week": 604800,
    "mo(nth)?": 2629800,
    "yr?|year": 31557600,
}
# The `strptime` formats that are tried, in every combination, after `DATE_SUBSTITUTIONS`.
DATE_FORMATS = [
    *("%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%m %Y"),
    *("%d %b %Y", "%d %b %y", "%b %d %Y", "%Y %b %d"),
    *("%b %Y", "%Y %b", "%d %b", "%b %d", "%b", ""),
]
TIME_FORMATS = ["", "%H:%M", "%H:%M:%S", "%I:%M %p", "%I:%M:%S %p", "%I %p"]
LEAP_YEAR = 2000  # The year of a date that has none, so that 29 February is valid.
# "jan-21" is January 2021, as spreadsheets write it. It may also be 21 January if the numbers span
# more than `MAX_YEAR_SPAN`, as days on both sides of the end of a month do.
MONTH_YEAR_PATTERN = re.compile(r"^([a-z]+)[-/'’](\d\d)$")
MAX_YEAR_SPAN = 12
# Patterns and replacements, applied in order, that normalise the spelling of lower-case dates.
DATE_SUBSTITUTIONS = [
    # "28/2" and "28.2." are dates without a year, whereas "28.2" and "28-2" may be codes.
    (r"^(\d\d?/\d\d?|\d\d?\.\d\d?\.)(?= |$)", rf"\1 {LEAP_YEAR}"),
    # A quarter sorts as the month of the same number does.
    (r"^q([1-4])\W*(\d{4})$", r"\1 \2"),
    # Ordinal endings, punctuation and the boundaries between digits and letters become spaces.
    (r"(?<=\d)(st|nd|rd|th|(?=[a-z]))|(?<=[a-z])(?=\d)|[-/.]", " "),
    # Month names are abbreviated to three letters.
    (f"(?={'|'.join(calendar.month_name[1:]).lower()}|sept)(...)[a-z]*", r"\1"),
]
# Text with only the tokens of a date or time, after `DATE_SUBSTITUTIONS`.
DATE_TOKENS_PATTERN = re.compile(rf"(?i)([\d\s:]|[ap]m|{'|'.join(calendar.month_abbr[1:])})*")


def argsort_text_labels(labels: list[str], decimal: str) -> Any:
    """Return the indices that sort `labels` by `parse_sort_keys`, or else in natural order.

    Args:
        labels: Distinct labels, in the order of the file.
        decimal: The decimal mark. The other mark is removed where it separates thousands.
    """
    labels = [re.sub(THOUSANDS_SEPARATOR_TEMPLATE % decimal, "", label) for label in labels]
    sort_keys = parse_sort_keys(labels)
    if sort_keys:
        return np.argsort(sort_keys)
    return np.array(index_natsorted(labels, key=lambda label: (label.lower(), label)))


def parse_sort_keys(labels: list[str]) -> list[Any]:
    """Return a distinct number for each label if the labels form a series, and otherwise [].

    In a series, all labels are dates, or all quantities, all durations or all weekdays.
    """
    texts = [label.lower().replace("−", "-").replace(",", ".") for label in labels]
    for parse in (_rank_dates, _parse_quantities, _parse_durations, _parse_weekdays):
        with suppress(ValueError):
            sort_keys = parse(texts)
            # Fewer keys mean unparsed labels, or codes of equal value such as 1.1 and 1.10.
            if len(set(sort_keys)) == len(labels):
                return sort_keys
    return []


def _rank_dates(texts: list[str]) -> list[int]:
    """Return the chronological rank of each lower-case date or time, or [] if no format fits all.

    If several formats fit and give different orders, as day-first and month-first may, the ranks
    are 0, 1, 2, ..., which keeps the order of `texts`.
    """
    rankings = _find_date_rankings([MONTH_YEAR_PATTERN.sub(r"1 \1 \2", text) for text in texts])
    years = [int(match[2]) for match in map(MONTH_YEAR_PATTERN.match, texts) if match]
    if years and max(years) - min(years) > MAX_YEAR_SPAN:
        rankings |= _find_date_rankings(texts)
    if len(rankings) > 1:
        return list(range(len(texts)))
    return list(rankings.pop()) if rankings else []


def _find_date_rankings(texts: list[str]) -> set[tuple[int, ...]]:
    """Return the chronological ranks of `texts` under each format that fits all of them."""
    for pattern, replacement in DATE_SUBSTITUTIONS:
        texts = [re.sub(pattern, replacement, text).strip() for text in texts]
    if not all(map(DATE_TOKENS_PATTERN.fullmatch, texts)):  # `strptime` is slow to reject a format.
        return set()
    rankings = set()
    for date_format, time_format in product(DATE_FORMATS, TIME_FORMATS):
        full_format = f"{date_format} {time_format}".strip()
        prefix = ""
        if "%y" not in full_format.lower():
            prefix, full_format = f"{LEAP_YEAR} ", f"%Y {full_format}"
        with suppress(ValueError):
            dates = np.array([datetime.strptime(prefix + text, full_format) for text in texts])
            rankings.add(tuple(dates.argsort().argsort()))
    return rankings


def _parse_quantities(texts: list[str]) -> list[float]:
    """Return the numbers in texts such as "-100ms" and "0.25ms".

    A text is omitted unless it is one number, with the prefix and suffix of the first such text.
    """
    matches = [match for match in map(QUANTITY_PATTERN.fullmatch, texts) if match]
    return [float(match[2]) for match in matches if match.group(1, 3) == matches[0].group(1, 3)]


def _parse_durations(texts: list[str]) -> list[float]:
    """Return the seconds in texts such as "30 min", "1h30m", "week 3" and "1 day. 6:00:00".

    The result is [] if a text ends in a non-zero number without a unit.

    Raises:
        ValueError: If a text has an unknown unit, or a unit without a number.
    """
    durations = []
    for text in texts:
        text = re.sub(r"(?:\. )?(\d+):(\d\d):([\d.]+)$", r"\1h\2m\3s", text)  # 6:00:00 to 6h00m00s.
        text = re.sub(r"^([a-z]+) ?([\d.]+)$", r"\2\1", text)  # "week 3" to "3week".
        *tokens, remainder = re.split(r"([a-zµμ]+)", text)  # Numbers alternate with units.
        unit_seconds = (
            seconds
            for unit in tokens[1::2]
            for unit_pattern, seconds in SECONDS_PER_UNIT.items()
            if re.fullmatch(f"({unit_pattern})s?", unit)
        )
        terms = zip(tokens[::2], unit_seconds, strict=True)
        durations.append(sum(float(number) * seconds for number, seconds in terms))
        if remainder and float(remainder) != 0:
            return []
    return durations


def _parse_weekdays(texts: list[str]) -> list[int]:
    """Return 0 (Monday) to 6 for lower-case weekdays, full or abbreviated, or raise ValueError."""
    names = [name.lower() for name in (*calendar.day_abbr, *calendar.day_name)]
    return [names.index(text) % 7 for text in texts]
