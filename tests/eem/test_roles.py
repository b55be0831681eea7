"""The roles of files, and the matching of samples with their blanks and absorbance."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from polyad import InputError, eem
from polyad.eem.roles import Role, parse_name
from tests.support.eem import SCAN, WATER_SCATTER, format_matrix, label_scans


@pytest.mark.parametrize(
    ("role", "names"),
    [
        (Role.BLANK, ["Blank2", "dblank_1", "MQBlank", "a - Waterfall Plot Blank", "B1BlankSEM"]),
        (Role.SAMPLE, ["blanket_bog", "Blankenese", "BLANKET", "Bemidji", "slabs", "lakeSEM"]),
        (Role.ABSORBANCE, ["lakeABS", "lake_abs", "blank - Abs Spectra Graphs"]),
        (Role.PROCESSED, ["lakePEM", "a - Sample - Blank Waterfall Plot", "a_blank_subtracted"]),
    ],
)
def test_parse_name_returns_role(role, names):
    for name in names:
        assert (parse_name(name).role, parse_name(name).may_be_blank) == (role, False), name


@pytest.mark.parametrize(
    ("sample_template", "blank_template"),
    [
        ("B1S{}SEM", "B1S{}BEM"),
        ("s{} (01) - Waterfall Plot Sample", "s{} (01) - Waterfall Plot Blank"),
        ("s{}", "Blank_s{}"),
        ("samples/s{}", "blanks/s{}"),
        ("day{}/samples/s", "day{}/blanks/s_blank"),
    ],
)
def test_correct_subtracts_own_blank(sample_template, blank_template, tmp_path):
    for gain in (1, 11):
        for template, signal in [(sample_template, SCAN), (blank_template, 0)]:
            path = tmp_path / f"{template.format(gain)}.dat"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(format_matrix(signal + gain * WATER_SCATTER))
    assert_allclose(eem.correct(eem.read(tmp_path), raman_area=False), [SCAN] * 2, atol=1e-9)


def correct_named_scans(names, **options):
    """Correct scans that are called `names`, and whose intensities equal their indices."""
    values = np.multiply.outer(np.arange(len(names)), np.ones_like(SCAN))
    X = eem.correct(label_scans(values).assign_coords(sample=names), raman_area=False, **options)
    return X[:, 0, 0].to_pandas().to_dict()


def test_correct_never_returns_blank_as_sample():
    assert correct_named_scans(["blank", "blanket_bog"]) == {"blanket_bog": 1}
    names = ["aBEM", "water", "aSEM"]
    assert correct_named_scans(names, blanks="water") == {"aSEM": 1}
    assert correct_named_scans(names, blanks={"aSEM": "water"}) == {"aSEM": 1}
    assert correct_named_scans(names, blanks=False) == {"water": 1, "aSEM": 2}
    with pytest.raises(InputError, match="no blank for 'bSEM'"):
        correct_named_scans(["aBEM", "aSEM", "bSEM"])
    for name in ("Milli-Q", "blk3", "fieldblank"):
        with pytest.raises(InputError, match="may be a blank or a sample"):
            correct_named_scans(["blank", name])
        assert correct_named_scans(["blank", name], blanks="blank") == {name: 1}


def test_read_skips_processed_copy_of_raw_scan(tmp_path):
    for name in ("aSEM", "aPEM", "bPEM"):
        (tmp_path / f"{name}.dat").write_text(format_matrix())
    assert eem.read(tmp_path)["sample"].values.tolist() == ["aSEM", "bPEM"]


def test_correct_matches_reference_value_for_real_aqualog_export(data_directory):
    directory = data_directory.parent / "files/instruments/aqualog_export"
    X = eem.correct(eem.read(directory), absorbance=directory, path_length=1)
    assert X[0].sel(emission=438.694, excitation=350) == pytest.approx(0.0484958, abs=1e-7)
