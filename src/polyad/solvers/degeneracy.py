"""Detection of groups of CP components that cancel each other.

The *cancellation ratio* of a group is Σ‖term‖² / ‖Σ term‖². It is at most about 1 for components
that are merely collinear, and grows without bound where no best approximation exists. A group is
*degenerate* if its ratio exceeds `DEGENERACY_THRESHOLD`.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from polyad.algebra import EPS, Array, get_identity_matrix, is_positive_definite
from polyad.summary import format_list

# Two terms of equal norm reach this cancellation ratio at a congruence of −0.9.
DEGENERACY_THRESHOLD = 10.0

# Above this ratio, a constant loss does not show that a model has converged.
MAX_CONVERGED_CANCELLATION = 1e3

# Above this ratio, rounding errors hide any further decrease of the loss.
MAX_RESOLVABLE_CANCELLATION = 1e6

# The maximum number of components added to one seed, which keeps the search at O(R²) operations.
MAX_GROUP_ADDITIONS = 16


def compute_cancellation_ratio(weights: Array, component_gram: Array) -> float:
    """Return the largest Σ‖term‖² / ‖Σ term‖² of any degenerate group, or 1 if there is none.

    Args:
        weights: The weights of the components, of shape (R,).
        component_gram: The inner products of the unit rank-one components, of shape (R, R).
    """
    groups = _search_cancelling_groups(weights, component_gram)
    return max((ratio for ratio, _ in groups), default=1.0)


def find_degenerate_groups(weights: Array, component_gram: Array) -> tuple[tuple[int, ...], ...]:
    """Return disjoint, sorted groups of the indices of components that cancel each other.

    Args:
        weights: The weights of the components, of shape (R,).
        component_gram: The inner products of the unit rank-one components, of shape (R, R).
    """
    groups = _search_cancelling_groups(weights, component_gram)
    return merge_overlapping_groups(group for _, group in groups)


def merge_overlapping_groups(groups: Iterable[Iterable[int]]) -> tuple[tuple[int, ...], ...]:
    """Merge the groups that have an index in common, and return the disjoint groups, sorted."""
    disjoint_groups: list[set[int]] = []
    for group in map(set, groups):
        overlapping = [other for other in disjoint_groups if other & group]
        disjoint_groups = [other for other in disjoint_groups if not other & group]
        disjoint_groups.append(group.union(*overlapping))
    return tuple(sorted(tuple(sorted(group)) for group in disjoint_groups))


def format_degenerate_groups(groups: Sequence[Sequence[int]]) -> str:
    """Return the sentences of a warning that list these groups of component indices.

    A group of several components cancels. A group of one lies in the missing entries.
    """
    sentences = []
    cancelling = [format_list(group) for group in groups if len(group) > 1]
    if cancelling:
        others = "".join(f", as do {group}" for group in cancelling[1:])
        sentences.append(f"Components {cancelling[0]} (counted from 0) cancel each other{others}.")
    unobserved = [group[0] for group in groups if len(group) == 1]
    if unobserved:
        noun = "components" if len(unobserved) > 1 else "component"
        sentences.append(
            f"Nearly all of {noun} {format_list(unobserved)} (counted from 0) "
            "lies where X is missing."
        )
    return " ".join(sentences)


def _search_cancelling_groups(
    weights: Array, component_gram: Array
) -> list[tuple[float, set[int]]]:
    """Find degenerate groups, which may overlap, by a greedy search from each component.

    Args:
        weights: The weights of the components, of shape (R,).
        component_gram: The inner products of the unit rank-one components, of shape (R, R).

    Returns:
        For each seed component that starts a degenerate group, the largest cancellation ratio that
        it reached, and the indices of the first group that reached both half of that and
        `DEGENERACY_THRESHOLD`.
    """
    # No cancellation ratio exceeds the inverse of the smallest eigenvalue of `component_gram`.
    shifted_gram = component_gram - get_identity_matrix(len(weights)) / DEGENERACY_THRESHOLD
    if is_positive_definite(shifted_gram) or not weights.any():
        return []
    weights = weights / np.abs(weights).max()
    term_gram = (weights.conj()[:, None] * component_gram * weights).real
    if term_gram.min() >= 0:  # Nothing cancels, as with non-negative components.
        return []

    ratios, members = _grow_groups(term_gram)
    max_ratios = ratios.max(axis=0)
    group_sizes = 1 + (ratios >= np.maximum(max_ratios / 2, DEGENERACY_THRESHOLD)).argmax(axis=0)
    squared_norms = term_gram.diagonal()
    groups = []
    for seed in np.flatnonzero(max_ratios > DEGENERACY_THRESHOLD):
        group = members[: group_sizes[seed], seed]
        # An unrelated component can seed a group that cancels as much without it.
        gram_without_seed = term_gram[np.ix_(group[1:], group[1:])]
        group_ratio = ratios[group_sizes[seed] - 1, seed]
        is_seed_needed = gram_without_seed.trace() < group_ratio * gram_without_seed.sum()
        if is_seed_needed and squared_norms[seed] >= max(0.01 * squared_norms[group].max(), EPS):
            groups.append((float(max_ratios[seed]), set(group.tolist())))
    return groups


def _grow_groups(term_gram: Array) -> tuple[Array, Array]:
    """Grow a group from each seed component, always adding the one that maximizes its cancellation.

    Args:
        term_gram: The real parts of the inner products of the weighted terms, of shape (R, R).

    Returns:
        `ratios` and `members`, both of shape (K, R) for groups of up to K components. The group of
        size k from seed s is `members[:k, s]`, and its cancellation ratio is `ratios[k - 1, s]`.
    """
    rank = len(term_gram)
    squared_norms = term_gram.diagonal()
    seeds = np.arange(rank)
    members = [seeds]
    ratios = [np.ones(rank)]
    sum_of_squares = squared_norms.copy()  # Σ‖term‖² of each seed's group.
    square_of_sum = squared_norms.copy()  # ‖Σ term‖² of each seed's group.
    increments = squared_norms + 2 * term_gram  # [s, r]: the change in ‖Σ term‖² if r joins s.
    for _ in range(min(rank - 1, MAX_GROUP_ADDITIONS)):
        increments[seeds, members[-1]] = np.inf
        inverse_ratios = (square_of_sum[:, None] + increments) / (
            sum_of_squares[:, None] + squared_norms + EPS**2
        )
        added = inverse_ratios.argmin(axis=1)
        sum_of_squares = sum_of_squares + squared_norms[added]
        square_of_sum = square_of_sum + increments[seeds, added]
        increments += 2 * term_gram[added]
        members.append(added)
        ratios.append(
            sum_of_squares / (np.maximum(square_of_sum, 0) + EPS * sum_of_squares + EPS**2)
        )
    return np.array(ratios), np.array(members)
