"""`DeviceTensor`: a PyTorch or CuPy array, which is processed on its device in slabs.

Here a slab is a rectangular block of the tensor, which may be split along several modes.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, wraps
from itertools import chain, product
from math import ceil, prod
from string import ascii_letters
from typing import Any, TypeVar, cast

import numpy as np

from polyad.algebra import Array, compute_khatri_rao
from polyad.errors import InputError
from polyad.models.device import Device
from polyad.tensors.backend import MAX_GRAM_BYTES, BackendTensor, get_working_dtype
from polyad.tensors.dense.tensor import DenseTensor
from polyad.tensors.inputs import TensorInput
from polyad.tensors.operator import UnfoldingOperator
from polyad.tensors.protocol import Tensor

# The target number of entries in a slab, which is enough to saturate a GPU.
SLAB_ENTRIES = 2**25
# The target on a CPU, where a slab should stay in the cache.
CPU_SLAB_ENTRIES = 2**20
# Data of these dtypes would lose precision in a single-precision search.
DOUBLE_PRECISION_DTYPES = ("float64", "complex128")

IndexRanges = tuple[slice, ...]
"""The position of a slab in the tensor: its range of indices along each mode."""
Method = TypeVar("Method", bound=Callable[..., Any])


def build_device_tensor(tensor_input: TensorInput) -> "DeviceTensor":
    """Wrap a PyTorch or CuPy array without copying it. A PyTorch tensor is detached.

    Raises:
        InputError: If the device has no double precision, or the array is sparse or has
            floating-point numbers of an unsupported precision.
    """
    X = tensor_input.values
    if str(X.device).startswith(("mps", "meta")):
        raise InputError(
            f"X must be on a device that supports double precision, but is on {X.device}. "
            "Pass X.cpu().numpy()."
        )
    if "strided" not in str(getattr(X, "layout", "strided")):
        raise InputError(
            f"A PyTorch tensor X must be dense, but has the sparse layout {X.layout}. Pass it as a "
            "SciPy coo_array."
        )
    if "float8" in str(X.dtype) or "complex32" in str(X.dtype):
        raise InputError(
            f"X has the unsupported dtype {X.dtype}. Convert it to a real dtype of at least 16 "
            "bits, or a complex dtype of at least 64 bits."
        )
    values = X.detach() if hasattr(X, "detach") else X
    return DeviceTensor(values, device=tensor_input.layout.device)


def _run_on_device(method: Method) -> Method:
    """Decorate `method` to activate `self.device` in the calling thread while it runs.

    An out-of-memory error of the device is converted to an `InputError`.
    """

    @wraps(method)
    def run_method(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Call `method` with the device active, and raise `InputError` if it runs out of memory."""
        try:
            with self.device.activate_device():
                return method(self, *args, **kwargs)
        except Exception as error:
            if type(error).__name__ != "OutOfMemoryError":  # Both libraries use this class name.
                raise
            raise InputError(
                "The device has too little free memory for a few slabs of X, or for its "
                "projection. Free device memory, lower the rank, or fit X as a NumPy array."
            ) from error

    return cast("Method", run_method)


class DeviceTensor(BackendTensor):
    """A PyTorch or CuPy array. Only the results of products with it are copied to the host.

    Args:
        values: The array on the device.
        scale: A factor by which each slab is multiplied when it is read.
        source_size: If `values` is a projection, the number of entries of the original data.
        is_single_precision: Whether to compute in float32 or complex64. Results are converted to
            double precision on the host.
        device: The device of `values`, if it is already known.

    Attributes:
        xp: The array API namespace of the library.
    """

    storage_name = "device array"

    def __init__(
        self,
        values: Any,
        scale: float = 1.0,
        source_size: int | None = None,
        *,
        is_single_precision: bool = False,
        device: Device | None = None,
    ) -> None:
        self._values = values
        self._scale = scale
        self.source_size = source_size
        self._workspace_bytes = MAX_GRAM_BYTES
        self._is_single_precision = is_single_precision
        self.device = device or cast("Device", Device.from_array(values))
        self.xp = self.device.namespace
        # NumPy has no bfloat16, so it is recorded as float16.
        dtype_name = str(values.dtype).removeprefix("torch.").replace("bfloat", "float")
        self.stored_dtype = np.dtype(dtype_name)
        self.dtype = get_working_dtype(self.stored_dtype)
        self.shape = tuple(values.shape)
        self.storage_order = tuple(range(values.ndim))

    def to_search_precision(self) -> Tensor:
        """Return the data with single-precision arithmetic, which is much faster on most GPUs.

        It returns `self` if the data is integer, double-precision or rescaled, or if its norm is so
        extreme that single precision could overflow or underflow.
        """
        is_low_precision = (
            self.stored_dtype.kind not in "iu"
            and self.stored_dtype.name not in DOUBLE_PRECISION_DTYPES
        )
        if (
            is_low_precision
            and not self._is_single_precision
            and self._scale == 1
            and 1e-20 < self.squared_norm < 1e20
        ):
            return DeviceTensor(self._values, is_single_precision=True, device=self.device)
        return self

    def _get_compute_dtype(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        """Return `dtype`, or its single-precision counterpart if this tensor computes in that."""
        if not self._is_single_precision:
            return dtype
        return np.dtype(np.complex64 if dtype.kind == "c" else np.float32)

    def copy_to_device(self, values: Array) -> Any:
        """Copy a small NumPy array to the device, in the precision of the slabs."""
        compute_dtype = self._get_compute_dtype(np.result_type(self.dtype, values))
        return self.device.copy_to_device(values.astype(compute_dtype, copy=False))

    def copy_to_host(self, values: Any) -> Array:
        """Copy a device array to a NumPy array in double precision."""
        host_values = self.device.copy_to_host(values)
        return host_values.astype(get_working_dtype(host_values.dtype), copy=False)

    def iter_slabs(
        self, candidate_modes: Sequence[int]
    ) -> Iterator[tuple[list[int], IndexRanges, Any]]:
        """Split the tensor into slabs of the target size, along the fewest `candidate_modes`.

        Yields:
            The modes that were split, the index ranges of a slab, and the slab, which is scaled and
            converted to the compute dtype.
        """
        is_on_cpu = self.device.name == "cpu"
        max_entries = min(SLAB_ENTRIES, CPU_SLAB_ENTRIES) if is_on_cpu else SLAB_ENTRIES
        slab_shape, split_modes = _choose_slab_shape(self.shape, candidate_modes, max_entries)
        compute_dtype = getattr(self.xp, self._get_compute_dtype(self.dtype).name)
        ranges_by_mode = [
            [slice(start, start + step) for start in range(0, size, step)]
            for size, step in zip(self.shape, slab_shape, strict=True)
        ]
        for index_ranges in product(*ranges_by_mode):
            slab = self.xp.astype(self._values[index_ranges], compute_dtype, copy=False)
            yield split_modes, index_ranges, (slab if self._scale == 1 else slab * self._scale)

    def _allocate_zeros(self, shape: Sequence[int], like: Any) -> Any:
        """Return zeros of this `shape`, with the dtype and device of the array `like`."""
        return self.xp.zeros(tuple(shape), dtype=like.dtype, device=like.device)

    def _compute_mode_product(self, slab: Any, matrix: Any, mode: int) -> Any:
        """Multiply every fibre of `slab` along `mode`, of length I, by the (J, I) `matrix`."""
        leading_shape = tuple(slab.shape[:mode])
        trailing_shape = tuple(slab.shape[mode + 1 :])
        leading_size = prod(leading_shape)
        trailing_size = prod(trailing_shape)
        if trailing_size == 1:
            result = self.xp.matmul(self.xp.reshape(slab, (leading_size, -1)), matrix.T)
        else:
            batched_shape = (leading_size, -1, trailing_size)
            result = self.xp.matmul(matrix, self.xp.reshape(slab, batched_shape))
        return self.xp.reshape(result, (*leading_shape, matrix.shape[0], *trailing_shape))

    @cached_property
    @_run_on_device
    def squared_norm(self) -> float:
        """The squared Frobenius norm as a Python float, summed slab by slab on the device."""
        flat_slabs = (
            self.xp.reshape(slab, (-1,)) for *_, slab in self.iter_slabs(self.storage_order)
        )
        total = sum(self.xp.vdot(flat_slab, flat_slab) for flat_slab in flat_slabs)
        return float(self.device.copy_to_host(total).real)

    @_run_on_device
    def compute_max_abs_part(self) -> float:
        """Return half the largest modulus, which is within a factor of 2 of the largest part.

        The entries are halved first, so that the modulus of a complex number cannot overflow.
        """
        slab_maxima = [
            float(self.xp.max(self.xp.abs(slab / 2)))
            for *_, slab in self.iter_slabs(self.storage_order)
        ]
        return float(np.max(slab_maxima))

    def scale_values(self, factor: float) -> "DeviceTensor":
        """Return a tensor on the same device array, whose slabs are multiplied by `factor`."""
        return DeviceTensor(self._values, scale=factor, device=self.device)

    @_run_on_device
    def take_slices(self, mode: int, slice_indices: Array) -> "DeviceTensor":
        """Return a tensor with a copy, on the device, of `slice_indices` along `mode`."""
        values = self.xp.take(self._values, self.device.copy_to_device(slice_indices), axis=mode)
        return DeviceTensor(values, self._scale, self.source_size, device=self.device)

    def _find_longest_mode(self, skip_mode: int | None = None) -> int:
        """Return the longest mode other than `skip_mode`. In a tie, it is the last one."""
        modes = (n for n in reversed(self.storage_order) if n != skip_mode)
        return max(modes, key=self.shape.__getitem__)

    @property
    def modes_by_pass(self) -> tuple[Sequence[int], ...]:
        """All modes but the longest, which share one pass, and then the longest mode."""
        longest_mode = self._find_longest_mode()
        return [n for n in self.storage_order if n != longest_mode], [longest_mode]

    def iter_mttkrps(
        self, factors_t: Sequence[Array], modes: Sequence[int] | None = None
    ) -> Iterator[tuple[int, Array]]:
        """Yield `(mode, mttkrp)`, contracting the longest other mode first, by a matrix product.

        If that partial product is small, it is reused until its own mode is yielded.
        """
        product_cache: dict[int, Any] = {}  # At most one partial product, by its contracted mode.
        for mode in modes or chain(*self.modes_by_pass):
            product_cache.pop(mode, None)
            if product_cache:
                (first_mode,) = product_cache
            else:
                first_mode = self._find_longest_mode(skip_mode=mode)
            yield mode, self._compute_mttkrp(factors_t, mode, first_mode, product_cache)

    @_run_on_device
    def _compute_mttkrp(
        self, factors_t: Sequence[Array], mode: int, first_mode: int, product_cache: dict[int, Any]
    ) -> Array:
        """Return the MTTKRP of `mode`, of shape (R, I_mode), on the host.

        Args:
            factors_t: The transposed factors, of shapes (R, I_n).
            mode: The mode that is not contracted.
            first_mode: The mode that is contracted first, by a matrix product. `einsum` contracts
                the others.
            product_cache: Empty, or `{first_mode: that product}`. If it is empty and the product
                has at most `SLAB_ENTRIES` entries, the product is added to it.
        """
        device_factors_t = {
            n: self.copy_to_device(factors_t[n].conj()) for n in self.storage_order if n != mode
        }
        first_factor_t = device_factors_t.pop(first_mode)
        rank = len(first_factor_t)
        if not product_cache and rank * self.size <= SLAB_ENTRIES * self.shape[first_mode]:
            product_cache[first_mode] = self._compute_multi_mode_product(
                {first_mode: first_factor_t}
            )

        partial_products: Iterable[tuple[IndexRanges, Any]]
        if product_cache:
            partial_products = [((slice(None),) * self.ndim, product_cache[first_mode])]
        else:
            partial_products = (
                (
                    ranges,
                    self._compute_mode_product(
                        slab, first_factor_t[:, ranges[first_mode]], first_mode
                    ),
                )
                for _, ranges, slab in self.iter_slabs(self.storage_order)
            )

        subscripts = _build_mttkrp_subscripts(self.ndim, mode, first_mode)
        mttkrp = self._allocate_zeros((rank, self.shape[mode]), like=first_factor_t)
        for ranges, partial_product in partial_products:
            slab_factors_t = (factor_t[:, ranges[n]] for n, factor_t in device_factors_t.items())
            mttkrp[:, ranges[mode]] += self.xp.einsum(subscripts, partial_product, *slab_factors_t)
        return self.copy_to_host(mttkrp)

    def _compute_multi_mode_product(self, matrices: Mapping[int, Any]) -> Any:
        """Return the data multiplied by `matrices[n]`, of shape (J_n, I_n), along each mode n.

        The matrices and the result are on the device.
        """
        modes = sorted(matrices, key=lambda n: len(matrices[n]) / self.shape[n])
        shape = [len(matrices[n]) if n in matrices else size for n, size in enumerate(self.shape)]
        # The first product is the most expensive, so its mode is split only if it is very long.
        candidate_modes = [
            n for n in self.storage_order if n != modes[0] or self.shape[n] > CPU_SLAB_ENTRIES
        ]
        result = None
        for split_modes, index_ranges, slab in self.iter_slabs(candidate_modes):
            # The split modes come last, since a product along one of them may enlarge the slab.
            for mode in sorted(modes, key=split_modes.__contains__):
                slab = self._compute_mode_product(slab, matrices[mode][:, index_ranges[mode]], mode)
            if result is None:
                result = self._allocate_zeros(shape, like=slab)
            result[_expand_index_ranges(index_ranges, full_modes=matrices)] += slab
        return result

    @_run_on_device
    def project_modes(self, bases: Mapping[int, Array]) -> Tensor:
        """Multiply by `bases[n]ᴴ` along each mode n. A small result is copied to the host."""
        if not bases:
            return self
        values = self._compute_multi_mode_product(
            {mode: self.copy_to_device(basis.conj().T) for mode, basis in bases.items()}
        )
        projection = DeviceTensor(
            values,
            source_size=self.source_size or self.size,
            is_single_precision=self._is_single_precision,
            device=self.device,
        )
        if self._should_materialize(projection.shape, bases):
            return DenseTensor(projection.materialize())
        return projection

    @_run_on_device
    def materialize(self) -> Array:
        """Copy all entries to a double-precision NumPy array on the host, slab by slab."""
        result = np.empty(self.shape, self.dtype)
        for _, index_ranges, slab in self.iter_slabs(self.storage_order):
            result[index_ranges] = self.device.copy_to_host(slab)
        return result

    def compute_cp_slice_errors(self, factors_t: Sequence[Array], mode: int) -> Array:
        """Return ‖X − M‖² per slice along `mode` as a NumPy array, for a CP model M.

        M is formed slab by slab on the device.
        """
        device_factors_t = [self.copy_to_device(factor_t) for factor_t in factors_t]

        def reconstruct_slab(_: list[int], index_ranges: IndexRanges) -> Any:
            """Return the CP model's slab at `index_ranges`, on the device."""
            slab_factors_t = [
                factor_t[:, index_range]
                for factor_t, index_range in zip(device_factors_t, index_ranges, strict=True)
            ]
            slab_shape = [factor_t.shape[1] for factor_t in slab_factors_t]
            # The longest mode is left out of the Khatri–Rao product, to keep that small.
            longest_mode = max(self.storage_order, key=slab_shape.__getitem__)
            longest_factor_t = slab_factors_t.pop(longest_mode)
            other_sizes = slab_shape[:longest_mode] + slab_shape[longest_mode + 1 :]
            khatri_rao = self.xp.reshape(compute_khatri_rao(slab_factors_t), (-1, *other_sizes))
            return self._compute_mode_product(
                self.xp.moveaxis(khatri_rao, 0, longest_mode), longest_factor_t.T, longest_mode
            )

        return self._compute_slice_errors(reconstruct_slab, mode)

    def compute_tucker_slice_errors(
        self, core: Array, bases: Mapping[int, Array], mode: int
    ) -> Array:
        """Return ‖X − M‖² per slice along `mode` as a NumPy array, for a Tucker model M.

        M is formed slab by slab on the device.
        """
        device_core = self.copy_to_device(core)
        device_bases = {n: self.copy_to_device(basis) for n, basis in bases.items()}

        def reconstruct_slab(split_modes: list[int], index_ranges: IndexRanges) -> Any:
            """Return the Tucker model's slab on the device, multiplying `split_modes` first."""
            slab = device_core[_expand_index_ranges(index_ranges, full_modes=bases)]
            # The split modes come first, since they enlarge the intermediate result least.
            for n in sorted(bases, key=lambda n: n not in split_modes):
                slab = self._compute_mode_product(slab, device_bases[n][index_ranges[n]], n)
            return slab

        return self._compute_slice_errors(reconstruct_slab, mode)

    @_run_on_device
    def _compute_slice_errors(
        self, reconstruct_slab: Callable[[list[int], IndexRanges], Any], mode: int
    ) -> Array:
        """Return ‖X − M‖² for each slice along `mode`, forming the residual slab by slab.

        `reconstruct_slab(split_modes, index_ranges)` returns that slab of M, on the device.
        """
        errors = np.zeros(self.shape[mode])
        other_modes = tuple(n for n in self.storage_order if n != mode)
        for split_modes, index_ranges, slab in self.iter_slabs(self.storage_order):
            squared_residuals = self.xp.abs(slab - reconstruct_slab(split_modes, index_ranges)) ** 2
            slab_errors = self.xp.sum(squared_residuals, axis=other_modes)
            errors[index_ranges[mode]] += self.device.copy_to_host(slab_errors)
        return errors

    def _build_unfolding(self, modes: Sequence[int]) -> UnfoldingOperator:
        """Return the unfolding whose rows run over `modes`, which computes on the device."""
        return _DeviceUnfolding(self, modes)


def _choose_slab_shape(
    shape: Sequence[int], candidate_modes: Sequence[int], max_entries: int
) -> tuple[list[int], list[int]]:
    """Return a slab shape with at most `max_entries` entries if possible, and the modes it splits.

    It repeatedly splits the first of the unsplit `candidate_modes` that is long enough to reach
    that size, or else the longest.
    """
    slab_shape = list(shape)
    split_modes: list[int] = []
    while prod(slab_shape) > max_entries and len(split_modes) < len(candidate_modes):
        slab_count = ceil(prod(slab_shape) / max_entries)
        part_counts = {
            n: min(slab_shape[n], slab_count) for n in candidate_modes if n not in split_modes
        }
        mode = max(part_counts, key=part_counts.__getitem__)
        slab_shape[mode] = max(slab_shape[mode] // slab_count, 1)
        split_modes.append(mode)
    return slab_shape, split_modes


def _expand_index_ranges(index_ranges: IndexRanges, full_modes: Collection[int]) -> IndexRanges:
    """Return `index_ranges` with the range of each of `full_modes` replaced by a full slice."""
    return tuple(
        slice(None) if mode in full_modes else index_range
        for mode, index_range in enumerate(index_ranges)
    )


def _build_mttkrp_subscripts(ndim: int, mode: int, first_mode: int) -> str:
    """Return the `einsum` subscripts that complete the MTTKRP of `mode`, such as "ZYa,aY->aZ".

    The first operand is the data already contracted along `first_mode`, which now indexes the
    components ("a"). The others are the transposed factors of the remaining modes, in order.
    """
    letters = "".join("a" if n == first_mode else ascii_letters[-1 - n] for n in range(ndim))
    factor_subscripts = [f"a{letters[n]}" for n in range(ndim) if n not in (mode, first_mode)]
    return f"{','.join([letters, *factor_subscripts])}->a{letters[mode]}"


class _DeviceUnfolding(UnfoldingOperator):
    """The unfolding B of a `DeviceTensor`, whose rows run over `modes` in ascending order."""

    supports_lq = True
    has_cheap_passes = True

    def __init__(self, tensor: DeviceTensor, modes: Sequence[int]) -> None:
        self._tensor = tensor
        self._xp = tensor.xp
        self.dtype = tensor.dtype
        self.device = tensor.device
        self.row_modes = sorted(modes)
        self._column_modes = [n for n in tensor.storage_order if n not in modes]
        self.n_rows = prod(tensor.shape[mode] for mode in modes)
        self.n_columns = tensor.size // self.n_rows

    def _iter_column_blocks(self) -> Iterator[tuple[IndexRanges, Any]]:
        """Yield (index ranges in the column modes, block) for each block of whole columns."""
        for _, index_ranges, slab in self._tensor.iter_slabs(self._column_modes):
            permuted = self._xp.permute_dims(slab, (*self.row_modes, *self._column_modes))
            column_ranges = tuple(index_ranges[n] for n in self._column_modes)
            yield column_ranges, self._xp.reshape(permuted, (self.n_rows, -1))

    @_run_on_device
    def compute_gram(self) -> Array:
        """Return BBᴴ for this unfolding B, summed on the device and copied to the host."""
        block_grams = (block @ self._xp.conj(block).T for _, block in self._iter_column_blocks())
        return self._tensor.copy_to_host(sum(block_grams))

    @_run_on_device
    def apply_gram(self, vectors: Array) -> Array:
        """Return BBᴴ @ `vectors` on the host, for this unfolding B, in one pass on the device."""
        adjoint = self._tensor.copy_to_device(vectors.conj().T)
        block_images = (
            block @ self._xp.conj(adjoint @ block).T for _, block in self._iter_column_blocks()
        )
        return self._tensor.copy_to_host(sum(block_images))

    @_run_on_device
    def contract_row_modes(self, matrix: Array) -> Array:
        """Return `matrix` @ B for this unfolding B, as a host array of shape (k, n_columns)."""
        device_matrix = self._tensor.copy_to_device(matrix)
        column_shape = [self._tensor.shape[n] for n in self._column_modes]
        result = np.empty((len(matrix), *column_shape), np.result_type(matrix, self.dtype))
        for column_ranges, block in self._iter_column_blocks():
            result_view = result[:, *column_ranges]
            block_product = self._xp.matmul(device_matrix, block)
            result_view[...] = self.device.copy_to_host(block_product).reshape(result_view.shape)
        return result.reshape(len(matrix), -1)

    @_run_on_device
    def compute_lq_triangle(self) -> Array:
        """Return L of B = LQ for this unfolding B, by updating a QR of Bᵀ block by block."""
        triangles: list[Any] = []  # Empty at first, and then the current upper triangular factor.
        for _, block in self._iter_column_blocks():
            triangles = [self._xp.linalg.qr(self._xp.concat([*triangles, block.T], axis=0))[1]]
        return self._tensor.copy_to_host(triangles[0]).T
