"""The Typer application, and the commands that do not fit CP or PARAFAC2.

Modules that import NumPy or Matplotlib are imported inside the commands, so that --help is fast.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

import polyad
from polyad.cli import options
from polyad.cli.cp_commands import cp_app
from polyad.cli.input_options import BackendOptions, InputOptions
from polyad.cli.invocation import Invocation
from polyad.cli.output_options import OutputOptions
from polyad.cli.parafac2 import parafac2
from polyad.cli.preprocessing_options import PreprocessingOptions
from polyad.cli.printing import get_json_fields, print_results
from polyad.errors import InputError
from polyad.summary import escape_unprintable

DEFAULT_SIMULATION_DIRECTORY = Path("polyad-simulation")  # Relative to the working directory.

app = typer.Typer(
    help="CP and Tucker tensor decompositions that tell you how far to trust them.",
    epilog="Example: polyad cp amino.mat --report report.html",
    context_settings={"help_option_names": ["-h", "--help"]},
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.registered_commands += cp_app.registered_commands
app.command(epilog="Example: polyad parafac2 runs.npz --nonnegative --report report.html")(parafac2)


def _print_version(is_requested: bool) -> None:
    """Print the version and exit, if --version was passed."""
    if is_requested:
        typer.echo(f"polyad {polyad.__version__}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Do nothing: the signature declares the options that precede any command."""


@app.command(epilog="Example: polyad info dorrit.mat --variable EEM")
@options.expand_option_groups
def info(input_options: InputOptions, as_json: options.JsonOption = False) -> None:
    """Describe the tensor in a file, or a saved fit."""
    from polyad.io.saving import is_saved_result  # noqa: PLC0415
    from polyad.reporting.overview import DataOverview  # noqa: PLC0415

    if input_options.file.suffix.lower() == ".npz" and is_saved_result(input_options.file):
        result = polyad.load_fit(input_options.file)
        print_results([result], get_json_fields(result), as_json)
    else:
        data = OutputOptions().create_job().load_data(input_options, BackendOptions())
        overview = DataOverview.from_tensor(data.X)
        print_results([overview], overview.to_json_fields(), as_json)


@dataclass(frozen=True)
class TuckerOptions(options.OptionGroup):
    """The options of `polyad tucker`, named after the arguments of `polyad.tucker`."""

    ranks: Annotated[
        str | None,
        typer.Option(help="The core's sizes, as 20,20,40. 'none' leaves a mode untruncated."),
    ] = None
    max_relative_error: Annotated[
        float | None, typer.Option(help="Instead of --ranks, the maximum relative error, as 0.05.")
    ] = None
    solver: Annotated[str, typer.Option(help="The algorithm: hooi, sthosvd or hosvd.")] = "hooi"
    ridge: options.RidgeOption = None
    tol: options.TolOption = None
    max_iter: options.MaxIterOption = None


@app.command(epilog="Example: polyad tucker scene.npy --ranks 40,40,none --out scene-fit.npz")
@options.expand_option_groups
def tucker(
    tucker_options: TuckerOptions,
    preprocessing_options: PreprocessingOptions,
    input_options: InputOptions,
    backend_options: BackendOptions,
    output_options: OutputOptions,
) -> None:
    """Fit a Tucker (HOSVD) model."""
    if (tucker_options.ranks is None) == (tucker_options.max_relative_error is None):
        raise InputError("Give either --ranks or --max-relative-error, and not both.")
    fit_kwargs = options.drop_none_values(**vars(tucker_options))
    if tucker_options.ranks is not None:
        fit_kwargs["ranks"] = options.parse_ranks(tucker_options.ranks)
    job = output_options.create_job(input_options.file)
    invocation = Invocation(
        "tucker", [input_options, backend_options, preprocessing_options, tucker_options]
    )
    data = job.load_data(input_options, backend_options, preprocessing_options)
    fit = data.attach_preprocessing(
        polyad.tucker(data.X, progress=job.is_interactive, **fit_kwargs)
    )

    def build_report() -> Any:
        """Return the HTML report of the Tucker fit, importing its module on demand."""
        from polyad.reporting.result_pages import build_tucker_report  # noqa: PLC0415

        return build_tucker_report(
            data.X, fit, tucker_options.max_relative_error, data.sample_mode, invocation
        )

    job.write_outputs([fit], get_json_fields(fit), result=fit, build_report=build_report)


@app.command(epilog="Example: polyad bounds faces.npz --rank 4 --tighten")
@options.expand_option_groups
def bounds(
    rank: Annotated[int | None, typer.Option(help="The rank of a CP model.")] = None,
    ranks: Annotated[
        str | None, typer.Option(help="Instead of --rank, the ranks of a Tucker model.")
    ] = None,
    mode: Annotated[str, typer.Option(help="With --rank, the mode of B0, B1 and B2.")] = "-1",
    tighten: Annotated[bool, typer.Option("--tighten", help="Use the slower split bound.")] = False,
    *,
    input_options: InputOptions,
    backend_options: BackendOptions,
    report: options.ReportOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Bound the error of the best model, without fitting one."""
    if (rank is None) == (ranks is None):
        raise InputError("Give either --rank (CP) or --ranks (Tucker), and not both.")
    tucker_ranks = options.parse_ranks(ranks)
    job = OutputOptions(report=report, as_json=as_json).create_job(input_options.file)
    X = job.load_data(input_options, backend_options).X
    with job.show_progress("Bounding"):
        if rank is None:
            error_bounds = polyad.tucker_bounds(X, tucker_ranks, tighten=tighten)
        else:
            error_bounds = polyad.cp_bounds(X, rank, mode=options.parse_mode(mode), tighten=tighten)
    job.write_outputs(
        [error_bounds, X if X.reading else None],
        get_json_fields(error_bounds) | {"reading": X.reading},
        build_report=lambda: polyad.report(error_bounds, X),
    )


@app.command(epilog="Example: polyad cluster faces/ --n-clusters 40 --mode sample --out faces.csv")
@options.expand_option_groups
def cluster(
    n_clusters: Annotated[int, typer.Option(help="The number of clusters.")],
    mode: Annotated[str, typer.Option(help="The mode to cluster: a name, or an index from 0.")],
    on: Annotated[
        str,
        typer.Option(
            help="What to cluster: slices; or factor, if the strongest components are irrelevant."
        ),
    ] = "slices",
    centroids: Annotated[
        str, typer.Option(help="The centroids' model: tucker or rank-one.")
    ] = "tucker",
    ranks: Annotated[str | None, typer.Option(help="The other modes' ranks, as 20,20.")] = None,
    seed: options.SeedOption = 0,
    *,
    input_options: InputOptions,
    backend_options: BackendOptions,
    output_options: OutputOptions,
) -> None:
    """Cluster the slices along a mode."""
    centroid_ranks = options.parse_ranks(ranks)
    job = output_options.create_job(input_options.file)
    X = job.load_data(input_options, backend_options).X
    cluster_kwargs = options.drop_none_values(
        on=on, centroids=centroids, ranks=centroid_ranks, rng=seed, progress=job.is_interactive
    )
    clustering = polyad.cluster(X, n_clusters, mode=options.parse_mode(mode), **cluster_kwargs)
    job.write_outputs(
        [clustering],
        get_json_fields(clustering),
        result=clustering,
        build_report=lambda: polyad.report(clustering, X),
    )


@app.command(epilog="Example: polyad compare monday.npz tuesday.npz")
def compare(
    reference: options.SavedFitArgument,
    estimate: options.SavedFitArgument,
    as_json: options.JsonOption = False,
) -> None:
    """Compare two saved CP fits by the exact performance index and the factor match score."""
    fits = [polyad.load_fit(path) for path in (reference, estimate)]
    for path, fit in zip((reference, estimate), fits, strict=True):
        if not isinstance(fit, polyad.CPFit | polyad.CPModel):
            raise InputError(
                f"{path} contains a {type(fit).__name__}. Only CP fits can be compared."
            )
    index = polyad.performance_index(*fits)
    match_score = polyad.factor_match_score(*fits)
    summaries = [index, f"Factor match score {match_score:.4f} (1 is perfect)"]
    print_results(summaries, get_json_fields(index) | {"match_score": match_score}, as_json)


@app.command(epilog="Example: polyad simulate --out figures")
def simulate(
    out: Annotated[
        Path, typer.Option(help="The output directory for the figures and the table.")
    ] = DEFAULT_SIMULATION_DIRECTORY,
    runs: Annotated[
        int, typer.Option(min=1, help="The number of random problems at each SNR.")
    ] = 50,
    seed: options.SeedOption = 0,
    as_json: options.JsonOption = False,
) -> None:
    """Measure how accurately CP solvers recover factors from noisy data.

    This Monte Carlo experiment of Comon et al. fits random complex tensors at several
    signal-to-noise ratios. It writes figures of the factor errors against the Cramer-Rao bound and
    of the convergence, and a table of all runs.
    """
    from polyad.cli.experiment import run_experiment  # noqa: PLC0415

    is_interactive = OutputOptions().create_job().is_interactive
    experiment = run_experiment(out, runs, seed, progress=is_interactive)
    file_list = "\n".join(f"Wrote {escape_unprintable(file)}" for file in experiment.files)
    print_results([experiment, file_list], get_json_fields(experiment), as_json)
