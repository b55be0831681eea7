"""Suggest the fluorescence reader when `load` fails on a file that looks like a scan."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

import numpy as np

from polyad.errors import InputError
from polyad.io.stored import TEXT_SUFFIXES, is_monotonic

# A line that starts with a wavelength of 200 to 899 nm, a separator and a number.
WAVELENGTH_ROW_PATTERN = re.compile(rb"(?m)^([2-8]\d\d)(?:[.,]\d+)? *[\t,;] *-?\d")
N_WAVELENGTH_ROWS = 10  # This many monotonic wavelengths are unlikely to be a coincidence.
# Limits on the files and on the bytes of each that are inspected, so that an error stays fast.
MAX_INSPECTED_FILES = 5
MAX_INSPECTED_BYTES = 2**17


@contextmanager
def suggest_eem_on_error(path: Path) -> Iterator[None]:
    """Append a pointer to `polyad.eem.read` to an InputError, if `path` has rows of wavelengths.

    If `path` is a directory, the first `MAX_INSPECTED_FILES` text files under it are inspected.
    """
    try:
        yield
    except InputError as error:
        files = path.rglob("*") if path.is_dir() else [path]
        text_files = (file for file in files if file.suffix.lower() in TEXT_SUFFIXES)
        if not any(map(_has_wavelength_rows, islice(text_files, MAX_INSPECTED_FILES))):
            raise
        hint = "If these are fluorescence scans, read them with polyad.eem.read (polyad eem)."
        raise InputError(f"{error} {hint}") from error.__cause__


def _has_wavelength_rows(path: Path) -> bool:
    """Return True if a file has `N_WAVELENGTH_ROWS` rows that start with monotonic wavelengths."""
    with suppress(OSError), path.open("rb") as stream:
        matches = WAVELENGTH_ROW_PATTERN.findall(stream.read(MAX_INSPECTED_BYTES))
        wavelengths = np.array(matches[:N_WAVELENGTH_ROWS]).astype(int)
        return len(wavelengths) == N_WAVELENGTH_ROWS and is_monotonic(wavelengths)
    return False
