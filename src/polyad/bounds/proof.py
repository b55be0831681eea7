"""A split that is built from a CP model M, and whose bound equals M's error if M is clearly best.

The data is projected on the span of M's factor in one mode after another. The component outside
each span goes to that mode's unfolding, with a fraction wₙ of M that is just large enough to
dominate it. The core that remains gets the remaining fraction u of M. `split_inequality` then gives

    ‖X − T‖² ≥ ‖X‖² − Σ sₙ² + c‖T − M‖²

for every model T of M's rank, where c is a reserved fraction of M. docs/proof.md derives this.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from math import inf, prod, sqrt

import numpy as np

from polyad.algebra import (
    Array,
    compute_gram,
    compute_hadamard_gram,
    compute_lq_triangle,
    compute_squared_norm,
    orthonormalize_columns,
    reconstruct_cp_tensor,
    unfold_tensor,
)
from polyad.bounds.existence import compute_closedness_radius
from polyad.bounds.flattenings import MAX_GRAM_SIZE, iter_core_split_bounds
from polyad.bounds.spectra import CPSpectra, compute_rounding_slack
from polyad.bounds.split_inequality import (
    GAP_RTOL,
    bound_leading_eigenvalue_sum,
    compute_error_lower_bound,
)
from polyad.fitting.cp.refine import refine_model
from polyad.problems.complete import CompleteProblem
from polyad.solvers.cp import Terms
from polyad.solvers.stopping import PROOF_CRITERIA, TIGHT_PROOF_CRITERIA

RESERVED_FRACTION = 0.01
"""c, the fraction of the model that no unfolding gets. It confines all better models to a ball."""

FRACTION_MARGIN = 0.03
"""What a mode gets beyond its need, relative to uₙ, since no fit is exactly stationary."""

MAX_GAP_TO_GRADIENT_RATIO = 1e5
"""A gap above this multiple of the squared gradient has another cause: refining cannot close it."""


@dataclass(frozen=True, order=True)
class OptimalityProof:
    """A lower bound on the squared error. Instances are ordered by it, so `max` gives the best.

    Attributes:
        lower_bound: No model of the given ranks has a lower squared error.
        best_exists: Whether it is proved that some model attains the infimum of the error.
    """

    lower_bound: float = 0.0
    best_exists: bool = False


def build_proof_from_model(
    spectra: CPSpectra, factors_t: Sequence[Array], squared_error: float, *, tighten: bool
) -> OptimalityProof:
    """Return a lower bound on the squared error of rank-R CP models, from a split built on one.

    If a gap remains that the model's gradient can explain, the model is refined without
    constraints, and the split of the refined model is tried too.

    Args:
        spectra: The eigenvalues of the complete data, up to rank R.
        factors_t: The model's transposed factors, of shapes (R, Iₙ), which include its weights.
        squared_error: The model's squared error.
        tighten: Whether to try every mode order and flattening, and to refine whatever the gap.

    Returns:
        The proof. Its bound is 0 if the method does not apply: to a matrix, a core above 2²⁰
        entries, a model that is exact or no better than zero, or a complex model of real data.
    """
    tensor = spectra.tensor
    rank = len(factors_t[0])
    if (
        tensor.is_matrix
        or prod(min(size, rank) for size in tensor.shape) > MAX_GRAM_SIZE**2
        or not compute_rounding_slack(tensor) < squared_error < tensor.squared_norm
        or not np.can_cast(factors_t[0].dtype, tensor.dtype)
    ):
        return OptimalityProof(best_exists=tensor.is_matrix)
    terms = Terms.of([factor_t.astype(tensor.dtype, copy=False) for factor_t in factors_t])
    splitter = _ModelSplitter(spectra, terms, squared_error)
    proof = splitter.find_best_proof(tighten=tighten)
    if proof is None:
        return OptimalityProof()
    if proof.lower_bound >= squared_error * (1 - GAP_RTOL):
        return proof
    gap = squared_error - proof.lower_bound
    if not tighten and MAX_GAP_TO_GRADIENT_RATIO * splitter.compute_squared_gradient_norm() < gap:
        return proof
    criteria = TIGHT_PROOF_CRITERIA if tighten else PROOF_CRITERIA
    run = refine_model(CompleteProblem(tensor), terms, criteria, {}, {})
    refined_splitter = _ModelSplitter(spectra, run.model, run.squared_error)
    refined_proof = refined_splitter.find_best_proof(tighten=tighten)
    return proof if refined_proof is None else max(proof, refined_proof)


class _ModelSplitter:
    """Builds and evaluates the splits of one CP model M, which differ in the order of the modes.

    Only the modes that are longer than the rank are projected.
    """

    def __init__(self, spectra: CPSpectra, terms: Terms, squared_error: float) -> None:
        """Compress `terms` to the spans of its factors, and compute that core's Gram matrices."""
        self._spectra = spectra
        self._tensor = spectra.tensor
        self._squared_error = squared_error
        self._target_bound = squared_error * (1 - GAP_RTOL)
        self._factors_t = terms.factors_t
        self._rank = len(terms.weights)
        self._bases = {
            mode: orthonormalize_columns(factor_t.T)
            for mode, factor_t in enumerate(terms.factors_t)
            if factor_t.shape[1] > self._rank
        }
        core_factors_t = [
            factor_t @ self._bases[mode].conj() if mode in self._bases else factor_t
            for mode, factor_t in enumerate(terms.factors_t)
        ]
        self._core_terms = Terms(terms.weights, core_factors_t)
        self._model_core = reconstruct_cp_tensor(self._core_terms.to_weighted_factors())
        self._model_grams = {
            mode: compute_gram(unfold_tensor(self._model_core, mode)).T for mode in self._bases
        }
        self._min_eigenvalues = {
            mode: float(np.linalg.eigvalsh(gram)[0]) for mode, gram in self._model_grams.items()
        }

    @cached_property
    def _mttkrps(self) -> dict[int, Array]:
        """The (R, Iₙ) MTTKRP of the data with the model's unit factors, for each mode."""
        return dict(self._tensor.iter_mttkrps(self._factors_t))

    def compute_squared_gradient_norm(self) -> float:
        """Return the sum over the modes of the squared residual of the ALS normal equations.

        It approximates the decrease of the squared error from refitting each factor.
        """
        grams = [compute_gram(factor_t) for factor_t in self._factors_t]
        weights = self._core_terms.weights
        return sum(
            compute_squared_norm(
                mttkrp - (compute_hadamard_gram(grams, mode) * weights) @ self._factors_t[mode]
            )
            for mode, mttkrp in self._mttkrps.items()
        )

    def find_best_proof(self, *, tighten: bool) -> OptimalityProof | None:
        """Return the split with the largest bound, or None if the residual dominates the model.

        The modes are projected in ascending order of their ratio of noise to signal. With
        `tighten`, the cyclic shifts of that order are tried too, until the gap is closed.
        """
        if min(self._min_eigenvalues.values(), default=inf) <= compute_rounding_slack(self._tensor):
            return None
        # Eigenvalue R + 1 of the data, or 0. No projection of rank R leaves a smaller one.
        noise_eigenvalues = {
            mode: self._spectra.mode_subspaces[mode].eigenvalues[self._rank : self._rank + 1].sum()
            for mode in self._bases
        }
        modes = sorted(self._bases, key=lambda n: noise_eigenvalues[n] / self._min_eigenvalues[n])
        order_count = max(len(modes), 1) if tighten else 1
        proofs = []
        for shift in range(order_count):
            order = modes[shift:] + modes[:shift]
            if not order or noise_eigenvalues[order[0]] < self._min_eigenvalues[order[0]]:
                proofs += self._build_proofs_for_order(order, tighten=tighten)
            if proofs and max(proofs).lower_bound >= self._target_bound:
                break
        return max(proofs, default=None)

    def _build_proofs_for_order(
        self, order: Sequence[int], *, tighten: bool
    ) -> list[OptimalityProof]:
        """Project the modes in `order`, and return a proof for each split of the core in turn.

        The first split retains the entire core. While a gap remains, the first flattening of
        `iter_core_split_bounds` follows, or with `tighten` each in turn. The list is empty if the
        modes need so much of the model that less than `RESERVED_FRACTION` is left for the core.
        """
        tensor = self._tensor
        remaining_fraction = 1 - RESERVED_FRACTION
        mode_parts = []
        for mode in order:
            if tensor is self._tensor:
                subspace = self._spectra.mode_subspaces[mode]
            else:
                subspace = tensor.compute_certified_subspace([mode], self._rank + 1)
            projection = tensor.project_modes({mode: self._bases[mode]})
            # By Ky Fan's principle, the largest eigenvalue outside the span is at most the sum of
            # the R + 1 largest eigenvalues, minus the squared norm of the projection.
            tail = subspace.compute_tail_lower_bound(self._rank + 1)
            noise_bound = max(tensor.squared_norm - projection.squared_norm - tail, 0)
            noise_bound += 2 * compute_rounding_slack(self._tensor)
            mode_fraction = (
                noise_bound / (remaining_fraction * self._min_eigenvalues[mode])
                + FRACTION_MARGIN * remaining_fraction
            )
            if remaining_fraction - mode_fraction < RESERVED_FRACTION:
                return []
            mode_parts.append((mode, mode_fraction, remaining_fraction, noise_bound))
            tensor = projection
            remaining_fraction -= mode_fraction

        retained_outside_core = RESERVED_FRACTION * compute_squared_norm(self._model_core)
        retained_outside_core += sum(self._bound_mode_part(*part) for part in mode_parts)
        residual = tensor.to_array() - self._model_core
        core_squared_norm = compute_squared_norm(remaining_fraction * self._model_core + residual)
        proofs = [self._build_proof(retained_outside_core + core_squared_norm / remaining_fraction)]
        core_bounds = iter_core_split_bounds(self._core_terms, residual, remaining_fraction)
        if not tighten:
            core_bounds = islice(core_bounds, 1)
        while proofs[-1].lower_bound < self._target_bound:
            retained_in_core = next(core_bounds, None)
            if not retained_in_core:
                break
            proofs.append(self._build_proof(retained_outside_core + retained_in_core))
        return proofs

    def _bound_mode_part(
        self, mode: int, mode_fraction: float, remaining_fraction: float, noise_bound: float
    ) -> float:
        """Return an upper bound on the retained squared norm of one mode's part, √w·M + QX/√u.

        Q projects `mode` on the complement of the span of M's factor. The bound is the sum of the R
        largest eigenvalues of a 2R × 2R matrix that dominates the part's Gram matrix.

        Args:
            mode: The mode along which the part is unfolded.
            mode_fraction: w, the fraction of the model that is assigned to this mode.
            remaining_fraction: u, the fraction that was unassigned before this mode.
            noise_bound: An upper bound on the squared spectral norm of QX.
        """
        basis = self._bases[mode]
        rank = self._rank
        weighted_factor = self._core_terms.factors_t[mode].T * self._core_terms.weights
        cross_products = weighted_factor.conj() @ self._mttkrps[mode]
        coupling = compute_lq_triangle(cross_products - cross_products @ basis.conj() @ basis.T)
        coupling = coupling * sqrt(mode_fraction / remaining_fraction)
        # Only the lower triangle is read.
        gram = np.eye(2 * rank, dtype=coupling.dtype) * (noise_bound / remaining_fraction)
        gram[:rank, :rank] = mode_fraction * self._model_grams[mode]
        gram[rank:, :rank] = coupling.T
        return bound_leading_eigenvalue_sum(
            gram,
            rank,
            summation_length=self._model_core.size // rank,
            squared_norm=gram.trace().real,
        )

    def _build_proof(self, retained_squared_norm: float) -> OptimalityProof:
        """Return the bound ‖X‖² − `retained_squared_norm`, and whether a best model must exist.

        Every model T has a squared error of at least bound + c‖T − M‖², so all that are as good as
        M lie in a ball. A best one exists if that is within `compute_closedness_radius` of M.
        """
        tensor = self._tensor
        growth_factor = 1 + float(abs(self._core_terms.weights).sum()) / sqrt(tensor.squared_norm)
        lower_bound = max(
            float(compute_error_lower_bound(tensor, retained_squared_norm, growth_factor)), 0.0
        )
        gap = self._squared_error - lower_bound + growth_factor**2 * compute_rounding_slack(tensor)
        squared_radius = gap / RESERVED_FRACTION
        best_exists = (
            lower_bound > 0
            and squared_radius < self._squared_error  # Otherwise the next test is sure to fail.
            and squared_radius < compute_closedness_radius(self._core_terms) ** 2
        )
        return OptimalityProof(lower_bound, bool(best_exists))
