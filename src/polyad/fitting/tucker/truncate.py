"""The HOSVD and the sequentially truncated HOSVD, with ranks chosen for a target error."""

from math import inf

import numpy as np

from polyad.errors import InputError
from polyad.problems.validated_data import ValidatedData
from polyad.solvers.hooi import OrthonormalTucker
from polyad.tensors.protocol import Subspace, Tensor

MAX_ITERATIVE_RANK = 600
"""The largest rank that an iterative eigensolver is asked for, since its cost grows with the rank.

A mode with at most this many eigenvalues has all of them computed at once.
"""

INITIAL_EIGENVALUE_COUNT = 32
"""The number of eigenvalues that are first computed for a longer mode. It doubles as needed."""

PRECISE_SUBSPACE_ERROR = 1e-4
"""A smaller relative error needs `precise` subspaces: a Gram matrix resolves only ε·‖X‖²."""


def compute_max_squared_error(data: ValidatedData, max_relative_error: float) -> float:
    """Return the squared error on `data.problem` that guarantees `max_relative_error`.

    It is slightly below `max_relative_error`²·‖X‖², to allow for rounding the model to the dtype of
    the results.
    """
    relative_error = max(max_relative_error - data.relative_rounding_error, 0)
    return relative_error**2 * data.problem.squared_norm * (1 - 1e-5)


def truncate_to_error(
    data: ValidatedData, max_relative_error: float, *, is_sequential: bool
) -> OrthonormalTucker:
    """Return a truncated HOSVD of complete `data` whose error is at most `max_relative_error`.

    The squared error that is still allowed is divided equally among the remaining modes, and each
    mode in turn gets the smallest rank within its part. If rounding prevents the target from being
    met, the result is the data itself, with no mode truncated.

    Args:
        data: Complete data.
        max_relative_error: The limit on ‖X − M‖ / ‖X‖.
        is_sequential: Whether each basis comes from the data as truncated so far, or from all data.

    Raises:
        InputError: If the data's storage cannot resolve that error, or the rank that it needs.
    """
    tensor = data.tensor
    is_resolution_limited = tensor.error_resolution > 1e-14
    if is_resolution_limited and max_relative_error < tensor.error_resolution:
        raise InputError(
            f"max_relative_error must be at least {tensor.error_resolution:g} for a "
            f"{tensor.storage_name}, but is {max_relative_error:g}."
        )
    max_squared_error = compute_max_squared_error(data, max_relative_error)
    if max_squared_error > 0 or tensor.squared_norm == 0:
        bases = {}
        core = tensor
        remaining_error = max_squared_error
        for mode in range(tensor.ndim):
            subspace, rank = _find_min_rank(
                core if is_sequential else tensor,
                mode,
                max_tail=remaining_error / (tensor.ndim - mode),
                precise=max_relative_error < PRECISE_SUBSPACE_ERROR,
            )
            bases[mode] = subspace.get_basis(rank)
            remaining_error = max(remaining_error - subspace.compute_tail_sum(rank), 0)
            core = core.project_modes({mode: bases[mode]})
        model = OrthonormalTucker(bases, core)
        if model.compute_squared_error(tensor) <= max_squared_error:
            return model
    return OrthonormalTucker({}, tensor)


def _find_min_rank(
    tensor: Tensor, mode: int, *, max_tail: float, precise: bool
) -> tuple[Subspace, int]:
    """Return the leading subspace of `mode`, and the smallest rank whose tail is within `max_tail`.

    The tail is the sum of the eigenvalues of the mode's Gram matrix beyond the rank. `precise` is
    passed to `Tensor.compute_leading_subspace`.

    Raises:
        InputError: If the eigensolver is iterative, and the rank would exceed `MAX_ITERATIVE_RANK`.
    """
    max_rank = min(tensor.shape[mode], tensor.size // tensor.shape[mode])
    eigenvalue_count = max_rank if max_rank <= MAX_ITERATIVE_RANK else INITIAL_EIGENVALUE_COUNT
    while True:
        subspace = tensor.compute_leading_subspace(mode, eigenvalue_count, precise=precise)
        # Entry k is the tail at rank k + 1, summed from the smallest eigenvalue up.
        tails = np.cumsum(
            np.append(subspace.remaining_eigenvalue_sum, subspace.eigenvalues[:0:-1])
        )[::-1]
        if tails[-1] <= max_tail or eigenvalue_count == max_rank:
            return subspace, min(1 + int((tails > max_tail).sum()), len(tails))
        # No further eigenvalue is larger than the last one computed.
        min_rank = eigenvalue_count + (tails[-1] - max_tail) / (subspace.eigenvalues[-1] or inf)
        if not tensor.has_exact_subspaces and min_rank > MAX_ITERATIVE_RANK:
            raise InputError(
                f"max_relative_error needs a rank of about {min_rank:,.0f} or more in mode {mode}, "
                f"but the limit for a {tensor.storage_name} is {MAX_ITERATIVE_RANK}. "
                "Raise max_relative_error."
            )
        eigenvalue_count = min(2 * eigenvalue_count, max_rank)
