"""Reading of .npy and .npz files."""

import zipfile

import numpy as np
import pytest

import polyad

X = np.arange(24.0).reshape(2, 3, 4)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_load_selects_only_array_of_highest_order(tmp_path, save):
    notes = np.full((1, 1, 1, 1), None)
    save(
        tmp_path / "a.npz", axis=np.arange(3), table=np.eye(2), X=np.asfortranarray(X), notes=notes
    )
    np.testing.assert_array_equal(polyad.load(tmp_path / "a.npz"), X)
    assert polyad.load(tmp_path / "a.npz", variable="table").shape == (2, 2)


def test_load_accepts_uppercase_suffix(tmp_path):
    np.save(tmp_path / "a.npy", X)
    loaded = polyad.load((tmp_path / "a.npy").rename(tmp_path / "A.NPY"))
    assert polyad.tucker(loaded, 2).relative_error < 1e-14


def test_load_lists_candidates_when_variable_is_ambiguous(tmp_path):
    np.savez(tmp_path / "a.npz", raw=X, clean=X[:1])
    with pytest.raises(polyad.InputError, match=r"'raw' \(2×3×4.*'clean' \(1×3×4.*variable"):
        polyad.load(tmp_path / "a.npz")
    with pytest.raises(polyad.InputError, match="no variable 'X'"):
        polyad.load(tmp_path / "a.npz", variable="X")


@pytest.mark.parametrize(("name", "save"), [("a.npy", np.save), ("a.npz", np.savez_compressed)])
def test_load_rejects_truncated_file_and_names_it(tmp_path, name, save):
    path = tmp_path / name
    save(path, X)
    content = path.read_bytes()
    for length in range(0, len(content), 7):
        path.write_bytes(content[:length])
        with pytest.raises(polyad.InputError, match=name):
            polyad.load(path)


def test_load_rejects_pickled_objects(tmp_path):
    np.save(tmp_path / "a.npy", np.full((2, 2), None))
    with pytest.raises(polyad.InputError, match="objects"):
        polyad.load(tmp_path / "a.npy")


def test_load_rejects_small_file_declaring_huge_shape(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive, archive.open("X.npy", "w") as member:
        header = {"descr": "<f8", "fortran_order": False, "shape": (10**5,) * 3}
        np.lib.format.write_array_header_1_0(member, header)
    with pytest.raises(polyad.InputError, match="memory"):
        polyad.load(tmp_path / "a.npz")
