"""The entry point of the `polyad` command, which reports an error as one line on stderr."""

import io
import os
import signal
import sys
import warnings

import typer

from polyad.cli.app import app
from polyad.errors import ConvergenceWarning, DegeneracyWarning, InputError, MissingLibraryError
from polyad.summary import escape_unprintable

# Errors due to the input or the environment, whose messages are complete. Any other is a bug.
USER_ERRORS = (InputError, MissingLibraryError, typer.TyperException, MemoryError, OSError)
SIGTERM_EXIT_CODE = 143  # 128 + SIGTERM, as shells report it.


def main() -> None:
    """Run the command in `sys.argv`, or print the help if there is none, and exit.

    An exception becomes a one-line message, unless the variable POLYAD_TRACEBACK is set.
    """
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # The summaries and the JSON output already report these conditions.
    warnings.simplefilter("ignore", ConvergenceWarning)
    warnings.simplefilter("ignore", DegeneracyWarning)
    warnings.showwarning = lambda message, *_: typer.echo(
        f"Warning: {escape_unprintable(message)}", err=True
    )
    # Exit through SystemExit, so that temporary output files are removed.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(SIGTERM_EXIT_CODE))
    try:
        sys.exit(app(prog_name="polyad", args=sys.argv[1:] or ["--help"], standalone_mode=False))
    except Exception as error:
        if os.environ.get("POLYAD_TRACEBACK"):
            raise
        message = error.format_message() if hasattr(error, "format_message") else str(error)
        if not isinstance(error, USER_ERRORS):
            message = f"polyad failed with {error!r}. Set POLYAD_TRACEBACK=1 to see the traceback."
        # A MemoryError often has no message.
        sys.exit(f"Error: {escape_unprintable(message) or 'Out of memory.'}")
