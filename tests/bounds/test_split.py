"""The split lower bound, which `tighten=True` selects."""

import numpy as np
import pytest

import polyad
from tests.support.generators import make_noisy_cp

pytestmark = pytest.mark.filterwarnings(
    "ignore::polyad.DegeneracyWarning", "ignore::polyad.ConvergenceWarning"
)


@pytest.mark.parametrize("field", ["real", "complex"])
@pytest.mark.parametrize("snr", [20, 0])
@pytest.mark.parametrize("shape", [(30, 30, 30), (35, 40, 150)])
def test_split_bound_proves_tucker_fit_optimal(shape, snr, field):
    X, _ = make_noisy_cp(shape, 5, snr, weights=np.ones(5), field=field)
    fit = polyad.tucker(X, 5)
    assert polyad.certify(fit, X).gap > 0.02
    certificate = polyad.certify(fit, X, tighten=True)
    assert certificate.lower_bound <= polyad.tucker(X, 5, tol=1e-14).squared_error
    assert certificate.gap < 1e-5
    assert "globally optimal" in repr(certificate)


@pytest.mark.parametrize("seed", range(40))
def test_split_bound_from_compressed_core_is_valid(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(5, 16, rng.integers(3, 5)))
    field = ["real", "complex"][seed % 2]
    X, _ = make_noisy_cp(shape, 2, rng.choice([40, 10, -10]), seed, weights=np.ones(2), field=field)
    ranks = [int(rng.integers(1, 4)) for _ in shape] if seed % 4 > 1 else 2
    monkeypatch.setattr("polyad.bounds.split.MAX_CHEAP_CORE_SIZE", 1)
    default_bound = polyad.tucker_bounds(X, ranks, tighten=False).lower
    split_bound = polyad.tucker_bounds(X, ranks, tighten=True).lower
    assert default_bound <= split_bound <= polyad.tucker(X, ranks, tol=1e-13).squared_error


def test_split_bound_reaches_known_gap_on_amino(load_dataset):
    X = load_dataset("amino")
    assert polyad.certify(polyad.cp(X, 3), X, tighten=True).gap <= 1 - 0.9535
