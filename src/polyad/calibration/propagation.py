"""First-order propagation of the scores' errors to one analyte's concentrations."""

import numpy as np

from polyad.accuracy.fisher_information import INFORMATION_RIDGE
from polyad.algebra import EPS, Array, normalize_rows
from polyad.calibration.covariance import ScoreCovariance, compute_score_covariances
from polyad.calibration.noise import ScoreNoise
from polyad.calibration.scatter import ExcessScatter, compute_slope_weights, estimate_excess_scatter

# For noise of variance 1, a score's variance above this is bounded only by the ridge.
MAX_IDENTIFIABLE_VARIANCE = 1e-4 / INFORMATION_RIDGE


class CalibrationLine:
    """The line through the origin of one component's scores against an analyte's standards.

    Args:
        noise: The fit of the I observed samples, and its noise.
        sample_scales: (I,): the multipliers that undo any scaling of the samples.
        component: The index of the analyte's component.
        concentrations: (I,), with NaN for the samples that are not standards.

    Attributes:
        is_standard: (I,): True for the standards.
        levels: The concentrations of the standards that hold the analyte.
        predicted: (I,): the scores over the slope.
        scatter: The standards' scatter about the line that the noise does not explain.
    """

    def __init__(
        self, noise: ScoreNoise, sample_scales: Array, component: int, concentrations: Array
    ) -> None:
        self.noise = noise
        self.sample_scales = sample_scales
        self.component = component
        self.concentrations = concentrations
        self.is_standard = ~np.isnan(concentrations)
        self.levels = concentrations[concentrations > 0]
        # Variances are in units of the highest standard, so that they cannot overflow.
        self._unit = np.nanmax(concentrations)
        known = concentrations / self._unit
        self._slope_weights = compute_slope_weights(known)
        scores = noise.terms.weights[component] * noise.terms.factors_t[0][component]
        self._scales = sample_scales / (self._slope_weights @ (scores * sample_scales))
        self._predicted = scores * self._scales
        self.predicted = self._predicted * self._unit
        sensitivities = noise.sensitivities[component] * self._scales**2
        self._noise_variances = sensitivities * noise.noise_variances[component]
        self._misfit_variances = sensitivities * noise.misfit_variances[component]
        self._loading_variances = self._compute_loading_variances(np.ones_like(self.is_standard))
        # Lack of fit is left out, since it would hide a scatter that grows with the concentration.
        noise_fraction = noise.noise_variances[component].mean() / noise.pooled_variances[component]
        noise_variances = np.clip(
            self._noise_variances + noise_fraction * self._loading_variances, EPS**2, 1 / EPS
        )
        self.scatter = estimate_excess_scatter(
            *(values[self.is_standard] for values in (self._predicted, known, noise_variances))
        )

    def compute_standard_errors(self, scatter: ExcessScatter) -> Array:
        """Return the (I,) standard errors, infinite where the data does not determine a score."""
        return self._combine_errors(self._predicted, self._loading_variances, scatter)

    def compute_blank_errors(self) -> Array:
        """Return the (I,) standard errors if the unknowns held none of the analyte."""
        return self._combine_errors(
            self._predicted * self.is_standard,
            self._compute_loading_variances(self.is_standard),
            self.scatter._replace(constant=0.0),
        )

    def _combine_errors(
        self, predicted: Array, loading_variances: Array, scatter: ExcessScatter
    ) -> Array:
        """Add the samples' independent errors to `loading_variances`, and return the root."""
        excess_variances = np.maximum(
            scatter.additive + scatter.proportional * predicted**2, scatter.constant
        )
        sample_variances = np.maximum(
            self._noise_variances + excess_variances, self._misfit_variances
        )
        covariance = ScoreCovariance(sample_variances, np.empty((len(predicted), 0)))
        variances = covariance.compute_deviation_variances(predicted, self._slope_weights)
        return np.asarray(self._unit * np.sqrt(variances + loading_variances))

    def _compute_loading_variances(self, is_present: Array) -> Array:
        """Return the (I,) variances due to the loadings, with the analyte where `is_present`."""
        scores_t, *loadings_t = self.noise.terms.factors_t
        scores_t = scores_t.copy()
        scores_t[self.component] *= is_present
        (total,) = compute_score_covariances(
            [normalize_rows(scores_t)[0], *loadings_t], self.noise.entry_weights, [self.component]
        )
        sensitivities = self.noise.sensitivities[self.component]
        covariance = ScoreCovariance(
            (total.diagonal - sensitivities) * self._scales**2, total.root * self._scales[:, None]
        )
        variances = covariance.compute_deviation_variances(
            self._predicted * is_present, self._slope_weights
        )
        is_identifiable = variances / self._scales**2 + sensitivities < MAX_IDENTIFIABLE_VARIANCE
        pooled_variance = self.noise.pooled_variances[self.component]
        return np.where(is_identifiable, pooled_variance * variances, np.inf)
