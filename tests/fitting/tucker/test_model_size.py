"""Size of Tucker models chosen by `max_relative_error`, compared with pyttb."""

import numpy as np
import pytest
import pyttb

import polyad
from tests.support import reference
from tests.support.generators import make_noisy_cp


def count_pyttb_parameters(X, max_error):
    """Return the number of core and factor entries of pyttb's HOSVD at `max_error`."""
    model = pyttb.hosvd(pyttb.tensor(X.astype(float)), max_error, verbosity=0)
    return np.prod(model.core.shape) + sum(factor.size for factor in model.factor_matrices)


@pytest.mark.parametrize("max_error", [0.5, 0.2, 0.05, 0.005])
@pytest.mark.parametrize("shape", [(20, 30, 40), (200, 9, 8), (7, 8, 9, 10)])
def test_tucker_stores_no_more_parameters_than_pyttb(shape, max_error):
    X, _ = make_noisy_cp(shape, 15, 30, weights=0.7 ** np.arange(15))
    fit = polyad.tucker(X, max_relative_error=max_error)
    assert reference.compute_relative_error(X, fit.to_tensor()) <= max_error
    assert fit.model.n_stored <= count_pyttb_parameters(X, max_error)


def test_tucker_stores_20_percent_fewer_parameters_than_pyttb_on_indian_pines(load_dataset):
    X = load_dataset("indian_pines")
    fit = polyad.tucker(X, max_relative_error=0.05)
    assert reference.compute_relative_error(X, fit.to_tensor()) <= 0.05
    assert fit.model.n_stored <= 0.8 * count_pyttb_parameters(X, 0.05)
