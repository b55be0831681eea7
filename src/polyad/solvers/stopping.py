"""The named stopping criteria of all iterative solves.

A fit has the user's criteria, from `build_user_criteria`, and derives those of its stages by their
methods. A solve whose accuracy the user does not control uses one of the constants.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import inf

from polyad.problems.validated_data import ValidatedData

DEFAULT_TOL = 1e-6  # The relative decrease at which a fit stops, unless the user gives `tol`.
SEARCH_TOL = 1e-4  # That of a multi-start search, which only has to distinguish minima.


@dataclass(frozen=True)
class StoppingCriteria:
    """The thresholds at which `run_solver` stops, and its callback.

    Attributes:
        tol: The predicted relative decrease of the squared error at which to stop. With 0, the
            solver always runs for `max_iter` iterations.
        max_iter: The maximum number of iterations.
        exact_fit_threshold: A squared error of at most this counts as an exact fit.
        max_absolute_decrease: A predicted decrease above this never counts as converged.
        callback: Receives the squared error after each iteration.
    """

    tol: float
    max_iter: int
    exact_fit_threshold: float = 0.0
    max_absolute_decrease: float = inf
    callback: Callable[[float], None] = lambda _: None

    def compute_decrease_threshold(self, squared_error: float) -> float:
        """Return the largest predicted decrease from `squared_error` that counts as converged."""
        return min(self.tol * squared_error, self.max_absolute_decrease)

    @property
    def is_coarse(self) -> bool:
        """True if `tol` is no stricter than that of a multi-start search, `SEARCH_TOL`."""
        return self.tol >= SEARCH_TOL

    def without_callback(self) -> "StoppingCriteria":
        """Return criteria with no callback, for solves whose errors are not those of the fit."""
        return self.with_callback(lambda _: None)

    def with_callback(self, callback: Callable[[float], None]) -> "StoppingCriteria":
        """Return criteria that pass the squared error to `callback` after each iteration."""
        return replace(self, callback=callback)

    def with_max_iter(self, max_iter: int) -> "StoppingCriteria":
        """Return criteria with another limit on the number of iterations."""
        return replace(self, max_iter=max_iter)

    def with_exact_fit_threshold(self, threshold: float) -> "StoppingCriteria":
        """Return criteria that treat a squared error of at most `threshold` as an exact fit."""
        return replace(self, exact_fit_threshold=threshold)

    def with_max_absolute_decrease(self, max_decrease: float) -> "StoppingCriteria":
        """Return criteria that continue while the predicted decrease exceeds `max_decrease`.

        Infinity leaves only the relative test, as needed if the objective is not a squared error.
        """
        return replace(self, max_absolute_decrease=max_decrease)

    def with_min_tol(self, min_tol: float) -> "StoppingCriteria":
        """Return criteria with a relative tolerance of at least `min_tol`, and no absolute test."""
        return replace(self, tol=max(self.tol, min_tol), max_absolute_decrease=inf)

    def to_initialization_criteria(self) -> "StoppingCriteria":
        """Return the criteria that refine an initial guess: a few iterations, with no callback."""
        return StoppingCriteria(max(self.tol, 3e-3), 20, self.exact_fit_threshold)

    def to_search_criteria(self) -> "StoppingCriteria":
        """Return the criteria of a multi-start search, which only has to distinguish minima."""
        return self.with_min_tol(SEARCH_TOL).with_max_iter(min(self.max_iter, 80))

    def to_parafac2_search_criteria(self, squared_norm: float) -> "StoppingCriteria":
        """Return the criteria of PARAFAC2's search, for data with this squared norm.

        The tolerance is ten times below that of CP's search, since ALS converges more slowly.
        """
        return replace(
            self.to_search_criteria(),
            tol=max(self.tol, 1e-5),
            exact_fit_threshold=max(self.exact_fit_threshold, 1e-14 * squared_norm),
        )

    def to_inner_criteria(self) -> "StoppingCriteria":
        """Return the criteria of the solve on a projection within one outer iteration.

        The inner solve tests for convergence even if `tol` is 0.
        """
        return replace(self, tol=self.tol or DEFAULT_TOL, max_iter=100)

    def to_ridge_criteria(self) -> "StoppingCriteria":
        """Return the criteria of a warm-started refit at one trial value of the ridge."""
        return self.with_max_iter(min(self.max_iter, 40))

    def to_resample_criteria(self, n_parameters: int, n_observed: int) -> "StoppingCriteria":
        """Return the criteria of a bootstrap refit that starts from the fit of all data.

        The resample's optimum is only about one noise variance per parameter below its start, so
        `tol` is lowered to a thousandth of that relative decrease, `n_parameters / n_observed`.
        """
        return replace(self, tol=min(1e-3 * n_parameters / n_observed, self.tol))


VALIDATION_CRITERIA = StoppingCriteria(tol=1e-4, max_iter=60)
"""A refit of a half or a fold: loadings converge well within the differences between models."""

RANK_SCREENING_CRITERIA = StoppingCriteria(tol=1e-3, max_iter=30)
"""A preliminary fit at one candidate rank."""

CP_RESAMPLE_CRITERIA = StoppingCriteria(tol=1e-5, max_iter=200)
"""The loosest criteria of a CP bootstrap refit, which `to_resample_criteria` tightens."""

PARAFAC2_RESAMPLE_CRITERIA = StoppingCriteria(tol=1e-6, max_iter=200)
"""The loosest criteria of a PARAFAC2 bootstrap refit, which `to_resample_criteria` tightens."""

POISSON_SCORING_CRITERIA = StoppingCriteria(tol=1e-12, max_iter=500)
"""The scores of new samples under the Poisson loss: a convex problem, solved to high accuracy."""

TUCKER_RIDGE_PATH_CRITERIA = StoppingCriteria(tol=0.01, max_iter=2)
"""One stage of the decreasing ridge that initializes a weighted Tucker fit."""

TUCKER_RANK_GROWTH_CRITERIA = StoppingCriteria(tol=0.1, max_iter=3)
"""One stage of the increasing ranks that initialize a weighted Tucker fit."""

CLUSTERING_CRITERIA = StoppingCriteria(tol=1e-4, max_iter=1000)
"""The alternation of centroids and labels. `tol` applies once the labels no longer change."""

SPLIT_BOUND_CRITERIA = StoppingCriteria(tol=1e-8, max_iter=20)
"""The HOOI fit whose error is the upper limit of the split bound."""

PROOF_CRITERIA = StoppingCriteria(tol=2e-6 / 1000, max_iter=10)
"""The refinement before a proof of optimality. `tol` is 1/1000 of a gap that counts as closed."""

TIGHT_PROOF_CRITERIA = PROOF_CRITERIA.with_max_iter(100)
"""The refinement before a proof of optimality with `tighten=True`."""


def build_user_criteria(
    data: ValidatedData,
    tol: float | None,
    max_iter: int,
    callback: Callable[[float], None] | None = None,
) -> StoppingCriteria:
    """Return the criteria of the final stage of a fit, from the user's options.

    Args:
        data: The data to fit. Its precision sets the squared error that counts as an exact fit.
        tol: The relative decrease of the squared error at which to stop. None means `DEFAULT_TOL`,
            and also requires the decrease to be at most 1e-8·‖X‖².
        max_iter: The maximum number of iterations.
        callback: Receives the squared error after each iteration.
    """
    criteria = StoppingCriteria(
        DEFAULT_TOL if tol is None else tol, max_iter, data.exact_fit_threshold
    )
    if tol is None:
        criteria = criteria.with_max_absolute_decrease(1e-8 * data.problem.squared_norm)
    return criteria if callback is None else criteria.with_callback(callback)


def build_reweighting_criteria(
    noise_squared_norm: float, previous_decrease: float
) -> StoppingCriteria:
    """Return the criteria of one weighted solve in iteratively reweighted least squares.

    Outliers can dominate the loss, so the decrease is also tested on an absolute scale.

    Args:
        noise_squared_norm: The number of observed entries times their robust variance estimate.
        previous_decrease: The decrease of the loss in the previous solve, or infinity.
    """
    max_decrease = min(1e-3 * noise_squared_norm, 0.01 * previous_decrease)
    return StoppingCriteria(tol=1e-3, max_iter=8, max_absolute_decrease=max_decrease)
