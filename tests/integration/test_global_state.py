"""Independence from global state: seeds, warning filters, imports, caches and core count."""

import subprocess
import sys
import warnings

import numpy as np
import threadpoolctl

import polyad
from tests.support.generators import make_unimodal_cp


def test_add_noise_and_random_model_are_reproducible_only_with_rng():
    def draw_arrays(**options):
        noisy_data = polyad.add_noise(np.ones((3, 3)), 0, **options)
        model = polyad.random_model((3, 3), 1, **options)
        return noisy_data, model.to_tensor()

    assert (np.array(draw_arrays()) != np.array(draw_arrays())).all()
    np.testing.assert_array_equal(draw_arrays(rng=4), draw_arrays(rng=4))


def test_inner_fits_do_not_modify_warning_filters(monkeypatch):
    X = polyad.add_noise(np.indices((6, 2, 2)).sum(axis=0) % 3 == 1, 30, rng=0)
    calls = [
        lambda: polyad.select_rank(X),
        lambda: polyad.split_half(X, 3, max_iter=2),
        lambda: polyad.simulate((3, 3, 3), 2, n_runs=1, n_jobs=1, max_iter=2),
    ]
    for call in calls:
        call()  # Libraries may set filters when first imported.
    filtered_categories = set()
    original_simplefilter = warnings.simplefilter

    def record_filter(*arguments):
        filtered_categories.add(arguments[-1])
        original_simplefilter(*arguments)

    monkeypatch.setattr(warnings, "simplefilter", record_filter)
    for call in calls:
        call()
    assert not {polyad.ConvergenceWarning, polyad.DegeneracyWarning} & filtered_categories


def test_unconstrained_cp_imports_neither_numba_nor_pandas():
    script = (
        "import polyad, numpy, sys; polyad.cp(numpy.random.rand(9, 9, 9), 3); print(*sys.modules)"
    )
    module_names = subprocess.check_output(
        [sys.executable, "-W", "ignore", "-c", script], text=True
    )
    assert not {"numba", "pandas"} & set(module_names.split())


def test_kernels_compile_without_writable_cache(monkeypatch):
    from polyad.compiled import compile_kernel  # noqa: PLC0415

    monkeypatch.setattr("numba.core.caching.CacheImpl._locator_classes", [])
    assert compile_kernel(lambda x: x + 1)(1) == 2


def test_results_are_bitwise_equal_for_any_thread_count():
    X = make_unimodal_cp((150, 90, 80), 4, 15)[0]
    X[:, :20, :10] = np.nan
    results = []
    for thread_count in (1, 2):
        with threadpoolctl.threadpool_limits(thread_count):
            fits = [polyad.cp(X[:, 20:], 4), *polyad.split_half(X, 4, n_splits=1).fits]
        results.append(np.vstack([fit.factors[2] for fit in fits]))
    np.testing.assert_array_equal(*results)
