"""Validation of arguments, and checks for optional libraries and available memory.

Each `validate_*` function returns its argument in a canonical type, or raises an `InputError`
that names the parameter (`name`), the expected value and the actual one.
"""

import os
from collections.abc import Collection
from importlib import import_module
from math import inf, isfinite
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np

from polyad.algebra import Array
from polyad.errors import InputError, MissingLibraryError

Seed = int | np.random.Generator | np.random.SeedSequence | None

# The maximum number of modes of a tensor, well within NumPy's limit of 64 axes.
MAX_ORDER = 32

# The files that hold a container's memory limit, under cgroup v2 and under cgroup v1.
CONTAINER_LIMITS = [
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
]

# Smaller allocations are assumed to fit, which avoids importing psutil.
MIN_CHECKED_BYTES = 2**28


def validate_integer(name: str, value: Any, minimum: int = 1) -> int:
    """Return `value` as an int of at least `minimum`. Accepts 3.0, and rejects 3.5 and True."""
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value.item()
    is_integer = isinstance(value, Integral) or (
        isinstance(value, Real) and float(value).is_integer()
    )
    if isinstance(value, bool) or not is_integer or value < minimum:
        raise InputError(f"{name} must be an integer of at least {minimum}, but is {value!r}.")
    return int(value)


def validate_tensor_shape(shape: Any) -> tuple[int, ...]:
    """Return `shape` as a tuple of two or more positive integers."""
    if not isinstance(shape, Collection) or len(shape) < 2:
        raise InputError(f"shape must list the sizes of at least 2 modes, but is {shape!r}.")
    return tuple(validate_integer("Each size in shape", size) for size in shape)


def validate_mode_index(mode: Any, order: int) -> int:
    """Return `mode` as an int from 0 to `order` − 1. A negative mode counts from the end."""
    if isinstance(mode, bool) or not isinstance(mode, Integral) or not -order <= int(mode) < order:
        raise InputError(f"mode must be an integer from 0 to {order - 1}, but is {mode!r}.")
    return int(mode) % order


def validate_real(name: str, value: Any, minimum: float = -inf, maximum: float = inf) -> float:
    """Return `value` as a finite float in the closed interval [`minimum`, `maximum`]."""
    is_finite = isinstance(value, Real) and not isinstance(value, bool) and isfinite(value)
    if not is_finite or not minimum <= value <= maximum:
        interval = f" from {minimum:g} to {maximum:g}" if minimum > -inf else ""
        raise InputError(f"{name} must be a finite number{interval}, but is {value!r}.")
    return float(value)


def validate_fraction(name: str, value: Any) -> float:
    """Return `value` as a float in the half-open interval [0, 1)."""
    if not 0 <= validate_real(name, value) < 1:
        raise InputError(f"{name} must be a number of at least 0 and below 1, but is {value!r}.")
    return float(value)


def validate_choice(name: str, value: Any, choices: Collection[str]) -> str:
    """Return `value`, which must be one of the strings in `choices`."""
    if not isinstance(value, str) or value not in choices:
        listed_choices = ", ".join(map(repr, choices))
        raise InputError(f"{name} must be one of {listed_choices}, but is {value!r}.")
    return value


def validate_rng(rng: Seed) -> np.random.Generator:
    """Return `np.random.default_rng(rng)`, raising `InputError` for an invalid seed."""
    try:
        return np.random.default_rng(rng)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"rng must be an integer of at least 0 or a NumPy Generator, but is {rng!r}."
        ) from error


def get_array_library(value: Any) -> str:
    """Return the top-level package that defines the class of `value`, such as "numpy".

    Any subclass of a PyTorch class gives "torch", wherever it is defined.
    """
    packages = [base.__module__.partition(".")[0] for base in type(value).__mro__]
    return "torch" if "torch" in packages else packages[0]


def copy_to_host(value: Any, library: str | None = None) -> Any:
    """Convert a PyTorch or CuPy array to NumPy, and return any other `value` unchanged.

    Args:
        value: Any object.
        library: The library of `value`, if the caller has already identified it.
    """
    if isinstance(value, np.ndarray):
        return value
    library = library or get_array_library(value)
    if library == "torch":
        return value.numpy(force=True)
    return value.get() if library == "cupy" else value


def validate_numeric_array(name: str, value: Any, library: str | None = None) -> Array:
    """Return `value` as a numeric NumPy array, without copying one that already is.

    Args:
        name: The parameter's name, for error messages.
        value: An array-like, or a PyTorch or CuPy array.
        library: The library of `value`, if the caller has already identified it.
    """
    try:
        array = np.asarray(copy_to_host(value, library))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} must be a rectangular array of numbers: {error}") from error
    if array.dtype.kind not in "biufc":
        actual = f"a {type(value).__name__}" if array.ndim == 0 else f"of dtype {array.dtype}"
        raise InputError(f"{name} must be a numeric array, but is {actual}. Convert it to numbers.")
    return array


def validate_finite_array(name: str, value: Any) -> Array:
    """Return `value` as a numeric NumPy array with no NaN or infinite entries."""
    array = validate_numeric_array(name, value)
    if not np.isfinite(array).all():
        raise InputError(f"{name} must be finite, but contains NaN or infinite values.")
    return array


def validate_finite_matrix(name: str, value: Any) -> Array:
    """Return `value` as a non-empty 2-D NumPy array with no NaN or infinite entries."""
    matrix = validate_finite_array(name, value)
    if matrix.ndim != 2 or matrix.size == 0:
        raise InputError(f"{name} must be a matrix with entries, but has shape {matrix.shape}.")
    return matrix


def validate_entry_indices(indices: Any, shape: tuple[int, ...]) -> Array:
    """Return the coordinates of tensor entries, as non-negative integers of shape (N, ...).

    Args:
        indices: A tuple of N integer arrays that broadcast together, or one integer array of shape
            (..., N). A negative index counts from the end of its mode.
        shape: The shape of the tensor, of order N.
    """
    if isinstance(indices, tuple):
        try:
            coordinates = np.array(np.broadcast_arrays(*map(copy_to_host, indices)))
        except ValueError as error:
            raise InputError(f"The arrays in indices must broadcast together: {error}") from error
    else:
        coordinates = np.moveaxis(np.atleast_1d(validate_numeric_array("indices", indices)), -1, 0)

    order = len(shape)
    if len(coordinates) != order or (coordinates.dtype.kind not in "iu" and coordinates.size):
        raise InputError(
            f"indices must be a tuple of {order} integer arrays, or an integer array with {order} "
            f"columns, but has {len(coordinates)} of dtype {coordinates.dtype}."
        )
    for mode, (mode_indices, size) in enumerate(zip(coordinates, shape, strict=True)):
        if not mode_indices.size:
            continue
        min_index = int(mode_indices.min())
        max_index = int(mode_indices.max())
        if min_index < -size or max_index >= size:
            invalid_index = max_index if max_index >= size else min_index
            raise InputError(
                f"indices must be from {-size} to {size - 1} in mode {mode}, whose size is {size}, "
                f"but include {invalid_index}."
            )
    return np.asarray(coordinates.astype(np.intp).T % shape).T


def import_optional(module: str) -> Any:
    """Import an optional dependency by its dotted name, and return the module.

    Raises:
        MissingLibraryError: If it is not installed. The message gives the pip command.
    """
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        requirement = package.replace("_", "-").replace("dask", '"dask[array]"')
        raise MissingLibraryError(f"This needs {requirement}: pip install {requirement}") from error


def get_memory_limit() -> int:
    """Return the smaller of the physical memory and the container's memory limit, in bytes."""
    import psutil  # noqa: PLC0415 (imported lazily, since small fits do not need it)

    limits = [psutil.virtual_memory().total]
    for path in CONTAINER_LIMITS:
        if os.access(path, os.R_OK):
            text = path.read_text().strip()
            if text.isdecimal():  # An unlimited container has "max".
                limits.append(int(text))
    return min(limits)


def require_memory(subject: str, n_bytes: float, remedy: str) -> None:
    """Raise an `InputError` if `n_bytes` exceeds `get_memory_limit()`.

    Args:
        subject: What needs the memory, as the subject of the message's first sentence.
        n_bytes: The estimated peak allocation.
        remedy: A sentence that says how to need less, which ends the message.
    """
    if n_bytes < MIN_CHECKED_BYTES:
        return
    limit_bytes = get_memory_limit()
    if n_bytes > limit_bytes:
        required_gigabytes = min(n_bytes, 10**300) / 1e9  # A larger int would overflow a float.
        raise InputError(
            f"{subject} needs about {required_gigabytes:.3g} GB of memory, "
            f"and this machine has {limit_bytes / 1e9:.3g} GB. {remedy}"
        )
