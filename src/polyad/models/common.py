"""Validation, dtype and sign conventions that CP and Tucker models share."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from polyad.algebra import Array
from polyad.errors import InputError


def validate_factor_list(factors: Any) -> list[Any]:
    """Return the argument `factors` as a list of at least two items, which are not validated."""
    if not isinstance(factors, Iterable):
        raise InputError(f"factors must be a list of matrices, but is a {type(factors).__name__}.")
    factor_list = list(factors)
    if len(factor_list) < 2:
        raise InputError(f"factors must contain at least 2 matrices, but has {len(factor_list)}.")
    return factor_list


def get_result_dtype(*arrays: Array) -> np.dtype[Any]:
    """Return the real or complex floating-point dtype of results computed from `arrays`.

    It is single precision if their common dtype is floating-point with at most that precision, and
    double precision otherwise.
    """
    common_dtype = np.result_type(*(array.dtype for array in arrays))
    if common_dtype.kind == "c":
        return np.dtype(np.complex64 if common_dtype.itemsize <= 8 else np.complex128)
    is_single_precision = common_dtype.kind == "f" and common_dtype.itemsize <= 4
    return np.dtype(np.float32 if is_single_precision else np.float64)


def copy_read_only(array: Array, dtype: np.dtype[Any]) -> Array:
    """Return a read-only, C-contiguous copy of `array`, converted to `dtype`."""
    copy = np.array(array, dtype=dtype, order="C")
    copy.flags.writeable = False
    return copy


def compute_leading_phases(matrix: Array) -> Array:
    """Return the sign or phase of the largest entry in each column, or 1 for a zero column.

    The first entry within 1% of the largest magnitude is used, so rounding cannot decide a tie.
    """
    magnitudes = np.abs(matrix)
    leading_indices = (magnitudes >= 0.99 * magnitudes.max(axis=0)).argmax(axis=0)
    return compute_phases(matrix[leading_indices, range(matrix.shape[1])])


def compute_phases(values: Array) -> Array:
    """Return values / |values|, with 1 for zero."""
    return np.where(values == 0, 1, np.sign(values))
