"""The default rank selection, by error decreases, residual tests and split-half replication.

`search.py` fits ranks 1, 2, …, `scoring.py` selects one, and `decision.py` qualifies it.
"""

from dataclasses import replace

from polyad.fitting.cp_fit.resolved_specification import ResolvedSpecification
from polyad.solvers.cp import Terms
from polyad.validation.rank.choice import RankChoice, RankSearchContext, get_fit_caveats
from polyad.validation.rank.decision import decide_rank
from polyad.validation.rank.scoring import has_copy
from polyad.validation.rank.search import run_rank_sweep
from polyad.validation.rank.sweep import INITIAL_HALF_COUNT, RankSweep

DEFAULT_MAX_RANK = 32
"""The default `max_rank`. The gain ratio of rank 30 needs the two ranks that follow it."""


def select_rank_by_evidence(search: RankSearchContext) -> RankChoice:
    """Select a rank by each component's gain over noise, and by split-half replication.

    For a robust loss, the ranks are compared by least squares without the outliers of a robust fit.
    A fit with too few components mistakes some of them for outliers, so the two steps alternate
    until the selected rank stops increasing.
    """
    loss = search.get_specification(1).loss
    if not loss.discounts_outliers:
        return _sweep_and_select_rank(search)

    def get_least_squares_specification(rank: int) -> ResolvedSpecification:
        """Return the constraints of `search` for `rank`, with the least-squares loss."""
        return ResolvedSpecification(search.get_specification(rank).constraints)

    data = search.data
    previous_rank = 1
    while True:
        robust_fit = search.fit_rank(min(previous_rank + 1, search.max_rank))
        robust_terms = Terms.from_cp_model(data, robust_fit.model)
        inlier_search = replace(
            search,
            data=replace(data, problem=loss.mask_outliers(data.problem, robust_terms)),
            get_specification=get_least_squares_specification,
        )
        choice = _sweep_and_select_rank(inlier_search)
        if choice.rank <= previous_rank:
            note = " The errors leave out the entries that the loss discounts."
            return replace(choice, reason=choice.reason + note)
        previous_rank = choice.rank


def _sweep_and_select_rank(search: RankSearchContext) -> RankChoice:
    """Fit increasing ranks while the evidence continues, select one, and refine its fit."""
    problem = search.data.problem
    sweep = run_rank_sweep(search)
    while True:
        decision = decide_rank(sweep)
        rank = decision.rank
        fit = search.refine_fit(sweep.fits[rank].terms)
        if rank == 1 or not fit.degenerate_components:
            break
        # The approximate fit stopped before its degeneracy showed. Decide again without it.
        sweep.fits[rank].is_degenerate = True

    if sweep.last_rank == search.requested_max_rank and not sweep.has_reached_noise:
        decision.caveats.insert(0, f"no rank above {sweep.last_rank} was tried (see max_rank)")
        if rank == sweep.last_rank:
            decision.alternatives.add(rank + 1)
    if problem.count_residual_dof(rank) < problem.n_observed / 2 and not sweep.is_exact_fit(rank):
        decision.add_caveat(
            "the tensor has too few entries to tell components from noise", rank - 1
        )
    if sweep.fits[rank].half_congruences:
        _complete_half_congruences(sweep, rank)
    spectra = None if sweep.spectra is None else sweep.spectra.with_max_rank(sweep.last_rank)
    evidence = tuple(
        search.build_rank_evidence(
            spectra,
            fitted_rank,
            has_copy=has_copy(sweep, fitted_rank),
            **sweep.get_evidence_fields(fitted_rank),
        )
        for fitted_rank in sweep.fits
    )
    degenerate_ranks = {r for r, candidate in sweep.fits.items() if candidate.is_degenerate}
    return RankChoice(
        fit,
        decision.reason,
        doubts=(*decision.caveats, *get_fit_caveats(fit)),
        evidence=evidence,
        alternatives=tuple(sorted(decision.alternatives - {rank} - degenerate_ranks)),
    )


def _complete_half_congruences(sweep: RankSweep, rank: int) -> None:
    """Fit halves for the evidence table: at the ranks next to `rank`, and the cheap ones below."""
    for table_rank in range(1, min(rank + 1, sweep.last_rank) + 1):
        is_affordable = table_rank <= sweep.search.initial_max_rank or table_rank >= rank - 1
        if is_affordable and not sweep.fits[table_rank].is_degenerate:
            half_count = INITIAL_HALF_COUNT if table_rank >= rank else 2
            sweep.compute_half_congruences(table_rank, half_count)
