"""Families of problems of known rank, with the kinds of noise that measured data has."""

from dataclasses import replace
from functools import cache

import numpy as np
from scipy.signal import lfilter

import polyad
from benchmarks.cases import NONNEGATIVE
from benchmarks.families.generators import (
    Problem,
    add_relative_noise,
    build_cp_tensor,
    create_family_rng,
    draw_collinear_factor,
    draw_fibre_mask,
    draw_gaussian_factor,
    draw_integer,
    draw_uniform_factor,
    make_cp_sampler,
    make_uniform_mask_sampler,
    with_missing_entries,
)
from benchmarks.requirements import load_tensor


def draw_white_noise(rng, signal):
    return rng.standard_normal(signal.shape)


def draw_signal_dependent_noise(rng, signal):
    return draw_white_noise(rng, signal) * abs(signal) ** rng.uniform(0.5, 1)


def make_heteroscedastic_noise(*modes):
    """Return a sampler of noise with a log-normal scale for each slice of `modes`."""

    def draw_noise(rng, signal):
        noise, log_scale = draw_white_noise(rng, signal), rng.uniform(0.5, 1.1) / len(modes) ** 0.5
        for mode in modes:
            noise.swapaxes(mode, -1)[...] *= rng.lognormal(0, log_scale, signal.shape[mode])
        return noise

    return draw_noise


def make_autocorrelated_noise(*modes):
    """Return a sampler of noise that is AR(1) along each of `modes`."""

    def draw_noise(rng, signal):
        noise = draw_white_noise(rng, signal)
        for mode in modes:
            noise = lfilter([1], [1, -rng.uniform(0.5, 0.92)], noise, mode)
        return noise

    return draw_noise


def draw_shifted_peaks(rng, size, rank, shifts):
    """Return Gaussian bands, shifted by `shifts` times their width."""
    centres = (rng.permutation(rank) + rng.uniform(0.2, 0.8, rank)) / rank
    widths = rng.uniform(0.06, 0.2, rank)
    return np.exp(-(((np.linspace(0, 1, size)[:, None] - centres) / widths - shifts) ** 2) / 2)


def draw_scatter_mask(rng, shape, _rank):
    _, emission, excitation = np.indices(shape)
    return abs(emission / shape[1] - excitation / shape[2] + rng.uniform(0.1, 0.4)) < 0.05


def make_sampler(
    draw_noise=draw_white_noise,
    noise_bounds=(0.02, 0.3),
    size_bounds=((20, 70), (20, 60), (12, 40)),
    shifting_modes=(),
    weight_ratio_bounds=(1, 4),
):
    """Return a sampler of problems. Half are spectra, and 70% of those are fitted non-negative."""

    def draw_problem(rng):
        rank = draw_integer(rng, (2, 3 if size_bounds[0][1] < 20 else 6))
        sample_count, *sizes = (draw_integer(rng, bounds) for bounds in size_bounds)
        is_spectral = bool(shifting_modes) or rng.random() < 0.5
        options = NONNEGATIVE if is_spectral and rng.random() < 0.7 else {}
        draw_scores = draw_uniform_factor if is_spectral else draw_gaussian_factor
        scores = draw_scores(rng, sample_count, rank)
        scores *= np.geomspace(1, 1 / rng.uniform(*weight_ratio_bounds), rank)
        profiles = []
        for mode, size in enumerate(sizes, start=1):
            shifts = rng.standard_normal((sample_count, 1, rng.choice([1, rank])))
            shifts *= rng.uniform(0.02, 0.1) * (mode in shifting_modes)
            if is_spectral:
                profile = draw_shifted_peaks(rng, size, rank, shifts)
            else:
                profile = draw_gaussian_factor(rng, size, rank)
            profile = profile / np.linalg.norm(profile, axis=-2, keepdims=True)
            profiles.append(np.broadcast_to(profile, (sample_count, size, rank)))
        signal = np.einsum("ir,ijr,ikr->ijk", scores, *profiles)
        noise, noise_level = draw_noise(rng, signal), np.exp(rng.uniform(*np.log(noise_bounds)))
        if is_spectral:  # Overlapping spectra are collinear, which lowers the effective SNR.
            noise_level *= 0.5
        X = signal + noise_level * np.linalg.norm(signal) / np.linalg.norm(noise) * noise
        true_factors = [scores, *(profile.mean(axis=0) for profile in profiles)]
        return Problem(X, rank, true_factors, options=options)

    return draw_problem


def draw_log_uniform(rng, low, high):
    return np.exp(rng.uniform(np.log(low), np.log(high)))


def draw_uncentred_problem(rng):
    """Return a problem whose first component is a nearly constant offset that dominates."""
    rank = draw_integer(rng, (3, 7))
    factors = [rng.random((draw_integer(rng, (15, 35)), rank)) for _ in range(3)]
    for factor in factors:
        factor[:, 0] = 1 + 0.1 * factor[:, 0]
    variation = build_cp_tensor([factor[:, 1:] for factor in factors])
    factors[0][:, 0] *= draw_log_uniform(rng, 1, 30)
    noise = draw_signal_dependent_noise(rng, variation)
    noise *= draw_log_uniform(rng, 0.01, 0.1) * np.linalg.norm(variation) / np.linalg.norm(noise)
    return Problem(build_cp_tensor(factors) + noise, rank, factors)


def draw_collinear_problem(rng):
    """Return a problem whose components have a congruence of 0.9 to 0.99 in every mode."""
    rank, congruence = draw_integer(rng, (2, 4)), 1 - draw_log_uniform(rng, 0.01, 0.1)
    sizes = [draw_integer(rng, (15, 40)) for _ in range(3)]
    factors = [draw_collinear_factor(rng, size, rank, congruence) for size in sizes]
    noise_level = (1 - congruence) * draw_log_uniform(rng, 0.02, 0.2)
    return Problem(add_relative_noise(rng, build_cp_tensor(factors), noise_level), rank, factors)


def make_spectra_sampler(modify_scores, draw_noise=draw_signal_dependent_noise, sizes=None):
    """Return a sampler of spectra whose scores `modify_scores(rng, scores)` changes in place."""

    def draw_problem(rng):
        rank = draw_integer(rng, (3, 5))
        shape = sizes or [draw_integer(rng, (20, 36)) for _ in range(3)]
        factors = [rng.uniform(0.1, 1, (shape[0], rank))]
        factors += [draw_shifted_peaks(rng, size, rank, 0) for size in shape[1:]]
        modify_scores(rng, factors[0])
        signal = build_cp_tensor(factors)
        noise = draw_noise(rng, signal)
        noise *= draw_log_uniform(rng, 0.01, 0.06) * np.linalg.norm(signal) / np.linalg.norm(noise)
        options = NONNEGATIVE if rng.random() < 0.5 else {}
        return Problem(signal + noise, rank, factors, options=options)

    return draw_problem


def make_last_component_minor(rng, scores):
    scores[:, -1] *= draw_log_uniform(rng, 0.03, 0.2)


def make_last_component_rare(rng, scores):
    present_count = draw_integer(rng, (1, 3))
    scores[:, -1] = rng.permutation(np.arange(len(scores)) < present_count) * rng.uniform(0.5, 1)


def split_into_groups(rng, scores):
    """Give two groups of samples different amplitudes, and each a component of its own."""
    boundary = draw_integer(rng, (len(scores) // 4, 3 * len(scores) // 4))
    scores[:boundary, 0] = scores[boundary:, 1] = 0
    scores[boundary:] *= draw_log_uniform(rng, 0.1, 0.5)


@cache
def compute_measured_residual():
    """Return the residual of a rank-4 model of `sugar`, with 0 for the missing entries."""
    X = load_tensor("sugar")
    return np.nan_to_num(X - polyad.cp(X, 4, **NONNEGATIVE).model.to_tensor())


def draw_measured_residual(rng, signal):
    residual = compute_measured_residual()
    return residual[rng.choice(len(residual), len(signal), replace=False)]


def draw_rankless_problem(rng):
    """Return 60 components whose weights follow a power law, with `rank=None`."""
    is_nonnegative = rng.random() < 0.5
    factors = [draw_gaussian_factor(rng, draw_integer(rng, (15, 30)), 60) for _ in range(3)]
    if is_nonnegative:
        factors = [factor**2 for factor in factors]
    factors = [factor / np.linalg.norm(factor, axis=0) for factor in factors]
    factors[0] *= np.arange(1, 61) ** -rng.uniform(0.4, 1)
    X = add_relative_noise(rng, build_cp_tensor(factors), 0.05)
    problem = Problem(X + rng.choice([0, 10]) * X.std(), None)
    return replace(problem, options=NONNEGATIVE) if is_nonnegative else problem


FAMILIES = {
    "white noise": make_sampler(),
    "white noise, strong": make_sampler(noise_bounds=(0.3, 1)),
    "uneven: by sample": make_sampler(make_heteroscedastic_noise(0)),
    "uneven: by channel": make_sampler(make_heteroscedastic_noise(1)),
    "uneven: in every mode": make_sampler(make_heteroscedastic_noise(0, 1, 2)),
    "uneven: growing with the signal": make_sampler(draw_signal_dependent_noise),
    "coloured: in one mode": make_sampler(make_autocorrelated_noise(1)),
    "coloured: in two modes": make_sampler(make_autocorrelated_noise(1, 2), (0.02, 0.15)),
    "coloured, weights 25:1": make_sampler(
        make_autocorrelated_noise(1), (0.05, 0.15), weight_ratio_bounds=(15, 25)
    ),
    "70% missing": with_missing_entries(make_sampler(), make_uniform_mask_sampler(0.7)),
    "70% of fibres missing, uneven": with_missing_entries(
        make_sampler(make_heteroscedastic_noise(0, 1), (0.02, 0.15)), draw_fibre_mask
    ),
    "peaks move in one mode": make_sampler(shifting_modes=(1,), noise_bounds=(0.01, 0.1)),
    "peaks move in two modes, scatter missing": with_missing_entries(
        make_sampler(shifting_modes=(1, 2), noise_bounds=(0.01, 0.1)), draw_scatter_mask
    ),
    "small tables, uneven": make_sampler(
        make_heteroscedastic_noise(1, 2), (0.2, 0.7), ((10, 18), (8, 14), (6, 10))
    ),
    "5 to 7 samples, uneven": make_sampler(
        make_heteroscedastic_noise(1), (0.02, 0.15), ((5, 7), (30, 80), (20, 40))
    ),
    "uncentred": draw_uncentred_problem,
    "congruence 0.9 to 0.99": draw_collinear_problem,
    "a minor component": make_spectra_sampler(make_last_component_minor),
    "a component in 1 to 3 samples": make_spectra_sampler(make_last_component_rare),
    "groups of samples": make_spectra_sampler(split_into_groups),
    "measured residuals": make_spectra_sampler(
        lambda _rng, _scores: None, draw_measured_residual, (40, 53, 7)
    ),
    "no true rank": draw_rankless_problem,
    "ranks 12 to 30": make_cp_sampler(3, (20, 35), (12, 30), 0.1, weight_ratio=3),
    "ranks 12 to 30, uncentred": make_cp_sampler(3, (20, 35), (12, 30), 0.01, draw_uniform_factor),
}


def draw_family_problem(family_name, seed):
    return FAMILIES[family_name](create_family_rng(family_name, seed))
