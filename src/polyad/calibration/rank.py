"""The rank of a calibration: that of `select_rank`, plus interferents that do not replicate."""

from collections.abc import Callable, Collection
from functools import cache

from polyad.calibration.assignment import AnalyteAssignment
from polyad.calibration.noise import linearize_loss
from polyad.problems.validated_data import ValidatedData

# A higher rank is accepted if it leaves less than this fraction of the noise variance.
MAX_VARIANCE_RATIO = 1 / 2


def add_interferents(
    assignment: AnalyteAssignment,
    candidate_ranks: Collection[int],
    fit_and_assign: Callable[[int], AnalyteAssignment],
    data: ValidatedData,
) -> AnalyteAssignment:
    """Raise the rank of `assignment` to include the components that `select_rank` leaves out.

    `select_rank` keeps components that are interpretable. A calibration needs the others too: one
    component too few biases the concentrations, and one too many seldom does. A higher rank is
    accepted if it halves the noise variance, is the last to gain more than noise would, or is the
    first to match the analytes.

    Args:
        assignment: That of the rank which `select_rank` recommends.
        candidate_ranks: The ranks that `select_rank` has not excluded. They and the next rank are
            tried, if they have two observations per factor entry.
        fit_and_assign: Fits the given rank, and assigns its components.
        data: The data that is fitted.
    """
    problem = data.problem
    max_rank = problem.n_observed // (2 * sum(problem.shape))
    fits = {assignment.fit.rank: assignment}

    @cache
    def estimate_noise_variance(rank: int) -> float:
        """Return the noise variance at `rank`, which is fitted and added to `fits` if need be."""
        if rank not in fits:
            fits[rank] = fit_and_assign(rank)
        return linearize_loss(fits[rank].fit, data)[1]

    def has_significant_gain(rank: int) -> bool:
        """Return True if the last component of `rank` removes more variance than noise allows."""
        noise_fraction = problem.estimate_noise_decrease(rank - 1, 1.0)
        return estimate_noise_variance(rank) < (1 - noise_fraction) * estimate_noise_variance(
            rank - 1
        )

    selected = assignment.fit.rank
    for rank in range(selected + 1, max_rank + 1):
        fit = fits[selected].fit
        if fit.relative_error**2 < fit.model.eps:
            break
        if (rank == selected + 1 or rank in candidate_ranks) and (
            estimate_noise_variance(rank) < MAX_VARIANCE_RATIO * estimate_noise_variance(selected)
            or (fits[rank].is_matched.all() and not fits[selected].is_matched.all())
            or (has_significant_gain(rank) and not has_significant_gain(rank + 1))
        ):
            selected = rank
    return fits[selected]
