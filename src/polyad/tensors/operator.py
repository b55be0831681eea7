"""The matrix-free interface through which the eigensolvers access an unfolding."""

from abc import ABC, abstractmethod
from math import inf
from typing import Any

import numpy as np

from polyad.algebra import Array


class UnfoldingOperator(ABC):
    """An unfolding B of a tensor, of shape (n_rows, n_columns), which need not be formed.

    Attributes:
        row_modes: The modes that the rows run over, from the slowest-varying to the fastest.
        nbytes: The size of B in memory. If it is small, a certified subspace is computed from the
            exact Gram matrix.
        supports_column_sampling: Whether `sample_columns` is implemented.
        supports_lq: Whether `compute_lq_triangle` is implemented.
        has_cheap_passes: Whether a few passes over B cost less than the eigendecomposition of a
            large Gram matrix.
        has_cheap_gram: Whether `compute_gram` is much cheaper than applying the Gram matrix to
            every column of the identity.
        tolerance: Block Lanczos stops when it could reduce the tail sum by only this fraction.
        max_iterations: The maximum number of block Lanczos iterations.
    """

    row_modes: list[int]
    n_rows: int
    n_columns: int
    dtype: np.dtype[Any]
    nbytes = inf
    supports_column_sampling = False
    supports_lq = False
    has_cheap_passes = False
    has_cheap_gram = True
    tolerance = 1e-12
    max_iterations = 300

    @abstractmethod
    def compute_gram(self) -> Array:
        """Return the Gram matrix BBᴴ of this unfolding B, of shape (n_rows, n_rows)."""

    @abstractmethod
    def apply_gram(self, vectors: Array) -> Array:
        """Return BBᴴ @ `vectors` for this unfolding B, and `vectors` of shape (n_rows, k)."""

    @abstractmethod
    def contract_row_modes(self, matrix: Array) -> Array:
        """Return `matrix` @ B for this unfolding B, and `matrix` of shape (k, n_rows)."""

    def compute_gram_squared_norm(self) -> float:
        """Return infinity, the default upper bound on ‖BBᴴ‖² for this unfolding B.

        A subclass that can compute that squared Frobenius norm cheaply returns it instead.
        """
        return inf

    def compute_lq_triangle(self) -> Array:
        """Return the lower triangular factor L of B = LQ, for this unfolding B.

        LLᴴ = BBᴴ, but L retains the small singular values that rounding removes from BBᴴ.

        It requires `supports_lq`. The base class raises `NotImplementedError`.
        """
        raise NotImplementedError

    def sample_columns(self, sample_size: int) -> Array:
        """Return `sample_size` columns of this unfolding B.

        The columns are spread over B deterministically, with no regular period.

        It requires `supports_column_sampling`. The base class raises `NotImplementedError`.
        """
        raise NotImplementedError
