"""Clustering beside k-means on the pixels, and on slices against on the factor."""

import statistics
from functools import partial

import numpy as np

import polyad
from benchmarks.requirements import import_optional, load_dataset, load_tensor, skip_if_unavailable
from benchmarks.tables import Table
from benchmarks.timing import SEEDS, measure_median_seconds, time_call

CLUSTER_COUNTS = {"att_faces_112x92": 40, "binalpha": 26, "mnist_1000": 10}
SAMPLE_MODES = {"yaleb": 0, "att_faces": 2, "binalpha": 2, "mnist_1000": 2}


def compute_nmi(dataset_name, labels):
    """Return the normalised mutual information of `labels` with the data set's classes."""
    metrics = import_optional("sklearn.metrics")
    return metrics.normalized_mutual_info_score(load_dataset(dataset_name)["labels"], labels)


def prepare_slice_clustering(dataset_name, _seed):
    return partial(polyad.cluster, load_tensor(dataset_name), CLUSTER_COUNTS[dataset_name], mode=2)


def prepare_class_clustering(dataset_name, on, _seed):
    """Return the clustering of the data as stored, into as many clusters as it has classes."""
    dataset = load_dataset(dataset_name)
    cluster_count, mode = len(set(dataset["labels"])), SAMPLE_MODES[dataset_name]
    return partial(polyad.cluster, dataset["X"], cluster_count, mode=mode, on=on)


def compare_with_kmeans(dataset_name, cluster_count):
    """Return the cells of one row: the time and NMI of polyad and of k-means, and their ratio."""
    X, kmeans = load_tensor(dataset_name), import_optional("sklearn.cluster").KMeans
    pixels = np.ascontiguousarray(X.reshape(-1, X.shape[2]).T)
    cells, times = [], []
    for compute_labels in (
        lambda seed: polyad.cluster(X, cluster_count, mode=2, rng=seed).labels,
        lambda seed: kmeans(cluster_count, n_init=10, random_state=seed).fit_predict(pixels),
    ):
        times.append(measure_median_seconds(partial(compute_labels, 0)))
        scores = [compute_nmi(dataset_name, compute_labels(seed)) for seed in SEEDS]
        cells += [f"{times[-1]:.3g} s", f"{np.mean(scores):.3f}"]
    return *cells, f"{times[1] / times[0]:.1f}×"


def print_kmeans(options):
    table = Table("clustering", "polyad", "NMI", "k-means on pixels", "NMI", "ratio")
    for name, cluster_count in options.select_cases(CLUSTER_COUNTS):
        with skip_if_unavailable(name):
            cells = compare_with_kmeans(name, cluster_count)
            table.print_row(f"{name} into {cluster_count}", *cells)


def print_factor(options):
    table = Table("data", "on", "NMI", "time")
    for name, _ in options.select_cases(SAMPLE_MODES):
        with skip_if_unavailable(name):
            for on in ("slices", "factor"):
                cluster = prepare_class_clustering(name, on, options.seed)
                runs = [time_call(partial(cluster, rng=seed)) for seed in SEEDS]
                score = statistics.median(compute_nmi(name, result.labels) for _, result in runs)
                median_seconds = statistics.median(seconds for seconds, _ in runs)
                table.print_row(name, on, f"{score:.3f}", f"{median_seconds:.2f} s")


TABLES = {"kmeans": print_kmeans, "factor": print_factor}
WORKLOADS = {
    **{f"{name}, on slices": partial(prepare_slice_clustering, name) for name in CLUSTER_COUNTS},
    **{
        f"{name}, on the factor": partial(prepare_class_clustering, name, "factor")
        for name in SAMPLE_MODES
    },
}
