"""The choice of the starts and the solver of a Tucker fit."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import cast

import numpy as np

from polyad.algebra import Array
from polyad.checks import require_memory
from polyad.fitting.multistart import Plan, Start
from polyad.fitting.residual import find_residual_terms
from polyad.fitting.tucker.completion import (
    N_RANDOM_STARTS,
    TuckerRuns,
    build_fixed_rank_plan,
    build_target_error_plan,
)
from polyad.fitting.tucker.rank_search import minimize_parameter_count
from polyad.fitting.tucker.truncate import compute_max_squared_error, truncate_to_error
from polyad.fitting.tucker.weight_scaling import (
    build_rescaled_plan,
    build_rescaled_target_error_plan,
    has_ill_scaled_weights,
)
from polyad.problems.complete import CompleteProblem
from polyad.problems.compression import MAX_UNCOMPRESSED_SIZE
from polyad.problems.dense_weighted import DenseWeightedProblem
from polyad.problems.validated_data import ValidatedData
from polyad.solvers.hooi import HOOISolver, OrthonormalTucker, compute_hosvd
from polyad.solvers.initialization import initialize_random
from polyad.solvers.loop import SolverRun, Status, run_solver
from polyad.solvers.stopping import StoppingCriteria
from polyad.tensors.protocol import Tensor

MAX_MULTISTART_SIZE = 2**17
"""The number of entries up to which HOOI is cheap enough to be run from random starts too."""

MAX_CONCLUSIVE_ERROR_FRACTION = 0.1
"""If HOOI from the HOSVD leaves at most this fraction of ‖X‖², no other start is tried."""

MIN_SKETCH_ERROR_FRACTION = 0.9
"""If the HOSVD of a larger tensor leaves more than this fraction of ‖X‖², a sketch is tried too."""


def choose_tucker_plan(
    data: ValidatedData,
    ranks: Mapping[int, int] | None,
    max_relative_error: float,
    ridge: float,
    solver: str,
    criteria: StoppingCriteria,
) -> Plan[OrthonormalTucker]:
    """Return the plan of a Tucker fit. For complete data, this computes its initial HOSVD.

    Args:
        data: The data, which is dense if it has missing entries or weights.
        ranks: The rank of each truncated mode, or None to choose ranks for `max_relative_error`.
        max_relative_error: The limit on ‖X − M‖ / ‖X‖. It is used only if `ranks` is None.
        ridge: The ridge, in the problem's scale. Only plans for weighted data at `ranks` use it.
        solver: "hooi", "sthosvd" or "hosvd". Weighted data is fitted by Levenberg–Marquardt.
        criteria: The stopping criteria of the final stage.

    Raises:
        InputError: If the model would not fit in memory.
    """
    _require_model_memory(data, ranks or dict.fromkeys(range(data.problem.ndim), 1))
    if not data.is_complete:
        return _choose_weighted_plan(data, ranks, max_relative_error, ridge, criteria)
    is_sequential = solver != "hosvd"
    if ranks is not None:
        start = compute_hosvd(data.tensor, ranks, is_sequential=is_sequential)
    else:
        start = truncate_to_error(data, max_relative_error, is_sequential=is_sequential)
        _require_model_memory(data, {mode: start.core.shape[mode] for mode in start.bases})
        if solver == "hooi":
            start = minimize_parameter_count(data, start, max_relative_error)
    if solver == "hooi":
        return _build_hooi_plan(data.tensor, start, criteria)
    return _build_direct_plan(data.tensor, start, "sequential HOSVD" if is_sequential else "HOSVD")


def _choose_weighted_plan(
    data: ValidatedData,
    ranks: Mapping[int, int] | None,
    max_relative_error: float,
    ridge: float,
    criteria: StoppingCriteria,
) -> Plan[OrthonormalTucker]:
    """Return the Tucker plan for missing entries or weights, at `ranks` or for a target error."""
    problem = cast("DenseWeightedProblem", data.problem)  # `tucker` has made the data dense.
    needs_rescaling = has_ill_scaled_weights(problem)
    if ranks is not None:
        build_plan = build_rescaled_plan if needs_rescaling else build_fixed_rank_plan
        return build_plan(problem.with_ridge(ridge), ranks, criteria)
    if needs_rescaling:
        max_squared_error = compute_max_squared_error(data, max_relative_error)
        return build_rescaled_target_error_plan(problem, max_squared_error, criteria)
    return build_target_error_plan(data, problem, max_relative_error, criteria)


def _require_model_memory(data: ValidatedData, ranks: Mapping[int, int]) -> None:
    """Raise InputError unless two copies of a Tucker model of `data` at `ranks` fit in memory."""
    shape = data.problem.shape
    core_shape = tuple(ranks.get(mode, size) for mode, size in enumerate(shape))
    parameter_count = prod(core_shape) + sum(shape[mode] * rank for mode, rank in ranks.items())
    require_memory(
        f"A model of ranks {core_shape}",
        2 * parameter_count * data.problem.dtype.itemsize,
        "Lower ranks, or raise max_relative_error.",
    )


def _build_direct_plan(
    tensor: Tensor, model: OrthonormalTucker, name: str
) -> Plan[OrthonormalTucker]:
    """Return the plan whose only start, called `name`, yields `model` without iterating."""
    run = SolverRun(model, Status.CONVERGED, history=[model.compute_squared_error(tensor)])
    return Plan("the data", [Start(name, lambda: [run])], "none is needed", n_agreeing=None)


def _build_hooi_plan(
    tensor: Tensor, hosvd: OrthonormalTucker, criteria: StoppingCriteria
) -> Plan[OrthonormalTucker]:
    """Return a multi-start HOOI plan for complete data, whose error is at most that of `hosvd`.

    The sequentially truncated HOSVD `hosvd` is the first start, and gives the ranks. It is already
    optimal, and is not iterated, for a matrix, fewer than two truncated modes, or an exact fit.
    """
    ranks = {
        mode: basis.shape[1]
        for mode, basis in hosvd.bases.items()
        if basis.shape[1] < tensor.shape[mode]
    }
    hosvd_error = hosvd.compute_squared_error(tensor)
    if len(ranks) < 2 or tensor.ndim == 2 or hosvd_error <= criteria.exact_fit_threshold:
        return _build_direct_plan(tensor, hosvd, "sequential HOSVD")
    # If little is explained, as for most sparse data, a decrease must be small relative to that.
    criteria = criteria.with_max_absolute_decrease(10 * criteria.tol * hosvd.core.squared_norm)
    search = _HOOISearch(tensor, hosvd, hosvd_error, ranks, criteria)

    is_tiny = tensor.size <= MAX_UNCOMPRESSED_SIZE
    starts = [Start("sequential HOSVD", search.run_hosvd_start)]
    if tensor.size <= MAX_MULTISTART_SIZE:
        random_start_count = 2 * N_RANDOM_STARTS if is_tiny else N_RANDOM_STARTS
        starts.append(Start("rank-one terms", search.run_rank_one_start))
        starts += [Start("random", search.run_random_start)] * random_start_count
    elif hosvd_error > MIN_SKETCH_ERROR_FRACTION * tensor.squared_norm:
        starts.append(Start("a sketch", search.run_sketch_start))
    # A tiny tensor, or one that is mostly unexplained, has many minima that are nearly as good.
    has_many_minima = is_tiny or hosvd_error > tensor.squared_norm / 2
    return Plan(
        "the data",
        starts,
        "HOOI",
        n_agreeing=len(starts) if has_many_minima else 3,
        agreement_rtol=100 * criteria.tol,
    )


class _HOOISearch:
    """The starts of one HOOI fit, which draw from one seeded generator.

    Args:
        tensor: Complete data.
        hosvd: Its sequentially truncated HOSVD.
        hosvd_error: The squared error of `hosvd`.
        ranks: The rank of each mode in which `hosvd` is smaller than `tensor`.
        criteria: The stopping criteria of every run.
    """

    def __init__(
        self,
        tensor: Tensor,
        hosvd: OrthonormalTucker,
        hosvd_error: float,
        ranks: Mapping[int, int],
        criteria: StoppingCriteria,
    ) -> None:
        self._tensor = tensor
        self._hosvd = hosvd
        self._hosvd_error = hosvd_error
        self._ranks = ranks
        self._max_rank = max(ranks.values())
        self._criteria = criteria
        self._rng = np.random.default_rng(0)

    def run_hosvd_start(self) -> TuckerRuns:
        """Yield the HOOI run from the HOSVD, or the HOSVD itself if HOOI did not improve it."""
        hosvd = self._hosvd
        # A mode with a square basis is only rotated. Undo that, so that HOOI can skip the mode.
        inverse_rotations = {
            mode: basis.conj().T for mode, basis in hosvd.bases.items() if mode not in self._ranks
        }
        core = hosvd.core.project_modes(inverse_rotations) if inverse_rotations else hosvd.core
        bases = {mode: hosvd.bases[mode] for mode in self._ranks}
        run = self._run_hooi(OrthonormalTucker(bases, core))
        if run.squared_error >= self._hosvd_error:
            run = SolverRun(hosvd, run.status, history=[self._hosvd_error] * len(run.history))
        max_conclusive_error = MAX_CONCLUSIVE_ERROR_FRACTION * self._tensor.squared_norm
        yield replace(run, is_conclusive=run.squared_error <= max_conclusive_error)

    def run_rank_one_start(self) -> TuckerRuns:
        """Run HOOI from the data's largest distinct rank-one terms, padded with random ones."""
        tensor = self._tensor
        candidate_count = self._max_rank + 16
        terms, _ = find_residual_terms(
            CompleteProblem(tensor), tensor, candidate_count, {}, self._rng
        )
        random_terms = initialize_random(CompleteProblem(tensor), self._max_rank, self._rng)
        return self._run_from_factors(terms.concatenate_components(random_terms).factors_t)

    def run_random_start(self) -> TuckerRuns:
        """Run HOOI from random bases."""
        terms = initialize_random(CompleteProblem(self._tensor), self._max_rank, self._rng)
        return self._run_from_factors(terms.factors_t)

    def run_sketch_start(self) -> TuckerRuns:
        """Run HOOI from the bases of `Tensor.sketch_bases`, if the tensor provides them."""
        bases = self._tensor.sketch_bases(self._max_rank) or {}
        return self._run_from_factors([basis.T for _, basis in sorted(bases.items())])

    def _run_from_factors(self, factors_t: Sequence[Array]) -> TuckerRuns:
        """Yield the HOOI run from the spans of the leading rows of `factors_t`, if not empty."""
        if factors_t:
            yield self._run_hooi(
                OrthonormalTucker.from_factor_spans(self._tensor, factors_t, self._ranks)
            )

    def _run_hooi(self, start: OrthonormalTucker) -> SolverRun[OrthonormalTucker]:
        """Run HOOI from `start`, and rotate its core so that the slices are orthogonal."""
        run = run_solver(HOOISolver(self._tensor, start), self._criteria)
        return replace(run, model=run.model.orthogonalize_core(self._hosvd.bases))
