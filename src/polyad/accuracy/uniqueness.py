"""Sufficient conditions for the uniqueness, and for the non-uniqueness, of a CP model."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from math import comb, sqrt

import numpy as np

from polyad.algebra import (
    Array,
    compute_gram,
    compute_hadamard_gram,
    compute_khatri_rao,
    compute_lq_triangle,
    compute_max_off_diagonal,
)

# The most operations to spend on the SVDs of all column subsets of one size in one mode. Their
# number grows combinatorially with the rank, so a more expensive size is skipped.
MAX_SUBSET_FLOPS = 3e7
SVD_OVERHEAD_FLOPS = 500  # The fixed cost of one small SVD, as a number of operations.


@dataclass(frozen=True)
class RankTolerances:
    """Thresholds on the smallest singular value of unit-norm columns, with a gap between them.

    Attributes:
        independent: Above this, the columns are linearly independent despite rounding error.
        dependent: At or below this, times the square root of their number, they are dependent to
            within rounding error. Between the two thresholds nothing is concluded.
    """

    independent: float
    dependent: float

    @classmethod
    def from_epsilon(cls, eps: float) -> "RankTolerances":
        """Return the thresholds √`eps` and 8·`eps`, for a model with machine epsilon `eps`."""
        return cls(independent=sqrt(eps), dependent=8 * eps)


@dataclass(frozen=True)
class UniquenessResult:
    """The result of `check_uniqueness`. The fields are documented in `Certificate`."""

    unique: bool | None
    reason: str
    kruskal_ranks: tuple[int, ...]
    kruskal_ranks_are_exact: tuple[bool, ...]


def check_uniqueness(
    weights: Array, factors_t: Sequence[Array], tolerances: RankTolerances
) -> UniquenessResult:
    """Decide whether a CP model is the only one of its rank with its tensor, up to scale and order.

    Uniqueness is proved by Kruskal's condition Σ kₙ ≥ 2R + d − 1, or by R = 1. It is disproved by
    a zero weight, by two components that differ in at most two modes, or by a rank-deficient
    Khatri–Rao product of all factors but one. Otherwise, or if a weight is negligible, it is
    undecided.

    Args:
        weights: (R,), non-negative.
        factors_t: The transposed unit-norm factors, of shapes (R, Iₙ).
        tolerances: The thresholds for linear dependence.
    """
    rank = len(weights)
    compressed = [compute_lq_triangle(factor_t) for factor_t in factors_t]
    kruskal_ranks, are_exact = zip(
        *(_compute_kruskal_rank(factor_t, tolerances) for factor_t in compressed), strict=True
    )
    rank_sum = sum(kruskal_ranks)
    required_sum = 2 * rank + len(factors_t) - 1

    def build_result(unique: bool | None, reason: str) -> UniquenessResult:
        """Return a `UniquenessResult` with this verdict and the computed Kruskal ranks."""
        return UniquenessResult(unique, reason, kruskal_ranks, are_exact)

    weakest = weights.argmin()
    if not weights.all():
        return build_result(False, f"component {weakest} has a weight of zero")
    if weights.min() <= tolerances.independent**1.5 * weights.max():
        return build_result(None, f"component {weakest} is lost in the rounding of the others")
    if rank == 1:
        return build_result(True, "it has one component")
    if rank_sum >= required_sum:
        return build_result(
            True, f"the Kruskal ranks sum to {rank_sum}, and {required_sum} is enough"
        )
    for find_ambiguity in (_find_rotational_ambiguity, _find_khatri_rao_deficiency):
        reason = find_ambiguity(compressed, tolerances)
        if reason is not None:
            return build_result(False, reason)
    return build_result(
        None, f"the Kruskal ranks sum to {rank_sum}, and a proof needs {required_sum}"
    )


def _compute_kruskal_rank(factor_t: Array, tolerances: RankTolerances) -> tuple[int, bool]:
    """Return a lower bound on the Kruskal rank of a factor, and whether the bound is exact.

    The Kruskal rank is the largest k such that every k rows of the unit-norm `factor_t`, of shape
    (R, I), are independent. Coherence gives a first bound. Larger k are tested in descending
    order by the SVDs of all subsets, except where that exceeds `MAX_SUBSET_FLOPS`.
    """
    rank, dimension = factor_t.shape
    upper_bound = min(rank, dimension)
    # The Gram matrix of any k rows has eigenvalues of at least 1 − (k − 1)μ. The floor on μ
    # prevents division by zero, and still allows k = R.
    coherence = max(compute_max_off_diagonal(compute_gram(factor_t)), 1 / (2 * rank))
    lower_bound = min(upper_bound, 1 + int((1 - tolerances.independent) / coherence))
    for subset_size in range(upper_bound, lower_bound, -1):
        flops = comb(rank, subset_size) * (subset_size**2 * dimension + SVD_OVERHEAD_FLOPS)
        if subset_size < rank and flops > MAX_SUBSET_FLOPS:
            continue
        subsets = factor_t[np.array(list(combinations(range(rank), subset_size)))]
        min_singular_value = np.linalg.svd(subsets, compute_uv=False)[:, -1].min()
        if min_singular_value > tolerances.independent:
            return subset_size, subset_size == upper_bound
        if min_singular_value <= tolerances.dependent * sqrt(subset_size):
            upper_bound = subset_size - 1
    return lower_bound, lower_bound == upper_bound


def _find_rotational_ambiguity(
    factors_t: Sequence[Array], tolerances: RankTolerances
) -> str | None:
    """Describe two components that are parallel in all but at most two modes, or return None.

    Their sum is essentially a matrix, whose factorization is not unique. `factors_t` are the
    transposed unit-norm factors, of shapes (R, Iₙ) with R ≥ 2.
    """
    order = len(factors_t)
    if order == 2:
        return "the components of a matrix can be rotated freely"
    grams = np.array([compute_gram(factor_t) for factor_t in factors_t])
    # Cosines only select candidates, since they cannot resolve an angle below √ε.
    collinear_mode_counts = (abs(grams) > 1 - tolerances.independent).sum(axis=0)
    for p, q in np.argwhere(np.triu(collinear_mode_counts >= order - 2, k=1)):
        parallel_modes = [
            mode
            for mode, factor_t in enumerate(factors_t)
            if np.linalg.norm(factor_t[q] - grams[mode, p, q] * factor_t[p])
            <= 2 * tolerances.dependent
        ]
        if len(parallel_modes) >= order - 2:
            modes = ", ".join(map(str, parallel_modes))
            return f"components {p} and {q} have the same profile in mode {modes}, so they can mix"
    return None


def _find_khatri_rao_deficiency(
    factors_t: Sequence[Array], tolerances: RankTolerances
) -> str | None:
    """Describe a mode for which the other factors' Khatri–Rao product has rank < R, or return None.

    That mode's factor can then change without changing the tensor. `factors_t` are the transposed
    unit-norm factors, of shapes (R, Iₙ).
    """
    rank = len(factors_t[0])
    grams = [compute_gram(factor_t) for factor_t in factors_t]
    for mode in range(len(factors_t)):
        min_eigenvalue = np.linalg.eigvalsh(compute_hadamard_gram(grams, skip_mode=mode))[0]
        if min_eigenvalue > tolerances.independent:
            continue
        # A Gram matrix cannot resolve a singular value below √ε, so form the compressed product.
        product, *other_factors_t = (f for n, f in enumerate(factors_t) if n != mode)
        for factor_t in other_factors_t:
            product = compute_lq_triangle(compute_khatri_rao([product, factor_t]))
        if np.linalg.matrix_rank(product, tol=tolerances.dependent * sqrt(rank)) < rank:
            return f"the other modes do not determine the factor of mode {mode}"
    return None
