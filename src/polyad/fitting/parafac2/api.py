"""`parafac2`: validate the arguments, fit, and put the result in normal form."""

from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from polyad import checks
from polyad.algebra import Array
from polyad.fitting.cp.constraints import ConstraintsByMode
from polyad.fitting.cp.plan import FitOptions
from polyad.fitting.multistart import MultistartResult
from polyad.fitting.parafac2.data import ValidatedSlices, validate_slices
from polyad.fitting.parafac2.plan import ResolvedParafac2Specification
from polyad.fitting.parafac2.result import Parafac2Fit
from polyad.fitting.progress import Progress, track_progress
from polyad.fitting.specification import ModelSpecification
from polyad.fitting.warning import emit_fit_warnings
from polyad.models.common import compute_leading_phases, compute_phases, copy_read_only
from polyad.problems.parafac2 import LOADINGS_MODE, SCORES_MODE
from polyad.solvers.cp import Terms
from polyad.solvers.loop import SolverRun, Status
from polyad.solvers.parafac2 import apply_imputed_values, run_parafac2_als
from polyad.solvers.stopping import build_user_criteria
from polyad.threads import thread_budget

DEFAULT_PARAFAC2_TOL = 1e-8
"""The default `tol`. That of CP would stop on the long plateaus of the PARAFAC2 objective."""

DEFAULT_PARAFAC2_MAX_ITER = 1000
"""The default `max_iter`, which allows for the slow convergence on those plateaus."""

MIN_UNCUT_NORM_FRACTION = 0.1
"""The fraction of each component's norm that slices must hold to determine its loadings alone."""


@emit_fit_warnings
def parafac2(
    slices: Any,
    rank: int,
    *,
    constraints: ConstraintsByMode = None,
    mask: Any = None,
    n_init: int | None = None,
    tol: float = DEFAULT_PARAFAC2_TOL,
    max_iter: int = DEFAULT_PARAFAC2_MAX_ITER,
    rng: checks.Seed = 0,
    progress: Progress = False,
) -> Parafac2Fit:
    """Fit Xₖ ≈ Bₖ diag(aₖ) Cᵀ with the same BₖᵀBₖ in every slice (Kiers, ten Berge and Bro 1999).

    Each slice has separate profiles Bₖ, so that peaks may shift and slices may differ in their
    number of rows.

    Args:
        slices: A real three-way array whose mode 0 runs over the slices and whose mode 1 shifts, or
            a list of matrices with the same number of columns. NaN is missing. A row with nothing
            observed is dropped, so NaN can pad the shorter slices of an array. Labels are kept.
            The score of a peak that missing rows cut is NaN.
        rank: The number of components.
        constraints: "nonnegative" for the scores and the loadings, or a dict that gives it to mode
            0 or mode 2, by number or name. The profiles take no constraint. By default the scores
            are constrained to be ≥ 0 if the unconstrained fit inverts some peaks; `{}` never
            constrains them.
        mask: True where a value was observed. For a list of slices, a list.
        n_init: The number of starts. By default they continue until one is conclusive or two agree.
        tol: The relative decrease of the squared error at which to stop; 0 runs to `max_iter`.
        max_iter: The maximum number of iterations of any one start, each of four sweeps.
        rng: A seed or a NumPy generator. The same call gives the same result.
        progress: True displays the error during the fit; a function is called with it instead.

    Raises:
        InputError: If an argument is invalid, or a slice is too small for the rank.

    Warns:
        ConvergenceWarning: If the fit stopped before it converged.
        DegeneracyWarning: If least squares has no minimum, since components grow without bound.

    Example:
        >>> early, late = np.outer([4, 3], [0.6, 0.8]), np.outer([2, 4, 4], [0.6, 0.8])
        >>> fit = parafac2([early, late], 1)
        >>> fit.scores.round(6).ravel(), fit.profiles[1].round(2).ravel()
        (array([5., 6.]), array([0.33, 0.67, 0.67]))
    """
    rank = checks.validate_integer("rank", rank)
    max_iter = checks.validate_integer("max_iter", max_iter)
    if n_init is not None:
        n_init = checks.validate_integer("n_init", n_init)
    tol = checks.validate_fraction("tol", tol)
    generator = checks.validate_rng(rng)
    with thread_budget.acquire_threads():
        validated_slices = validate_slices(slices, mask)
        data = validated_slices.data
        title = f"PARAFAC2 of rank {rank}"
        with track_progress(progress, title, data.to_relative_error) as callback:
            criteria = build_user_criteria(data, tol, max_iter, callback)
            options = FitOptions(criteria, generator, n_init=n_init)
            return fit_parafac2(validated_slices, constraints, rank, options)


def fit_parafac2(
    slices: ValidatedSlices, constraints: ConstraintsByMode, rank: int, options: FitOptions
) -> Parafac2Fit:
    """Fit PARAFAC2 to validated `slices` as `parafac2` does, but without emitting warnings.

    If `constraints` is None and the fit inverts some peaks, it is repeated with non-negative
    scores. That refit is returned, unless only the first fit converged.
    """
    fit = _fit_specification(slices, slices.build_specification(constraints, rank), options)
    if constraints is not None or not _has_inverted_peaks(fit):
        return fit
    specification = slices.build_specification({SCORES_MODE: "nonnegative"}, rank)
    nonnegative_fit = _fit_specification(slices, specification, replace(options, init="auto"))
    return nonnegative_fit if nonnegative_fit.converged or not fit.converged else fit


def _has_inverted_peaks(fit: Parafac2Fit) -> bool:
    """Return True if a component has scores of both signs only because its profiles flip with them.

    That holds if score × profile has mostly one sign, in the slices of negative and of positive
    score alike. Such a flip negates an inner product of profiles, which lowers the error if peaks
    shift apart.
    """
    scores = np.nan_to_num(fit.raw_scores)
    signed_areas = scores * [np.nansum(profiles, axis=0) for profiles in fit.profiles]
    absolute_areas = abs(scores) * [np.nansum(abs(profiles), axis=0) for profiles in fit.profiles]
    excess_areas = signed_areas * np.sign(signed_areas.sum(axis=0)) - absolute_areas / 2
    has_peak_at_negative_scores = np.where(scores < 0, excess_areas, 0).sum(axis=0) > 0
    has_peak_at_positive_scores = np.where(scores > 0, excess_areas, 0).sum(axis=0) > 0
    return bool((has_peak_at_negative_scores & has_peak_at_positive_scores).any())


def _fit_specification(
    slices: ValidatedSlices, specification: ModelSpecification, options: FitOptions
) -> Parafac2Fit:
    """Fit the PARAFAC2 model of `specification` to `slices`, and return it in normal form.

    A cut peak violates the constraint on the profiles, which biases all slices. So the loadings
    and the profiles' inner products are refitted to the slices without one, if there are enough.
    """
    resolved_specification = ResolvedParafac2Specification.from_specification(
        specification, slices.data
    )
    multistart_result, _ = resolved_specification.fit(slices.problem, specification.rank, options)
    run = multistart_result.best_run
    fit = _build_fit(slices, specification, multistart_result, run)
    if fit.rank == 1 or not fit.cut_slices:
        return fit
    is_cut = np.isin(range(len(fit.profiles)), fit.cut_slices)
    uncut_indices = np.flatnonzero(~fit.layout.drop_unobserved(SCORES_MODE, is_cut))
    uncut_norms = np.linalg.norm(run.model.factors_t[SCORES_MODE][:, uncut_indices], axis=1)
    has_enough_slices = len(uncut_indices) >= resolved_specification.min_sample_count
    if not has_enough_slices or uncut_norms.min() < MIN_UNCUT_NORM_FRACTION:
        return fit
    solve = partial(run_parafac2_als, constraints=resolved_specification.constraints)
    scores_t, *shared_factors_t = run.model.to_weighted_factors()
    refit_run = solve(
        slices.problem.select_slices(SCORES_MODE, uncut_indices),
        Terms.of([scores_t[:, uncut_indices], *shared_factors_t]),
        options.criteria.without_callback(),
    )
    scores_t = scores_t.copy()
    scores_t[:, uncut_indices], *shared_factors_t = refit_run.model.to_weighted_factors()
    scoring_problem = copy(slices.problem)
    scoring_problem.sweep_order = [SCORES_MODE]
    model = solve(
        scoring_problem,
        Terms.of([scores_t, *shared_factors_t]),
        options.criteria.without_callback(),
    ).model
    run = replace(run, model=model, status=refit_run.status)
    refit = _build_fit(slices, specification, multistart_result, run)
    return replace(refit, start_errors=fit.start_errors)


def _build_fit(
    slices: ValidatedSlices,
    specification: ModelSpecification,
    multistart_result: MultistartResult[Terms],
    run: SolverRun[Terms],
) -> Parafac2Fit:
    """Return the model of `run` in normal form, with the plan and starts of `multistart_result`.

    The components are sorted by norm, their signs are normalised, the scores are in the user's
    units, and unobserved slices, rows and columns are NaN.
    """
    data = slices.data
    layout = data.layout
    problem = apply_imputed_values(slices.problem, run.model)
    terms = run.model.select_components(np.argsort(-run.model.weights, kind="stable"))

    scores_t, profiles_t, loadings_t = _normalize_signs(
        terms,
        problem.tensor.compute_profiles(terms.to_weighted_factors()),
        problem.tensor.row_offsets,
    )
    scores = layout.insert_unobserved(SCORES_MODE, data.unscale_values(scores_t.T), np.nan)
    loadings = layout.insert_unobserved(LOADINGS_MODE, loadings_t.T, np.nan)
    stacked_profiles = copy_read_only(
        slices.stacked_layout.insert_unobserved(0, profiles_t.T, np.nan), data.dtype
    )

    squared_error = problem.compute_loss(terms.to_weighted_factors())
    history = data.to_relative_error([*run.history[:-1], squared_error])
    relative_error = float(history[-1])
    other_errors = [
        float(data.to_relative_error(other_run.squared_error))
        for other_run in multistart_result.other_runs
    ]
    is_degenerate = run.status is Status.DEGENERATE
    return Parafac2Fit(
        raw_scores=copy_read_only(scores, data.dtype),
        profiles=tuple(np.split(stacked_profiles, np.cumsum(slices.row_counts)[:-1])),
        loadings=copy_read_only(loadings, data.dtype),
        positions=slices.positions,
        relative_error=relative_error,
        norm=data.norm,
        status=run.status,
        history=history,
        layout=layout,
        start_errors=(relative_error, *other_errors),
        degenerate_components=terms.find_diverging_groups(problem) if is_degenerate else (),
        specification=specification,
        plan=multistart_result.plan_summary,
    )


def _normalize_signs(
    terms: Terms, profiles_t: Array, row_offsets: Array
) -> tuple[Array, Array, Array]:
    """Flip signs, without changing the model, so that the scores and loadings are mostly positive.

    The profiles absorb every flip: of a component's scores, of its loadings, or of all scores of
    one slice.

    Args:
        terms: The PARAFAC2 model, in its CP form.
        profiles_t: The transposed profiles of all K slices side by side, of shape (R, Σ Iₖ).
        row_offsets: The index of each slice's first row, followed by Σ Iₖ.

    Returns:
        The transposed scores (R, K), which include the weights; the transposed profiles; and the
        transposed loadings (R, J).
    """
    scores_t = terms.to_weighted_factors()[SCORES_MODE]
    loadings_t = terms.factors_t[LOADINGS_MODE]
    component_signs = compute_phases(scores_t @ scores_t[0])[:, None]
    slice_signs = compute_phases((component_signs * scores_t).sum(axis=0))
    loading_signs = compute_leading_phases(loadings_t.T)[:, None]
    row_signs = slice_signs.repeat(np.diff(row_offsets))
    return (
        scores_t * component_signs * slice_signs,
        profiles_t * component_signs * loading_signs * row_signs,
        loadings_t * loading_signs,
    )
