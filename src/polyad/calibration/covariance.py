"""The covariance of the scores of a CP model, in memory that is linear in the longest mode."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from polyad.accuracy.fisher_information import (
    INFORMATION_RIDGE,
    FisherInformation,
    invert_information,
)
from polyad.algebra import Array
from polyad.checks import require_memory


@dataclass(frozen=True)
class ScoreCovariance:
    """The covariance diag(`diagonal`) + `root` @ `root`ᵀ of one component's scores in I samples.

    Attributes:
        diagonal: (I,). An entry may be negative if the sum is positive semidefinite.
        root: (I, P).
    """

    diagonal: Array
    root: Array

    def compute_deviation_variances(self, predicted: Array, slope_weights: Array) -> Array:
        """Return the (I,) variances of scores − `predicted` · (`slope_weights` @ scores).

        Over the squared slope, these are the first-order variances of `predicted` = scores/slope.
        """
        deviation_root = self.root - np.outer(predicted, slope_weights @ self.root)
        variances = (
            self.diagonal * (1 - 2 * predicted * slope_weights)
            + predicted**2 * (slope_weights**2 @ self.diagonal)
            + np.vecdot(deviation_root, deviation_root)
        )
        return np.asarray(np.maximum(variances, 0))


def compute_score_covariances(
    factors_t: Sequence[Array], entry_weights: Array, components: Sequence[int]
) -> list[ScoreCovariance]:
    """Return the covariance of each of `components` in mode 0, for noise of variance 1.

    It is a block of the inverse Fisher information, so it includes the uncertainty of every other
    column. The longest mode is eliminated slice by slice. The variance along the column itself is
    arbitrary, and cancels in a ratio of scores. Any other unidentifiable direction has a variance
    of about 1/`INFORMATION_RIDGE`.

    Args:
        factors_t: The transposed factors, of shapes (R, Iₙ), with rows of norm 1.
        entry_weights: The weight of each entry, 0 where it is missing. Their mean is about 1.
        components: The indices of the components.
    """
    sizes = [factor_t.shape[1] for factor_t in factors_t]
    rank = len(factors_t[0])
    longest_mode = int(np.argmax(sizes))
    require_memory(
        "Finding standard errors",
        32 * rank**2 * sum(sizes) * (sum(sizes) - max(sizes)),
        "Crop or bin the longest modes.",
    )
    schur = FisherInformation(factors_t, entry_weights).eliminate_mode(
        longest_mode, INFORMATION_RIDGE
    )
    n_samples = sizes[0]
    indices = (np.array(components)[:, None] * n_samples + np.arange(n_samples)).ravel()
    if longest_mode == 0:
        root = invert_information(schur.information, ridge=INFORMATION_RIDGE).root
        root = schur.regression[indices] @ root
        diagonals = schur.slice_covariances[:, components, components].T
    else:
        root = invert_information(schur.information, ridge=INFORMATION_RIDGE, indices=indices).root
        diagonals = np.zeros((len(components), n_samples))
    return list(map(ScoreCovariance, diagonals, np.split(root, len(components))))
