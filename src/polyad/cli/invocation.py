"""Reconstruct a command line with modified options, for the suggestions in a report."""

import os
import shlex
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from polyad.cli.input_options import BackendOptions, InputOptions
from polyad.cli.preprocessing_options import PreprocessingOptions


@dataclass(frozen=True)
class Invocation:
    """A command and its parsed options.

    Attributes:
        command_name: The subcommand of `polyad`, such as "cp".
        option_groups: Its `OptionGroup`s, without the output options, so that a suggested command
            does not overwrite the results.
    """

    command_name: str
    option_groups: Sequence[Any]

    def __call__(self, command: str | None = None, **overrides: Any) -> str:
        """Return the shell-quoted command line with `overrides` applied, or "" if there is none.

        Args:
            command: Another subcommand to run on the same input: "cp" or "eem".
            **overrides: New values of options, by field name. `exclude` extends the current list.
                Options that would conflict with an override are reset.
        """
        groups = self.option_groups if command is None else self._get_transferable_groups(command)
        if overrides.get("rank"):
            overrides |= {"max_rank": None, "criterion": None}
        if overrides.get("criterion") == "held-out":
            overrides["groups"] = None
        if "loss" in overrides:
            overrides["criterion"] = None
        if overrides.get("nonnegative") is False:
            if self.command_name == "eem":  # It always fits a non-negative model.
                return ""
            overrides["constraint"] = None
        option_names = {name for group in groups for name in vars(group)}
        if not groups or not option_names.issuperset(overrides):
            return ""
        arguments = ["polyad", command or self.command_name]
        for group in groups:
            arguments += _iter_arguments(_apply_overrides(group, overrides))
        return subprocess.list2cmdline(arguments) if os.name == "nt" else shlex.join(arguments)

    def _get_transferable_groups(self, command: str) -> list[Any]:
        """Return the option groups to pass to `command`, "cp" or "eem", or [] if it cannot apply.

        Any command passes its input options to "cp". Only "cp" passes its options to "eem", and
        only if "eem" supports all of the input and preprocessing options that were given.
        """
        if command == "cp":
            return [group for group in self.option_groups if group.is_cp_input]
        if self.command_name != "cp":
            return []
        # `eem` names the modes itself, and has no long tables, centring, scheduler or device.
        input_options, backend_options, preprocessing_options, *other_groups = self.option_groups
        spectral_crops = [
            text
            for text in preprocessing_options.crop or ()
            if text.startswith(("emission=", "excitation="))
        ]
        supported_options = (
            InputOptions(
                input_options.file,
                variable=input_options.variable,
                drop_excluded=input_options.drop_excluded,
            ),
            BackendOptions(),
            PreprocessingOptions(
                exclude=preprocessing_options.exclude, crop=spectral_crops or None
            ),
        )
        if (input_options, backend_options, preprocessing_options) != supported_options:
            return []
        return [input_options, preprocessing_options, *other_groups]


def _apply_overrides(group: Any, overrides: dict[str, Any]) -> Any:
    """Return a copy of an option `group` with those `overrides` that are fields of it.

    The sample names under "exclude" are appended to the group's, as one comma-separated value
    unless a name itself contains a comma.
    """
    values = {name: value for name, value in overrides.items() if name in vars(group)}
    if "exclude" in values:
        names = [str(name) for name in values["exclude"]]
        if not any("," in name for name in names):
            names = [",".join(names)]
        values["exclude"] = [*(group.exclude or ()), *names]
    return replace(group, **values)


def _iter_arguments(group: Any) -> Iterator[str]:
    """Yield the command-line arguments for an option `group`'s path and non-default fields.

    A value that starts with "-" is written so that it cannot be parsed as a flag.
    """
    for field in fields(group):
        flag = field.name.replace("_", "-")
        value = getattr(group, field.name)
        if field.name == "file":
            yield str(Path(value).resolve() if str(value).startswith("-") else value)
        elif value == field.default:
            continue
        elif isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        else:
            items = value if isinstance(value, list) else [value]
            for text in map(str, items):
                if text.startswith("-"):
                    yield f"--{flag}={text}"
                else:
                    yield f"--{flag}"
                    yield text
