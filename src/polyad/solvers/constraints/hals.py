"""Non-negative and unimodal factors, by hierarchical ALS (HALS; Cichocki and Phan 2009)."""

from dataclasses import dataclass
from math import inf
from typing import Any

import numpy as np
import scipy

from polyad.algebra import Array, normalize_rows
from polyad.compiled import load_kernels
from polyad.errors import InputError
from polyad.models.layout import Layout
from polyad.problems.grams import get_slice_grams
from polyad.solvers.constraints.base import TRACE, Constraint

# Passes over the components in one update of a mode. They reuse its MTTKRP, which costs far more.
HALS_PASS_COUNT = 3


@dataclass(frozen=True)
class HALSConstraint(Constraint):
    """A lower bound on all entries, unimodality of each column, or both.

    Attributes:
        lower_bound: 0 for non-negativity, or −∞ for no bound.
        is_unimodal: Whether each column must increase to a single peak, and then decrease.
    """

    lower_bound: float = -inf
    is_unimodal: bool = False

    def __post_init__(self) -> None:
        """Derive `name` and `is_slice_separable` from `lower_bound` and `is_unimodal`."""
        names = []
        if self.lower_bound == 0:
            names.append("nonnegative")
        if self.is_unimodal:
            names.append("unimodal")
        object.__setattr__(self, "name", " ".join(names))
        object.__setattr__(self, "is_slice_separable", not self.is_unimodal)

    @property
    def is_nonnegativity(self) -> bool:
        """True if `lower_bound` is 0, and unimodality is not required."""
        return self.lower_bound == 0 and not self.is_unimodal

    def bind_to_mode(
        self, layout: Layout, mode: int, rank: int, dtype: np.dtype[Any]
    ) -> Constraint:
        """Return this constraint, or raise `InputError` if `dtype` is complex."""
        if dtype.kind == "c":
            raise InputError(
                f"X is complex, so its {layout.format_mode_name(mode)} cannot be {self.name}: "
                "complex numbers have no order. Fit abs(X), or drop the constraint."
            )
        return self

    def combine_with(self, other: Constraint) -> Constraint | None:
        """Return `other` plus this lower bound and any unimodality, or None if unsupported."""
        return other.combine_with_bounds(self.lower_bound, is_unimodal=self.is_unimodal)

    def combine_with_bounds(self, lower_bound: float, *, is_unimodal: bool) -> Constraint:
        """Return the constraint with the larger lower bound, which is unimodal if either is."""
        return HALSConstraint(max(lower_bound, self.lower_bound), is_unimodal or self.is_unimodal)

    def get_column_constraint(self) -> Constraint:
        """Return `self`, since bounds and unimodality apply to each column separately."""
        return self

    def update_factor(self, gram: Array, mttkrp: Array, factor_t: Array) -> Array:
        """Run HALS on a copy of `factor_t`. A column that would be zero gets a negligible scale."""
        gram = gram.reshape(*gram.shape[:2], -1)
        updated = np.array(factor_t, float, order="C")
        zero_row_count = self._run_hals(gram, mttkrp, updated)
        if zero_row_count:
            self._restore_zero_rows(gram, mttkrp, factor_t, updated)
        return updated

    def _run_hals(self, gram: Array, mttkrp: Array, factor_t: Array) -> int:
        """Update `factor_t` in place by the compiled HALS kernel, and count its all-zero rows.

        `gram` has shape (S·R, R, I) or (S·R, R, 1), and the other arrays (S·R, I).
        """
        kernels = load_kernels("solvers.constraints")
        gram = np.ascontiguousarray(gram)
        mttkrp = np.ascontiguousarray(mttkrp)
        if self.is_unimodal:
            return int(kernels.run_unimodal_hals(gram, mttkrp, factor_t, self.lower_bound))
        pass_count = HALS_PASS_COUNT if gram.shape[1] > 1 else 1  # One pass is exact at rank 1.
        return int(kernels.run_bounded_hals(gram, mttkrp, factor_t, self.lower_bound, pass_count))

    def _restore_zero_rows(
        self, gram: Array, mttkrp: Array, previous_factor_t: Array, factor_t: Array
    ) -> None:
        """Overwrite each all-zero row of `factor_t` with a feasible row of negligible norm.

        Its direction is the projection of that row of |previous_factor_t|. Its component's norm is
        about `TRACE` times the scale of the data. The shapes are those of `_run_hals`.
        """
        row_indices = np.arange(len(factor_t))
        gram_diagonal = gram[row_indices, row_indices % gram.shape[1]].max(axis=1)
        other_mode_norms = np.sqrt(gram_diagonal + 1e-290)
        data_scale = (abs(mttkrp).max(axis=1) / other_mode_norms).max()
        component_norm = TRACE * (data_scale or TRACE**3)
        is_zero = ~factor_t.any(axis=1)
        directions = abs(previous_factor_t[is_zero])
        self._run_hals(np.ones((len(directions), 1, 1)), directions.copy(), directions)
        # Momentum can cancel the component exactly in another mode, whose norm is then zero.
        scales = np.where(other_mode_norms > 1e-140, component_norm / other_mode_norms, 1)
        factor_t[is_zero] = scales[is_zero, None] * normalize_rows(directions)[0]

    def project_factor(self, factor_t: Array) -> Array:
        """Project each row of `factor_t` on the feasible set, as a rank-one problem with Γ = 1."""
        return self.update_factor(np.ones((len(factor_t), 1)), factor_t, factor_t)

    def solve_factor(self, gram: Array, mttkrp: Array) -> Array:
        """Solve each slice's non-negative least squares by Lawson and Hanson's active-set method.

        The design matrix is a square root of the slice's Γ, without its numerical null space.
        `gram` has shape (R, R) or (R, R, I), and `mttkrp` and the result (R, I).
        """
        eigenvalues, eigenvectors = np.linalg.eigh(get_slice_grams(gram))
        is_nonzero = eigenvalues > 1e-14 * eigenvalues[..., -1:]
        singular_values = np.sqrt(np.where(is_nonzero, eigenvalues, 1))
        targets = np.vecmat(mttkrp.T, eigenvectors) * is_nonzero / singular_values
        designs = (eigenvectors * (singular_values * is_nonzero)[..., None, :]).mT
        designs = np.broadcast_to(designs, (len(targets), *designs.shape[-2:]))
        solutions = [
            scipy.optimize.nnls(design, target, maxiter=30 * len(target))[0]
            for design, target in zip(designs, targets, strict=True)
        ]
        return np.array(solutions).T
