"""Replication: test whether independent fits to halves of the samples reproduce a CP model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from polyad import checks
from polyad.accuracy.index import performance_index
from polyad.algebra import Array
from polyad.errors import InputError
from polyad.fitting.cp.plan import FitOptions
from polyad.fitting.cp_fit.resolved_specification import ResolvedSpecification
from polyad.models.cp import as_cp_model
from polyad.models.layout import Layout
from polyad.problems.base import DataProblem
from polyad.problems.input_validation import validate_data_for_model
from polyad.solvers.cp import Terms
from polyad.solvers.stopping import VALIDATION_CRITERIA
from polyad.summary import Summary, SummaryMixin, format_components, format_numbers
from polyad.threads import map_parallel_batched, thread_budget
from polyad.validation.group_detection import detect_groups
from polyad.validation.groups import SampleGroups, format_group_fields, validate_groups
from polyad.validation.halves import MIN_MATCH_CONGRUENCE

EMPTY_COMPONENT_FRACTION = 1e-28
"""The squared weight, as a fraction of ‖X‖², up to which a component is only rounding error."""


class AlignedFit(NamedTuple):
    """A fit to a subset of the samples, in the component order and signs of a reference model.

    Attributes:
        factors_t: The transposed factors, of shapes (R, Iₙ), with NaN for slices that the subset
            did not observe. Each row has the norm of the reference's on the observed slices.
        congruences: Shape (R,): each component's |cosine| with the reference's, in the mode where
            it is lowest, without the sample mode. It is 0 for an empty component.
    """

    factors_t: list[Array]
    congruences: Array


@dataclass(frozen=True, eq=False, repr=False)
class Replication(SummaryMixin):
    """How closely fits to halves of the samples reproduce a model's loadings.

    Attributes:
        layout: The labels of the data.
        mode: The mode that was split.
        loadings: For each other mode, an (H, Iₙ, R) array of the H halves' unit loadings, in the
            model's order and with its signs. They are NaN where a half observed nothing.
        half_congruences: (H, R): each half's |cosine| with each component, in its worst mode.
        groups: As in `Bootstrap`.
    """

    layout: Layout
    mode: int
    loadings: dict[int, Array]
    half_congruences: Array
    groups: Array | None = None

    @property
    def congruences(self) -> Array:
        """The median of `half_congruences` over the halves, for each component."""
        return np.asarray(np.median(self.half_congruences, axis=0))

    @property
    def replicated(self) -> Array:
        """Whether each component's congruence is at least 0.95."""
        return self.congruences >= MIN_MATCH_CONGRUENCE

    def verdict(self) -> str:
        """Return text that says whether all components are replicated, and lists any others."""
        unreplicated = np.flatnonzero(~self.replicated)
        requirement = f"a median congruence of {MIN_MATCH_CONGRUENCE} or more"
        if not unreplicated.size:
            return f"Every component comes back from halves of the samples, with {requirement}."
        return (
            f"Halves of the samples do not find {format_components(unreplicated)} with "
            f"{requirement}. The rank may be too high, the noise too strong, or a component "
            "present in only a few samples."
        )

    def build_summary(self) -> Summary:
        """Return the summary: the components' congruences in half-samples, and a verdict."""
        mode_name = self.layout.format_mode_name(self.mode)
        title = f"Replication in {len(self.half_congruences)} halves of {mode_name}"
        fields = {"congruences": format_numbers(self.congruences)}
        return Summary(title, fields | format_group_fields(self.groups), [self.verdict()])


def replicate(
    fit: Any,
    X: Any,
    *,
    mode: int | str | None = None,
    groups: Any = None,
    n_splits: int = 4,
    mask: Any = None,
    entry_weights: Any = None,
    rng: checks.Seed = 0,
) -> Replication:
    """Fit halves of the samples with a fit's options, and compare their loadings with the fit's.

    Each half is initialized independently, since a refit started from `fit` would stay near it.

    Args:
        fit: A CP fit, whose constraints, loss and ridge apply to the halves too, or a model.
        X: The data that it was fitted to.
        mode: The number or name of the sample mode. By default it is "sample", or else mode 0.
        groups: As in `bootstrap`. A group is never split between the halves.
        n_splits: The number of random splits into two halves, drawn as in `split_half`.
        mask: True where X was observed.
        entry_weights: As in `cp`. Required if the fit was made with them.
        rng: A seed or a NumPy generator.

    Raises:
        InputError: If there are too few groups to halve, or halves cannot test the model.

    Example:
        >>> import polyad
        >>> truth = polyad.random_model((30, 15, 10), 2, rng=0)
        >>> X = polyad.add_noise(truth.to_tensor(), snr=20, rng=1)
        >>> replicate(polyad.cp(X, 3), X).replicated.tolist()
        [True, True, False]
    """
    model = as_cp_model("fit", fit)
    generator = checks.validate_rng(rng)
    n_splits = checks.validate_integer("n_splits", n_splits)
    with thread_budget.acquire_threads():
        data = validate_data_for_model(fit, model.shape, X, mask, entry_weights)
        data = data.to_coordinate_format_if_faster()
        layout = data.layout
        mode = layout.resolve_sample_mode(mode)
        resolved_specification = ResolvedSpecification.from_fit(fit, data)
        terms = Terms.from_cp_model(data, model)
        sample_groups = validate_groups(groups, layout, mode) or detect_groups(
            data.problem, terms, mode
        )
        if split_error := get_split_error(
            data.problem, resolved_specification, mode, model.rank, groups=sample_groups
        ):
            raise InputError(
                f"The fit cannot be replicated along {layout.format_mode_name(mode)}: "
                f"{split_error}."
            )
        half_fits = refit_halves(
            data.problem,
            resolved_specification,
            terms,
            mode=mode,
            n_splits=n_splits,
            exact_fit_threshold=data.exact_fit_threshold,
            rng=generator,
            groups=sample_groups,
        )
    loadings = {
        n: np.array(
            [layout.insert_unobserved(n, half.factors_t[n].T, np.nan) for half in half_fits]
        )
        for n in range(len(layout.shape))
        if n != mode
    }
    congruences = np.array([half.congruences for half in half_fits])
    return Replication(
        layout, mode, loadings, congruences, sample_groups.expand_indices(layout, mode)
    )


def get_split_error(
    problem: DataProblem,
    resolved_specification: ResolvedSpecification,
    mode: int,
    rank: int,
    *,
    groups: SampleGroups | None = None,
) -> str:
    """Return why fits to halves of `mode` cannot test a model of this rank, or "" if they can."""
    if sampling_error := resolved_specification.get_sampling_error(mode):
        return sampling_error

    constraints = resolved_specification.constraints
    groups = groups or SampleGroups(np.arange(problem.shape[mode]))
    min_half_size = resolved_specification.min_sample_count
    if mode in constraints and constraints[mode].enforces_orthogonality:
        min_half_size = max(min_half_size, rank)
    if groups.group_count < 2 * min_half_size:
        return f"{groups.format_size()} are too few to halve"

    if problem.tensor.is_matrix and not constraints:
        return "the components of a matrix can be rotated"
    fixed_modes = {n for n, constraint in constraints.items() if constraint.is_fully_fixed}
    if set(range(problem.ndim)) - {mode} <= fixed_modes:
        return "every other mode is Fixed"
    return ""


def refit_halves(
    problem: DataProblem,
    resolved_specification: ResolvedSpecification,
    terms: Terms,
    *,
    mode: int,
    n_splits: int,
    exact_fit_threshold: float,
    rng: np.random.Generator,
    groups: SampleGroups | None = None,
) -> list[AlignedFit]:
    """Fit random halves of the samples from new starts, in parallel, and align each to `terms`.

    Args:
        problem: The data of all samples.
        resolved_specification: The constraints, loss, ridge and whitening of the fits.
        terms: The reference model of `problem`, which also gives the rank.
        mode: The sample mode.
        n_splits: The number of random splits.
        exact_fit_threshold: The squared error that counts as zero for all samples together.
        rng: The source of the splits and of the starts.
        groups: The groups to keep together. By default each sample is its own.

    Returns:
        2 · `n_splits` fits, with unwhitened factors.
    """
    groups = groups or SampleGroups(np.arange(problem.shape[mode]))
    rank = len(terms.weights)
    halves = [half for _ in range(n_splits) for half in groups.draw_halves(rng)]
    half_rngs = rng.spawn(len(halves))
    criteria = VALIDATION_CRITERIA.with_exact_fit_threshold(exact_fit_threshold / 2)
    unwhiten = resolved_specification.whitening.unwhiten_factors

    def refit_half(half_index: int) -> AlignedFit:
        """Fit the samples `halves[half_index]`, and align the model to `terms`."""
        half = halves[half_index]
        half_problem = problem.select_slices(mode, half)
        half_specification = resolved_specification.select_slices(mode, half)
        options = FitOptions(criteria, half_rngs[half_index])
        _, result = half_specification.fit(half_problem, rank, options)
        return align_to_reference(
            terms.transform_factors(unwhiten),
            result.model.transform_factors(unwhiten),
            mode,
            half_problem,
        )

    return list(map_parallel_batched(refit_half, len(halves)))


def align_to_reference(
    reference: Terms, refit: Terms, mode: int, subset_problem: DataProblem
) -> AlignedFit:
    """Match the order and signs of `refit` to `reference`, by the exact performance index.

    Only the slices that `subset_problem` observes are compared, and the sample mode is not.

    Args:
        reference: The model of all samples.
        refit: A model of the same rank, fitted to `subset_problem`.
        mode: The sample mode.
        subset_problem: A half or a bootstrap resample of the samples.
    """
    reference_factors_t = subset_problem.get_identifiable_factors(reference.factors_t)
    refit_factors_t = subset_problem.get_identifiable_factors(refit.factors_t)
    other_modes = [n for n in range(subset_problem.ndim) if n != mode]
    is_observed: list[Any] = [np.True_] * subset_problem.ndim  # Broadcasts over each mode's slices.
    if subset_problem.missing_fraction:
        for n in other_modes:
            is_observed[n] = subset_problem.count_observed_per_slice(n) > 0

    def build_observed_model(factors_t: Sequence[Array]) -> tuple[None, list[Array]]:
        """Return a `(weights, factors)` pair with unit columns that are zero where unobserved."""
        masked_factors_t = [
            factor_t if n == mode else factor_t * is_observed[n]
            for n, factor_t in enumerate(factors_t)
        ]
        return None, [factor_t.T for factor_t in Terms.of(masked_factors_t).factors_t]

    index = performance_index(
        build_observed_model(reference_factors_t),
        build_observed_model(refit_factors_t),
        skip_mode=mode,
    )
    aligned_factors_t = [
        np.where(is_observed[n], factor.T, np.nan) for n, factor in enumerate(index.aligned.factors)
    ]
    for n in other_modes:  # On a subset of the slices, the reference's rows have norms below 1.
        norms = np.linalg.norm(reference_factors_t[n] * is_observed[n], axis=1, keepdims=True)
        aligned_factors_t[n] = aligned_factors_t[n] * norms

    squared_weights = abs(refit.weights[index.permutation]) ** 2
    is_nonempty = squared_weights > EMPTY_COMPONENT_FRACTION * subset_problem.squared_norm
    congruences = (1 - index.errors.max(axis=0) / 2) * is_nonempty
    return AlignedFit(aligned_factors_t, congruences)
