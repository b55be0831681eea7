"""CP rank selection by cross-validation: the prediction error on held-out entries."""

from dataclasses import replace
from functools import partial

import numpy as np

from polyad.algebra import Array
from polyad.errors import InputError
from polyad.fitting.cp.plan import FitOptions
from polyad.fitting.ridge import HELD_OUT_FRACTION, MIN_HELD_OUT_COUNT
from polyad.problems.base import DataProblem
from polyad.problems.dense_weighted import DenseWeightedProblem
from polyad.solvers.stopping import VALIDATION_CRITERIA
from polyad.threads import map_parallel_batched
from polyad.validation.rank.choice import (
    RankChoice,
    RankEvidence,
    RankSearchContext,
    get_fit_caveats,
)

N_FOLDS = 4
"""The number of random splits into training and held-out entries. All ranks use the same ones."""

MAX_RANKS_WITHOUT_IMPROVEMENT = 3
"""The search stops after this many consecutive ranks that predict no better than the best."""

MIN_SQUARED_ERROR = 1e-18
"""The floor on relative squared errors, so that rounding errors do not decide between ranks."""

EXACT_PREDICTION_THRESHOLD = 1e-12
"""The relative squared error below which a prediction is exact, and no higher rank is fitted."""


def select_rank_by_held_out_error(search: RankSearchContext) -> RankChoice:
    """Select the lowest rank whose held-out error is within one standard error of the minimum.

    The standard error is that of the paired differences from the best rank, over `N_FOLDS` splits.
    """
    problem = _as_weighted_problem(search.data.problem)
    fold_seeds = [int(seed) for seed in search.rng.integers(2**62, size=N_FOLDS)]

    # The relative squared errors of each rank, of shape (N_FOLDS, 2): training, then held-out.
    errors: dict[int, Array] = {}
    for rank in range(1, search.max_rank + 1):
        search.report_progress(f"rank {rank}")
        evaluate_fold = partial(_compute_fold_errors, search, problem, rank, fold_seeds)
        fold_errors = list(map_parallel_batched(evaluate_fold, N_FOLDS))
        errors[rank] = np.maximum(fold_errors, MIN_SQUARED_ERROR)
        best_rank = min(errors, key=lambda r: errors[r][:, 1].mean())
        is_exact = errors[rank][:, 1].max() < EXACT_PREDICTION_THRESHOLD
        if is_exact or rank >= best_rank + MAX_RANKS_WITHOUT_IMPROVEMENT:
            break

    tied_ranks = []
    evidence = []
    for rank, rank_errors in errors.items():
        differences = rank_errors[:, 1] - errors[best_rank][:, 1]
        if differences.mean() <= differences.std(ddof=1) / N_FOLDS**0.5:
            tied_ranks.append(rank)
        training_error, held_out_error = np.sqrt(rank_errors.mean(axis=0)).tolist()
        evidence.append(
            RankEvidence(
                rank,
                lower=None,
                upper=None,
                relative_error=training_error,
                held_out_error=held_out_error,
            )
        )

    selected_rank, *alternatives = tied_ranks
    fit = search.fit_rank(selected_rank)
    caveats = ["other ranks predict about as well"] if alternatives else []
    if best_rank == search.max_rank:
        caveats.append(f"no rank above {best_rank} was tried (see max_rank)")
    return RankChoice(
        fit,
        reason="It is the least rank that predicts held-out entries about as well as any.",
        doubts=(*caveats, *get_fit_caveats(fit)),
        evidence=tuple(evidence),
        alternatives=tuple(alternatives),
    )


def _compute_fold_errors(
    search: RankSearchContext,
    problem: DataProblem,
    rank: int,
    fold_seeds: list[int],
    fold_index: int,
) -> list[float]:
    """Fit one fold's training entries, and return the relative squared errors on them and the rest.

    The split is redrawn from its seed at each call, so only the folds being fitted take memory.
    """
    seed = fold_seeds[fold_index]
    training_set, held_out_set = problem.split_held_out(
        HELD_OUT_FRACTION, np.random.default_rng(seed)
    )
    if held_out_set.n_observed < MIN_HELD_OUT_COUNT:
        raise InputError(
            f'X has {problem.n_observed} observed entries, too few for criterion="held-out": at '
            f"least {MIN_HELD_OUT_COUNT} must be held out, but a split gave "
            f"{held_out_set.n_observed}."
        )
    criteria = VALIDATION_CRITERIA.with_exact_fit_threshold(search.data.exact_fit_threshold)
    options = FitOptions(criteria, np.random.default_rng([seed, rank]))
    resolved_specification = replace(search.get_specification(rank), ridge=None)  # Automatic ridge.
    _, result = resolved_specification.fit(training_set, rank, options)
    return [
        subset.compute_loss(result.model.to_weighted_factors()) / (subset.squared_norm or 1)
        for subset in (training_set, held_out_set)
    ]


def _as_weighted_problem(problem: DataProblem) -> DataProblem:
    """Return `problem` in a form that can hold out entries: complete data gets unit weights."""
    if not problem.is_complete:
        return problem
    values = problem.tensor.get_dense_values()
    if values is None:
        raise InputError(
            'criterion="held-out" needs a NumPy array, or a sparse one with mask="stored", but X '
            f"is a {problem.tensor.storage_name} with no missing entries."
        )
    return DenseWeightedProblem(values, np.ones((1,) * problem.ndim, bool))
