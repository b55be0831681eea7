"""`save` overwrites or deletes only unmodified files that polyad wrote."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import xarray as xr

import polyad
from tests.support.results import RESULT_FACTORIES, VALUES


def test_save_does_not_overwrite_data_files(tmp_path):
    np.savez(tmp_path / "a.npz", VALUES)
    scipy.io.savemat(tmp_path / "a.mat", {"X": VALUES})
    for name in ("a.npz", "a.mat"):
        with pytest.raises(polyad.InputError, match="never replaced"):
            polyad.save(RESULT_FACTORIES["cp"](), tmp_path / name)
        np.testing.assert_array_equal(polyad.load(tmp_path / name), VALUES)


def test_save_does_not_overwrite_modified_or_foreign_files(tmp_path):
    fit = RESULT_FACTORIES["cp"]()
    modified_path = tmp_path / "added.mat"
    polyad.save(fit, modified_path)
    variables = {k: v for k, v in scipy.io.loadmat(modified_path).items() if not k.startswith("_")}
    scipy.io.savemat(modified_path, variables | {"raw": VALUES})
    for name in ("text.mat", "a_weights.csv"):
        np.savetxt(tmp_path / name, VALUES[0])
    for name in ("added.mat", "text.mat", "a.csv"):
        with pytest.raises(polyad.InputError, match="never replaced"):
            polyad.save(fit, tmp_path / name)
    assert len(list(tmp_path.iterdir())) == 3


def test_interrupted_save_keeps_previous_file(tmp_path, monkeypatch):
    def write_partially_and_interrupt(stream, **_):
        stream.write(b"half")
        raise KeyboardInterrupt

    path = tmp_path / "a.npz"
    polyad.save(RESULT_FACTORIES["cp"](), path)
    monkeypatch.setattr(np, "savez", write_partially_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        polyad.save(RESULT_FACTORIES["tucker"](), path)
    assert list(tmp_path.iterdir()) == [path]
    assert polyad.load_fit(path).rank == 2


def test_save_removes_stale_tables_and_keeps_unrelated_files(tmp_path):
    unrelated_paths = polyad.save(RESULT_FACTORIES["cp"](), tmp_path / "a_2.csv")
    for name in ("a_copy.csv", "a_weights_old.csv"):
        unrelated_paths.append(tmp_path / name)
        unrelated_paths[-1].write_bytes(unrelated_paths[3].read_bytes())
    clashing = polyad.cp(xr.DataArray(VALUES, dims=["weights", "-k", "-K"]), 1)
    for result in (
        *(make_result() for make_result in RESULT_FACTORIES.values()),
        clashing,
        polyad.cp(VALUES, 1),
    ):
        written = polyad.save(result, tmp_path / "a.csv")
        assert sorted(tmp_path.glob("[!.]*")) == sorted(written + unrelated_paths)


def test_save_does_not_overwrite_table_with_user_column(tmp_path):
    fit = polyad.cp(np.arange(24.0).reshape(2, 3, 4), 1)
    path = tmp_path / "fit_mode_0.csv"
    polyad.save(fit, tmp_path / "fit.csv")
    edited = '\ufeff"mode_0","group","loading_0"\n0,"a",0.3\n1,"b",0.9\n'
    path.write_text(edited, "utf-8")
    with pytest.raises(polyad.InputError, match="never replaced"):
        polyad.save(fit, tmp_path / "fit.csv")
    assert path.read_text("utf-8") == edited


def test_save_does_not_overwrite_read_only_file(tmp_path):
    values = np.arange(24.0).reshape(2, 3, 4)
    (path,) = polyad.save(polyad.cp(values, 1), tmp_path / "fit.npz")
    path.chmod(0o444)
    with pytest.raises(polyad.InputError, match="read-only"):
        polyad.save(polyad.tucker(values, (1, 1, 1)), path)
    assert polyad.load_fit(path).model.weights.size == 1


def test_save_overwrites_or_removes_only_unmodified_tables(tmp_path):
    values = np.arange(24.0).reshape(2, 3, 4)
    first, second = (polyad.cp(polyad.LabelledTensor(values, (*d,)), 1) for d in ("abc", "xyz"))
    polyad.save(first, tmp_path / "fit.csv")
    user_files = {
        "fit_a.csv": (tmp_path / "fit_a.csv").read_bytes() + b'"mine",1\n',
        "fit_sample_scores.csv": '\ufeff"sample","score"\n"a",3\n'.encode(),
        "mice_weights.csv": '\ufeff"subject","weight"\n"a",73\n'.encode(),
        "old_x.csv": '\ufeff"x","component_0"\n0,1.0\n'.encode(),
    }
    for name, data in user_files.items():
        (tmp_path / name).write_bytes(data)
    polyad.save(second, tmp_path / "fit.csv")
    assert not (tmp_path / "fit_b.csv").exists()
    for fit, name in [(first, "fit_a"), (first, "mice_weights"), (second, "old_x")]:
        with pytest.raises(polyad.InputError, match=f"{name}.csv.*never replaced"):
            polyad.save(fit, tmp_path / f"{name.partition('_')[0]}.csv")
    assert {name: (tmp_path / name).read_bytes() for name in user_files} == user_files


def read_files(directory):
    """Return the contents of the files in `directory` by name, except temporary files."""
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.suffix != ".tmp"}


def test_csv_export_survives_interrupt_or_crash_at_each_step(tmp_path, monkeypatch):
    values = np.arange(24.0).reshape(4, 6)
    old_fit, new_fit, next_fit = (
        polyad.cp(polyad.LabelledTensor(values + offset, tuple(dims)), 1)
        for offset, dims in enumerate(["ab", "ac", "ad"])
    )
    monkeypatch.setattr("os.fsync", lambda _: None)
    expected = {}
    for name, fit in {"old": old_fit, "new": new_fit, "next": next_fit}.items():
        (tmp_path / name).mkdir()
        polyad.save(fit, tmp_path / name / "fit.csv")
        expected[name] = read_files(tmp_path / name)

    def interrupt_at_step(method, steps, directory):
        def call_and_interrupt(path, *arguments, **options):
            method(path, *arguments, **options)
            if next(steps) == 0:  # The copy is what a crash at this step would leave.
                shutil.copytree(directory, directory.with_suffix(".crashed"))
                raise KeyboardInterrupt

        return call_and_interrupt

    for step in range(10):  # The journal, 5 tables, the manifest, 2 stale tables and the journal.
        directory = shutil.copytree(tmp_path / "old", tmp_path / str(step))
        steps = itertools.count(-step)
        with monkeypatch.context() as patch:
            for name in ("replace", "unlink"):
                patch.setattr(Path, name, interrupt_at_step(getattr(Path, name), steps, directory))
            with pytest.raises(KeyboardInterrupt):
                polyad.save(new_fit, directory / "fit.csv")
        assert read_files(directory) == expected["new"]
        crashed_directory = directory.with_suffix(".crashed")
        crashed_files = read_files(crashed_directory)
        assert "fit.csv.incomplete.polyad" in crashed_files or crashed_files == expected["new"]
        polyad.save(next_fit, crashed_directory / "fit.csv")
        assert read_files(crashed_directory) == expected["next"]
