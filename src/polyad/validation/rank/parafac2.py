"""PARAFAC2 rank selection, by the default method of CP rank selection."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from polyad import checks
from polyad.fitting.cp.constraints import ConstraintsByMode
from polyad.fitting.cp.plan import FitOptions
from polyad.fitting.parafac2.api import (
    DEFAULT_PARAFAC2_MAX_ITER,
    DEFAULT_PARAFAC2_TOL,
    fit_parafac2,
)
from polyad.fitting.parafac2.data import validate_slices
from polyad.fitting.parafac2.result import Parafac2Fit
from polyad.fitting.progress import show_progress_bar
from polyad.problems.parafac2 import SCORES_MODE
from polyad.solvers.cp import Terms
from polyad.solvers.stopping import build_user_criteria
from polyad.threads import thread_budget
from polyad.validation.groups import validate_groups
from polyad.validation.rank.choice import RankChoice, RankSearchContext
from polyad.validation.rank.evidence import DEFAULT_MAX_RANK, select_rank_by_evidence


def select_parafac2_rank(
    slices: Any,
    *,
    constraints: ConstraintsByMode = None,
    groups: Any = None,
    max_rank: int = DEFAULT_MAX_RANK,
    mask: Any = None,
    rng: checks.Seed = 0,
    progress: bool = False,
) -> RankChoice:
    """Recommend a rank for `parafac2`, as `select_rank` does for `cp`.

    The evidence is each component's decrease of the squared error, and whether halves of the slices
    reproduce its loadings. Error bounds and the core consistency apply only to CP, and are omitted.

    Args:
        slices: As in `parafac2`.
        constraints: As in `parafac2`. They apply to every fit.
        groups: As in `bootstrap`. A group is never split between the halves.
        max_rank: The highest rank to consider. Those above 8 are fitted if a trial fit shows
            further components.
        mask: As in `parafac2`.
        rng: A seed or a NumPy generator.
        progress: Whether to show a progress bar.

    Example:
        >>> import numpy as np
        >>> rng = np.random.default_rng(0)
        >>> loadings = rng.random((2, 20))
        >>> slices = [np.roll(np.eye(30, 2), k, 0) * rng.random(2) @ loadings for k in range(10)]
        >>> select_parafac2_rank(slices + 1e-3 * rng.standard_normal((10, 30, 20))).rank
        2
    """
    max_rank = checks.validate_integer("max_rank", max_rank)
    generator = checks.validate_rng(rng)
    with (
        thread_budget.acquire_threads(),
        show_progress_bar("Choosing the rank", progress) as report_progress,
    ):
        validated_slices = validate_slices(slices, mask)
        data = validated_slices.data
        criteria = build_user_criteria(data, DEFAULT_PARAFAC2_TOL, DEFAULT_PARAFAC2_MAX_ITER)

        def fit_rank(rank: int, init: Terms) -> Parafac2Fit:
            """Return the full PARAFAC2 fit of `rank` that starts from `init`."""
            options = FitOptions(criteria, generator, init=init)
            return fit_parafac2(validated_slices, constraints, rank, options)

        search = RankSearchContext(
            data=data,
            fit_rank=fit_rank,
            get_specification=partial(validated_slices.resolve_specification, constraints),
            max_rank=min(max_rank, validated_slices.max_rank),
            requested_max_rank=max_rank,
            mode=SCORES_MODE,
            rng=generator,
            groups=validate_groups(groups, data.layout, SCORES_MODE),
            report_progress=report_progress,
            has_bounds=False,
            initial_max_rank=8,
        )
        choice = select_rank_by_evidence(search)

    # The slice with the fewest rows limits the rank.
    row_counts = validated_slices.problem.tensor.heights
    if choice.rank == row_counts.min() and choice.rank < max_rank:
        all_labels = np.asarray(data.layout.get_coordinates(SCORES_MODE))
        label = data.layout.drop_unobserved(SCORES_MODE, all_labels)[row_counts.argmin()]
        caveat = f"slice {label} has too few rows for a higher rank, so leave it out"
        return replace(choice, doubts=(caveat, *choice.doubts))
    return choice
