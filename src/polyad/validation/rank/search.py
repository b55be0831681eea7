"""The range of ranks that the default rank selection fits: when it stops, and when it extends."""

from typing import NamedTuple

from polyad.problems.base import DataProblem
from polyad.validation.rank.artifacts import is_residual_white
from polyad.validation.rank.choice import RankSearchContext
from polyad.validation.rank.decision import CLEAR_GAIN, CLEAR_GAIN_RATIO
from polyad.validation.rank.scoring import MIN_GAIN_RATIO, is_admissible
from polyad.validation.rank.sweep import RankSweep

MIN_REPLICATION_CONGRUENCE = 0.98
"""The congruence of halves from which a rank replicates closely."""

MIN_VARIANCE_REDUCTION = 2
"""The factor by which a probe must reduce the residual variance to extend the search."""

DECISIVE_VARIANCE_REDUCTION = 10
"""The factor that is required instead if the gains have already dropped, or reached the noise."""

MIN_LEVEL_GAIN_FRACTION = 0.7
"""The last gain over that at half the rank, from which gains are level. A power law gives 0.5."""


class RankProbe(NamedTuple):
    """The result of one start at the highest rank, which shows what the ranks below it can gain.

    Attributes:
        noise_decrease: The decrease from noise, which is proportional to the residual variance.
        has_white_residual: Whether its residual passes the test for white noise.
    """

    noise_decrease: float
    has_white_residual: bool


def run_rank_sweep(search: RankSearchContext) -> RankSweep:
    """Fit ranks 1, 2, … up to `initial_max_rank`, and beyond it if a probe shows more components.

    The extended sweep starts again from rank 1, since it needs a larger compressed core.
    """
    problem = search.data.problem
    max_rank = _find_max_testable_rank(problem, min(search.max_rank, search.initial_max_rank), 0)
    sweep = RankSweep(search, max_rank)
    sweep.fit_next_rank()
    while not _should_stop_sweep(sweep):
        sweep.fit_next_rank()

    # With fewer residual degrees of freedom, the probe would fit much of the noise.
    probe_rank = _find_max_testable_rank(problem, search.max_rank, problem.n_observed // 2)
    if probe_rank <= max_rank or not _can_reduce_variance(sweep, probe_rank):
        return sweep
    extended_sweep = RankSweep(search, probe_rank)
    probe = _fit_probe(extended_sweep)
    if not _has_further_components(sweep, probe):
        return sweep

    while extended_sweep.last_rank < sweep.last_rank or not _should_stop_extended_sweep(
        extended_sweep, probe
    ):
        extended_sweep.fit_next_rank()
    return extended_sweep


def _find_max_testable_rank(problem: DataProblem, max_rank: int, min_dof: int) -> int:
    """Return the highest rank up to `max_rank` with over `min_dof` residual degrees of freedom.

    A model with as many parameters as there are observed entries fits any data, so its error is no
    evidence. The result is at least 1.
    """
    for rank in range(2, max_rank + 1):
        if problem.count_residual_dof(rank) <= min_dof:
            return rank - 1
    return max_rank


def _should_stop_sweep(sweep: RankSweep) -> bool:
    """Return True if no rank above `sweep.last_rank` needs to be fitted.

    The sweep stops at its `max_rank`, at an exact fit, and at a gain that noise explains. Fits of
    uncompressed data are expensive, so their sweep also stops once the last two ranks add nothing,
    and no higher rank is expected to.
    """
    last_rank, max_rank = sweep.last_rank, sweep.max_rank
    if last_rank == max_rank or sweep.has_reached_noise:
        return True

    can_stop_early = (
        not sweep.is_compressed
        and sweep.fits[last_rank].next_rank_start is not None
        and 3 <= last_rank < max_rank - 1
    )
    if not can_stop_early:
        return False
    if sweep.fits[last_rank].squared_error < sweep.fits[last_rank - 2].squared_error / 3:
        return False
    last_three_ranks = range(last_rank - 2, last_rank + 1)
    if last_rank > 3 and all(sweep.fits[rank].is_degenerate for rank in last_three_ranks):
        return True

    # Gains that decrease sharply, here or before `max_rank`, indicate further true components.
    if sweep.compute_gain_ratio(last_rank - 1) >= MIN_GAIN_RATIO:
        return False
    if sweep.estimate_weakest_gain(max_rank) < sweep.compute_gain(last_rank) / 4:
        return False

    for rank in (last_rank - 1, last_rank):
        if is_admissible(sweep, rank):
            congruences = sweep.compute_half_congruences(rank, min_half_count=2)
            if min(congruences, default=0) >= MIN_REPLICATION_CONGRUENCE:
                return False
    return True


def _can_reduce_variance(sweep: RankSweep, probe_rank: int) -> bool:
    """Return False if the ranks up to `probe_rank` cannot be expected to extend the search.

    That is so if they leave most of the error even when each decreases it as much as the last.
    """
    last_rank = sweep.last_rank
    if sweep.is_exact_fit(last_rank):
        return False
    if sweep.compute_gain(last_rank) >= CLEAR_GAIN:
        return True
    max_decrease = (probe_rank - last_rank) * sweep.compute_decrease(last_rank)
    return max_decrease > sweep.fits[last_rank].squared_error / MIN_VARIANCE_REDUCTION


def _fit_probe(sweep: RankSweep) -> RankProbe:
    """Fit `sweep.max_rank` from one start, without adding it to the fits of `sweep`."""
    search = sweep.search
    search.report_progress(f"rank {sweep.max_rank}")
    terms, squared_error = sweep.fit_single_start(sweep.max_rank)
    return RankProbe(
        sweep.loss.estimate_noise_decrease(sweep.problem, sweep.max_rank, squared_error),
        search.supports_core_consistency and is_residual_white(sweep.problem, terms, search.rng),
    )


def _find_last_gain_drop(sweep: RankSweep) -> int:
    """Return the highest rank with a gain ratio of at least `CLEAR_GAIN_RATIO`, or else 1."""
    return max(
        (r for r in sweep.fits if sweep.compute_gain_ratio(r) >= CLEAR_GAIN_RATIO), default=1
    )


def _has_level_gains(sweep: RankSweep) -> bool:
    """Return True if the gains hardly decrease over the later half of the ranks since a drop.

    Those of a finite number of components stay level, since the residual decreases with them.
    """
    middle_rank = (_find_last_gain_drop(sweep) + 1 + sweep.last_rank) // 2
    min_gain = MIN_LEVEL_GAIN_FRACTION * sweep.compute_gain(middle_rank)
    return sweep.compute_gain(sweep.last_rank) >= min_gain


def _has_further_components(sweep: RankSweep, probe: RankProbe) -> bool:
    """Return True if `probe` removes structure that the last fit of `sweep` leaves."""
    last_rank = sweep.last_rank
    if probe.has_white_residual and sweep.compute_gain(last_rank) >= CLEAR_GAIN:
        return True
    has_gain_drop = sweep.has_reached_noise or _find_last_gain_drop(sweep) > 1
    min_reduction = DECISIVE_VARIANCE_REDUCTION if has_gain_drop else MIN_VARIANCE_REDUCTION
    squared_error = sweep.fits[last_rank].squared_error
    noise_decrease = sweep.loss.estimate_noise_decrease(sweep.problem, last_rank, squared_error)
    return _has_level_gains(sweep) and noise_decrease > min_reduction * probe.noise_decrease


def _should_stop_extended_sweep(sweep: RankSweep, probe: RankProbe) -> bool:
    """Return True at `max_rank`, at an exact fit, or if `probe` shows no further components.

    The probe shows little once few components remain, so the sweep continues while the gains are
    level, and for two ranks after they drop.
    """
    last_rank = sweep.last_rank
    if last_rank == sweep.max_rank or sweep.is_exact_fit(last_rank):
        return True
    ranks_since_drop = last_rank - _find_last_gain_drop(sweep)
    is_checkpoint = (
        sweep.has_reached_noise
        or ranks_since_drop == 2
        or (last_rank >= sweep.search.initial_max_rank and not _has_level_gains(sweep))
    )
    return is_checkpoint and not _has_further_components(sweep, probe)
