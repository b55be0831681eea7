"""The HOSVD and higher-order orthogonal iteration (De Lathauwer, De Moor and Vandewalle 2000)."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from polyad.algebra import Array, get_seeded_gaussian, orthonormalize_columns
from polyad.solvers.loop import Solver
from polyad.tensors.dense.slabs import DeferredArray, SlabReader
from polyad.tensors.protocol import Tensor


@dataclass(frozen=True)
class OrthonormalTucker:
    """A Tucker model in the solvers' representation: a core and orthonormal bases.

    Attributes:
        bases: The basis of each truncated mode, of shape (Iₙ, Rₙ). Other modes have none.
        core: The core, of size Rₙ in a truncated mode and Iₙ in any other.
    """

    bases: Mapping[int, Array]
    core: Tensor

    @classmethod
    def from_factor_spans(
        cls, tensor: Tensor, factors_t: Sequence[Array], ranks: Mapping[int, int]
    ) -> "OrthonormalTucker":
        """Project `tensor` on the span of the first `ranks[n]` rows of each `factors_t[n]`.

        The transposed factors have shape (R, Iₙ). Modes that are not in `ranks` are not truncated.
        """
        bases = {
            mode: orthonormalize_columns(factors_t[mode][:rank].T) for mode, rank in ranks.items()
        }
        return cls(bases, tensor.project_modes(bases))

    @property
    def slab_reader(self) -> SlabReader:
        """A function that reconstructs one slab of the model, without forming the full tensor."""
        return DeferredArray(self.core.to_array(), mode_matrices=self.bases).read_slab

    def compute_squared_error(self, tensor: Tensor) -> float:
        """Return ‖tensor − model‖², where `core` must be the projection of `tensor` on `bases`.

        This is ‖tensor‖² − ‖core‖², or the sum of squared residuals if that loses its precision.
        """
        estimate = tensor.squared_norm - self.core.squared_norm
        if tensor.is_error_estimate_reliable(estimate):
            return estimate
        return tensor.compute_tucker_squared_error(self.core.to_array(), self.bases)

    def orthogonalize_core(self, modes: Iterable[int]) -> "OrthonormalTucker":
        """Return the same tensor, with core slices along `modes` orthogonal and of decreasing norm.

        The rotations come from the HOSVD of the core, and are multiplied into the bases.
        """
        rotated = compute_hosvd(self.core, {mode: self.core.shape[mode] for mode in modes})
        bases = {
            mode: self.bases[mode] @ rotation if mode in self.bases else rotation
            for mode, rotation in rotated.bases.items()
        }
        return OrthonormalTucker(bases, rotated.core)


def iter_partial_projections(
    tensor: Tensor, bases: Mapping[int, Array], modes: Sequence[int]
) -> Iterator[tuple[int, Tensor]]:
    """Yield each of `modes`, with `tensor` projected on the bases of the rest of `modes`.

    The modes are halved recursively (a dimension tree), so each half shares one pass over the data.
    The caller may replace the yielded mode's basis in `bases`, and later projections then use it.
    """
    if len(modes) < 2:
        yield from ((mode, tensor) for mode in modes)
        return
    halves = modes[: len(modes) // 2], modes[len(modes) // 2 :]
    for yielded_modes, projected_modes in (halves, halves[::-1]):
        yield from iter_partial_projections(
            tensor.project_modes({mode: bases[mode] for mode in projected_modes}),
            bases,
            yielded_modes,
        )


class HOOISolver(Solver[OrthonormalTucker]):
    """Higher-order orthogonal iteration, at a cost of at most two passes over the data per step.

    The first pass projects on the basis of one *pivot* mode, and serves to update all other bases.
    The second updates the basis of the pivot mode.
    """

    def __init__(self, tensor: Tensor, start: OrthonormalTucker) -> None:
        """Evaluate `start`, and choose as the pivot a mode that is cheap to project."""
        self._tensor = tensor
        self._core = start.core
        self._bases = dict(start.bases)
        self.squared_error = start.compute_squared_error(tensor)
        costs = {
            mode: tensor.estimate_mode_projection_cost(mode, basis.shape[1])
            for mode, basis in self._bases.items()
        }
        # Of the modes that are cheap to project, take the one that the HOSVD truncated last.
        self._pivot_mode = max(
            mode for mode, cost in costs.items() if cost <= 1.2 * min(costs.values())
        )
        # The last basis of a sequential HOSVD is already optimal given the others.
        self._is_pivot_fitted = self._pivot_mode == max(self._bases)
        self._last_decrease = 0.0
        self._oversampled_bases: dict[int, Array] = {}

    def get_result(self) -> tuple[OrthonormalTucker, float]:
        """Return the current orthonormal Tucker model, and its squared error ‖X − M‖²."""
        return OrthonormalTucker(dict(self._bases), self._core), self.squared_error

    def step(self) -> float:
        """Update the bases, and return the next decrease, assuming geometric convergence."""
        previous_error = self.squared_error
        self._update_bases([mode for mode in self._bases if mode != self._pivot_mode])
        if not self._is_pivot_fitted or self.squared_error < previous_error * (1 - 1e-6):
            self._update_bases([self._pivot_mode])
            self._is_pivot_fitted = True
        previous_decrease = self._last_decrease
        decrease = self._last_decrease = previous_error - self.squared_error
        return decrease**2 / previous_decrease if 0 < decrease < previous_decrease else decrease

    def _update_bases(self, modes: list[int]) -> None:
        """Update the bases of `modes` in turn, and then the core and the squared error."""
        projected = self._tensor.project_modes(
            {mode: basis for mode, basis in self._bases.items() if mode not in modes}
        )
        for mode, partial_core in iter_partial_projections(projected, self._bases, modes):
            self._bases[mode] = self._compute_leading_basis(mode, partial_core)
        self._core = partial_core.project_modes({mode: self._bases[mode]})
        model = OrthonormalTucker(self._bases, self._core)
        self.squared_error = model.compute_squared_error(self._tensor)

    def _compute_leading_basis(self, mode: int, partial_core: Tensor) -> Array:
        """Return the leading left singular vectors, of shape (Iₙ, Rₙ), of an unfolding.

        A large unfolding gets one step of subspace iteration from the previous step's subspace.

        Args:
            mode: The mode of the unfolding.
            partial_core: The data, projected on the bases of all other modes.
        """
        size, rank = self._bases[mode].shape
        oversampled_rank = rank + 4 + rank // 4
        gram_size = min(size, partial_core.size // size)
        if gram_size <= max(2 * oversampled_rank, 64):
            return partial_core.compute_leading_subspace(mode, rank).get_basis(rank)
        # One power step suffices if a few extra directions are kept between steps.
        if mode not in self._oversampled_bases:
            padding = get_seeded_gaussian(size, oversampled_rank - rank, partial_core.dtype)
            basis = orthonormalize_columns(np.hstack([self._bases[mode], padding]))
            subspace = partial_core.refine_subspace(mode, basis)
            self._oversampled_bases[mode] = subspace.get_basis(oversampled_rank)
        subspace = partial_core.refine_subspace(mode, self._oversampled_bases[mode])
        self._oversampled_bases[mode] = subspace.get_basis(oversampled_rank)
        return self._oversampled_bases[mode][:, :rank]


def compute_hosvd(
    tensor: Tensor, ranks: Mapping[int, int], *, is_sequential: bool = True
) -> OrthonormalTucker:
    """Return the truncated higher-order SVD of `tensor`.

    Args:
        tensor: The data.
        ranks: The rank of each mode to truncate, in the order of truncation.
        is_sequential: Whether each basis comes from the tensor already projected on the earlier
            bases (Vannieuwenhoven et al. 2012), rather than from `tensor` itself.
    """
    bases = {}
    core = tensor
    for mode, rank in ranks.items():
        source = core if is_sequential else tensor
        bases[mode] = source.compute_leading_subspace(mode, rank).get_basis(rank)
        core = core.project_modes({mode: bases[mode]})
    return OrthonormalTucker(bases, core)
