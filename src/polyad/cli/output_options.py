"""The options that select a command's output files and its print format."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from polyad.cli import options
from polyad.errors import InputError

if TYPE_CHECKING:
    from polyad.cli.job import Job


@dataclass(frozen=True)
class OutputOptions(options.OptionGroup):
    """The paths of the saved result and of the report, and whether to print JSON."""

    out: options.OutOption = None
    report: options.ReportOption = None
    as_json: options.JsonOption = False

    def create_job(self, input_path: Path | None = None, *, is_table: bool = False) -> "Job":
        """Validate the output paths, and return the job that writes to them.

        Args:
            input_path: The command's input, which no output may overwrite.
            is_table: Whether the result is a single table, so that `out` must be a .csv file.
        """
        from polyad.cli.job import Job  # noqa: PLC0415 (it imports NumPy, which --help must not)

        if is_table and self.out is not None and self.out.suffix.lower() != ".csv":
            raise InputError(
                f"--out must end in .csv, since the scores are one table, but is {self.out}."
            )
        return Job(input_path, self.out, self.report, self.as_json)
