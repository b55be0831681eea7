"""Infer from a file's name whether it is a sample, a blank or an absorbance spectrum."""

import re
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import PurePosixPath


class Role(Enum):
    """What a file contains. `PROCESSED` is a sample whose blank has been subtracted."""

    SAMPLE = auto()
    BLANK = auto()
    ABSORBANCE = auto()
    PROCESSED = auto()


# The suffixes that the Aqualog's manual export and its SampleQ software append to a sample's name.
INSTRUMENT_SUFFIXES = {
    Role.PROCESSED: r"(?i: - (Sample ?- ?Blank\b.*|Waterfall Plot Sample ?- ?Blank|Processed "
    r"(Graph|Contour).*))|PEM",
    Role.SAMPLE: r"(?i:Waterfall[ _]Plot[ _]Sample)|SEM",
    Role.BLANK: r"(?i:Waterfall[ _]Plot[ _]Blank)|BEM",
    Role.ABSORBANCE: r"(?i:Abs[ _]Spectra[ _]Graphs?)|ABS",
}
# The words of a name end at non-letters, and at a change of case as in "FieldBlank" or "MQBlank".
WORD_BOUNDARY_PATTERN = re.compile(
    r"[\W_]+|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|(?<=\d)(?=\D)|(?<=\D)(?=\d)"
)
# The word for a blank. It may have a prefix of one or two letters, as in "dblank" or "mqblank".
BLANK_WORD_PATTERN = re.compile(r"(?!no|un)[a-z]{0,2}blanks?")
# Phrases in which "blank" describes a sample.
BLANK_SUBTRACTED_PATTERN = re.compile(r"\bblank (sub|corr)\w*|\b(minus|without) blank\b")
# Words that may denote a blank or a sample. "blanket" and "Blankenese" denote no blank.
POSSIBLE_BLANK_PATTERN = re.compile(
    r"blank(?!e[nt])|\b(blk|blnk|blanc|blanco|bem|mqw?|milli ?q|(ultra|nano) ?pure|di water)\b"
)
ABSORBANCE_WORDS = ("abs", "absorbance")


@dataclass(frozen=True)
class ParsedName:
    """The parts of a file's name.

    Attributes:
        role: The role that the name states. It is `Role.SAMPLE` if it states none.
        sample_key: The lower-case words of the name without those of the role. It is equal for a
            sample, its own blank and its absorbance.
        instrument_role: The role that the instrument's suffix states, or None without one. It
            differs from `role` for a blank that was measured as a sample.
        may_be_blank: Whether the name of a sample could also denote a blank, such as "MilliQ".
    """

    role: Role
    sample_key: tuple[str, ...]
    instrument_role: Role | None
    may_be_blank: bool


def parse_name(name: str, directory: str = ".") -> ParsedName:
    """Parse the `name` of a file without its extension, ignoring any directories in it.

    The instrument's suffix determines the role, and otherwise a whole word does. All scans in a
    `directory` that is named "blank" or "blanks" are blanks.
    """
    stem, instrument_role = _split_instrument_suffix(PurePosixPath(name).name)
    text = " ".join(WORD_BOUNDARY_PATTERN.split(stem)).casefold()
    words = BLANK_SUBTRACTED_PATTERN.sub("", text).split()
    key_words = [word for word in words if not BLANK_WORD_PATTERN.fullmatch(word)]
    is_blank_directory = PurePosixPath(directory).name.casefold() in ("blank", "blanks")

    role = instrument_role or Role.SAMPLE
    if BLANK_SUBTRACTED_PATTERN.search(text):
        role = instrument_role or Role.PROCESSED
    if role is not Role.ABSORBANCE and (key_words != words or is_blank_directory):
        role = Role.BLANK
    if instrument_role:
        key_words = words
    elif words and words[-1] in ABSORBANCE_WORDS:
        role = Role.ABSORBANCE
        key_words = words[:-1]
    elif len(words) > 1 and words[-1] in ("sample", "eem"):
        key_words = key_words[:-1]
    may_be_blank = role in (Role.SAMPLE, Role.PROCESSED) and bool(
        POSSIBLE_BLANK_PATTERN.search(" ".join(words))
    )
    return ParsedName(role, tuple(key_words), instrument_role, may_be_blank)


def _split_instrument_suffix(name: str) -> tuple[str, Role | None]:
    """Return `name` without its suffix from `INSTRUMENT_SUFFIXES`, and that suffix's role."""
    for role, pattern in INSTRUMENT_SUFFIXES.items():
        if match := re.search(f"(?:{pattern})$", name):
            return name[: match.start()], role
    return name, None
