"""Test problems from array processing: uniform linear arrays under correlated noise."""

import numpy as np

import polyad

VANDERMONDE_MODE_0 = {0: "vandermonde"}
ANGLES = np.array([-1.0, 0.4, 1.1])


def draw_complex_normal(rng, *shape):
    """Return circular complex Gaussian entries of unit variance."""
    return (rng.standard_normal(shape) + 1j * rng.standard_normal(shape)) / 2**0.5


def build_steering_matrix(size, angles=ANGLES):
    """Return the Vandermonde matrix exp(1j * i * angles[r]), of shape (size, len(angles))."""
    return np.exp(1j * np.outer(np.arange(size), angles))


def make_source_model(*other_sizes, size=7):
    """Return a rank-3 model with `size` sensors in mode 0 and Gaussian factors in the others."""
    rng = np.random.default_rng(0)
    other_factors = [draw_complex_normal(rng, other_size, 3) for other_size in other_sizes]
    return polyad.CPModel(None, [build_steering_matrix(size), *other_factors])


def build_noise_covariance(size, jammer_power=30):
    """Return the covariance of `size` sensors of unequal variance with a jammer at 0.7 rad."""
    direction = build_steering_matrix(size, [0.7])
    return np.diag(np.linspace(0.5, 2, size)) + jammer_power * direction @ direction.conj().T


def draw_measurements(true_model, covariance, seed=1):
    """Return the model's tensor plus complex Gaussian noise with `covariance` in mode 0."""
    noise = draw_complex_normal(np.random.default_rng(seed), *true_model.shape)
    return true_model.to_tensor() + np.tensordot(np.linalg.cholesky(covariance), noise, 1)


def get_sorted_angles(fit):
    """Return the angles of the generators of mode 0, in increasing order."""
    return np.sort(np.angle(fit.generators[0]))


def build_three_way_tensor(factors):
    """Return the CP tensor of three factors with unit weights."""
    return np.einsum("ir,jr,kr->ijk", *factors)
