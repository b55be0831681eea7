"""Sample tables and helpers that write and load them."""

import itertools

import numpy as np
import pandas as pd

import polyad
from tests.support.generators import draw_normal

SIGNAL = draw_normal(0, (3, 4, 2)).round(4)
SUBJECTS = ["s1", "s2", "s10"]
TIMES = [0, 0.5, 2, 10]
EVENTS = ["cue", "stim"]
# One row per entry of SIGNAL, in reverse order, so that the reader has to sort the levels.
ROWS = [
    [*key, value]
    for key, value in zip(
        itertools.product(SUBJECTS, TIMES, EVENTS), SIGNAL.ravel().tolist(), strict=True
    )
][::-1]
HEADER = ["subject", "time", "event", "signal"]


def format_csv(rows):
    """Return `rows` as comma-separated text."""
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


def format_matrix_csv(values, columns=(230, 235)):
    """Return `values` as CSV text, with TIMES as row labels and `columns` as column labels."""
    return format_csv([["", *columns], *([t, *row] for t, row in zip(TIMES, values, strict=True))])


LONG_TABLE = format_csv([HEADER, *ROWS])


def load_csv_text(tmp_path, text, **options):
    """Write `text` to a.csv in `tmp_path` and load it with `options`."""
    (tmp_path / "a.csv").write_text(text, "utf-8")
    return polyad.load(tmp_path / "a.csv", **options)


def make_index_frame(**levels):
    """Return a DataFrame with one row for each combination of `levels`."""
    return pd.MultiIndex.from_product(levels.values(), names=levels).to_frame(index=False)


STUDY_INDEX = make_index_frame(subject=range(1, 9), visit=[1, 2, 3], gene=list("abcd"))
STUDY_VALUES = draw_normal(1, (8, 3, 4)).round(3)
COUNTS = np.random.default_rng(0).integers(1, 6, STUDY_VALUES.shape)


def make_unfolded_table(**columns):
    """Return a table with one row per subject and visit, and the additional `columns`."""
    return make_index_frame(subject=range(1, 9), visit=["early", "late", "mid"]).assign(**columns)


# Value columns for `make_unfolded_table`.
COLUMN_A, COLUMN_B, COLUMN_C, _ = STUDY_VALUES.reshape(24, 4).T
