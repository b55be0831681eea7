"""Score new samples with a saved CP fit, after the preprocessing that its data had."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import polyad
from polyad.cli.job import Job
from polyad.errors import InputError
from polyad.fitting.tables import build_slice_table
from polyad.io.csv_tables import write_csv
from polyad.io.manifests import add_manifest_writer
from polyad.models.labeled import align_to_layout
from polyad.models.layout import Layout
from polyad.summary import Summary, escape_unprintable, format_count, format_list

# The keys under which `polyad.eem` records its corrections. Scoring does not apply these, so new
# samples must already have had the same ones as the fit's data.
EEM_CORRECTION_STEPS = (
    "emission correction",
    "excitation correction",
    "blank",
    "inner filter",
    "Raman units",
    "scatter",
)
MAX_PRINTED_ROWS = 40  # A longer table is truncated when printed, but not when saved.


def load_cp_fit(path: Path) -> polyad.CPFit:
    """Load the saved result at `path`, and raise an `InputError` unless it is a CP fit."""
    fit = polyad.load_fit(path)
    if not isinstance(fit, polyad.CPFit):
        raise InputError(
            f"{path} contains a {type(fit).__name__}, but scoring samples needs a CP fit."
        )
    return fit


@dataclass(frozen=True)
class ScoredSamples:
    """The scores of I new samples under a CP fit of rank R.

    Attributes:
        fit: The fit whose loadings were used.
        layout: The layout of the new samples, after preprocessing.
        mode: The mode of the samples.
        scores: (I, R), with NaN where the sample's observed entries do not determine one.
        squared_errors: (I,): the squared norm of each sample's residual.
    """

    fit: polyad.CPFit
    layout: Layout
    mode: int
    scores: Any
    squared_errors: Any

    @classmethod
    def from_fit(cls, fit: polyad.CPFit, X: polyad.LabelledTensor, mode: int) -> "ScoredSamples":
        """Crop, centre and scale `X` like the data of `fit`, and score its slices along `mode`.

        `X` may be a single sample, which lacks that mode.
        """
        _require_same_eem_steps(fit.layout, X)
        if len(X.shape) == len(fit.layout.shape) - 1:
            X = _insert_sample_mode(X, fit.layout, mode)
        X = align_to_layout(fit.layout, X, mode)
        X = _crop_to_layout(X, fit.layout, mode)
        preprocessing = polyad.Preprocessing.of(fit)
        if preprocessing:
            X = preprocessing.apply(X, mode=mode)
        return cls(
            fit=fit,
            layout=Layout.from_data(X, X.shape),
            mode=mode,
            scores=fit.transform(X, mode),
            squared_errors=fit.residuals(X, mode),
        )

    def to_fit(self) -> polyad.CPFit:
        """Return a copy of `fit` with the new samples' scores as its factor in the sample mode."""
        factors = list(self.fit.model.factors)
        factors[self.mode] = np.nan_to_num(self.scores)
        unobserved = dict(self.fit.layout.unobserved)
        unobserved[self.mode] = tuple(np.flatnonzero(np.isnan(self.squared_errors)).tolist())
        layout = replace(
            self.layout,
            unobserved={mode: indices for mode, indices in unobserved.items() if indices},
        )
        return replace(self.fit, model=polyad.CPModel(None, factors), layout=layout)

    def build_score_table(self) -> pd.DataFrame:
        """Return `scores` as a table that is indexed by the samples' labels."""
        return build_slice_table(self.layout, self.mode, self.scores)

    def write_outputs(
        self, job: Job, values: pd.DataFrame, *, column_prefix: str, json_key: str
    ) -> None:
        """Print `values` with the samples' squared errors, and save them as CSV if `job` has --out.

        Args:
            job: The command's outputs.
            values: The scores or the Fmax: a row for each sample and a column for each component.
            column_prefix: Prepended to the names of those columns.
            json_key: The key of `values` in the JSON output.
        """
        table = values.add_prefix(column_prefix).assign(squared_error=self.squared_errors)
        json_fields = {
            "samples": table.index.to_numpy(),
            json_key: values.to_numpy(),
            "squared_errors": self.squared_errors,
        }
        writers = None
        if job.output_path is not None:
            writers = add_manifest_writer(
                job.output_path, {job.output_path: partial(write_csv, table)}
            )
        title = f"{format_count(len(table), 'sample')}, scored by a fit of rank {self.fit.rank}"
        job.write_outputs([summarize_table(title, table)], json_fields, extra_writers=writers)


def _require_same_eem_steps(fit_layout: Layout, X: polyad.LabelledTensor) -> None:
    """Raise an `InputError` unless `X` and `fit_layout` record the same `EEM_CORRECTION_STEPS`."""
    differing_steps = sorted(
        step for step in EEM_CORRECTION_STEPS if (step in fit_layout.reading) != (step in X.reading)
    )
    if differing_steps:
        raise InputError(
            "The new samples and the fit's data differ in these corrections: "
            f"{format_list(differing_steps)}. Score scans with polyad eem --fit, and the options "
            "that made the fit."
        )


def _insert_sample_mode(
    X: polyad.LabelledTensor, fit_layout: Layout, mode: int
) -> polyad.LabelledTensor:
    """Return the single sample `X` with an added `mode` of size 1, labelled by its file's stem.

    Unless its modes already have the names of the other modes of `fit_layout`, they get those
    names in order.
    """
    other_dims = [dim for index, dim in enumerate(fit_layout.dims) if index != mode]
    dims = list(X.dims) if set(X.dims) == set(other_dims) else other_dims
    coords = {
        new_dim: X.coords[old_dim]
        for new_dim, old_dim in zip(dims, X.dims, strict=True)
        if old_dim in X.coords
    }
    sample_dim = fit_layout.dims[mode]
    coords[sample_dim] = np.array([X.source.stem if X.source else 0])
    dims.insert(mode, sample_dim)
    data = np.expand_dims(np.asarray(X), mode)
    return replace(X, data=data, dims=tuple(dims), coords=coords, is_incomplete=False)


def _crop_to_layout(
    X: polyad.LabelledTensor, fit_layout: Layout, sample_mode: int
) -> polyad.LabelledTensor:
    """Select the coordinates of `fit_layout` in each non-sample mode in which `X` is longer."""
    for mode, dim in enumerate(fit_layout.dims):
        if mode == sample_mode or dim not in fit_layout.coords or dim not in X.dims:
            continue
        if X.shape[X.dims.index(dim)] > fit_layout.shape[mode]:
            X = X.sel({dim: fit_layout.coords[dim]})
    return X


def summarize_table(title: str, table: pd.DataFrame) -> Summary:
    """Return a `Summary` of the first `MAX_PRINTED_ROWS` rows of a numeric `table`, to 4 digits."""
    header = escape_unprintable(table.index.name), *map(str, table.columns)
    rows = [
        (escape_unprintable(label), *(f"{value:.4g}" for value in values))
        for label, *values in table[:MAX_PRINTED_ROWS].itertuples()
    ]
    notes = []
    if len(table) > MAX_PRINTED_ROWS:
        notes.append(f"The first {MAX_PRINTED_ROWS} are shown. --out with .csv writes all.")
    return Summary(title, {}, notes, [header, *rows])
