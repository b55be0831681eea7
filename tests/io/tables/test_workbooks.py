"""Reading of Excel workbooks."""

import numpy as np
import openpyxl
import pandas as pd
import pytest

import polyad
from tests.support.tables import HEADER, ROWS, SIGNAL, STUDY_VALUES


def test_load_reads_worksheet_and_rejects_uncomputed_formula(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes"])
    sheet = workbook.create_sheet("data")
    for row in [["Run 7"], [], HEADER, *ROWS]:
        sheet.append([None, *row])
    workbook.save(tmp_path / "a.XLSX")
    np.testing.assert_array_equal(polyad.load(tmp_path / "a.XLSX"), SIGNAL)
    sheet["E6"] = "=1+1"
    workbook.save(tmp_path / "a.XLSX")
    with pytest.raises(polyad.InputError, match=r"line 6: '=1\+1'"):
        polyad.load(tmp_path / "a.XLSX")


def test_load_rejects_nearly_empty_oversized_sheet(tmp_path):
    workbook = openpyxl.Workbook()
    for row in range(1, 2000):
        workbook.active.cell(row, 16000, 1)
    workbook.save(tmp_path / "a.xlsx")
    with pytest.raises(polyad.InputError, match="nearly all empty"):
        polyad.load(tmp_path / "a.xlsx")


def test_load_stacks_one_sheet_per_sample(tmp_path):
    path = tmp_path / "a.xlsx"
    with pd.ExcelWriter(path) as workbook:
        pd.DataFrame({"Notes": ["Run twice"]}).to_excel(workbook, sheet_name="about", index=False)
        for name, values in zip("hgfedcba", STUDY_VALUES, strict=True):
            pd.DataFrame(values, [1, 2, 3], [5, 6, 7, 8]).to_excel(workbook, sheet_name=name)
    loaded = polyad.load(path)
    np.testing.assert_array_equal(loaded, STUDY_VALUES)
    assert loaded.coords["sample"][0] == "h"
    assert loaded.reading["sheets left out"] == "'about'"
    np.testing.assert_array_equal(polyad.load(path, variable="G"), STUDY_VALUES[1])
    with pd.ExcelWriter(path, mode="a") as workbook:
        pd.DataFrame(STUDY_VALUES[0], [1, 2, 4], [5, 6, 7, 8]).to_excel(workbook, sheet_name="odd")
    with pytest.raises(polyad.InputError, match=r"sheet 'odd'.*disagree.*variable="):
        polyad.load(path)


def test_load_rejects_summary_sheet_and_skips_hidden_and_note_sheets(tmp_path):
    workbook = openpyxl.Workbook()
    path = tmp_path / "a.xlsx"
    for note in ("1. Warm the lamp", "2. Scan"):
        workbook.active.append([note])
    spectra = {"a": [0.5, 1.5, 2.5], "b": [3.5, 4.5, 5.5], "Mean": [0.7, 0.8, 0.9]}
    for name, values in spectra.items():
        sheet = workbook.create_sheet(name)
        for row in [("nm", "signal"), *zip([400, 410, 420], values, strict=True)]:
            sheet.append(row)
    workbook.save(path)
    with pytest.raises(polyad.InputError, match="'Mean' may be a total or mean"):
        polyad.load(path)
    workbook["Mean"].sheet_state = "hidden"
    workbook.save(path)
    loaded = polyad.load(path)
    np.testing.assert_array_equal(loaded, [spectra["a"], spectra["b"]])
    assert loaded.reading["sheets left out"] == "'Sheet', 'Mean'"


def test_load_does_not_read_unrequested_sheet(tmp_path):
    workbook = openpyxl.Workbook()
    for row in range(1, 2000):
        workbook.active.cell(row, 16000, 1)
    sheet = workbook.create_sheet("data")
    for row in [HEADER, *ROWS]:
        sheet.append(row)
    workbook.save(tmp_path / "a.xlsx")
    np.testing.assert_array_equal(polyad.load(tmp_path / "a.xlsx", variable="data"), SIGNAL)
