"""The constraint that fixes some or all columns of a factor to known values."""

from typing import Any

import numpy as np

from polyad.algebra import Array, build_real_basis, normalize_rows
from polyad.checks import validate_finite_matrix, validate_numeric_array
from polyad.errors import InputError
from polyad.models.common import copy_read_only
from polyad.models.layout import Layout
from polyad.problems.grams import multiply_gram, solve_normal_equations
from polyad.solvers.constraints.base import Constraint


class Fixed(Constraint):
    """A factor that is known, such as measured spectra or concentrations.

    The fit keeps the order and the direction of its columns, and scales them to unit norm.

    Args:
        matrix: One row for each slice of the mode, and one column for each component. A column of
            NaN is left free. `(Fixed(matrix), "nonnegative")` constrains those columns.

    Example:
        >>> import polyad
        >>> X = np.einsum("i,j,k->ijk", [1, 2, 2], [3, 4], [1, 0])
        >>> polyad.cp(X, 1, constraints={1: Fixed([[-3], [-4]])}).factors[1].ravel()
        array([-0.6, -0.8])
    """

    key = "fixed"
    fixed_factor_t: Array

    def __init__(self, matrix: Any) -> None:
        """Validate `matrix`, whose all-NaN columns are free, and normalize its fixed columns."""
        self.labels = np.array(matrix.index) if hasattr(matrix, "columns") else None
        values = validate_numeric_array("The matrix of Fixed", matrix)
        self._is_free = np.isnan(np.atleast_1d(values)).all(axis=0)
        zero_filled = np.where(self._is_free, 0, values)
        validate_finite_matrix(
            "The matrix of Fixed, apart from its free columns of NaN,", zero_filled
        )
        self.matrix = copy_read_only(values, np.result_type(values.dtype, np.float64))
        if self._is_free.all():
            raise InputError(
                "Every column of the Fixed matrix is NaN, so it fixes nothing. At least one column "
                "must contain numbers."
            )
        # Dividing by the largest magnitude first keeps the norms from overflowing or underflowing.
        column_scales = np.where(self._is_free, 1, abs(zero_filled * 1.0).max(axis=0))
        if not column_scales.all():
            raise InputError(
                f"Column {column_scales.argmin()} of the Fixed matrix is zero wherever X is "
                "observed, so its component cannot be fitted. Remove it."
            )
        factor_t = np.ascontiguousarray((zero_filled / column_scales).T, self.matrix.dtype)
        self.fixed_factor_t = normalize_rows(factor_t)[0] * ~self._is_free[:, None]
        self._full_factor_t = self.fixed_factor_t  # Keeps the slices that `bind_to_mode` drops.
        self.name = "partly fixed" if self._is_free.any() else "fixed"
        self._free_constraint: Constraint | None = None

    def __repr__(self) -> str:
        return f"Fixed({self.matrix!r})"

    def __eq__(self, other: object) -> bool:
        """Compare the matrices, with NaN equal to NaN, and the constraints on free columns."""
        if not isinstance(other, Fixed):
            return NotImplemented
        has_same_matrix = np.array_equal(self.matrix, other.matrix, equal_nan=True)
        return has_same_matrix and self._free_constraint == other._free_constraint

    def __hash__(self) -> int:
        return hash(self.matrix.shape)

    @property
    def fixed_matrix(self) -> Array:
        """The (I, R) `matrix`, not normalized, with NaN in its free columns."""
        return self.matrix

    def with_fitted_factor(self, factor: Array) -> Constraint:
        """Return a new `Fixed` with its fixed columns from `factor`, and the same free ones."""
        return self._from_parts(np.where(self._is_free, np.nan, factor), self._free_constraint)

    @staticmethod
    def _from_parts(matrix: Array, free_constraint: Constraint | None) -> "Fixed":
        """Return `Fixed(matrix)`, with `free_constraint` imposed on its columns of NaN."""
        fixed = Fixed(matrix)
        if free_constraint is not None:
            fixed._free_constraint = free_constraint
            fixed.name = f"{fixed.name}, otherwise {free_constraint.name}"
            fixed.lower_bound = free_constraint.lower_bound
        return fixed

    def combine_with(self, other: Constraint) -> Constraint | None:
        """Impose `other` on the free columns. It must be an inequality on single columns."""
        if self._free_constraint:
            free_constraint = self._free_constraint.combine_with(other)
        else:
            free_constraint = other.get_column_constraint()
        if free_constraint is None or free_constraint.is_equality or not self._is_free.any():
            return None
        combined = self._from_parts(self.matrix, free_constraint)
        combined.labels = self.labels
        return combined

    def bind_to_mode(
        self, layout: Layout, mode: int, rank: int, dtype: np.dtype[Any]
    ) -> Constraint:
        """Validate the matrix's shape, dtype and labels, and drop its unobserved rows."""
        mode_name = layout.format_mode_name(mode)
        expected_shape = (layout.shape[mode], rank)
        if self.matrix.shape != expected_shape:
            raise InputError(
                f"The Fixed matrix of {mode_name} must have shape {expected_shape}, but has "
                f"{self.matrix.shape}. A column of NaN leaves its component free."
            )
        if self.matrix.dtype.kind == "c" and dtype.kind != "c":
            raise InputError(
                f"The Fixed matrix of {mode_name} is complex but X is real. Pass X.astype(complex)."
            )
        if self.labels is not None and layout.dims[mode] in layout.coords:
            data_labels = layout.get_coordinates(mode).tolist()
            matrix_labels = self.labels.tolist()
            if data_labels != matrix_labels and set(data_labels) == set(matrix_labels):
                raise InputError(
                    f"The Fixed table of {mode_name} has X's labels in another order. Reorder its "
                    "rows to match X."
                )
        free_constraint = self._free_constraint
        if free_constraint:
            free_constraint = free_constraint.bind_to_mode(layout, mode, rank, dtype)
        bound = self._from_parts(layout.drop_unobserved(mode, self.matrix), free_constraint)
        bound._full_factor_t = self.fixed_factor_t
        return bound

    def on_slices(self, slice_indices: Array) -> Constraint:
        """Keep the rows `slice_indices`. A column that is zero in all of them becomes free."""
        matrix = self.matrix[slice_indices]
        if not np.nan_to_num(matrix).any():
            raise InputError(
                "The Fixed factor is zero in too many samples to resample them: every fixed column "
                f"is zero in all {len(matrix)} samples of one subset."
            )
        return self._from_parts(np.where(matrix.any(axis=0), matrix, np.nan), self._free_constraint)

    def compute_tangents(self, factor_t: Array) -> Array:
        """Return the scaling of each fixed column, and every direction of each free column."""
        directions = build_real_basis(factor_t.size, factor_t.dtype).reshape(*factor_t.shape, -1)
        scalings = super().compute_tangents(factor_t)
        fixed_tangents = scalings[..., scalings[~self._is_free].any(axis=(0, 1))]
        free_tangents = directions[..., directions[self._is_free].any(axis=(0, 1))]
        return np.concatenate([fixed_tangents, free_tangents], axis=2)

    def insert_unobserved(self, layout: Layout, mode: int, factor_t: Array) -> Array:
        """Restore the fixed columns in full, scaled so that their observed parts have norm 1."""
        full_factor_t = np.array(layout.insert_unobserved(mode, factor_t, axis=1))
        fixed_columns_t = self._full_factor_t[~self._is_free]
        observed_columns_t = layout.drop_unobserved(mode, fixed_columns_t, axis=1)
        observed_norms = np.linalg.norm(observed_columns_t, axis=1)
        full_factor_t[~self._is_free] = fixed_columns_t / observed_norms[:, None]
        return full_factor_t

    def update_factor(self, gram: Array, mttkrp: Array, factor_t: Array) -> Array:
        """Reset the fixed columns at their current norms, and fit the free ones to the residual."""
        n_starts = len(factor_t) // len(self.fixed_factor_t)
        # The updates of the other modes fit the scale of a fixed component.
        norms = np.linalg.norm(factor_t, axis=1, keepdims=True)
        updated = np.asarray(np.tile(self.fixed_factor_t, (n_starts, 1)) * norms, mttkrp.dtype)
        is_free = np.tile(self._is_free, n_starts)
        if is_free.any():
            free_gram = np.ascontiguousarray(gram[is_free][:, self._is_free])
            rhs = (mttkrp - multiply_gram(gram, updated))[is_free]
            if self._free_constraint:
                updated[is_free] = self._free_constraint.update_factor(
                    free_gram, rhs, factor_t[is_free]
                )
            else:
                updated[is_free] = solve_normal_equations(free_gram, rhs)
        return updated
