"""Export a CP fit of fluorescence scans: the table of Fmax, and spectra in OpenFluor's format."""

from collections.abc import Iterable, Mapping
from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd

from polyad import __version__
from polyad.algebra import Array
from polyad.checks import validate_choice
from polyad.eem.axes import get_eem_modes
from polyad.eem.exports import PathLike
from polyad.errors import InputError
from polyad.fitting.cp_fit.result import CPFit
from polyad.fitting.tables import build_slice_table
from polyad.io.text import read_text
from polyad.io.writing import Writer, require_replaceable, require_writable, write_files
from polyad.preprocessing import CENTERING_KEY

# The fields of an OpenFluor header, in the order of the file.
OPENFLUOR_FIELDS = (
    "name",
    "creator",
    "email",
    "doi",
    "reference",
    "unit",
    "toolbox",
    "date",
    "fluorometer",
    "nSample",
    "constraints",
    "validation",
    "methods",
    "preprocess",
    "sources",
    "ecozones",
    "description",
)
# The fields that are filled in from the fit, so that overwriting them loses no user input.
AUTOMATIC_FIELDS = ("unit", "date", "nSample", "constraints", "preprocess", "toolbox")
# The recorded steps that only list input files, and are left out of the field "preprocess".
FILE_LISTING_STEPS = ("scans", "passed over")
# The comment lines that the format has before the header, and before the spectra.
HEADER_COMMENT = "#\n# Fluorescence Model\n#\n"
SPECTRA_COMMENT = (
    "#\n# Excitation/Emission (Ex, Em), wavelength (nm), component[n] (intensity)\n#\n"
)


def get_fit_eem_modes(fit: CPFit) -> tuple[int, int, int]:
    """Return the indices of the sample, emission and excitation modes of `fit`.

    Raises:
        InputError: Unless `fit` is a real-valued `CPFit` of data with those modes.
    """
    if not isinstance(fit, CPFit):
        remedy = " Pass its attribute .fit." if hasattr(fit, "fit") else ""
        raise InputError(
            f"fit must be a result of cp, but is of type {type(fit).__name__}.{remedy}"
        )
    if fit.model.dtype.kind == "c":
        raise InputError(f"fit must be real-valued, but has dtype {fit.model.dtype}.")
    return get_eem_modes(fit.layout, "The fitted data")


def compute_unscaled_factors(fit: CPFit) -> list[tuple[Array, Array]]:
    """Return `(coordinates, factor)` for the sample, emission and excitation modes, in that order.

    Each factor has shape (I_n, R), with NaN in the rows of unobserved slices. Any scaling by
    `preprocess` is undone. Each spectrum is divided by its entry of largest magnitude, and the
    sample factor absorbs those peaks and the weights, so that it is Fmax.
    """
    modes = get_fit_eem_modes(fit)
    layout = fit.layout

    def unscale_factor(mode: int) -> Array:
        """Return the factor of `mode` times any slice scales, with NaN in unobserved rows."""
        slice_scales = np.reshape(layout.scales.get(layout.dims[mode], [1.0]), (-1, 1))
        return np.asarray(layout.mask_unobserved(mode, fit.model.factors[mode]) * slice_scales)

    def find_peaks(spectra: Array) -> Array:
        """Return the entry of largest magnitude in each column of `spectra`, ignoring NaN."""
        return np.asarray(spectra[np.nanargmax(abs(spectra), axis=0), range(fit.rank)])

    scores, emission_spectra, excitation_spectra = map(unscale_factor, modes)
    emission_peaks = find_peaks(emission_spectra)
    excitation_peaks = find_peaks(excitation_spectra)
    factors = (
        scores * fit.model.weights * emission_peaks * excitation_peaks,
        emission_spectra / emission_peaks,
        excitation_spectra / excitation_peaks,
    )
    return list(zip(map(layout.get_coordinates, modes), factors, strict=True))


def fmax(fit: CPFit) -> pd.DataFrame:
    """Return Fmax, the peak intensity of each component (column) in each sample (row).

    It is the component's score times the peaks of its emission and excitation spectra, in the units
    of the data before any scaling by `preprocess`.

    Raises:
        InputError: If the data had no emission and excitation modes, or was centred.
    """
    (_, peak_intensities), *_ = compute_unscaled_factors(fit)
    if CENTERING_KEY in fit.layout.reading:
        raise InputError(
            "Fmax needs a fit of uncentred data, but the data was centred, so the scores are not "
            "intensities. Fit it without centring."
        )
    sample_mode, _, _ = get_fit_eem_modes(fit)
    return build_slice_table(fit.layout, sample_mode, peak_intensities)


def write_openfluor(fit: CPFit, path: PathLike, **fields: object) -> Path:
    """Write a model's spectra, each with unit norm, in the text format of openfluor.org.

    An existing file is replaced only if polyad wrote it, and no field that it has filled in would
    become empty.

    Args:
        fit: A CP fit of fluorescence scans.
        path: The output file, usually with the suffix .txt.
        **fields: Header fields: name, creator, email, doi, reference, unit, date, fluorometer,
            constraints, validation, methods, preprocess, sources, ecozones and description. By
            default the unit, constraints and preprocess are taken from `fit`, and date is today.

    Returns:
        The path of the file.
    """
    writers = build_openfluor_writers(fit, Path(path).expanduser(), fields)
    return write_files(writers, fit.layout.source)[0]


def require_openfluor_path(
    path: Path, source: Path | None, replaceable_fields: Iterable[str] = AUTOMATIC_FIELDS
) -> None:
    """Raise an `InputError` unless an OpenFluor file can be written to `path` without losing data.

    Args:
        path: The output file. If it exists, polyad must have written it.
        source: The input file or directory, which must not be overwritten, or None.
        replaceable_fields: The only header fields that may be non-empty in an existing file.
    """

    def is_replaceable(existing_path: Path) -> bool:
        """Return True if polyad wrote the file, and only `replaceable_fields` are filled in."""
        filled_fields = {}
        for line in read_text(existing_path, errors="surrogateescape").splitlines():
            name, _, value = line.partition("\t")
            if name in OPENFLUOR_FIELDS and value:
                filled_fields[name] = value
        is_from_polyad = filled_fields.get("toolbox", "").startswith("polyad ")
        return is_from_polyad and set(filled_fields) <= set(replaceable_fields)

    require_writable(path, source)
    require_replaceable(path, is_replaceable)


def build_openfluor_writers(
    fit: CPFit, path: Path, fields: Mapping[str, object]
) -> dict[Path, Writer]:
    """Format `fit` as an OpenFluor file, and return `{path: writer}` for `write_files`.

    `fields` has header fields, which override those taken from `fit`.

    Raises:
        InputError: If a field is unknown, or `path` must not be overwritten.
    """
    (_, scores), emission, excitation = compute_unscaled_factors(fit)
    header = _build_openfluor_header(fit, int(np.isfinite(scores[:, 0]).sum()), fields)
    text = (
        HEADER_COMMENT
        + "".join(f"{name}\t{value}\n" for name, value in header.items())
        + SPECTRA_COMMENT
        + _format_openfluor_spectra("Ex", *excitation)
        + _format_openfluor_spectra("Em", *emission)
    )
    filled_fields = [name for name, value in header.items() if value]
    require_openfluor_path(path, fit.layout.source, replaceable_fields=filled_fields)
    return {path: lambda stream: stream.write(text.encode())}


def _build_openfluor_header(
    fit: CPFit, n_samples: int, fields: Mapping[str, object]
) -> dict[str, str]:
    """Return the text of each of `OPENFLUOR_FIELDS`: from `fields`, or else from `fit`, or empty.

    Whitespace is collapsed to single spaces, since tabs and newlines delimit the fields.
    """
    steps = fit.layout.reading
    values: dict[str, object] = {
        "unit": "RU" if "Raman units" in steps else "",
        "date": date.today(),
        "nSample": n_samples,
        "constraints": ", ".join(dict.fromkeys(fit.constraints.values())) or "none",
        "preprocess": "; ".join(
            f"{step}: {text}" for step, text in steps.items() if step not in FILE_LISTING_STEPS
        ),
    }
    for name, value in fields.items():
        values[validate_choice("A field of the header", name, OPENFLUOR_FIELDS)] = value
    values["toolbox"] = f"polyad {__version__}"  # It identifies the files that may be replaced.
    return {name: " ".join(str(values.get(name, "")).split()) for name in OPENFLUOR_FIELDS}


def _format_openfluor_spectra(prefix: str, wavelengths: Array, spectra: Array) -> str:
    """Return a tab-separated line for each observed wavelength, in ascending order.

    Each line has `prefix` ("Ex" or "Em"), the wavelength, and that row of `spectra`, of shape
    (n_wavelengths, R), after its columns are scaled to unit norm.
    """
    norms = np.sqrt(np.nansum(spectra**2, axis=0))
    table = pd.DataFrame(spectra / norms + 0.0, index=wavelengths)  # Adding 0.0 turns -0.0 to 0.0.
    return "".join(
        "\t".join([prefix, f"{wavelength:.7g}", *(f"{value:.8f}" for value in row)]) + "\n"
        for wavelength, *row in table.dropna().sort_index().itertuples()
    )
