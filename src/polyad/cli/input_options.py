"""The options that read a command's input file, and select its Dask scheduler or device."""

import atexit
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import typer

import polyad
from polyad.cli.options import OptionGroup, drop_none_values, parse_mode
from polyad.errors import InputError

COLUMN_SYNTAX = "as a,b,c or a:c"  # How the help describes a list or a range of columns.


@dataclass(frozen=True)
class InputOptions(OptionGroup):
    """The input path, and the options of `polyad.load`."""

    is_cp_input = True

    file: Annotated[
        Path,
        typer.Argument(
            help="Data: .npy, .npz, .mat, .rda, .rds, HDF5, NetCDF, Zarr, a table in CSV or xlsx, "
            "TIFF, .tns, or a directory of matrices or images.",
            metavar="FILE",
            readable=False,
        ),
    ]
    variable: Annotated[
        str | None,
        typer.Option(
            help="The array, sheet or value column. [default: the array of highest order]"
        ),
    ] = None
    index: Annotated[
        list[str] | None, typer.Option(help=f"The table's columns that are modes, {COLUMN_SYNTAX}.")
    ] = None
    values: Annotated[
        list[str] | None,
        typer.Option(
            help=f"The table's columns of values, {COLUMN_SYNTAX}. Several form a last mode."
        ),
    ] = None
    axes: Annotated[
        bool | None,
        typer.Option(
            "--axes/--no-axes", help="Whether the table's first row and column are labels."
        ),
    ] = None
    absent: Annotated[
        str | None,
        typer.Option(
            help="The value of an entry that has no row: missing or zero. "
            "[default: missing in a table, zero in .tns]"
        ),
    ] = None
    decimal: Annotated[
        str | None, typer.Option(help="The decimal mark, if it cannot be detected.")
    ] = None
    encoding: Annotated[str | None, typer.Option(help="The text encoding. [default: utf-8]")] = None
    drop_excluded: Annotated[
        bool,
        typer.Option(
            "--drop-excluded", help="Drop the slices that a PLS_Toolbox dataset excludes."
        ),
    ] = False
    ragged: Annotated[
        str | None,
        typer.Option(
            help="The mode along which files or sheets may differ in size.", metavar="MODE"
        ),
    ] = None

    def read_tensor(self, lazy: bool | None = None) -> "polyad.LabelledTensor":
        """Read `file` by `polyad.load`, passing `lazy` and the options that were given."""
        load_kwargs = drop_none_values(**vars(self))
        del load_kwargs["file"]
        if self.ragged:
            load_kwargs["ragged"] = parse_mode(self.ragged)
        return polyad.load(self.file, lazy=lazy, **load_kwargs)


@dataclass(frozen=True)
class BackendOptions(OptionGroup):
    """The Dask scheduler or the PyTorch device to compute on. By default neither is used."""

    is_cp_input = True

    scheduler: Annotated[
        str | None,
        typer.Option(
            help="Keep the data on disk, and use this Dask scheduler: threads, processes or a "
            "cluster's address."
        ),
    ] = None
    device: Annotated[
        str | None, typer.Option(help="Compute on this PyTorch device, such as cuda.")
    ] = None

    def load_tensor(self, input_options: InputOptions) -> "polyad.LabelledTensor":
        """Validate these options and read the input, lazily if there is a `scheduler`."""
        from polyad.models.device import Device  # noqa: PLC0415 (--help must not import NumPy)

        if self.scheduler and self.device:
            raise InputError("Give either --scheduler or --device, and not both.")
        if self.device is not None:
            Device.from_torch_name(self.device)  # Rejects an invalid name before a slow read.
        if self.scheduler is not None:
            _configure_dask_scheduler(self.scheduler)
        return input_options.read_tensor(lazy=True if self.scheduler else None)

    def move_to_device(self, X: "polyad.LabelledTensor") -> "polyad.LabelledTensor":
        """Return `X` with its dense data copied to `device`, or unchanged if that is None."""
        import numpy as np  # noqa: PLC0415

        from polyad.models.device import Device  # noqa: PLC0415

        if self.device is None:
            return X
        if not isinstance(X.data, np.ndarray):
            raise InputError(
                "--device takes only dense data that fits in memory, but the input was read as "
                f"{type(X.data).__name__}."
            )
        return replace(X, data=Device.from_torch_name(self.device).copy_to_device(X.data))


def _configure_dask_scheduler(scheduler: str) -> None:
    """Make `scheduler` Dask's default: a local scheduler's name, or a cluster's address."""
    from polyad.checks import import_optional  # noqa: PLC0415

    if scheduler in ("threads", "processes", "synchronous"):
        import_optional("dask").config.set(scheduler=scheduler)
    elif ":" in scheduler:
        atexit.register(import_optional("distributed").Client(scheduler).close)
    else:
        raise InputError(
            "--scheduler must be threads, processes, synchronous or the address of a cluster, "
            f"but is {scheduler!r}."
        )
