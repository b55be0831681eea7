"""Choice of the starts, solver and refinement of a least-squares CP fit."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from polyad.algebra import Array
from polyad.fitting.cp import refine
from polyad.fitting.cp.closed_form import get_closed_form_starts, get_lower_rank_starts
from polyad.fitting.cp.search import CPRuns, CPSearch
from polyad.fitting.cp.swaps import SwapSearch
from polyad.fitting.multistart import MultistartResult, Plan, Start, run_multistart
from polyad.problems.base import DataProblem, Problem
from polyad.problems.complete import CompleteProblem
from polyad.problems.compression import MAX_UNCOMPRESSED_SIZE
from polyad.problems.surrogate import Surrogate
from polyad.solvers.als import ALSSolver
from polyad.solvers.constraints.base import Constraints
from polyad.solvers.cp import CPSolver, Terms
from polyad.solvers.gauss_newton import GaussNewtonSolver
from polyad.solvers.gradient import GradientSolver, OptimalScalingSolver, ProjectedGradientSolver
from polyad.solvers.initialization import pad_to_rank
from polyad.solvers.iterate import CPIterate
from polyad.solvers.loop import SolverRun, run_solver
from polyad.solvers.stopping import StoppingCriteria
from polyad.summary import format_shape

# The values of `solver` and `init` other than "auto". Extensions add entries to both.
SOLVERS: dict[str, type[CPSolver]] = {
    "als": ALSSolver,
    "gauss-newton": GaussNewtonSolver,
    "gradient": GradientSolver,
    "projected-gradient": ProjectedGradientSolver,
    "optimal-scaling": OptimalScalingSolver,
}
INITS: dict[str, Callable[[CPSearch], CPRuns]] = {
    "random": CPSearch.run_random_start,
    "svd": CPSearch.run_svd_start,
}

# The number of starts that share each pass over the data in batched ALS.
BATCH_SIZE = 5
# Limits on the search if `n_init` is None and no runs agree: the number of batches with
# solver="auto", and the number of starts with a named solver.
MAX_BATCHES = 4
MAX_UNBATCHED_STARTS = 10
# Above this size·rank a batch is expensive, so even a poor GEVD start is solved on its own first.
MAX_CHEAP_BATCH_COST = 1e5
# Above this n_observed·rank², a search among many minima gets one batch and not MAX_BATCHES.
MAX_REPEATED_BATCH_COST = 1e8
# Above this missing fraction local minima are frequent, as they are in small tensors.
MANY_MINIMA_MISSING_FRACTION = 0.45
# From this missing fraction most starts of the power method fail, so more of them are run.
POWER_METHOD_MISSING_FRACTION = 0.8
# Up to this many observed entries, a start of the power method costs almost nothing.
MAX_CHEAP_POWER_METHOD_SIZE = 20_000
# Imputed data is mostly noise above this missing fraction, unless there are at least this many
# observations for each entry of the factors.
UNDERSAMPLED_MISSING_FRACTION = 0.88
MIN_OBSERVATIONS_PER_PARAMETER = 40
# The ridge of a random start decays geometrically towards this fraction of its initial value.
RIDGE_DECAY = 0.02
# The number of power-method starts that test the full data for a component that a sketch missed.
SKETCH_CHECK_CANDIDATES = 4


@dataclass(frozen=True)
class FitOptions:
    """The validated options of `cp` that determine how a model is searched for.

    Attributes:
        criteria: The stopping criteria of the final stage.
        rng: The source of all random starts.
        solver: "auto" or a key of `SOLVERS`.
        init: The first start: "auto", a key of `INITS`, or a model.
        n_init: The exact number of starts, or None to stop once the best run is confirmed.
    """

    criteria: StoppingCriteria
    rng: np.random.Generator
    solver: str = "auto"
    init: str | Terms = "auto"
    n_init: int | None = None


def fit_cp(
    problem: DataProblem, rank: int, constraints: Constraints, options: FitOptions
) -> MultistartResult[Terms]:
    """Fit a least-squares CP model by the plan of `choose_plan`, without validation or warnings.

    If the best run has fewer than `rank` components, it is padded with some of weight zero.
    """
    result = run_multistart(choose_plan(problem, rank, constraints, options))
    model = pad_to_rank(problem, result.best_run.model, rank, constraints, options.rng)
    return replace(result, best_run=replace(result.best_run, model=model))


def choose_plan(
    problem: DataProblem, rank: int, constraints: Constraints, options: FitOptions
) -> Plan[Terms]:
    """Return the multi-start plan of a least-squares CP fit of `problem`.

    By default the starts run on a compressed surrogate, with the entry weights capped if they
    span a wide range, and the best is refined on the data. With a named solver, or a model as
    the only start, everything runs on the data.
    """
    if constraints:
        options = replace(options, solver="auto")
    if options.solver != "auto" and options.init == "auto":
        options = replace(options, init=SOLVERS[options.solver].default_init)
    if options.n_init is None and options.init not in ("auto", "random"):
        options = replace(options, n_init=1)
    is_warm_start = isinstance(options.init, Terms) and options.n_init == 1
    if options.solver != "auto" or is_warm_start or not problem.squared_norm:
        return _build_direct_plan(problem, rank, constraints, options)
    capped_problem = next(problem.iter_capped_problems(), None)
    if capped_problem is not None:
        return _build_capped_weights_plan(problem, capped_problem, rank, constraints, options)
    return _build_surrogate_plan(problem, rank, constraints, options)


def _build_capped_weights_plan(
    problem: DataProblem,
    capped_problem: DataProblem,
    rank: int,
    constraints: Constraints,
    options: FitOptions,
) -> Plan[Terms]:
    """Return the plan for entry weights that span a wide range: continuation in a cap on them.

    The search runs on `capped_problem`, which has the lowest cap. The best run is then refined
    under each cap in increasing order, and finally on `problem`.
    """
    coarse_criteria = options.criteria.to_search_criteria().without_callback()
    capped_plan = _build_surrogate_plan(
        capped_problem, rank, constraints, replace(options, criteria=coarse_criteria)
    )
    refine_model = partial(refine.refine_model, constraints=constraints, search_bases={})

    def refine_with_increasing_caps(run: SolverRun[Terms]) -> SolverRun[Terms]:
        """Refine `run` coarsely under each cap on the weights, and then fully without a cap."""
        for stage_problem in problem.iter_capped_problems():
            run = refine_model(stage_problem, run.model, coarse_criteria)
        return refine_model(problem, run.model, options.criteria)

    return replace(
        capped_plan,
        search_description=f"{capped_plan.search_description}, with capped weights",
        refine=refine_with_increasing_caps,
        compute_loss=lambda model: problem.compute_loss(model.to_weighted_factors()),
    )


def _build_surrogate_plan(
    problem: DataProblem, rank: int, constraints: Constraints, options: FitOptions
) -> Plan[Terms]:
    """Return the default plan: a coarse search on a compressed core, and refinement on the data.

    Data that cannot be compressed is its own surrogate. A closed form replaces the search.
    """
    surrogate = problem.build_surrogate(rank) or Surrogate(problem)
    search_problem = surrogate.problem
    is_small = problem.size <= MAX_UNCOMPRESSED_SIZE
    local_solver: refine.LocalSolver = refine.run_als_then_gauss_newton
    if constraints:
        local_solver = refine.build_constrained_als_solver(constraints)
    search = CPSearch(
        source=problem,
        surrogate=surrogate,
        get_initialization_core=cache(partial(_build_initialization_core, surrogate, rank)),
        rank=rank,
        constraints=constraints,
        local_solver=local_solver,
        ridge_schedule=_build_ridge_schedule(search_problem, rank),
        criteria=options.criteria.to_search_criteria(),
        rng=options.rng,
        n_candidates=_choose_candidate_count(search_problem, rank) if options.init == "auto" else 0,
        has_many_minima=is_small or search_problem.missing_fraction > MANY_MINIMA_MISSING_FRACTION,
    )
    if options.init == "auto":
        closed_form_starts = get_closed_form_starts(search, options.n_init)
        if closed_form_starts:
            return Plan("the data", closed_form_starts, "none is needed")

    search_description = "the data"
    if surrogate.bases:
        search_description = f"a {format_shape(search_problem.shape)} core"
    is_projected = refine.should_project(problem, rank, constraints)
    refinement_method = "through projections" if is_projected else "directly"
    # Two starts on a small tensor often agree on a local minimum, and a third is cheap.
    n_agreeing = 3 if is_small else 2
    return Plan(
        search_description=search_description,
        starts=list(_iter_starts(search, options)),
        solver_description="ALS" if constraints else "ALS, then Gauss–Newton",
        refinement_description=f"to a stationary point of the data, {refinement_method}",
        refine=partial(_refine_best_run, search, options, surrogate.bases),
        n_agreeing=None if options.n_init else n_agreeing,
    )


def _build_direct_plan(
    problem: DataProblem, rank: int, constraints: Constraints, options: FitOptions
) -> Plan[Terms]:
    """Return the plan that runs `options.solver` on the data, to convergence from every start."""

    def solve(_: Problem, start: Terms, criteria: StoppingCriteria) -> SolverRun[Terms]:
        """Run `options.solver` on `problem` from `start`. "auto" uses `refine_model`."""
        if options.solver == "auto":
            return refine.refine_model(problem, start, criteria, constraints, search_bases={})
        return run_solver(SOLVERS[options.solver](problem, start), criteria)

    identity_surrogate = Surrogate(problem)
    search = CPSearch(
        source=problem,
        surrogate=identity_surrogate,
        get_initialization_core=cache(
            partial(_build_initialization_core, identity_surrogate, rank)
        ),
        rank=rank,
        constraints=constraints,
        local_solver=solve,
        ridge_schedule=_build_ridge_schedule(problem, rank),
        criteria=options.criteria,
        rng=options.rng,
    )
    if not problem.squared_norm:
        return Plan("the data", get_closed_form_starts(search, n_init=None), "none is needed")
    n_starts = options.n_init or MAX_UNBATCHED_STARTS
    random_starts = [Start("random", search.run_random_start)] * (n_starts - 1)
    starts = [_build_first_start(search, options, always_refine=True), *random_starts]
    solver_name = options.solver.replace("auto", "als" if constraints else "gauss-newton")
    return Plan("the data", starts, solver_name, n_agreeing=None if options.n_init else 2)


def _build_initialization_core(
    surrogate: Surrogate[DataProblem], rank: int
) -> Surrogate[DataProblem] | None:
    """Return a compressed core without missing entries, for the SVD and GEVD starts, or None.

    That is `surrogate` if it already is one. Otherwise its missing entries are imputed and the
    result is compressed, in spectral bases of the observed entries if these are very few.
    """
    problem = surrogate.problem
    if surrogate.bases and problem.is_complete:
        return surrogate
    imputed_problem = CompleteProblem(problem.estimate_complete_tensor())
    if _is_undersampled(problem, rank):
        bases = problem.estimate_spectral_bases(rank + 2)
        core = imputed_problem.project_on_bases(bases) if bases else None
    else:
        core = imputed_problem.build_surrogate(rank)
    return None if core is None else surrogate.compose_with(core)


def _choose_candidate_count(problem: Problem, rank: int) -> int:
    """Return the number of power-method starts with which to search a residual for components.

    It is `rank` clipped to 4–16, and up to 32 if so few entries are observed that most fail.
    """
    if problem.missing_fraction < POWER_METHOD_MISSING_FRACTION:
        return max(min(rank, 16), 4)
    if problem.n_observed > MAX_CHEAP_POWER_METHOD_SIZE:
        return max(min(rank, 16), 8)
    return 32


def _is_undersampled(problem: Problem, rank: int) -> bool:
    """Return True if so few entries are observed that the imputed tensor is mostly noise."""
    return (
        problem.missing_fraction > UNDERSAMPLED_MISSING_FRACTION
        and problem.n_observed < MIN_OBSERVATIONS_PER_PARAMETER * rank * sum(problem.shape)
    )


def _build_ridge_schedule(problem: Problem, rank: int) -> list[float]:
    """Return the geometrically decreasing ridges of the first ALS sweeps from a random start.

    They are relative to the mean entry weight. The first grows with the missing fraction, since
    components of a random start can diverge in the missing entries.
    """
    n_sweeps = min(8 + 3 * rank, 60)
    initial_ridge = 1e-3 + problem.missing_fraction**2
    return [initial_ridge * RIDGE_DECAY ** (sweep / n_sweeps) for sweep in range(n_sweeps)]


def _build_first_start(
    search: CPSearch, options: FitOptions, *, always_refine: bool
) -> Start[Terms]:
    """Return the start that `options.init` selects. "auto" is GEVD, with `always_refine`."""
    init = options.init
    if isinstance(init, Terms):
        return Start("the given model", partial(search.from_model, init))
    if init != "auto":
        return Start(init, partial(INITS[init], search))
    return Start("GEVD", partial(search.run_gevd_start, always_refine=always_refine))


def _iter_starts(search: CPSearch, options: FitOptions) -> Iterator[Start[Terms]]:
    """Yield the starts of the default plan, in the order in which they are tried.

    The start from `options.init` precedes batches of random ones. With `options.n_init`, these
    total that number. Otherwise, if components can be swapped, greedy starts are interleaved
    and an exact fit of lower rank is tried first.
    """
    problem = search.surrogate.problem
    # On undersampled data, a greedy start is a better second attempt than a poor GEVD start.
    is_batch_expensive = problem.size * search.rank > MAX_CHEAP_BATCH_COST
    prefers_gevd = is_batch_expensive and not _is_undersampled(problem, search.rank)
    first_start = _build_first_start(
        search, options, always_refine=prefers_gevd or bool(options.n_init)
    )
    batch_name = "random, in batches" if search.has_many_minima else "jittered SVD, in batches"
    if options.n_init:
        yield first_start
        for n_previous in range(1, options.n_init, BATCH_SIZE):
            size = min(BATCH_SIZE, options.n_init - n_previous)
            yield Start(batch_name, partial(search.run_start_batch, size, n_solved=size), size)
        return

    batch = Start(batch_name, partial(search.run_start_batch, BATCH_SIZE), BATCH_SIZE)
    if not search.n_candidates or not search.swap_search.supports_swaps:
        yield first_start
        yield from [batch] * MAX_BATCHES
        return

    greedy_start = Start("greedy", search.run_greedy_start)
    yield from get_lower_rank_starts(search)
    yield first_start
    if search.has_many_minima:
        is_expensive = problem.n_observed * search.rank**2 > MAX_REPEATED_BATCH_COST
        n_batches = 1 if is_expensive else MAX_BATCHES
        yield from [greedy_start, batch] * n_batches
    else:
        yield from [batch, greedy_start]
        yield from [batch] * (MAX_BATCHES - 1)


def _refine_best_run(
    search: CPSearch, options: FitOptions, search_bases: Mapping[int, Array], run: SolverRun[Terms]
) -> SolverRun[Terms]:
    """Refine the best run of a search on the data, under `options.criteria`.

    If `search_bases`, the bases of the surrogate, come from a sketch, the data is then searched
    for a component that they missed. If a sole constraint has a start with a proven error bound,
    and that start is better, it is refined instead.
    """
    problem = search.source
    constraints = search.constraints
    criteria = options.criteria
    solve = partial(
        refine.refine_model, problem, constraints=constraints, search_bases=search_bases
    )
    run = run.continue_with(solve, criteria)
    if search_bases and search.n_candidates and problem.tensor.has_lossy_sketch:
        swap_search = SwapSearch(
            problem=problem,
            source=problem,
            constraints=constraints,
            solve=partial(solve, criteria=criteria),
            n_candidates=SKETCH_CHECK_CANDIDATES,
            criteria=criteria,
            rng=search.rng,
        )
        run = swap_search.swap_components(run, is_algebraic=True)
    if len(constraints) == 1 and options.init == "auto" and problem.is_complete:
        ((mode, constraint),) = constraints.items()
        factors_t = constraint.compute_guaranteed_start(problem.tensor, mode, search.rank)
        if factors_t:
            iterate = CPIterate.from_optimal_weights(problem, factors_t)
            if iterate.squared_error < run.squared_error:
                return solve(iterate.terms, criteria)
    return run
