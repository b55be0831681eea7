"""The interface of a loss, and least squares as its simplest implementation."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from polyad.algebra import Array
from polyad.errors import InputError
from polyad.fitting.cp.plan import FitOptions, choose_plan
from polyad.fitting.multistart import Plan
from polyad.problems.base import DataProblem
from polyad.problems.cells import Cells
from polyad.problems.validated_data import ValidatedData
from polyad.solvers.constraints.base import Constraints
from polyad.solvers.cp import Terms

LinearizedProblem = tuple[DataProblem, float]
"""A weighted least-squares problem, and the noise variance of an entry of weight 1 in it."""
FactorSolver = Callable[[DataProblem], Array]
"""Returns one mode's least-squares transposed factor (R, Iₙ) in a problem, given the others."""


@dataclass(frozen=True)
class Loss(ABC):
    """A loss function bound to one data set. The `squared_error` of its runs is its deviance.

    Attributes:
        name: The value of the argument `loss`.
        is_least_squares: Whether it is the squared error, so that `plan` is not needed.
        supported_options: Which of the options "ridge", "max_coherence" and "solver" it accepts.
        requires_elementwise_data: Whether the data must be available as `Cells`.
        discounts_outliers: Whether ranks are compared on the problem from `mask_outliers`.
        lower_bound: The lower bound that the loss imposes on every entry of a factor.
        has_known_variance: Whether the model determines each entry's variance, so that it need
            not be estimated from the residuals.
        unit: The number by which the user's data was divided.
        weight_scale: The number by which the user's entry weights were divided.
    """

    name: ClassVar[str]
    is_least_squares: ClassVar[bool] = False
    supported_options: ClassVar[tuple[str, ...]] = ()
    requires_elementwise_data: ClassVar[bool] = True
    discounts_outliers: ClassVar[bool] = False
    lower_bound: ClassVar[float] = -np.inf
    has_known_variance: ClassVar[bool] = False
    unit: float = 1.0
    weight_scale: float = 1.0

    @classmethod
    def from_data(cls, data: ValidatedData) -> Self:
        """Return the loss in the units of `data`.

        Raises:
            InputError: If the loss does not support the storage, values or whitening of `data`.
        """
        if data.whitening.covariance_roots and not cls.is_least_squares:
            raise InputError(f'noise_covariance requires loss="squares", but loss is {cls.name!r}.')
        if cls.requires_elementwise_data and Cells.of(data.problem) is None:
            raise InputError(
                f'loss="{cls.name}" needs a NumPy array, or a sparse one with mask="stored", '
                f"but X is a {data.problem.tensor.storage_name}."
            )
        return cls(data.data_scale, data.weight_scale)

    def require_supported_options(
        self, constraints: Constraints, option_names: Collection[str] = ()
    ) -> None:
        """Raise InputError if the loss does not support `constraints` or an option of `cp`.

        `option_names` are those of "ridge", "max_coherence" and "solver" that the user has set.
        """
        for name in option_names:
            if name not in self.supported_options:
                raise InputError(f'loss="{self.name}" takes no {name}. Omit {name}.')

    @abstractmethod
    def plan(
        self, problem: DataProblem, rank: int, constraints: Constraints, options: FitOptions
    ) -> Plan[Terms]:
        """Return the multi-start plan that minimises the loss. The data is not all zero."""

    @abstractmethod
    def linearised(self, problem: DataProblem, terms: Terms) -> LinearizedProblem | None:
        """Return the least-squares problem that approximates the loss near the fit `terms`.

        Standard errors and diagnostics are computed from it. None means that it is too large.
        """

    @abstractmethod
    def rescored(
        self, problem: DataProblem, rows: list[Array], mode: int, solve: FactorSolver, scale: float
    ) -> Array:
        """Return the scores of new samples that minimise the loss, with shape (R, n_samples).

        Args:
            problem: The new samples, as slices along `mode`.
            rows: The transposed factors, of shape (R, Iₙ), with least-squares scores in `mode`.
            mode: The mode of the samples. The factors of the other modes are fixed.
            solve: Returns the least-squares scores for a reweighted `problem`.
            scale: The fit's `scale`, in the user's units, or 0 if it has none.
        """

    def build_reweighted_problem(self, problem: DataProblem, terms: Terms) -> DataProblem | None:
        """Return a least-squares problem on which to choose a ridge if the fit `terms` diverges.

        None means that the loss has no automatic ridge.

        The base class always returns None.
        """
        return None

    def mask_outliers(self, problem: DataProblem, terms: Terms) -> DataProblem:
        """Return `problem` with zero weight on the entries that are outliers under `terms`.

        The base class treats no entry as an outlier, and returns `problem` unchanged.
        """
        return problem

    def unscale_deviance(self, deviances: Any) -> Any:
        """Convert a deviance, or a sequence of them, from the solver's units to the user's."""
        with np.errstate(over="ignore"):  # The square of `unit` may overflow.
            return np.multiply(deviances, self.unit * self.weight_scale) * self.unit

    def compute_null_deviance(self, problem: DataProblem) -> float:
        """Return the deviance of the baseline model, which by default has no components."""
        return problem.squared_norm

    def estimate_noise_decrease(self, problem: DataProblem, rank: int, deviance: float) -> float:
        """Return the largest decrease in deviance that one more component gains from noise.

        The noise level is estimated from `deviance`, that of a fit of `rank` components.
        """
        return problem.estimate_noise_decrease(rank, deviance)

    def compute_fit_attributes(
        self, data: ValidatedData, terms: Terms, history: list[float]
    ) -> dict[str, Any]:
        """Return the fields of a `CPFit` that the loss sets, by name and in the user's units.

        Args:
            data: The data that was fitted.
            terms: The final model.
            history: The deviance after each iteration, in the solver's units.
        """
        deviances = self.unscale_deviance(history)
        return {"deviance": float(deviances[-1]), "history": deviances}


def with_noise(problem: DataProblem, terms: Terms, error: float | None = None) -> LinearizedProblem:
    """Return `problem` and its estimated noise variance: squared error / residual dof.

    Args:
        problem: A least-squares problem.
        terms: Its fitted model.
        error: The squared error of `terms`. It is computed if None.
    """
    if error is None:
        error = problem.compute_loss(terms.to_weighted_factors())
    return problem, error / max(problem.count_residual_dof(len(terms.weights)), 1)


class SquaredLoss(Loss):
    """The weighted squared error Σ W·|X − M|²."""

    name = "squares"
    supported_options = ("ridge", "max_coherence", "solver")
    is_least_squares = True
    requires_elementwise_data = False

    plan = staticmethod(choose_plan)
    linearised = staticmethod(with_noise)

    def rescored(
        self, problem: DataProblem, rows: list[Array], mode: int, solve: FactorSolver, scale: float
    ) -> Array:
        """Return `rows[mode]` unchanged, since those are already the least-squares scores."""
        return rows[mode]

    def compute_fit_attributes(
        self, data: ValidatedData, terms: Terms, history: list[float]
    ) -> dict[str, Any]:
        """Return {}, since least squares sets no additional fields of a `CPFit`."""
        return {}
