"""`certify` proves optimal CP fits globally optimal, and proves no others."""

import tracemalloc
from itertools import combinations

import dask.array as da
import numpy as np
import pytest
from scipy.sparse import coo_array

import polyad
from benchmarks.suites.bound_validity import check_random_problem
from polyad.bounds import flattenings
from polyad.bounds.existence import compute_closedness_radius
from polyad.solvers.cp import Terms
from tests.support.generators import draw_normal, make_noisy_cp, make_unimodal_cp
from tests.support.reference import build_cp_tensor

pytestmark = pytest.mark.filterwarnings(
    "ignore::polyad.DegeneracyWarning", "ignore::polyad.ConvergenceWarning"
)


def build_koszul_flattening(tensor):
    """Return the Koszul flattening of a three-way tensor, built block by block."""
    pairs = list(combinations(range(len(tensor)), 2))
    blocks = [
        [(a == p) * tensor[q] - (a == q) * tensor[p] for p, q in pairs] for a in range(len(tensor))
    ]
    return np.block(blocks) / np.sqrt(len(tensor) - 1)


@pytest.mark.parametrize("field", ["real", "complex"])
@pytest.mark.parametrize(
    ("shape", "rank", "snr"),
    [
        ((10, 10, 10), 5, 30),
        ((30, 30, 30), 5, 5),
        ((3, 20, 20), 5, 40),
        ((9, 1, 8, 7), 3, 25),
        ((9, 8, 7), 2, 10),
        ((3, 9, 9, 9), 4, 25),
        ((5, 5, 5, 5, 5), 3, 35),
    ],
)
def test_certify_proves_well_conditioned_fit_optimal(shape, rank, snr, field):
    X, true_model = make_noisy_cp(shape, rank, snr, field=field)
    fit = polyad.cp(X, rank)
    certificate = polyad.certify(fit, X)
    assert certificate.is_optimal is certificate.best_exists is True
    assert certificate.lower_bound <= polyad.cp(X, rank, init=true_model, tol=1e-14).squared_error
    assert polyad.cp_bounds(X, rank).lower < 0.999 * fit.squared_error
    text = " ".join(repr(certificate).split())
    assert "Proved: no other model of this rank fits better" in text
    assert "a best fit exists. That does not show that the rank is right" in text


@pytest.mark.parametrize("field", ["real", "complex"])
@pytest.mark.parametrize("size", [3, 4])
def test_koszul_bound_matches_definition(size, field):
    factors_t = [np.linalg.qr(draw_normal(n, (4, 4), field))[0] + 0.2 for n in range(3)]
    terms = Terms(np.full(4, 100.0), Terms.of([factors_t[0][:, :size], *factors_t[1:]]).factors_t)
    model = build_cp_tensor(terms.weights, [factor_t.T for factor_t in terms.factors_t])
    residual = draw_normal(5, (size, 4, 4), field)
    assert np.linalg.matrix_rank(build_koszul_flattening(model)) == 4 * (size - 1)
    left, right = flattenings._compute_koszul_preimage(terms.factors_t, residual)
    columns = np.sqrt(2) * right[:, *np.triu_indices(size, 1)].reshape(4, -1)
    basis = np.eye(model.size).reshape(-1, *model.shape)
    flattening_matrix = np.array(
        [build_koszul_flattening(unit_tensor).ravel() for unit_tensor in basis]
    ).T
    preimage = left @ columns
    preimage = preimage + build_koszul_flattening(
        0.7 * model + residual - (flattening_matrix.T @ preimage.ravel()).reshape(model.shape)
    )
    expected = (np.linalg.svd(preimage, compute_uv=False)[: 4 * (size - 1)] ** 2).sum() / 0.7
    actual = flattenings._bound_koszul_split(terms, residual, 0.7)
    assert expected <= actual == pytest.approx(expected, rel=1e-11)


@pytest.mark.parametrize("tighten", [False, True])
@pytest.mark.parametrize("order", [3, 4])
def test_certify_does_not_prove_near_optimal_local_minimum(order, tighten):
    factors = [np.linalg.qr(draw_normal(n, (6, 4)))[0] for n in range(order)]
    weights = np.array([3, 2, 1.001, 1])
    X = build_cp_tensor(weights, factors)
    local_minimum = weights[[0, 1, 3]], [factor[:, [0, 1, 3]] for factor in factors]
    certificate = polyad.certify(local_minimum, X, tighten=tighten)
    assert certificate.is_optimal is None
    assert certificate.lower_bound <= 1


def test_lower_bound_of_nearby_model_approaches_optimum():
    X, true_model = make_noisy_cp((12, 12, 12), 3, 20)
    certificate = polyad.certify(true_model, X)
    min_error = polyad.cp(X, 3, tol=1e-14).squared_error
    assert certificate.is_optimal is None
    assert min_error * (1 - 1e-6) < certificate.lower_bound <= min_error


def test_lower_bound_of_constrained_fit_approaches_unconstrained_optimum():
    X, _ = make_unimodal_cp((20, 20, 20), 4, 25)
    fit = polyad.cp(X, 4, constraints="nonnegative")
    min_error = polyad.cp(X, 4, tol=1e-14).squared_error
    assert (
        min_error * (1 - 1e-6) < polyad.certify(fit, X).lower_bound <= min_error < fit.squared_error
    )


def test_certify_proves_amino_fits_optimal(load_dataset):
    X = load_dataset("amino")
    assert polyad.certify(polyad.cp(X, 3), X).is_optimal
    assert 0.007 < polyad.certify(polyad.cp(X, 3, constraints="nonnegative"), X).gap < 0.008
    fit = polyad.cp(X, 2)
    assert polyad.certify(fit, X).is_optimal is None
    assert polyad.certify(fit, X, tighten=True).is_optimal


def test_certify_does_not_claim_existence_for_diverging_components():
    a, b, c = np.eye(3)
    border_tensor = build_cp_tensor(
        np.ones(3), [np.array(columns).T for columns in ([a, a, b], [a, b, a], [b, a, a])]
    )
    X = border_tensor + 0.1 * build_cp_tensor([1], [c[:, None]] * 3)
    step = 1e-4
    model = [1 / step, -1 / step], [np.array([a + step * b, a]).T] * 3
    certificate = polyad.certify(model, X)
    assert (certificate.is_optimal, certificate.best_exists) == (True, None)
    assert "optimal, and a best fit exists" not in " ".join(repr(certificate).split())


@pytest.mark.parametrize("step", [1, 0.3, 0.01])
def test_closedness_radius_is_below_distance_to_higher_rank_tensor(step):
    a, b = np.eye(2)
    border_tensor = build_cp_tensor(
        np.ones(3), [np.array(vectors).T for vectors in ([a, a, b], [a, b, a], [b, a, a])]
    )
    factors_t = [np.array([a + step * b, a - step * b])] * 3
    terms = Terms.of([factors_t[0] * [[0.5 / step], [-0.5 / step]], *factors_t[1:]])
    distance = np.linalg.norm(
        build_cp_tensor(terms.weights, [vectors.T for vectors in terms.factors_t]) - border_tensor
    )
    assert 0 < compute_closedness_radius(terms) < distance


@pytest.mark.parametrize("convert", [coo_array, lambda X: da.from_array(X, chunks=7)])
def test_certify_proves_sparse_and_dask_fits_without_densifying(convert, monkeypatch):
    X, _ = make_noisy_cp((12, 13, 14), 3, 20)
    fit = polyad.cp(X, 3)
    monkeypatch.setattr("polyad.tensors.backend.WORKSPACE_BYTES", 8 * 27)
    assert polyad.certify(fit, convert(X)).is_optimal


def test_certify_does_not_copy_data():
    X, true_model = make_noisy_cp((200, 200, 200), 4, 10)
    fit = polyad.cp(X, 4, init=true_model)
    tracemalloc.start()
    certificate = polyad.certify(fit, X)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert certificate.is_optimal
    assert peak_bytes < 0.6 * X.nbytes  # Each core allocates at most two slabs of fixed size.


def test_certify_bounds_real_and_complex_combinations():
    X, _ = make_noisy_cp((8, 8, 8), 3, 30)
    weights, factors = polyad.cp(X, 3)
    assert polyad.certify((weights, factors), X.astype(complex)).is_optimal
    assert 0 < polyad.certify((weights * 1j, factors), X).gap < 1


def test_bounds_are_valid_on_300_random_problems():
    counts = [check_random_problem(seed) for seed in range(300)]
    assert sum(count["proved"] for count in counts) > 100
    assert sum(count["poor"] for count in counts) > 300
