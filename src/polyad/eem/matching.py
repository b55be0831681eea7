"""Match each sample, by name, to its blank and to per-sample values such as its dilution."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any, Literal

import numpy as np
import xarray as xr

from polyad.algebra import Array
from polyad.checks import validate_finite_array
from polyad.eem.axes import SAMPLE
from polyad.eem.exports import is_pattern_match
from polyad.eem.roles import ParsedName, Role, parse_name
from polyad.errors import InputError
from polyad.summary import format_list

# To stay readable, a message lists at most this many affected samples, and this many alternatives.
MAX_LISTED_SAMPLES = 20
MAX_LISTED_ALTERNATIVES = 5


def get_sample_names(X: xr.DataArray) -> list[str]:
    """Return the `sample` coordinate of `X` as strings."""
    return list(map(str, X[SAMPLE].values))


def parse_scan_names(X: xr.DataArray) -> list[ParsedName]:
    """Return the role and sample key of each scan in `X`, from its name and directory."""
    return [
        parse_name(name, str(directory))
        for name, directory in zip(get_sample_names(X), _get_directories(X), strict=True)
    ]


def _get_directories(X: xr.DataArray) -> list[PurePosixPath]:
    """Return the coordinate `folder` of `X`. Without it, all scans are in one directory."""
    names = np.broadcast_to(X.coords.get("folder", "."), X.sizes[SAMPLE])
    return [PurePosixPath(name) for name in names]


def match_absorbance(sample_names: list[str], spectrum_names: list[str]) -> list[int]:
    """Return the index in `spectrum_names` of the absorbance of each of `sample_names`.

    A spectrum has the sample's name in any case, or is the only one whose name differs from it just
    by the words for their roles, as "lakeABS" does from "lakeSEM".

    Raises:
        InputError: If a sample has no spectrum.
    """
    index_by_name = {name: index for index, name in enumerate(spectrum_names)}
    casefolded_names = {name.casefold() for name in spectrum_names}
    indices_by_key = defaultdict(list)
    for index, name in enumerate(spectrum_names):
        parsed = parse_name(name)
        if parsed.role is not Role.BLANK:
            indices_by_key[PurePosixPath(name).parent, parsed.sample_key].append(index)
    keys = [(PurePosixPath(name).parent, parse_name(name).sample_key) for name in sample_names]
    key_counts = Counter(keys)
    for name, key in zip(sample_names, keys, strict=True):
        indices = indices_by_key[key]
        if len(indices) == key_counts[key] == 1 and name.casefold() not in casefolded_names:
            index_by_name[name] = indices[0]
    return look_up_samples(
        sample_names, index_by_name, "absorbance", remedy=" Name its file after the sample's scan."
    )


def look_up_samples(
    sample_names: list[str], values_by_name: Mapping[Any, Any], value_name: str, remedy: str = ""
) -> list[Any]:
    """Return the value in `values_by_name` for each of `sample_names`.

    A name without an exact match is matched ignoring case, unless some keys differ only in case.

    Args:
        sample_names: The names to look up.
        values_by_name: The values, whose keys are compared as strings.
        value_name: What the values are, such as "absorbance", for the error message.
        remedy: Text to append to the error message, with a leading space.

    Raises:
        InputError: If any sample has no value.
    """
    by_name = {str(key): value for key, value in values_by_name.items()}
    by_casefolded_name = {key.casefold(): value for key, value in by_name.items()}
    if len(by_casefolded_name) < len(by_name):
        by_casefolded_name = {}
    missing_names = [
        name
        for name in sample_names
        if name not in by_name and name.casefold() not in by_casefolded_name
    ]
    if missing_names:
        missing_list = format_list(map(repr, missing_names), MAX_LISTED_SAMPLES)
        if by_name:
            available = f"only for {format_list(map(repr, by_name), MAX_LISTED_ALTERNATIVES)}"
        else:
            available = "or for any other sample"
        raise InputError(f"There is no {value_name} for {missing_list}, {available}.{remedy}")
    return [
        by_name[name] if name in by_name else by_casefolded_name[name.casefold()]
        for name in sample_names
    ]


def broadcast_to_samples(
    parameter_name: str, raw_value: Any, sample_names: list[str], default: float | None = None
) -> Array:
    """Convert a per-sample parameter to positive floats, of shape (len(sample_names),).

    Args:
        parameter_name: The parameter's name, for error messages.
        raw_value: One number; a sequence in sample order; or a dict, Series or DataArray by name.
        sample_names: The names of the samples.
        default: The value for samples that a dict omits. It is not used if the dict has any key
            that is not a sample's name, since that key may be a misspelling.

    Raises:
        InputError: If a sample has no value, or a value is not finite and positive.
    """
    if isinstance(raw_value, xr.DataArray):
        raw_value = raw_value.to_pandas()
    if hasattr(raw_value, "items"):
        values_by_name = {str(key): value for key, value in raw_value.items()}
        if default is not None and set(values_by_name) <= set(sample_names):
            values_by_name = dict.fromkeys(sample_names, default) | values_by_name
        raw_value = look_up_samples(sample_names, values_by_name, parameter_name)
    values = validate_finite_array(parameter_name, raw_value)
    n_samples = len(sample_names)
    if values.shape not in ((), (n_samples,)):
        raise InputError(
            f"{parameter_name} must be one number, or one for each of the {n_samples} samples, but "
            f"has shape {values.shape}."
        )
    if not (values > 0).all():
        raise InputError(f"{parameter_name} must be above 0, but includes {values.min():g}.")
    return np.broadcast_to(values * 1.0, n_samples)


def match_blanks(X: xr.DataArray, blanks: Any) -> dict[int, int]:
    """Return a dict from the index of each sample in `X` to the index of its blank.

    Args:
        X: The scans, including the blanks. The blanks are not keys of the result.
        blanks: True to identify the blanks by `parse_name`, a glob pattern for their names, or a
            dict from each sample's name to its blank's. A scan that the instrument names as a blank
            is a sample only if it is a key of that dict.

    Raises:
        InputError: If a sample has no blank, or more than one; or if `blanks` is True and a name
            may denote either a sample or a blank.
    """
    if hasattr(blanks, "items"):
        return _match_blanks_by_name(get_sample_names(X), blanks)
    if blanks is not True and not isinstance(blanks, str):
        raise InputError(
            'blanks must be a pattern such as "*blank*", a dict of names, True or False, but is of '
            f"type {type(blanks).__name__}. If the blanks were read separately, add them to the "
            "scans with xarray.concat."
        )
    return _match_blanks_by_directory(X, blanks)


def _match_blanks_by_name(scan_names: list[str], blank_names: Mapping[Any, Any]) -> dict[int, int]:
    """Map sample indices to blank indices, given each sample's blank's name in `blank_names`."""
    index_by_name = {name: index for index, name in enumerate(scan_names)}
    blank_name_by_sample = {str(sample): str(blank) for sample, blank in blank_names.items()}
    blank_indices = look_up_samples(list(blank_name_by_sample.values()), index_by_name, "scan")
    blank_index_by_sample = dict(zip(blank_name_by_sample, blank_indices, strict=True))
    sample_indices = [
        index
        for index, name in enumerate(scan_names)
        if index not in blank_indices
        and (name in blank_name_by_sample or parse_name(name).instrument_role is not Role.BLANK)
    ]
    sample_names = [scan_names[index] for index in sample_indices]
    matched_indices = look_up_samples(sample_names, blank_index_by_sample, "blank")
    return dict(zip(sample_indices, matched_indices, strict=True))


def _identify_blanks(X: xr.DataArray, pattern: str | Literal[True]) -> list[bool]:
    """Return whether each scan is a blank: by the glob `pattern`, or by its role if that is True.

    Raises:
        InputError: If `pattern` is True, and a name may denote either a sample or a blank.
    """
    names = list(zip(get_sample_names(X), parse_scan_names(X), strict=True))
    if pattern is not True:
        return [
            is_pattern_match(PurePosixPath(name).name, pattern)
            or parsed.instrument_role is Role.BLANK
            for name, parsed in names
        ]
    ambiguous_names = [repr(name) for name, parsed in names if parsed.may_be_blank]
    if ambiguous_names:
        raise InputError(
            f"{format_list(ambiguous_names, MAX_LISTED_SAMPLES)} may be a blank or a sample. Pass "
            "a pattern for the names of the blanks as blanks=, or blanks=False if there are none, "
            "or exclude the scan."
        )
    return [parsed.role is Role.BLANK for _, parsed in names]


def _match_blanks_by_directory(X: xr.DataArray, pattern: str | Literal[True]) -> dict[int, int]:
    """Map each sample's index to that of its own blank, or else of its directory's blank.

    A sample's own blank has its sample key, and is in its directory or in one without samples.
    Otherwise it uses the blank in its directory, or in the nearest parent, except for one that the
    instrument measured for another sample. `pattern` is as in `_identify_blanks`.
    """
    scan_names = get_sample_names(X)
    parsed_names = parse_scan_names(X)
    directories = _get_directories(X)
    sample_indices = []
    blanks_by_key = defaultdict(list)
    blanks_by_directory = defaultdict(list)
    for index, is_blank in enumerate(_identify_blanks(X, pattern)):
        if not is_blank:
            sample_indices.append(index)
            continue
        blanks_by_key[parsed_names[index].sample_key].append(index)
        is_selected = pattern is not True and is_pattern_match(scan_names[index], pattern)
        if is_selected or parsed_names[index].instrument_role is None:
            blanks_by_directory[directories[index]].append(index)
    sample_directories = {directories[index] for index in sample_indices}

    def find_blanks(sample_index: int) -> list[int]:
        """Return the nearest own blanks of a sample, or else those of the nearest directory."""
        directory = directories[sample_index]
        parsed = parsed_names[sample_index]
        if parsed.role is Role.PROCESSED and pattern is True:
            return []
        proximities = {
            index: (
                directories[index] == directory,
                len({*directories[index].parents} & {directory, *directory.parents}),
            )
            for index in blanks_by_key[parsed.sample_key]
            if directories[index] == directory or directories[index] not in sample_directories
        }
        # An explicit pattern overrides the instrument's blank, unless it selects that blank.
        paired_blanks = [
            index
            for index, proximity in proximities.items()
            if proximity == max(proximities.values())
            and (
                pattern is True or is_pattern_match(PurePosixPath(scan_names[index]).name, pattern)
            )
        ]
        if paired_blanks:
            return paired_blanks
        for ancestor in (directory, *directory.parents):
            if ancestor in blanks_by_directory:
                return blanks_by_directory[ancestor]
        return []

    candidates_by_sample = {index: find_blanks(index) for index in sample_indices}
    unmatched_names = [repr(scan_names[i]) for i in sample_indices if not candidates_by_sample[i]]
    if unmatched_names:
        criterion = "is named as its blank" if pattern is True else f"matches {pattern!r}"
        raise InputError(
            f"There is no blank for {format_list(unmatched_names, MAX_LISTED_SAMPLES)}: no scan in "
            f"the same directory or a parent directory {criterion}. Pass another pattern "
            "as blanks=, or blanks=False if the blanks have already been subtracted."
        )
    for index, candidates in candidates_by_sample.items():
        if len(candidates) > 1:
            candidate_names = [repr(scan_names[candidate]) for candidate in candidates]
            raise InputError(
                f"The blank of {scan_names[index]!r} is ambiguous: it may be any of "
                f"{format_list(candidate_names, MAX_LISTED_ALTERNATIVES)}. Set blanks= to a dict "
                "from each sample to its blank."
            )
    return {index: candidates[0] for index, candidates in candidates_by_sample.items()}
