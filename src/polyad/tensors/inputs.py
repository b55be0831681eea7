"""Convert and validate the argument `X`, once, at the boundary of the library."""

from dataclasses import dataclass, replace
from math import isnan
from pkgutil import resolve_name
from typing import Any

import numpy as np

from polyad.algebra import Array
from polyad.checks import MAX_ORDER, require_memory, validate_numeric_array
from polyad.errors import InputError
from polyad.models.device import Device
from polyad.models.labeled import LabelledTensor, align_to_layout
from polyad.models.layout import Layout
from polyad.tensors.backend import BackendTensor
from polyad.tensors.libraries import BACKEND_FACTORIES, should_use_backend, unwrap_array


@dataclass(frozen=True, eq=False, repr=False)
class TensorInput:
    """A user's tensor, unwrapped, with a valid shape. Its entries have not been checked.

    Attributes:
        values: A numeric NumPy array, which is a masked array if any entry is masked; or the
            sparse, chunked or device array, unconverted.
        library: The library of `values`: "numpy", or a key of `BACKEND_FACTORIES`.
        layout: The shape, the labels and the device.
        is_incomplete: Whether the entries that sparse `values` does not store are missing, rather
            than zero.
        original: The user's object, for reordering its modes and for giving results its type.
    """

    values: Any
    library: str
    layout: Layout
    is_incomplete: bool
    original: Any

    @property
    def is_dense(self) -> bool:
        """Whether `values` is a NumPy array."""
        return self.library == "numpy"

    def require_dense_values(self, operation: str = "Missing values") -> Array:
        """Return `values`, which must be a NumPy array. It may be a masked array.

        Args:
            operation: What needs a dense array, as the subject of the error message.

        Raises:
            InputError: If the data is sparse, chunked or on a device.
        """
        if not self.is_dense:
            storage = "sparse" if hasattr(self.values, "nnz") else self.library
            raise InputError(
                f"{operation} can be handled only in a dense NumPy array, but X is a "
                f"{storage} array. Convert X to a NumPy array if it fits in memory."
            )
        values: Array = self.values
        return values

    def to_backend_tensor(self) -> BackendTensor:
        """Wrap sparse, chunked or device data, with its library's entry in `BACKEND_FACTORIES`."""
        tensor: BackendTensor = resolve_name(BACKEND_FACTORIES[self.library])(self)
        return tensor


def as_tensor_input(X: Any, *, align_to: Layout | None = None, sample_mode: int = 0) -> TensorInput:
    """Unwrap any supported object, identify its library, and validate its shape and dtype.

    This is the only function that inspects a user's tensor. A function that uses `X` more than
    once calls it first, and passes on the result.

    Args:
        X: An array-like, labelled data, a pandas object, a variable in an open file, or a sparse,
            chunked or device array. A `TensorInput` is returned unchanged, unless `align_to`
            reorders it.
        align_to: The layout of a fit. Named modes, or a DataFrame's columns, are put in its order.
        sample_mode: The mode of `align_to` that holds the samples, whose labels may differ.

    Raises:
        InputError: If `X` is not numeric, is empty, has fewer than 2 or more than `MAX_ORDER`
            modes, or does not fit in memory.
    """
    original = X.original if isinstance(X, TensorInput) else X
    if align_to is not None:
        original = align_to_layout(align_to, original, sample_mode)
    if isinstance(X, TensorInput) and original is X.original:
        return X

    values, library = unwrap_array(original)
    if should_use_backend(values, library):
        _validate_shape(tuple(values.shape))
        layout = replace(
            Layout.from_data(original, values.shape), device=Device.from_array(values, library)
        )
    else:
        values = _validate_dense_values(values, library)
        library = "numpy"
        layout = Layout.from_data(original, values.shape)
    is_incomplete = isinstance(original, LabelledTensor) and original.is_incomplete
    return TensorInput(values, library, layout, is_incomplete, original)


def _validate_shape(shape: tuple[int, ...]) -> None:
    """Raise an `InputError` unless `shape` has from 2 to `MAX_ORDER` known, non-zero sizes."""
    if any(map(isnan, shape)):
        raise InputError(
            f"The shape of X must be known, but is {shape}. Call X.compute_chunk_sizes()."
        )
    if 0 in shape:
        raise InputError(
            f"X is empty: every mode needs a size of at least 1, but the shape is {shape}."
        )
    if not 2 <= len(shape) <= MAX_ORDER:
        raise InputError(f"X must have from 2 to {MAX_ORDER} modes, but has shape {shape}.")


def _validate_dense_values(array_like: Any, library: str) -> Array:
    """Return `array_like` as a numeric NumPy array, which is masked if any entry is masked."""
    array_like = _stack_masked_arrays(array_like)
    values = validate_numeric_array("X", array_like, library)
    _validate_shape(values.shape)
    if not isinstance(array_like, np.memmap):
        require_memory(f"X, of shape {values.shape},", values.nbytes, "Fit a subset of X.")
    return array_like if np.ma.is_masked(array_like) else values


def _stack_masked_arrays(array_like: Any) -> Any:
    """Stack a nested list of masked arrays, whose masks `np.asarray` would drop.

    Any other `array_like`, including a list whose items differ in shape, is returned unchanged.
    """
    if isinstance(array_like, list | tuple) and array_like and not np.isscalar(array_like[0]):
        items = [_stack_masked_arrays(item) for item in array_like]
        if any(map(np.ma.isMaskedArray, items)) and len({np.shape(item) for item in items}) == 1:
            return np.ma.stack(items)
    return array_like
