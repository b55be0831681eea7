"""Convert the record of a result in format version 1, 2 or 3 to the current version.

Those versions have no specification: constraints, an active coherence limit and a chosen ridge
show only in display text. The strings below are copies of that text as it was written, and must
not follow any change to what polyad displays.
"""

from typing import Any

import numpy as np

from polyad.fitting.records import Record, parse_integers, parse_text_mapping
from polyad.models.cp import CPModel
from polyad.solvers.cp import Terms

FIRST_VERSION_WITH_SPECIFICATION = 4  # Records from this version on need no migration.

# Display text in files of versions 1 to 3.
_FIXED_NAMES = ("fixed", "partly fixed")
_FREE_COLUMN_SEPARATOR = ", otherwise "
_COHERENCE_LIMITED_SOLVER = "augmented Lagrangian"
_PARAFAC2_PLAN_TITLE = "Plan of the fit"

# Defaults for the header fields that some of those versions lack.
_LAYOUT_DEFAULTS = {"reading": {}, "auxiliary": [], "levels": {}, "attrs": "{}"}
_FIT_DEFAULTS: dict[str, Any] = {
    "ridge": 0.0,
    "is_weighted": False,
    "plan": None,
    "start_errors": [],
    "sample_mode": None,
    "whole_modes": [],
    "loss": "squares",
    "scale": None,
    "free_columns": {},
}


def migrate_record(record: Record, version: int) -> Record:
    """Return `record`, which was written in format `version`, in the current format."""
    if version >= FIRST_VERSION_WITH_SPECIFICATION:
        return record
    record = Record(_LAYOUT_DEFAULTS | _FIT_DEFAULTS) | record
    migrations = {"cp": _migrate_cp, "tucker": _migrate_tucker, "parafac2": _migrate_parafac2}
    migrate = migrations.get(record.read_field("kind", str, "a kind of result"))
    return record if migrate is None else record | migrate(record)


def _migrate_cp(record: Record) -> Record:
    """Return the specification, ridge reason and coherence flag that an old CP record lacks."""
    order = len(record.read_field("shape", parse_integers, "a list of sizes"))
    weights = record.read_array("weights", (None,), "fc")
    factors = [
        record.read_array(f"factor_{mode}", (None, len(weights)), "fc") for mode in range(order)
    ]
    plan_fields = _read_plan_fields(record)
    is_limit_active = plan_fields.get("solver") == _COHERENCE_LIMITED_SOLVER
    max_coherence = None
    if is_limit_active:  # The requested limit was not stored, but the model attains an active one.
        max_coherence = float(Terms.of(CPModel(weights, factors).unit_terms()[1]).coherence)
    header = {
        "is_coherence_limit_active": is_limit_active,
        "ridge_reason": plan_fields.get("ridge", ""),
    }
    return Record(header) | _build_specification(record, [len(weights)] * order, max_coherence)


def _migrate_tucker(record: Record) -> Record:
    """Return the specification and the ridge reason that an old Tucker record lacks."""
    untruncated_modes = record.read_field("whole_modes", parse_integers, "a list of modes")
    core_shape = record.read_array("core").shape
    ranks = [None if mode in untruncated_modes else size for mode, size in enumerate(core_shape)]
    header = {"ridge_reason": _read_plan_fields(record).get("ridge", "")}
    return Record(header) | _build_specification(record, ranks)


def _migrate_parafac2(record: Record) -> Record:
    """Return the specification that an old PARAFAC2 record lacks, and its plan with a title."""
    plan = record.read_field("plan", dict, "an object")
    if "lines" not in plan:  # Version 3 was written both with and without the title.
        plan = {"title": _PARAFAC2_PLAN_TITLE, "lines": plan}
    rank = record.read_array("scores", (None, None)).shape[1]
    return Record({"plan": plan}) | _build_specification(record, [rank] * 3)


def _read_plan_fields(record: Record) -> dict[str, str]:
    """Return the labelled lines of the plan, which version 1 does not have."""
    fields = record.read_optional_field(
        "plan", lambda plan: parse_text_mapping(plan["lines"]), 'an object with "lines"'
    )
    return fields or {}


def _build_specification(
    record: Record, ranks: list[int | None] | list[int], max_coherence: float | None = None
) -> Record:
    """Return the header field `specification` for an old record, and each fixed mode's matrix.

    The constraints are parsed from their display names. A fixed matrix is the mode's fitted factor,
    with NaN in its free columns. `ranks` and `max_coherence` are stored as passed.
    """
    display_names = {}
    if "constraints" in record.header:
        display_names = record.read_field("constraints", parse_text_mapping, "a name by mode")
    free_columns = record.read_field(
        "free_columns",
        lambda value: {mode: parse_integers(columns) for mode, columns in value.items()},
        "a list of columns by mode",
    )
    regularizers = {}
    arrays = {}
    for mode, display_name in display_names.items():
        # Except for fixed factors, the display name of a constraint was its registry key.
        keys = [display_name]
        first_name, *other_names = display_name.split(_FREE_COLUMN_SEPARATOR)
        if first_name in _FIXED_NAMES:
            keys = ["fixed", *other_names]
            factor = record.read_array(f"factor_{mode}", (None, None), "fc")
            is_free = np.isin(range(factor.shape[1]), free_columns.get(mode, ()))
            arrays[f"fixed_{mode}"] = np.where(is_free, np.nan, factor)
        regularizers[mode] = [{"key": key, "name": key} for key in keys]
    fields = {
        "ranks": ranks,
        "regularizers": regularizers,
        "loss": record.header["loss"],
        "ridge": record.read_nonnegative("ridge"),
        "max_coherence": max_coherence,
    }
    return Record({"specification": fields}, arrays)
