"""Fits, diagnostics and saved files under noise of a known covariance."""

from pathlib import Path

import numpy as np
import pytest
import scipy
import xarray as xr

import polyad
from polyad import InputError
from tests.support.sensor_arrays import (
    ANGLES,
    VANDERMONDE_MODE_0,
    build_noise_covariance,
    build_steering_matrix,
    draw_complex_normal,
    draw_measurements,
    get_sorted_angles,
    make_source_model,
)


@pytest.fixture(scope="module")
def jammed_problem():
    """(X, covariance, fit) for three sources measured under a strong jammer."""
    true_model = make_source_model(4, 40)
    covariance = 0.1 * build_noise_covariance(7, 300)
    X = xr.DataArray(draw_measurements(true_model, covariance), dims=["sensor", "copy", "time"])
    options = {"constraints": {"sensor": "vandermonde"}, "noise_covariance": {"sensor": covariance}}
    return X, covariance, polyad.select_rank(X, mode="time", **options).fit


def test_whitening_recovers_angles_under_jammer(jammed_problem):
    X, _, fit = jammed_problem
    np.testing.assert_allclose(get_sorted_angles(fit), ANGLES, atol=0.03)
    assert (
        abs(get_sorted_angles(polyad.cp(X, 3, constraints=VANDERMONDE_MODE_0)) - ANGLES).max() > 0.2
    )


@pytest.mark.parametrize("offset", [0.03, 0.003])
def test_whitening_recovers_source_close_to_jammer(offset):
    angles = [-1, 0.7 + offset]
    X = build_steering_matrix(8, angles) @ draw_complex_normal(np.random.default_rng(0), 2, 20)
    fit = polyad.cp(
        X, 2, constraints=VANDERMONDE_MODE_0, noise_covariance={0: build_noise_covariance(8, 1e3)}
    )
    np.testing.assert_allclose(get_sorted_angles(fit), angles, atol=1e-7)


def test_loaded_fit_whitens_data_in_diagnostics(jammed_problem, tmp_path):
    X, covariance, fit = jammed_problem
    polyad.save(fit, tmp_path / "fit.npz")
    fit = polyad.load_fit(tmp_path / "fit.npz")
    whitener = np.linalg.inv(np.linalg.cholesky(covariance))
    whitened_data = np.tensordot(whitener, X.values, 1)
    whitened_model = fit.weights, [whitener @ fit.factors[0], *fit.factors[1:]]
    for diagnostic in (
        polyad.explained_variance,
        lambda model, data: polyad.slice_diagnostics(model, data, 2).squared_error,
        lambda model, data: polyad.certify(model, data).gap,
        polyad.core_consistency,
    ):
        np.testing.assert_allclose(
            diagnostic(fit, X), diagnostic(whitened_model, whitened_data), 1e-6
        )
    np.testing.assert_allclose(polyad.optimal_weights(X, fit), fit.weights, 1e-3)
    np.testing.assert_allclose(fit.transform(X, "time"), fit.scores("time"), atol=1e-2)
    expected = polyad.cramer_rao_bound(fit, 1).max(axis=0) ** 0.5
    np.testing.assert_allclose(polyad.certify(fit, X).angular_errors, expected, 0.05)
    html = polyad.report(fit, X).to_html()
    assert "angle in sensor" in html
    assert "holds no independent samples" in html


def test_bootstrap_of_whitened_fit_matches_generator_bound(jammed_problem):
    X, _, fit = jammed_problem
    error_bars = polyad.bootstrap(fit, X, mode="time", n_resamples=60)
    np.testing.assert_allclose(
        error_bars.angles[0].standard_errors, polyad.generator_bound(fit, 1)[0] ** 0.5, 0.35
    )
    aligned_model = polyad.performance_index(fit, make_source_model(4, 40)).aligned
    score_errors = abs(aligned_model.factors[2] * aligned_model.weights - fit.scores("time"))
    assert 0.7 < ((score_errors / error_bars.scores.standard_errors) ** 2).mean() < 1.3
    half_loadings = polyad.replicate(fit, X, mode="time", n_splits=1).loadings[0]
    np.testing.assert_allclose(abs(half_loadings), 7**-0.5)


def test_cp_whitens_unconstrained_real_mode():
    covariance = scipy.linalg.toeplitz(0.9 ** np.arange(6))
    cholesky_factor = np.linalg.cholesky(covariance)
    X = polyad.add_noise(polyad.random_model((6, 5, 4), 2, rng=0).to_tensor(), 20, rng=1)
    fit = polyad.cp(np.tensordot(cholesky_factor, X, 1), 2, noise_covariance={0: covariance})
    expected = np.tensordot(cholesky_factor, polyad.cp(X, 2).to_tensor(), 1)
    np.testing.assert_allclose(fit.to_tensor(), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("options", "message_pattern"),
    [
        ({"noise_covariance": np.eye(7)}, "must be a dict"),
        ({"noise_covariance": {1: np.eye(7)}}, "must have shape"),
        ({"noise_covariance": {0: np.tri(7)}}, "conjugate transpose"),
        ({"noise_covariance": {0: np.ones((7, 7))}}, "positive definite"),
        ({"noise_covariance": {0: np.eye(7)}, "loss": "huber"}, "requires loss=.squares"),
        ({"noise_covariance": {0: np.eye(7)}, "max_coherence": 0.5}, "cannot be combined"),
        ({"noise_covariance": {0: np.eye(7)}, "constraints": {0: "orthogonal"}}, "not orthogonal"),
        (
            {"constraints": VANDERMONDE_MODE_0, "mask": np.arange(7)[:, None, None] % 2 == 0},
            "coarser grid",
        ),
        (
            {"constraints": {0: ("vandermonde", polyad.Fixed([[1, np.nan]]))}},
            "cannot be combined in",
        ),
    ],
)
def test_cp_rejects_invalid_covariance_and_vandermonde_options(options, message_pattern):
    with pytest.raises(InputError, match=message_pattern):
        polyad.cp(make_source_model(4, 5).to_tensor(), 3, **options)


def test_operations_reject_unsupported_vandermonde_models(jammed_problem):
    X, _, fit = jammed_problem
    calls_by_pattern = {
        "is real": lambda: polyad.cp(X.real, 3, constraints=VANDERMONDE_MODE_0),
        "no independent samples": lambda: polyad.bootstrap(fit, X),
        "cannot be split": lambda: polyad.split_half(X, 3, constraints=VANDERMONDE_MODE_0),
        "cannot be scored": lambda: fit.transform(X, "sensor"),
        "is not vandermonde": lambda: polyad.cramer_rao_bound(fit, 1, constraints="vandermonde"),
        "No mode has generators": lambda: polyad.generator_bound(fit.model, 1),
        "random models are unconstrained": lambda: polyad.simulate(
            (4, 4, 4), 2, constraints=VANDERMONDE_MODE_0
        ),
    }
    for message_pattern, call in calls_by_pattern.items():
        with pytest.raises(InputError, match=message_pattern):
            call()


def test_load_fit_reads_generators_and_covariance_of_version_3():
    fit = polyad.load_fit(Path(__file__).parents[1] / "saved/version-3-arrays.npz")
    np.testing.assert_allclose(fit.generators[0], [np.exp(0.5j)])
    np.testing.assert_array_equal(fit.noise_covariance[0], np.diag([1.0, 2, 3, 4]))
