"""Bounds on the error of the best CP or Tucker model, before any fitting (Ding et al.)."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf, nextafter, sqrt
from typing import Any, ClassVar

from polyad import checks
from polyad.bounds.incomplete import CompleteBlocks
from polyad.bounds.lower import (
    compute_cp_block_lower_bound,
    compute_cp_lower_bound,
    compute_cp_lower_bounds_by_rank,
    compute_tucker_lower_bound,
)
from polyad.bounds.spectra import CPSpectra, compute_rounding_slack
from polyad.fitting.tucker.ranks import Ranks, validate_ranks
from polyad.problems.input_validation import validate_data
from polyad.problems.validated_data import ValidatedData
from polyad.solvers.hooi import compute_hosvd
from polyad.summary import Summary, SummaryMixin, format_shape
from polyad.threads import thread_budget

_WEIGHTED_DATA_CLAUSE = "X has missing values or unequal weights"

BLOCK_BOUND_NOTE = f"{_WEIGHTED_DATA_CLAUSE}, so the bound comes from its complete blocks."
"""The note in a summary whose lower bound comes from fully observed blocks."""

NO_USEFUL_BOUND_NOTE = (
    f"{_WEIGHTED_DATA_CLAUSE}, and its complete blocks give no useful lower bound."
)
"""The note in a summary if that bound is zero, or far below the model's error."""

BYTES_PER_RANK = 1000
"""The approximate memory of one rank's `CPBounds`, for rejecting an excessive `max_rank`."""


def to_squared_lower_bound(relative_error: float, norm: float) -> float:
    """Return (`relative_error` · `norm`)², rounded down so that it stays a finite lower bound."""
    distance = relative_error * norm
    return nextafter(min(distance * distance, sys.float_info.max), 0)


def to_squared_upper_bound(relative_error: float, norm: float) -> float:
    """Return (`relative_error` · `norm`)², rounded up so that underflow does not make it 0."""
    if not (relative_error and norm):
        return 0.0
    distance = relative_error * norm
    return nextafter(distance * distance, inf)


def to_relative_lower_bound(data: ValidatedData, squared_error: float) -> float:
    """Convert a lower bound on the squared error of `data.problem` to one on ‖X − M‖ / ‖X‖.

    It is lowered so that it also holds for a model that is rounded to the dtype of the results.
    """
    return max(float(data.to_relative_error(squared_error)) - data.relative_rounding_error, 0.0)


def to_relative_upper_bound(data: ValidatedData, squared_error: float) -> float:
    """Convert an upper bound on the squared error of complete `data` to one on ‖X − M‖ / ‖X‖.

    It is raised so that it also holds for a model that is rounded to the dtype of the results.
    """
    squared_norm = data.tensor.squared_norm
    if not squared_norm:
        return 0.0
    return sqrt(squared_error / squared_norm) + data.relative_rounding_error


@dataclass(frozen=True, eq=False, repr=False)
class Bounds(SummaryMixin):
    """Bounds on the squared error J_opt of the best model of given ranks: lower ≤ J_opt ≤ upper.

    With missing values or weights, `lower` comes from complete blocks, and `upper` is None.

    Attributes:
        shape: The shape of the data.
        rank: The CP rank, or the Tucker ranks.
        relative: `lower` and `upper` as relative errors, ‖X − M‖ / ‖X‖.
        norm: ‖X‖.
    """

    # The attributes that --json prints, in order.
    json_fields: ClassVar[tuple[str, ...]] = (
        "rank", "shape", "lower", "upper", "relative", "norm",
    )  # fmt: skip

    shape: tuple[int, ...]
    rank: int | tuple[int, ...]
    relative: tuple[float, float | None]
    norm: float

    @property
    def is_cp(self) -> bool:
        """Whether the bounds are for CP models, rather than Tucker models."""
        return isinstance(self.rank, int)

    @property
    def lower(self) -> float:
        """A lower bound on the squared error of every model of these ranks."""
        return to_squared_lower_bound(self.relative[0], self.norm)

    @property
    def upper(self) -> float | None:
        """An upper bound on the squared error of the best model, or None for incomplete data."""
        return self._to_squared_upper_bound(self.relative[1])

    def _to_squared_upper_bound(self, relative_error: float | None) -> float | None:
        """Convert an upper bound on the relative error to a squared error. None stays None."""
        return None if relative_error is None else to_squared_upper_bound(relative_error, self.norm)

    def build_summary(self) -> Summary:
        """Return the summary: bounds on the relative error, squared error and explained ‖X‖²."""
        relative_lower, relative_upper = self.relative
        model_text = "CP model of rank" if self.is_cp else "Tucker model of ranks"
        title = f"The best {model_text} {self.rank} of a {format_shape(self.shape)} tensor"
        max_explained = f"{100 * (1 - relative_lower**2):.4f}% of ‖X‖²"
        if relative_upper is None:
            fields = {
                "relative error": f"at least {relative_lower:.6g}",
                "squared error": f"at least {self.lower:.7g}",
                "explains": f"at most {max_explained}",
            }
            notes = [BLOCK_BOUND_NOTE if relative_lower else NO_USEFUL_BOUND_NOTE]
        else:
            fields = {
                "relative error": f"from {relative_lower:.6g} to {relative_upper:.6g}",
                "squared error": f"from {self.lower:.7g} to {self.upper:.7g}",
                "explains": f"from {100 * (1 - relative_upper**2):.4f}% to {max_explained}",
            }
            notes = []
        return Summary(title, fields, notes)


@dataclass(frozen=True, eq=False, repr=False)
class CPBounds(Bounds):
    """CP bounds, with those of Ding et al. for one mode: b0 ≤ lower ≤ upper ≤ b1 ≤ b2.

    Attributes:
        mode: The mode of `b0`, `b1` and `b2`.
        relative_b: Those three as relative errors. They are None wherever `upper` is.
    """

    # The attributes that --json prints, in order.
    json_fields: ClassVar[tuple[str, ...]] = (
        "rank", "shape", "lower", "upper", "relative", "norm", "mode", "b0", "b1", "b2",
    )  # fmt: skip

    mode: int
    relative_b: tuple[float | None, float | None, float | None]

    @property
    def b0(self) -> float | None:
        """The sum of the eigenvalues of the mode's Gram matrix after the `rank` largest."""
        relative_b0 = self.relative_b[0]
        return None if relative_b0 is None else to_squared_lower_bound(relative_b0, self.norm)

    @property
    def b1(self) -> float | None:
        """The squared error of one rank-one term for each of the mode's first `rank` slices.

        The slices are those in the basis of the eigenvectors of the mode's Gram matrix.
        """
        return self._to_squared_upper_bound(self.relative_b[1])

    @property
    def b2(self) -> float | None:
        """The squared error of one rank-one term per slice, all sharing one vector.

        The slices are the mode's first `rank`, as in `b1`, and the shared vector is in the first
        other mode. It is None above order 3.
        """
        return self._to_squared_upper_bound(self.relative_b[2])

    def build_summary(self) -> Summary:
        """Return the summary of `Bounds`, plus those of `b0`, `b1` and `b2` that are known."""
        summary = super().build_summary()
        mode_bounds = {"B0": self.b0, "B1": self.b1, "B2": self.b2}
        text = ", ".join(
            f"{name} = {bound:.7g}" for name, bound in mode_bounds.items() if bound is not None
        )
        if not text:
            return summary
        return Summary(summary.title, {**summary.fields, f"by mode {self.mode}": text})


def cp_bounds(
    X: Any,
    rank: int,
    *,
    mask: Any = None,
    entry_weights: Any = None,
    mode: int | str = -1,
    tighten: bool = False,
) -> CPBounds:
    """Bound the squared error of the best CP model of `rank`, from eigenvalues alone.

    `lower` is the largest tail over the unfoldings: the sum of the squared singular values after
    the `rank` largest. `upper` is the error of the `rank` largest singular terms of one mode's
    slices, in the basis of its eigenvectors, for the best mode. Both allow for rounding, so they
    cannot resolve a relative error below 1e-6, or 1e-4 on large data.

    Args:
        X: An array-like of order two or more. With missing values there is only `lower`.
        rank: The number of components.
        mask: True where X was observed, as in `cp`.
        entry_weights: Non-negative weights that broadcast to X, as in `cp`.
        mode: The mode for B0, B1 and B2. It does not affect `lower` or `upper`.
        tighten: Whether to raise `lower` by the split bound. That takes an optimisation, and up to
            30 times the data's memory.

    Example:
        >>> bounds = cp_bounds([[[3, 0], [0, 0]], [[0, 0], [0, 2]]], rank=1)
        >>> round(bounds.lower, 9), round(bounds.upper, 9)
        (4.0, 4.0)
    """
    rank = checks.validate_integer("rank", rank)
    with thread_budget.acquire_threads():
        data = validate_data(X, mask, entry_weights)
        mode = data.layout.resolve_mode(mode)
        if not data.is_complete:
            lower_bound = compute_cp_block_lower_bound(
                CompleteBlocks(data.problem), rank, tighten=tighten
            )
            return _build_incomplete_cp_bounds(data, rank, lower_bound, mode)
        return _compute_complete_cp_bounds(data, [rank], mode, tighten=tighten)[rank]


def cp_bounds_by_rank(
    X: Any, max_rank: int, *, mask: Any = None, entry_weights: Any = None, mode: int | str = -1
) -> dict[int, CPBounds]:
    """Return `cp_bounds` for every rank from 1 to `max_rank`, from one set of eigenvalues."""
    ranks = range(1, checks.validate_integer("max_rank", max_rank) + 1)
    checks.require_memory(
        f"Listing the bounds up to max_rank={max_rank}",
        BYTES_PER_RANK * len(ranks),
        "Lower max_rank.",
    )
    with thread_budget.acquire_threads():
        data = validate_data(X, mask, entry_weights)
        mode = data.layout.resolve_mode(mode)
        if not data.is_complete:
            lower_bounds = compute_cp_lower_bounds_by_rank(data.problem, len(ranks))
            return {
                rank: _build_incomplete_cp_bounds(data, rank, lower_bounds[rank], mode)
                for rank in ranks
            }
        return _compute_complete_cp_bounds(data, ranks, mode, tighten=False)


def _compute_complete_cp_bounds(
    data: ValidatedData, ranks: Sequence[int], mode: int, *, tighten: bool
) -> dict[int, CPBounds]:
    """Return the CP bounds of complete `data` for each of `ranks`, with B0, B1 and B2 of `mode`.

    `tighten` raises each lower bound by the split bound.
    """
    spectra = CPSpectra(data.tensor, max(ranks))
    bounds_by_rank = {}
    for rank, b2 in zip(ranks, spectra.compute_b2_bounds(mode, ranks), strict=True):
        lower_bound = compute_cp_lower_bound(spectra, rank, tighten=tighten)
        b0 = spectra.mode_subspaces[mode].compute_tail_lower_bound(rank)
        b1 = spectra.compute_b1_bound(mode, rank)
        upper_bound = min(spectra.compute_upper_bound(rank), b1)
        bounds_by_rank[rank] = CPBounds(
            shape=data.layout.shape,
            rank=rank,
            relative=(
                to_relative_lower_bound(data, lower_bound),
                to_relative_upper_bound(data, upper_bound),
            ),
            norm=data.norm,
            mode=mode,
            relative_b=(
                to_relative_lower_bound(data, b0),
                to_relative_upper_bound(data, b1),
                None if b2 is None else to_relative_upper_bound(data, max(b1, b2)),
            ),
        )
    return bounds_by_rank


def _build_incomplete_cp_bounds(
    data: ValidatedData, rank: int, lower_bound: float, mode: int
) -> CPBounds:
    """Return `CPBounds` that have only `lower_bound`, a squared error of `data.problem`."""
    return CPBounds(
        shape=data.layout.shape,
        rank=rank,
        relative=(to_relative_lower_bound(data, lower_bound), None),
        norm=data.norm,
        mode=mode,
        relative_b=(None, None, None),
    )


def tucker_bounds(
    X: Any, ranks: Ranks, *, mask: Any = None, entry_weights: Any = None, tighten: bool = False
) -> Bounds:
    """Bound the squared error of the best Tucker model of `ranks`.

    `lower` is the largest tail of any mode: the sum of the eigenvalues of its Gram matrix beyond
    its rank. `upper` is the squared error of the sequentially truncated HOSVD.

    Args:
        X: An array-like of order two or more. With missing values there is only `lower`.
        ranks: The size of the core in each mode, as in `tucker`.
        mask: True where X was observed, as in `cp`.
        entry_weights: Non-negative weights that broadcast to X, as in `cp`.
        tighten: Whether to raise `lower` by the split bound. That takes an optimisation, and up to
            30 times the data's memory.
    """
    with thread_budget.acquire_threads():
        data = validate_data(X, mask, entry_weights)
        shape = data.problem.shape
        ranks_by_mode = validate_ranks(ranks, data)
        lower_bound = compute_tucker_lower_bound(data.problem, ranks_by_mode, tighten=tighten)
        relative_upper = None
        if data.is_complete:
            tensor = data.tensor
            truncated_ranks = {n: rank for n, rank in ranks_by_mode.items() if rank < shape[n]}
            hosvd_error = compute_hosvd(tensor, truncated_ranks).compute_squared_error(tensor)
            upper_bound = hosvd_error + compute_rounding_slack(tensor)
            relative_upper = to_relative_upper_bound(data, upper_bound)
    return Bounds(
        shape=data.layout.shape,
        rank=tuple(ranks_by_mode.get(mode, size) for mode, size in enumerate(shape)),
        relative=(to_relative_lower_bound(data, lower_bound), relative_upper),
        norm=data.norm,
    )
