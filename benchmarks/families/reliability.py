"""Families of CP and Tucker problems on which a fit can converge to a poor local minimum.

A family draws the shape, rank and missing entries from its seed. The tests use none of them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np
from scipy.sparse import coo_array

from benchmarks.cases import NONNEGATIVE
from benchmarks.families.generators import (
    Problem,
    add_relative_noise,
    build_cp_tensor,
    draw_collinear_factor,
    draw_complex_factor,
    draw_fibre_mask,
    draw_gaussian_factor,
    draw_integer,
    draw_orthogonal_factor,
    draw_sparse_factor,
    draw_spectral_factor,
    draw_steering_factor,
    draw_uniform_factor,
    make_cp_sampler,
    make_uniform_mask_sampler,
    with_missing_entries,
    with_outliers,
)


@dataclass(frozen=True)
class Family:
    """A problem is solved if the fit's loss is within the relative `tolerance` of the optimum."""

    name: str
    draw_problem: Callable
    tolerance: float = 0.01


def make_hard_family(name, draw_problem):
    return Family(name, draw_problem, tolerance=0.05)


def with_halved_rank(sampler):
    """Wrap `sampler` to fit half the true rank, so that the true factors are no reference."""

    def draw_problem(rng):
        problem = sampler(rng)
        return Problem(problem.X, max(2, problem.rank // 2), options=problem.options)

    return draw_problem


def draw_drifting_spectra(rng):
    """Return spectra whose peaks shift between samples, so the model error exceeds the noise."""
    rank, shape = draw_integer(rng, (4, 6)), [draw_integer(rng, (25, 60)) for _ in range(3)]
    spectra = [draw_spectral_factor(rng, size, rank) for size in shape[1:]]
    scores = rng.lognormal(0, 0.5, (shape[0], 1)) * rng.uniform(0.4, 1, (shape[0], rank))
    scores *= np.geomspace(1, 0.1, rank)
    slopes = [np.gradient(factor, axis=0) * len(factor) for factor in spectra]
    drifts = 0.015 * scores * rng.standard_normal((2, *scores.shape))
    signal = build_cp_tensor([scores, *spectra])
    signal = signal + build_cp_tensor([drifts[0], slopes[0], spectra[1]])
    signal += build_cp_tensor([drifts[1], spectra[0], slopes[1]])
    return Problem(add_relative_noise(rng, signal, 0.01), rank, options=NONNEGATIVE)


def make_sparse_sampler(order, size_bounds, rank_bounds, block_size, **options):
    """Return a sampler of sparse arrays: dense rank-one blocks plus small random entries."""

    def draw_problem(rng):
        rank = draw_integer(rng, rank_bounds)
        shape = [draw_integer(rng, size_bounds) for _ in range(order)]
        factors = [np.zeros((size, rank)) for size in shape]
        coordinates = [np.array([rng.integers(size, size=1500) for size in shape])]
        values = [0.03 * rng.random(1500)]
        for component in range(rank):
            supports = [rng.choice(size, block_size, replace=False) for size in shape]
            vectors = rng.uniform(0.2, 1.2, (order, block_size))
            for factor, support, vector in zip(factors, supports, vectors, strict=True):
                factor[support, component] = vector
            coordinates.append(np.reshape(np.meshgrid(*supports, indexing="ij"), (order, -1)))
            values.append(reduce(np.multiply.outer, vectors).ravel())
        X = coo_array((np.concatenate(values), tuple(np.hstack(coordinates))), shape=shape)
        return Problem(X, rank, factors, options=options)

    return draw_problem


def make_tucker_sampler(size_bounds, rank_bounds, noise_level):
    def draw_problem(rng):
        signal = rng.standard_normal([draw_integer(rng, rank_bounds) for _ in range(3)])
        core_shape = signal.shape
        for rank in core_shape:
            factor = draw_gaussian_factor(rng, draw_integer(rng, size_bounds), rank)
            signal = np.tensordot(signal, factor, (0, 1))
        return Problem(add_relative_noise(rng, signal, noise_level), core_shape, signal=signal)

    return draw_problem


def as_tucker(sampler):
    """Wrap a CP `sampler` to fit Tucker with the CP rank in every mode."""

    def draw_problem(rng):
        problem = sampler(rng)
        signal = build_cp_tensor(problem.true_factors) if problem.true_factors else None
        return Problem(problem.X, (problem.rank,) * problem.X.ndim, signal=signal)

    return draw_problem


def draw_undersampling_mask(rng, shape, rank):
    """Mask all but about 8.3 entries per parameter, and at most 99% of the entries."""
    observed_fraction = 8.3 * rank * sum(shape) / np.prod(shape)
    return rng.random(shape) > max(observed_fraction, 0.01)


def draw_block_mask(rng, shape, _rank):
    row, column, *_ = np.indices(shape)
    return (row >= rng.uniform(0.35, 0.5) * shape[0]) & (column >= 0.4 * shape[1])


def draw_off_band_mask(rng, shape, _rank):
    *_, row, column = np.indices(shape)
    return abs(row / shape[-2] - column / shape[-1]) > rng.uniform(0.25, 0.35)


def draw_scatter_mask(rng, shape, _rank):
    _, emission, excitation = np.indices(shape)
    offset = emission / shape[1] - excitation / shape[2]
    return (abs(offset + 0.35) < 0.08) | (offset > 0.55) | (rng.random(shape) < 0.003)


def draw_spike_weights(rng, signal):
    """Return weights of 1, and one large value at 0.5% to 3% of the entries."""
    return (10 ** rng.uniform(3, 6)) ** (rng.random(signal.shape) < rng.uniform(0.005, 0.03))


def draw_inverse_signal_weights(rng, signal):
    return 1 / (signal**2 + 10 ** rng.uniform(-7, -4) * signal.var())


def draw_slice_weights(rng, signal):
    return 10 ** rng.uniform(0, 8, (len(signal), 1, 1))


def draw_first_slice_weights(rng, signal):
    return (10 ** rng.uniform(4, 10)) ** (np.arange(len(signal)) == 0)[:, None, None]


def draw_coo_completion_problem(rng):
    """Return 2·R·√N of the N entries: twice the recovery threshold for zero-mean factors."""
    rank, size = 3, draw_integer(rng, (400, 500))
    factors = [draw_gaussian_factor(rng, size, rank) for _ in range(3)]
    flat_indices = rng.choice(size**3, int(2 * rank * size**1.5), replace=False)
    coordinates = np.unravel_index(flat_indices, (size,) * 3)
    rows = [factor[indices] for factor, indices in zip(factors, coordinates, strict=True)]
    values = add_relative_noise(rng, np.prod(rows, axis=0).sum(axis=1), 0.05)
    X = coo_array((values, coordinates), shape=(size,) * 3)
    return Problem(X, rank, factors, options={"mask": "stored"})


def with_weighted_noise(sampler, draw_weights):
    """Wrap a noiseless `sampler` to add noise whose variance is inverse to the entry weights."""

    def draw_problem(rng):
        problem = sampler(rng)
        signal = problem.X
        weights = draw_weights(rng, signal)
        noise = rng.standard_normal(signal.shape) / np.sqrt(weights / weights.min())
        options = problem.options | {"entry_weights": weights}
        return replace(problem, X=signal + 0.3 * signal.std() * noise, options=options)

    return draw_problem


def as_counts(sampler, mean_count):
    def draw_problem(rng):
        problem = sampler(rng)
        counts = rng.poisson(mean_count * problem.X / problem.X.mean())
        return replace(problem, X=counts, options={"loss": "poisson"})

    return draw_problem


RANK_3_SAMPLER = make_cp_sampler(3, (20, 32), (3, 3), 0.02)
SPECTRA_SAMPLER = make_cp_sampler(
    3,
    (30, 60),
    (3, 6),
    0.02,
    draw_spectral_factor,
    weight_ratio=5,
    draw_first_factor=draw_uniform_factor,
    **NONNEGATIVE,
)
TUCKER_SAMPLER = make_tucker_sampler((20, 32), (3, 4), 0.02)
SENSOR_ARRAY_SAMPLER = make_cp_sampler(
    3,
    (6, 14),
    (3, 7),
    0.5,
    draw_complex_factor,
    3,
    draw_steering_factor,
    constraints={0: "vandermonde"},
)
UNIMODAL = {"constraints": {0: "nonnegative", 1: ("nonnegative", "unimodal"), 2: "unimodal"}}
NOISELESS_SAMPLER = make_cp_sampler(3, (15, 25), (3, 5), 0)

FAMILIES = [
    Family("free: well separated", make_cp_sampler(3, (20, 70), (2, 10), 0.1)),
    Family(
        "free: congruence 0.95",
        make_cp_sampler(3, (20, 40), (3, 6), 0.01, partial(draw_collinear_factor, congruence=0.95)),
    ),
    Family("free: 0 dB", make_cp_sampler(3, (20, 40), (3, 8), 1.0)),
    Family("free: weights 1000:1", make_cp_sampler(3, (10, 30), (4, 6), 1e-4, weight_ratio=1000)),
    Family(
        "free: positive, weights 30:1",
        make_cp_sampler(3, (20, 40), (4, 9), 0.003, draw_uniform_factor, 30),
    ),
    Family(
        "free: rank above the sides", make_cp_sampler(3, (12, 18), (20, 28), 0.05, weight_ratio=10)
    ),
    Family("free: tiny", make_cp_sampler(3, (4, 5), (4, 5), 0.01)),
    Family("free: tiny, complex", make_cp_sampler(3, (4, 4), (5, 5), 0.01, draw_complex_factor)),
    Family(
        "free: tiny, weights 1000:1", make_cp_sampler(3, (4, 5), (5, 5), 1e-7, weight_ratio=1000)
    ),
    Family("free: order 5", make_cp_sampler(5, (6, 9), (5, 10), 0.2)),
    Family(
        "free: sparse factors, order 4",
        make_cp_sampler(4, (9, 13), (6, 9), 0.05, draw_sparse_factor),
    ),
    Family(
        "free: too few components", with_halved_rank(make_cp_sampler(3, (15, 30), (8, 14), 0.1))
    ),
    Family("free: tiny, mostly noise", with_halved_rank(make_cp_sampler(3, (4, 7), (4, 7), 3.0))),
    Family(
        "coherence limit",
        make_cp_sampler(3, (10, 20), (3, 5), 0.1, draw_uniform_factor, max_coherence=0.3),
    ),
    Family(
        "non-negative: dense",
        make_cp_sampler(3, (20, 60), (3, 10), 0.05, draw_uniform_factor, 3, **NONNEGATIVE),
    ),
    Family("non-negative: spectra", SPECTRA_SAMPLER),
    Family(
        "non-negative: too few components",
        with_halved_rank(
            make_cp_sampler(3, (20, 50), (10, 16), 0.3, draw_sparse_factor, **NONNEGATIVE)
        ),
    ),
    *(
        make_hard_family(
            f"non-negative: sparse factors, order {order}",
            make_cp_sampler(order, size_bounds, (6, 9), 0.05, draw_sparse_factor, **NONNEGATIVE),
        )
        for order, size_bounds in [(4, (9, 12)), (5, (7, 9)), (6, (5, 7))]
    ),
    Family("non-negative: drifting spectra", draw_drifting_spectra),
    Family(
        "Poisson: dense", as_counts(make_cp_sampler(3, (15, 40), (3, 8), 0, draw_uniform_factor), 5)
    ),
    Family(
        "Poisson: sparse factors",
        as_counts(make_cp_sampler(3, (20, 40), (3, 8), 0, draw_sparse_factor), 0.2),
    ),
    Family(
        "Huber: weights 10:1",
        with_outliers(make_cp_sampler(3, (15, 35), (3, 6), 0.05, weight_ratio=10)),
    ),
    Family("Huber: non-negative spectra", with_outliers(SPECTRA_SAMPLER)),
    Family(
        "unimodal",
        make_cp_sampler(
            3,
            (20, 40),
            (3, 5),
            0.1,
            draw_spectral_factor,
            draw_first_factor=draw_uniform_factor,
            **UNIMODAL,
        ),
    ),
    Family(
        "orthogonal mode",
        make_cp_sampler(
            3,
            (15, 30),
            (3, 8),
            0.2,
            draw_uniform_factor,
            3,
            draw_orthogonal_factor,
            constraints={0: "orthogonal"},
        ),
    ),
    Family("vandermonde mode", SENSOR_ARRAY_SAMPLER),
    Family(
        "vandermonde: every mode",
        make_cp_sampler(3, (4, 9), (3, 6), 0.5, draw_steering_factor, 3, constraints="vandermonde"),
    ),
    make_hard_family(
        "missing: half, vandermonde mode",
        with_missing_entries(SENSOR_ARRAY_SAMPLER, make_uniform_mask_sampler(0.5)),
    ),
    make_hard_family(
        "missing: half",
        with_missing_entries(
            make_cp_sampler(3, (20, 50), (3, 7), 0.1), make_uniform_mask_sampler(0.5)
        ),
    ),
    make_hard_family(
        "missing: 90–97%",
        with_missing_entries(make_cp_sampler(3, (28, 50), (3, 4), 0.05), draw_undersampling_mask),
    ),
    make_hard_family(
        "missing: 99%",
        with_missing_entries(make_cp_sampler(3, (85, 95), (3, 3), 0.05), draw_undersampling_mask),
    ),
    make_hard_family("missing: 99.9%, as a list of entries", draw_coo_completion_problem),
    make_hard_family(
        "missing: 90–96%, order 5",
        with_missing_entries(make_cp_sampler(5, (7, 8), (3, 4), 0.05), draw_undersampling_mask),
    ),
    make_hard_family(
        "missing: 99%, order 5",
        with_missing_entries(make_cp_sampler(5, (9, 11), (3, 3), 0.05), draw_undersampling_mask),
    ),
    make_hard_family(
        "missing: half, weights 1000:1",
        with_missing_entries(
            make_cp_sampler(3, (18, 30), (4, 5), 1e-4, weight_ratio=1000),
            make_uniform_mask_sampler(0.5),
        ),
    ),
    make_hard_family(
        "missing: half, congruence 0.9",
        with_missing_entries(
            make_cp_sampler(
                3, (20, 30), (3, 5), 0.01, partial(draw_collinear_factor, congruence=0.9)
            ),
            make_uniform_mask_sampler(0.5),
        ),
    ),
    make_hard_family(
        "missing: a block",
        with_missing_entries(
            make_cp_sampler(3, (15, 40), (4, 5), 0.003, draw_uniform_factor, 30), draw_block_mask
        ),
    ),
    make_hard_family("missing: fibres", with_missing_entries(RANK_3_SAMPLER, draw_fibre_mask)),
    make_hard_family(
        "missing: outside a band", with_missing_entries(RANK_3_SAMPLER, draw_off_band_mask)
    ),
    Family(
        "missing: scatter, non-negative spectra",
        with_missing_entries(SPECTRA_SAMPLER, draw_scatter_mask),
    ),
    Family(
        "missing: scatter, drifting spectra",
        with_missing_entries(draw_drifting_spectra, draw_scatter_mask),
    ),
    make_hard_family(
        "missing: 70%, non-negative sparse factors",
        with_missing_entries(
            make_cp_sampler(3, (20, 30), (4, 5), 0.05, draw_sparse_factor, **NONNEGATIVE),
            make_uniform_mask_sampler(0.7),
        ),
    ),
    Family(
        "entry weights: a few precise entries",
        with_weighted_noise(NOISELESS_SAMPLER, draw_spike_weights),
    ),
    Family(
        "entry weights: one precise slice",
        with_weighted_noise(NOISELESS_SAMPLER, draw_first_slice_weights),
    ),
    Family(
        "entry weights: noise as the signal",
        with_weighted_noise(NOISELESS_SAMPLER, draw_inverse_signal_weights),
    ),
    Family(
        "entry weights: a few precise entries, non-negative",
        with_weighted_noise(
            make_cp_sampler(3, (15, 25), (3, 5), 0, draw_uniform_factor, **NONNEGATIVE),
            draw_spike_weights,
        ),
    ),
    make_hard_family(
        "Tucker: entry weights, a few precise entries",
        with_weighted_noise(as_tucker(NOISELESS_SAMPLER), draw_spike_weights),
    ),
    make_hard_family(
        "Tucker: entry weights by slice",
        with_weighted_noise(as_tucker(NOISELESS_SAMPLER), draw_slice_weights),
    ),
    make_hard_family("sparse: order 3", make_sparse_sampler(3, (200, 400), (8, 16), 8)),
    make_hard_family("sparse: order 4", make_sparse_sampler(4, (70, 110), (16, 25), 4)),
    make_hard_family("sparse: order 5", make_sparse_sampler(5, (30, 50), (6, 10), 4)),
    make_hard_family("sparse: order 6", make_sparse_sampler(6, (20, 30), (5, 8), 3)),
    make_hard_family(
        "sparse: order 5, non-negative", make_sparse_sampler(5, (30, 50), (6, 10), 4, **NONNEGATIVE)
    ),
    Family(
        "Tucker: too few components",
        as_tucker(with_halved_rank(make_cp_sampler(3, (8, 16), (6, 9), 0.3))),
    ),
    Family(
        "Tucker: tiny, mostly noise",
        as_tucker(with_halved_rank(make_cp_sampler(3, (4, 7), (4, 5), 3.0))),
    ),
    make_hard_family(
        "Tucker: 80% missing", with_missing_entries(TUCKER_SAMPLER, make_uniform_mask_sampler(0.8))
    ),
    make_hard_family(
        "Tucker: a block missing", with_missing_entries(as_tucker(RANK_3_SAMPLER), draw_block_mask)
    ),
    make_hard_family(
        "Tucker: fibres missing", with_missing_entries(as_tucker(RANK_3_SAMPLER), draw_fibre_mask)
    ),
    make_hard_family(
        "Tucker: outside a band missing",
        with_missing_entries(as_tucker(RANK_3_SAMPLER), draw_off_band_mask),
    ),
    make_hard_family(
        "Tucker: full core, a block missing", with_missing_entries(TUCKER_SAMPLER, draw_block_mask)
    ),
    make_hard_family(
        "Tucker: full core, outside a band missing",
        with_missing_entries(TUCKER_SAMPLER, draw_off_band_mask),
    ),
]
