"""Random models and additive noise."""

import numpy as np
import pytest

import polyad
from tests.support import reference


@pytest.mark.parametrize("field", ["real", "complex"])
def test_random_model_and_add_noise_match_requested_congruence_and_snr(field):
    model = polyad.random_model((6, 7, 8), 3, field=field, congruence=0.8, rng=0)
    for factor in model.factors:
        np.testing.assert_allclose(abs(factor.conj().T @ factor), 0.8 + 0.2 * np.eye(3))
    X = model.to_tensor()
    assert np.isfinite(polyad.add_noise(np.ones((300, 300), np.float16), 20, rng=1)).all()
    assert reference.compute_relative_error(X, polyad.add_noise(X, 20, rng=1)) == pytest.approx(0.1)
