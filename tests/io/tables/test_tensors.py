"""Assembly of dense and sparse tensors from tables and directories of tables."""

import numpy as np
import pandas as pd
import pytest

import polyad
from tests.support.generators import draw_normal
from tests.support.tables import (
    COLUMN_A,
    COUNTS,
    HEADER,
    ROWS,
    SIGNAL,
    STUDY_INDEX,
    STUDY_VALUES,
    TIMES,
    format_csv,
    format_matrix_csv,
    load_csv_text,
    make_index_frame,
)


def test_load_treats_absent_rows_and_na_markers_as_missing(tmp_path):
    text = format_csv([HEADER, [*ROWS[1][:3], "NA"], [*ROWS[2][:3], ""], *ROWS[3:]])
    assert np.flatnonzero(np.isnan(load_csv_text(tmp_path, text))).tolist() == [21, 22, 23]


def test_load_reports_mismatched_axes_between_files(tmp_path):
    (tmp_path / "a.csv").write_text(format_matrix_csv(SIGNAL[0]))
    (tmp_path / "b.csv").write_text(format_matrix_csv(SIGNAL[1], (230, 240)))
    with pytest.raises(polyad.InputError, match=r"b\.csv.*column 2.*240.*235"):
        polyad.load(tmp_path)


def test_load_reads_matrix_with_named_columns(tmp_path):
    frame = pd.DataFrame(STUDY_VALUES[:, 0], list("hgfedcba"), ["pH", "iron", "lead", "zinc"])
    for text in (frame.to_csv(), frame.to_csv()[1:], frame.reset_index(names="well").to_csv()):
        loaded = load_csv_text(tmp_path, text)
        np.testing.assert_array_equal(loaded, frame)
        assert [v.tolist() for v in loaded.coords.values()] == [list(a) for a in frame.axes]
    frame.iloc[3] = np.nan
    np.testing.assert_array_equal(
        load_csv_text(tmp_path, frame.to_csv(index=False, na_rep="NA")), frame
    )


@pytest.mark.parametrize("names", [[400, 410, 420, 430], ["t1", "t2", "t3", "t4"], list("wxyz")])
def test_load_folds_unfolded_table(tmp_path, names):
    table = make_index_frame(subject=range(1, 9), visit=["early", "late", "mid"])
    table[names] = STUDY_VALUES.reshape(24, 4)
    loaded = load_csv_text(tmp_path, table[::-1].to_csv(index=False))
    np.testing.assert_array_equal(loaded, STUDY_VALUES)
    assert loaded.coords["column"].tolist() == names


@pytest.mark.parametrize("corner", [0, np.nan, 2.5])
def test_load_keeps_first_row_and_column_with_axes_false(tmp_path, corner):
    headerless = np.arange(20.0).reshape(5, 4)
    headerless[0, 0] = corner
    headerless[2] = np.nan
    with pytest.raises(polyad.InputError, match="axes=False"):
        load_csv_text(tmp_path, format_csv(headerless))
    np.testing.assert_array_equal(
        load_csv_text(tmp_path, format_csv(headerless), axes=False), headerless
    )
    loaded = load_csv_text(tmp_path, format_csv(headerless[[0, 1, 3]]), axes=True)
    np.testing.assert_array_equal(loaded, headerless[[1, 3], 1:])


def test_load_reads_headerless_long_table(tmp_path):
    loaded = load_csv_text(tmp_path, format_csv(ROWS), axes=False, index=[0, 1, 2], values=3)
    np.testing.assert_array_equal(loaded, SIGNAL)


def test_load_fills_absent_rows_with_zeros_on_request(tmp_path):
    table = STUDY_INDEX.assign(n=COUNTS.ravel()).query("n > 2")
    roles = {"index": ["subject", "visit", "gene"], "values": "n", "absent": "zero"}
    loaded = load_csv_text(tmp_path, table.to_csv(index=False), **roles)
    np.testing.assert_array_equal(loaded, COUNTS * (COUNTS > 2))
    diagonal = pd.DataFrame(dict.fromkeys([*roles["index"], "n"], range(1, 2001)))
    sparse = load_csv_text(tmp_path, diagonal.to_csv(index=False), **roles)
    assert (sparse.is_sparse, sparse.shape, sparse.data[7, 7, 7]) == (True, (2000,) * 3, 8)


def test_load_returns_expected_shapes_for_real_tables(data_directory):
    def load(name, **options):
        return polyad.load(data_directory.parent / "files/tables" / name, **options)

    shapes = {"iris3.csv": (50, 12), "caith.csv": (4, 5), "french_fries.csv": (10, 3, 12, 2, 5)}
    for name, shape in (shapes | {"sheet_per_sample.xlsx": (3, 6, 5)}).items():
        assert load(name).shape == shape
    assert load("month_names.csv").data[1].tolist() == [1, 1.1, 1.2, 1.3]
    for name in ("WeightLoss.csv", "respiratory.csv"):
        with pytest.raises(polyad.InputError, match="Give their roles"):
            load(name)
    assert load("WeightLoss.csv", values="wl1:se3").shape == (34, 6)


def test_load_stacks_directory_of_spectra_into_matrix(tmp_path):
    for name, values in zip("abc", SIGNAL[:, :, 0], strict=True):
        rows = [("nm", "signal"), *zip(TIMES, values, strict=True)]
        (tmp_path / f"{name}.csv").write_text(format_csv(rows))
    np.testing.assert_array_equal(polyad.load(tmp_path), SIGNAL[:, :, 0])
    with pytest.raises(polyad.InputError, match="2 or more modes"):
        polyad.load(tmp_path / "a.csv")


@pytest.mark.parametrize("absent", ["missing", "zero"])
def test_load_keeps_stacked_sparse_samples_sparse(tmp_path, absent):
    indices = np.random.default_rng(0).integers(0, 330, (2, 3000, 3))
    for name, sample_indices in zip("ab", indices, strict=True):
        stored_indices = np.unique([*sample_indices, *([n] * 3 for n in range(330))], axis=0)
        table = pd.DataFrame(stored_indices, columns=list("ijk")).assign(
            v=stored_indices[:, 0] + 0.5
        )
        table.to_csv(tmp_path / f"{name}.csv", index=False)
    loaded = polyad.load(tmp_path, index="i:k", values="v", absent=absent)
    assert loaded.shape == (2, 330, 330, 330)
    assert loaded.is_incomplete == (absent == "missing")
    assert loaded.data.data[loaded.data.coords[0] == 1].tolist() == table.v.tolist()


def test_load_requires_consistent_column_names_across_samples(tmp_path):
    table = make_index_frame(ex=[1, 2, 3], em=[1, 2, 3]).assign(v=COLUMN_A[:9])
    table.to_csv(tmp_path / "a.csv", index=False)
    for other in (table.rename(columns={"v": "blank"}), table[["em", "ex", "v"]]):
        other.to_csv(tmp_path / "b.csv", index=False)
        with pytest.raises(polyad.InputError, match=r"b\.csv has.*index="):
            polyad.load(tmp_path)
    np.testing.assert_array_equal(
        polyad.load(tmp_path, index="ex,em"), [COLUMN_A[:9].reshape(3, 3)] * 2
    )


def test_load_reads_headerless_text_as_sparse_only_with_absent(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("1 1 3.5\n1 2 6.5\n2 1 9.5\n")
    with pytest.raises(polyad.InputError, match=r"axes=False.*absent='zero'"):
        polyad.load(path)
    assert np.asarray(polyad.load(path, absent="zero")).tolist() == [[3.5, 6.5], [9.5, 0]]
    assert polyad.load(path, axes=False).data[2].tolist() == [2, 1, 9.5]


def test_load_reads_long_table_with_mostly_absent_combinations(tmp_path):
    full = draw_normal(0, (20, 20, 20))
    observed = np.random.default_rng(0).random(full.shape) < 0.012
    rows = [[*index, full[*index]] for index in np.argwhere(observed)]
    loaded = load_csv_text(tmp_path, format_csv([["i", "j", "k", "value"], *rows]))
    np.testing.assert_allclose(loaded, np.where(observed, full, np.nan))
