"""The performance index against brute force, the paper's polynomial and published values."""

from itertools import permutations, product

import numpy as np
import pytest
import pyttb
import tensorly
from numpy.polynomial import Polynomial
from scipy.optimize import minimize

import polyad
from tests.support import reference
from tests.support.generators import draw_normal


def build_rank_one_pair(cosines, total_phase):
    """Return two rank-one models whose columns have the absolute inner products `cosines`.

    The phases of those inner products sum to `total_phase`.
    """
    phases = np.exp(1j * total_phase * np.eye(len(cosines))[-1])
    estimated_factors = [
        [[cosine * phase], [np.sqrt(1 - cosine**2)]]
        for cosine, phase in zip(cosines, phases, strict=True)
    ]
    return (None, [np.eye(2, 1)] * len(cosines)), (None, estimated_factors)


def compute_index_by_search(cosines, total_phase):
    """Return the rank-one index by minimizing over the modes' phases from 8 random starts."""

    def compute_distance(phases):
        return 2 * len(cosines) - 2 * np.dot(cosines, np.cos([*phases, total_phase - sum(phases)]))

    starts = np.random.default_rng(0).uniform(-np.pi, np.pi, (8, len(cosines) - 1))
    return min(minimize(compute_distance, start, tol=1e-10).fun for start in starts)


def compute_index_by_polynomial(cosines, total_phase):
    """Return the rank-one index of order 3 from the roots of the paper's degree-6 polynomial."""
    a, b, s = cosines
    z = Polynomial([0, 1])
    w = np.exp(1j * total_phase)
    # Each sine and cosine is multiplied by z, and both sides by z³.
    sine = (z**2 - 1) / 2j
    remainder_sine = (w - z**2 / w) / 2j
    remainder_cosine = (w + z**2 / w) / 2
    lhs = a**2 * sine**2 * ((b**2 + s**2) * z + 2 * b * s * remainder_cosine)
    candidate_phases = np.angle((lhs - b**2 * s**2 * remainder_sine**2 * z).roots())
    return (
        6
        - 2
        * (
            a * np.cos(candidate_phases)
            + abs(b + s * np.exp(1j * (total_phase - candidate_phases)))
        ).max()
    )


def draw_model_pair(seed, shape, rank, field):
    """Return two independent (weights, factors) models with standard normal entries."""
    return [
        (
            draw_normal([seed, model_seed], rank, field),
            [
                draw_normal([seed, model_seed, n], (size, rank), field)
                for n, size in enumerate(shape)
            ],
        )
        for model_seed in (7, 8)
    ]


def normalize_factors(model):
    """Return the factors with unit-norm columns, and the weights' phases in the first."""
    weights, factors = model
    factors = [factor / np.linalg.norm(factor, axis=0) for factor in factors]
    return [factors[0] * weights / abs(weights), *factors[1:]]


@pytest.mark.parametrize(
    ("cosines", "total_phase", "exact", "optimistic"),
    [
        ((1, 1, 1), np.pi, 3, 0),
        ((1, 1, 1), np.pi / 2, 0.803847577293, 0),
        ((0.9, 0.8, 0.3), 2, 2.644893635308, 2),
        ((0.9, 0.8, 0.3), np.pi, 3.2, 2),
        ((1, 1, 1, 1), np.pi, 2.343145750508, 0),
        ((0.9, 0.7, 0.5, 0.6), -2.5, 3.569646408117, 2.6),
        ((1, 1), np.pi, 4, 0),
        ((0.5, 1, 1), np.pi, 3, 1),
        ((0, 0.5, 1), 2, 3, 3),
        ((0, 0, 0), 2, 6, 6),
    ],
)
def test_performance_index_matches_reference_values(cosines, total_phase, exact, optimistic):
    index = polyad.performance_index(*build_rank_one_pair(cosines, total_phase))
    assert (index.value, index.optimistic) == pytest.approx((exact, optimistic), abs=1e-11)


@pytest.mark.parametrize("order", range(2, 7))
def test_performance_index_matches_phase_search_for_rank_one(order):
    rng = np.random.default_rng(order)
    for _ in range(12):
        cosines = rng.uniform(0, 1, order) ** 0.5
        total_phase = rng.uniform(-np.pi, np.pi)
        index = polyad.performance_index(*build_rank_one_pair(cosines, total_phase))
        assert index.value == pytest.approx(compute_index_by_search(cosines, total_phase), abs=1e-8)


@pytest.mark.parametrize("seed", range(5))
def test_performance_index_matches_polynomial_and_permutation_search(seed):
    models = draw_model_pair(seed, (3, 4, 2), 4, "complex")
    cosines = np.array(
        [a.conj().T @ b for a, b in zip(*map(normalize_factors, models), strict=True)]
    )
    costs = [
        [
            compute_index_by_polynomial(abs(cosines[:, p, q]), np.angle(cosines[:, p, q].prod()))
            for q in range(4)
        ]
        for p in range(4)
    ]
    index = polyad.performance_index(*models)
    for value, cost in [
        (index.value, np.array(costs)),
        (index.optimistic, (2 - 2 * abs(cosines)).sum(axis=0)),
    ]:
        assert value == pytest.approx(
            min(cost[range(4), permutation].sum() for permutation in permutations(range(4)))
        )


@pytest.mark.parametrize("shape", [(3, 4), (3, 4, 2), (2, 3, 2, 3)])
def test_performance_index_matches_sign_and_permutation_search(shape):
    models = draw_model_pair(0, shape, 4, "real")
    reference_factors, estimated_factors = map(normalize_factors, models)
    sign_patterns = [signs for signs in product([1, -1], repeat=len(shape)) if np.prod(signs) == 1]

    def compute_distance(p, q, signs):
        return sum(
            np.sum((a[:, p] - sign * b[:, q]) ** 2)
            for a, b, sign in zip(reference_factors, estimated_factors, signs, strict=True)
        )

    def compute_cost(p, q):
        return min(compute_distance(p, q, signs) for signs in sign_patterns)

    expected = min(
        sum(map(compute_cost, range(4), permutation)) for permutation in permutations(range(4))
    )
    index = polyad.performance_index(*models)
    assert index.value == pytest.approx(expected)
    assert index.aligned.dtype == np.float64


@pytest.mark.parametrize("field", ["real", "complex"])
@pytest.mark.parametrize(("order", "rank"), [(2, 3), (3, 1), (3, 200), (5, 6)])
def test_performance_index_is_invariant_to_scaling_and_permutation(order, rank, field):
    (weights, factors), _ = draw_model_pair(0, (6,) * order, rank, field)
    scales = draw_normal(1, (order, rank), field) * np.geomspace(1e-100, 1e100, order)[:, None]
    permutation = np.random.default_rng(0).permutation(rank)
    transformed_factors = [
        (factor * scale)[:, permutation] for factor, scale in zip(factors, scales, strict=True)
    ]
    index = polyad.performance_index(
        (weights, factors), ((weights / scales.prod(axis=0))[permutation], transformed_factors)
    )
    assert index.optimistic <= index.value < 1e-24
    np.testing.assert_array_equal(permutation[index.permutation], range(rank))


@pytest.mark.parametrize(("field", "index_per_component"), [("real", 4), ("complex", 3)])
def test_performance_index_distinguishes_tensor_from_its_negative(field, index_per_component):
    weights, factors = polyad.random_model((30, 30, 30), 2, field=field, congruence=0, rng=0)
    index = polyad.performance_index((weights, factors), (-weights, factors))
    assert index.value == pytest.approx(2 * index_per_component)


def test_performance_index_resolves_errors_below_machine_epsilon():
    perturbed_factors = [np.array([[1], [1e-12j]]), np.eye(2, 1), np.eye(2, 1)]
    index = polyad.performance_index((None, [np.eye(2, 1)] * 3), (None, perturbed_factors))
    assert index.value == pytest.approx(1e-24, rel=1e-6, abs=0)


@pytest.mark.parametrize("field", ["real", "complex"])
@pytest.mark.parametrize("ranks", [(4, 4), (4, 2), (2, 4)])
def test_aligned_estimate_preserves_tensor_and_matches_reported_errors(ranks, field):
    reference_model, estimate = (
        draw_model_pair(0, (3, 4, 5), rank, field)[model_index]
        for model_index, rank in enumerate(ranks)
    )
    index = polyad.performance_index(reference_model, estimate)
    matched_count = min(ranks)
    np.testing.assert_allclose(index.aligned.to_tensor(), reference.build_cp_tensor(*estimate))
    np.testing.assert_allclose(np.exp(1j * index.phases.sum(axis=0)), 1)
    for mode, (reference_factor, estimated_factor) in enumerate(
        zip(normalize_factors(reference_model), normalize_factors(estimate), strict=True)
    ):
        aligned = index.aligned.factors[mode][:, :matched_count]
        np.testing.assert_allclose(
            aligned, estimated_factor[:, index.permutation] * np.exp(1j * index.phases[mode])
        )
        np.testing.assert_allclose(
            index.errors[mode], (abs(reference_factor[:, index.matched] - aligned) ** 2).sum(0)
        )
    assert sorted([*index.matched, *index.unmatched_reference]) == list(range(ranks[0]))
    assert sorted([*index.permutation, *index.unmatched_estimate]) == list(range(ranks[1]))
    assert ("partner" in repr(index)) == (ranks[0] != ranks[1])


def test_performance_index_ignores_phases_of_zero_weight_component():
    factors = [np.eye(2)] * 3
    flipped = [np.diag([1.0, -1]), *factors[1:]]
    assert polyad.performance_index(([1, 0], factors), ([1, 0], flipped)).value == 0


def test_performance_index_accepts_pyttb_and_tensorly_models():
    (weights, factors), _ = draw_model_pair(0, (3, 4, 5), 2, "real")
    tensorly_model = tensorly.cp_tensor.CPTensor((weights, factors))
    assert polyad.performance_index(pyttb.ktensor(factors, weights), tensorly_model).value < 1e-24


def test_factor_match_score_agrees_with_pyttb():
    reference_model, estimate = (
        pyttb.ktensor(factors, abs(weights))
        for weights, factors in draw_model_pair(0, (3, 4, 5), 1, "real")
    )
    for penalty in (True, False):
        score = polyad.factor_match_score(reference_model, estimate, consider_weights=penalty)
        assert score == pytest.approx(reference_model.score(estimate, weight_penalty=penalty)[0])


def test_factor_match_score_is_one_for_permuted_complex_model():
    (weights, factors), _ = draw_model_pair(0, (3, 4, 5), 3, "complex")
    reordered = weights[::-1], [factor[:, ::-1] for factor in factors]
    assert polyad.factor_match_score((weights, factors), reordered) == pytest.approx(1)


@pytest.mark.parametrize("compare_models", [polyad.performance_index, polyad.factor_match_score])
@pytest.mark.parametrize(
    ("factors", "message_pattern"),
    [
        ([np.eye(2)] * 2, "same shape"),
        ([np.eye(2), np.eye(2), np.eye(3, 2)], "same shape"),
        ([np.eye(2), np.diag([1, 0]), np.eye(2)], "component 1 in mode 1"),
        ([np.eye(2), np.diag([1, np.nan]), np.eye(2)], "finite"),
    ],
)
def test_model_comparison_rejects_invalid_models(compare_models, factors, message_pattern):
    with pytest.raises(polyad.InputError, match=message_pattern):
        compare_models((None, [np.eye(2)] * 3), (None, factors))
