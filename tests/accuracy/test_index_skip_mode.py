"""Comparison of models that differ in their sample mode (`skip_mode`)."""

import numpy as np
import pytest

import polyad


@pytest.mark.parametrize("field", ["real", "complex"])
def test_performance_index_ignores_skipped_mode(field):
    truth = polyad.random_model((12, 7, 6), 3, rng=0, field=field)
    scores, *loadings = truth.factors
    order = [2, 0, 1]
    phase = 1j if field == "complex" else -1
    other = polyad.CPModel(
        truth.weights[order],
        [
            np.vstack([scores, scores])[:, order],
            phase * loadings[0][:, order],
            loadings[1][:, order],
        ],
    )
    index = polyad.performance_index(truth, other, skip_mode=0)
    assert index.value < 1e-20
    assert index.aligned.to_tensor() == pytest.approx(other.to_tensor())
    assert index.aligned.factors[1] == pytest.approx(
        loadings[0] / np.linalg.norm(loadings[0], axis=0)
    )
    assert polyad.factor_match_score(truth, other, skip_mode=0) == pytest.approx(1)
    with pytest.raises(polyad.InputError, match="skip_mode"):
        polyad.performance_index(truth, other)
