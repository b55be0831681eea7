"""Validation of the slices, the rank and the constraints of a PARAFAC2 fit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np

from polyad.algebra import Array
from polyad.errors import InputError
from polyad.fitting.cp.constraints import ConstraintsByMode, parse_regularizers
from polyad.fitting.parafac2.plan import ResolvedParafac2Specification
from polyad.fitting.parafac2.result import Parafac2Fit
from polyad.fitting.specification import ModelSpecification
from polyad.models.labeled import align_to_layout
from polyad.models.layout import Layout, get_default_dims, require_matching_layout
from polyad.problems.base import DataProblem
from polyad.problems.entry_weights import compute_observed_mask
from polyad.problems.input_validation import validate_data
from polyad.problems.parafac2 import LOADINGS_MODE, PROFILES_MODE, SCORES_MODE, Parafac2Problem
from polyad.problems.validated_data import ValidatedData
from polyad.tensors.inputs import as_tensor_input


@dataclass(frozen=True)
class ValidatedSlices:
    """The validated and scaled slices of a PARAFAC2 fit.

    Attributes:
        data: Their scale and labels. Mode 1 of its layout has the size of the longest slice.
        problem: `data.problem`, which omits the rows and columns with no observed entry.
        positions: The coordinates of each slice's rows.
        stacked_layout: The layout of the matrix of all slices, stacked vertically.
    """

    data: ValidatedData
    problem: Parafac2Problem
    positions: tuple[Array, ...]
    stacked_layout: Layout

    @property
    def row_counts(self) -> list[int]:
        """The number of rows of each slice, including those with no observed entry."""
        return [len(coordinates) for coordinates in self.positions]

    @property
    def max_rank(self) -> int:
        """The largest possible rank: the smallest number of observed rows or columns of a slice."""
        return min(int(self.problem.tensor.heights.min()), self.problem.shape[LOADINGS_MODE])

    def resolve_specification(
        self, constraints: ConstraintsByMode, rank: int
    ) -> ResolvedParafac2Specification:
        """Validate `constraints` and `rank`, and return their specification, bound to `data`."""
        return ResolvedParafac2Specification.from_specification(
            self.build_specification(constraints, rank), self.data
        )

    def build_specification(self, constraints: ConstraintsByMode, rank: int) -> ModelSpecification:
        """Validate the arguments `constraints` and `rank` of `parafac2`, as a specification.

        Raises:
            InputError: If `rank` exceeds `max_rank`, or a constraint is other than "nonnegative"
                on the scores or the loadings.
        """
        if rank > self.max_rank:
            raise InputError(
                f"rank is {rank}, but can be at most {self.max_rank}: each slice needs as many "
                "observed rows, and as many columns, as there are components."
            )
        layout = self.data.layout
        if isinstance(constraints, str):
            constraints = {SCORES_MODE: constraints, LOADINGS_MODE: constraints}
        if isinstance(constraints, Mapping):
            for mode, constraint in layout.resolve_mode_keys("constraints", constraints).items():
                if constraint is None:
                    continue
                if mode == PROFILES_MODE or constraint != "nonnegative":
                    raise InputError(
                        'constraints for PARAFAC2 must be "nonnegative", on the scores (mode 0) or '
                        f"the loadings (mode 2), but is {constraint!r} on "
                        f"{layout.format_mode_name(mode)}."
                    )
        return ModelSpecification((rank,) * 3, parse_regularizers(constraints, layout))


class _StackedSlices(NamedTuple):
    """The user's K slices, stacked vertically.

    Attributes:
        values: The matrix of shape (Σ Iₖ, J).
        observed: A Boolean matrix of that shape, True where an entry is observed.
        layout: The labels of the slices as a three-way array of shape (K, max Iₖ, J).
        positions: The coordinates of each slice's rows.
    """

    values: Array
    observed: Array
    layout: Layout
    positions: tuple[Array, ...]


def validate_slices(slices: Any, mask: Any) -> ValidatedSlices:
    """Validate the arguments `slices` and `mask` of `parafac2`, and build their problem.

    The slices are stacked as one matrix, in which each missing entry starts at its column's mean.

    Raises:
        InputError: Unless `slices` is a real three-way array or a list of real matrices with the
            same columns, and has a non-zero entry.
    """
    stack_slices = _stack_matrix_list if isinstance(slices, list | tuple) else _stack_array_slices
    values, observed, layout, positions = stack_slices(slices, mask)
    if values.dtype.kind == "c":
        raise InputError(f"PARAFAC2 needs real data, but slices has dtype {values.dtype}.")
    data = validate_data(values, None if observed.all() else observed)
    if not data.problem.squared_norm:
        raise InputError("slices must have a non-zero entry, but every observed entry is zero.")

    stacked_layout = data.layout
    matrix = data.problem.tensor.to_array()
    slice_indices = np.repeat(np.arange(len(positions)), list(map(len, positions)))
    observed_row_counts = np.bincount(
        stacked_layout.drop_unobserved(0, slice_indices), minlength=len(positions)
    )
    is_missing = None
    if not data.is_complete:
        is_missing = ~stacked_layout.drop_unobserved(
            0, stacked_layout.drop_unobserved(1, observed, axis=1)
        )
        column_means = matrix.sum(axis=0) / (~is_missing).sum(axis=0)
        matrix = np.where(is_missing, column_means, matrix)
    problem = Parafac2Problem(
        np.ascontiguousarray(matrix, float),
        observed_row_counts[observed_row_counts > 0],
        is_missing,
    )

    unobserved = {
        SCORES_MODE: tuple(np.flatnonzero(observed_row_counts == 0).tolist()),
        LOADINGS_MODE: tuple(stacked_layout.unobserved.get(1, ())),
    }
    layout = replace(
        layout,
        unobserved={mode: indices for mode, indices in unobserved.items() if indices},
        n_missing=stacked_layout.n_missing,
        had_mask=mask is not None and stacked_layout.n_missing > 0,
    )
    # The cast is safe, since validation uses only a problem's counts and subsets.
    data = replace(data, problem=cast("DataProblem", problem), layout=layout)
    return ValidatedSlices(data, problem, positions, stacked_layout)


def validate_slices_for_fit(fit: Parafac2Fit, X: Any, mask: Any) -> ValidatedSlices:
    """Validate `X` and `mask` as the slices to which `fit` was fitted.

    Raises:
        InputError: If their shapes, labels or number of missing entries differ from the fit's.
    """
    slices = validate_slices(align_to_layout(fit.layout, X), mask)
    layout = slices.data.layout
    require_matching_layout(fit.layout, layout)
    remedy = "Pass the same slices, and any mask."
    for index, (expected, actual) in enumerate(zip(fit.heights, slices.row_counts, strict=True)):
        if actual != expected:
            raise InputError(
                f"X is not the data of this fit: expected {expected} rows in slice {index}, "
                f"got {actual}. {remedy}"
            )
    if layout.n_missing != fit.layout.n_missing:
        raise InputError(
            f"X is not the data of this fit: expected {fit.layout.n_missing} missing entries, "
            f"got {layout.n_missing}. {remedy}"
        )
    return slices


def _stack_array_slices(X: Any, mask: Any) -> _StackedSlices:
    """Stack the mode-0 slices of the dense three-way array `X`, and of its `mask`, vertically."""
    tensor_input = as_tensor_input(X)
    values = tensor_input.require_dense_values("PARAFAC2")
    layout = tensor_input.layout
    if values.ndim != 3:
        raise InputError(
            f"slices must be a 3-way array or a list of matrices, but has shape {values.shape}."
        )
    column_count = values.shape[2]
    observed = compute_observed_mask(values, mask, layout)
    return _StackedSlices(
        values=np.asarray(values).reshape(-1, column_count),
        observed=observed.reshape(-1, column_count),
        layout=layout,
        positions=(layout.get_coordinates(PROFILES_MODE),) * len(values),
    )


def _stack_matrix_list(slices: Sequence[Any], mask: Any) -> _StackedSlices:
    """Stack dense matrices with the same columns vertically. `mask` is None, or one for each."""
    if not slices:
        raise InputError("slices must list at least one matrix, but is empty.")
    masks = [None] * len(slices) if mask is None else mask
    if not isinstance(masks, list | tuple | np.ndarray):
        raise InputError(
            f"mask must be a list with one mask for each slice, but has type {type(mask).__name__}."
        )
    if len(masks) != len(slices):
        raise InputError(
            f"mask must list one mask for each slice: expected {len(slices)}, got {len(masks)}."
        )

    matrices = []
    observed_masks = []
    layouts = []
    for index, (raw_slice, slice_mask) in enumerate(zip(slices, masks, strict=True)):
        try:
            tensor_input = as_tensor_input(raw_slice)
            values = tensor_input.require_dense_values("PARAFAC2")
            if values.ndim != 2:
                raise InputError(f"It must be a matrix, but has shape {values.shape}.")
            layouts.append(tensor_input.layout)
            require_matching_layout(layouts[0], tensor_input.layout, skip_mode=0, name="It")
            observed_masks.append(compute_observed_mask(values, slice_mask, tensor_input.layout))
        except InputError as error:
            raise InputError(f"Slice {index} is invalid. {error}") from error
        matrices.append(np.asarray(values))
    return _StackedSlices(
        values=np.vstack(matrices),
        observed=np.vstack(observed_masks),
        layout=_build_three_way_layout(layouts),
        positions=tuple(layout.get_coordinates(0) for layout in layouts),
    )


def _build_three_way_layout(slice_layouts: Sequence[Layout]) -> Layout:
    """Return the (K, max Iₖ, J) layout of K matrices, with the first one's names and columns."""
    first_layout = slice_layouts[0]
    dims = get_default_dims(3)
    if first_layout.has_named_modes and "slice" not in first_layout.dims:
        dims = ("slice", *first_layout.dims)
    coords = {}
    column_dim = first_layout.dims[1]
    if column_dim in first_layout.coords:
        coords[dims[LOADINGS_MODE]] = first_layout.coords[column_dim]
    max_row_count = max(layout.shape[0] for layout in slice_layouts)
    return Layout((len(slice_layouts), max_row_count, first_layout.shape[1]), dims, coords)
