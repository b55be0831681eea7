"""Certificates, rank selection, diagnostics and clustering with missing entries."""

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

import polyad
from tests.support.generators import draw_normal, make_noisy_cp, mask_random_entries
from tests.support.reference import compute_observed_error

COMPLETE_DATA, TRUE_MODEL = make_noisy_cp((12, 13, 14), 3, 30)
X = mask_random_entries(COMPLETE_DATA, 0.3)


def test_certify_requires_mask_of_fit():
    fit = polyad.cp(COMPLETE_DATA, 3, mask=~np.isnan(X))
    with pytest.raises(polyad.InputError, match="same mask"):
        polyad.certify(fit, COMPLETE_DATA)
    assert polyad.certify(fit, X).relative_error == pytest.approx(fit.relative_error)
    assert polyad.certify(fit, COMPLETE_DATA, mask=True).gap > 0


def test_bounds_are_valid_and_omit_upper_bound():
    for fit, compute_bounds in (
        (polyad.cp(X, 3), polyad.cp_bounds),
        (polyad.tucker(X, 3), polyad.tucker_bounds),
    ):
        certificate = polyad.certify(fit, X, tighten=True)
        assert compute_bounds(X, 3).upper is None
        assert compute_bounds(X, 3).lower <= certificate.lower_bound < fit.squared_error
        assert certificate.relative_error == pytest.approx(fit.relative_error)
        assert "missing values" in repr(certificate)


@pytest.mark.parametrize("seed", range(4))
def test_select_rank_recovers_true_rank(seed):
    rank = 2 + seed
    complete, _ = make_noisy_cp((20, 22, 24), rank, 20, seed, weights=np.ones(rank))
    data = mask_random_entries(complete, 0.2 * seed + 0.1)
    data[3] = np.nan
    choice = polyad.select_rank(data)
    assert (choice.rank, choice.evidence[0].upper, choice.fit.unobserved) == (rank, None, {0: (3,)})
    assert all((row.lower or 0) < row.relative_error for row in choice.evidence)
    assert polyad.select_rank(data, max_relative_error=0.11).rank == rank


def test_core_consistency_fits_core_to_observed_entries():
    fit = polyad.cp(X, 2)
    observed = ~np.isnan(X)
    design = np.kron(np.kron(fit.scores(0), fit.factors[1]), fit.factors[2])[observed.ravel()]
    core_error = np.linalg.lstsq(design, X[observed])[0] - np.eye(8)[0] - np.eye(8)[7]
    assert 100 - polyad.core_consistency(fit, X) == pytest.approx(
        50 * core_error @ core_error, rel=1e-5
    )


@pytest.mark.parametrize("centroids", ["tucker", "rank-one"])
def test_cluster_recovers_true_labels(centroids):
    true_labels = np.arange(60) % 4
    means = np.einsum("ik,jk->kij", draw_normal(0, (9, 4)), draw_normal(1, (8, 4)))
    data = mask_random_entries(means[true_labels] + 0.2 * draw_normal(2, (60, 9, 8)), 0.5)
    data[7] = np.nan
    data[:, 2] = np.nan
    clustering = polyad.cluster(data, 4, mode=0, centroids=centroids)
    assert (clustering.labels[7], clustering.lower_bound) == (-1, None)
    assert adjusted_rand_score(np.delete(true_labels, 7), np.delete(clustering.labels, 7)) == 1
    assert clustering.squared_error == pytest.approx(
        compute_observed_error(data, clustering.centroids[clustering.labels])
    )
    np.testing.assert_array_equal(clustering.predict(data), clustering.labels)
