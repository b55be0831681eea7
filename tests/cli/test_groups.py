"""The option --groups, and the functions that it reaches."""

import json

import numpy as np
import pytest
import xarray as xr
from typer.testing import CliRunner

import polyad
from polyad.cli.app import app
from polyad.validation.groups import SampleGroups

GROUPS = np.arange(16) % 8
DATA = polyad.add_noise(polyad.random_model((16, 9, 7), 1, rng=0).to_tensor(), 30, rng=1)


@pytest.fixture
def split_groups(monkeypatch):
    """Record the groups of every split into halves."""
    recorded, draw_halves = set(), SampleGroups.draw_halves

    def record_groups(groups, rng):
        recorded.add(tuple(groups.indices))
        return draw_halves(groups, rng)

    monkeypatch.setattr(SampleGroups, "draw_halves", record_groups)
    return recorded


def run_with_groups(directory, command, rows):
    np.save(directory / "X.npy", DATA)
    (directory / "groups.csv").write_text("\n".join(["sample,subject", *rows]))
    options = ["--groups", str(directory / "groups.csv"), "--max-rank", "2", "--error-bars"]
    return CliRunner().invoke(app, [command, str(directory / "X.npy"), *options, "--json"])


def test_cp_command_uses_groups_in_every_step(tmp_path, split_groups):
    result = run_with_groups(tmp_path, "cp", [f"{i},s{GROUPS[i]}" for i in reversed(range(16))])
    assert json.loads(result.stdout)["error_bars"]["groups"] == GROUPS.tolist()
    assert split_groups == {tuple(GROUPS)}


@pytest.mark.parametrize("command", ["cp", "parafac2"])
def test_command_rejects_groups_without_a_sample(tmp_path, command):
    result = run_with_groups(tmp_path, command, [f"{i + 1},s{GROUPS[i]}" for i in range(16)])
    assert "lacks 0" in f"{result.exception} {result.output}"


def test_report_uses_groups_of_a_coordinate(split_groups):
    X = xr.DataArray(DATA, {"subject": ("sample", GROUPS)}, ("sample", "a", "b"))
    polyad.report(polyad.cp(X, 1), X, groups="subject")
    assert split_groups == {tuple(GROUPS)}


def test_select_rank_detects_replicates(split_groups):
    X = polyad.add_noise(DATA[GROUPS], 45, rng=2)
    assert polyad.select_rank(X, max_rank=4).rank == 1
    assert split_groups == {tuple(GROUPS)}
