"""Least squares on a dense array with entry weights or missing entries.

A mask is *regular* along a mode if all slices of that mode have the same missing entries. Such a
mode can be compressed, since projection then commutes with masking. The *irregular* missing entries
are the few that break such a pattern, and surrogates impute them.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from math import prod

import numpy as np

from polyad.algebra import Array, compute_cp_tangent, reconstruct_tucker_tensor
from polyad.problems.base import DataProblem, ElementwiseArrays
from polyad.problems.complete import CompleteProblem
from polyad.problems.compression import compute_leading_bases
from polyad.problems.held_out import sample_held_out_mask
from polyad.problems.surrogate import Surrogate
from polyad.problems.weighted import WeightedProblem
from polyad.tensors.dense.slabs import (
    FULL_SLICE,
    DeferredArray,
    SlabReader,
    build_cp_slab_reader,
    slice_factors,
)
from polyad.tensors.dense.tensor import DenseTensor
from polyad.tensors.protocol import Tensor
from polyad.tensors.sparse.entries import SparseEntries

# The most irregular missing entries that a surrogate imputes, as a fraction of the observed ones.
MAX_IMPUTED_FRACTION = 0.02
# Imputing every missing entry for compression is tried only up to this missing fraction,
MAX_FULLY_IMPUTED_FRACTION = 0.3
# and only if size·rank², the cost of a masked sweep, is at least this large.
MIN_FULLY_IMPUTED_COST = 1e7
# It is accepted if the estimated imputation error is below this fraction of the noise.
MAX_IMPUTATION_ERROR_RATIO = 0.1


class DenseWeightedProblem(WeightedProblem):
    """Weighted least squares on a dense array.

    A large array is processed one slab at a time, so that no temporary has its size.

    Attributes:
        values: X, with zeros where its weight is zero.
        weights: W, with size 1 in the modes along which it is constant.
    """

    tensor: DenseTensor

    def __init__(self, values: Array, weights: Array) -> None:
        """Collapse the modes in which `weights` is constant, and compute W·X and Σ W·|X|²."""
        self.values = values
        self.weights = _collapse_constant_modes(weights)
        self._deferred_values = DeferredArray(values).materialize_if_small()
        self._deferred_weights = DeferredArray(self.weights).materialize_if_small()
        self.weight_tensor = DenseTensor(self._deferred_weights)
        entries_per_weight = values.size // self.weights.size
        n_observed = entries_per_weight * int(np.count_nonzero(self.weights))
        if self.has_binary_weights:
            tensor = DenseTensor(self._deferred_values)
            total_weight = n_observed
            squared_norm = tensor.squared_norm
        else:
            tensor = self._apply_weights(self._deferred_values.read_slab)
            total_weight = entries_per_weight * self.weights.sum()
            zero_model_losses = self._compute_model_slice_losses(lambda *_: np.zeros(()), mode=0)
            squared_norm = float(zero_model_losses.sum())
        super().__init__(tensor, squared_norm, n_observed, float(total_weight / values.size))

    def _read_weight_slab(self, mode: int, span: slice) -> Array:
        """Return the weights that broadcast to the slab `span` along `mode`."""
        is_constant = self.weights.shape[mode] <= 1
        return self._deferred_weights.read_slab(mode, FULL_SLICE if is_constant else span)

    def _apply_weights(self, read_slab: SlabReader) -> DenseTensor:
        """Return W times the tensor that `read_slab` reads, deferred if it is large."""

        def weight_slab(_: Array, mode: int, span: slice) -> Array:
            """Return the slab `span` along `mode` from `read_slab`, multiplied by its weights."""
            return np.asarray(read_slab(mode, span) * self._read_weight_slab(mode, span))

        return DenseTensor(self._deferred_values.with_slab_transform(weight_slab))

    def compute_residual(self, factors_t: Sequence[Array]) -> DenseTensor:
        """Return the dense tensor W·(X − M) of a CP model M, deferred if it is large."""
        return self.compute_model_residual(build_cp_slab_reader(factors_t))

    def compute_model_residual(self, read_model: SlabReader) -> DenseTensor:
        """Return the weighted residual W·(X − M) of the model M whose slabs `read_model` reads."""
        return self._apply_weights(
            lambda mode, span: self._deferred_values.read_slab(mode, span) - read_model(mode, span)
        )

    def compute_weighted_tangent(
        self, factors_t: Sequence[Array], tangents: Sequence[Array]
    ) -> DenseTensor:
        """Return W times the CP model's derivative along `tangents`, computed slab by slab."""
        return self._apply_weights(
            lambda mode, span: compute_cp_tangent(
                slice_factors(factors_t, mode, span), slice_factors(tangents, mode, span)
            )
        )

    def _compute_model_slice_losses(self, read_model: SlabReader, mode: int) -> Array:
        """Return Σ W·|X − M|² per slice along `mode`, for the model M that `read_model` reads."""

        def compute_scaled_residual(slab: Array, slab_mode: int, span: slice) -> Array:
            """Return √W·(X − M) in one slab."""
            weights = self._read_weight_slab(slab_mode, span)
            return np.asarray(
                (slab - read_model(slab_mode, span))
                * (weights if self.has_binary_weights else weights**0.5)
            )

        return self._deferred_values.compute_slice_squared_norms(compute_scaled_residual, mode)

    def compute_slice_losses(self, factors_t: Sequence[Array], mode: int) -> Array:
        """Return Σ W·|X − M|² per slice along `mode`, forming the CP model M slab by slab."""
        return self._compute_model_slice_losses(build_cp_slab_reader(factors_t), mode)

    def compute_tucker_slice_losses(
        self, core: Array, bases: Mapping[int, Array], mode: int
    ) -> Array:
        """Return Σ W·|X − M|² per slice along `mode`, forming the Tucker model M slab by slab."""
        model = DeferredArray(core, mode_matrices=bases)
        return self._compute_model_slice_losses(model.read_slab, mode)

    def count_observed_per_slice(self, mode: int) -> Array:
        """Return the number of entries with non-zero weight in each slice along `mode`."""
        other_modes = tuple(n for n in range(self.ndim) if n != mode)
        weights = np.broadcast_to(self.weights, self.shape)
        return np.asarray(np.count_nonzero(weights, axis=other_modes))

    def select_slices(self, mode: int, slice_indices: Array) -> DataProblem:
        """Return the problem, without a ridge, of a copy of `slice_indices` along `mode`.

        It is a `CompleteProblem` if the weights are a mask and those slices are fully observed.
        """
        values = self.values.take(slice_indices, axis=mode)
        weights = self.weights
        if weights.shape[mode] != 1:
            weights = weights.take(slice_indices, axis=mode)
        if self.has_binary_weights and weights.all():
            return CompleteProblem(DenseTensor(DeferredArray(values).materialize_if_small()))
        return DenseWeightedProblem(values, weights)

    def compute_weighted_tucker(self, core: Array, bases: Mapping[int, Array]) -> DenseTensor:
        """Return the dense tensor W·M of a Tucker model M, deferred if it is large."""
        return self._apply_weights(DeferredArray(core, mode_matrices=bases).read_slab)

    def impute_from_model(self, read_model: SlabReader, residual_scale: float = 1.0) -> DenseTensor:
        """Return M + residual_scale·W·(X − M), for the model M whose slabs `read_model` reads.

        Under a mask, a scale of 1 fills the missing entries from M. A scale of 1/`mean_weight`
        gives an estimate of X that is not biased towards M, if entries are missing at random.
        """

        def impute_slab(values: Array, mode: int, span: slice) -> Array:
            """Return the imputed tensor in one slab, with a single temporary."""
            model_values = read_model(mode, span)
            slab: Array = np.subtract(values, model_values, order="C")
            slab *= self._read_weight_slab(mode, span)
            if residual_scale != 1:
                slab *= residual_scale
            slab += model_values
            return slab

        return DenseTensor(self._deferred_values.with_slab_transform(impute_slab))

    def impute_missing(self, compute_estimate: Callable[[], Array]) -> Tensor:
        """Return the dense tensor W·X + (1 − W)·E, where E is `compute_estimate()`."""
        return self.impute_from_model(DeferredArray(compute_estimate()).read_slab)

    def get_elementwise_arrays(self) -> ElementwiseArrays:
        """Return (values in `dtype`, weights that broadcast to them, None for no coordinates)."""
        return self.values.astype(self.dtype, copy=False), self.weights, None

    def to_dense_values(self) -> Array:
        """Return the stored `values` without a copy. They are zero at the missing entries."""
        return self.values

    def get_dense_weights(self) -> Array:
        """Return the stored `weights` without a copy. They broadcast to `shape`."""
        return self.weights

    def get_weights_loader(self) -> Callable[[], Array]:
        """Return a function that returns `weights`, and holds no reference to the values."""
        return partial(np.asarray, self.weights)

    def multiply_modes(self, matrices: Mapping[int, Array]) -> DataProblem:
        """Return the problem of X times `matrices[n]` along each mode n, with the same weights."""
        values = reconstruct_tucker_tensor(self.values.astype(self.dtype, copy=False), matrices)
        return DenseWeightedProblem(np.ascontiguousarray(values), self.weights)

    def extract_observed_entries(self) -> tuple[SparseEntries, Array] | None:
        """Return the entries with non-zero weight as a coordinate list, and their weights.

        Returns None if the weights are constant along some mode, and so not stored for each entry.
        """
        if self.weights.size != self.size:
            return None
        coordinates = np.unravel_index(np.flatnonzero(self.weights), self.shape)
        values = self.values[coordinates].astype(self.dtype)
        entries = SparseEntries(np.array(coordinates, np.int32), values, self.shape)
        return entries, self.weights[coordinates]

    def estimate_complete_tensor(self) -> Tensor:
        """Return M + W·(X − M) / `mean_weight`, where M is a rough rank-one fit of X."""
        read_model = build_cp_slab_reader(self.estimate_dominant_component())
        return self.impute_from_model(read_model, residual_scale=1 / self.mean_weight)

    @cached_property
    def _regular_weights(self) -> Array:
        """`weights`, with a mask made constant along as many modes as imputation allows.

        Modes are collapsed greedily, by marking entire fibres as observed, while that adds at most
        `MAX_IMPUTED_FRACTION` to the observed entries. Real-valued weights are unchanged.
        """
        weights = self.weights
        max_observed_fraction = (1 + MAX_IMPUTED_FRACTION) * self.mean_weight
        while self.has_binary_weights and weights.size > 1:
            candidates = (
                np.asarray(weights.any(axis=mode, keepdims=True))
                for mode, size in enumerate(weights.shape)
                if size > 1
            )
            sparsest = min(candidates, key=_compute_nonzero_fraction)
            if _compute_nonzero_fraction(sparsest) > max_observed_fraction:
                break
            weights = sparsest
        return weights

    @cached_property
    def compressible_modes(self) -> Sequence[int]:
        """The modes along which W is constant once irregular missing entries are imputed."""
        return [mode for mode, size in enumerate(self._regular_weights.shape) if size == 1]

    def _impute_irregular_missing(self, factors_t: Sequence[Array] | None = None) -> DenseTensor:
        """Return X with the entries that only `_regular_weights` observes filled from a CP model.

        The loss of the result majorises the true loss, and equals it at that model. The default
        model is the dominant rank-one component.
        """
        regular_weights = self._regular_weights
        if regular_weights.shape == self.weights.shape:
            return DenseTensor(self._deferred_values)
        read_model = build_cp_slab_reader(factors_t or self.estimate_dominant_component())

        def impute_slab(values: Array, mode: int, span: slice) -> Array:
            """Return one slab of X with the model at its irregular missing entries."""
            index = (FULL_SLICE,) * mode + (span,)
            required = np.broadcast_to(regular_weights, self.shape)[index]
            observed = np.broadcast_to(self.weights, self.shape)[index]
            return np.where(required > observed, read_model(mode, span), values)

        return DenseTensor(self._deferred_values.with_slab_transform(impute_slab))

    def build_surrogate(self, rank: int) -> Surrogate[DataProblem] | None:
        """Return the problem with its `compressible_modes` truncated by a sequential HOSVD.

        If that would not halve the size, the result is that of imputing every missing entry and
        compressing all modes, or None if that is too inaccurate or saves too little.
        """
        modes = self.compressible_modes
        if len(modes) == self.ndim and self.has_binary_weights:
            imputed_problem = CompleteProblem(self._impute_irregular_missing())
            return imputed_problem.with_ridge(self.ridge).build_surrogate(rank)
        width = 2 * rank + 2
        size_ratio = prod(min(width / self.shape[mode], 1) for mode in modes)
        if size_ratio > 0.5:
            return self._build_fully_imputed_surrogate(rank)
        tensor = self._impute_irregular_missing()
        bases, core = compute_leading_bases(tensor, modes, width, accuracy="thorough")
        return self._build_core_surrogate(tensor, bases, core)

    def _build_fully_imputed_surrogate(self, rank: int) -> Surrogate[DataProblem] | None:
        """Return the surrogate of X with all missing entries filled from a rough rank-one fit.

        Returns None unless the weights are a mask with few missing entries, the problem is large,
        and the estimated imputation error is small relative to the noise.
        """
        if (
            not self.has_binary_weights
            or self.missing_fraction > MAX_FULLY_IMPUTED_FRACTION
            or self.size * rank**2 < MIN_FULLY_IMPUTED_COST
        ):
            return None
        component = self.estimate_dominant_component()
        imputed_problem = CompleteProblem(self.impute_from_model(build_cp_slab_reader(component)))
        surrogate = imputed_problem.with_ridge(self.ridge).build_surrogate(rank)
        rank_one_loss = self.compute_loss(component)
        noise_squared_norm = surrogate.problem.projection_residual if surrogate else 0.0
        imputation_error = self.missing_fraction * (rank_one_loss - noise_squared_norm)
        return (
            surrogate
            if imputation_error < MAX_IMPUTATION_ERROR_RATIO * noise_squared_norm
            else None
        )

    def project_on_bases(
        self, bases: Mapping[int, Array], factors_t: Sequence[Array]
    ) -> Surrogate[DataProblem]:
        """Return the surrogate of X projected on orthonormal `bases`, of shape (Iₙ, kₙ).

        Irregular missing entries are first imputed from the CP model `factors_t`.
        """
        tensor = self._impute_irregular_missing(factors_t)
        if len(bases) == self.ndim and self.has_binary_weights:
            return CompleteProblem(tensor).with_ridge(self.ridge).project_on_bases(bases, factors_t)
        return self._build_core_surrogate(tensor, bases, tensor.project_modes(bases))

    def _build_core_surrogate(
        self, tensor: DenseTensor, bases: Mapping[int, Array], core: Tensor
    ) -> Surrogate[DataProblem]:
        """Return the surrogate of `core`, the imputed `tensor` projected on `bases`.

        Its weights are `_regular_weights`.
        """
        core_values = np.ascontiguousarray(core.to_array())
        core_problem = DenseWeightedProblem(core_values, self._regular_weights)
        squared_norm = tensor.squared_norm if self.has_binary_weights else self.squared_norm
        return Surrogate(core_problem.with_projection_residual(squared_norm, self.ridge), bases)

    def split_held_out(
        self, fraction: float, rng: np.random.Generator
    ) -> tuple[WeightedProblem, WeightedProblem]:
        """Return (training, validation), holding out about `fraction` of the observed entries.

        The held-out entries imitate the pattern of the missing ones. Both problems are dense
        copies.
        """
        is_held_out = sample_held_out_mask(
            np.broadcast_to(self.weights, self.shape) > 0, fraction, rng
        )
        training, validation = (
            DenseWeightedProblem(self.values * (weights > 0), weights)
            for weights in (self.weights * ~is_held_out, self.weights * is_held_out)
        )
        return training, validation

    def with_weights(self, weights: Array) -> "DenseWeightedProblem":
        """Return the problem of the same `values` array under new `weights`, without a ridge."""
        return DenseWeightedProblem(self.values, weights)

    def compute_max_model_magnitude(self, read_model: SlabReader) -> float:
        """Return a model's largest |real or imaginary part|, over observed and missing entries."""
        model = DeferredArray(
            self.values, slab_transform=lambda _, mode, span: read_model(mode, span)
        )
        return model.compute_max_abs_part()

    @cached_property
    def max_observed_magnitude(self) -> float:
        """The largest absolute real or imaginary part of `values`, whose missing entries are 0."""
        return self._deferred_values.compute_max_abs_part()


def _compute_nonzero_fraction(weights: Array) -> float:
    """Return the fraction of the elements of `weights` that are not zero."""
    return int(np.count_nonzero(weights)) / weights.size


def _collapse_constant_modes(weights: Array) -> Array:
    """Return `weights`, C-contiguous, with size 1 in each mode whose slices are all equal."""
    for mode in range(weights.ndim):
        first_slice = weights.take([0], axis=mode)
        last_slice = weights.take([-1], axis=mode)
        # Comparing two slices rejects most modes without a pass over the array.
        if (first_slice == last_slice).all() and (weights == first_slice).all():
            weights = first_slice
    return np.ascontiguousarray(weights)
