"""Separators, headers, comments, encodings and number formats of text tables."""

import tracemalloc
import unicodedata

import numpy as np
import pandas as pd
import pytest

import polyad
from tests.support.tables import (
    COLUMN_A,
    EVENTS,
    HEADER,
    LONG_TABLE,
    ROWS,
    SIGNAL,
    SUBJECTS,
    TIMES,
    format_csv,
    format_matrix_csv,
    load_csv_text,
    make_index_frame,
)

VARIATIONS = {
    "unchanged": lambda text: text,
    "semicolons and decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs and decimal commas": lambda text: text.replace(",", "\t").replace(".", ","),
    "spaces": lambda text: text.replace(",", "   "),
    "padded": lambda text: text.replace(",", " , "),
    "byte-order mark and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "empty rows": lambda text: "\n" + text.replace("\n", "\n,,\n\n", 3),
    "title": lambda text: "Run 7; exported today\n\n" + text,
    "title with separators": lambda text: "Run 4, May, 2024, a\n" + text,
    "units": lambda text: text.replace(
        "\n", "\n,(s),,mV\n" if "event" in text else "\nnm,mV,mV\n", 1
    ),
    "comments": lambda text: "# By hand\n#\n# Next, day 2\n" + text,
    "trailing separators": lambda text: text.replace("\n", ",\n"),
}


@pytest.mark.parametrize("convert_dialect", VARIATIONS.values(), ids=VARIATIONS)
def test_load_returns_same_tensor_for_every_csv_dialect(tmp_path, convert_dialect):
    (tmp_path / "long.CSV").write_bytes(convert_dialect(LONG_TABLE).encode())
    loaded = polyad.load(tmp_path / "long.CSV")
    np.testing.assert_array_equal(loaded, SIGNAL)
    assert {k: v.tolist() for k, v in loaded.coords.items()} == dict(
        zip(HEADER, [SUBJECTS, TIMES, EVENTS], strict=False)
    )
    directory = tmp_path / "samples"
    directory.mkdir()
    for name, values in zip(SUBJECTS, SIGNAL, strict=True):
        (directory / f"{name}.csv").write_bytes(convert_dialect(format_matrix_csv(values)).encode())
    loaded = polyad.load(directory)
    np.testing.assert_array_equal(loaded, SIGNAL)
    assert [v.tolist() for v in loaded.coords.values()] == [SUBJECTS, TIMES, [230, 235]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LONG_TABLE + format_csv(ROWS[1:2]), "line 26 is a duplicate of line 3 in 'subject'"),
        (LONG_TABLE[:-14], "line 25 has"),
        (LONG_TABLE + "Total,,,3.2\n", "line 26: 'Total'"),
        (LONG_TABLE.replace(str(ROWS[4][3]), "<LOD"), "line 6: '<LOD'"),
        (LONG_TABLE.replace("stim", "Stim", 1), "line 2.*letter case"),
        ("i\tj\tx\n0\t0\t1,234\n0\t1\t5\n1\t0\t6\n1\t1\t7\n", "decimals or thousands"),
        (format_csv(np.outer([1, 2, 3, 4], [1, 2, 3]).tolist()), "line 1: this looks like data"),
        (
            format_csv([row[:1] + row[2:] for row in ROWS if row[1] == 0]),
            "line 1: this looks like data",
        ),
        (LONG_TABLE.replace(",10,", ",NA,"), "line 2: 'nan' under 'time' is not a number"),
        (LONG_TABLE.replace("stim", "stim.", 1), "line 2.*punctuation"),
        (LONG_TABLE.replace(",-", ",−−"), "line 3: '−−"),
        (format_matrix_csv(SIGNAL[0]) + "Mean,1,2\n", "line 6: 'Mean'"),
        (
            format_csv([["s", "a", "b", "c"], *([f"s{n}", n % 2, n % 3, n % 4] for n in range(8))]),
            "not clear",
        ),
        ("", "no table"),
    ],
)
def test_load_reports_line_and_cause_of_malformed_table(tmp_path, text, message):
    with pytest.raises(polyad.InputError, match=f"a.csv.*{message}"):
        load_csv_text(tmp_path, text)


def test_load_reads_numpy_savetxt_header(tmp_path):
    table = [[*index, SIGNAL[index]] for index in np.ndindex(SIGNAL.shape)]
    np.savetxt(tmp_path / "a.txt", table, header="Run 4\nsubject time event signal")
    loaded = polyad.load(tmp_path / "a.txt")
    assert loaded.dims == ("subject", "time", "event")
    np.testing.assert_array_equal(loaded, SIGNAL)


def test_load_does_not_split_labels_at_semicolons(tmp_path):
    loaded = load_csv_text(tmp_path, LONG_TABLE.replace("\ns", "\nk;s"))
    assert loaded.coords["subject"].tolist() == ["k;s1", "k;s2", "k;s10"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (format_csv([["Run", "of", "the", "day"], HEADER, *ROWS]), "line 2.*delete a title"),
        (",1,2,3\n,.1,.2,.3\n5,.4,.5,.6\n6,.7,.8,.9\n", "line 2.*is an empty label"),
        (LONG_TABLE.replace("s1,2,", "s1,2.0,"), "under 'time' differs from another label only"),
        (LONG_TABLE.replace("s10", "s" * 2000), "over 1000 characters"),
    ],
    ids=["two headers", "unlabelled row", "two spellings of a number", "overlong label"],
)
def test_load_rejects_ambiguous_headers_and_labels(tmp_path, text, message):
    with pytest.raises(polyad.InputError, match=message):
        load_csv_text(tmp_path, text)


@pytest.mark.parametrize(
    ("cells", "options", "values"),
    [
        (["1,234", "5,678.5", "9", "1,000"], {}, [1234, 5678.5, 9, 1000]),
        (["1.234", "5.678,5", "9", "1,000"], {}, [1234, 5678.5, 9, 1]),
        (["1,234", "2,345,678", "9", "−1"], {}, [1234, 2345678, 9, -1]),
        (["1 234,5", "2'345", "9", "1"], {}, [1234.5, 2345, 9, 1]),
        (["1.234", "987", "9", "1"], {"decimal": ","}, [1234, 987, 9, 1]),
        (["1,234", "987", "9", "1"], {"decimal": ","}, [1.234, 987, 9, 1]),
    ],
)
def test_load_parses_thousands_separators(tmp_path, cells, options, values):
    text = ";a;b\nx;{};{}\ny;{};{}\n".format(*cells)
    assert load_csv_text(tmp_path, text, axes=True, **options).data.ravel().tolist() == values
    if options:
        with pytest.raises(polyad.InputError, match="decimal="):
            load_csv_text(tmp_path, text, axes=True)


def test_load_rejects_ambiguous_number_in_last_row(tmp_path):
    rows = "".join(f"{n // 100};{n % 100};{n * 7 % 9973}\n" for n in range(9999))
    text = f"i;j;x\n{rows}99;99;1.234\n"
    roles = {"index": ["i", "j"], "values": "x"}
    with pytest.raises(polyad.InputError, match="decimals or thousands"):
        load_csv_text(tmp_path, text, **roles)
    assert load_csv_text(tmp_path, text, decimal=",", **roles).data[99, 99] == 1234
    assert load_csv_text(tmp_path, text.replace("1.234", "1.25"), **roles).data[99, 99] == 1.25


def test_load_handles_encodings_and_unicode_normalization(tmp_path):
    text = LONG_TABLE.replace("cue", "café")
    mixed = text.replace("é", unicodedata.normalize("NFD", "é"), 3)
    assert load_csv_text(tmp_path, mixed).coords["event"].tolist() == ["café", "stim"]
    for encoding in ("cp1252", "utf-16"):
        (tmp_path / "b.csv").write_text(text, encoding)
        assert polyad.load(tmp_path / "b.csv", encoding=encoding).coords["event"][0] == "café"
        with pytest.raises(polyad.InputError, match="encoding="):
            polyad.load(tmp_path / "b.csv")


def test_load_validates_every_row_of_large_table_within_memory_limit(tmp_path):
    values = np.random.default_rng(0).random((50, 60, 70))
    table = make_index_frame(i=[f"s{n}" for n in range(50)], j=range(60), k=range(70))
    text = table.assign(x=values.ravel()).to_csv(index=False)
    np.testing.assert_allclose(load_csv_text(tmp_path, text), values, rtol=1e-12)
    tracemalloc.start()
    polyad.load(tmp_path / "a.csv")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * len(text)
    for row, message in [
        ("s0,0,70,<LOD", "'<LOD'"),
        ("s0,0,70", "3 cells"),
        ("s0,0,70,1,1", "5 cells"),
    ]:
        with pytest.raises(polyad.InputError, match=f"line 210002.*{message}"):
            load_csv_text(tmp_path, f"{text}{row}\n")


def test_load_never_drops_matrix_rows_silently(tmp_path):
    headerless = "ann,1.2,20,37\nbob,1.5,24,31\ncy,0.9,17,39\ndi,1.1,22,35\n"
    for text, options, message in [
        (headerless, {}, "looks like data"),
        ("name,a,b\ns0,n/d,n/d\ns1,1.5,2.5\ns2,3.5,4.5\n", {}, "line 2: 'n/d'"),
        ("name,a,b\ns0,b/q,b/q\ns1,1.5,2.5\ns2,3.5,4.5\n", {}, "line 2: 'b/q'"),
        ("a,b\n<LOD,<LOD\n2.5,1.5\n0.5,4.5\n3.5,2.5\n", {}, "line 2: '<LOD'"),
        ("<LOD,<LOD\n1.5,2.5\n3.5,4.5\n", {"axes": False}, "line 1: '<LOD'"),
        (LONG_TABLE.replace("\ns1,2,", "\n# Next\ns1,2,", 1), {}, "comments"),
        ("1,2,3\n4,5,6\n,,\n7,8,9\n", {"axes": False}, "line 3 is empty"),
    ]:
        with pytest.raises(polyad.InputError, match=message):
            load_csv_text(tmp_path, text, **options)
    assert load_csv_text(tmp_path, headerless, axes=False, index=0).data[0].tolist() == [
        1.2,
        20,
        37,
    ]


def test_load_does_not_treat_hash_label_as_comment(tmp_path):
    rows = [["s", "a", "b"], ["A", 1.5, 2.5], ["#B", 1.25, 2.25], ["# old", 3.5, 4.5]]
    expected = [row[1:] for row in rows[1:]]
    assert load_csv_text(tmp_path, format_csv(rows)).data.tolist() == expected
    assert (
        load_csv_text(tmp_path, format_csv(rows[:3]).replace(",", " ")).data.tolist()
        == expected[:2]
    )
    pd.DataFrame(rows).to_excel(tmp_path / "a.xlsx", header=False, index=False)
    for decimal in (None, ","):
        assert polyad.load(tmp_path / "a.xlsx", decimal=decimal).data.tolist() == expected


def test_load_records_skipped_title_and_unit_lines(tmp_path):
    text = "Run 7\n" + VARIATIONS["units"](LONG_TABLE)
    assert load_csv_text(tmp_path, text).reading["lines left out"] == "1 and 3"


def test_load_uses_explicit_decimal_mark(tmp_path):
    for decimal, cell in [(".", "12,34"), (",", "2.5")]:
        with pytest.raises(polyad.InputError, match=f"'{cell}' under 'b' is not a number"):
            load_csv_text(tmp_path, "s;a;b\nx;1;12,34\ny;2;2.5\n", decimal=decimal, axes=True)
    for levels in (["1,2", "1,3", "2,3"], ["500 mg", "1,000 mg", "2,000 mg"]):
        table = make_index_frame(dose=levels[::-1], k=range(8)).assign(x=COLUMN_A)
        loaded = load_csv_text(tmp_path, table.to_csv(index=False), decimal=".")
        assert loaded.coords["dose"].tolist() == levels


@pytest.mark.parametrize(("separator", "decimal"), [(",", "."), (";", ",")])
def test_load_keeps_digits_of_small_fixed_point_numbers(tmp_path, separator, decimal):
    texts = [f"{value * 1e-18:.24f}" for value in COLUMN_A]
    cells = [text.replace(".", decimal) for text in texts]
    table = make_index_frame(a=range(3), b=range(8)).assign(x=cells)
    loaded = load_csv_text(tmp_path, table.to_csv(index=False, sep=separator))
    assert loaded.data.ravel().tolist() == list(map(float, texts))
