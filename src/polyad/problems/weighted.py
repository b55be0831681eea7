"""Weighted least squares, of which a mask is the case with weights of 0 and 1."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from math import log, log10
from typing import Self

import numpy as np
import scipy

from polyad.algebra import EPS, Array
from polyad.problems.base import DataProblem, GaussNewtonStepSolver
from polyad.problems.gauss_newton import GaussNewtonSystem
from polyad.tensors.protocol import Contractible, Tensor, iter_mttkrps_lazily

# The limits on conjugate gradient steps per requested digit of accuracy. Under a mask, a new
# Gauss–Newton step soon reduces the loss faster than further steps of CG do.
MASKED_CG_STEPS_PER_DIGIT = 6
WEIGHTED_CG_STEPS_PER_DIGIT = 100

WEIGHT_CAP_RATIO = 5.0  # Between successive caps: small enough that a fit stays in its basin.
MAX_UNCAPPED_WEIGHT_RATIO = 100.0  # The largest weight over the median that needs no cap.
MIN_WEIGHT_CAP = 1e-20  # Smaller weights are below the rounding error of the other terms.


class WeightedProblem(DataProblem):
    """Least squares with entry weights W, in which each slice of a mode has its own Γ.

    Entry (r, s) of Γ is the MTTKRP of W with the elementwise products of components r and s.

    Attributes:
        weights: Booleans, or real numbers from 0 to 1.
        weight_tensor: W as a tensor, which may have size 1 in modes along which it is constant.
    """

    tensor: Tensor
    weights: Array
    weight_tensor: Contractible

    @property
    def has_binary_weights(self) -> bool:
        """True if the weights are a boolean mask of the observed entries."""
        return self.weights.dtype == bool

    def _iter_weight_mttkrps(
        self, get_factor_t: Callable[[int], Array], modes: Sequence[int]
    ) -> Iterator[tuple[int, Array]]:
        """Yield each of `modes` with the MTTKRP of W, of shape (P, I), or (P, 1) if W is constant.

        `get_factor_t(n)` returns the transposed factor of mode n, of shape (P, Iₙ). It is called
        lazily, and its result is conjugated.
        """

        def get_collapsed_factor_t(mode: int) -> Array:
            """Return the mode's transposed factor, summed over its slices if W has only one."""
            if self.weight_tensor.shape[mode] == 1:
                return np.asarray(get_factor_t(mode).sum(axis=1, keepdims=True))
            return get_factor_t(mode)

        return iter_mttkrps_lazily(self.weight_tensor, get_collapsed_factor_t, modes)

    def compute_weight_mttkrp(self, factors_t: Sequence[Array], mode: int) -> Array:
        """Return the MTTKRP of the weights W: (R, I), or (R, 1) if W is constant along `mode`."""
        _, mttkrp = next(self._iter_weight_mttkrps(factors_t.__getitem__, [mode]))
        return mttkrp

    def iter_grams(
        self, factors_t: Sequence[Array], modes: Sequence[int], n_starts: int
    ) -> Iterator[Array]:
        """Yield the weighted normal-equation matrices Γ of each mode, from one MTTKRP of W.

        The shape is (n_starts·R, R, I), with a matrix for each slice, or (n_starts·R, R) if W is
        constant along the mode.
        """
        rank = len(factors_t[0]) // n_starts
        row_indices, column_indices, packed_indices, is_lower = _build_triangle_indices(
            rank, n_starts
        )

        def multiply_component_pairs(mode: int) -> Array:
            """Return uᵣ·conj(uₛ) for each pair r ≤ s of rows of the mode's transposed factor."""
            factor_t = factors_t[mode]
            return np.asarray(
                factor_t.take(row_indices, axis=0) * factor_t.conj().take(column_indices, axis=0)
            )

        # Γ is Hermitian, so only its upper triangle is computed.
        for _, packed_gram in self._iter_weight_mttkrps(multiply_component_pairs, modes):
            gram = packed_gram.take(packed_indices, axis=0)
            if gram.dtype.kind == "c":
                np.conjugate(gram, out=gram, where=is_lower[..., None])
            yield gram if gram.shape[2] > 1 else gram[..., 0]

    def compute_missing_energy_ratio(self, factors_t: Sequence[Array]) -> Array:
        """Return the observed fraction of the entries over that of each component's squared norm.

        The result has shape (R,). Every entry with non-zero weight counts as fully observed.
        """
        if not self.has_binary_weights:  # An entry with a small weight is not missing.
            return self.binary_weight_problem.compute_missing_energy_ratio(factors_t)
        mode, mttkrp = next(
            self._iter_weight_mttkrps(lambda n: abs(factors_t[n]) ** 2, self.sweep_order)
        )
        observed_energies = (mttkrp.real * abs(factors_t[mode]) ** 2).sum(axis=1)
        return np.asarray(self.mean_weight / (observed_energies + 1e-300))

    def build_gauss_newton_system(self, factors_t: Sequence[Array]) -> GaussNewtonStepSolver:
        """Return the weighted Gauss–Newton system, which is solved by conjugate gradients."""
        return _WeightedGaussNewtonSystem(self, factors_t)

    def solve_core(
        self, bases: Mapping[int, Array], initial_core: Array, max_steps: int = 1000
    ) -> Array:
        """Return the weighted least-squares Tucker core for orthonormal `bases`.

        The normal equations are solved by at most `max_steps` of conjugate gradients from
        `initial_core`.
        """
        core_shape = initial_core.shape

        def multiply_normal_matrix(flat_core: Array) -> Array:
            """Return UᴴWU times a flattened core, where U is the Kronecker product of `bases`."""
            weighted_model = self.compute_weighted_tucker(flat_core.reshape(core_shape), bases)
            product = weighted_model.project_modes(bases).to_array()
            # The shift keeps the matrix definite if a direction is entirely unobserved.
            return np.asarray(product.ravel() + EPS**2 * flat_core)

        normal_matrix = scipy.sparse.linalg.LinearOperator(
            (initial_core.size, initial_core.size), multiply_normal_matrix, dtype=self.dtype
        )
        rhs = self.tensor.project_modes(bases).to_array().ravel()
        solution, _ = scipy.sparse.linalg.cg(
            normal_matrix, rhs, initial_core.ravel(), rtol=1e-11, maxiter=max_steps
        )
        return np.asarray(solution).reshape(core_shape)

    @abstractmethod
    def compute_weighted_tucker(self, core: Array, bases: Mapping[int, Array]) -> Tensor:
        """Return the elementwise product of W and the Tucker model with this `core` and `bases`."""

    @cached_property
    def binary_weight_problem(self) -> "WeightedProblem":
        """The problem of the same observed entries, with every non-zero weight set to 1."""
        return self.with_weights(self.weights > 0)

    @abstractmethod
    def with_weights(self, weights: Array) -> Self:
        """Return the problem of the same values under new `weights`, without a ridge.

        The new weights must be zero wherever the current ones are.
        """

    def iter_capped_problems(self) -> Iterator[Self]:
        """Yield the problem with its weights capped at their median, then at increasing caps.

        A few dominant weights create many local minima, which this continuation avoids. Nothing is
        yielded if the largest weight is at most `MAX_UNCAPPED_WEIGHT_RATIO` times the median.
        """
        if self.has_binary_weights:
            return
        median_weight = float(np.quantile(self.weights[self.weights > 0], 0.5, method="lower"))
        cap = max(median_weight, MIN_WEIGHT_CAP)
        if cap >= 1 / MAX_UNCAPPED_WEIGHT_RATIO:
            return
        for _ in range(round(-log(cap, WEIGHT_CAP_RATIO))):
            yield self.with_weights(np.minimum(self.weights / cap, 1)).with_ridge(self.ridge / cap)
            cap *= WEIGHT_CAP_RATIO

    @abstractmethod
    def compute_weighted_tangent(
        self, factors_t: Sequence[Array], tangents: Sequence[Array]
    ) -> Contractible:
        """Return W times the directional derivative of the CP model `factors_t` along `tangents`.

        Both have one array of shape (R, Iₙ) per mode.
        """


@cache
def _build_triangle_indices(rank: int, n_starts: int) -> tuple[Array, Array, Array, Array]:
    """Return indices that pack and unpack the upper triangles of stacked (rank, rank) matrices.

    Returns:
        The indices r, and the indices s, of the pairs r ≤ s among the stacked components of all
        starts; then, with shape (n_starts·rank, rank), the index of each matrix element in that
        list of pairs, and the mask of the elements below the diagonal.
    """
    row_indices, column_indices = np.triu_indices(rank)
    n_pairs = len(row_indices)
    packed_indices = np.empty((rank, rank), int)
    packed_indices[row_indices, column_indices] = np.arange(n_pairs)
    packed_indices[column_indices, row_indices] = np.arange(n_pairs)
    start_indices = np.arange(n_starts)[:, None]
    return (
        (row_indices + rank * start_indices).ravel(),
        (column_indices + rank * start_indices).ravel(),
        (packed_indices + n_pairs * start_indices[..., None]).reshape(-1, rank),
        np.tile(np.tri(rank, k=-1, dtype=bool), (n_starts, 1)),
    )


class _WeightedGaussNewtonSystem:
    """The Gauss–Newton system of a weighted problem at a CP model with unit-norm rows."""

    def __init__(self, problem: WeightedProblem, factors_t: Sequence[Array]) -> None:
        """Store the model, and build the unweighted system that is the preconditioner."""
        self._problem = problem
        self._factors_t = factors_t
        self._preconditioner = GaussNewtonSystem(factors_t, problem.ridge / problem.mean_weight)

    def solve(self, gradient: Sequence[Array], damping: float, accuracy: float) -> list[Array]:
        """Return the Levenberg–Marquardt step, by flexible conjugate gradients.

        The preconditioner is the system of complete data. The arguments and the result are those of
        `GaussNewtonStepSolver.solve`.
        """
        mean_weight = self._problem.mean_weight
        mode_offsets = np.cumsum(self._problem.shape)[:-1]
        residual = np.hstack(gradient)
        if self._problem.has_binary_weights:
            steps_per_digit = MASKED_CG_STEPS_PER_DIGIT
        else:
            steps_per_digit = WEIGHTED_CG_STEPS_PER_DIGIT
        max_steps = min(round(-steps_per_digit * log10(accuracy + EPS)), residual.size)

        step = np.zeros_like(residual)
        direction = np.zeros_like(residual)
        product = direction  # The damped Gauss–Newton matrix times `direction`.
        curvature = 1.0
        predicted_decrease = 0.0
        for _ in range(max_steps):
            preconditioned = np.hstack(
                self._preconditioner.solve(
                    np.hsplit(residual, mode_offsets), damping, accuracy=1e-4
                )
            )
            remaining_decrease = np.vdot(residual, preconditioned).real / mean_weight
            if remaining_decrease <= 0.1 * accuracy * predicted_decrease:
                break
            beta = np.vdot(product, preconditioned).real / curvature
            direction = preconditioned - beta * direction
            product = (
                self._multiply_gauss_newton_matrix(np.hsplit(direction, mode_offsets))
                + damping * mean_weight * direction
            )
            curvature = np.vdot(direction, product).real
            if curvature <= 0:
                break
            step_length = np.vdot(direction, residual).real / curvature
            step = step + step_length * direction
            residual = residual - step_length * product
            predicted_decrease += step_length**2 * curvature
        return np.hsplit(step, mode_offsets)

    def _multiply_gauss_newton_matrix(self, tangents: Sequence[Array]) -> Array:
        """Return JᴴWJ plus the ridge's term, times `tangents`, where J is the CP model's Jacobian.

        `tangents` has one array of shape (R, Iₙ) per mode. The result has shape (R, ΣIₙ).
        """
        factors_t = self._factors_t
        ridge = self._problem.ridge
        products = dict(
            self._problem.compute_weighted_tangent(factors_t, tangents).iter_mttkrps(factors_t)
        )
        if ridge:
            # The change in each component's scale that each mode's tangent causes.
            scale_changes = np.array([*map(np.vecdot, factors_t, tangents)])[..., None]
            for mode, other_modes_change in enumerate(scale_changes.sum(axis=0) - scale_changes):
                penalty_term = tangents[mode] + other_modes_change * factors_t[mode]
                products[mode] = products[mode] + ridge * penalty_term
        return np.hstack([products[mode] for mode in range(len(factors_t))])
