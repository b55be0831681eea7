"""Building blocks of the problem families.

`draw_*` functions consume a random generator. `make_*` functions return such a function: a sampler.
The order of the draws defines the problems, and must not change.
"""

import zlib
from dataclasses import dataclass, field, replace

import numpy as np


@dataclass(frozen=True)
class Problem:
    """`true_factors` are those of a CP problem, and `signal` is the true tensor of a Tucker one."""

    X: object
    rank: int | tuple[int, ...]
    true_factors: list | None = None
    signal: np.ndarray | None = None
    options: dict = field(default_factory=dict)


def create_family_rng(family_name, seed):
    return np.random.default_rng([seed, zlib.crc32(family_name.encode())])


def draw_integer(rng, bounds):
    """Return an integer between the two `bounds`, both inclusive."""
    return int(rng.integers(bounds[0], bounds[1] + 1))


def draw_gaussian_factor(rng, size, rank):
    return rng.standard_normal((size, rank))


def draw_complex_factor(rng, size, rank):
    return draw_gaussian_factor(rng, size, rank) + 1j * draw_gaussian_factor(rng, size, rank)


def draw_uniform_factor(rng, size, rank):
    return rng.random((size, rank))


def draw_orthogonal_factor(rng, size, rank):
    return np.linalg.qr(draw_gaussian_factor(rng, size, rank))[0]


def draw_collinear_factor(rng, size, rank, congruence):
    mixing = np.linalg.cholesky((1 - congruence) * np.eye(rank) + congruence).T
    return draw_orthogonal_factor(rng, size, rank) @ mixing


def draw_sparse_factor(rng, size, rank):
    factor = rng.exponential(size=(size, rank)) * (rng.random((size, rank)) < 0.2)
    factor[rng.integers(size, size=rank), np.arange(rank)] += 1
    return factor


def draw_spectral_factor(rng, size, rank):
    """Return overlapping Gaussian bands."""
    centres = (rng.permutation(rank) + rng.uniform(0.2, 0.8, rank)) / rank
    distances = np.linspace(0, 1, size)[:, None] - centres
    return np.exp(-((distances / rng.uniform(0.12, 0.3, rank)) ** 2))


def draw_steering_factor(rng, size, rank):
    """Return steering vectors of a uniform linear array, at least half a beamwidth apart."""
    gaps = np.pi / size + rng.dirichlet(np.ones(rank)) * np.pi * (2 - rank / size)
    return np.exp(1j * np.outer(np.arange(size), rng.uniform(0, 2 * np.pi) + np.cumsum(gaps)))


def build_cp_tensor(factors):
    order = len(factors)
    operands = [item for mode, factor in enumerate(factors) for item in (factor, [mode, order])]
    return np.einsum(*operands, range(order), optimize=True)


def add_relative_noise(rng, signal, noise_level):
    """Add Gaussian noise whose norm is `noise_level` times that of `signal`."""
    noise = rng.standard_normal(signal.shape)
    if np.iscomplexobj(signal):
        noise = noise + 1j * rng.standard_normal(signal.shape)
    return signal + noise_level * np.linalg.norm(signal) / np.linalg.norm(noise) * noise


def make_cp_sampler(
    order,
    size_bounds,
    rank_bounds,
    noise_level,
    draw_factor=draw_gaussian_factor,
    weight_ratio=1,
    draw_first_factor=None,
    **options,
):
    """Return a sampler of noisy CP data whose component weights go from 1 to 1/`weight_ratio`."""
    factor_samplers = [draw_first_factor or draw_factor, *[draw_factor] * (order - 1)]

    def draw_problem(rng):
        rank = draw_integer(rng, rank_bounds)
        factors = [draw(rng, draw_integer(rng, size_bounds), rank) for draw in factor_samplers]
        factors = [factor / np.linalg.norm(factor, axis=0) for factor in factors]
        factors[0] = factors[0] * np.geomspace(1, 1 / weight_ratio, rank)
        X = add_relative_noise(rng, build_cp_tensor(factors), noise_level)
        return Problem(X, rank, factors, options=options)

    return draw_problem


def make_uniform_mask_sampler(missing_fraction):
    return lambda rng, shape, _rank: rng.random(shape) < missing_fraction


def draw_fibre_mask(rng, shape, _rank):
    return np.broadcast_to(rng.random((*shape[:-1], 1)) < 0.7, shape)


def with_missing_entries(sampler, draw_mask):
    """Wrap `sampler` to set NaN where `draw_mask(rng, shape, rank)` is True."""

    def draw_problem(rng):
        problem = sampler(rng)
        is_missing = draw_mask(rng, problem.X.shape, problem.rank)
        return replace(problem, X=np.where(is_missing, np.nan, problem.X))

    return draw_problem


def with_outliers(sampler):
    """Wrap `sampler` to corrupt 5% of the entries by tens of standard deviations."""

    def draw_problem(rng):
        problem = sampler(rng)
        X = problem.X
        errors = (rng.random(X.shape) < 0.05) * rng.normal(rng.choice([0, 30]), 15, X.shape)
        return replace(problem, X=X + errors * X.std(), options=problem.options | {"loss": "huber"})

    return draw_problem
