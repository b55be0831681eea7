"""Output, exit codes and error messages of the commands."""

import subprocess
import sys

import numpy as np
import pytest

import polyad
from polyad.fitting.cp.plan import SOLVERS
from tests.support.cli import run_cli_json, run_cli_subprocess
from tests.support.generators import make_noisy_cp


@pytest.fixture
def input_path(tmp_path):
    np.save(tmp_path / "x.npy", make_noisy_cp((6, 7, 8), 2, 30)[0])
    return tmp_path / "x.npy"


@pytest.mark.parametrize(
    ("arguments", "fit"),
    [
        (["cp", "--rank", 2], lambda X: polyad.cp(X, 2)),
        (
            ["cp", "--rank", 2, "--max-coherence", 0.001],
            lambda X: polyad.cp(X, 2, max_coherence=0.001),
        ),
        (["tucker", "--ranks", "2,None,3"], lambda X: polyad.tucker(X, (2, None, 3))),
        (
            ["tucker", "--max-relative-error", 0.1],
            lambda X: polyad.tucker(X, max_relative_error=0.1),
        ),
    ],
)
def test_json_output_matches_attributes_of_library_fit(input_path, arguments, fit):
    output = run_cli_json(*arguments, input_path)
    expected = fit(np.load(input_path))
    assert {"relative_error", "squared_error", "status", "factors"} <= set(output)
    for name, value in output.items():
        owner = expected.layout if name in ("coords", "n_missing", "reading") else expected
        if name not in ("rank_choice", "validation", "error_bars", "warning"):
            np.testing.assert_equal(
                value, str(owner.status) if name == "status" else getattr(owner, name)
            )


def test_json_output_is_strict_for_complex_and_overflowing_values(tmp_path):
    np.save(tmp_path / "x.npy", 1e200 * make_noisy_cp((4, 4, 4), 1, 20, field="complex")[0])
    output = run_cli_json("cp", tmp_path / "x.npy", "--rank", 1)
    assert output["squared_error"] is None
    assert set(output["factors"][0][0][0]) == {"real", "imag"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["cp", "--rank", 0], "rank must be"),
        (["cp", "--rank", 2.5], "--rank"),
        (["cp", "--out", "fit.pickle"], "must end in"),
        (["cp", "--report", "nowhere/report.html"], "no directory"),
        (["cp", "--nonnegative", "--max-coherence", "auto"], "not both"),
        (["cluster", "--n-clusters", 2, "--mode", "time"], "no mode named"),
        (["cp", "--rank", 2, "--variable", "\x1b[31m\n"], r"\x1b[31m\n"),
        (["tucker"], "--ranks or --max-relative-error"),
        (["tucker", "--ranks", "2,two,2"], "--ranks must look like"),
    ],
)
def test_error_is_one_line_on_stderr(input_path, arguments, message):
    process = run_cli_subprocess(*arguments, input_path)
    assert process.returncode > 0
    assert process.stdout == ""
    assert message in process.stderr
    assert process.stderr.count("\n") == 1


def test_demo_reports_expected_explained_variance():
    assert "explains 99.68" in run_cli_subprocess("demo").stdout


def test_cp_and_tucker_reach_expected_errors_on_real_data(data_directory):
    assert "0.0250485" in run_cli_subprocess("cp", data_directory / "amino.npz", "--rank", 3).stdout
    pines = run_cli_json(
        "tucker", data_directory / "indian_pines.npz", "--max-relative-error", 0.05
    )
    assert 0.045 < pines["relative_error"] <= 0.05


def test_bounds_rank_and_cluster_match_library_functions(input_path):
    X = np.load(input_path)
    assert (
        run_cli_json("bounds", input_path, "--rank", 1, "--tighten")["lower"]
        == polyad.cp_bounds(X, 1, tighten=True).lower
    )
    assert (
        run_cli_json("bounds", input_path, "--ranks", "1,2,2")["upper"]
        == polyad.tucker_bounds(X, (1, 2, 2)).upper
    )
    choice = run_cli_json("rank", input_path)
    assert choice["rank"] == 2
    assert [row["rank"] for row in choice["evidence"]] == [1, 2, 3]
    labels = run_cli_json("cluster", input_path, "--n-clusters", 3, "--mode", 1)["labels"]
    assert labels == polyad.cluster(X, 3, mode=1).labels.tolist()


def test_cp_selects_rank_and_saves_fits_for_compare_and_info(input_path):
    unconstrained_path = input_path.with_name("free.npz")
    nonnegative_path = input_path.with_name("positive.npz")
    assert run_cli_json("cp", input_path, "--out", unconstrained_path)["rank_choice"]["rank"] == 2
    assert (
        np.min(
            run_cli_json("cp", input_path, "--nonnegative", "--out", nonnegative_path)["factors"][0]
        )
        >= 0
    )
    expected = polyad.performance_index(
        *map(polyad.load_fit, (unconstrained_path, nonnegative_path))
    )
    assert run_cli_json("compare", unconstrained_path, nonnegative_path)["value"] == expected.value
    assert run_cli_json("info", unconstrained_path)["status"] == "converged"
    assert run_cli_json("info", input_path)["norm"] == pytest.approx(
        np.linalg.norm(np.load(input_path))
    )


def test_help_and_docstring_list_every_solver():
    help_text = subprocess.check_output([sys.executable, "-m", "polyad", "cp", "--help"], text=True)
    for name in SOLVERS:
        assert name in "".join(help_text.split())
        assert f'"{name}"' in polyad.cp.__doc__


def test_simulate_prints_table(tmp_path):
    process = run_cli_subprocess("simulate", "--runs", 1, "--out", tmp_path)
    _, header, first, *_, last = process.stdout.splitlines()
    assert header.split()[:3] == ["shape", "solver", "snr"]
    assert first.split()[1:3] == ["gradient", "0"]
    assert last == f"Wrote {tmp_path / 'runs.csv'}"


@pytest.mark.parametrize(
    "arguments",
    [
        "info",
        "cp --rank 1",
        "tucker --ranks 1",
        "bounds --rank 1",
        "rank",
        "cluster --n-clusters 2 --mode 0",
    ],
)
def test_commands_accept_and_display_column_roles(tmp_path, arguments):
    rows = (f"{i};{j};{k};{i + j * k},5;{i * j + k}\n" for i, j, k in np.ndindex(3, 4, 2))
    path = tmp_path / "a.csv"
    path.write_text("é;j;k;x;n\n" + "".join(rows), "cp1252")
    roles = ("--index", "k,é", "--index", "j", "--values", "n", "--encoding", "cp1252")
    report = () if arguments == "info" else ("--report", tmp_path / "a.html")
    output = " ".join(run_cli_subprocess(*arguments.split(), path, *roles, *report).stdout.split())
    assert "index columns 'k', 'é' and 'j' value columns 'n' columns left out 'x'" in output
    assert not report or "columns left out" in report[1].read_text("utf-8")
