"""`TuckerFit`, the result of `tucker`."""

from dataclasses import dataclass, replace
from math import prod
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from polyad.algebra import Array, compute_slice_squared_norms
from polyad.checks import import_optional
from polyad.errors import DegeneracyWarning
from polyad.fitting.multilinear import MultilinearFit
from polyad.fitting.records import Record, parse_integers
from polyad.fitting.score_errors import find_undetermined_scores
from polyad.fitting.scoring import (
    NewSamples,
    compute_score_grams,
    iter_slice_core_grams,
    solve_slice_cores,
    solve_tucker_scores,
)
from polyad.fitting.tables import build_factor_dataset, build_long_table, build_range_index
from polyad.models.tucker import TuckerModel
from polyad.solvers.loop import Status
from polyad.summary import Summary, format_shape
from polyad.threads import thread_budget

if TYPE_CHECKING:
    import pandas as pd

MAX_TESTED_CORE_SIZE = 1024
"""The largest core of a sample in which undetermined entries are sought, at a cubic cost."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TuckerFit(MultilinearFit[TuckerModel]):
    """A Tucker model with orthonormal factors. It unpacks as `core, factors`."""

    # The attributes that --json prints, in order.
    json_fields: ClassVar[tuple[str, ...]] = (
        "ranks", "shape", "relative_error", "squared_error", "norm", "status", "converged",
        "n_iter", "history", "ridge", "compression", "core", "factors",
    )  # fmt: skip

    kind = "tucker"
    model_name = "Tucker"

    @property
    def ranks(self) -> tuple[int, ...]:
        """The shape of the core."""
        return self.model.ranks

    @property
    def core(self) -> Any:
        """The core, read-only."""
        return self.layout.convert_to_input_backend(self.model.core)

    @property
    def compression(self) -> float:
        """The compression ratio: the entries of the data per stored entry of the model."""
        return prod(self.shape) / self.model.n_stored

    def to_xarray(self) -> Any:
        """Return an `xarray.Dataset` of `core`, and of `factor_<name>` for each mode."""
        self._require_factor_memory()
        component_dims = [f"{name}_component" for name in self.dims]
        return build_factor_dataset(
            self.layout,
            self.model.factors,
            component_dims,
            "core",
            self.model.core,
            **self._get_dataset_attributes(),
        )

    def compress(self, X: Any, mode: int | str = 0, *, mask: Any = None) -> Any:
        """Return the least-squares core of each new sample, with the other modes' factors fixed.

        Args:
            X: The samples, with the shape of the fitted data in every mode but `mode`.
            mode: The sample mode, by number or name.
            mask: True where X was observed.

        Returns:
            An array of shape `ranks`, except that `mode` runs over the samples. A sample with
            nothing observed is NaN. So is an entry that the sample does not determine, as in
            `transform`, if its core has at most 1,024 entries.
        """
        with thread_budget.acquire_threads():
            samples = self._validate_samples(X, mode, mask)
            cores, bases = solve_slice_cores(samples, self.model)
            cores = self._mask_undetermined_entries(samples, cores, bases)
        dtype = np.result_type(samples.data.dtype, self.model.dtype)
        cores = samples.unscale_values(np.moveaxis(cores, samples.mode, 0))
        cores = np.moveaxis(cores, 0, samples.mode)
        return samples.data.layout.convert_to_input_backend(cores.astype(dtype))

    def _mask_undetermined_entries(
        self, samples: NewSamples, cores: Array, bases: dict[int, Array]
    ) -> Array:
        """Return the `cores` of `samples` in `bases`, with NaN where they are undetermined.

        The entries are tested as scores, whose typical size is their RMS in the fitted samples.
        """
        problem = samples.data.problem
        mode = samples.mode
        core_size = cores.size // cores.shape[mode]
        if problem.is_complete or core_size > MAX_TESTED_CORE_SIZE:
            return cores
        score_gram, _ = compute_score_grams(samples, self.model)
        fitted = self._describe_fitted_samples(samples, score_gram, is_weighted=False)
        fitted = replace(
            fitted,
            score_norms=np.full(core_size, np.hypot.reduce(fitted.score_norms) / core_size**0.5),
            parameter_count=sum(basis.size for basis in bases.values()) / core_size,
            ridge=0.0,
        )
        sample_cores = np.moveaxis(cores, mode, 0)
        is_undetermined = find_undetermined_scores(
            samples,
            fitted,
            np.eye(core_size),
            iter_slice_core_grams(samples, bases),
            sample_cores.reshape(-1, core_size),
            problem.compute_tucker_slice_losses(cores, bases, mode),
        )
        sample_cores = np.where(is_undetermined.reshape(sample_cores.shape), np.nan, sample_cores)
        return np.moveaxis(sample_cores, 0, mode)

    def _compute_component_norms(self, mode: int) -> Array:
        """Return the norm of each of the core's slices along `mode`."""
        scale = abs(self.model.core).max() or 1  # Prevents overflow and underflow in the squares.
        squared_norms = compute_slice_squared_norms(self.model.core / scale, mode)
        return np.asarray(scale * np.sqrt(squared_norms))

    def _score_samples(self, samples: NewSamples) -> tuple[Array, Array]:
        """Return the samples' scores under the fit's ridge, and each one's squared error."""
        scores, core, bases = solve_tucker_scores(samples, self.model, self.ridge)
        return scores, samples.data.problem.compute_tucker_slice_losses(core, bases, samples.mode)

    def get_warnings(self) -> list[Warning]:
        """Return the warning of divergence in missing entries, or of non-convergence, if any."""
        if self.status is not Status.DEGENERATE:
            return super().get_warnings()
        ridge_note = f" A ridge of {self.ridge:.3g} keeps this model bounded." if self.ridge else ""
        message = (
            f"At ranks {self.ranks} the least-squares model grows without bound where X is "
            f"missing.{ridge_note} The reported error on the observed entries is correct, but do "
            "not rely on the values that it fills in. Try lower ranks."
        )
        return [DegeneracyWarning(message)]

    def to_tensorly(self) -> Any:
        """Return the model as a TensorLy `TuckerTensor`. TensorLy must be installed."""
        self._require_factor_memory()
        tensorly = import_optional("tensorly")
        factors = [tensorly.tensor(factor) for factor in self.model.factors]
        return tensorly.tucker_tensor.TuckerTensor((tensorly.tensor(self.model.core), factors))

    def build_summary(self) -> Summary:
        """Return the summary: the ranks, errors, number of stored entries and warnings."""
        size_text = f"{self.model.n_stored:,} (the data has {self.compression:.3g} times as many)"
        return Summary(
            f"Tucker fit of ranks {self.ranks} to a {format_shape(self.shape)} tensor",
            {**self._format_error_fields(), "stored numbers": size_text},
            [str(warning) for warning in self.get_warnings()],
        )

    def _build_coefficient_table(self) -> tuple[str, "pd.DataFrame"]:
        """Return "core", and a long-format DataFrame with a row for each entry of the core."""
        axes = [
            build_range_index(rank, dim) for rank, dim in zip(self.ranks, self.dims, strict=True)
        ]
        return build_long_table("core", self.model.core, axes)

    def to_export_record(self) -> Record:
        """Return the base record plus `whole_modes`, the modes that are not truncated."""
        return super().to_export_record() | Record({"whole_modes": self.model.whole_modes})

    @staticmethod
    def _get_model_arrays(model: TuckerModel) -> dict[str, Array]:
        """Return the core as "core", and each truncated mode's factor as "factor_<mode>"."""
        factors = {f"factor_{mode}": basis for mode, basis in model.bases.items()}
        return {"core": model.core} | factors

    @staticmethod
    def _read_model(
        record: Record, prefix: str, shape: tuple[int, ...], ranks: tuple[int | None, ...]
    ) -> TuckerModel:
        """Return the `TuckerModel` whose core and factors `record` stores under `prefix`."""
        untruncated_modes = record.read_field("whole_modes", parse_integers, "a list of modes")
        core_shape = tuple(
            size if mode in untruncated_modes else ranks[mode] for mode, size in enumerate(shape)
        )
        core = record.read_array(f"{prefix}core", core_shape)
        factors = [
            None
            if mode in untruncated_modes
            else record.read_array(f"{prefix}factor_{mode}", (size, core.shape[mode]))
            for mode, size in enumerate(shape)
        ]
        return TuckerModel(core, factors)
