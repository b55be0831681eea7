"""Multi-start optimisation: the plan of a fit, and the loop over starts that executes it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Generic

from polyad.solvers.loop import ModelT, SolverRun
from polyad.summary import Summary

# Runs whose squared errors differ by this fraction have reached the same minimum, or equal ones.
AGREEMENT_RTOL = 1e-3
# If the best runs differ by this fraction, further starts are unlikely to lower the error by more.
TIE_RTOL = 1e-2


@dataclass(frozen=True)
class Start(Generic[ModelT]):
    """One step of a multi-start search: a single start, or a batch of them.

    Attributes:
        name: Its name in the summary of the plan.
        runs: Executes the step, and yields its finished runs, which may be none.
        n_starts: The number of initial models that the step tries.
    """

    name: str
    runs: Callable[[], Iterable[SolverRun[ModelT]]]
    n_starts: int = 1


@dataclass(frozen=True)
class Plan(Generic[ModelT]):
    """The starts of a fit, the rule that ends the search, and the refinement of the best run.

    Attributes:
        search_description: The problem that the starts run on, for the summary.
        starts: The starts, in the order in which they are tried.
        solver_description: The solver that they run, for the summary.
        refinement_description: What `refine` does, for the summary.
        refine: Continues the best run to a minimum of the original problem.
        n_agreeing: The number of runs that must agree on the least error to end the search,
            unless one is conclusive. With None, every start is tried.
        agreement_rtol: The relative difference within which squared errors agree.
        max_agreement_rtol: The upper limit of that tolerance, which doubles with each run beyond
            `n_agreeing`.
        compute_loss: If the search minimises another objective, evaluates the original one for
            the runs that are not refined.
    """

    search_description: str
    starts: Sequence[Start[ModelT]]
    solver_description: str
    refinement_description: str = "none is needed"
    refine: Callable[[SolverRun[ModelT]], SolverRun[ModelT]] = lambda run: run
    n_agreeing: int | None = 2
    agreement_rtol: float = AGREEMENT_RTOL
    max_agreement_rtol: float = TIE_RTOL
    compute_loss: Callable[[ModelT], float] | None = None

    def should_stop(self, runs: Sequence[SolverRun[ModelT]]) -> bool:
        """Return True if `runs`, sorted by increasing error, make further starts unnecessary.

        Either a run within `TIE_RTOL` of the best is conclusive, or `n_agreeing` runs agree.
        """
        if self.n_agreeing is None or not runs:
            return False
        min_error = runs[0].squared_error
        max_tied_error = (1 + TIE_RTOL) * min_error
        if any(run.is_conclusive for run in runs if run.squared_error <= max_tied_error):
            return True
        # The more runs have failed to reproduce the best, the less another is likely to gain.
        n_extra_runs = max(len(runs) - self.n_agreeing, 0)
        rtol = min(self.agreement_rtol * 2**n_extra_runs, self.max_agreement_rtol)
        agreeing_runs = [run for run in runs if run.squared_error <= (1 + rtol) * min_error]
        return len(agreeing_runs) >= self.n_agreeing

    def build_summary(self) -> Summary:
        """Return a printable description that, unlike the plan, holds no reference to the data."""
        start_descriptions = []
        for name, starts in groupby(self.starts, key=lambda start: start.name):
            n_starts = sum(start.n_starts for start in starts)
            start_descriptions.append(name if n_starts == 1 else f"{n_starts} × {name}")
        if self.n_agreeing is None:
            stop_description = "after every start"
        else:
            stop_description = f"once a start is conclusive or {self.n_agreeing} agree"
        fields = {
            "search on": self.search_description,
            "starts": "; ".join(start_descriptions),
            "solver": self.solver_description,
            "stop": stop_description,
            "refinement": self.refinement_description,
        }
        return Summary("Plan of the fit", fields)


@dataclass(frozen=True)
class MultistartResult(Generic[ModelT]):
    """The result of executing a `Plan`.

    Attributes:
        best_run: The run with the least error, after refinement.
        other_runs: The other finished runs, unrefined, by increasing error in the search.
        n_starts: The total `Start.n_starts` of the steps that yielded a run.
        plan_summary: The description of the plan.
    """

    best_run: SolverRun[ModelT]
    other_runs: Sequence[SolverRun[ModelT]]
    n_starts: int
    plan_summary: Summary


def run_multistart(plan: Plan[ModelT]) -> MultistartResult[ModelT]:
    """Run the starts of `plan` in order until `plan.should_stop`, and refine the best run."""
    runs: list[SolverRun[ModelT]] = []
    n_starts = 0
    for start in plan.starts:
        for index, new_run in enumerate(start.runs()):
            if index == 0:
                n_starts += start.n_starts
            runs = sorted([*runs, new_run], key=lambda run: run.squared_error)
            if plan.should_stop(runs):
                break
        if plan.should_stop(runs):
            break
    best_run, *other_runs = runs
    if plan.compute_loss is not None:
        other_runs = [replace(run, history=[plan.compute_loss(run.model)]) for run in other_runs]
    return MultistartResult(plan.refine(best_run), other_runs, n_starts, plan.build_summary())
