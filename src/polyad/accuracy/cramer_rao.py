"""Cramér–Rao bounds on the columns and the Vandermonde generators of a CP model."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from polyad import checks
from polyad.accuracy.factor_variances import (
    compute_column_variances,
    compute_out_of_span_variances,
    compute_tangential_variances,
    split_by_mode,
)
from polyad.accuracy.fisher_information import (
    INFORMATION_RIDGE,
    FisherInformation,
    invert_information,
)
from polyad.accuracy.uniqueness import RankTolerances, check_uniqueness
from polyad.algebra import EPS, Array, compute_lq_triangle
from polyad.errors import InputError
from polyad.fitting.cp.constraints import ConstraintsByMode, bind_constraints
from polyad.models.cp import as_cp_model, validate_unit_terms
from polyad.models.layout import Layout
from polyad.problems.whitening import Whitening
from polyad.solvers.constraints.base import Constraints
from polyad.solvers.constraints.vandermonde import VandermondeConstraint
from polyad.solvers.cp import Terms
from polyad.threads import thread_budget

# A column satisfies an equality constraint if 1 − |cosine| with its projection is below this,
# plus an allowance for the precision in which the model is stored.
CONSTRAINT_TOLERANCE = 1e-9
# The ridge gives a null direction a variance of 1/INFORMATION_RIDGE. A column whose bound exceeds
# this fraction of it counts as unidentifiable.
MAX_IDENTIFIABLE_VARIANCE = 0.01 / INFORMATION_RIDGE
# A component whose squared projection on the information's null space is below this is outside it,
# up to rounding error.
NULL_SPACE_TOLERANCE = 1e-10


def cramer_rao_bound(
    model: Any,
    noise_variance: float,
    *,
    constraints: ConstraintsByMode = None,
    noise_covariance: Mapping[Any, Any] | None = None,
) -> Array:
    """Return a lower bound on each column's mean squared angular error, for unbiased estimators.

    The data is the model plus independent Gaussian noise, circular if the model is complex. This
    is the Cramér–Rao induced bound. At high SNR the mean optimistic index of a least-squares fit
    approaches its sum. It is computed from Gram matrices in O((dR²)³) time, almost independently
    of the mode sizes.

    Args:
        model: A fit, a model, a `(weights, factors)` pair or a pyttb ktensor.
        noise_variance: The mean of |noise|² in one entry, or the multiplier of `noise_covariance`.
        constraints: The constraints known to the estimator, as in `cp`. The model must satisfy
            them. Inequality constraints do not change the bound. The default is a fit's
            vandermonde constraints; pass `{}` for none.
        noise_covariance: As in `cp`. The default is that of a fit.

    Returns:
        A (d, R) array, in squared radians. It is infinite for an unidentifiable component: one
        that can be perturbed without changing the tensor, or has a weight of zero.

    Raises:
        InputError: If a column is zero or not finite, `noise_variance` is negative, or the model
            violates a constraint.

    Example:
        >>> cramer_rao_bound(([10], [np.eye(n, 1) for n in (2, 3, 5)]), noise_variance=1).ravel()
        array([0.01, 0.02, 0.04])
    """
    column_bounds, _ = compute_cramer_rao_bounds(
        model, noise_variance, constraints, noise_covariance
    )
    return column_bounds


def generator_bound(
    model: Any,
    noise_variance: float,
    *,
    constraints: ConstraintsByMode = None,
    noise_covariance: Mapping[Any, Any] | None = None,
) -> dict[int, Array]:
    """Return the Cramér–Rao bound on the variance of arg z, for the generators z of a model.

    The arguments are those of `cramer_rao_bound`. The other modes' factors are treated as unknown
    constants, so this is the deterministic bound of array processing. It assumes complete data:
    of a fit's missing values, only entirely missing slices are taken into account. For scattered
    missing entries, use `bootstrap`.

    Returns:
        For each vandermonde mode, the (R,) bounds in squared radians.

    Raises:
        InputError: If no mode is vandermonde, or as in `cramer_rao_bound`.

    Example:
        >>> tone = None, [np.exp(0.3j * np.arange(4))[:, None], [[1]]]
        >>> generator_bound(tone, noise_variance=1, constraints={0: "vandermonde"})
        {0: array([0.1])}
    """
    _, angle_bounds = compute_cramer_rao_bounds(
        model, noise_variance, constraints, noise_covariance
    )
    if not angle_bounds:
        raise InputError(
            "No mode has generators: constraints must name a vandermonde mode, such as "
            'constraints={0: "vandermonde"}.'
        )
    return angle_bounds


def compute_cramer_rao_bounds(
    fit_or_model: Any,
    noise_variance: float,
    constraints: ConstraintsByMode,
    noise_covariance: Mapping[Any, Any] | None,
) -> tuple[Array, dict[int, Array]]:
    """Validate the arguments of `cramer_rao_bound`, and compute both kinds of bound.

    Returns:
        The (d, R) bounds on the columns' squared angular errors, and for each vandermonde mode the
        (R,) bounds on the variances of its generators' angles.
    """
    noise_variance = checks.validate_real("noise_variance", noise_variance, minimum=0)
    model = as_cp_model("model", fit_or_model)
    weights, factors_t = validate_unit_terms("model", model)
    layout = getattr(fit_or_model, "layout", None) or Layout.from_data(None, model.shape)
    if constraints is None:
        constraints = get_vandermonde_constraints(fit_or_model)
    if noise_covariance is None:
        noise_covariance = getattr(fit_or_model, "noise_covariance", None)
    whitening = Whitening.from_covariance(noise_covariance, layout, model.dtype)
    resolved_constraints = bind_constraints(constraints, layout, model.rank, model.dtype, whitening)
    equality_constraints = {
        mode: constraint
        for mode, constraint in resolved_constraints.items()
        if constraint.is_equality
    }
    n_parameters = sum(model.rank * min(factor_t.shape) for factor_t in factors_t)
    n_bytes = 4 * n_parameters**2 * factors_t[0].itemsize
    checks.require_memory("The bound", n_bytes, "The rank is too high.")

    with thread_budget.acquire_threads():
        if equality_constraints or whitening.covariance_roots:
            observed_factors_t = [
                layout.drop_unobserved(mode, factor_t, 1) for mode, factor_t in enumerate(factors_t)
            ]
            whitened = Terms.of(whitening.whiten_factors(observed_factors_t))
            _require_feasible_factors(whitened.factors_t, equality_constraints, layout, model.eps)
            unit_bounds, is_unidentifiable = _compute_structured_unit_bounds(
                whitened.factors_t, equality_constraints, whitening
            )
            weights = weights * whitened.weights / whitening.variance**0.5
        else:
            unit_bounds, is_unidentifiable = _compute_unit_bounds(
                factors_t, RankTolerances.from_epsilon(model.eps)
            )
    is_unidentifiable |= weights == 0
    # Scale the standard deviations, since a squared weight can overflow or underflow.
    with np.errstate(over="ignore"):
        divisors = np.where(is_unidentifiable, 1, weights)
        deviations = np.sqrt(unit_bounds) * noise_variance**0.5 / divisors
        column_bounds = np.where(is_unidentifiable, np.inf, deviations**2)
    # A column's angular error is its generator's times the standard deviation of the exponents.
    angle_bounds = {
        mode: column_bounds[mode] / cast("VandermondeConstraint", constraint).exponents.var()
        for mode, constraint in sorted(equality_constraints.items())
        if constraint.has_generators
    }
    return column_bounds, angle_bounds


def get_vandermonde_constraints(fit_or_model: Any) -> dict[Any, Any]:
    """Return {mode: "vandermonde"} for each mode of a fit that has generators; {} for a model."""
    return dict.fromkeys(getattr(fit_or_model, "generators", ()), VandermondeConstraint.name)


def _require_feasible_factors(
    factors_t: Sequence[Array], equality_constraints: Constraints, layout: Layout, eps: float
) -> None:
    """Raise an `InputError` unless each column is parallel to its projection on its constraint.

    Args:
        factors_t: The transposed unit-norm factors, of shapes (R, Iₙ).
        equality_constraints: The constraint of each mode to check.
        layout: Names the mode in the error message.
        eps: The machine epsilon of the precision in which the model is stored.
    """
    for mode, constraint in equality_constraints.items():
        projection_t = Terms.of([constraint.project_factor(factors_t[mode])]).factors_t[0]
        cosines = abs(np.vecdot(projection_t, factors_t[mode]))
        if cosines.min() < 1 - CONSTRAINT_TOLERANCE - 100 * eps:
            raise InputError(
                f"model must satisfy constraints, but column {cosines.argmin()} of its "
                f"{layout.format_mode_name(mode)} is not {constraint.name}."
            )


def _compute_structured_unit_bounds(
    factors_t: list[Array], equality_constraints: Constraints, whitening: Whitening
) -> tuple[Array, Array]:
    """Compute the bounds for unit weights and variance, with equality constraints or whitening.

    `factors_t`, of shapes (R, Iₙ), are whitened and have unit norm.

    Returns:
        The (d, R) bounds, and an (R,) mask of the components that are unidentifiable.
    """
    terms = Terms(np.ones(len(factors_t[0])), factors_t)
    bounds = compute_column_variances(terms, equality_constraints, whitening.covariance_roots)
    # Undoing the whitening can multiply a bound by the covariance's condition number without
    # changing identifiability, so that is judged from the bounds on the whitened factors.
    whitened_bounds = bounds
    if whitening.covariance_roots:
        whitened_bounds = compute_column_variances(terms, equality_constraints, {})
    if bounds is None or whitened_bounds is None:
        shape = tuple(factor_t.shape[1] for factor_t in factors_t)
        raise InputError(
            f"model, of rank {len(terms.weights)} and shape {shape}, is too large for a bound "
            "under constraints or noise_covariance."
        )
    return bounds, whitened_bounds.max(axis=0) > MAX_IDENTIFIABLE_VARIANCE


def _compute_unit_bounds(
    factors_t: Sequence[Array], tolerances: RankTolerances
) -> tuple[Array, Array]:
    """Compute the bounds for complete data, white noise of variance 1 and component weights of 1.

    The unit-norm `factors_t`, of shapes (R, Iₙ), are compressed by QR, and their Fisher
    information is inverted without a ridge. If it is singular, a proof of uniqueness under
    `tolerances` shows that to be due to rounding error.

    Returns:
        The (d, R) bounds, and an (R,) mask of the components that are unidentifiable.
    """
    order = len(factors_t)
    rank = len(factors_t[0])
    compressed = [compute_lq_triangle(factor_t) for factor_t in factors_t]
    root, null_space = invert_information(FisherInformation(compressed).to_matrix(scale_mode=0))
    if null_space.size and check_uniqueness(np.ones(rank), factors_t, tolerances).unique:
        # The null space is then due to rounding. Overstating its information keeps the bound valid.
        max_null_information = 40 * EPS * order * rank
        root = np.hstack([root, null_space / max_null_information**0.5])
        null_space = null_space[:, :0]
    bounds = compute_out_of_span_variances(factors_t, compressed, ridge=0)
    for mode, mode_root in enumerate(split_by_mode(root, compressed)):
        bounds[mode] += compute_tangential_variances(compressed[mode], mode_root).sum(axis=1)
    is_unidentifiable = np.zeros(rank, bool)
    for null_block in split_by_mode(null_space, compressed):
        is_unidentifiable |= (abs(null_block) ** 2).sum(axis=(1, 2)) > NULL_SPACE_TOLERANCE
    return bounds, is_unidentifiable
