"""The scoring rule that selects a rank from the fits of a `RankSweep`.

The gain of a rank is its decrease in squared error, divided by the largest decrease that white
noise would give. Its gain ratio is its gain divided by that of the following ranks. Components that
fit noise have similar gains, so a high gain ratio marks the last true component.

The constants are calibrated on `benchmarks/families/rank.py`.
"""

from math import inf
from statistics import median

from polyad.validation.rank.sweep import RankSweep

TOLERANCE_PER_GAIN_RATIO = 0.025
"""The replication error, 1 − congruence, that is tolerated per unit of gain ratio above 1."""

TOLERANCE_PER_RESIDUAL = 0.25
"""The replication error that is tolerated per unexplained fraction of ‖X‖²."""

MIN_GAIN_RATIO = 1.75
"""The gain ratio from which a component is distinct from those that follow it."""

STRONG_GAIN_RATIO = 3.5
"""The gain ratio that a minor component needs above a rank with a decisive one."""

DECISIVE_GAIN_RATIO = 10.0
"""The gain ratio from which a rank is supported without replication."""

MIN_CORE_CONSISTENCY = 80
"""The core consistency from which a fit counts as multilinear."""


def compute_support(sweep: RankSweep, rank: int) -> float:
    """Return the tolerated replication error of `rank` over the measured one: 1 or more passes.

    The tolerance grows with the gain ratio, since a minor component replicates less closely, and
    with the residual, since all components of noisy data do. If the samples cannot be split, the
    core consistency replaces replication.
    """
    fit = sweep.fits[rank]
    gain_ratio = sweep.compute_gain_ratio(rank)
    if not is_admissible(sweep, rank):
        return 0.0
    if gain_ratio >= DECISIVE_GAIN_RATIO:
        return inf
    if sweep.get_split_error(rank):
        return gain_ratio / MIN_GAIN_RATIO * (fit.core_consistency >= MIN_CORE_CONSISTENCY)
    tolerance = TOLERANCE_PER_GAIN_RATIO * max(gain_ratio - 1, 0)
    tolerance += TOLERANCE_PER_RESIDUAL * fit.squared_error / sweep.null_deviance
    congruence = median(sweep.sample_half_congruences(rank, threshold=1 - tolerance))
    return tolerance / (1 - congruence) if congruence < 1 else inf


def find_supported_rank(sweep: RankSweep) -> int:
    """Return the highest rank with a support of at least 1 that is not dominated, or else 1."""

    def is_selectable(rank: int) -> bool:
        """Return True if `rank` passes both tests. The one that fits no halves comes first."""
        return not is_dominated(sweep, rank) and compute_support(sweep, rank) >= 1

    # Halves are expensive. Ranks without a distinct gain are tested only next to a selected one.
    distinct_ranks = [r for r in sweep.fits if sweep.compute_gain_ratio(r) >= MIN_GAIN_RATIO]
    selected_rank = next(filter(is_selectable, reversed(distinct_ranks)), 1)
    for rank in range(selected_rank + 1, sweep.last_rank + 1):
        if rank <= selected_rank + 2 and is_selectable(rank):
            selected_rank = rank
    return selected_rank


def is_admissible(sweep: RankSweep, rank: int) -> bool:
    """Return True if `rank` gains more than noise, and no component is degenerate or a copy."""
    is_significant = sweep.compute_gain(rank) > 1
    return is_significant and sweep.fits[rank].is_nondegenerate and not has_copy(sweep, rank)


def has_copy(sweep: RankSweep, rank: int) -> bool:
    """Return True if a component of `rank` only shifts or splits another.

    Splitting gains little, so similar components with a decisive gain ratio are distinct.
    """
    fit = sweep.fits[rank]
    is_decisive = sweep.compute_gain_ratio(rank) >= DECISIVE_GAIN_RATIO
    return fit.has_shifted_component or (fit.has_similar_components and not is_decisive)


def may_model_peak_shifts(sweep: RankSweep, rank: int) -> bool:
    """Return True if `rank` has a low core consistency, and one of the next two ranks has a copy.

    Shifting peaks give several components, which mix so that not all are detected as copies.
    """
    next_ranks = [r for r in (rank + 1, rank + 2) if r in sweep.fits]
    has_low_consistency = sweep.fits[rank].core_consistency < MIN_CORE_CONSISTENCY
    return has_low_consistency and any(has_copy(sweep, r) for r in next_ranks)


def is_dominated(sweep: RankSweep, rank: int) -> bool:
    """Return True if the gains drop so much more at a lower rank that `rank` models its residual.

    The strongest patterns of structured noise replicate too. Rank 1 dominates no rank: its
    component is the mean of uncentred data, which always gains far more than the next.
    """
    lower_ratios = [sweep.compute_gain_ratio(r) for r in range(2, rank) if is_admissible(sweep, r)]
    dominant_ratio, required_ratio = DECISIVE_GAIN_RATIO, STRONG_GAIN_RATIO
    if may_model_peak_shifts(sweep, rank):
        dominant_ratio, required_ratio = required_ratio, dominant_ratio
    has_dominant_rank = max(lower_ratios, default=0) >= dominant_ratio
    return has_dominant_rank and sweep.compute_gain_ratio(rank) < required_ratio
