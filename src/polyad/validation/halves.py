"""Split-half validation: compare the CP fits of two disjoint halves of the samples."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from polyad import checks
from polyad.accuracy.index import PerformanceIndex, factor_match_score, performance_index
from polyad.algebra import Array
from polyad.errors import InputError
from polyad.fitting.cp.constraints import (
    ConstraintsByMode,
    parse_regularizers,
    validate_constraints,
)
from polyad.fitting.cp.plan import FitOptions
from polyad.fitting.cp_fit.api import cp
from polyad.fitting.cp_fit.resolved_specification import ResolvedSpecification
from polyad.fitting.cp_fit.result import CPFit
from polyad.fitting.warning import without_fit_warnings
from polyad.models.cp import CPModel
from polyad.models.labeled import LabelledTensor
from polyad.problems.base import DataProblem
from polyad.problems.entry_weights import (
    compute_observed_mask,
    find_unobserved_slices,
    validate_entry_weights,
)
from polyad.problems.input_validation import validate_data
from polyad.solvers.stopping import RANK_SCREENING_CRITERIA
from polyad.summary import Summary, SummaryMixin, format_count, format_numbers
from polyad.tensors.inputs import as_tensor_input
from polyad.threads import map_parallel_batched, thread_budget
from polyad.validation.group_detection import detect_groups
from polyad.validation.groups import SampleGroups, format_group_fields, validate_groups

MIN_MATCH_CONGRUENCE = 0.95
"""The congruence from which the literature treats two profiles as the same."""

MIN_SPLIT_SAMPLE_COUNT = 4
"""The minimum number of observed samples, or groups, to split, so that each half has two."""


@dataclass(frozen=True, eq=False, repr=False)
class SplitHalf(SummaryMixin):
    """The agreement of two halves of the samples on the other modes' factors, in the worst split.

    Attributes:
        mode: The mode that was split.
        halves: The indices of the samples in each half.
        fits: The fit of each half.
        index: The exact performance index between the fits. The split mode absorbs any sign or
            phase and is not scored, since the halves share no samples.
        match_score: Their factor match score, without the weights: 1 is perfect.
        match_scores: That score in every split.
        groups: As in `Bootstrap`.
    """

    mode: int
    halves: tuple[Array, Array]
    fits: tuple[CPFit, CPFit]
    index: PerformanceIndex
    match_score: float
    match_scores: tuple[float, ...]
    groups: Array | None = None

    @property
    def congruences(self) -> Array:
        """Each first-half component's |cosine| with its match, in the mode where it is lowest."""
        return np.asarray(1 - self.index.errors.max(axis=0) / 2)

    @property
    def is_validated(self) -> bool:
        """Whether every congruence is at least 0.95, and both fits converged at full rank."""
        return bool(self.congruences.min() >= MIN_MATCH_CONGRUENCE) and self._has_valid_fits

    @property
    def _has_valid_fits(self) -> bool:
        """Whether both fits converged, and neither has a component of zero weight."""
        return all(fit.converged and fit.weights.all() for fit in self.fits)

    def build_summary(self) -> Summary:
        """Return the summary: the worst split's match score and congruences, and a verdict."""
        if not self._has_valid_fits:
            verdict = "Not validated: a half's fit did not converge, or has an empty component."
        elif self.is_validated:
            verdict = (
                "Validated: both halves find every component, with congruences "
                f"≥ {MIN_MATCH_CONGRUENCE}."
            )
        else:
            verdict = (
                f"Not validated: a congruence is below {MIN_MATCH_CONGRUENCE}. The rank may be too "
                "high, or a component may be present in only a few samples."
            )
        first_fit = self.fits[0]
        title = (
            f"Split-half validation of rank {first_fit.rank} "
            f"along {first_fit.layout.format_mode_name(self.mode)}, "
            f"the worst of {format_count(len(self.match_scores), 'split')}"
        )
        fields = {
            "match score": f"{self.match_score:.4f}",
            "performance index": f"{self.index.value:.4g}",
            "congruences": format_numbers(self.congruences),
        }
        return Summary(title, fields | format_group_fields(self.groups), [verdict])


def split_half(
    X: Any,
    rank: int,
    *,
    mode: int | str = 0,
    groups: Any = None,
    n_splits: int = 3,
    constraints: ConstraintsByMode = None,
    mask: Any = None,
    entry_weights: Any = None,
    rng: checks.Seed = 0,
    **options: Any,
) -> SplitHalf:
    """Fit CP to two halves of the samples, and compare the factors of the other modes.

    Each split assigns one of every two adjacent groups of samples to each half, at random, so that
    both halves span any drift along the mode. The result describes the worst split.

    Args:
        X: An array-like of order three or more.
        rank: The number of components.
        mode: The number or name of the sample mode.
        groups: As in `bootstrap`. A group is never split between the halves.
        n_splits: The number of random splits.
        constraints: As in `cp`.
        mask: True where X was observed.
        entry_weights: As in `cp`.
        rng: A seed or a NumPy generator.
        **options: Further options of `cp`.

    Example:
        >>> import polyad
        >>> truth = polyad.random_model((30, 15, 10), 2, rng=0)
        >>> X = polyad.add_noise(truth.to_tensor(), snr=20, rng=1)
        >>> split_half(X, 2).is_validated, split_half(X, 3).is_validated
        (True, False)
    """
    n_splits = checks.validate_integer("n_splits", n_splits)
    generator = checks.validate_rng(rng)
    tensor_input = as_tensor_input(X)
    values = tensor_input.require_dense_values("Split-half validation")
    layout = tensor_input.layout
    mode = layout.resolve_mode(mode)
    observed = compute_observed_mask(values, mask, layout)
    unobserved_slices = find_unobserved_slices(observed)
    sample_indices = np.delete(np.arange(layout.shape[mode]), unobserved_slices.get(mode, []))
    if len(sample_indices) < MIN_SPLIT_SAMPLE_COUNT:
        raise InputError(
            f"Split-half validation needs at least {MIN_SPLIT_SAMPLE_COUNT} observed samples, but "
            f"{layout.format_mode_name(mode)} has {len(sample_indices)}."
        )

    data = validate_data(tensor_input, mask, entry_weights)
    rank = checks.validate_integer("rank", rank)
    regularizers = parse_regularizers(constraints, layout)
    validate_constraints(regularizers, replace(data, layout=layout), rank, "auto")
    weights = None if entry_weights is None else validate_entry_weights(entry_weights, layout)
    sample_groups = validate_groups(groups, data.layout, mode)
    if sample_groups is None:
        with thread_budget.acquire_threads():
            sample_groups = _detect_groups_at_rank(data.problem, rank, mode)
    if sample_groups.group_count < MIN_SPLIT_SAMPLE_COUNT:
        raise InputError(
            f"Split-half validation needs at least {MIN_SPLIT_SAMPLE_COUNT} groups, but "
            f"{layout.format_mode_name(mode)} has {sample_groups.format_size()}."
        )
    halves = [
        sample_indices[half]
        for _ in range(n_splits)
        for half in sample_groups.draw_halves(generator)
    ]
    half_rngs = generator.spawn(len(halves))

    def fit_half(half_index: int) -> CPFit:
        """Fit the samples `halves[half_index]`, with their labels, weights and constraints."""
        half = halves[half_index]
        coords = {**layout.coords, layout.dims[mode]: layout.get_coordinates(mode)[half]}
        half_regularizers = dict(regularizers)
        if mode in regularizers:
            half_regularizers[mode] = tuple(
                constraint.on_slices(half) for constraint in regularizers[mode]
            )
        half_weights = weights
        if weights is not None and weights.shape[mode] > 1:
            half_weights = weights.take(half, mode)
        return without_fit_warnings(cp)(
            LabelledTensor(np.take(np.asarray(values), half, mode), layout.dims, coords),
            rank,
            constraints=half_regularizers,
            mask=observed.take(half, mode),
            entry_weights=half_weights,
            rng=half_rngs[half_index],
            **options,
        )

    with thread_budget.acquire_threads():
        fits = list(map_parallel_batched(fit_half, len(halves)))
    splits = [
        _compare_half_fits(mode, (halves[i], halves[i + 1]), (fits[i], fits[i + 1]))
        for i in range(0, len(halves), 2)
    ]
    worst_split = min(splits, key=lambda split: (split.is_validated, split.match_score))
    return replace(
        worst_split,
        match_scores=tuple(split.match_score for split in splits),
        groups=sample_groups.expand_indices(data.layout, mode),
    )


def _detect_groups_at_rank(problem: DataProblem, rank: int, mode: int) -> SampleGroups:
    """Return the groups of near copies among the residuals of a rough least-squares fit."""
    options = FitOptions(RANK_SCREENING_CRITERIA, np.random.default_rng(0), n_init=1)
    _, result = ResolvedSpecification().fit(problem, rank, options)
    return detect_groups(problem, result.model, mode)


def _compare_half_fits(
    mode: int, halves: tuple[Array, Array], fits: tuple[CPFit, CPFit]
) -> SplitHalf:
    """Score the match of two fits' factors, except in `mode`, on the slices that both observed."""
    other_modes = set(range(len(fits[0].shape))) - {mode}
    if other_modes <= fits[0].specification.fixed_modes:
        raise InputError(
            f"constraints makes every mode other than mode {mode} Fixed, so the halves have "
            "nothing to disagree on. At least one of those modes must be fitted."
        )

    def build_loadings_model(fit: CPFit) -> CPModel:
        """Return `fit` without its scores and the slices that either half did not observe."""
        factors = []
        for n, factor in enumerate(fit.factors):
            unobserved_indices = [i for half_fit in fits for i in half_fit.unobserved.get(n, ())]
            factors.append(np.delete(factor, unobserved_indices, axis=0))
        factors[mode] = np.ones((1, fit.rank), fit.model.dtype)
        # Zero weights leave each component's sign or phase free in the comparison.
        return CPModel(np.zeros(fit.rank), factors)

    models = [build_loadings_model(fit) for fit in fits]
    match_score = factor_match_score(*models, consider_weights=False)
    return SplitHalf(mode, halves, fits, performance_index(*models), match_score, (match_score,))
