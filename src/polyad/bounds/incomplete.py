"""Lower bounds for data with missing entries or weights, from its fully observed blocks.

A model's ranks on a block are at most its ranks on the tensor, and the errors on disjoint blocks
add. So J_opt(X) ≥ Σ J_opt(block).
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from math import prod

import numpy as np

from polyad.algebra import EPS, Array
from polyad.bounds.blocks import BlockIndex, find_complete_subtensors, iter_complete_submatrices
from polyad.bounds.spectra import iter_multimode_unfoldings
from polyad.problems.base import DataProblem
from polyad.tensors.dense.tensor import DenseTensor

MAX_CHEAP_COPY_SIZE = 2**23
"""A dense copy of up to this many entries is always affordable."""

FactorRestriction = Callable[[Sequence[Array]], list[Array]]
"""Maps the transposed factors of a CP model of the data to those of its model of one block."""


class CompleteBlocks:
    """The fully observed blocks of a weighted problem, and the lower bounds that they give.

    A problem that stores so few of its entries that a dense copy is too large has no blocks, and
    all of its bounds are 0.

    Attributes:
        is_cheap_to_copy: Whether a subtensor, which may be nearly all of the data, is cheap to
            copy.
    """

    def __init__(self, problem: DataProblem) -> None:
        """Get the dense values, weights and observed mask, unless a copy is too large.

        In that case, and for complete data, no entry is marked as observed, so there are no blocks.
        """
        weights = None
        if problem.dense_copy_size <= MAX_CHEAP_COPY_SIZE + 8 * problem.n_observed:
            problem = problem.to_dense()
            weights = problem.get_dense_weights()
        self._problem = problem
        self._observed = np.zeros((1,) * problem.ndim, bool)
        if weights is not None:
            self._values = problem.to_dense_values()
            self._weights = np.broadcast_to(weights, problem.shape)
            is_observed = weights if weights.dtype == bool else weights > EPS
            self._observed = np.broadcast_to(is_observed, problem.shape)
        self.is_cheap_to_copy = problem.size <= MAX_CHEAP_COPY_SIZE
        # This allows for the rounding error of scaling a block by its weights.
        self._rounding_slack = 16 * problem.ndim * EPS * problem.squared_norm

    def compute_cp_tail_bounds(self, ranks: Sequence[int]) -> list[float]:
        """Return a lower bound on the squared error of any CP model, for each of `ranks`.

        It is the maximum of `compute_tail_bounds` over the affordable unfoldings.
        """
        shape = self._problem.shape
        unfoldings = [*((mode,) for mode in range(len(shape))), *iter_multimode_unfoldings(shape)]
        bounds_by_unfolding = [self.compute_tail_bounds(modes, ranks) for modes in unfoldings]
        return [max(rank_bounds) for rank_bounds in zip(*bounds_by_unfolding, strict=True)]

    def compute_tail_bounds(self, modes: Sequence[int], ranks: Sequence[int]) -> list[float]:
        """Return, for each of `ranks`, the sum of the tails of an unfolding's complete submatrices.

        That is a lower bound on the squared error of any model whose unfolding has that rank.

        Args:
            modes: The modes that the rows of the unfolding run over.
            ranks: The ranks of the unfolding, ascending.
        """
        tail_sums = np.zeros(len(ranks))
        row_count = prod(self._problem.shape[mode] for mode in modes)
        ranks_with_tail = [rank for rank in ranks if rank < row_count]
        if ranks_with_tail:
            # One partition serves all ranks, so it is chosen for their median.
            median_rank = ranks_with_tail[len(ranks_with_tail) // 2]
            block_indices = iter_complete_submatrices(self._observed, modes, median_rank)
            for block, _ in self._iter_scaled_blocks(block_indices):
                subspace = block.compute_certified_subspace([0], max(ranks_with_tail))
                tail_sums += [subspace.compute_tail_lower_bound(rank) for rank in ranks]
        return [max(float(tail_sum) - self._rounding_slack, 0.0) for tail_sum in tail_sums]

    def sum_subtensor_bounds(
        self, rank: int, compute_bound: Callable[[DenseTensor, FactorRestriction], float]
    ) -> float:
        """Return the sum of a lower bound over disjoint complete subtensors, less rounding error.

        Args:
            rank: The CP rank for which the shapes of the subtensors are chosen.
            compute_bound: Returns the bound of a subtensor, which is scaled by its weights. Its
                second argument restricts a CP model of the data to that subtensor.
        """
        blocks = self._iter_scaled_blocks(find_complete_subtensors(self._observed, rank))
        bound_sum = sum(compute_bound(block, restriction) for block, restriction in blocks)
        return max(bound_sum - self._rounding_slack, 0.0)

    def _iter_scaled_blocks(
        self, block_indices: Iterable[BlockIndex]
    ) -> Iterator[tuple[DenseTensor, FactorRestriction]]:
        """Yield a scaled copy of each block, with the function that restricts a CP model to it.

        Mode by mode, each slice is multiplied by the square root of its minimum remaining weight.
        That changes no model's rank, and weights no entry by more than its entry weight, so an
        unweighted bound on the copy holds for the block. Blocks of negligible norm are skipped.
        """
        for index in block_indices:
            values = self._values[index]
            scales = [np.ones(size) for size in values.shape]
            if self._weights.dtype != bool:
                weights = self._weights[index]
                for mode in range(values.ndim):
                    other_modes = tuple(n for n in range(values.ndim) if n != mode)
                    min_weights = weights.min(other_modes, keepdims=True)
                    weights /= min_weights
                    values = values * np.sqrt(min_weights)
                    scales[mode] = np.sqrt(min_weights.ravel())
            block = DenseTensor(values)
            if block.squared_norm > self._rounding_slack:
                yield block, partial(_restrict_factors, index, scales)


def _restrict_factors(
    index: BlockIndex, scales: Sequence[Array], factors_t: Sequence[Array]
) -> list[Array]:
    """Return each (R, Iₙ) factor's columns for the subtensor at `index`, multiplied by `scales`."""
    return [
        factor_t[:, slice_indices.ravel()] * slice_scales
        for factor_t, slice_indices, slice_scales in zip(factors_t, index, scales, strict=True)
    ]
