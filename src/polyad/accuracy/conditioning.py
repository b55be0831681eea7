"""Coherence and optimal weights (Comon et al., section 3)."""

from typing import Any

import numpy as np

from polyad.algebra import Array, compute_gram, compute_max_off_diagonal
from polyad.checks import validate_finite_matrix
from polyad.models.cp import CPModel, as_cp_model, validate_unit_terms
from polyad.problems.input_validation import validate_data_for_model
from polyad.solvers.cp import Terms
from polyad.solvers.iterate import CPIterate
from polyad.threads import thread_budget


def coherence(factor: Any) -> float:
    """Return the largest |cosine| between two columns of a matrix, or 0 if it has only one.

    Raises:
        InputError: If a column is zero or not finite.

    Example:
        >>> round(coherence([[1, 3], [0, 4]]), 6)
        0.6
    """
    matrix = validate_finite_matrix("factor", factor)
    # A CP model has at least two modes, so add one of size 1 to reuse its column normalization.
    model = CPModel(None, [matrix, np.ones((1, matrix.shape[1]))])
    _, factors_t = validate_unit_terms("factor", model)
    return compute_max_off_diagonal(compute_gram(factors_t[0]))


def optimal_weights(X: Any, factors: Any, *, mask: Any = None, entry_weights: Any = None) -> Array:
    """Return the (R,) weights λ that minimize the squared error on X for fixed factors.

    They solve Gλ = f, where G is the entrywise product of the factors' Gram matrices and fᵣ is the
    inner product of component r with X. λ may be negative or complex. If G is singular, the
    solution that minimizes the sum of the components' squared norms is returned.

    Args:
        X: An array-like.
        factors: A list of (Iₙ, R) matrices, whose columns need not have unit norm, or a model,
            whose weights are ignored.
        mask: True where X was observed.
        entry_weights: As in `cp`. Required if `factors` is a fit that was made with them.

    Raises:
        InputError: If the shapes differ, or a column is zero or not finite.

    Example:
        >>> optimal_weights(np.diag([6, -1]), [2 * np.eye(2), np.eye(2)])
        array([ 3. , -0.5])
    """
    if isinstance(factors, list | tuple) and all(_is_matrix(item) for item in factors):
        model = CPModel(None, factors)
    else:
        model = CPModel(None, as_cp_model("factors", factors).factors)
    component_norms, factors_t = validate_unit_terms("factors", model)
    with thread_budget.acquire_threads():
        data = validate_data_for_model(factors, model.shape, X, mask, entry_weights)
        terms = Terms.of(data.to_problem_factors(np.full(model.rank, data.data_scale), factors_t))
        weights = CPIterate.from_optimal_weights(data.problem, terms.factors_t).terms.weights
    # A component that is non-zero only in unobserved slices has no norm left, and gets λ = 0.
    is_observed = terms.weights > 0
    observed_norms = np.where(is_observed, terms.weights, 1)
    return np.asarray(is_observed * weights * data.data_scale / (component_norms * observed_norms))


def _is_matrix(item: Any) -> bool:
    """Return True if `item` is a sequence of vectors, unlike the first item of a model pair."""
    return np.iterable(item) and np.ndim(next(iter(item), 0)) == 1
