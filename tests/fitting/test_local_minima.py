"""Default fits reach the optimum on problems with many local minima."""

from functools import reduce

import numpy as np
import pytest
from scipy.sparse import coo_array

import polyad
from tests.support import reference
from tests.support.generators import make_noisy_cp, mask_random_entries

pytestmark = pytest.mark.filterwarnings("ignore::polyad.DegeneracyWarning")


def compute_optimal_error(X, true_model):
    """Return the squared error of a Gauss–Newton fit started from `true_model`."""
    return polyad.cp(X, true_model.rank, init=true_model, solver="gauss-newton").squared_error


def assert_reaches_optimum(X, factors, **options):
    """Check that the default starts come within 5% of the error reached from `factors`."""
    rank = factors[0].shape[1]
    reference_fit = polyad.cp(X, rank, init=(None, factors), **options)
    assert polyad.cp(X, rank, **options).squared_error <= 1.05 * reference_fit.squared_error


def draw_sparse_factors(shape, rank, nonzero_count, seed):
    """Return factors that have `nonzero_count` positive entries in each column."""
    rng = np.random.default_rng([seed, 5])
    factors = [np.zeros((size, rank)) for size in shape]
    for factor in factors:
        for column in factor.T:
            column[rng.choice(len(column), nonzero_count, replace=False)] = rng.uniform(
                0.1, 1, nonzero_count
            )
    return factors


@pytest.mark.parametrize("field", ["real", "complex"])
@pytest.mark.parametrize("seed", range(4))
def test_cp_reaches_optimum_when_rank_exceeds_mode_sizes(field, seed):
    X, true_model = make_noisy_cp((18, 20, 22), 30, 20, seed, field=field)
    assert polyad.cp(X, 30).squared_error <= 1.0001 * compute_optimal_error(X, true_model)


@pytest.mark.parametrize("constraints", [None, "nonnegative"])
@pytest.mark.parametrize(("shape", "rank"), [((90,) * 4, 22), ((35,) * 5, 9), ((25,) * 6, 7)])
@pytest.mark.parametrize("seed", range(3))
def test_cp_recovers_every_block_of_sparse_tensor(shape, rank, constraints, seed):
    factors = draw_sparse_factors(shape, rank, 3, seed)
    rng = np.random.default_rng(seed)
    # 800 small noise entries, followed by one dense block for each component.
    coordinates = [rng.integers(shape[0], size=(len(shape), 800))]
    values = [0.01 * rng.random(800)]
    for columns in zip(*(factor.T for factor in factors), strict=True):
        supports = [np.flatnonzero(column) for column in columns]
        coordinates.append(np.reshape(np.meshgrid(*supports, indexing="ij"), (len(shape), -1)))
        nonzeros = [column[support] for column, support in zip(columns, supports, strict=True)]
        values.append(reduce(np.kron, nonzeros))
    X = coo_array((np.concatenate(values), tuple(np.hstack(coordinates))), shape=shape)
    assert_reaches_optimum(X, factors, constraints=constraints)


@pytest.mark.parametrize("shape", [(8,) * 5, (6,) * 6])
@pytest.mark.parametrize("seed", range(8))
def test_cp_recovers_sparse_nonnegative_components(shape, seed):
    factors = draw_sparse_factors(shape, 8, 2, seed)
    X = polyad.add_noise(reference.build_cp_tensor(np.ones(8), factors), 26, rng=seed)
    assert_reaches_optimum(X, factors, constraints="nonnegative")


@pytest.mark.parametrize(
    ("shape", "weights", "snr", "missing_fraction"),
    [
        ((42, 42, 42), np.ones(3), 26, 0.955),
        ((7,) * 5, np.ones(4), 26, 0.92),
        ((10,) * 5, np.ones(3), 26, 0.987),
        ((20, 24, 28), np.geomspace(1, 1e-3, 4), 80, 0.5),
    ],
)
@pytest.mark.parametrize("seed", range(5))
def test_cp_recovers_components_at_high_missing_fraction(
    shape, weights, snr, missing_fraction, seed
):
    X, true_model = make_noisy_cp(shape, len(weights), snr, seed, weights)
    assert_reaches_optimum(mask_random_entries(X, missing_fraction, seed), list(true_model.factors))


@pytest.mark.parametrize("pattern", ["block", "band", "fibres"])
@pytest.mark.parametrize("seed", range(5))
def test_tucker_is_no_worse_than_true_model_with_missing_regions(pattern, seed):
    X, true_model = make_noisy_cp((22, 24, 26), 3, 34, seed, np.ones(3))
    i, j, k = np.indices(X.shape)
    missing_fibres = np.random.default_rng(seed).random((22, 24, 1)) < 0.7
    is_missing = {"block": (i > 8) & (j > 9), "band": abs(j - k) > 6, "fibres": missing_fibres}[
        pattern
    ]
    X = np.where(is_missing, np.nan, X)
    assert polyad.tucker(X, 3).squared_error < reference.compute_observed_error(
        X, true_model.to_tensor()
    )
