"""Decoding of text files, and printing to streams with a limited character set."""

import gzip
import io
import os
import subprocess
import sys
from contextlib import redirect_stdout

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import polyad
from polyad.io.matlab.version_7_3 import read_version_7_3
from polyad.summary import Summary

TABLE = "événement,time,value\ncafé,1,1.5\ncafé,2,2.5\nthé,1,3.5\nthé,2,4.5\n"
SPARSE_ENTRIES = "1 1 1 1.5\n2 2 2 2.5 # café\n"
SCAN = ",250,260,270\n400,1,2,3\n410,4,5,6\n420,7,8,9\n"
SCAN_VALUES = [[1, 2, 3], [4, 5, 6], [7, 8, 9]]
HEADERLESS_SPECTRUM = "250,1.5\n260,2.5\n270,3.5\n"
ABSORBANCE = "nm,rivière,lac\n250,0.4,0.3\n260,0.2,0.1\n270,0.1,0.05\n"

# The codec that writes a file, and the `encoding` argument that reads it.
ENCODING_PAIRS = [
    ("utf-8", None),
    ("utf-8-sig", None),
    ("utf-8-sig", "utf-8"),
    ("utf-8-sig", "UTF8"),
    ("utf-8-sig", "cp65001"),
    ("cp1252", "cp1252"),
    ("utf-16", "utf-16"),
    ("utf-32", "utf-32"),
    ("utf-16-le", "utf-16-le"),
    ("utf-16-be", "utf-16-be"),
]


def write_text_file(path, text, codec):
    data = text.encode(codec)
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return path


def write_mat_7_3(path, code_units):
    """Write a MATLAB 7.3 file with a 2×3×4 array, and a char array of UTF-16 `code_units`."""
    with h5py.File(path, "w", userblock_size=512) as file:
        file["X"] = np.ones((4, 3, 2))
        file["X"].attrs["MATLAB_class"] = np.bytes_("double")
        file["title"] = np.array(code_units, np.uint16)[:, None]
        file["title"].attrs["MATLAB_class"] = np.bytes_("char")
    with path.open("r+b") as stream:
        stream.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    return path


@pytest.mark.parametrize(("codec", "encoding"), ENCODING_PAIRS)
def test_load_decodes_table(tmp_path, codec, encoding):
    X = polyad.load(write_text_file(tmp_path / "a.csv", TABLE, codec), encoding=encoding)
    assert X.dims == ("événement", "time")
    assert X.coords["événement"].tolist() == ["café", "thé"]
    assert_array_equal(X.data, [[1.5, 2.5], [3.5, 4.5]])


@pytest.mark.parametrize("file_name", ["a.tns", "a.tns.gz", "a.txt"])
@pytest.mark.parametrize(("codec", "encoding"), ENCODING_PAIRS)
def test_load_decodes_sparse_text(tmp_path, file_name, codec, encoding):
    path = write_text_file(tmp_path / file_name, f"sptensor\n3\n2 2 2\n2\n{SPARSE_ENTRIES}", codec)
    values = polyad.load(path, encoding=encoding).data.toarray()
    assert_array_equal(values, [[[1.5, 0], [0, 0]], [[0, 0], [0, 2.5]]])


@pytest.mark.parametrize(("codec", "encoding"), ENCODING_PAIRS)
def test_read_correction_keeps_first_row_after_byte_order_mark(tmp_path, codec, encoding):
    path = write_text_file(tmp_path / "a.csv", HEADERLESS_SPECTRUM, codec)
    assert_array_equal(polyad.eem.read_correction(path, encoding=encoding), [1.5, 2.5, 3.5])


@pytest.mark.parametrize("codec", ["cp1252", "utf-16"])
@pytest.mark.parametrize(
    ("file_name", "text"),
    [("a.csv", TABLE), ("a.tns", SPARSE_ENTRIES), ("a.tns.gz", SPARSE_ENTRIES)],
    ids=["csv", "tns", "tns.gz"],
)
def test_load_rejects_undecodable_file(tmp_path, file_name, text, codec):
    path = write_text_file(tmp_path / file_name, text, codec)
    with pytest.raises(polyad.InputError, match=r"is not UTF-8 text.*encoding="):
        polyad.load(path)


@pytest.mark.parametrize("encoding", ["utf-16-le", "UTF-16BE", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize(
    ("read", "file_name", "text"),
    [
        (polyad.load, "a.csv", TABLE),
        (polyad.load, "a.tns", SPARSE_ENTRIES),
        (polyad.load, "a.tns.gz", SPARSE_ENTRIES),
        (polyad.eem.read, "a.csv", SCAN),
        (polyad.eem.read_absorbance, "a.csv", ABSORBANCE),
        (polyad.eem.read_correction, "a.csv", HEADERLESS_SPECTRUM),
    ],
    ids=["csv", "tns", "tns.gz", "scan", "absorbance", "correction"],
)
def test_readers_reject_byte_order_mark_with_fixed_byte_order(
    tmp_path, read, file_name, text, encoding
):
    path = write_text_file(tmp_path / file_name, f"\ufeff{text}", encoding)
    expected_encoding = encoding.lower()[:6]
    message = f'byte-order mark.*Pass encoding="{expected_encoding}"'
    with pytest.raises(polyad.InputError, match=message):
        read(path, encoding=encoding)
    assert read(path, encoding=expected_encoding).shape


def test_load_rejects_unknown_encoding(tmp_path):
    with pytest.raises(polyad.InputError, match="encoding 'klingon'"):
        polyad.load(write_text_file(tmp_path / "a.csv", TABLE, "utf-8"), encoding="klingon")


@pytest.mark.parametrize(
    ("title", "codec"), [("Rød", "latin-1"), ("要約", "shift_jis"), ("25 °C, 5 µm", "cp1252")]
)
def test_eem_read_ignores_encoding_of_title_and_log(tmp_path, title, codec):
    path = write_text_file(tmp_path / "a.csv", f"{title}\n\n{SCAN}\n{title}\n", codec)
    assert_array_equal(polyad.eem.read(path)[0], SCAN_VALUES)


def test_eem_read_rejects_undecodable_number(tmp_path):
    path = write_text_file(tmp_path / "a.csv", SCAN.replace(",5,", ",5\xa0000,"), "cp1252")
    with pytest.raises(polyad.InputError, match=r"line 3 cannot be decoded.*encoding="):
        polyad.eem.read(path)
    assert polyad.eem.read(path, encoding="cp1252")[0, 1, 1] == 5000


def test_read_absorbance_rejects_undecodable_sample_name(tmp_path):
    path = write_text_file(tmp_path / "a.csv", ABSORBANCE, "cp1252")
    with pytest.raises(polyad.InputError, match=r"cannot be decoded at b'rivi\\xe8re'.*encoding="):
        polyad.eem.read_absorbance(path)
    spectra = polyad.eem.read_absorbance(path, encoding="cp1252")
    assert spectra["sample"].values.tolist() == ["rivière", "lac"]


@pytest.mark.parametrize(
    ("code_units", "expected_text"),
    [([0xD835, 0xDC4B], "\U0001d44b"), ([ord("a"), 0xD835], r"a\x35\xd8")],
    ids=["surrogate pair", "lone surrogate"],
)
def test_load_decodes_matlab_text_and_escapes_invalid_utf_16(tmp_path, code_units, expected_text):
    path = write_mat_7_3(tmp_path / "a.mat", code_units)
    assert polyad.load(path).shape == (2, 3, 4)
    assert read_version_7_3(path)["title"] == [expected_text]


@pytest.mark.parametrize(
    ("encoding", "expected"),
    [("utf-8", "2×3 → 日"), ("cp1252", r"2×3 \u2192 \u65e5"), ("ascii", r"2\xd73 \u2192 \u65e5")],
)
def test_print_escapes_characters_that_stdout_cannot_encode(encoding, expected):
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), encoding)) as stream:
        print(Summary("2×3 → 日", {}), end="", flush=True)
    assert stream.buffer.getvalue().decode(encoding) == expected


def test_command_escapes_characters_that_stdout_cannot_encode():
    process = subprocess.run(
        [sys.executable, "-m", "polyad", "cp", "--help"],
        capture_output=True,
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
        check=True,
    )
    assert rb"\u2265" in process.stdout  # The help of --nonnegative contains "≥".


def test_utf8_byte_order_mark_takes_precedence_over_encoding(tmp_path):
    (tmp_path / "a.csv").write_text(TABLE, "utf-8-sig")
    assert polyad.load(tmp_path / "a.csv", encoding="cp1252").dims == ("événement", "time")
