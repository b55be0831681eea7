"""The decorator that makes public fitting functions warn, and its inverse for internal fits."""

import warnings
from collections.abc import Callable
from functools import wraps
from inspect import unwrap
from typing import ParamSpec, Protocol, TypeVar, cast


class _SupportsWarnings(Protocol):
    """A result that can list the warnings that apply to it."""

    def get_warnings(self) -> list[Warning]:
        """Return the warnings that apply to this result, without emitting them."""


FitT = TypeVar("FitT", bound=_SupportsWarnings)
P = ParamSpec("P")


def emit_fit_warnings(fit_function: Callable[P, FitT]) -> Callable[P, FitT]:
    """Wrap `fit_function` to emit each of its result's `get_warnings()` at the caller's line."""

    @wraps(fit_function)
    def fit_and_warn(*args: P.args, **kwargs: P.kwargs) -> FitT:
        """Call `fit_function`, emit its result's warnings, and return that result."""
        fit = fit_function(*args, **kwargs)
        for warning in fit.get_warnings():
            warnings.warn(warning, stacklevel=2)
        return fit

    return fit_and_warn


def without_fit_warnings(fit_function: Callable[P, FitT]) -> Callable[P, FitT]:
    """Return the function that `emit_fit_warnings` wrapped, for callers that report by themselves.

    Unlike a warnings filter, this changes no global state, and so is thread-safe.
    """
    return cast("Callable[P, FitT]", unwrap(fit_function))
