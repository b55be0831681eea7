"""Eigensolvers for the leading eigenpairs of the Gram matrix BBᴴ of a wide unfolding B.

In this module, `operator` is B, `squared_norm` is ‖B‖² (the sum of all eigenvalues), and the image
of a basis V is BBᴴV. The tail sum is the sum of the eigenvalues after the first k.
"""

from collections.abc import Callable
from dataclasses import replace
from math import nan, sqrt

import numpy as np
import scipy.linalg

from polyad.algebra import (
    EPS,
    Array,
    compute_squared_norm,
    get_seeded_gaussian,
    orthonormalize_columns,
)
from polyad.tensors.operator import UnfoldingOperator
from polyad.tensors.protocol import Subspace, SubspaceAccuracy

# Below this fraction of the largest eigenvalue, rounding makes the eigenvectors of a Gram matrix
# unreliable.
GRAM_RESOLUTION = 1e-10
# A subspace that is refined from sampled columns is accepted if the estimated excess of its tail
# sum is below this fraction. That estimate is very conservative, so this tolerance can be looser
# than `UnfoldingOperator.tolerance`.
SAMPLED_TOLERANCE = 1e-6
# Block Lanczos iterates on this many more vectors than requested, which speeds up convergence.
OVERSAMPLING = 4
# Block Lanczos stores about this many vectors for each requested eigenpair, so a Gram matrix with
# no more rows than that takes no more memory.
LANCZOS_VECTORS_PER_EIGENPAIR = 12


def solve_leading_subspace(
    operator: UnfoldingOperator, k: int, squared_norm: float, workspace_bytes: int, precise: bool
) -> Subspace:
    """Return at least min(k, n_rows) leading eigenpairs of BBᴴ, for the unfolding B = `operator`.

    It uses the cheapest accurate method.

    The methods are, in order: refining the subspace of sampled columns; decomposing the Gram matrix
    or running block Lanczos; and, if eigenvalue k is too small for the Gram matrix to resolve, the
    SVD of the triangular factor of B = LQ.

    Args:
        operator: The unfolding B. Its `tolerance` and `max_iterations` limit block Lanczos.
        k: The number of eigenpairs.
        squared_norm: The squared Frobenius norm of B.
        workspace_bytes: The memory that is available for decomposing the Gram matrix.
        precise: Whether to use the LQ factorization directly, if `operator` supports it.
    """
    k = min(k, operator.n_rows)
    if precise and operator.supports_lq:
        return _solve_by_lq(operator)

    if _should_sample_columns(operator, k):
        refined_subspace = _refine_sampled_subspace(operator, k, squared_norm)
        if refined_subspace is not None:
            return refined_subspace

    initial_basis = _find_basis_with_spectral_gap(operator, k, squared_norm)
    if initial_basis is None and _should_form_gram(operator, k, workspace_bytes):
        subspace = decompose_gram(operator.compute_gram(), k)
    else:
        subspace = _run_block_lanczos(operator, k, squared_norm, initial_basis)
    is_resolved = subspace.eigenvalues[k - 1] >= GRAM_RESOLUTION * subspace.eigenvalues[0]
    if is_resolved or not operator.supports_lq:
        return subspace
    return _solve_by_lq(operator)


def solve_certified_subspace(
    operator: UnfoldingOperator, k: int, squared_norm: float, workspace_bytes: int
) -> Subspace:
    """Return at least min(k, n_rows) leading eigenpairs of BBᴴ, for the unfolding B = `operator`.

    The result includes a bound on the error of its tail sums.

    If the Gram matrix is decomposed, `compute_tail_error_bound` covers only rounding. If it is too
    large, block Lanczos is used, and the bound also covers incomplete convergence. The parameters
    are those of `solve_leading_subspace`.
    """
    k = min(k, operator.n_rows)
    rounding_error = 2 * EPS * (operator.n_columns + operator.n_rows + 8) * squared_norm
    is_small = operator.nbytes <= 4 * workspace_bytes and operator.n_rows <= 3000
    if (
        is_small
        or operator.n_rows <= LANCZOS_VECTORS_PER_EIGENPAIR * k
        or _can_form_gram(operator, workspace_bytes)
    ):
        subspace = decompose_gram(operator.compute_gram(), k)
        return replace(subspace, compute_tail_error_bound=lambda _: rounding_error)

    subspace = _run_block_lanczos(operator, k, squared_norm)
    basis = subspace.get_basis(k)
    residual_norms = np.linalg.norm(
        operator.apply_gram(basis) - basis * subspace.eigenvalues, axis=0
    )
    rounding_factor = 1 + 4 * rounding_error / (squared_norm or 1)
    max_gram_squared_norm = operator.compute_gram_squared_norm() * rounding_factor

    def compute_tail_error_bound(rank: int) -> float:
        """Return a bound on how far the tail sum after `rank` Ritz values exceeds the exact one."""
        # Ritz values underestimate eigenvalues. An eigenvalue that Lanczos missed is at most the
        # trace or the Frobenius norm of the deflated Gram matrix, and the residual norms bound
        # the coupling between that matrix and the Ritz vectors.
        ritz_values = subspace.eigenvalues[:rank]
        deflated_squared_norm = (
            max_gram_squared_norm
            - compute_squared_norm(ritz_values)
            + 4 * rank * rounding_error * squared_norm
        )
        deflated_norm = sqrt(max(deflated_squared_norm, 0))
        max_missed_eigenvalue = min(subspace.compute_tail_sum(rank), deflated_norm)
        deficits = np.maximum(max_missed_eigenvalue - ritz_values, 0)
        return float(deficits.sum() + residual_norms[:rank].sum()) + (rank + 1) * rounding_error

    return replace(subspace, compute_tail_error_bound=compute_tail_error_bound)


def estimate_leading_subspace(
    operator: UnfoldingOperator, k: int, workspace_bytes: int, accuracy: SubspaceAccuracy
) -> Subspace:
    """Estimate min(k, n_rows) or more leading left singular vectors of the unfolding `operator`.

    They capture nearly as much of ‖B‖², for that unfolding B, as the exact ones.

    Depending on `accuracy` and on the cost, it uses sampled columns, a few steps of randomized
    subspace iteration, or the eigendecomposition of the Gram matrix if that fits in
    `workspace_bytes`. Convergence is not tested.
    """
    k = min(k, operator.n_rows)
    if (
        accuracy == "sample"
        and operator.supports_column_sampling
        and operator.n_rows > k
        and operator.n_columns > _choose_sample_size(operator, k)
    ):
        return _estimate_subspace_from_sample(operator, k)

    is_thorough = accuracy == "thorough"
    n_steps = 4 if is_thorough else 2
    max_gram_rows = 128 if operator.has_cheap_passes else max(128, operator.n_columns / 4)
    is_gram_expensive = operator.n_rows > 5 * k and (
        not is_thorough or operator.n_rows > max_gram_rows
    )
    if is_gram_expensive or not _should_form_gram(operator, k, workspace_bytes):
        return run_subspace_iteration(operator.apply_gram, _get_random_basis(operator, k), n_steps)

    gram = operator.compute_gram()
    if is_thorough or operator.n_rows <= max(2 * k, 32):
        return decompose_gram(gram, k)
    return run_subspace_iteration(gram.__matmul__, _get_random_basis(operator, k), n_steps + 1)


def decompose_gram(gram: Array, k: int) -> Subspace:
    """Return the k leading eigenpairs of the Hermitian positive semidefinite matrix `gram`.

    All eigenpairs are returned if `gram` is small or k is a large part of its size, since LAPACK
    then computes them all as fast as a subset.
    """
    size = len(gram)
    if size < 5 * k or size < 64:
        eigenvalues, eigenvectors = np.linalg.eigh(gram)
        return _build_subspace(eigenvalues[::-1], np.ascontiguousarray(eigenvectors[:, ::-1]))
    eigenvalues, eigenvectors = scipy.linalg.eigh(gram, subset_by_index=(size - k, size - 1))
    return _build_subspace(
        eigenvalues[::-1], np.ascontiguousarray(eigenvectors[:, ::-1]), trace=gram.trace().real
    )


def run_subspace_iteration(
    apply_gram: Callable[[Array], Array], basis: Array, n_steps: int
) -> Subspace:
    """Run `n_steps` steps of subspace iteration, with a Rayleigh–Ritz rotation in the last.

    Args:
        apply_gram: Multiplies an array of shape (n_rows, k) by the Gram matrix.
        basis: The initial vectors, of shape (n_rows, k). They must be orthonormal if `n_steps`
            is 1.
        n_steps: The number of calls to `apply_gram`.

    Returns:
        The k Ritz values, and the orthonormalized image of the Ritz vectors. The sum of the
        remaining eigenvalues is unknown, and is NaN.
    """
    for _ in range(n_steps - 1):
        basis = orthonormalize_columns(apply_gram(basis))
    image = apply_gram(basis)
    ritz_values, rotation = _solve_rayleigh_ritz(basis, image)
    return _build_subspace(ritz_values, orthonormalize_columns(image @ rotation), trace=nan)


def _build_subspace(eigenvalues: Array, eigenvectors: Array, trace: float = 0.0) -> Subspace:
    """Return a `Subspace` from descending eigenpairs, with negative eigenvalues clipped to 0.

    `trace` is the sum of all eigenvalues. It can be omitted if `eigenvalues` is complete.
    """
    eigenvalues = np.maximum(eigenvalues, 0)
    remaining_sum = max(trace - float(eigenvalues.sum()), 0.0)
    return Subspace(eigenvalues, remaining_sum, get_basis=lambda k: eigenvectors[:, :k])


def _solve_by_lq(operator: UnfoldingOperator) -> Subspace:
    """Return all eigenpairs of BBᴴ, for the unfolding B = `operator`, from the SVD of L in B = LQ.

    Unlike the Gram matrix, L resolves the small eigenvalues too.
    """
    left_vectors, singular_values, _ = np.linalg.svd(operator.compute_lq_triangle())
    return _build_subspace(singular_values**2, left_vectors)


def _can_form_gram(operator: UnfoldingOperator, workspace_bytes: int) -> bool:
    """Return True if the Gram matrix is cheap to form, and four copies fit in `workspace_bytes`."""
    gram_bytes = operator.n_rows**2 * operator.dtype.itemsize
    return operator.has_cheap_gram and 4 * gram_bytes <= workspace_bytes


def _should_form_gram(operator: UnfoldingOperator, k: int, workspace_bytes: int) -> bool:
    """Return True if decomposing the Gram matrix takes less memory or time than Lanczos for k."""
    is_smaller = operator.n_rows <= LANCZOS_VECTORS_PER_EIGENPAIR * k
    is_faster = _can_form_gram(operator, workspace_bytes) and operator.n_rows <= 100 * k + 600
    return is_smaller or is_faster


def _should_sample_columns(operator: UnfoldingOperator, k: int) -> bool:
    """Return True if `operator` can be sampled, and is large enough for that to pay at rank k."""
    return (
        operator.supports_column_sampling
        and operator.n_rows >= 10 * k
        and operator.n_columns >= 8 * _choose_sample_size(operator, k + 2)
    )


def _choose_sample_size(operator: UnfoldingOperator, k: int) -> int:
    """Return the number of columns of `operator` to sample in order to estimate k eigenvectors."""
    return max(28 * k, operator.n_columns // 128)


def _get_random_basis(operator: UnfoldingOperator, k: int) -> Array:
    """Return a fixed Gaussian matrix of shape (n_rows, k). Its columns are not orthonormal."""
    return get_seeded_gaussian(operator.n_rows, k, operator.dtype)


def _solve_rayleigh_ritz(basis: Array, image: Array) -> tuple[Array, Array]:
    """Return the Ritz values of a Gram matrix in an orthonormal `basis`, given its `image`.

    The Gram matrix is BBᴴ for an unfolding B, and `image` = BBᴴ @ `basis`.

    Returns:
        The Ritz values in descending order, and the unitary matrix `rotation` for which
        `basis @ rotation` has the Ritz vectors as its columns.
    """
    ritz_values, rotation = np.linalg.eigh(basis.conj().T @ image)
    return ritz_values[::-1], np.ascontiguousarray(rotation[:, ::-1])


def _estimate_tail_excess(ritz_vectors: Array, image: Array, ritz_values: Array) -> float:
    """Estimate by how much the sum of `ritz_values` is below the sum of the exact eigenvalues.

    The estimate is Σⱼ ‖BBᴴvⱼ − θⱼvⱼ‖² / θⱼ over the Ritz pairs (θⱼ, vⱼ), where `image` is
    BBᴴ @ `ritz_vectors`. The divisor is at least `GRAM_RESOLUTION` times the largest θ.
    """
    min_divisor = (GRAM_RESOLUTION * ritz_values[0]) or 1.0
    scales = np.sqrt(np.maximum(ritz_values, min_divisor))
    return compute_squared_norm((image - ritz_vectors * ritz_values) / scales)


def _find_basis_with_spectral_gap(
    operator: UnfoldingOperator, k: int, squared_norm: float
) -> Array | None:
    """Return an initial basis for block Lanczos on the unfolding B = `operator`, or None.

    There is one only if B is large, near square and has a spectral gap.

    Two steps of subspace iteration test whether eigenvalue k is over 30 times the next. Lanczos
    then converges faster than the Gram matrix can be decomposed.

    Returns:
        An orthonormal basis of shape (n_rows, k + OVERSAMPLING), or None.
    """
    if (
        not operator.supports_column_sampling
        or operator.n_rows < 100 + LANCZOS_VECTORS_PER_EIGENPAIR * k
        or operator.n_columns > 4 * operator.n_rows
    ):
        return None
    block_size = k + OVERSAMPLING
    estimate = run_subspace_iteration(
        operator.apply_gram, _get_random_basis(operator, block_size), n_steps=2
    )
    gap_threshold = max(30 * estimate.eigenvalues[k], GRAM_RESOLUTION * squared_norm)
    return estimate.get_basis(block_size) if estimate.eigenvalues[k - 1] > gap_threshold else None


def _estimate_subspace_from_sample(operator: UnfoldingOperator, k: int) -> Subspace:
    """Estimate k eigenpairs of BBᴴ and the tail sum, for the unfolding B = `operator`.

    It uses subspace iteration on sampled columns.

    The columns are rescaled so that their Gram matrix approximates BBᴴ.
    """
    sample_size = _choose_sample_size(operator, k)
    columns = operator.sample_columns(sample_size) * sqrt(operator.n_columns / sample_size)
    adjoint = columns.conj().T
    subspace = run_subspace_iteration(
        lambda basis: columns @ (adjoint @ basis), _get_random_basis(operator, k), n_steps=2
    )
    remaining_sum = max(compute_squared_norm(columns) - float(subspace.eigenvalues.sum()), 0.0)
    return replace(subspace, remaining_eigenvalue_sum=remaining_sum)


def _refine_sampled_subspace(
    operator: UnfoldingOperator, k: int, squared_norm: float
) -> Subspace | None:
    """Estimate k eigenvectors from sampled columns of the unfolding B, and refine them on B.

    The refinement takes at most two passes over B, which is `operator`.

    This requires eigenvalue k to exceed the whole tail sum. Such a gap proves that the sample
    missed no leading eigenvector, and makes each pass gain several digits.

    Returns:
        The subspace, or None if there is no such gap or `SAMPLED_TOLERANCE` is not reached.
    """
    estimate = _estimate_subspace_from_sample(operator, k + 2)
    sampled_tail_sum = estimate.compute_tail_sum(k)
    has_gap = estimate.eigenvalues[k - 1] > max(GRAM_RESOLUTION * squared_norm, sampled_tail_sum)
    if not has_gap:
        return None
    basis = estimate.get_basis(k)
    for _ in range(2):
        image = operator.apply_gram(basis)
        ritz_values, rotation = _solve_rayleigh_ritz(basis, image)
        tail_sum = max(squared_norm - float(ritz_values.sum()), 0.0)
        if ritz_values[-1] <= tail_sum:
            return None
        image = image @ rotation
        tail_excess = _estimate_tail_excess(basis @ rotation, image, ritz_values)
        # Any part of the tail sum that the sample did not predict may be one missed eigenvalue.
        next_eigenvalue = estimate.eigenvalues[k] + max(tail_sum - 1.15 * sampled_tail_sum, 0.0)
        basis = orthonormalize_columns(image)
        # That power step has reduced the excess by the squared ratio of the eigenvalues.
        convergence_factor = (next_eigenvalue / ritz_values[-1]) ** 2
        if tail_excess * convergence_factor <= SAMPLED_TOLERANCE * tail_sum:
            return _build_subspace(ritz_values, basis, trace=squared_norm)
    return None


def _run_block_lanczos(
    operator: UnfoldingOperator, k: int, squared_norm: float, initial_basis: Array | None = None
) -> Subspace:
    """Return k leading Ritz pairs of BBᴴ, for the unfolding B = `operator`, without forming BBᴴ.

    The method is thick-restart block Lanczos.

    It stops when the estimated excess of the tail sum is at most `operator.tolerance` times that
    sum, or after `operator.max_iterations` iterations.

    Args:
        operator: The unfolding B.
        k: The number of eigenpairs.
        squared_norm: The squared Frobenius norm of B.
        initial_basis: Orthonormal columns, of shape (n_rows, k + OVERSAMPLING). Random by default.
    """
    block_size = k + OVERSAMPLING
    restart_size = 2 * block_size
    if initial_basis is None:
        basis = orthonormalize_columns(_get_random_basis(operator, block_size))
    else:
        basis = initial_basis
    image = operator.apply_gram(basis)
    for iteration in range(1, operator.max_iterations + 1):
        ritz_values, rotation = _solve_rayleigh_ritz(basis, image)
        if basis.shape[1] > 3 * block_size:  # Restart from the leading Ritz vectors.
            basis = basis @ rotation[:, :restart_size]
            image = image @ rotation[:, :restart_size]
            rotation = np.eye(restart_size)
        ritz_vectors = basis @ rotation[:, :block_size]
        ritz_image = image @ rotation[:, :block_size]
        tail_sum = max(
            squared_norm - float(ritz_values[:k].sum()), GRAM_RESOLUTION**2 * squared_norm
        )
        tail_excess = _estimate_tail_excess(ritz_vectors[:, :k], ritz_image[:, :k], ritz_values[:k])
        if tail_excess <= operator.tolerance * tail_sum or iteration == operator.max_iterations:
            break
        new_block = _orthonormalize_against_basis(basis, ritz_image)
        basis = np.hstack([basis, new_block])
        image = np.hstack([image, operator.apply_gram(new_block)])
    return _build_subspace(ritz_values[:k], ritz_vectors, trace=squared_norm)


def _orthonormalize_against_basis(basis: Array, vectors: Array) -> Array:
    """Return orthonormal columns that are orthogonal to `basis`, and with it span `vectors`.

    It applies block Gram–Schmidt twice. `basis` has orthonormal columns, and the result has the
    shape of `vectors`.
    """
    new_block = vectors
    for _ in range(2):
        new_block = orthonormalize_columns(new_block - basis @ (basis.conj().T @ new_block))
    if abs(basis.conj().T @ new_block).max() < 1e-13:
        return new_block
    # Some vectors were already in the span of the basis. Only a QR factorization of all columns
    # replaces them with directions that are certain to be orthogonal to it.
    return orthonormalize_columns(np.hstack([basis, vectors]))[:, basis.shape[1] :]
