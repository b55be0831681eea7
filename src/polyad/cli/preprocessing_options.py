"""The options that exclude samples from, crop, centre and scale a command's input."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

import typer

import polyad
from polyad.cli.options import OptionGroup, parse_mode, parse_mode_assignment
from polyad.errors import InputError


@dataclass(frozen=True)
class PreparedData:
    """A preprocessed tensor that is ready to fit.

    Attributes:
        X: The tensor.
        sample_mode: The index of the mode of the samples.
        means: The means that centring subtracted, or None without centring.
        modified_modes: The modes along which samples were excluded, or X was centred or scaled.
    """

    X: "polyad.LabelledTensor"
    sample_mode: int
    means: Any = None
    modified_modes: tuple[int, ...] = ()

    @property
    def layout(self) -> Any:
        """The `Layout` of `X`: its shape and labels."""
        from polyad.models.layout import Layout  # noqa: PLC0415 (--help must not import NumPy)

        return Layout.from_data(self.X, self.X.shape)

    def attach_preprocessing(self, fit: Any) -> Any:
        """Return a copy of `fit` with `means` and `sample_mode`, for scoring new samples."""
        return replace(fit, means=self.means, sample_mode=self.sample_mode)


@dataclass(frozen=True)
class SelectionOptions(OptionGroup):
    """The options that exclude samples, crop modes and scale slices, applied in that order."""

    exclude: Annotated[
        list[str] | None,
        typer.Option(help="Samples to exclude, as a,b,c. Unnamed samples are indexed from 0."),
    ] = None
    crop: Annotated[
        list[str] | None,
        typer.Option(
            help="Keep a range of coordinates, ends included, as emission=300:550 or time=2:.",
            metavar="MODE=LOW:HIGH",
        ),
    ] = None
    scale_within: Annotated[
        str | None,
        typer.Option(help="Scale this mode's slices to equal magnitude.", metavar="MODE"),
    ] = None

    def parse_excluded_names(self, labels: Any) -> list[str]:
        """Return the sample names in --exclude, whose values are comma-separated lists.

        A value that equals one of the sample `labels` is not split, since a label may contain a
        comma. Likewise, only names that are not labels are stripped of surrounding spaces.
        """
        known_names = set(map(str, labels))
        names: list[str] = []
        for text in self.exclude or ():
            names += [text] if text in known_names else text.split(",")
        return [name if name in known_names else name.strip() for name in names]

    def prepare_data(self, X: "polyad.LabelledTensor") -> PreparedData:
        """Exclude samples from `X`, then crop and scale it, using the default sample mode.

        The steps are recorded in the `reading` attribute of the returned tensor, `PreparedData.X`.
        """
        return self._apply_preprocessing(X, sample_mode_text=None, center_across=None)

    def _apply_preprocessing(
        self, X: "polyad.LabelledTensor", sample_mode_text: str | None, center_across: str | None
    ) -> PreparedData:
        """Exclude samples from `X`, and then crop, centre and scale it.

        Args:
            X: The tensor as it was read.
            sample_mode_text: The index or name of the mode of the samples, or None for the default.
            center_across: The index or name of the mode to centre across, or None.
        """
        layout = PreparedData(X, sample_mode=0).layout
        sample_mode = layout.resolve_sample_mode(
            None if sample_mode_text is None else parse_mode(sample_mode_text)
        )
        if self.exclude:
            excluded_names = self.parse_excluded_names(layout.get_coordinates(sample_mode))
            X = X.drop_sel({sample_mode: excluded_names})
        for text in self.crop or ():
            mode, coordinate_range = _parse_crop(text)
            X = X.sel({mode: coordinate_range})

        mode_texts = {"center_across": center_across, "scale_within": self.scale_within}
        preprocess_kwargs = {name: parse_mode(text) for name, text in mode_texts.items() if text}
        modified_modes = [layout.resolve_mode(mode) for mode in preprocess_kwargs.values()]
        if self.exclude:
            modified_modes.append(sample_mode)
        means = None
        if preprocess_kwargs:
            X, preprocessing = polyad.preprocess(X, **preprocess_kwargs)
            if center_across:
                means = preprocessing.means
        return PreparedData(X, sample_mode, means, tuple(modified_modes))


def _parse_crop(text: str) -> tuple[int | str, slice]:
    """Parse a value of --crop, MODE=LOW:HIGH or MODE=LOW..HIGH, into the mode and a slice.

    The slice's limits are strings, or None where one is omitted.
    """
    mode, range_text = parse_mode_assignment("--crop", text, "emission=300:550")
    separator = ".." if ".." in range_text else ":"  # A time of day contains colons.
    limits = [limit.strip() or None for limit in range_text.split(separator)]
    if len(limits) != 2:
        raise InputError(
            f"--crop must look like emission=300:550, or for times a..b, but is {text!r}."
        )
    return mode, slice(*limits)


@dataclass(frozen=True)
class PreprocessingOptions(SelectionOptions):
    """`SelectionOptions` with a choice of sample mode, and with centring before the scaling."""

    is_cp_input = True

    mode: Annotated[
        str | None,
        typer.Option(
            help="The mode of the samples, by name or index. [default: sample, or else 0]"
        ),
    ] = None
    center_across: Annotated[
        str | None, typer.Option(help="Subtract the mean across this mode.", metavar="MODE")
    ] = None

    def prepare_data(self, X: "polyad.LabelledTensor") -> PreparedData:
        """Exclude samples from `X`, and then crop, centre and scale it as these options say."""
        return self._apply_preprocessing(X, self.mode, self.center_across)
