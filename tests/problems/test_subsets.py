"""Validation masks and subsets of slices."""

import numpy as np
import pytest
import scipy

from polyad.problems.held_out import sample_held_out_mask
from polyad.problems.input_validation import validate_data
from polyad.problems.parafac2 import LOADINGS_MODE, Parafac2Problem
from tests.support.generators import make_noisy_cp


def test_validation_mask_follows_missing_pattern():
    rng = np.random.default_rng(0)
    observed_fibres = np.broadcast_to(rng.random((40, 1, 8)) < 0.6, (40, 30, 8)) & (
        rng.random((40, 30, 8)) < 0.97
    )
    validation_mask = sample_held_out_mask(observed_fibres, 0.15, rng)
    assert ((validation_mask.any(axis=1, keepdims=True) & observed_fibres) == validation_mask).all()
    observed_runs = np.repeat(rng.random((30, 6, 10)) < 0.8, 12, axis=2)
    for observed in (observed_fibres, observed_runs):
        validation_mask = sample_held_out_mask(observed, 0.15, rng)
        assert 0.08 < validation_mask.sum() / observed.sum() < 0.22
        assert not (validation_mask & ~observed).any()
    assert (validation_mask & np.roll(validation_mask, 1, 2)).sum() > 0.8 * validation_mask.sum()


@pytest.mark.parametrize("kind", ["dense", "missing", "sparse", "stored", "dask", "torch"])
def test_subset_loss_matches_selected_slices_for_every_backend(kind):
    X, truth = make_noisy_cp((6, 5, 4), 2, 10)
    X[abs(X) < 0.3 * X.std()] = np.nan if kind == "missing" else 0
    array = X
    if kind in ("sparse", "stored"):
        array = scipy.sparse.coo_array(X)
    elif kind in ("dask", "torch"):
        array = pytest.importorskip(kind.replace("dask", "dask.array")).asarray(X)
    data = validate_data(array, "stored" if kind == "stored" else None)
    indices = [0, 2, 2, 4]
    factors_t = data.to_problem_factors(*truth.unit_terms())
    factors_t[1] = factors_t[1][:, indices]
    errors = ((X - truth.to_tensor()) * (X != 0 if kind == "stored" else 1))[:, indices]
    loss = (
        data.problem.select_slices(1, np.array(indices)).compute_loss(factors_t)
        * data.data_scale**2
    )
    assert loss == pytest.approx(np.nansum(errors**2))


def test_parafac2_subset_counts_observed_entries_per_column():
    is_missing = np.zeros((5, 3), bool)
    is_missing[:2, 1] = True
    problem = Parafac2Problem(np.ones((5, 3)), np.array([2, 3]), is_missing)
    subset = problem.select_slices(0, np.array([0]))
    assert subset.count_observed_per_slice(LOADINGS_MODE).tolist() == [2, 0, 2]
