"""The core consistency diagnostic."""

import numpy as np
import pytest

import polyad
from tests.support import reference
from tests.support.generators import make_noisy_cp


@pytest.mark.parametrize("field", ["real", "complex"])
@pytest.mark.parametrize("shape", [(5, 6, 7), (4, 5, 4, 3)])
def test_core_consistency_matches_definition(shape, field):
    X, (weights, factors) = make_noisy_cp(shape, 3, 5, field=field)
    inverses = [np.linalg.pinv(f) for f in [factors[0] * weights, *factors[1:]]]
    diagonal = reference.build_cp_tensor(np.ones(3), [np.eye(3)] * len(shape))
    expected = 100 * (
        1 - np.linalg.norm(reference.build_tucker_tensor(X, inverses) - diagonal) ** 2 / 3
    )
    assert polyad.core_consistency((weights, factors), X) == pytest.approx(expected)


def test_core_consistency_of_exact_model_is_100_when_rank_exceeds_mode_sizes():
    X, truth = make_noisy_cp((3, 4, 5), 6, None)
    assert polyad.core_consistency(truth, X) == pytest.approx(100)
