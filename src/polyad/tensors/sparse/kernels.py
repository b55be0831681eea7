"""Numba kernels over the stored entries of a sparse tensor.

`group_offsets`, `factor_indices`, `row_indices` and `values` are the fields of an `EntryGroups`.
`stacked_factors` has the factors of the contracted modes one below another, and
`factor_indices[entry]` lists the entry's row of each: its "factor rows". `widths` has the number of
columns of each factor. One call processes the groups in `range(start_group, stop_group)`, so that
threads can process different ranges.
"""

from typing import Any

import numpy as np

from polyad.algebra import Array
from polyad.compiled import compile_kernel


@compile_kernel
def evaluate_cp_entries(
    indices: Array,
    mode_offsets: Array,
    stacked_factors: Array,
    out: Array,
    start_entry: int,
    stop_entry: int,
) -> None:
    """Write the values of a CP model at `indices` (ndim, nnz) to `out[start_entry:stop_entry]`.

    `stacked_factors` has shape (Σ I_n, R), and the factor of mode n starts at `mode_offsets[n]`.
    """
    product = np.empty(stacked_factors.shape[1], stacked_factors.dtype)
    for entry in range(start_entry, stop_entry):
        first_row = stacked_factors[indices[0, entry]]
        factor_row = stacked_factors[mode_offsets[1] + indices[1, entry]]
        for r in range(len(product)):
            product[r] = first_row[r] * factor_row[r]
        for mode in range(2, len(mode_offsets)):
            factor_row = stacked_factors[mode_offsets[mode] + indices[mode, entry]]
            for r in range(len(product)):
                product[r] *= factor_row[r]
        out[entry] = 0
        for r in range(len(product)):
            out[entry] += product[r]


@compile_kernel
def add_hadamard_rows(
    group_offsets: Array,
    factor_indices: Array,
    values: Array,
    stacked_factors: Array,
    out: Array,
    start_group: int,
    stop_group: int,
) -> None:
    """Accumulate a sparse MTTKRP in `out`, of shape (n_groups, R).

    Each entry adds its value times the elementwise product of its factor rows to `out[group]`.
    """
    rank = stacked_factors.shape[1]
    n_modes = factor_indices.shape[1]
    product = np.empty(rank, stacked_factors.dtype)
    for group in range(start_group, stop_group):
        out_row = out[group]
        for entry in range(group_offsets[group], group_offsets[group + 1]):
            value = values[entry]
            first_row = stacked_factors[factor_indices[entry, 0]]
            if n_modes == 2:  # A third-order tensor needs only one loop, and no temporary.
                factor_row = stacked_factors[factor_indices[entry, 1]]
                for r in range(rank):
                    out_row[r] += value * first_row[r] * factor_row[r]
                continue
            for r in range(rank):
                product[r] = value * first_row[r]
            for mode in range(1, n_modes):
                factor_row = stacked_factors[factor_indices[entry, mode]]
                for r in range(rank):
                    product[r] *= factor_row[r]
            for r in range(rank):
                out_row[r] += product[r]


@compile_kernel
def _compute_kronecker_row(
    value: Any, entry_factor_indices: Array, stacked_factors: Array, widths: Array, out: Array
) -> int:
    """Write `value` times the Kronecker product of one entry's factor rows to the start of `out`.

    Returns:
        The length of that product, which is the product of `widths`.
    """
    out[0] = value
    length = 1
    for mode in range(len(widths)):
        factor_row = stacked_factors[entry_factor_indices[mode]]
        width = widths[mode]
        for i in range(length - 1, -1, -1):  # In reverse, so that it can expand in place.
            coefficient = out[i]
            for j in range(width):
                out[i * width + j] = coefficient * factor_row[j]
        length *= width
    return length


@compile_kernel
def add_kronecker_rows(
    group_offsets: Array,
    factor_indices: Array,
    values: Array,
    stacked_factors: Array,
    widths: Array,
    out: Array,
    start_group: int,
    stop_group: int,
) -> None:
    """Accumulate a sparse multi-mode product in `out`, of shape (n_groups, ∏ widths[:-1], width).

    Each entry adds its value times the Kronecker product of its factor rows to `out[group]`, whose
    columns belong to the last factor.
    """
    leading_product = np.empty(out.shape[1], stacked_factors.dtype)
    leading_widths = widths[:-1]
    last_width = out.shape[2]
    for group in range(start_group, stop_group):
        for entry in range(group_offsets[group], group_offsets[group + 1]):
            length = _compute_kronecker_row(
                values[entry],
                factor_indices[entry],
                stacked_factors,
                leading_widths,
                leading_product,
            )
            last_row = stacked_factors[factor_indices[entry, -1]]
            for i in range(length):
                coefficient = leading_product[i]
                out_row = out[group, i]
                for j in range(last_width):
                    out_row[j] += coefficient * last_row[j]


@compile_kernel
def add_gram_product(
    group_offsets: Array,
    factor_indices: Array,
    values: Array,
    stacked_factors: Array,
    widths: Array,
    row_indices: Array,
    vectors: Array,
    out: Array,
    start_group: int,
    stop_group: int,
) -> None:
    """Add BBᴴ @ `vectors` to `out`, both of shape (n_rows, k), for a projected sparse unfolding B.

    Each group is a block of ∏ widths columns of B. An entry contributes its value times the
    Kronecker product of its factor rows to row `row_indices[entry]` of that block.
    """
    kronecker_row = np.empty(np.prod(widths), stacked_factors.dtype)
    k = vectors.shape[1]
    adjoint_product = np.empty((len(kronecker_row), k), stacked_factors.dtype)
    for group in range(start_group, stop_group):
        adjoint_product[:] = 0  # The block's adjoint times `vectors`.
        for entry in range(group_offsets[group], group_offsets[group + 1]):
            vectors_row = vectors[row_indices[entry]]
            length = _compute_kronecker_row(
                values[entry], factor_indices[entry], stacked_factors, widths, kronecker_row
            )
            for i in range(length):
                coefficient = np.conj(kronecker_row[i])
                for r in range(k):
                    adjoint_product[i, r] += coefficient * vectors_row[r]
        for entry in range(group_offsets[group], group_offsets[group + 1]):
            out_row = out[row_indices[entry]]
            length = _compute_kronecker_row(
                values[entry], factor_indices[entry], stacked_factors, widths, kronecker_row
            )
            for i in range(length):
                coefficient = kronecker_row[i]
                for r in range(k):
                    out_row[r] += coefficient * adjoint_product[i, r]
