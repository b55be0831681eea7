"""`correct`: convert raw scans to Raman units, by the steps of Murphy et al. (2013), in order."""

import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np
import xarray as xr

from polyad.algebra import Array
from polyad.checks import validate_real
from polyad.eem.absorbance import (
    NEGLIGIBLE_ABSORBANCE,
    Baseline,
    require_absorbance,
    resolve_baseline,
    subtract_baseline,
)
from polyad.eem.axes import (
    EMISSION,
    EXCITATION,
    SAMPLE,
    get_processing_steps,
    record_processing_steps,
    validate_scans,
)
from polyad.eem.matching import (
    MAX_LISTED_SAMPLES,
    broadcast_to_samples,
    get_sample_names,
    match_absorbance,
    match_blanks,
    parse_scan_names,
)
from polyad.eem.roles import Role
from polyad.eem.spectra import (
    WAVELENGTH,
    read_absorbance,
    read_correction,
    read_unvalidated_absorbance,
)
from polyad.errors import InputError, MisfitWarning
from polyad.io.options import ReadOptions
from polyad.summary import format_count, format_list

# One Raman unit is the integral of water's Raman peak over this band of emission, at this
# excitation (Lawaetz and Stedmon 2009). Both are in nm.
RAMAN_BAND = (371, 428)
RAMAN_EXCITATION = 350
# The recorded steps that two data sets must have in common for their intensities to be comparable.
INTENSITY_CORRECTION_STEPS = (
    "emission correction",
    "excitation correction",
    "blank",
    "inner filter",
    "Raman units",
)


def correct(
    X: Any,
    *,
    emission_correction: Any = None,
    excitation_correction: Any = None,
    blanks: str | Mapping[str, str] | bool = True,
    absorbance: Any = None,
    path_length: Any = None,
    baseline: Baseline | Literal["auto"] = "auto",
    max_absorbance: float = 1.5,
    raman_area: Any = None,
    dilution: Any = None,
) -> xr.DataArray:
    """Correct raw fluorescence scans, and return the samples without the blanks.

    The steps are, in order: spectral correction, blank subtraction, inner-filter correction,
    conversion to Raman units and dilution. Each is recorded in the attributes of the result.
    `path_length`, `raman_area` and `dilution` take one number, or a dict or pandas Series by sample
    name.

    Args:
        X: Scans from `read`, including the blanks.
        emission_correction: The instrument's correction factors for emission: a file, or the result
            of `read_correction`.
        excitation_correction: The same, for excitation.
        blanks: True identifies the blanks by the instrument's file names, or by the word "blank".
            Alternatively a glob pattern for their names. Each sample uses the blank that is named
            after it, or else the one in its directory or the nearest parent directory. It may also
            be a dict from each sample's name to its blank's, or False to subtract none.
        absorbance: A file or directory, or the result of `read_absorbance`. Scans are multiplied by
            10^((A(emission) + A(excitation))/2), with A per cm. Emission wavelengths below both
            the absorbance's range and every excitation have no fluorescence, and are dropped.
        path_length: The path length of the absorbance cell, in cm. Required with `absorbance`.
        baseline: The wavelength range whose mean absorbance is subtracted, in nm, or None.
            "auto" is 680 to 700 nm. For a spectrum without that range it is the last 20 nm, or None
            if the spectrum ends below 580 nm.
        max_absorbance: Entries become missing where A(emission) + A(excitation) exceeds this, since
            the inner-filter correction is not valid there.
        raman_area: The divisor that converts to Raman units. By default it is the blank's integral
            from 371 to 428 nm at an excitation of 350 nm. With False, or by default if there are no
            blanks, the units are unchanged. drEEM integrates from 378 to 424 nm and subtracts a
            linear baseline, so its area is smaller.
        dilution: The dilution factor to multiply by. It is 1 for a sample that is not listed.

    Raises:
        InputError: If a sample has no blank or absorbance, or a step has already been applied.

    Warns:
        MisfitWarning: If a sample exceeds `max_absorbance`.
    """
    X = validate_scans(X)
    values, steps = _apply_spectral_corrections(X, emission_correction, excitation_correction)

    if blanks is not False:
        blank_by_sample = match_blanks(X, blanks)
        if not blank_by_sample:
            raise InputError(f"Every scan is a blank with blanks={blanks!r}: no samples remain.")
        sample_indices = list(blank_by_sample)
        blank_indices = list(blank_by_sample.values())
        steps["blank"] = _describe_blank_subtraction(get_sample_names(X), blank_by_sample)
        if raman_area is None:
            raman_area = _compute_blank_raman_areas(X, values, blank_indices)
        values = values[sample_indices] - values[blank_indices]
        X = X[sample_indices]
    else:
        is_sample = np.array(
            [name.instrument_role is not Role.BLANK for name in parse_scan_names(X)]
        )
        if is_sample.any() and not is_sample.all():
            blank_names = get_sample_names(X[~is_sample])
            steps["unused blanks"] = f"dropped {format_list(blank_names, MAX_LISTED_SAMPLES)}"
            X, values = X[is_sample], values[is_sample]

    sample_names = get_sample_names(X)
    if absorbance is not None:
        total_absorbance, steps["absorbance"] = _compute_total_absorbance(
            X, absorbance, path_length, baseline
        )
        n_dropped = X.sizes[EMISSION] - total_absorbance.shape[1]
        X, values = X[:, n_dropped:], values[:, n_dropped:]
        values, steps["inner filter"] = _correct_inner_filter_effect(
            values, total_absorbance, max_absorbance, sample_names
        )
    if raman_area is not None and raman_area is not False:
        raman_areas = broadcast_to_samples("raman_area", raman_area, sample_names)
        values = values / raman_areas[:, None, None]
        steps["Raman units"] = f"divided by {_format_range(raman_areas)}"
    if dilution is not None:
        dilution_factors = broadcast_to_samples("dilution", dilution, sample_names, default=1)
        values = values * dilution_factors[:, None, None]
        steps["dilution"] = f"multiplied by {_format_range(dilution_factors)}"

    previous_steps = get_processing_steps(X)
    if repeated_steps := [step for step in steps if step in previous_steps]:
        raise InputError(
            f"X has been corrected already ({format_list(repeated_steps)}). Start from raw scans."
        )
    return record_processing_steps(X.copy(data=values), steps)


def select_wavelengths_to_correct(
    X: xr.DataArray, emission: Array, excitation: Array
) -> xr.DataArray:
    """Return sorted scans at the given wavelengths, and at those that the Raman area needs."""
    for dim, selected, (start, stop) in [
        (EMISSION, emission, RAMAN_BAND),
        (EXCITATION, excitation, (RAMAN_EXCITATION, RAMAN_EXCITATION)),
    ]:
        wavelengths = X[dim].values
        is_kept = np.isin(wavelengths, selected)
        first_index = max(int(np.searchsorted(wavelengths, start, "right")) - 1, 0)
        is_kept[first_index : np.searchsorted(wavelengths, stop) + 1] = True
        X = X.isel({dim: is_kept})
    return X


def require_same_corrections(fit_steps: Mapping[str, str], scan_steps: Mapping[str, str]) -> None:
    """Raise an `InputError` if new scans and a fit's data were corrected by different steps.

    Only the presence of each of `INTENSITY_CORRECTION_STEPS` is compared. Nothing is checked if the
    fit's data has none of them.

    Args:
        fit_steps: The recorded processing steps of the fitted data.
        scan_steps: The recorded processing steps of the new scans.
    """
    if not any(step in fit_steps for step in INTENSITY_CORRECTION_STEPS):
        return
    mismatched_steps = [
        step for step in INTENSITY_CORRECTION_STEPS if (step in fit_steps) != (step in scan_steps)
    ]
    if mismatched_steps:
        raise InputError(
            "These scans and those of the fit differ in their corrections "
            f"({format_list(mismatched_steps)}), so their Fmax values would not be comparable. "
            "Pass the options that the fit was made with."
        )


def _apply_spectral_corrections(
    X: xr.DataArray, emission_correction: Any, excitation_correction: Any
) -> tuple[Array, dict[str, str]]:
    """Multiply the scans by the instrument's correction factors, interpolated to their wavelengths.

    Each correction is a path, a DataArray from `read_correction`, or None to skip it.

    Returns:
        The corrected values, with the shape of `X`, and the description of each step by its name.
    """
    values = X.values
    steps = {}
    for dim, source in [(EMISSION, emission_correction), (EXCITATION, excitation_correction)]:
        if source is None:
            continue
        spectrum = _load_spectra(source, read_correction, f"{dim}_correction", {WAVELENGTH})
        factors = _interpolate_spectrum(X[dim].values, spectrum, f"The {dim} correction")
        values = values * (factors[:, None] if dim == EMISSION else factors)
        steps[f"{dim} correction"] = f"multiplied by {spectrum.name or 'the given factors'}"
    return values, steps


def _describe_blank_subtraction(scan_names: list[str], blank_by_sample: dict[int, int]) -> str:
    """Return text such as "subtracted b from 3 samples", which also names any unused blanks."""
    samples_by_blank = defaultdict(list)
    for sample_index, blank_index in blank_by_sample.items():
        samples_by_blank[blank_index].append(scan_names[sample_index])
    description = "subtracted " + format_list(
        f"{scan_names[index]} from {format_count(len(names), 'sample') if names[1:] else names[0]}"
        for index, names in sorted(samples_by_blank.items())
    )
    unused_names = [
        name
        for index, name in enumerate(scan_names)
        if index not in blank_by_sample and index not in samples_by_blank
    ]
    if unused_names:
        description += f"; dropped the unused {format_list(unused_names, MAX_LISTED_SAMPLES)}"
    return description


def _compute_blank_raman_areas(
    X: xr.DataArray, values: Array, blank_indices: list[int]
) -> list[float]:
    """Return the Raman area of the scan `values[i]` for each i in `blank_indices`.

    `X` gives the wavelengths and the sample names of `values`.
    """
    scan_names = get_sample_names(X)
    emission = X[EMISSION].values
    excitation = X[EXCITATION].values
    areas = {
        index: _integrate_raman_peak(values[index], emission, excitation, scan_names[index])
        for index in sorted(set(blank_indices))
    }
    return [areas[index] for index in blank_indices]


def _integrate_raman_peak(blank: Array, emission: Array, excitation: Array, name: str) -> float:
    """Return the trapezoidal integral of a blank over `RAMAN_BAND`, at `RAMAN_EXCITATION`.

    Args:
        blank: The blank's scan, of shape (n_emission, n_excitation). It is interpolated linearly.
        emission: Its emission wavelengths, in ascending order.
        excitation: Its excitation wavelengths, in ascending order.
        name: Its name, for the error message.

    Raises:
        InputError: If the scan does not cover the band, or the integral is not positive.
    """
    start, stop = RAMAN_BAND
    band = np.array([start, *emission[(emission > start) & (emission < stop)], stop])
    spectrum = [
        np.interp(RAMAN_EXCITATION, excitation, row, left=np.nan, right=np.nan) for row in blank
    ]
    area = np.trapezoid(np.interp(band, emission, spectrum, left=np.nan, right=np.nan), band)
    if not area > 0:  # NaN fails this test too.
        raise InputError(
            f"The blank {name!r} has no Raman peak from {start} to {stop} nm at an excitation of "
            f"{RAMAN_EXCITATION} nm: the area must be positive, but is {area:.3g}. Correct scans "
            "before cropping them or removing scatter, or set raman_area= to a number or False."
        )
    return float(area)


def _compute_total_absorbance(
    X: xr.DataArray, absorbance: Any, path_length: Any, baseline: Any
) -> tuple[Array, str]:
    """Return A(emission) + A(excitation) per cm for the scans `X`, and a description of A.

    Each sample's spectrum A is looked up by name, has its mean over `baseline` subtracted, and is
    interpolated linearly. The other parameters are those of `correct`. The array has the shape of
    `X`, without the leading emission wavelengths that are below both A's range and all excitations.
    """
    if path_length is None:
        raise InputError(
            "absorbance= requires path_length=, the length of the absorbance cell in cm, such as 1."
        )
    if isinstance(absorbance, str | os.PathLike):
        absorbance = read_unvalidated_absorbance(absorbance, "*", ReadOptions())
    spectra = _load_spectra(absorbance, read_absorbance, "absorbance", {WAVELENGTH, SAMPLE})
    sample_names = get_sample_names(X)
    spectra = spectra.isel({SAMPLE: match_absorbance(sample_names, get_sample_names(spectra))})
    path_lengths = broadcast_to_samples("path_length", path_length, sample_names)
    excitation = X[EXCITATION].values
    first_measured = spectra[WAVELENGTH].values[spectra.notnull().argmax(WAVELENGTH).values].max()
    emission = X[EMISSION].values
    min_emission = min(first_measured, excitation[0], emission[-1])
    emission = emission[emission >= min_emission]

    totals = []
    baseline_texts = set()
    for index, name in enumerate(sample_names):
        spectrum = spectra.isel({SAMPLE: index}).dropna(WAVELENGTH)
        description = f"The absorbance of {name!r}"
        if spectrum.size == 0:
            raise InputError(f"{description} has only missing values.")
        measured = spectrum[WAVELENGTH].values
        require_absorbance(spectrum.values, description)
        baseline_range = resolve_baseline(baseline, measured)
        baseline_texts.add(f"{_format_range(baseline_range)} nm" if baseline_range else "none")
        values = subtract_baseline(measured, spectrum.values, baseline_range, description)
        spectrum = spectrum.copy(data=values / path_lengths[index])
        # Longer wavelengths use the last measured value, if the absorbance is negligible there.
        is_negligible = baseline_range or abs(spectrum.values[-1]) <= NEGLIGIBLE_ABSORBANCE
        max_wavelength = measured[-1] if is_negligible else np.inf
        emission_absorbance, excitation_absorbance = (
            _interpolate_spectrum(np.minimum(wavelengths, max_wavelength), spectrum, description)
            for wavelengths in (emission, excitation)
        )
        totals.append(emission_absorbance[:, None] + excitation_absorbance)

    pairs = [
        f"{spectrum_name} for {name}"
        for name, spectrum_name in zip(sample_names, get_sample_names(spectra), strict=True)
        if spectrum_name != name
    ]
    if len(pairs) < len(sample_names):
        pairs.append(f"the spectrum of the same name for each {'other ' if pairs else ''}sample")
    summary = (
        f"{format_list(pairs)}; path length {_format_range(path_lengths)} cm; "
        f"baseline {format_list(sorted(baseline_texts))}"
    )
    if len(emission) < X.sizes[EMISSION]:
        summary += f"; dropped emission below {min_emission:g} nm, which it does not cover"
    return np.array(totals), summary


def _correct_inner_filter_effect(
    values: Array, total_absorbance: Array, max_absorbance: float, sample_names: list[str]
) -> tuple[Array, str]:
    """Return `values * 10**(total_absorbance / 2)`, and a description of that step.

    Both arrays have shape (n_samples, n_emission, n_excitation). Entries whose `total_absorbance`
    exceeds `max_absorbance` become NaN, and a `MisfitWarning` names their samples.
    """
    exceeds_limit = total_absorbance > validate_real("max_absorbance", max_absorbance, 0)
    values = values * 10 ** (np.where(exceeds_limit, np.nan, total_absorbance) / 2)
    description = f"corrected; A(emission) + A(excitation) reaches {total_absorbance.max():.2g}"
    affected_names = [
        name for name, mask in zip(sample_names, exceeds_limit, strict=True) if mask.any()
    ]
    if affected_names:
        name_list = format_list(affected_names, MAX_LISTED_SAMPLES)
        detail = f"above {max_absorbance:g} in {name_list}, where entries are now missing"
        description += f", and is {detail}"
        message = (
            f"A(emission) + A(excitation) is {detail}. That limit is max_absorbance. Dilute the "
            "samples, and measure them again."
        )
        warnings.warn(MisfitWarning(message), stacklevel=3)  # The caller of `correct`.
    return values, description


def _load_spectra(
    source: Any, reader: Callable[[Any], Any], parameter_name: str, expected_dims: set[str]
) -> xr.DataArray:
    """Return `source` as a DataArray sorted by wavelength, calling `reader` if it is a path.

    Raises:
        InputError: If the result is not a DataArray whose dimensions are `expected_dims`.
    """
    spectra = reader(source) if isinstance(source, str | os.PathLike) else source
    if not isinstance(spectra, xr.DataArray):
        raise InputError(
            f"{parameter_name} must be a path, or a DataArray such as {reader.__name__} returns, "
            f"but is of type {type(spectra).__name__}."
        )
    if set(spectra.dims) != expected_dims:
        raise InputError(
            f"{parameter_name} must have the dimensions {tuple(sorted(expected_dims))}, as "
            f"{reader.__name__} returns, but has {spectra.dims}."
        )
    return spectra.sortby(WAVELENGTH)


def _interpolate_spectrum(wavelengths: Array, spectrum: xr.DataArray, description: str) -> Array:
    """Interpolate a sorted `spectrum` linearly at `wavelengths`, ignoring its missing values.

    Raises:
        InputError: If that would need extrapolation. The message begins with `description`.
    """
    spectrum = spectrum.dropna(WAVELENGTH)
    measured = spectrum[WAVELENGTH].values
    if len(measured) == 0 or wavelengths.min() < measured[0] or wavelengths.max() > measured[-1]:
        coverage = f"{_format_range(measured)} nm" if len(measured) else "no wavelengths"
        raise InputError(
            f"{description} covers {coverage}, but the scans need {_format_range(wavelengths)} nm. "
            "Crop the scans first, with X.sel (--crop on the command line)."
        )
    return np.asarray(np.interp(wavelengths, measured, spectrum.values))


def _format_range(values: Any) -> str:
    """Return "MIN to MAX" for `values`, or one number if both are equal to six digits."""
    minimum = f"{min(values):.6g}"
    maximum = f"{max(values):.6g}"
    return minimum if minimum == maximum else f"{minimum} to {maximum}"
