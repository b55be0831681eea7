"""The experiment of Comon et al., section 5.2, with the default solver and the bound added."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd
from matplotlib.figure import Figure

import polyad
from polyad import plot
from polyad.io.manifests import add_manifest_writer, require_unchanged
from polyad.io.writing import Writer, write_files
from polyad.summary import Summary, SummaryMixin, format_shape

RANK = 5  # The rank and the shapes are those of the paper.
SHAPES = ((10, 10, 10), (4, 4, 4))
SNRS = (0, 15, 30, 45, 60)  # In decibels.
# The paper's algorithms 0, 1 and 2, and the default solver.
SOLVERS = ("gradient", "projected-gradient", "optimal-scaling", "auto")
MAX_ITER = 400  # Limits the run time of the gradient solvers, which converge slowly.
# The names of the output files. The figures are numbered as in the paper.
FIGURE_NAMES = ("figure-1-modes.png", "figure-2-index.png", "figure-3-convergence.png")
TABLE_NAME = "runs.csv"


@dataclass(frozen=True, repr=False)
class Experiment(SummaryMixin):
    """The result of `run_experiment`.

    Attributes:
        medians: A record for each shape, solver and SNR: the medians of the indices, the bound and
            the iteration count over the runs, and the fraction of runs that are proved optimal.
        files: The paths of the files that were written.
    """

    # The attributes that --json prints, in order.
    json_fields: ClassVar[tuple[str, ...]] = (
        "medians", "files",
    )  # fmt: skip

    medians: list[dict[Any, Any]]
    files: list[str]

    def build_summary(self) -> Summary:
        """Return a summary whose table has a row of `medians` per shape, solver and SNR."""
        cells = [
            [f"{value:.3g}" if isinstance(value, float) else str(value) for value in row.values()]
            for row in self.medians
        ]
        title = "Medians over the runs, and the share of them that are proved globally optimal"
        return Summary(title, {}, [], [[*self.medians[0]], *cells])


def run_experiment(output_directory: Path, n_runs: int, seed: int, *, progress: bool) -> Experiment:
    """Measure by Monte Carlo how accurately each solver recovers CP factors, at each SNR.

    It runs `simulate` on random complex tensors, and writes three figures and a CSV table of all
    runs.

    Args:
        output_directory: Created if necessary. Files in it are overwritten only if an earlier run
            wrote them and they are unchanged.
        n_runs: The number of random models for each of `SHAPES`.
        seed: The seed of all random draws.
        progress: Whether to show progress bars.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    figure_paths = [output_directory / name for name in FIGURE_NAMES]
    table_path = output_directory / TABLE_NAME
    require_unchanged(table_path, [*figure_paths, table_path])
    large_runs, small_runs = (
        polyad.simulate(
            shape,
            RANK,
            snrs=SNRS,
            solvers=SOLVERS,
            n_runs=n_runs,
            field="complex",
            max_iter=MAX_ITER,
            rng=seed,
            progress=progress,
        ).assign(shape=format_shape(shape))
        for shape in SHAPES
    )
    figures = [
        _plot_errors_by_mode(large_runs),
        _plot_performance_indices([large_runs, small_runs]),
        _plot_convergence(seed),
    ]
    table = pd.concat([large_runs, small_runs])
    writers: dict[Path, Writer] = {
        path: partial(figure.savefig, format="png", dpi=110)
        for path, figure in zip(figure_paths, figures, strict=True)
    }
    writers[table_path] = partial(table.to_csv, index=False)
    written_paths = write_files(add_manifest_writer(table_path, writers))
    groups = table.groupby(["shape", "solver", "snr"], sort=False, as_index=False)
    aggregations = dict.fromkeys(["exact_index", "optimistic_index", "bound", "n_iter"], "median")
    medians = groups.agg(aggregations | {"proved": "mean"})
    return Experiment(medians.to_dict("records"), list(map(str, written_paths)))


def _plot_errors_by_mode(table: pd.DataFrame) -> Figure:
    """Plot each mode's error against SNR, from the `simulate` table of the first of `SHAPES`."""
    figure = Figure(figsize=(11, 4), layout="constrained")
    figure.suptitle(f"Error of each factor: complex {format_shape(SHAPES[0])}, rank {RANK}")
    for mode, ax in enumerate(figure.subplots(1, 3, sharey=True)):
        plot.index_against_snr(table, mode=mode, ax=ax)
    return figure


def _plot_performance_indices(tables: list[pd.DataFrame]) -> Figure:
    """Plot the performance index against SNR, from a `simulate` table for each of `SHAPES`."""
    figure = Figure(figsize=(11, 4), layout="constrained")
    for table, shape, ax in zip(tables, SHAPES, figure.subplots(1, 2), strict=True):
        plot.index_against_snr(table, ax=ax).set_title(
            f"complex {format_shape(shape)}, rank {RANK}"
        )
    return figure


def _plot_convergence(seed: int) -> Figure:
    """Fit one small random tensor at the highest SNR, and plot each solver's error history."""
    true_model = polyad.random_model(SHAPES[1], RANK, field="complex", rng=seed)
    X = polyad.add_noise(true_model.to_tensor(), SNRS[-1], rng=seed + 1)
    init_by_solver = dict.fromkeys(SOLVERS, "random") | {"auto": "auto"}
    fits = {
        solver: polyad.cp(
            X, RANK, solver=solver, init=init, n_init=1, max_iter=10 * MAX_ITER, rng=seed + 2
        )
        for solver, init in init_by_solver.items()
    }
    figure = Figure(figsize=(6.5, 4), layout="constrained")
    title = f"One run: complex {format_shape(SHAPES[1])}, rank {RANK}, {SNRS[-1]} dB"
    plot.convergence(fits, ax=figure.subplots()).set_title(title)
    return figure
