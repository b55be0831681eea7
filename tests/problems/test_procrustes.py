"""The orthogonal Procrustes step of PARAFAC2."""

import numpy as np
import pytest
import scipy

from polyad.problems.parafac2 import RaggedTensor


def test_procrustes_matches_scipy_and_completes_singular_slice():
    rng = np.random.default_rng(0)
    heights = np.array([3, 9, 5, 6])
    values = rng.standard_normal((23, 7))
    factors_t = [rng.standard_normal((3, n)) for n in (4, 3, 7)]
    values[12:17] = 0
    factors_t[0][1, 3] = 0
    polar = np.split(
        RaggedTensor(values, heights).solve_procrustes(factors_t)[0], [3, 12, 17], axis=1
    )
    for k, matrix in enumerate(np.split(values, [3, 12, 17])):
        target = (matrix @ factors_t[2].T * factors_t[0][:, k]) @ factors_t[1]
        np.testing.assert_allclose(polar[k] @ polar[k].T, np.eye(3), atol=1e-12)
        assert np.trace(polar[k] @ target) == pytest.approx(scipy.linalg.svdvals(target).sum())
