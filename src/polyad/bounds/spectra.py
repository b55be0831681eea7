"""The eigenvalue bounds of Ding et al. on the squared error of the best CP or Tucker model.

Let tailₙ(R) be the sum of the eigenvalues of mode n's Gram matrix after the R largest. The
*rotated slices* C⁽ʳ⁾ of a mode are the slices of X in the basis of that matrix's eigenvectors.
For a CP model of rank R, with sums over r ≤ R,

    B0 = tailₙ(R)  ≤  J_opt  ≤  B1 = ‖X‖² − Σ σ₁²(C⁽ʳ⁾)  ≤  B2 = ‖X‖² − λ₁(Σ C⁽ʳ⁾C⁽ʳ⁾ᴴ).

Above order 3, B1 takes a rank-one term of each slice from nested SVDs, and B2 is not defined.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from functools import cached_property
from itertools import combinations, islice
from math import prod

import numpy as np

from polyad.algebra import EPS, Array
from polyad.tensors.protocol import Subspace, Tensor

MAX_BATCH_SIZE = 2**20
"""The maximum number of entries in a stack of matrices that is decomposed by one call."""

MAX_CERTIFIED_SLICE_SIZE = 2**24
"""A slice with more entries gets an estimated subspace, which is cheaper than a certified one."""

MAX_MULTIMODE_UNFOLDINGS = 35
"""The maximum number of unfoldings with several modes on each side. Up to order 6 that is all."""

MAX_GRAM_MULTIPLICATIONS = 4e9
"""The maximum cost of forming the Gram matrix of one such unfolding."""

MAX_MULTIMODE_GRAM_SIZE = 800
"""The maximum side of that Gram matrix, which limits the cost of its eigenvalues."""


def compute_rounding_slack(tensor: Tensor) -> float:
    """Return a bound on the rounding error in the squared norm of a projection of `tensor`.

    It is 4dε(n + 8)‖X‖², for order d and sums of at most n terms.
    """
    return 4 * tensor.ndim * EPS * (tensor.max_summation_length + 8) * tensor.squared_norm


def compute_max_mode_tail(subspaces: Mapping[int, Subspace], ranks: Mapping[int, int]) -> float:
    """Return maxₙ tailₙ(Rₙ), a lower bound on the squared error of any Tucker model of `ranks`.

    Args:
        subspaces: The certified subspace of each mode in `ranks`.
        ranks: The rank Rₙ of each truncated mode. If there is none, the bound is 0.
    """
    tails = (subspaces[mode].compute_tail_lower_bound(rank) for mode, rank in ranks.items())
    return max(tails, default=0.0)


def iter_multimode_unfoldings(shape: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """Yield the row modes of the affordable unfoldings with at least two modes on each side."""
    size = prod(shape)
    # An unfolding and its transpose have the same tail, so mode 0 is always a row mode.
    unfoldings = (
        (0, *other_modes)
        for other_count in range(1, len(shape) - 2)
        for other_modes in combinations(range(1, len(shape)), other_count)
    )
    for row_modes in islice(unfoldings, MAX_MULTIMODE_UNFOLDINGS):
        row_count = prod(shape[mode] for mode in row_modes)
        gram_size = min(row_count, size // row_count)
        if gram_size * size <= MAX_GRAM_MULTIPLICATIONS and gram_size <= MAX_MULTIMODE_GRAM_SIZE:
            yield row_modes


class CPSpectra:
    """The eigenvalues of a tensor's unfoldings, which give CP bounds for ranks up to `max_rank`.

    All bounds are squared errors, and allow for rounding.

    Attributes:
        tensor: The complete data.
        mode_subspaces: The certified leading subspace of each mode.
    """

    def __init__(self, tensor: Tensor, max_rank: int) -> None:
        """Compute the certified leading subspace of each mode's unfolding of `tensor`."""
        self.tensor = tensor
        self._max_rank = max_rank
        # A slice after the first `max_rank` can have a larger term than any left in those.
        self._max_slice_count = max_rank + max(max_rank, 16)
        self.mode_subspaces = {
            mode: tensor.compute_certified_subspace([mode], self._max_slice_count)
            for mode in range(tensor.ndim)
        }
        self._rounding_slack = compute_rounding_slack(tensor)

    def with_max_rank(self, max_rank: int) -> "CPSpectra":
        """Return a shallow copy whose upper bounds go only up to `max_rank`, and so cost less."""
        spectra = copy(self)
        spectra._max_rank = max_rank
        with suppress(AttributeError):  # A cached property exists only once it has been read.
            del spectra._term_squared_norms, spectra._largest_term_squared_norms
        return spectra

    def compute_lower_bound(self, rank: int) -> float:
        """Return the largest tail of any unfolding, a lower bound on the CP error at `rank`.

        It holds because every unfolding of a CP model has at most the model's rank.
        """
        subspaces = [*self.mode_subspaces.values(), *self._multimode_subspaces]
        return max(subspace.compute_tail_lower_bound(rank) for subspace in subspaces)

    def compute_upper_bound(self, rank: int) -> float:
        """Return an upper bound on the squared error of the best CP model of `rank`.

        The singular terms of one mode's rotated slices are mutually orthogonal. The bound is the
        error of the model that consists of the `rank` largest, for the best mode.
        """
        return self._to_error_upper_bound(
            max(squared_norms[:rank].sum() for squared_norms in self._largest_term_squared_norms)
        )

    def compute_b1_bound(self, mode: int, rank: int) -> float:
        """Return B1, the error of the leading term of each of `mode`'s first `rank` rotated slices.

        It is an upper bound on the squared error of the best CP model of `rank`.
        """
        slice_squared_norms = self._term_squared_norms[mode][:rank]
        return self._to_error_upper_bound(
            sum(squared_norms[0] for squared_norms in slice_squared_norms)
        )

    def compute_b2_bounds(self, mode: int, ranks: Sequence[int]) -> list[float | None]:
        """Return the upper bound B2 on the CP error for each of `ranks`, or None above order 3.

        B2 at rank R is the squared error of one term for each of `mode`'s first R rotated slices,
        where all terms have the same vector in the first other mode.
        """
        if self.tensor.ndim > 3:
            return [None] * len(ranks)
        subspace = self.mode_subspaces[mode]
        slice_count = min(max(ranks), len(subspace.eigenvalues))
        rotated = self.tensor.project_modes({mode: subspace.get_basis(slice_count)})
        shared_mode = 1 if mode == 0 else 0
        if len(ranks) > 1 and rotated.shape[shared_mode] ** 2 * slice_count <= MAX_BATCH_SIZE:
            eigenvalues = _compute_cumulative_max_eigenvalues(rotated, mode, shared_mode)
            return [
                self._to_error_upper_bound(eigenvalues[min(rank, slice_count) - 1])
                for rank in ranks
            ]
        leading_slices = (
            rotated.project_modes({mode: np.eye(slice_count, min(rank, slice_count))})
            for rank in ranks
        )
        return [
            self._to_error_upper_bound(_compute_max_eigenvalue(slices, shared_mode))
            for slices in leading_slices
        ]

    def _to_error_upper_bound(self, model_squared_norm: float) -> float:
        """Return ‖X‖² − ‖M‖² plus the allowance for rounding, for a projection M of the data."""
        return max(self.tensor.squared_norm - float(model_squared_norm), 0.0) + self._rounding_slack

    @cached_property
    def _multimode_subspaces(self) -> list[Subspace]:
        """The certified subspace of each affordable unfolding with several modes on each side."""
        return [
            self.tensor.compute_certified_subspace(row_modes, self._max_rank)
            for row_modes in iter_multimode_unfoldings(self.tensor.shape)
        ]

    @cached_property
    def _term_squared_norms(self) -> list[list[Array]]:
        """For each mode and each of its leading rotated slices, the squared norms of the terms."""
        squared_norms = []
        for mode, subspace in self.mode_subspaces.items():
            modes = [mode, *(n for n in self.mode_subspaces if n != mode)]
            squared_norms.append(
                _compute_term_squared_norms(
                    self.tensor, modes, subspace, self._max_rank, self._max_slice_count
                )
            )
        return squared_norms

    @cached_property
    def _largest_term_squared_norms(self) -> list[Array]:
        """For each mode, the `max_rank` largest squared norms of its slices' terms, descending."""
        return [
            _select_largest(squared_norms, self._max_rank)
            for squared_norms in self._term_squared_norms
        ]


def _compute_max_eigenvalue(tensor: Tensor, mode: int) -> float:
    """Return the largest eigenvalue of the Gram matrix of `tensor` unfolded along `mode`."""
    return float(tensor.compute_certified_subspace([mode], 1).eigenvalues[0])


def _compute_cumulative_max_eigenvalues(tensor: Tensor, mode: int, shared_mode: int) -> Array:
    """Return λ₁(Σ CᵣCᵣᴴ) over the first k slices Cᵣ along `mode`, for k = 1, …, their number.

    The rows of each slice run over `shared_mode`.
    """
    slices = np.moveaxis(tensor.to_array(), (mode, shared_mode), (0, 1))
    slices = np.ascontiguousarray(slices).reshape(*slices.shape[:2], -1)
    return np.asarray(np.linalg.eigvalsh(np.cumsum(slices @ slices.conj().mT, axis=0))[:, -1])


def _select_largest(arrays: Sequence[Array], count: int) -> Array:
    """Return the `count` largest values in the 1-D `arrays`, descending."""
    return np.sort(np.concatenate(arrays))[::-1][:count]


def _compute_term_squared_norms(
    tensor: Tensor, modes: Sequence[int], subspace: Subspace, term_count: int, max_slice_count: int
) -> list[Array]:
    """Decompose a mode's rotated slices into rank-one terms, and return their squared norms.

    The terms come from nested SVDs, and are mutually orthogonal. So any `term_count` of them form
    a CP model, whose squared error is ‖X‖² minus the sum of their squared norms.

    Args:
        tensor: The data, in which every mode that is not in `modes` has size 1.
        modes: The mode to rotate, followed by the modes of a slice.
        subspace: The leading subspace of `modes[0]`.
        term_count: The number of terms that the caller will select. Slices after the first
            `term_count` are skipped once they are too small to have one of the largest terms.
        max_slice_count: The maximum number of slices to decompose.

    Returns:
        A 1-D array for each slice. Its first term is that of the nested leading singular vectors.
    """
    mode, *slice_modes = modes
    eigenvalues = subspace.eigenvalues[:max_slice_count]
    if len(slice_modes) == 1:
        return [eigenvalues[[index]] for index in range(len(eigenvalues))]
    has_matrix_slices = len(slice_modes) == 2
    basis = subspace.get_basis(len(eigenvalues))
    squared_norms: list[Array] = []
    for batch_start in range(0, len(eigenvalues), term_count):
        if batch_start:
            largest = _select_largest(squared_norms, term_count)
            if len(largest) == term_count and eigenvalues[batch_start] <= largest[-1]:
                break
        rotated = tensor.project_modes({mode: basis[:, batch_start : batch_start + term_count]})
        if has_matrix_slices and rotated.size <= MAX_BATCH_SIZE:
            squared_norms.extend(
                _compute_squared_singular_values(rotated, mode, slice_modes)[:, :term_count]
            )
            continue
        for index, unit_vector in enumerate(np.eye(rotated.shape[mode]), start=batch_start):
            rotated_slice = rotated.project_modes({mode: unit_vector[:, None]})
            # A later slice has fewer of the largest terms. Taking fewer keeps high orders cheap.
            count = term_count if has_matrix_slices else max(term_count // (index + 1), 1)
            if has_matrix_slices and rotated_slice.size > MAX_CERTIFIED_SLICE_SIZE:
                # An inexact basis is valid: projection on any orthonormal basis gives true terms.
                squared_norms.append(
                    rotated_slice.estimate_subspace(slice_modes[0], count + 4).eigenvalues[:count]
                )
                continue
            slice_subspace = rotated_slice.compute_certified_subspace(slice_modes[:1], count)
            nested_squared_norms = _compute_term_squared_norms(
                rotated_slice, slice_modes, slice_subspace, term_count=count, max_slice_count=count
            )
            squared_norms.append(np.concatenate(nested_squared_norms))
    return squared_norms


def _compute_squared_singular_values(
    tensor: Tensor, mode: int, slice_modes: Sequence[int]
) -> Array:
    """Return the squared singular values of each slice along `mode`, as descending rows.

    Each slice is a matrix over the two `slice_modes`. Every other mode must have size 1.
    """
    row_mode, column_mode = sorted(slice_modes, key=tensor.shape.__getitem__)
    order = mode, row_mode, column_mode
    shape = [tensor.shape[n] for n in order]
    slices = np.ascontiguousarray(np.moveaxis(tensor.to_array(), order, (0, 1, 2)).reshape(shape))
    return np.maximum(np.linalg.eigvalsh(slices @ slices.conj().mT)[:, ::-1], 0)
