"""The scatter of the standards about their line that the noise does not explain."""

from typing import NamedTuple

import numpy as np
import scipy

from polyad.algebra import Array

SIGNIFICANCE_LEVEL = 0.05
# The values that are tried for each variance, relative to the standards' sum of squared deviations.
VARIANCE_GRID = np.r_[0, np.geomspace(1e-8, 1e3, 111)]


class ExcessScatter(NamedTuple):
    """The variance beyond its noise of a concentration c, in units of the highest standard.

    Attributes:
        additive: The a of the variance a + b·c², due to contamination and to cross-talk.
        proportional: Its b, due to errors of preparation and to drift.
        constant: The variance if it is the same at every c, or 0 if the standards reject that.
    """

    additive: float = 0.0
    proportional: float = 0.0
    constant: float = 0.0


def compute_slope_weights(concentrations: Array) -> Array:
    """Return the (I,) vector w such that w·scores is the least-squares slope through the origin.

    The slope is that of the scores against the standards' `concentrations`. The other samples have
    NaN there, and 0 in w.
    """
    regressor = np.nan_to_num(concentrations)
    return np.asarray(regressor / (regressor @ regressor))


def estimate_excess_scatter(
    predicted: Array, known: Array, noise_variances: Array
) -> ExcessScatter:
    """Estimate the standards' scatter beyond noise, by restricted maximum likelihood.

    There is none unless a χ² test rejects the noise alone, and no additive part unless a
    likelihood-ratio test rejects the proportional part alone. Few standards estimate a variance
    poorly, so it is scaled by (Student's quantile over the normal one)², which keeps the coverage
    of ±1.96 standard errors at 95%.

    Args:
        predicted: (S,): the predicted concentrations of the standards.
        known: (S,): their known concentrations, of which the highest is 1.
        noise_variances: (S,): the positive variances of `predicted` that the residual shows.
    """

    def compute_deviances(additive: float, proportional: Array) -> tuple[Array, Array]:
        """Return χ² about the weighted line, and −2 log likelihood, for each of `proportional`."""
        precisions = 1 / (noise_variances + additive + np.outer(proportional, known**2))
        information = precisions @ known**2
        slopes = precisions @ (known * predicted) / information
        chi_squared = np.vecdot(precisions, (predicted - np.outer(slopes, known)) ** 2)
        return chi_squared, chi_squared - np.log(precisions).sum(axis=1) + np.log(information)

    dof = len(known) - 1
    (chi_squared,), _ = compute_deviances(0, np.zeros(1))
    if not dof or chi_squared <= scipy.special.chdtri(dof, SIGNIFICANCE_LEVEL):
        return ExcessScatter()
    grid = VARIANCE_GRID * ((predicted - known) ** 2).sum()
    deviances = np.array([compute_deviances(additive, grid)[1] for additive in grid])
    # A variance of 0 is on the boundary, which halves the tail probability.
    max_deviance = deviances.min() + scipy.special.chdtri(1, 2 * SIGNIFICANCE_LEVEL)
    quantile = 1 - SIGNIFICANCE_LEVEL / 2
    variances = grid * (scipy.special.stdtrit(dof, quantile) / scipy.special.ndtri(quantile)) ** 2
    constant = variances[deviances[:, 0].argmin()] if deviances[:, 0].min() <= max_deviance else 0
    if deviances[0].min() <= max_deviance:
        return ExcessScatter(0.0, variances[deviances[0].argmin()], constant)
    additive, proportional = variances[list(np.unravel_index(deviances.argmin(), deviances.shape))]
    return ExcessScatter(additive, proportional, constant)
