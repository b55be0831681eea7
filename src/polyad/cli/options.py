"""Option types that several commands share, option groups, and parsers of option values."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, ClassVar

import typer

from polyad.errors import InputError

SavedFitArgument = Annotated[
    Path, typer.Argument(help="A CP fit, saved with --out as .npz.", readable=False)
]
OutOption = Annotated[
    Path | None,
    typer.Option(
        help="Save the result: .npz is reloadable, .mat and .csv are exports.", readable=False
    ),
]
ReportOption = Annotated[
    Path | None, typer.Option(help="Write a self-contained .html report.", readable=False)
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the full result as JSON.")]
GroupsOption = Annotated[
    Path | None,
    typer.Option(
        help="A CSV file whose rows are a sample and its group, such as the subject of a "
        "replicate. [default: detected from the residuals]",
        readable=False,
    ),
]
SeedOption = Annotated[int, typer.Option(min=0, help="The seed of all random choices.")]
TolOption = Annotated[
    float | None, typer.Option(help="The relative decrease in squared error at which to stop.")
]
MaxIterOption = Annotated[int | None, typer.Option(help="The maximum number of iterations.")]
RidgeOption = Annotated[
    float | None,
    typer.Option(help="The ridge penalty; 0 disables it. [default: only if the fit diverges]"),
]


@dataclass(frozen=True)
class OptionGroup:
    """Base class of the dataclasses whose fields are a command's options.

    Attributes:
        is_cp_input: Whether `polyad cp` takes this group to read or prepare its input, so that a
            suggested `polyad cp` command must repeat these options.
    """

    is_cp_input: ClassVar[bool] = False


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Decorate `command` so that Typer sees each field of its dataclass parameters as an option.

    The wrapper's signature lists those fields in place of each such parameter. When it is called,
    it rebuilds the dataclasses from their values and passes them to `command`.
    """
    parameters = inspect.signature(command).parameters
    group_types: dict[str, Any] = {
        name: parameter.annotation
        for name, parameter in parameters.items()
        if is_dataclass(parameter.annotation)
    }
    group_fields = {
        name: inspect.signature(group_type).parameters for name, group_type in group_types.items()
    }

    @wraps(command)
    def run_command(**kwargs: Any) -> None:
        """Collect the flat options in `kwargs` into their group objects, and call `command`."""
        for name, group_type in group_types.items():
            kwargs[name] = group_type(**{field: kwargs.pop(field) for field in group_fields[name]})
        command(**kwargs)

    expanded: list[inspect.Parameter] = []
    for name, parameter in parameters.items():
        expanded += group_fields[name].values() if name in group_types else [parameter]
    # Keyword-only parameters may be in any order, whether or not they have defaults.
    run_command.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in expanded]
    )
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in expanded}
    return run_command


def drop_none_values(**kwargs: Any) -> dict[str, Any]:
    """Return the `kwargs` that are not None, so that the library's defaults apply to the others."""
    return {name: value for name, value in kwargs.items() if value is not None}


def parse_mode_assignment(flag: str, text: str, example: str) -> tuple[int | str, str]:
    """Split `text`, of the form MODE=VALUE, into the mode's index or name and the value.

    `flag` is the option's name and `example` a valid value, both for the error message.
    """
    mode, _, value = text.rpartition("=")
    if not (mode.strip() and value.strip()):
        raise InputError(f"{flag} must look like {example}, but is {text!r}.")
    return parse_mode(mode.strip()), value.strip()


def parse_mode(text: str) -> int | str:
    """Return `text` as a mode index if it is an integer, and otherwise unchanged, as a name."""
    return int(text) if text.removeprefix("-").isdecimal() else text


def parse_ranks(text: str | None) -> Any:
    """Parse a value of --ranks, such as 20,20,none or 20x20x5, into a list of integers and None.

    A single integer is returned by itself, and a `text` of None gives None.
    """
    if text is None:
        return None
    tokens = re.findall(r"[^\s,x×()\[\]]+", text.lower())
    try:
        ranks = [None if token == "none" else int(token) for token in tokens]
    except ValueError:
        raise InputError(f"--ranks must look like 20,20,none, but is {text!r}.") from None
    return ranks[0] if len(ranks) == 1 and ranks[0] is not None else ranks
