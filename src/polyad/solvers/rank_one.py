"""Rank-one approximations of the slices of a tensor."""

import numpy as np

from polyad.algebra import Array
from polyad.tensors.protocol import Tensor


def compute_slice_rank_one_factors(tensor: Tensor, mode: int) -> dict[int, Array]:
    """Approximate each slice along `mode` by a rank-one term, with a sequential rank-one HOSVD.

    Returns:
        For each other mode n, an array of shape (K, Iₙ), where K is the number of slices. Row k is
        the unit vector of slice k in that mode.
    """
    n_slices = tensor.shape[mode]
    factors_t = {
        other_mode: np.empty((n_slices, size), tensor.dtype)
        for other_mode, size in enumerate(tensor.shape)
        if other_mode != mode
    }
    for slice_index, selector in enumerate(np.eye(n_slices)):
        projected = tensor.project_modes({mode: selector[:, None]})
        for other_mode, factor_t in factors_t.items():
            vector = projected.compute_certified_subspace([other_mode], 1).get_basis(1)
            factor_t[slice_index] = vector[:, 0]
            projected = projected.project_modes({other_mode: vector})
    return factors_t
