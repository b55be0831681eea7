"""Models from tensortools and pyttb as arguments."""

import pytest
import pyttb
import tensortools

import polyad
from tests.support import reference
from tests.support.generators import make_noisy_cp


def test_tensortools_and_pyttb_models_are_accepted():
    X, true_model = make_noisy_cp((6, 7, 8), 2, 30)
    tensortools_model = tensortools.KTensor(
        [true_model.factors[0] * true_model.weights, *true_model.factors[1:]]
    )
    assert polyad.performance_index(true_model, tensortools_model).value < 1e-20
    assert polyad.cp(X, 2, init=tensortools_model).squared_error == pytest.approx(
        polyad.cp(X, 2).squared_error
    )
    pyttb_model = pyttb.hosvd(pyttb.tensor(X), 0.2, verbosity=0)
    expected = reference.compute_relative_error(X, pyttb_model.double())
    assert polyad.certify(pyttb_model, X).relative_error == pytest.approx(expected)
