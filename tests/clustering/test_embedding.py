"""Clustering on the rows of a factor matrix (`on="factor"`)."""

import json

import numpy as np
import pytest
from sklearn.metrics import normalized_mutual_info_score

import polyad
from tests.support.cli import invoke_cli_unchecked
from tests.support.clusters import make_clustered_tensor, make_nuisance_tensor

parametrize_centroids = pytest.mark.parametrize("centroids", ["tucker", "rank-one"])


@parametrize_centroids
@pytest.mark.parametrize("field", ["real", "complex"])
def test_cluster_on_factor_recovers_labels_under_strong_nuisance(field, centroids):
    X, labels = make_nuisance_tensor(0, field)
    assert normalized_mutual_info_score(labels, polyad.cluster(X, 4, mode=0).labels) < 0.2
    clustering = polyad.cluster(X, 4, mode=0, on="factor", centroids=centroids)
    assert normalized_mutual_info_score(labels, clustering.labels) > 0.7
    np.testing.assert_array_equal(clustering.predict(X), clustering.labels)
    np.testing.assert_array_equal(clustering.predict(1e100 * X[:7]), clustering.labels[:7])
    model = clustering.centroids.take(clustering.labels, 0)
    assert (
        clustering.lower_bound
        <= clustering.squared_error
        == pytest.approx(np.linalg.norm(X - model) ** 2)
    )


def test_cluster_on_factor_accepts_missing_entries_and_rank_deficient_data():
    X, labels = make_clustered_tensor((8, 30, 9), 1, "real")
    X[np.random.default_rng(0).random(X.shape) < 0.1] = X[2] = X[:, -1] = np.nan
    clustering = polyad.cluster(X, 3, mode=1, on="factor")
    np.testing.assert_array_equal(clustering.labels, [*labels[:-1], -1])
    np.testing.assert_array_equal(clustering.predict(X), clustering.labels)
    for constant in np.zeros((6, 2)), np.ones((6, 2)):
        assert polyad.cluster(constant, 3, mode=0, on="factor").n_clusters == 3
    with pytest.raises(polyad.InputError, match="on must be one of"):
        polyad.cluster(X, 3, mode=1, on="scores")


def test_cluster_on_factor_recovers_faces_under_varying_illumination(data_directory):
    faces = np.load(data_directory / "yaleb.npz")
    clustering = polyad.cluster(faces["X"], 38, mode=0, on="factor")
    assert normalized_mutual_info_score(faces["labels"], clustering.labels) >= 0.48


def test_saved_factor_clustering_predicts_original_labels(tmp_path):
    X = make_nuisance_tensor(0)[0]
    input_path = tmp_path / "x.npy"
    np.save(input_path, X)
    for _ in range(2):
        options = "--n-clusters", 4, "--mode", 0, "--on", "factor", "--json"
        output = json.loads(
            invoke_cli_unchecked("cluster", input_path, *options, "--out", tmp_path / "c.npz")
        )
    assert output["on"] == "factor"
    assert polyad.load_fit(tmp_path / "c.npz").predict(X).tolist() == output["labels"]
    assert polyad.sklearn.TensorKMeans(4, on="factor").fit(X).clustering_.on == "factor"
