"""All results share one base class, and one way of being stored."""

from functools import partial

import numpy as np
import pytest

import polyad
from polyad.fitting.results import Fit, Result
from polyad.io.fit_files import RESULT_TYPES

X = polyad.add_noise(polyad.random_model((8, 6, 5), 1, rng=0).to_tensor(), snr=30, rng=1)
FIT_FUNCTIONS = {"cp": polyad.cp, "tucker": polyad.tucker, "parafac2": polyad.parafac2}
RESULT_FUNCTIONS = FIT_FUNCTIONS | {"clustering": partial(polyad.cluster, mode=0)}


@pytest.mark.parametrize("kind", FIT_FUNCTIONS)
def test_fits_share_the_base_attributes(kind):
    fit = FIT_FUNCTIONS[kind](X, 1)
    assert isinstance(fit, Fit)
    assert fit.specification == polyad.ModelSpecification((1, 1, 1))
    assert (fit.constraints, fit.loss, fit.ridge, fit.get_warnings()) == ({}, "squares", 0.0, [])
    assert (fit.converged, fit.n_iter) == (True, len(fit.history))


@pytest.mark.parametrize("kind", RESULT_TYPES)
def test_result_is_restored_from_its_record(kind):
    result = RESULT_FUNCTIONS[kind](X, 1)
    assert isinstance(result, Result)
    assert (result.kind, result.shape) == (kind, X.shape)
    assert result.squared_error == pytest.approx(result.relative_error**2 * np.sum(X**2))

    restored = RESULT_TYPES[kind].from_record(result.to_record(), result.layout)
    assert repr(restored) == repr(result)
    np.testing.assert_equal(restored.to_record().arrays, result.to_record().arrays)
    for (_, actual), (_, expected) in zip(restored.to_tables(), result.to_tables(), strict=True):
        assert actual.equals(expected)
