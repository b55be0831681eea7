"""Run the examples of each tutorial, and save their figures in docs/figures."""

import contextlib
import doctest
import tempfile
from pathlib import Path

from matplotlib import pyplot

DOCS_DIRECTORY = Path(__file__).resolve().parent


def run_examples(page):
    """Run the doctests of the Markdown file `page` in a temporary working directory."""
    text = page.read_text("utf-8").replace("```", "")
    examples = doctest.DocTestParser().get_doctest(text, {}, page.name, str(page), 0)
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(examples)


def save_open_figures(file_stem):
    """Save each open figure as docs/figures/`file_stem`-NUMBER.png, and close it."""
    for number in pyplot.get_fignums():
        path = DOCS_DIRECTORY / "figures" / f"{file_stem}-{number}.png"
        pyplot.figure(number).savefig(path, dpi=80)
    pyplot.close("all")


if __name__ == "__main__":
    for tutorial in sorted(DOCS_DIRECTORY.glob("tutorial-*.md")):
        run_examples(tutorial)
        save_open_figures(tutorial.stem)
