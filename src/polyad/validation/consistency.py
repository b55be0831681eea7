"""The core consistency diagnostic (CORCONDIA) of Bro and Kiers."""

from typing import Any

import numpy as np

from polyad.algebra import (
    EPS,
    absorb_weights,
    compute_squared_norm,
    reconstruct_cp_tensor,
    reconstruct_tucker_tensor,
)
from polyad.errors import InputError
from polyad.fitting.specification import get_specification
from polyad.models.cp import as_cp_model
from polyad.problems.base import DataProblem
from polyad.problems.input_validation import validate_data_for_model
from polyad.solvers.cp import Terms
from polyad.threads import thread_budget

MAX_CORE_DEVIATION = 1e150
"""The entry of |S − I| from which its square may overflow, as when a component diverges."""


def core_consistency(model: Any, X: Any, *, mask: Any = None, entry_weights: Any = None) -> float:
    """Return 100 (1 − ‖S − I‖² / R), for the least-squares Tucker core S of a CP model's factors.

    I is the superdiagonal core of the CP model itself, with the weights in mode 0, as in TLViz. A
    value near 100 means that the data needs no interactions between components. One below about 80
    suggests too high a rank, or data that is not multilinear. Where the factors do not determine S,
    as when the rank R exceeds a mode's size, the S nearest to I is used, so the value errs high.

    Args:
        model: A fit, a model, a `(weights, factors)` pair or a pyttb ktensor.
        X: The data that the model was fitted to. S is fitted to its observed entries only.
        mask: True where X was observed.
        entry_weights: As in `cp`. Required if the fit was made with them.

    Example:
        >>> core_consistency((None, [np.eye(2)] * 3), [[[1, 0], [0, 0]], [[0, 0], [1, 1]]])
        50.0
    """
    cp_model = as_cp_model("model", model)
    with thread_budget.acquire_threads():
        data = validate_data_for_model(model, cp_model.shape, X, mask, entry_weights)
        terms = Terms.from_cp_model(data, cp_model)
        problem = data.problem
        loss_type = get_specification(model, cp_model).get_loss_type()
        if not loss_type.is_least_squares:
            linearization = loss_type.from_data(data).linearised(problem, terms)
            if linearization is None:
                raise InputError(
                    f"X, of shape {cp_model.shape}, is too large for the core consistency of a fit "
                    f"with loss={model.loss!r}."
                )
            problem, _ = linearization
        return compute_core_consistencies(problem, terms)[0]


def compute_core_consistencies(
    problem: DataProblem, terms: Terms, max_steps: int = 1000
) -> list[float]:
    """Return the core consistency of a CP model for each choice of the mode that has the weights.

    The Tucker core is fitted once, in orthonormal bases of the factors' column spaces. Components
    with zero weight are ignored.

    Args:
        problem: The least-squares problem that the model was fitted to.
        terms: The CP model.
        max_steps: The iteration limit of the core's solve, which is iterative for incomplete data.

    Returns:
        One value per mode, at most 100. It is −inf if the core's deviation would overflow.
    """
    terms = terms.select_components(terms.weights != 0)
    rank = len(terms.weights)
    if rank == 0:
        return [100.0] * problem.ndim

    bases = {}
    projected_factors_t = []
    for mode, factor_t in enumerate(terms.factors_t):
        left_vectors, singular_values, _ = np.linalg.svd(factor_t.T, full_matrices=False)
        rank_tolerance = max(factor_t.shape) * EPS * singular_values[0]
        bases[mode] = left_vectors[:, singular_values > rank_tolerance]
        projected_factors_t.append(factor_t @ bases[mode].conj())
    cp_core = reconstruct_cp_tensor(absorb_weights(terms.weights, projected_factors_t))
    core_difference = problem.solve_core(bases, cp_core, max_steps) - cp_core

    consistencies = []
    for weighted_mode in range(problem.ndim):
        pseudoinverses = {
            mode: np.linalg.pinv(
                factor_t.T * terms.weights if mode == weighted_mode else factor_t.T
            )
            for mode, factor_t in enumerate(projected_factors_t)
        }
        deviation = reconstruct_tucker_tensor(core_difference, pseudoinverses)  # S − I.
        if abs(deviation).max() < MAX_CORE_DEVIATION:
            consistencies.append(100 * (1 - compute_squared_norm(deviation) / rank))
        else:
            consistencies.append(-np.inf)
    return consistencies
