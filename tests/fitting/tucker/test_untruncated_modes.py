"""Memory use of Tucker fits with a long mode that is not truncated."""

import pickle
import tracemalloc

import pytest

import polyad
from tests.support.generators import make_noisy_cp
from tests.support.reference import compute_observed_error


def test_tucker_does_not_materialize_identity_factor_of_long_mode(tmp_path):
    X = make_noisy_cp((60_000, 5, 4), 2, 20)[0]
    tracemalloc.start()
    fit = polyad.tucker(X, (None, 2, 2))
    core, factors = fit
    for suffix in ("npz", "mat"):
        polyad.save(fit, tmp_path / f"fit.{suffix}")
    copies = polyad.load_fit(tmp_path / "fit.npz"), pickle.loads(pickle.dumps(fit))
    errors = [compute_observed_error(X, model.to_tensor()) for model in (fit, *copies)]
    errors.append(polyad.certify((core, factors), X).relative_error ** 2 * fit.norm**2)
    errors.append(polyad.slice_diagnostics(fit, X)["squared_error"].sum())
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 10 * X.nbytes
    assert errors == pytest.approx([fit.squared_error] * 5)
    assert factors[0][777, 776:779].tolist() == [0, 1, 0]
