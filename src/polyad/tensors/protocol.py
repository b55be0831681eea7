"""The interface through which solvers access a data tensor, in any storage format.

Notation: X is the tensor, of shape (I_0, …, I_{N−1}); X_(n) is its mode-n unfolding, with I_n rows;
and R is the rank of a CP model. `factors_t` are transposed CP factors, each of shape (R, I_n).
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import inf, prod
from typing import Any, ClassVar, Literal

import numpy as np

from polyad.algebra import Array
from polyad.errors import InputError

# A difference of two squared norms that is below this fraction of the norms has lost too many
# digits to cancellation, and must be recomputed from the residual.
MIN_RELIABLE_RELATIVE_DIFFERENCE = 1e-6
# A mode product with fewer basis vectors than this is limited by reading the data, so it costs
# as much as one with this many.
MEMORY_BOUND_WIDTH = 12

SubspaceAccuracy = Literal["sample", "quick", "thorough"]
"""The accuracy of an estimated subspace.

"sample" uses a sample of the fibres, where the storage format allows it. "quick" resolves the
directions that are well above the noise, and "thorough" resolves weak directions too.
"""


@dataclass(frozen=True)
class Subspace:
    """The leading eigenvalues of an unfolding's Gram matrix, with lazily computed eigenvectors.

    Attributes:
        eigenvalues: The leading eigenvalues (squared singular values), in descending order.
        remaining_eigenvalue_sum: The sum of the eigenvalues that are not in `eigenvalues`. From
            `Tensor.estimate_subspace` it is an estimate if fibres were sampled, and may otherwise
            be NaN.
        get_basis: Maps k to the first k eigenvectors, as the orthonormal columns of an array of
            shape (n_rows, k).
        compute_tail_error_bound: Maps k to the maximum by which `compute_tail_sum(k)` can exceed
            the exact value. It is infinite unless from `Tensor.compute_certified_subspace`.
    """

    eigenvalues: Array
    remaining_eigenvalue_sum: float
    get_basis: Callable[[int], Array]
    compute_tail_error_bound: Callable[[int], float] = lambda _: inf

    def compute_tail_sum(self, k: int) -> float:
        """Return the sum of all eigenvalues after the first k: the squared truncation error."""
        return float(self.eigenvalues[k:].sum()) + self.remaining_eigenvalue_sum

    def compute_tail_lower_bound(self, k: int) -> float:
        """Return a lower bound on the squared error of any rank-k approximation of the unfolding.

        It is the tail sum minus its error bound, or 0 if fewer than k eigenvalues are known.
        """
        if k > len(self.eigenvalues):
            return 0.0
        return max(self.compute_tail_sum(k) - self.compute_tail_error_bound(k), 0.0)


class Contractible(ABC):
    """Data that can be contracted with the factors of a CP model. Results are in double precision.

    Attributes:
        shape: The size of each mode.
        dtype: float64 or complex128, whatever the stored dtype is.
        storage_order: The modes, from the slowest-varying in storage to the fastest.
        has_high_latency: Whether every pass has a high fixed cost, however small the data.
        error_resolution: The smallest relative error that `compute_cp_slice_errors` can
            distinguish from zero.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    storage_order: tuple[int, ...]
    has_high_latency = False
    error_resolution = 1e-14

    @property
    def ndim(self) -> int:
        """The number of modes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of entries."""
        return prod(self.shape)

    @property
    def max_summation_length(self) -> int:
        """The maximum number of terms in a sum of any product with the data, for error bounds."""
        return self.size // min(self.shape)

    @property
    def is_matrix(self) -> bool:
        """Whether at most two modes are longer than 1, so that the SVD solves CP."""
        return sum(size > 1 for size in self.shape) <= 2

    @property
    @abstractmethod
    def modes_by_pass(self) -> tuple[Sequence[int], ...]:
        """The modes in sweep order, in groups whose MTTKRPs share one pass over the data.

        If one pass gives the MTTKRPs of all modes while no factor changes, the first group is
        empty.
        """

    @abstractmethod
    def iter_mttkrps(
        self, factors_t: Sequence[Array], modes: Sequence[int] | None = None
    ) -> Iterator[tuple[int, Array]]:
        """Yield `(mode, mttkrp)`: the data contracted with all other modes' conjugate factors.

        Each MTTKRP has shape (R, I_mode), and the caller may modify it. Its row r depends only on
        row r of the factors, so several starts can share passes by stacking their factors.

        Args:
            factors_t: The transposed factors, of shapes (R, I_n). The caller may replace the
                factor of the yielded mode before it requests the next MTTKRP.
            modes: The modes to yield, by default one sweep. Consecutive modes from one group of
                `modes_by_pass` cost one pass.
        """


class Tensor(Contractible):
    """Complete data, which also has singular subspaces and can be projected onto them.

    Attributes:
        storage_name: The name of the storage format in error messages, such as "sparse array".
        has_exact_subspaces: Whether `compute_leading_subspace` converges to working precision at
            any rank. Otherwise it may stop after a fixed number of iterations.
        has_implicit_zeros: Whether zeros take no memory, so that a dense result can be far larger
            than the data.
        has_lossy_sketch: Whether the bases from `sketch_bases` can miss a strong component.
        supports_fiber_sampling: Whether `estimate_subspace` can read a sample of the fibres without
            a pass over the data.
    """

    storage_name: ClassVar[str]
    has_exact_subspaces: ClassVar[bool] = False
    has_implicit_zeros: ClassVar[bool] = False
    has_lossy_sketch: ClassVar[bool] = False
    supports_fiber_sampling: ClassVar[bool] = False

    @property
    @abstractmethod
    def squared_norm(self) -> float:
        """The squared Frobenius norm."""

    @abstractmethod
    def compute_leading_subspace(self, mode: int, k: int, *, precise: bool = False) -> Subspace:
        """Return at least the k leading eigenpairs of the Gram matrix of the unfolding X_(mode).

        With `precise`, an LQ factorization, if the storage format supports it, resolves eigenvalues
        down to ε²‖X‖². The Gram matrix resolves them only down to ε‖X‖².
        """

    @abstractmethod
    def compute_certified_subspace(self, modes: Sequence[int], k: int) -> Subspace:
        """Return at least k leading eigenvalues of an unfolding, with a bound on the tail's error.

        The rows of the unfolding run over `modes`. The result's `compute_tail_lower_bound` allows
        for rounding and for incomplete convergence.
        """

    @abstractmethod
    def estimate_subspace(
        self, mode: int, k: int, accuracy: SubspaceAccuracy = "quick"
    ) -> Subspace:
        """Estimate the k leading left singular vectors of the unfolding along `mode`.

        It costs less than `compute_leading_subspace(mode, k)`, which it approximates to the
        `accuracy`.
        """

    @abstractmethod
    def refine_subspace(self, mode: int, basis: Array) -> Subspace:
        """Apply one step of subspace iteration to an orthonormal `basis` of shape (I_mode, k).

        For every j, the first j new basis vectors capture at least as much of ‖X‖² as the first j
        columns of `basis`.
        """

    @abstractmethod
    def project_modes(self, bases: Mapping[int, Array]) -> "Tensor":
        """Return X multiplied by `bases[n]ᴴ` along each mode n in `bases`.

        Each basis has orthonormal columns and shape (I_n, k_n), so that mode n of the result has
        size k_n. A large result may be evaluated lazily.
        """

    @abstractmethod
    def take_slices(self, mode: int, slice_indices: Array) -> "Tensor":
        """Return the slices along `mode` at `slice_indices`, which are sorted and may repeat."""

    def compute_tucker_squared_error(self, core: Array, bases: Mapping[int, Array]) -> float:
        """Return ‖X − M‖², where M is `core` multiplied by `bases[n]` along each mode n in `bases`.

        A mode that is not in `bases` has its full size in `core`.
        """
        return float(self.compute_tucker_slice_errors(core, bases, self.storage_order[0]).sum())

    @abstractmethod
    def compute_slice_inner_products(self, slices: Array, mode: int) -> Array:
        """Return the inner product of each slice of `slices` with each slice of X, along `mode`.

        Args:
            slices: An array with the shape of X, except for K entries along `mode`. It is the
                conjugated operand.
            mode: The mode that indexes the slices.

        Returns:
            An array of shape (K, I_mode).
        """

    @abstractmethod
    def compute_cp_slice_errors(self, factors_t: Sequence[Array], mode: int) -> Array:
        """Return ‖X − M‖² for each slice along `mode`, with shape (I_mode,).

        M is the CP model with unit weights and the transposed factors `factors_t`. Relative errors
        are resolved down to `error_resolution`.
        """

    @abstractmethod
    def compute_tucker_slice_errors(
        self, core: Array, bases: Mapping[int, Array], mode: int
    ) -> Array:
        """Return ‖X − M‖² for each slice along `mode`, with shape (I_mode,).

        M is `core` multiplied by `bases[n]`, of shape (I_n, k_n), along each mode n in `bases`.
        """

    def is_error_estimate_reliable(self, estimate: float) -> bool:
        """Return True if `estimate`, computed as ‖X‖² − ‖M‖², is not dominated by cancellation."""
        return estimate > MIN_RELIABLE_RELATIVE_DIFFERENCE * self.squared_norm

    @abstractmethod
    def to_array(self) -> Array:
        """Return all entries as a NumPy array, which must not be modified. It is meant for cores.

        Raises:
            InputError: If the data is not a NumPy array, and is too large to convert.
        """

    @abstractmethod
    def materialize(self) -> Array:
        """Return all entries as a NumPy array, without the size limit that `to_array` applies."""

    def get_dense_values(self) -> Array | None:
        """Return the entries if they are stored as a dense NumPy array, and otherwise None.

        The result has shape `self.shape`. It may be a view, and must not be modified.

        The base class always returns None.
        """
        return None

    def get_coo_entries(self) -> tuple[Array, Array] | None:
        """Return the indices (ndim, nnz) and values (nnz,) of sparse data, and otherwise None.

        The base class always returns None.
        """
        return None

    def get_stored_values(self) -> Array | None:
        """Return the values that are stored in host memory, without any implicit zeros.

        Returns:
            An array of any shape, or None if the data is chunked or is on a device.
        """
        return self.get_dense_values()

    def require_dense(self, operation: str, remedy: str) -> None:
        """Raise an `InputError` unless the data is stored as a dense NumPy array.

        Args:
            operation: The option or operation that needs dense data, such as "tighten=True".
            remedy: The last sentence of the error message.
        """
        raise InputError(
            f"{operation} needs a NumPy array, but X is a {self.storage_name}. {remedy}"
        )

    def to_search_precision(self) -> "Tensor":
        """Return the tensor on which to run a coarse search, which by default is `self`.

        A storage format may return the same data with single-precision arithmetic, if that is
        much faster and the data is stored with no higher precision.
        """
        return self

    def sketch_bases(self, rank: int) -> dict[int, Array] | None:
        """Return an orthonormal basis for each mode, to compress X for a CP fit of this `rank`.

        The base class always returns None.

        Returns:
            The bases by mode, of shapes (I_n, k_n), from a randomized sketch; or None if sketching
            is no cheaper than truncating one mode after another.
        """
        return None

    def estimate_projection_passes(self, width: int) -> float:
        """Estimate the cost, in MTTKRPs, of projecting every mode onto `width` basis vectors.

        It is infinite if the resulting core would be too large to materialize.

        The base class always returns 1.
        """
        return 1.0

    def estimate_mode_projection_cost(self, mode: int, k: int) -> float:
        """Return the cost of projecting `mode` onto k vectors, per fraction of the data removed.

        The cost is in operations per entry. Modes are projected in ascending order of this ratio.
        """
        removed_fraction = max(1 - k / self.shape[mode], 1e-3)
        return max(k, MEMORY_BOUND_WIDTH) / removed_fraction


def iter_mttkrps_lazily(
    tensor: Contractible, compute_factor_t: Callable[[int], Array], modes: Sequence[int]
) -> Iterator[tuple[int, Array]]:
    """Yield `(mode, mttkrp)` for each of `modes`, with factors that are computed on demand.

    `compute_factor_t(n)` returns the transposed factor of mode n, of shape (R, I_n). Its result is
    cached until mode n is yielded, since the caller may then update what the factor derives from.
    """
    factors_t: list[Any] = [None] * tensor.ndim
    mttkrps = tensor.iter_mttkrps(factors_t, modes)
    for mode in modes:
        factors_t[mode] = None
        for other_mode in range(tensor.ndim):
            if other_mode != mode and factors_t[other_mode] is None:
                factors_t[other_mode] = compute_factor_t(other_mode)
        yield next(mttkrps)
