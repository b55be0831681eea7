"""A surrogate with full-size factors in some modes, since constraints apply to full factors."""

from collections.abc import Collection, Iterator, Sequence
from itertools import chain

import numpy as np

from polyad.algebra import Array
from polyad.problems.base import Problem
from polyad.problems.grams import multiply_gram
from polyad.problems.surrogate import Surrogate
from polyad.tensors.protocol import Contractible, iter_mttkrps_lazily


def expand_surrogate(surrogate: Surrogate[Problem], modes: Collection[int]) -> Surrogate[Problem]:
    """Return a surrogate on the same core whose factors in `modes` have the size of the data's."""
    expanded_bases = {mode: basis for mode, basis in surrogate.bases.items() if mode in modes}
    if not expanded_bases:
        return surrogate
    remaining_bases = {mode: basis for mode, basis in surrogate.bases.items() if mode not in modes}
    return Surrogate(ExpandedProblem(Surrogate(surrogate.problem, expanded_bases)), remaining_bases)


class _ExpandedTensor(Contractible):
    """The Tucker tensor `core` times the bases of `surrogate`, which is never formed."""

    def __init__(self, core: Contractible, surrogate: Surrogate[Problem]) -> None:
        self._core = core
        self._bases = surrogate.bases
        self.shape = tuple(
            len(self._bases[mode]) if mode in self._bases else size
            for mode, size in enumerate(core.shape)
        )
        self.dtype = core.dtype
        self.storage_order = core.storage_order

    @property
    def modes_by_pass(self) -> tuple[Sequence[int], ...]:
        """The groups of modes whose MTTKRPs share one pass, which are those of the core."""
        return self._core.modes_by_pass

    def iter_mttkrps(
        self, factors_t: Sequence[Array], modes: Sequence[int] | None = None
    ) -> Iterator[tuple[int, Array]]:
        """Yield each mode with the core's MTTKRP of the projected factors, times its basis."""
        bases = self._bases

        def project_factor(mode: int) -> Array:
            """Return the transposed factor of `mode`, projected on its basis if it has one."""
            return factors_t[mode] @ bases[mode].conj() if mode in bases else factors_t[mode]

        modes = modes or [*chain(*self.modes_by_pass)]
        for mode, mttkrp in iter_mttkrps_lazily(self._core, project_factor, modes):
            yield mode, (mttkrp @ bases[mode].T if mode in bases else mttkrp)


class ExpandedProblem(Problem):
    """The problem of a surrogate's core times its bases, at the cost of passes over the core.

    The entry weights must be constant along each mode that has a basis.
    """

    def __init__(self, surrogate: Surrogate[Problem]) -> None:
        core_problem = surrogate.problem
        self._surrogate = surrogate
        self._core_problem = core_problem
        super().__init__(
            _ExpandedTensor(core_problem.tensor, surrogate),
            core_problem.squared_norm,
            core_problem.n_observed,
            core_problem.mean_weight,
        )
        self.ridge = core_problem.ridge
        self.projection_residual = core_problem.projection_residual
        self.missing_fraction = core_problem.missing_fraction

    def iter_grams(
        self, factors_t: Sequence[Array], modes: Sequence[int], n_starts: int
    ) -> Iterator[Array]:
        """Yield each mode's normal-equation matrix Γ, as computed by the core's problem."""
        return self._core_problem.iter_grams(factors_t, modes, n_starts)

    def compute_residual(self, factors_t: Sequence[Array]) -> Contractible:
        """Return the weighted residual of a CP model, projected on the span of the bases."""
        projected_factors_t = self._surrogate.project_factors(factors_t)
        core_residual = self._core_problem.compute_residual(projected_factors_t)
        return _ExpandedTensor(core_residual, self._surrogate)

    def compute_missing_energy_ratio(self, factors_t: Sequence[Array]) -> Array:
        """Return each component's concentration in missing entries, from the core's problem."""
        return self._core_problem.compute_missing_energy_ratio(factors_t)

    def compute_loss(self, factors_t: Sequence[Array]) -> float:
        """Return the loss from one mode's normal equations, as ‖X‖² − Re⟨A, 2·MTTKRP − ΓA⟩."""
        mode, gram, mttkrp = next(self.normal_equations(factors_t))
        factor_t = factors_t[mode]
        reduction = np.vdot(factor_t, 2 * mttkrp - multiply_gram(gram, factor_t)).real
        return max(self.squared_norm - float(reduction), 0.0)
