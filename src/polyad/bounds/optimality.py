"""The optimality gap: how far a model's error can be above the minimum for its ranks."""

from dataclasses import dataclass

import numpy as np

from polyad.bounds.api import BLOCK_BOUND_NOTE, NO_USEFUL_BOUND_NOTE, to_squared_lower_bound
from polyad.bounds.lower import compute_tucker_lower_bound
from polyad.bounds.proof import OptimalityProof
from polyad.models.tucker import TuckerModel
from polyad.problems.validated_data import ValidatedData
from polyad.summary import Summary, SummaryMixin, format_shape

MAX_OPTIMAL_GAP = 1e-5
"""A model with a smaller gap is reported as globally optimal. Rounding keeps a gap above 0."""

MAX_INFORMATIVE_GAP = 0.95
"""With a larger gap, the lower bound is too weak to be useful."""


@dataclass(frozen=True)
class ErrorMeasurement:
    """A model's error on its data, with a lower bound on that of any model of the same ranks.

    Attributes:
        relative_error: ‖X − M‖ / ‖X‖.
        relative_lower_bound: A lower bound on the relative error.
        norm: ‖X‖.
        best_exists: Whether it is proved that some model attains the infimum of the error.
        is_exact: Whether the error is no more than rounding error.
        is_complete: Whether the data has no missing entries or unequal weights.
        is_tightened: Whether the bound was computed with `tighten=True`.
    """

    relative_error: float
    relative_lower_bound: float
    norm: float
    best_exists: bool
    is_exact: bool
    is_complete: bool
    is_tightened: bool

    @classmethod
    def from_squared_errors(
        cls, data: ValidatedData, squared_error: float, proof: OptimalityProof, tighten: bool
    ) -> "ErrorMeasurement":
        """Convert `squared_error` and `proof`'s bound on `data.problem` to relative errors."""
        return cls(
            relative_error=float(data.to_relative_error(squared_error)),
            relative_lower_bound=float(data.to_relative_error(proof.lower_bound)),
            norm=data.norm,
            best_exists=proof.best_exists,
            is_exact=squared_error <= 4 * data.exact_fit_threshold,
            is_complete=data.is_complete,
            is_tightened=tighten,
        )


@dataclass(frozen=True, eq=False, repr=False)
class OptimalityCertificate(SummaryMixin):
    """The error and the optimality gap of a model. Each property is None if X was not given.

    Attributes:
        shape: The shape of the model.
        measurement: The model's error and the lower bound, or None if X was not given.
    """

    shape: tuple[int, ...]
    measurement: ErrorMeasurement | None

    @property
    def relative_error(self) -> float | None:
        """The relative error ‖X − M‖ / ‖X‖ of the model M."""
        return None if self.measurement is None else self.measurement.relative_error

    @property
    def lower_bound(self) -> float | None:
        """A lower bound on the squared error of any model of the same ranks."""
        if self.measurement is None:
            return None
        return to_squared_lower_bound(self.measurement.relative_lower_bound, self.measurement.norm)

    @property
    def gap(self) -> float | None:
        """1 − lower_bound/J: the largest fraction of its squared error J that can be removed.

        It is 0 for a model that is exact to within rounding error.
        """
        measurement = self.measurement
        if measurement is None:
            return None
        if measurement.is_exact:
            return 0.0
        return max(1 - (measurement.relative_lower_bound / measurement.relative_error) ** 2, 0.0)

    @property
    def is_optimal(self) -> bool | None:
        """True if the gap is below 1e-5. None means not proved, which is no evidence of a flaw."""
        return True if self.gap is not None and self.gap < MAX_OPTIMAL_GAP else None

    @property
    def best_exists(self) -> bool | None:
        """True if it is proved that the unconstrained minimum error is attained, or else None."""
        return True if self.measurement is not None and self.measurement.best_exists else None

    def proof(self) -> str:
        """Return the text that states what is proved of a model for which `is_optimal` holds."""
        if self.measurement is not None and self.measurement.is_exact:
            return "The model fits the data exactly, but for rounding."
        existence_clause = ", and a best fit exists" if self.best_exists else ""
        return (
            f"Proved: no other model of this rank fits better, to within {MAX_OPTIMAL_GAP:g} of "
            f"its squared error. So it is globally optimal{existence_clause}. That does not show "
            "that the rank is right."
        )

    def _format_optimality_fields(self) -> dict[str, str]:
        """Return the summary's fields "relative error" and "gap", or none if X was not given."""
        measurement = self.measurement
        if measurement is None:
            return {}
        error_text = (
            f"{measurement.relative_error:.6g} "
            f"(no model of this size is below {measurement.relative_lower_bound:.6g})"
        )
        return {"relative error": error_text, "gap": f"{self.gap:.3g}"}

    def _format_optimality_notes(self) -> list[str]:
        """Return the summary's note that interprets the gap, or none if X was not given."""
        measurement = self.measurement
        gap = self.gap
        if measurement is None or gap is None:
            return []
        if self.is_optimal:
            return [self.proof()]
        if not measurement.is_complete and gap > MAX_INFORMATIVE_GAP:
            return [NO_USEFUL_BOUND_NOTE]
        advice = "" if measurement.is_tightened else " tighten=True may narrow that."
        gap_percent = np.ceil(1e4 * gap) / 100  # Rounded up, so that the statement stays true.
        note = f"A better model could remove at most {gap_percent:g}% of the squared error.{advice}"
        return [note if measurement.is_complete else f"{note} {BLOCK_BOUND_NOTE}"]


@dataclass(frozen=True, eq=False, repr=False)
class TuckerCertificate(OptimalityCertificate):
    """The error of a Tucker model, and how far it can be above the minimum for its `ranks`."""

    ranks: tuple[int, ...]

    def build_summary(self) -> Summary:
        """Return the summary: the relative error, and the optimality gap with its meaning."""
        title = f"Certificate of a Tucker model of ranks {self.ranks}, {format_shape(self.shape)}"
        return Summary(title, self._format_optimality_fields(), self._format_optimality_notes())


def measure_tucker_error(
    model: TuckerModel, data: ValidatedData, *, tighten: bool
) -> ErrorMeasurement:
    """Return the error of a Tucker `model` on `data`, with the lower bound for its ranks.

    `tighten` raises that bound by the split bound.
    """
    ranks = dict(enumerate(model.ranks))
    lower_bound = compute_tucker_lower_bound(data.problem, ranks, tighten=tighten)
    squared_error = data.problem.compute_tucker_loss(*data.to_problem_tucker(model))
    # Complete data always has a best Tucker model.
    proof = OptimalityProof(lower_bound, best_exists=data.is_complete)
    return ErrorMeasurement.from_squared_errors(data, squared_error, proof, tighten=tighten)
