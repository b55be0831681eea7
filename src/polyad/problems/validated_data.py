"""Validated and scaled data, and conversions between its units and the user's."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import sqrt
from typing import Any

import numpy as np

from polyad.algebra import Array, absorb_weights
from polyad.errors import InputError
from polyad.models.layout import Layout
from polyad.models.tucker import TuckerModel
from polyad.problems.base import DataProblem
from polyad.problems.coordinate import CoordinateProblem
from polyad.problems.whitening import Whitening
from polyad.tensors.protocol import Tensor

# Below this observed fraction a coordinate list is faster: one of its entries costs as much per
# pass as eight of a dense array.
MAX_COORDINATE_DENSITY = 0.12
# From this size that fraction is divided by 3, since a listed entry takes 25 times the memory.
LARGE_ARRAY_SIZE = 2**23
# The explanation that ends each message about an operation which missing entries rule out.
INCOMPLETE_DATA_MESSAGE = (
    "That needs complete data: a result for imputed values would prove nothing about X."
)


@dataclass(frozen=True)
class ValidatedData:
    """A least-squares problem that is ready for solvers, with its relation to the user's data.

    Attributes:
        problem: The problem of X / `data_scale`. Slices with no observed entry are dropped, unless
            `validate_data` was asked to keep them.
        data_scale: A power of two, so that scaling is exact.
        dtype: The dtype of results.
        layout: The shape, labels and missing entries of the user's data.
        weight_scale: The factor that converts the entry weights of `problem` to the user's.
        whitening: The transformation that was applied to `problem` for a known noise covariance.
    """

    problem: DataProblem
    data_scale: float
    dtype: np.dtype[Any]
    layout: Layout
    weight_scale: float = 1.0
    whitening: Whitening = field(default_factory=Whitening)

    @property
    def is_complete(self) -> bool:
        """True if every entry of `problem` has weight 1."""
        return self.problem.is_complete

    @property
    def tensor(self) -> Tensor:
        """The scaled data. Raises an `InputError` unless `is_complete`."""
        if not self.problem.is_complete:
            raise InputError(
                f"X has {self.layout.n_missing} missing entries. {INCOMPLETE_DATA_MESSAGE}"
            )
        return self.problem.tensor

    @property
    def norm(self) -> float:
        """‖X‖ under the entry weights, in the user's units."""
        return sqrt(self.problem.squared_norm) * sqrt(self.weight_scale) * self.data_scale

    @property
    def exact_fit_threshold(self) -> float:
        """The loss of `problem` below which a fit is exact to within roundoff."""
        resolution = float(max(np.finfo(self.dtype).eps, self.problem.tensor.error_resolution))
        return resolution**2 * self.problem.squared_norm

    @property
    def relative_rounding_error(self) -> float:
        """A bound on the relative error that rounding a well-scaled model to `dtype` adds."""
        return 4 * self.problem.ndim * float(np.finfo(self.dtype).eps)

    def to_relative_error(self, squared_errors: Any) -> Any:
        """Return √(squared_errors / ‖X‖²) for losses of `problem`, with ‖X‖ = 1 for zero data."""
        return np.sqrt(np.divide(squared_errors, self.problem.squared_norm or 1.0))

    def is_rounding_significant(self, squared_error: float, model_squared_norm: float) -> bool:
        """Return True if rounding a model to `dtype` could visibly change its `squared_error`.

        Args:
            squared_error: The model's loss in `problem`.
            model_squared_norm: The squared norm of its CP weights or of its Tucker core.
        """
        total_squared_norm = (
            self.problem.squared_norm + self.problem.mean_weight * model_squared_norm
        )
        is_double_precision = self.dtype == self.problem.dtype
        return squared_error < (1e-18 if is_double_precision else 1e-4) * total_squared_norm

    def unscale_values(self, values: Array) -> Array:
        """Return CP weights or a Tucker core in the user's units, as `values * data_scale`.

        Raises:
            InputError: If the result overflows `dtype`.
        """
        if not float(np.abs(values).max()) * self.data_scale <= float(np.finfo(self.dtype).max):
            raise InputError(
                f"X is too large for a model in {self.dtype}. Divide it by a constant."
            )
        return values * self.data_scale

    def to_problem_factors(self, weights: Array, factors_t: Sequence[Array]) -> list[Array]:
        """Convert a CP model of the user's X to transposed factors of a model of `problem`.

        Unobserved slices are dropped from `factors_t`, of shape (R, Iₙ), the factors are whitened,
        and the first absorbs `weights / data_scale`.
        """
        observed_factors_t = [
            self.layout.drop_unobserved(mode, factor_t, axis=1)
            for mode, factor_t in enumerate(factors_t)
        ]
        return absorb_weights(
            weights / self.data_scale, self.whitening.whiten_factors(observed_factors_t)
        )

    def to_problem_tucker(self, model: TuckerModel) -> tuple[Array, dict[int, Array]]:
        """Convert a Tucker model of the user's X to the core and bases of a model of `problem`.

        The core is divided by `data_scale`, and unobserved slices are dropped. Nothing is whitened.
        """
        core = model.core.astype(np.result_type(model.dtype, np.float64)) / self.data_scale
        for mode in model.whole_modes:
            core = self.layout.drop_unobserved(mode, core, axis=mode)
        bases = {
            mode: self.layout.drop_unobserved(mode, basis) for mode, basis in model.bases.items()
        }
        return core, bases

    def whiten(self, noise_covariance: Any) -> "ValidatedData":
        """Return a dense copy of the data, transformed so that its noise is white.

        `noise_covariance` maps modes to covariance matrices. If it is None or empty, the data is
        returned unchanged.
        """
        has_all_slices = self.problem.shape == self.layout.shape
        whitening = Whitening.from_covariance(
            noise_covariance, self.layout, self.dtype, keep_unobserved=has_all_slices
        )
        if not whitening.covariance_roots:
            return self
        problem = whitening.whiten_problem(self.to_dense().problem, self.layout)
        weight_scale = self.weight_scale / whitening.variance
        return replace(self, problem=problem, weight_scale=weight_scale, whitening=whitening)

    def to_coordinate_format_if_faster(self) -> "ValidatedData":
        """Return the data as a coordinate list if so few entries are observed that CP is faster."""
        problem = self.problem
        max_density = MAX_COORDINATE_DENSITY
        if problem.size >= LARGE_ARRAY_SIZE:
            max_density /= 3
        if problem.n_observed >= max_density * problem.size:
            return self
        observed = problem.extract_observed_entries()
        if observed is None:
            return self
        entries, weights = observed
        return replace(self, problem=CoordinateProblem(entries, weights))

    def to_dense(self) -> "ValidatedData":
        """Return the data with any coordinate list of observed entries made a dense array."""
        return replace(self, problem=self.problem.to_dense())
