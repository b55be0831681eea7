"""Accuracy, normal form, status and starts of unconstrained `cp` fits."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorly
import threadpoolctl

import polyad
from tests.support import reference
from tests.support.generators import draw_normal, make_noisy_cp

SOLVERS = ["auto", "als", "gauss-newton"]
FIELDS = ["real", "complex"]
ignore_fit_warnings = pytest.mark.filterwarnings(
    "ignore::polyad.DegeneracyWarning", "ignore::polyad.ConvergenceWarning"
)


def compute_true_error(X, fit):
    """Return the relative error of `fit`, recomputed from its dense tensor."""
    return reference.compute_relative_error(X, reference.build_cp_tensor(*fit))


def build_border_rank_tensor(index_sum, size):
    """Return the cubic tensor of side `size` that is 1 where i + j + k == index_sum, else 0."""
    return (np.indices((size,) * 3).sum(axis=0) == index_sum).astype(float)


def build_entry_and_identity_block(size):
    """Return a tensor whose best rank-one term is orthogonal to its leading singular vector."""
    X = np.zeros((size,) * 3)
    X[0, 0, 0] = 1.2
    X[1, 1:, 1:] = np.eye(size - 1)
    return X


@pytest.mark.parametrize("field", FIELDS)
@pytest.mark.parametrize(
    ("shape", "rank", "congruence"),
    [
        ((12, 9), 4, None),
        ((10, 11, 12), 4, None),
        ((30, 30, 30), 5, 0.95),
        ((5, 5, 5), 6, None),
        ((3, 20, 20), 8, None),
        ((6, 7, 6, 7), 9, None),
        ((4, 5, 4, 5, 4), 3, None),
        ((90, 80, 70), 6, 0.5),
        ((5000, 8, 7), 4, None),
    ],
)
def test_cp_fits_exact_data_to_rounding_error(shape, rank, congruence, field):
    X, _ = make_noisy_cp(shape, rank, None, field=field, congruence=congruence)
    fit = polyad.cp(X, rank)
    assert fit.converged
    assert compute_true_error(X, fit) < 1e-12
    assert fit.relative_error == pytest.approx(compute_true_error(X, fit), abs=1e-15)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("init", ["auto", "svd", "random"])
def test_cp_fits_exact_data_with_every_solver_and_init(solver, init):
    X, _ = make_noisy_cp((9, 10, 11), 3, None, field="complex")
    assert compute_true_error(X, polyad.cp(X, 3, solver=solver, init=init)) < 1e-12


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("field", FIELDS)
def test_cp_returns_normal_form_with_optimal_weights(solver, field):
    X, _ = make_noisy_cp((8, 9, 10, 3), 3, 15, field=field)
    weights, factors = fit = polyad.cp(X, 3, solver=solver)
    assert weights.dtype == np.float64
    assert weights[0] >= weights[1] >= weights[2] > 0
    for factor in factors:
        np.testing.assert_allclose(np.linalg.norm(factor, axis=0), 1)
    gram = np.prod([factor.conj().T @ factor for factor in factors], axis=0)
    rhs = np.sum(factors[0].conj() * reference.compute_mttkrp(X, factors, 0), axis=0)
    np.testing.assert_allclose(gram @ weights, rhs, rtol=1e-10)
    assert fit.squared_error == pytest.approx((compute_true_error(X, fit) * np.linalg.norm(X)) ** 2)
    assert fit.history[-1] == fit.relative_error
    assert (np.diff(fit.history) <= 1e-12).all()


@pytest.mark.parametrize("field", FIELDS)
def test_cp_signs_are_independent_of_solver_and_init(field):
    X, _ = make_noisy_cp((8, 9, 10), 3, 30, field=field)
    default_fit = polyad.cp(X, 3, tol=1e-12)
    for solver in SOLVERS:
        other_fit = polyad.cp(X, 3, solver=solver, init="random", rng=5, tol=1e-12)
        for default_factor, other_factor in zip(
            default_fit.factors, other_fit.factors, strict=True
        ):
            np.testing.assert_allclose(default_factor, other_factor, atol=1e-5)


@pytest.mark.parametrize("snr", [60, 120, 200])
def test_cp_reports_accurate_error_at_high_snr(snr):
    X, _ = make_noisy_cp((20, 21, 22), 3, snr)
    fit = polyad.cp(X, 3)
    assert fit.relative_error == pytest.approx(compute_true_error(X, fit), rel=1e-5, abs=0)
    assert fit.relative_error < 10 ** (-snr / 20)


@ignore_fit_warnings
@pytest.mark.parametrize("shape", [(30, 30, 30), (70, 80, 90)])
@pytest.mark.parametrize(
    ("snr", "weights"), [(0, None), (80, np.geomspace(1, 1e-3, 5)), (0, np.geomspace(1, 1e-3, 5))]
)
def test_converged_cp_fit_is_stationary_on_uncompressed_data(shape, snr, weights):
    fits = []
    for seed in range(3):
        X, _ = make_noisy_cp(shape, 5, snr, seed, weights)
        fits.append((X, polyad.cp(X, 5)))
    assert any(fit.converged for _, fit in fits)
    for X, fit in fits:
        if fit.converged:
            assert reference.run_textbook_als(X, *fit, n_sweeps=10) > fit.squared_error * (1 - 2e-6)


@ignore_fit_warnings
@pytest.mark.parametrize(
    ("shape", "rank", "snr", "options"),
    [
        ((4, 4, 4), 5, 40, {"field": "complex"}),
        ((30, 30, 30), 5, 40, {"congruence": 0.95}),
        ((20, 20, 20, 20), 8, 10, {}),
    ],
)
def test_cp_defaults_reach_optimum_in_95_of_100_problems(shape, rank, snr, options):
    success_count = 0
    for seed in range(100):
        X, true_model = make_noisy_cp(shape, rank, snr, seed, **options)
        reference_fit = polyad.cp(X, rank, init=true_model, solver="gauss-newton")
        success_count += polyad.cp(X, rank).squared_error <= 1.01 * reference_fit.squared_error
    assert success_count >= 95


@pytest.mark.parametrize("field", FIELDS)
@pytest.mark.parametrize("shape", [(30, 20), (20, 1, 300)])
def test_cp_of_matrix_equals_truncated_svd(shape, field):
    X = draw_normal(0, shape, field)
    singular_values = np.linalg.svd(X.squeeze(), compute_uv=False)
    fit = polyad.cp(X, 4)
    np.testing.assert_allclose(fit.weights, singular_values[:4])
    assert fit.squared_error == pytest.approx((singular_values[4:] ** 2).sum())


@pytest.mark.parametrize("solver", ["auto", "gauss-newton"])
@pytest.mark.parametrize(
    ("X", "rank"),
    [(build_border_rank_tensor(1, 2), 2), (build_border_rank_tensor(2, 3).astype(complex), 3)],
)
def test_cp_reports_diverging_components(X, rank, solver):
    with pytest.warns(polyad.DegeneracyWarning, match="Components 0(, 1)? and"):
        fit = polyad.cp(X, rank, solver=solver)
    assert (fit.status, fit.converged) == ("degenerate", False)
    assert fit.degenerate_components == (tuple(range(rank)),)
    assert fit.n_iter < 500
    assert fit.relative_error == pytest.approx(compute_true_error(X, fit), rel=1e-5)


def test_cp_excludes_bounded_component_from_degenerate_group():
    X = np.zeros((3, 3, 3))
    X[:2, :2, :2] = build_border_rank_tensor(1, 2)
    X[2, 2, 2] = 1
    with pytest.warns(polyad.DegeneracyWarning):
        fit = polyad.cp(X, 3)
    assert fit.degenerate_components == ((0, 1),)


@pytest.mark.parametrize("weights", [[1, 1, 1], [1, -1, 0.5]])
def test_cp_converges_on_collinear_true_components(weights):
    X, _ = make_noisy_cp((20, 20, 20), 3, 80, weights=weights, congruence=0.98)
    fit = polyad.cp(X, 3)
    assert fit.converged
    assert fit.relative_error < 1e-4


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("max_iter", [1, 2, 30])
def test_cp_runs_to_max_iter_with_zero_tol(solver, max_iter):
    X, _ = make_noisy_cp((8, 9, 10), 3, 20)
    with pytest.warns(polyad.ConvergenceWarning, match="max_iter"):
        fit = polyad.cp(X, 3, solver=solver, tol=0, max_iter=max_iter)
    assert (fit.status, fit.n_iter) == ("max_iter", max_iter)
    assert fit.relative_error == pytest.approx(compute_true_error(X, fit))


@ignore_fit_warnings
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("n_init", [1, 3, 7])
def test_cp_runs_n_init_starts(solver, n_init):
    assert polyad.cp(draw_normal(0, (5, 6, 7)), 2, solver=solver, n_init=n_init).n_starts == n_init


@pytest.mark.parametrize("solver", SOLVERS)
def test_cp_converges_to_local_minimum_nearest_init(solver):
    X = np.zeros((2, 2, 2))
    X[0, 0, 0] = 2
    X[1, 1, 1] = 1
    fit = polyad.cp(X, 1, solver=solver, init=(None, [[[0.1], [1]]] * 3))
    assert fit.weights == pytest.approx([1])
    assert polyad.cp(X, 1, solver=solver).weights == pytest.approx([2])


@ignore_fit_warnings
def test_cp_is_reproducible_across_threads():
    X = draw_normal(0, (70, 70, 70)) + 3 * make_noisy_cp((70, 70, 70), 2, None)[0]
    threads_before = threadpoolctl.threadpool_info()
    expected = polyad.cp(X, 3)
    with ThreadPoolExecutor(3) as pool:
        for fit in pool.map(lambda _: polyad.cp(X, 3), range(9)):
            np.testing.assert_allclose(fit.factors[1], expected.factors[1], atol=1e-5)
    assert threadpoolctl.threadpool_info() == threads_before


def test_cp_fit_unpacks_as_weights_and_factors():
    X, _ = make_noisy_cp((5, 6, 7), 2, 30)
    reported_errors = []
    fit = polyad.cp(X, 2, progress=reported_errors.append)
    assert reported_errors[-1] == pytest.approx(fit.relative_error)
    for model in (fit, fit.to_tensorly(), (fit[0], fit[1])):
        np.testing.assert_allclose(tensorly.cp_to_tensor(model), fit.model.to_tensor())
    weights, factors = fit
    factors[1] *= weights
    np.testing.assert_allclose(fit.scores(mode=1), factors[1])
    assert "rank 2 to a 5×6×7" in repr(fit)


@pytest.mark.parametrize(
    ("name", "rank", "best_known_error", "status"),
    [
        ("amino", 3, 0.00062743, "converged"),
        ("covid_serology", 3, 0.222262, "degenerate"),
        ("att_faces", 8, 0.044760, "degenerate"),
        ("indian_pines", 10, 0.005888, "degenerate"),
    ],
)
@ignore_fit_warnings
def test_cp_reaches_best_known_error_on_real_data(
    load_dataset, name, rank, best_known_error, status
):
    X = load_dataset(name)
    fit = polyad.cp(X, rank, ridge=0)
    assert compute_true_error(X, fit) ** 2 <= 1.002 * best_known_error
    assert fit.status == status
    assert fit.n_iter < 200


@ignore_fit_warnings
@pytest.mark.parametrize("solver", SOLVERS)
def test_cp_single_start_succeeds_on_defective_pencil(solver):
    assert (
        polyad.cp(build_border_rank_tensor(1, 2), 2, solver=solver, n_init=1).relative_error < 0.1
    )


@pytest.mark.parametrize("decompose", [polyad.cp, polyad.tucker])
@pytest.mark.parametrize(
    ("X", "rank", "explained_squared_norm"),
    [
        (build_border_rank_tensor(1, 2), 1, 4 / 3),
        (np.indices((2, 2, 2)).sum(axis=0) % 2, 1, 2),
        (np.indices((4, 4, 4)).sum(axis=0) % 4 == 0, 2, 8),
        (build_entry_and_identity_block(4), 1, 1.44),
    ],
)
def test_fit_reaches_optimum_when_singular_vectors_are_poor_start(
    decompose, X, rank, explained_squared_norm
):
    fit = decompose(X, rank)
    assert fit.norm**2 - fit.squared_error == pytest.approx(explained_squared_norm, rel=1e-4)


def test_rank_one_cp_weight_is_at_least_largest_entry():
    rng = np.random.default_rng(0)
    sparse_tensors = [
        (rng.random((6, 6, 6)) < 0.04) * rng.integers(1, 5, (6, 6, 6)) for _ in range(60)
    ]
    for X in [*sparse_tensors, build_entry_and_identity_block(71)]:
        assert polyad.cp(X, 1).weights[0] >= X.max() * (1 - 1e-6)


@pytest.mark.parametrize("shape", [(3,) * 5, (4, 4, 4), (30, 30, 30)])
@pytest.mark.parametrize("seed", range(8))
def test_cp_fits_exact_data_with_weight_ratio_of_1000(shape, seed):
    X, _ = make_noisy_cp(shape, 5, None, seed, weights=np.geomspace(1, 1e-3, 5))
    assert compute_true_error(X, polyad.cp(X, 5)) < 1e-12


def test_cp_separates_identical_components_in_init():
    X, _ = make_noisy_cp((10, 10, 10), 3, None)
    assert compute_true_error(X, polyad.cp(X, 3, init=(None, [np.ones((10, 3))] * 3))) < 1e-12


def test_cp_with_max_coherence_converges_on_large_noise_tensor():
    X = np.random.default_rng(2).standard_normal((50, 50, 50))
    fit = polyad.cp(X, 4, max_coherence="auto")
    assert fit.converged
    assert polyad.certify(fit).component_coherence <= 0.33
    assert fit.relative_error == pytest.approx(compute_true_error(X, fit))


def test_cp_with_zero_coherence_is_no_worse_than_orthogonal_mode():
    rng = np.random.default_rng(5)
    X = polyad.add_noise(
        reference.build_cp_tensor(np.ones(6), list(rng.random((4, 12, 6)))), 26, rng=1
    )
    fit = polyad.cp(X, 6, max_coherence=0)
    assert polyad.certify(fit).component_coherence < 1e-14
    assert fit.squared_error <= polyad.cp(X, 6, constraints={0: "orthogonal"}).squared_error
