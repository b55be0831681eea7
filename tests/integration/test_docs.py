"""Examples in docstrings, the README and the docs run and print the output that they show."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import pytest
from matplotlib import pyplot

import polyad

ROOT = Path(__file__).parents[2]
PAGES_WITH_EXAMPLES = [
    page
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    if ">>>" in page.read_text("utf-8")
]
DOCTEST_FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


def test_docstring_examples_match_output():
    names = [module_info.name for module_info in pkgutil.walk_packages(polyad.__path__, "polyad.")]
    modules = [importlib.import_module(name) for name in names if name != "polyad.__main__"]
    results = [doctest.testmod(module, optionflags=DOCTEST_FLAGS) for module in modules]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0


@pytest.mark.parametrize("page", PAGES_WITH_EXAMPLES, ids=lambda page: page.name)
def test_page_examples_match_output(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text("utf-8").replace("```", "")
    examples = doctest.DocTestParser().get_doctest(text, {}, page.name, str(page), 0)
    pyplot.switch_backend("agg")
    failure_count = doctest.DocTestRunner(optionflags=DOCTEST_FLAGS).run(examples).failed
    pyplot.close("all")
    assert failure_count == 0


def test_api_page_lists_every_public_name():
    documented_names = re.findall(r"::: polyad\.(\w+)", (ROOT / "docs/api.md").read_text("utf-8"))
    assert sorted(documented_names) == sorted(polyad.__all__)


def test_relative_link_targets_exist():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [
        (page, target)
        for page in pages
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    ]
    assert links
    assert [target for page, target in links if not (page.parent / target).exists()] == []
