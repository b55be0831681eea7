"""Coherence, conditioning, degeneracy and optimal weights of a CP model."""

from itertools import combinations

import numpy as np
import pytest

import polyad
from tests.support import reference
from tests.support.generators import draw_normal, draw_normal_factors, make_noisy_cp


@pytest.mark.parametrize("field", ["real", "complex"])
@pytest.mark.parametrize(("shape", "is_condition_met"), [((3, 3, 3), False), ((20, 20, 20), True)])
def test_certify_coherences_and_condition_number_match_definitions(shape, is_condition_met, field):
    factors = draw_normal_factors(shape, 5, field)
    certificate = polyad.certify((draw_normal(9, 5, field), factors))

    def compute_max_cosine(columns):
        norm = np.linalg.norm
        return max(abs(np.vdot(a, b)) / norm(a) / norm(b) for a, b in combinations(columns.T, 2))

    terms = np.array(
        [reference.build_cp_tensor(weights, factors).ravel() for weights in np.eye(5)]
    ).T
    assert certificate.coherences == pytest.approx(
        [compute_max_cosine(factor) for factor in factors]
    )
    assert polyad.coherence(factors[1]) == pytest.approx(compute_max_cosine(factors[1]))
    assert certificate.component_coherence == pytest.approx(compute_max_cosine(terms))
    expected = np.linalg.cond(terms / np.linalg.norm(terms, axis=0)) ** 2
    assert certificate.condition_number == pytest.approx(expected)
    assert certificate.condition_number <= certificate.condition_bound
    assert certificate.coherence_condition == certificate.paper_condition == is_condition_met


def test_coherence_condition_fails_at_equality():
    angles = 2 * np.pi * np.arange(3) / 3
    equiangular_factor = np.array([np.cos(angles), np.sin(angles)])
    certificate = polyad.certify((None, [equiangular_factor, np.ones((1, 3))]))
    assert not certificate.coherence_condition
    assert certificate.condition_number == np.inf


def test_certify_reports_three_cancelling_components_as_one_group():
    roots = np.exp(2j * np.pi * np.arange(3) / 3)
    factor = np.vander(0.05 * roots, 3, increasing=True).T
    certificate = polyad.certify((roots, [factor] * 3))
    assert certificate.degenerate_components == ((0, 1, 2),)
    assert "max_coherence" in repr(certificate)
    assert polyad.certify((None, [factor] * 3)).degenerate_components == ()


@pytest.mark.parametrize(
    "fields", [("real", "real"), ("complex", "complex"), ("real", "complex"), ("complex", "real")]
)
@pytest.mark.parametrize("shape", [(4, 5, 6), (70, 70, 70)])
def test_optimal_weights_solve_least_squares_problem(shape, fields):
    X = draw_normal(9, shape, fields[0])
    factors = draw_normal_factors(shape, 3, fields[1])
    terms = np.array(
        [reference.build_cp_tensor(weights, factors).ravel() for weights in np.eye(3)]
    ).T
    expected = np.linalg.lstsq(terms, X.ravel())[0]
    np.testing.assert_allclose(polyad.optimal_weights(X, factors), expected)
    np.testing.assert_allclose(
        polyad.optimal_weights(X * 1e200, ([5, 6, 7], factors)), expected * 1e200
    )


@pytest.mark.parametrize(
    ("call", "message_pattern"),
    [
        (lambda: polyad.certify((None, [np.diag([1, 0])] * 3)), "zero column"),
        (lambda: polyad.certify(np.ones((3, 3, 3))), "pair"),
        (lambda: polyad.coherence([[1, 0], [1, 0]]), "zero column"),
        (lambda: polyad.coherence([1, 2]), "matrix"),
        (lambda: polyad.optimal_weights(np.ones((2, 3)), [np.eye(2)] * 2), "shape"),
        (
            lambda: polyad.cramer_rao_bound(make_noisy_cp((3, 3, 3), 1, None)[1], -1),
            "noise_variance",
        ),
    ],
)
def test_accuracy_functions_reject_invalid_arguments(call, message_pattern):
    with pytest.raises(polyad.InputError, match=message_pattern):
        call()


@pytest.mark.parametrize("scale", [1e-120, 1e120])
def test_certify_rejects_components_outside_float_range(scale):
    with pytest.raises(polyad.InputError, match="range"):
        polyad.certify((None, [scale * np.eye(2)] * 3))
