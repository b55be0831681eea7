"""CP fits with Vandermonde factors, against maximum likelihood and exact data."""

import subprocess
import sys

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
    build_three_way_tensor,
    draw_complex_normal,
    draw_measurements,
    get_sorted_angles,
    make_source_model,
)


@pytest.mark.parametrize("is_correlated", [False, True])
@pytest.mark.parametrize("missing_pattern", ["none", "sensor", "snapshots", "entries"])
def test_cp_maximizes_likelihood(missing_pattern, is_correlated):
    true_model = make_source_model(3, 6)
    covariance = 0.05 * (build_noise_covariance(7) if is_correlated else np.eye(7))
    X = draw_measurements(true_model, covariance)
    is_observed = np.arange(7) != (2 if missing_pattern == "sensor" else -1)
    X[~is_observed] = np.nan
    if missing_pattern != "none":
        X[0 if missing_pattern == "entries" else slice(None), [0, 1], [2, 4]] = np.nan
    options = {
        "constraints": VANDERMONDE_MODE_0,
        "noise_covariance": {0: covariance} if is_correlated else None,
    }
    if missing_pattern == "entries" and is_correlated:
        with pytest.raises(InputError, match="same missing entries"):
            polyad.cp(X, 3, **options)
        return
    fit = polyad.cp(X, 3, **options)
    whitener = np.linalg.inv(
        np.linalg.cholesky(
            (covariance if is_correlated else np.eye(7))[is_observed][:, is_observed]
        )
    )

    def compute_residuals(parameters):
        other_factors = np.split(
            np.ascontiguousarray(parameters[3:]).view(complex).reshape(-1, 3), [3]
        )
        errors = np.where(
            np.isnan(X),
            0,
            X - build_three_way_tensor([build_steering_matrix(7, parameters[:3]), *other_factors]),
        )[is_observed]
        return np.tensordot(whitener, errors, 1).ravel().view(float)

    start = np.append(ANGLES, np.vstack(true_model.factors[1:]).view(float))
    optimum = scipy.optimize.least_squares(compute_residuals, start)
    assert fit.converged
    assert fit.squared_error == pytest.approx(2 * optimum.cost, rel=1e-5)
    np.testing.assert_allclose(get_sorted_angles(fit), optimum.x[:3], atol=1e-3)
    expected = (
        fit.generators[0] ** np.arange(7)[:, None] * is_observed[:, None] / is_observed.sum() ** 0.5
    )
    np.testing.assert_allclose(fit.factors[0], expected, atol=1e-12)
    assert fit.residuals(X, 2).sum() == pytest.approx(fit.squared_error, rel=1e-5)


@pytest.mark.parametrize("scale", [1e-150, 1, 1e150])
def test_cp_recovers_more_sources_than_any_mode_size(scale):
    angles = np.random.default_rng(0).uniform(-3, 3, (3, 5))
    X = scale * build_three_way_tensor(
        [build_steering_matrix(4, mode_angles) for mode_angles in angles]
    )
    fit = polyad.cp(X, 5, constraints="vandermonde")
    np.testing.assert_allclose(fit.to_tensor() / scale, X / scale, atol=1e-9)
    np.testing.assert_allclose(get_sorted_angles(fit), np.sort(angles[0]), atol=1e-9)


def test_cp_keeps_vandermonde_constraint_at_full_rank():
    X = draw_complex_normal(np.random.default_rng(0), 3, 20)
    fit = polyad.cp(X, 3, constraints=VANDERMONDE_MODE_0)
    np.testing.assert_allclose(
        fit.factors[0], build_steering_matrix(3, np.angle(fit.generators[0])) / 3**0.5
    )
    np.testing.assert_allclose(fit.to_tensor(), X, atol=1e-6)


def test_cp_rejects_unevenly_spaced_vandermonde_mode(tmp_path):
    X = polyad.add_noise(make_source_model(6, 20).to_tensor(), 30, rng=0)
    uneven_data = xr.DataArray(X, {"sensor": np.arange(7)}, ["sensor", "a", "b"]).drop_sel(sensor=3)
    with pytest.raises(InputError, match="not evenly spaced"):
        polyad.cp(uneven_data, len(ANGLES), constraints={0: "vandermonde"})
    np.save(tmp_path / "x.npy", X)
    for option in (["--exclude", "3"], ["--center-across", "0"]):
        arguments = [
            "cp",
            tmp_path / "x.npy",
            "--rank",
            "2",
            "--constraint",
            "0=vandermonde",
            *option,
        ]
        process = subprocess.run(
            [sys.executable, "-m", "polyad", *arguments], capture_output=True, check=False
        )
        assert b"set its values to NaN" in b" ".join(process.stderr.split())


def test_certify_leaves_uniqueness_of_vandermonde_matrix_undecided():
    X = polyad.add_noise(make_source_model(40).to_tensor(), 40, rng=0)
    assert polyad.certify(polyad.cp(X, len(ANGLES), constraints={0: "vandermonde"})).unique is None


def test_bootstrap_preserves_phase_of_vandermonde_columns():
    X = polyad.add_noise(make_source_model(5, 40).to_tensor(), 20, rng=0)
    fit = polyad.cp(X, len(ANGLES), constraints={0: "vandermonde"})
    error_bars = polyad.bootstrap(fit, X, mode=2, n_resamples=30)
    expected = np.arange(7)[:, None] * error_bars.angles[0].standard_errors / 7**0.5
    np.testing.assert_allclose(error_bars.standard_errors[0], expected, 0.01, 1e-7)
    assert error_bars.tables()["angles_0"].shape == (len(ANGLES), 4)
