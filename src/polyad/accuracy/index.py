"""Distances between two CP models: the performance index and the factor match score."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import scipy

from polyad.accuracy.phase_alignment import allocate_phases
from polyad.algebra import Array
from polyad.errors import InputError
from polyad.models.common import compute_phases
from polyad.models.cp import CPModel, as_cp_model, validate_unit_terms
from polyad.models.layout import Layout, require_matching_layout
from polyad.summary import Summary, SummaryMixin, format_count, format_list, format_numbers
from polyad.threads import thread_budget


@dataclass(frozen=True, eq=False, repr=False)
class PerformanceIndex(SummaryMixin):
    """The distance between the components of an estimate and a reference, over m matched pairs.

    Attributes:
        errors: (d, m): the squared distance between matched unit-norm columns, in each mode.
        optimistic: The index when each column takes its optimal phase or sign independently,
            which changes the tensor. It uses a separate optimal matching, and is at most `value`.
        matched: (m,): the indices of the reference's matched components. All are matched unless
            its rank is higher than the estimate's.
        permutation: (m,): the index of the estimate's component for each of `matched`.
        phases: (d, m): the phase angles applied to the estimate's matched columns. They sum to a
            multiple of 2π over the modes. The estimate's weights were first made positive, by
            moving their phases into mode 0.
        aligned: The estimate with unit-norm columns, `phases` applied, and its components in the
            reference's order, unmatched ones last. Its tensor is unchanged.
        unmatched_reference: The indices of the reference's unmatched components.
        unmatched_estimate: The indices of the estimate's unmatched components.
    """

    # The attributes that --json prints, in order.
    json_fields: ClassVar[tuple[str, ...]] = (
        "value", "optimistic", "per_mode", "per_component", "matched", "permutation",
    )  # fmt: skip

    errors: Array
    optimistic: float
    matched: Array
    permutation: Array
    phases: Array
    aligned: CPModel
    unmatched_reference: tuple[int, ...]
    unmatched_estimate: tuple[int, ...]

    @property
    def value(self) -> float:
        """The exact index: the sum of `errors`."""
        return float(self.errors.sum())

    @property
    def per_mode(self) -> Array:
        """The (d,) errors of the modes, summed over the components."""
        return np.asarray(self.errors.sum(axis=1))

    @property
    def per_component(self) -> Array:
        """The (m,) errors of the matched components, summed over the modes."""
        return np.asarray(self.errors.sum(axis=0))

    def __float__(self) -> float:
        return self.value

    def build_summary(self) -> Summary:
        """Return the summary: the index by mode and by component, and unmatched components."""
        unmatched = {"reference": self.unmatched_reference, "estimate": self.unmatched_estimate}
        component_count = format_count(len(self.matched), "component")
        fields = {
            "optimistic index": f"{self.optimistic:.6g}",
            "by mode": format_numbers(self.per_mode),
            "by component": format_numbers(self.per_component),
            "permutation": format_numbers(self.permutation),
        }
        notes = [
            f"Not scored, for want of a partner: the {model_name}'s {format_list(indices)} "
            "(counted from 0)."
            for model_name, indices in unmatched.items()
            if indices
        ]
        return Summary(f"Performance index {self.value:.6g}, over {component_count}", fields, notes)


def performance_index(
    reference: Any, estimate: Any, *, skip_mode: int | str | None = None
) -> PerformanceIndex:
    """Measure the distance between two CP models' components, as Comon et al. define it.

    With unit-norm columns and positive weights, the distance between two components is

        δ = min Σₙ ‖a⁽ⁿ⁾ − exp(iθₙ) â⁽ⁿ⁾‖²  subject to  Σ θₙ = 0 (mod 2π),

    and the index is the minimum of Σ δ over all matchings. The constraint preserves the estimate's
    tensor, so the index distinguishes T from −T. If both models are real, θ is 0 or π. A weight of
    zero has no phase, so its component is unconstrained. The weights' magnitudes are ignored.

    The index is 0 for an exact estimate. When small, it is a sum of squared angles in radians.

    Args:
        reference: A fit, a model, a `(weights, factors)` pair or a pyttb ktensor.
        estimate: A second model of the same shape. If the ranks differ, the number of matched
            pairs is the lower rank.
        skip_mode: A mode to exclude, to compare fits of different samples. Its size may differ,
            it absorbs any sign or phase, and its errors are 0.

    Raises:
        InputError: If the shapes differ, or a column is zero or not finite.

    Example:
        >>> factors = [np.eye(2)] * 3
        >>> index = performance_index(([2, 1], factors), ([2, -1], factors))
        >>> index.value, index.optimistic
        (4.0, 0.0)
    """
    with thread_budget.acquire_threads():
        pair = _ModelPair(reference, estimate, skip_mode)
        phases = pair.compute_constrained_phases()
        # δ for every pair of components, without the constant 2d.
        distances = -2 * (pair.inner_products * phases).real.sum(axis=0)
        matched, permutation = scipy.optimize.linear_sum_assignment(distances)
        phases = phases[:, matched, permutation]
        errors = pair.compute_squared_distances(matched, permutation, phases)
        optimistic_index = pair.compute_optimistic_index()
    if pair.skip_mode is not None:
        phases[pair.skip_mode] = phases.prod(axis=0).conj()
    _, reference_rank, estimate_rank = pair.inner_products.shape
    unmatched_reference = np.setdiff1d(np.arange(reference_rank), matched)
    unmatched_estimate = np.setdiff1d(np.arange(estimate_rank), permutation)
    return PerformanceIndex(
        errors=errors,
        optimistic=min(optimistic_index, float(errors.sum())),
        matched=matched,
        permutation=permutation,
        phases=np.angle(phases),
        aligned=pair.align_estimate(np.append(permutation, unmatched_estimate), phases),
        unmatched_reference=tuple(unmatched_reference.tolist()),
        unmatched_estimate=tuple(unmatched_estimate.tolist()),
    )


def factor_match_score(
    a: Any, b: Any, *, consider_weights: bool = True, skip_mode: int | str | None = None
) -> float:
    """Return the factor match score of two CP models, from 0 to 1, where 1 is an exact match.

    It is the mean over the optimal matching of (1 − |λ − λ̂| / max(λ, λ̂)) Πₙ |a⁽ⁿ⁾ᴴ â⁽ⁿ⁾|, for
    unit-norm columns. Unlike `performance_index`, it does not distinguish T from −T.

    Args:
        a: A fit, a model, a `(weights, factors)` pair or a pyttb ktensor.
        b: A second model of the same shape. If the ranks differ, the mean is over the lower rank.
        consider_weights: Whether to include the factor in λ.
        skip_mode: A mode to exclude, to compare fits of different samples. Its size may differ,
            so each λ is divided by the square root of that size.

    Example:
        >>> factors = [np.eye(2)] * 3
        >>> factor_match_score(([2, 1], factors), ([1, 1], factors))
        0.75
    """
    with thread_budget.acquire_threads():
        pair = _ModelPair(a, b, skip_mode, parameter_names=("a", "b"))
    scores = np.minimum(abs(pair.inner_products).prod(axis=0), 1)
    if consider_weights:
        reference_weights = pair.reference_weights * pair.skip_mode_size_ratio**0.5
        smaller = np.minimum.outer(reference_weights, pair.estimate_weights)
        larger = np.maximum.outer(reference_weights, pair.estimate_weights)
        scores *= np.divide(smaller, larger, out=np.ones_like(smaller), where=larger > 0)
    matching = scipy.optimize.linear_sum_assignment(scores, maximize=True)
    return float(scores[matching].mean())


class _ModelPair:
    """A reference of rank P and an estimate of rank Q, with unit-norm columns and weights ≥ 0.

    Args:
        reference: A CP fit or model, in any form that `as_cp_model` accepts.
        estimate: Another, of the same shape except in `skip_mode`.
        skip_mode: A mode, by index or name, whose inner products are all taken to be 1.
        parameter_names: The names of the two models in error messages.

    Attributes:
        inner_products: (d, P, Q): the inner products of the two models' columns, in each mode.
        reference_weights: (P,).
        estimate_weights: (Q,).
        skip_mode: The index of the skipped mode, or None.
        skip_mode_size_ratio: The estimate's size in that mode over the reference's, or 1.
    """

    def __init__(
        self,
        reference: Any,
        estimate: Any,
        skip_mode: int | str | None,
        parameter_names: tuple[str, str] = ("reference", "estimate"),
    ) -> None:
        """Validate both models, and compute their unit columns' inner products in each mode."""
        reference_name, estimate_name = parameter_names
        reference_model = as_cp_model(reference_name, reference)
        estimate_model = as_cp_model(estimate_name, estimate)
        layouts = [model.layout for model in (reference, estimate) if hasattr(model, "layout")]
        layout = layouts[0] if layouts else Layout.from_data(None, reference_model.shape)
        self.skip_mode = None if skip_mode is None else layout.resolve_mode(skip_mode)

        reference_sizes, estimate_sizes = (
            [None if mode == self.skip_mode else size for mode, size in enumerate(model.shape)]
            for model in (reference_model, estimate_model)
        )
        if reference_sizes != estimate_sizes:
            raise InputError(
                f"{reference_name} and {estimate_name} must have the same shape, but have "
                f"{reference_model.shape} and {estimate_model.shape}. Only the mode that skip_mode "
                "names may differ."
            )
        if len(layouts) == 2:
            require_matching_layout(
                layouts[0], layouts[1], skip_mode=self.skip_mode, name=estimate_name
            )

        self.reference_weights, reference_factors_t = validate_unit_terms(
            reference_name, reference_model
        )
        self.estimate_weights, self._estimate_factors_t = validate_unit_terms(
            estimate_name, estimate_model
        )
        estimate_factors_t = list(self._estimate_factors_t)
        self.skip_mode_size_ratio = 1.0
        if self.skip_mode is not None:
            self.skip_mode_size_ratio = (
                estimate_model.shape[self.skip_mode] / reference_model.shape[self.skip_mode]
            )
            for factors_t in (reference_factors_t, estimate_factors_t):
                factors_t[self.skip_mode] = np.ones((len(factors_t[0]), 1), factors_t[0].dtype)
        self._factor_pairs = list(zip(reference_factors_t, estimate_factors_t, strict=True))
        self.inner_products = np.array(
            [reference_t.conj() @ estimate_t.T for reference_t, estimate_t in self._factor_pairs]
        )

    def compute_unconstrained_phases(self) -> Array:
        """Return the (d, P, Q) unit multipliers that make each inner product real and ≥ 0."""
        return compute_phases(self.inner_products).conj()

    def compute_constrained_phases(self) -> Array:
        """Return the (d, P, Q) unit multipliers that minimize δ, with product 1 over the modes.

        The product is unconstrained for a pair that has a zero weight, and if a mode is skipped.
        """
        phases = self.compute_unconstrained_phases()
        has_nonzero_weights = np.logical_and.outer(
            self.reference_weights > 0, self.estimate_weights > 0
        )
        is_constrained = has_nonzero_weights & (self.skip_mode is None)
        total_angles = np.where(is_constrained, -np.angle(phases.prod(axis=0)), 0)
        is_real = phases.dtype.kind != "c"
        cosines = abs(self.inner_products).reshape(len(phases), -1)
        angles = allocate_phases(cosines, total_angles.ravel(), signs_only=is_real)
        angles = angles.reshape(phases.shape)
        return np.asarray(phases * (np.cos(angles) if is_real else np.exp(1j * angles)))

    def compute_optimistic_index(self) -> float:
        """Return the minimum over matchings of Σ (2 − 2|cosine|), summed over pairs and modes."""
        costs = -abs(self.inner_products).sum(axis=0)
        matched, permutation = scipy.optimize.linear_sum_assignment(costs)
        phases = self.compute_unconstrained_phases()[:, matched, permutation]
        return float(self.compute_squared_distances(matched, permutation, phases).sum())

    def compute_squared_distances(
        self, reference_indices: Array, estimate_indices: Array, phases: Array
    ) -> Array:
        """Return the (d, m) values ‖a − phase·â‖² for m pairs of components and (d, m) `phases`.

        The vectors are subtracted, since 2 − 2·cosine cannot resolve a value below ε.
        """
        differences = (
            reference_t[reference_indices] - phase[:, None] * estimate_t[estimate_indices]
            for (reference_t, estimate_t), phase in zip(self._factor_pairs, phases, strict=True)
        )
        return np.array([np.vecdot(difference, difference).real for difference in differences])

    def align_estimate(self, component_order: Array, phases: Array) -> CPModel:
        """Return the estimate, reordered and with unit multipliers applied, as the same tensor.

        Args:
            component_order: (Q,): the estimate's component indices, the m matched ones first.
            phases: (d, m): the multipliers of the matched components' columns.
        """
        weights = self.estimate_weights[component_order]
        n_unmatched = len(component_order) - phases.shape[1]
        phases = np.pad(phases, [(0, 0), (0, n_unmatched)], constant_values=1)
        # Mode 0 compensates for the others, which matters if the phases were unconstrained.
        phases[0] = np.where(weights > 0, phases[1:].prod(axis=0).conj(), phases[0])
        factors = [
            factor_t[component_order].T * phase
            for factor_t, phase in zip(self._estimate_factors_t, phases, strict=True)
        ]
        return CPModel(weights, factors)
