"""The peak memory of CP and Tucker fits, relative to the input."""

from functools import partial

import numpy as np

import polyad
from benchmarks.cases import draw_noisy_cp, mask_at_random
from benchmarks.tables import Table, format_shape
from benchmarks.timing import measure_peak_bytes

CONVERSIONS = {
    "C": lambda X, _seed: X,
    "Fortran": lambda X, _seed: X.T,
    "float32": lambda X, _seed: X.astype(np.float32),
    "30% missing": lambda X, seed: mask_at_random(X, 0.3, seed),
}
CASES = [
    *(
        (shape, rank, variant)
        for shape, rank in [((300,) * 3, 20), ((72,) * 4, 10), ((350_000, 10, 8), 3)]
        for variant in ("C", "Fortran", "float32")
    ),
    ((240,) * 3, 5, "30% missing"),
]


def print_peaks(options):
    table = Table("peak extra memory, relative to the input", "CP", "Tucker")
    for shape, rank, variant in CASES:
        name = f"{format_shape(shape[::-1] if variant == 'Fortran' else shape)}, {variant}"
        if not options.is_selected(name):
            continue
        X = CONVERSIONS[variant](draw_noisy_cp(shape, rank, 20, options.seed)[0], options.seed)
        cells = []
        for decompose in (polyad.cp, polyad.tucker):
            fit = partial(decompose, X, rank)
            fit()  # Imports and compilation would otherwise count towards the peak.
            cells.append(f"{measure_peak_bytes(fit)[0] / X.nbytes:.0%}")
        table.print_row(f"{name}, {X.nbytes / 1e6:.0f} MB, rank {rank}", *cells)


TABLES = {"peaks": print_peaks}
