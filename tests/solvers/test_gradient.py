"""The paper's three gradient algorithms, and the gradients that the solvers compute."""

import numpy as np
import pytest

import polyad
from polyad.problems.complete import CompleteProblem
from polyad.solvers.coherence import CoherenceConstrainedSolver
from polyad.solvers.cp import Terms
from polyad.solvers.iterate import CPIterate
from polyad.tensors.dense.tensor import DenseTensor
from tests.support import reference
from tests.support.generators import draw_normal, make_noisy_cp

GRADIENT_SOLVERS = ["gradient", "projected-gradient", "optimal-scaling"]
for_both_fields = pytest.mark.parametrize("field", ["real", "complex"])


def assert_matches_finite_differences(function, factors_t, gradient, field):
    """Check `gradient`, the Wirtinger gradient of `function`, in one random direction per mode."""
    for mode, factor_t in enumerate(factors_t):
        direction = draw_normal(20 + mode, factor_t.shape, field)
        forward, backward = (
            function([*factors_t[:mode], factor_t + step * direction, *factors_t[mode + 1 :]])
            for step in (1e-6, -1e-6)
        )
        derivative = 2 * np.vdot(gradient[mode], direction).real
        assert (forward - backward) / 2e-6 == pytest.approx(derivative, rel=1e-5)


@for_both_fields
@pytest.mark.parametrize("shape", [(4, 5), (4, 5, 3), (3, 2, 4, 3)])
def test_gradients_match_finite_differences(shape, field):
    X = draw_normal(9, shape, field)
    weights = draw_normal(8, 3, field)
    problem = CompleteProblem(DenseTensor(X))
    unnormalized = [draw_normal(mode, (3, size), field) for mode, size in enumerate(shape)]
    factors_t = Terms.of(unnormalized).factors_t

    def compute_error(factors_t, weights=weights):
        factors = [factor_t.T for factor_t in factors_t]
        return np.linalg.norm(X - reference.build_cp_tensor(weights, factors)) ** 2

    def compute_error_at_optimal_weights(factors_t):
        factors = [factor_t.T for factor_t in factors_t]
        return compute_error(factors_t, polyad.optimal_weights(X, factors))

    iterate = CPIterate.from_terms(problem, Terms(weights, factors_t))
    assert iterate.squared_error == pytest.approx(compute_error(factors_t))
    gradient = [-block for block in iterate.compute_negative_gradient()]
    assert_matches_finite_differences(compute_error, factors_t, gradient, field)

    gradient = [
        -block
        for block in CPIterate.from_optimal_weights(problem, factors_t).compute_negative_gradient()
    ]
    assert_matches_finite_differences(compute_error_at_optimal_weights, factors_t, gradient, field)

    solver = CoherenceConstrainedSolver(problem, Terms(weights, factors_t), 0.01)
    scaled_factors_t = [2 * factor_t for factor_t in factors_t]
    gradient = solver.evaluate_lagrangian(scaled_factors_t)[2]
    assert_matches_finite_differences(
        lambda factors_t: solver.evaluate_lagrangian(factors_t)[1],
        scaled_factors_t,
        gradient,
        field,
    )


@for_both_fields
@pytest.mark.parametrize("solver", GRADIENT_SOLVERS)
@pytest.mark.parametrize("scale", [1, 1e15])
def test_gradient_solver_descends_monotonically_to_optimum(solver, scale, field):
    X = scale * make_noisy_cp((8, 9, 7), 3, 20, field=field, congruence=0.3)[0]
    fit = polyad.cp(X, 3, solver=solver)
    assert fit.converged
    assert (np.diff(fit.history) <= 1e-15).all()
    assert fit.relative_error == pytest.approx(polyad.cp(X, 3).relative_error, rel=1e-5)
    assert fit.relative_error == pytest.approx(reference.compute_relative_error(X, fit.to_tensor()))
    np.testing.assert_allclose(polyad.optimal_weights(X, fit), fit.weights)


@pytest.mark.parametrize("solver", GRADIENT_SOLVERS)
def test_gradient_solver_stops_immediately_at_exact_start(solver):
    X, true_model = make_noisy_cp((5, 6, 7), 3, None, field="complex")
    fit = polyad.cp(X, 3, solver=solver, init=true_model)
    assert fit.n_iter == 1
    assert fit.relative_error < 1e-14
