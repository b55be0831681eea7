"""Search for the Tucker ranks that meet a target error with the fewest stored parameters."""

from collections.abc import Sequence
from math import prod

import numpy as np

from polyad.algebra import Array, compute_mode_product
from polyad.fitting.tucker.truncate import compute_max_squared_error
from polyad.problems.validated_data import ValidatedData
from polyad.solvers.hooi import OrthonormalTucker, compute_hosvd
from polyad.tensors.dense.tensor import DenseTensor

MAX_SWEEPS = 8
"""The maximum number of HOOI sweeps over the enlarged core, which limits the time of the search."""

MAX_SWEEPS_WITHOUT_IMPROVEMENT = 2
"""The search ends after this many consecutive sweeps that do not reduce the parameter count."""

MIN_SEARCH_ERROR = 1e-5
"""A smaller relative error is not searched for, since cumulative sums cannot resolve it."""


def minimize_parameter_count(
    data: ValidatedData, start: OrthonormalTucker, max_relative_error: float
) -> OrthonormalTucker:
    """Return a Tucker model within `max_relative_error` that has no more parameters than `start`.

    In an HOSVD core of about twice the ranks, cumulative sums give the error of every leading block
    at once. The block with the fewest parameters is improved by a sweep of HOOI, after which a
    smaller block may meet the target, and so on.

    Args:
        data: Complete data.
        start: A model that meets the target. It is returned if the search cannot improve on it.
        max_relative_error: The limit on ‖X − M‖ / ‖X‖.
    """
    tensor = data.tensor
    max_squared_error = compute_max_squared_error(data, max_relative_error)
    enlarged_ranks = [
        min(2 * rank + 4, size, tensor.size // size)
        for rank, size in zip(start.core.shape, tensor.shape, strict=True)
    ]
    max_core_size = max(2**20, min(tensor.size // 12, 2**26))  # Keeps within the memory limit.
    if (
        max_relative_error < MIN_SEARCH_ERROR
        or max_squared_error == 0
        or prod(enlarged_ranks) > max_core_size
    ):
        return start
    enlarged_model = compute_hosvd(tensor, dict(enumerate(enlarged_ranks)))
    core = enlarged_model.core.to_array()
    bases = dict(enlarged_model.bases)
    best_model = start
    ranks = start.core.shape
    sweeps_without_improvement = 0
    for _ in range(MAX_SWEEPS):
        for mode in range(tensor.ndim):
            rotation = _compute_mode_rotation(core, mode, ranks)
            core = compute_mode_product(core, rotation.conj().T, mode)
            bases[mode] = bases[mode] @ rotation
        ranks, squared_error = _find_smallest_block(
            core, tensor.shape, tensor.squared_norm, max_squared_error
        )
        best_count = _count_parameters(tensor.shape, best_model.core.shape)
        is_smaller = _count_parameters(tensor.shape, ranks) < best_count
        if squared_error <= max_squared_error and is_smaller:
            best_model = OrthonormalTucker(
                {mode: basis[:, : ranks[mode]] for mode, basis in bases.items()},
                DenseTensor(core[tuple(map(slice, ranks))].copy()),
            )
            sweeps_without_improvement = 0
        else:
            sweeps_without_improvement += 1
            if sweeps_without_improvement == MAX_SWEEPS_WITHOUT_IMPROVEMENT:
                break
    return best_model


def _count_parameters(shape: Sequence[int], ranks: Sequence[int | Array]) -> int | Array:
    """Return ∏ Rₙ + Σ IₙRₙ, the entries of a Tucker core and its factors. Array ranks broadcast."""
    return prod(ranks) + sum(size * rank for size, rank in zip(shape, ranks, strict=True))


def _compute_mode_rotation(core: Array, mode: int, ranks: Sequence[int]) -> Array:
    """Return the HOOI update of `mode` within `core`, as a square unitary matrix.

    Its columns are the left singular vectors, in descending order, of the unfolding of `core`
    after every other mode is truncated to its entry in `ranks`.
    """
    block = core[tuple(slice(None if n == mode else rank) for n, rank in enumerate(ranks))]
    size = core.shape[mode]
    subspace = DenseTensor(np.ascontiguousarray(block)).compute_leading_subspace(mode, size)
    return subspace.get_basis(size)


def _find_smallest_block(
    core: Array, shape: Sequence[int], squared_norm: float, max_squared_error: float
) -> tuple[tuple[int, ...], float]:
    """Return the shape and squared error of the leading block of `core` with the fewest parameters.

    Only blocks whose error is within `max_squared_error` count. If there is none, the result is the
    block of one entry, with its error.

    Args:
        core: The projection of the data on orthonormal bases.
        shape: The shape of the data.
        squared_norm: ‖X‖².
        max_squared_error: The limit on ‖X‖² − ‖block‖².
    """
    block_squared_norms = abs(core) ** 2
    for mode in range(core.ndim):
        np.cumsum(block_squared_norms, axis=mode, out=block_squared_norms)
    rank_grid = np.ix_(*(np.arange(1, size + 1) for size in core.shape))
    parameter_counts = np.where(
        block_squared_norms >= squared_norm - max_squared_error,
        _count_parameters(shape, rank_grid),
        np.inf,
    )
    last_index = np.argwhere(parameter_counts == parameter_counts.min())[0]
    squared_error = max(squared_norm - float(block_squared_norms[tuple(last_index)]), 0.0)
    return tuple((last_index + 1).tolist()), squared_error
