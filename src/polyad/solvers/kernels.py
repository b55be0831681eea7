"""The compiled update of the Poisson loss. Entries are grouped as in `tensors.sparse.kernels`."""

import numpy as np

from polyad.algebra import Array
from polyad.compiled import compile_kernel

MIN_RATE = 1e-100  # Keeps count / rate and its square finite.


@compile_kernel
def update_poisson_slices(
    group_offsets: Array,
    slice_indices: Array,
    factor_indices: Array,
    counts: Array,
    stacked_factors: Array,
    exposures: Array,
    factor: Array,
    is_newton: bool,
    first_group: int,
    stop_group: int,
) -> None:
    """Update rows of one mode's non-negative `factor` in place, to lower the Poisson deviance.

    Args:
        group_offsets: Group g, the entries of one slice, runs from offset g to offset g + 1.
        slice_indices: The slice of each group, which is a row of `factor`.
        factor_indices: Each entry's rows in `stacked_factors`, of shape (n_entries, N − 1).
        counts: The count times the weight of each entry, of shape (n_entries,).
        stacked_factors: The factors of the other modes, stacked to shape (ΣIₙ, R).
        exposures: The weighted sum over each slice of each component's product of the other
            factors, of shape (I, R), or (1, R) if all slices share it.
        factor: The factor to update, of shape (I, R).
        is_newton: Whether to take a Newton step in each component in turn, rather than one
            multiplicative (EM) step.
        first_group: The first group to update.
        stop_group: One past the last group to update.
    """
    rank = factor.shape[1]
    n_other_modes = factor_indices.shape[1]
    max_group_size = 0
    for group in range(first_group, stop_group):
        max_group_size = max(max_group_size, group_offsets[group + 1] - group_offsets[group])
    design = np.empty((rank, max_group_size))  # The Khatri–Rao product at the slice's entries.
    rates = np.empty(max_group_size)
    count_ratios = np.empty(max_group_size)

    for group in range(first_group, stop_group):
        factor_row = factor[slice_indices[group]]
        exposure = exposures[slice_indices[group] % len(exposures)]
        slice_counts = counts[group_offsets[group] : group_offsets[group + 1]]
        min_count = np.inf
        for e in range(len(slice_counts)):
            entry = group_offsets[group] + e
            min_count = min(min_count, slice_counts[e])
            first_row = stacked_factors[factor_indices[entry, 0]]
            last_row = stacked_factors[factor_indices[entry, -1]]
            for r in range(rank):
                design[r, e] = first_row[r] * last_row[r] if n_other_modes > 1 else first_row[r]
            for mode in range(1, n_other_modes - 1):
                for r in range(rank):
                    design[r, e] *= stacked_factors[factor_indices[entry, mode], r]
            rate = MIN_RATE
            for r in range(rank):
                rate += factor_row[r] * design[r, e]
            rates[e] = rate
            count_ratios[e] = slice_counts[e] / rate

        for r in range(rank):
            # The derivative of the loss in factor_row[r] is exposure[r] − count_term.
            column = design[r]
            count_term = 0.0
            curvature = 1e-300
            # Only one of these loops is non-empty. An if/else here makes the compiler sum in
            # another order, which changes the last digits of seeded results.
            for e in range(len(slice_counts) if is_newton else 0):
                log_rate_slope = column[e] / rates[e]
                count_term += slice_counts[e] * log_rate_slope
                curvature += slice_counts[e] * log_rate_slope * log_rate_slope
            for e in range(0 if is_newton else len(slice_counts)):
                count_term += count_ratios[e] * column[e]
            ratio = count_term / (exposure[r] + 1e-300)
            if not is_newton:
                factor_row[r] *= ratio
                continue
            # Newton's method on the concave 1/count_term: exact for one entry, and never too high.
            updated = 0.0
            if count_term > 0:
                updated = max(factor_row[r] + (ratio - 1) * count_term / curvature, 0.0)
            # Stay above zero if this may be the only component that explains some count.
            if factor_row[r] * count_term > 1e-3 * min_count:
                updated = max(updated, 0.1 * factor_row[r] * min(ratio, 1.0))
            if updated != factor_row[r]:
                for e in range(len(slice_counts)):
                    rate = rates[e] + (updated - factor_row[r]) * column[e]
                    rates[e] = max(rate, updated * column[e], MIN_RATE)
                factor_row[r] = updated
