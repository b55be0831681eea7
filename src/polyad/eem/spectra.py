"""Read the spectra that `correct` needs: absorbance, and an instrument's correction factors."""

from pathlib import Path

import numpy as np
import xarray as xr

from polyad.algebra import Array
from polyad.eem.absorbance import require_absorbance
from polyad.eem.axes import SAMPLE
from polyad.eem.exports import (
    NumericBlock,
    PathLike,
    index_by_sample_name,
    read_numeric_block,
    read_numeric_blocks,
)
from polyad.eem.headers import (
    ABSORBANCE,
    MILLI_ABSORBANCE,
    NAMED_TRANSMITTANCE_PATTERN,
    PERCENT_TRANSMITTANCE,
    TRANSMITTANCE,
    get_column_labels,
    is_scan_matrix,
    parse_quantity,
)
from polyad.eem.roles import Role, parse_name
from polyad.errors import InputError
from polyad.io.directories import iter_files
from polyad.io.options import ReadOptions
from polyad.io.stored import TEXT_SUFFIXES
from polyad.io.text import require_decoded

# The name of the dimension of a spectrum.
WAVELENGTH = "wavelength"
# A transmittance without a unit is a percentage if its median exceeds this.
MAX_FRACTIONAL_TRANSMITTANCE = 2


def read_absorbance(
    path: PathLike, *, pattern: str = "*", decimal: str | None = None, encoding: str | None = None
) -> xr.DataArray:
    """Read uncorrected absorbance spectra, with the dimensions `sample` and `wavelength`.

    A file with one spectrum is one sample, named after the file. So is a file with a single column
    headed "Abs" among others, as the Aqualog writes. Otherwise each column after the wavelengths is
    a sample, named by its header. Wavelengths that a sample lacks are NaN. A column headed as
    transmittance is converted by A = −log10(T). Excitation–emission matrices in a directory are
    skipped.

    Args:
        path: A file, or a directory that is read with its subdirectories.
        pattern: A glob pattern that selects the files of a directory.
        decimal: The decimal mark, "." or ",", if it cannot be inferred from the numbers.
        encoding: The text encoding. It is required for UTF-16, and for sample names in a header
            that are not UTF-8.

    Raises:
        InputError: If there are only excitation–emission matrices, or a spectrum cannot be an
            absorbance.
    """
    spectra = read_unvalidated_absorbance(
        path, pattern, ReadOptions(decimal=decimal, encoding=encoding)
    )
    for name, values in zip(spectra[SAMPLE].values, spectra.values, strict=True):
        require_absorbance(values, f"The absorbance of {str(name)!r} in {path}")
    return spectra


def read_unvalidated_absorbance(path: PathLike, pattern: str, options: ReadOptions) -> xr.DataArray:
    """Read spectra as `read_absorbance` does, for a caller that validates those that it uses."""
    path = Path(path).expanduser()
    blocks = [block for block in read_numeric_blocks(path, pattern, options) if not _is_scan(block)]
    if not blocks:
        raise InputError(
            f"{path} must contain absorbance spectra, but has only excitation-emission matrices, "
            "whose columns are labelled by wavelengths. Read those with eem.read. If the labels "
            "are sample names, add a letter to them."
        )
    return _stack_absorbance(blocks, path)


def read_instrument_absorbance(directory: Path, options: ReadOptions) -> xr.DataArray | None:
    """Read the files in `directory` that an instrument named as absorbance, or return None."""
    blocks = [
        read_numeric_block(file, options)
        for file in (iter_files(directory) if directory.is_dir() else ())
        if file.suffix.lower() in TEXT_SUFFIXES
        and parse_name(file.stem).instrument_role is Role.ABSORBANCE
    ]
    return _stack_absorbance(blocks, directory) if blocks else None


def _stack_absorbance(blocks: list[NumericBlock], path: Path) -> xr.DataArray:
    """Return the spectra in `blocks`, read from `path`, as a (sample, wavelength) DataArray."""
    spectra: dict[str, xr.DataArray] = {}
    for default_name, block in index_by_sample_name(blocks, path).items():
        for name, values in _extract_absorbance(block, default_name).items():
            if name in spectra:
                block.raise_input_error(
                    f"has a second absorbance for the sample {name!r}. Keep only one of them."
                )
            spectra[name] = _build_spectrum(block, values)
    stacked = xr.concat(list(spectra.values()), SAMPLE, join="outer")
    return stacked.assign_coords({SAMPLE: list(spectra)}).sortby(WAVELENGTH)


def read_correction(
    path: PathLike, *, decimal: str | None = None, encoding: str | None = None
) -> xr.DataArray:
    """Read an instrument's spectral correction factors, with the dimension `wavelength`.

    The file has two columns: the wavelengths in nm, and the factors. `decimal` and `encoding` are
    as in `read`.
    """
    path = Path(path).expanduser()
    block = read_numeric_block(path, ReadOptions(decimal=decimal, encoding=encoding))
    n_columns = block.values.shape[1]
    if n_columns != 2:
        block.raise_input_error(
            f"must have 2 columns, the wavelengths and then the factors, but has {n_columns}."
        )
    return _build_spectrum(block, block.values[:, 1]).rename(block.path.name)


def _is_scan(block: NumericBlock) -> bool:
    """Return True if the header or the instrument's file name shows `block` to be fluorescence."""
    role = parse_name(block.path.stem).instrument_role
    return is_scan_matrix(block) or (role in (Role.SAMPLE, Role.BLANK) and not block.is_spectrum)


def _extract_absorbance(block: NumericBlock, default_name: str) -> dict[str, Array]:
    """Return the absorbance of each sample in `block`, by sample name.

    If there is one column of values, or exactly one with an absorbance header, or else with a
    transmittance header, it is the only sample, and is named `default_name`. Otherwise the names
    come from the last header row that has a distinct name for every column.
    """
    columns = block.values[:, 1:].T
    if len(columns) == 1:
        # Spaces may have split the header into more cells than there are columns.
        labels = [cell for cells in block.header_rows for cell in cells]
        return {default_name: _convert_to_absorbance(columns[0], labels)}
    headers = get_column_labels(block)
    for quantities in ((ABSORBANCE, MILLI_ABSORBANCE), (PERCENT_TRANSMITTANCE, TRANSMITTANCE)):
        for header in headers:
            # Among several columns, "T" may be the name of a sample.
            indices = [
                index
                for index, label in enumerate(header)
                if parse_quantity(label) in quantities and len(label) > 1
            ]
            if len(indices) == 1:
                labels = [header[indices[0]]]
                return {default_name: _convert_to_absorbance(columns[indices[0]], labels)}
    name_rows = [header for header in headers if all(header) and len(set(header)) == len(header)]
    if not name_rows:
        block.raise_input_error(
            f"has {len(columns)} columns of values, but no header row with a distinct sample name "
            "for each."
        )
    titles = [cell for cells in block.header_rows if len(cells) <= len(columns) for cell in cells]
    spectra = {}
    for index, name in enumerate(name_rows[-1]):
        require_decoded(name, str(block.path))
        labels = [*titles, *(header[index] for header in headers if len(header[index]) > 1)]
        match = NAMED_TRANSMITTANCE_PATTERN.fullmatch(name)
        sample_name = match[1] if match and match[1] not in spectra else name
        spectra[sample_name] = _convert_to_absorbance(columns[index], labels)
    return spectra


def _convert_to_absorbance(values: Array, labels: list[str]) -> Array:
    """Convert `values` from the quantity of the last of `labels` that denotes one, if any does.

    A transmittance that is not positive gives NaN.
    """
    quantity = None
    for label in labels:
        match = NAMED_TRANSMITTANCE_PATTERN.fullmatch(label)
        quantity = parse_quantity(label) or (parse_quantity(match[2]) if match else quantity)
    if quantity == MILLI_ABSORBANCE:
        return values / 1000
    if quantity not in (PERCENT_TRANSMITTANCE, TRANSMITTANCE):
        return values
    is_positive = values > 0
    is_percentage = quantity == PERCENT_TRANSMITTANCE or (
        is_positive.any() and np.median(values[is_positive]) > MAX_FRACTIONAL_TRANSMITTANCE
    )
    return np.asarray(
        -np.log10(np.where(is_positive, values, np.nan) / (100 if is_percentage else 1))
    )


def _build_spectrum(block: NumericBlock, values: Array) -> xr.DataArray:
    """Label `values`, a column of `block`, with the block's wavelengths, and sort it by them."""
    wavelengths = block.values[:, 0].round(4)  # This removes single-precision rounding errors.
    block.require_wavelengths(wavelengths)
    return xr.DataArray(values, [(WAVELENGTH, wavelengths)]).sortby(WAVELENGTH)
