"""Validation of the arguments `mask` and `entry_weights`, and detection of missing entries."""

from math import prod
from typing import Any

import numpy as np

from polyad.algebra import Array
from polyad.checks import validate_numeric_array
from polyad.errors import InputError
from polyad.models.labeled import align_to_layout
from polyad.models.layout import Layout, is_labeled, require_matching_layout


def compute_observed_mask(values: Array, mask: Any, layout: Layout) -> Array:
    """Return True where `values` is not NaN, not masked by `numpy.ma`, and not False in `mask`.

    `mask` is the user's argument or None, and is validated against `layout`.
    """
    observed = ~np.isnan(np.asarray(values))
    if np.ma.is_masked(values):
        observed &= ~np.ma.getmaskarray(values)
    if mask is not None:
        observed &= _validate_mask(mask, layout)
    return np.asarray(observed)


def _validate_aligned_array(name: str, value: Any, layout: Layout) -> Array:
    """Return the argument `name` as a numeric array, with any named modes in the order of `layout`.

    A labelled `value` is broadcast along the modes that it lacks, and its coordinates must match
    those of `layout`. Masked elements become 0.
    """
    if is_labeled(value) and layout.has_named_modes and set(value.dims) < set(layout.dims):
        sizes = zip(layout.dims, layout.shape, strict=True)
        value = value.expand_dims({dim: size for dim, size in sizes if dim not in value.dims})
    value = align_to_layout(layout, value)
    array = validate_numeric_array(
        name, np.ma.filled(value, 0) if np.ma.isMaskedArray(value) else value
    )
    if is_labeled(value) and array.shape == layout.shape:
        require_matching_layout(layout, Layout.from_data(value, array.shape), name=name)
    return array


def validate_entry_weights(raw_weights: Any, layout: Layout) -> Array:
    """Return `entry_weights` as a real array with the modes of `layout`, each of full size or 1.

    The values are validated separately, by `normalize_entry_weights`.
    """
    has_named_modes = is_labeled(raw_weights) and layout.has_named_modes
    if has_named_modes and not set(raw_weights.dims) <= set(layout.dims):
        raise InputError(
            f"entry_weights must have only modes of X, which are {layout.dims}, but have the "
            f"modes {raw_weights.dims}."
        )
    weights = _validate_aligned_array("entry_weights", raw_weights, layout)
    shape = (1,) * (len(layout.shape) - weights.ndim) + weights.shape
    if not _is_broadcastable(shape, layout.shape):
        raise InputError(
            f"entry_weights must broadcast to the shape {layout.shape} of X, but have shape "
            f"{weights.shape}. Give them a size of 1 in the modes along which they repeat."
        )
    if weights.dtype.kind == "c":
        raise InputError(f"entry_weights must be real, but are complex ({weights.dtype}).")
    return weights.reshape(shape)


def gather_entry_weights(raw_weights: Any, layout: Layout, indices: Array) -> Array:
    """Return `entry_weights` at the coordinates `indices` (ndim, nnz), as an array of shape (nnz,).

    If `raw_weights` is a sparse array, duplicates are summed and unstored entries have weight 0.
    """
    if not hasattr(raw_weights, "tocoo"):
        weights = np.broadcast_to(validate_entry_weights(raw_weights, layout), layout.shape)
        return np.asarray(weights[tuple(indices)])
    shape = raw_weights.shape
    if shape != layout.shape or raw_weights.dtype.kind == "c" or prod(shape) >= 2**63:
        raise InputError(
            f"Sparse entry_weights must be real, with the shape {layout.shape} of X and a size "
            f"below 2**63, but have dtype {raw_weights.dtype} and shape {shape}."
        )
    coo_weights = raw_weights.tocoo()
    data_indices = np.ravel_multi_index(tuple(indices), layout.shape)
    weight_indices = np.ravel_multi_index(tuple(coo_weights.coords), layout.shape)
    # Number the distinct coordinates of both lists, so that no array has the tensor's size.
    keys = np.unique(np.append(data_indices, weight_indices), return_inverse=True)[1]
    data_keys, weight_keys = np.split(keys, [len(data_indices)])
    return np.bincount(weight_keys, weights=coo_weights.data, minlength=len(keys))[data_keys]


def normalize_entry_weights(weights: Array) -> tuple[Array, float]:
    """Return `weights` divided by their maximum, and that maximum.

    The normalised weights are boolean if they are all 0 or 1.

    Raises:
        InputError: If a weight is negative or not finite, or if all are zero.
    """
    checks = [(~np.isfinite(weights), "NaN or infinite"), (weights < 0, "negative")]
    for is_invalid, description in checks:
        if is_invalid.any():
            n_invalid = is_invalid.sum()
            raise InputError(
                f"entry_weights must be finite and at least 0, but {n_invalid:,} of them "
                f"{'is' if n_invalid == 1 else 'are'} {description}. A weight of 0 excludes an "
                "entry."
            )
    max_weight = float(weights.max(initial=0))
    if not max_weight:
        raise InputError(
            "entry_weights must be positive for at least one observed entry of X, but are all "
            "zero there."
        )
    normalized = weights.astype(float) / max_weight
    if ((normalized == 0) | (normalized == 1)).all():
        return normalized > 0, max_weight
    return normalized, max_weight


def _is_broadcastable(shape: tuple[int, ...], target_shape: tuple[int, ...]) -> bool:
    """Return True if `shape` has as many modes as `target_shape`, each of equal size or 1."""
    return len(shape) == len(target_shape) and all(
        size in (1, target_size) for size, target_size in zip(shape, target_shape, strict=True)
    )


def _validate_mask(raw_mask: Any, layout: Layout) -> Array:
    """Return the argument `mask` as a boolean array that broadcasts to `layout.shape`."""
    if isinstance(raw_mask, str):
        raise InputError(
            f'mask must be an array of booleans, or "stored" if X is sparse, but is {raw_mask!r}.'
        )
    mask = _validate_aligned_array("mask", raw_mask, layout)
    if mask.ndim and not _is_broadcastable(mask.shape, layout.shape):
        raise InputError(
            f"mask must have the shape {layout.shape} of X, or size 1 in some modes, "
            f"but has shape {mask.shape}."
        )
    if mask.dtype.kind != "b" and not ((mask == 0) | (mask == 1)).all():
        invalid_value = mask[(mask != 0) & (mask != 1)][0]
        raise InputError(
            "mask must contain only True (observed) and False, or 1 and 0, but contains "
            f"{invalid_value}. Pass weights as entry_weights."
        )
    return mask.astype(bool, copy=False)


def find_unobserved_slices(observed: Array) -> dict[int, tuple[int, ...]]:
    """Return the indices of the slices in which `observed` is all False, by mode, if any."""
    modes = range(observed.ndim)
    unobserved = {}
    for mode in modes:
        is_slice_observed = observed.any(axis=tuple(n for n in modes if n != mode))
        if not is_slice_observed.all():
            unobserved[mode] = tuple(np.flatnonzero(~is_slice_observed).tolist())
    return unobserved
