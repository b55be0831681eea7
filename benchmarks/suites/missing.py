"""CP with missing entries, beside the peers and alone."""

import statistics
from dataclasses import replace
from functools import partial

import numpy as np

import polyad
from benchmarks import peers
from benchmarks.cases import MISSING_CASES, NONNEGATIVE, Case, make_measured_case
from benchmarks.families.generators import (
    add_relative_noise,
    build_cp_tensor,
    draw_spectral_factor,
    make_cp_sampler,
    make_uniform_mask_sampler,
    with_missing_entries,
)
from benchmarks.peer_comparison import build_cp_workloads, compare_cp, print_peer_table
from benchmarks.requirements import skip_if_unavailable
from benchmarks.tables import Table
from benchmarks.timing import SEEDS, time_call


def draw_spectra(seed, shape=(200, 100, 45), rank=6, *, has_scatter):
    rng = np.random.default_rng(seed)
    scores = rng.random((shape[0], rank))
    spectra = [draw_spectral_factor(rng, size, rank) for size in shape[1:]]
    X = add_relative_noise(rng, build_cp_tensor([scores, *spectra]), 0.03)
    offset = np.subtract.outer(*(np.linspace(0, 1, size) for size in shape[1:]))
    is_scatter = (abs(offset + 0.3) < 0.08) | (offset > 0.46)
    return np.where(is_scatter & has_scatter, np.nan, X)


def draw_undersampled_tensor(size, seed):
    sampler = make_cp_sampler(3, (size, size), (3, 3), 0.05)
    draw_problem = with_missing_entries(sampler, make_uniform_mask_sampler(0.99))
    return draw_problem(np.random.default_rng(seed)).X


SPLIT_HALF_CASE = replace(
    make_measured_case("portsurvey", 6, **NONNEGATIVE), name="portsurvey, `split_half`"
)
STANDALONE_CASES = [
    replace(SPLIT_HALF_CASE, name="portsurvey, non-negative"),
    SPLIT_HALF_CASE,
    replace(make_measured_case("sugar", 4, **NONNEGATIVE), name="sugar, non-negative"),
    Case(
        "200×100×45 spectra, 26% missing in bands, non-negative",
        6,
        partial(draw_spectra, has_scatter=True),
        options=NONNEGATIVE,
    ),
    Case(
        "200×100×45 spectra, complete, non-negative",
        6,
        partial(draw_spectra, has_scatter=False),
        options=NONNEGATIVE,
    ),
    Case("100³, 99% missing", 3, partial(draw_undersampled_tensor, 100)),
    Case("215³, 99% missing", 3, partial(draw_undersampled_tensor, 215)),
]


def compare_case(case, seed):
    case_peers = peers.NONNEGATIVE_MISSING if case.options == NONNEGATIVE else peers.MISSING
    return compare_cp(case, seed, lambda _: case_peers)


def prepare_standalone_call(case, seed):
    function = polyad.split_half if case is SPLIT_HALF_CASE else polyad.cp
    return partial(function, case.build_tensor(seed), case.rank, **case.options)


def print_standalone(options):
    """Print the median time and the maximum error over the fit's SEEDS."""
    table = Table("polyad alone", "rank", "time", "worst J/‖X‖²")
    for label, case in options.select_cases({case.label: case for case in STANDALONE_CASES}):
        with skip_if_unavailable(label):
            call = prepare_standalone_call(case, options.seed)
            call()  # Loads the compiled kernels.
            times, results = zip(*(time_call(partial(call, rng=s)) for s in SEEDS), strict=True)
            error_cell = ""
            if case is not SPLIT_HALF_CASE:
                error_cell = f"{max(fit.relative_error for fit in results) ** 2:.6g}"
            table.print_row(case.name, case.rank, f"{statistics.median(times):.3g} s", error_cell)


TABLES = {
    "peers": partial(print_peer_table, "missing values", MISSING_CASES, compare_case),
    "standalone": print_standalone,
}
WORKLOADS = build_cp_workloads(MISSING_CASES) | {
    case.label: partial(prepare_standalone_call, case) for case in STANDALONE_CASES
}
