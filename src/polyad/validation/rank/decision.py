"""The selected rank of a `RankSweep`, with its reason and each weakness of its evidence."""

from dataclasses import dataclass, field
from statistics import median

from polyad.summary import format_list
from polyad.validation.halves import MIN_MATCH_CONGRUENCE
from polyad.validation.rank.artifacts import is_residual_white
from polyad.validation.rank.scoring import (
    DECISIVE_GAIN_RATIO,
    MIN_CORE_CONSISTENCY,
    MIN_GAIN_RATIO,
    compute_support,
    find_supported_rank,
    is_admissible,
    may_model_peak_shifts,
)
from polyad.validation.rank.sweep import INITIAL_HALF_COUNT, RankSweep

CLEAR_GAIN = 2
"""The gain from which a component is clearly above the noise."""

BORDERLINE_GAIN = 0.97
"""The gain above which a rejected component, with a gain of at most 1, may still be real."""

MIN_START_AGREEMENT = 0.9
"""The agreement below which two starts count as having found different components."""

CLEAR_GAIN_RATIO = 2.5
"""The gain ratio from which a replicated rank with a small residual is clear."""

MAX_CLEAR_RESIDUAL = 0.1
"""The unexplained fraction above which only a decisive gain ratio makes a rank clear."""

MIN_CANDIDATE_CONGRUENCE = 0.8
"""The median congruence of halves from which a higher rank is a candidate if no rank is clear."""


@dataclass
class RankDecision:
    """A selected rank, before its fit is refined.

    Attributes:
        rank: The selected rank.
        reason: Text that explains the selection.
        caveats: A description of each weakness of the evidence.
        alternatives: The ranks that those weaknesses do not exclude.
    """

    rank: int
    reason: str
    caveats: list[str] = field(default_factory=list)
    alternatives: set[int] = field(default_factory=set)

    def add_caveat(self, text: str, *alternative_ranks: int) -> None:
        """Record a weakness of the evidence, and the ranks that it suggests. Rank 0 is ignored."""
        self.caveats.append(text)
        self.alternatives.update(rank for rank in alternative_ranks if rank > 0)


def decide_rank(sweep: RankSweep) -> RankDecision:
    """Select the rank that leaves only white noise, or else that of `find_supported_rank`."""
    if decision := _decide_by_white_noise(sweep):
        return decision
    rank = find_supported_rank(sweep)
    decision = RankDecision(rank, _format_reason(sweep, rank))
    _add_own_caveats(sweep, decision)
    _add_higher_rank_caveats(sweep, decision)
    return decision


def _decide_by_white_noise(sweep: RankSweep) -> RankDecision | None:
    """Select the rank whose residual is zero or white noise, or return None if there is none."""
    last_rank = sweep.last_rank
    if sweep.is_exact_fit(last_rank) and not sweep.fits[last_rank].is_degenerate:
        return RankDecision(last_rank, "It fits the data exactly.")
    if sweep.compute_gain(last_rank) > 1:  # The sweep stopped before it reached the noise.
        return None
    if last_rank == 1:
        caveat = "not even one component stands out from noise"
        return RankDecision(1, "It is the least rank there is.", caveats=[caveat])

    rank = last_rank - 1
    fit = sweep.fits[rank]
    if not is_admissible(sweep, rank):
        return None
    if sweep.search.supports_core_consistency:
        is_noise_white = sweep.compute_gain(rank) >= DECISIVE_GAIN_RATIO or is_residual_white(
            sweep.problem, fit.terms, sweep.search.rng
        )
    else:
        # Other residuals have no such test, but structured noise would give gradual gains.
        is_noise_white = sweep.compute_gain_ratio(rank) >= MIN_GAIN_RATIO
    if not is_noise_white:
        return None

    decision = RankDecision(
        rank, "The last component of this rank gains more than noise could; the next does not."
    )
    if sweep.compute_gain(rank) < CLEAR_GAIN:
        decision.add_caveat("the last component is near the level of the noise", rank - 1)
    if sweep.compute_gain(last_rank) > BORDERLINE_GAIN:
        decision.add_caveat("the next component is near the level of the noise", last_rank)
    has_low_agreement = fit.agreement is not None and 0 < fit.agreement < MIN_START_AGREEMENT
    if has_low_agreement and fit.start_errors[1] < 1.01 * fit.start_errors[0]:
        decision.add_caveat("different starts found different components", rank - 1)
    return decision


def _format_reason(sweep: RankSweep, rank: int) -> str:
    """Return the sentence that gives the replication and the gain ratio of `rank`."""
    gain_ratio = sweep.compute_gain_ratio(rank)
    gain_clause = f"its last component gains {gain_ratio:.3g} times as much as the next"
    if split_error := sweep.get_split_error(rank):
        reason = f"Replication cannot tell, since {split_error}. This rank rests on the gains"
        if sweep.search.supports_core_consistency:
            reason += " and the core consistency"
        return f"{reason}: {gain_clause}." if gain_ratio else f"{reason}."
    congruence = median(sweep.sample_half_congruences(rank, MIN_MATCH_CONGRUENCE))
    reason = f"Halves of the samples find its components with a congruence of {congruence:.3f}"
    return f"{reason}, and {gain_clause}." if gain_ratio else f"{reason}."


def _add_own_caveats(sweep: RankSweep, decision: RankDecision) -> None:
    """Add a caveat to `decision` if its rank replicates poorly, or its gain does not stand out."""
    rank = decision.rank
    fit = sweep.fits[rank]
    gain_ratio = sweep.compute_gain_ratio(rank)
    is_decisive = gain_ratio >= DECISIVE_GAIN_RATIO
    if sweep.get_split_error(rank):
        if not (is_decisive and fit.core_consistency >= MIN_CORE_CONSISTENCY):
            decision.add_caveat("nothing else confirms this rank", rank - 1, rank + 1)
    elif median(fit.half_congruences) < MIN_MATCH_CONGRUENCE:
        decision.add_caveat(f"its congruence is below {MIN_MATCH_CONGRUENCE}", rank - 1)
    if not is_decisive and may_model_peak_shifts(sweep, rank):
        decision.add_caveat(
            "peaks seem to move, which the last component may only describe", rank - 1
        )

    # A dominant first component is the mean, which is no part of the variation to explain.
    is_uncentred = sweep.compute_gain_ratio(1) >= DECISIVE_GAIN_RATIO
    total_deviance = sweep.fits[1].squared_error if is_uncentred else sweep.null_deviance
    has_small_residual = fit.squared_error <= MAX_CLEAR_RESIDUAL * total_deviance
    if rank > 1 and (is_decisive or (gain_ratio >= CLEAR_GAIN_RATIO and has_small_residual)):
        return

    higher_ranks = [
        r
        for r in range(rank + 1, min(rank + 2, sweep.last_rank) + 1)
        if _is_reproducible(sweep, r, MIN_CANDIDATE_CONGRUENCE)
    ]
    text = "no rank stands out from the next, so the data may have no true rank"
    if rank == 1 and is_uncentred:
        text = "the one component may be only the mean of the data"
    if rank < sweep.last_rank and sweep.compute_gain(rank + 1) > 1:
        next_gain = sweep.compute_gain(rank + 1)
        text += f", and structure remains (rank {rank + 1} has a gain of {next_gain:.3g})"
    decision.add_caveat(text, rank - 1, rank + 1, *higher_ranks)

    reproduced_ranks = [
        r
        for r, candidate in sweep.fits.items()
        if candidate.half_congruences and _is_reproducible(sweep, r, MIN_MATCH_CONGRUENCE)
    ]
    if len(reproduced_ranks) > 1:
        decision.reason += f" Halves reproduce ranks {format_list(reproduced_ranks)}."


def _add_higher_rank_caveats(sweep: RankSweep, decision: RankDecision) -> None:
    """Add a caveat to `decision` for each higher rank that has evidence of its own."""
    is_decisive = decision.rank > 1 and (
        sweep.compute_gain_ratio(decision.rank) >= DECISIVE_GAIN_RATIO
    )
    for rank in range(decision.rank + 1, sweep.last_rank + 1):
        fit = sweep.fits[rank]
        gain_ratio = sweep.compute_gain_ratio(rank)
        if gain_ratio < MIN_GAIN_RATIO or sweep.compute_gain(rank) <= 1:
            continue
        # Halves cannot replicate a component that few samples have.
        is_multilinear = fit.is_nondegenerate and fit.core_consistency >= MIN_CORE_CONSISTENCY
        if (is_multilinear and gain_ratio >= CLEAR_GAIN_RATIO) or compute_support(sweep, rank) >= 1:
            decision.add_caveat(f"rank {rank} may hold a minor or rare component", rank)
        elif gain_ratio >= DECISIVE_GAIN_RATIO and not is_decisive:
            decision.add_caveat(f"rank {rank} explains much, though not by sound components", rank)


def _is_reproducible(sweep: RankSweep, rank: int, min_congruence: float) -> bool:
    """Return True if `rank` is admissible, and the median half has `min_congruence` or more."""
    if not is_admissible(sweep, rank) or sweep.get_split_error(rank):
        return False
    return median(sweep.compute_half_congruences(rank, INITIAL_HALF_COUNT)) >= min_congruence
