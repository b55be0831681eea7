"""A compressed problem, with the bases that map its factors to those of the full problem."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from polyad.algebra import Array

ProblemT_co = TypeVar("ProblemT_co", covariant=True)
InnerProblemT = TypeVar("InnerProblemT")


@dataclass(frozen=True)
class Surrogate(Generic[ProblemT_co]):
    """A problem projected on orthonormal bases, as in CANDELINC.

    Attributes:
        problem: The projected problem. Its losses include the squared norm of the data outside the
            bases, and so are comparable with those of the full problem.
        bases: A matrix of shape (Iₙ, kₙ), with orthonormal columns, for each compressed mode.
    """

    problem: ProblemT_co
    bases: Mapping[int, Array] = field(default_factory=dict)

    def expand_factors(self, factors_t: Sequence[Array]) -> list[Array]:
        """Multiply the surrogate's transposed factors (R, kₙ) by the bases, to shape (R, Iₙ)."""
        return [
            factor_t @ self.bases[mode].T if mode in self.bases else factor_t
            for mode, factor_t in enumerate(factors_t)
        ]

    def project_factors(self, factors_t: Sequence[Array]) -> list[Array]:
        """Return the coordinates (R, kₙ) in the bases of full-size transposed factors (R, Iₙ)."""
        return [
            factor_t @ self.bases[mode].conj() if mode in self.bases else factor_t
            for mode, factor_t in enumerate(factors_t)
        ]

    def compose_with(self, inner: "Surrogate[InnerProblemT]") -> "Surrogate[InnerProblemT]":
        """Return `inner`, a surrogate of `self.problem`, as a surrogate of the full problem."""
        composed_bases = {
            mode: self.bases[mode] @ basis if mode in self.bases else basis
            for mode, basis in inner.bases.items()
        }
        return Surrogate(inner.problem, {**self.bases, **composed_bases})
