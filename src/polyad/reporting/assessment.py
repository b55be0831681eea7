"""A CP fit with its certificate and replication, which are computed on first use."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

import polyad
from polyad.problems.entry_weights import compute_observed_mask, validate_entry_weights
from polyad.summary import Summary, format_numbers
from polyad.tensors.inputs import as_tensor_input
from polyad.validation.fill_values import find_fill_value

MAX_SPLIT_BOUND_SIZE = 2**21
"""The number of entries up to which the split bound is computed. It then takes about a second."""

MAX_AUTO_VALIDATION_SIZE = 2**24
"""The number of stored entries up to which a fit is validated by default, with eight more fits."""

CERTIFICATE_JSON_FIELDS = ("determined", "angular_errors", "gap", "is_optimal", "best_exists")
"""The attributes of a certificate that the JSON output includes, under the same keys."""

RerunFormatter = Callable[..., str]
"""Returns the command that repeats a fit with the keyword options changed, or "" if none does."""


def _count_values_in_memory(X: polyad.LabelledTensor) -> float:
    """Return the number of stored values of `X`, or infinity if they are on disk or on a device."""
    if X.is_sparse:
        return int(X.data.nnz)
    return prod(X.shape) if isinstance(X.data, np.ndarray) else np.inf


def is_split_bound_affordable(X: polyad.LabelledTensor) -> bool:
    """Return True if `X` is a dense array in memory with at most `MAX_SPLIT_BOUND_SIZE` entries."""
    return not X.is_sparse and _count_values_in_memory(X) <= MAX_SPLIT_BOUND_SIZE


def get_scatter_warning(X: polyad.LabelledTensor) -> str:
    """Return a warning if `X` is fluorescence data that still contains scatter, or else ""."""
    if len(X.coords) < 2 or "scatter" in X.reading or not polyad.eem.has_scatter(X):
        return ""
    return (
        "This looks like fluorescence with its Rayleigh or Raman scatter left in, which no PARAFAC "
        "model describes: components will be spent on it. `polyad eem` removes it, and subtracts "
        "blanks."
    )


@dataclass(frozen=True)
class CPAssessment:
    """A CP fit with its evidence, from which the command line's output and the report are built.

    Attributes:
        X: The data.
        fit: The fit of `X`.
        rank_choice: The rank selection that gave the fit, or None if the user gave the rank.
        mode: The sample mode.
        format_rerun: Formats the command that repeats the fit with other options.
        weighting_kwargs: The `mask` and `entry_weights` of the fit, as keyword arguments.
        validate: Whether to fit halves of the samples. None means unless the data is large.
        bands: The result of `bootstrap` for the fit, or None.
        seed: The seed of the halves.
        groups: The group of each sample, or None to detect the groups.
    """

    X: polyad.LabelledTensor
    fit: polyad.CPFit
    rank_choice: polyad.RankChoice | None
    mode: int
    format_rerun: RerunFormatter
    weighting_kwargs: Mapping[str, Any] = field(default_factory=dict)
    validate: bool | None = None
    bands: Any = None
    seed: int = 0
    groups: Any = None

    @property
    def should_validate(self) -> bool:
        """`validate`, or by default whether `X` is in memory and small enough."""
        if self.validate is None:
            return _count_values_in_memory(self.X) <= MAX_AUTO_VALIDATION_SIZE
        return self.validate

    @cached_property
    def fill_value_warning(self) -> str:
        """A warning if one value of `X` is far outside the range of all others, or else ""."""
        fill_value = find_fill_value(as_tensor_input(self.X), **self.weighting_kwargs)
        if fill_value is None or self.fit.discounted is not None:
            return ""
        return f"One value dominates the fit: {fill_value.format_description()}."

    @cached_property
    def centred_relative_error(self) -> float | None:
        """‖X − M‖ / ‖X − mean sample‖, over the observed entries and under their weights.

        It is None unless `X` is a NumPy array whose samples differ, and the fit is not whitened.
        """
        tensor_input = as_tensor_input(self.X)
        if not tensor_input.is_dense or self.fit.noise_covariance or not self.fit.norm:
            return None
        layout = tensor_input.layout
        weights = compute_observed_mask(
            tensor_input.values, self.weighting_kwargs.get("mask"), layout
        )
        if (entry_weights := self.weighting_kwargs.get("entry_weights")) is not None:
            weights = weights * validate_entry_weights(entry_weights, layout)
        values = np.where(weights > 0, np.asarray(tensor_input.values), 0) / self.fit.norm
        weight_sums = weights.sum(self.mode, keepdims=True)
        weighted_sums = (weights * values).sum(self.mode, keepdims=True)
        values -= weighted_sums / np.where(weight_sums > 0, weight_sums, 1)
        centred_norm = float(np.vdot(values, weights * values).real) ** 0.5
        if centred_norm < 100 * np.finfo(values.dtype).eps:
            return None
        return float(self.fit.relative_error / centred_norm)

    @cached_property
    def certificate(self) -> polyad.Certificate:
        """The certificate, without the slower split bound."""
        return polyad.certify(self.fit, self.X, **self.weighting_kwargs)

    @cached_property
    def tight_certificate(self) -> polyad.Certificate:
        """The certificate, with the split bound if that is affordable and could tighten it."""
        supports_split_bound = (
            is_split_bound_affordable(self.X) and self.fit.specification.is_least_squares
        )
        if self.certificate.is_optimal or not supports_split_bound:
            return self.certificate
        return polyad.certify(self.fit, self.X, tighten=True, **self.weighting_kwargs)

    @property
    def replication(self) -> "polyad.Replication | None":
        """The result of `replicate`, or None if it was skipped or is not possible."""
        return self._replication_and_verdict[0]

    @property
    def replication_verdict(self) -> str:
        """The verdict of `replication`, or the reason why that is None."""
        return self._replication_and_verdict[1]

    @cached_property
    def _replication_and_verdict(self) -> "tuple[polyad.Replication | None, str]":
        """The values of `replication` and `replication_verdict`, from one call of `replicate`."""
        if not self.should_validate:
            return None, "No halves of the samples were fitted."
        try:
            replication = polyad.replicate(
                self.fit,
                self.X,
                mode=self.mode,
                groups=self.groups,
                rng=self.seed,
                **self.weighting_kwargs,
            )
        except polyad.InputError as error:
            return None, str(error)
        return replication, replication.verdict()

    def build_validation_summaries(self) -> list[Any]:
        """Return the printed summary of the replication and certificate, if `should_validate`."""
        if not self.should_validate:
            return []
        fields = {}
        if self.replication is not None:
            fields["congruence of halves"] = format_numbers(self.replication.congruences)
        certificate = self.certificate
        if certificate.angular_errors is not None:
            fields["angular errors"] = format_numbers(certificate.angular_errors)
        notes = [self.replication_verdict, certificate.determinacy()]
        if certificate.is_optimal:
            notes.append(certificate.proof())
        if self.fill_value_warning:
            notes.insert(0, self.fill_value_warning)
        return [Summary("Validation", fields, notes)]

    def to_json_fields(self) -> dict[str, Any]:
        """Return the JSON field "validation", which is None unless `should_validate`."""
        if not self.should_validate:
            return {"validation": None}
        fields = {"congruences": None if self.replication is None else self.replication.congruences}
        fields |= {name: getattr(self.certificate, name) for name in CERTIFICATE_JSON_FIELDS}
        return {"validation": fields}
