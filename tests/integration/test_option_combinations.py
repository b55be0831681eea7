"""Random combinations of loss, weights, constraints, missing entries and input type."""

import os
from contextlib import suppress

import numpy as np
import pytest
import scipy
import xarray as xr

import polyad
from tests.support import reference
from tests.support.generators import mask_random_entries

pytestmark = pytest.mark.filterwarnings(
    *(f"ignore::polyad.{name}Warning" for name in ("Degeneracy", "Convergence", "Misfit"))
)
N_COMBINATIONS = int(os.environ.get("POLYAD_MIXES", "32"))


def draw_combination(seed):
    """Return (X, data, rank, options, data_options) for a random combination of options.

    X is a dense array with NaN at missing entries, and `data` is the same tensor in a random
    input type. `options` describes the model; `data_options` holds the mask and entry weights.
    """
    rng = np.random.default_rng([seed, 19])

    def choose(*choices):
        return choices[rng.integers(len(choices))]

    shape = [choose(3, 8, 12), *rng.integers(1, 8, choose(1, 2, 2, 3))]
    rank = choose(1, 2, 2, 3)
    factors = [rng.gamma(1, size=(size, rank)) for size in shape]
    X = rng.poisson(3 * polyad.CPModel(None, factors).to_tensor()) * choose(1.0, 1.0, 1e80, 1e-80)
    X = mask_random_entries(X * choose(1, 1, 1, 1, 1j + 1), choose(0, 0, 0.1, 0.6), seed)
    # One time in three, slice 1 is missing or zero.
    X[choose(slice(0), slice(0), 1)] = choose(np.nan, 0)

    # NaN leaves every column but the first unconstrained.
    fixed = polyad.Fixed(factors[1] * [1, *[choose(1, np.nan)] * (rank - 1)])
    options = {
        "loss": choose("squares", "squares", "poisson", "huber"),
        "constraints": choose(
            None, None, "nonnegative", {1: "unimodal"}, {0: "orthogonal"}, {1: fixed}
        ),
    }
    weights = choose(rng.random(shape), rng.random(shape[-1])) ** choose(1, 12)
    data_options = {"entry_weights": choose(None, weights)}

    input_kind = choose("array", "array", "mask", "labelled", "sparse", "stored", "dask", "torch")
    observed = ~np.isnan(X)
    if input_kind == "array":
        data = X
    elif input_kind == "mask":
        data = np.nan_to_num(X, nan=7)
        data_options["mask"] = observed
    elif input_kind == "labelled":
        coordinates = [(f"m{mode}", 10 * np.arange(size)) for mode, size in enumerate(shape)]
        data = xr.DataArray(X, coordinates)
    elif input_kind == "stored":
        data = scipy.sparse.coo_array((X[observed], observed.nonzero()), shape)
        data_options["mask"] = "stored"
    elif input_kind == "sparse":
        X = np.nan_to_num(X)
        data = scipy.sparse.coo_array(X)
    else:
        X = np.nan_to_num(X)
        data = pytest.importorskip("dask.array" if input_kind == "dask" else "torch").asarray(X)
    return X, data, rank, options, data_options


@pytest.mark.parametrize("seed", range(N_COMBINATIONS))
def test_option_combination_gives_consistent_fit_or_input_error(seed, tmp_path):
    X, data, rank, options, data_options = draw_combination(seed)
    try:
        fit = polyad.cp(data, rank, max_iter=30, **options, **data_options)
    except polyad.InputError as error:
        option_names = (
            "poisson",
            "huber",
            "complex",
            "orthogonal",
            "entry_weights",
            "missing",
            "Missing",
            "Fixed",
        )
        assert any(name in str(error) for name in option_names)  # noqa: PT017
        return
    weights = 1 if data_options["entry_weights"] is None else data_options["entry_weights"]
    scale = np.nanmax(abs(X)) or 1
    squared_errors = (
        abs((X - reference.build_cp_tensor(fit.model.weights, fit.model.factors)) / scale) ** 2
    )
    squared_norm = np.nansum(weights * abs(X / scale) ** 2) or 1
    assert fit.relative_error**2 == pytest.approx(
        np.nansum(weights * squared_errors) / squared_norm, abs=1e-9
    )
    certificate = polyad.certify(fit, data, **data_options)
    assert (certificate.lower_bound or 0) <= fit.squared_error * (1 + 1e-9)
    assert not np.isnan(certificate.angular_errors).any()
    polyad.save(fit, tmp_path / "a.npz")
    assert repr(polyad.load_fit(tmp_path / "a.npz")) == repr(fit)
    with suppress(polyad.InputError):
        assert not np.isnan(
            polyad.replicate(fit, data, n_splits=1, **data_options).congruences
        ).any()
    with suppress(polyad.InputError):
        error_bars = polyad.bootstrap(fit, data, n_resamples=3, **data_options)
        assert not (error_bars.lower[1].real > fit.model.factors[1].real + 1e-9).any()
    with suppress(polyad.InputError):
        assert len(fit.transform(data, **data_options)) == len(X)
    if seed % 4 == 0:
        assert polyad.report(fit, data, **data_options).findings
        with suppress(polyad.InputError):
            choice = polyad.select_rank(data, max_rank=3, **options, **data_options)
            assert choice.rank == 1 or not choice.fit.degenerate_components
