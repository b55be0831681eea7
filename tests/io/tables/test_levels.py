"""Parsing and ordering of the levels of index columns."""

import numpy as np
import pytest

from tests.support.tables import (
    COLUMN_A,
    HEADER,
    ROWS,
    SIGNAL,
    SUBJECTS,
    TIMES,
    format_csv,
    load_csv_text,
    make_index_frame,
)


@pytest.mark.parametrize(
    "labels", [["001", "002", "010"], ["1.1", "1.10", "2"], ["1", "5", "control"]]
)
def test_load_keeps_number_like_labels_as_text(tmp_path, labels):
    rows = [[labels[SUBJECTS.index(row[0])], *row[1:]] for row in ROWS]
    assert load_csv_text(tmp_path, format_csv([HEADER, *rows])).coords["subject"].tolist() == labels


@pytest.mark.parametrize(
    "levels",
    [
        ["0.1 uM", "0.25 uM", "0.5 uM", "2 uM"],
        ["-200ms", "-100ms", "0ms", "100ms"],
        ["well-1", "well-2", "well-9", "well-10"],
        ["12/30/2020", "12/31/2020", "1/1/2021", "1/2/2021"],
        ["30.01.2020", "31.01.2020", "01.02.2020", "02.02.2020"],
        ["Jan", "Feb", "March", "Sept"],
        ["28 Feb", "29 Feb", "1 Mar", "2 Mar"],
        ["Feb 29 9:00", "Feb 29 10:00", "Mar 1 8:00", "Apr 1 7:00"],
        ["28/02", "29/02", "01/03", "02/03"],
        ["28.2.", "29.2.", "1.3.", "2.3."],
        ["Nov-20", "Dec-20", "Jan-21", "Feb-21"],
        ["28 Dec 2020", "4 Mar 2021", "12 Mar 2021", "1 April 2021"],
        ["September 3rd 2020", "August 1st 2021", "August 22nd 2021", "May 4th 2022"],
        ["30DEC2020", "04MAR2021", "12MAR2021", "01APR2021"],
        ["9:30 AM", "11:00 AM", "1:15 PM", "10:00 PM"],
        ["45 s", "30 min", "1h30m", "2 days"],
        ["day 3", "week 1", "day 10", "month 1"],
        ["Mon", "Tuesday", "Fri", "Sun"],
        ["decay", "junior", "marine", "novel"],
    ],
    ids=lambda levels: levels[0],
)
def test_load_sorts_levels_by_quantity_date_or_duration(tmp_path, levels):
    rows = [[subject, levels[TIMES.index(time)], *rest] for subject, time, *rest in ROWS]
    loaded = load_csv_text(tmp_path, format_csv([HEADER, *rows]))
    assert loaded.coords["time"].tolist() == levels
    np.testing.assert_array_equal(loaded, SIGNAL)


@pytest.mark.parametrize(
    "levels",
    [
        ["2:00:00", "10:00:00", "1 day, 6:00:00"],
        ["Q4 2020", "Q1 2021", "Q2 2021"],
        ["1E1", "1E2", "2E1"],
    ],
)
def test_load_keeps_spelling_of_durations_quarters_and_well_ids(tmp_path, levels):
    table = make_index_frame(when=levels[::-1], k=range(8)).assign(x=COLUMN_A)
    assert load_csv_text(tmp_path, table.to_csv(index=False)).coords["when"].tolist() == levels


def test_load_keeps_file_order_if_numbers_may_be_days_or_years(tmp_path):
    levels = ["Feb-28", "Mar-01", "Mar-02"]
    table = make_index_frame(when=levels, k=range(8)).assign(x=COLUMN_A)
    assert load_csv_text(tmp_path, table.to_csv(index=False)).coords["when"].tolist() == levels
