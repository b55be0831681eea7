"""The interface of constraints on the factor of one mode.

A transposed factor `factor_t` has shape (R, I), or (S·R, I) for S stacked starts. `gram` and
`mttkrp` are the two sides Γ and M of the mode's normal equations. `mttkrp` has the shape of
`factor_t`, and `gram` has shape (S·R, R), or (S·R, R, I) if each slice has a different Γ.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np

from polyad.algebra import Array, build_real_basis, get_identity_matrix
from polyad.models.layout import Layout
from polyad.problems.grams import solve_normal_equations
from polyad.tensors.protocol import Tensor

# The minimum scale of a column (unrelated to the matrix trace). A component with nothing to fit is
# scaled by this rather than by zero, so that it keeps its direction and can recover.
TRACE = 1e-18

# The default `solve_factor` iterates to nearly machine precision, since its result is final.
MAX_SOLVE_ITERATIONS = 10_000
SOLVE_RTOL = 1e-12


class Constraint(ABC):
    """A set of feasible factors, which is closed under scaling a column by a positive number.

    Attributes:
        name: The name that users see.
        is_sign_sensitive: Whether multiplying a column by a sign or a phase can make it infeasible.
        is_slice_separable: Whether it constrains each slice independently, so that new slices can
            be scored.
        enforces_orthogonality: Whether it makes the components orthogonal, which satisfies any
            limit on coherence.
        lower_bound: The lower bound of every free entry.
        fixed_factor_t: The fixed columns as unit rows, with zero rows for free columns, of shape
            (R, I). They set the order of the components. None if no column is fixed.
        has_generators: Whether each column is a multiple of (1, z, z², …) for a generator z.
        key: Identifies it in a saved fit if it is not registered, and is not known by `name`.
    """

    name: str
    is_sign_sensitive: ClassVar[bool] = True
    is_slice_separable = False
    enforces_orthogonality = False
    lower_bound = -np.inf
    fixed_factor_t: Array | None = None
    has_generators: ClassVar[bool] = False
    key: str | None = None

    def __eq__(self, other: object) -> bool:
        """Return True if `other` has the same class and equal attributes, arrays included."""
        if type(other) is not type(self):
            return NotImplemented
        attributes, other_attributes = vars(self), vars(other)
        return attributes.keys() == other_attributes.keys() and all(
            np.array_equal(value, other_attributes[name]) for name, value in attributes.items()
        )

    def __hash__(self) -> int:
        return hash(type(self))

    @property
    def is_nonnegativity(self) -> bool:
        """True if it requires entries ≥ 0, and nothing else. The base class returns False."""
        return False

    @property
    def is_fully_fixed(self) -> bool:
        """True if every column is fixed."""
        return self.fixed_factor_t is not None and bool(self.fixed_factor_t.any(axis=1).all())

    @property
    def fixed_matrix(self) -> Array | None:
        """The (I, R) matrix that a saved fit stores for it, with NaN in free columns, if any.

        The base class fixes no columns, and returns None.
        """
        return None

    def require_registered(self) -> None:  # noqa: B027 (an optional hook)
        """Raise `InputError` if this stands for an unregistered constraint of a saved fit.

        The base class does nothing.
        """

    def with_fitted_factor(self, factor: Array) -> "Constraint":
        """Return the constraint with any fixed columns taken from `factor`, of shape (I, R).

        The base class fixes no columns, and returns `self`.
        """
        return self

    @property
    def is_equality(self) -> bool:
        """True if it removes degrees of freedom, so that `compute_tangents` applies."""
        return self.enforces_orthogonality or self.fixed_factor_t is not None

    def bind_to_mode(
        self, layout: Layout, mode: int, rank: int, dtype: np.dtype[Any]
    ) -> "Constraint":
        """Return the constraint on the observed slices of `mode`, for this layout and dtype.

        The base class checks nothing, and returns `self`.

        Raises:
            InputError: If no factor with `rank` columns can satisfy it there.
        """
        return self

    @abstractmethod
    def update_factor(self, gram: Array, mttkrp: Array, factor_t: Array) -> Array:
        """Return a feasible transposed factor whose loss is at most that of a feasible `factor_t`.

        Args:
            gram: Γ for S stacked starts, of shape (S·R, R), or (S·R, R, I) with one per slice.
            mttkrp: The right-hand side of the normal equations, of shape (S·R, I).
            factor_t: The current transposed factor, of shape (S·R, I).
        """

    def project_factor(self, factor_t: Array) -> Array:
        """Return a feasible transposed factor near `factor_t`, of the same shape (R, I)."""
        return self.update_factor(np.eye(len(factor_t)), factor_t, factor_t)

    def combine_with(self, other: "Constraint") -> "Constraint | None":
        """Return one constraint that imposes both this and `other`, or None if unsupported.

        The base class always returns None.
        """
        return None

    def combine_with_bounds(self, lower_bound: float, *, is_unimodal: bool) -> "Constraint | None":
        """Return this constraint plus `lower_bound` and any unimodality, or None if unsupported.

        The base class always returns None.
        """
        return None

    def get_column_constraint(self) -> "Constraint | None":
        """Return the constraint on a single column, or None if it does not apply to one alone.

        The base class always returns None.
        """
        return None

    def on_slices(self, slice_indices: Array) -> "Constraint":
        """Return the constraint on the subset or resample `slice_indices` of the mode's slices.

        The base class does not depend on the slices, and returns `self`.
        """
        return self

    def with_whitener(self, whitener: Array) -> "Constraint | None":
        """Return the equivalent constraint on `whitener @ factor`, or None if unsupported.

        The base class always returns None.
        """
        return None

    def compute_enclosing_basis(self, factor_t: Array) -> Array | None:
        """Return an orthonormal basis (I, K) that spans the factor's columns and their tangents.

        Returns None if the constraint has no such basis with few columns.

        The base class always returns None.
        """
        return None

    def insert_unobserved(self, layout: Layout, mode: int, factor_t: Array) -> Array:
        """Extend a transposed unit factor from the observed slices of `mode` to shape (R, I).

        The new entries are zero unless the constraint determines them, which raises a row's norm.
        """
        return layout.insert_unobserved(mode, factor_t, axis=1)

    def compute_guaranteed_start(self, tensor: Tensor, mode: int, rank: int) -> list[Array] | None:
        """Return the transposed unit factors of a model with a proven error bound, or None.

        The bound holds if this constraint, on `mode`, is the only one.

        The base class always returns None.
        """
        return None

    def compute_tangents(self, factor_t: Array) -> Array:
        """Return K directions whose real combinations keep an equality constraint to first order.

        They have shape (R, I, K), for a transposed unit factor of shape (R, I). They include the
        scaling of each column, and by default nothing else.
        """
        column_scalings = build_real_basis(len(factor_t), factor_t.dtype)
        return np.asarray(factor_t[..., None] * column_scalings[:, None])

    def solve_factor(self, gram: Array, mttkrp: Array) -> Array:
        """Return the optimal feasible transposed factor, for a constraint `is_slice_separable`.

        By default `update_factor` is iterated to convergence, from the projected unconstrained
        solution. `gram` has shape (R, R) or (R, R, I), and `mttkrp` and the result (R, I).
        """
        factor_t = self.project_factor(solve_normal_equations(gram, mttkrp))
        for _ in range(MAX_SOLVE_ITERATIONS):
            previous_factor_t = factor_t
            factor_t = self.update_factor(gram, mttkrp, factor_t.copy())
            if abs(factor_t - previous_factor_t).max() <= SOLVE_RTOL * abs(factor_t).max():
                break
        return factor_t


class ColumnConstraint(Constraint):
    """A constraint on each column independently. A subclass supplies its proximal map, `best`."""

    @abstractmethod
    def best(self, targets: Array, weights: Array) -> Array:
        """Return, for each target, the feasible a that minimizes Σ weights·|a|² − 2 Re aᴴ·target.

        This is the weighted projection of target / weights on the feasible set.

        Args:
            targets: One target per row, of shape (K, I). The result has the same shape.
            weights: Non-negative weights, of shape (K, I) or (K, 1).
        """

    def update_factor(self, gram: Array, mttkrp: Array, factor_t: Array) -> Array:
        """Run one HALS pass: fit each column in turn, by `best`, to the residual of the others."""
        rank = gram.shape[1]
        size = factor_t.shape[1]
        grams = gram.reshape(len(factor_t) // rank, rank, rank, -1)
        updated = np.array(factor_t).reshape(-1, rank, size)
        rhs = np.array(mttkrp).reshape(-1, rank, size)
        for r, other_components in enumerate(1 - get_identity_matrix(rank)):
            targets = rhs[:, r] - (grams[:, r] * other_components[:, None] * updated).sum(axis=1)
            updated[:, r] = self.best(targets, grams[:, r, r].real)
        return updated.reshape(factor_t.shape)

    def project_factor(self, factor_t: Array) -> Array:
        """Return the nearest feasible vector to each row of `factor_t`, by `best` at weight 1."""
        return self.best(factor_t, np.ones((len(factor_t), 1)))

    def get_column_constraint(self) -> Constraint:
        """Return `self`, since this constraint applies to each column separately."""
        return self


Constraints = Mapping[int, Constraint]
"""The constraint of each constrained mode."""

UNCONSTRAINED: Constraints = MappingProxyType({})
"""No constraints. It is immutable, so that it can be a default argument."""
