"""Approximate fits of ranks 1, 2, …, and their diagnostics, for rank selection."""

from dataclasses import dataclass, field
from functools import cached_property
from math import nan
from typing import Any, cast

import numpy as np

from polyad.bounds.spectra import CPSpectra
from polyad.fitting.cp.plan import FitOptions
from polyad.fitting.cp.swaps import compute_min_removal_cost, drop_weakest_components
from polyad.fitting.multistart import TIE_RTOL
from polyad.fitting.residual import find_residual_terms
from polyad.problems.base import DataProblem
from polyad.problems.parafac2 import Parafac2Problem
from polyad.problems.surrogate import Surrogate
from polyad.solvers.cp import Terms
from polyad.solvers.degeneracy import DEGENERACY_THRESHOLD
from polyad.solvers.loop import SolverRun
from polyad.solvers.stopping import RANK_SCREENING_CRITERIA, VALIDATION_CRITERIA
from polyad.validation.consistency import compute_core_consistencies
from polyad.validation.group_detection import detect_groups, detect_parafac2_groups
from polyad.validation.groups import SampleGroups
from polyad.validation.rank.artifacts import (
    has_localized_component,
    has_shifted_component,
    has_similar_components,
)
from polyad.validation.rank.choice import RankSearchContext
from polyad.validation.replication import get_split_error, refit_halves

MIN_RELATIVE_WEIGHT = 1e-12
"""The fraction of the largest weight up to which a component is empty."""

COMPRESSION_OVERSAMPLING = 3
"""The basis vectors per mode beyond the maximum rank, so that the core keeps what fits need."""

RESIDUAL_TERM_COUNT = 4
"""The number of rank-one terms of a residual to compute. Only the strongest is used."""

INITIAL_HALF_COUNT = 4
"""The number of halves in the first test of replication. Most ranks need no more."""

MAX_HALF_COUNT = 16
"""The number of halves from which an inconclusive test is decided by their median."""


@dataclass
class CandidateFit:
    """A nearly converged model of one rank, with its diagnostics.

    Attributes:
        terms: The model, in the coordinates of the uncompressed problem.
        squared_error: Its squared error, or its deviance for another loss.
        is_degenerate: Whether components diverge.
        has_shifted_component: Whether one component only shifts the peaks of another.
        has_similar_components: Whether two components have nearly the same loadings.
        has_localized_component: Whether a component is concentrated in one entry.
        agreement: The highest mean congruence with the model of another start, if there is one.
        start_errors: The squared error of each start, with the best first.
        core_consistency: The minimum over the weighted mode, or NaN if it does not apply.
        next_rank_start: The model on the sweep's surrogate, with the strongest rank-one term of its
            residual added. None unless the fit is least-squares CP with column-wise constraints.
        residual_term_decrease: The decrease in squared error from that term. A correct fit of the
            next rank attains at least this.
        half_congruences: The lowest congruence of each half of the samples fitted so far.
    """

    terms: Terms
    squared_error: float
    is_degenerate: bool
    has_shifted_component: bool
    has_similar_components: bool
    has_localized_component: bool
    agreement: float | None
    start_errors: list[float]
    core_consistency: float = nan
    next_rank_start: Terms | None = None
    residual_term_decrease: float = 0.0
    half_congruences: list[float] = field(default_factory=list)

    @property
    def is_nondegenerate(self) -> bool:
        """Whether no component is empty, diverging or localized."""
        magnitudes = abs(self.terms.weights)
        has_full_rank = bool(magnitudes.min() > MIN_RELATIVE_WEIGHT * magnitudes.max())
        return has_full_rank and not (self.is_degenerate or self.has_localized_component)


class RankSweep:
    """The approximate fits of ranks 1, 2, …, added one at a time by `fit_next_rank`.

    Unconstrained fits of complete data all run on one compressed core. Their halves share another,
    in which the sample mode is not compressed.

    Attributes:
        search: The data and options of the rank selection.
        max_rank: The highest rank that the compressed core is large enough for.
        fits: The fit of each rank so far.
        problem: The uncompressed problem.
        loss: The loss of the fits.
        null_deviance: The squared error, or deviance, of the model with no components.
        exact_fit_threshold: The squared error up to which an approximate fit counts as exact.
    """

    def __init__(self, search: RankSearchContext, max_rank: int) -> None:
        """Compute the null deviance and, where they apply, spectra and a compressed core."""
        data = search.data
        self.search = search
        self.max_rank = max_rank
        self.fits: dict[int, CandidateFit] = {}
        self.problem = data.to_coordinate_format_if_faster().problem
        self.loss = search.get_specification(1).loss
        self.null_deviance = self.loss.compute_null_deviance(self.problem)
        self.exact_fit_threshold = max(
            100 * data.exact_fit_threshold, 1e-20 * self.problem.squared_norm
        )

        self._surrogate: Surrogate[DataProblem] = Surrogate(self.problem)
        self._halves_surrogate: Surrogate[DataProblem] | None = self._surrogate
        if search.is_unconstrained and self.spectra is not None:
            basis_size = max_rank + COMPRESSION_OVERSAMPLING
            bases = {
                mode: subspace.get_basis(min(basis_size, len(subspace.eigenvalues)))
                for mode, subspace in self.spectra.mode_subspaces.items()
            }
            self._surrogate = self.problem.project_on_bases(bases, ())
            self._halves_surrogate = None  # It is computed on first use.

    @cached_property
    def spectra(self) -> CPSpectra | None:
        """The spectra for error bounds, or None if the data or the loss has none."""
        data = self.search.data
        has_spectra = data.is_complete and self.search.has_bounds
        return CPSpectra(data.tensor, self.max_rank) if has_spectra else None

    @property
    def is_compressed(self) -> bool:
        """Whether the fits run on a compressed core, which makes them cheap."""
        return bool(self._surrogate.bases)

    @property
    def last_rank(self) -> int:
        """The highest rank fitted so far."""
        return len(self.fits)

    @property
    def has_reached_noise(self) -> bool:
        """Whether the last rank fits exactly, or gains no more than noise could."""
        return self.compute_gain(self.last_rank) <= 1 or self.is_exact_fit(self.last_rank)

    def is_exact_fit(self, rank: int) -> bool:
        """Return True if the squared error of `rank` is at most `exact_fit_threshold`."""
        return self.fits[rank].squared_error <= self.exact_fit_threshold

    def fit_next_rank(self) -> None:
        """Add the fit of rank `last_rank + 1` to `fits`.

        Comparing adjacent ranks reveals local minima. The new rank is refitted if it is worse than
        the previous model plus one residual term. The previous rank is refitted if it is worse than
        the new model without its weakest component.
        """
        rank = self.last_rank + 1
        self.search.report_progress(f"rank {rank}")
        runs = self._run_starts(rank)
        previous = self.fits.get(rank - 1)
        if previous is None or previous.next_rank_start is None:
            self.fits[rank] = self._build_candidate(runs)
            return

        if runs[0].squared_error > previous.squared_error - previous.residual_term_decrease:
            runs += self._run_starts(rank, init=previous.next_rank_start)
            runs.sort(key=lambda run: run.squared_error)
        self.fits[rank] = self._build_candidate(runs)

        problem = self._surrogate.problem
        best_terms = runs[0].model
        decrease = previous.squared_error - runs[0].squared_error
        removal_cost = compute_min_removal_cost(problem, best_terms)
        if removal_cost < decrease - TIE_RTOL * previous.squared_error:
            reduced_terms = drop_weakest_components(problem, best_terms, 1)
            reduced_runs = self._run_starts(rank - 1, init=reduced_terms)
            if reduced_runs[0].squared_error < previous.squared_error:
                self.fits[rank - 1] = self._build_candidate(reduced_runs)

    def compute_decrease(self, rank: int) -> float:
        """Return the decrease in squared error from `rank - 1` to `rank`."""
        squared_error = self.fits[rank].squared_error
        previous = self.fits.get(rank - 1)
        if previous is None:
            return self.null_deviance - squared_error
        return max(previous.squared_error - squared_error, previous.residual_term_decrease)

    def compute_gain(self, rank: int) -> float:
        """Return the error decrease from `rank - 1` to `rank`, over the most that noise gives."""
        squared_error = self.fits[rank].squared_error
        return self._convert_to_gain(self.compute_decrease(rank), rank, squared_error)

    def compute_gain_ratio(self, rank: int) -> float:
        """Return the gain of `rank` over that of the following ranks, or 0 if none was fitted.

        The denominator is the next rank's gain, or the mean of the next two if that is larger.
        """
        later_gains = [self.compute_gain(r) for r in (rank + 1, rank + 2) if r in self.fits]
        if not later_gains:
            return 0.0
        later_gain = max(later_gains[0], sum(later_gains) / 2)
        return self.compute_gain(rank) / (later_gain or 1e-300)

    def estimate_weakest_gain(self, rank: int) -> float:
        """Estimate the gain of a rank far above `last_rank`, without fitting those in between.

        The decrease is the cost of removing the weakest component from a fit with one start.
        """
        run = self._run_starts(rank, n_init=1)[0]
        removal_cost = compute_min_removal_cost(self._surrogate.problem, run.model)
        return self._convert_to_gain(removal_cost, rank, run.squared_error)

    def fit_single_start(self, rank: int) -> tuple[Terms, float]:
        """Return a rough model of `problem` of this rank and its squared error, from one start."""
        run = self._run_starts(rank, n_init=1)[0]
        return run.model.expand_from_surrogate(self._surrogate), run.squared_error

    def _convert_to_gain(self, decrease: float, rank: int, squared_error: float) -> float:
        """Divide `decrease` by the largest decrease that one component attains on white noise.

        The noise variance is estimated from `squared_error`, the error of a model of `rank`.
        """
        noise_decrease = self.loss.estimate_noise_decrease(self.problem, rank, squared_error)
        return max(decrease, 0) / (max(noise_decrease, self.exact_fit_threshold) or 1)

    def get_evidence_fields(self, rank: int) -> dict[str, Any]:
        """Return the keyword arguments of `RankEvidence` for `rank`, except bounds and copies."""
        fit = self.fits[rank]
        fields: dict[str, Any] = {
            "gain": self.compute_gain(rank),
            "degenerate": fit.is_degenerate,
            "agreement": fit.agreement,
            "half_congruences": tuple(fit.half_congruences),
        }
        if self.search.is_least_squares:
            relative_errors = tuple(self.search.data.to_relative_error(fit.start_errors).tolist())
            fields["relative_error"] = relative_errors[0]
            fields["start_errors"] = relative_errors
        else:
            fields["deviance"] = float(self.loss.unscale_deviance(fit.squared_error))
        if self.search.supports_core_consistency:
            fields["core_consistency"] = fit.core_consistency
        return fields

    @cached_property
    def groups(self) -> SampleGroups:
        """The given groups, or else those detected at the highest rank fitted before first use.

        Samples that share a component which a low rank omits would resemble replicates.
        """
        search = self.search
        if search.groups is not None:
            return search.groups
        terms = self.fits[self.last_rank].terms
        if search.get_specification(1).is_trilinear:
            return detect_groups(self.problem, terms, search.mode)
        return detect_parafac2_groups(cast("Parafac2Problem", self.problem), terms)

    def get_split_error(self, rank: int) -> str:
        """Return why halves of the samples cannot test `rank`, or "" if they can."""
        resolved_specification = self.search.get_specification(rank)
        return get_split_error(
            self.problem, resolved_specification, self.search.mode, rank, groups=self.groups
        )

    def compute_half_congruences(self, rank: int, min_half_count: int) -> list[float]:
        """Return the lowest congruence of each of at least `min_half_count` halves with a fit.

        Halves are fitted only as needed, and are cached in the fit of `rank`. `min_half_count` must
        be even. The list is empty if the samples cannot be split.
        """
        fit = self.fits[rank]
        missing_half_count = min_half_count - len(fit.half_congruences)
        if missing_half_count <= 0 or self.get_split_error(rank):
            return fit.half_congruences

        search = self.search
        search.report_progress(f"halves at rank {rank}")
        if self._halves_surrogate is None:
            bases = {n: basis for n, basis in self._surrogate.bases.items() if n != search.mode}
            self._halves_surrogate = self.problem.project_on_bases(bases, ())
        half_fits = refit_halves(
            self._halves_surrogate.problem,
            search.get_specification(rank),
            fit.terms.project_to_surrogate(self._halves_surrogate),
            mode=search.mode,
            n_splits=missing_half_count // 2,
            exact_fit_threshold=search.data.exact_fit_threshold,
            rng=search.rng,
            groups=self.groups,
        )
        fit.half_congruences += [float(half.congruences.min()) for half in half_fits]
        return fit.half_congruences

    def sample_half_congruences(self, rank: int, threshold: float) -> list[float]:
        """Return the congruences of enough halves to tell if their median reaches `threshold`.

        The number of halves doubles while they are divided, up to `MAX_HALF_COUNT`.
        """
        half_count = INITIAL_HALF_COUNT
        while True:
            congruences = self.compute_half_congruences(rank, half_count)
            margin = sum(1 if congruence >= threshold else -1 for congruence in congruences)
            # A sign test: stop once the margin exceeds its standard deviation under even odds.
            if margin**2 > len(congruences) or half_count >= MAX_HALF_COUNT:
                return congruences
            half_count *= 2

    def _run_starts(
        self, rank: int, init: str | Terms = "auto", n_init: int | None = None
    ) -> list[SolverRun[Terms]]:
        """Fit `rank` to the surrogate at a loose tolerance, and return the runs, best first."""
        criteria = RANK_SCREENING_CRITERIA if self.is_compressed or n_init else VALIDATION_CRITERIA
        criteria = criteria.with_exact_fit_threshold(self.search.data.exact_fit_threshold)
        options = FitOptions(criteria, self.search.rng, init=init, n_init=n_init)
        resolved_specification = self.search.get_specification(rank)
        multistart_result, _ = resolved_specification.fit(self._surrogate.problem, rank, options)
        return [multistart_result.best_run, *multistart_result.other_runs]

    def _build_candidate(self, runs: list[SolverRun[Terms]]) -> CandidateFit:
        """Compute the diagnostics of the best run, `runs[0]`, and its agreement with the others."""
        search = self.search
        problem = self._surrogate.problem
        terms = runs[0].model
        expanded_terms = terms.expand_from_surrogate(self._surrogate)
        # The components of a matrix can be rotated, so starts cannot be expected to agree on them.
        other_runs = [] if problem.tensor.is_matrix else runs[1:]
        fit = CandidateFit(
            terms=expanded_terms,
            squared_error=runs[0].squared_error,
            is_degenerate=terms.compute_divergence(problem) > DEGENERACY_THRESHOLD,
            has_shifted_component=has_shifted_component(expanded_terms, search.mode),
            has_similar_components=has_similar_components(expanded_terms, search.mode),
            has_localized_component=has_localized_component(
                problem.get_identifiable_factors(expanded_terms.factors_t)
            ),
            agreement=max(
                (_compute_agreement(problem, terms, run.model) for run in other_runs), default=None
            ),
            start_errors=[run.squared_error for run in runs],
        )
        if not search.supports_core_consistency:
            return fit

        # With missing values the core is solved iteratively, and that of a degenerate model does
        # not affect the decision.
        max_steps = 10 if fit.is_degenerate else 40
        # The mode that carries the weights is arbitrary, so the decision must not depend on it.
        fit.core_consistency = min(compute_core_consistencies(problem, terms, max_steps))

        constraints = search.get_specification(1).constraints
        if all(constraint.get_column_constraint() for constraint in constraints.values()):
            residual = problem.compute_residual(terms.to_weighted_factors())
            residual_terms, decreases = find_residual_terms(
                problem, residual, RESIDUAL_TERM_COUNT, constraints, search.rng
            )
            strongest_term = residual_terms.select_components(np.arange(1))
            fit.next_rank_start = terms.concatenate_components(strongest_term)
            fit.residual_term_decrease = float(decreases[0])
        return fit


def _compute_agreement(problem: DataProblem, terms: Terms, other_terms: Terms) -> float:
    """Return the mean, over the components of `terms`, of the best congruence in `other_terms`."""
    first, second = (
        Terms(model.weights, list(problem.get_identifiable_factors(model.factors_t)))
        for model in (terms, other_terms)
    )
    congruences = first.compute_congruences(second)
    return min(float(congruences.max(axis=1).mean()), 1.0)
