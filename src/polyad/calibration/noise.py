"""The errors of the scores that the residual of a calibration shows: noise and lack of fit."""

from dataclasses import dataclass

import numpy as np

from polyad.accuracy.fisher_information import INFORMATION_RIDGE, invert_slice_blocks
from polyad.accuracy.score_noise import (
    MIN_VARIANCE,
    estimate_score_variances,
    estimate_variance_inflation,
)
from polyad.algebra import EPS, Array, compute_gram, normalize_rows, reconstruct_cp_tensor
from polyad.calibration.misfit import estimate_misfit_variances
from polyad.fitting.cp_fit.result import CPFit
from polyad.fitting.losses.base import LinearizedProblem
from polyad.problems.cells import Cells
from polyad.problems.grams import get_slice_grams
from polyad.problems.validated_data import ValidatedData
from polyad.solvers.cp import Terms

# A sample's noise variance is shrunk to the pooled one, which counts as this many observations.
POOLED_VARIANCE_DOF = 10


@dataclass(frozen=True)
class ScoreNoise:
    """A fit of R components to I observed samples, with the samples in mode 0, and its noise.

    Attributes:
        terms: The model, in the solver's units.
        entry_weights: The weight of each entry under the linearised loss, with a mean of 1.
        noise_variances: (R, I): the variance of the white noise that would give each score its
            actual variance, for an entry of weight 1.
        misfit_variances: (R, I): the same for the lack of fit.
        sensitivities: (R, I): the scores' variances for noise of variance 1, given the loadings.
    """

    terms: Terms
    entry_weights: Array
    noise_variances: Array
    misfit_variances: Array
    sensitivities: Array

    @property
    def sample_variances(self) -> Array:
        """(R, I): the larger of `noise_variances` and `misfit_variances`."""
        return np.asarray(np.maximum(self.noise_variances, self.misfit_variances))

    @property
    def pooled_variances(self) -> Array:
        """(R,): the mean of `sample_variances`, which sets the errors of the loadings."""
        return np.asarray(self.sample_variances.mean(axis=1))

    @classmethod
    def from_fit(cls, fit: CPFit, data: ValidatedData, mode: int) -> "ScoreNoise":
        """Estimate the noise from the residual of `fit` to dense `data`, with samples in `mode`."""
        terms = Terms.from_cp_model(data, fit.model)
        problem, noise_variance = linearize_loss(fit, data)
        cells = Cells.of(problem)
        assert cells is not None
        weights = np.broadcast_to(cells.weights, problem.shape).astype(float)
        mean_weight = weights.mean()
        weights /= mean_weight
        # The floor stands for the solver's tolerance, where the data has no noise.
        min_variance = EPS * float(terms.weights.max()) ** 2 / problem.size
        noise_variance = max(noise_variance / mean_weight, min_variance)
        residual = cells.values - reconstruct_cp_tensor(terms.to_weighted_factors())
        residual = np.moveaxis(np.sqrt(weights) * residual, mode, 0)
        weights = np.moveaxis(weights, mode, 0)
        factors_t = [normalize_rows(factor_t.astype(float))[0] for factor_t in terms.factors_t]
        rank = len(terms.weights)
        grams = get_slice_grams(next(problem.iter_grams(factors_t, [mode], 1))) / mean_weight
        inverse_grams = invert_slice_blocks(grams, INFORMATION_RIDGE)
        sensitivities = np.broadcast_to(
            inverse_grams.diagonal(axis1=-2, axis2=-1), (len(residual), rank)
        ).T
        factors_t.insert(0, factors_t.pop(mode))

        observed_counts = np.count_nonzero(weights.reshape(len(weights), -1), axis=1)
        residual_dofs = np.maximum(observed_counts - _count_fitted_parameters(factors_t), 0)
        squared_errors = (residual**2).reshape(len(residual), -1).sum(axis=1)

        def shrink_variances(pooled_dof: Array | float) -> Array:
            """Return the samples' variances, shrunk to the pooled one."""
            total_errors = squared_errors + pooled_dof * noise_variance
            return np.asarray(total_errors / (residual_dofs + pooled_dof))

        # Noise that is correlated, or strongest where the signal is, moves the scores further.
        ratios = estimate_score_variances(problem, terms, mode) / (
            sensitivities * shrink_variances(POOLED_VARIANCE_DOF) + MIN_VARIANCE
        )
        is_finite = np.isfinite(ratios)
        inflation = ratios.sum(axis=1, where=is_finite) / np.maximum(is_finite.sum(axis=1), 1)
        # The fit absorbs smooth noise where the signal is, which makes that ratio too low.
        correlation_inflation = estimate_variance_inflation(
            np.sqrt(weights) * residual, factors_t, 0
        )
        inflation = np.maximum(inflation, correlation_inflation)[:, None]
        return cls(
            terms=Terms(terms.weights.astype(float), factors_t),
            entry_weights=weights,
            # Correlation also divides the number of independent entries in a sample.
            noise_variances=inflation * shrink_variances(POOLED_VARIANCE_DOF * inflation),
            misfit_variances=estimate_misfit_variances(
                residual, weights > 0, residual_dofs, factors_t[1:]
            ),
            sensitivities=sensitivities,
        )


def linearize_loss(fit: CPFit, data: ValidatedData) -> LinearizedProblem:
    """Return the least-squares problem that approximates the loss near `fit`, and its noise."""
    loss = fit.specification.get_loss_type().from_data(data)
    linearization = loss.linearised(data.problem, Terms.from_cp_model(data, fit.model))
    assert linearization is not None  # Only sparse data can be too large.
    return linearization


def _count_fitted_parameters(factors_t: list[Array]) -> Array:
    """Return the (I,) degrees of freedom that the fit takes from each slice of mode 0.

    They are its R scores, plus its leverage in the regression for each row of the other factors.
    """
    scores_t, *loadings_t = factors_t
    grams = [compute_gram(loading_t) for loading_t in loadings_t]
    counts = np.full(scores_t.shape[1], float(len(scores_t)))
    for index, loading_t in enumerate(loadings_t):
        gram = np.prod(grams[:index] + grams[index + 1 :], axis=0)
        inverse = invert_slice_blocks(gram * compute_gram(scores_t), INFORMATION_RIDGE)
        counts += (loading_t.shape[1] - 1) * np.vecdot(scores_t.T @ (inverse * gram), scores_t.T)
    return counts
