"""Scores of new samples: solve for one mode's factor, with the other factors of a model fixed."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from polyad.algebra import (
    EPS,
    Array,
    compute_gram,
    compute_hadamard_gram,
    solve_positive_semidefinite,
    unfold_tensor,
)
from polyad.checks import require_memory
from polyad.models.cp import CPModel
from polyad.models.layout import Layout, require_matching_layout
from polyad.models.tucker import TuckerModel
from polyad.problems.entry_weights import compute_observed_mask
from polyad.problems.grams import get_slice_grams, solve_normal_equations
from polyad.problems.input_validation import validate_data
from polyad.problems.validated_data import ValidatedData
from polyad.solvers.constraints.base import Constraint
from polyad.tensors.dense.slabs import DeferredArray
from polyad.tensors.inputs import as_tensor_input

MAX_RESIDUAL_RATIO = 2.5
"""A new sample is a misfit if its RMS residual exceeds the fit's by this factor.

The residuals of real samples differ, but seldom by so much.
"""

MIN_MISFIT_ENERGY = 1e-10
"""A residual below this fraction of a sample's squared norm may be roundoff of its solve."""

GramBatches = Iterator[tuple[slice, Array]]
"""Ranges of n samples and their Gram matrices: (n, R, R), or (1, R, R) if all are equal."""


@dataclass(frozen=True)
class NewSamples:
    """Validated data with the shape and labels of a fit's data, except in the sample mode.

    Attributes:
        data: The samples. Slices with no observed entry are kept.
        mode: The sample mode.
    """

    data: ValidatedData
    mode: int

    @classmethod
    def from_input(
        cls,
        X: Any,
        mask: Any,
        fit_layout: Layout,
        mode: int,
        dtype: np.dtype[Any],
        entry_weights: Any = None,
    ) -> "NewSamples":
        """Validate `X` against a fit's layout, and mask the slices that the fit did not observe.

        Args:
            X: The samples, as a `TensorInput` or any object that converts to one.
            mask: True where `X` was observed, or None.
            fit_layout: The layout of the fitted data, in whose order labelled modes are put.
            mode: The sample mode, whose size and coordinates may differ from the fit's.
            dtype: The model's dtype. Real samples of a complex model are converted to complex.
            entry_weights: Non-negative weights that broadcast to the shape of `X`.

        Raises:
            InputError: If another mode's size or coordinates differ from those of `fit_layout`.
        """
        tensor_input = as_tensor_input(X, align_to=fit_layout, sample_mode=mode)
        layout = tensor_input.layout
        require_matching_layout(fit_layout, layout, skip_mode=mode)
        modes_with_unobserved = [other for other in fit_layout.unobserved if other != mode]
        if modes_with_unobserved:
            mask = compute_observed_mask(tensor_input.require_dense_values(), mask, layout)
            for other in modes_with_unobserved:
                mask.swapaxes(0, other)[list(fit_layout.unobserved[other])] = False
        data = validate_data(tensor_input, mask, entry_weights, keep_unobserved=True)
        if dtype.kind == "c" and data.dtype.kind != "c":
            values = tensor_input.require_dense_values("Real samples of a complex model")
            complex_values = np.asarray(values) * np.ones((), dtype)
            data = validate_data(
                complex_values,
                compute_observed_mask(values, mask, layout),
                entry_weights,
                keep_unobserved=True,
            )
        return cls(data, mode)

    def to_factor_t(self, factor: Array) -> Array:
        """Return a factor of shape (Iₙ, R) transposed, in the dtype of the samples' problem."""
        return factor.T.astype(self.data.problem.dtype)

    def unscale_values(self, values: Array, power: int = 1) -> Array:
        """Return `values` · data_scale**`power`, with NaN for samples with no observed entry.

        Args:
            values: An array in the problem's scale, whose first axis is the sample mode.
            power: 1 for scores, 2 for squared errors.
        """
        for _ in range(power):
            with np.errstate(over="ignore"):  # A squared error may overflow in the user's units.
                values = values * self.data.data_scale
        return self.data.layout.mask_unobserved(self.mode, values)

    def find_misfits(self, squared_errors: Array, noise_std: float, relative_error: float) -> Array:
        """Return the indices of the samples whose residuals are far larger than the fit's.

        A sample with n observed entries is a misfit if both its RMS residual and its ratio of
        residual norm to explained norm exceed the fit's by `MAX_RESIDUAL_RATIO` · (1 + 2/√n).
        The second test allows for noise that grows with the signal.

        Args:
            squared_errors: Each sample's squared error in the problem's scale, shape (n_samples,).
            noise_std: The fit's RMS residual per entry, in the user's units.
            relative_error: The fit's ‖X − M‖ / ‖X‖.
        """
        data = self.data
        problem = data.problem
        observed_counts = np.maximum(problem.count_observed_per_slice(self.mode), 1)
        # The RMS of few entries has a larger sampling error.
        max_ratio = MAX_RESIDUAL_RATIO * (1 + 2 / np.sqrt(observed_counts))
        max_rms_residual = max_ratio * noise_std / data.data_scale / data.weight_scale**0.5
        is_misfit = np.sqrt(abs(squared_errors) / observed_counts) > max_rms_residual
        if is_misfit.any():
            zero_factors_t = [np.zeros((1, size), problem.dtype) for size in problem.shape]
            explained = problem.compute_slice_losses(zero_factors_t, self.mode) - squared_errors
            error_fraction = max(
                relative_error**2, float(np.finfo(data.dtype).eps), MIN_MISFIT_ENERGY
            )
            is_misfit &= (
                squared_errors * (1 - error_fraction) > max_ratio**2 * error_fraction * explained
            )
        return np.flatnonzero(is_misfit)


def solve_cp_scores(
    samples: NewSamples, model: CPModel, constraint: Constraint | None, ridge: float
) -> list[Array]:
    """Solve the normal equations for the samples' CP scores, with the other factors fixed.

    Args:
        samples: The new samples.
        model: The fitted model. A component of negligible weight gets scores of zero.
        constraint: The constraint on the sample mode, if any.
        ridge: The coefficient of the ridge penalty, in the user's units.

    Returns:
        The whitened, transposed factors, each of shape (R, Iₙ). That of the sample mode holds the
        scores, in the problem's scale.
    """
    problem = samples.data.problem.with_ridge(ridge / samples.data.weight_scale)
    mode = samples.mode
    is_active = model.weights > EPS * model.weights.max()
    factors_t = samples.data.whitening.whiten_factors(
        [samples.to_factor_t(factor) for factor in model.factors]
    )
    factors_t[mode] = np.zeros((model.rank, problem.shape[mode]), problem.dtype)
    if constraint is not None:
        constraint.bind_to_mode(samples.data.layout, mode, model.rank, problem.dtype)
    if is_active.any():
        active_factors_t = [factor_t[is_active] for factor_t in factors_t]
        ((_, gram, mttkrp),) = problem.normal_equations(active_factors_t, [mode])
        solve_factor = solve_normal_equations if constraint is None else constraint.solve_factor
        factors_t[mode][is_active] = solve_factor(gram, mttkrp)
    return factors_t


def _get_fixed_bases(samples: NewSamples, model: TuckerModel) -> dict[int, Array]:
    """Return the (Iₙ, Rₙ) bases of truncated modes but the sample mode, in the samples' dtype."""
    return {
        mode: samples.to_factor_t(basis).T
        for mode, basis in model.bases.items()
        if mode != samples.mode
    }


def solve_slice_cores(samples: NewSamples, model: TuckerModel) -> tuple[Array, dict[int, Array]]:
    """Solve for each sample's least-squares core in the model's bases of the other modes.

    Returns:
        The cores, stacked along the sample mode and in the problem's scale; and those bases.
    """
    problem = samples.data.problem
    bases = _get_fixed_bases(samples, model)
    core_shape = [
        size if mode == samples.mode else model.ranks[mode]
        for mode, size in enumerate(problem.shape)
    ]
    return problem.solve_core(bases, np.zeros(core_shape, problem.dtype)), bases


def iter_slice_core_grams(samples: NewSamples, bases: dict[int, Array]) -> GramBatches:
    """Yield the (1, P, P) Gram matrix of the P entries of each sample's core in `bases`."""
    problem = samples.data.to_dense().problem
    entry_weights = np.broadcast_to(np.asarray(problem.get_dense_weights()), problem.shape)
    sample_bases = [
        bases[mode] if mode in bases else np.eye(size)
        for mode, size in enumerate(problem.shape)
        if mode != samples.mode
    ]
    pair_products = [basis.conj()[:, :, None] * basis[:, None] for basis in sample_bases]
    axis_count = 2 * len(sample_bases)
    core_size = prod(basis.shape[1] for basis in sample_bases)
    for index, sample_weights in enumerate(np.moveaxis(entry_weights, samples.mode, 0)):
        gram = sample_weights
        for products in pair_products:
            gram = np.tensordot(gram, products, (0, 0))
        ordered_gram = gram.transpose(*range(0, axis_count, 2), *range(1, axis_count, 2))
        yield slice(index, index + 1), ordered_gram.reshape(1, core_size, core_size)


def _normalize_core_slices(core: Array, mode: int) -> Array:
    """Return `core` with each slice along `mode` scaled to unit norm, or to 0 if negligible."""
    core = core / (abs(core).max() or 1)  # Prevents overflow and underflow in the norms.
    norms = np.linalg.norm(unfold_tensor(core, mode), axis=1)
    scales = np.divide(1, norms, out=np.zeros_like(norms), where=norms > 100 * EPS * norms.max())
    return np.asarray(core * np.expand_dims(scales, [n for n in range(core.ndim) if n != mode]))


def _iter_tucker_grams(
    samples: NewSamples, core: Array, bases: dict[int, Array]
) -> Iterator[Array]:
    """Yield each sample's (Rₙ, Rₙ) Gram matrix under its weights, which the samples must have."""
    problem = samples.data.to_dense().problem
    design = unfold_tensor(DeferredArray(core, mode_matrices=bases).read_slab(), samples.mode)
    entry_weights = np.broadcast_to(np.asarray(problem.get_dense_weights()), problem.shape)
    for sample_weights in np.moveaxis(entry_weights, samples.mode, 0):
        yield (design.conj() * sample_weights.ravel()) @ design.T


def _solve_shifted_system(gram: Array, rhs: Array) -> Array:
    """Solve a system that may be singular, after adding a few units of roundoff to its diagonal.

    The product with a pseudoinverse would also lose the digits of the well-determined directions.
    """
    precision = np.finfo(gram.dtype)
    shift = 10 * precision.eps * gram.trace().real + precision.tiny**0.5
    return np.linalg.solve(gram + shift * np.eye(len(gram), dtype=gram.dtype), rhs)


def solve_tucker_scores(
    samples: NewSamples, model: TuckerModel, ridge: float
) -> tuple[Array, Array, dict[int, Array]]:
    """Solve the normal equations for the samples' Tucker scores, with the core and bases fixed.

    Args:
        samples: The new samples.
        model: The fitted model.
        ridge: The coefficient of the penalty ridge·‖M‖², in the user's units.

    Returns:
        The scores, of shape (n_samples, Rₙ) and in the problem's scale; the core, with slices of
        unit norm along the sample mode; and the factors by mode, with the scores as the sample
        mode's. That core and those factors are the model of the samples.
    """
    problem = samples.data.to_dense().problem
    mode = samples.mode
    rank = model.ranks[mode]
    require_memory(
        "Scoring",
        16 * rank * max(rank, problem.shape[mode]),
        "That mode is not truncated: use compress.",
    )
    core = _normalize_core_slices(model.core.astype(problem.dtype), mode)
    bases = _get_fixed_bases(samples, model)
    unfolded_core = unfold_tensor(core, mode)
    scaled_ridge = ridge / samples.data.weight_scale
    rhs = (
        unfold_tensor(problem.tensor.project_modes(bases).to_array(), mode) @ unfolded_core.conj().T
    )
    gram = compute_gram(unfolded_core)
    if problem.get_dense_weights() is None:
        scores = solve_positive_semidefinite(
            (1 + scaled_ridge) * gram, np.ascontiguousarray(rhs.T)
        ).T
    else:
        sample_grams = _iter_tucker_grams(samples, core, bases)
        scores = np.array(
            [
                _solve_shifted_system(scaled_ridge * gram + sample_gram, sample_rhs)
                for sample_gram, sample_rhs in zip(sample_grams, rhs, strict=True)
            ]
        )
    return scores, core, {**bases, mode: scores}


def compute_score_grams(
    samples: NewSamples, model: CPModel | TuckerModel
) -> tuple[Array, GramBatches]:
    """Return the Gram matrices of the scores' normal equations, for samples that have weights.

    Returns:
        The (Rₙ, Rₙ) matrix of a complete, unweighted sample; and the matrices of `samples`.
    """
    problem = samples.data.problem
    mode = samples.mode
    if isinstance(model, TuckerModel):
        core = _normalize_core_slices(model.core.astype(problem.dtype), mode)
        sample_grams = _iter_tucker_grams(samples, core, _get_fixed_bases(samples, model))
        batches = ((slice(i, i + 1), gram[None]) for i, gram in enumerate(sample_grams))
        return compute_gram(unfold_tensor(core, mode)), batches
    factors_t = samples.data.whitening.whiten_factors(
        [samples.to_factor_t(factor) for factor in model.factors]
    )
    factors_t[mode] = np.zeros((model.rank, problem.shape[mode]), problem.dtype)
    complete_gram = compute_hadamard_gram(
        [compute_gram(factor_t) for n, factor_t in enumerate(factors_t) if n != mode]
    )
    grams = problem.iter_grams(factors_t, [mode], n_starts=1)
    return complete_gram, ((slice(None), get_slice_grams(gram)) for gram in grams)
