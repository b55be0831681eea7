"""Reading of EEM and absorbance files as instruments export them."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import polyad
from polyad import InputError, eem
from tests.support.eem import EMISSION, EXCITATION, SCAN, format_matrix, format_rows, label_scans

CARY_EXPORT = format_rows(
    [[c for x in EXCITATION for c in (f"a1_EX_{x:.2f}", "")], ["Wavelength", "Intensity"] * 16]
)
CARY_EXPORT += format_rows(
    [c for value in row for c in (e, value)] for e, row in zip(EMISSION, SCAN, strict=True)
)
EXPORTS = {
    "comma-separated": format_matrix(),
    "transposed": format_matrix(SCAN.T, EXCITATION, EMISSION),
    "zero in the corner": format_matrix(corner=[0]),
    "no corner": format_matrix(corner=[], sep=" "),
    "decimal commas": format_matrix(sep=";").replace(".", ",").replace("\n", ";\r\n;;\r\n"),
    "in the second column": "".join(f",{line}\n" for line in format_matrix().splitlines()),
    "titles": 'é "open\nStart:\t250.0 nm\n2024\n\n' + format_matrix(sep="\t"),
    "descending, with units": format_rows(
        [["Sample - Blank", *EXCITATION[::-1]], ["nm"], ["Normalized by 7"]], "\t"
    )
    + format_rows(np.c_[EMISSION, SCAN[:, ::-1]], "\t"),
    "paired, with a log": CARY_EXPORT + "\na1_EX_250.00,\nStart (nm)  300.00\n3-D Mode  ON\n",
    "named rows": format_rows(
        [["Start", *EXCITATION + 4], ["Fixed/Offset", *EXCITATION], ["Temp", *EXCITATION / 10]], ";"
    )
    + format_rows(np.c_[EMISSION, SCAN], ";"),
    "stacked": format_rows(np.c_[np.tile(EMISSION, len(EXCITATION)), SCAN.T.ravel()], "\t"),
}


@pytest.mark.parametrize("layout", EXPORTS)
def test_read_returns_same_scan_for_every_export_layout(layout, tmp_path):
    path = tmp_path / "s0.TXT"
    path.write_bytes(EXPORTS[layout].encode("cp1252"))
    X = eem.read(path, excitation=EXCITATION if layout == "stacked" else None)
    xr.testing.assert_allclose(X.drop_vars("folder"), label_scans([SCAN]))


def test_read_accepts_workbook(tmp_path):
    pd.DataFrame(SCAN, EMISSION, EXCITATION).to_excel(tmp_path / "a.xlsx")
    assert_allclose(eem.read(tmp_path)[0], SCAN)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (format_matrix()[:-40], "line 67 has .* truncated"),
        (format_matrix().replace("\n304.0,", "\n304.0,over"), "line 3: 'over"),
        (format_matrix().replace("\n304.0,", "\n300.0,"), "only once"),
        ("250,#DIV/0!\n251,1\n252,1\n", "line 1: '#DIV"),
        (format_rows(np.c_[EMISSION, SCAN]), "no line with a wavelength"),
        (format_matrix(np.ones((16, 16)), EXCITATION, EXCITATION), "rows='emission'"),
        (EXPORTS["stacked"], "16 emission scans.*excitation="),
        ("", "no rows of numbers"),
    ],
    ids=range(8),
)
def test_read_rejects_corrupted_or_ambiguous_file(text, message, tmp_path):
    path = tmp_path / "a.csv"
    path.write_text(text)
    with pytest.raises(InputError, match=message):
        eem.read(path)


def test_read_crops_or_pads_unequal_scans_on_request(tmp_path):
    (tmp_path / "a.csv").write_text(format_matrix(SCAN[2:], EMISSION[2:]))
    (tmp_path / "b.csv").write_text(format_matrix(SCAN[:, :-1], EMISSION, EXCITATION[:-1]))
    with pytest.raises(InputError, match=r"'b' is 66 .*unequal='crop'"):
        eem.read(tmp_path)
    assert_allclose(eem.read(tmp_path, unequal="crop"), [SCAN[2:, :-1]] * 2)
    expected = np.array([SCAN, SCAN])
    expected[0, :2] = expected[1, :, -1] = np.nan
    assert_allclose(eem.read(tmp_path, unequal="pad"), expected)
    with pytest.raises(InputError, match=r"polyad\.eem\.read"):
        polyad.load(tmp_path)


def test_read_absorbance_accepts_wide_table_and_extra_columns(tmp_path):
    (tmp_path / "t.csv").write_text("Day 1\nnm,a,b\n251,1,3\n250,2,4\n")
    (tmp_path / "c.dat").write_text("Wavelength\tI1\tAbs\tT\n250\t9\t5\t9\n251\t9\t6\t9\n")
    absorbance = eem.read_absorbance(tmp_path).to_pandas().T.to_dict("list")
    assert absorbance == {"a": [2, 1], "b": [4, 3], "c": [5, 6]}


@pytest.mark.parametrize(
    ("name", "shape", "index", "value"),
    [
        ("instruments/aqualog.dat", (1, 250, 113), (124, 2), 3.6999448),
        ("instruments/hitachi_f7000.TXT", (1, 31, 21), (15, 11), 94.01),
        ("instruments/shimadzu_rf6000.txt", (1, 301, 61), (150, 30), 710.846),
        ("instruments/edinburgh_f900.txt", (1, 19, 2), (10, 1), 3),
        ("instruments/shimadzu_stacked.TXT", (1, 181, 45), (91, 3), 0.000374),
        ("vendor", (2, 186, 47), (1, 2), 10.37022877),
        ("eem/tab", (3, 116, 43), (1, 0), 7042.07421),
    ],
)
def test_read_returns_expected_values_for_real_instruments(
    name, shape, index, value, data_directory
):
    X = eem.read(data_directory.parent / "files" / name, excitation=range(230, 451, 5))
    assert X.shape == shape
    assert X.values[0][index] == pytest.approx(value)
