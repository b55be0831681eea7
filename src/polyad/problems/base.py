"""The interface through which solvers evaluate a least-squares objective.

A CP model of rank R is passed as `factors_t`: one transposed factor of shape (R, Iₙ) per mode, with
the component weights absorbed. A Tucker model is passed as a `core` and `bases`, which maps each
truncated mode to its factor of shape (Iₙ, kₙ).
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from functools import reduce
from math import prod
from operator import mul
from typing import Protocol, Self

import numpy as np

from polyad.algebra import Array
from polyad.problems.grams import add_to_diagonal
from polyad.problems.surrogate import Surrogate
from polyad.tensors.protocol import MIN_RELIABLE_RELATIVE_DIFFERENCE, Contractible, Tensor
from polyad.tensors.sparse.entries import SparseEntries

# A ridge that is too small to change any digit of a fit, but keeps a component that lies in the
# missing entries from overflowing.
OVERFLOW_RIDGE = 1e-24
# Above this missing fraction, `OVERFLOW_RIDGE` is added even if the problem has no ridge.
MAX_UNPENALIZED_MISSING_FRACTION = 0.45
# A projection residual below this fraction of ‖X‖² may be roundoff, and would hide an exact fit.
MIN_RELATIVE_PROJECTION_RESIDUAL = 1e-14

NormalEquations = tuple[int, Array, Array]
"""A mode, its Gram matrix Γ and its MTTKRP M. The least-squares transposed factor is Γ⁻¹M."""

ElementwiseArrays = tuple[Array, Array, SparseEntries | None]
"""Values, weights that broadcast to them, and the entries if the values are a coordinate list."""


class GaussNewtonStepSolver(Protocol):
    """A solver for the Gauss–Newton system at one CP model."""

    def solve(self, gradient: Sequence[Array], damping: float, accuracy: float) -> list[Array]:
        """Return the Levenberg–Marquardt step, as one array of shape (R, Iₙ) per mode.

        Args:
            gradient: The right-hand side: the MTTKRP of the weighted residual in each mode.
            damping: The multiple of the identity that is added to the Gauss–Newton matrix, in
                units of the mean entry weight.
            accuracy: The target for the step's relative squared error, in the norm of that matrix.
        """


class Problem(ABC):
    """The loss Σ W·|X − M|² + ridge·Σλ² of a CP model M with component norms λ.

    Attributes:
        tensor: W·X, the data multiplied elementwise by the entry weights.
        squared_norm: The loss of the zero model.
        n_observed: The number of entries with non-zero weight.
        mean_weight: The mean of W, which for a mask is the observed fraction.
        missing_fraction: The fraction of the entries with zero weight.
        sweep_order: The modes, in the order that needs the fewest passes over the data.
        ridge: The coefficient of the penalty on the squared component norms.
        projection_residual: In a surrogate, the constant part of the loss: the squared norm of the
            data outside the compression subspace.
    """

    ridge = 0.0
    projection_residual = 0.0

    def __init__(
        self, tensor: Contractible, squared_norm: float, n_observed: int, mean_weight: float
    ) -> None:
        self.tensor = tensor
        self.squared_norm = squared_norm
        self.n_observed = n_observed
        self.mean_weight = mean_weight
        self.shape = tensor.shape
        self.dtype = tensor.dtype
        self.ndim = len(self.shape)
        self.size = prod(self.shape)
        self.missing_fraction = 1 - n_observed / self.size
        self.sweep_order = [mode for modes in tensor.modes_by_pass for mode in modes]

    @property
    def is_complete(self) -> bool:
        """True if `tensor` is X itself and all weights are 1. The base class returns False.

        Closed forms and bounds assume complete data.
        """
        return False

    def with_ridge(self, ridge: float) -> Self:
        """Return a shallow copy of the problem with its ridge coefficient set to `ridge`."""
        penalized = copy(self)
        penalized.ridge = ridge
        return penalized

    def normal_equations(
        self,
        factors_t: Sequence[Array],
        modes: Sequence[int] | None = None,
        n_starts: int = 1,
        tensor: Contractible | None = None,
    ) -> Iterator[NormalEquations]:
        """Yield (mode, Γ, MTTKRP), the normal equations of each mode given the other factors.

        Γ includes the ridge, and has the layout that `problems.grams` describes. The equations are
        computed lazily, so the caller may replace `factors_t[mode]` before it requests the next.

        Args:
            factors_t: Transposed factors, of shape (n_starts·R, Iₙ).
            modes: The modes to visit, in order. The default is `sweep_order`.
            n_starts: The number of models stacked in `factors_t`, which share each data pass.
            tensor: A tensor, such as a residual, to contract instead of W·X.
        """
        modes = modes or self.sweep_order
        mttkrps = (tensor or self.tensor).iter_mttkrps(factors_t, modes)
        grams = self.iter_grams(factors_t, modes, n_starts)
        for (mode, mttkrp), gram in zip(mttkrps, grams, strict=True):
            if self.ridge or self.missing_fraction > MAX_UNPENALIZED_MISSING_FRACTION:
                gram = self._add_ridge(gram, factors_t, mode)
            yield mode, gram, mttkrp

    def _add_ridge(self, gram: Array, factors_t: Sequence[Array], mode: int) -> Array:
        """Return `gram` plus the ridge times the diagonal of the unweighted Γ of `mode`."""
        ridge = self.ridge + OVERFLOW_RIDGE * self.mean_weight
        return add_to_diagonal(
            gram, ridge * compute_component_squared_norms(factors_t, skip_mode=mode)
        )

    def is_above_roundoff(self, estimate: float, model_squared_norm: float = 0.0) -> bool:
        """Return True if a loss that was computed by subtraction from ‖X‖² has reliable digits.

        Args:
            estimate: The computed loss.
            model_squared_norm: The sum Σλ² of the squared component norms, which also cancels.
        """
        return estimate > MIN_RELIABLE_RELATIVE_DIFFERENCE * (
            self.squared_norm + model_squared_norm
        )

    def count_residual_dof(self, rank: int) -> int:
        """Return `n_observed` minus the number of free parameters of a CP model of this rank."""
        n_parameters = rank * (sum(self.shape) - self.ndim + 1)
        if self.tensor.is_matrix:  # The factors of a matrix are determined only up to mixing.
            n_parameters -= rank * (rank - 1)
        return self.n_observed - n_parameters

    def estimate_noise_decrease(self, rank: int, squared_error: float) -> float:
        """Estimate the largest decrease in squared error that a component gains from noise.

        It is σ²(Σ√Iₙ)², for white noise of variance σ².
        σ² is `squared_error`, the loss of a model of this `rank`, per residual degree of freedom.
        """
        squared_spectral_norm = sum(size**0.5 for size in self.shape if size > 1) ** 2
        noise_variance = squared_error / max(self.count_residual_dof(rank), 1)
        return float(noise_variance * squared_spectral_norm)

    def downweight_outliers(self, residual: Contractible) -> Contractible:
        """Return `residual` transformed for a search for rank-one terms; by default, unchanged."""
        return residual

    def compute_missing_energy_ratio(self, factors_t: Sequence[Array]) -> Array:
        """Return the observed fraction of the entries over that of each component's squared norm.

        The rows of `factors_t` must have unit norm. The result has shape (R,). It is 1 for complete
        data, and far above 1 for a component that lies mostly in the missing entries.
        """
        return np.ones(len(factors_t[0]))

    def get_identifiable_factors(self, factors_t: Sequence[Array]) -> Sequence[Array]:
        """Return the factors by which two fits can be compared; by default, all of `factors_t`."""
        return factors_t

    def extract_observed_entries(self) -> tuple[SparseEntries, Array] | None:
        """Return the observed entries as a new coordinate list, and their weights (n_observed,).

        Returns None unless the problem stores a weight for every entry of a dense array, which is
        the only case in which a coordinate list can be faster.

        The base class always returns None.
        """
        return None

    @abstractmethod
    def iter_grams(
        self, factors_t: Sequence[Array], modes: Sequence[int], n_starts: int
    ) -> Iterator[Array]:
        """Yield Γ, the matrix of each mode's ALS normal equations, without the ridge.

        Its shapes are those of `normal_equations`.
        """

    @abstractmethod
    def compute_residual(self, factors_t: Sequence[Array]) -> Contractible:
        """Return the weighted residual W·(X − M) of a CP model M, which may have rank 0."""

    @abstractmethod
    def compute_loss(self, factors_t: Sequence[Array]) -> float:
        """Return the loss of a CP model, including the ridge penalty and `projection_residual`."""

    def build_gauss_newton_system(self, factors_t: Sequence[Array]) -> GaussNewtonStepSolver:
        """Return the Gauss–Newton system at a CP model whose `factors_t` have unit-norm rows.

        The base class raises `NotImplementedError`.
        """
        raise NotImplementedError


class DataProblem(Problem):
    """A problem that stores the entries of X, and so supports exact losses and compression."""

    tensor: Tensor

    def with_projection_residual(self, squared_norm: float, ridge: float) -> Self:
        """Return a copy of this compressed problem whose losses equal those of the full problem.

        Args:
            squared_norm: That of the full problem. Its excess over `self.squared_norm` becomes
                `projection_residual`, unless it is small enough to be roundoff.
            ridge: That of the full problem.
        """
        surrogate = self.with_ridge(ridge)
        projection_residual = squared_norm - self.squared_norm
        if projection_residual > MIN_RELATIVE_PROJECTION_RESIDUAL * squared_norm:
            surrogate.squared_norm = squared_norm
            surrogate.projection_residual = projection_residual
        return surrogate

    def compute_loss(self, factors_t: Sequence[Array]) -> float:
        """Return Σ W·|X − M|² of a CP model M, plus the ridge penalty and `projection_residual`."""
        slice_losses = self.compute_slice_losses(factors_t, self.tensor.storage_order[0])
        penalty = 0.0
        if self.ridge:
            penalty = self.ridge * compute_component_squared_norms(factors_t).sum()
        return float(slice_losses.sum() + self.projection_residual + penalty)

    def compute_tucker_loss(self, core: Array, bases: Mapping[int, Array]) -> float:
        """Return Σ W·|X − M|² for a Tucker model M. Modes absent from `bases` are untruncated."""
        slice_losses = self.compute_tucker_slice_losses(core, bases, self.tensor.storage_order[0])
        return float(slice_losses.sum())

    def estimate_dominant_component(self) -> list[Array]:
        """Roughly approximate the dominant rank-one term of X, by two ALS sweeps from all ones.

        The result is its transposed factors, of shape (1, Iₙ), which are not iterated to
        convergence.

        It captures the offset that most data has.
        """
        factors_t = [np.ones((1, size), self.dtype) for size in self.shape]
        for mode, gram, mttkrp in self.normal_equations(factors_t, self.sweep_order * 2):
            # The floor keeps a slice with few observed entries from getting a huge coefficient.
            min_gram = 0.2 * gram.real.mean() or 1.0
            factors_t[mode] = mttkrp / np.maximum(gram.real.ravel(), min_gram)
        return factors_t

    @abstractmethod
    def compute_slice_losses(self, factors_t: Sequence[Array], mode: int) -> Array:
        """Return Σ W·|X − M|² for a CP model M in each slice along `mode`, without cancellation."""

    @abstractmethod
    def compute_tucker_slice_losses(
        self, core: Array, bases: Mapping[int, Array], mode: int
    ) -> Array:
        """Return Σ W·|X − M|² for a Tucker model M in each slice along `mode`."""

    @abstractmethod
    def count_observed_per_slice(self, mode: int) -> Array:
        """Return the number of observed entries in each slice along `mode`."""

    @abstractmethod
    def select_slices(self, mode: int, slice_indices: Array) -> "DataProblem":
        """Return the problem, without a ridge, of the slices `slice_indices` along `mode`.

        The indices must be in ascending order, and may repeat.
        """

    @abstractmethod
    def solve_core(
        self, bases: Mapping[int, Array], initial_core: Array, max_steps: int = 1000
    ) -> Array:
        """Return the Tucker core that minimises Σ W·|X − M|² for orthonormal `bases`.

        Args:
            bases: The factor of each truncated mode.
            initial_core: Where an iterative solver starts. If the minimiser is not unique, the
                result is the one nearest to it.
            max_steps: The maximum number of iterations.
        """

    @abstractmethod
    def estimate_complete_tensor(self) -> Tensor:
        """Return an estimate of X without missing entries or weights, for initialisation."""

    @abstractmethod
    def compute_weight_mttkrp(self, factors_t: Sequence[Array], mode: int) -> Array:
        """Return the MTTKRP of the weights W with real transposed factors of shape (R, Iₙ).

        The result has shape (R, I), or (R, 1) if W is constant along `mode`.
        """

    @abstractmethod
    def get_elementwise_arrays(self) -> ElementwiseArrays | None:
        """Return the values and weights, or None if X is sparse, on disk or on a device."""

    @abstractmethod
    def to_dense_values(self) -> Array:
        """Return X as a NumPy array of shape `shape`, with zeros at the missing entries."""

    @abstractmethod
    def get_dense_weights(self) -> Array | None:
        """Return W as an array that broadcasts to `shape`, or None if `is_complete`."""

    def get_weights_loader(self) -> Callable[[], Array] | None:
        """Return a function that computes `get_dense_weights` on demand, or None if `is_complete`.

        The function holds no reference to the caller's X, so it can be stored on a fit.

        The base class always returns None.
        """
        return None

    @abstractmethod
    def impute_missing(self, compute_estimate: Callable[[], Array]) -> Tensor:
        """Return W·X + (1 − W)·E, which under a mask is X with its missing entries taken from E.

        Args:
            compute_estimate: Returns E, of shape `shape`. It is not called if `is_complete`.
        """

    @abstractmethod
    def multiply_modes(self, matrices: Mapping[int, Array]) -> "DataProblem":
        """Return the dense problem of X times a square matrix in each given mode, with the same W.

        The caller must ensure that W is equal on all slices that a matrix combines.
        """

    def to_dense(self) -> "DataProblem":
        """Return the problem with any coordinate list of observed entries made a dense array.

        The base class has no coordinate list, and returns `self`.
        """
        return self

    @property
    def dense_copy_size(self) -> int:
        """The number of entries that conversion to dense arrays allocates; 0 if none is needed.

        The base class always returns 0.
        """
        return 0

    def iter_capped_problems(self) -> Iterator[Self]:
        """Yield the problem under increasing caps on its weights, if these span a wide range.

        The base class yields nothing.
        """
        return iter(())

    @property
    def max_observed_magnitude(self) -> float:
        """The largest observed |real or imaginary part|. Defined only if not `is_complete`.

        The base class raises `NotImplementedError`.
        """
        raise NotImplementedError

    def split_held_out(
        self, fraction: float, rng: np.random.Generator
    ) -> tuple["DataProblem", "DataProblem"]:
        """Split the observed entries at random into a training problem and a validation problem.

        The latter gets about `fraction` of them. In a dense array, they imitate the pattern of the
        missing entries. Defined only if not `is_complete`.

        The base class raises `NotImplementedError`.
        """
        raise NotImplementedError

    def estimate_spectral_bases(self, width: int) -> dict[int, Array] | None:
        """Return an orthonormal basis of about `width` leading directions for each mode, or None.

        It is for data of which so little is observed that the singular vectors of
        `estimate_complete_tensor` are mostly sampling noise.

        The base class always returns None.
        """
        return None

    @property
    def compressible_modes(self) -> Sequence[int]:
        """The modes for which `project_on_bases` accepts a basis; none in the base class."""
        return ()

    def build_surrogate(self, rank: int) -> Surrogate["DataProblem"] | None:
        """Return a compressed problem on which to search for a CP model of this `rank`.

        Returns None if compression is impossible, or would not save time.

        The base class always returns None.
        """
        return None

    def project_on_bases(
        self, bases: Mapping[int, Array], factors_t: Sequence[Array]
    ) -> Surrogate["DataProblem"]:
        """Return the surrogate of the data projected on orthonormal `bases`, of shape (Iₙ, kₙ).

        Its loss equals this problem's at the CP model `factors_t`, which must lie in their span.

        The base class raises `NotImplementedError`.
        """
        raise NotImplementedError


def compute_component_squared_norms(
    factors_t: Sequence[Array], skip_mode: int | None = None
) -> Array:
    """Return each component's product of squared row norms over the modes other than `skip_mode`.

    The transposed factors have shape (R, Iₙ), and the result has shape (R,).
    """
    row_squared_norms = (
        np.vecdot(factor_t, factor_t).real
        for mode, factor_t in enumerate(factors_t)
        if mode != skip_mode
    )
    return np.asarray(reduce(mul, row_squared_norms))
