"""Weighted Tucker fits, by Levenberg–Marquardt on the manifold of fixed multilinear rank.

The tangent space is that of Kressner, Steinlechner and Vandereycken (2014). In its orthonormal
coordinates, the Gauss–Newton matrix of complete data is the identity, so the number of conjugate
gradient (CG) iterations depends only on how much the entry weights vary.
"""

from math import inf, prod

import numpy as np
import scipy

from polyad.algebra import EPS, Array, compute_mode_product, compute_squared_norm, unfold_tensor
from polyad.problems.weighted import WeightedProblem
from polyad.solvers.hooi import OrthonormalTucker, compute_hosvd, iter_partial_projections
from polyad.solvers.loop import Solver
from polyad.tensors.dense.tensor import DenseTensor
from polyad.tensors.protocol import Tensor

INITIAL_CG_ITERATIONS = 30  # The limit per step. Under a mask it is never raised.
MAX_CG_ITERATIONS = 1000  # Under non-binary weights, the limit doubles up to this.
CG_RTOL = 0.05  # An inexact Gauss–Newton step needs no more accuracy.
MAX_DAMPING = 1e4  # If no smaller damping lowers the loss, the solver has stalled.

# Above this ratio of actual to predicted decrease the damping is lowered, and at or below the
# second it is raised.
GOOD_DECREASE_RATIO = 0.6
POOR_DECREASE_RATIO = 0.2


class _TangentSpace:
    """The tangent space of the fixed-rank manifold at a Tucker model, in orthonormal coordinates.

    A coordinate vector concatenates the flattened change of the core, and then a flattened block
    for each truncated mode, whose columns are orthogonal to that mode's basis.
    """

    def __init__(self, model: OrthonormalTucker) -> None:
        """Compute the row space of each truncated mode's unfolding of the core, by SVD."""
        self.core = model.core.to_array()
        self.bases = model.bases
        # The right singular vectors of each unfolding of the core, as rows.
        self._core_row_spaces = {
            mode: np.linalg.svd(unfold_tensor(self.core, mode), full_matrices=False)[2]
            for mode in self.bases
        }
        block_shapes = [
            (len(self.bases[mode]), len(row_space))
            for mode, row_space in self._core_row_spaces.items()
        ]
        self._split_indices = np.cumsum([self.core.size, *map(prod, block_shapes)])[:-1]

    def project_tensor(self, tensor: Tensor) -> Array:
        """Return the coordinate vector of the orthogonal projection of `tensor` on this space."""
        blocks = []
        for mode, partial_core in iter_partial_projections(tensor, self.bases, list(self.bases)):
            row_space = self._core_row_spaces[mode]
            block = unfold_tensor(partial_core.to_array(), mode) @ row_space.conj().T
            basis = self.bases[mode]
            blocks.append(block - basis @ (basis.conj().T @ block))
        core = partial_core.project_modes({mode: basis}) if blocks else tensor
        return np.concatenate([core.to_array(), *blocks], axis=None)

    def to_tucker(self, coordinates: Array) -> tuple[Array, dict[int, Array]]:
        """Return a tangent vector as a Tucker core and factors, of up to twice the ranks."""
        core_block, *factor_blocks = np.split(coordinates, self._split_indices)
        factors = {
            mode: np.hstack([basis, block.reshape(len(basis), -1)])
            for (mode, basis), block in zip(self.bases.items(), factor_blocks, strict=True)
        }
        shape = [
            factors[mode].shape[1] if mode in factors else size
            for mode, size in enumerate(self.core.shape)
        ]
        core = np.zeros(shape, coordinates.dtype)
        leading_index = tuple(map(slice, self.core.shape))
        core[leading_index] = core_block.reshape(self.core.shape)
        for mode, row_space in self._core_row_spaces.items():
            new_columns = slice(self.core.shape[mode], None)
            index = (*leading_index[:mode], new_columns, *leading_index[mode + 1 :])
            core_view = np.moveaxis(core[index], mode, 0)
            core_view[...] = row_space.reshape(core_view.shape)
        return core, factors

    def retract_to_manifold(self, coordinates: Array) -> OrthonormalTucker:
        """Truncate the tensor that has these coordinates to the model's ranks, by the HOSVD."""
        core, factors = self.to_tucker(coordinates)
        for mode, factor in factors.items():
            factors[mode], triangle = np.linalg.qr(factor)
            core = compute_mode_product(core, triangle, mode)
        ranks = {mode: self.core.shape[mode] for mode in factors}
        truncated = compute_hosvd(DenseTensor(core), ranks)
        bases = {mode: factor @ truncated.bases[mode] for mode, factor in factors.items()}
        return OrthonormalTucker(bases, truncated.core)


def compute_tucker_missing_energy_ratio(
    problem: WeightedProblem, model: OrthonormalTucker
) -> float:
    """Return the mean square of `model` over all entries, divided by that of the observed data.

    A ratio far above 1 means that the model has grown in the missing entries.
    """
    unweighted = problem if problem.has_binary_weights else problem.binary_weight_problem
    return model.core.squared_norm * unweighted.mean_weight / (unweighted.squared_norm or 1)


class TuckerCompletionSolver(Solver[OrthonormalTucker]):
    """Riemannian Levenberg–Marquardt for weighted Tucker, with each step solved by CG.

    The damping penalizes the change of the model's tensor, which keeps it from growing where no
    data determines it.

    Args:
        problem: The weighted objective.
        start: The initial model, which sets the ranks.
        damping: The initial damping, relative to the mean entry weight.
    """

    def __init__(
        self, problem: WeightedProblem, start: OrthonormalTucker, damping: float = 0.01
    ) -> None:
        self._problem = problem
        self._model = start
        self._damping = damping * problem.mean_weight
        self._max_cg_iterations = INITIAL_CG_ITERATIONS
        self.squared_error = self._compute_loss(start)

    def _compute_loss(self, model: OrthonormalTucker) -> float:
        """Return the weighted squared error of `model`, plus ridge·‖core‖²."""
        error = self._problem.compute_tucker_loss(model.core.to_array(), model.bases)
        return error + self._problem.ridge * model.core.squared_norm

    def get_result(self) -> tuple[OrthonormalTucker, float]:
        """Return the model with orthogonal core slices, and its loss with any ridge penalty."""
        return self._model.orthogonalize_core(self._model.bases), self.squared_error

    def compute_divergence(self) -> float:
        """Return the model's growth in the missing entries, or 1 if a ridge bounds the model."""
        if self._problem.ridge:
            return 1.0
        return compute_tucker_missing_energy_ratio(self._problem, self._model)

    def _multiply_hessian(self, space: _TangentSpace, vector: Array, damping: float = 0.0) -> Array:
        """Return (PWP + ridge + damping)·vector, where W weights and P projects on `space`."""
        problem = self._problem
        product = space.project_tensor(problem.compute_weighted_tucker(*space.to_tucker(vector)))
        return np.asarray(product + (problem.ridge + damping) * vector)

    def _solve_damped_system(self, space: _TangentSpace, rhs: Array) -> tuple[Array, bool]:
        """Return the damped Gauss–Newton step by CG, and whether CG reached its iteration limit."""
        system = scipy.sparse.linalg.LinearOperator(
            (len(rhs), len(rhs)),
            lambda vector: self._multiply_hessian(space, vector, self._damping),
            dtype=self._problem.dtype,
        )
        step, exit_code = scipy.sparse.linalg.cg(
            system, rhs, rtol=CG_RTOL, maxiter=self._max_cg_iterations
        )
        is_truncated = exit_code != 0
        # Non-binary weights need more iterations, but do converge.
        if is_truncated and not self._problem.has_binary_weights:
            self._max_cg_iterations = min(2 * self._max_cg_iterations, MAX_CG_ITERATIONS)
        return step, is_truncated

    def step(self) -> float | None:
        """Take one damped Gauss–Newton step, raising the damping until the loss decreases.

        Returns:
            An estimate of the remaining decrease, or None if the damping reaches `MAX_DAMPING`.
        """
        problem = self._problem
        space = _TangentSpace(self._model)
        projected_data = space.project_tensor(problem.tensor)
        model_coordinates = np.pad(space.core.ravel(), (0, len(projected_data) - space.core.size))
        rhs = projected_data - self._multiply_hessian(space, model_coordinates)
        while self._damping < MAX_DAMPING:
            step, is_truncated = self._solve_damped_system(space, rhs)
            damping_term = self._damping * compute_squared_norm(step)
            predicted_decrease = float(np.vdot(rhs, step).real) + damping_term
            if predicted_decrease <= 100 * EPS * (self.squared_error + EPS * problem.squared_norm):
                return 0.0

            trial = space.retract_to_manifold(model_coordinates + step)
            trial_error = self._compute_loss(trial)
            decrease = self.squared_error - trial_error
            is_well_predicted = decrease > GOOD_DECREASE_RATIO * predicted_decrease
            is_acceptable = decrease > POOR_DECREASE_RATIO * predicted_decrease
            if is_well_predicted:
                self._damping *= 0.2
            elif not is_acceptable:
                self._damping *= 5

            if decrease > 0:
                self._model = trial
                self.squared_error = trial_error
                # Much more decrease may remain if the damping or the CG limit shortened the step.
                if is_truncated or damping_term > 0.05 * predicted_decrease:
                    return inf if is_well_predicted else 10 * decrease
                return decrease
        return None
