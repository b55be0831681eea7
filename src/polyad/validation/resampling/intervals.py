"""Running moments of bootstrap deviations, and the confidence intervals that they give."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy

from polyad.algebra import Array
from polyad.fitting.cp_fit.resolved_specification import ResolvedSpecification
from polyad.fitting.progress import show_progress_bar
from polyad.models.layout import Layout
from polyad.threads import map_parallel_batched
from polyad.validation.resampling.result import Intervals

RandomGenerators = Sequence[np.random.Generator]
"""One independent generator per resample, so that results do not depend on the thread count."""

MAX_IDENTIFIABLE_ANGLE = 0.7
"""The angular error, in radians, above which a component's intervals are unbounded.

Refits stay at their start along a direction that the data determines so weakly, so the bootstrap
would underestimate its variance.
"""


class RunningMoments:
    """The entrywise mean and variance of a stream of arrays of one shape, ignoring NaN."""

    def __init__(self) -> None:
        # The count, the sum and the sum of squared magnitudes, stacked along axis 0.
        self._sums: Any = 0.0

    def add_observation(self, values: Array) -> None:
        """Add one array to the sums. Its NaN entries are not counted."""
        filled_values = np.nan_to_num(values)
        self._sums += np.array([~np.isnan(values), filled_values, abs(filled_values) ** 2])

    def compute_mean(self) -> Array:
        """Return the mean of each entry over the arrays added so far."""
        counts, sums, _ = self._sums
        return np.asarray(sums / counts)

    def compute_variance(self) -> Array:
        """Return the unbiased variance of each entry, or infinity if it has under two values."""
        counts, abs_sums, squared_sums = abs(self._sums)
        centered_squared_sums = np.maximum(squared_sums - abs_sums**2 / np.maximum(counts, 1), 0)
        return np.where(counts > 1, centered_squared_sums / np.maximum(counts - 1, 1), np.inf)


def accumulate_deviation_moments(
    draw_deviations: Callable[[np.random.Generator], list[Array]],
    rngs: RandomGenerators,
    *,
    progress: bool,
) -> list[RunningMoments]:
    """Call `draw_deviations` once per generator, in parallel, and accumulate its results.

    Args:
        draw_deviations: Refits one resample, and returns its deviations from the original fit.
        rngs: The generator of each resample.
        progress: Whether to show a progress bar.

    Returns:
        The moments of each array in the list that `draw_deviations` returns, in the same order.
    """
    moments: defaultdict[int, RunningMoments] = defaultdict(RunningMoments)
    with show_progress_bar("Resampling", progress) as report_progress:
        resamples = map_parallel_batched(lambda index: draw_deviations(rngs[index]), len(rngs))
        for completed_count, deviations in enumerate(resamples, start=1):
            report_progress(f"{completed_count} of {len(rngs)}")
            for index, deviation in enumerate(deviations):
                moments[index].add_observation(deviation)
    return list(moments.values())


def compute_t_quantile(level: float, dof: Array | int, n_resamples: int) -> Array:
    """Return the half-width, in standard errors, of a two-sided Student's t interval at `level`.

    The degrees of freedom are the lower of `dof` and `n_resamples - 1`, and at least 1.
    """
    return np.asarray(scipy.special.stdtrit(np.clip(dof, 1, n_resamples - 1), (1 + level) / 2))


def build_intervals(
    layout: Layout,
    resolved_specification: ResolvedSpecification,
    unbounded_components: list[int],
    mode: int,
    estimate: Array,
    variances_t: Array,
    quantiles_t: Array,
    data_scale: float = 1.0,
) -> Intervals:
    """Return the intervals `estimate` ± `quantiles_t` standard errors for one mode's factor.

    Real intervals are clipped at the lower bound of the mode's constraint, or else of the loss.

    Args:
        layout: The layout of the data. Its unobserved slices get NaN.
        resolved_specification: The constraints and the loss of the fit.
        unbounded_components: The components whose standard errors are set to infinity.
        mode: The factor's mode.
        estimate: The factor, of shape (I, R), with a row for every slice.
        variances_t: The variances of its entries, of shape (R, number of observed slices).
        quantiles_t: The half-widths in standard errors, which broadcast to `variances_t`.
        data_scale: Converts the square roots of `variances_t` to the units of `estimate`.
    """
    standard_errors_t = np.sqrt(variances_t) * data_scale
    standard_errors_t[unbounded_components] = np.inf
    standard_errors = layout.insert_unobserved(mode, standard_errors_t.T, np.nan)
    half_widths = layout.insert_unobserved(mode, (quantiles_t * standard_errors_t).T, np.nan)
    if estimate.dtype.kind == "c":
        # Circular errors have half of their variance in each part. Multiplying by 1 + 1j instead
        # would turn infinity into NaN.
        half_widths = np.repeat(half_widths / 2**0.5, 2, axis=1).view(complex)
        return Intervals(estimate, estimate - half_widths, estimate + half_widths, standard_errors)

    if mode in resolved_specification.constraints:
        lower_bound = resolved_specification.constraints[mode].lower_bound
    else:
        lower_bound = resolved_specification.loss.lower_bound
    lower = np.maximum(estimate - half_widths, np.minimum(lower_bound, estimate))
    return Intervals(estimate, lower, estimate + half_widths, standard_errors)


def extend_to_biased_estimate(intervals: Intervals, estimate: Array) -> Intervals:
    """Return the `intervals` of an unbiased estimate, extended to contain a biased `estimate`.

    The standard errors become root mean squared errors, with the estimates' difference as the bias.
    """
    # Complex limits bound each part separately.
    parts, lower, upper = (
        np.ascontiguousarray(values, intervals.lower.dtype).view(intervals.lower.real.dtype)
        for values in (estimate, intervals.lower, intervals.upper)
    )
    return Intervals(
        estimate,
        np.minimum(lower, parts).view(intervals.lower.dtype),
        np.maximum(upper, parts).view(intervals.lower.dtype),
        np.hypot(intervals.standard_errors, abs(estimate - intervals.estimate)),
    )
