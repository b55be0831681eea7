"""Whitening of noise with a known covariance, so that least squares is maximum likelihood."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from polyad.algebra import Array
from polyad.checks import require_memory, validate_finite_matrix
from polyad.errors import InputError
from polyad.models.common import copy_read_only
from polyad.models.frames import is_pandas_object
from polyad.models.layout import Layout, has_same_coordinates, is_labeled
from polyad.problems.base import DataProblem
from polyad.summary import format_list

# A covariance with this condition number or more counts as singular: whitening amplifies roundoff.
MAX_CONDITION_NUMBER = 1e12
# The relative asymmetry that is accepted in a covariance, which may be rounded to single precision.
HERMITIAN_RTOL = 1e-5


@dataclass(frozen=True)
class Whitening:
    """The whitening of noise whose covariance is a Kronecker product of one matrix per mode.

    The mappings are keyed by mode. An absent mode has the identity as its matrix.

    Attributes:
        covariances: The user's matrices.
        covariance_roots: Their Hermitian square roots on the observed slices, scaled so that the
            smallest eigenvalue is 1. Of all square roots, the Hermitian one keeps each whitened
            slice nearest to the original.
        whiteners: The inverses of the roots.
        variance: The variance of the whitened noise: the product of the smallest eigenvalues.
    """

    covariances: Mapping[int, Array] = field(default_factory=dict)
    covariance_roots: Mapping[int, Array] = field(default_factory=dict)
    whiteners: Mapping[int, Array] = field(default_factory=dict)
    variance: float = 1.0

    @classmethod
    def from_covariance(
        cls,
        noise_covariance: Any,
        layout: Layout,
        dtype: np.dtype[Any],
        *,
        keep_unobserved: bool = False,
    ) -> "Whitening":
        """Validate the argument `noise_covariance`, and compute its roots by eigendecomposition.

        Args:
            noise_covariance: A mapping from a mode's index or name to its (Iₙ, Iₙ) matrix, or None.
                A labelled matrix is aligned with the mode's coordinates.
            layout: The layout of the data.
            dtype: The dtype of the data, which must be complex if a matrix is.
            keep_unobserved: Whether the roots and whiteners have zero rows and columns for the
                unobserved slices, rather than none.
        """
        if not isinstance(noise_covariance, Mapping | None):
            raise InputError(
                "noise_covariance must be a dict from a mode to its matrix, such as {0: C}, but "
                f"has type {type(noise_covariance).__name__}."
            )
        raw_matrices = layout.resolve_mode_keys("noise_covariance", noise_covariance or {})
        covariances, roots, whiteners = {}, {}, {}
        variance = 1.0
        for mode, raw_matrix in raw_matrices.items():
            name = f"The noise_covariance of {layout.format_mode_name(mode)}"
            matrix = _align_covariance(name, raw_matrix, layout.coords.get(layout.dims[mode]))
            covariances[mode] = _validate_covariance(name, matrix, layout.shape[mode], dtype)
            eigenvalues, eigenvectors = np.linalg.eigh(
                layout.drop_unobserved(
                    mode, layout.drop_unobserved(mode, covariances[mode]), axis=1
                )
            )
            if eigenvalues[0] <= eigenvalues[-1] / MAX_CONDITION_NUMBER:
                raise InputError(
                    f"{name} must be positive definite, but its eigenvalues range from "
                    f"{eigenvalues[0]:.3g} to {eigenvalues[-1]:.3g}. Add a small white-noise "
                    "variance to its diagonal."
                )
            root_eigenvalues = np.sqrt(eigenvalues / eigenvalues[0])
            variance *= float(eigenvalues[0])
            if keep_unobserved:
                eigenvectors = layout.insert_unobserved(mode, eigenvectors)
            roots[mode] = (eigenvectors * root_eigenvalues) @ eigenvectors.conj().T
            whiteners[mode] = (eigenvectors / root_eigenvalues) @ eigenvectors.conj().T
        return cls(covariances, roots, whiteners, variance)

    def whiten_factors(self, factors_t: Sequence[Array]) -> list[Array]:
        """Convert the transposed CP factors (R, Iₙ) of the data to those of the whitened data."""
        return [
            factor_t @ self.whiteners[mode].T if mode in self.covariance_roots else factor_t
            for mode, factor_t in enumerate(factors_t)
        ]

    def unwhiten_factors(self, factors_t: Sequence[Array]) -> list[Array]:
        """Convert the transposed CP factors (R, Iₙ) of the whitened data to those of the data."""
        roots = self.covariance_roots
        return [
            factor_t @ roots[mode].T if mode in roots else factor_t
            for mode, factor_t in enumerate(factors_t)
        ]

    def whiten_problem(self, problem: DataProblem, layout: Layout) -> DataProblem:
        """Return the problem of the data times `whiteners`, which is a dense copy in memory."""
        require_memory(
            "Whitening X", 3 * problem.size * problem.dtype.itemsize, "Fit a subset of X."
        )
        if (weights := problem.get_dense_weights()) is not None:
            self._validate_weights(weights, layout)
        return problem.multiply_modes(self.whiteners)

    def _validate_weights(self, weights: Array, layout: Layout) -> None:
        """Raise InputError unless `weights` are equal on all slices that a whitener combines."""
        for mode, root in self.covariance_roots.items():
            if weights.shape[mode] <= 1:
                continue
            combined_weights = weights.compress(root.any(axis=0), axis=mode)
            if (combined_weights != combined_weights.take([0], axis=mode)).any():
                raise InputError(
                    f"noise_covariance combines the slices of {layout.format_mode_name(mode)}, so "
                    "they must all have the same missing entries and entry weights, or be entirely "
                    "missing, but they differ. Mask each fibre that has a missing entry, or pass "
                    "only inverse variances, as entry_weights."
                )


def _align_covariance(name: str, raw_matrix: Any, coordinates: Array | None) -> Any:
    """Return the rows and columns of a labelled matrix in the order of the mode's `coordinates`.

    An axis without labels has those of the other. Without `coordinates`, the rows keep their order
    and the columns follow it. A matrix without labels is returned as it is.
    """
    axis_labels = _get_axis_labels(name, raw_matrix, coordinates)
    if not axis_labels:
        return raw_matrix
    matrix = validate_finite_matrix(name, np.asarray(raw_matrix))
    if matrix.shape[0] != matrix.shape[1]:
        raise InputError(f"{name} must be square, but has shape {matrix.shape}.")
    row_labels, column_labels = axis_labels[0], axis_labels[-1]
    if coordinates is None:
        with suppress(InputError):  # Unrelated row and column labels imply no order.
            return matrix[:, _match_labels(name, column_labels, row_labels)]
        return matrix
    rows = _match_labels(name, row_labels, coordinates)
    return matrix[np.ix_(rows, _match_labels(name, column_labels, coordinates))]


def _get_axis_labels(name: str, raw_matrix: Any, coordinates: Array | None) -> list[Array]:
    """Return the labels of each axis of `raw_matrix` that has any. Pandas' default index is none.

    Raises:
        InputError: If a default index could also be the `coordinates`, in another order.
    """
    if is_labeled(raw_matrix):
        coords = raw_matrix.coords
        return [np.asarray(coords[dim]) for dim in raw_matrix.dims if dim in coords]
    if not is_pandas_object(raw_matrix):
        return []
    axis_labels = [axis.to_numpy() for axis in raw_matrix.axes]
    positions = np.arange(len(raw_matrix))
    if coordinates is None or coordinates.dtype.kind not in "iuf":
        return [labels for labels in axis_labels if not np.array_equal(labels, positions)]
    is_default = [np.array_equal(labels, positions) for labels in axis_labels]
    is_ambiguous = np.array_equal(np.sort(coordinates), positions)
    if all(is_default) and is_ambiguous and not np.array_equal(coordinates, positions):
        raise InputError(
            f"{name} has the index 0, 1, …, which may be positions or the coordinates "
            f"{format_list(coordinates, 5)}. Pass it as a NumPy array, in the order of X."
        )
    return [labels for labels, flag in zip(axis_labels, is_default, strict=True) if not flag]


def _match_labels(name: str, labels: Array, coordinates: Array) -> Array:
    """Return the index in `labels` of each of the `coordinates`, as `has_same_coordinates` matches.

    Raises:
        InputError: If a coordinate is absent from `labels`, or the match is not unique.
    """
    if coordinates.dtype.kind in "iufMm" and labels.dtype.kind in "OU":
        with suppress(TypeError, ValueError):  # The header of a CSV file is read as text.
            labels = labels.astype(coordinates.dtype if coordinates.dtype.kind in "Mm" else float)
    if len(labels) == len(coordinates) and has_same_coordinates(coordinates, labels):
        return np.arange(len(labels))
    kinds = {labels.dtype.kind, coordinates.dtype.kind}
    if kinds <= set("iuf"):
        distances = abs(coordinates.astype(float)[:, None] - labels)
    elif kinds in ({"M"}, {"m"}):
        distances = coordinates[:, None] != labels
    else:
        distances = np.array(list(map(str, coordinates)))[:, None] != list(map(str, labels))
    indices: Array = distances.argmin(axis=1)
    match_count = np.count_nonzero(distances == distances.min(axis=1, keepdims=True))
    is_unique = match_count == len(np.unique(indices)) == len(coordinates)
    if not (is_unique and has_same_coordinates(coordinates, labels[indices])):
        raise InputError(
            f"{name} must have one row and one column for each coordinate of that mode, "
            f"{format_list(coordinates, 5)}, but has the labels {format_list(labels, 5)}. To apply "
            "it by position, pass a NumPy array."
        )
    return indices


def _validate_covariance(name: str, raw_matrix: Any, size: int, dtype: np.dtype[Any]) -> Array:
    """Return a read-only double-precision copy of a Hermitian matrix of shape (size, size).

    `name` identifies it in error messages. It may be complex only if the data's `dtype` is.
    """
    matrix = validate_finite_matrix(name, raw_matrix)
    matrix = copy_read_only(matrix, np.result_type(matrix, np.float64))
    if matrix.shape != (size, size):
        raise InputError(f"{name} must have shape {size, size}, but has {matrix.shape}.")
    if matrix.dtype.kind == "c" and dtype.kind != "c":
        raise InputError(f"{name} is complex, but the data is real.")
    asymmetry = abs(matrix - matrix.conj().T).max()
    if asymmetry > HERMITIAN_RTOL * abs(matrix).max():
        raise InputError(
            f"{name} must equal its conjugate transpose, but differs from it by up to "
            f"{asymmetry:.3g}."
        )
    return matrix
