"""`tucker`: validate the arguments, run the plan, and put the result in normal form.

In normal form, the factors are orthonormal, with a reproducible sign or phase in each column.
"""

from typing import Any, cast

import numpy as np

from polyad import checks
from polyad.algebra import Array
from polyad.errors import InputError
from polyad.fitting.multilinear import FinishedStart
from polyad.fitting.multistart import MultistartResult, run_multistart
from polyad.fitting.progress import Progress, track_progress
from polyad.fitting.ridge import RidgeResult, RidgeSelector, validate_ridge
from polyad.fitting.specification import ModelSpecification
from polyad.fitting.tucker.plan import choose_tucker_plan
from polyad.fitting.tucker.ranks import Ranks, validate_ranks
from polyad.fitting.tucker.result import TuckerFit
from polyad.fitting.tucker.truncate import compute_max_squared_error
from polyad.fitting.warning import emit_fit_warnings
from polyad.models.common import compute_leading_phases
from polyad.models.tucker import MAX_DENSE_IDENTITY_SIZE, TuckerModel
from polyad.problems.dense_weighted import DenseWeightedProblem
from polyad.problems.input_validation import validate_data
from polyad.problems.validated_data import ValidatedData
from polyad.problems.weighted import WeightedProblem
from polyad.solvers.hooi import OrthonormalTucker
from polyad.solvers.loop import SolverRun, run_solver
from polyad.solvers.stopping import StoppingCriteria, build_user_criteria
from polyad.solvers.tucker_completion import TuckerCompletionSolver
from polyad.tensors.dense.tensor import DenseTensor
from polyad.threads import thread_budget

TUCKER_RIDGE_SELECTOR = RidgeSelector[OrthonormalTucker](
    refit=lambda problem, start, criteria: run_solver(
        TuckerCompletionSolver(cast("WeightedProblem", problem), start), criteria
    ),
    compute_loss=lambda problem, model: problem.compute_tucker_loss(
        model.core.to_array(), model.bases
    ),
    compute_penalty=lambda model: model.core.squared_norm,
    compute_cancellation=lambda _: 1.0,  # The terms of orthonormal factors cannot cancel.
    compute_max_magnitude=lambda problem, model: cast(
        "DenseWeightedProblem", problem
    ).compute_max_model_magnitude(model.slab_reader),
)
"""Selects the ridge of a Tucker fit with missing entries or weights. The penalty is ‖core‖²."""


@emit_fit_warnings
def tucker(
    X: Any,
    ranks: Ranks | None = None,
    *,
    max_relative_error: float | None = None,
    mask: Any = None,
    entry_weights: Any = None,
    ridge: float | None = None,
    solver: str = "hooi",
    tol: float = 1e-5,
    max_iter: int = 500,
    progress: Progress = False,
) -> TuckerFit:
    """Fit X ≈ S ×₀ U⁽⁰⁾ ×₁ U⁽¹⁾ …, with a small core S and orthonormal factors U.

    Args:
        X: An array-like of order two or more, real or complex. It is never modified. NaN and
            masked entries are missing. The labels of an `xarray.DataArray` are kept.
        ranks: The size of the core in each mode, or one size for all, or a dict by mode number
            or name. None, or no entry in the dict, leaves a mode untruncated: its factor is the
            identity.
        max_relative_error: Instead of `ranks`, a limit on ‖X − M‖ / ‖X‖. It is always met.
            "hooi" searches for the ranks that meet it with the fewest stored numbers.
        mask: True where X was observed. Errors are over the observed entries.
        entry_weights: W ≥ 0, which broadcasts to X, for the squared error Σ W·|X − M|².
        ridge: Adds ridge·‖M‖² to the squared error. By default one is chosen, on held-out
            entries, only if the fit would impute values far larger than those observed.
        solver: "hosvd" takes each factor from the data. "sthosvd" takes each from the data as
            truncated so far, in mode order. "hooi" iterates from there, and is never worse.
        tol: The relative decrease of the squared error at which "hooi" stops; 0 runs to
            `max_iter`.
        max_iter: The maximum number of iterations of "hooi". Each is two passes over the data.
        progress: True displays the error during the fit; a function is called with it instead.

    Returns:
        The fit. Each factor's columns are in descending order of the squared norm that they
        explain.

    Raises:
        InputError: If an argument is invalid, or the fit would need more memory than there is.

    Warns:
        ConvergenceWarning: If "hooi" stopped before it converged.
        DegeneracyWarning: If the least-squares model grows without bound where X is missing.

    Example:
        >>> X = np.arange(60).reshape(3, 4, 5)
        >>> tucker(X, max_relative_error=1e-9).ranks
        (2, 2, 2)
    """
    checks.validate_choice("solver", solver, ["hooi", "sthosvd", "hosvd"])
    tol = checks.validate_fraction("tol", tol)
    max_iter = checks.validate_integer("max_iter", max_iter)
    if (ranks is None) == (max_relative_error is None):
        raise InputError(
            "Give either ranks or max_relative_error: expected exactly one, got "
            f"ranks={ranks!r} and max_relative_error={max_relative_error!r}."
        )
    if ranks is None:
        max_relative_error = checks.validate_fraction("max_relative_error", max_relative_error)
    with thread_budget.acquire_threads():
        data = validate_data(X, mask, entry_weights).to_dense()
        scaled_ridge = validate_ridge(ridge, data)
        if scaled_ridge and max_relative_error is not None:
            raise InputError(
                f"ridge={ridge!r} cannot be combined with max_relative_error. Give ranks instead."
            )
        if solver != "hooi" and not data.is_complete:
            raise InputError(
                f"solver={solver!r} needs complete data of equal weight, but X has missing values "
                'or unequal entry_weights. Use solver="hooi".'
            )
        truncated_ranks = None if ranks is None else _validate_truncated_ranks(ranks, data)
        with track_progress(progress, "Tucker", data.to_relative_error) as callback:
            criteria = build_user_criteria(data, tol, max_iter, callback)
            multistart_result = run_multistart(
                choose_tucker_plan(
                    data,
                    truncated_ranks,
                    max_relative_error=max_relative_error or 0.0,
                    ridge=scaled_ridge or 0.0,
                    solver=solver,
                    criteria=criteria,
                )
            )
            ridge_result = _apply_ridge(
                data, multistart_result.best_run, scaled_ridge, max_relative_error, criteria
            )
        return _build_tucker_fit(
            data, multistart_result, ridge_result, is_weighted=entry_weights is not None
        )


def _validate_truncated_ranks(ranks: Ranks, data: ValidatedData) -> dict[int, int]:
    """Return `validate_ranks`, without the modes of full rank above `MAX_DENSE_IDENTITY_SIZE`.

    Such a mode is left untruncated, which gives the same model without a huge square factor.
    """
    return {
        mode: rank
        for mode, rank in validate_ranks(ranks, data).items()
        if rank < data.problem.shape[mode] or rank <= MAX_DENSE_IDENTITY_SIZE
    }


def _apply_ridge(
    data: ValidatedData,
    run: SolverRun[OrthonormalTucker],
    ridge: float | None,
    max_relative_error: float | None,
    criteria: StoppingCriteria,
) -> RidgeResult[OrthonormalTucker]:
    """Return the Tucker model under the given or a selected ridge, with its unpenalised error.

    Args:
        data: The fitted data.
        run: The best run. For weighted data, it already includes a given ridge.
        ridge: The ridge, in the problem's scale. None selects one on held-out entries, if the data
            has missing entries or weights.
        max_relative_error: A target error. A selected ridge is dropped if its model exceeds this.
        criteria: The stopping criteria of the refits that select a ridge.
    """
    model = run.model
    problem = data.problem
    if ridge is None and not data.is_complete:
        rng = np.random.default_rng(0)
        selected = TUCKER_RIDGE_SELECTOR.select_ridge(problem, run, criteria, rng)
        if max_relative_error is None:
            return selected
        if selected.squared_error <= compute_max_squared_error(data, max_relative_error):
            return selected
    if not ridge:
        return RidgeResult(0.0, model, run.squared_error)
    if data.is_complete:  # The penalty only shrinks the core.
        model = OrthonormalTucker(model.bases, DenseTensor(model.core.to_array() / (1 + ridge)))
    return RidgeResult(ridge, model, TUCKER_RIDGE_SELECTOR.compute_loss(problem, model))


def _to_normal_form(data: ValidatedData, model: OrthonormalTucker) -> TuckerModel:
    """Convert a solver's `model` to the shape, scale and dtype of the user's data.

    The sign or phase of each factor column is made reproducible by `compute_leading_phases`, and
    unobserved slices are inserted as zeros.
    """
    core = np.array(model.core.to_array())
    factors: list[Array | None] = [None] * core.ndim
    for mode in range(core.ndim):
        if mode in model.bases:
            basis = model.bases[mode]
            phases = compute_leading_phases(basis)
            factors[mode] = data.layout.insert_unobserved(mode, basis * phases.conj()).astype(
                data.dtype
            )
            core *= phases.reshape(-1, *[1] * (core.ndim - mode - 1))
        else:
            core = data.layout.insert_unobserved(mode, core, axis=mode)
    return TuckerModel(data.unscale_values(core).astype(data.dtype, copy=False), factors)


def _build_tucker_fit(
    data: ValidatedData,
    multistart_result: MultistartResult[OrthonormalTucker],
    ridge_result: RidgeResult[OrthonormalTucker],
    *,
    is_weighted: bool,
) -> TuckerFit:
    """Assemble the `TuckerFit` of `data`, with models in the user's units and relative errors.

    Args:
        data: The fitted data.
        multistart_result: The runs, which give the history, the other starts and the plan.
        ridge_result: The final model, with its ridge and its squared error.
        is_weighted: Whether the user gave `entry_weights`.
    """
    best_run = multistart_result.best_run
    model = _to_normal_form(data, ridge_result.model)
    squared_error = ridge_result.squared_error
    if data.is_rounding_significant(squared_error, ridge_result.model.core.squared_norm):
        squared_error = data.problem.compute_tucker_loss(*data.to_problem_tucker(model))
    history = data.to_relative_error([*best_run.history[:-1], squared_error])
    relative_error = float(history[-1])
    starts = [FinishedStart(model, relative_error, data.norm)]
    for run in multistart_result.other_runs:
        run_loss = TUCKER_RIDGE_SELECTOR.compute_loss(data.problem, run.model)
        run_error = float(data.to_relative_error(run_loss))
        starts.append(FinishedStart(_to_normal_form(data, run.model), run_error, data.norm))
    ranks = tuple(
        None if mode in model.whole_modes else rank for mode, rank in enumerate(model.ranks)
    )
    return TuckerFit(
        model=model,
        relative_error=relative_error,
        norm=data.norm,
        status=ridge_result.status or best_run.status,
        history=history,
        layout=data.layout,
        specification=ModelSpecification(ranks, ridge=ridge_result.ridge * data.weight_scale),
        ridge_reason=ridge_result.reason,
        is_weighted=is_weighted,
        plan=ridge_result.annotate_plan(multistart_result.plan_summary),
        starts=tuple(starts),
    )
