"""Uniqueness verdicts of `certify`, against Kruskal ranks and the Jacobian's null space."""

from itertools import combinations

import numpy as np
import pytest

import polyad
from tests.support import reference
from tests.support.generators import draw_normal, draw_normal_factors


def compute_kruskal_rank(factor):
    """Return the largest k for which every k columns of `factor` are linearly independent."""
    rank = factor.shape[1]
    for size in range(1, rank + 1):
        subsets = combinations(range(rank), size)
        if any(np.linalg.matrix_rank(factor[:, subset]) < size for subset in subsets):
            return size - 1
    return rank


def test_certify_uniqueness_agrees_with_kruskal_ranks_and_jacobian():
    """Small integer factors have many exact dependencies, and an exact Jacobian."""
    rng = np.random.default_rng(0)
    verdicts = set()
    for _ in range(300):
        order = rng.integers(2, 5)
        rank = rng.integers(1, 5)
        factors = [rng.integers(-1, 2, (rng.integers(1, 5), rank)) for _ in range(order)]
        for factor in factors:
            factor[0, ~factor.any(axis=0)] = 1
        rotated = [
            draw_normal(0, (len(factor), len(factor))) @ factor * rng.uniform(1, 9, rank)
            for factor in factors
        ]
        certificate = polyad.certify((None, rotated))
        ranks = [compute_kruskal_rank(factor) for factor in factors]
        jacobian = reference.compute_jacobian(factors)
        has_extra_null_space = (
            jacobian.shape[1] - np.linalg.matrix_rank(jacobian) > (order - 1) * rank
        )
        assert list(certificate.kruskal_ranks) == ranks
        assert (certificate.unique is True) == (rank == 1 or sum(ranks) >= 2 * rank + order - 1)
        assert certificate.unique is None or certificate.unique != has_extra_null_space
        verdicts.add(certificate.unique)
    assert verdicts == {True, False, None}


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.complex128])
@pytest.mark.parametrize(("offset", "unique"), [(0, False), (100, None), (1e6, True)])
def test_certify_detects_parallel_columns_despite_orthonormal_factor(dtype, offset, unique):
    factors = [np.eye(6, 3), *draw_normal_factors((6, 6), 3)]
    shift = offset * np.finfo(dtype).eps * (1e4 if unique and dtype != np.float32 else 1)
    factors[2][:, 1] = 0.3 * (factors[2][:, 0] + shift * draw_normal(5, 6))
    assert polyad.certify((None, [factor.astype(dtype) for factor in factors])).unique is unique


@pytest.mark.parametrize(
    ("model", "unique", "expected_text"),
    [
        (([1, 0], [np.eye(2)] * 3), False, "weight of zero"),
        (([0], [np.eye(2, 1)] * 3), False, "weight of zero"),
        (([-2], [np.eye(2, 1)] * 2), True, "one component"),
        ((None, [np.eye(2)] * 2), False, "matrix"),
        ((None, draw_normal_factors((2, 2, 9), 5)), False, "factor of mode 2"),
        ((None, draw_normal_factors((4, 4, 4), 5)), True, "sum to 12"),
        ((None, draw_normal_factors((4, 4, 4), 6)), None, "needs 14"),
        ((None, draw_normal_factors((300, 300, 20), 200)), True, "≥"),
    ],
)
def test_certify_states_reason_for_uniqueness_verdict(model, unique, expected_text):
    certificate = polyad.certify(model)
    assert certificate.unique is unique
    assert expected_text in " ".join(repr(certificate).split())


@pytest.mark.parametrize("weights", [None, [1, 1, 1], np.ones(3)])
def test_certify_takes_precision_from_factors_not_weights(weights):
    factors = draw_normal_factors((6, 6, 6), 3)
    factors[2][:, 1] = 0.3 * factors[2][:, 0]
    assert polyad.certify((weights, [factor.astype("f") for factor in factors])).unique is False
