"""Unweighted least squares on data without missing entries."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from polyad.algebra import (
    Array,
    compute_gram,
    compute_hadamard_gram,
    get_identity_matrix,
    reconstruct_tucker_tensor,
)
from polyad.problems.base import DataProblem, ElementwiseArrays, GaussNewtonStepSolver
from polyad.problems.compression import MAX_PROJECTION_PASSES, SMALL_TENSOR_SIZE, compress_tensor
from polyad.problems.gauss_newton import GaussNewtonSystem
from polyad.problems.surrogate import Surrogate
from polyad.tensors.dense.tensor import DenseTensor
from polyad.tensors.protocol import Contractible, Tensor


class CompleteProblem(DataProblem):
    """Least squares with all weights equal to 1, on any `Tensor`.

    All slices of a mode share one Γ: the Hadamard product of the other factors' Gram matrices.
    """

    tensor: Tensor

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor, tensor.squared_norm, n_observed=tensor.size, mean_weight=1.0)

    @property
    def is_complete(self) -> bool:
        """Always True: every entry is observed, with weight 1."""
        return True

    def iter_grams(
        self, factors_t: Sequence[Array], modes: Sequence[int], n_starts: int
    ) -> Iterator[Array]:
        """Yield, for each of `modes`, the Hadamard product of the other factors' Gram matrices.

        Each has shape (n_starts·R, R). A factor's Gram matrix is cached until its own mode is
        yielded, after which the caller may have updated it.
        """
        factor_grams: dict[int, Array] = {}
        for mode in modes:
            factor_grams.pop(mode, None)  # The caller may replace this mode's factor.
            for other_mode, factor_t in enumerate(factors_t):
                if other_mode == mode or other_mode in factor_grams:
                    continue
                if n_starts == 1:
                    factor_grams[other_mode] = compute_gram(factor_t)
                else:
                    factor_grams[other_mode] = _compute_stacked_grams(factor_t, n_starts)
            yield compute_hadamard_gram([*factor_grams.values()])

    def _add_ridge(self, gram: Array, factors_t: Sequence[Array], mode: int) -> Array:
        """Return `gram` with the diagonal of each start's block multiplied by 1 + ridge."""
        rank = gram.shape[1]
        blocks = gram.reshape(-1, rank, rank)
        return np.asarray(blocks * (1 + self.ridge * get_identity_matrix(rank))).reshape(gram.shape)

    def compute_residual(self, factors_t: Sequence[Array]) -> Contractible:
        """Return X − M for a CP model M, as an implicit tensor that only computes MTTKRPs."""
        return _ImplicitResidual(self.tensor, factors_t)

    def compute_slice_losses(self, factors_t: Sequence[Array], mode: int) -> Array:
        """Return ‖X − M‖² for a CP model M in each slice along `mode`."""
        return self.tensor.compute_cp_slice_errors(factors_t, mode)

    def build_gauss_newton_system(self, factors_t: Sequence[Array]) -> GaussNewtonStepSolver:
        """Return the unweighted Gauss–Newton system, which needs only the factors and the ridge."""
        return GaussNewtonSystem(factors_t, self.ridge)

    def compute_tucker_slice_losses(
        self, core: Array, bases: Mapping[int, Array], mode: int
    ) -> Array:
        """Return ‖X − M‖² for a Tucker model M in each slice along `mode`."""
        return self.tensor.compute_tucker_slice_errors(core, bases, mode)

    def solve_core(
        self, bases: Mapping[int, Array], initial_core: Array, max_steps: int = 1000
    ) -> Array:
        """Return X projected on the orthonormal `bases`, which is the exact least-squares core."""
        return self.tensor.project_modes(bases).to_array()

    def count_observed_per_slice(self, mode: int) -> Array:
        """Return the size of a slice along `mode`, repeated for each slice."""
        return np.full(self.shape[mode], self.size // self.shape[mode])

    def select_slices(self, mode: int, slice_indices: Array) -> "CompleteProblem":
        """Return the complete problem, without a ridge, of `slice_indices` along `mode`."""
        return CompleteProblem(self.tensor.take_slices(mode, slice_indices))

    def estimate_complete_tensor(self) -> Tensor:
        """Return `tensor` unchanged, since it has no missing entries or weights."""
        return self.tensor

    def compute_weight_mttkrp(self, factors_t: Sequence[Array], mode: int) -> Array:
        """Return the MTTKRP of all-ones weights, (R, 1): the product of other modes' row sums."""
        component_sums = [
            factor_t.sum(axis=1, keepdims=True)
            for other_mode, factor_t in enumerate(factors_t)
            if other_mode != mode
        ]
        return np.asarray(np.prod(component_sums, axis=0))

    def get_elementwise_arrays(self) -> ElementwiseArrays | None:
        """Return (values, broadcastable weights of True, None), or None unless X is dense NumPy."""
        if (values := self.tensor.get_dense_values()) is None:
            return None
        return values, np.ones((1,) * self.ndim, bool), None

    def to_dense_values(self) -> Array:
        """Return X as a NumPy array, subject to the size limit of `Tensor.to_array`."""
        return self.tensor.to_array()

    def get_dense_weights(self) -> None:
        """Always return None, which means that all weights are 1."""
        return None  # noqa: RET501 (None is a meaningful value of the base signature)

    def impute_missing(self, compute_estimate: Callable[[], Array]) -> Tensor:
        """Return `tensor` unchanged. Nothing is missing, so `compute_estimate` is not called."""
        return self.tensor

    def multiply_modes(self, matrices: Mapping[int, Array]) -> DataProblem:
        """Return the dense problem of X multiplied by `matrices[n]` along each given mode n."""
        values = reconstruct_tucker_tensor(self.tensor.to_array(), matrices)
        return CompleteProblem(DenseTensor(np.ascontiguousarray(values)))

    @property
    def compressible_modes(self) -> Sequence[int]:
        """All modes, since there are no weights to prevent a projection."""
        return range(self.ndim)

    def build_surrogate(self, rank: int) -> Surrogate[DataProblem] | None:
        """Return the problem of the core from `compress_tensor`, or None if that costs too much."""
        width = rank + 2 + rank // 4
        is_compressible = (
            self.size <= SMALL_TENSOR_SIZE
            or self.tensor.estimate_projection_passes(width) < MAX_PROJECTION_PASSES
        )
        if not is_compressible:
            return None
        bases, core = compress_tensor(self.tensor, rank)
        return self._build_core_surrogate(bases, core)

    def project_on_bases(
        self, bases: Mapping[int, Array], factors_t: Sequence[Array] = ()
    ) -> Surrogate[DataProblem]:
        """Return the surrogate of X projected on orthonormal `bases`. `factors_t` is unused."""
        return self._build_core_surrogate(bases, self.tensor.project_modes(bases))

    def _build_core_surrogate(
        self, bases: Mapping[int, Array], core: Tensor
    ) -> Surrogate[DataProblem]:
        """Return the dense surrogate whose data is `core`, the projection of X on `bases`."""
        core_problem = CompleteProblem(DenseTensor(np.ascontiguousarray(core.to_array())))
        return Surrogate(
            core_problem.with_projection_residual(self.squared_norm, self.ridge), bases
        )


class _ImplicitResidual(Contractible):
    """X − M for a CP model M. It is never formed, since that of sparse data would be dense."""

    def __init__(self, tensor: Tensor, model_factors_t: Sequence[Array]) -> None:
        self._tensor = tensor
        self._model_factors_t = model_factors_t
        self.shape = tensor.shape
        self.dtype = tensor.dtype
        self.storage_order = tensor.storage_order

    @property
    def modes_by_pass(self) -> tuple[Sequence[int], ...]:
        """The groups of modes whose MTTKRPs share one pass, which are those of the data."""
        return self._tensor.modes_by_pass

    def iter_mttkrps(
        self, factors_t: Sequence[Array], modes: Sequence[int] | None = None
    ) -> Iterator[tuple[int, Array]]:
        """Yield each mode with the MTTKRP of X minus that of M, which needs only M's factors."""
        for mode, mttkrp in self._tensor.iter_mttkrps(factors_t, modes):
            cross_grams = [
                factors_t[n].conj() @ model_factor_t.T
                for n, model_factor_t in enumerate(self._model_factors_t)
                if n != mode
            ]
            yield mode, mttkrp - compute_hadamard_gram(cross_grams) @ self._model_factors_t[mode]


def _compute_stacked_grams(factor_t: Array, n_starts: int) -> Array:
    """Return the Gram matrix of each start in `factor_t` (n_starts·R, I), as (n_starts·R, R)."""
    blocks = factor_t.reshape(n_starts, -1, factor_t.shape[1])
    return np.asarray(blocks.conj() @ blocks.mT).reshape(len(factor_t), -1)
