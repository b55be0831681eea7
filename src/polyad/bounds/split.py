"""The split bound on the squared error of any Tucker model, and so of any CP model.

For any split X = Σ Zₙ into parts, and any Tucker model of ranks kₙ,

    J ≥ ‖X‖² − (Σ sₙ)²,

where sₙ² is the sum of the kₙ largest eigenvalues of Zₙ's mode-n Gram matrix. That is
`split_inequality` with each unfolding optimally scaled. Every split gives a valid bound, and Σ sₙ
is convex in the split, so L-BFGS minimises it.

Only the split of an enlarged core is optimised. Every other entry is divided among the modes in
which its index is beyond the rank, where it hardly changes the leading eigenvalues.
"""

from collections.abc import Mapping, Sequence
from math import prod, sqrt

import numpy as np
from scipy.linalg import block_diag

from polyad.algebra import Array, compute_mode_product, compute_squared_norm, orthonormalize_columns
from polyad.bounds.lbfgs import add_scaled_in_place, iterate_lbfgs
from polyad.bounds.split_inequality import (
    GAP_RTOL,
    bound_retained_squared_norm,
    compute_error_lower_bound,
)
from polyad.checks import require_memory
from polyad.solvers.hooi import OrthonormalTucker
from polyad.solvers.loop import SolverRun
from polyad.tensors.dense.slabs import DeferredArray
from polyad.tensors.dense.tensor import DenseTensor
from polyad.tensors.dense.unfolding import DenseUnfolding
from polyad.tensors.eigen import decompose_gram
from polyad.tensors.protocol import Subspace, Tensor

MAX_EVALUATIONS = 250
"""The maximum number of evaluations of the objective, which limits the time of a search."""

EARLY_EVALUATIONS = 10
"""The best split after this many evaluations is kept as a fallback for the final one."""

LBFGS_HISTORY_SIZE = 3
"""The number of correction pairs. It is small, since each holds two copies of every part's core."""

MAX_PARTS = 6
"""The maximum number of modes that get a part, since memory grows with their number."""

MIN_TAIL_RATIO = 1e-3
"""A mode whose tail is at most this fraction of the largest adds nothing, and gets no part."""

MAX_CHEAP_CORE_SIZE = 2**16
"""A core of up to this many entries is always affordable."""

MAX_OVERSAMPLING = 128
"""The maximum number of directions that a mode of the core has beyond twice its rank."""

MIN_RELATIVE_BOUND_INCREASE = 2e-4
"""A smaller relative increase of the bound in a window ends the search, unless the gap closes."""

NEARLY_CLOSED_GAP = 5e-4
"""Below this relative gap the bound improves irregularly, so the window is longer."""


def compute_split_bound(
    tensor: Tensor, subspaces: Mapping[int, Subspace], run: SolverRun[OrthonormalTucker]
) -> float:
    """Return a lower bound on the squared error of any Tucker model with the ranks of `run.model`.

    It is the bound ‖X‖² − (Σ sₙ)² of an optimised split, or the largest tail of a mode if that is
    larger.

    Args:
        tensor: Complete data in a NumPy array.
        subspaces: The certified subspace of each truncated mode.
        run: A Tucker fit of `tensor`. The search stops if the bound reaches its squared error.
    """
    bases = run.model.bases
    tails = {
        mode: subspaces[mode].compute_tail_lower_bound(basis.shape[1])
        for mode, basis in bases.items()
    }
    best_bound = max(tails.values())
    modes = [mode for mode, tail in tails.items() if tail > MIN_TAIL_RATIO * best_bound]
    if len(modes) < 2 or best_bound >= run.squared_error * (1 - GAP_RTOL):
        return best_bound
    modes.sort(key=lambda mode: -tails[mode])
    part_bases = {mode: bases[mode] for mode in modes[:MAX_PARTS]}
    objective = _SplitObjective(tensor, part_bases, [tails[mode] for mode in part_bases])
    for estimated_bound, offsets in _optimize_offsets(objective, run.squared_error):
        if estimated_bound > best_bound:
            best_bound = max(best_bound, objective.compute_certified_bound(offsets))
    return best_bound


def _optimize_offsets(
    objective: "_SplitObjective", squared_error: float
) -> list[tuple[float, Array]]:
    """Maximise the estimated split bound by L-BFGS, until it stagnates or reaches `squared_error`.

    Returns:
        The best estimated bound with its offsets. If the search lasted so long, the best pair of
        the first `EARLY_EVALUATIONS` follows, since a long search can exploit what the estimate
        neglects.
    """
    offsets = objective.create_zero_offsets()
    best_offsets = offsets.copy()
    best_bounds = [-np.inf]  # Entry k is the best estimate of the first k evaluations.
    fallbacks = []
    for estimated_bound in iterate_lbfgs(objective.evaluate_objective, offsets, LBFGS_HISTORY_SIZE):
        if estimated_bound > best_bounds[-1]:
            np.copyto(best_offsets, offsets)
        best_bound = max(estimated_bound, best_bounds[-1])
        best_bounds.append(best_bound)
        evaluation_count = len(best_bounds) - 1
        if evaluation_count == EARLY_EVALUATIONS:
            fallbacks.append((best_bound * (1 - GAP_RTOL), best_offsets.copy()))
        window = 10 if best_bound < squared_error * (1 - NEARLY_CLOSED_GAP) else 50
        increase = best_bound - best_bounds[max(evaluation_count - window, 0)]
        min_increase = min(
            MIN_RELATIVE_BOUND_INCREASE * squared_error, 0.02 * (squared_error - best_bound)
        )
        is_gap_closed = best_bound >= squared_error * (1 - GAP_RTOL)
        if is_gap_closed or increase < min_increase or evaluation_count >= MAX_EVALUATIONS:
            break
    return [(best_bounds[-1], best_offsets), *fallbacks]


def _choose_core_shape(shape: Sequence[int], ranks: Mapping[int, int]) -> list[int]:
    """Return the shape of the enlarged core: 2kₙ + p in each mode of `ranks`, within `shape`.

    The oversampling p, from 1 to `MAX_OVERSAMPLING`, is the largest for which the core is
    affordable. The other modes keep their sizes.
    """

    def get_core_shape(oversampling: int) -> list[int]:
        """Return the shape of the core for this oversampling."""
        return [
            min(2 * ranks[mode] + oversampling, size) if mode in ranks else size
            for mode, size in enumerate(shape)
        ]

    # A truncated HOSVD costs more as its ranks grow, so an L-BFGS step may cost more too.
    max_fraction = min(max(max(ranks.values()) / 220, 1 / 16), 1 / 5)
    max_core_size = max(MAX_CHEAP_CORE_SIZE, max_fraction * prod(shape))
    for oversampling in range(MAX_OVERSAMPLING, 1, -1):
        if prod(get_core_shape(oversampling)) <= max_core_size:
            return get_core_shape(oversampling)
    return get_core_shape(1)


def _compute_mode_gram(values: Array, mode: int) -> Array:
    """Return the (Iₙ, Iₙ) Gram matrix of `values` unfolded along `mode`."""
    return DenseUnfolding(DeferredArray(values), [mode]).compute_gram()


def _rotate_mode_in_place(values: Array, mode: int, basis: Array) -> None:
    """Transform `mode` of `values` unitarily, so that its first k slices are those in `basis`.

    `basis` has shape (Iₙ, k) and orthonormal columns, and those slices become −basisᴴ·`values`. The
    transform is a block Householder reflection, followed by a rotation of the first k slices.
    """
    left_vectors, _, right_vectors_h = np.linalg.svd(basis[: basis.shape[1]])
    polar_factor_h = (left_vectors @ right_vectors_h).conj().T
    reflector = orthonormalize_columns(basis @ polar_factor_h + np.eye(*basis.shape))
    values -= compute_mode_product(
        compute_mode_product(values, reflector.conj().T, mode), 2 * reflector, mode
    )
    leading_slices = values[(slice(None),) * mode + (slice(basis.shape[1]),)]
    leading_slices[...] = compute_mode_product(leading_slices, polar_factor_h, mode)


def _rotate_core_to_leading_block(
    tensor: Tensor, bases: Mapping[int, Array], core_shape: Sequence[int]
) -> Array:
    """Return a copy of `tensor`, rotated so that its leading block of `core_shape` is the core.

    In each mode of `bases`, the core spans that fitted basis, followed by the mode's leading
    directions. A unitary transform of a mode does not change the minimum error.
    """
    values = np.array(tensor.to_array(), order="C")
    core = tensor
    for mode, fitted_basis in bases.items():
        subspace = core.estimate_subspace(mode, core_shape[mode], "thorough")
        # With the fit inside the core, a gap that can be closed at all can be closed there.
        extra_count = min(core_shape[mode] - fitted_basis.shape[1], len(subspace.eigenvalues))
        basis = orthonormalize_columns(np.hstack([fitted_basis, subspace.get_basis(extra_count)]))
        core = core.project_modes({mode: basis})
        _rotate_mode_in_place(values, mode, basis)
    return values


def _compute_slice_norm_ratios(core: Array, mode: int, rank: int, size: int) -> Array:
    """Return the RMS norm of the first `rank` slices of `core`, divided by the norm of each slice.

    The ratios of the first `rank` slices along `mode` are set to 0, and the last ratio is repeated
    up to `size`. The result has length `size` in `mode`, and 1 in the other modes.
    """
    other_modes = tuple(n for n in range(core.ndim) if n != mode)
    squared_norms = (abs(core) ** 2).sum(other_modes)
    squared_ratios = squared_norms[:rank].mean() / (squared_norms + 1e-12 * squared_norms.max())
    squared_ratios[:rank] = 0
    ratios = np.pad(np.sqrt(squared_ratios), (0, size - len(squared_ratios)), mode="edge")
    return np.expand_dims(ratios, other_modes)


class _SplitObjective:
    """Σ sₙ for the splits Zₙ = √wₙ (√wₙ S + Dₙ) of the core S, with offsets Σ √wₙ Dₙ = 0.

    The weights wₙ sum to 1 and favour the modes with the largest tails, which makes the curvature
    about equal in all offsets. The entries outside the core are divided once, in proportion to wₙ
    times `_compute_slice_norm_ratios`. The offsets are one array, of shape (n_parts, *S.shape).

    Args:
        tensor: Complete data in a NumPy array.
        bases: The fitted basis, of shape (Iₙ, kₙ), of each mode that gets a part.
        tails: The tail of each of those modes, in the same order.
    """

    def __init__(self, tensor: Tensor, bases: Mapping[int, Array], tails: list[float]) -> None:
        """Rotate a copy of `tensor`, and divide the entries outside its core among the modes."""
        self._tensor = tensor
        self._ranks = {mode: basis.shape[1] for mode, basis in bases.items()}
        core_shape = _choose_core_shape(tensor.shape, self._ranks)
        offset_size = len(bases) * prod(core_shape)
        entry_count = 4 * tensor.size + (2 * LBFGS_HISTORY_SIZE + 5) * offset_size
        require_memory("tighten=True", entry_count * tensor.dtype.itemsize, "Use tighten=False.")

        weights = (np.array(tails) / max(tails)) ** 3 + 0.05
        self._sqrt_weights = np.sqrt(weights / weights.sum())
        rotated = _rotate_core_to_leading_block(tensor, bases, core_shape)
        self._core_index = tuple(map(slice, core_shape))
        self._core = rotated[self._core_index].copy()
        self._outside_weights = {
            mode: sqrt_weight**2
            * _compute_slice_norm_ratios(self._core, mode, rank, tensor.shape[mode])
            for (mode, rank), sqrt_weight in zip(
                self._ranks.items(), self._sqrt_weights, strict=True
            )
        }
        rotated[self._core_index] = 0
        rotated /= sum(self._outside_weights.values(), start=1e-300)  # Avoids 0/0 in the core.
        self._normalized_outside = rotated
        self._workspace = np.empty_like(rotated)
        self._outside_grams = {mode: self._compute_outside_gram(mode) for mode in self._ranks}

    def _compute_outside_gram(self, mode: int) -> Array:
        """Return a reduced Gram matrix of the entries of `mode`'s part that are outside the core.

        It is block diagonal: the exact Gram matrix in the core's directions of `mode`, and the
        estimated leading eigenvalues of the other directions.
        """
        rank = self._ranks[mode]
        core_slices, other_slices = np.split(
            self._build_part(mode, 0.0).to_array(), [self._core.shape[mode]], axis=mode
        )
        eigenvalues = np.zeros(0)
        if other_slices.size:
            eigenvalues = (
                DenseTensor(other_slices).estimate_subspace(mode, rank + 4).eigenvalues[:rank]
            )
        return block_diag(_compute_mode_gram(core_slices, mode), np.diag(eigenvalues))

    def _build_part(self, mode: int, core: Array | float) -> DenseTensor:
        """Return the part Zₙ of `mode`, with `core` as its leading block, in a reused buffer."""
        values = np.multiply(
            self._normalized_outside, self._outside_weights[mode], out=self._workspace
        )
        values[self._core_index] = core
        return DenseTensor(values)

    def create_zero_offsets(self) -> Array:
        """Return the offsets D = 0, which give the split Zₙ = wₙS."""
        return np.zeros((len(self._ranks), *self._core.shape), self._core.dtype)

    def evaluate_objective(self, offsets: Array) -> tuple[float, Array, float]:
        """Estimate Σ sₙ at `offsets`, from the core and the reduced Gram matrices outside it.

        Returns:
            The estimate of Σ sₙ; its gradient, projected on the constraint Σ √wₙ Dₙ = 0 and
            multiplied by ‖X‖; and the estimated bound ‖X‖² − (Σ sₙ)², which is not certified.
        """
        gradient = np.empty_like(offsets)
        squared_norm = self._tensor.squared_norm
        retained_norm = 0.0
        for index, (mode, rank) in enumerate(self._ranks.items()):
            sqrt_weight = self._sqrt_weights[index]
            # This is Zₙ/√wₙ. It is stored in the gradient's memory until that is computed.
            part = np.add(offsets[index], sqrt_weight * self._core, out=gradient[index])
            size = part.shape[mode]
            gram = self._outside_grams[mode] / sqrt_weight**2
            gram[:size, :size] += _compute_mode_gram(part, mode)
            subspace = decompose_gram(gram, rank)
            part_norm = sqrt(subspace.eigenvalues[:rank].sum())
            retained_norm += sqrt_weight * part_norm
            basis = subspace.get_basis(rank)[:size]
            scaled_basis = basis * (sqrt_weight * sqrt(squared_norm) / (part_norm or 1))
            gradient[index] = compute_mode_product(
                compute_mode_product(part, basis.conj().T, mode), scaled_basis, mode
            )
        normal_component = np.tensordot(self._sqrt_weights, gradient, 1)
        for sqrt_weight, part_gradient in zip(self._sqrt_weights, gradient, strict=True):
            add_scaled_in_place(part_gradient, -sqrt_weight, normal_component)
        return retained_norm, gradient, squared_norm - retained_norm**2

    def compute_certified_bound(self, offsets: Array) -> float:
        """Return the lower bound ‖X‖² − (Σ sₙ)² of the split at `offsets`, from the full parts."""
        retained_norm = 0.0
        for (mode, rank), sqrt_weight, offset in zip(
            self._ranks.items(), self._sqrt_weights, offsets, strict=True
        ):
            part = self._build_part(mode, sqrt_weight * (sqrt_weight * self._core + offset))
            retained_norm += sqrt(bound_retained_squared_norm(part, [mode], rank))
        # By rounding, the parts do not sum exactly to X. A model could retain all the difference.
        constraint_error = sqrt(compute_squared_norm(np.tensordot(self._sqrt_weights, offsets, 1)))
        return compute_error_lower_bound(self._tensor, (retained_norm + constraint_error) ** 2)
