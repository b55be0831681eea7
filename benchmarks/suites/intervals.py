"""The coverage of the 95% intervals of `bootstrap`, for CP and PARAFAC2."""

from functools import partial

import numpy as np

import polyad
from benchmarks.families import parafac2, rank
from benchmarks.tables import Table

# Coverage needs a true trilinear model and enough samples. High ranks only make the suite slow.
CP_FAMILIES = {
    name: sampler
    for name, sampler in rank.FAMILIES.items()
    if not name.startswith(("peaks", "5 to 7", "no true rank", "ranks 12 to 30"))
}
PARAFAC2_FAMILIES = {
    "random profiles": parafac2.FAMILIES["random profiles"],
    "collinear profiles": parafac2.FAMILIES["collinear profiles"],
    "shifting peaks": parafac2.FAMILIES["shifting peaks"],
    "10 dB": partial(parafac2.draw_random_profiles, snr=10),
    "autocorrelated noise": partial(parafac2.draw_shifting_peaks, autocorrelation=0.9),
}


def compute_coverage(interval, true_values):
    return ((interval.lower <= true_values) & (true_values <= interval.upper)).mean()


def fit_cp(problem):
    """Return the fit of `problem`, and the function that bootstraps it."""
    fit = polyad.cp(problem.X, problem.rank, **problem.options)
    return fit, partial(polyad.bootstrap, fit, problem.X, n_resamples=100)


def fit_parafac2(problem):
    """Return the fit of `problem`, and the function that bootstraps it."""
    fit = polyad.parafac2(problem.slices, problem.rank, constraints={0: "nonnegative"})
    return fit, partial(polyad.bootstrap, fit, problem.slices, n_resamples=40)


def measure_cp_coverage(problem):
    """Return the fractions of the true loadings and of the true scores inside their intervals."""
    fit, bootstrap = fit_cp(problem)
    intervals = bootstrap()
    truth = polyad.performance_index(fit, (None, problem.true_factors)).aligned
    loading_coverages = list(map(compute_coverage, intervals.factors[1:], truth.factors[1:]))
    score_coverage = compute_coverage(intervals.scores, truth.factors[0] * truth.weights)
    return np.mean(loading_coverages), score_coverage


def measure_parafac2_coverage(problem):
    """Return the fractions of the true loadings and of the true scores inside their intervals."""
    fit, bootstrap = fit_parafac2(problem)
    intervals = bootstrap()
    permutation = abs(fit.loadings.T @ problem.loadings).argmax(axis=1)
    return (
        compute_coverage(intervals.factors[2], problem.loadings[:, permutation]),
        compute_coverage(intervals.scores, problem.scores[:, permutation]),
    )


def print_cp(options):
    seeds = options.get_seeds(30)
    table = Table(f"{len(seeds)} problems each", "loadings", "scores")
    for name, _ in options.select_cases(CP_FAMILIES):
        coverages = [measure_cp_coverage(rank.draw_family_problem(name, seed)) for seed in seeds]
        table.print_row(name, *(f"{mean:.1%}" for mean in np.mean(coverages, axis=0)))


def print_parafac2(options):
    seeds = options.get_seeds(6)
    table = Table(f"PARAFAC2, {len(seeds)} problems each", "loadings", "scores")
    for name, draw_problem in options.select_cases(PARAFAC2_FAMILIES):
        coverages = [measure_parafac2_coverage(draw_problem(seed)) for seed in seeds]
        table.print_row(name, *(f"{mean:.0%}" for mean in np.mean(coverages, axis=0)))


def print_detection(options):
    """Print how often independent samples are grouped, and how often triplicates are found."""
    seeds = options.get_seeds(30)
    table = Table(f"{len(seeds)} problems each", "falsely grouped", "triplicates found")
    for name, _ in options.select_cases(CP_FAMILIES):
        outcomes = []
        for seed in seeds:
            problem = rank.draw_family_problem(name, seed)
            fit = polyad.cp(problem.X, problem.rank, **problem.options)
            # Triplicates share 90% of the variance of their noise.
            repeated = np.repeat(problem.X, 3, axis=0)
            noise_levels = np.repeat(abs(problem.X - fit.to_tensor()), 3, axis=0) / 3
            repeated += noise_levels * np.random.default_rng(seed).standard_normal(repeated.shape)
            repeated_fit = polyad.cp(repeated, problem.rank, **problem.options)
            false_groups = polyad.bootstrap(fit, problem.X, n_resamples=2).groups
            groups = polyad.bootstrap(repeated_fit, repeated, n_resamples=2).groups
            expected_groups = np.arange(len(repeated)) // 3
            outcomes.append((false_groups is not None, np.array_equal(groups, expected_groups)))
        table.print_row(name, *(f"{mean:.0%}" for mean in np.mean(outcomes, axis=0)))


def prepare_cp_bootstrap(family_name, seed):
    return fit_cp(rank.draw_family_problem(family_name, seed))[1]


def prepare_parafac2_bootstrap(family_name, seed):
    return fit_parafac2(PARAFAC2_FAMILIES[family_name](seed))[1]


TABLES = {"cp": print_cp, "parafac2": print_parafac2, "detection": print_detection}
WORKLOADS = {
    f"bootstrap, {name}": partial(prepare_cp_bootstrap, name)
    for name in ("white noise", "uneven: by sample", "70% missing")
} | {"bootstrap, PARAFAC2": partial(prepare_parafac2_bootstrap, "random profiles")}
