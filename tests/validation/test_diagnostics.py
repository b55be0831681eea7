"""Slice diagnostics and explained variance."""

import numpy as np
import pytest

import polyad
from tests.support import reference
from tests.support.generators import (
    draw_normal,
    make_noisy_cp,
    make_unimodal_cp,
    mask_random_entries,
)
from tests.support.reference import compute_observed_error

X, TRUTH = make_noisy_cp((30, 12, 10), 3, 25)


def test_explained_variance_alone_is_bounded_when_components_cancel():
    factors = [[[1, 1], [0, 0.3]]] * 3
    X = polyad.CPModel([2, -1], factors).to_tensor()
    table = polyad.explained_variance(([2, -1], factors), X)
    assert table["share"][0] > 1
    assert table["alone"][0] == pytest.approx(X[0, 0, 0] ** 2 / (X**2).sum())


@pytest.mark.parametrize("decompose", [polyad.cp, polyad.tucker])
def test_slice_diagnostics_flags_high_residual_and_high_leverage(decompose):
    data = mask_random_entries(X, 0.1)
    data[4] += 0.2 * draw_normal(7, (12, 10))
    data[9] = 10 * TRUTH.to_tensor()[9]
    data[20] = np.nan
    model = decompose(data, 3)
    table = polyad.slice_diagnostics(model, data)
    A = model.factors[0]
    errors = np.nansum((data - model.to_tensor()) ** 2, axis=(1, 2))
    np.testing.assert_allclose(table.leverage.fillna(0), np.diag(A @ np.linalg.pinv(A)), atol=1e-12)
    np.testing.assert_allclose(table.squared_error.fillna(0), errors)
    assert table.n_observed.tolist() == (~np.isnan(data)).sum(axis=(1, 2)).tolist()
    assert table.query("high_residual").index.tolist() == [4]
    assert table.high_leverage[9]
    assert table.leverage.isna().sum() == 1


@pytest.mark.parametrize("missing", [0, 0.3])
def test_explained_variance_matches_leave_one_component_out(missing):
    data = mask_random_entries(make_unimodal_cp((9, 10, 11), 3, 20)[0], missing)
    fit = polyad.cp(data, 3)
    observed = ~np.isnan(data)
    terms = np.array(
        [reference.build_cp_tensor(w, fit.factors)[observed] for w in np.diag(fit.weights)]
    ).T
    errors_without_component = [
        np.linalg.lstsq(np.delete(terms, r, 1), data[observed])[1][0] for r in range(3)
    ]
    table = polyad.explained_variance(fit, data) * fit.norm**2
    np.testing.assert_allclose(table["share"], (terms**2).sum(axis=0))
    np.testing.assert_allclose(
        table["unique"] + compute_observed_error(data, fit.to_tensor()),
        errors_without_component,
        1e-6,
    )
