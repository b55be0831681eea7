"""Numba kernels that solve a small problem in each slice of a mode."""

import numpy as np

from polyad.algebra import Array
from polyad.compiled import compile_kernel

# The number of slices that are solved together, so that the innermost loops are vectorised.
SLICES_PER_BLOCK = 64
# A safeguard: Jacobi's method converges quadratically, and normally stops far sooner.
MAX_JACOBI_SWEEPS = 40


@compile_kernel
def solve_slice_systems(gram: Array, rhs: Array) -> None:
    """Overwrite `rhs` with Γ⁻¹·rhs for each start and slice, by symmetric Gaussian elimination.

    Each pivot is clipped at 0 and raised by 1e-13 of Γ's diagonal entry, so that the solution stays
    finite if Γ is singular.

    Args:
        gram: Hermitian positive semidefinite matrices Γ, of shape (S·R, R, I), for S starts.
        rhs: The right-hand sides, of shape (S·R, I).
    """
    rank = gram.shape[1]
    n_slices = gram.shape[2]
    upper = np.empty((rank, rank, SLICES_PER_BLOCK), gram.dtype)
    multiplier = np.empty(SLICES_PER_BLOCK, gram.dtype)
    for offset in range(0, len(gram), rank):
        for first_slice in range(0, n_slices, SLICES_PER_BLOCK):
            count = min(SLICES_PER_BLOCK, n_slices - first_slice)
            # Copy the upper triangles of this block.
            for r in range(rank):
                for s in range(r, rank):
                    source = gram[offset + r, s, first_slice:]
                    target = upper[r, s]
                    for i in range(count):
                        target[i] = source[i]
            # Forward elimination, which leaves the reciprocal pivots on the diagonal.
            for r in range(rank):
                pivot = upper[r, r]
                diagonal = gram[offset + r, r, first_slice:]
                rhs_row = rhs[offset + r, first_slice:]
                for i in range(count):
                    pivot[i] = 1 / (max(pivot[i].real, 0) + 1e-13 * abs(diagonal[i].real) + 1e-290)
                for s in range(r + 1, rank):
                    source = upper[r, s]
                    target = rhs[offset + s, first_slice:]
                    for i in range(count):
                        multiplier[i] = source[i].conjugate() * pivot[i]
                        target[i] -= multiplier[i] * rhs_row[i]
                    for t in range(s, rank):
                        source = upper[r, t]
                        target = upper[s, t]
                        for i in range(count):
                            target[i] -= multiplier[i] * source[i]
            # Back substitution.
            for r in range(rank - 1, -1, -1):
                pivot = upper[r, r]
                rhs_row = rhs[offset + r, first_slice:]
                for s in range(r + 1, rank):
                    source = upper[r, s]
                    solution_row = rhs[offset + s, first_slice:]
                    for i in range(count):
                        rhs_row[i] -= source[i] * solution_row[i]
                for i in range(count):
                    rhs_row[i] *= pivot[i]


@compile_kernel
def solve_slice_procrustes(
    projected_slices: Array, row_offsets: Array, scores_t: Array, profile_factor_t: Array
) -> tuple[Array, Array]:
    """Solve PARAFAC2's orthogonal Procrustes problem in each of K slices Xₖ, of Jₖ rows.

    Pₖᵀ is the polar factor of H diag(aₖ) CᵀXₖᵀ. The scores aₖ are shifted by 1e-13 of the largest,
    and one-sided Jacobi (Hestenes 1958) is accurate enough to resolve the direction of a score that
    is otherwise zero. Such a score can therefore become non-zero again.

    Args:
        projected_slices: The matrices CᵀXₖᵀ, concatenated to shape (R, ΣJₖ).
        row_offsets: The index at which each slice begins, and the total, of shape (K + 1,).
        scores_t: Aᵀ, of shape (R, K).
        profile_factor_t: Hᵀ, of shape (R, R).

    Returns:
        The matrices Pₖᵀ, concatenated to shape (R, ΣJₖ), and CᵀXₖᵀPₖ, of shape (R, K, R).
    """
    rank = len(profile_factor_t)
    n_slices = scores_t.shape[1]
    polar_factors_t = np.zeros(projected_slices.shape)
    cores = np.zeros((rank, n_slices, rank))
    matrix = np.empty((rank, np.diff(row_offsets).max()))
    rotations = np.empty((rank, rank))
    for k in range(n_slices):
        # Unsigned indices avoid Numba's check for negative ones, which prevents vectorisation.
        offset = np.uint64(row_offsets[k])
        n_rows = np.uint64(row_offsets[k + 1] - row_offsets[k])
        matrix[:, :n_rows] = 0
        rotations[:] = 0
        squared_norm = 0.0
        max_score = 0.0
        for r in range(rank):
            max_score = max(max_score, abs(scores_t[r, k]))
        # Form H diag(aₖ) CᵀXₖᵀ.
        for q in range(rank):
            for r in range(rank):
                coefficient = profile_factor_t[r, q] * (scores_t[r, k] + 1e-13 * (max_score or 1.0))
                for i in range(n_rows):
                    matrix[q, i] += coefficient * projected_slices[r, offset + i]
            squared_norm += _compute_row_inner_product(matrix, q, q, n_rows)
        for q in range(rank):  # The shift gives a singular matrix an orthonormal polar factor too.
            matrix[q, q] += 1e-15 * np.sqrt(squared_norm) + 1e-100
            rotations[q, q] = 1
        # With UΣVᵀ its SVD, `matrix` becomes ΣVᵀ and `rotations` becomes Uᵀ. Then Pₖᵀ = UVᵀ.
        _orthogonalize_rows(matrix, rotations, n_rows)
        for r in range(rank):
            scale = 1 / (np.sqrt(_compute_row_inner_product(matrix, r, r, n_rows)) + 1e-150)
            for q in range(rank):
                coefficient = scale * rotations[r, q]
                for i in range(n_rows):
                    polar_factors_t[q, offset + i] += coefficient * matrix[r, i]
        for r in range(rank):
            for q in range(rank):
                total = 0.0
                for i in range(n_rows):
                    total += projected_slices[r, offset + i] * polar_factors_t[q, offset + i]
                cores[r, k, q] = total
    return polar_factors_t, cores


@compile_kernel
def _compute_row_inner_product(matrix: Array, p: int, q: int, length: np.uint64) -> float:
    """Return the inner product of the first `length` elements of rows `p` and `q` of `matrix`."""
    total = 0.0
    for i in range(length):
        total += matrix[p, i] * matrix[q, i]
    return total


@compile_kernel
def _orthogonalize_rows(matrix: Array, rotations: Array, length: np.uint64) -> None:
    """Make the rows of `matrix[:, :length]` orthogonal in place, by one-sided Jacobi rotations.

    Each rotation is also applied to the rows of the square matrix `rotations`.
    """
    for _ in range(MAX_JACOBI_SWEEPS):
        max_cosine = 0.0
        for p in range(len(matrix)):
            for q in range(p):
                squared_norm_p = _compute_row_inner_product(matrix, p, p, length)
                squared_norm_q = _compute_row_inner_product(matrix, q, q, length)
                inner_product = _compute_row_inner_product(matrix, p, q, length)
                cosine = abs(inner_product) / (
                    np.sqrt(squared_norm_p) * np.sqrt(squared_norm_q) + 1e-290
                )
                if cosine < 1e-15:
                    continue
                max_cosine = max(max_cosine, cosine)
                # cot 2θ, and the smaller root for tan θ, where θ is the angle of rotation.
                cot = (squared_norm_q - squared_norm_p) / (2 * inner_product)
                tan = np.copysign(1.0, cot) / (abs(cot) + np.sqrt(1 + cot * cot))
                cos = 1 / np.sqrt(1 + tan * tan)
                for target, width in ((matrix, length), (rotations, np.uint64(len(matrix)))):
                    for i in range(width):
                        x, y = target[p, i], target[q, i]
                        target[p, i], target[q, i] = cos * (x - tan * y), cos * (y + tan * x)
        if max_cosine < 1e-13:
            return
