"""`CPFit`, the result of `cp`: its attributes, scoring, summary and serialisation."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from math import nan
from operator import index, itemgetter
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from polyad.algebra import Array
from polyad.checks import import_optional
from polyad.errors import DegeneracyWarning, InputError
from polyad.fitting.cp.constraints import build_mode_constraint
from polyad.fitting.multilinear import MultilinearFit
from polyad.fitting.records import Record
from polyad.fitting.results import read_degenerate_components
from polyad.fitting.scoring import NewSamples, solve_cp_scores
from polyad.fitting.tables import build_factor_dataset, build_long_table, build_range_index
from polyad.models.cp import CPModel
from polyad.models.layout import Layout
from polyad.problems.base import DataProblem
from polyad.solvers.constraints.vandermonde import VandermondeConstraint
from polyad.solvers.degeneracy import format_degenerate_groups
from polyad.summary import Summary, format_list, format_numbers, format_shape

if TYPE_CHECKING:
    import pandas as pd

# A relative error below this many machine epsilons is reported as an exact fit. In double
# precision, solvers stop above one epsilon, so MIN_EXACT_FIT_EPS is used in its place.
EXACT_FIT_EPS_MULTIPLE = 10
MIN_EXACT_FIT_EPS = 1e-13


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CPFit(MultilinearFit[CPModel]):
    """A fitted CP model in normal form. It unpacks as `weights, factors`.

    Attributes:
        n_starts: The number of starts that were tried. `history` is that of the best.
        degenerate_components: The groups of components that diverge and cancel, by column index.
            A group of one is a component that diverges in the missing entries of X.
        deviance: Twice the loss, minus that of a perfect fit: for "squares", the squared error. For
            other losses, `history` holds the deviance after each iteration.
        scale: For "huber", the robust standard deviation of the residuals.
        discounted: For "huber", the entries whose residual exceeds 4·`scale`, which have about a
            third of the full weight or less. It has an index array for each mode, for use as
            `X[discounted]`.
        is_coherence_limit_active: Whether `max_coherence` changed the model.
    """

    # The attributes that --json prints, in order.
    json_fields: ClassVar[tuple[str, ...]] = (
        "rank", "shape", "relative_error", "squared_error", "norm", "status", "converged", "n_iter",
        "history", "ridge", "n_starts", "constraints", "degenerate_components", "loss", "deviance",
        "scale", "discounted", "generators", "weights", "factors",
    )  # fmt: skip

    kind = "cp"
    model_name = "CP"

    n_starts: int
    degenerate_components: tuple[tuple[int, ...], ...]
    deviance: float = nan
    scale: float | None = None
    discounted: tuple[Array, ...] | None = None
    is_coherence_limit_active: bool = False

    def __post_init__(self) -> None:
        """Set `deviance` to the squared error if the loss is least squares."""
        if self.specification.is_least_squares:
            object.__setattr__(self, "deviance", self.squared_error)

    @property
    def free_columns(self) -> dict[int, tuple[int, ...]]:
        """For each partly fixed mode, the indices of the columns that were fitted."""
        return self.specification.free_columns

    @property
    def noise_covariance(self) -> Mapping[int, Array]:
        """The argument of `cp`, by mode. Functions of the fit and data whiten the data by it."""
        return self.specification.noise_covariance

    @property
    def rank(self) -> int:
        """The number of components."""
        return self.model.rank

    @property
    def weights(self) -> Any:
        """The norms of the components, descending unless a factor is fixed."""
        return self.layout.convert_to_input_backend(self.model.weights)

    @property
    def generators(self) -> dict[int, Array]:
        """For each vandermonde mode, the z of each column (1, z, z², …). NaN if its weight is 0."""
        generators = {}
        for mode in self.specification.generator_modes:
            factor_t = self.layout.drop_unobserved(mode, self.model.factors[mode]).T
            angles = VandermondeConstraint.from_layout(self.layout, mode).estimate_angles(factor_t)
            generators[mode] = np.where(self.model.weights > 0, np.exp(1j * angles), nan)
        return generators

    def to_xarray(self) -> Any:
        """Return an `xarray.Dataset` of `weights`, and of `factor_<name>` for each mode."""
        column_dims = ["component"] * len(self.shape)
        return build_factor_dataset(
            self.layout,
            self.model.factors,
            column_dims,
            "weights",
            self.model.weights,
            **self._get_dataset_attributes(),
        )

    def _compute_component_norms(self, mode: int) -> Array:
        """Return the weights, which are the components' norms for every `mode`."""
        return self.model.weights

    def _validate_samples(
        self, X: Any, mode: int | str, mask: Any, entry_weights: Any = None
    ) -> NewSamples:
        """Validate and align new samples, and whiten them by the fit's `noise_covariance`.

        Raises `InputError` if the sample mode itself has a noise covariance.
        """
        samples = super()._validate_samples(X, mode, mask, entry_weights)
        if samples.mode in self.noise_covariance:
            mode_name = self.layout.format_mode_name(samples.mode)
            raise InputError(
                f"New samples cannot be scored along {mode_name}: its noise_covariance couples "
                "its samples. Choose another mode."
            )
        return replace(samples, data=samples.data.whiten(self.noise_covariance))

    def _score_samples(self, samples: NewSamples) -> tuple[Array, Array]:
        """Return the scores (n_samples, R) under the fit's loss, and each sample's squared error.

        The other modes are fixed, and the sample mode keeps its constraint.
        """
        data = samples.data
        mode = samples.mode
        constraint = None
        if mode in self.specification.regularizers:
            mode_name = self.layout.format_mode_name(mode)
            constraint = build_mode_constraint(self.specification.regularizers[mode], mode_name)
            if not constraint.is_slice_separable:
                raise InputError(
                    f"New samples cannot be scored along {mode_name}, which is "
                    f"{constraint.name}: that constraint couples its samples. Choose another mode."
                )

        def solve_least_squares(problem: DataProblem) -> list[Array]:
            """Return the transposed factors, with the least-squares scores of `problem`."""
            problem_samples = replace(samples, data=replace(data, problem=problem))
            return solve_cp_scores(problem_samples, self.model, constraint, self.ridge)

        factors_t = solve_least_squares(data.problem)
        loss = self.specification.get_loss_type().from_data(data)
        factors_t[mode] = loss.rescored(
            data.problem,
            factors_t,
            mode,
            lambda problem: solve_least_squares(problem)[mode],
            self.scale or 0.0,
        )
        return factors_t[mode].T, data.problem.compute_slice_losses(factors_t, mode)

    def to_tensorly(self) -> Any:
        """Return the model as a TensorLy `CPTensor`. TensorLy must be installed."""
        tensorly = import_optional("tensorly")
        factors = [tensorly.tensor(factor) for factor in self.model.factors]
        return tensorly.cp_tensor.CPTensor((tensorly.tensor(self.model.weights), factors))

    def get_warnings(self) -> list[Warning]:
        """Return any convergence warning, and a `DegeneracyWarning` if components diverge."""
        if not self.degenerate_components:
            return super().get_warnings()
        supports_max_coherence = not (
            self.specification.regularizers or self.layout.n_missing or self.noise_covariance
        )
        remedy = ', or max_coherence="auto"' if supports_max_coherence else ""
        message = f"{self.degeneracy()} Try a lower rank{remedy}."
        return [*super().get_warnings(), DegeneracyWarning(message)]

    def degeneracy(self) -> str:
        """Return sentences that name the diverging components and the ridge."""
        groups = self.degenerate_components
        sentences = [
            f"Least squares appears to have no minimum at rank {self.rank}.",
            format_degenerate_groups(groups),
        ]
        if self.ridge:
            sentences.append(f"A ridge of {self.ridge:.3g} keeps this model bounded.")
        sentences.append(
            "The model fits as well as reported, but what is named means nothing on its own."
        )
        if set(range(self.rank)).difference(*groups):
            sentences.append(
                "certify(fit, X).determined says which others, if any, the data determines."
            )
        return " ".join(sentences)

    def build_summary(self) -> Summary:
        """Return the summary: the fit's fields, its warnings, and any exact lower rank."""
        notes = [str(warning) for warning in self.get_warnings()]
        n_nonzero = int((self.model.weights > 0).sum())
        max_exact_error = EXACT_FIT_EPS_MULTIPLE * max(self.model.eps, MIN_EXACT_FIT_EPS)
        if 0 < n_nonzero < self.rank and self.relative_error < max_exact_error:
            notes.append(f"Rank {n_nonzero} fits the data exactly, so the other weights are zero.")
        title = f"CP fit of rank {self.rank} to a {format_shape(self.shape)} tensor"
        return Summary(title, self._format_summary_fields(), notes)

    def _format_summary_fields(self) -> dict[str, str]:
        """Return the summary's text by label: loss, error, status, constraints and weights."""
        fields = self._format_error_fields()
        if not self.specification.is_least_squares:
            fields = {"loss": f"{self.loss}, with a deviance of {self.deviance:.7g}"} | fields
        if self.discounted is not None:
            n_outliers = len(self.discounted[0])
            fields["discounted"] = (
                f"{n_outliers:,} of the entries, far beyond the scale of {self.scale:.4g}"
            )
        if self.n_starts > 1:
            fields["status"] += f", best of {self.n_starts} starts"
        if self.constraints:
            fields["constraints"] = "; ".join(
                f"{name} in {format_list(self.dims[mode] for mode, _ in group)}"
                for name, group in groupby(self.constraints.items(), key=itemgetter(1))
            )
        if self.noise_covariance:
            mode_names = format_list(self.dims[mode] for mode in self.noise_covariance)
            fields["whitened"] = f"{mode_names}, in all errors"
        for mode, generators in self.generators.items():
            angles = format_numbers(np.angle(generators))
            fields[f"angles in {self.dims[mode]}"] = f"{angles} (radians)"
        fields["weights"] = format_numbers(self.model.weights)
        return fields

    def _build_coefficient_table(self) -> tuple[str, "pd.DataFrame"]:
        """Return "weight", and a DataFrame with the weight of each component."""
        axes = [build_range_index(self.rank, "component")]
        return build_long_table("weight", self.model.weights, axes)

    def to_export_record(self) -> Record:
        """Return the base record plus CP's options, noise covariances and generators."""
        header = {
            "n_starts": self.n_starts,
            "degenerate_components": self.degenerate_components,
            "scale": self.scale,
            # These three are for other programs. Loading takes them from the specification.
            "constraints": self.constraints,
            "loss": self.loss,
            "free_columns": self.free_columns,
        }
        arrays = {}
        for mode, covariance in self.noise_covariance.items():
            arrays[f"noise_covariance_{mode}"] = covariance
        for mode, generators in self.generators.items():
            arrays[f"generators_{mode}"] = generators
        if self.discounted is not None:
            arrays["discounted"] = np.array(self.discounted)
        return super().to_export_record() | Record(header, arrays)

    def to_record(self) -> Record:
        """Return the base record plus the flag `is_coherence_limit_active`."""
        header = {"is_coherence_limit_active": self.is_coherence_limit_active}
        return super().to_record() | Record(header)

    @classmethod
    def _read_fields(cls, record: Record, layout: Layout) -> dict[str, Any]:
        """Read the constructor's arguments from `record`, adding those of a CP fit."""
        fields = super()._read_fields(record, layout)
        fields |= {
            "n_starts": record.read_field("n_starts", index, "an integer"),
            "degenerate_components": read_degenerate_components(record),
            "scale": record.read_optional_field("scale", float, "a number"),
            "is_coherence_limit_active": record.read_field(
                "is_coherence_limit_active", bool, "true or false"
            ),
        }
        if not fields["specification"].is_least_squares:
            fields["deviance"] = float(fields["history"][-1])
        if "discounted" in record.arrays:
            fields["scale"] = record.read_nonnegative("scale")
            fields["discounted"] = tuple(record.read_array("discounted", (len(layout.shape), None)))
        return fields

    @staticmethod
    def _get_model_arrays(model: CPModel) -> dict[str, Array]:
        """Return the arrays of `model` under the keys "weights" and "factor_<mode>"."""
        factors = {f"factor_{mode}": factor for mode, factor in enumerate(model.factors)}
        return {"weights": model.weights} | factors

    @staticmethod
    def _read_model(
        record: Record, prefix: str, shape: tuple[int, ...], ranks: tuple[int | None, ...]
    ) -> CPModel:
        """Return the `CPModel` whose weights and factors `record` stores under `prefix`."""
        weights = record.read_array(f"{prefix}weights", ranks[:1])
        factors = [
            record.read_array(f"{prefix}factor_{mode}", (size, len(weights)))
            for mode, size in enumerate(shape)
        ]
        return CPModel(weights, factors)
