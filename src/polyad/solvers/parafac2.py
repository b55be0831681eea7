"""ALS for PARAFAC2, with the missing values as one more block of unknowns (Kiers 1997)."""

from dataclasses import dataclass

from polyad.algebra import Array, compute_squared_norm
from polyad.problems.parafac2 import Parafac2Problem
from polyad.solvers.als import ALSSolver, extrapolate_factors
from polyad.solvers.constraints.base import Constraints
from polyad.solvers.cp import Terms
from polyad.solvers.loop import SolverRun, run_solver
from polyad.solvers.stopping import StoppingCriteria

# PARAFAC2 converges slowly, so the remaining decrease is estimated from two steps of four sweeps.
DEFAULT_SWEEPS_PER_STEP = 4
CONVERGENCE_WINDOW = 2


@dataclass(frozen=True)
class ImputedTerms(Terms):
    """A PARAFAC2 model with the values imputed for missing entries, on which its profiles depend.

    Attributes:
        imputed_values: The value at each of the problem's `missing_indices`.
    """

    imputed_values: Array

    def get_imputed_values(self) -> Array:
        """Return the stored estimates of the entries at the problem's `missing_indices`."""
        return self.imputed_values


def apply_imputed_values(problem: Parafac2Problem, terms: Terms) -> Parafac2Problem:
    """Return `problem` with its missing entries set to the imputed values of `terms`, if any."""
    imputed_values = terms.get_imputed_values()
    return problem if imputed_values is None else problem.with_imputed_values(imputed_values)


def run_parafac2_als(
    problem: Parafac2Problem,
    start: Terms,
    criteria: StoppingCriteria,
    constraints: Constraints,
    sweeps_per_step: int = DEFAULT_SWEEPS_PER_STEP,
) -> SolverRun[Terms]:
    """Fit PARAFAC2 by ALS with momentum from `start`, imputing any missing entries.

    Each iteration that `criteria` counts consists of `sweeps_per_step` sweeps.
    """
    solver_class = ImputingALSSolver if problem.missing_indices.size else ALSSolver
    solver = solver_class(problem, start, sweeps_per_step, constraints, CONVERGENCE_WINDOW)
    return run_solver(solver, criteria)


class ImputingALSSolver(ALSSolver):
    """ALS that imputes missing entries from the last model, with the momentum of the factors."""

    _problem: Parafac2Problem

    def __init__(
        self,
        problem: Parafac2Problem,
        start: Terms,
        sweeps_per_step: int,
        constraints: Constraints,
        convergence_window: int,
    ) -> None:
        """Fill the missing entries with the imputed values of `start`, or else of `problem`."""
        imputed_values = start.get_imputed_values()
        if imputed_values is None:
            imputed_values = problem.tensor.values.take(problem.missing_indices)
        self._imputed_values = imputed_values
        self._previous_imputed_values = imputed_values
        self._observed_squared_norm = problem.squared_norm
        imputed_problem = problem.with_imputed_values(imputed_values)
        super().__init__(imputed_problem, start, sweeps_per_step, constraints, convergence_window)

    def _try_sweep(self) -> bool:
        """Sweep with extrapolated imputed values, and impute again if that lowers the loss."""
        problem = self._problem
        tensor = problem.tensor
        (extrapolated_values,) = extrapolate_factors(
            [self._imputed_values], [self._previous_imputed_values], self._steps_since_restart
        )
        tensor.values.put(problem.missing_indices, extrapolated_values)
        imputed_squared_norm = compute_squared_norm(extrapolated_values)
        problem.squared_norm = self._observed_squared_norm + imputed_squared_norm
        is_accepted = super()._try_sweep()
        if is_accepted:
            scores_t, profile_coefficients_t, loadings_t = self._factors_t
            profiles_t = profile_coefficients_t @ tensor.polar_factors_t
            model_values = tensor.scale_profiles(scores_t, profiles_t).T @ loadings_t
            self._previous_imputed_values = self._imputed_values
            self._imputed_values = model_values.take(problem.missing_indices)
        tensor.values.put(problem.missing_indices, self._imputed_values)
        return is_accepted

    def get_result(self) -> tuple[Terms, float]:
        """Return the model with its imputed values, and its loss computed from the residuals."""
        terms = self.terms
        model = ImputedTerms(terms.weights, terms.factors_t, self._imputed_values)
        return model, self._problem.compute_loss(self._factors_t)
