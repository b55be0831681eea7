"""Loading of runs of unequal length with `ragged=`."""

import json

import numpy as np
import pandas as pd
import pytest

import polyad
from tests.support.cli import invoke_cli_unchecked
from tests.support.parafac2 import make_parafac2_slices

NOISY_SLICES = make_parafac2_slices(noise=0.01)[0]


def write_runs(time_axes, directory):
    """Write one CSV file per time axis, with a peak at time 10, and return the DataFrames."""
    frames = [
        pd.DataFrame(np.outer(np.exp(-((times - 10) ** 2) / 4), [0.5, 0.7, 0.1]), times, [7, 8, 9])
        for times in time_axes
    ]
    for number, frame in enumerate(frames):
        frame.to_csv(directory / f"{number}.csv")
    return frames


@pytest.mark.parametrize("kind", ["directory", "workbook"])
@pytest.mark.parametrize("times", ["shared", "staggered", "unaligned"])
def test_load_reads_unequal_runs_from_directory_or_workbook(kind, times, tmp_path):
    starts = {"shared": lambda k: 0.5, "staggered": lambda k: k / 2, "unaligned": lambda k: k / 100}
    frames = {
        f"run {k}": pd.DataFrame(x, starts[times](k) + np.arange(len(x)) / 2, 40 + np.arange(15))
        for k, x in enumerate(NOISY_SLICES)
    }
    if kind == "directory":
        path = tmp_path / "runs"
        path.mkdir()
        for name, frame in frames.items():
            frame.to_csv(path / f"{name}.csv")
    else:
        path = tmp_path / "runs.xlsx"
        with pd.ExcelWriter(path) as workbook:
            for name, frame in frames.items():
                frame.to_excel(workbook, sheet_name=name)
    with pytest.raises(polyad.InputError, match="ragged="):
        polyad.load(path)
    X = polyad.load(path, ragged=1)
    assert ("by their labels" in X.reading["ragged"]) == (times != "unaligned")
    for padded, frame in zip(X.data, frames.values(), strict=True):
        is_observed = ~np.isnan(padded[:, 0])
        np.testing.assert_allclose(padded[is_observed], frame)
        tolerance = 0.1 if times == "unaligned" else 0
        np.testing.assert_allclose(X.coords[X.dims[1]][is_observed], frame.index, atol=tolerance)
    output = json.loads(
        invoke_cli_unchecked("parafac2", path, "--rank", 2, "--nonnegative", "--json")
    )
    expected = polyad.parafac2(NOISY_SLICES, 2, constraints="nonnegative")
    np.testing.assert_allclose(output["scores"], expected.scores, atol=1e-3)


@pytest.mark.parametrize("step", [0.25, -0.25])
@pytest.mark.parametrize("offset", [0, 0.013])
def test_load_aligns_runs_with_ascending_or_descending_times(step, offset, tmp_path):
    times = 10 + step * np.arange(-20, 20)
    write_runs([times, times[3:] + offset], tmp_path)
    X = polyad.load(tmp_path, ragged=1)
    np.testing.assert_allclose(X.coords[X.dims[1]], times, atol=0.02)
    np.testing.assert_allclose(X.data[1, 3:], X.data[0, 3:], atol=0.01)


@pytest.mark.parametrize("from_files", [True, False])
def test_parafac2_warns_about_scans_skipped_within_peak(from_files, tmp_path):
    time_axes = [np.arange(0, 20, 0.25) + k / 100 for k in range(6)]
    time_axes[4] = np.delete(time_axes[4], range(38, 43))
    frames = write_runs(time_axes, tmp_path)
    with pytest.warns(UserWarning, match="missing from a peak"):
        fit = polyad.parafac2(polyad.load(tmp_path, ragged=1) if from_files else frames, 1)
    assert fit.cut_slices == [4]


def test_load_rejects_runs_with_different_sampling_rates(tmp_path):
    write_runs([np.arange(0, 20, step) for step in (0.25, 0.25, 0.5)], tmp_path)
    with pytest.raises(polyad.InputError, match=r"2\.csv is not sampled as .* its step is 0\.5,"):
        polyad.load(tmp_path, ragged=1)
