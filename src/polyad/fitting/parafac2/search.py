"""The starts of a PARAFAC2 fit. Most of its local minima have scores of the wrong sign."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from polyad.algebra import Array, compute_gram, normalize_rows
from polyad.fitting.cp.plan import FitOptions, fit_cp
from polyad.fitting.cp.search import CPRuns
from polyad.models.common import compute_phases
from polyad.problems.complete import CompleteProblem
from polyad.problems.parafac2 import LOADINGS_MODE, SCORES_MODE, Parafac2Problem
from polyad.solvers.als import run_als_sweep
from polyad.solvers.constraints.base import Constraints
from polyad.solvers.constraints.hals import HALSConstraint
from polyad.solvers.cp import Terms
from polyad.solvers.loop import SolverRun, Status
from polyad.solvers.parafac2 import apply_imputed_values, run_parafac2_als
from polyad.solvers.stopping import StoppingCriteria
from polyad.tensors.dense.tensor import DenseTensor


class Parafac2Search:
    """The starts of one PARAFAC2 fit, which share the SVD of the vertically stacked slices.

    Every start's transposed loadings are `mixing` · Vᵀ, for an (R, R) matrix `mixing` and the R
    leading right singular vectors V.

    Args:
        problem: The K slices.
        rank: The number of components R.
        constraints: The constraints on the scores and the loadings.
        criteria: The fit's stopping criteria, from which the looser ones of a start are derived.
        rng: The generator of the random starts.
    """

    def __init__(
        self,
        problem: Parafac2Problem,
        rank: int,
        constraints: Constraints,
        criteria: StoppingCriteria,
        rng: np.random.Generator,
    ) -> None:
        """Store the options, and compute the truncated SVD of the stacked slices."""
        self._problem = problem
        self._rank = rank
        self._constraints = constraints
        self._rng = rng
        self._criteria = criteria.to_parafac2_search_criteria(problem.squared_norm)
        basis_size = min(2 * rank + 2, *problem.tensor.values.shape)
        subspace = DenseTensor(problem.tensor.values).compute_leading_subspace(1, basis_size)
        self._basis = subspace.get_basis(basis_size)
        self._truncated_svd_error = subspace.compute_tail_sum(rank)
        self._singular_values = np.sqrt(  # The floor keeps them positive, for whitening.
            np.maximum(subspace.eigenvalues[:rank], self._criteria.exact_fit_threshold)
        )

    @cached_property
    def surrogate(self) -> Parafac2Problem:
        """The problem that the starts run on: slices compressed to 2R + 2 rows, if possible."""
        return self._problem.compress_slices(self._basis)

    def solve_rank_one(self) -> CPRuns:
        """Yield the optimal model of rank 1, whose loadings are the leading singular vector."""
        start = self._build_start(np.eye(1))
        factors_t = run_als_sweep(self._problem, start.to_weighted_factors())[0]
        history = [self._problem.compute_loss(factors_t)]
        yield SolverRun(Terms.of(factors_t), Status.CONVERGED, history, is_conclusive=True)

    def run_joint_diagonalization_start(self) -> CPRuns:
        """Run from loadings that jointly diagonalise the whitened cross-products XₖᵀXₖ.

        They come from the eigenvectors of the first principal component of those matrices, each
        scaled to unit norm. That is exact if the profiles are orthogonal.
        """
        tensor = self.surrogate.tensor
        rank = self._rank
        whitened_t = (self._basis[:, :rank] / self._singular_values).T @ tensor.values.T
        slices_t = np.split(whitened_t, tensor.row_offsets[1:-1], axis=1)
        grams = normalize_rows(np.array([compute_gram(slice_t).ravel() for slice_t in slices_t]))[0]
        principal_component = np.linalg.svd(grams - grams.mean(axis=0), full_matrices=False).Vh[0]
        eigenvectors = np.linalg.eigh(principal_component.reshape(rank, rank)).eigenvectors
        return self._run_from_nonnegative_scores(eigenvectors.T * self._singular_values)

    def run_random_start(self) -> CPRuns:
        """Run from random loadings and non-negative scores."""
        return self._run_from_nonnegative_scores(self._draw_mixing_matrix())

    def run_random_sign_start(self) -> CPRuns:
        """Run from random loadings and Gaussian scores, for data whose scores differ in sign."""
        scores_t = self._rng.standard_normal((self._rank, self._problem.shape[SCORES_MODE]))
        return self._run_from_start(self._build_start(self._draw_mixing_matrix(), scores_t))

    def run_aligned_cp_start(self) -> CPRuns:
        """Run from a CP fit of the slices, each shifted circularly to put its centroid at row 0.

        For data that consists of peaks, this finds the signs of the scores.
        """
        tensor = self._problem.tensor
        rank = self._rank
        aligned = np.zeros((*tensor.shape[:2], rank))
        projected_slices = np.split(tensor.values @ self._basis[:, :rank], tensor.row_offsets[1:-1])
        for aligned_slice, projected_slice in zip(aligned, projected_slices, strict=True):
            row_indices = np.arange(len(projected_slice))
            # The tiny term gives a slice of zeros a centroid.
            row_weights = np.vecdot(projected_slice, projected_slice) ** 2 + 1e-290
            centroid = round(np.average(row_indices, weights=row_weights))
            aligned_slice[row_indices - centroid] = projected_slice
        options = FitOptions(self._criteria.to_initialization_criteria(), self._rng, n_init=1)
        cp_run = fit_cp(CompleteProblem(DenseTensor(aligned)), rank, {}, options).best_run
        scores_t, _, mixing = cp_run.model.factors_t
        return self._run_from_start(self._build_start(mixing, scores_t))

    def _draw_mixing_matrix(self) -> Array:
        """Return random (R, R) coordinates of the loadings in the data's right singular vectors.

        The entries are Gaussian, and column r is scaled by the square root of singular value r.
        """
        gaussian = self._rng.standard_normal((self._rank, self._rank))
        return np.asarray(gaussian * self._singular_values**0.5)

    def _build_start(self, mixing: Array, scores_t: Array | float = 1.0) -> Terms:
        """Return a model with orthonormal profiles, and equal weights that give it the data's norm.

        Args:
            mixing: The (R, R) coordinates of the transposed loadings in the singular vectors.
            scores_t: The transposed scores, which broadcast to (R, K). Each row is normalised.
        """
        rank = self._rank
        problem = self._problem
        scores_t = np.broadcast_to(scores_t, (rank, problem.shape[SCORES_MODE]))
        loadings_t = mixing @ self._basis[:, :rank].T
        factors_t = Terms.of([scores_t, np.eye(rank), loadings_t]).factors_t
        return Terms(np.full(rank, (problem.squared_norm / rank) ** 0.5), factors_t)

    def _run_from_nonnegative_scores(self, mixing: Array) -> CPRuns:
        """Run from the loadings of `mixing`, after a few iterations under scores ≥ 0 alone."""
        start = run_parafac2_als(
            self.surrogate,
            self._build_start(mixing),
            self._criteria.to_initialization_criteria(),
            {SCORES_MODE: HALSConstraint(0.0)},
        ).model
        return self._run_from_start(start)

    def _run_from_start(self, start: Terms) -> CPRuns:
        """Yield the ALS run on the surrogate from `start`, marked if it is conclusive.

        No sweep changes the sign of a single score. So if the scores are unconstrained, sign flips
        and ALS alternate for as long as they decrease the error.
        """
        problem = self.surrogate
        criteria = self._criteria
        constraints = self._constraints
        if LOADINGS_MODE in constraints:  # Make them mostly positive before they are constrained.
            scores_t, profile_factor_t, loadings_t = start.factors_t
            signs = compute_phases(np.vecdot(abs(loadings_t), loadings_t))[:, None]
            start = replace(
                start, factors_t=[scores_t, signs * profile_factor_t, signs * loadings_t]
            )
        run = run_parafac2_als(problem, start, criteria, constraints)
        while SCORES_MODE not in constraints:
            min_decrease = max(
                criteria.compute_decrease_threshold(run.squared_error), criteria.exact_fit_threshold
            )
            flipped_model, decrease = _flip_score_signs(problem, run.model)
            if not decrease > min_decrease:
                break
            flipped_run = run_parafac2_als(problem, flipped_model, criteria, constraints)
            if flipped_run.squared_error > run.squared_error - min_decrease:
                break
            run = flipped_run
        yield replace(run, is_conclusive=self._is_conclusive(run))

    def _is_conclusive(self, run: SolverRun[Terms]) -> bool:
        """Return True if `run` is exact, or as close to the truncated SVD's error as noise allows.

        Under white noise, the true model's error exceeds that of the rank-R SVD of the stacked
        slices by σ²χ², with one degree of freedom for each cross-product constraint. The test
        allows two standard deviations, and needs complete data and components that do not cancel.
        """
        problem = self._problem
        squared_error = run.squared_error
        if squared_error <= self._criteria.exact_fit_threshold:
            return True
        if problem.missing_fraction or run.model.has_cancellation:
            return False
        dof = problem.count_cross_product_constraints(self._rank)
        noise_variance = squared_error / max(problem.count_residual_dof(self._rank), 1)
        max_noise_excess = noise_variance * (dof + 2 * (2 * dof) ** 0.5)
        tolerance = self._criteria.compute_decrease_threshold(squared_error)
        return bool(squared_error - self._truncated_svd_error <= max_noise_excess + tolerance)


def _flip_score_signs(problem: Parafac2Problem, terms: Terms) -> tuple[Terms, float]:
    """Negate each score whose slice then has a lower error, greedily by component.

    Returns:
        The model with those signs, and the decrease of its squared error.
    """
    problem = apply_imputed_values(problem, terms)
    scores_t, profile_factor_t, loadings_t = terms.factors_t
    other_factors_t = terms.weights[:, None] * profile_factor_t, loadings_t
    initial_reductions = problem.compute_slice_error_reductions([scores_t, *other_factors_t])
    best_reductions = initial_reductions
    for component in range(len(scores_t)):
        signs = np.ones((len(scores_t), 1))
        signs[component] = -1
        flipped_scores_t = signs * scores_t
        reductions = problem.compute_slice_error_reductions([flipped_scores_t, *other_factors_t])
        scores_t = np.where(reductions > best_reductions, flipped_scores_t, scores_t)
        best_reductions = np.maximum(reductions, best_reductions)
    flipped_terms = replace(terms, factors_t=[scores_t, profile_factor_t, loadings_t])
    return flipped_terms, float((best_reductions - initial_reductions).sum())
