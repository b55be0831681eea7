"""Validate an absorbance spectrum, subtract its baseline, and extend it to long wavelengths."""

from typing import Any

import numpy as np

from polyad.algebra import Array
from polyad.checks import validate_finite_array
from polyad.errors import InputError

# The usual baseline range, in nm. Dissolved organic matter does not absorb there.
STANDARD_BASELINE = (680, 700)
# A spectrum without that range uses its last 20 nm if it reaches `MIN_BASELINE_END` nm. A shorter
# spectrum ends where samples absorb, and so has no baseline.
BASELINE_WIDTH = 20
MIN_BASELINE_END = 580
# No spectrophotometer measures more: the transmittance would be 1e-10.
MAX_MEASURABLE_ABSORBANCE = 10
# Values below this are not noise: they would reduce an intensity by over 5%.
MIN_ABSORBANCE = -0.05
# An absorbance per cm that changes an intensity by only about 2%.
NEGLIGIBLE_ABSORBANCE = 0.02

Baseline = tuple[float, float] | None
"""A range of wavelengths in nm, or None for no baseline."""


def require_absorbance(values: Array, description: str) -> None:
    """Raise an `InputError` if `values`, by ascending wavelength, cannot be an absorbance.

    That is so if most exceed `MAX_MEASURABLE_ABSORBANCE`, or if they rise to about 1 at the long
    wavelengths, as a transmittance does. The message begins with `description`.
    """
    values = values[~np.isnan(values)]
    if values.size == 0:
        return
    remedy = "If it is a transmittance, label its column '%T' or 'Transmittance'."
    if (median := np.median(values)) > MAX_MEASURABLE_ABSORBANCE:
        raise InputError(
            f"{description} must be below {MAX_MEASURABLE_ABSORBANCE}, but its median is "
            f"{median:.3g}. {remedy}"
        )
    if values.size >= 8:
        first, *_, last = (np.median(quarter) for quarter in np.array_split(values, 4))
        if 0.8 < last < 1.1 and first < last:
            raise InputError(
                f"{description} must fall towards 0 at long wavelengths, but rises from "
                f"{first:.3g} to {last:.3g}. {remedy}"
            )


def resolve_baseline(baseline: Any, wavelengths: Array) -> Baseline:
    """Validate the parameter `baseline`, and resolve "auto" for ascending `wavelengths`."""
    if baseline is None:
        return None
    if isinstance(baseline, str) and baseline == "auto":
        start, stop = STANDARD_BASELINE
        if ((wavelengths >= start) & (wavelengths <= stop)).any():
            return STANDARD_BASELINE
        end = float(wavelengths[-1])
        return (end - BASELINE_WIDTH, end) if end >= MIN_BASELINE_END else None
    if isinstance(baseline, str) or validate_finite_array("baseline", baseline).shape != (2,):
        raise InputError(f"baseline must be two wavelengths, 'auto' or None, but is {baseline!r}.")
    return min(baseline), max(baseline)


def subtract_baseline(
    wavelengths: Array, values: Array, baseline: Baseline, description: str
) -> Array:
    """Return the absorbance `values` less their mean over the range `baseline`.

    Raises:
        InputError: If that range has no values, or a tenth of the result is below
            `MIN_ABSORBANCE`. The message begins with `description`.
    """
    if baseline is not None:
        start, stop = baseline
        baseline_values = values[(wavelengths >= start) & (wavelengths <= stop)]
        if baseline_values.size == 0:
            raise InputError(
                f"{description} has no values in the baseline range, {start:g} to {stop:g} nm. "
                "Pass another baseline=, or baseline=None."
            )
        values = values - baseline_values.mean()
        values_to_check = values[wavelengths <= stop]  # Water absorbs in the infrared.
    else:
        values_to_check = values
    if np.quantile(values_to_check, 0.1) < MIN_ABSORBANCE:
        raise InputError(
            f"{description} must not be negative, but reaches {values_to_check.min():.3g} with "
            f"baseline={baseline}. Check that it is an absorbance, and that the sample does not "
            "absorb in the baseline range."
        )
    return values
