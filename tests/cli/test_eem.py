"""The `eem` command, from raw scans to Fmax tables."""

import numpy as np
import pandas as pd
import pytest

import polyad
from tests.support.cli import invoke_cli
from tests.support.dyes import DYE_EMISSION, DYE_EXCITATION, make_dye_scans
from tests.support.eem import (
    EMISSION,
    EXCITATION,
    SPECTRA,
    WATER_SCATTER,
    format_matrix,
    format_rows,
    label_scans,
)

pytestmark = pytest.mark.filterwarnings("ignore::polyad.DegeneracyWarning")


def write_raw_scans(directory, seed):
    """Write scans with scatter and a blank to `directory`, and return the true amounts."""
    X, amounts = make_dye_scans(seed)
    directory.mkdir()
    water = 0.3 + 80.0 * (abs(DYE_EMISSION[:, None] - DYE_EXCITATION) < 5)
    for name, scan in [*zip(X["sample"].values, X.values + water, strict=True), ("Blank", water)]:
        drift = 1 + 0.2 * np.sin(len(name) + scan[20, 8]) * (scan > 50)
        pd.DataFrame(scan * drift, DYE_EMISSION, DYE_EXCITATION).to_csv(directory / f"{name}.csv")
    return pd.DataFrame(amounts, X["sample"].values)


def test_eem_command_computes_fmax_from_raw_scans(tmp_path):
    amounts = write_raw_scans(tmp_path / "scans", 3)
    new_amounts = write_raw_scans(tmp_path / "later", 4)
    output = invoke_cli("cp", tmp_path / "scans", "--rank", 2, "--no-validate")
    assert "polyad eem" in " ".join(output.split("\n\n")[0].split())
    arguments = "eem", tmp_path / "scans", "--raman-area", 0
    outputs = "--out", tmp_path / "a.csv", "--report", tmp_path / "a.html"
    assert "Every component comes back" in invoke_cli(
        *arguments, *outputs, "--openfluor", tmp_path / "a.txt"
    )
    table = pd.read_csv(tmp_path / "a_fmax.csv", index_col="sample")
    order = np.argsort([np.corrcoef(table[c][amounts.index], amounts[1])[0, 1] for c in table])
    assert table.loc[amounts.index].to_numpy()[:, order] == pytest.approx(amounts.to_numpy(), 0.02)
    assert "subtracted Blank from 16 samples" in (tmp_path / "a.html").read_text("utf-8")
    assert "\nEm\t300\t" in (tmp_path / "a.txt").read_text()
    invoke_cli(*arguments, "--out", tmp_path / "a.npz")
    scored = invoke_cli(
        "eem", tmp_path / "later", "--raman-area", 0, "--fit", tmp_path / "a.npz", "--json"
    )
    assert np.array(scored["fmax"])[:, order] == pytest.approx(
        new_amounts.loc[scored["samples"]].to_numpy(), 0.02
    )
    with pytest.raises(polyad.InputError, match=r"differ in their corrections \(Raman units"):
        invoke_cli("eem", tmp_path / "later", "--raman-area", 2, "--fit", tmp_path / "a.npz")
    with pytest.raises(polyad.InputError, match="polyad eem --fit"):
        invoke_cli("score", tmp_path / "a.npz", tmp_path / "later")


@pytest.mark.parametrize(
    ("suffixes", "options"),
    [
        (("SEM", "BEM", "ABS"), ()),
        (("SEM", "BEM", "ABS"), [f"--path-length=s{index}SEM=1" for index in (1, 2, 3)]),
        (("SEM", "BEM", "ABS"), [f"--blank-of=s{index}SEM=s{index}BEM" for index in (1, 2, 3)]),
        (
            (" - Waterfall Plot Sample", " - Waterfall Plot Blank", " - Abs Spectra Graphs"),
            ("--crop", "emission=440:", "--rayleigh", "30:10,15", "--baseline", "590:600"),
        ),
    ],
)
def test_eem_command_corrects_aqualog_export(suffixes, options, tmp_path):
    directory = tmp_path / "export"
    directory.mkdir()
    wavelengths = np.arange(600, 239, -5)
    for amount in (1, 2, 3):
        absorbance = 0.1 * amount * (wavelengths < 580)
        signal = amount * SPECTRA[0] * 10 * np.sqrt(2 * np.pi) * 10 ** (-0.1 * amount)
        texts = [
            format_matrix(amount * scan[:, ::-1], EMISSION, EXCITATION[::-1], "\t", ["Wavelength"])
            for scan in (signal + WATER_SCATTER, WATER_SCATTER)
        ]
        rows = np.c_[wavelengths, np.ones_like(absorbance), absorbance + 0.01]
        texts.append(format_rows([["Wavelength", "I1", "Abs"], *rows], "\t"))
        for suffix, text in zip(suffixes, texts, strict=True):
            (directory / f"s{amount}{suffix}.dat").write_text(text)
    arguments = "eem", directory, "--rank", 1, "--no-validate", "--out", tmp_path / "a.csv"
    output = " ".join(invoke_cli(*arguments, *options).split())
    table = pd.read_csv(tmp_path / "a_fmax.csv", index_col="sample")
    assert table.to_numpy().ravel() == pytest.approx([1, 2, 3], 1e-3)
    sample, blank, spectrum = (f"s2{suffix}" for suffix in suffixes)
    assert f"{blank} from {sample}" in output
    assert f"{spectrum} for {sample}" in output


@pytest.mark.parametrize("option", ["--excitation=450:230:5", "--raman=1:2:3"])
def test_eem_command_rejects_invalid_range(option, tmp_path):
    with pytest.raises(polyad.InputError, match=f"{option.partition('=')[0]} must"):
        invoke_cli("eem", tmp_path, option)


def test_eem_command_keeps_widths_of_removed_scatter(tmp_path):
    (tmp_path / "scans").mkdir()
    X = polyad.eem.remove_scatter(label_scans([SPECTRA[0], 2 * SPECTRA[0]]), rayleigh=5, raman=5)
    for index, scan in enumerate(X.values):
        (tmp_path / f"scans/s{index}.csv").write_text(format_matrix(scan))
    arguments = "eem", tmp_path / "scans", "--rank", 1, "--no-validate"
    missing_text = f" {int(X.isnull().sum())} entries"
    assert missing_text in invoke_cli(*arguments)
    assert missing_text not in invoke_cli(*arguments, "--raman", 15)


def test_eem_command_reproduces_published_portsurvey_loadings(data_directory):
    output = invoke_cli("eem", data_directory / "portsurvey.npz", "--rank", 6, "--json")
    with np.load(data_directory / "portsurvey.npz") as archive:
        stored = dict(archive)
    published = (
        None,
        [np.ones((1, 6)), stored["published_emission"], stored["published_excitation"]],
    )
    index = polyad.performance_index(published, (None, output["factors"]), skip_mode=0)
    assert 1 - index.errors.max() / 2 >= 0.97
    assert min(output["validation"]["congruences"]) > 0.98


def test_eem_command_does_not_correct_excluded_scan(tmp_path):
    write_raw_scans(tmp_path / "scans", 3)
    (tmp_path / "abs").mkdir()
    for number in range(1, 16):
        (tmp_path / "abs" / f"site {number}.csv").write_text(
            "".join(f"{nm},0.01\n" for nm in range(200, 701, 5))
        )
    arguments = (
        "eem",
        tmp_path / "scans",
        "--rank",
        2,
        "--raman-area",
        0,
        "--absorbance",
        tmp_path / "abs",
        "--path-length",
        1,
    )
    with pytest.raises(polyad.InputError, match="site 0"):
        invoke_cli(*arguments)
    assert invoke_cli(*arguments, "--exclude", "site 0", "--json")["shape"][0] == 15
