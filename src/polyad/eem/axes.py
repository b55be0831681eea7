"""Identify the emission and excitation modes of labelled data, and record processing steps."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from polyad.algebra import Array
from polyad.errors import InputError
from polyad.models.labeled import LabelledTensor, attach_provenance
from polyad.models.layout import Layout, is_labeled

if TYPE_CHECKING:
    import xarray as xr

# The standard names of the dimensions of scans, and their order.
SAMPLE = "sample"
EMISSION = "emission"
EXCITATION = "excitation"
DIMS = (SAMPLE, EMISSION, EXCITATION)
# The accepted names of the emission and the excitation mode, such as "Emission", "em_nm" or "ExAx".
SPECTRAL_NAME_PATTERNS = (
    r"(?i)emission.*|em([\W_].*|ax(is)?)?",
    r"(?i)excitation.*|ex([\W_].*|ax(is)?)?",
)
# The range of fluorometers, in nm. Numbers outside it are not interpreted as wavelengths.
MIN_WAVELENGTH = 170
MAX_WAVELENGTH = 1700


def is_in_wavelength_range(values: Array) -> bool:
    """Return True if all `values` are real numbers from `MIN_WAVELENGTH` to `MAX_WAVELENGTH`."""
    if values.dtype.kind not in "iuf":
        return False
    return bool(((values >= MIN_WAVELENGTH) & (values <= MAX_WAVELENGTH)).all())


def find_spectral_modes(layout: Layout) -> list[int]:
    """Return the modes that are named as emission, and then those named as excitation.

    A mode is included only if its coordinates are wavelengths in nm. The list may be empty.
    """
    return [
        mode
        for pattern in SPECTRAL_NAME_PATTERNS
        for mode, dim in enumerate(layout.dims)
        if re.fullmatch(pattern, dim) and is_in_wavelength_range(layout.get_coordinates(mode))
    ]


def get_eem_modes(layout: Layout, name: str) -> tuple[int, int, int]:
    """Return the indices of the sample, emission and excitation modes of `layout`.

    Raises:
        InputError: Unless there are three modes, of which two are spectral. The message calls the
            data `name`.
    """
    spectral_modes = find_spectral_modes(layout) if len(layout.shape) == 3 else []
    if len(spectral_modes) != 2:
        raise InputError(
            f"{name} must have a sample mode, and two modes named 'emission' and 'excitation' with "
            f"wavelengths in nm as coordinates, as eem.read returns. Its modes are {layout.dims}."
        )
    emission_mode, excitation_mode = spectral_modes
    sample_mode = next(mode for mode in range(3) if mode not in spectral_modes)
    return sample_mode, emission_mode, excitation_mode


def validate_scans(X: Any, name: str = "X") -> "xr.DataArray":
    """Return labelled scans as a float64 DataArray with dimensions `DIMS` and sorted wavelengths.

    Args:
        X: A DataArray or `LabelledTensor`. A single matrix gets a sample dimension of size 1.
        name: The name of `X` in error messages.
    """
    array = X.to_xarray() if isinstance(X, LabelledTensor) else X
    if is_labeled(array) and array.ndim == 2 and SAMPLE not in array.dims:
        array = array.expand_dims(SAMPLE)
    layout = Layout.from_data(array, np.shape(array))
    modes = get_eem_modes(layout, name)
    new_names = {layout.dims[mode]: dim for mode, dim in zip(modes, DIMS, strict=True)}
    scans: xr.DataArray = (
        array.rename(new_names).transpose(*DIMS).sortby([EMISSION, EXCITATION]).astype(float)
    )
    scans = scans.assign_coords({SAMPLE: scans[SAMPLE]})  # Unlabelled samples get their indices.
    scans.encoding = {"source": str(layout.source)} if layout.source else {}
    return scans


def get_processing_steps(X: "xr.DataArray") -> Mapping[str, str]:
    """Return the processing steps recorded in the attributes of `X`: descriptions by step name."""
    return Layout.from_data(X, X.shape).reading


def record_processing_steps(X: "xr.DataArray", steps: Mapping[str, str]) -> "xr.DataArray":
    """Return `X` with `steps`, which maps step names to descriptions, added to its attributes."""
    layout = Layout.from_data(X, X.shape)
    annotated: xr.DataArray = attach_provenance(X, {**layout.reading, **steps}, layout.scales)
    return annotated
