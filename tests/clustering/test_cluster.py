"""K-means on slices with Tucker or rank-one centroids."""

from itertools import product

import numpy as np
import pytest
from sklearn.metrics import normalized_mutual_info_score

import polyad
from tests.support import reference
from tests.support.clusters import make_clustered_tensor
from tests.support.generators import draw_normal
from tests.support.reference import unfold

parametrize_centroids = pytest.mark.parametrize("centroids", ["tucker", "rank-one"])


@parametrize_centroids
@pytest.mark.parametrize("field", ["real", "complex"])
@pytest.mark.parametrize(
    ("shape", "mode"), [((30, 9), 0), ((20, 8, 9), 0), ((8, 20, 9), 1), ((5, 6, 4, 21), -1)]
)
def test_cluster_recovers_labels_and_predicts_new_slices(shape, mode, field, centroids):
    X, labels = make_clustered_tensor(shape, mode % len(shape), field)
    clustering = polyad.cluster(X, 3, mode=mode, centroids=centroids)
    np.testing.assert_array_equal(clustering.labels, labels)
    assert clustering.squared_error == pytest.approx(
        np.linalg.norm(X - clustering.centroids.take(labels, mode)) ** 2
    )
    assert 0 < clustering.lower_bound <= clustering.squared_error
    X_new, _ = make_clustered_tensor(shape, mode % len(shape), field, seed=1)
    np.testing.assert_array_equal(clustering.predict(X_new.take([2, 0], mode)), [2, 0])
    scaled = polyad.cluster(X * 1e200, 3, mode=mode, centroids=centroids)
    assert scaled.relative_error == pytest.approx(clustering.relative_error)
    np.testing.assert_array_equal(scaled.predict(X_new * 1e200), labels)


def test_cluster_objective_equals_tucker_error_with_indicator_factor():
    X = draw_normal(0, (4, 5, 8))
    slices = unfold(X, 2)
    clustering = polyad.cluster(X, 2, mode=2, ranks=(None, None), n_init=40)
    objectives = {}
    for labels in (np.array([0, *rest]) for rest in product([0, 1], repeat=7) if any(rest)):
        means = np.array([slices[labels == c].mean(axis=0) for c in (0, 1)])
        objective = objectives[tuple(labels)] = np.sum((slices - means[labels]) ** 2)
        indicator = np.eye(2)[labels] / np.sqrt(np.bincount(labels))
        model = reference.build_tucker_tensor(X @ indicator, [np.eye(4), np.eye(5), indicator])
        assert objective == pytest.approx(np.sum((X - model) ** 2))
    assert clustering.squared_error == pytest.approx(objectives[tuple(clustering.labels)])
    assert clustering.squared_error == pytest.approx(min(objectives.values()))
    # Relaxing the indicator to any orthonormal factor gives the bound.
    assert clustering.lower_bound == pytest.approx(polyad.tucker(X, (None, None, 2)).squared_error)


@pytest.mark.parametrize("options", [{"ranks": (2, 3)}, {"centroids": "rank-one"}])
def test_cluster_decreases_error_and_assigns_nearest_structured_centroid(options):
    X = draw_normal(0, (6, 7, 60))
    clustering = polyad.cluster(X, 5, mode=2, **options)
    assert len(clustering.history) > 1
    assert (np.diff(clustering.history) <= 0).all()
    distances = ((X[..., None] - clustering.centroids[:, :, None]) ** 2).sum(axis=(0, 1))
    np.testing.assert_array_equal(clustering.labels, distances.argmin(axis=1))
    np.testing.assert_array_equal(clustering.predict(X), clustering.labels)
    if "ranks" in options:
        assert [np.linalg.matrix_rank(unfold(clustering.centroids, mode)) for mode in (0, 1)] == [
            2,
            3,
        ]
        relaxed = polyad.tucker(X, (2, 3, 5))
    else:
        assert (np.linalg.matrix_rank(np.moveaxis(clustering.centroids, 2, 0)) == 1).all()
        relaxed = polyad.cp(X, 5, constraints={2: "orthogonal"})
    assert clustering.lower_bound <= relaxed.squared_error <= clustering.squared_error


@parametrize_centroids
@pytest.mark.parametrize(
    "X",
    [np.zeros((6, 3, 3)), np.ones((6, 3, 3), "f"), np.repeat([np.eye(3)[0], np.eye(3)[1]], 3, 0)],
)
@pytest.mark.parametrize("n_clusters", [4, 6])
def test_cluster_leaves_no_cluster_empty_with_duplicate_slices(X, n_clusters, centroids):
    clustering = polyad.cluster(X, n_clusters, mode=0, centroids=centroids)
    assert set(clustering.labels) == set(range(n_clusters))
    assert clustering.relative_error < 1e-6


@pytest.mark.parametrize(
    ("name", "n_clusters", "kmeans_score"),
    [("att_faces_112x92", 40, 0.85), ("binalpha", 26, 0.59), ("mnist_1000", 10, 0.49)],
)
def test_cluster_matches_pixel_kmeans_on_images(data_directory, name, n_clusters, kmeans_score):
    stored = np.load(data_directory / f"{name}.npz")
    clusterings = (polyad.cluster(stored["X"], n_clusters, mode=2, rng=seed) for seed in range(3))
    scores = [
        normalized_mutual_info_score(stored["labels"], clustering.labels)
        for clustering in clusterings
    ]
    assert np.mean(scores) >= kmeans_score - 0.01


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_clusters": 6}, "only 5 slices"),
        ({"n_clusters": 0}, "n_clusters"),
        ({"mode": 3}, "mode"),
        ({"centroids": "mean"}, "centroids"),
        ({"ranks": (2, 9)}, "above"),
        ({"ranks": 2, "centroids": "rank-one"}, "ranks"),
    ],
)
def test_cluster_rejects_invalid_options(options, message):
    with pytest.raises(polyad.InputError, match=message):
        polyad.cluster(draw_normal(0, (3, 4, 5)), **{"n_clusters": 2, "mode": 2, **options})


def test_predict_rejects_mismatched_slice_shape():
    with pytest.raises(polyad.InputError, match="3, 4, any"):
        polyad.cluster(draw_normal(0, (3, 4, 5)), 2, mode=2).predict(np.ones((3, 4)))


def test_cluster_lower_bound_is_valid_with_many_clusters():
    X = np.einsum("ik,jk->ijk", draw_normal(0, (330, 100)), draw_normal(1, (4, 100)))
    clustering = polyad.cluster(X, 100, mode=2, centroids="rank-one", n_init=1)
    assert clustering.lower_bound <= clustering.squared_error < 1e-20


def test_cluster_centroids_converge_when_labels_never_change():
    X = draw_normal(0, (12, 12, 6))
    tucker_error = polyad.tucker(X, (3, 3, None)).squared_error
    assert polyad.cluster(X, 6, mode=2, ranks=3).squared_error < 1.002 * tucker_error


def test_cluster_tolerates_large_offset_and_rejects_extreme_offset():
    X, labels = make_clustered_tensor((30, 8, 9), 0, "real")
    np.testing.assert_array_equal(polyad.cluster(X + 1e5, 3, mode=0).labels, labels)
    with pytest.raises(polyad.InputError, match="Subtract their mean"):
        polyad.cluster(X + 1e8, 3, mode=0)
