"""The published results of Ding et al. beside polyad's."""

import polyad
from benchmarks.requirements import load_dataset, skip_if_unavailable
from benchmarks.tables import Table, format_shape

ERROR_UNITS = {"binalpha": 1e4, "att_faces": 1e9}
# B0, J and B1 by rank, from Table 2 of the slides.
PUBLISHED_ERRORS = {
    "binalpha": {
        1: (7.1770, 7.2835, 7.2875),
        4: (5.7091, 5.8993, 6.1862),
        8: (4.6031, 4.8507, 5.4960),
    },
    "att_faces": {
        1: (1.3025, 1.4279, 1.4282),
        4: (0.8534, 0.9583, 1.1053),
        8: (0.6201, 0.7356, 0.9768),
    },
}


def compute_cp_errors(X, rank):
    """Return the bounds and the squared errors of the fits, by column heading."""
    bounds = polyad.cp_bounds(X, rank, tighten=True)
    return {
        "`b0`": bounds.b0,
        "split bound": bounds.lower,
        "`cp`": polyad.cp(X, rank).squared_error,
        "orthogonal `cp`": polyad.cp(X, rank, constraints={2: "orthogonal"}).squared_error,
        "`upper`": bounds.upper,
        "`b1`": bounds.b1,
        "`b2`": bounds.b2,
    }


def print_cp_bounds(options):
    table = None
    for name, errors_by_rank in options.select_cases(PUBLISHED_ERRORS):
        with skip_if_unavailable(name):
            X, unit = load_dataset(name)["X"], ERROR_UNITS[name]
            for rank, published_errors in errors_by_rank.items():
                errors = compute_cp_errors(X, rank)
                table = table or Table("data", "R", "slides' B0, J, B1", *errors)
                table.print_row(
                    f"{name}, in {unit:.0e}",
                    rank,
                    ", ".join(f"{error:.4f}" for error in published_errors),
                    *(f"{error / unit:.4f}" for error in errors.values()),
                )


def print_tucker_tightness(options):
    table = Table("data", "shape", "(upper − J)/‖X‖²")
    for name in filter(options.is_selected, ("att_faces", "att_faces_112x92")):
        with skip_if_unavailable(name):
            images = load_dataset(name)["X"]
            for X in (images, images.reshape(*images.shape[:2], 40, 10)):
                ranks = (20, 20, *[None] * (X.ndim - 2))
                fit = polyad.tucker(X, ranks, tol=1e-12)
                excess = (polyad.tucker_bounds(X, ranks).upper - fit.squared_error) / fit.norm**2
                table.print_row(name, format_shape(X.shape), f"{excess:.1e}")


TABLES = {"cp": print_cp_bounds, "tucker": print_tucker_tightness}
