"""How often the default fit reaches the optimum, in families of random problems."""

import time
from typing import NamedTuple

import numpy as np
import scipy.linalg  # noqa: F401 (threadpool_limits applies only to a BLAS that is loaded)
from threadpoolctl import threadpool_limits

import polyad
from benchmarks.baseline import ComparisonResult
from benchmarks.families import parafac2, reliability
from benchmarks.families.generators import create_family_rng
from benchmarks.requirements import import_optional, skip_if_unavailable
from benchmarks.tables import Table

PROBLEM_COUNT = 50
PARAFAC2_PROBLEM_COUNT = 10
REFERENCE_START_COUNT = 20
MIN_CONGRUENCE = 0.98

FAMILIES = {family.name: family for family in reliability.FAMILIES}
PARAFAC2_CASES = {
    f"{name}, non-negative" if constraints else name: (name, constraints)
    for name in parafac2.FAMILIES
    for constraints in ([None] if "both signs" in name else [None, "nonnegative"])
}


class FitResult(NamedTuple):
    loss: float
    cpu_seconds: float


def draw_problems(family_name, seeds):
    for seed in seeds:
        yield FAMILIES[family_name].draw_problem(create_family_rng(family_name, seed))


def get_loss(fit):
    return float(getattr(fit, "deviance", fit.squared_error))


def fit_problem(problem):
    decompose = polyad.tucker if isinstance(problem.rank, tuple) else polyad.cp
    start_time = time.process_time()
    loss = get_loss(decompose(problem.X, problem.rank, **problem.options))
    return FitResult(loss, time.process_time() - start_time)


def compute_reference_loss(problem):
    """Return the loss reached from the truth, or else the minimum over random starts."""
    X, rank = problem.X, problem.rank
    if problem.signal is not None:  # The expected residual: the noise on the remaining dof.
        factor_dof = sum(k * (size - k) for size, k in zip(X.shape, rank, strict=True))
        errors = problem.options.get("entry_weights", 1) * (X - problem.signal) ** 2
        return float(np.nansum(errors) * (1 - (np.prod(rank) + factor_dof) / np.isfinite(X).sum()))
    if isinstance(rank, tuple):
        tucker = import_optional("tensorly.decomposition").tucker
        seeds = range(REFERENCE_START_COUNT)
        models = (tucker(X, rank, init="random", random_state=seed) for seed in seeds)
        return float(min(np.sum((X - model.to_tensor()) ** 2) for model in models))
    if problem.true_factors:
        start_options = {"init": (None, problem.true_factors)}
    else:
        start_options = {"init": "random", "n_init": REFERENCE_START_COUNT}
    return get_loss(polyad.cp(X, rank, **start_options, **problem.options))


def fit_family(family_name, seeds):
    with threadpool_limits(1):
        return [fit_problem(problem) for problem in draw_problems(family_name, seeds)]


def compute_reference_losses(family_name, seeds):
    with threadpool_limits(1):
        return [compute_reference_loss(problem) for problem in draw_problems(family_name, seeds)]


def find_solved_seeds(family_name, seeds, results, optima):
    max_ratio = 1 + FAMILIES[family_name].tolerance
    return {
        seed
        for seed, result, optimum in zip(seeds, results, optima, strict=True)
        if result.loss <= max_ratio * optimum
    }


def find_solved_parafac2_seeds(case_name, seeds):
    """Return the seeds whose fit converges with each true loading matched to MIN_CONGRUENCE."""
    family_name, constraints = PARAFAC2_CASES[case_name]
    solved_seeds = set()
    with threadpool_limits(1):
        for seed in seeds:
            problem = parafac2.FAMILIES[family_name](seed)
            fit = polyad.parafac2(problem.slices, problem.rank, constraints=constraints)
            congruence = abs(fit.loadings.T @ problem.loadings).max(axis=0).min()
            if fit.converged and congruence > MIN_CONGRUENCE:
                solved_seeds.add(seed)
    return solved_seeds


def format_seeds(seeds):
    return " ".join(map(str, sorted(seeds)))


def print_cp(options):
    seeds = options.get_seeds(PROBLEM_COUNT)
    table = Table(f"{len(seeds)} problems each", "solved", "CPU ms", "unsolved seeds")
    for name, _ in options.select_cases(FAMILIES):
        with skip_if_unavailable(name):
            optima = compute_reference_losses(name, seeds)
            fit_family(name, seeds[:1])  # Loads the compiled kernels.
            results = fit_family(name, seeds)
            solved_seeds = find_solved_seeds(name, seeds, results, optima)
            mean_seconds = np.mean([result.cpu_seconds for result in results])
            unsolved_cell = format_seeds(set(seeds) - solved_seeds)
            table.print_row(name, len(solved_seeds), f"{1e3 * mean_seconds:.1f}", unsolved_cell)


def print_parafac2(options):
    seeds = options.get_seeds(PARAFAC2_PROBLEM_COUNT)
    table = Table(f"PARAFAC2, {len(seeds)} problems each", "solved", "unsolved seeds")
    for name, _ in options.select_cases(PARAFAC2_CASES):
        solved_seeds = find_solved_parafac2_seeds(name, seeds)
        table.print_row(name, len(solved_seeds), format_seeds(set(seeds) - solved_seeds))


def print_comparison(title, case_names, find_solved_pair):
    """Print the seeds that `find_solved_pair(name)` gives for the baseline and the working tree."""
    table = Table(title, "baseline", "current", "lost seeds", "gained seeds")
    regressions = []
    for name in case_names:
        with skip_if_unavailable(name):
            baseline_seeds, current_seeds = find_solved_pair(name)
            lost_seeds = format_seeds(baseline_seeds - current_seeds)
            gained_seeds = format_seeds(current_seeds - baseline_seeds)
            table.print_row(name, len(baseline_seeds), len(current_seeds), lost_seeds, gained_seeds)
            if lost_seeds:
                regressions.append(f"reliability: {name}: lost the seeds {lost_seeds}")
    return ComparisonResult(table.row_count, len(case_names) - table.row_count, regressions)


def compare_cp(workers, options):
    """Compare with a common optimum: the minimum of the baseline's reference and of both fits."""
    seeds = options.get_seeds(PROBLEM_COUNT)
    names = list(filter(options.is_selected, FAMILIES))
    # Everything is submitted at once, so that neither worker waits for the other.
    futures = {
        name: (
            workers.baseline.submit(compute_reference_losses, name, seeds),
            *(worker.submit(fit_family, name, seeds) for worker in workers),
        )
        for name in names
    }

    def find_solved_pair(name):
        reference_losses, *result_pair = (future.result() for future in futures[name])
        losses = [[result.loss for result in results] for results in result_pair]
        optima = np.nanmin([reference_losses, *losses], axis=0)
        return [find_solved_seeds(name, seeds, results, optima) for results in result_pair]

    return print_comparison(f"solved, of {len(seeds)}", names, find_solved_pair)


def compare_parafac2(workers, options):
    seeds = options.get_seeds(PARAFAC2_PROBLEM_COUNT)

    def find_solved_pair(name):
        futures = [worker.submit(find_solved_parafac2_seeds, name, seeds) for worker in workers]
        return [future.result() for future in futures]

    names = list(filter(options.is_selected, PARAFAC2_CASES))
    return print_comparison(f"PARAFAC2 solved, of {len(seeds)}", names, find_solved_pair)


TABLES = {"cp": print_cp, "parafac2": print_parafac2}
COMPARISONS = {"cp": compare_cp, "parafac2": compare_parafac2}
