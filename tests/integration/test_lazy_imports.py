"""Heavy libraries are imported only when they are used."""

import os
import subprocess
import sys

import numpy as np


def test_cp_command_does_not_import_unused_libraries(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(24.0).reshape(2, 3, 4))
    script = (
        "import sys; from polyad.cli.app import app;"
        "app('cp x.npy --rank 1 --out fit.npz'.split(), standalone_mode=False);"
        "assert not {'sklearn', 'pandas', 'matplotlib', 'scipy.optimize'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=False).returncode == 0


def test_cli_entry_point_does_not_import_numpy_and_completes_commands():
    script = "import sys, polyad.cli.main; assert 'numpy' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
    completion_variables = {
        "_POLYAD_COMPLETE": "complete_bash",
        "COMP_WORDS": "polyad co",
        "COMP_CWORD": "1",
    }
    command_line = [sys.executable, "-m", "polyad"]
    assert subprocess.check_output(command_line, env=os.environ | completion_variables).split() == [
        b"compare"
    ]


def test_import_and_dense_fit_do_not_load_optional_libraries():
    script = (
        "import sys, polyad; assert 'numpy' not in sys.modules;"
        "polyad.cp([[1, 2], [3, 4]], 1);"
        "assert not {'rich', 'typer', 'matplotlib', 'numba', 'tensorly'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_dense_cp_does_not_import_numba_or_dask():
    script = (
        "import sys, polyad; polyad.cp([[1, 2], [3, 4]], 1);"
        "assert not {'numba', 'dask'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
