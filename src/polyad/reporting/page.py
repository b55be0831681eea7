"""The parts of a report, and its rendering as one self-contained HTML file."""

import base64
import html
import io
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import jinja2
import matplotlib
from matplotlib.figure import Figure

import polyad
from polyad.io.writing import write_files
from polyad.reporting.paths import require_report_path
from polyad.summary import Summary, SummaryMixin, escape_unprintable

FIGURE_RC_PARAMS = {
    "svg.fonttype": "none",  # The browser renders the text, in any writing system.
    "svg.hashsalt": "polyad",  # Makes the element IDs, and so the file, reproducible.
    "text.usetex": False,
    "text.parse_math": True,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
"""The Matplotlib settings of a report's figures, which override the user's."""


@dataclass(frozen=True)
class Finding:
    """One conclusion at the top of a report.

    Attributes:
        topic: Its heading, such as "Rank".
        answer: The conclusion in a few words.
        detail: Its explanation.
        severity: "good", "warning", "bad" or "neutral". It is the CSS class that sets the colour.
    """

    topic: str
    answer: str
    detail: str = ""
    severity: str = "neutral"


@dataclass(frozen=True)
class Advice:
    """A suggestion for the next fit.

    Attributes:
        text: The suggestion. Text between backticks is rendered as code.
        command: The shell command or Python call that carries it out, or "" if there is none.
    """

    text: str
    command: str = ""


@dataclass(frozen=True)
class FigureSpec:
    """A figure that is drawn when the page is rendered.

    Attributes:
        caption: The image's alternative text. It is also shown, if it ends in a full stop.
        draw: Draws on an empty Matplotlib figure.
        size: The width and height in inches.
    """

    caption: str
    draw: Callable[[Figure], object]
    size: tuple[float, float] = (4.4, 3.2)

    def render_data_uri(self) -> str:
        """Draw the figure, and return it as an SVG data URI. No script can run in such an image."""
        stream = io.BytesIO()
        with matplotlib.rc_context(FIGURE_RC_PARAMS), warnings.catch_warnings():  # type: ignore[arg-type]
            warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser has other fonts.
            figure = Figure(self.size, layout="constrained")
            self.draw(figure)
            empty_metadata = dict.fromkeys(["Date", "Creator", "Format", "Type"])
            figure.savefig(stream, format="svg", dpi=150, metadata=empty_metadata)
        return f"data:image/svg+xml;base64,{base64.b64encode(stream.getvalue()).decode()}"


@dataclass(frozen=True)
class Section:
    """A titled part of a report. Its other attributes are optional, and are shown in this order.

    Attributes:
        title: The heading.
        text: An introductory paragraph.
        figures: The figures.
        table: Rows of cells, of which the first is the header.
        fields: Named values, shown as a definition list.
    """

    title: str
    text: str = ""
    figures: Sequence[FigureSpec] = ()
    table: Sequence[Sequence[str]] = ()
    fields: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, repr=False)
class Report(SummaryMixin):
    """The conclusions on a result, with advice and evidence. A notebook shows it as a web page.

    Attributes:
        subject: The kind of result and its data, as the page's title.
        headline: The main conclusion, in one line.
        findings: The conclusion on each topic.
        advice: Suggestions for the next fit.
        sections: The figures and tables.
        source: The path of the data, which `save` never overwrites, or None.
    """

    subject: str
    headline: str
    findings: list[Finding]
    advice: list[Advice]
    sections: list[Section]
    source: Path | None = None

    def build_summary(self) -> Summary:
        """Return the report as a text summary: its headline, findings and advice."""
        fields = {finding.topic: f"{finding.answer}. {finding.detail}" for finding in self.findings}
        notes = [f"{suggestion.text} {suggestion.command}" for suggestion in self.advice]
        return Summary(f"{self.subject}: {self.headline}", fields, notes)

    def _repr_html_(self) -> str:
        """Return the page in an iframe, which isolates its styles from the notebook's."""
        style = "width: 100%; height: 50rem; border: 0"
        return f'<iframe sandbox style="{style}" srcdoc="{html.escape(self._html)}"></iframe>'

    def to_html(self) -> str:
        """Return the report as one self-contained HTML page, with all text escaped."""
        return self._html

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the page to a .html file, and return its path. It replaces only a report."""
        output_path = Path(path).expanduser()
        require_report_path(output_path, self.source)
        content = self._html.encode()
        return write_files({output_path: lambda stream: stream.write(content)}, self.source)[0]

    @cached_property
    def _html(self) -> str:
        """The rendered template page.html. It is cached, since rendering draws every figure."""
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader("polyad.reporting", "."),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            finalize=lambda value: value if str(value).isprintable() else escape_unprintable(value),
            trim_blocks=True,
            lstrip_blocks=True,
        )
        return environment.get_template("page.html").render(report=self, version=polyad.__version__)
