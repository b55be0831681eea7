"""The `parafac2` command."""

import json

import numpy as np
import pytest

import polyad
from tests.support.cli import invoke_cli_unchecked
from tests.support.parafac2 import make_parafac2_slices

NOISY_SLICES = make_parafac2_slices(noise=0.01)[0]


def test_parafac2_command_selects_rank_and_writes_outputs(tmp_path):
    X = np.array(
        [np.pad(x, [(0, 24 - len(x)), (0, 0)], constant_values=np.nan) for x in NOISY_SLICES]
    )
    input_path = tmp_path / "x.npy"
    np.save(input_path, X.T)
    options = "--mode", 2, "--shifting", 1, "--nonnegative", "--error-bars", "--json"
    outputs = "--out", tmp_path / "fit.csv", "--report", tmp_path / "report.html"
    output = json.loads(invoke_cli_unchecked("parafac2", input_path, *options, *outputs))
    expected = polyad.parafac2(NOISY_SLICES, 2, constraints="nonnegative")
    np.testing.assert_allclose(output["scores"], expected.scores, atol=1e-3)
    assert output["rank_choice"]["rank"] == 2
    assert {path.stem[-1] for path in tmp_path.glob("fit_intervals*")} == {"0", "2"}
    assert "2 components explain" in (tmp_path / "report.html").read_text("utf-8")
    with pytest.raises(
        polyad.InputError, match="--shifting must differ from the mode of the samples"
    ):
        invoke_cli_unchecked("parafac2", input_path, "--shifting", 0)
