"""Variances of factor entries from the Fisher information."""

import numpy as np
import pytest

import polyad
from polyad.accuracy.factor_variances import compute_entry_variances
from polyad.solvers.constraints.orthogonal import OrthogonalConstraint
from polyad.solvers.cp import Terms
from tests.support import reference
from tests.support.generators import mask_random_entries


@pytest.mark.parametrize("field", ["real", "complex"])
@pytest.mark.parametrize("shape", [(5, 6, 4), (4, 3, 5, 3)])
def test_entry_variances_match_explicit_jacobian(shape, field):
    _, factors_t = polyad.random_model(shape, 2, rng=1, field=field).unit_terms()
    observed = ~np.isnan(mask_random_entries(np.ones(shape), 0.3))
    weights = np.random.default_rng(0).random(shape) * observed
    # One Jacobian column for each entry i of each component r in each mode n.
    columns = [
        reference.build_cp_tensor(
            [1],
            [np.eye(size)[:, [i]] if m == n else factors_t[m][[r]].T for m in range(len(shape))],
        ).ravel()
        for n, size in enumerate(shape)
        for r in range(2)
        for i in range(size)
    ]
    jacobian = np.transpose(columns) * weights.reshape(-1, 1) ** 0.5
    covariance = np.linalg.pinv(jacobian.conj().T @ jacobian, 1e-10)
    offset = 0
    for mode_variances, factor_t in zip(
        compute_entry_variances(Terms(np.ones(2), factors_t), weights, {}, {}),
        factors_t,
        strict=True,
    ):
        for variances, row in zip(mode_variances, factor_t, strict=True):
            projector = np.eye(len(row)) - np.outer(row, row.conj())
            block = slice(offset, offset + len(row))
            assert variances == pytest.approx(
                (projector @ covariance[block, block] @ projector).diagonal().real, 1e-6
            )
            offset += len(row)


def test_entry_variances_match_monte_carlo_with_orthogonal_mode():
    rng = np.random.default_rng(0)
    factors = [
        np.linalg.qr(rng.standard_normal((6, 2)))[0],
        *polyad.random_model((5, 5, 4), 2, rng=0, congruence=0.8).factors[1:],
    ]
    truth = polyad.CPModel([5, 1], factors).normalised()
    X = truth.to_tensor()
    errors = []
    for _ in range(150):
        fit = polyad.cp(
            X + 1e-3 * rng.standard_normal(X.shape),
            2,
            constraints={0: "orthogonal"},
            init=truth,
            tol=1e-10,
        )
        errors.append(polyad.performance_index(truth, fit).errors)
    variances = compute_entry_variances(
        Terms(*truth.unit_terms()), np.ones((1, 1, 1)), {0: OrthogonalConstraint()}, {}
    )
    assert np.mean(errors, axis=0) == pytest.approx(
        np.array([v.sum(axis=1) for v in variances]) * 1e-6, rel=0.3
    )
