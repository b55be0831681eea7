"""CP and Tucker error bounds against their definitions, published values and actual fits."""

import tracemalloc

import numpy as np
import pytest

import polyad
from tests.support import reference
from tests.support.generators import draw_normal, make_noisy_cp
from tests.support.reference import unfold

pytestmark = pytest.mark.filterwarnings(
    "ignore::polyad.DegeneracyWarning", "ignore::polyad.ConvergenceWarning"
)


def compute_squared_singular_values(matrix):
    return np.linalg.svd(matrix, compute_uv=False) ** 2


def rotate_slices(X, mode):
    """Return the slices of X in the basis of left singular vectors of `mode`, along axis 0."""
    vectors = np.linalg.svd(unfold(X, mode), full_matrices=False)[0]
    return np.tensordot(vectors.conj().T, X, (1, mode))


def make_random_problem(seed):
    """Return (X, rng): a tensor of random shape, noise, precision and scale, and its generator."""
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, 7, rng.integers(2, 6)))
    field = rng.choice(["real", "complex"])
    snr = rng.choice([None, 120, 30, 0, -30])
    X, _ = make_noisy_cp(shape, int(rng.integers(1, 4)), snr, seed, field=str(field))
    if rng.random() < 0.3:
        return (X * rng.choice([1, 1e25, 1e-25])).astype("F" if field == "complex" else "f"), rng
    return X * rng.choice([1, 1, 1e200, 1e-200]), rng


@pytest.mark.parametrize("field", ["real", "complex"])
@pytest.mark.parametrize("shape", [(5, 6, 7), (3, 30, 4)])
@pytest.mark.parametrize("mode", [0, 1, 2])
def test_cp_bounds_match_definitions(shape, mode, field):
    X = draw_normal(0, shape, field)
    squared_norm = np.linalg.norm(X) ** 2
    bounds_by_rank = polyad.cp_bounds_by_rank(X, 9, mode=mode)
    for rank in (1, 3, 9):
        slices = rotate_slices(X, mode)[:rank]
        sorted_spectra = []
        for slice_mode in range(3):
            spectra = [
                compute_squared_singular_values(matrix) for matrix in rotate_slices(X, slice_mode)
            ]
            sorted_spectra.append(np.sort(np.ravel(spectra)))
        expected = {
            "b0": compute_squared_singular_values(unfold(X, mode))[rank:].sum(),
            "b1": squared_norm
            - sum(compute_squared_singular_values(matrix)[0] for matrix in slices),
            "b2": squared_norm - compute_squared_singular_values(np.hstack(slices))[0],
            "lower": max(
                compute_squared_singular_values(unfold(X, n))[rank:].sum() for n in range(3)
            ),
            "upper": squared_norm - max(spectrum[-rank:].sum() for spectrum in sorted_spectra),
        }
        for bounds in (polyad.cp_bounds(X, rank, mode=mode), bounds_by_rank[rank]):
            actual = {name: getattr(bounds, name) for name in expected}
            assert actual == pytest.approx(expected, abs=1e-8)


def test_cp_bounds_use_two_sided_unfoldings_for_order_four():
    X = np.einsum("ik,jl->ijkl", np.eye(3), np.eye(3))
    bounds = polyad.cp_bounds(X, 3)
    assert (bounds.b0, bounds.lower, bounds.b1) == pytest.approx((0, 6, 6), abs=1e-9)
    assert bounds.b2 is None


@pytest.mark.parametrize("seed", range(120))
def test_bounds_enclose_fit_error_on_random_problems(seed):
    X, rng = make_random_problem(seed)
    rank = int(rng.integers(1, 8))
    ranks = [int(rng.integers(1, size + 1)) for size in X.shape]
    tighten = seed % 2 == 0
    cp_bounds = polyad.cp_bounds(X, rank, tighten=tighten)
    cases = [
        (cp_bounds, polyad.cp(X, rank)),
        (polyad.tucker_bounds(X, ranks, tighten=tighten), polyad.tucker(X, ranks)),
    ]
    for bounds, fit in cases:
        assert bounds.relative[0] <= fit.relative_error <= bounds.relative[1] * (1 + 1e-6)
        assert bounds.lower <= fit.squared_error <= bounds.upper * (1 + 2e-6)
        certificate = polyad.certify(fit, X)
        assert certificate.lower_bound <= fit.squared_error
        assert 0 <= certificate.gap <= 1
    assert (
        cp_bounds.b0
        <= cp_bounds.lower
        <= cp_bounds.upper
        <= cp_bounds.b1
        <= (cp_bounds.b2 or np.inf)
    )
    assert cp_bounds.lower >= polyad.cp_bounds(X, rank).lower
    if rank <= X.shape[-1]:
        fit = polyad.cp(X, rank, constraints={-1: "orthogonal"}, n_init=1)
        assert cp_bounds.relative[0] <= fit.relative_error <= cp_bounds.relative_b[1]
        factor = fit.factors[-1]
        np.testing.assert_allclose(
            factor.conj().T @ factor, np.eye(rank), atol=100 * np.finfo(X.dtype).eps
        )


@pytest.mark.parametrize("shape", [(20, 16, 100_000), (3600, 3600)])
def test_bounds_use_less_than_half_the_data_size_in_memory(shape):
    X, _ = make_noisy_cp(shape, 3, 20)
    tracemalloc.start()
    cases = [(polyad.cp_bounds(X, 3), polyad.cp), (polyad.tucker_bounds(X, 3), polyad.tucker)]
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < X.nbytes / 2
    for bounds, decompose in cases:
        error = decompose(X, 3).squared_error
        assert 0.9 * error < bounds.lower <= error <= bounds.upper


def test_certify_computes_gap_of_given_model():
    X, true_model = make_noisy_cp((10, 11, 12), 2, 20)
    core, factors = polyad.tucker(X, 2)
    for model, tensor in [
        ((2 * true_model.weights, true_model.factors), 2 * true_model.to_tensor()),
        ((-core, factors), -reference.build_tucker_tensor(core, factors)),
    ]:
        certificate = polyad.certify(model, X, tighten=True)
        assert certificate.gap == pytest.approx(
            1 - certificate.lower_bound / np.linalg.norm(X - tensor) ** 2
        )
    assert polyad.certify(true_model).gap is None


@pytest.mark.parametrize(
    ("name", "rank", "b0", "b1", "b2", "published_error", "min_bound_ratio"),
    [
        ("binalpha", 1, 7.177047e4, 7.287488e4, 7.287488e4, 7.28355e4, 0.999995),
        ("binalpha", 4, 5.709131e4, 6.186241e4, 6.947484e4, 5.89935e4, None),
        ("binalpha", 8, 4.603058e4, 5.495956e4, 6.742034e4, 4.85075e4, None),
        ("att_faces", 1, 1.302510e9, 1.428155e9, 1.428155e9, 1.42795e9, 0.999995),
        ("att_faces", 4, 0.853404e9, 1.105258e9, 1.334949e9, 0.95835e9, 0.915),
        ("att_faces", 8, 0.620146e9, 0.976767e9, 1.274995e9, 0.73565e9, None),
    ],
)
def test_cp_bounds_match_table_2_of_published_slides(
    load_dataset, name, rank, b0, b1, b2, published_error, min_bound_ratio
):
    X = load_dataset(name)
    bounds = polyad.cp_bounds(X, rank, tighten=min_bound_ratio is not None)
    fit = polyad.cp(X, rank)
    assert (bounds.b0, bounds.b1, bounds.b2) == pytest.approx((b0, b1, b2), rel=1e-6)
    assert (
        (min_bound_ratio or 0) * fit.squared_error
        <= bounds.lower
        <= fit.squared_error
        < min(published_error, bounds.upper)
    )
    assert (
        fit.squared_error * (1 - 1e-6)
        <= polyad.cp(X, rank, constraints={2: "orthogonal"}).squared_error
        <= bounds.b1
    )


def test_tucker_bounds_match_published_values(load_dataset):
    X = load_dataset("att_faces_112x92")
    bounds = polyad.tucker_bounds(X, (20, 20, 40))
    assert (bounds.lower, bounds.upper) == pytest.approx((1.354948e9, 1.456748e9), rel=1e-6)
    assert polyad.tucker_bounds(X, (20, None, None)).lower == pytest.approx(4.651550e8, rel=1e-6)
    assert polyad.tucker_bounds(X, (20, 20, None)).lower == pytest.approx(4.725289e8, rel=1e-6)


@pytest.mark.parametrize(
    ("call", "message_pattern"),
    [
        (lambda X: polyad.cp_bounds(X, 0), "rank"),
        (lambda X: polyad.cp_bounds(X, 1, mode=3), "mode"),
        (lambda X: polyad.tucker_bounds(X, (2, 2, 9)), "above"),
        (lambda X: polyad.certify(polyad.cp(X, 1), X[1:]), "shape"),
        (lambda X: polyad.certify(polyad.cp(X, 1), tighten=True), "needs X"),
        (lambda X: polyad.certify(polyad.tucker(X, 1)), "pass X"),
        (lambda X: polyad.cp(X, 4, constraints={0: "orthogonal"}), "cannot hold 4"),
        (lambda X: polyad.cp(X, 2, constraints={0: "sparse"}), "orthogonal"),
        (
            lambda X: polyad.cp(X, 2, constraints={0: "orthogonal"}, solver="gradient"),
            'With constraints, solver must be "auto" or "als"',
        ),
    ],
)
def test_bounds_certify_and_cp_reject_invalid_arguments(call, message_pattern):
    with pytest.raises(polyad.InputError, match=message_pattern):
        call(draw_normal(0, (3, 4, 5)))


def test_cp_error_is_below_upper_bound_for_sparse_counts_and_large_matrix():
    problems = [(draw_normal(0, (700, 600)), 3)]
    for seed in (145, 278, *range(30)):
        rng = np.random.default_rng(seed)
        shape = rng.integers(3, 9, 3)
        problems.append(((rng.random(shape) < 0.08) * rng.integers(1, 4, shape), 1))
    for X, rank in problems:
        assert polyad.cp(X, rank).squared_error <= polyad.cp_bounds(X, rank).upper * (1 + 1e-7)


def test_tucker_lower_bound_holds_in_single_precision():
    for X in (draw_normal(seed, (5, 4)).astype("f") for seed in range(10)):
        error = np.sum((X.astype(float) - polyad.tucker(X, 2).to_tensor()) ** 2)
        assert polyad.tucker_bounds(X, 2).lower <= error
