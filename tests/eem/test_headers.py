"""The meaning of columns, the layouts of instruments, and the validation of absorbance."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

from polyad import InputError, eem
from tests.support.eem import EMISSION, EXCITATION, SCAN, format_matrix, format_rows, label_scans

WAVELENGTHS = np.arange(230, 751)
ABSORBANCE = 0.3 * np.exp((230 - WAVELENGTHS) / 70)
TRANSMITTANCE = 10**-ABSORBANCE


@pytest.mark.parametrize(
    "columns",
    [
        {"%T": 100 * TRANSMITTANCE},
        {"Transmittance (%)": 100 * TRANSMITTANCE},
        {"Transmission": 100 * TRANSMITTANCE},
        {"T": TRANSMITTANCE},
        {"Abs (mAU)": 1000 * ABSORBANCE},
        {"I1": 2.0, "Percent T": 100 * TRANSMITTANCE},
        {"%T": 1.0, "Abs": ABSORBANCE},
        {"a (%T)": 100 * TRANSMITTANCE, "b (%T)": 50.0},
        {"a": ABSORBANCE, "T": 0.5},
    ],
    ids=lambda columns: ",".join(columns),
)
def test_read_absorbance_converts_by_header(columns, tmp_path):
    pd.DataFrame({"nm": WAVELENGTHS} | columns).to_csv(tmp_path / "a.csv", index=False)
    assert_allclose(eem.read_absorbance(tmp_path).sel(sample="a"), ABSORBANCE, atol=1e-12)


@pytest.mark.parametrize(
    ("first_index", "options"),
    [(0, {}), (1, {"quoting": 2}), (1, {"index_label": False, "sep": " "}), (300, {})],
)
def test_readers_ignore_row_index(first_index, options, tmp_path):
    path = tmp_path / "a.csv"
    table = pd.DataFrame({"wavelength": WAVELENGTHS, "a": ABSORBANCE})
    table.set_axis(table.index + first_index).to_csv(path, **options)
    expected = xr.DataArray([ABSORBANCE], [("sample", ["a"]), ("wavelength", WAVELENGTHS)])
    xr.testing.assert_allclose(eem.read_absorbance(path), expected)
    table = pd.DataFrame(SCAN, pd.Index(EMISSION, name="em"), EXCITATION).reset_index()
    table.set_axis(table.index + first_index).to_csv(path, **options)
    assert_allclose(eem.read(path)[0], SCAN)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (format_rows(np.c_[WAVELENGTHS, 100 * TRANSMITTANCE]), "must be below 10"),
        (format_rows(np.c_[WAVELENGTHS, TRANSMITTANCE]), "must fall towards 0"),
        (format_rows(enumerate(ABSORBANCE)), "only the row index"),
        (format_matrix(), "only excitation-emission matrices"),
    ],
    ids=range(4),
)
def test_read_absorbance_rejects_other_quantities(text, message, tmp_path):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        eem.read_absorbance(tmp_path)


def test_read_absorbance_accepts_numeric_names_and_undefined_values(tmp_path):
    (tmp_path / "a.csv").write_text("nm,301,302,303\n250,--,2,3\n251,1,2,3\n")
    assert_allclose(eem.read_absorbance(tmp_path), [[np.nan, 1], [2, 2], [3, 3]])


def compute_inner_filter_factors(values, max_wavelength):
    """Return the correction factors of one scan, from `values` up to `max_wavelength`."""
    spectra = xr.DataArray([values], [("sample", ["s0"]), ("wavelength", WAVELENGTHS)])
    spectra = spectra.sel(wavelength=slice(max_wavelength))
    X = label_scans([np.ones_like(SCAN)])
    return eem.correct(X, blanks=False, absorbance=spectra, path_length=1)[0]


@pytest.mark.parametrize(("end", "baseline"), [(750, (680, 700)), (600, (580, 600)), (500, None)])
def test_default_baseline_suits_absorbance_range(end, baseline):
    offset = ABSORBANCE[baseline[0] - 230 : baseline[1] - 229].mean() if baseline else 0
    emission, excitation = (
        np.interp(np.minimum(axis, end), WAVELENGTHS, ABSORBANCE - offset)
        for axis in (EMISSION, EXCITATION)
    )
    expected = 10 ** (np.add.outer(emission, excitation) / 2)
    assert_allclose(compute_inner_filter_factors(ABSORBANCE, end), expected)


def test_correct_rejects_negative_or_short_absorbance():
    with pytest.raises(InputError, match="must not be negative"):
        compute_inner_filter_factors(-ABSORBANCE, 750)
    with pytest.raises(InputError, match="covers 230 to 400 nm"):
        compute_inner_filter_factors(ABSORBANCE, 400)


@pytest.mark.parametrize(
    ("title", "corner", "row_dim"),
    [
        ("", "Sample - Blank", "emission"),
        ("", "Wavelength", "emission"),
        ("Model:,F-7000\n", "", "emission"),
        ("Instrument:,RF-6000\n", "", "excitation"),
    ],
)
def test_read_follows_instrument_layout_without_signal(title, corner, row_dim, tmp_path):
    rows, columns = np.arange(250, 280, 2), np.arange(700, 670, -2)
    noise = np.random.default_rng(0).normal(size=(15, 15))
    (tmp_path / "a.csv").write_text(title + format_matrix(noise, rows, columns, corner=[corner]))
    assert_allclose(eem.read(tmp_path)[row_dim], rows)


def test_read_rejects_signal_that_contradicts_instrument_layout(tmp_path):
    (tmp_path / "a.csv").write_text("Instrument:,RF-6000\n" + format_matrix())
    with pytest.raises(InputError, match="rows='emission'"):
        eem.read(tmp_path)
