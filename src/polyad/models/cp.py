"""The CP model, a sum of rank-one tensors, and its normal form."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import reduce
from math import prod
from typing import Any

import numpy as np

from polyad.algebra import EPS, Array, absorb_weights, normalize_rows, reconstruct_cp_tensor
from polyad.checks import (
    get_array_library,
    require_memory,
    validate_finite_array,
    validate_finite_matrix,
)
from polyad.errors import InputError
from polyad.models.common import (
    compute_leading_phases,
    compute_phases,
    copy_read_only,
    get_result_dtype,
    validate_factor_list,
)
from polyad.summary import Summary, SummaryMixin, format_numbers, format_shape

# `CPModel.entries` gathers about this many elements of a factor at a time, to bound its memory.
GATHER_BATCH_SIZE = 2**18


@dataclass(frozen=True, eq=False, repr=False, init=False)
class CPModel(SummaryMixin):
    """The tensor Σᵣ λᵣ aᵣ⁽⁰⁾ ⊗ … ⊗ aᵣ⁽ᵈ⁻¹⁾. It unpacks as `weights, factors`.

    Attributes:
        weights: The R weights λ. Passing None to the constructor gives ones.
        factors: An (Iₙ, R) matrix for each mode.
        eps: The machine epsilon of the least precise factor that the model was built from.

    Example:
        >>> model = CPModel([2], [[[1], [0]], [[3], [4]]])
        >>> model.to_tensor()
        array([[6., 8.],
               [0., 0.]])
        >>> model.normalised().weights
        array([10.])
    """

    weights: Array
    factors: tuple[Array, ...]
    eps: float

    def __init__(self, weights: Any, factors: Any) -> None:
        """Validate the arrays, and store read-only copies. `weights=None` means all ones."""
        matrices = [
            validate_finite_matrix(f"factor {mode}", factor)
            for mode, factor in enumerate(validate_factor_list(factors))
        ]
        ranks = [matrix.shape[1] for matrix in matrices]
        if len(set(ranks)) > 1:
            raise InputError(
                f"factors must each have one column per component, but have {ranks} columns."
            )
        if weights is None:
            weights = np.ones(ranks[0], bool)
        weights = validate_finite_array("weights", weights)
        if weights.shape != (ranks[0],):
            raise InputError(f"weights must have shape ({ranks[0]},), but have {weights.shape}.")
        dtype = get_result_dtype(weights, *matrices)
        weights_dtype = dtype if weights.dtype.kind == "c" else np.finfo(dtype).dtype
        object.__setattr__(self, "weights", copy_read_only(weights, weights_dtype))
        object.__setattr__(
            self, "factors", tuple(copy_read_only(matrix, dtype) for matrix in matrices)
        )
        epsilons = (np.finfo(matrix.dtype).eps for matrix in matrices if matrix.dtype.kind in "fc")
        object.__setattr__(self, "eps", float(max([EPS, *epsilons])))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the tensor."""
        return tuple(len(factor) for factor in self.factors)

    @property
    def rank(self) -> int:
        """The number of components."""
        return len(self.weights)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the factors."""
        return self.factors[0].dtype

    @property
    def n_parameters(self) -> int:
        """The number of factor entries, R·ΣIₙ. The weights are absorbed by the factors."""
        return self.rank * sum(self.shape)

    def __iter__(self) -> Iterator[Any]:
        """Yield a copy of the weights, and then a list of copies of the factors."""
        yield self.weights.copy()
        yield [factor.copy() for factor in self.factors]

    def to_tensor(self) -> Array:
        """Return the model as a dense array of shape `shape`."""
        n_bytes = prod(self.shape) * self.dtype.itemsize
        require_memory("The full tensor", n_bytes, "Work with the factors instead.")
        return reconstruct_cp_tensor(
            absorb_weights(self.weights, [factor.T for factor in self.factors])
        )

    def entries(self, indices: Array) -> Array:
        """Return the model's values at `indices`, an integer array of shape (ndim, n_entries)."""
        n_batches = 1 + indices.shape[1] * self.rank // GATHER_BATCH_SIZE
        values = []
        for batch in np.array_split(indices, n_batches, axis=1):
            factor_rows = (
                factor[mode_indices]
                for factor, mode_indices in zip(self.factors, batch, strict=False)
            )
            values.append(reduce(np.multiply, factor_rows) @ self.weights)
        return np.concatenate(values)

    def unit_terms(self) -> tuple[Array, list[Array]]:
        """Return the model as non-negative weights and transposed factors with unit-norm rows.

        The components keep their order, and each weight's sign or phase moves into mode 0.

        Returns:
            The weights, of shape (R,), and an (R, Iₙ) matrix for each mode, in double precision.

        Raises:
            InputError: If the norm of a component overflows or underflows double precision.
        """
        double_dtype = np.result_type(self.dtype, np.float64)
        # Binary exponents are accumulated separately, since a factor's squares may overflow.
        mantissas, exponents = np.frexp(np.abs(self.weights).astype(np.float64))
        factors_t = []
        for factor in self.factors:
            column_exponents = np.frexp(np.abs(factor).max(axis=0))[1].clip(-1000, 1000)
            factor_t, norms = normalize_rows(
                factor.T.astype(double_dtype, order="C") * 2.0 ** -column_exponents[:, None]
            )
            mantissas = mantissas * norms
            exponents = exponents + column_exponents
            factors_t.append(factor_t)
        norm_exponents = (np.frexp(mantissas)[1] + exponents)[mantissas > 0]
        if norm_exponents.size and (norm_exponents.min() <= -1070 or norm_exponents.max() > 1024):
            raise InputError(
                "The norms of the model's components must be within the range of double precision, "
                f"but are about 2**{norm_exponents.min()} to 2**{norm_exponents.max()}. Rescale "
                "the model."
            )
        weights = np.ldexp(mantissas, exponents)
        return weights, absorb_weights(compute_phases(self.weights), factors_t)

    def normalised(self) -> "CPModel":
        """Return the same tensor in normal form.

        The factors have unit-norm columns, and the weights are non-negative and descending. In
        every mode but the first, the largest entry of each column is real and positive.
        """
        return build_normalized_model(*self.unit_terms(), self.dtype)

    def scale_slices(self, mode: int, scales: Array) -> "CPModel":
        """Return the model with slice i along `mode` multiplied by `scales[i]`.

        The columns of that mode's factor are normalised, and the weights absorb their norms.

        Args:
            mode: The index of the mode.
            scales: Positive numbers, of shape (I,), where I is the size of the mode.
        """
        max_scale = scales.max()  # Dividing by it keeps the squared norms from overflowing.
        factor_t, norms = normalize_rows(self.factors[mode].T * (scales / max_scale))
        factors = list(self.factors)
        factors[mode] = factor_t.T.astype(self.dtype)
        return CPModel((self.weights * norms * max_scale).astype(self.weights.dtype), factors)

    def build_summary(self) -> Summary:
        """Return the summary: the rank, shape, dtype and weights."""
        title = f"CP model of rank {self.rank}, {format_shape(self.shape)}, {self.dtype}"
        return Summary(title, {"weights": format_numbers(self.weights)})


def build_normalized_model(
    weights: Array,
    factors_t: list[Array],
    dtype: np.dtype[Any],
    fixed_sign_modes: Collection[int] = (),
    *,
    keep_order: bool = False,
) -> CPModel:
    """Build a CP model with real, non-negative weights and reproducible signs.

    The first mode whose signs are free absorbs all signs or phases. In the other free modes, the
    largest entry of each column is made real and positive.

    Args:
        weights: The weights, of shape (R,). They must be non-negative if no mode's signs are free.
        factors_t: Transposed factors of shape (R, Iₙ), with unit-norm rows.
        dtype: The dtype of the model.
        fixed_sign_modes: The modes whose columns must keep their signs or phases.
        keep_order: Whether to keep the order of the components, rather than sort by descending
            weight.
    """
    order = np.arange(len(weights)) if keep_order else np.argsort(-np.abs(weights), kind="stable")
    phases = compute_phases(weights[order])
    factors = [factor_t[order].T for factor_t in factors_t]
    free_factors = [factor for mode, factor in enumerate(factors) if mode not in fixed_sign_modes]
    for factor in free_factors[1:]:
        leading_phases = compute_leading_phases(factor)
        factor *= leading_phases.conj()
        phases = phases * leading_phases
    if free_factors:
        free_factors[0] *= phases
    magnitudes = np.abs(weights[order]).astype(np.finfo(dtype).dtype)
    return CPModel(magnitudes, [factor.astype(dtype, copy=False) for factor in factors])


def as_cp_model(name: str, value: Any) -> CPModel:
    """Convert `value` to a `CPModel`, or raise an `InputError` about the argument `name`.

    It may be a CP fit or model, a `(weights, factors)` pair, or a pyttb or tensortools KTensor.
    """
    if hasattr(value, "profiles"):
        raise InputError(
            f"{name} is a PARAFAC2 fit, which has different profiles in each slice. It must be a "
            "CP model, in which all slices share them."
        )
    value = getattr(value, "model", value)
    if get_array_library(value) == "tensortools":
        # A KTensor, or a FitResult whose `factors` is one.
        value = (None, list(value.factors))
    if isinstance(value, CPModel):
        return value
    if hasattr(value, "core"):
        raise InputError(f"{name} must be a CP fit or model, but is a Tucker model.")
    try:
        is_ktensor = hasattr(value, "weights") and hasattr(value, "factor_matrices")
        weights, factors = (value.weights, value.factor_matrices) if is_ktensor else value
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{name} must be a CP fit, a CP model or a (weights, factors) pair, but is a "
            f"{type(value).__name__}. For a bare list of factors, pass (None, factors)."
        ) from error
    try:
        return CPModel(weights, factors)
    except InputError as error:
        raise InputError(f"{name} is not a valid (weights, factors) pair: {error}") from error


def validate_unit_terms(name: str, model: CPModel) -> tuple[Array, list[Array]]:
    """Return the weights and unit-norm transposed factors of a `model` that has no zero column.

    Raises:
        InputError: If a factor has a zero column. The message calls the model `name`.
    """
    for mode, factor in enumerate(model.factors):
        is_nonzero = factor.any(axis=0)
        if not is_nonzero.all():
            raise InputError(
                f"{name} has a zero column, which has no direction: component "
                f"{is_nonzero.argmin()} in mode {mode}. Remove that component."
            )
    return model.unit_terms()
