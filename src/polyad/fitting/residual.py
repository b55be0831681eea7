"""The strongest rank-one terms of a model's residual, by the higher-order power method."""

import numpy as np

from polyad.algebra import Array
from polyad.problems.base import Problem
from polyad.solvers.als import update_factors
from polyad.solvers.constraints.base import Constraints
from polyad.solvers.cp import Terms
from polyad.solvers.initialization import initialize_random, project_feasible
from polyad.tensors.protocol import Contractible

# In white noise, no term lowers the loss by this many times `Problem.estimate_noise_decrease`.
MAX_WHITE_NOISE_RATIO = 2
# The ridge per unit of missing fraction and mean entry weight. It keeps a term from fitting a few
# observed entries by growing in the missing ones.
MISSING_ENTRY_RIDGE = 0.3
# From this congruence, two starts have converged to the same term.
DUPLICATE_CONGRUENCE = 0.5


def find_residual_terms(
    problem: Problem,
    residual: Contractible,
    count: int,
    constraints: Constraints,
    rng: np.random.Generator,
    model: Terms | None = None,
) -> tuple[Terms, Array]:
    """Find the strongest rank-one terms of `residual`, by power iterations and then ALS sweeps.

    Args:
        problem: Supplies the entry weights W and the ridge.
        residual: W·(X − M), for the current model M.
        count: The number of independent starts.
        constraints: Those that apply to single columns are imposed on the terms.
        rng: The source of the starts.
        model: M, if it is a CP model. Some starts reuse its columns.

    Returns:
        At most `count` distinct terms, and the decrease in loss from adding each one alone, with
        shape (n_terms,). Both are sorted by descending decrease.
    """
    column_constraints = {}
    for mode, constraint in constraints.items():
        column_constraint = constraint.get_column_constraint()
        if column_constraint is not None:
            column_constraints[mode] = column_constraint
    factors_t = _initialize_power_method(problem, residual, count, column_constraints, rng, model)

    # The power method converges slowly if most entries are missing.
    n_sweeps = 1 + round(6 * problem.missing_fraction**4)
    # The last mode holds the initialization, so the others are updated from it first.
    modes = problem.sweep_order[:-1] + problem.sweep_order * n_sweeps
    for mode, mttkrp in problem.downweight_outliers(residual).iter_mttkrps(factors_t, modes):
        factor_t = mttkrp
        if mode in column_constraints:
            factor_t = column_constraints[mode].project_factor(mttkrp)
        factors_t[mode] = Terms.of([factor_t]).factors_t[0]

    ridge = problem.ridge + MISSING_ENTRY_RIDGE * problem.missing_fraction * problem.mean_weight
    equations = problem.with_ridge(ridge).normal_equations(
        factors_t, problem.sweep_order * 2, count, residual
    )
    decreases = update_factors(equations, factors_t, column_constraints)

    terms = Terms.of(factors_t)
    distinct_indices: list[int] = []
    for index in np.argsort(-decreases):
        if (abs(terms.component_gram[index, distinct_indices]) < DUPLICATE_CONGRUENCE).all():
            distinct_indices.append(index)
    return terms.select_components(np.array(distinct_indices)), decreases[distinct_indices]


def _initialize_power_method(
    problem: Problem,
    residual: Contractible,
    n_starts: int,
    column_constraints: Constraints,
    rng: np.random.Generator,
    model: Terms | None,
) -> list[Array]:
    """Return random rank-one starts, stacked as transposed factors of shape (n_starts, Iₙ).

    In the last mode of the sweep, half select one slice in which `residual` is large, since a
    sparse term is almost orthogonal to a random start. A quarter copy a column of `model`, since
    the unexplained part of collinear components resembles them.
    """
    factors_t = project_feasible(
        initialize_random(problem, n_starts, rng), column_constraints
    ).factors_t
    last_mode = problem.sweep_order[-1]
    last_factor_t = factors_t[last_mode]
    ((_, sketch),) = residual.iter_mttkrps(factors_t, [last_mode])
    # This argmax samples a slice with a probability proportional to |sketch|².
    slice_indices = (abs(sketch) ** 2 / rng.exponential(size=sketch.shape)).argmax(axis=1)
    last_factor_t[::2] = slice_indices[::2, None] == np.arange(problem.shape[last_mode])
    if model is not None and len(model.weights):
        last_factor_t[1::4] = rng.choice(model.factors_t[last_mode], len(last_factor_t[1::4]))
    return factors_t
