"""The options of `polyad eem` that read and correct raw fluorescence scans."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import typer

import polyad
from polyad.cli.options import OptionGroup, drop_none_values
from polyad.cli.preprocessing_options import SelectionOptions
from polyad.errors import InputError
from polyad.summary import format_list

# An input with one of these suffixes is read as a whole tensor, and any other as raw scans.
TENSOR_SUFFIXES = (".npz", ".mat", ".nc", ".h5", ".hdf5", ".zarr", ".rda", ".rds", ".rdata")
AQUALOG_PATH_LENGTH = 1.0  # The instrument's standard cell, in cm.
MAX_EXCITATION_STEPS = 10**5  # Keeps a mistyped --excitation from exhausting memory.


def _create_path_option(help_text: str) -> Any:
    """Return a Typer option for a path, whose readability is left to the reader to check."""
    return typer.Option(help=help_text, readable=False)


@dataclass(frozen=True)
class ScanOptions(OptionGroup):
    """The input path, and the options of `eem.read`, `eem.correct` and `eem.remove_scatter`."""

    file: Annotated[
        Path,
        typer.Argument(
            help="A directory of scans and their blanks; or a tensor file with the modes emission "
            "and excitation.",
            metavar="FOLDER",
            readable=False,
        ),
    ]
    variable: Annotated[
        str | None, typer.Option(help="The array to read, if the input is a tensor file.")
    ] = None
    drop_excluded: Annotated[
        bool,
        typer.Option(
            "--drop-excluded", help="Drop the slices that a PLS_Toolbox dataset excludes."
        ),
    ] = False
    pattern: Annotated[
        str | None, typer.Option(help="A pattern for the files to read, as '*SEM.dat'.")
    ] = None
    unequal: Annotated[
        str | None, typer.Option(help="For scans of unequal range: crop or pad.")
    ] = None
    rows: Annotated[
        str | None,
        typer.Option(help="The axis along a file's rows, if ambiguous: emission or excitation."),
    ] = None
    excitation: Annotated[
        str | None,
        typer.Option(
            help="The excitation wavelengths, if the files omit them, as FIRST:LAST:STEP."
        ),
    ] = None
    decimal: Annotated[
        str | None, typer.Option(help="The decimal mark, if it cannot be detected.")
    ] = None
    encoding: Annotated[
        str | None, typer.Option(help="The text encoding. Needed only for UTF-16.")
    ] = None
    emission_correction: Annotated[
        Path | None,
        _create_path_option("The file of the instrument's emission correction factors."),
    ] = None
    excitation_correction: Annotated[
        Path | None,
        _create_path_option("The file of the instrument's excitation correction factors."),
    ] = None
    blanks: Annotated[
        str | None,
        typer.Option(
            help="A pattern for the blanks' names, or none. [default: the scans named as blanks]"
        ),
    ] = None
    blank_of: Annotated[
        list[str] | None,
        typer.Option(
            help="The blank of a sample. Give it for every sample.", metavar="SAMPLE=BLANK"
        ),
    ] = None
    absorbance: Annotated[
        Path | None,
        _create_path_option(
            "The absorbance scans, for the inner-filter effect, or none. "
            "[default: those of an Aqualog export]"
        ),
    ] = None
    path_length: Annotated[
        list[str] | None,
        typer.Option(
            help="The path length of the absorbance cell, in cm. [default: 1 for an Aqualog]",
            metavar="[SAMPLE=]CM",
        ),
    ] = None
    baseline: Annotated[
        str | None,
        typer.Option(
            help="The range whose mean absorbance is subtracted, in nm, or none. "
            "[default: 680:700, or the end of a shorter spectrum]",
            metavar="LOW:HIGH",
        ),
    ] = None
    max_absorbance: Annotated[
        float | None,
        typer.Option(help="The limit of A(emission) + A(excitation). [default: 1.5]"),
    ] = None
    raman_area: Annotated[
        list[str] | None,
        typer.Option(
            help="The Raman area to divide by; 0 keeps the units. [default: that of the blank]",
            metavar="[SAMPLE=]AREA",
        ),
    ] = None
    dilution: Annotated[
        list[str] | None,
        typer.Option(help="The dilution factor to multiply by.", metavar="[SAMPLE=]FACTOR"),
    ] = None
    rayleigh: Annotated[
        str | None,
        typer.Option(
            help="The half-width of the Rayleigh scatter to remove, in nm: WIDTH or BELOW:ABOVE, "
            "and after a comma that of the second order. [default: 20]"
        ),
    ] = None
    raman: Annotated[
        str | None, typer.Option(help="The same, for the Raman scatter. [default: 15]")
    ] = None
    normalize: Annotated[
        bool,
        typer.Option(
            help="Scale all samples to equal weight in the fit. Fmax is reported unscaled."
        ),
    ] = True

    def read_corrected_scans(self, selection_options: SelectionOptions) -> "polyad.LabelledTensor":
        """Read the scans, drop the excluded samples, correct the rest, and set scatter to NaN.

        Of `selection_options`, `exclude` is applied, and `crop` as far as the Raman area allows.
        Each step is recorded on the result.
        """
        from polyad.eem.axes import (  # noqa: PLC0415
            get_processing_steps,
            record_processing_steps,
            validate_scans,
        )
        from polyad.eem.scatter import is_scatter_removed  # noqa: PLC0415
        from polyad.models.selection import find_label_indices  # noqa: PLC0415

        scatter_widths = drop_none_values(
            rayleigh=_parse_scatter_widths("--rayleigh", self.rayleigh),
            raman=_parse_scatter_widths("--raman", self.raman),
        )
        X = validate_scans(self._read_raw_scans(), str(self.file))
        sample_labels = X["sample"].values
        excluded_names = selection_options.parse_excluded_names(sample_labels)
        if excluded_names:
            X = X.drop_isel(sample=find_label_indices(sample_labels, excluded_names, "the samples"))
            note = f"sample {format_list(excluded_names, 20)}"
            X = record_processing_steps(X, {"left out": note})

        if selection_options.crop:
            X = _crop_before_correction(X, selection_options)
        blanks = self._resolve_blanks(X)
        if blanks is None:
            note = "no scan is named as a blank, so none was subtracted"
            X = record_processing_steps(X, {"no blank": note})
        raman_area = _parse_sample_values("--raman-area", self.raman_area)
        X = polyad.eem.correct(
            X,
            emission_correction=self.emission_correction,
            excitation_correction=self.excitation_correction,
            blanks=blanks or False,
            raman_area=False if raman_area == 0 else raman_area,
            dilution=_parse_sample_values("--dilution", self.dilution),
            **self._resolve_absorbance_options(X),
        )
        if scatter_widths or not is_scatter_removed(X):
            X = polyad.eem.remove_scatter(X, **scatter_widths)
        elif "scatter" not in get_processing_steps(X):
            # The default widths would discard entries that the data's author chose to keep.
            X = record_processing_steps(X, {"scatter": "already missing in the input"})
        return replace(polyad.LabelledTensor.of(X), source=self.file.expanduser().resolve())

    def _resolve_blanks(self, X: Any) -> str | dict[str, str] | bool | None:
        """Return `blanks` for `eem.correct`, or None if no option is given and `X` has no blank."""
        from polyad.eem.matching import parse_scan_names  # noqa: PLC0415
        from polyad.eem.roles import Role  # noqa: PLC0415

        if self.blank_of:
            if self.blanks or not all("=" in text for text in self.blank_of):
                raise InputError(
                    "--blank-of must look like lake=water, and excludes --blanks, but they are "
                    f"{self.blank_of} and {self.blanks!r}."
                )
            return dict(text.split("=", 1) for text in self.blank_of)
        if self.blanks:
            return self.blanks.lower() != "none" and self.blanks
        names = parse_scan_names(X)
        return any(name.role is Role.BLANK or name.may_be_blank for name in names) or None

    def _resolve_absorbance_options(self, X: Any) -> dict[str, Any]:
        """Return the arguments of `eem.correct` for the inner-filter correction of the scans `X`.

        The raw scans of an Aqualog export use its absorbance files and its cell by default.
        """
        from polyad.eem.matching import parse_scan_names  # noqa: PLC0415
        from polyad.eem.roles import Role  # noqa: PLC0415
        from polyad.eem.spectra import read_instrument_absorbance  # noqa: PLC0415
        from polyad.io.options import ReadOptions  # noqa: PLC0415

        if self.absorbance == Path("none"):
            return {}
        options = drop_none_values(
            absorbance=self.absorbance,
            path_length=_parse_sample_values("--path-length", self.path_length),
            max_absorbance=self.max_absorbance,
        )
        if self.baseline is not None:
            options["baseline"] = _parse_baseline(self.baseline)
        if self.absorbance is not None:
            if not self.path_length:
                raise InputError(
                    "--absorbance needs --path-length: the cell's path length in cm, such as 1."
                )
        elif any(name.instrument_role is Role.SAMPLE for name in parse_scan_names(X)):
            read_options = ReadOptions(decimal=self.decimal, encoding=self.encoding)
            spectra = read_instrument_absorbance(self.file.expanduser(), read_options)
            if spectra is not None:
                options = {"absorbance": spectra, "path_length": AQUALOG_PATH_LENGTH} | options
        return options

    def _read_raw_scans(self) -> Any:
        """Read `file` by `polyad.load` if it has one of `TENSOR_SUFFIXES`, else by `eem.read`."""
        if self.file.suffix.lower() in TENSOR_SUFFIXES:
            return polyad.load(self.file, variable=self.variable, drop_excluded=self.drop_excluded)
        read_kwargs = drop_none_values(
            pattern=self.pattern,
            unequal=self.unequal,
            rows=self.rows,
            decimal=self.decimal,
            encoding=self.encoding,
        )
        if self.excitation is not None:
            read_kwargs["excitation"] = _parse_excitation_range(self.excitation)
        return polyad.eem.read(self.file, **read_kwargs)


def _parse_sample_values(
    option_name: str, texts: list[str] | None
) -> float | dict[str, float] | None:
    """Parse the values of an option: one number for all samples, or SAMPLE=NUMBER for each."""
    if not texts:
        return None
    assignments = [text.rpartition("=") for text in texts]
    with suppress(ValueError):
        if all(name for name, _, _ in assignments):
            return {name: float(value) for name, _, value in assignments}
        if len(texts) == 1:
            return float(texts[0])
    raise InputError(f"{option_name} must be one number, or look like lake=2, but is {texts}.")


def _crop_before_correction(X: Any, selection_options: SelectionOptions) -> Any:
    """Return the scans `X` at the wavelengths that --crop keeps, or that the Raman area needs."""
    from polyad.eem.corrections import select_wavelengths_to_correct  # noqa: PLC0415

    crop_options = replace(selection_options, exclude=None, scale_within=None)
    layout = crop_options.prepare_data(polyad.LabelledTensor.of(X)).layout
    return select_wavelengths_to_correct(X, layout.get_coordinates(1), layout.get_coordinates(2))


def _parse_baseline(text: str) -> tuple[float, float] | None:
    """Parse LOW:HIGH or "none", the value of --baseline."""
    if text.lower() == "none":
        return None
    try:
        low, high = map(float, text.split(":"))
    except ValueError:
        raise InputError(f"--baseline must look like 580:600, or none, but is {text!r}.") from None
    return low, high


def _parse_scatter_widths(option_name: str, text: str | None) -> list[list[float]] | None:
    """Parse text such as "20" or "30:10,15" into the widths below and above each order's line."""
    if text is None:
        return None
    try:
        orders = [list(map(float, order.split(":"))) for order in text.split(",")]
    except ValueError:
        orders = []
    if not orders or max(len(orders), *map(len, orders)) > 2:
        raise InputError(f"{option_name} must look like 20, 30:10 or 30:10,15, but is {text!r}.")
    return [[widths[0], widths[-1]] for widths in (orders[0], orders[-1])]


def _parse_excitation_range(text: str) -> list[float]:
    """Parse FIRST:LAST:STEP, the value of --excitation, into wavelengths, both ends included."""
    try:
        first, last, step = map(float, text.split(":"))
        n_steps = min(round((last - first) / step), MAX_EXCITATION_STEPS)
    except (ValueError, ZeroDivisionError, OverflowError):
        raise InputError(f"--excitation must look like 230:450:5, but is {text!r}.") from None
    if (last - first) * step < 0:
        raise InputError(
            f"--excitation must have a STEP that leads from FIRST to LAST, as in 230:450:5 or "
            f"450:230:-5, but is {text!r}."
        )
    return [first + index * step for index in range(n_steps + 1)]
