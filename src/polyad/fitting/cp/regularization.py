"""CP fits that are kept from diverging by a ridge or by a limit on their coherence."""

from dataclasses import replace
from functools import partial
from math import inf

import numpy as np

from polyad.algebra import compute_squared_norm
from polyad.fitting.cp.coherence import (
    MAX_NONDEGENERATE_COHERENCE,
    CoherenceLimit,
    build_coherence_limited_plan,
)
from polyad.fitting.cp.plan import FitOptions, fit_cp
from polyad.fitting.cp.refine import refine_model
from polyad.fitting.multistart import MultistartResult, run_multistart
from polyad.fitting.ridge import RidgeResult, RidgeSelector
from polyad.problems.base import DataProblem
from polyad.solvers.constraints.base import Constraints
from polyad.solvers.cp import Terms
from polyad.solvers.loop import Status

CPSolution = tuple[MultistartResult[Terms], RidgeResult[Terms]]
"""The result of the multi-start search, and the final model with its ridge and squared error."""


def fit_regularized_cp(
    problem: DataProblem,
    rank: int,
    constraints: Constraints,
    options: FitOptions,
    ridge: float | None,
    coherence_limit: CoherenceLimit,
) -> CPSolution:
    """Fit a least-squares CP model, with a ridge penalty and a limit on its coherence.

    Args:
        problem: The data. Its own ridge is ignored.
        rank: The number of components.
        constraints: The constraint of each constrained mode.
        options: The options of the search.
        ridge: The penalty on Σλ². With None, `RidgeSelector` chooses one if the unpenalised fit
            diverges or imputes out-of-range values.
        coherence_limit: If the model exceeds it, a second search runs under that limit. It is
            ignored if there are `constraints`.
    """
    problem = problem.with_ridge(0.0)
    search_result = fit_cp(problem.with_ridge(ridge or 0.0), rank, constraints, options)
    ridge_result = _to_ridge_result(problem, search_result, ridge or 0.0)
    max_coherence = inf if constraints else coherence_limit.value
    if coherence_limit.is_automatic and search_result.best_run.status is Status.DEGENERATE:
        max_coherence = min(max_coherence, MAX_NONDEGENERATE_COHERENCE)

    def is_within_coherence_limit(terms: Terms) -> bool:
        """Return True if the coherence of `terms` is at most `max_coherence`."""
        return max_coherence == inf or terms.coherence <= max_coherence

    # An active limit prevents cancellation, so a ridge is then needed only for missing entries.
    if ridge is None and (
        problem.missing_fraction or is_within_coherence_limit(ridge_result.model)
    ):
        ridge_result = _build_ridge_selector(constraints).select_ridge(
            problem, search_result.best_run, options.criteria, options.rng
        )
    if is_within_coherence_limit(ridge_result.model):
        return search_result, ridge_result
    search_result = run_multistart(
        build_coherence_limited_plan(
            problem.with_ridge(ridge_result.ridge), ridge_result.model, max_coherence, options
        )
    )
    ridge_result = _to_ridge_result(problem, search_result, ridge_result.ridge)
    return search_result, replace(ridge_result, is_coherence_limit_active=True)


def _build_ridge_selector(constraints: Constraints) -> RidgeSelector[Terms]:
    """Return the `RidgeSelector` for CP models under `constraints`, whose penalty is Σλ²."""
    return RidgeSelector[Terms](
        refit=partial(refine_model, constraints=constraints, search_bases={}),
        compute_loss=lambda problem, terms: problem.compute_loss(terms.to_weighted_factors()),
        compute_penalty=lambda terms: compute_squared_norm(terms.weights),
        compute_cancellation=lambda terms: terms.cancellation_ratio,
        compute_max_magnitude=lambda _, terms: _estimate_max_magnitude(terms),
    )


def _to_ridge_result(
    problem: DataProblem, search_result: MultistartResult[Terms], ridge: float
) -> RidgeResult[Terms]:
    """Return the best model of a search under `ridge`, with its error in unpenalised `problem`."""
    run = search_result.best_run
    if not ridge:
        return RidgeResult(ridge, run.model, run.squared_error)
    return RidgeResult(ridge, run.model, problem.compute_loss(run.model.to_weighted_factors()))


def _estimate_max_magnitude(terms: Terms) -> float:
    """Return a lower bound on the largest |entry| of a CP model, without forming the tensor.

    It is the maximum over the fibres that pass through the largest entry of some component.
    """
    # Entry (r, s) is the value of component r at the peak index of component s.
    peak_values = [factor_t[:, abs(factor_t).argmax(axis=1)] for factor_t in terms.factors_t]
    fiber_maxima = []
    for mode, factor_t in enumerate(terms.factors_t):
        other_modes_product = np.prod(peak_values[:mode] + peak_values[mode + 1 :], axis=0)
        fibers = (terms.weights[:, None] * other_modes_product).T @ factor_t
        fiber_maxima.append(float(abs(fibers).max()))
    return max(fiber_maxima)
