"""The search for the lowest CP rank that meets a target relative error."""

from math import sqrt

from polyad.bounds.api import to_relative_upper_bound
from polyad.bounds.spectra import CPSpectra
from polyad.errors import InputError
from polyad.fitting.cp_fit.result import CPFit
from polyad.problems.validated_data import ValidatedData
from polyad.solvers.cp import Terms
from polyad.validation.consistency import compute_core_consistencies
from polyad.validation.rank.choice import RankChoice, RankSearchContext, get_fit_caveats


def select_rank_by_target_error(search: RankSearchContext, max_relative_error: float) -> RankChoice:
    """Select the lowest rank whose fit has a relative error of at most `max_relative_error`.

    For complete data, error bounds first bracket the rank. Fits then search the bracket.

    Raises:
        InputError: If the target is below the precision of the data, or no rank up to
            `search.max_rank` meets it.
    """
    data = search.data
    min_target = 10 * sqrt(data.exact_fit_threshold / (data.problem.squared_norm or 1))
    if max_relative_error < min_target:
        raise InputError(
            f"max_relative_error must be above {min_target:.1g} for {data.dtype} data, "
            f"got {max_relative_error}."
        )

    spectra = CPSpectra(data.tensor, search.max_rank) if data.is_complete else None
    min_rank = 1
    sufficient_rank = search.max_rank
    if spectra is not None:
        min_rank, unconstrained_rank = _bracket_rank(
            data, spectra, search.max_rank, max_relative_error
        )
        if search.is_unconstrained:
            sufficient_rank = unconstrained_rank
    selected_rank, fits = _search_lowest_rank(search, min_rank, sufficient_rank, max_relative_error)

    if spectra is not None:
        spectra = spectra.with_max_rank(max(fits))
    evidence = []
    for rank, fit in fits.items():
        terms = Terms.from_cp_model(data, fit.model)
        evidence.append(
            search.build_rank_evidence(
                spectra,
                rank,
                relative_error=fit.relative_error,
                core_consistency=compute_core_consistencies(data.problem, terms)[0],
                degenerate=bool(fit.degenerate_components),
            )
        )
    reason = (
        f"Its fit has a relative error of at most {max_relative_error}, and no lower rank's was "
        "found to."
    )
    if min_rank > 1:
        evidence.append(search.build_rank_evidence(spectra, min_rank - 1))
        reason += f" The bounds prove that no rank below {min_rank} can."
    evidence.sort(key=lambda rank_evidence: rank_evidence.rank)
    fit = fits[selected_rank]
    return RankChoice(fit, reason, doubts=tuple(get_fit_caveats(fit)), evidence=tuple(evidence))


def _search_lowest_rank(
    search: RankSearchContext, min_rank: int, sufficient_rank: int, max_relative_error: float
) -> tuple[int, dict[int, CPFit]]:
    """Find the lowest rank whose fit meets the target, by exponential search and then bisection.

    Args:
        search: The data and options of the rank selection.
        min_rank: The first rank to fit. Lower ones are known to miss the target.
        sufficient_rank: A rank that is expected to meet it, and is exceeded only if its fit fails.
        max_relative_error: The target.

    Returns:
        That rank, and all fits that were made, by rank.
    """
    fits: dict[int, CPFit] = {}
    failing_rank = min_rank - 1  # The highest rank that is known to miss the target.
    passing_rank = None  # The lowest rank that is known to meet it.
    step = 1
    while passing_rank != failing_rank + 1:
        if passing_rank is None:
            rank_limit = sufficient_rank if failing_rank < sufficient_rank else search.max_rank
            rank = min(failing_rank + step, rank_limit)
            step *= 2
        else:
            rank = (failing_rank + passing_rank) // 2
        search.report_progress(f"rank {rank}")
        fits[rank] = search.fit_rank(rank)
        if fits[rank].relative_error <= max_relative_error:
            passing_rank = rank
        elif rank == search.max_rank:
            raise InputError(
                f"No fit of rank {rank} or less met max_relative_error={max_relative_error}: that "
                f"of rank {rank} has a relative error of {fits[rank].relative_error:.4g}. "
                "Increase max_relative_error or max_rank."
            )
        else:
            failing_rank = rank
    return failing_rank + 1, fits


def _bracket_rank(
    data: ValidatedData, spectra: CPSpectra, max_rank: int, max_relative_error: float
) -> tuple[int, int]:
    """Bracket the lowest unconstrained CP rank that meets `max_relative_error`, by error bounds.

    Returns:
        The lowest rank whose lower bound meets the target; and the lowest, up to twice that one,
        whose upper bound does, or else `max_rank`.

    Raises:
        InputError: If the lower bound of every rank up to `max_rank` exceeds the target.
    """
    feasible_ranks = [
        rank
        for rank in range(1, max_rank + 1)
        if data.to_relative_error(spectra.compute_lower_bound(rank)) <= max_relative_error
    ]
    if not feasible_ranks:
        lower_bound = data.to_relative_error(spectra.compute_lower_bound(max_rank))
        raise InputError(
            f"No CP model of rank {max_rank} or less meets "
            f"max_relative_error={max_relative_error}: the relative error is at least "
            f"{lower_bound:.4g}. Increase max_relative_error or max_rank."
        )

    # Upper bounds cost more as the rank grows, so they are computed only up to 2 · min_rank.
    min_rank = feasible_ranks[0]
    spectra = spectra.with_max_rank(min(2 * min_rank, max_rank))
    for rank in feasible_ranks[: min_rank + 1]:
        if to_relative_upper_bound(data, spectra.compute_upper_bound(rank)) <= max_relative_error:
            return min_rank, rank
    return min_rank, max_rank
