"""Reading of sparse and dense tensors from text (FROSTT and Tensor Toolbox formats)."""

import gzip
import tracemalloc

import numpy as np
import pytest
import pyttb
from numpy.testing import assert_array_equal

import polyad
from tests.support.generators import draw_normal

VALUES = np.arange(60).reshape(3, 4, 5)
DENSE_VALUES = draw_normal(0, (4, 5, 6))


@pytest.mark.parametrize("name", ["a.tns", "a.TNS.gz", "a.txt"])
@pytest.mark.parametrize("base", [0, 1])
@pytest.mark.parametrize(
    "header", ["# Counts\n", "3\n3 4 5\n", "3 59\n3 4 5\n", "sptensor\n3\n3 4 5\n59\n"]
)
def test_load_reads_sparse_text_with_any_header_and_index_base(tmp_path, name, base, header):
    lines = (
        " ".join(map(str, [*(index + base), VALUES[*index] * 1.0])) for index in np.argwhere(VALUES)
    )
    text = (header + "\n".join(lines)).encode()
    (tmp_path / name).write_bytes(gzip.compress(text) if name.endswith("gz") else text)
    absent = "zero" if (name, header[0]) == ("a.txt", "#") else None
    assert_array_equal(polyad.load(tmp_path / name, absent=absent), VALUES)


def test_load_reads_matlab_matrix_export(tmp_path):
    entries = "".join(f"{value:.16e}\n" for value in VALUES[1].T.flat)
    (tmp_path / "a.tns").write_text(f"matrix\n2 \n4 5 \n{entries}")
    assert_array_equal(polyad.load(tmp_path / "a.tns"), VALUES[1])


def test_load_sparse_text_uses_under_100_bytes_per_entry(tmp_path):
    np.savetxt(tmp_path / "a.tns", np.random.default_rng(0).integers(1, 999, (50_000, 6)), "%d")
    tracemalloc.start()
    loaded = polyad.load(tmp_path / "a.tns")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * loaded.data.nnz


@pytest.mark.parametrize("name", ["a.tns", "a.txt"])
def test_load_treats_absent_entries_as_zero_or_missing(tmp_path, name):
    full = np.einsum("i,j,k", [1.0, 2, 3], [0, 1, 2, 3], [2, 1, 4, 3, 5])
    observed = VALUES % 7 > 0
    text = "".join(
        f"{i + 1} {j + 1} {k + 1} {full[i, j, k]}\n" for i, j, k in np.argwhere(observed)
    )
    path = tmp_path / name
    path.write_text(text)
    assert_array_equal(polyad.load(path, absent="zero"), full * observed)
    loaded = polyad.load(path, absent="missing")
    assert_array_equal(loaded, np.where(observed, full, np.nan))
    np.testing.assert_allclose(polyad.cp(loaded, 1).model.to_tensor(), full, atol=1e-3)
    path.write_text(f"{text}3 4 5 1.5\n")
    with pytest.raises(polyad.InputError, match="an entry twice"):
        polyad.load(path, absent="missing")


def test_load_does_not_infer_sparse_indices_from_headerless_columns(tmp_path):
    table = np.array([[400, 3, 0.5], [401, 0, 0.25], [402, 3, 1.5]])
    np.savetxt(tmp_path / "a.txt", table, fmt="%g")
    with pytest.raises(polyad.InputError, match=r"axes=False.*absent='zero'"):
        polyad.load(tmp_path / "a.txt")
    assert_array_equal(polyad.load(tmp_path / "a.txt", axes=False), table)
    assert polyad.load(tmp_path / "a.txt", absent="zero").shape == (403, 4)


@pytest.mark.parametrize(
    "convert",
    [
        pyttb.tensor,
        lambda X: pyttb.tensor(X * (X > 0)).to_sptensor(),
        lambda X: X[0],
    ],
)
def test_load_reads_pyttb_export_and_rejects_truncated_copy(tmp_path, convert):
    written = convert(DENSE_VALUES)
    path = tmp_path / "a.tns"
    pyttb.export_data(written, str(path))
    expected = written.double() if hasattr(written, "double") else written
    np.testing.assert_allclose(polyad.load(path), expected)
    path.write_text("\n".join(path.read_text().splitlines()[:-2]))
    with pytest.raises(polyad.InputError, match="ends early"):
        polyad.load(path)


@pytest.mark.parametrize("line", ["2 1", "2 1 x 3", "2 1.5 1 3", "2 -1 1 3"])
def test_load_reports_line_number_of_malformed_entry(tmp_path, line):
    (tmp_path / "a.tns").write_text(f"# note\n1 1 1 2\n\n{line}\n")
    with pytest.raises(polyad.InputError, match=r"a\.tns, line 4"):
        polyad.load(tmp_path / "a.tns")


def test_load_reads_genten_comments_and_factor_matrices(tmp_path):
    factors = "facmatrix\n2\n2 1\n1\n2\n// Mode 1\nfacmatrix\n2\n3 1\n3\n4\n5\n"
    (tmp_path / "a.txt").write_text(
        f"// A model,\n// of rank 1\nktensor\n2\n2 3\n1\n2.0\n{factors}"
    )
    np.testing.assert_allclose(polyad.load(tmp_path / "a.txt"), 2 * np.outer([1, 2], [3, 4, 5]))
