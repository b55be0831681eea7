"""Validation of a report's output path. It imports no plotting library, so it can run early."""

import re
from pathlib import Path

from polyad.errors import InputError
from polyad.io.writing import require_replaceable, require_writable

REPORT_FOOTER_PATTERN = re.compile(
    rb"<footer>Made by polyad [^<]*</footer>\s*</main>\s*</body>\s*</html>\s*$"
)
"""The end of page.html, which identifies a file as a report that may be replaced."""

FOOTER_SEARCH_BYTES = 200
"""The number of bytes at the end of a file that are searched, which is enough for the footer."""


def require_report_path(path: Path, source: Path | None) -> None:
    """Raise an `InputError` unless `path` is a writable HTML file that is new or an earlier report.

    `source` is the file or directory of the data, which must not be overwritten.
    """
    require_writable(path, source)
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"A report's file name must end in .html or .htm, got {path}.")
    require_replaceable(path, _is_report_file)


def _is_report_file(path: Path) -> bool:
    """Return True if the file at `path` ends with the footer of a polyad report."""
    with path.open("rb") as stream:
        stream.seek(max(path.stat().st_size - FOOTER_SEARCH_BYTES, 0))
        return REPORT_FOOTER_PATTERN.search(stream.read()) is not None
