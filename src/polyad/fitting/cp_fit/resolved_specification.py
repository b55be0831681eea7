"""A `ModelSpecification` bound to one data set, in the units that solvers use."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

from polyad.algebra import Array
from polyad.fitting.cp.coherence import CoherenceLimit, validate_max_coherence
from polyad.fitting.cp.constraints import validate_constraints
from polyad.fitting.cp.plan import FitOptions
from polyad.fitting.cp.regularization import CPSolution, fit_regularized_cp
from polyad.fitting.cp_fit.result import CPFit
from polyad.fitting.losses.base import Loss, SquaredLoss
from polyad.fitting.multistart import run_multistart
from polyad.fitting.ridge import RidgeResult, validate_ridge
from polyad.fitting.specification import ModelSpecification
from polyad.problems.base import DataProblem
from polyad.problems.validated_data import ValidatedData
from polyad.problems.whitening import Whitening
from polyad.solvers.constraints.base import Constraints
from polyad.solvers.cp import Terms
from polyad.solvers.initialization import pad_to_rank
from polyad.solvers.loop import Status


@dataclass(frozen=True)
class ResolvedSpecification:
    """The constraints, penalty and loss of a CP model, validated for one data set.

    `cp` fits through it, and validation uses it to refit subsets of the data in the same way.

    Attributes:
        is_trilinear: Whether all samples share the factors of the other modes, unlike in PARAFAC2.
        min_sample_count: The minimum number of samples for which a refit is meaningful.
        constraints: The constraint of each constrained mode, on its observed slices.
        ridge: The penalty on Σλ², or None to choose one if least squares diverges.
        coherence_limit: The upper limit on the coherence of the components.
        loss: The loss to minimise.
        whitening: The transformation that has been applied to the data.
    """

    is_trilinear: ClassVar[bool] = True
    min_sample_count: ClassVar[int] = 3
    constraints: Constraints = field(default_factory=dict)
    ridge: float | None = 0.0
    coherence_limit: CoherenceLimit = field(default_factory=CoherenceLimit)
    loss: Loss = field(default_factory=SquaredLoss)
    whitening: Whitening = field(default_factory=Whitening)

    @classmethod
    def from_specification(
        cls, specification: ModelSpecification, data: ValidatedData, solver: str = "auto"
    ) -> Self:
        """Validate `specification` against `data` and `solver`, and convert it to solver units."""
        rank = specification.rank
        return cls(
            ridge=validate_ridge(specification.ridge, data),
            coherence_limit=validate_max_coherence(specification.max_coherence, rank, data),
            constraints=validate_constraints(specification.regularizers, data, rank, solver),
            loss=specification.get_loss_type().from_data(data),
            whitening=data.whitening,
        )

    @classmethod
    def from_fit(cls, fit: Any, data: ValidatedData) -> "ResolvedSpecification":
        """Bind a fit's specification to its data, for a refit.

        If `fit` is not a `CPFit`, the result is least squares without constraints or ridge.
        """
        if not isinstance(fit, CPFit):
            return cls()
        # The fixed columns and an active limit are taken as the model attains them. "auto" may have
        # tightened the limit, and `Preprocessing.unscale` changes the coordinates of both.
        specification = fit.specification.with_fitted_factors(fit.model.factors)
        if not fit.is_coherence_limit_active:
            return cls.from_specification(specification, data)
        resolved_specification = cls.from_specification(
            replace(specification, max_coherence=None), data
        )
        _, factors_t = fit.model.unit_terms()
        coherence_limit = CoherenceLimit(Terms.of(factors_t).coherence)
        return replace(resolved_specification, coherence_limit=coherence_limit)

    def get_sampling_error(self, mode: int) -> str:
        """Return a clause that says why the slices of `mode` cannot be resampled, or ""."""
        if mode in self.constraints and self.constraints[mode].has_generators:
            cause = "is vandermonde"
        elif mode in self.whitening.covariance_roots:
            cause = "has a noise_covariance"
        else:
            return ""
        return f"a mode that {cause} holds no independent samples, so choose another as the mode"

    def select_slices(self, mode: int, slice_indices: Array) -> "ResolvedSpecification":
        """Return the specification for the data restricted to `slice_indices` along `mode`."""
        constraints = dict(self.constraints)
        if mode in constraints:
            constraints[mode] = constraints[mode].on_slices(slice_indices)
        return replace(self, constraints=constraints)

    def fit(self, problem: DataProblem, rank: int, options: FitOptions) -> CPSolution:
        """Fit a model of `rank` to `problem` under this specification, without checks or warnings.

        If a loss other than least squares diverges, the ridge is chosen on its reweighted
        least-squares problem, where it has one.

        Returns:
            The result of the multi-start search, and the final model with its ridge and its
            unpenalised squared error, whatever the loss is.
        """
        if self.loss.is_least_squares or not problem.squared_norm:
            return fit_regularized_cp(
                problem, rank, self.constraints, options, self.ridge, self.coherence_limit
            )
        penalized_problem = problem.with_ridge(self.ridge or 0.0)
        search_result = run_multistart(
            self.loss.plan(penalized_problem, rank, self.constraints, options)
        )
        best_run = search_result.best_run
        model = pad_to_rank(problem, best_run.model, rank, self.constraints, options.rng)
        ridge_result = RidgeResult(penalized_problem.ridge, model, squared_error=0.0)
        if best_run.status is Status.DEGENERATE:
            reweighted_problem = self.loss.build_reweighted_problem(penalized_problem, model)
            if reweighted_problem is not None:
                _, ridge_result = fit_regularized_cp(
                    reweighted_problem,
                    rank,
                    self.constraints,
                    replace(options, init=model, n_init=1),
                    self.ridge,
                    self.coherence_limit,
                )
        squared_error = problem.with_ridge(0.0).compute_loss(
            ridge_result.model.to_weighted_factors()
        )
        return search_result, replace(ridge_result, squared_error=squared_error)
