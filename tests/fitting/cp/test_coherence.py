"""CP fits with an upper limit on the coherence of their components."""

import numpy as np
import pytest
from scipy.optimize import minimize

import polyad
from tests.support import reference
from tests.support.generators import draw_normal, make_noisy_cp


def compute_component_coherence(fit):
    return polyad.certify(fit).component_coherence


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.complex128])
@pytest.mark.parametrize(
    ("shape", "rank", "max_coherence"),
    [
        ((8, 9, 10), 3, 0.3),
        ((8, 9, 10), 4, 1e-3),
        ((3, 3, 3), 5, 0.1),
        ((4, 3, 4, 3), 3, 0.2),
        ((50, 50, 50), 3, 0.2),
    ],
)
def test_cp_satisfies_max_coherence_with_optimal_weights(shape, rank, max_coherence, dtype):
    field = "complex" if dtype == np.complex128 else "real"
    X = make_noisy_cp(shape, 3, 20, field=field, congruence=0.85)[0].astype(dtype)
    fit = polyad.cp(X, rank, max_coherence=max_coherence)
    assert fit.converged
    assert (
        0.9 * max_coherence * (fit.relative_error > 1e-6)
        <= compute_component_coherence(fit)
        <= max_coherence
    )
    assert fit.relative_error == pytest.approx(
        reference.compute_relative_error(X, reference.build_cp_tensor(*fit)), rel=1e-5
    )
    np.testing.assert_allclose(polyad.optimal_weights(X, fit), fit.weights, rtol=1e-5)


def test_slsqp_cannot_improve_coherence_limited_fit():
    X, _ = make_noisy_cp((4, 4, 4), 3, 20, congruence=0.8)
    fit = polyad.cp(X, 3, max_coherence=0.2)

    def compute_error(parameters):
        return np.sum((X - reference.build_cp_tensor(np.ones(3), parameters.reshape(3, 4, 3))) ** 2)

    def compute_slack(parameters):
        unit_factors = [
            factor / np.linalg.norm(factor, axis=0) for factor in parameters.reshape(3, 4, 3)
        ]
        return 0.2**2 - np.prod([u.T @ u for u in unit_factors], axis=0)[np.triu_indices(3, 1)] ** 2

    start = np.ravel([fit.scores(0), *fit.factors[1:]])
    optimum = minimize(
        compute_error,
        start,
        method="SLSQP",
        constraints={"type": "ineq", "fun": compute_slack},
        tol=1e-13,
    )
    assert fit.squared_error == pytest.approx(optimum.fun, rel=1e-4)


@pytest.mark.parametrize(("shape", "rank"), [((6, 6, 6), 3), ((2, 3, 4), 4)])
def test_zero_max_coherence_gives_orthogonal_components(shape, rank):
    fit = polyad.cp(make_noisy_cp(shape, 2, 10)[0], rank, max_coherence=0)
    assert compute_component_coherence(fit) < 1e-14


@pytest.mark.parametrize(("snr", "rank"), [(20, 3), (20, 1), (None, 6)])
def test_cp_returns_unconstrained_fit_when_it_satisfies_limit(snr, rank):
    X, _ = make_noisy_cp((20, 20, 20), 3, snr)
    free_fit = polyad.cp(X, rank)
    limited_fit = polyad.cp(X, rank, max_coherence="auto")
    np.testing.assert_array_equal(np.vstack(limited_fit.factors), np.vstack(free_fit.factors))


@pytest.mark.parametrize(
    ("max_coherence", "message_pattern"),
    [
        ("auto", "cannot be met"),
        (0.34, "cannot be met"),
        (-0.1, "from 0 to 1"),
        (2, "from 0 to 1"),
        ("low", "auto"),
    ],
)
def test_cp_rejects_invalid_max_coherence(max_coherence, message_pattern):
    with pytest.raises(polyad.InputError, match=message_pattern):
        polyad.cp(draw_normal(0, (2, 2)), 7, max_coherence=max_coherence)


@pytest.mark.parametrize(("rank", "best_known_error"), [(4, 0.954103e9), (8, 0.695773e9)])
def test_auto_max_coherence_removes_degeneracy_on_faces(load_dataset, rank, best_known_error):
    X = load_dataset("att_faces")
    with pytest.warns(polyad.DegeneracyWarning, match='max_coherence="auto"'):
        polyad.cp(X, rank)
    fit = polyad.cp(X, rank, max_coherence="auto")
    assert fit.converged
    assert polyad.certify(fit).coherence_condition
    assert fit.weights.max() < 1.5 * fit.norm
    assert fit.squared_error <= 1.02 * best_known_error


@pytest.mark.parametrize("snr", [30, 200])
def test_auto_max_coherence_removes_degeneracy_at_rank_two(snr):
    X = polyad.add_noise(np.indices((2, 2, 2)).sum(axis=0) == 1, snr, rng=3)
    fit = polyad.cp(X, 2, max_coherence="auto")
    assert fit.converged
    assert fit.weights.max() < 10 * fit.norm


def test_cp_of_zero_tensor_satisfies_max_coherence():
    fit = polyad.cp(np.zeros((4, 3, 4)), 6, max_coherence="auto")
    assert (fit.converged, fit.weights.any()) == (True, False)
    assert compute_component_coherence(fit) < 0.2
