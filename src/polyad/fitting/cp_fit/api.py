"""The public function `cp`: validation of its arguments, the fit, and its result."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from math import inf, prod
from typing import Any

import numpy as np

from polyad import checks
from polyad.errors import InputError
from polyad.fitting.cp.constraints import ConstraintsByMode, parse_regularizers
from polyad.fitting.cp.plan import INITS, SOLVERS, FitOptions
from polyad.fitting.cp_fit.normal_form import build_cp_fit
from polyad.fitting.cp_fit.resolved_specification import ResolvedSpecification
from polyad.fitting.cp_fit.result import CPFit
from polyad.fitting.losses.base import Loss
from polyad.fitting.losses.names import LOSSES
from polyad.fitting.progress import Progress, track_progress
from polyad.fitting.specification import ModelSpecification
from polyad.fitting.warning import emit_fit_warnings
from polyad.models.cp import as_cp_model
from polyad.problems.input_validation import validate_data
from polyad.problems.validated_data import ValidatedData
from polyad.solvers.cp import Terms
from polyad.solvers.initialization import initialize_random
from polyad.solvers.stopping import build_user_criteria
from polyad.threads import thread_budget

# From this coherence, two components of `init` are identical up to rounding.
DUPLICATE_COHERENCE = 1 - 1e-12


@emit_fit_warnings
def cp(
    X: Any,
    rank: int,
    *,
    constraints: ConstraintsByMode = None,
    loss: str = "squares",
    max_coherence: float | str | None = None,
    mask: Any = None,
    entry_weights: Any = None,
    noise_covariance: Mapping[Any, Any] | None = None,
    ridge: float | None = None,
    solver: str = "auto",
    init: Any = "auto",
    n_init: int | None = None,
    tol: float | None = None,
    max_iter: int = 1000,
    rng: checks.Seed = 0,
    progress: Progress = False,
) -> CPFit:
    """Fit X ≈ Σᵣ λᵣ aᵣ⁽⁰⁾ ⊗ … ⊗ aᵣ⁽ᵈ⁻¹⁾ by least squares (CP, also known as PARAFAC).

    Args:
        X: An array-like of order two or more, real or complex. It is never modified. NaN and
            masked entries are missing. The labels of an `xarray.DataArray` are kept.
        rank: The number of components. It may exceed the sizes of the modes.
        constraints: "nonnegative" for all modes, or a dict from a mode's number or name to
            "nonnegative", "unimodal", both in a tuple, "orthogonal", "vandermonde" or
            `Fixed(matrix)`. With one orthogonal mode and the default `init`, the error is at most
            B1 of `cp_bounds`.
        loss: "squares"; "poisson" for counts, with non-negative factors; or "huber" for data
            with outliers, with a scale that is estimated from the residuals.
        max_coherence: An upper limit on ν, the largest |cosine| between two components, which
            prevents them from diverging. "auto" is 0.99/(rank − 1), just under the limit below
            which a best fit is guaranteed to exist. An unconstrained fit that satisfies the limit
            is returned unchanged.
        mask: True where X was observed, or "stored" if the absent entries of a sparse X are
            missing. Errors are summed over the observed entries.
        entry_weights: W ≥ 0, which broadcasts to X, for the squared error Σ W·|X − M|².
        noise_covariance: A dict from a mode to E[nnᴴ], for the noise n in a fibre along it. Errors
            are then those of the whitened data, and the factors are still those of X.
        ridge: Adds ridge·Σλ² to the squared error. By default a ridge is chosen only if least
            squares diverges, or imputes values far larger than those observed. 0 disables that.
        solver: "auto" searches on a compressed copy and refines on the data. "als" and
            "gauss-newton" run that one method on the data. So do Algorithms 0, 1 and 2 of Comon
            et al., "gradient", "projected-gradient" and "optimal-scaling", from random starts.
            With constraints, "als" is the same as "auto".
        init: The first start: "auto" (a generalised eigenvalue decomposition), "svd", "random",
            or a CP model.
        n_init: The number of starts. By default starts are added until one is conclusive or two
            agree (three on small data), and a model or "svd" as `init` is the only start.
        tol: The relative decrease in squared error at which to stop; 0 runs to `max_iter`. By
            default the predicted decrease must be below both 1e-6 of the squared error and 1e-8
            of ‖X‖².
        max_iter: The maximum number of iterations of each start.
        rng: A seed or a NumPy generator. The same seed gives the same result.
        progress: True shows a progress bar with the current error. A function is called with the
            error after each iteration instead.

    Returns:
        The fit, with unit columns and weights that are real and ≥ 0. The weights are in descending
        order unless a factor is fixed.

    Raises:
        InputError: If an argument is invalid, or the fit needs more memory than is available.

    Warns:
        ConvergenceWarning: If the fit stopped before it converged.
        DegeneracyWarning: If least squares has no minimum, since components grow without bound.

    Example:
        >>> X = np.einsum("i,j,k->ijk", [1, 2, 2], [3, 4], [1, 0])
        >>> weights, factors = cp(X, rank=1)
        >>> weights.round(6), factors[1].round(6).ravel()
        (array([15.]), array([0.6, 0.8]))
    """
    rank = checks.validate_integer("rank", rank)
    checks.validate_choice("solver", solver, ["auto", *SOLVERS])
    n_init = None if n_init is None else checks.validate_integer("n_init", n_init)
    max_iter = checks.validate_integer("max_iter", max_iter)
    tol = None if tol is None else checks.validate_fraction("tol", tol)
    generator = checks.validate_rng(rng)
    with thread_budget.acquire_threads():
        data = validate_data(X, mask, entry_weights, rank=rank if isinstance(init, str) else None)
        data = data.whiten(noise_covariance).to_coordinate_format_if_faster()
        _require_cp_workspace(data, rank)
        start = _validate_init(init, data, rank)
        specification = ModelSpecification(
            ranks=(rank,) * len(data.layout.shape),
            regularizers=parse_regularizers(constraints, data.layout),
            loss=checks.validate_choice("loss", loss, LOSSES),
            ridge=ridge,
            max_coherence=max_coherence,
            noise_covariance=data.whitening.covariances,
        )
        resolved_specification = ResolvedSpecification.from_specification(
            specification, data, solver
        )
        _require_compatible_options(
            resolved_specification, ridge, solver, has_noise_covariance=bool(noise_covariance)
        )
        bound_loss = resolved_specification.loss
        with _track_fit_progress(progress, rank, data, bound_loss) as callback:
            criteria = build_user_criteria(data, tol, max_iter, callback)
            options = FitOptions(criteria, generator, solver, start, n_init)
            search_result, ridge_result = resolved_specification.fit(data.problem, rank, options)
        fit = build_cp_fit(
            data,
            search_result,
            ridge_result,
            resolved_specification.constraints,
            specification,
            is_weighted=entry_weights is not None,
        )
        loss_attributes = bound_loss.compute_fit_attributes(
            data, ridge_result.model, search_result.best_run.history
        )
        return replace(fit, **loss_attributes)


def _require_compatible_options(
    resolved_specification: ResolvedSpecification,
    ridge: float | None,
    solver: str,
    *,
    has_noise_covariance: bool,
) -> None:
    """Raise InputError if options of `cp` that are each valid cannot be used together.

    `ridge` and `solver` are the arguments as the user passed them.
    """
    constraints = resolved_specification.constraints
    has_coherence_limit = resolved_specification.coherence_limit.value < inf
    # An orthogonal mode gives a coherence of 0, which satisfies any limit.
    is_orthogonal = any(constraint.enforces_orthogonality for constraint in constraints.values())
    if has_coherence_limit and constraints and not is_orthogonal:
        raise InputError(
            "max_coherence cannot be combined with constraints, unless one mode is orthogonal. "
            "Omit max_coherence or constraints."
        )
    if has_coherence_limit and has_noise_covariance:
        raise InputError("max_coherence cannot be combined with noise_covariance. Omit one.")
    is_set_by_name = {
        "ridge": bool(ridge),
        "max_coherence": has_coherence_limit,
        "solver": solver != "auto",
    }
    option_names = [name for name, is_set in is_set_by_name.items() if is_set]
    resolved_specification.loss.require_supported_options(constraints, option_names)


def _track_fit_progress(
    progress: Progress, rank: int, data: ValidatedData, loss: Loss
) -> AbstractContextManager[Callable[[float], None]]:
    """Return the `track_progress` context that reports the relative error, or else the deviance."""
    title = f"CP of rank {rank}"
    if loss.is_least_squares:
        return track_progress(progress, title, data.to_relative_error, "relative error")
    return track_progress(progress, title, loss.unscale_deviance, "deviance")


def _require_cp_workspace(data: ValidatedData, rank: int) -> None:
    """Raise InputError if the estimated workspace of a CP fit of `rank` exceeds the memory.

    The estimate counts copies of the factors and of R×R Gram matrices. Weights or missing entries
    add Gram matrices for each slice, and their partial contractions in each pass.
    """
    problem = data.problem
    n_values = 6 * rank * sum(problem.shape) + (problem.ndim**2 + 10) * rank**2
    if not data.is_complete:
        max_contraction_size = max(
            prod(problem.shape[mode] for mode in modes) for modes in problem.tensor.modes_by_pass
        )
        n_values += rank**2 * (4 * sum(problem.shape) + max_contraction_size)
    n_bytes = n_values * problem.dtype.itemsize
    checks.require_memory(f"A fit of rank {rank}", n_bytes, "Choose a lower rank.")


def _validate_init(init: Any, data: ValidatedData, rank: int) -> str | Terms:
    """Return the argument `init` as the name of a start, or as a model of `data.problem`.

    A model is restricted to the observed slices and whitened. If it has identical components, its
    factors are perturbed, since no solver can separate those.

    Raises:
        InputError: If the name is unknown, or the model does not match the data and `rank`.
    """
    if isinstance(init, str):
        return checks.validate_choice("init, unless it is a model,", init, ["auto", *INITS])
    model = as_cp_model("init", init)
    problem = data.problem
    if (model.shape, model.rank) != (data.layout.shape, rank):
        raise InputError(
            f"init must have the shape {data.layout.shape} of X and rank {rank}, "
            f"but has shape {model.shape} and rank {model.rank}."
        )
    if model.dtype.kind == "c" and problem.dtype.kind != "c":
        raise InputError(
            "init is complex but X is real. For a complex fit, pass X.astype(complex)."
        )
    weights, factors_t = model.unit_terms()
    factors_t = [
        data.layout.drop_unobserved(mode, factor_t.astype(problem.dtype), axis=1)
        for mode, factor_t in enumerate(factors_t)
    ]
    # Only the ratios of the weights are kept, so `init` need not be in the units of the data.
    relative_weights = weights / (weights.max() or 1)
    start = Terms(relative_weights, data.whitening.whiten_factors(factors_t)).normalize_factors()
    if start.coherence < DUPLICATE_COHERENCE:
        return start
    perturbations = initialize_random(problem, rank, np.random.default_rng(0)).factors_t
    perturbed_factors_t = [
        factor_t + perturbation
        for factor_t, perturbation in zip(start.factors_t, perturbations, strict=True)
    ]
    return Terms(start.weights, perturbed_factors_t).normalize_factors()
