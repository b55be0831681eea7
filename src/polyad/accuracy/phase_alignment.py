"""Optimal allocation of a total phase among the modes of a pair of components.

Given ρₙ ≥ 0 and Γ, maximize Σ ρₙ cos xₙ subject to Σ xₙ = Γ (Comon et al., section 4).
"""

import numpy as np

from polyad.algebra import EPS, Array

MAX_NEWTON_STEPS = 100  # A simple root takes about 4 steps, and a double root about 30.


def allocate_phases(cosines: Array, total_angles: Array, *, signs_only: bool) -> Array:
    """Return the (d, m) angles x that maximize Σₙ ρₙ cos xₙ subject to Σₙ xₙ = Γ, for m problems.

    At the optimum ρₙ sin xₙ is equal in all modes, so the angle of the weakest mode, which has the
    smallest ρ, determines the others.

    Args:
        cosines: ρ ≥ 0, of shape (d, m).
        total_angles: Γ, of shape (m,), in [−π, π].
        signs_only: Whether each angle must be 0 or ±π, as for real models. The weakest mode then
            takes all of Γ.
    """
    is_weakest = np.arange(len(cosines))[:, None] == cosines.argmin(axis=0)
    angles = np.zeros_like(cosines)
    if not signs_only:
        ratios = np.divide(
            cosines.min(axis=0), cosines, out=np.zeros_like(cosines), where=cosines > 0
        )
        ratios[is_weakest] = 0
        weakest_angles = _solve_weakest_angles(ratios, abs(total_angles))
        magnitudes, _ = _compute_stationary_angles(ratios, weakest_angles)
        angles = magnitudes * np.sign(total_angles)
    return np.where(is_weakest, total_angles - angles.sum(axis=0), angles)


def _compute_stationary_angles(ratios: Array, weakest_angles: Array) -> tuple[Array, Array]:
    """Return the (d, m) angles asin(`ratios`·sin x), and their derivatives with respect to x.

    Args:
        ratios: (d, m): min ρ / ρₙ, and 0 in the weakest mode.
        weakest_angles: (m,): x, the angle of the weakest mode.
    """
    sines = ratios * np.sin(weakest_angles)
    weakest_cosines = np.cos(weakest_angles)
    # √(1 − sines²), in a form that avoids cancellation when a sine is near 1.
    cosines = np.sqrt(weakest_cosines**2 + (1 - ratios**2) * np.sin(weakest_angles) ** 2)
    return np.arctan2(sines, cosines), ratios * weakest_cosines / cosines


def _solve_weakest_angles(ratios: Array, total_angles: Array) -> Array:
    """Return the (m,) smallest roots x in [0, π] of x + Σₙ asin(`ratios`ₙ·sin x) = `total_angles`.

    The left side is concave, so Newton's method from 0 increases monotonically to that root.
    `ratios`, of shape (d, m), is as in `_compute_stationary_angles`, and `total_angles` is ≥ 0.
    """
    angles = np.zeros_like(total_angles)
    active = np.arange(len(total_angles))
    for _ in range(MAX_NEWTON_STEPS):
        other_angles, derivatives = _compute_stationary_angles(ratios[:, active], angles[active])
        residuals = total_angles[active] - angles[active] - other_angles.sum(axis=0)
        slopes = 1 + derivatives.sum(axis=0)
        is_unconverged = (residuals > 4 * EPS * total_angles[active]) & (slopes > 0)
        active = active[is_unconverged]
        if not active.size:
            break
        steps = residuals[is_unconverged] / slopes[is_unconverged]
        angles[active] = np.minimum(angles[active] + steps, np.pi)
    return angles
