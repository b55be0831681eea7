"""Sampling of held-out entries that are as hard to predict as the missing entries."""

import numpy as np

from polyad.algebra import Array

# The most shifted copies of the missing pattern to try before independent sampling takes over.
MAX_SHIFTED_COPIES = 12
# A shifted copy is trimmed if it exceeds the number of entries still needed by this factor.
MAX_OVERSHOOT = 1.3


def sample_held_out_mask(observed: Array, fraction: float, rng: np.random.Generator) -> Array:
    """Return a mask of about `fraction` of the `observed` entries, and never all those of a slice.

    If the missing entries lie in runs or bands, their pattern is copied by random cyclic shifts.
    If they do not, or the copies cover too little, entries are drawn independently. Where most
    missing entries form entire fibres, entire fibres are held out.
    """
    pattern = _collapse_missing_fibers(observed)
    modes = tuple(range(observed.ndim))
    target_count = fraction * np.count_nonzero(pattern)
    held_out = np.zeros_like(pattern)
    n_copies = MAX_SHIFTED_COPIES if _has_missing_runs(~pattern) else 0
    for _ in range(n_copies):
        shifts = rng.integers(pattern.shape).tolist()
        candidates = np.roll(~pattern, shifts, axis=modes) & pattern & ~held_out
        n_needed = target_count - np.count_nonzero(held_out)
        n_candidates = np.count_nonzero(candidates)
        if n_candidates > MAX_OVERSHOOT * n_needed:
            held_out |= _sample_contiguous_subset(candidates, n_needed / n_candidates, rng)
        else:
            held_out |= candidates
        if n_candidates >= n_needed:
            break
    else:  # The copies did not reach the target count.
        probability = fraction * (1 - held_out.sum() / (target_count or 1))
        held_out |= rng.random(pattern.shape, np.float32) < probability

    held_out = held_out & observed  # This also broadcasts the collapsed modes.
    for mode in modes:  # Release the slices that have no training entry left.
        other_modes = modes[:mode] + modes[mode + 1 :]
        held_out &= (observed & ~held_out).any(axis=other_modes, keepdims=True)
    return np.asarray(held_out)


def _collapse_missing_fibers(observed: Array) -> Array:
    """Reduce `observed` by `any`, to size 1, along modes whose fibres hold most missing entries.

    A mode is collapsed if over half of the missing entries lie in entirely missing fibres along it.
    """
    while not observed.all():
        candidates = (
            observed.any(axis=mode, keepdims=True)
            for mode, size in enumerate(observed.shape)
            if size > 1
        )
        sparsest = min(candidates, key=lambda candidate: float(candidate.mean()))
        if 1 - sparsest.mean() <= (1 - observed.mean()) / 2:
            break
        observed = np.asarray(sparsest)
    return observed


def _has_missing_runs(is_missing: Array) -> bool:
    """Return True if, along some mode, missing entries are adjacent far more often than by chance.

    The neighbour of a missing entry must be missing with probability above (1 + p)/2, where p is
    the missing fraction.
    """
    modes = (mode for mode, size in enumerate(is_missing.shape) if size > 2)
    n_adjacent_pairs = max(
        (np.count_nonzero(is_missing & np.roll(is_missing, 1, axis=mode)) for mode in modes),
        default=0,
    )
    return bool(n_adjacent_pairs > np.count_nonzero(is_missing) * (1 + is_missing.mean()) / 2)


def _sample_contiguous_subset(mask: Array, fraction: float, rng: np.random.Generator) -> Array:
    """Return `mask` restricted to a random cyclic range of slices along its longest mode.

    The range is the shortest from its random start that contains `fraction` of the True entries.
    """
    longest_mode, *other_modes = sorted(range(mask.ndim), key=lambda n: -mask.shape[n])
    start = rng.integers(mask.shape[longest_mode])
    slice_counts = mask.sum(axis=tuple(other_modes))
    preceding_counts = np.roll(np.cumsum(np.roll(slice_counts, -start)), start) - slice_counts
    is_in_range = preceding_counts < fraction * slice_counts.sum()
    return np.asarray(mask & np.expand_dims(is_in_range, other_modes))
