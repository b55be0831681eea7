"""Print a result, as its summary or as strict JSON."""

import json
from collections.abc import Mapping
from dataclasses import is_dataclass
from math import isfinite
from typing import Any

import typer

# The attributes of a result's layout that --json prints, after those in its `json_fields`.
LAYOUT_FIELDS = ("dims", "coords", "unobserved", "n_missing", "reading")


def get_json_fields(result: Any) -> dict[str, Any]:
    """Return, by name, the attributes of `result` and of its layout that --json prints."""
    json_fields = {name: getattr(result, name) for name in result.json_fields}
    if hasattr(result, "layout"):
        json_fields |= {name: getattr(result.layout, name) for name in LAYOUT_FIELDS}
    return json_fields


def get_optional_json_fields(result: Any) -> dict[str, Any] | None:
    """Return `get_json_fields(result)`, or None if `result` is None."""
    return None if result is None else get_json_fields(result)


def print_results(summaries: list[Any], json_fields: dict[str, Any], as_json: bool) -> None:
    """Print `json_fields` as one line of JSON if `as_json`, or else the non-None `summaries`."""
    if as_json:
        typer.echo(json.dumps(_to_json_value(json_fields), allow_nan=False))
    else:
        typer.echo("\n\n".join(str(summary) for summary in summaries if summary is not None))


def _to_json_value(value: Any) -> Any:
    """Convert `value` recursively to the types of strict JSON.

    Arrays become lists, dataclasses and complex numbers become objects, and unknown types become
    strings. NaN, infinities and a large implicit identity factor become None.
    """
    if hasattr(value, "tolist"):
        from polyad.models.tucker import is_large_implicit_identity  # noqa: PLC0415 (imports NumPy)

        if is_large_implicit_identity(value):
            return None
        # The dtype kinds of datetimes, timedeltas and bytes.
        is_text = getattr(value.dtype, "kind", "") in ("M", "m", "S")
        value = (value.astype(str) if is_text else value).tolist()
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    if is_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping):
        return {key: _to_json_value(item) for key, item in value.items()}
    if isinstance(value, complex):
        return {"real": _to_json_value(value.real), "imag": _to_json_value(value.imag)}
    if isinstance(value, float):
        return value if isfinite(value) else None
    return value if isinstance(value, int | str | None) else str(value)
