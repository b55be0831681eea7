"""Outlier diagnostics for each slice, and the variance explained by each component."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.linalg import orth

from polyad.algebra import Array
from polyad.fitting.tables import build_slice_table
from polyad.models.cp import as_cp_model
from polyad.models.tucker import as_tucker_model
from polyad.problems.grams import compute_component_gram
from polyad.problems.input_validation import validate_data_for_model
from polyad.solvers.cp import Terms
from polyad.threads import thread_budget

OUTLIER_Z_SCORE = 3.5
"""The robust standard deviations above the median from which a slice's error is an outlier."""

MAD_TO_STANDARD_DEVIATION = 1.4826
"""The standard deviation of a normal distribution over its median absolute deviation."""

MIN_OUTLIER_ERROR_RATIO = 1.5
"""The multiple of the median error that an outlier must exceed, however small the spread is."""

GRAM_RIDGE = 1e-13
"""Added to the diagonal of the components' Gram matrix, which empty components make singular."""


def slice_diagnostics(
    model: Any, X: Any, mode: int | str = 0, *, mask: Any = None, entry_weights: Any = None
) -> pd.DataFrame:
    """Return the leverage and the residual error of each slice along a mode, to detect outliers.

    A slice with a high residual does not follow the model. One with a high leverage strongly
    influences the model, and at 1 has a component to itself. An unobserved slice has NaN.

    Args:
        model: A CP or Tucker fit or model.
        X: The data that the model was fitted to.
        mode: The mode's number or name.
        mask: True where X was observed.
        entry_weights: As in `cp`. Required if the fit was made with them.

    Returns:
        A row per slice, with the columns `leverage` (the diagonal of A(AᴴA)⁺Aᴴ for the mode's
        factor A), `squared_error`, `n_observed`, `mean_squared_error`, `error_ratio` (that over the
        whole tensor's), `high_leverage` (above 3 times the mean, or 0.99 where the mean is below
        0.5) and `high_residual` (a mean squared error above 1.5 times the median, whose cube root
        is 3.5 robust standard deviations above the median's).

    Example:
        >>> import polyad
        >>> truth = polyad.random_model((20, 15, 10), 2, rng=0)
        >>> X = polyad.add_noise(truth.to_tensor(), snr=30, rng=1)
        >>> X[7] += 0.3 * np.random.default_rng(2).standard_normal((15, 10))
        >>> slice_diagnostics(polyad.cp(X, 2), X).query("high_residual").index.tolist()
        [7]
    """
    tucker_model = as_tucker_model(model)
    validated_model = as_cp_model("model", model) if tucker_model is None else tucker_model
    with thread_budget.acquire_threads():
        data = validate_data_for_model(model, validated_model.shape, X, mask, entry_weights)
        layout = data.layout
        problem = data.problem
        mode = layout.resolve_mode(mode)
        if tucker_model is None:
            terms = Terms.from_cp_model(data, as_cp_model("model", validated_model))
            errors = problem.compute_slice_losses(terms.to_weighted_factors(), mode)
            leverages = _compute_leverages(terms.factors_t[mode][terms.weights > 0].T)
        else:
            errors = problem.compute_tucker_slice_losses(
                *data.to_problem_tucker(tucker_model), mode
            )
            if mode in tucker_model.whole_modes:  # The factor is the identity.
                leverages = np.ones(problem.shape[mode])
            else:
                leverages = _compute_leverages(
                    layout.drop_unobserved(mode, tucker_model.bases[mode])
                )

    observed_counts = problem.count_observed_per_slice(mode)
    mean_errors = errors / observed_counts
    overall_mean_error = errors.sum() / observed_counts.sum()
    is_above_rounding = errors > 100 * data.exact_fit_threshold
    with np.errstate(over="ignore"):  # A square may leave the float range.
        unscaled_errors = errors * data.data_scale * data.data_scale * data.weight_scale
    # Each column's values, and its fill value for unobserved slices.
    column_values = {
        "leverage": (leverages, np.nan),
        "squared_error": (unscaled_errors, np.nan),
        "n_observed": (observed_counts, 0),
        "mean_squared_error": (unscaled_errors / observed_counts, np.nan),
        "error_ratio": (mean_errors / (overall_mean_error or 1), np.nan),
        "high_leverage": (_flag_high_leverages(leverages), False),
        "high_residual": (_flag_high_residuals(mean_errors) & is_above_rounding, False),
    }
    columns = {
        name: layout.insert_unobserved(mode, values, fill_value)
        for name, (values, fill_value) in column_values.items()
    }
    return build_slice_table(layout, mode, columns)


def _compute_leverages(factor: Array) -> Array:
    """Return the diagonal, of shape (I,), of the projector on the columns of an (I, R) factor."""
    return np.asarray((abs(orth(factor)) ** 2).sum(axis=1))


def _flag_high_leverages(leverages: Array) -> Array:
    """Return True for leverages above 3 times the mean, or above 0.99 if the mean is below 0.5."""
    mean_leverage = leverages.mean()
    threshold = 3 * mean_leverage
    if mean_leverage < 0.5:
        threshold = min(threshold, 0.99)
    return np.asarray(leverages > threshold)


def _flag_high_residuals(mean_errors: Array) -> Array:
    """Return True for the slices whose mean squared errors, of shape (I,), are high outliers.

    The test is a robust z-score of the cube roots, which are nearly normal for chi-squared errors.
    """
    cube_roots = np.cbrt(mean_errors)
    median_root = np.cbrt(np.median(mean_errors))
    deviations = cube_roots - median_root
    threshold = OUTLIER_Z_SCORE * MAD_TO_STANDARD_DEVIATION * np.median(abs(deviations))
    is_large = mean_errors > MIN_OUTLIER_ERROR_RATIO * median_root**3
    return np.asarray((deviations > threshold) & is_large)


def explained_variance(
    model: Any, X: Any, *, mask: Any = None, entry_weights: Any = None
) -> pd.DataFrame:
    """Return the fraction of ‖X‖² that each CP component explains, over the observed entries.

    Components overlap, so there are three measures, which agree only if the components are
    orthogonal. No column need sum to the fraction that the whole model explains.

    Args:
        model: A fit, a model, a `(weights, factors)` pair or a pyttb ktensor.
        X: The data that the model was fitted to.
        mask: True where X was observed.
        entry_weights: As in `cp`. Required if the fit was made with them.

    Returns:
        A row per component, with the columns `share`, its squared norm; `unique`, the increase in
        squared error if it is removed and the other weights are refitted; and `alone`, what it
        explains without the others, at its optimal weight. All are fractions of ‖X‖². Only `share`
        can exceed 1, where other components cancel a part of this one.

    Example:
        >>> table = explained_variance(([4, 3], [np.eye(2)] * 2), np.diag([4, 3]))
        >>> table["unique"].round(2).tolist()
        [0.64, 0.36]
    """
    cp_model = as_cp_model("model", model)
    with thread_budget.acquire_threads():
        data = validate_data_for_model(model, cp_model.shape, X, mask, entry_weights)
        terms = Terms.from_cp_model(data, cp_model)
        factors_t = [
            factor_t.astype(np.result_type(factor_t, data.problem.dtype))
            for factor_t in terms.factors_t
        ]
        mode, gram, mttkrp = next(data.problem.normal_equations(factors_t))

    # The normal equations of the component weights, with the unit rank-one terms as regressors.
    is_nonzero = terms.weights > 0
    component_gram = compute_component_gram(gram, factors_t[mode]) * np.outer(
        is_nonzero, is_nonzero
    )
    inverse_gram = np.linalg.inv(component_gram + GRAM_RIDGE * np.eye(cp_model.rank))
    rhs = np.vecdot(factors_t[mode], mttkrp) * is_nonzero
    optimal_weights = inverse_gram @ rhs
    squared_norms = component_gram.diagonal().real
    columns = {
        "share": terms.weights**2 * squared_norms,
        "unique": abs(optimal_weights) ** 2 / inverse_gram.diagonal().real,
        "alone": abs(rhs) ** 2 / (squared_norms + 1e-290),  # An empty component has norm 0.
    }
    table = pd.DataFrame(columns, pd.RangeIndex(cp_model.rank, name="component"))
    return table / (data.problem.squared_norm or 1.0)
