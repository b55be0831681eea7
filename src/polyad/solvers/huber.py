"""Huber's loss, minimized by iteratively reweighted least squares (Holland and Welsch 1977)."""

from collections.abc import Callable
from functools import partial
from math import inf

import numpy as np

from polyad.algebra import Array
from polyad.problems.base import DataProblem
from polyad.problems.cells import Cells
from polyad.solvers.cp import CPSolver, Terms
from polyad.solvers.loop import SolverRun, Status
from polyad.solvers.stopping import StoppingCriteria, build_reweighting_criteria

# Where the loss becomes linear, in standard deviations. It gives 95% efficiency on Gaussian noise.
HUBER_THRESHOLD = 1.345

# A residual begins to lose influence once it exceeds both this many standard deviations and the
# root mean square of the model.
TAPER_THRESHOLD = 6.0

# The fraction of Huber's influence that the largest residuals keep, so that no weight is zero.
MIN_TAPER = 0.01

# The median magnitude of real and of complex Gaussian noise of variance 1, by dtype kind.
GAUSSIAN_MEDIAN_MAGNITUDES = {"f": 0.6745, "c": 0.8326}

# The residuals of the entries above the model's root mean square may exceed the scale by this
# factor. Under uniform noise, the median of MIN_SIGNAL_ENTRIES of them does so in 1% of cases.
MAX_SIGNAL_SCALE_RATIO = 1.5
MIN_SIGNAL_ENTRIES = 30

# The scale is then frozen: with few entries, the residuals and their scale can shrink without end.
MAX_SCALE_UPDATES = 25

# The lower bound of the scale, relative to the model's root mean square, for an exact fit.
MIN_RELATIVE_SCALE = 1e-9


class HuberResiduals:
    """The weighted residuals of a CP model, with their robust scale and their Huber weights.

    Huber's loss gives every outlier the same influence, which biases a fit if most have the same
    sign. Tapering reduces the influence of gross outliers, as in Hampel's three-part function.

    Args:
        problem: The least-squares problem.
        cells: Its values and entry weights.
        terms: The model.
        scale: The standard deviation of the noise, or 0 to estimate it from the residuals.
        is_tapered: Whether to taper the influence of gross outliers.

    Attributes:
        cells: As given.
        model_values: The model at the entries of `cells`, with the shape of `cells.values`.
        magnitudes: √weight·|value − model|, of the same shape.
        min_scale: The lower bound of `scale`.
        scale: The given or estimated standard deviation.
    """

    def __init__(
        self,
        problem: DataProblem,
        cells: Cells,
        terms: Terms,
        scale: float = 0.0,
        *,
        is_tapered: bool = True,
    ) -> None:
        """Compute √W·|X − M| for the model `terms`, and estimate `scale` if it is not set."""
        self.cells = cells
        self.model_values = cells.evaluate_cp_model(terms.to_weighted_factors())
        sqrt_weights = np.sqrt(cells.weights, dtype=float)
        self.magnitudes = abs(cells.values - self.model_values) * sqrt_weights
        model_magnitudes = abs(self.model_values) * sqrt_weights
        model_rms = float(np.linalg.norm(model_magnitudes)) / problem.n_observed**0.5
        self.min_scale = MIN_RELATIVE_SCALE * model_rms + 1e-150
        if not scale:
            scale = self._estimate_scale(problem, len(terms.weights), model_magnitudes > model_rms)
        self.scale = max(scale, self.min_scale)
        self._taper_start = max(TAPER_THRESHOLD * self.scale, model_rms) if is_tapered else 1e300

    def _estimate_scale(self, problem: DataProblem, rank: int, is_signal: Array) -> float:
        """Estimate the noise's standard deviation from the median magnitude of the residuals.

        A fit can zero as many residuals as it has parameters, so that many are left out. If noise
        grows with the signal, the median is that of the background, and entire peaks would count
        as outliers. So the median of the entries `is_signal` sets a lower bound.
        """
        residual_dof_fraction = max(problem.count_residual_dof(rank), 1) / problem.n_observed
        observed_magnitudes = self.cells.select_observed(self.magnitudes)
        median = float(np.quantile(observed_magnitudes, 1 - residual_dof_fraction / 2))
        if np.count_nonzero(is_signal) >= MIN_SIGNAL_ENTRIES:
            signal_median = float(np.median(self.magnitudes[is_signal]))
            median = max(median, signal_median / MAX_SIGNAL_SCALE_RATIO)
        return median / GAUSSIAN_MEDIAN_MAGNITUDES[problem.dtype.kind]

    def compute_robust_weights(self, threshold: float = HUBER_THRESHOLD) -> Array:
        """Return taper·min(1, threshold·scale / magnitude), with the shape of `magnitudes`.

        Multiplying a residual by its weight clips it at `threshold` standard deviations. The taper
        decreases linearly from 1 to `MIN_TAPER` for gross outliers.
        """
        taper = np.clip(2 - self.magnitudes / self._taper_start, MIN_TAPER, 1)
        return np.asarray(
            taper * threshold * self.scale / np.maximum(self.magnitudes, threshold * self.scale)
        )

    @property
    def deviance(self) -> float:
        """Twice the tapered Huber loss: the squared error, if no residual is clipped."""
        cutoff = HUBER_THRESHOLD * self.scale
        clipped = np.minimum(self.magnitudes, cutoff)
        excess = self.magnitudes[self.magnitudes > self._taper_start] / self._taper_start - 1
        taper_reduction = 0.0
        if excess.size:
            clipped_excess = np.minimum(excess, 1 - MIN_TAPER)
            taper_integral = float(clipped_excess @ (2 * excess - clipped_excess))
            taper_reduction = cutoff * self._taper_start * taper_integral
        return float(np.vdot(clipped, 2 * self.magnitudes - clipped)) - taper_reduction

    def build_reweighted_problem(self) -> DataProblem:
        """Return the weighted least-squares problem that majorizes Huber's loss at this model."""
        return self.cells.problem(
            self.cells.values, self.cells.weights * self.compute_robust_weights()
        )

    def build_clipped_problem(self, threshold: float, multiplier: float = 1.0) -> DataProblem:
        """Return the least-squares problem whose data is model + multiplier·(clipped residuals).

        The residuals are clipped at `threshold` standard deviations. The entry weights are kept.
        """
        clipped_residuals = (self.cells.values - self.model_values) * (
            multiplier * self.compute_robust_weights(threshold)
        )
        return self.cells.problem(self.model_values + clipped_residuals, self.cells.weights)


class IRLSSolver(CPSolver):
    """Iteratively reweighted least squares for Huber's loss. `squared_error` is the deviance.

    Args:
        problem: The least-squares problem.
        cells: Its values and entry weights.
        start: The initial model.
        solve_weighted: Solves a weighted least-squares problem from a model, under given criteria.
        is_tapered: Whether to taper the influence of gross outliers.
    """

    _problem: DataProblem

    def __init__(
        self,
        problem: DataProblem,
        cells: Cells,
        start: Terms,
        solve_weighted: Callable[[DataProblem, Terms, StoppingCriteria], SolverRun[Terms]],
        *,
        is_tapered: bool,
    ) -> None:
        """Store the weighted solver, and compute the Huber residuals of `start`."""
        super().__init__(problem, start)
        self._terms = start
        self._solve_weighted = solve_weighted
        self._last_decrease = inf
        self._step_count = 0
        self._compute_residuals = partial(HuberResiduals, problem, cells, is_tapered=is_tapered)
        self._residuals = self._compute_residuals(start)

    @property
    def terms(self) -> Terms:
        """The current CP model, which is `start` before the first step."""
        return self._terms

    def step(self) -> float | None:
        """Solve one reweighted problem, and then update the scale and the Huber weights.

        Returns:
            The deviance times the relative progress of the fit and of its scale, or None if the
            weighted fit is degenerate.
        """
        previous = self._residuals
        reweighted = previous.build_reweighted_problem().with_ridge(self._problem.ridge)
        # Outliers can make up nearly all of the loss, so decreases are relative to the noise.
        noise_squared_norm = self._problem.n_observed * previous.scale**2
        initial_loss = reweighted.compute_loss(self._terms.to_weighted_factors())
        criteria = build_reweighting_criteria(noise_squared_norm, self._last_decrease)
        run = self._solve_weighted(reweighted, self._terms, criteria)
        decrease = initial_loss - run.squared_error
        self._terms = run.model
        self._last_decrease = max(decrease, 1e-7 * noise_squared_norm)

        self._step_count += 1
        fixed_scale = previous.scale if self._step_count > MAX_SCALE_UPDATES else 0.0
        current = self._residuals = self._compute_residuals(run.model, fixed_scale)
        self.squared_error = current.deviance
        if run.status is Status.DEGENERATE:
            return None
        if previous.scale == previous.min_scale and current.scale == current.min_scale:
            return 0.0
        scale_change = 1e-2 * (current.scale / previous.scale - 1) ** 2
        return (max(decrease, 0) / noise_squared_norm + scale_change) * self.squared_error
