"""Inference of the index and value columns of a table."""

import contextlib
import itertools
import re

import numpy as np
import pandas as pd
import pytest

import polyad
from tests.support.generators import draw_normal
from tests.support.tables import (
    COLUMN_A,
    COLUMN_B,
    COLUMN_C,
    COUNTS,
    HEADER,
    ROWS,
    SIGNAL,
    STUDY_INDEX,
    STUDY_VALUES,
    SUBJECTS,
    format_csv,
    load_csv_text,
    make_index_frame,
    make_unfolded_table,
)


def make_ambiguous_tables():
    """Return tables, by description, whose index and value columns cannot be inferred."""
    rng = np.random.default_rng(0)
    wide = pd.DataFrame(rng.integers(1, 8, (30, 5)), columns=list("pqrst"))
    ratings = make_index_frame(user=range(25), item=range(30), venue=range(4)).sample(
        150, random_state=0
    )
    ratings["stars"] = rng.integers(1, 6, 150)
    return {
        "wide": wide.assign(arm=list("xyz") * 10),
        "sample names": STUDY_INDEX.assign(
            tube=[f"T{n // 4}" for n in range(96)], y=STUDY_VALUES.ravel()
        ),
        "only an age": STUDY_INDEX.assign(
            age=30 + STUDY_INDEX.subject % 4, state=rng.choice(["ill", "well"], 96)
        ),
        "only row numbers": STUDY_INDEX.assign(state=rng.choice(["ill", "well"], 96)).reset_index(),
        "only a counter": pd.concat([pd.Series(range(0, 288, 3), name="obs"), STUDY_INDEX], axis=1),
        "a mean and its error": STUDY_INDEX.assign(
            y=STUDY_VALUES.ravel(), sd=abs(STUDY_VALUES.ravel()) / 7
        ),
        "incomplete ratings": ratings.assign(elapsed=rng.random(150)),
        "a total column": wide.mul(0.37).assign(Total=0.5).reset_index(),
    }


def test_load_finds_value_column_at_any_position(tmp_path):
    counts = (SIGNAL > 0) * 1.0
    for values in (SIGNAL, counts):
        rows = [
            [n, v, *row[:3]] for n, (v, row) in enumerate(zip(values.flat, ROWS[::-1], strict=True))
        ]
        text = format_csv([["", "signal", *HEADER[:3]], *rows])
        np.testing.assert_array_equal(load_csv_text(tmp_path, text), values)
    two_value_columns = format_csv([[*HEADER, "twice"], *([*row, 2 * row[3]] for row in ROWS)])
    with pytest.raises(polyad.InputError, match="'signal' and 'twice' are the values"):
        load_csv_text(tmp_path, two_value_columns)
    np.testing.assert_array_equal(
        load_csv_text(tmp_path, two_value_columns, variable="Twice"), 2 * SIGNAL
    )


def test_load_excludes_row_numbers_and_annotation_columns(tmp_path):
    counts = np.round(abs(SIGNAL) * 2)
    rows = [
        [n + 1, *row[:3], count, row[0] == "s1", "lab", "ok" if n % 5 else "redone"]
        for n, (row, count) in enumerate(zip(ROWS[::-1], counts.flat, strict=True))
    ]
    header = ["id", *HEADER, "group", "site", "flag"]
    np.testing.assert_array_equal(load_csv_text(tmp_path, format_csv([header, *rows])), counts)
    id_last = format_csv([*row[1:], row[0]] for row in [header, *rows])
    loaded = load_csv_text(tmp_path, id_last)
    np.testing.assert_array_equal(loaded, counts)
    assert loaded.reading["columns left out"] == "'group', 'site', 'flag' and 'id'"


def test_load_excludes_annotation_column_of_incomplete_table(tmp_path):
    rng = np.random.default_rng(0)
    full = draw_normal(0, (8, 8, 8))
    observed = rng.random(full.shape) < 0.3
    rows = [
        [*index, full[tuple(index)], rng.choice(["ok", "redo"])] for index in np.argwhere(observed)
    ]
    loaded = load_csv_text(tmp_path, format_csv([[*HEADER, "note"], *rows]))
    np.testing.assert_array_equal(loaded, np.where(observed, full, np.nan))


def test_load_excludes_restarting_row_numbers(tmp_path):
    rows = [[number % 8, *row] for number, row in enumerate(ROWS)]
    np.testing.assert_array_equal(
        load_csv_text(tmp_path, format_csv([["", *HEADER], *rows])), SIGNAL
    )


def test_load_prefers_subject_column_to_dependent_age_column(tmp_path):
    rows = [[50 - SUBJECTS.index(row[0]), *row] for row in ROWS]
    loaded = load_csv_text(tmp_path, format_csv([["age", *HEADER], *rows]))
    assert loaded.coords["subject"].tolist() == SUBJECTS


def test_load_accepts_roles_as_names_lists_and_ranges(tmp_path):
    text = STUDY_INDEX.assign(
        y=STUDY_VALUES.ravel(), z=-STUDY_VALUES.ravel(), n=COUNTS.ravel()
    ).to_csv(index=False)
    loaded = load_csv_text(tmp_path, text, index=["Gene", "subject", "visit"], values="n")
    np.testing.assert_array_equal(loaded, COUNTS.transpose(2, 0, 1))
    for values in (["y", "z"], "y,z", "y:z"):
        loaded = load_csv_text(tmp_path, text, index="subject:gene", values=values)
        np.testing.assert_array_equal(loaded, np.stack([STUDY_VALUES, -STUDY_VALUES], -1))
        assert loaded.coords["column"].tolist() == ["y", "z"]
    for options, message in [
        ({"values": "w"}, "one column named 'w', but there are 0.*'subject'"),
        ({"index": ["subject", "visit"], "values": "y"}, "line 3 is a duplicate of line 2"),
        ({"index": ["subject", "y"], "values": "y"}, "only once"),
        ({"absent": "none"}, "absent must be"),
        ({"encoding": "klingon"}, "encoding 'klingon'"),
        ({"drop_excluded": True}, "drop_excluded cannot be applied"),
    ]:
        with pytest.raises(polyad.InputError, match=message):
            load_csv_text(tmp_path, text, **options)


def test_summaries_list_column_roles(tmp_path):
    table = STUDY_INDEX.assign(
        age=20 + STUDY_INDEX.subject % 3,
        timestamp=1_600_000_000 + STUDY_INDEX.index,
        y=STUDY_VALUES.ravel(),
    )
    loaded = load_csv_text(tmp_path, table.to_csv(index=False))
    np.testing.assert_array_equal(loaded, STUDY_VALUES)
    centered, steps = polyad.preprocess(loaded, center_across=0)
    results = polyad.cp(centered, 1), polyad.tucker(loaded, 1), polyad.cluster(loaded, 2, mode=0)
    for result in (loaded, steps, *results):
        assert re.search("value columns +'y'\n.*left out +'age' and 'timestamp'", str(result))


@pytest.mark.parametrize("table", make_ambiguous_tables().values(), ids=make_ambiguous_tables())
def test_load_rejects_ambiguous_roles_and_lists_columns(tmp_path, table):
    with pytest.raises(
        polyad.InputError, match=r"index=\[.*values=\[.*--index .*--values"
    ) as error:
        load_csv_text(tmp_path, table.to_csv(index=False))
    assert all(repr(name) in str(error.value) for name in table)


def test_load_reads_counts_under_month_headers_as_matrix(tmp_path):
    frame = pd.DataFrame(COUNTS[:, 0], list("hgfedcba"), ["Jan", "Feb", "Mar", "Apr"])
    np.testing.assert_array_equal(load_csv_text(tmp_path, frame.to_csv()), frame)


def test_load_does_not_infer_index_from_small_counts(tmp_path):
    rng = np.random.default_rng(0)
    shapes = set()
    for n_rows, has_labels in itertools.product(range(8, 40), [True, False]):
        frame = (
            pd.DataFrame(rng.integers(0, 4, (n_rows, 7)))
            .add_prefix("site")
            .rename("taxon {}".format)
        )
        with contextlib.suppress(polyad.InputError):
            shapes.add(load_csv_text(tmp_path, frame.to_csv(index=has_labels)).shape[1:])
    assert shapes == {(7,)}


@pytest.mark.parametrize("baseline", [0, 100.5, np.nan])
def test_load_keeps_constant_or_empty_column_of_numbered_series(tmp_path, baseline):
    for table in (
        make_unfolded_table(t0=baseline, t1=COLUMN_A),
        make_unfolded_table(t0=COLUMN_A, t1=baseline, t2=COLUMN_B, t3=baseline),
    ):
        loaded = load_csv_text(tmp_path, table.to_csv(index=False))
        np.testing.assert_array_equal(loaded.data.reshape(24, -1), table.iloc[:, 2:])


@pytest.mark.parametrize(
    ("columns", "values"),
    [
        (
            {"a": COLUMN_A, "b": COLUMN_B, "c": COLUMN_C, "weight": np.arange(24) // 3 + 70.5},
            "a,b,c",
        ),
        ({"a": COLUMN_A, "b": COLUMN_B, "c": COLUMN_C, "time": 1.6e9 + np.arange(24) / 7}, "a,b,c"),
        (
            {
                "Jan": COLUMN_A,
                "Feb": COLUMN_B,
                "Mar": COLUMN_C,
                "Total": COLUMN_A + COLUMN_B + COLUMN_C,
            },
            "Jan,Feb,Mar",
        ),
        ({"mean": COLUMN_A, "sd": COLUMN_B}, "mean,sd"),
        (
            {"a": COLUMN_A, "b": COLUMN_B, "c": COLUMN_C, "All": COLUMN_A + COLUMN_B + COLUMN_C},
            "a,b,c",
        ),
        ({"state": np.where(COLUMN_A > 0, "ill", "well"), "obs": range(1, 25)}, "obs"),
        (
            {"reaction_time": (500 + 99 * COLUMN_A).astype(int), "gain": COLUMN_B},
            "reaction_time,gain",
        ),
    ],
)
def test_load_rejects_ambiguous_numeric_columns_and_suggests_values(tmp_path, columns, values):
    with pytest.raises(polyad.InputError, match=rf"--values {values}\)"):
        load_csv_text(tmp_path, make_unfolded_table(**columns).to_csv(index=False))


def test_load_selects_reaction_times_and_excludes_timestamps(tmp_path):
    times = (500 + 99 * COLUMN_A).astype(int)
    table = make_unfolded_table(timestamp=1.6e9 + np.arange(24) / 7, reaction_time=times)
    np.testing.assert_array_equal(load_csv_text(tmp_path, table.to_csv()).data.ravel(), times)


def test_load_reads_consecutive_values_beside_row_numbers(tmp_path):
    loaded = load_csv_text(tmp_path, make_unfolded_table(x=range(24)).to_csv())
    np.testing.assert_array_equal(loaded, np.arange(24).reshape(8, 3))


def test_load_excludes_constant_among_default_named_columns(tmp_path):
    table = make_unfolded_table(site=1, x=COLUMN_A).set_axis(["V1", "V2", "V3", "V4"], axis=1)
    np.testing.assert_array_equal(
        load_csv_text(tmp_path, table.to_csv(index=False)), COLUMN_A.reshape(8, 3)
    )


def test_load_does_not_infer_roles_from_names_or_magnitudes(tmp_path):
    for other in (
        {"gdp": 10**10 + (COLUMN_A * 1e9).astype(int)},
        {"time": 500 + np.argsort(COLUMN_A) * 7},
    ):
        with pytest.raises(polyad.InputError, match="are the values"):
            load_csv_text(
                tmp_path, make_unfolded_table(**other, growth=COLUMN_B).to_csv(index=False)
            )
    frame = pd.DataFrame({"wave_height": COLUMN_A, "wind": COLUMN_B, "temp": COLUMN_C})
    np.testing.assert_array_equal(load_csv_text(tmp_path, frame.to_csv(index=False)), frame)


@pytest.mark.parametrize(
    ("subject_name", "time_name"), [("Subject", "Time"), ("Chick", "time_h"), ("PatientID", "Day")]
)
def test_load_does_not_read_subjects_and_irregular_times_as_values(
    tmp_path, subject_name, time_name
):
    times = np.arange(24) % 6 + np.arange(24) / 100
    table = pd.DataFrame({subject_name: np.arange(24) // 6, time_name: times, "y": COLUMN_A})
    with pytest.raises(polyad.InputError, match=f"--index {subject_name},{time_name} --values y"):
        load_csv_text(tmp_path, table.to_csv())
    loaded = load_csv_text(tmp_path, table.to_csv(), index=[subject_name, time_name])
    np.testing.assert_array_equal(loaded.data[~np.isnan(loaded.data)], COLUMN_A)


def test_load_reads_time_column_as_values_only_if_named_or_alone(tmp_path):
    table = make_unfolded_table(time=COLUMN_A, a=COLUMN_B, b=COLUMN_C)
    with pytest.raises(polyad.InputError, match=r"--values a,b\)"):
        load_csv_text(tmp_path, table.to_csv(index=False))
    assert load_csv_text(tmp_path, table.to_csv(index=False), values="time:b").shape == (8, 3, 3)
    assert load_csv_text(tmp_path, table.iloc[:, :3].to_csv(index=False)).shape == (8, 3)


def test_load_reads_wide_integer_matrix_with_row_numbers(tmp_path):
    values = np.random.default_rng(0).integers(100, 115, (30, 20))
    frame = pd.DataFrame(values, range(1, 31), range(1, 21)).add_prefix("V")
    np.testing.assert_array_equal(load_csv_text(tmp_path, frame.to_csv()), values)


def test_load_reads_counts_among_fractional_columns_but_not_codes(tmp_path):
    rng = np.random.default_rng(0)
    counts = rng.integers(10**6, 10**7, 24)
    table = make_unfolded_table(a=COLUMN_A, population=counts, b=COLUMN_B)
    loaded = load_csv_text(tmp_path, table.to_csv(index=False))
    np.testing.assert_array_equal(loaded.data.reshape(24, 3), table.iloc[:, 2:])
    for codes in ({"tube_id": counts}, {"order": rng.permutation(24)}, {"n": counts % 5}):
        table = make_unfolded_table(a=COLUMN_A, **codes, b=COLUMN_B)
        with pytest.raises(polyad.InputError, match="are the values"):
            load_csv_text(tmp_path, table.to_csv(index=False))
