"""Preprocessing, validation and scoring from the command line."""

import numpy as np
import pandas as pd
import pytest

import polyad
from tests.support.cli import invoke_cli
from tests.support.dyes import make_dye_scans
from tests.support.generators import make_noisy_cp

pytestmark = pytest.mark.filterwarnings("ignore::polyad.DegeneracyWarning")


def test_cp_command_preprocessing_matches_library(tmp_path):
    X = make_dye_scans(0)[0]
    input_path = tmp_path / "x.nc"
    X.to_netcdf(input_path)
    output = invoke_cli(
        *("cp", input_path, "--rank", 2, "--json"),
        *("--exclude", "site 3, site 5", "--exclude", "site 9"),
        *("--crop", "emission=330:", "--center-across", "sample", "--scale-within", 2),
        *("--constraint", "emission=nonnegative,unimodal"),
    )
    subset = X.drop_sel(sample=["site 3", "site 5", "site 9"]).sel(emission=slice(330, None))
    Z, _ = polyad.preprocess(subset, center_across=0, scale_within=2)
    expected = polyad.cp(Z, 2, constraints={1: ("nonnegative", "unimodal")})
    assert np.array(output["factors"][1]) == pytest.approx(expected.factors[1], abs=1e-6)
    assert output["validation"]["determined"] == [True, True]
    assert min(output["validation"]["congruences"]) > 0.99


@pytest.mark.parametrize(
    "steps",
    [(), ("--center-across", "sample", "--scale-within", "emission"), ("--scale-within", 0)],
)
def test_score_command_applies_preprocessing_of_fit(tmp_path, steps):
    X = make_dye_scans(2)[0]
    X.to_netcdf(tmp_path / "all.nc")
    X[4:7].to_netcdf(tmp_path / "new.nc")
    options = "--rank", 2, "--crop", "1=330:500", *steps
    invoke_cli("cp", tmp_path / "all.nc", *options, "--out", tmp_path / "a.npz")
    invoke_cli("score", tmp_path / "a.npz", tmp_path / "new.nc", "--out", tmp_path / "s.csv")
    table = pd.read_csv(tmp_path / "s.csv", index_col="sample")
    assert table.index.tolist() == ["site 4", "site 5", "site 6"]
    expected = polyad.load_fit(tmp_path / "a.npz").scores()[4:7]
    assert table[["score_0", "score_1"]].to_numpy() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--exclude", "site 99"], "no 'site 99'"),
        (["--crop", "emission"], "--crop must look like"),
        (["--crop", "emission=1:2"], "leaves nothing"),
        (["--constraint", "colour=unimodal"], "no mode named 'colour'"),
        (["--rank", 2, "--criterion", "held-out"], "not both"),
    ],
)
def test_cp_command_rejects_invalid_study_options(tmp_path, options, message):
    make_dye_scans(0)[0].to_netcdf(tmp_path / "x.nc")
    with pytest.raises(polyad.InputError, match=message):
        invoke_cli("cp", tmp_path / "x.nc", *options)


def test_score_command_uses_saved_sample_mode_and_accepts_single_sample(tmp_path):
    X = make_noisy_cp((7, 6, 9), 2, 40)[0]
    np.save(tmp_path / "all.npy", X)
    np.save(tmp_path / "one.npy", X[..., 4])
    fit_path = tmp_path / "a.npz"
    invoke_cli("cp", tmp_path / "all.npy", "--mode", 2, "--rank", 2, "--out", fit_path)
    expected = polyad.load_fit(fit_path).scores(2)
    for name, expected_scores in (("all.npy", expected), ("one.npy", expected[[4]])):
        output = invoke_cli("score", fit_path, tmp_path / name, "--json")
        assert np.array(output["scores"]) == pytest.approx(expected_scores, abs=1e-4)
