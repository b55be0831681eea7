"""The Cramér–Rao bound against the pseudo-inverse of the explicit Fisher information."""

import numpy as np
import pytest

import polyad
from tests.support import reference
from tests.support.generators import draw_normal, draw_normal_factors


@pytest.mark.parametrize("field", ["real", "complex"])
@pytest.mark.parametrize(
    ("shape", "rank"), [((6, 5, 7), 3), ((4, 4, 4), 5), ((3, 5, 2, 4), 3), ((4, 5), 1)]
)
def test_cramer_rao_bound_matches_explicit_jacobian(shape, rank, field):
    factors = draw_normal_factors(shape, rank, field)
    jacobian = reference.compute_jacobian(factors)
    covariance = 0.3 * np.linalg.pinv(jacobian.conj().T @ jacobian, rtol=1e-12)
    expected = []
    start = 0
    for factor in factors:
        for column in factor.T:
            stop = start + len(column)
            block = covariance[start:stop, start:stop]
            squared_norm = np.vdot(column, column).real
            parallel_variance = column.conj() @ block @ column / squared_norm
            expected.append((np.trace(block) - parallel_variance).real / squared_norm)
            start = stop
    actual = polyad.cramer_rao_bound((None, factors), 0.3)
    np.testing.assert_allclose(actual.ravel(), expected, 1e-6)


def test_cramer_rao_bound_is_infinite_for_unidentifiable_components():
    assert np.isinf(polyad.cramer_rao_bound((None, draw_normal_factors((4, 5), 2)), 1)).all()
    assert np.isinf(polyad.cramer_rao_bound((None, draw_normal_factors((3, 3, 3), 6)), 0)).all()
    factors = draw_normal_factors((6, 6, 6), 4)
    factors[0][:, 1] = 3 * factors[0][:, 0]
    bound = polyad.cramer_rao_bound(([1, 1, 1, 0], factors), 1)
    np.testing.assert_array_equal(np.isinf(bound), [[True, True, False, True]] * 3)


def test_default_solver_attains_cramer_rao_bound():
    table = polyad.simulate((10, 10, 10), 5, snrs=[40], n_runs=100, field="complex", n_jobs=1)
    assert table.optimistic_index.mean() == pytest.approx(table.bound.mean(), rel=0.1)


def test_cramer_rao_bound_is_finite_for_nearly_collinear_unique_model():
    def compute_total_bound(spread):
        factors = [draw_normal(n, (5, 1)) + spread * draw_normal(n + 3, (5, 3)) for n in range(3)]
        return polyad.cramer_rao_bound((None, factors), 1).sum()

    assert compute_total_bound(0.05) < compute_total_bound(0.001) < np.inf
