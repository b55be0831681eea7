"""The Fisher information, its inverse and their users, against the explicit Jacobian."""

from functools import reduce

import numpy as np
import pytest
import scipy.linalg

import polyad
from polyad.accuracy.factor_variances import compute_column_variances, compute_entry_variances
from polyad.accuracy.fisher_information import (
    FisherInformation,
    compute_constrained_covariance_root,
    invert_information,
)
from polyad.calibration.covariance import compute_score_covariances
from polyad.solvers.cp import Terms

DTYPES = [float, complex]


def draw_gaussian(rng, shape, dtype):
    values = rng.standard_normal(shape)
    return values + 1j * rng.standard_normal(shape) if dtype is complex else values


def draw_factors_t(shape, rank, dtype=float):
    rng = np.random.default_rng(0)
    factors_t = [draw_gaussian(rng, (rank, size), dtype) for size in shape]
    return [f / np.linalg.norm(f, axis=1, keepdims=True) for f in factors_t]


def draw_entry_weights(shape, kind):
    rng = np.random.default_rng(1)
    if kind == "complete":
        return np.ones((1,) * len(shape))
    if kind == "broadcast":
        return rng.uniform(0.2, 3, (1, *shape[1:]))
    return rng.uniform(0.2, 3, shape) * (rng.random(shape) > 0.2)


def compute_explicit_information(factors_t, entry_weights):
    """Return KᴴWK, from a Jacobian K with a column for each factor entry."""
    columns = []
    for mode, factor_t in enumerate(factors_t):
        for component, index in np.ndindex(factor_t.shape):
            vectors = [f[component] for f in factors_t]
            vectors[mode] = np.eye(factor_t.shape[1])[index]
            columns.append(reduce(np.multiply.outer, vectors).ravel())
    jacobian = np.transpose(columns)
    weights = np.broadcast_to(entry_weights, [f.shape[1] for f in factors_t]).reshape(-1, 1)
    return jacobian.conj().T @ (weights * jacobian)


def compute_explicit_variances(factors_t, entry_weights):
    """Return the diagonal of (KᴴWK)⁺, projected off each column, as an (R, Iₙ) array per mode."""
    information = compute_explicit_information(factors_t, entry_weights)
    projector = scipy.linalg.block_diag(
        *(np.eye(len(a)) - np.outer(a, a.conj()) for factor_t in factors_t for a in factor_t)
    )
    variances = (projector @ np.linalg.pinv(information, 1e-12) @ projector).diagonal().real
    by_mode = np.split(variances, np.cumsum([f.size for f in factors_t])[:-1])
    return [values.reshape(len(factors_t[0]), -1) for values in by_mode]


def build_hermitian_matrix(eigenvalues, dtype=float):
    """Return a matrix with these eigenvalues, and its random eigenvectors."""
    shape = (len(eigenvalues), len(eigenvalues))
    eigenvectors = np.linalg.qr(draw_gaussian(np.random.default_rng(2), shape, dtype))[0]
    return eigenvectors * eigenvalues @ eigenvectors.conj().T, eigenvectors


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", ["complete", "broadcast", "missing"])
@pytest.mark.parametrize("shape", [(5, 4), (4, 5, 3), (3, 1, 4, 2)])
def test_information_matches_explicit_jacobian(shape, kind, dtype):
    factors_t, entry_weights = draw_factors_t(shape, 3, dtype), draw_entry_weights(shape, kind)
    np.testing.assert_allclose(
        FisherInformation(factors_t, entry_weights).to_matrix(),
        compute_explicit_information(factors_t, entry_weights),
        atol=1e-13,
    )


def test_scale_mode_removes_scaling_indeterminacy():
    information = FisherInformation(draw_factors_t((4, 5, 3), 2))
    assert invert_information(information.to_matrix()).null_space.shape[1] == (3 - 1) * 2
    assert invert_information(information.to_matrix(scale_mode=1)).null_space.size == 0


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mode", [0, 1, 2])
def test_eliminate_mode_matches_block_of_full_inverse(mode, dtype):
    shape, rank = (4, 5, 6), 2
    factors_t = draw_factors_t(shape, rank, dtype)
    information = FisherInformation(factors_t, draw_entry_weights(shape, "missing"))
    is_remaining = np.repeat(range(3), rank * np.array(shape)) != mode
    covariance = np.linalg.inv(information.to_matrix(scale_mode=mode))
    np.testing.assert_allclose(
        np.linalg.inv(information.eliminate_mode(mode, ridge=1e-14).information),
        covariance[np.ix_(is_remaining, is_remaining)],
        atol=1e-9,
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("ridge", [0, 0.1])
@pytest.mark.parametrize("eigenvalues", [[1, 2, 3, 4], [0, 0, 3, 4]])
@pytest.mark.parametrize("indices", [None, np.array([3, 1])])
def test_invert_information_matches_pseudoinverse(indices, eigenvalues, ridge, dtype):
    matrix, _ = build_hermitian_matrix(eigenvalues, dtype)
    original = matrix.copy()
    root, null_space = invert_information(matrix, ridge=ridge, indices=indices)
    expected = np.linalg.pinv(matrix + ridge * np.eye(4), 1e-12)
    if indices is not None:
        expected = expected[np.ix_(indices, indices)]
    np.testing.assert_allclose(root @ root.conj().T, expected, atol=1e-12)
    assert null_space.shape == (len(expected), 0 if ridge else eigenvalues.count(0))
    np.testing.assert_array_equal(matrix, original)


def test_invert_information_resolves_eigenvalue_above_rounding_error():
    matrix, eigenvectors = build_hermitian_matrix([0, 1e-13, 1, 1])
    root, null_space = invert_information(matrix)
    assert np.sum(root**2) == pytest.approx(1e13, rel=0.02)
    assert abs(eigenvectors[:, 0] @ null_space) == pytest.approx([1], abs=1e-3)


def test_invert_information_treats_negative_eigenvalue_as_rounding_error():
    matrix, eigenvectors = build_hermitian_matrix([-1e-9, 2e-9, 1e-3, 1])
    root = invert_information(matrix, ridge=1e-11).root
    assert np.sum((eigenvectors.T @ root) ** 2, axis=1) == pytest.approx([1e11, 1e11, 1e3, 1], 1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
def test_constrained_covariance_matches_inverse_on_subspace(dtype):
    factors_t = draw_factors_t((4, 5, 3), 2, dtype)
    information = FisherInformation(factors_t).to_matrix(scale_mode=0)
    subspace = draw_gaussian(np.random.default_rng(3), (8, 3), dtype)
    tangents = np.hstack([subspace, 1j * subspace]) if dtype is complex else subspace
    root = compute_constrained_covariance_root(
        information, dict(enumerate(factors_t)), {0: tangents.reshape(2, 4, -1)}, ridge=1e-14
    )
    basis = scipy.linalg.block_diag(subspace, np.eye(16))
    expected = basis @ np.linalg.inv(basis.conj().T @ information @ basis) @ basis.conj().T
    np.testing.assert_allclose(root @ root.conj().T, expected, atol=1e-9)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", ["complete", "broadcast", "missing"])
def test_entry_variances_match_explicit_jacobian(kind, dtype):
    shape = (5, 7, 4)
    factors_t, entry_weights = draw_factors_t(shape, 2, dtype), draw_entry_weights(shape, kind)
    actual = compute_entry_variances(Terms(np.ones(2), factors_t), entry_weights, {}, {})
    expected = compute_explicit_variances(factors_t, entry_weights)
    np.testing.assert_allclose(np.hstack(actual), np.hstack(expected), rtol=1e-7)


@pytest.mark.parametrize("dtype", DTYPES)
def test_compressed_bounds_match_explicit_jacobian(dtype):
    factors_t, weights = draw_factors_t((9, 2, 6), 3, dtype), np.array([5.0, 2.0, 1.0])
    expected = [v.sum(axis=1) / weights**2 for v in compute_explicit_variances(factors_t, 1)]
    model = weights, [factor_t.T for factor_t in factors_t]
    np.testing.assert_allclose(polyad.cramer_rao_bound(model, 1), expected, rtol=1e-9)
    np.testing.assert_allclose(
        compute_column_variances(Terms(weights, factors_t), {}, {}), expected, 1e-6
    )


def test_bound_is_infinite_only_for_components_in_null_space():
    factors = [factor_t.T for factor_t in draw_factors_t((6, 5, 4), 3)]
    factors[2][:, 2] = factors[2][:, 1]
    bounds = polyad.cramer_rao_bound((None, factors), 1)
    assert np.isfinite(bounds[:, 0]).all()
    assert np.isinf(bounds[:, 1:]).all()


@pytest.mark.parametrize("component", [0, 1])
@pytest.mark.parametrize("shape", [(5, 7, 4), (5, 4, 3)])
def test_score_covariance_matches_explicit_jacobian(component, shape):
    factors_t, entry_weights = draw_factors_t(shape, 2), draw_entry_weights(shape, "missing")
    factored = compute_score_covariances(factors_t, entry_weights, [0, 1])[component]
    covariance = np.diag(factored.diagonal) + factored.root @ factored.root.T
    # The column's scale is unidentifiable, so compare the other directions.
    basis = scipy.linalg.null_space(factors_t[0][[component]])
    indices = slice(5 * component, 5 * (component + 1))
    expected = np.linalg.pinv(compute_explicit_information(factors_t, entry_weights), 1e-12)
    np.testing.assert_allclose(
        basis.T @ covariance @ basis, basis.T @ expected[indices, indices] @ basis, atol=1e-5
    )
