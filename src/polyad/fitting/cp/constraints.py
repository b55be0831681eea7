"""The registry of constraints, and the parsing and validation of the argument `constraints`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from polyad import checks
from polyad.algebra import Array
from polyad.errors import InputError
from polyad.models.layout import Layout
from polyad.problems.validated_data import ValidatedData
from polyad.problems.whitening import Whitening
from polyad.solvers.constraints.base import Constraint, Constraints
from polyad.solvers.constraints.fixed import Fixed
from polyad.solvers.constraints.hals import HALSConstraint
from polyad.solvers.constraints.orthogonal import OrthogonalConstraint
from polyad.solvers.constraints.vandermonde import VandermondeConstraint
from polyad.summary import format_list

# The keys are what callers pass and saved fits record. A constraint's `name` is only displayed.
CONSTRAINTS: dict[str, Constraint] = {
    "nonnegative": HALSConstraint(lower_bound=0.0),
    "unimodal": HALSConstraint(is_unimodal=True),
    "nonnegative unimodal": HALSConstraint(lower_bound=0.0, is_unimodal=True),
    "orthogonal": OrthogonalConstraint(),
    "vandermonde": VandermondeConstraint(),
}

ConstraintsByMode = str | Mapping[Any, Any] | None
"""The argument `constraints`: one name for all modes, or a mapping keyed by mode number or name."""
Regularizers = Mapping[int, tuple[Constraint, ...]]
"""The constraint objects of each constrained mode, before they are combined and bound to data."""


@dataclass(frozen=True)
class UnregisteredConstraint(Constraint):
    """The placeholder for a saved fit's constraint whose `key` is not in `CONSTRAINTS`."""

    name: str
    key: str = ""

    def require_registered(self) -> None:
        """Always raise `InputError`, since a saved fit's `key` is not in `CONSTRAINTS`."""
        raise InputError(
            f"The fit's constraint {self.key!r} is not registered: expected one of "
            f"{list(CONSTRAINTS)}. Set polyad.fitting.cp.constraints.CONSTRAINTS[{self.key!r}] to "
            "the constraint, and load the fit again."
        )

    def get_column_constraint(self) -> Constraint:
        """Return `self`, so that it can be displayed on the free columns of a `Fixed`."""
        return self

    def update_factor(self, gram: Array, mttkrp: Array, factor_t: Array) -> Array:
        """Always raise `InputError`, since an unregistered constraint cannot be imposed."""
        self.require_registered()
        return factor_t


def get_constraint_key(constraint: Constraint) -> str:
    """Return the key that identifies `constraint` in a saved fit.

    That is its key in `CONSTRAINTS`, or else its own `key` or `name`. A name that is the key of
    another constraint is qualified by the class, so that loading cannot substitute that one.
    """
    for key, registered in CONSTRAINTS.items():
        if registered is constraint:
            return key
    if constraint.key is not None:
        return constraint.key
    for key, registered in CONSTRAINTS.items():
        if registered == constraint:  # A copy, as of a pickled fit.
            return key
    if constraint.name in CONSTRAINTS or constraint.name == Fixed.key:
        return f"{type(constraint).__name__}:{constraint.name}"
    return constraint.name


def load_constraint(key: str, name: str) -> Constraint:
    """Return the constraint registered as `key`, or a placeholder that is displayed as `name`."""
    return CONSTRAINTS[key] if key in CONSTRAINTS else UnregisteredConstraint(name, key)


def parse_regularizers(raw_constraints: Any, layout: Layout) -> Regularizers:
    """Convert the argument `constraints` to a tuple of constraint objects for each mode number.

    Args:
        raw_constraints: None, a name for all modes, or a mapping from a mode's number or name to
            None, a name, a `Constraint`, or a list, tuple or set of names and `Constraint`s.
        layout: Resolves the names of modes.
    """
    if isinstance(raw_constraints, str):
        raw_constraints = dict.fromkeys(range(len(layout.shape)), raw_constraints)
    if not isinstance(raw_constraints, Mapping | None):
        raise InputError(
            'constraints must be a name such as "nonnegative" or a dict such as '
            f'{{0: "orthogonal"}}, but is {raw_constraints!r}.'
        )
    regularizers = {}
    for mode, value in layout.resolve_mode_keys("constraints", raw_constraints or {}).items():
        if value is not None:
            is_collection = isinstance(value, list | tuple | set) and len(value) > 0
            items = value if is_collection else [value]
            mode_name = layout.format_mode_name(mode)
            regularizers[mode] = tuple(_parse_constraint(item, mode_name) for item in items)
    return regularizers


def validate_constraints(
    raw_constraints: Any, data: ValidatedData, rank: int, solver: str
) -> Constraints:
    """Return the argument `constraints` as one constraint per mode, bound to `data.problem`.

    Raises:
        InputError: If a constraint is invalid, `solver` supports none, or some component is
            fixed in every mode.
    """
    has_constraints = raw_constraints and isinstance(raw_constraints, str | Mapping)
    if has_constraints and solver not in ("auto", "als"):
        raise InputError(f'With constraints, solver must be "auto" or "als", but is {solver!r}.')
    constraints = bind_constraints(
        raw_constraints, data.layout, rank, data.problem.dtype, data.whitening
    )
    fixed_column_masks = [
        constraint.fixed_factor_t.any(axis=1)
        for constraint in constraints.values()
        if constraint.fixed_factor_t is not None
    ]
    if len(fixed_column_masks) == data.problem.ndim:
        fixed_components = np.flatnonzero(np.all(fixed_column_masks, axis=0))
        if fixed_components.size:
            raise InputError(
                f"Every mode is Fixed for component {fixed_components[0]}, so only its weight is "
                "left to fit. Leave it free in one mode of constraints, or use optimal_weights."
            )
    return constraints


def bind_constraints(
    raw_constraints: Any, layout: Layout, rank: int, dtype: np.dtype[Any], whitening: Whitening
) -> Constraints:
    """Parse the argument `constraints` into one constraint per mode, in the solver's coordinates.

    Each applies to its mode's observed slices, after `whitening`.

    Raises:
        InputError: If a constraint is invalid for the mode, `rank` or `dtype`, or cannot be
            expressed on a whitened mode.
    """
    constraints = {}
    for mode, regularizers in parse_regularizers(raw_constraints, layout).items():
        combined = build_mode_constraint(regularizers, layout.format_mode_name(mode))
        constraints[mode] = combined.bind_to_mode(layout, mode, rank, dtype)
    for mode in constraints.keys() & whitening.whiteners.keys():
        whitened = constraints[mode].with_whitener(whitening.whiteners[mode])
        if whitened is None:
            raise InputError(
                f"The {layout.format_mode_name(mode)} has a noise_covariance, so it can be free or "
                f"vandermonde, but not {constraints[mode].name}. For noise that only differs in "
                "variance, use entry_weights."
            )
        constraints[mode] = whitened
    return constraints


def combine_constraints(constraints: Sequence[Constraint]) -> Constraint | None:
    """Return the one constraint that imposes all `constraints`, or None if there is none."""
    # A Fixed constraint goes first, since it takes the others as constraints on its free columns.
    combined, *others = sorted(
        constraints, key=lambda constraint: constraint.fixed_factor_t is None
    )
    for other in others:
        if other is not combined:
            intersection = combined.combine_with(other)
            if intersection is None:
                return None
            combined = intersection
    return combined


def build_mode_constraint(constraints: Sequence[Constraint], mode_name: str) -> Constraint:
    """Return the combination of one mode's `constraints`, for a solver to use.

    Raises:
        InputError: If one of them is not registered, or they cannot be combined.
    """
    for constraint in constraints:
        constraint.require_registered()
    combined = combine_constraints(constraints)
    if combined is None:
        names = format_list(repr(constraint.name) for constraint in constraints)
        raise InputError(
            f"The constraints {names} cannot be combined in {mode_name}. Combine 'nonnegative' "
            "with 'unimodal', or Fixed with a constraint on its free columns."
        )
    return combined


def _parse_constraint(value: Any, mode_name: str) -> Constraint:
    """Return `value` if it is a `Constraint`, or else the constraint registered under that name."""
    if isinstance(value, Constraint):
        if not hasattr(value, "name"):
            raise InputError(
                f"The constraint of {mode_name} must have a `name` attribute, but "
                f"{type(value).__name__} defines none."
            )
        return value
    # The error message shows only the type of anything else, which may be a large array.
    name_or_type = value if isinstance(value, str) else type(value)
    description = f"The constraint of {mode_name}, unless Fixed(matrix),"
    return CONSTRAINTS[checks.validate_choice(description, name_or_type, CONSTRAINTS)]
