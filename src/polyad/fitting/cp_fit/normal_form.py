"""Conversion of a solver's CP models to a `CPFit`, in the user's units and in normal form.

In normal form, the factors have unit columns, and the weights are real, non-negative and, unless a
factor is fixed, descending.
"""

from dataclasses import replace

import numpy as np
import scipy

from polyad.algebra import compute_squared_norm
from polyad.fitting.cp_fit.result import CPFit
from polyad.fitting.multilinear import FinishedStart
from polyad.fitting.multistart import MultistartResult
from polyad.fitting.ridge import RidgeResult
from polyad.fitting.specification import ModelSpecification
from polyad.models.cp import CPModel, build_normalized_model
from polyad.problems.base import Problem
from polyad.problems.grams import multiply_gram
from polyad.problems.validated_data import ValidatedData
from polyad.solvers.constraints.base import Constraints
from polyad.solvers.constraints.vandermonde import VandermondeConstraint
from polyad.solvers.cp import Terms
from polyad.solvers.degeneracy import merge_overlapping_groups
from polyad.solvers.loop import Status

# A weight whose square is below this fraction of ‖X‖² is rounding error. It is what remains of a
# component that the constraints leave nothing to fit.
NEGLIGIBLE_SQUARED_WEIGHT = 1e-32


def build_cp_fit(
    data: ValidatedData,
    search_result: MultistartResult[Terms],
    ridge_result: RidgeResult[Terms],
    constraints: Constraints,
    specification: ModelSpecification,
    *,
    is_weighted: bool,
) -> CPFit:
    """Assemble the `CPFit` of a finished search.

    Args:
        data: The data that was fitted.
        search_result: Supplies the history, the status and the other starts.
        ridge_result: The final model and its ridge. If rounding that model to `data.dtype` can
            change its error, the error is recomputed after rounding.
        constraints: The constraints of `specification`, bound to `data`.
        specification: Is stored in the fit, with the ridge that was used.
        is_weighted: Whether the user passed `entry_weights`.
    """
    problem = data.problem
    best_run = search_result.best_run
    terms = _unwhiten_and_sort(data, ridge_result.model, constraints)
    model = _build_model(data, terms, constraints)
    squared_error = ridge_result.squared_error
    if data.is_rounding_significant(squared_error, compute_squared_norm(terms.weights)):
        rounded_factors_t = [factor.T.astype(problem.dtype) for factor in model.factors]
        squared_error = problem.compute_loss(
            data.to_problem_factors(model.weights.astype(float), rounded_factors_t)
        )
    history = data.to_relative_error([*best_run.history[:-1], squared_error])
    best_start = FinishedStart(model, float(history[-1]), data.norm)
    other_starts = _build_finished_starts(
        data, [run.model for run in search_result.other_runs], constraints
    )
    degenerate_groups: tuple[tuple[int, ...], ...] = ()
    if best_run.status is Status.DEGENERATE:
        whitened_terms = terms.transform_factors(data.whitening.whiten_factors)
        degenerate_groups = _match_degenerate_groups(problem, best_run.model, whitened_terms)
    return CPFit(
        **vars(best_start),
        status=ridge_result.status or best_run.status,
        history=history,
        layout=data.layout,
        n_starts=search_result.n_starts,
        degenerate_components=degenerate_groups,
        specification=replace(specification, ridge=ridge_result.ridge * data.weight_scale),
        ridge_reason=ridge_result.reason,
        is_coherence_limit_active=ridge_result.is_coherence_limit_active,
        is_weighted=is_weighted,
        plan=ridge_result.annotate_plan(search_result.plan_summary),
        starts=(best_start, *other_starts),
    )


def _build_finished_starts(
    data: ValidatedData, models: list[Terms], constraints: Constraints
) -> list[FinishedStart[CPModel]]:
    """Convert solver `models` to the user's units, each with its relative error ‖X − M‖ / ‖X‖.

    Each is put in normal form: unit columns, and non-negative weights that are descending unless
    `constraints` fixes a factor. Models whose weights overflow `data.dtype` are omitted.
    """
    starts = []
    squared_errors = _compute_squared_errors(data.problem, models)
    for whitened_terms, squared_error in zip(models, squared_errors, strict=True):
        terms = _unwhiten_and_sort(data, whitened_terms, constraints)
        if abs(terms.weights).max() * data.data_scale < np.finfo(data.dtype).max:
            model = _build_model(data, terms, constraints)
            relative_error = float(data.to_relative_error(squared_error))
            starts.append(FinishedStart(model, relative_error, data.norm))
    return starts


def _match_degenerate_groups(
    problem: Problem, diverged_terms: Terms, final_terms: Terms
) -> tuple[tuple[int, ...], ...]:
    """Return the groups of diverging components, as indices of components of `final_terms`.

    A ridge may have reordered and bounded the components of `diverged_terms`, the least-squares
    model. Its groups are matched by congruence, and merged with those of `final_terms`.
    """
    congruences = diverged_terms.compute_congruences(final_terms)
    final_indices = congruences.argmax(axis=1)
    if len(set(final_indices)) < len(final_indices):
        _, final_indices = scipy.optimize.linear_sum_assignment(congruences, maximize=True)
    matched_groups = [
        final_indices[list(group)].tolist()
        for group in diverged_terms.find_diverging_groups(problem)
    ]
    return merge_overlapping_groups([*matched_groups, *final_terms.find_diverging_groups(problem)])


def _unwhiten_and_sort(data: ValidatedData, terms: Terms, constraints: Constraints) -> Terms:
    """Undo the whitening of `terms`, and sort by descending |weight| unless a factor is fixed."""
    terms = terms.transform_factors(data.whitening.unwhiten_factors)
    if any(constraint.fixed_factor_t is not None for constraint in constraints.values()):
        return terms
    return terms.select_components(np.argsort(-abs(terms.weights), kind="stable"))


def _build_model(data: ValidatedData, terms: Terms, constraints: Constraints) -> CPModel:
    """Convert unwhitened `terms` to a `CPModel` with the shape, units and dtype of the user's X.

    Unobserved slices are reinserted. Signs and phases are normalised in the modes whose
    constraints allow it, and the order of the components is kept.
    """
    layout = data.layout
    weights = terms.weights
    factors_t = [
        layout.insert_unobserved(mode, factor_t, axis=1)
        for mode, factor_t in enumerate(terms.factors_t)
    ]
    min_squared_weight = NEGLIGIBLE_SQUARED_WEIGHT * data.problem.squared_norm
    for mode, constraint in constraints.items():
        is_significant = abs(weights) ** 2 > min_squared_weight
        weights = weights * is_significant
        # A constraint may define values in unobserved slices, which changes the column norms.
        full_factor = Terms.of([constraint.insert_unobserved(layout, mode, terms.factors_t[mode])])
        weights = weights * full_factor.weights
        factors_t[mode] = full_factor.factors_t[0]
    fixed_sign_modes = [
        mode for mode, constraint in constraints.items() if constraint.is_sign_sensitive
    ]
    for mode, constraint in constraints.items():
        # Vandermonde columns start at phase 0, provided that another mode can absorb the phase.
        if constraint.has_generators and len(fixed_sign_modes) < len(factors_t) - 1:
            vandermonde = VandermondeConstraint.from_layout(layout, mode)
            phases = vandermonde.estimate_phases(terms.factors_t[mode])
            weights = weights * phases
            factors_t[mode] = factors_t[mode] / phases[:, None]
            fixed_sign_modes.append(mode)
    return build_normalized_model(
        data.unscale_values(weights), factors_t, data.dtype, fixed_sign_modes, keep_order=True
    )


def _compute_squared_errors(problem: Problem, models: list[Terms]) -> list[float]:
    """Return the squared error of each of `models`, of equal rank, in one pass over the data.

    The errors that their runs recorded are not used, since a surrogate may only estimate them.
    """
    if not models:
        return []
    weighted_factors = [terms.to_weighted_factors() for terms in models]
    stacked_factors_t = [np.vstack(factors) for factors in zip(*weighted_factors, strict=True)]
    mode, gram, mttkrp = next(problem.normal_equations(stacked_factors_t, n_starts=len(models)))
    factor_t = stacked_factors_t[mode]
    # ‖X − M‖² = ‖X‖² − (2⟨X, M⟩ − ‖M‖²), with the bracket summed over each model's components.
    explained = np.vecdot(factor_t, 2 * mttkrp - multiply_gram(gram, factor_t)).real
    estimates = problem.squared_norm - explained.reshape(len(models), -1).sum(axis=1)
    return [
        terms.compute_accurate_loss(problem, estimate)
        for terms, estimate in zip(models, estimates, strict=True)
    ]
