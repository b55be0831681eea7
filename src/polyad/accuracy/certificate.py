"""`Certificate`, the result of `certify` for a CP model, and its printed summary."""

from dataclasses import dataclass
from functools import cached_property
from math import inf, prod

import numpy as np

from polyad.accuracy.identifiability import MAX_DETERMINED_ANGLE, IdentifiabilityAnalysis
from polyad.algebra import EPS, Array
from polyad.bounds.optimality import OptimalityCertificate
from polyad.solvers.degeneracy import format_degenerate_groups
from polyad.summary import Summary, format_components, format_numbers, format_shape
from polyad.threads import thread_budget

COLLINEARITY_WARNING_COSINE = 0.99  # Above this, the summary notes that two columns are collinear.
MAX_LISTED_SLICES = 5  # The summary abbreviates a longer list of slice indices.


@dataclass(frozen=True, eq=False, repr=False)
class Certificate(OptimalityCertificate):
    """Coherence, conditioning, uniqueness and identifiability of a CP model.

    G is the (R, R) Gram matrix of the model's rank-one terms, each scaled to unit norm.

    Attributes:
        rank: The number of components, R.
        coherences: For each mode, μₙ: the largest |cosine| between two columns of its factor.
        closest_pairs: For each mode, the indices of the two columns that attain μₙ. Empty if R
            is 1.
        component_coherence: ν, the largest off-diagonal |Gₚq|. It is at most Π μₙ.
        condition_number: cond(G), which bounds the amplification of errors in the data in the
            weights. It is infinite if G is singular to working precision.
        kruskal_ranks: For each mode, a k such that every k columns are proved independent.
        kruskal_ranks_are_exact: For each mode, whether k is the Kruskal rank itself, and not
            only a lower bound on it.
        unique: True if it is proved that no other model of rank R has the same tensor, up to the
            order and scale of columns. False if that is disproved, and None if undecided.
        reason: The argument for `unique`, as a clause.
        degenerate_components: The groups of components that diverge and cancel each other.
        loss: The name of the fit's loss.
        is_least_squares: Whether that loss is the squared error. If not, the error and the
            optimality gap are None.
    """

    rank: int
    coherences: tuple[float, ...]
    closest_pairs: tuple[tuple[int, int], ...]
    component_coherence: float
    condition_number: float
    kruskal_ranks: tuple[int, ...]
    kruskal_ranks_are_exact: tuple[bool, ...]
    unique: bool | None
    reason: str
    degenerate_components: tuple[tuple[int, ...], ...]
    loss: str = "squares"
    is_least_squares: bool = True
    _identifiability: IdentifiabilityAnalysis | None = None

    @cached_property
    def angular_errors(self) -> Array | None:
        """The (R,) estimates of the components' RMS angular errors in their worst mode, in radians.

        Each is the square root of the Cramér–Rao bound on the observed entries, for noise with the
        variance and correlation of the residual. Profiles that differ by no more than that noise
        count as equal. Inequality constraints are ignored. It is None if X was not passed, or if
        the mode sizes and the rank are too large.
        """
        if self._identifiability is None:
            return None
        with thread_budget.acquire_threads():
            errors = self._identifiability.angular_errors
        if errors is None or not self._identifiability.ignores_constraints:
            return errors
        # These are overestimates, so they cannot show that a component is not determined.
        return errors if errors.max() <= MAX_DETERMINED_ANGLE else None

    @property
    def determined(self) -> Array | None:
        """An (R,) mask of the components that are not degenerate and are within 0.15 rad.

        It is based on `angular_errors`, and is None if that is.
        """
        if self.angular_errors is None:
            return None
        degenerate_indices = [index for group in self.degenerate_components for index in group]
        is_nondegenerate = ~np.isin(range(self.rank), degenerate_indices)
        return np.asarray((self.angular_errors <= MAX_DETERMINED_ANGLE) & is_nondegenerate)

    def determinacy(self) -> str:
        """Return a paragraph that states `determined`, and any slices that it ignores."""
        if self._identifiability is None:
            return "X was not passed to certify, so it is not known which components it determines."
        is_determined = self.determined
        if is_determined is None:
            return "The model is too large to tell which components the data determines."
        if self._identifiability.is_saturated:
            return (
                "The model has as many parameters as the data has entries, so nothing is left to "
                "tell components from noise, and none counts as determined."
            )
        excluded_slices_note = "".join(
            f" That leaves out {len(slice_indices)} of the slices of mode {mode} "
            f"({_format_slice_indices(slice_indices)}), "
            "which have fewer observed entries than there are components."
            for mode, slice_indices in self._identifiability.underdetermined_slices.items()
        )
        if is_determined.all():
            return (
                f"The observed data determines every component, to within {MAX_DETERMINED_ANGLE} "
                f"rad.{excluded_slices_note}"
            )
        limit_clause = (
            f"to within {MAX_DETERMINED_ANGLE} rad: noise can turn a profile further, unless a "
            "constraint holds it."
        )
        if not is_determined.any():
            return f"The observed data does not determine any component {limit_clause}"
        determined = format_components(np.flatnonzero(is_determined))
        undetermined = format_components(np.flatnonzero(~is_determined))
        return (
            f"The observed data does not determine {undetermined} (counted from 0) {limit_clause} "
            f"It does determine {determined}.{excluded_slices_note}"
        )

    @property
    def coherence(self) -> float:
        """μ = Π μₙ, the product of `coherences`, which the condition of Comon et al. uses."""
        return prod(self.coherences)

    @property
    def coherence_condition(self) -> bool:
        """Whether ν < 1/(R − 1), so that a best fit exists among models with at most this ν.

        That does not prove that the unconstrained problem has a minimum, and False proves nothing.
        """
        return self.condition_bound < inf

    @property
    def paper_condition(self) -> bool:
        """Whether μ < 1/(R − 1): the form of Comon et al., which implies `coherence_condition`."""
        return self._compute_gershgorin_radius(self.coherence) < 1

    @property
    def condition_bound(self) -> float:
        """The bound (1 + (R − 1)ν) / (1 − (R − 1)ν) on cond(G), or infinity if (R − 1)ν ≥ 1."""
        radius = self._compute_gershgorin_radius(self.component_coherence)
        return (1 + radius) / (1 - radius) if radius < 1 else inf

    def _compute_gershgorin_radius(self, coherence: float) -> float:
        """Return (R − 1)·`coherence`, rounded up: a bound on |λ − 1| for G's eigenvalues λ."""
        return (self.rank - 1) * (coherence + 8 * sum(self.shape) * EPS)

    def build_summary(self) -> Summary:
        """Return the summary: uniqueness, coherences, conditioning and any optimality gap."""
        condition_number = f"{self.condition_number:.4g}"
        if self.coherence_condition:
            condition_number += f" (at most {self.condition_bound:.4g}, by ν)"
        kruskal_ranks = [
            str(rank) if is_exact else f"≥{rank}"
            for rank, is_exact in zip(self.kruskal_ranks, self.kruskal_ranks_are_exact, strict=True)
        ]
        fields = {
            "unique": {True: "yes", False: "no", None: "undecided"}[self.unique],
            "coherence by mode": format_numbers(self.coherences),
            "component coherence": f"ν = {self.component_coherence:.4g}, μ = {self.coherence:.4g}",
            "cond(G)": condition_number,
            "Kruskal ranks": "  ".join(kruskal_ranks),
        }
        if self.angular_errors is not None:
            fields["angular errors"] = format_numbers(self.angular_errors)
        fields |= self._format_optimality_fields()

        notes = self._format_degeneracy_notes()
        if self._identifiability:
            notes.append(self.determinacy())
        notes += self._format_uniqueness_notes()
        notes += self._format_coherence_notes()
        if self.is_least_squares:
            notes += self._format_optimality_notes()
        else:
            notes.append(format_unsupported_loss_note(self.loss))
        title = f"Certificate of a CP model of rank {self.rank}, {format_shape(self.shape)}"
        return Summary(title, fields, notes)

    def _format_degeneracy_notes(self) -> list[str]:
        """Return a note that lists the degenerate groups and the remedies, if there are any."""
        if not self.degenerate_components:
            return []
        return [
            f"{format_degenerate_groups(self.degenerate_components)} Do not interpret them. "
            'Fit a lower rank, or fit again with max_coherence="auto".'
        ]

    def _format_uniqueness_notes(self) -> list[str]:
        """Return one note that states `unique`, its `reason` and what follows from it."""
        if self.unique:
            return [
                f"The model's own tensor has no other components, because {self.reason}. That "
                "does not show that the rank is right, or that the data determines them."
            ]
        if self.unique is None:
            return [
                f"Uniqueness is neither proved nor disproved: {self.reason}. "
                "Before you interpret the components, see whether other seeds give the same ones."
            ]
        return [
            f"Not unique, because {self.reason}: other components make up this model, to within "
            "its rounding. Fit a lower rank, or add data in which the components differ."
        ]

    def _format_coherence_notes(self) -> list[str]:
        """Return notes on nearly collinear columns, and on whether `coherence_condition` holds.

        The latter is omitted if the existence of a best fit has been proved in another way.
        """
        if self.rank == 1:
            return []
        notes = [
            f"Components {p} and {q} have nearly the same profile in mode {mode} "
            f"(cosine {cosine:.4f}), so noise can mix their profiles in the other modes."
            for mode, (cosine, (p, q)) in enumerate(
                zip(self.coherences, self.closest_pairs, strict=True)
            )
            if cosine > COLLINEARITY_WARNING_COSINE
            and self.shape[mode] > 1
            and self.unique is not False
        ]
        if self.best_exists:
            return notes
        threshold = f"1/(R−1) = {1 / (self.rank - 1):.4g}"
        if self.coherence_condition:
            notes.append(
                f"ν is below {threshold}, so a best fit exists among models whose components are "
                f"as far apart, and cond(G) is at most {self.condition_bound:.4g} in all of them."
            )
        else:
            notes.append(
                f"The components overlap too much (ν is not below {threshold}) for the test that "
                "a best fit exists. That proves nothing against the model: go by cond(G)."
            )
        return notes


def _format_slice_indices(slice_indices: Array) -> str:
    """Join the first `MAX_LISTED_SLICES` indices with commas, and add "and more" for any others."""
    text = ", ".join(map(str, slice_indices[:MAX_LISTED_SLICES]))
    return f"{text} and more" if len(slice_indices) > MAX_LISTED_SLICES else text


def format_unsupported_loss_note(loss: str) -> str:
    """Return the note that a fit under the loss named `loss` has no optimality gap."""
    return f"The bounds are those of least squares, so they are left out for the {loss} loss."
