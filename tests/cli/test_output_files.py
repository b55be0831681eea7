"""Files that the commands write, and files that they must not overwrite."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest

from tests.support.cli import run_cli_json, run_cli_subprocess
from tests.support.generators import make_noisy_cp


@pytest.fixture
def input_path(tmp_path):
    np.save(tmp_path / "x.npy", make_noisy_cp((6, 7, 8), 2, 30)[0])
    return tmp_path / "x.npy"


def test_simulate_writes_figures_and_table(tmp_path):
    output = run_cli_json("simulate", "--runs", 1, "--out", tmp_path / "new")
    assert sorted(output["files"]) == sorted(map(str, (tmp_path / "new").glob("[!.]*")))
    assert len(output["files"]) == 4
    auto_solver_rows = [
        row for row in output["medians"] if (row["solver"], row["snr"]) == ("auto", 60)
    ]
    assert [row["exact_index"] < 5 * row["bound"] for row in auto_solver_rows] == [True, True]


def test_cp_does_not_overwrite_input(tmp_path):
    table = tmp_path / "a_i.csv"
    text = "i,j,x\n0,0,1.5\n0,1,2.5\n1,0,3.5\n1,1,4.5\n"
    table.write_text(text)
    for output_path in (table, tmp_path / "a.csv"):
        process = run_cli_subprocess("cp", table, "--rank", 1, "--out", output_path)
        assert "is the input" in process.stderr
    assert table.read_text() == text
    assert list(tmp_path.iterdir()) == [table]


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_cp_shows_progress_on_terminal_and_leaves_no_file_after_sigint(input_path):
    controller_fd, terminal_fd = os.openpty()
    nonterminating_options = ["--rank", "2", "--tol", "0", "--max-iter", "99999999"]
    arguments = ["cp", input_path, *nonterminating_options, "--out", input_path.with_name("o.npz")]
    command_line = [sys.executable, "-m", "polyad", *arguments]
    # Background jobs of a shell ignore SIGINT, and child processes would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(
        command_line, stderr=terminal_fd, env=os.environ | {"TERM": "xterm"}
    ) as process:
        os.close(terminal_fd)
        terminal_output = b""
        while b"relative error" not in terminal_output:
            terminal_output += os.read(controller_fd, 4096)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
    os.close(controller_fd)
    assert list(input_path.parent.iterdir()) == [input_path]


def test_report_overwrites_only_generated_report(input_path):
    report_path = input_path.with_name("index.html")
    command_line = ("bounds", input_path, "--rank", 1, "--report", report_path)
    assert [run_cli_subprocess(*command_line).returncode for _ in range(2)] == [0, 0]
    text = "<html>Made by polyad, and by me</html>"
    report_path.write_text(text)
    assert "never replaced" in run_cli_subprocess(*command_line).stderr
    assert report_path.read_text() == text


def test_simulate_does_not_overwrite_user_table(tmp_path):
    (tmp_path / "runs.csv").write_text("day,km\n1,5\n")
    assert "never replaced" in run_cli_subprocess("simulate", "--runs", 1, "--out", tmp_path).stderr
