"""Tests for components that model artifacts: structured noise, single outliers and peak shifts."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from polyad.algebra import Array, compute_gram, orthonormalize_columns
from polyad.problems.base import DataProblem
from polyad.solvers.cp import Terms

N_PROBES = 96
"""The number of random rank-one probes of a residual. Its inverse is the sampling variance."""

MAX_WHITE_AUTOCORRELATION = 0.05
"""The correlation of adjacent slices, beyond sampling error, that still counts as white noise."""

MAX_WHITE_HETEROSCEDASTICITY = 0.05
"""The squared coefficient of variation of the slices' variances that is tolerated likewise."""

MIN_LOCALIZED_FRACTION = 0.85
"""The fraction of a profile's squared norm in one entry above which the profile is localized."""

MIN_SPLIT_CONGRUENCE = 0.97
"""The congruence, in every mode except the samples', of two parts of one split component."""

MIN_IDENTICAL_CONGRUENCE = 0.999
"""The congruence above which two profiles are the same, in a mode where peaks do not shift."""

MIN_DERIVATIVE_COSINE = 0.99
"""The cosine between a plane and its derivatives above which it spans a shifted profile."""

MAX_SHIFT_FRACTION = 0.015
"""The largest fraction of a component's squared norm that a small peak shift accounts for."""

MIN_DERIVATIVE_PROFILE_LENGTH = 10
"""The shortest profile to test for a derivative. In few dimensions planes nearly meet by chance."""


def is_residual_white(problem: DataProblem, terms: Terms, rng: np.random.Generator) -> bool:
    """Return True if the residual has equal variance in all slices and no lag-1 correlation.

    Both are tested along every mode, on the MTTKRP of the residual with `N_PROBES` random ±1
    vectors per mode. That takes one sweep over any kind of data.
    """
    probes = [rng.choice([-1, 1], (N_PROBES, size)).astype(problem.dtype) for size in problem.shape]
    residual = problem.compute_residual(terms.to_weighted_factors())
    for mode, mttkrp in residual.iter_mttkrps(probes):
        observed_counts = np.maximum(problem.count_observed_per_slice(mode), 1)
        slice_count = len(observed_counts)
        sketch = mttkrp / np.sqrt(observed_counts)  # Shape (N_PROBES, slice_count).
        slice_variances = np.vecdot(sketch.T, sketch.T).real  # Up to a common factor.
        sampling_variance = 1 / N_PROBES + 1 / observed_counts.mean()

        heteroscedasticity = slice_variances.var() / (slice_variances.mean() ** 2 or 1)
        # White noise gives 2 · sampling_variance on average. The second term is a margin.
        variance_allowance = 2 * sampling_variance * (1 + 5 / slice_count**0.5)
        if heteroscedasticity > MAX_WHITE_HETEROSCEDASTICITY + variance_allowance:
            return False

        autocorrelation = abs(np.vdot(sketch[:, 1:], sketch[:, :-1])) / (slice_variances.sum() or 1)
        standard_error = (sampling_variance / slice_count) ** 0.5
        if autocorrelation > MAX_WHITE_AUTOCORRELATION + 3.5 * standard_error:
            return False
    return True


def has_localized_component(factors_t: Sequence[Array], skip_mode: int | None = None) -> bool:
    """Return True if a component is concentrated in one entry, or in one fibre along `skip_mode`.

    That is, one entry has over `MIN_LOCALIZED_FRACTION` of its profile's squared norm in every mode
    except `skip_mode`. `factors_t` have shapes (R, Iₙ) and unit rows.
    """
    peak_fractions = [
        (abs(factor_t) ** 2).max(axis=1)
        for mode, factor_t in enumerate(factors_t)
        if mode != skip_mode
    ]
    return bool((np.min(peak_fractions, axis=0) > MIN_LOCALIZED_FRACTION).any())


def has_similar_components(terms: Terms, sample_mode: int) -> bool:
    """Return True if two components have nearly equal profiles in every mode but `sample_mode`."""
    loadings_t = _get_loadings(terms, sample_mode)
    if not loadings_t:
        return False
    congruences = np.min([abs(compute_gram(factor_t)) for factor_t in loadings_t], axis=0)
    return bool((np.triu(congruences, 1) > MIN_SPLIT_CONGRUENCE).any())


def has_shifted_component(terms: Terms, sample_mode: int) -> bool:
    """Return True if two components model one whose peaks shift between samples.

    A small shift adds a multiple of the profile's derivative. However a pair mixes the profile and
    its derivative, its two profiles in each mode either agree, or span a plane that contains the
    derivative of one of its vectors; and the pair's sum, unfolded along `sample_mode`, nearly has
    rank one.
    """
    loadings_t = _get_loadings(terms, sample_mode)
    if not loadings_t:
        return False
    for pair in map(list, combinations(range(len(terms.weights)), 2)):
        profile_pairs = [factor_t[pair] for factor_t in loadings_t]
        congruences = [abs(np.vdot(*profiles)) for profiles in profile_pairs]
        has_shifted_profiles = all(
            congruence > MIN_IDENTICAL_CONGRUENCE or _has_derivative_in_span(profiles)
            for congruence, profiles in zip(congruences, profile_pairs, strict=True)
        )
        if has_shifted_profiles:
            scores_t = terms.weights[pair, None] * terms.factors_t[sample_mode][pair]
            loadings_gram = np.prod([compute_gram(profiles) for profiles in profile_pairs], axis=0)
            # The two squared singular values of the pair's unfolding.
            eigenvalues = abs(np.linalg.eigvals(compute_gram(scores_t).conj() @ loadings_gram))
            if eigenvalues.min() < MAX_SHIFT_FRACTION * eigenvalues.sum():
                return True
    return False


def _get_loadings(terms: Terms, sample_mode: int) -> list[Array]:
    """Return the transposed factors of the other modes of size > 1, or [] unless there are two."""
    loadings_t = [
        factor_t
        for mode, factor_t in enumerate(terms.factors_t)
        if mode != sample_mode and factor_t.shape[1] > 1
    ]
    return loadings_t if len(loadings_t) >= 2 else []


def _has_derivative_in_span(profiles: Array) -> bool:
    """Return True if the row space of `profiles`, of shape (2, I), contains a member's derivative.

    The test is on the smallest principal angle between that plane and its finite differences.
    """
    if profiles.shape[1] < MIN_DERIVATIVE_PROFILE_LENGTH:
        return False
    basis = orthonormalize_columns(profiles.T)
    derivative_basis = orthonormalize_columns(np.gradient(basis, axis=0))
    return bool(np.linalg.norm(basis.conj().T @ derivative_basis, ord=2) > MIN_DERIVATIVE_COSINE)
