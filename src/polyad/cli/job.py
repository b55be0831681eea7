"""The steps that all commands on data share: validate output paths, read input, write outputs."""

import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import typer

from polyad.cli.input_options import BackendOptions, InputOptions
from polyad.cli.preprocessing_options import PreparedData, PreprocessingOptions
from polyad.cli.printing import print_results
from polyad.fitting.progress import show_progress_bar
from polyad.io.saving import build_result_writers, find_previous_tables, require_savable
from polyad.io.writing import Writer, write_files
from polyad.reporting.paths import require_report_path
from polyad.summary import escape_unprintable


@dataclass(frozen=True)
class Job:
    """A command's input and outputs. The paths are validated at creation, before any long fit.

    Attributes:
        input_path: The input, or None if the command has none.
        output_path: The value of --out, or None.
        report_path: The value of --report, or None.
        as_json: Whether to print JSON instead of summaries.
    """

    input_path: Path | None
    output_path: Path | None
    report_path: Path | None
    as_json: bool

    def __post_init__(self) -> None:
        """Raise `InputError` if the output or the report may not be written to its path."""
        if self.output_path is not None:
            require_savable(self.output_path, self.resolved_input_path)
        if self.report_path is not None:
            require_report_path(self.report_path, self.resolved_input_path)

    @property
    def resolved_input_path(self) -> Path | None:
        """The absolute path of the input, which no output may overwrite."""
        return None if self.input_path is None else self.input_path.expanduser().resolve()

    @property
    def is_interactive(self) -> bool:
        """Whether stderr is a terminal, so that progress bars are shown."""
        return sys.stderr.isatty()

    def show_progress(self, title: str) -> AbstractContextManager[object]:
        """Return a context that shows a progress bar named `title`, if stderr is a terminal."""
        return show_progress_bar(title, self.is_interactive)

    def load_data(
        self,
        input_options: InputOptions,
        backend_options: BackendOptions,
        preprocessing_options: PreprocessingOptions | None = None,
    ) -> PreparedData:
        """Read the input tensor, apply any preprocessing, and copy it to the selected device."""
        if preprocessing_options is None:
            preprocessing_options = PreprocessingOptions()
        with self.show_progress("Reading"):
            data = preprocessing_options.prepare_data(backend_options.load_tensor(input_options))
            return replace(data, X=backend_options.move_to_device(data.X))

    def write_outputs(
        self,
        summaries: list[Any],
        json_fields: dict[str, Any],
        *,
        result: Any = None,
        build_report: Callable[[], Any] | None = None,
        extra_tables: Mapping[str, Any] | None = None,
        extra_writers: Mapping[Path, Writer] | None = None,
    ) -> None:
        """Write either all output files or none, and then print the result and the files' paths.

        Args:
            summaries: The objects to print, unless `as_json`. None is skipped.
            json_fields: The values to print if `as_json`, in which case no paths are printed.
            result: What to save to `output_path`, if both are set.
            build_report: Returns the `Report`. It is called only if `report_path` is set.
            extra_tables: Further tables for a CSV export of `result`, by file name suffix.
            extra_writers: The writers of any other files, by path.
        """
        writers = dict(extra_writers or {})
        if self.output_path is not None and result is not None:
            writers |= build_result_writers(result, self.output_path, **(extra_tables or {}))
        if self.report_path is not None and build_report is not None:
            with self.show_progress("Certifying and drawing"):
                html = build_report().to_html().encode()
            writers[self.report_path] = lambda stream: stream.write(html)
        previous_tables = find_previous_tables(self.output_path) if self.output_path else []
        written_paths = write_files(writers, self.resolved_input_path, previous_tables)
        print_results(summaries, json_fields, self.as_json)
        if written_paths and not self.as_json:
            typer.echo("".join(f"\nWrote {escape_unprintable(path)}" for path in written_paths))
            for path in previous_tables:
                if not path.exists():
                    typer.echo(f"Removed {escape_unprintable(path)}, a table of an earlier result")
