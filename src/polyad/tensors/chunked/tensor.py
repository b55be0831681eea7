"""`ChunkedTensor`: a Dask array, whose chunks are reduced by the active Dask scheduler."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from polyad.algebra import Array, draw_gaussian, orthonormalize_columns
from polyad.checks import import_optional
from polyad.errors import InputError
from polyad.tensors.backend import MAX_GRAM_BYTES, BackendTensor, get_working_dtype
from polyad.tensors.chunked.unfolding import ChunkedUnfolding
from polyad.tensors.dense.tensor import DenseTensor
from polyad.tensors.inputs import TensorInput
from polyad.tensors.operator import UnfoldingOperator
from polyad.tensors.protocol import Tensor

da = import_optional("dask.array")

IndexRanges = tuple[slice, ...]
"""The position of a chunk in the tensor: its range of indices along each mode."""
ChunkTask = Callable[[DenseTensor, IndexRanges], Array]
"""Maps a chunk and its position to that chunk's term of a sum."""


def build_chunked_tensor(tensor_input: TensorInput) -> "ChunkedTensor":
    """Wrap a Dask array, or a Zarr or h5py array on disk. Empty chunks are removed.

    Raises:
        InputError: If the chunks are not NumPy arrays, or are not numeric.
    """
    X = tensor_input.values
    meta = np.zeros((0,) * X.ndim, X.dtype)
    array = X if isinstance(X, da.Array) else da.from_array(X, meta=meta)
    if type(array._meta) is not np.ndarray:
        raise InputError(
            f"The chunks of the Dask array X must be NumPy arrays, but are {type(array._meta)}."
        )
    nonempty_chunks = tuple(tuple(size for size in sizes if size) for sizes in array.chunks)
    if nonempty_chunks != array.chunks:
        array = array.rechunk(nonempty_chunks)
    return ChunkedTensor(array)


class ChunkedTensor(BackendTensor):
    """A Dask array. Passes are expensive, so each computes the MTTKRPs of all modes at once."""

    storage_name = "Dask array"
    has_high_latency = True

    def __init__(self, array: Any, source_size: int | None = None) -> None:
        self._array = array
        self.source_size = source_size
        self.shape = tuple(map(int, array.shape))
        self.storage_order = tuple(range(array.ndim))
        self.stored_dtype = array.dtype
        self.dtype = get_working_dtype(array.dtype)
        self._workspace_bytes = MAX_GRAM_BYTES
        self._squared_norm: float | None = None
        self._sketches_by_rank: dict[int, list[Array]] = {}

    def _sum_over_chunks(
        self, task: ChunkTask, free_modes: Sequence[int], trailing_shape: Sequence[int], dtype: Any
    ) -> Any:
        """Return the lazy Dask array that sums the results of `task` over the chunks.

        Args:
            task: Returns an array whose axes are the chunk's `free_modes`, and then axes of
                `trailing_shape`.
            free_modes: The modes along which the results are concatenated, not summed.
            trailing_shape: The shape of the axes that `task` adds.
            dtype: The dtype that `task` returns.
        """
        result_chunks = [
            sizes if mode in free_modes else (1,) * len(sizes)
            for mode, sizes in enumerate(self._array.chunks)
        ]
        summed_modes = tuple(mode for mode in self.storage_order if mode not in free_modes)
        result_ndim = self.ndim + len(trailing_shape)
        terms = self._array.map_blocks(
            partial(_run_chunk_task, task, summed_modes),
            chunks=(*result_chunks, *trailing_shape),
            new_axis=range(self.ndim, result_ndim),
            meta=np.zeros((0,) * result_ndim, dtype),
        )
        return terms.sum(axis=summed_modes)

    @property
    def squared_norm(self) -> float:
        """The squared Frobenius norm, from one pass over the chunks unless it is cached."""
        if self._squared_norm is None:
            with np.errstate(all="ignore"):
                total = self._sum_over_chunks(
                    _compute_chunk_squared_norm, free_modes=[], trailing_shape=[1], dtype=float
                )
                self._squared_norm = float(total.compute()[0])
        return self._squared_norm

    def compute_max_abs_part(self) -> float:
        """Return the largest absolute real or imaginary part, from one pass over the chunks."""
        return float(da.maximum(abs(self._array.real), abs(self._array.imag)).max().compute())

    def scale_values(self, factor: float) -> "ChunkedTensor":
        """Return a lazy tensor of the data in double precision, multiplied by `factor`."""
        return ChunkedTensor(self._array.astype(self.dtype) * factor)

    def take_slices(self, mode: int, slice_indices: Array) -> "ChunkedTensor":
        """Return a lazy tensor of the slices `slice_indices` along `mode`."""
        return ChunkedTensor(da.take(self._array, slice_indices, mode), self.source_size)

    @property
    def modes_by_pass(self) -> tuple[Sequence[int], ...]:
        """An empty group and then all modes, since one pass computes every mode's MTTKRP."""
        return (), self.storage_order

    def iter_mttkrps(
        self, factors_t: Sequence[Array], modes: Sequence[int] | None = None
    ) -> Iterator[tuple[int, Array]]:
        """Yield `(mode, mttkrp)`, with a new pass only if another mode's factor was replaced."""
        cached_factors_t: list[Array] = []
        for mode in modes or self.storage_order:
            is_cached = bool(cached_factors_t) and all(
                factors_t[n] is cached_factors_t[n] for n in self.storage_order if n != mode
            )
            if not is_cached:
                cached_factors_t = list(factors_t)
                mttkrps = self._compute_all_mttkrps(cached_factors_t)
            yield mode, mttkrps[mode].copy()

    def _compute_all_mttkrps(self, factors_t: list[Array]) -> list[Array]:
        """Return the MTTKRP of every mode, of shape (R, I_n), from one pass that caches ‖X‖²."""
        packed_shape = [len(factors_t[0]), sum(self.shape) + 1]
        dtype = np.result_type(self.dtype, *factors_t)
        task = partial(_compute_chunk_mttkrps, factors_t, dtype)
        with np.errstate(all="ignore"):
            packed = self._sum_over_chunks(
                task, free_modes=[], trailing_shape=packed_shape, dtype=dtype
            ).compute()
        *mttkrps, norm_column = np.hsplit(packed, np.cumsum(self.shape))
        if self._squared_norm is None:
            self._squared_norm = float(norm_column[0, 0].real)
        return mttkrps

    def precompute_sketch(self, rank: int) -> None:
        """Compute and cache the random sketch for `rank`, in a pass that also caches ‖X‖²."""
        self._get_random_sketch(rank)

    def _get_random_sketch(self, rank: int) -> list[Array]:
        """Return the MTTKRPs with seeded Gaussian factors of rank `rank + 6 + rank // 2`.

        The first call for each `rank` takes one pass, and caches its result.
        """
        if rank not in self._sketches_by_rank:
            rng = np.random.default_rng(0)
            width = rank + 6 + rank // 2
            factors_t = [draw_gaussian(rng, (width, size), self.dtype) for size in self.shape]
            self._sketches_by_rank[rank] = self._compute_all_mttkrps(factors_t)
        return self._sketches_by_rank[rank]

    def sketch_bases(self, rank: int) -> dict[int, Array] | None:
        """Return an orthonormal basis for each mode from two passes, or None for too large a core.

        The first pass computes the MTTKRPs with Gaussian factors. The second repeats that with
        random combinations of the vectors that the first gave, which acts as a power iteration.
        """
        sketch = self._get_random_sketch(rank)
        width = len(sketch[0])
        if self.estimate_projection_passes(width) > 1:
            return None
        rng = np.random.default_rng(1)
        initial_bases = [_compute_row_space_basis(mttkrp) for mttkrp in sketch]
        factors_t = [
            draw_gaussian(rng, (width, basis.shape[1]), self.dtype) @ basis.T
            for basis in initial_bases
        ]
        mttkrps = self._compute_all_mttkrps(factors_t)
        return {mode: _compute_row_space_basis(mttkrp) for mode, mttkrp in enumerate(mttkrps)}

    def project_modes(self, bases: Mapping[int, Array]) -> Tensor:
        """Multiply by `bases[n]ᴴ` along each mode n. The result is dense if small, else lazy."""
        if not bases:
            return self
        free_modes = [mode for mode in self.storage_order if mode not in bases]
        projected_modes = sorted(bases)
        axis_order = free_modes + projected_modes
        widths = [bases[mode].shape[1] for mode in projected_modes]
        task = partial(_project_chunk, dict(bases), axis_order)
        permuted = self._sum_over_chunks(task, free_modes, widths, self.dtype)
        array = permuted.transpose(np.argsort(axis_order).tolist())
        projection = ChunkedTensor(array, self.source_size or self.size)
        if self._should_materialize(projection.shape, bases):
            return DenseTensor(projection.materialize())
        return projection

    def materialize(self) -> Array:
        """Compute all chunks into one C-contiguous NumPy array in double precision."""
        return np.ascontiguousarray(self._array.compute(), self.dtype)

    def compute_cp_slice_errors(self, factors_t: Sequence[Array], mode: int) -> Array:
        """Return ‖X − M‖² per slice along `mode`, forming the CP model M chunk by chunk."""
        task = partial(_compute_chunk_cp_errors, list(factors_t), mode)
        errors = self._sum_over_chunks(task, free_modes=[mode], trailing_shape=[], dtype=float)
        return np.asarray(errors.compute())

    def compute_tucker_slice_errors(
        self, core: Array, bases: Mapping[int, Array], mode: int
    ) -> Array:
        """Return ‖X − M‖² per slice along `mode`, forming the Tucker model M chunk by chunk."""
        task = partial(_compute_chunk_tucker_errors, core, dict(bases), mode)
        errors = self._sum_over_chunks(task, free_modes=[mode], trailing_shape=[], dtype=float)
        return np.asarray(errors.compute())

    def _build_unfolding(self, modes: Sequence[int]) -> UnfoldingOperator:
        """Return the lazy, double-precision unfolding whose rows run over `modes`."""
        return ChunkedUnfolding(self._array.astype(self.dtype), modes)


def _compute_row_space_basis(matrix: Array) -> Array:
    """Return orthonormal columns that span the rows of a (k, I) `matrix`; the identity if k ≥ I."""
    n_rows, n_columns = matrix.shape
    return orthonormalize_columns(matrix.T) if n_rows < n_columns else np.eye(n_columns)


def _run_chunk_task(
    task: ChunkTask, summed_modes: tuple[int, ...], chunk: Array, block_info: Any = None
) -> Array:
    """Run `task` on one chunk, and insert an axis of size 1 for each of `summed_modes`.

    Dask's `map_blocks` supplies `block_info`, which has the position of the chunk.
    """
    index_ranges = tuple(slice(start, stop) for start, stop in block_info[0]["array-location"])
    with np.errstate(all="ignore"):  # The caller detects extreme scales by the overflow.
        return np.expand_dims(task(DenseTensor(np.asarray(chunk)), index_ranges), summed_modes)


def _restrict_factors(factors_t: list[Array], index_ranges: IndexRanges) -> list[Array]:
    """Return the columns of each transposed factor that belong to the chunk at `index_ranges`."""
    return [
        factor_t[:, index_range]
        for factor_t, index_range in zip(factors_t, index_ranges, strict=True)
    ]


def _restrict_bases(bases: dict[int, Array], index_ranges: IndexRanges) -> dict[int, Array]:
    """Return the rows of each mode's basis that belong to the chunk at `index_ranges`."""
    return {mode: basis[index_ranges[mode]] for mode, basis in bases.items()}


def _compute_chunk_squared_norm(chunk: DenseTensor, _: IndexRanges) -> Array:
    """Return the squared Frobenius norm of `chunk`, as an array of shape (1,)."""
    return np.array([chunk.squared_norm])


def _compute_chunk_mttkrps(
    factors_t: list[Array], dtype: Any, chunk: DenseTensor, index_ranges: IndexRanges
) -> Array:
    """Return the terms that the chunk at `index_ranges` adds to all MTTKRPs, and to ‖X‖².

    Returns:
        An array of shape (R, Σ I_n + 1), with the MTTKRPs of all modes side by side, and the
        chunk's squared norm at `[0, -1]`.
    """
    mode_offsets = np.cumsum([0, *(factor_t.shape[1] for factor_t in factors_t)])
    packed = np.zeros((len(factors_t[0]), mode_offsets[-1] + 1), dtype)
    for mode, mttkrp in chunk.iter_mttkrps(_restrict_factors(factors_t, index_ranges)):
        mode_columns = packed[:, mode_offsets[mode] : mode_offsets[mode + 1]]
        mode_columns[:, index_ranges[mode]] = mttkrp
    packed[0, -1] = chunk.squared_norm
    return packed


def _project_chunk(
    bases: dict[int, Array], axis_order: list[int], chunk: DenseTensor, index_ranges: IndexRanges
) -> Array:
    """Return the chunk's term of the projection onto `bases`, transposed to `axis_order`."""
    projection = chunk.project_modes(_restrict_bases(bases, index_ranges))
    return projection.to_array().transpose(axis_order)


def _compute_chunk_cp_errors(
    factors_t: list[Array], mode: int, chunk: DenseTensor, index_ranges: IndexRanges
) -> Array:
    """Return the squared error of a CP model of X, in each slice of `chunk` along `mode`."""
    return chunk.compute_cp_slice_errors(_restrict_factors(factors_t, index_ranges), mode)


def _compute_chunk_tucker_errors(
    core: Array, bases: dict[int, Array], mode: int, chunk: DenseTensor, index_ranges: IndexRanges
) -> Array:
    """Return the squared error of a Tucker model of X, in each slice of `chunk` along `mode`."""
    core_ranges = tuple(
        slice(None) if n in bases else index_range for n, index_range in enumerate(index_ranges)
    )
    return chunk.compute_tucker_slice_errors(
        core[core_ranges], _restrict_bases(bases, index_ranges), mode
    )
