"""The Tucker model: a core tensor multiplied by a factor matrix in each mode."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from polyad.algebra import (
    Array,
    compute_mode_product,
    evaluate_tucker_entries,
    reconstruct_tucker_tensor,
)
from polyad.checks import require_memory, validate_finite_array, validate_finite_matrix
from polyad.errors import InputError
from polyad.models.common import copy_read_only, get_result_dtype, validate_factor_list
from polyad.summary import Summary, SummaryMixin, format_shape

# An untruncated mode's identity factor is never made dense above this size, to save memory.
MAX_DENSE_IDENTITY_SIZE = 2048


@dataclass(frozen=True, eq=False, repr=False, init=False)
class TuckerModel(SummaryMixin):
    """The tensor S ×₀ U⁽⁰⁾ ×₁ U⁽¹⁾ …. It unpacks as `core, factors`.

    Attributes:
        core: The core S, whose shape is `ranks`.
        factors: An (Iₙ, kₙ) matrix for each mode. Passing None for one gives the identity.
        whole_modes: The untruncated modes, whose factor is that identity. It is stored implicitly.
    """

    core: Array
    factors: tuple[Array, ...]
    whole_modes: tuple[int, ...]

    def __init__(self, core: Any, factors: Any) -> None:
        """Validate the arrays, and store read-only copies. A factor of None is the identity."""
        core = validate_finite_array("core", core)
        raw_factors = validate_factor_list(factors)
        identity_sizes = {
            mode: core.shape[mode] if factor is None else len(factor)
            for mode, factor in enumerate(raw_factors[: core.ndim])
            if factor is None or _is_implicit_identity(factor)
        }
        bases = {
            mode: validate_finite_matrix(f"factor {mode}", factor)
            for mode, factor in enumerate(raw_factors)
            if mode not in identity_sizes
        }
        dtype = get_result_dtype(core, *bases.values())
        matrices = [
            copy_read_only(bases[mode], dtype)
            if mode in bases
            else _build_implicit_identity(identity_sizes[mode], dtype)
            for mode in range(len(raw_factors))
        ]
        ranks = tuple(matrix.shape[1] for matrix in matrices)
        if core.shape != ranks:
            raise InputError(
                f"core must have shape {ranks}, to match the columns of the factors, but has "
                f"{core.shape}."
            )
        object.__setattr__(self, "core", copy_read_only(core, dtype))
        object.__setattr__(self, "factors", tuple(matrices))
        object.__setattr__(self, "whole_modes", tuple(identity_sizes))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the model with None for each implicit identity, which would be made dense."""
        return TuckerModel, (self.core, [self.bases.get(mode) for mode in range(self.core.ndim)])

    @property
    def bases(self) -> dict[int, Array]:
        """The factor of each truncated mode, by mode index."""
        return {n: factor for n, factor in enumerate(self.factors) if n not in self.whole_modes}

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the tensor."""
        return tuple(len(factor) for factor in self.factors)

    @property
    def ranks(self) -> tuple[int, ...]:
        """The shape of the core."""
        return self.core.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the core and the factors."""
        return self.core.dtype

    @property
    def n_stored(self) -> int:
        """The number of entries in the core and in the factors of the truncated modes."""
        return self.core.size + sum(factor.size for factor in self.bases.values())

    @property
    def n_parameters(self) -> int:
        """The number of fitted parameters: every stored entry of the core and the factors."""
        return self.n_stored

    def __iter__(self) -> Iterator[Any]:
        """Yield copies of the core and of the list of factors. Large identities are not copied."""
        yield self.core.copy()
        yield [
            factor if is_large_implicit_identity(factor) else factor.copy()
            for factor in self.factors
        ]

    def to_tensor(self) -> Array:
        """Return the model as a dense array of shape `shape`."""
        n_bytes = prod(self.shape) * self.dtype.itemsize
        require_memory("The full tensor", n_bytes, "Work with the core and factors instead.")
        return reconstruct_tucker_tensor(self.core.copy(), self.bases)

    def entries(self, indices: Array) -> Array:
        """Return the model's values at `indices`, an integer array of shape (ndim, n_entries)."""
        return evaluate_tucker_entries(self.core, self.bases, indices)

    def scale_slices(self, mode: int, scales: Array) -> "TuckerModel":
        """Return the model with slice i along `mode` multiplied by `scales[i]`.

        That mode's factor is orthonormalised by QR, and the core absorbs the triangular factor.
        In an untruncated mode, the core is scaled directly.

        Args:
            mode: The index of the mode.
            scales: Positive numbers, of shape (I,), where I is the size of the mode.
        """
        factors = [self.bases.get(n) for n in range(self.core.ndim)]
        if mode in self.whole_modes:
            other_modes = [n for n in range(self.core.ndim) if n != mode]
            core = self.core * np.expand_dims(scales, other_modes)
        else:
            basis, triangular = np.linalg.qr(self.factors[mode] * scales[:, None])
            factors[mode] = basis.astype(self.dtype)
            core = compute_mode_product(self.core, triangular, mode)
        return TuckerModel(core.astype(self.dtype), factors)

    def build_summary(self) -> Summary:
        """Return the summary: the ranks, shape, dtype and number of stored entries."""
        title = f"Tucker model of ranks {self.ranks}, {format_shape(self.shape)}, {self.dtype}"
        return Summary(title, {"stored numbers": f"{self.n_stored:,}"})


def _build_implicit_identity(size: int, dtype: np.dtype[Any]) -> Array:
    """Return a read-only (size, size) identity matrix, as a strided view of 2·size − 1 elements."""
    impulse = (np.arange(1 - size, size) == 0).astype(dtype)
    return sliding_window_view(impulse, size)[::-1]


def _is_implicit_identity(matrix: Any) -> bool:
    """Return True if `matrix` is a strided identity, as from `_build_implicit_identity`."""
    if not isinstance(matrix, np.ndarray) or matrix.strides != (-matrix.itemsize, matrix.itemsize):
        return False
    # Those strides make it a Toeplitz matrix, which its first row and column determine.
    unit_vector = np.arange(len(matrix)) == 0
    return np.array_equal(matrix[0], unit_vector) and np.array_equal(matrix[:, 0], unit_vector)


def is_large_implicit_identity(factor: Any) -> bool:
    """Return True if `factor` is an untruncated mode's identity, and too large to make dense."""
    return _is_implicit_identity(factor) and len(factor) > MAX_DENSE_IDENTITY_SIZE


def as_tucker_model(value: Any) -> TuckerModel | None:
    """Convert a Tucker fit or model, a `(core, factors)` pair or a pyttb ttensor to a model.

    Returns None for any other `value`.
    """
    value = getattr(value, "model", value)
    if isinstance(value, TuckerModel):
        return value
    if hasattr(value, "core"):
        if hasattr(value, "factor_matrices"):
            return TuckerModel(value.core.double(), value.factor_matrices)
        return TuckerModel(value.core, value.factors)
    is_pair = isinstance(value, tuple | list) and len(value) == 2
    if is_pair and getattr(value[0], "ndim", 0) > 1 and not hasattr(value[1], "ndim"):
        return TuckerModel(*value)
    return None
