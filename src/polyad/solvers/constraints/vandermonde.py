"""The constraint that each column of a factor is a multiple of (1, z, z², …), with |z| = 1.

z = exp(iθ) is the column's *generator*, and a(θ) = (1, z, z², …) is its *steering vector*.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from polyad.algebra import Array, get_identity_matrix, normalize_rows, orthonormalize_columns
from polyad.errors import InputError
from polyad.models.common import compute_phases
from polyad.models.layout import Layout
from polyad.solvers.constraints.base import TRACE, ColumnConstraint, Constraint

# Grid points of the periodogram per beamwidth. The nearest is then within 1.3% of a peak's height.
OVERSAMPLING = 8

# The cosine between the steering vectors of adjacent points on such a grid.
MIN_ADJACENT_COSINE = 0.97

# From a grid point, Newton's method takes about four steps.
MAX_NEWTON_STEPS = 30


@dataclass(frozen=True, eq=False)
class VandermondeConstraint(ColumnConstraint):
    """Vandermonde columns. Each in turn is set from the peak of its residual's periodogram.

    Attributes:
        exponents: The power of z in each observed slice, of shape (I,).
        whitener: The matrix that multiplies the steering vectors, if the data was whitened.
    """

    name = "vandermonde"
    is_sign_sensitive = False
    is_equality = True
    has_generators = True
    exponents: Array = field(default_factory=lambda: np.arange(0))
    whitener: Array | None = None

    @classmethod
    def from_layout(cls, layout: Layout, mode: int) -> "VandermondeConstraint":
        """Return the constraint whose exponents are the observed slice indices of `mode`."""
        return cls(layout.drop_unobserved(mode, np.arange(layout.shape[mode])))

    def bind_to_mode(
        self, layout: Layout, mode: int, rank: int, dtype: np.dtype[Any]
    ) -> Constraint:
        """Require complex data on an even grid that identifies z, and set the exponents."""
        bound = self.from_layout(layout, mode)
        mode_name = layout.format_mode_name(mode)
        if dtype.kind != "c":
            raise InputError(
                f"The data is real, so its {mode_name} cannot be vandermonde: such columns are "
                "complex. Convert it by .astype(complex), and count a real sinusoid as two "
                "components."
            )
        if np.gcd.reduce(np.diff(bound.exponents)) != 1:
            raise InputError(
                f"The {len(bound.exponents)} observed slices of {mode_name} cannot distinguish the "
                "generators of a vandermonde factor: they are fewer than two, or lie on a coarser "
                "grid. Fit the slices of that grid alone."
            )
        coordinates = layout.get_coordinates(mode)
        if coordinates.dtype.kind in "iuf":
            spacings = np.diff(coordinates.astype(float))
            if np.ptp(spacings) > 0.1 * abs(spacings).max():
                raise InputError(
                    f"The coordinates of {mode_name} are not evenly spaced (their steps range from "
                    f"{spacings.min():g} to {spacings.max():g}), so it cannot be vandermonde. Keep "
                    "a slice of NaN for each point of the grid that is absent."
                )
        return bound

    def with_whitener(self, whitener: Array) -> Constraint:
        """Return a copy whose steering vectors are multiplied by `whitener`."""
        return replace(self, whitener=whitener)

    def on_slices(self, slice_indices: Array) -> Constraint:
        """Raise `InputError`, since the slices of a Vandermonde mode are not exchangeable."""
        raise InputError(
            "mode must not have the 'vandermonde' constraint: a vandermonde mode cannot be split. "
            "Pass the mode of the snapshots as mode=."
        )

    def estimate_angles(self, factor_t: Array) -> Array:
        """Return the angle in [−π, π] of the steering vector nearest to each row of `factor_t`."""
        return np.angle(np.exp(1j * self._find_periodogram_peaks(factor_t)))

    def estimate_phases(self, factor_t: Array) -> Array:
        """Return the unit phase of each row of a feasible `factor_t` relative to (1, z, z², …)."""
        steering = self._build_steering_vectors(self.estimate_angles(factor_t))
        return compute_phases(np.vecdot(steering, factor_t))

    def compute_enclosing_basis(self, factor_t: Array) -> Array:
        """Return an orthonormal basis (I, min(2R, I)) of the columns and their θ-derivatives."""
        vectors = np.vstack([factor_t, self._compute_angle_derivatives(factor_t)])
        return orthonormalize_columns(vectors[: factor_t.shape[1]].T)

    def compute_tangents(self, factor_t: Array) -> Array:
        """Return each column's complex scaling and its θ-derivative, of shape (R, I, 3R)."""
        derivatives = self._compute_angle_derivatives(factor_t)
        angle_tangents = derivatives[..., None] * get_identity_matrix(len(factor_t))[:, None]
        return np.concatenate([super().compute_tangents(factor_t), angle_tangents], axis=2)

    def _build_steering_vectors(self, angles: Array, multipliers: Array | float = 1.0) -> Array:
        """Return the rows exp(i·angle·exponents)·multipliers, whitened if the data is.

        `angles` has shape (K,), and the result has shape (K, I), broadcast with `multipliers`.
        """
        vectors = np.exp(1j * angles[:, None] * self.exponents) * multipliers
        return np.asarray(vectors if self.whitener is None else vectors @ self.whitener.T)

    def _compute_angle_derivatives(self, factor_t: Array) -> Array:
        """Return the θ-derivative of each row of a feasible `factor_t`, of shape (R, I).

        The exponents are standardized, so that each derivative has about the norm of its row.
        """
        angles = self.estimate_angles(factor_t)
        multipliers = 1j * (self.exponents - self.exponents.mean()) / self.exponents.std()
        derivatives = self._build_steering_vectors(angles, multipliers)
        steering = self._build_steering_vectors(angles)
        amplitudes = np.vecdot(steering, factor_t) / np.vecdot(steering, steering)
        return np.asarray(derivatives * amplitudes[:, None])

    def best(self, targets: Array, weights: Array) -> Array:
        """Return the steering vector at each target's periodogram peak, scaled by least squares."""
        steering = self._build_steering_vectors(self._find_periodogram_peaks(targets))
        squared_norms = np.vecdot(steering, weights * steering).real
        scales = np.vecdot(steering, targets) / np.where(squared_norms > 0, squared_norms, 1)
        return np.asarray(np.where(abs(scales) > TRACE**3, scales, TRACE**3)[:, None] * steering)

    def _find_periodogram_peaks(self, targets: Array) -> Array:
        """Return, for each row of `targets` (K, I), the θ that maximizes |a(θ)ᴴ·target|² / ‖a(θ)‖².

        A grid search is refined by Newton's method on the logarithm. Entry weights do not move a
        peak, since they differ between slices only where all entries of a have equal magnitude.
        """
        targets = targets / (abs(targets).max(axis=1, keepdims=True) + 1e-290)
        angles, spacings = self._search_angle_grid(targets)
        # (i·exponents)ᵏ for k = 0, 1, 2 multiplies a(θ) to give its derivatives. Shape (3, 1, I).
        derivative_multipliers = np.vander(1j * self.exponents, 3, increasing=True).T[:, None]
        for _ in range(MAX_NEWTON_STEPS):
            derivatives = self._build_steering_vectors(angles, derivative_multipliers)
            log_slope, log_curvature = _compute_log_derivatives(*np.vecdot(derivatives, targets))
            slope = 2 * log_slope.real
            curvature = 2 * log_curvature.real
            if self.whitener is not None:  # Only then does ‖a‖² depend on θ.
                a, da, d2a = derivatives
                norm_slope, norm_curvature = _compute_log_derivatives(
                    np.vecdot(a, a),
                    2 * np.vecdot(a, da).real,
                    2 * (np.vecdot(da, da) + np.vecdot(a, d2a)).real,
                )
                slope = slope - norm_slope.real
                curvature = curvature - norm_curvature.real
            # The denominator limits each step to one grid spacing, in the direction of ascent.
            steps = slope / np.maximum(-curvature, abs(slope) / spacings + 1e-9)
            angles = angles + steps
            if (abs(steps) < 1e-8 * spacings).all():
                break
        return angles

    def _search_angle_grid(self, targets: Array) -> tuple[Array, Array]:
        """Return the grid angle that maximizes each target's periodogram, and the spacing there.

        `targets` has shape (K, I), and both results (K,). Without a whitener the periodogram is a
        zero-padded FFT.
        """
        if self.whitener is not None:
            angles, unit_steering = self._whitened_grid
            peak_indices = abs(targets.conj() @ unit_steering.T).argmax(axis=1)
            return angles[peak_indices], np.gradient(angles)[peak_indices]
        series = np.zeros((len(targets), self.exponents[-1] + 1), complex)
        series[:, self.exponents] = targets
        fft_size = 2 ** (OVERSAMPLING * series.shape[1] - 1).bit_length()
        spacings = np.full(len(targets), 2 * np.pi / fft_size)
        return spacings * abs(np.fft.fft(series, fft_size)).argmax(axis=1), spacings

    @cached_property
    def _whitened_grid(self) -> tuple[Array, Array]:
        """Angles of shape (G,), and their normalized whitened steering vectors, of shape (G, I).

        These vectors change quickly near an interferer, so each interval is bisected until the
        cosine between its ends is at least `MIN_ADJACENT_COSINE`.
        """
        angles = np.linspace(0, 2 * np.pi, OVERSAMPLING * (self.exponents[-1] + 1))
        while True:
            centering_phases = np.exp(-1j * angles * self.exponents.mean())[:, None]
            vectors = normalize_rows(self._build_steering_vectors(angles, centering_phases))[0]
            cosines = np.vecdot(vectors[:-1], vectors[1:]).real
            coarse_intervals = np.flatnonzero(cosines < MIN_ADJACENT_COSINE)
            if not coarse_intervals.size:
                return angles, vectors
            midpoints = (angles[coarse_intervals] + angles[coarse_intervals + 1]) / 2
            angles = np.insert(angles, coarse_intervals + 1, midpoints)


def _compute_log_derivatives(
    value: Array, first_derivative: Array, second_derivative: Array
) -> tuple[Array, Array]:
    """Return (log f)' and (log f)'' elementwise, from f, f' and f''. A zero f is treated as 1."""
    value = np.where(value == 0, 1, value)
    log_slope = first_derivative / value
    return log_slope, second_derivative / value - log_slope**2
