"""Detection of the PARAFAC2 peaks that missing rows cut, whose scores are then undetermined."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from polyad.algebra import Array
from polyad.fitting.parafac2.plan import ResolvedParafac2Specification

MAX_GAP_FRACTION = 0.02
"""The fraction of a profile's squared norm that missing rows may hold. Its score is then 1% low."""

MAX_EDGE_HEIGHT = 0.2
"""The relative height at which a slice may end in a peak. A Gaussian's score is then 0.3% low."""

MAX_OVERLAP = 0.1
"""Above this inner product of two profiles, a cut in one biases the score of the other."""

MIN_PEAK_NOISE_RATIO = 4.0
"""A profile is taken as zero where it is below this many standard deviations of its noise."""

MIN_RELATIVE_PEAK_HEIGHT = 0.05
"""A peak counts as absent from a slice below this fraction of its median height in the slices."""


@dataclass(frozen=True)
class _ObservedRows:
    """The N observed rows of the K slices that have any, stacked vertically.

    Attributes:
        profiles: The (N, R) unit profiles.
        coordinates: The (N,) positions of the rows, in steps of a uniform grid.
        gap_lengths: The (N,) numbers of grid steps that are missing before each row, in its slice.
        end_indices: The (2, K) indices of each slice's first row and last row.
        has_missing_ends: (2,): whether a slice has a grid step of NaN rows at its start, or end.
    """

    profiles: Array
    coordinates: Array
    gap_lengths: Array
    end_indices: Array
    has_missing_ends: Array

    @classmethod
    def from_slices(cls, profiles: Sequence[Array], positions: Sequence[Array]) -> "_ObservedRows":
        """Select the rows that are not NaN, on a grid whose step is their median distance.

        Distances are in the coordinates `positions` if those are numbers or times, and most are
        within 25% of the median. That reveals rows that are absent rather than NaN. Otherwise they
        are in row indices.
        """
        stacked_profiles = np.vstack(profiles).astype(float)
        row_counts = np.array([len(values) for values in profiles])
        is_observed = ~np.isnan(stacked_profiles[:, 0])
        slice_indices = np.arange(len(profiles)).repeat(row_counts)[is_observed]
        row_offsets = row_counts.cumsum() - row_counts
        row_indices = np.flatnonzero(is_observed) - row_offsets[slice_indices]
        is_first = np.diff(slice_indices, prepend=-1) > 0
        end_indices = np.array([np.flatnonzero(is_first), np.flatnonzero(np.roll(is_first, -1))])

        def compute_steps(coordinates: Array) -> tuple[Array, float]:
            """Return the distances between consecutive rows of a slice, and their median."""
            steps = abs(np.diff(coordinates))[~is_first[1:]]
            return steps, float(np.median(steps)) if steps.size else 1.0

        coordinates = row_indices
        steps, median_step = compute_steps(row_indices)
        leading_counts = row_indices[end_indices[0]]
        trailing_counts = (row_counts[slice_indices] - 1 - row_indices)[end_indices[1]]
        has_missing_ends = np.max([leading_counts, trailing_counts], axis=1) >= median_step
        if all(labels.dtype.kind in "iufMm" for labels in positions):
            numbers = np.concatenate(positions)[is_observed].astype(float)
            distances, median_distance = compute_steps(numbers)
            regular_count = (abs(distances - median_distance) < 0.25 * median_distance).sum()
            if np.isfinite(numbers).all() and regular_count > len(distances) / 2:
                coordinates, steps, median_step = numbers, distances, median_distance
        gap_lengths = np.zeros(len(coordinates))
        gap_lengths[~is_first] = np.maximum(np.rint(steps / median_step) - 1, 0)
        return cls(
            profiles=stacked_profiles[is_observed],
            coordinates=coordinates / median_step,
            gap_lengths=gap_lengths,
            end_indices=end_indices,
            has_missing_ends=has_missing_ends,
        )

    @property
    def counts(self) -> Array:
        """The number of rows of each slice, of shape (K,)."""
        return np.asarray(self.end_indices[1] + 1 - self.end_indices[0])

    def sum_by_slice(self, values: Array) -> Array:
        """Return the (K, R) sums of the (N, R) `values` over each slice."""
        return np.asarray(np.add.reduceat(values, self.end_indices[0]))

    def compute_heights(self, values: Array) -> Array:
        """Return the (K, R) largest magnitudes of the (N, R) `values` in each slice."""
        return np.asarray(np.maximum.reduceat(abs(values), self.end_indices[0]))


def find_cut_peaks(
    scores: Array, profiles: Sequence[Array], positions: Sequence[Array], noise_stds: Array
) -> Array:
    """Return True for each score that missing rows leave undetermined, with shape (K, R).

    A profile is cut if a gap between observed rows holds part of it, if the slice ends in its peak,
    or if the peak is absent and other slices have it in rows that this one lacks. The model ties
    overlapping profiles together, so a cut extends to those of the same slice, and to those of all
    slices if too few are uncut to determine the loadings.

    Args:
        scores: The (K, R) least-squares scores of the observed rows. NaN for an unobserved slice.
        profiles: For each slice, its (Iₖ, R) unit profiles, with NaN in unobserved rows.
        positions: For each slice, the coordinates of its rows.
        noise_stds: The (R,) standard deviations of the noise in one entry of profile times score.
    """
    is_undetermined = np.zeros(scores.shape, bool)
    is_observed = ~np.isnan(scores[:, 0])
    rows = _ObservedRows.from_slices(profiles, positions)
    is_uneven_end = rows.has_missing_ends | (np.ptp(rows.coordinates[rows.end_indices], 1) > 0.99)
    if not (is_uneven_end.any() or rows.gap_lengths.any()):
        return is_undetermined

    signal = rows.profiles * scores[is_observed].repeat(rows.counts, axis=0)
    signal *= abs(signal) > MIN_PEAK_NOISE_RATIO * noise_stds
    signal /= abs(signal).max() or 1  # Prevents overflow and underflow in the squares.
    heights = rows.compute_heights(signal)
    is_present = heights > MIN_RELATIVE_PEAK_HEIGHT * np.median(heights, axis=0)
    # The slices vote by their heights, since a weak profile is mostly noise.
    is_peak = (heights * _classify_peaks(rows)).sum(axis=0) > heights.sum(axis=0) / 2

    gap_fractions = _estimate_gap_fractions(rows, signal)
    # Rows that all slices lack lower all scores alike, unless a peak shifts across them.
    common_fractions = np.where(is_peak, 0, 1.5 * np.median(gap_fractions, axis=0))
    is_cut = gap_fractions > MAX_GAP_FRACTION + common_fractions
    if is_uneven_end.any():
        edges = abs(signal[rows.end_indices]) / (heights + 1e-290)
        # At an end that all slices share, a profile may begin at its maximum, as a decay does.
        common_edges = 1.5 * np.median(edges, axis=1, keepdims=True)
        common_edges[is_uneven_end] = 0
        is_cut |= is_peak & (edges > MAX_EDGE_HEIGHT + common_edges).any(axis=0)
    is_cut &= is_present
    for component in np.flatnonzero(is_peak & ~is_present.all(axis=0)).tolist():
        is_cut[:, component] |= _find_missing_apexes(rows, component, is_present[:, component])

    first_profiles = rows.profiles[: rows.counts[0]]
    is_overlapping = abs(first_profiles.T @ first_profiles) > MAX_OVERLAP
    np.fill_diagonal(is_overlapping, False)
    is_cut |= is_cut @ is_overlapping
    if np.count_nonzero(~is_cut.any(axis=1)) < ResolvedParafac2Specification.min_sample_count:
        is_cut |= is_cut.any(axis=0) & is_overlapping.any(axis=0)
    is_undetermined[is_observed] = is_cut
    return is_undetermined


def _classify_peaks(rows: _ObservedRows) -> Array:
    """Return True for each profile that is a peak, with shape (K, R).

    A peak is smooth, has mostly one sign, and is narrower than half of the slice or low at both
    ends. Baselines, oscillations and the profiles of unordered rows are not peaks.
    """
    profiles = rows.profiles
    counts = rows.counts[:, None]
    differences = np.diff(profiles, axis=0, prepend=0)
    differences[rows.end_indices[0]] = 0
    # This is a lag-one autocorrelation above 1/2.
    is_smooth = rows.sum_by_slice(differences**2) < 1 - rows.sum_by_slice(profiles) ** 2 / counts
    signed_squares = profiles * abs(profiles)
    has_one_sign = abs(rows.sum_by_slice(signed_squares)) > 0.7
    is_narrow = rows.sum_by_slice(signed_squares**2) > 2 / counts
    end_heights = abs(profiles[rows.end_indices]).max(axis=0)
    has_low_ends = end_heights < MAX_EDGE_HEIGHT * rows.compute_heights(profiles)
    return np.asarray(is_smooth & has_one_sign & (is_narrow | has_low_ends))


def _estimate_gap_fractions(rows: _ObservedRows, signal: Array) -> Array:
    """Return the (K, R) squared norms of `signal` in missing rows, over those in observed rows.

    The (N, R) `signal` is interpolated linearly across the gaps between the observed rows.
    """
    previous = np.roll(signal, 1, axis=0)
    gap_energies = rows.gap_lengths[:, None] * (previous**2 + previous * signal + signal**2) / 3
    return np.asarray(rows.sum_by_slice(gap_energies) / (rows.sum_by_slice(signal**2) + 1e-290))


def _find_missing_apexes(rows: _ObservedRows, component: int, is_present: Array) -> Array:
    """Return True for each slice that lacks both a component's peak and a row of its apex.

    The apexes are those in the slices `is_present`, of shape (K,).
    """
    coordinates = np.split(rows.coordinates, rows.end_indices[0, 1:])
    magnitudes = np.split(abs(rows.profiles[:, component]), rows.end_indices[0, 1:])
    present_indices = np.flatnonzero(is_present).tolist()
    apexes = np.unique(np.rint([coordinates[k][magnitudes[k].argmax()] for k in present_indices]))
    is_missing = np.zeros(len(is_present), bool)
    for index in np.flatnonzero(~is_present).tolist():
        bounds = np.concatenate([[-np.inf], np.sort(coordinates[index]), [np.inf]])
        following = np.searchsorted(bounds, apexes)
        distances = np.minimum(apexes - bounds[following - 1], bounds[following] - apexes)
        is_missing[index] = (distances > 0.75).any()  # Without a gap it is at most 1/2.
    return is_missing
