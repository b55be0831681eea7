"""`read`: load scans from a file or directory, and identify their emission and excitation axes."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from polyad.algebra import Array
from polyad.checks import validate_choice, validate_finite_array
from polyad.eem.axes import (
    EMISSION,
    EXCITATION,
    SAMPLE,
    is_in_wavelength_range,
    record_processing_steps,
)
from polyad.eem.exports import NumericBlock, PathLike, index_by_sample_name, read_numeric_blocks
from polyad.eem.headers import (
    find_customary_row_dim,
    find_declared_row_dim,
    get_column_labels,
    is_scan_matrix,
    parse_quantity,
)
from polyad.eem.roles import Role, parse_name
from polyad.errors import InputError
from polyad.io.options import ReadOptions
from polyad.summary import format_count, format_list

# Captures the wavelength that ends a column label, such as 250, "250 nm", "X250", "Ex1 250.00nm"
# or "lake_EX_250.00".
WAVELENGTH_LABEL_PATTERN = re.compile(r"(?i)(\d+(?:[.,]\d*)?(?:e\+?\d\d?)?)\s*(?:nm)?\W*$")
# Entries within this many nm of the diagonal are ignored when the axes are inferred, since they are
# dominated by Rayleigh scatter.
RAYLEIGH_MARGIN = 25
# The `join` of `xarray.concat` for each value of the parameter `unequal`.
JOIN_METHODS = {"crop": "inner", "pad": "outer"}
# The record of skipped files names at most this many, to stay readable.
MAX_LISTED_FILES = 5


@dataclass(frozen=True)
class Scan:
    """One excitation–emission matrix, in the orientation of its file.

    Attributes:
        block: The numeric block that it was read from.
        values: The intensities, of shape (len(row_wavelengths), len(column_wavelengths)).
        row_wavelengths: The wavelength of each row, in nm.
        column_wavelengths: The wavelength of each column, in nm.
        row_dim: "emission" or "excitation", or None if that cannot be inferred from this file.
    """

    block: NumericBlock
    values: Array
    row_wavelengths: Array
    column_wavelengths: Array
    row_dim: str | None

    @property
    def grid_key(self) -> tuple[bytes, bytes]:
        """A hashable key that is equal for scans with the same row and column wavelengths."""
        return self.row_wavelengths.tobytes(), self.column_wavelengths.tobytes()


def read(
    path: PathLike,
    *,
    pattern: str = "*",
    unequal: str | None = None,
    rows: str | None = None,
    excitation: Any = None,
    decimal: str | None = None,
    encoding: str | None = None,
) -> xr.DataArray:
    """Read one fluorescence scan, or all scans in a directory and its subdirectories.

    It reads the text exports of Horiba Aqualog and FluoroMax, Cary Eclipse, Hitachi, Shimadzu and
    Edinburgh instruments, and plain matrices with wavelengths in the first row and column. Files
    with a single spectrum or with absorbance are skipped and are listed in the attributes. So is
    the Aqualog's processed copy of a raw scan.

    Args:
        path: The file or directory.
        pattern: A glob pattern that selects the files of a directory, such as "*SEM.dat".
        unequal: How to combine scans with different ranges: "crop" keeps the wavelengths that all
            scans have, and "pad" keeps those that any scan has, with NaN for the others.
        rows: The dimension of the rows in the files: "emission" or "excitation". By default it
            follows the instrument's layout. If that is unknown it is inferred from the data, since
            emission is at longer wavelengths than excitation.
        excitation: The excitation wavelengths, for files of stacked emission scans that omit them.
        decimal: The decimal mark, "." or ",", if it cannot be inferred from the numbers.
        encoding: The text encoding, which is needed only for UTF-16. Titles may have any encoding.

    Returns:
        The scans, with the dimensions `sample`, `emission` and `excitation`, and ascending
        wavelengths. Samples are named after their files, and the coordinate `folder` has the
        relative directory of each.

    Raises:
        InputError: If a file cannot be read, or is ambiguous.
    """
    path = Path(path).expanduser()
    options = ReadOptions(decimal=decimal, encoding=encoding)
    join = JOIN_METHODS[validate_choice("unequal", unequal, JOIN_METHODS)] if unequal else "exact"
    row_dim = validate_choice("rows", rows, [EMISSION, EXCITATION]) if rows else None

    blocks = read_numeric_blocks(path, pattern, options)
    spectrum_paths = [block.path for block in blocks if _contains_spectra(block)]
    processed_paths = _find_processed_copies([block.path for block in blocks])
    skipped_paths = {*spectrum_paths, *processed_paths}
    matrix_blocks = index_by_sample_name(
        [block for block in blocks if block.path not in skipped_paths], path
    )
    scans = {name: _parse_scan(block, row_dim, excitation) for name, block in matrix_blocks.items()}
    if not scans:
        raise InputError(
            f"{path} contains no excitation-emission matrix, only single spectra. Read those with "
            "read_absorbance."
        )
    # A scan without signal gets the orientation of the other scans with the same wavelengths.
    row_dim_by_grid = {scan.grid_key: scan.row_dim for scan in scans.values() if scan.row_dim}
    arrays = {
        name: _orient_scan(scan, scan.row_dim or row_dim_by_grid.get(scan.grid_key))
        for name, scan in scans.items()
    }
    X = _stack_scans(arrays, join)

    root = path if path.is_dir() else path.parent
    directories = [scan.block.path.parent.relative_to(root).as_posix() for scan in scans.values()]
    X = X.assign_coords({SAMPLE: list(scans), "folder": (SAMPLE, directories)})
    X.encoding["source"] = str(path.resolve())
    steps = {"scans": f"{format_count(len(scans), 'file')} from {path.resolve().name}"}
    if any(array.shape != X.shape[1:] for array in arrays.values()):
        steps["scans"] += ", cropped to one range" if join == "inner" else ", padded to one range"
    notes = []
    for kind, paths in [("single spectra", spectrum_paths), ("processed copies", processed_paths)]:
        if names := [file.relative_to(root).as_posix() for file in paths]:
            notes.append(f"the {kind} {format_list(names, MAX_LISTED_FILES)}")
    if notes:
        steps["passed over"] = "; ".join(notes)
    return record_processing_steps(X, steps)


def _contains_spectra(block: NumericBlock) -> bool:
    """Return True if `block` is one spectrum, or is absorbance according to its header or name."""
    if block.is_spectrum:
        return True
    labels = (label for row in get_column_labels(block) for label in row)
    return not is_scan_matrix(block) and (
        parse_name(block.path.stem).role is Role.ABSORBANCE or any(map(parse_quantity, labels))
    )


def _find_processed_copies(paths: list[Path]) -> list[Path]:
    """Return the `paths` that an instrument derived from a raw scan in the same directory."""
    names = {path: parse_name(path.stem) for path in paths}
    raw_scans = {
        (path.parent, name.sample_key)
        for path, name in names.items()
        if name.instrument_role is Role.SAMPLE
    }
    return [
        path
        for path, name in names.items()
        if name.instrument_role is Role.PROCESSED and (path.parent, name.sample_key) in raw_scans
    ]


def _parse_scan(block: NumericBlock, row_dim: str | None, excitation: Any) -> Scan:
    """Interpret `block` as stacked scans, as (wavelength, intensity) column pairs, or as a matrix.

    Args:
        block: The numbers and header of one file.
        row_dim: The dimension of the rows. If None, it is read from the header, or else inferred
            from the intensities.
        excitation: The excitation wavelengths, which are used only for stacked scans.
    """
    row_wavelengths = block.values[:, 0]
    values = block.values[:, 1:]
    n_columns = block.values.shape[1]
    if n_columns == 2:
        return _parse_stacked_scans(block, excitation)

    label_columns = range(1, n_columns)
    has_column_pairs = n_columns % 2 == 0 and np.allclose(
        values[:, 1::2], row_wavelengths[:, None], rtol=0, atol=0.5
    )
    if has_column_pairs:
        values = values[:, ::2]
        label_columns = range(0, n_columns, 2)  # Each label is above the wavelengths of its pair.
    column_wavelengths = _find_column_wavelengths(block, label_columns)
    block.require_wavelengths(row_wavelengths)
    row_dim = (
        row_dim
        or find_declared_row_dim(block)
        or _infer_row_dim(
            values,
            row_wavelengths,
            column_wavelengths,
            find_customary_row_dim(block, column_wavelengths),
        )
    )
    return Scan(block, values, row_wavelengths, column_wavelengths, row_dim)


def _find_column_wavelengths(block: NumericBlock, label_columns: range) -> Array:
    """Return the wavelengths from the last header row with a distinct one in each label column.

    Raises:
        InputError: If no header row of `block` has a wavelength in each of `label_columns`.
    """
    for cells in reversed(block.header_rows):
        labels = [cells[column] for column in label_columns if column < len(cells)]
        matches = map(WAVELENGTH_LABEL_PATTERN.search, labels)
        wavelengths = np.array([float(match[1].replace(",", ".")) for match in matches if match])
        if len(set(wavelengths)) == len(label_columns) and is_in_wavelength_range(wavelengths):
            return wavelengths
    return block.raise_input_error(
        f"has no line with a wavelength in nm for each of its {len(label_columns)} columns. If it "
        "is not a scan, select the files with pattern=."
    )


def _parse_stacked_scans(block: NumericBlock, excitation: Any) -> Scan:
    """Reshape a two-column `block` of consecutive emission scans into a matrix.

    `excitation` must have one wavelength for each scan, since the file omits them.
    """
    wavelengths, values = block.values.T
    emission = wavelengths[: len(set(wavelengths))]
    scan_count = len(wavelengths) // len(emission)
    if not np.array_equal(wavelengths, np.tile(emission, scan_count)):
        block.raise_input_error(
            f"repeats wavelengths, but its {len(wavelengths)} rows are not complete scans of the "
            f"same {len(emission)} wavelengths. The file may be truncated."
        )
    if excitation is None:
        excitation_wavelengths = np.zeros(0)
    else:
        excitation_wavelengths = validate_finite_array("excitation", excitation)
    if (
        excitation_wavelengths.shape != (scan_count,)
        or len(set(excitation_wavelengths)) < scan_count
        or not is_in_wavelength_range(excitation_wavelengths)
    ):
        actual = "" if excitation is None else f" It is {excitation_wavelengths.tolist()}."
        block.raise_input_error(
            f"has {scan_count} emission scans stacked without their excitation wavelengths, so "
            f"excitation= must be {scan_count} distinct wavelengths in nm.{actual}"
        )
    matrix = values.reshape(scan_count, -1).T
    return Scan(block, matrix, emission, excitation_wavelengths * 1.0, row_dim=EMISSION)


def _infer_row_dim(
    values: Array, row_wavelengths: Array, column_wavelengths: Array, customary_dim: str | None
) -> str | None:
    """Infer whether the rows of the matrix `values` are "emission" or "excitation".

    Fluorescence lies on the side of the diagonal where emission exceeds excitation. That is taken
    to be the side with over three times the other's total intensity, if there is a signal. Failing
    that, the rows are `customary_dim`, the instrument's layout, if it is known. The last criterion
    is the side with over three times as many entries.

    Returns:
        The dimension of the rows, or None if no criterion decides, or if the signal contradicts
        `customary_dim`.
    """
    shifts = np.subtract.outer(row_wavelengths, column_wavelengths)
    values = np.nan_to_num(values, posinf=0, neginf=0)
    sides = values[shifts > RAYLEIGH_MARGIN], values[shifts < -RAYLEIGH_MARGIN]
    # The sum of zero-mean noise is of the order of its norm.
    has_signal = any(side.sum() > 4 * np.linalg.norm(side) for side in sides)
    if has_signal and (signal_dim := _select_dominant_dim(*(max(side.sum(), 0) for side in sides))):
        return signal_dim if customary_dim in (None, signal_dim) else None
    return customary_dim or _select_dominant_dim(*(side.size for side in sides))


def _select_dominant_dim(emission_score: float, excitation_score: float) -> str | None:
    """Return the dimension whose score is over three times the other's, or None."""
    if emission_score > 3 * excitation_score:
        return EMISSION
    return EXCITATION if excitation_score > 3 * emission_score else None


def _orient_scan(scan: Scan, row_dim: str | None) -> xr.DataArray:
    """Return `scan`, whose rows are `row_dim`, as a sorted (emission, excitation) DataArray.

    Raises:
        InputError: If `row_dim` is None.
    """
    if row_dim is None:
        scan.block.raise_input_error(
            "is ambiguous: its rows could be emission or excitation. Pass rows='emission' or "
            "rows='excitation'."
        )
    column_dim = EXCITATION if row_dim == EMISSION else EMISSION
    # Instruments that use single precision write 232.03 as 232.0299988.
    coords = [
        (row_dim, scan.row_wavelengths.round(4)),
        (column_dim, scan.column_wavelengths.round(4)),
    ]
    array = xr.DataArray(scan.values, coords)
    return array.transpose(EMISSION, EXCITATION).sortby([row_dim, column_dim])


def _stack_scans(arrays: dict[str, xr.DataArray], join: Any) -> xr.DataArray:
    """Concatenate (emission, excitation) `arrays`, given by sample name, along a new `sample` axis.

    `join` is "exact", "inner" or "outer", as in `xarray.concat`.

    Raises:
        InputError: If the wavelengths differ, and either `join` is "exact" or fewer than two
            wavelengths of a dimension are common to all scans.
    """
    first_name, first_array = next(iter(arrays.items()))
    for dim in (EMISSION, EXCITATION):
        first_wavelengths = first_array[dim].values
        common_wavelengths = first_wavelengths
        for name, array in arrays.items():
            wavelengths = array[dim].values
            common_wavelengths = np.intersect1d(common_wavelengths, wavelengths)
            if np.array_equal(wavelengths, first_wavelengths):
                continue
            if len(common_wavelengths) < 2:
                remedy = "Read them separately, and interpolate with xarray."
            elif join == "exact":
                remedy = "Pass unequal='crop' or unequal='pad'."
            else:
                continue
            raise InputError(
                f"The {dim} of {name!r} is {_describe_wavelengths(wavelengths)}, but that of "
                f"{first_name!r} is {_describe_wavelengths(first_wavelengths)}. {remedy}"
            )
    return xr.concat(list(arrays.values()), SAMPLE, join=join).sortby([EMISSION, EXCITATION])


def _describe_wavelengths(wavelengths: Array) -> str:
    """Return the count and range of sorted `wavelengths`, as text for an error message."""
    return f"{len(wavelengths)} wavelengths from {wavelengths[0]:g} to {wavelengths[-1]:g} nm"
