"""Stacking of samples from several files or sheets on axis 0."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
from scipy.sparse import coo_array, issparse

from polyad.checks import require_memory
from polyad.errors import InputError
from polyad.io.ragged import pad_to_common_grid
from polyad.io.stored import Axis, StoredArray
from polyad.models.labeled import LabelledTensor
from polyad.summary import format_shape

# Ends the message for samples whose shapes or coordinates differ.
RAGGED_ADVICE = (
    "If one mode is meant to differ, name it with ragged= (--ragged; in parafac2, --shifting)."
)


def stack_samples(
    labels: Sequence[str],
    read_sample: Callable[[str], StoredArray],
    ragged: int | str | None = None,
    advice: str = "",
) -> StoredArray:
    """Read the samples, and stack them along a new mode 0 named "sample".

    Args:
        labels: The label of each sample, which become the coordinates of mode 0.
        read_sample: Returns the sample with a label. Error messages quote that array's `name`.
        ragged: The mode of the stack along which samples may differ, and are padded with NaN.
        advice: Text to append to the message of any InputError.

    Raises:
        InputError: If the samples differ in mode names, shape, dtype or coordinates.
    """
    try:
        samples: Iterator[StoredArray] = map(read_sample, labels)
        if ragged is not None:
            samples = pad_to_common_grid(list(samples), ragged)
        first = next(samples)
        others = (_validate_sample(sample, first) for sample in samples)
        values = _stack_values(first, others, n_samples=len(labels))
    except InputError as error:
        raise InputError(f"{error}{advice}") from error.__cause__
    axes = [Axis("sample", np.array(labels)), *first.axes()]
    stack = StoredArray.of("", values, axes, first.reading)
    return replace(stack, is_incomplete=issparse(values) and first.is_incomplete)


def _stack_values(first: StoredArray, others: Iterable[StoredArray], n_samples: int) -> Any:
    """Return the values of `first` and `others` in one array of shape (n_samples, *first.shape).

    It is a `coo_array` if all samples are sparse. Otherwise it is dense, and the entries that an
    incomplete sparse sample does not store are NaN.
    """
    shape = (n_samples, *first.shape)
    if issparse(first.read()):
        others = list(others)
        arrays = [sample.read() for sample in (first, *others)]
        if all(map(issparse, arrays)):
            sample_indices = np.repeat(np.arange(n_samples), [array.nnz for array in arrays])
            indices: Any = (sample_indices, *np.hstack([array.coords for array in arrays]))
            entries = np.concatenate([array.data for array in arrays])
            return coo_array((entries, indices), shape=shape)
    require_memory(
        f"{n_samples} samples like {first.name}", n_samples * first.n_bytes, "Read fewer samples."
    )
    stack = np.empty(shape, first.dtype)
    for index, sample in enumerate(chain([first], others)):
        tensor = LabelledTensor(sample.read(), (), is_incomplete=sample.is_incomplete)
        stack[index] = np.asarray(tensor)
    return stack


def _get_mode_and_value_names(sample: StoredArray) -> list[str | None]:
    """Return the names of a sample's modes, and then that of its value column if it has just one.

    Several value columns form the last mode, "column", and are compared as its coordinates.
    """
    mode_names = [axis.name for axis in sample.axes()]
    value_name = sample.reading.get("value columns")
    if value_name is None or mode_names[-1] == "column":
        return mode_names
    return [*mode_names, value_name.strip("'")]


def _validate_sample(sample: StoredArray, first: StoredArray) -> StoredArray:
    """Return `sample` if it has the names, shape, dtype and coordinates of the `first` sample.

    Raises:
        InputError: If it does not.
    """
    names = _get_mode_and_value_names(sample)
    expected_names = _get_mode_and_value_names(first)
    if names != expected_names and len(sample.shape) == len(first.shape):
        raise InputError(
            f"{sample.name} has {names}, but {first.name} has {expected_names}. Use the same "
            "column names, or give their order and roles with index= and values= "
            "(--index, --values)."
        )
    if sample.shape != first.shape or sample.dtype != first.dtype:
        raise InputError(
            f"{sample.name} is {format_shape(sample.shape)} of {sample.dtype}, but {first.name} is "
            f"{format_shape(first.shape)} of {first.dtype}. All samples must have the same shape "
            f"and data type. {RAGGED_ADVICE}"
        )
    for axis, expected_axis in zip(sample.axes(), first.axes(), strict=True):
        if axis.values is None or expected_axis.values is None:
            continue
        label_pairs = zip(axis.values.tolist(), expected_axis.values.tolist(), strict=True)
        for position, (label, expected_label) in enumerate(label_pairs, start=1):
            if label != expected_label:
                raise InputError(
                    f"The axes of {sample.name} and {first.name} disagree: {axis.name} {position} "
                    f"of the values has the label {label!r} in the former and {expected_label!r} "
                    f"in the latter. {RAGGED_ADVICE}"
                )
    return sample
