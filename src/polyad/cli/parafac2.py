"""The `polyad parafac2` command."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any

import typer

import polyad
from polyad.cli import options
from polyad.cli.input_options import BackendOptions, InputOptions
from polyad.cli.invocation import Invocation
from polyad.cli.options import drop_none_values
from polyad.cli.output_options import OutputOptions
from polyad.cli.preprocessing_options import PreparedData, PreprocessingOptions
from polyad.cli.printing import get_json_fields, get_optional_json_fields
from polyad.errors import InputError
from polyad.summary import format_list


@dataclass(frozen=True)
class Parafac2Options(options.OptionGroup):
    """The model, solver and validation options of `polyad parafac2`."""

    rank: Annotated[
        int | None, typer.Option(help="The number of components. [default: chosen from the data]")
    ] = None
    shifting: Annotated[
        str | None,
        typer.Option(help="The mode along which peaks shift. [default: the first non-sample mode]"),
    ] = None
    nonnegative: Annotated[
        bool, typer.Option("--nonnegative", help="Constrain the scores and the loadings to be ≥ 0.")
    ] = False
    signed: Annotated[
        bool, typer.Option("--signed", help="Allow negative scores, even if that inverts peaks.")
    ] = False
    max_rank: Annotated[int | None, typer.Option(help="The maximum rank to consider.")] = None
    n_init: Annotated[int | None, typer.Option(help="The number of starts.")] = None
    tol: options.TolOption = None
    max_iter: options.MaxIterOption = None
    groups: options.GroupsOption = None
    seed: options.SeedOption = 0
    error_bars: Annotated[
        bool, typer.Option("--error-bars", help="Compute 95% intervals by resampling the samples.")
    ] = False


@options.expand_option_groups
def parafac2(
    parafac2_options: Parafac2Options,
    preprocessing_options: PreprocessingOptions,
    input_options: InputOptions,
    output_options: OutputOptions,
) -> None:
    """Fit PARAFAC2, for peaks that shift, choosing its rank if none is given.

    Slices of unequal length may be files in a directory, a long table, or padded with NaN.
    """
    from polyad.cli.analysis import compute_error_bars, select_rank_and_fit  # noqa: PLC0415 (imports NumPy)
    from polyad.cli.groups import read_groups  # noqa: PLC0415

    if parafac2_options.rank is not None and parafac2_options.max_rank is not None:
        raise InputError("Give either --rank or --max-rank, and not both.")
    job = output_options.create_job(input_options.file)
    ragged_mode = input_options.ragged or parafac2_options.shifting or "1"
    data = job.load_data(
        replace(input_options, ragged=ragged_mode), BackendOptions(), preprocessing_options
    )
    X = _transpose_for_parafac2(data, parafac2_options.shifting)
    groups = read_groups(parafac2_options.groups, data)

    run_kwargs = drop_none_values(rng=parafac2_options.seed, progress=job.is_interactive)
    shared_kwargs = dict(run_kwargs)
    if parafac2_options.signed:
        # Explicit constraints override the default for the scores. Mode 2 is that of the loadings.
        shared_kwargs["constraints"] = {2: "nonnegative"} if parafac2_options.nonnegative else {}
    elif parafac2_options.nonnegative:
        shared_kwargs["constraints"] = "nonnegative"
    selection_kwargs = drop_none_values(max_rank=parafac2_options.max_rank, groups=groups)
    fit_kwargs = drop_none_values(
        rank=parafac2_options.rank,
        n_init=parafac2_options.n_init,
        tol=parafac2_options.tol,
        max_iter=parafac2_options.max_iter,
    )
    rank_choice, fit = select_rank_and_fit(
        partial(polyad.select_parafac2_rank, X, **selection_kwargs, **shared_kwargs),
        partial(polyad.parafac2, X, **shared_kwargs),
        fit_kwargs,
    )
    error_bars = (
        compute_error_bars(fit, X, groups=groups, **run_kwargs)
        if parafac2_options.error_bars
        else None
    )

    def build_report() -> Any:
        """Return the HTML report of the PARAFAC2 fit, importing its module on demand."""
        from polyad.reporting.parafac2_page import build_parafac2_report  # noqa: PLC0415

        invocation = Invocation(
            "parafac2", [input_options, preprocessing_options, parafac2_options]
        )
        return build_parafac2_report(X, fit, rank_choice, invocation, error_bars)

    json_fields = get_json_fields(fit) | {
        "rank_choice": get_optional_json_fields(rank_choice),
        "error_bars": get_optional_json_fields(error_bars),
    }
    job.write_outputs(
        [rank_choice, fit, error_bars],
        json_fields,
        result=fit,
        build_report=build_report,
        extra_tables=None if error_bars is None else error_bars.tables(),
    )


def _transpose_for_parafac2(data: PreparedData, shifting: str | None) -> "polyad.LabelledTensor":
    """Return the three-way tensor with the sample mode first and the shifting mode second.

    `shifting` is the index or name of that mode. None selects the first mode that is not the
    sample mode.
    """
    other_modes = [mode for mode in range(len(data.X.shape)) if mode != data.sample_mode]
    if len(other_modes) != 2:
        raise InputError(
            "PARAFAC2 needs three modes: the samples', one that shifts, and another. The data was "
            f"read with {format_list(data.X.dims)}. In a long table, name the three by --index."
        )
    shifting_mode = other_modes[0]
    if shifting:
        shifting_mode = data.layout.resolve_mode(options.parse_mode(shifting))
    if shifting_mode == data.sample_mode:
        raise InputError(
            "--shifting must differ from the mode of the samples, but both are "
            f"{data.layout.format_mode_name(shifting_mode)}. Name that of the samples by --mode."
        )
    other_modes.remove(shifting_mode)
    mode_order = [data.sample_mode, shifting_mode, *other_modes]
    return data.X.transpose(*(data.X.dims[mode] for mode in mode_order))
