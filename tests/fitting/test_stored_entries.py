"""Fits of sparse arrays whose stored entries are the observations, and `predict`."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import coo_array

import polyad
from tests.support.generators import (
    draw_normal,
    make_noisy_cp,
    make_unimodal_cp,
    mask_random_entries,
)

X, _ = make_noisy_cp((12, 13, 14), 3, 15)


def to_observed_entries(data):
    """Return a COO array that stores the entries of `data` that are not NaN."""
    indices = np.nonzero(~np.isnan(data))
    return coo_array((data[indices], indices), shape=data.shape)


@pytest.mark.parametrize(
    ("decompose", "options"),
    [(polyad.cp, {}), (polyad.cp, {"constraints": "nonnegative"}), (polyad.tucker, {})],
)
def test_fit_of_stored_entries_matches_dense_fit(decompose, options):
    data = mask_random_entries(make_unimodal_cp((15, 16, 17), 3, 25)[0], 0.6)
    data[0, 0, 0] = 0
    data[:, 3] = np.nan
    dense_fit = decompose(data, 3, **options)
    sparse_fit = decompose(to_observed_entries(data), 3, mask="stored", **options)
    assert sparse_fit.squared_error == pytest.approx(dense_fit.squared_error, rel=1e-4)
    assert (sparse_fit.unobserved, sparse_fit.layout.n_missing) == ({1: (3,)}, np.isnan(data).sum())
    certificate = polyad.certify(sparse_fit, to_observed_entries(data), mask="stored")
    assert certificate.relative_error == pytest.approx(sparse_fit.relative_error)
    with pytest.raises(polyad.InputError, match="same mask"):
        polyad.certify(sparse_fit, to_observed_entries(data))
    pd.testing.assert_frame_equal(
        polyad.slice_diagnostics(dense_fit, to_observed_entries(data), mask="stored"),
        polyad.slice_diagnostics(dense_fit, data),
    )


def test_cp_rejects_stored_mask_for_dense_array():
    with pytest.raises(polyad.InputError, match='"stored" if X is sparse'):
        polyad.cp(X, 2, mask="stored")


def test_cp_completes_long_table_without_densifying(tmp_path):
    rng = np.random.default_rng(0)
    shape = (900, 800, 700)
    true_model = polyad.CPModel(None, [rng.uniform(0.2, 1, (size, 2)) for size in shape])
    flat_indices = rng.choice(np.prod(shape), 81_000, replace=False)
    indices = np.array(np.unravel_index(flat_indices, shape))
    training_indices, test_indices = np.split(indices, [80_000], axis=1)
    table = pd.DataFrame(
        dict(zip("ijk", training_indices, strict=True))
        | {"value": true_model.entries(training_indices)}
    )
    path = tmp_path / "long.csv"
    table.to_csv(path, index=False)
    loaded = polyad.load(path)
    polyad.cp(loaded, 1, max_iter=100)  # Compile the kernels before memory is traced.
    tracemalloc.start()
    fit = polyad.cp(loaded, 2)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 400 * len(table)
    factor_rows = [
        factor[index] for factor, index in zip(true_model.factors, test_indices, strict=True)
    ]
    expected = np.prod(factor_rows, axis=0).sum(axis=1)
    np.testing.assert_allclose(fit.predict(test_indices.T), expected, rtol=1e-6)


@pytest.mark.parametrize(("decompose", "rank"), [(polyad.cp, 3), (polyad.tucker, (3, None, 2))])
def test_predict_matches_entries_of_dense_model(decompose, rank):
    data = mask_random_entries(X * (1 + 1j), 0.2)
    data[2] = np.nan
    fit = decompose(data, rank)
    model_tensor = fit.to_tensor()
    model_tensor[2] = np.nan
    indices = np.nonzero(np.isnan(data))
    for query, expected in [
        (indices, model_tensor[indices]),
        (np.transpose(indices), model_tensor[indices]),
        ((1, -2, 3), model_tensor[1, -2, 3]),
        (np.ix_([0, 2], [1, 4, 5], [6]), model_tensor[np.ix_([0, 2], [1, 4, 5], [6])]),
        (np.zeros((0, 3), int), np.zeros(0)),
    ]:
        np.testing.assert_allclose(fit.predict(query), expected, atol=1e-12)
    for query in [(1, 2), (1, 2, 14), np.ones((4, 3)), ([1, 2], [1, 2, 3], 0)]:
        with pytest.raises(polyad.InputError, match="indices"):
            fit.predict(query)


@pytest.mark.parametrize("field", ["real", "complex"])
def test_cp_recovers_zero_mean_components_from_few_entries(field):
    true_model = polyad.random_model((900, 900, 150), 4, field=field, rng=0)
    rng = np.random.default_rng(1)
    flat_indices = rng.choice(900 * 900 * 150, 110_000, replace=False)
    indices = np.array(np.unravel_index(flat_indices, true_model.shape))
    data = coo_array((true_model.entries(indices), tuple(indices)), true_model.shape)
    fit = polyad.cp(data, 4, mask="stored")
    assert (polyad.factor_match_score(true_model, fit) > 0.9999, fit.n_starts) == (True, 1)


def test_stored_entries_accept_sparse_weights_and_reject_duplicates():
    data = mask_random_entries(X, 0.5)
    weights = np.exp(draw_normal(0, X.shape))
    sparse_weights = to_observed_entries(mask_random_entries(weights, 0.5))
    reversed_weights = coo_array(
        (sparse_weights.data[::-1], tuple(index[::-1] for index in sparse_weights.coords)), X.shape
    )
    fit = polyad.cp(to_observed_entries(data), 3, mask="stored", entry_weights=reversed_weights)
    expected = polyad.cp(data, 3, entry_weights=weights)
    assert fit.squared_error == pytest.approx(expected.squared_error, rel=1e-5)
    with pytest.raises(polyad.InputError, match="more than once"):
        polyad.cp(coo_array(([1, 2], ([0, 0], [1, 1]))), 1, mask="stored")
