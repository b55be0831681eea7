"""Tucker compression of a tensor to a small core that retains what a CP model can fit."""

from collections.abc import Sequence
from math import inf

from polyad.algebra import Array, compute_slice_squared_norms
from polyad.tensors.protocol import SubspaceAccuracy, Tensor

# The ratio of successive Gram eigenvalues that counts as a gap between components and noise.
MIN_SPECTRAL_GAP = 3.0
# The smallest fraction of ‖X‖² whose direction can be resolved in single precision.
FLOAT32_RESOLUTION = 1e-5
# Up to this number of entries, truncation saves no time.
MAX_UNCOMPRESSED_SIZE = 512
# Up to this number of entries, a pass over the data costs less than the algebra around it.
SMALL_TENSOR_SIZE = 100_000
# The cost, in MTTKRPs, above which projecting every mode is too expensive for an initialisation.
MAX_PROJECTION_PASSES = 300

BasesAndCore = tuple[dict[int, Array], Tensor]
"""Orthonormal bases (Iₙ, kₙ), with columns by decreasing eigenvalue, and X projected on them."""


def compress_tensor(tensor: Tensor, rank: int) -> BasesAndCore:
    """Return orthonormal bases and a small core on which to fit a CP model of this `rank`.

    A matrix is truncated exactly. Otherwise the first method that applies is used: compression in
    single precision, the tensor's own sketch, subspaces from sampled fibres if the spectrum has a
    gap at `rank`, and a sequentially truncated HOSVD with a few more than `rank` columns.
    """
    shape = tensor.shape
    if tensor.is_matrix:  # The singular subspaces solve the problem, so compute them exactly.
        modes = sorted(tensor.storage_order, key=lambda n: (shape[n] == 1, shape[n]))
        return compute_leading_bases(tensor, modes, rank, accuracy=None)

    single_precision = tensor.to_search_precision()
    if single_precision is not tensor:
        bases, core = compress_tensor(single_precision, rank)
        min_eigenvalue = min(
            compute_slice_squared_norms(core.to_array(), mode)[:rank].min() for mode in bases
        )
        if min_eigenvalue > FLOAT32_RESOLUTION * tensor.squared_norm:
            return bases, core

    sketched_bases = tensor.sketch_bases(rank)
    if sketched_bases is not None:
        inner_bases, core = compress_tensor(tensor.project_modes(sketched_bases), rank)
        return {mode: basis @ inner_bases[mode] for mode, basis in sketched_bases.items()}, core

    if tensor.supports_fiber_sampling and tensor.size > SMALL_TENSOR_SIZE:
        compressed = _compress_by_fiber_sampling(tensor, rank)
        if compressed is not None:
            return compressed

    # Without a spectral gap, the components extend beyond the first `rank` directions.
    width = rank + 2 + rank // (tensor.ndim - 1)
    if tensor.size <= MAX_UNCOMPRESSED_SIZE:
        width = max(shape)
    # Among the modes that shrink at least threefold, the shortest has the cheapest Gram matrix.
    interior_modes = tensor.storage_order[1:-1]
    modes = sorted(
        tensor.storage_order, key=lambda n: (shape[n] < 3 * width, shape[n], n in interior_modes)
    )
    return compute_leading_bases(tensor, modes, width, accuracy="thorough")


def compute_leading_bases(
    tensor: Tensor, modes: Sequence[int], width: int, accuracy: SubspaceAccuracy | None
) -> BasesAndCore:
    """Return the bases and the core of a sequentially truncated HOSVD.

    Args:
        tensor: The data.
        modes: The modes to truncate, in order.
        width: The maximum number of columns of each basis.
        accuracy: That of `Tensor.estimate_subspace`, or None for exact subspaces.
    """
    bases = {}
    for mode in modes:
        if accuracy is None:
            subspace = tensor.compute_leading_subspace(mode, min(width, tensor.shape[mode]))
        else:
            subspace = tensor.estimate_subspace(mode, width, accuracy)
        bases[mode] = subspace.get_basis(min(width, len(subspace.eigenvalues)))
        tensor = tensor.project_modes({mode: bases[mode]})
    return bases, tensor


def _compress_by_fiber_sampling(tensor: Tensor, rank: int) -> BasesAndCore | None:
    """Compress each mode to `rank` columns in one pass, with first bases from sampled fibres.

    Returns None if no mode is long enough to sample, if a sampled spectrum has no gap at `rank`,
    or if the projection loses more than the noise plus half of the smallest retained eigenvalue.
    """
    # Refinement solves for these modes first, which removes the sampling error.
    sampled_modes = [
        mode for mode in tensor.modes_by_pass[0] if tensor.shape[mode] > 1.3 * rank + 2
    ]
    bases = {}
    min_eigenvalue = inf
    noise_squared_norm = 0.0
    for mode in sampled_modes:
        subspace = tensor.estimate_subspace(mode, rank + 2, "sample")
        eigenvalues = subspace.eigenvalues
        if len(eigenvalues) <= rank or eigenvalues[rank - 1] < MIN_SPECTRAL_GAP * eigenvalues[rank]:
            return None
        bases[mode] = subspace.get_basis(rank)
        min_eigenvalue = min(min_eigenvalue, eigenvalues[rank - 1])
        tail_fraction = 1 - rank / tensor.shape[mode]
        noise_squared_norm = max(
            noise_squared_norm, subspace.compute_tail_sum(rank) / tail_fraction
        )

    projected = tensor.project_modes(bases)
    sampling_error = tensor.squared_norm - projected.squared_norm - noise_squared_norm
    if not sampled_modes or sampling_error > min_eigenvalue / 2:
        return None
    remaining_modes = [mode for mode in tensor.storage_order if mode not in bases]
    remaining_bases, core = compute_leading_bases(projected, remaining_modes, rank, "quick")
    return bases | remaining_bases, core
