"""Detection of container memory limits and of the number of cores."""

import os

import numpy as np
import pytest

import polyad
from polyad import checks, threads


def test_memory_check_uses_container_limit(monkeypatch, tmp_path):
    (tmp_path / "limited").write_text("300000000\n")
    (tmp_path / "unlimited").write_text("max\n")
    monkeypatch.setattr(
        checks, "CONTAINER_LIMITS", [tmp_path / name for name in ("unlimited", "limited", "absent")]
    )
    with pytest.raises(polyad.InputError, match=r"has 0\.3 GB"):
        polyad.random_model((400, 400, 400), 1).to_tensor()


def test_load_returns_dask_array_for_file_above_container_limit(monkeypatch, tmp_path):
    limit_file = tmp_path / "limit"
    limit_file.write_text("600000000\n")
    monkeypatch.setattr(checks, "CONTAINER_LIMITS", [limit_file])
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", float, (340, 340, 340))
    assert checks.get_array_library(polyad.load(tmp_path / "x.npy").data) == "dask"


def test_core_count_uses_environment_or_cpu_count_for_unknown_blas(monkeypatch):
    monkeypatch.setattr(threads.thread_budget._blas, "lib_controllers", [])
    monkeypatch.setattr(os, "cpu_count", lambda: 6)
    for omp_num_threads, expected in (("", 6), ("3", 3)):
        monkeypatch.setenv("OMP_NUM_THREADS", omp_num_threads)
        with threads.thread_budget.acquire_threads():
            assert threads.thread_budget.thread_count == expected
