"""Validation of the argument `ranks`, which gives the shape of a Tucker core."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from polyad import checks
from polyad.errors import InputError
from polyad.problems.validated_data import ValidatedData

Ranks = int | Sequence[int | None] | Mapping[Any, int | None]
"""One rank for all modes, one for each, or a dict by mode number or name. None is no truncation."""


def validate_ranks(
    ranks: Ranks, data: ValidatedData, skip_mode: int | None = None
) -> dict[int, int]:
    """Return the Tucker rank of each mode for which `ranks` gives one, by mode number.

    Args:
        ranks: The user's argument. A mode that is None, or absent from a dict, is not truncated.
        data: The data, whose number of observed slices in each mode limits that mode's rank.
        skip_mode: A mode whose rank is ignored, and which a sequence of ranks may omit.

    Raises:
        InputError: If the number of ranks is wrong, or a rank is not an integer within its limits.
    """
    layout = data.layout
    shape = data.problem.shape
    raw_ranks: list[Any]
    if isinstance(ranks, Mapping):
        is_scalar = False
        raw_ranks_by_mode = layout.resolve_mode_keys("ranks", ranks)
        raw_ranks = [raw_ranks_by_mode.get(mode) for mode in range(len(shape))]
    else:
        rank_array = np.array(ranks, dtype=object)
        is_scalar = rank_array.ndim == 0
        raw_ranks = [ranks] * len(shape) if is_scalar else rank_array.tolist()
    if skip_mode is not None and len(raw_ranks) == len(shape) - 1:
        raw_ranks.insert(skip_mode, None)
    if len(raw_ranks) != len(shape):
        raise InputError(
            f"ranks must have one entry for each of {len(shape)} modes, but is {ranks}."
        )

    ranks_by_mode = {}
    for mode, (raw_rank, size) in enumerate(zip(raw_ranks, shape, strict=True)):
        if raw_rank is None or mode == skip_mode:
            continue
        rank = checks.validate_integer("ranks" if is_scalar else f"ranks[{mode}]", raw_rank)
        if rank > size:
            limit_name = "number of observed slices" if mode in layout.unobserved else "size"
            raise InputError(
                f"The rank {raw_rank} of {layout.format_mode_name(mode)} is above that mode's "
                f"{limit_name}, {size}. Lower it, or give None to leave the mode untruncated."
            )
        ranks_by_mode[mode] = rank
    return ranks_by_mode
