"""Validation and scaling of the data, `mask` and `entry_weights`, and choice of their problem."""

from collections.abc import Mapping
from dataclasses import replace
from math import frexp, isfinite, isnan, prod
from typing import Any

import numpy as np

from polyad.algebra import Array
from polyad.checks import require_memory
from polyad.errors import InputError
from polyad.models.common import get_result_dtype
from polyad.models.layout import Layout, require_matching_layout
from polyad.problems.complete import CompleteProblem
from polyad.problems.coordinate import CoordinateProblem
from polyad.problems.dense_weighted import DenseWeightedProblem
from polyad.problems.entry_weights import (
    compute_observed_mask,
    find_unobserved_slices,
    gather_entry_weights,
    normalize_entry_weights,
    validate_entry_weights,
)
from polyad.problems.validated_data import ValidatedData
from polyad.tensors.dense.slabs import SLAB_ENTRIES, DeferredArray
from polyad.tensors.dense.tensor import DenseTensor
from polyad.tensors.inputs import TensorInput, as_tensor_input
from polyad.tensors.sparse.entries import SparseEntries

# Between these squared norms, no product that a solver forms can overflow or underflow.
MIN_SAFE_SQUARED_NORM = 1e-40
MAX_SAFE_SQUARED_NORM = 1e40
# A sketch is computed together with the norm only if rank·ΣIₙ is below this, to bound its memory.
MAX_PRECOMPUTED_SKETCH_SIZE = 2**27


def validate_data(
    X: Any,
    mask: Any = None,
    entry_weights: Any = None,
    *,
    keep_unobserved: bool = False,
    rank: int | None = None,
) -> ValidatedData:
    """Validate and scale the entries of `X`, and build its least-squares problem.

    Complete data that needs no scaling is read once.

    Args:
        X: A `TensorInput`, or any object that `as_tensor_input` converts to one.
        mask: True where `X` was observed, or "stored" for the stored entries of a sparse `X`.
        entry_weights: Non-negative weights that broadcast to the shape of `X`.
        keep_unobserved: Whether to keep the slices with no observed entry, rather than drop them.
        rank: The rank of a CP fit that will follow, whose first pass can then compute the norm too.
    """
    tensor_input = as_tensor_input(X)
    if mask is None:
        is_only_stored_observed = tensor_input.is_incomplete
    else:
        is_only_stored_observed = isinstance(mask, str) and mask == "stored"

    if not tensor_input.is_dense and is_only_stored_observed:
        data = _validate_stored_entries(tensor_input, entry_weights, keep_unobserved)
    elif not tensor_input.is_dense and mask is None and entry_weights is None:
        data = _validate_backend_data(tensor_input, rank)
    else:
        data = _validate_dense_data(tensor_input, mask, entry_weights, keep_unobserved)
    if not isfinite(data.norm):
        raise InputError("The norm of X overflows double precision. Divide X by a constant.")
    return data


def validate_data_for_model(
    model: Any, shape: tuple[int, ...], X: Any, mask: Any = None, entry_weights: Any = None
) -> ValidatedData:
    """Validate the data `X` against a model or fit of it, and whiten it as the fit's data was.

    Args:
        model: A model or a fit. If it has a layout, labelled `X` is transposed to match it, and
            must have the same coordinates.
        shape: The shape of the model, which `X` must have.
        X: As in `validate_data`.
        mask: As in `validate_data`. Required if the fit's mask excluded entries that `X` has.
        entry_weights: As in `validate_data`. Required if the fit was weighted.
    """
    if getattr(model, "is_weighted", False) and entry_weights is None:
        raise InputError(
            "The fit was made with entry weights, but entry_weights is None. Pass the same "
            "entry_weights=, or entry_weights=1 to weight all entries equally."
        )
    layout = getattr(model, "layout", None)
    data = validate_data(as_tensor_input(X, align_to=layout), mask, entry_weights)
    if shape != data.layout.shape:
        raise InputError(f"The model has shape {shape}, but X has shape {data.layout.shape}.")
    if layout is not None:
        require_matching_layout(layout, data.layout)
        if layout.had_mask and mask is None and data.layout.n_missing < layout.n_missing:
            raise InputError(
                "The fit was made with a mask, but mask is None. Pass the same mask=, or "
                "mask=True to include the entries that it excluded."
            )
    return data.whiten(getattr(model, "noise_covariance", None))


def _validate_backend_data(tensor_input: TensorInput, rank: int | None) -> ValidatedData:
    """Validate and scale complete data that is sparse, chunked or on a device, without densifying.

    If `rank` is given, the pass that computes the norm also computes the sketch for a CP fit.
    """
    tensor = tensor_input.to_backend_tensor()
    layout = tensor_input.layout
    dtype = get_result_dtype(np.zeros(0, tensor.stored_dtype))
    if rank is not None and rank * sum(tensor.shape) < MAX_PRECOMPUTED_SKETCH_SIZE:
        tensor.precompute_sketch(rank)
    data_scale = 1.0
    if not _is_in_safe_range(tensor.squared_norm):
        max_magnitude = tensor.compute_max_abs_part()
        if not isfinite(max_magnitude):
            raise InputError(
                f"The {tensor.storage_name} X contains NaN or infinite values. Missing values can "
                'be handled only in a dense NumPy array, or in a sparse one with mask="stored".'
            )
        data_scale = _compute_data_scale(max_magnitude)
        tensor = tensor.scale_values(1 / data_scale)
    return ValidatedData(CompleteProblem(tensor), data_scale, dtype, layout)


def _validate_stored_entries(
    tensor_input: TensorInput, entry_weights: Any, keep_unobserved: bool
) -> ValidatedData:
    """Validate and scale sparse data of which only the stored entries are observed.

    Stored entries that are NaN or have zero weight are missing too. The result has a
    `CoordinateProblem`, without the unobserved slices unless `keep_unobserved` is set.
    """
    tensor = tensor_input.to_backend_tensor()
    layout = tensor_input.layout
    coo_entries = tensor.get_coo_entries()
    if coo_entries is None:
        raise InputError(f'mask="stored" needs a sparse X, but X is a {tensor.storage_name}.')
    stored_indices, stored_values = coo_entries
    if len(stored_values) < tensor_input.values.nnz:
        raise InputError(
            "X stores some entries more than once, and repeated observations must not be summed. "
            "Store their mean once, with their count in entry_weights."
        )

    is_not_nan = ~np.isnan(stored_values)
    weights = is_not_nan
    weight_scale = 1.0
    if entry_weights is not None:
        stored_weights = gather_entry_weights(entry_weights, layout, stored_indices)
        weights, weight_scale = normalize_entry_weights(np.where(is_not_nan, stored_weights, 0))
    observed = weights > 0
    indices = stored_indices[:, observed]
    values = stored_values[observed]
    _require_no_infinities(values)

    slice_counts = [
        np.bincount(mode_indices, minlength=size)
        for mode_indices, size in zip(indices, layout.shape, strict=True)
    ]
    unobserved = {
        mode: tuple(np.flatnonzero(counts == 0).tolist())
        for mode, counts in enumerate(slice_counts)
        if not counts.all()
    }
    layout = _record_missing_entries(
        layout, len(values), unobserved, had_mask=True, keep_unobserved=keep_unobserved
    )
    shape = list(layout.shape)
    if not keep_unobserved:
        for mode, slice_indices in unobserved.items():
            compacted_indices = np.cumsum(slice_counts[mode] > 0) - 1
            indices[mode] = compacted_indices[indices[mode]]
            shape[mode] -= len(slice_indices)

    # The view splits complex values into their real and imaginary parts.
    data_scale = _compute_data_scale(float(abs(values.view(np.float64)).max(initial=0)))
    entries = SparseEntries(np.ascontiguousarray(indices), values / data_scale, tuple(shape))
    dtype = get_result_dtype(np.zeros(0, tensor.stored_dtype))
    problem = CoordinateProblem(entries, weights[observed])
    return ValidatedData(problem, data_scale, dtype, layout, weight_scale)


def _validate_dense_data(
    tensor_input: TensorInput, mask: Any, entry_weights: Any, keep_unobserved: bool
) -> ValidatedData:
    """Validate and scale a dense array, which may have NaN, a `mask` or `entry_weights`.

    The result has a `CompleteProblem` if all weights are equal once the unobserved slices are
    dropped (unless `keep_unobserved` is set), and a `DenseWeightedProblem` otherwise.
    """
    operation = "Missing values" if entry_weights is None else "entry_weights"
    values = tensor_input.require_dense_values(operation)
    layout = tensor_input.layout
    dtype = get_result_dtype(values)
    weights = None
    weight_scale = 1.0

    needs_weights = mask is not None or entry_weights is not None or np.ma.is_masked(values)
    if not needs_weights:
        tensor = _build_dense_tensor(values)
        needs_weights = isnan(tensor.squared_norm)  # This detects NaN without an extra pass.
    if needs_weights:
        require_memory("X, with missing values,", 20 * values.size, "Fit a subset of X.")
        observed, weights, weight_scale = _compute_weights(values, mask, entry_weights, layout)
        layout = _record_missing_entries(
            layout,
            int(np.count_nonzero(observed)),
            find_unobserved_slices(observed),
            had_mask=mask is not None,
            keep_unobserved=keep_unobserved,
        )
        values = original_values = np.asarray(values)
        if layout.unobserved and not keep_unobserved:
            observed_slices = np.ix_(
                *(layout.drop_unobserved(n, np.arange(size)) for n, size in enumerate(layout.shape))
            )
            values = values[observed_slices]
            observed = observed[observed_slices]
            weights = np.broadcast_to(weights, layout.shape)[observed_slices]
        if layout.n_missing:
            values = values.astype(dtype, copy=False)
            values = _zero_missing_entries(values, observed, in_place=values is not original_values)
        tensor = _build_dense_tensor(values)

    data_scale = 1.0
    if not _is_in_safe_range(tensor.squared_norm):
        _require_no_infinities(values)
        data_scale = _compute_data_scale(DeferredArray(values).compute_max_abs_part())
        tensor = _build_dense_tensor(values, scale=1 / data_scale)
    if weights is None or (weights.dtype == bool and weights.all()):
        return ValidatedData(CompleteProblem(tensor), data_scale, dtype, layout, weight_scale)
    problem = DenseWeightedProblem(values if data_scale == 1 else tensor.to_array(), weights)
    return ValidatedData(problem, data_scale, dtype, layout, weight_scale)


def _compute_weights(
    values: Array, mask: Any, entry_weights: Any, layout: Layout
) -> tuple[Array, Array, float]:
    """Combine the NaN in dense `values` with the user's `mask` and `entry_weights`.

    Returns:
        The mask of the entries with non-zero weight, shaped like `values`; the weights divided by
        their maximum, which broadcast to it; and that maximum.
    """
    observed = compute_observed_mask(values, mask, layout)
    if entry_weights is None:
        return observed, observed, 1.0
    weights = validate_entry_weights(entry_weights, layout)
    if not observed.all():
        weights = np.where(observed, weights, 0)
    weights, weight_scale = normalize_entry_weights(weights)
    return observed & (weights > 0), weights, weight_scale


def _record_missing_entries(
    layout: Layout,
    n_observed: int,
    unobserved: Mapping[int, tuple[int, ...]],
    *,
    had_mask: bool,
    keep_unobserved: bool,
) -> Layout:
    """Return `layout` with its fields `unobserved`, `n_missing` and `had_mask` set.

    Raises:
        InputError: If `n_observed` is 0 and `keep_unobserved` is not set.
    """
    if not n_observed and not keep_unobserved:
        raise InputError("Every entry of X is missing. In a mask, True means observed.")
    n_missing = prod(layout.shape) - n_observed
    return replace(
        layout, unobserved=unobserved, n_missing=n_missing, had_mask=had_mask and n_missing > 0
    )


def _zero_missing_entries(values: Array, observed: Array, *, in_place: bool) -> Array:
    """Return `values`, C-contiguous, with 0 where `observed` is False. `in_place` permits reuse."""
    if values.itemsize > 8:  # No integer type is as wide.
        return np.ascontiguousarray(np.where(observed, values, 0))
    # Multiplying the bit patterns as integers clears NaN too, and needs no branch.
    bits = values.view(f"i{values.itemsize}")
    out = bits if in_place and bits.flags.c_contiguous else np.empty(bits.shape, bits.dtype)
    return np.asarray(np.multiply(bits, observed, out=out)).view(values.dtype)


def _is_in_safe_range(squared_norm: float) -> bool:
    """Return True if data with this squared norm needs no scaling. NaN gives False."""
    return MIN_SAFE_SQUARED_NORM <= squared_norm <= MAX_SAFE_SQUARED_NORM


def _compute_data_scale(max_magnitude: float) -> float:
    """Return the smallest power of two above `max_magnitude`, within 2**±1000, or 1 for zero."""
    _, exponent = frexp(max_magnitude)
    return float(2.0 ** min(max(exponent, -1000), 1000))


def _build_dense_tensor(values: Array, scale: float = 1.0) -> DenseTensor:
    """Return `scale * values` as a double-precision tensor, converted lazily if it is large."""
    deferred = DeferredArray(values, scale)
    if values.size <= SLAB_ENTRIES:  # In C order, results do not depend on the input's strides.
        return DenseTensor(np.require(deferred.to_array(), requirements=["C", "A"]))
    return DenseTensor(deferred.materialize_if_small())


def _require_no_infinities(values: Array) -> None:
    """Raise an `InputError` if `values`, the entries of X, contains an infinite value."""
    if n_infinite := np.count_nonzero(np.isinf(values)):
        raise InputError(
            f"X contains infinite values ({n_infinite} of {values.size}). Replace them with finite "
            "values, or with NaN if they are missing."
        )
