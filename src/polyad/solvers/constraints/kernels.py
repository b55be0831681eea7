"""Compiled kernels of hierarchical ALS (HALS), for S stacked starts of rank R.

`factor_t` and `mttkrp` have shape (S·R, I). `gram` has shape (S·R, R, I), or (S·R, R, 1) if all
slices share it.
"""

import numpy as np

from polyad.algebra import Array
from polyad.compiled import compile_kernel

BLOCK_SIZE = 256  # Slices per block, whose entries stay in the L1 cache through all passes.


@compile_kernel
def _solve_unconstrained_row(
    gram: Array, mttkrp: Array, factor_t: Array, row: int, first_slice: int, out: Array
) -> None:
    """Write to `out` the least-squares value of `factor_t[row]`, with all other rows constant.

    This is (mttkrp[r] − Σ_{s ≠ r} Γ[r, s]·factor_t[s]) / Γ[r, r] within the row's start, for the
    `len(out)` slices from `first_slice`.
    """
    rank = gram.shape[1]
    is_gram_shared = gram.shape[2] == 1
    r = row % rank
    start_offset = row - r
    rhs = mttkrp[row, first_slice:]
    for i in range(len(out)):
        out[i] = rhs[i]
    # Unrolled by four rows, since loading and storing `out` costs more than the arithmetic.
    unrolled_count = 4 * (rank // 4) if is_gram_shared else 0
    for s in range(0, unrolled_count, 4):
        # Multiplying by the comparison zeroes the diagonal term without a branch.
        coupling_0 = gram[row, s, 0] * (s != r)
        coupling_1 = gram[row, s + 1, 0] * (s + 1 != r)
        coupling_2 = gram[row, s + 2, 0] * (s + 2 != r)
        coupling_3 = gram[row, s + 3, 0] * (s + 3 != r)
        row_0 = factor_t[start_offset + s, first_slice:]
        row_1 = factor_t[start_offset + s + 1, first_slice:]
        row_2 = factor_t[start_offset + s + 2, first_slice:]
        row_3 = factor_t[start_offset + s + 3, first_slice:]
        for i in range(len(out)):
            out[i] -= (
                coupling_0 * row_0[i]
                + coupling_1 * row_1[i]
                + coupling_2 * row_2[i]
                + coupling_3 * row_3[i]
            )
    for s in range(unrolled_count, rank):
        other_row = factor_t[start_offset + s, first_slice:]
        if s != r and is_gram_shared:
            coupling = gram[row, s, 0]
            for i in range(len(out)):
                out[i] -= coupling * other_row[i]
        elif s != r:
            couplings = gram[row, s, first_slice:]
            for i in range(len(out)):
                out[i] -= couplings[i] * other_row[i]
    if is_gram_shared:
        inverse_diagonal = 1 / (gram[row, r, 0] + 1e-290)
        for i in range(len(out)):
            out[i] *= inverse_diagonal
    else:
        diagonal = gram[row, r, first_slice:]
        for i in range(len(out)):
            out[i] /= diagonal[i] + 1e-290


@compile_kernel
def _count_zero_rows(factor_t: Array) -> int:
    """Return the number of rows of `factor_t` whose entries are all zero."""
    count = len(factor_t)
    for row in range(len(factor_t)):
        for i in range(factor_t.shape[1]):
            if factor_t[row, i] != 0:
                count -= 1
                break
    return count


@compile_kernel
def run_bounded_hals(
    gram: Array, mttkrp: Array, factor_t: Array, lower_bound: float, pass_count: int
) -> int:
    """Run `pass_count` passes of coordinate descent on `factor_t`, in place.

    Each row in turn becomes its least-squares value given the others, clipped at `lower_bound`.

    Returns:
        The number of rows that end all zero.
    """
    buffer = np.empty(BLOCK_SIZE)
    for first_slice in range(0, factor_t.shape[1], BLOCK_SIZE):
        target = buffer[: min(BLOCK_SIZE, factor_t.shape[1] - first_slice)]
        for _ in range(pass_count):
            for row in range(len(factor_t)):
                _solve_unconstrained_row(gram, mttkrp, factor_t, row, first_slice, target)
                values = factor_t[row, first_slice:]
                for i in range(len(target)):
                    values[i] = target[i] if target[i] > lower_bound else lower_bound
    return _count_zero_rows(factor_t)


@compile_kernel
def run_unimodal_hals(gram: Array, mttkrp: Array, factor_t: Array, lower_bound: float) -> int:
    """Replace each row of `factor_t` in turn by the unimodal regression of its least-squares value.

    The regression is exact (Stout 2008). It fits every prefix and every suffix by isotonic
    regression, with entries of at least `lower_bound`, and joins the best pair at the peak.

    Returns:
        The number of rows that end all zero.
    """
    size = factor_t.shape[1]
    target = np.empty(size)
    weights = np.ones(size)
    # Index [side, length] describes the increasing fit of that many entries from the left (side 0)
    # or from the right (side 1): its last constant block, and its reduction of the squared error.
    block_means = np.zeros((2, size + 1))
    block_weights = np.zeros((2, size + 1))
    block_starts = np.zeros((2, size + 1), np.int64)
    reductions = np.zeros((2, size + 1))
    for row in range(len(factor_t)):
        # A literal 0 would make Numba compile a second specialization.
        _solve_unconstrained_row(gram, mttkrp, factor_t, row, np.int64(0), target)  # type: ignore[arg-type]
        if gram.shape[2] > 1:
            diagonal = gram[row, row % gram.shape[1]]
            max_diagonal = 1e-290
            for i in range(size):
                max_diagonal = max(max_diagonal, diagonal[i])
            for i in range(size):
                weights[i] = max(diagonal[i] / max_diagonal, 1e-12)

        for side in range(2):
            for length in range(1, size + 1):
                i = size - length if side else length - 1
                mean = target[i]
                weight = weights[i]
                start = length - 1
                while start > 0 and block_means[side, start] >= mean:  # Pool adjacent violators.
                    weight += block_weights[side, start]
                    mean += (block_means[side, start] - mean) * block_weights[side, start] / weight
                    start = block_starts[side, start]
                block_means[side, length] = mean
                block_weights[side, length] = weight
                block_starts[side, length] = start
                block_reduction = weight * mean * mean if mean > lower_bound else 0
                reductions[side, length] = reductions[side, start] + block_reduction

        peak_index = 0
        for length in range(size + 1):
            best_reduction = reductions[0, peak_index] + reductions[1, size - peak_index]
            if reductions[0, length] + reductions[1, size - length] > best_reduction:
                peak_index = length

        for side in range(2):
            length = size - peak_index if side else peak_index
            while length > 0:
                value = max(block_means[side, length], lower_bound)
                for i in range(block_starts[side, length], length):
                    factor_t[row, size - 1 - i if side else i] = value
                length = block_starts[side, length]
    return _count_zero_rows(factor_t)
