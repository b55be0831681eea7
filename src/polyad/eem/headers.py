"""Interpret the header of an export: the quantity in each column, and the instrument's layout."""

import re

import numpy as np

from polyad.algebra import Array
from polyad.eem.axes import EMISSION, EXCITATION, is_in_wavelength_range
from polyad.eem.exports import NumericBlock

ABSORBANCE = "absorbance"
MILLI_ABSORBANCE = "milli-absorbance"
PERCENT_TRANSMITTANCE = "percent transmittance"
TRANSMITTANCE = "transmittance"
# The labels of each quantity. The first pattern that matches applies.
QUANTITY_PATTERNS = {
    MILLI_ABSORBANCE: r"(abs\w*\W*)?\(?m(AU|Abs|OD)\W*",
    ABSORBANCE: r"(abs(orbance)?\.?|od)(\s*[(\[].*)?|-log\(T\)",
    PERCENT_TRANSMITTANCE: r"(%|percent)[\W_]*T(rans(mi\w+)?)?\W*"
    r"|T(rans(mi\w+)?)?[\W_]*(%|percent|pct|\*\s*100)\W*",
    TRANSMITTANCE: r"(T|trans\.?|transmi\w+)(\s*[(\[].*)?",
}
# A sample's name followed by a transmittance unit, such as "lake (%T)" or "lake_transmittance".
NAMED_TRANSMITTANCE_PATTERN = re.compile(r"(?i)(.+?)[\s_(\[:-]+(%\s?T|T\s?%|transmi\w+\W*?)[)\]]?")
# A label that is only a wavelength, such as "250", "250 nm", "X250" or "lake_EX_250.00".
PLAIN_WAVELENGTH_PATTERN = re.compile(
    r"(?i)(?:X|(?:.*_)?E[XM]\d?[_ ]?)?(\d{3,4}(?:[.,]\d*)?) ?(?:nm)?"
)
# Patterns of header lines, with their cells joined by tabs, and the dimension of the rows below.
# These lines state the dimension.
DECLARED_ROW_DIMS = {
    r"^Type\t(?i:emission)": EMISSION,  # Edinburgh Instruments
    r"^Type\t(?i:excitation)": EXCITATION,
    r"_EX_[\d.,]+\t\t.*_EX_\d": EMISSION,  # Cary Eclipse
    r"_EM_[\d.,]+\t\t.*_EM_\d": EXCITATION,
    r"^Sample ?- ?Blank\t\d.*\nnm\s*$": EMISSION,  # Aqualog
}
# These lines identify an instrument that usually writes that dimension.
CUSTOMARY_ROW_DIMS = {
    r"\bF-(2[57]|4[56]|7[01])00|\.FD3\b": EMISSION,  # Hitachi
    r"\bRF-?6000": EXCITATION,  # Shimadzu
}
# The top-left cell of an Aqualog matrix, whose columns are descending excitation wavelengths.
AQUALOG_CORNER_PATTERN = re.compile(r"Wavelength|Sample ?- ?Blank")


def parse_quantity(label: str) -> str | None:
    """Return the key of `QUANTITY_PATTERNS` that a column's `label` denotes, or None."""
    for quantity, pattern in QUANTITY_PATTERNS.items():
        if re.fullmatch(pattern, label, re.IGNORECASE):
            return quantity
    return None


def get_column_labels(block: NumericBlock) -> list[list[str]]:
    """Return the labels of the value columns, from each header row that spans all columns."""
    n_columns = block.values.shape[1]
    return [cells[1:n_columns] for cells in block.header_rows if len(cells) >= n_columns]


def is_scan_matrix(block: NumericBlock) -> bool:
    """Return True if a header row of `block` labels its columns by a grid of wavelengths.

    The labels are those of all columns but the first, or of the first column of each pair. A grid
    has at least three values, all from `MIN_WAVELENGTH` to `MAX_WAVELENGTH`. Its steps are within
    20% of their median, and the first exceeds 1 nm, since 301, 302 and 303 may be sample names.
    """
    n_columns = block.values.shape[1]
    for cells in block.header_rows:
        for labels in (cells[1:n_columns], cells[:n_columns:2]):  # A matrix, or column pairs.
            matches = [PLAIN_WAVELENGTH_PATTERN.fullmatch(label) for label in labels]
            wavelengths = np.array(
                [float(match[1].replace(",", ".")) for match in matches if match]
            )
            if len(wavelengths) < max(len(labels), 3) or not is_in_wavelength_range(wavelengths):
                continue
            steps = np.diff(wavelengths)
            if abs(steps[0]) > 1 and np.allclose(steps, np.median(steps), rtol=0.2):
                return True
    return False


def find_declared_row_dim(block: NumericBlock) -> str | None:
    """Return the dimension of the rows if the header of `block` states it, or else None."""
    return _search_header(block, DECLARED_ROW_DIMS)


def find_customary_row_dim(block: NumericBlock, column_wavelengths: Array) -> str | None:
    """Return the dimension that the instrument of `block` writes as rows, or None if unknown."""
    if (
        any(AQUALOG_CORNER_PATTERN.fullmatch(cells[0]) for cells in block.header_rows)
        and (np.diff(column_wavelengths) < 0).all()
        and (np.diff(block.values[:, 0]) > 0).all()
    ):
        return EMISSION
    return _search_header(block, CUSTOMARY_ROW_DIMS)


def _search_header(block: NumericBlock, row_dims: dict[str, str]) -> str | None:
    """Return the value of the first pattern in `row_dims` that the header of `block` contains."""
    text = "\n".join("\t".join(cells) for cells in block.header_rows)
    matches = (dim for pattern, dim in row_dims.items() if re.search(pattern, text, re.MULTILINE))
    return next(matches, None)
