"""The options that define, solve and validate a CP model."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from polyad.cli import options
from polyad.errors import InputError


@dataclass(frozen=True)
class ModelOptions(options.OptionGroup):
    """The constraints, loss and seed, which apply at every rank, and the rank-selection options."""

    nonnegative: Annotated[
        bool,
        typer.Option(
            "--nonnegative",
            help="Constrain the factors to be ≥ 0, in every mode not named by --constraint.",
        ),
    ] = False
    constraint: Annotated[
        list[str] | None,
        typer.Option(
            help="The constraints of one mode, as emission=nonnegative,unimodal. Also orthogonal, "
            "vandermonde, or none.",
            metavar="MODE=NAME",
        ),
    ] = None
    loss: Annotated[
        str,
        typer.Option(
            help="The loss: squares; poisson for counts; or huber for data with outliers."
        ),
    ] = "squares"
    criterion: Annotated[
        str | None,
        typer.Option(help="The criterion for the rank: replication; or held-out, for prediction."),
    ] = None
    max_rank: Annotated[int | None, typer.Option(help="The maximum rank to consider.")] = None
    groups: options.GroupsOption = None
    seed: options.SeedOption = 0

    def build_shared_kwargs(self, layout: Any, modified_modes: tuple[int, ...]) -> dict[str, Any]:
        """Return the arguments `constraints`, `loss` and `rng` for both `cp` and `select_rank`.

        Args:
            layout: The `Layout` of the data, which resolves the names of modes.
            modified_modes: The modes along which slices were excluded, centred or scaled. A
                vandermonde constraint on one of them is rejected.
        """
        constraints: dict[int, Any] = {}
        if self.nonnegative:
            constraints = dict.fromkeys(range(len(layout.shape)), "nonnegative")
        constraints |= layout.resolve_mode_keys("--constraint", self._parse_constraints())
        for mode in modified_modes:
            if "vandermonde" in (constraints.get(mode) or ()):
                raise InputError(
                    f"Excluding, centring or scaling along {layout.format_mode_name(mode)} would "
                    "destroy its vandermonde structure. To exclude a sensor, set its values to NaN."
                )
        return {"constraints": constraints, "loss": self.loss, "rng": self.seed}

    def _parse_constraints(self) -> dict[int | str, list[str] | None]:
        """Parse each MODE=NAME,NAME of --constraint into lower-case names, or None for "none"."""
        names_by_mode: dict[int | str, list[str] | None] = {}
        for text in self.constraint or ():
            mode, names = options.parse_mode_assignment("--constraint", text, "emission=unimodal")
            if mode in names_by_mode:
                raise InputError(
                    f"--constraint names mode {mode} twice. Join its constraints with a comma."
                )
            if names.lower() == "none":
                names_by_mode[mode] = None
            else:
                names_by_mode[mode] = [name.strip().lower() for name in names.split(",")]
        return names_by_mode


@dataclass(frozen=True)
class SolverOptions(options.OptionGroup):
    """The rank, and the options of `cp` that apply to the final fit but not to rank selection."""

    rank: Annotated[
        int | None, typer.Option(help="The number of components. [default: chosen from the data]")
    ] = None
    max_coherence: Annotated[
        str | None,
        typer.Option(
            help="Prevent diverging components: 'auto', or the maximum cosine between two."
        ),
    ] = None
    ridge: options.RidgeOption = None
    solver: Annotated[
        str | None,
        typer.Option(
            help="The algorithm: auto, als, gauss-newton, gradient, projected-gradient or "
            "optimal-scaling."
        ),
    ] = None
    n_init: Annotated[int | None, typer.Option(help="The number of starts.")] = None
    tol: options.TolOption = None
    max_iter: options.MaxIterOption = None

    def require_compatible(self, model_options: ModelOptions) -> None:
        """Raise an `InputError` if these options conflict with `model_options`."""
        selection_flags = {
            "--max-rank": model_options.max_rank,
            "--criterion": model_options.criterion,
        }
        for flag, value in selection_flags.items():
            if self.rank is not None and value is not None:
                raise InputError(f"Give either --rank or {flag}, and not both.")
        if model_options.nonnegative and self.max_coherence is not None:
            raise InputError("Give either --nonnegative or --max-coherence, and not both.")

    def to_fit_kwargs(self) -> dict[str, Any]:
        """Return the options that were given, as keyword arguments of `cp`."""
        fit_kwargs = options.drop_none_values(**vars(self))
        if self.max_coherence is not None:
            with suppress(ValueError):  # Text such as "auto" is passed on for `cp` to validate.
                fit_kwargs["max_coherence"] = float(self.max_coherence)
        return fit_kwargs


@dataclass(frozen=True)
class ValidationOptions(options.OptionGroup):
    """Whether to validate a fit, and whether to compute its error bars."""

    validate: Annotated[
        bool | None,
        typer.Option(
            "--validate/--no-validate",
            help="Certify the fit, and refit halves of the samples. "
            "[default: unless the data is large]",
        ),
    ] = None
    error_bars: Annotated[
        bool, typer.Option("--error-bars", help="Compute 95% intervals by resampling the samples.")
    ] = False
