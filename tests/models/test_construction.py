"""Construction, validation and normal form of CP and Tucker models."""

import numpy as np
import pytest

import polyad
from tests.support import reference
from tests.support.generators import draw_normal


@pytest.mark.parametrize("field", ["real", "complex"])
def test_normalised_preserves_tensor_and_removes_scaling_and_permutation(field):
    factors = [draw_normal(n, (4 + n, 3), field) for n in range(3)]
    weights = draw_normal(5, 3, field)
    scales = draw_normal(6, 3, field)
    model = polyad.CPModel(weights, factors).normalised()
    np.testing.assert_allclose(model.to_tensor(), reference.build_cp_tensor(weights, factors))
    rescaled_factors = [factors[0] * scales * 1e200, factors[1] / scales, factors[2] * 1e-200]
    equivalent_model = polyad.CPModel(
        weights[::-1], [factor[:, ::-1] for factor in rescaled_factors]
    ).normalised()
    np.testing.assert_allclose(equivalent_model.weights, model.weights)
    np.testing.assert_allclose(
        np.vstack(equivalent_model.factors), np.vstack(model.factors), atol=1e-14
    )


def test_cp_model_copies_factors_and_is_read_only():
    factor = np.ones((2, 1))
    model = polyad.CPModel(None, [factor, factor])
    factor[0] = 5
    assert model.to_tensor().max() == 1
    with pytest.raises(ValueError, match="read-only"):
        model.factors[0][0] = 5


@pytest.mark.parametrize(
    ("build_model", "message_pattern"),
    [
        (lambda: polyad.CPModel(None, [np.ones((2, 2)), np.ones((2, 3))]), "one column per"),
        (lambda: polyad.CPModel([1], [np.ones((2, 2))] * 2), "weights"),
        (lambda: polyad.CPModel(None, [np.ones(2)] * 2), "matrix"),
        (lambda: polyad.TuckerModel(np.ones((2, 3)), [np.ones((4, 2))] * 2), "core"),
        (lambda: polyad.random_model((10**5,) * 3, 1, rng=0).to_tensor(), "memory"),
        (lambda: polyad.random_model((3, 9, 9), 4, congruence=0.5, rng=0), "congruence"),
    ],
)
def test_model_constructors_reject_invalid_arguments(build_model, message_pattern):
    with pytest.raises(polyad.InputError, match=message_pattern):
        build_model()
