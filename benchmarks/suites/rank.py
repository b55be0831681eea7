"""How often `select_rank` is correct, on measured data and on problems of known rank."""

import json
import statistics
from functools import partial

import polyad
from benchmarks.cases import NONNEGATIVE
from benchmarks.families.rank import FAMILIES, draw_family_problem
from benchmarks.requirements import get_data_path, load_dataset, load_tensor, skip_if_unavailable
from benchmarks.tables import Table
from benchmarks.timing import time_call

# The data set, the options of `select_rank`, and the published rank.
MEASURED_CASES = {
    f"{name}, non-negative" if fit_options else name: (name, fit_options, published_rank)
    for name, fit_options, published_rank in [
        ("amino", NONNEGATIVE, "3"),
        ("dorrit", NONNEGATIVE, "4"),
        ("sugar", NONNEGATIVE, "4"),
        ("portsurvey", NONNEGATIVE, "6"),
        ("kinetic", NONNEGATIVE, "3 or 4"),
        ("sugar", {}, "4"),
        ("portsurvey", {}, "6"),
        ("brod", {}, "2"),
        ("girls", {}, "3"),
        ("tv", {}, "3"),
        ("shao2019", {}, "2"),
    ]
}


def prepare_measured_selection(case_name, _seed):
    dataset_name, fit_options, _ = MEASURED_CASES[case_name]
    if dataset_name == "brod":
        X = polyad.load(get_data_path("files/mat/brod.mat"))
    else:
        X = load_dataset(dataset_name)["X"]
    return partial(polyad.select_rank, X, **fit_options)


def prepare_synthetic_selection(family_name, seed):
    problem = draw_family_problem(family_name, seed)
    return partial(polyad.select_rank, problem.X, **problem.options)


def print_measured(options):
    table = Table("data", "published", "chosen (? is weak)", "seconds")
    for name, (*_, published_rank) in options.select_cases(MEASURED_CASES):
        with skip_if_unavailable(name):
            select_rank = prepare_measured_selection(name, options.seed)
            runs = [time_call(partial(select_rank, rng=seed)) for seed in options.get_seeds(5)]
            times, choices = zip(*runs, strict=True)
            ranks = " ".join(f"{choice.rank}{'?' if choice.is_weak else ''}" for choice in choices)
            table.print_row(name, published_rank, ranks, f"{statistics.mean(times):.2g}")
            if options.is_verbose:
                print(choices[0])


def print_synthetic(options):
    seeds = options.get_seeds(50)
    table = Table(
        f"{len(seeds)} problems each",
        "correct",
        "not weak",
        "not weak, but incorrect",
        "among the candidates",
        "mean candidates",
    )
    for name, _ in options.select_cases(FAMILIES):
        with skip_if_unavailable(name):
            outcomes = []
            for seed in seeds:
                problem = draw_family_problem(name, seed)
                choice = polyad.select_rank(problem.X, **problem.options)
                is_correct = choice.rank == problem.rank
                is_clear = not choice.is_weak
                is_candidate = problem.rank in choice.candidates
                is_clear_error = is_clear and not is_correct
                outcomes.append(
                    (is_correct, is_clear, is_clear_error, is_candidate, len(choice.candidates))
                )
                if options.is_verbose and not is_correct:
                    print(f"Seed {seed}, rank {problem.rank}, {problem.options}\n{choice}")
            *counts, candidate_count = map(sum, zip(*outcomes, strict=True))
            table.print_row(name, *counts, f"{candidate_count / len(seeds):.1f}")


def print_published(options):
    """Print the choice for each data set that data/ranks/index.json describes."""
    with skip_if_unavailable("published ranks"):
        cases = json.loads(get_data_path("data/ranks/index.json").read_text(encoding="utf-8"))
        table = Table("data", "rank", "basis", "chosen (? is weak)", "candidates")
        for name, case in options.select_cases(cases):
            constraints = case["constraints"]
            if isinstance(constraints, dict):
                constraints = {int(mode): constraint for mode, constraint in constraints.items()}
            select_rank = partial(polyad.select_rank, mode=case["sample_mode"])
            if case["model"] == "parafac2":
                select_rank = polyad.select_parafac2_rank
            X = load_tensor(f"ranks/{name}")
            choice = select_rank(X, constraints=constraints, rng=options.seed)
            table.print_row(
                name,
                " or ".join(map(str, case["accepted_ranks"])),
                case["rank_basis"],
                f"{choice.rank}{'?' if choice.is_weak else ''}",
                ", ".join(map(str, choice.candidates)),
            )


TABLES = {"measured": print_measured, "published": print_published, "synthetic": print_synthetic}
WORKLOADS = {
    name: partial(prepare_measured_selection, name)
    for name in ("amino, non-negative", "dorrit, non-negative", "brod", "girls")
} | {
    name: partial(prepare_synthetic_selection, name)
    for name in ("white noise", "coloured: in one mode", "70% missing")
}
