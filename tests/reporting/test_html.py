"""Findings, label escaping and browser rendering of HTML reports."""

import base64
import re
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
import xarray as xr
from typer.testing import CliRunner

from polyad.cli.app import app
from tests.support.generators import make_noisy_cp, make_unimodal_cp, mask_random_entries

SPECIAL_LABELS = [
    "<script>alert(1)</script>",
    "$x$",
    "[red]",
    "=SUM(A1)",
    "$\\frac$",
    "\x1b[31m",
    "日本語",
]
VALUES, _ = make_unimodal_cp((7, 12, 5), 2, 30)
X = xr.DataArray(
    VALUES, {"<b>$s$": SPECIAL_LABELS, "nm": np.arange(300, 324, 2)}, ("<b>$s$", "nm", "k")
)


def run_cli_output(*arguments):
    """Run the command in this process, assert exit code 0, and return stdout and stderr."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0
    return result.output


@pytest.fixture(scope="module")
def special_label_report(tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    X.to_dataframe("value").to_csv(directory / "data.csv")
    return run_cli_output(
        "cp", directory / "data.csv", "--report", directory / "report.html"
    ), directory


def test_report_escapes_special_characters_in_labels(special_label_report):
    output, directory = special_label_report
    html = (directory / "report.html").read_text("utf-8")
    assert "2 components explain 99.9" in html
    assert not re.search("<script|<b>|https?:|\x1b", html)
    svg = ElementTree.fromstring(base64.b64decode(re.search('base64,([^"]+)', html)[1]))
    assert {"$x$", "[red]", "=SUM(A1)", "$\\frac$", "<b>$s$", "日本語"} <= set(svg.itertext())
    assert "<b>$s$" in output
    assert "\x1b" not in run_cli_output("info", directory / "data.csv")


@pytest.mark.filterwarnings("ignore::polyad.DegeneracyWarning", "ignore::polyad.ConvergenceWarning")
@pytest.mark.parametrize(
    ("data", "arguments", "expected_text"),
    [
        (mask_random_entries(VALUES, 0.6), ["cp", "--rank", 2], "no useful lower bound"),
        (mask_random_entries(VALUES, 0.02), ["bounds", "--rank", 1], "explains at most"),
        (VALUES, ["cp", "--rank", 2], "Proved: no other model of this rank fits better"),
        (np.round(VALUES), ["cp", "--rank", 2], "--loss poisson"),
        (np.round(VALUES), ["cp", "--loss", "poisson"], "left out for the poisson loss"),
        (VALUES, ["cp", "--loss", "huber", "--error-bars"], "were discounted"),
        (make_noisy_cp((5, 6, 7), 2, 30, field="complex")[0], ["rank"], "on clear evidence"),
        (VALUES[0], ["cp", "--rank", 2], "Not unique"),
        (VALUES[0], ["cp", "--rank", 2, "--nonnegative"], "unless a constraint holds it"),
        (VALUES - 0.3, ["cp", "--nonnegative"], "Try without"),
        (np.zeros((3, 4, 5)), ["cp"], "Proved the best"),
        (1.0 * (np.indices((2, 2, 2)).sum(0) == 1), ["cp", "--rank", 2], "--max-coherence auto"),
        (VALUES * 1e200, ["tucker", "--ranks", 2], "Proved the best"),
        (VALUES, ["cluster", "--n-clusters", 3, "--mode", 1], "fall into 3 clusters"),
        (VALUES, ["bounds", "--rank", 2], "explains from"),
    ],
)
def test_report_contains_verdict_for_result(tmp_path, data, arguments, expected_text):
    np.save(tmp_path / "a.npy", data)
    run_cli_output(*arguments, tmp_path / "a.npy", "--report", tmp_path / "a.html")
    assert expected_text in (tmp_path / "a.html").read_text("utf-8")


def test_report_renders_in_browser_without_overflow_or_external_requests(special_label_report):
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    playwright = pytest.importorskip("playwright.sync_api")
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=browser).new_page()
        events = []
        page.on("request", lambda request: events.append(request.url))
        page.on("console", lambda message: events.append(message.text))
        report_uri = (special_label_report[1] / "report.html").as_uri()
        page.goto(report_uri)
        for width in (1280, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate("[...document.images].filter(image => image.naturalWidth).length") >= 8
        assert "<b>$s$" in page.inner_text("body")
        assert events == [report_uri]
