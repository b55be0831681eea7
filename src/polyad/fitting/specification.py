"""The definition of a model, which a fit stores and from which every refit starts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import index
from typing import Any, Self

import numpy as np

from polyad.algebra import Array
from polyad.errors import InputError
from polyad.fitting.cp.constraints import (
    Regularizers,
    combine_constraints,
    get_constraint_key,
    load_constraint,
)
from polyad.fitting.losses.base import Loss
from polyad.fitting.losses.names import LOSSES
from polyad.fitting.records import Record, build_field_error, parse_nonnegative
from polyad.models.cp import CPModel
from polyad.models.layout import Layout
from polyad.solvers.constraints.base import Constraint
from polyad.solvers.constraints.fixed import Fixed


@dataclass(frozen=True, eq=False)
class ModelSpecification:
    """The ranks, constraints, loss and penalties that define a model, in the caller's units.

    A fit stores one as `fit.specification`, and so does its file. Validation and `transform`
    start from it.

    Attributes:
        ranks: The number of columns of each mode's factor. For CP and PARAFAC2 they are equal.
            A Tucker mode that is not truncated has None.
        regularizers: For each constrained mode, its constraint objects in the order given.
        loss: The key under which the loss is registered.
        ridge: The coefficient of the ridge penalty. None asks the solver to choose one, so a fit's
            specification always has a number: the one that was given or chosen.
        max_coherence: The limit on coherence that was requested, whether or not it was active: a
            number, "auto" or None.
        noise_covariance: For each whitened mode, the covariance of shape (Iₙ, Iₙ).
    """

    ranks: tuple[int | None, ...]
    regularizers: Regularizers = field(default_factory=dict)
    loss: str = "squares"
    ridge: float | None = 0.0
    max_coherence: float | str | None = None
    noise_covariance: Mapping[int, Array] = field(default_factory=dict)

    def __eq__(self, other: object) -> bool:
        """Compare all fields, with the noise covariances compared by their values."""
        if not isinstance(other, ModelSpecification):
            return NotImplemented
        field_names = "ranks", "regularizers", "loss", "ridge", "max_coherence"
        return (
            all(getattr(self, name) == getattr(other, name) for name in field_names)
            and self.noise_covariance.keys() == other.noise_covariance.keys()
            and all(
                np.array_equal(covariance, other.noise_covariance[mode])
                for mode, covariance in self.noise_covariance.items()
            )
        )

    def __hash__(self) -> int:
        return hash((self.ranks, self.loss, self.ridge, self.max_coherence))

    @property
    def rank(self) -> int:
        """The number of components of a CP or PARAFAC2 model."""
        return self.ranks[0] or 0

    @property
    def is_least_squares(self) -> bool:
        """Whether the loss is the squared error."""
        return self.loss in LOSSES and LOSSES[self.loss].is_least_squares

    @property
    def nonnegative_modes(self) -> set[int]:
        """The modes whose only constraint is non-negativity."""
        return {
            mode
            for mode, constraints in self.regularizers.items()
            if all(constraint.is_nonnegativity for constraint in constraints)
        }

    @property
    def fixed_modes(self) -> set[int]:
        """The modes in which every column is fixed."""
        return {
            mode
            for mode, constraints in self.regularizers.items()
            if any(constraint.is_fully_fixed for constraint in constraints)
        }

    @property
    def generator_modes(self) -> list[int]:
        """The modes whose columns are powers of a generator, in ascending order."""
        return [
            mode
            for mode, constraints in sorted(self.regularizers.items())
            if any(constraint.has_generators for constraint in constraints)
        ]

    @property
    def free_columns(self) -> dict[int, tuple[int, ...]]:
        """For each mode that is partly fixed, the indices of the columns that are not."""
        return {
            mode: tuple(np.flatnonzero(~constraint.fixed_factor_t.any(axis=1)).tolist())
            for mode, constraints in self.regularizers.items()
            for constraint in constraints
            if constraint.fixed_factor_t is not None and not constraint.is_fully_fixed
        }

    def format_constraints(self) -> dict[int, str]:
        """Return the display name of each constrained mode's combined constraint."""
        names = {}
        for mode, constraints in sorted(self.regularizers.items()):
            combined = combine_constraints(constraints)
            # Constraints that are not registered cannot be combined.
            displayed = constraints if combined is None else [combined]
            names[mode] = " ".join(constraint.name for constraint in displayed)
        return names

    def get_loss_type(self) -> type[Loss]:
        """Return the class that is registered as `loss`.

        Raises:
            InputError: If there is none, as for a fit saved by a program with a custom loss.
        """
        if self.loss not in LOSSES:
            raise InputError(
                f"The fit's loss {self.loss!r} is not registered: expected one of {list(LOSSES)}. "
                f"Set polyad.fitting.losses.names.LOSSES[{self.loss!r}] to its class."
            )
        return LOSSES[self.loss]

    def with_fitted_factors(self, factors: Sequence[Array]) -> Self:
        """Return a copy whose fixed columns are those of `factors`, each of shape (Iₙ, R)."""
        regularizers = {
            mode: tuple(constraint.with_fitted_factor(factors[mode]) for constraint in constraints)
            for mode, constraints in self.regularizers.items()
        }
        return replace(self, regularizers=regularizers)

    def to_record(self) -> Record:
        """Return the header field `specification` and its arrays: names and numbers, no code."""
        arrays = {
            f"noise_covariance_{mode}": covariance
            for mode, covariance in self.noise_covariance.items()
        }
        entries: dict[int, list[dict[str, str]]] = {}
        for mode, constraints in self.regularizers.items():
            entries[mode] = [
                {"key": get_constraint_key(constraint), "name": constraint.name}
                for constraint in constraints
            ]
            for constraint in constraints:
                if constraint.fixed_matrix is not None:
                    arrays[f"fixed_{mode}"] = constraint.fixed_matrix
        fields = {
            "ranks": self.ranks,
            "regularizers": entries,
            "loss": self.loss,
            "ridge": self.ridge,
            "max_coherence": _parse_max_coherence(self.max_coherence),
        }
        return Record({"specification": fields}, arrays)

    @classmethod
    def from_record(cls, record: Record, layout: Layout) -> Self:
        """Return the specification that `to_record` stored, for data with this `layout`."""
        ranks = record.read_field("specification.ranks", _parse_ranks, "a list of ranks")
        if len(ranks) != len(layout.shape):
            raise build_field_error("specification.ranks", f"{len(layout.shape)} ranks", ranks)
        entries = record.read_field(
            "specification.regularizers",
            lambda value: _parse_regularizer_entries(value, layout),
            'a non-empty list of {"key": ..., "name": ...} for each constrained mode',
        )

        def read_constraint(mode: int, key: str, name: str) -> Constraint:
            """Return the constraint of `mode` that was stored under `key`, with display `name`."""
            if key != Fixed.key:
                return load_constraint(key, name)
            shape = layout.shape[mode], ranks[mode]
            return Fixed(record.read_array(f"fixed_{mode}", shape, "fc"))

        return cls(
            ranks=ranks,
            regularizers={
                mode: tuple(read_constraint(mode, key, name) for key, name in mode_entries)
                for mode, mode_entries in entries.items()
            },
            loss=record.read_field("specification.loss", _parse_text, "the name of a loss"),
            ridge=record.read_nonnegative("specification.ridge"),
            max_coherence=record.read_field(
                "specification.max_coherence", _parse_max_coherence, 'a number >= 0, "auto" or null'
            ),
            noise_covariance={
                mode: record.read_array(f"noise_covariance_{mode}", (size, size), "fc")
                for mode, size in enumerate(layout.shape)
                if f"noise_covariance_{mode}" in record.arrays
            },
        )


def get_specification(fit_or_model: Any, model: CPModel) -> ModelSpecification:
    """Return the `ModelSpecification` (ranks, loss and constraints) of a fit.

    For a model that is not a fit, it is unconstrained least squares at the rank of `model`.
    """
    specification = getattr(fit_or_model, "specification", None)
    return specification or ModelSpecification((model.rank,) * len(model.shape))


def _parse_ranks(values: Any) -> tuple[int | None, ...]:
    """Return a JSON list of integers and nulls as a tuple, or raise TypeError."""
    return tuple(None if value is None else index(value) for value in values)


def _parse_text(value: Any) -> str:
    """Return `value` if it is a string, or raise TypeError."""
    if not isinstance(value, str):
        raise TypeError(value)
    return value


def _parse_max_coherence(value: Any) -> float | str | None:
    """Return `value` if it is None or "auto", or else as a validated finite float ≥ 0."""
    return value if value is None or value == "auto" else parse_nonnegative(value)


def _parse_regularizer_entries(value: Any, layout: Layout) -> dict[int, list[tuple[str, str]]]:
    """Parse the JSON field `regularizers` into each constraint's (key, display name), by mode."""
    if not all(value.values()):
        raise ValueError(value)
    return {
        layout.resolve_mode(int(mode)): [
            (_parse_text(entry["key"]), _parse_text(entry["name"])) for entry in entries
        ]
        for mode, entries in value.items()
    }
