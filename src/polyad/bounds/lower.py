"""The largest of the lower bounds on the squared error that apply to a problem."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from polyad.algebra import Array
from polyad.bounds.incomplete import CompleteBlocks, FactorRestriction
from polyad.bounds.proof import OptimalityProof, build_proof_from_model
from polyad.bounds.spectra import CPSpectra, compute_max_mode_tail
from polyad.bounds.split import compute_split_bound
from polyad.bounds.split_inequality import GAP_RTOL
from polyad.problems.base import DataProblem
from polyad.problems.complete import CompleteProblem
from polyad.solvers.hooi import HOOISolver, compute_hosvd
from polyad.solvers.loop import run_solver
from polyad.solvers.stopping import SPLIT_BOUND_CRITERIA
from polyad.tensors.protocol import Subspace, Tensor


def compute_cp_lower_bounds_by_rank(problem: DataProblem, max_rank: int) -> dict[int, float]:
    """Return a lower bound on the squared error of any CP model, for ranks 1 to `max_rank`.

    Each is the largest tail of an unfolding. With missing entries or weights, an unfolding's tail
    is the sum of those of its complete submatrices.
    """
    ranks = range(1, max_rank + 1)
    if problem.is_complete:
        spectra = CPSpectra(problem.tensor, max_rank)
        return {rank: spectra.compute_lower_bound(rank) for rank in ranks}
    return dict(zip(ranks, CompleteBlocks(problem).compute_cp_tail_bounds(ranks), strict=True))


def compute_cp_lower_bound(spectra: CPSpectra, rank: int, *, tighten: bool) -> float:
    """Return a lower bound on the squared error of any CP model of `rank`, for complete data.

    It is the largest tail of an unfolding of `spectra.tensor`. With `tighten` it is at least the
    split bound, which applies since a CP model is a Tucker model with `rank` in every mode.
    """
    tail_bound = spectra.compute_lower_bound(rank)
    if not tighten:
        return tail_bound
    tensor = spectra.tensor
    ranks = {mode: rank for mode, size in enumerate(tensor.shape) if rank < size}
    return max(tail_bound, _compute_tightened_bound(tensor, ranks, spectra.mode_subspaces))


def compute_cp_block_lower_bound(blocks: CompleteBlocks, rank: int, *, tighten: bool) -> float:
    """Return a lower bound on the squared error of any CP model of `rank`, for weighted data.

    It is the largest sum of the tails of an unfolding's complete submatrices. With `tighten` it is
    at least the sum of the split bounds of the complete subtensors.
    """

    def compute_block_bound(block: Tensor, _: FactorRestriction) -> float:
        """Return the tightened CP bound of one complete subtensor."""
        return compute_cp_lower_bound(CPSpectra(block, rank), rank, tighten=True)

    (tail_bound,) = blocks.compute_cp_tail_bounds([rank])
    if not tighten:
        return tail_bound
    return max(tail_bound, blocks.sum_subtensor_bounds(rank, compute_block_bound))


def compute_cp_optimality_proof(
    problem: DataProblem, factors_t: Sequence[Array], squared_error: float, *, tighten: bool
) -> OptimalityProof:
    """Return the largest lower bound on the squared error of rank-R CP models, given one of them.

    For complete data it is the larger of `build_proof_from_model` and `compute_cp_lower_bound`.
    Otherwise it is the larger of the submatrix tails and, if the data is small or with `tighten`,
    the sum of this bound over the complete subtensors.

    Args:
        problem: The data.
        factors_t: The model's transposed factors, of shapes (R, Iₙ), which include its weights.
        squared_error: The model's loss on `problem`.
        tighten: Whether to try every split, and the split bound if a gap remains.
    """
    rank = len(factors_t[0])
    if problem.is_complete:
        if tighten:
            _require_dense(problem.tensor)
        spectra = CPSpectra(problem.tensor, rank)
        proof = build_proof_from_model(spectra, factors_t, squared_error, tighten=tighten)
        has_gap = proof.lower_bound < squared_error * (1 - GAP_RTOL)
        lower_bound = compute_cp_lower_bound(spectra, rank, tighten=tighten and has_gap)
        return replace(proof, lower_bound=max(proof.lower_bound, lower_bound))

    def compute_block_bound(block: Tensor, restrict_factors: FactorRestriction) -> float:
        """Return the bound of one complete subtensor, from the model restricted to it."""
        block_problem = CompleteProblem(block)
        block_factors_t = restrict_factors(factors_t)
        block_error = block_problem.compute_loss(block_factors_t)
        return compute_cp_optimality_proof(
            block_problem, block_factors_t, block_error, tighten=tighten
        ).lower_bound

    blocks = CompleteBlocks(problem)
    subtensor_bound = 0.0
    if tighten or blocks.is_cheap_to_copy:
        subtensor_bound = blocks.sum_subtensor_bounds(rank, compute_block_bound)
    (tail_bound,) = blocks.compute_cp_tail_bounds([rank])
    return OptimalityProof(max(tail_bound, subtensor_bound))


def compute_tucker_lower_bound(
    problem: DataProblem, ranks: Mapping[int, int], *, tighten: bool
) -> float:
    """Return a lower bound on the squared error of any Tucker model of `ranks`.

    It is maxₙ tailₙ(Rₙ), the largest tail of a mode's unfolding. With missing entries or weights,
    each tail is the sum of those of the unfolding's complete submatrices.

    Args:
        problem: The data.
        ranks: The rank Rₙ by mode. A mode that is not listed is not truncated.
        tighten: Whether to raise the bound by the split bound of the data, or by the sum of those
            of its complete subtensors.
    """
    truncated_ranks = {mode: rank for mode, rank in ranks.items() if rank < problem.shape[mode]}
    if problem.is_complete:
        tensor = problem.tensor
        subspaces = {
            mode: tensor.compute_certified_subspace([mode], rank)
            for mode, rank in truncated_ranks.items()
        }
        if tighten:
            return _compute_tightened_bound(tensor, truncated_ranks, subspaces)
        return compute_max_mode_tail(subspaces, truncated_ranks)

    def compute_block_bound(block: Tensor, _: FactorRestriction) -> float:
        """Return the tightened Tucker bound of one complete subtensor."""
        return compute_tucker_lower_bound(CompleteProblem(block), truncated_ranks, tighten=True)

    blocks = CompleteBlocks(problem)
    bounds = [
        blocks.compute_tail_bounds([mode], [rank])[0] for mode, rank in truncated_ranks.items()
    ]
    if tighten and truncated_ranks:
        min_rank = min(truncated_ranks.values())
        bounds.append(blocks.sum_subtensor_bounds(min_rank, compute_block_bound))
    return max(bounds, default=0.0)


def _compute_tightened_bound(
    tensor: Tensor, ranks: Mapping[int, int], subspaces: Mapping[int, Subspace]
) -> float:
    """Fit a Tucker model of `ranks` by HOOI, and return the split bound that it initializes.

    Args:
        tensor: Complete data in a NumPy array.
        ranks: The rank of each truncated mode. With fewer than two, the tail is already exact.
        subspaces: The certified subspace of each of those modes.
    """
    _require_dense(tensor)
    if len(ranks) < 2 or tensor.squared_norm == 0:
        return compute_max_mode_tail(subspaces, ranks)
    run = run_solver(HOOISolver(tensor, compute_hosvd(tensor, ranks)), SPLIT_BOUND_CRITERIA)
    return compute_split_bound(tensor, subspaces, run)


def _require_dense(tensor: Tensor) -> None:
    """Raise InputError unless `tensor` is a NumPy array, as `tighten=True` requires."""
    tensor.require_dense("tighten=True", "Use tighten=False.")
