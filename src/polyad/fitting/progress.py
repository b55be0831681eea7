"""Progress bars and progress callbacks for long computations."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

Progress = bool | Callable[[float], None]
"""The argument `progress`: whether to show a bar, or a callback for each iteration's error."""


@contextmanager
def show_progress_bar(title: str, is_shown: bool = True) -> Iterator[Callable[[str], None]]:
    """Show an indeterminate progress bar on stderr for the duration of the context.

    Yields:
        A function that sets the status text after the bar. It does nothing unless `is_shown`.
    """
    if not is_shown:
        yield lambda _: None
        return
    from rich import progress  # noqa: PLC0415 (Rich is slow to import, and only a bar needs it)
    from rich.console import Console  # noqa: PLC0415

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=20),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.fields[status]}", markup=False),
    )
    console = Console(stderr=True)
    with progress.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=None, status="")
        yield lambda text: bar.update(task, status=text)


@contextmanager
def track_progress(
    progress: Progress,
    title: str,
    convert_error: Callable[[float], float],
    error_name: str = "relative error",
) -> Iterator[Callable[[float], None]]:
    """Yield the callback that passes a solver's squared error to the user after each iteration.

    Args:
        progress: A function to call with each value, True for a progress bar, or False.
        title: The text before the bar.
        convert_error: Converts the solver's squared error to the value that the user sees.
        error_name: The label of that value after the bar.
    """
    if callable(progress):
        yield lambda error: progress(float(convert_error(error)))
    elif progress:
        with show_progress_bar(title) as set_status:
            yield lambda error: set_status(f"{error_name} {convert_error(error):.6g}")
    else:
        yield lambda _: None
