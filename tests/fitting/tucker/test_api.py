"""Accuracy, orthonormality, rank selection and status of `tucker` fits."""

import numpy as np
import pytest
import tensorly

import polyad
from tests.support import reference
from tests.support.generators import draw_normal, make_noisy_cp

SOLVERS = ["hooi", "sthosvd", "hosvd"]


def compute_true_error(X, fit):
    """Return the relative error of `fit`, recomputed from its dense tensor."""
    return reference.compute_relative_error(X, reference.build_tucker_tensor(*fit))


def build_hilbert_tensor(shape):
    """Return 1 / (1 + sum of indices), whose singular values decay geometrically in every mode."""
    return 1 / (1 + np.indices(shape).sum(axis=0))


@pytest.mark.parametrize("field", ["real", "complex"])
@pytest.mark.parametrize("solver", ["sthosvd", "hosvd"])
@pytest.mark.parametrize(
    ("shape", "ranks"), [((9, 7), (3, 3)), ((8, 9, 10), (3, 4, 5)), ((4, 90, 3, 5), (2, 6, 3, 2))]
)
def test_hosvd_and_sthosvd_match_definitions(shape, ranks, solver, field):
    X = draw_normal(0, shape, field)
    fit = polyad.tucker(X, ranks, solver=solver)
    expected = reference.build_tucker_tensor(
        *reference.compute_hosvd(X, ranks, solver == "sthosvd")
    )
    np.testing.assert_allclose(fit.to_tensor(), expected, atol=1e-10)
    assert fit.relative_error == pytest.approx(compute_true_error(X, fit))


@pytest.mark.parametrize("field", ["real", "complex"])
@pytest.mark.parametrize(
    ("shape", "ranks"),
    [((12, 13, 14), (3, 4, 5)), ((90, 80, 70), (9, 8, 7)), ((7, 8, 7, 8), (3, 8, 2, 4))],
)
def test_hooi_converges_to_stationary_point(shape, ranks, field):
    X, _ = make_noisy_cp(shape, 12, 10, field=field)
    core, factors = fit = polyad.tucker(X, ranks, tol=1e-12)
    assert fit.converged
    assert fit.relative_error == pytest.approx(compute_true_error(X, fit))
    assert fit.relative_error < polyad.tucker(X, ranks, solver="sthosvd").relative_error
    for mode, factor in enumerate(factors):
        np.testing.assert_allclose(factor.conj().T @ factor, np.eye(ranks[mode]), atol=1e-12)
        projections = [
            np.eye(len(basis)) if n == mode else basis.conj().T for n, basis in enumerate(factors)
        ]
        unfolding = reference.unfold(reference.build_tucker_tensor(X, projections), mode)
        singular_values = np.linalg.svd(unfolding, compute_uv=False)[: ranks[mode]]
        np.testing.assert_allclose(
            np.linalg.norm(reference.unfold(core, mode), axis=1), singular_values, 1e-5
        )


@pytest.mark.parametrize("solver", SOLVERS)
def test_tucker_leaves_mode_untruncated_for_rank_none(solver):
    X = draw_normal(0, (6, 7, 8))
    fit = polyad.tucker(X, (2, None, 3), solver=solver)
    assert fit.ranks == (2, 7, 3)
    np.testing.assert_array_equal(fit.factors[1], np.eye(7))
    assert fit.relative_error == pytest.approx(compute_true_error(X, fit))
    np.testing.assert_allclose(tensorly.tucker_to_tensor(fit), fit.to_tensor())
    np.testing.assert_allclose(fit.to_tensorly().to_tensor(), fit.to_tensor())


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("ranks", [(1, 1, 9), (3, 2, 30), (1, 2, 1)])
def test_tucker_factors_are_orthonormal_when_rank_exceeds_product_of_others(ranks, solver):
    X = draw_normal(0, (3, 2, 30))
    fit = polyad.tucker(X, ranks, solver=solver)
    assert fit.relative_error == pytest.approx(compute_true_error(X, fit), abs=1e-14)
    for factor, rank in zip(fit.factors, ranks, strict=True):
        np.testing.assert_allclose(factor.T @ factor, np.eye(rank), atol=1e-12)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("max_error", [0.5, 1e-2, 1e-4, 1e-6, 1e-8, 1e-10])
@pytest.mark.parametrize("shape", [(40, 30, 35), (3000, 12, 11), (700, 650)])
def test_tucker_meets_max_relative_error_with_near_minimal_ranks(shape, max_error, solver):
    X = build_hilbert_tensor(shape)
    fit = polyad.tucker(X, max_relative_error=max_error, solver=solver)
    assert compute_true_error(X, fit) <= max_error
    assert fit.relative_error == pytest.approx(compute_true_error(X, fit), rel=1e-4, abs=0)
    for mode, rank in enumerate(fit.ranks):
        eigenvalues = np.linalg.svd(reference.unfold(X, mode), compute_uv=False) ** 2
        assert eigenvalues[max(rank - 2, 0) :].sum() > max_error**2 * eigenvalues.sum() / X.ndim


@pytest.mark.parametrize("max_error", [1e-2, 1e-5, 1e-7, 1e-10, 0])
def test_tucker_meets_max_relative_error_in_single_precision(max_error):
    X = build_hilbert_tensor((20, 21, 22)).astype(np.float32)
    fit = polyad.tucker(X, max_relative_error=max_error)
    assert fit.core.dtype == np.float32
    assert compute_true_error(X, fit) <= max_error


def test_hooi_warns_at_max_iter():
    with pytest.warns(polyad.ConvergenceWarning):
        fit = polyad.tucker(draw_normal(0, (10, 10, 10)), 3, max_iter=2)
    assert (fit.status, fit.n_iter) == ("max_iter", 2)


def test_sthosvd_matches_published_error_on_faces(load_dataset):
    fit = polyad.tucker(load_dataset("att_faces_112x92"), (20, 20, 40), solver="sthosvd")
    assert fit.squared_error == pytest.approx(1.456748e9, rel=1e-6)


def test_tucker_rejects_duplicate_mode_in_ranks():
    with pytest.raises(polyad.InputError, match="ranks names mode 0 twice"):
        polyad.tucker(np.ones((4, 4, 4)), {0: 2, -3: 3})
