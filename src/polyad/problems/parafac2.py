"""PARAFAC2 as a CP problem (Kiers, ten Berge and Bro 1999).

The model of K slices Xₖ, of shape (Jₖ, L), is Xₖ ≈ Pₖ H diag(aₖ) Cᵀ. It is represented as the CP
model (A, H, C) of the stacked PₖᵀXₖ, so `factors_t` is [Aᵀ, Hᵀ, Cᵀ], of shapes (R, K), (R, R) and
(R, L). Each orthonormal Pₖ is recomputed from these when it is needed, and is hidden from solvers.
"""

from collections.abc import Iterator, Sequence
from copy import copy

import numpy as np

from polyad.algebra import (
    Array,
    compute_gram,
    compute_hadamard_gram,
    compute_squared_norm,
    orthonormalize_columns,
)
from polyad.compiled import load_kernels
from polyad.problems.base import MIN_RELATIVE_PROJECTION_RESIDUAL, Problem
from polyad.tensors.dense.tensor import DenseTensor
from polyad.tensors.protocol import Contractible

# The modes of the factors A, H and C.
SCORES_MODE, PROFILES_MODE, LOADINGS_MODE = range(3)


class RaggedTensor(Contractible):
    """Slices Xₖ with different numbers of rows, whose MTTKRPs are those of the stacked PₖᵀXₖ.

    Attributes:
        values: The slices, concatenated to shape (ΣJₖ, L).
        heights: The number of rows Jₖ of each slice, of shape (K,).
        row_offsets: The row at which each slice begins, and the total, of shape (K + 1,).
        polar_factors_t: The Pₖᵀ of the last call to `iter_mttkrps`, of shape (R, ΣJₖ).
    """

    polar_factors_t: Array

    def __init__(self, values: Array, heights: Array) -> None:
        self.values = values
        self.heights = heights
        self.row_offsets = np.append(0, heights.cumsum())
        self.shape = (len(heights), int(heights.max()), values.shape[1])
        self.dtype = values.dtype
        self.storage_order = (0, 1, 2)

    @property
    def modes_by_pass(self) -> tuple[Sequence[int], ...]:
        """The groups of modes that share a pass: the scores and profiles, and then the loadings."""
        return (SCORES_MODE, PROFILES_MODE), (LOADINGS_MODE,)

    def solve_procrustes(self, factors_t: Sequence[Array]) -> tuple[Array, Array]:
        """Compute the orthonormal Pₖ that minimise each ‖Xₖ − Pₖ H diag(aₖ) Cᵀ‖.

        Returns:
            The matrices Pₖᵀ, concatenated to shape (R, ΣJₖ), and CᵀXₖᵀPₖ, of shape (R, K, R).
        """
        scores_t = np.ascontiguousarray(factors_t[SCORES_MODE])
        profile_factor_t = np.ascontiguousarray(factors_t[PROFILES_MODE])
        projected_slices = factors_t[LOADINGS_MODE] @ self.values.T
        return load_kernels("problems").solve_slice_procrustes(  # type: ignore[no-any-return]
            projected_slices, self.row_offsets, scores_t, profile_factor_t
        )

    def compute_profiles(self, factors_t: Sequence[Array]) -> Array:
        """Return the profiles (PₖH)ᵀ under the optimal Pₖ, concatenated to shape (R, ΣJₖ)."""
        polar_factors_t, _ = self.solve_procrustes(factors_t)
        return np.asarray(factors_t[PROFILES_MODE] @ polar_factors_t)

    def scale_profiles(self, scores_t: Array, profiles_t: Array) -> Array:
        """Return `profiles_t` (R, ΣJₖ) with slice k's columns multiplied by `scores_t[:, k]`."""
        return np.asarray(profiles_t * scores_t.repeat(self.heights, axis=1))

    def iter_mttkrps(
        self, factors_t: Sequence[Array], modes: Sequence[int] | None = None
    ) -> Iterator[tuple[int, Array]]:
        """Solve for the Pₖ once, and yield each mode with the MTTKRP of the stacked PₖᵀXₖ."""
        polar_factors_t, cores = self.solve_procrustes(factors_t)
        self.polar_factors_t = polar_factors_t
        for mode in modes or self.storage_order:
            scores_t = factors_t[SCORES_MODE]
            profile_factor_t = factors_t[PROFILES_MODE]
            if mode == SCORES_MODE:
                mttkrp = np.matvec(cores, profile_factor_t)
            elif mode == PROFILES_MODE:
                mttkrp = np.vecmat(scores_t, cores)
            else:
                mttkrp = (
                    self.scale_profiles(scores_t, profile_factor_t @ polar_factors_t) @ self.values
                )
            yield mode, mttkrp


class Parafac2Problem(Problem):
    """The PARAFAC2 least-squares objective on a `RaggedTensor`.

    The missing entries of the tensor contain imputed values. These enter the normal equations, but
    not `squared_norm`, `compute_residual` or `compute_loss`.

    Attributes:
        is_missing: True at the missing entries, of shape (ΣJₖ, L), or None if there are none.
        missing_indices: The flat indices of those entries.
    """

    tensor: RaggedTensor

    def __init__(self, values: Array, heights: Array, is_missing: Array | None = None) -> None:
        self.is_missing = is_missing
        self.missing_indices = np.flatnonzero([] if is_missing is None else is_missing)
        super().__init__(
            RaggedTensor(values, heights),
            squared_norm=compute_squared_norm(
                values if is_missing is None else values[~is_missing]
            ),
            n_observed=values.size - self.missing_indices.size,
            mean_weight=1.0,
        )
        self.missing_fraction = self.missing_indices.size / values.size

    def iter_grams(
        self, factors_t: Sequence[Array], modes: Sequence[int], n_starts: int
    ) -> Iterator[Array]:
        """Yield, for each of `modes`, the Hadamard product of the other factors' Gram matrices.

        `n_starts` is ignored, since PARAFAC2 does not stack starts.
        """
        for mode in modes:
            yield compute_hadamard_gram(
                [compute_gram(factor_t) for n, factor_t in enumerate(factors_t) if n != mode]
            )

    def reconstruct_slices(self, factors_t: Sequence[Array]) -> Array:
        """Return the model's slices Pₖ H diag(aₖ) Cᵀ, concatenated to shape (ΣJₖ, L)."""
        scaled_profiles_t = self.tensor.scale_profiles(
            factors_t[SCORES_MODE], self.tensor.compute_profiles(factors_t)
        )
        return np.asarray(scaled_profiles_t.T @ factors_t[LOADINGS_MODE])

    def compute_residual(self, factors_t: Sequence[Array]) -> DenseTensor:
        """Return the residual as a matrix of shape (ΣJₖ, L), with zeros at the missing entries."""
        residual = self.reconstruct_slices(factors_t)
        np.subtract(self.tensor.values, residual, out=residual)
        residual.put(self.missing_indices, 0)
        return DenseTensor(residual)

    def compute_loss(self, factors_t: Sequence[Array]) -> float:
        """Return the squared error on the observed entries, plus `projection_residual`."""
        residual = self.compute_residual(factors_t).to_array()
        return compute_squared_norm(residual) + self.projection_residual

    def compute_slice_error_reductions(self, factors_t: Sequence[Array]) -> Array:
        """Return ‖Xₖ‖² − ‖Xₖ − Mₖ‖² for each slice of the model M, imputed entries included."""
        ((_, gram, mttkrp),) = self.normal_equations(factors_t, [SCORES_MODE])
        scores_t = factors_t[SCORES_MODE]
        return np.asarray((scores_t * (2 * mttkrp - gram @ scores_t)).sum(axis=0))

    def compute_missing_energy_ratio(self, factors_t: Sequence[Array]) -> Array:
        """Return the observed fraction of the entries over that of each component's squared norm.

        The result has shape (R,), and is large for a component that is concentrated in missing
        entries.
        """
        if self.is_missing is None:
            return super().compute_missing_energy_ratio(factors_t)
        tensor = self.tensor
        squared_profiles = (
            tensor.scale_profiles(factors_t[SCORES_MODE], tensor.compute_profiles(factors_t)) ** 2
        )
        observed_energies = np.vecdot(
            squared_profiles @ ~self.is_missing, factors_t[LOADINGS_MODE] ** 2
        )
        return np.asarray((1 - self.missing_fraction) / (observed_energies + 1e-290))

    def count_observed_per_slice(self, mode: int) -> Array:
        """Return the number of observed entries in each column, if `mode` is `LOADINGS_MODE`.

        For other modes, and without missing entries, no slice can be empty and the result is [1].
        """
        if mode != LOADINGS_MODE or self.is_missing is None:
            return np.ones(1)
        return np.asarray((~self.is_missing).sum(axis=0))

    def count_cross_product_constraints(self, rank: int) -> int:
        """Return how many fewer parameters PARAFAC2 has than a (ΣJₖ, L) matrix of this `rank`."""
        return max(self.shape[SCORES_MODE] - 3, 0) * rank * (rank - 1) // 2

    def count_residual_dof(self, rank: int) -> int:
        """Return `n_observed` minus the number of free parameters of PARAFAC2 at this `rank`."""
        n_matrix_parameters = rank * (sum(self.tensor.values.shape) - rank)
        return self.n_observed - n_matrix_parameters + self.count_cross_product_constraints(rank)

    def estimate_noise_decrease(self, rank: int, squared_error: float) -> float:
        """Estimate the largest decrease in squared error that a component gains from noise.

        It is σ²(√ΣJₖ + √L)², for slices of shape (Jₖ, L) with white noise of variance σ².
        σ² is `squared_error`, the loss of a model of this `rank`, per residual degree of freedom.
        """
        squared_spectral_norm = sum(size**0.5 for size in self.tensor.values.shape) ** 2
        noise_variance = squared_error / max(self.count_residual_dof(rank), 1)
        return float(noise_variance * squared_spectral_norm)

    def get_identifiable_factors(self, factors_t: Sequence[Array]) -> Sequence[Array]:
        """Return [Aᵀ, ones (R, 1), Cᵀ]. H is omitted, since it is unique only up to rotation."""
        scores_t = factors_t[SCORES_MODE]
        return [scores_t, np.ones((len(scores_t), 1)), factors_t[LOADINGS_MODE]]

    def select_slices(self, mode: int, slice_indices: Array) -> "Parafac2Problem":
        """Return the problem of the slices Xₖ with k in `slice_indices`, which may repeat.

        `mode` is ignored: only `SCORES_MODE` can be sliced.
        """
        tensor = self.tensor
        offsets = tensor.row_offsets
        row_indices = np.concatenate([np.arange(offsets[k], offsets[k + 1]) for k in slice_indices])
        is_missing = None if self.is_missing is None else self.is_missing[row_indices]
        return Parafac2Problem(
            tensor.values[row_indices], tensor.heights[slice_indices], is_missing
        )

    def with_imputed_values(self, imputed_values: Array) -> "Parafac2Problem":
        """Return the problem on a copy of the data, with `imputed_values` at `missing_indices`."""
        problem = copy(self)
        problem.tensor = RaggedTensor(self.tensor.values.copy(), self.tensor.heights)
        problem.tensor.values.put(self.missing_indices, imputed_values)
        return problem

    def compress_slices(self, basis: Array) -> "Parafac2Problem":
        """Return the problem with each Xₖ replaced by QₖᵀXₖ, where Qₖ is from the QR of Xₖ·basis.

        Its loss is exact for loadings in the span of `basis`, of shape (L, width). Slices with at
        most `width` rows are unchanged, and a problem with missing entries is returned unchanged.
        """
        tensor = self.tensor
        width = basis.shape[1]
        if self.missing_indices.size or self.shape[PROFILES_MODE] <= width:
            return self
        slices = [
            orthonormalize_columns(matrix @ basis).T @ matrix if len(matrix) > width else matrix
            for matrix in np.split(tensor.values, tensor.row_offsets[1:-1])
        ]
        compressed = Parafac2Problem(np.vstack(slices), np.minimum(tensor.heights, width))
        projection_residual = self.squared_norm - compressed.squared_norm
        if projection_residual > MIN_RELATIVE_PROJECTION_RESIDUAL * self.squared_norm:
            compressed.squared_norm = self.squared_norm
            compressed.projection_residual = projection_residual
        return compressed
