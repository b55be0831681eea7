"""The commands that fit or apply a CP model.

Modules that import NumPy or Matplotlib are imported inside the commands, so that --help is fast.
"""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import polyad
from polyad.cli import options
from polyad.cli.fluorescence import ScanOptions
from polyad.cli.input_options import BackendOptions, InputOptions
from polyad.cli.invocation import Invocation
from polyad.cli.model_options import ModelOptions, SolverOptions, ValidationOptions
from polyad.cli.output_options import OutputOptions
from polyad.cli.preprocessing_options import PreparedData, PreprocessingOptions, SelectionOptions
from polyad.cli.printing import get_json_fields
from polyad.errors import InputError

if TYPE_CHECKING:
    from polyad.cli.analysis import CPAnalysis
    from polyad.cli.job import Job

cp_app = typer.Typer()


def _create_analysis(
    job: "Job",
    command_name: str,
    data_options: list[options.OptionGroup],
    model_options: ModelOptions,
    solver_options: SolverOptions,
    validation_options: ValidationOptions,
) -> "CPAnalysis":
    """Return a `CPAnalysis` whose report suggests variants of `polyad <command_name>`.

    `data_options` are the option groups that read and preprocess the input, which those
    suggestions repeat.
    """
    from polyad.cli.analysis import CPAnalysis  # noqa: PLC0415

    option_groups = [*data_options, model_options, solver_options, validation_options]
    invocation = Invocation(command_name, option_groups)
    return CPAnalysis(job, invocation, model_options, solver_options, validation_options)


@cp_app.command(
    epilog="Example: polyad cp amino.mat --nonnegative --out fit.npz --report report.html"
)
@options.expand_option_groups
def cp(
    solver_options: SolverOptions,
    model_options: ModelOptions,
    validation_options: ValidationOptions,
    preprocessing_options: PreprocessingOptions,
    input_options: InputOptions,
    backend_options: BackendOptions,
    output_options: OutputOptions,
) -> None:
    """Fit and validate a CP (PARAFAC) model, choosing its rank if none is given."""
    job = output_options.create_job(input_options.file)
    data_options = [input_options, backend_options, preprocessing_options]
    analysis = _create_analysis(
        job, "cp", data_options, model_options, solver_options, validation_options
    )
    assessment = analysis.fit_model(
        job.load_data(input_options, backend_options, preprocessing_options)
    )
    summaries, json_fields = analysis.summarize_results(assessment)
    analysis.write_outputs(assessment, summaries, json_fields)


@cp_app.command(epilog="Example: polyad rank amino.npz --nonnegative")
@options.expand_option_groups
def rank(
    model_options: ModelOptions,
    max_relative_error: Annotated[
        float | None, typer.Option(help="Find the lowest rank within this relative error, as 0.05.")
    ] = None,
    *,
    preprocessing_options: PreprocessingOptions,
    input_options: InputOptions,
    backend_options: BackendOptions,
    output_options: OutputOptions,
) -> None:
    """Recommend a CP rank, and show the evidence. --out saves the fit of that rank."""
    job = output_options.create_job(input_options.file)
    data_options = [input_options, backend_options, preprocessing_options]
    analysis = _create_analysis(
        job, "cp", data_options, model_options, SolverOptions(), ValidationOptions()
    )
    assessment = analysis.fit_model(
        job.load_data(input_options, backend_options, preprocessing_options), max_relative_error
    )
    X = assessment.X
    analysis.write_outputs(
        assessment,
        [assessment.rank_choice, X if X.reading else None],
        get_json_fields(assessment.rank_choice) | {"reading": X.reading},
    )


@cp_app.command(epilog="Example: polyad eem scans --absorbance abs --path-length 1 --report r.html")
@options.expand_option_groups
def eem(
    scan_options: ScanOptions,
    selection_options: SelectionOptions,
    solver_options: SolverOptions,
    model_options: ModelOptions,
    validation_options: ValidationOptions,
    fit: Annotated[
        Path | None,
        typer.Option(
            help="Compute the scans' Fmax with this saved fit, instead of fitting.", readable=False
        ),
    ] = None,
    openfluor: Annotated[
        Path | None,
        typer.Option(help="Write the spectra for openfluor.org, as .txt.", readable=False),
    ] = None,
    *,
    output_options: OutputOptions,
) -> None:
    """Correct raw fluorescence scans, fit and validate non-negative CP, and report Fmax."""
    from polyad.cli.scoring import summarize_table  # noqa: PLC0415
    from polyad.eem.publishing import build_openfluor_writers, require_openfluor_path  # noqa: PLC0415

    if fit is not None:
        has_fit_options = (
            solver_options != SolverOptions() or validation_options != ValidationOptions()
        )
        if has_fit_options or model_options.groups or output_options.report or openfluor:
            raise InputError(
                "--fit only scores the scans. Omit the options of a new fit, such as --rank, "
                "--error-bars, --report and --openfluor."
            )
        _score_scans(fit, scan_options, selection_options, output_options)
        return

    job = output_options.create_job(scan_options.file)
    if openfluor is not None:
        require_openfluor_path(openfluor, job.resolved_input_path)
    data_options = [scan_options, selection_options]
    analysis = _create_analysis(
        job, "eem", data_options, model_options, solver_options, validation_options
    )
    scale_within = selection_options.scale_within or None
    if scale_within is None and scan_options.normalize:
        scale_within = "sample"
    with job.show_progress("Reading"):
        data = _load_scans(scan_options, selection_options, scale_within)
    # Set after the invocation is recorded, so that suggested commands do not gain --nonnegative.
    analysis = replace(analysis, model_options=replace(model_options, nonnegative=True))
    assessment = analysis.fit_model(data)

    summaries, json_fields = analysis.summarize_results(assessment)
    fmax_table = polyad.eem.fmax(assessment.fit)
    summaries.append(summarize_table("Fmax: each component's intensity at its peak", fmax_table))
    writers = {} if openfluor is None else build_openfluor_writers(assessment.fit, openfluor, {})
    analysis.write_outputs(
        assessment,
        summaries,
        json_fields | {"fmax": fmax_table.to_numpy()},
        extra_tables={"fmax": fmax_table.add_prefix("fmax_")},
        extra_writers=writers,
    )


def _load_scans(
    scan_options: ScanOptions, selection_options: SelectionOptions, scale_within: str | None
) -> PreparedData:
    """Read, correct and crop the selected scans, and scale the slices of the mode `scale_within`.

    `scale_within` overrides that of `selection_options`, and None means no scaling.
    """
    X = scan_options.read_corrected_scans(selection_options)
    # The excluded samples have been dropped already, before the corrections.
    return replace(selection_options, scale_within=scale_within, exclude=None).prepare_data(X)


def _score_scans(
    fit_path: Path,
    scan_options: ScanOptions,
    selection_options: SelectionOptions,
    output_options: OutputOptions,
) -> None:
    """Run `polyad eem --fit`: output the Fmax of new scans under the CP fit saved at `fit_path`.

    The scans must have had the same corrections as the data of that fit.
    """
    from polyad.cli.scoring import ScoredSamples, load_cp_fit  # noqa: PLC0415
    from polyad.eem.corrections import require_same_corrections  # noqa: PLC0415

    job = output_options.create_job(scan_options.file, is_table=True)
    saved_fit = load_cp_fit(fit_path)
    # Scoring applies the scaling of the saved fit.
    data = _load_scans(scan_options, selection_options, scale_within=None)
    require_same_corrections(saved_fit.layout.reading, data.layout.reading)
    scored_samples = ScoredSamples.from_fit(saved_fit, data.X, mode=0)
    fmax_table = polyad.eem.fmax(scored_samples.to_fit())
    fmax_table = fmax_table.mask(scored_samples.build_score_table().isna().to_numpy())
    scored_samples.write_outputs(job, fmax_table, column_prefix="fmax_", json_key="fmax")


@cp_app.command(epilog="Example: polyad score fit.npz tuesday.mat --out scores.csv")
@options.expand_option_groups
def score(
    fit: options.SavedFitArgument,
    input_options: InputOptions,
    mode: Annotated[
        str | None, typer.Option(help="The mode of the samples. [default: that of the fit]")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="Write the scores as .csv.", readable=False)
    ] = None,
    as_json: options.JsonOption = False,
) -> None:
    """Score new samples with a saved CP fit, after the same cropping, centring and scaling."""
    from polyad.cli.scoring import ScoredSamples, load_cp_fit  # noqa: PLC0415

    job = OutputOptions(out=out, as_json=as_json).create_job(input_options.file, is_table=True)
    saved_fit = load_cp_fit(fit)
    sample_mode = saved_fit.layout.resolve_sample_mode(
        saved_fit.sample_mode if mode is None else options.parse_mode(mode)
    )
    X = job.load_data(input_options, BackendOptions()).X
    scored_samples = ScoredSamples.from_fit(saved_fit, X, sample_mode)
    score_table = scored_samples.build_score_table()
    scored_samples.write_outputs(job, score_table, column_prefix="score_", json_key="scores")


@cp_app.command(epilog="Example: polyad demo --report report.html")
@options.expand_option_groups
def demo(
    solver_options: SolverOptions,
    model_options: ModelOptions,
    validation_options: ValidationOptions,
    output_options: OutputOptions,
) -> None:
    """Unmix three dyes in generated fluorescence spectra."""
    from polyad.accuracy.synthetic import generate_fluorescence_data  # noqa: PLC0415

    job = output_options.create_job()
    analysis = _create_analysis(job, "demo", [], model_options, solver_options, validation_options)
    X, true_model = generate_fluorescence_data(model_options.seed)
    assessment = analysis.fit_model(PreparedData(X, sample_mode=0))
    fit_summaries, json_fields = analysis.summarize_results(assessment)
    match_score = polyad.factor_match_score(true_model, assessment.fit)
    summaries = [
        "Three dyes mixed in 20 samples: emission by excitation spectra, 25 dB of signal.",
        *fit_summaries,
        f"Match with the dyes that made the data: {match_score:.4f} (1 is perfect)",
    ]
    analysis.write_outputs(assessment, summaries, json_fields | {"match_score": match_score})
