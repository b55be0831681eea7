"""Lazy compilation of Numba kernels. An unconstrained fit of a complete array never loads Numba."""

import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any, TypeVar, cast

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


@cache
def load_kernels(package: str) -> ModuleType:
    """Import and return the module `polyad.<package>.kernels`, which imports Numba."""
    return import_module(f"polyad.{package}.kernels")


def compile_kernel(function: FunctionT) -> FunctionT:
    """Wrap `function` in `numba.njit`, so that it is compiled on first use and releases the GIL.

    The machine code is cached on disk, unless no cache directory is writable.
    """
    options = {"nogil": True, "fastmath": {"contract", "reassoc"}, "error_model": "numpy"}
    try:
        return cast("FunctionT", _import_numba().njit(function, cache=True, **options))
    except RuntimeError:
        return cast("FunctionT", _import_numba().njit(function, **options))


@cache
def _import_numba() -> Any:
    """Import and return Numba, with a listener that reports when polyad's kernels are compiled."""
    import numba  # noqa: PLC0415
    from numba.core import event  # noqa: PLC0415

    class CompilationListener(event.Listener):
        def on_start(self, compile_event: Any) -> None:
            """Print the compilation notice if the function being compiled is polyad's."""
            if compile_event.data["dispatcher"].py_func.__module__.startswith("polyad."):
                _print_compilation_notice()

        def on_end(self, _: Any) -> None:
            """Do nothing. Numba's `Listener` requires this method."""

    event.register("numba:compile", CompilationListener())  # type: ignore[no-untyped-call]
    return numba


@cache
def _print_compilation_notice() -> None:
    """Print that kernels are being compiled, once per process, if stderr is a terminal."""
    if sys.stderr is not None and sys.stderr.isatty():
        print("polyad is compiling its loops, which takes a few seconds, once.", file=sys.stderr)
