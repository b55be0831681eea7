"""Cramér–Rao bounds with Vandermonde factors and a known noise covariance."""

import numpy as np
import pytest
import scipy

import polyad
from tests.support.sensor_arrays import (
    ANGLES,
    VANDERMONDE_MODE_0,
    build_noise_covariance,
    build_steering_matrix,
    build_three_way_tensor,
    make_source_model,
)


def compute_numerical_bounds(true_model, vandermonde_modes, covariances):
    """Return the Cramér–Rao bounds from a central-difference Jacobian of a rank-3 model.

    The result is (column_bounds, angle_bounds): an array of shape (3 modes, 3 components), and
    a dict with an array of shape (3,) for each mode in `vandermonde_modes`.
    """
    # The real parameters are each mode's angles or entries, followed by the complex weights.
    mode_parameters = [
        np.angle(factor[1])
        if mode in vandermonde_modes
        else np.ascontiguousarray(factor).view(float).ravel()
        for mode, factor in enumerate(true_model.factors)
    ]
    true_parameters = np.concatenate([*mode_parameters, np.ones(3, complex).view(float)])
    offsets = np.cumsum([len(block) for block in mode_parameters])

    def unpack_factors(parameters):
        blocks = np.split(parameters, offsets)
        return [
            build_steering_matrix(size, blocks[mode])
            if mode in vandermonde_modes
            else blocks[mode].view(complex).reshape(size, 3)
            for mode, size in enumerate(true_model.shape)
        ]

    def build_flat_tensor(parameters):
        first_factor, *other_factors = unpack_factors(parameters)
        weights = parameters[offsets[-1] :].view(complex)
        return build_three_way_tensor([first_factor * weights, *other_factors]).ravel()

    def estimate_jacobian(function):
        differences = [
            function(true_parameters + step) - function(true_parameters - step)
            for step in 1e-6 * np.eye(len(true_parameters))
        ]
        return np.stack(differences, -1) / 2e-6

    first, second, third = (
        covariances.get(mode, np.eye(size)) for mode, size in enumerate(true_model.shape)
    )
    noise_covariance = np.kron(np.kron(first, second), third)
    jacobian = estimate_jacobian(build_flat_tensor)
    information = 2 * (jacobian.conj().T @ np.linalg.solve(noise_covariance, jacobian)).real
    inverse_information = np.linalg.pinv(information, 1e-9)

    column_bounds = np.empty((3, 3))
    for mode, factor in enumerate(true_model.factors):
        tangents = estimate_jacobian(lambda point, mode=mode: unpack_factors(point)[mode])
        for component, column in enumerate(factor.T):
            complement = scipy.linalg.null_space(column.conj()[None])
            projected = complement.conj().T @ tangents[:, component]
            variance = np.trace(projected @ inverse_information @ projected.conj().T).real
            column_bounds[mode, component] = variance / (abs(column) ** 2).sum()
    variances = np.split(inverse_information.diagonal(), offsets)
    return column_bounds, {mode: variances[mode] for mode in vandermonde_modes}


@pytest.mark.parametrize("correlated_modes", [(), (0,), (1, 2)])
@pytest.mark.parametrize("vandermonde_modes", [(), (0,), (0, 1), (0, 1, 2)])
def test_bounds_match_numerical_jacobian(vandermonde_modes, correlated_modes):
    free_factors = make_source_model(4, 5, size=8).factors
    factors = [
        build_steering_matrix(len(factor), ANGLES * (mode + 1))
        if mode in vandermonde_modes
        else factor
        for mode, factor in enumerate(free_factors)
    ]
    true_model = polyad.CPModel(None, factors)
    covariances = {
        mode: build_noise_covariance(true_model.shape[mode]) for mode in correlated_modes
    }
    options = {
        "constraints": dict.fromkeys(vandermonde_modes, "vandermonde"),
        "noise_covariance": covariances,
    }
    column_bounds, angle_bounds = compute_numerical_bounds(
        true_model, vandermonde_modes, covariances
    )
    np.testing.assert_allclose(
        polyad.cramer_rao_bound(true_model, 0.3, **options), 0.3 * column_bounds, 1e-5
    )
    for mode in vandermonde_modes:
        actual = polyad.generator_bound(true_model, 0.3, **options)[mode]
        np.testing.assert_allclose(actual, 0.3 * angle_bounds[mode], 1e-5)


def test_generator_bound_matches_stoica_nehorai_for_large_matrix():
    true_model = make_source_model(20_000, size=3000)
    steering, signals = true_model.factors
    derivatives = 1j * np.arange(len(steering))[:, None] * steering
    projected = derivatives - steering @ np.linalg.lstsq(steering, derivatives)[0]
    expected = np.linalg.inv(
        2 * (derivatives.conj().T @ projected * (signals.conj().T @ signals)).real
    ).diagonal()
    np.testing.assert_allclose(
        polyad.generator_bound(true_model, 1, constraints=VANDERMONDE_MODE_0)[0], expected, 1e-6
    )


def test_generator_bound_is_infinite_for_coincident_sources():
    model = None, [build_steering_matrix(7, [0.4, 0.4, 2]), make_source_model(9).factors[1]]
    bound = polyad.generator_bound(model, 1, constraints=VANDERMONDE_MODE_0)[0]
    assert np.isinf(bound).tolist() == [True, True, False]


def test_simulate_angle_error_attains_generator_bound():
    table = polyad.simulate(
        make_source_model(8, 30, size=12),
        constraints=VANDERMONDE_MODE_0,
        snrs=[0],
        n_runs=60,
        n_jobs=1,
    )
    rms_ratio = (table.angle_error_0.mean() / table.angle_bound_0.mean()) ** 0.5
    assert rms_ratio == pytest.approx(1, abs=0.15)


def test_cramer_rao_bound_is_finite_for_ill_conditioned_covariance():
    model = None, [np.ones((4, 1))] * 3
    covariance = {0: np.diag([1, 1, 1, 1e10])}
    assert np.isfinite(polyad.cramer_rao_bound(model, 1, noise_covariance=covariance)).all()
