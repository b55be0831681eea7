"""Commands that reports suggest keep the original options and run as written."""

import html
import re
import shlex

import numpy as np
import pytest

import polyad
from tests.support.cli import invoke_cli
from tests.support.dyes import make_dye_scans
from tests.support.generators import make_noisy_cp, mask_random_entries

pytestmark = pytest.mark.filterwarnings("ignore::polyad.DegeneracyWarning")


def extract_commands(page):
    """Return the unescaped text of each code block of the HTML `page`."""
    return [html.unescape(text) for text in re.findall("<pre><code>(.*?)</code>", page)]


def test_suggested_commands_keep_options_and_run(tmp_path):
    X, _ = make_dye_scans(1)
    X[7] += 0.05 * np.random.default_rng(0).standard_normal(X.shape[1:])
    input_path = tmp_path / "my study's.nc"
    X.to_netcdf(input_path)
    options = "--nonnegative", "--crop", "emission=:500", "--exclude", "site 0", "--seed", "3"
    report_path = tmp_path / "a.html"
    invoke_cli(
        "cp",
        input_path,
        "--rank",
        3,
        *options,
        "--report",
        report_path,
        "--out",
        tmp_path / "a.npz",
    )
    commands = [
        shlex.split(command) for command in extract_commands(report_path.read_text("utf-8"))
    ]
    assert len(commands) == 3
    assert all(
        set(options) <= set(command) and not {"--out", "--report"} & set(command)
        for command in commands
    )
    without_outlier, lower_rank, selected_rank = (
        invoke_cli(*command[1:], "--json") for command in commands
    )
    assert {"site 0", "site 7"}.isdisjoint(without_outlier["coords"]["sample"])
    assert lower_rank["rank"] == 2
    assert selected_rank["rank"] == 2
    assert len(selected_rank["constraints"]) == 3


def test_python_report_suggests_runnable_python(tmp_path):
    X = make_noisy_cp((12, 10, 8), 2, 20)[0]
    mask = ~np.isnan(mask_random_entries(np.ones((12, 10, 8)), 0.2))
    fit = polyad.cp(X, 3, constraints={1: "orthogonal"}, mask=mask)
    with pytest.raises(polyad.InputError, match="mask"):
        polyad.report(fit, X)
    report = polyad.report(fit, X, mask=mask)
    assert report.save(tmp_path / "a.html").read_text("utf-8") == report.to_html()
    assert html.escape(report.headline) in report._repr_html_()
    namespace = {"polyad": polyad, "X": X, "mask": mask}
    results = [eval(line, namespace) for line in extract_commands(report.to_html())]
    fits = [getattr(result, "fit", result) for result in results]
    assert {(refit.constraints[1], refit.layout.had_mask) for refit in fits} == {
        ("orthogonal", True)
    }
    (tmp_path / "b.html").write_text("mine")
    with pytest.raises(polyad.InputError, match="never replaced"):
        report.save(tmp_path / "b.html")


def test_report_flags_undetermined_components():
    X, _ = make_noisy_cp((20, 25, 12), 2, 40)
    first, second, _ = np.indices(X.shape)
    X[(first < 10) != (second < 12)] = np.nan
    answers = [finding.answer for finding in polyad.report(polyad.cp(X, 2), X).findings]
    assert "Not determined" in answers
