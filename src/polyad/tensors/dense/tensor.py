"""`DenseTensor`: complete data in a NumPy array."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from math import prod

import numpy as np

from polyad.algebra import Array, compute_khatri_rao, compute_squared_norm
from polyad.tensors.dense.slabs import SLAB_ENTRIES, DeferredArray, SlabReader, build_cp_slab_reader
from polyad.tensors.dense.unfolding import DenseUnfolding
from polyad.tensors.unfoldable import WORKSPACE_BYTES, UnfoldableTensor

# The relative cost of a product along a mode that is neither first nor last in storage. It takes
# many small matrix products, where an outer mode takes one large one.
INNER_MODE_COST_FACTOR = 1.3


class DenseTensor(UnfoldableTensor):
    """An array of any numeric dtype and memory layout, which is read in slabs and not modified."""

    storage_name = "NumPy array"
    has_exact_subspaces = True
    supports_fiber_sampling = True

    def __init__(self, values: Array | DeferredArray) -> None:
        self._array = values if isinstance(values, DeferredArray) else DeferredArray(values)
        self.shape = self._array.shape
        self.dtype = self._array.dtype
        self.storage_order = self._array.storage_order
        self._workspace_bytes = max(WORKSPACE_BYTES, self._array.values.nbytes // 4)

    @cached_property
    def squared_norm(self) -> float:
        """The squared Frobenius norm, summed over the slabs in parallel."""

        def compute_slab_squared_norm(slab: Array, _: slice) -> float:
            """Return the squared norm of `slab`, with no warning if it overflows."""
            with np.errstate(all="ignore"):  # The caller detects extreme scales by the overflow.
                return compute_squared_norm(slab)

        slab_mode = self._array.choose_slab_mode(self.storage_order)
        return float(self._array.reduce_slabs(slab_mode, compute_slab_squared_norm))

    def _build_unfolding(self, modes: Sequence[int]) -> DenseUnfolding:
        """Return the unfolding whose rows run over `modes`, which is read slab by slab."""
        return DenseUnfolding(self._array, modes)

    def project_modes(self, bases: Mapping[int, Array]) -> "DenseTensor":
        """Multiply by `bases[n]ᴴ` along each mode n, the most cost-effective mode first.

        The products are deferred until their result fits in the workspace.
        """
        array = self._array
        if array.values.size <= SLAB_ENTRIES and not (array.mode_matrices or array.slab_transform):
            adjoints = {mode: basis.conj().T for mode, basis in bases.items()}
            return DenseTensor(array.apply_deferred_operations(array.values, adjoints))

        def estimate_cost(mode: int) -> float:
            """Return the relative cost of projecting `mode`, which is higher for inner axes."""
            cost = self.estimate_mode_projection_cost(mode, bases[mode].shape[1])
            return cost * INNER_MODE_COST_FACTOR if mode in self.storage_order[1:-1] else cost

        for mode in sorted(bases, key=estimate_cost):
            array = array.with_mode_product(mode, bases[mode].conj().T)
            if array.nbytes <= self._workspace_bytes:
                array = DeferredArray(array.to_array())
        return DenseTensor(array)

    def take_slices(self, mode: int, slice_indices: Array) -> "DenseTensor":
        """Return a dense tensor with a copy of the slices `slice_indices` along `mode`."""
        array = self._array
        if array.mode_matrices or array.slab_transform:
            array = DeferredArray(array.to_array())
        subset = DeferredArray(array.values.take(slice_indices, mode), array.scale)
        return DenseTensor(subset.materialize_if_small())

    @cached_property
    def _balanced_unfolding(self) -> DenseUnfolding:
        """The near-square unfolding from whose left and right products all MTTKRPs are computed."""
        row_modes = _choose_balanced_row_modes(self.shape, self.storage_order)
        return DenseUnfolding(self._array, row_modes)

    @property
    def modes_by_pass(self) -> tuple[Sequence[int], ...]:
        """The column modes and then the row modes of the near-square unfolding: two passes."""
        return self._balanced_unfolding.column_modes, self._balanced_unfolding.row_modes

    def iter_mttkrps(
        self, factors_t: Sequence[Array], modes: Sequence[int] | None = None
    ) -> Iterator[tuple[int, Array]]:
        """Yield `(mode, mttkrp)` by a two-level dimension tree, in two passes for each sweep.

        One pass contracts the row modes of the balanced unfolding, and its result gives the MTTKRPs
        of all column modes. The other pass does the reverse.
        """
        unfolding = self._balanced_unfolding
        row_modes = unfolding.row_modes
        column_modes = unfolding.column_modes
        uncontracted_modes: list[int] = []
        for mode in modes or column_modes + row_modes:
            if mode not in uncontracted_modes:
                if mode in column_modes:
                    uncontracted_modes = column_modes
                    partial_mttkrp = unfolding.contract_row_modes(
                        _compute_conjugate_khatri_rao(factors_t, row_modes)
                    )
                else:
                    uncontracted_modes = row_modes
                    partial_mttkrp = unfolding.contract_column_modes(
                        [factors_t[n].conj() for n in column_modes]
                    )
            position = uncontracted_modes.index(mode)
            mttkrp = partial_mttkrp
            if trailing_modes := uncontracted_modes[position + 1 :]:
                khatri_rao = _compute_conjugate_khatri_rao(factors_t, trailing_modes)
                rank, trailing_size = khatri_rao.shape
                mttkrp = np.matvec(mttkrp.reshape(rank, -1, trailing_size), khatri_rao)
            if leading_modes := uncontracted_modes[:position]:
                # `np.vecmat` conjugates its first argument.
                khatri_rao = compute_khatri_rao([factors_t[n] for n in leading_modes])
                mttkrp = np.vecmat(khatri_rao, mttkrp.reshape(*khatri_rao.shape, -1))
            yield mode, mttkrp

    def compute_cp_slice_errors(self, factors_t: Sequence[Array], mode: int) -> Array:
        """Return ‖X − M‖² per slice along `mode`, forming the CP model M slab by slab."""
        return self._compute_slice_errors(build_cp_slab_reader(factors_t), mode)

    def compute_tucker_slice_errors(
        self, core: Array, bases: Mapping[int, Array], mode: int
    ) -> Array:
        """Return ‖X − M‖² per slice along `mode`, forming the Tucker model M slab by slab."""
        return self._compute_slice_errors(DeferredArray(core, mode_matrices=bases).read_slab, mode)

    def _compute_slice_errors(self, read_model_slab: SlabReader, mode: int) -> Array:
        """Return ‖X − M‖² for each slice along `mode`, forming the residual slab by slab."""

        def compute_residual(slab: Array, slab_mode: int, index_range: slice) -> Array:
            """Return M − X in the slab `index_range` along `slab_mode`."""
            return np.asarray(read_model_slab(slab_mode, index_range) - slab)

        return self._array.compute_slice_squared_norms(compute_residual, mode)

    def to_array(self) -> Array:
        """Return the entries with all deferred operations applied, or a view if there are none."""
        return self._array.to_array()

    def materialize(self) -> Array:
        """Return all entries as a NumPy array. It equals `to_array`, which has no limit here."""
        return self.to_array()

    def get_dense_values(self) -> Array:
        """Return all entries as a NumPy array, which may be a view, and is never None."""
        return self.to_array()

    def require_dense(self, operation: str, remedy: str) -> None:
        """Return without raising, since the data is a dense NumPy array."""


def _compute_conjugate_khatri_rao(factors_t: Sequence[Array], modes: Sequence[int]) -> Array:
    """Return the Khatri–Rao product of the conjugate factors of `modes`, of shape (R, ∏ I_n)."""
    return compute_khatri_rao([factors_t[mode].conj() for mode in modes])


@lru_cache(maxsize=64)
def _choose_balanced_row_modes(
    shape: tuple[int, ...], storage_order: tuple[int, ...]
) -> tuple[int, ...]:
    """Return the row modes of a near-square unfolding, which has no more rows than columns.

    The modes are split at one point of `storage_order`, which needs no copy of the data. The
    longest mode is split off by itself instead if that more than halves the longer side, which
    outweighs the cost of the copies.
    """

    def compute_unfolding_shape(modes: Sequence[int]) -> tuple[int, int]:
        """Return (n_rows, n_columns) of the unfolding whose rows run over `modes`."""
        n_rows = prod(shape[mode] for mode in modes)
        return n_rows, prod(shape) // n_rows

    def compute_longer_side(modes: Sequence[int]) -> int:
        """Return max(n_rows, n_columns) of the unfolding whose rows run over `modes`."""
        return max(compute_unfolding_shape(modes))

    prefixes = (storage_order[:n] for n in range(1, len(storage_order)))
    row_modes = min(prefixes, key=compute_longer_side)
    longest_mode = max(storage_order, key=shape.__getitem__)
    if 2 * compute_longer_side([longest_mode]) < compute_longer_side(row_modes):
        row_modes = (longest_mode,)
    n_rows, n_columns = compute_unfolding_shape(row_modes)
    if n_rows < n_columns:
        return row_modes
    return tuple(mode for mode in storage_order if mode not in row_modes)
