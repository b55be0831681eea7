"""The steps that the CP commands share: rank selection, fitting, validation and output."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import typer

import polyad
from polyad.cli.groups import read_groups
from polyad.cli.invocation import Invocation
from polyad.cli.job import Job
from polyad.cli.model_options import ModelOptions, SolverOptions, ValidationOptions
from polyad.cli.options import drop_none_values
from polyad.cli.preprocessing_options import PreparedData
from polyad.cli.printing import get_json_fields, get_optional_json_fields
from polyad.io.writing import Writer
from polyad.reporting.assessment import CPAssessment, get_scatter_warning
from polyad.summary import Summary


@dataclass(frozen=True)
class CPAnalysis:
    """A CP analysis with the options of one command, which are checked for conflicts at creation.

    Attributes:
        job: The command's input path and outputs.
        invocation: The command line, from which the report derives suggested commands.
        model_options: The constraints, the loss, the seed and the options of rank selection.
        solver_options: The rank, if it is given, and the options of the final fit.
        validation_options: Whether to validate the fit and to compute error bars.
    """

    job: Job
    invocation: Invocation
    model_options: ModelOptions
    solver_options: SolverOptions
    validation_options: ValidationOptions

    def __post_init__(self) -> None:
        """Raise an error if the solver options are incompatible with the model options."""
        self.solver_options.require_compatible(self.model_options)

    def fit_model(
        self, data: PreparedData, max_relative_error: float | None = None
    ) -> CPAssessment:
        """Fit CP at the given rank, or at one selected under the same constraints and loss.

        Unless the output is JSON, a warning is printed first if `data` contains scatter.

        Args:
            data: The preprocessed tensor.
            max_relative_error: If given, the lowest rank that reaches this error is selected.

        Returns:
            The fit with its rank choice and any error bars. Validation runs on first use.
        """
        X = data.X
        model_options = self.model_options
        groups = read_groups(model_options.groups, data)
        if not self.job.as_json:
            scatter_warning = get_scatter_warning(X)
            if scatter_warning:
                typer.echo(f"{Summary('Warning', {}, [scatter_warning])}\n")
        shared_kwargs = drop_none_values(
            **model_options.build_shared_kwargs(data.layout, data.modified_modes),
            progress=self.job.is_interactive,
        )
        selection_kwargs = drop_none_values(
            criterion=model_options.criterion, max_rank=model_options.max_rank, groups=groups
        )
        selection_kwargs |= {"mode": data.sample_mode, "max_relative_error": max_relative_error}
        rank_choice, fit = select_rank_and_fit(
            partial(polyad.select_rank, X, **selection_kwargs, **shared_kwargs),
            partial(polyad.cp, X, **shared_kwargs),
            self.solver_options.to_fit_kwargs(),
        )
        error_bars = None
        if self.validation_options.error_bars:
            error_bars = compute_error_bars(
                fit,
                X,
                mode=data.sample_mode,
                groups=groups,
                rng=model_options.seed,
                progress=self.job.is_interactive,
            )
        return CPAssessment(
            X,
            data.attach_preprocessing(fit),
            rank_choice,
            data.sample_mode,
            self.invocation,
            validate=self.validation_options.validate,
            bands=error_bars,
            seed=model_options.seed,
            groups=groups,
        )

    def summarize_results(self, assessment: CPAssessment) -> tuple[list[Any], dict[str, Any]]:
        """Validate the fit, and return the summaries to print and the equivalent JSON fields."""
        with self.job.show_progress("Validating"):
            validation_summaries = assessment.build_validation_summaries()
        summaries = [
            assessment.rank_choice,
            assessment.fit,
            *validation_summaries,
            assessment.bands,
        ]
        json_fields = get_json_fields(assessment.fit) | assessment.to_json_fields()
        json_fields["rank_choice"] = get_optional_json_fields(assessment.rank_choice)
        json_fields["error_bars"] = get_optional_json_fields(assessment.bands)
        json_fields["warning"] = None
        if self.job.as_json:  # Otherwise `fit_model` has already printed the warning.
            json_fields["warning"] = get_scatter_warning(assessment.X) or None
        return summaries, json_fields

    def write_outputs(
        self,
        assessment: CPAssessment,
        summaries: list[Any],
        json_fields: dict[str, Any],
        *,
        extra_tables: Mapping[str, Any] | None = None,
        extra_writers: Mapping[Path, Writer] | None = None,
    ) -> None:
        """Write the fit, error bars and report of `assessment`, and print the result.

        The other arguments are those of `Job.write_outputs`.
        """
        tables = dict(extra_tables or {})
        if assessment.bands is not None and self.job.output_path is not None:
            tables |= assessment.bands.tables()
        self.job.write_outputs(
            summaries,
            json_fields,
            result=assessment.fit,
            build_report=partial(_build_report, assessment),
            extra_tables=tables,
            extra_writers=extra_writers,
        )


def select_rank_and_fit(
    select_rank: Callable[[], polyad.RankChoice],
    fit_model: Callable[..., Any],
    fit_kwargs: dict[str, Any],
) -> tuple[polyad.RankChoice | None, Any]:
    """Return a rank choice, or None if `fit_kwargs` has a "rank", and the fit at that rank.

    The fit is `fit_model(rank=..., **fit_kwargs)`. If `fit_kwargs` is empty, the fit that
    `select_rank` has already made is reused.
    """
    if "rank" in fit_kwargs:
        return None, fit_model(**fit_kwargs)
    rank_choice = select_rank()
    if not fit_kwargs:
        return rank_choice, rank_choice.fit
    return rank_choice, fit_model(rank=rank_choice.rank, **fit_kwargs)


def compute_error_bars(fit: Any, X: Any, **bootstrap_kwargs: Any) -> polyad.Bootstrap | None:
    """Return `bootstrap(fit, X, ...)`, or print its `InputError` as a warning and return None.

    The error does not end the command, so that the fit is still saved and printed.
    """
    try:
        return polyad.bootstrap(fit, X, **bootstrap_kwargs)
    except polyad.InputError as error:
        typer.echo(f"Warning: there are no error bars. {error}", err=True)
        return None


def _build_report(assessment: CPAssessment) -> Any:
    """Return the `Report` of a CP fit. Matplotlib is imported only when this is called."""
    from polyad.reporting.cp_page import build_cp_report  # noqa: PLC0415

    return build_cp_report(assessment)
