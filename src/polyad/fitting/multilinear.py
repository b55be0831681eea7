"""`MultilinearFit`, the base class of CP and Tucker fits, which have one factor for each mode."""

import warnings
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from polyad.algebra import Array
from polyad.checks import require_memory, validate_entry_indices
from polyad.errors import MisfitWarning
from polyad.fitting.records import Record
from polyad.fitting.results import Fit, SquaredErrorMixin, read_start_errors
from polyad.fitting.score_errors import FittedSamples, find_undetermined_scores
from polyad.fitting.scoring import NewSamples, compute_score_grams
from polyad.fitting.tables import build_slice_table
from polyad.models.cp import CPModel
from polyad.models.layout import Layout
from polyad.models.tucker import TuckerModel, is_large_implicit_identity
from polyad.summary import format_count, format_list
from polyad.threads import thread_budget

if TYPE_CHECKING:
    import pandas as pd

ModelT = TypeVar("ModelT", CPModel, TuckerModel)

MAX_LISTED_MISFITS = 8
"""The number of samples that a `MisfitWarning` names, which keeps its message short."""


@dataclass(frozen=True, eq=False, repr=False)
class FinishedStart(SquaredErrorMixin, Generic[ModelT]):
    """The final model of one start, with its error ‖X − M‖ / ‖X‖ and the data's norm ‖X‖."""

    model: ModelT
    relative_error: float
    norm: float

    def __repr__(self) -> str:
        return f"FinishedStart(relative_error={self.relative_error:.6g})"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MultilinearFit(Fit, Generic[ModelT]):
    """The base class of CP and Tucker fits. It unpacks as (weights or core, factors).

    Attributes:
        model: The fitted model.
        history: The relative error after each iteration. All but the last include a given ridge.
        ridge_reason: Why and how the ridge was chosen, for display. Empty if it was not chosen.
        is_weighted: Whether the errors and the norm are under `entry_weights`.
        starts: The final model of each finished start. The first is `model`. The others were
            solved only accurately enough to be compared, and no ridge was chosen for them. A fit
            that version 0.1.0 saved has none.
        means: The means that a command subtracted from the data, which broadcast to its shape.
            `transform` does not subtract them.
        sample_mode: The mode that a command treated as the sample mode.
    """

    model: ModelT
    ridge_reason: str = ""
    is_weighted: bool = False
    starts: tuple[FinishedStart[ModelT], ...] = ()
    means: Array | None = None
    sample_mode: int | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the data."""
        return self.model.shape

    @property
    def dims(self) -> tuple[str, ...]:
        """The name of each mode."""
        return self.layout.dims

    @property
    def unobserved(self) -> dict[int, tuple[int, ...]]:
        """The indices of unobserved slices, by mode. Their factor rows are zero, unless fixed."""
        return dict(self.layout.unobserved)

    @property
    def factors(self) -> list[Any]:
        """The model's factors, read-only. Unpack the fit for copies that can be changed."""
        return [self.layout.convert_to_input_backend(factor) for factor in self.model.factors]

    def __iter__(self) -> Iterator[Any]:
        """Yield the weights or core, and then the list of factors, on the input's device."""
        coefficients, factors = self.model
        yield self.layout.convert_to_input_backend(coefficients)
        yield [self.layout.convert_to_input_backend(factor) for factor in factors]

    def __len__(self) -> int:
        return 2

    def __getitem__(self, index: int) -> Any:
        return tuple(self)[index]

    def to_tensor(self) -> Any:
        """Return the model as a dense tensor of the data's shape."""
        return self.layout.convert_to_input_backend(self.model.to_tensor())

    def predict(self, indices: Any) -> Any:
        """Return the entries of the model at `indices`, without forming the dense tensor.

        Args:
            indices: A tuple with an array of indices for each mode, as `np.nonzero` gives, or an
                array with a row for each entry and a column for each mode.

        Returns:
            The values, with NaN in any slice that had no observed entry.
        """
        mode_indices = validate_entry_indices(indices, self.shape)
        values = self.model.entries(mode_indices.reshape(len(mode_indices), -1))
        values = values.reshape(mode_indices.shape[1:])
        for mode, unobserved_slices in self.layout.unobserved.items():
            values[np.isin(mode_indices[mode], unobserved_slices)] = np.nan
        return self.layout.convert_to_input_backend(values)

    def scores(self, mode: int | str = 0) -> Any:
        """Return the (Iₙ, Rₙ) factor of `mode`, with each column scaled by its component's norm.

        The rows of unobserved slices are NaN.
        """
        scores = self._build_output_factor(self.layout.resolve_mode(mode), is_weighted=True)
        return self.layout.convert_to_input_backend(scores)

    def transform(
        self, X: Any, mode: int | str = 0, *, mask: Any = None, entry_weights: Any = None
    ) -> Any:
        """Return the scores that best fit new samples, with the other modes' factors fixed.

        The mode's constraint and the ridge apply, and missing values are ignored. For the data and
        weights that were fitted, this is `scores(mode)`, to within `tol`, wherever it is not NaN.

        Args:
            X: The samples, with the shape of the fitted data in every mode but `mode`.
            mode: The sample mode, by number or name.
            mask: True where X was observed.
            entry_weights: Non-negative weights that broadcast to X.

        Returns:
            An array of shape (n_samples, Rₙ). A score is NaN if the observed entries and their
            weights do not determine it: its estimated error is above 10%, and above three times
            that of a typical fitted sample.

        Raises:
            InputError: If X has another shape or other coordinates in the other modes, or the
                mode's constraint couples the samples.

        Warns:
            MisfitWarning: If samples have far larger residuals than the fitted data had.
        """
        with thread_budget.acquire_threads():
            samples = self._validate_samples(X, mode, mask, entry_weights)
            scores, squared_errors = self._score_samples(samples)
            if self.specification.is_least_squares:  # Other losses allow large squared errors.
                self._warn_of_misfits(samples, squared_errors)
            if not samples.data.problem.is_complete:
                is_undetermined = self._find_undetermined_scores(
                    samples, scores, squared_errors, is_weighted=entry_weights is not None
                )
                scores = np.where(is_undetermined, np.nan, scores)
            scores = samples.unscale_values(scores)
        dtype = np.result_type(samples.data.dtype, self.model.dtype)
        return samples.data.layout.convert_to_input_backend(scores.astype(dtype))

    def residuals(
        self, X: Any, mode: int | str = 0, *, mask: Any = None, entry_weights: Any = None
    ) -> Any:
        """Return each sample's squared error over its observed entries, at its `transform` scores.

        The arguments are those of `transform`, and the result has shape (n_samples,). It is
        defined even if some scores are undetermined, and NaN only if nothing is observed.
        """
        with thread_budget.acquire_threads():
            samples = self._validate_samples(X, mode, mask, entry_weights)
            _, scaled_errors = self._score_samples(samples)
            squared_errors = (
                samples.unscale_values(scaled_errors, power=2) * samples.data.weight_scale
            )
        return samples.data.layout.convert_to_input_backend(squared_errors)

    def to_dataframe(self, mode: int | str = 0, *, weighted: bool = False) -> "pd.DataFrame":
        """Return the factor of `mode`, or with `weighted` its scores, indexed by coordinate."""
        mode_index = self.layout.resolve_mode(mode)
        factor = self._build_output_factor(mode_index, is_weighted=weighted)
        return build_slice_table(self.layout, mode_index, factor)

    def _build_output_factor(self, mode: int, *, is_weighted: bool) -> Array:
        """Return a copy of the factor of `mode`, with NaN in the rows of unobserved slices.

        With `is_weighted`, each column is multiplied by the norm of its component.
        """
        self._require_factor_memory(mode)
        scales = self._compute_component_norms(mode) if is_weighted else 1
        return self.layout.mask_unobserved(mode, self.model.factors[mode] * scales)

    def _require_factor_memory(self, *modes: int) -> None:
        """Raise InputError unless dense copies of the factors of `modes`, or all, fit in memory."""
        n_bytes = sum(self.model.factors[n].nbytes for n in modes or range(len(self.shape)))
        require_memory(
            "Copying the factors", 4 * n_bytes, "The scores of an untruncated mode are in the core."
        )

    def _validate_samples(
        self, X: Any, mode: int | str, mask: Any, entry_weights: Any = None
    ) -> NewSamples:
        """Validate the arguments of `transform` against the layout of the fitted data."""
        return NewSamples.from_input(
            X, mask, self.layout, self.layout.resolve_mode(mode), self.model.dtype, entry_weights
        )

    def _estimate_noise_std(self) -> float:
        """Return the root of the fit's squared error per residual degree of freedom."""
        residual_dof = prod(self.shape) - self.layout.n_missing - self.model.n_parameters
        return float(self.relative_error * self.norm / max(residual_dof, 1) ** 0.5)

    def _find_undetermined_scores(
        self, samples: NewSamples, scores: Array, squared_errors: Array, *, is_weighted: bool
    ) -> Array:
        """Return True for each of `scores` that incomplete or weighted `samples` do not determine.

        `scores` and `squared_errors` are those of `_score_samples`.
        """
        complete_gram, gram_batches = compute_score_grams(samples, self.model)
        fitted = self._describe_fitted_samples(samples, complete_gram, is_weighted=is_weighted)
        discounts_outliers = self.specification.get_loss_type().discounts_outliers
        sample_errors = None if discounts_outliers else squared_errors
        return find_undetermined_scores(
            samples, fitted, complete_gram, gram_batches, scores, sample_errors
        )

    def _describe_fitted_samples(
        self, samples: NewSamples, complete_gram: Array, *, is_weighted: bool
    ) -> FittedSamples:
        """Return the statistics of the fit along the mode of `samples`, which may be weighted.

        `complete_gram` is the Gram matrix of the scores of a complete, unweighted sample.
        """
        mode = samples.mode
        observed_shape = [
            size - len(self.layout.unobserved.get(n, ())) for n, size in enumerate(self.shape)
        ]
        observed_fraction = (prod(self.shape) - self.layout.n_missing) / prod(observed_shape)
        score_norms = abs(self._compute_component_norms(mode)).astype(float)
        mean_weight = observed_fraction / samples.data.whitening.variance
        if self.is_weighted and 0 < self.relative_error < 1:
            # The weights are not stored. Their mean is the model's weighted over its plain energy.
            relative_scores = self.model.factors[mode] * (score_norms / self.norm)
            energy = np.vdot(relative_scores, relative_scores @ complete_gram.T).real
            mean_weight = (1 - self.relative_error**2) / (float(energy) or 1)
        return FittedSamples(
            score_norms=score_norms,
            count=observed_shape[mode],
            parameter_count=max(self.model.n_parameters / len(score_norms) - self.shape[mode], 0),
            observed_fraction=observed_fraction,
            mean_weight=mean_weight,
            noise_std=getattr(self, "scale", None) or self._estimate_noise_std(),
            ridge=self.ridge,
            has_comparable_weights=self.is_weighted and is_weighted,
        )

    def _warn_of_misfits(self, samples: NewSamples, squared_errors: Array) -> None:
        """Emit a `MisfitWarning` for the samples whose `squared_errors` are far above the noise.

        The noise is estimated from the fit's error, corrected for its degrees of freedom.
        """
        n_observed = prod(self.shape) - self.layout.n_missing
        residual_dof = n_observed - self.model.n_parameters
        if residual_dof <= 0:  # Such a fit is exact whatever the noise.
            return
        corrected_error = self.relative_error * (n_observed / residual_dof) ** 0.5
        noise_std = self._estimate_noise_std()
        misfit_indices = samples.find_misfits(squared_errors, noise_std, corrected_error)
        if len(misfit_indices):
            labels = samples.data.layout.get_coordinates(samples.mode)[misfit_indices]
            message = (
                f"The model does not hold for {format_count(len(labels), 'sample')}: "
                f"{format_list(labels, MAX_LISTED_MISFITS)}. The residuals are far above those of "
                "the fit, so a component may be missing, which biases the scores. Fit old and new "
                "samples together, as calibrate does."
            )
            warnings.warn(MisfitWarning(message), stacklevel=3)

    def _get_dataset_attributes(self) -> dict[str, Any]:
        """Return the relative error and the status, as attributes of an `xarray.Dataset`."""
        return {"relative_error": self.relative_error, "status": str(self.status)}

    @abstractmethod
    def _compute_component_norms(self, mode: int) -> Array:
        """Return, for each column of the factor of `mode`, the norm of its part of the model."""

    @abstractmethod
    def _score_samples(self, samples: NewSamples) -> tuple[Array, Array]:
        """Return the (n_samples, Rₙ) best scores and the squared errors, in the problem's scale."""

    def _format_error_fields(self) -> dict[str, str]:
        """Return the summary's fields on the layout, the errors, the status and any ridge."""
        fields = self.layout.get_summary_fields()
        fields |= self._format_accuracy_and_status()
        if self.is_weighted:
            fields["squared error"] += ", under the entry weights"
        if self.ridge:
            fields["ridge"] = f"{self.ridge:.3g}, {self.ridge_reason or 'as given'}"
        return fields

    def to_tables(self) -> list[tuple[str, "pd.DataFrame"]]:
        """Return the named tables of the loadings, the weights or core, and the scores.

        Modes whose factor is a large implicit identity are omitted.
        """
        modes = [
            mode
            for mode, factor in enumerate(self.model.factors)
            if not is_large_implicit_identity(factor)
        ]
        tables = [("loading", self.to_dataframe(mode).add_prefix("loading_")) for mode in modes]
        tables.append(self._build_coefficient_table())
        for mode in modes:
            tables.append(("score", self.to_dataframe(mode, weighted=True).add_prefix("score_")))
        return tables

    @abstractmethod
    def _build_coefficient_table(self) -> tuple[str, "pd.DataFrame"]:
        """Return the heading and the table of the weights or the core."""

    def get_export_factors(self) -> tuple[Array, ...]:
        """Return the model's factors, as NumPy arrays of shape (Iₙ, Rₙ)."""
        return tuple(self.model.factors)

    def to_export_record(self) -> Record:
        """Return the base record plus the model's arrays, the ridge and any centring means."""
        header = {
            "ridge": self.ridge,
            "is_weighted": self.is_weighted,
            "sample_mode": self.sample_mode,
        }
        arrays = self._get_model_arrays(self.model)
        if self.means is not None:
            arrays["means"] = self.means
        return super().to_export_record() | Record(header, arrays)

    def to_record(self) -> Record:
        """Return the base record plus the ridge's reason, and each start's error and model."""
        header = {
            "ridge_reason": self.ridge_reason,
            "start_errors": [start.relative_error for start in self.starts],
        }
        arrays = {
            f"start_{index}_{name}": array
            for index, start in enumerate(self.starts[1:], start=1)
            for name, array in self._get_model_arrays(start.model).items()
        }
        return super().to_record() | Record(header, arrays)

    @classmethod
    def _read_fields(cls, record: Record, layout: Layout) -> dict[str, Any]:
        """Read the constructor's arguments from `record`, adding the model and its starts."""
        fields = super()._read_fields(record, layout)
        ranks = fields["specification"].ranks
        model = cls._read_model(record, "", layout.shape, ranks)
        starts = []
        for index, relative_error in enumerate(read_start_errors(record)):
            start_model = model
            if index > 0:  # In a search for the ranks, other starts may have other ranks.
                any_ranks = (None,) * len(ranks)
                start_model = cls._read_model(record, f"start_{index}_", layout.shape, any_ranks)
            starts.append(FinishedStart(start_model, relative_error, fields["norm"]))
        return fields | {
            "model": model,
            "ridge_reason": record.read_field("ridge_reason", str, "text"),
            "is_weighted": record.read_field("is_weighted", bool, "true or false"),
            "starts": tuple(starts),
            "means": record.arrays.get("means"),
            "sample_mode": record.read_optional_field("sample_mode", layout.resolve_mode, "a mode"),
        }

    @staticmethod
    @abstractmethod
    def _get_model_arrays(model: ModelT) -> dict[str, Array]:
        """Return the arrays that store `model`, by name."""

    @staticmethod
    @abstractmethod
    def _read_model(
        record: Record, prefix: str, shape: tuple[int, ...], ranks: tuple[int | None, ...]
    ) -> ModelT:
        """Read the model whose arrays in `record` have names that begin with `prefix`.

        They are validated against the data's `shape` and against `ranks`, where None matches any.
        """


def solve_raw_scores(fit: MultilinearFit[Any], X: Array, mode: int) -> Array:
    """Return the scores of `fit.transform(X, mode)`, undetermined ones included, and never warn.

    The model that they give is unique at the observed entries of `X`.
    """
    with thread_budget.acquire_threads():
        samples = fit._validate_samples(X, mode, None)
        return samples.unscale_values(fit._score_samples(samples)[0])
