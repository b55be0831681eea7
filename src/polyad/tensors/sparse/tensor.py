"""`SparseTensor`: complete data in which the entries that are not stored are zero."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from math import prod

import numpy as np

from polyad.algebra import (
    Array,
    compute_gram,
    compute_hadamard_gram,
    compute_mode_product,
    compute_slice_squared_norms,
    compute_squared_norm,
    get_seeded_gaussian,
    orthonormalize_columns,
    unfold_tensor,
)
from polyad.compiled import load_kernels
from polyad.errors import InputError
from polyad.tensors.backend import BackendTensor, get_working_dtype
from polyad.tensors.dense.slabs import DeferredArray
from polyad.tensors.dense.tensor import DenseTensor
from polyad.tensors.dense.unfolding import DenseUnfolding
from polyad.tensors.inputs import TensorInput
from polyad.tensors.operator import UnfoldingOperator
from polyad.tensors.protocol import Subspace, Tensor
from polyad.tensors.sparse.entries import SparseEntries, stack_conjugate_factors
from polyad.tensors.sparse.unfolding import MAX_DENSIFIED_SIZE, SparseUnfolding

# The number of orthogonalized ALS sweeps in a sketch. It needs only approximate subspaces.
SKETCH_SWEEPS = 4
# A projection is evaluated in dense batches of about this many entries, to limit its memory.
PROJECTION_BATCH_ENTRIES = 2**20


def build_sparse_tensor(tensor_input: TensorInput) -> "SparseTensor":
    """Wrap a SciPy sparse array, a pydata `sparse` array or a pyttb `sptensor`.

    The values are converted to double precision, and duplicate entries are summed.

    Raises:
        InputError: If the fill value is not 0, an index is out of bounds, or the sizes of the modes
            are too large for 32-bit indices.
    """
    X = tensor_input.values
    shape = tuple(map(int, X.shape))
    if hasattr(X, "subs"):  # A pyttb `sptensor`.
        indices = np.reshape(X.subs, (-1, len(shape))).T
        values = np.ravel(X.vals)
    elif getattr(X, "fill_value", 0) != 0:
        raise InputError(f"The fill_value of a sparse X must be 0, but is {X.fill_value}.")
    else:
        coo = X.asformat("coo")
        indices = np.array(coo.coords)
        values = coo.data
    if sum(shape) >= 2**31:
        raise InputError(
            f"The mode sizes of a sparse X must sum to less than 2³¹, but its shape is {shape}."
        )
    if indices.size and not (indices.min() >= 0 and (indices.max(axis=1) < shape).all()):
        raise InputError(
            f"The indices of a sparse X must be within its shape {shape}, but range from "
            f"{tuple(indices.min(axis=1).tolist())} to {tuple(indices.max(axis=1).tolist())}."
        )
    working_values = np.asarray(values, get_working_dtype(values.dtype))
    tensor = SparseTensor(
        SparseEntries.from_coo(np.asarray(indices, np.int32, order="C"), working_values, shape)
    )
    tensor.stored_dtype = values.dtype
    return tensor


class SparseTensor(BackendTensor):
    """A sparse tensor, optionally with deferred projections along some modes.

    Args:
        entries: The stored entries, before any projection.
        bases: By mode n, an orthonormal basis of shape (I_n, k_n). The tensor is `entries`
            multiplied by `bases[n]ᴴ` along each of those modes.
    """

    storage_name = "sparse array"
    has_implicit_zeros = True
    has_lossy_sketch = True

    def __init__(self, entries: SparseEntries, bases: Mapping[int, Array] | None = None) -> None:
        self.entries = entries
        self._bases = dict(sorted((bases or {}).items()))
        self.shape = tuple(
            self._bases[mode].shape[1] if mode in self._bases else size
            for mode, size in enumerate(entries.shape)
        )
        self.dtype = entries.values.dtype
        self.storage_order = tuple(range(len(self.shape)))
        self.source_size = prod(entries.shape) if bases else None
        # The error of a large tensor is a difference of squared norms, which loses half the digits.
        self.error_resolution = 1e-14 if self.size <= MAX_DENSIFIED_SIZE else 1e-7

    @property
    def max_summation_length(self) -> int:
        """The most terms in any sum: 2·nnz plus the longest mode, or the dense bound if lower."""
        sparse_length = 2 * len(self.entries.values) + max(self.entries.shape)
        return min(super().max_summation_length, sparse_length)

    def get_coo_entries(self) -> tuple[Array, Array] | None:
        """Return the indices (ndim, nnz) and values (nnz,), or None if a mode is projected."""
        if self._bases:  # With a deferred projection, the stored entries are not the tensor's.
            return None
        return self.entries.indices, self.entries.values

    def get_stored_values(self) -> Array | None:
        """Return the stored values, of shape (nnz,), or None if a mode is projected."""
        return None if self._bases else self.entries.values

    def compute_max_abs_part(self) -> float:
        """Return the largest absolute real or imaginary part of the stored values, or 0."""
        return float(abs(self.entries.values.view(np.float64)).max(initial=0))

    def scale_values(self, factor: complex) -> "SparseTensor":
        """Return the stored entries times `factor`, without any deferred projection."""
        entries = self.entries
        return SparseTensor(SparseEntries(entries.indices, entries.values * factor, entries.shape))

    def take_slices(self, mode: int, slice_indices: Array) -> "SparseTensor":
        """Return the sparse tensor of `slice_indices` along `mode`, with the same projections."""
        entries, _ = self.entries.take_slices(mode, slice_indices)
        return SparseTensor(entries, self._bases)

    @cached_property
    def squared_norm(self) -> float:
        """The squared Frobenius norm, after any deferred projection, which is done in batches."""
        if not self._bases:
            with np.errstate(all="ignore"):  # The caller detects extreme scales by the overflow.
                return compute_squared_norm(self.entries.values)
        batches = self._iter_projected_blocks(self._bases)
        return sum(compute_squared_norm(blocks) for _, blocks in batches)

    def iter_mttkrps(
        self, factors_t: Sequence[Array], modes: Sequence[int] | None = None
    ) -> Iterator[tuple[int, Array]]:
        """Yield `(mode, mttkrp)`, with one pass over the stored entries for each mode.

        Deferred projections are applied to the factors and the result, not to the data.
        """
        for mode in modes or self.storage_order:
            other_modes = [n for n in self.storage_order if n != mode]
            expanded_factors_t = (
                factors_t[n] @ self._bases[n].T if n in self._bases else factors_t[n]
                for n in other_modes
            )
            mttkrp = self._compute_entries_mttkrp(
                mode, other_modes, [factor_t.T for factor_t in expanded_factors_t]
            )
            if mode in self._bases:
                mttkrp = mttkrp @ self._bases[mode].conj()
            yield mode, mttkrp

    def _compute_entries_mttkrp(
        self, mode: int, other_modes: list[int], factors: list[Array]
    ) -> Array:
        """Return the MTTKRP of the unprojected entries for `mode`, of shape (R, I_mode).

        `factors` has one factor of shape (I_n, R) for each of `other_modes`.
        """
        groups = self.entries.group_by_modes([mode], other_modes)
        stacked_factors = stack_conjugate_factors(factors, self.dtype)
        rank = stacked_factors.shape[1]
        nonempty_indices = groups.group_indices[0]
        slice_sums = np.zeros((len(nonempty_indices), rank), self.dtype)
        groups.map_groups_parallel(
            partial(
                load_kernels("tensors.sparse").add_hadamard_rows,
                groups.group_offsets,
                groups.factor_indices,
                groups.values,
                stacked_factors,
                slice_sums,
            )
        )
        if len(nonempty_indices) == self.entries.shape[mode]:
            return np.ascontiguousarray(slice_sums.T)
        mttkrp = np.zeros((rank, self.entries.shape[mode]), self.dtype)
        mttkrp[:, nonempty_indices] = slice_sums.T
        return mttkrp

    def sketch_bases(self, rank: int) -> dict[int, Array] | None:
        """Return an orthonormal basis for each mode by orthogonalized ALS, or None if X is small.

        In each of `SKETCH_SWEEPS` sweeps from Gaussian factors of rank `rank + 2 + rank // 4`, each
        factor becomes its orthonormalized MTTKRP. This costs no more than as many sweeps of ALS. A
        mode that is shorter than that rank gets the identity as its basis.
        """
        if self.size <= MAX_DENSIFIED_SIZE:
            return None
        width = rank + 2 + rank // 4
        factors_t = [get_seeded_gaussian(size, width, self.dtype).T for size in self.shape]
        for mode, mttkrp in self.iter_mttkrps(factors_t, self.storage_order * SKETCH_SWEEPS):
            if width <= self.shape[mode]:
                factors_t[mode] = orthonormalize_columns(mttkrp.T).T
            else:
                factors_t[mode] = mttkrp / (abs(mttkrp).max() or 1)
        weights = np.vecdot(factors_t[mode], mttkrp)  # From the last mode of the last sweep.
        factors_t = self._replace_weak_components_with_entries(factors_t, weights)
        return {
            mode: orthonormalize_columns(factor_t.T) if width <= size else np.eye(size)
            for mode, (factor_t, size) in enumerate(zip(factors_t, self.shape, strict=True))
        }

    def _replace_weak_components_with_entries(
        self, factors_t: list[Array], weights: Array
    ) -> list[Array]:
        """Return the factors of the R strongest terms, among the components and single entries.

        A single entry is a rank-one term whose factors are standard basis vectors, and whose weight
        is its residual under the CP model. The candidates are the 4R entries of largest magnitude.
        The factors are returned unchanged if X is projected, has a mode shorter than R, or has at
        most 4R entries.

        Args:
            factors_t: The model's transposed factors, of shapes (R, I_n).
            weights: The model's weights, of shape (R,).
        """
        entries = self.entries
        rank = len(weights)
        n_candidates = 4 * rank
        if self._bases or min(self.shape) < rank or len(entries.values) <= n_candidates:
            return factors_t
        candidates = np.argpartition(-abs(entries.values), n_candidates)[:n_candidates]
        candidate_indices = entries.indices[:, candidates]
        factor_values = [factors_t[n][:, candidate_indices[n]] for n in range(self.ndim)]
        residuals = entries.values[candidates] - weights @ np.prod(factor_values, axis=0)

        # Terms 0 to R - 1 are the components, and the others are the candidate entries.
        strongest_terms = np.argsort(-abs(np.append(weights, residuals)))[:rank]
        is_component = strongest_terms < rank
        selected_components = strongest_terms[is_component]
        selected_candidates = strongest_terms[~is_component] - rank
        new_factors_t = []
        for factor_t, mode_indices in zip(factors_t, candidate_indices, strict=True):
            new_factor_t = np.zeros_like(factor_t)
            new_factor_t[is_component] = factor_t[selected_components]
            new_factor_t[~is_component, mode_indices[selected_candidates]] = 1
            new_factors_t.append(new_factor_t)
        return new_factors_t

    def estimate_projection_passes(self, width: int) -> float:
        """Estimate the cost, in MTTKRPs, of projecting every mode onto `width` basis vectors.

        It is the core's size without its longest mode, over 2·`width`, or infinity if the core is
        too large to materialize.
        """
        # For each entry, a projection forms a Kronecker product over all modes but the widest,
        # where an MTTKRP takes about 2 * width operations.
        core_sizes = sorted(min(size, width) for size in self.shape)
        relative_cost = prod(core_sizes[:-1]) / (2 * width)
        return relative_cost * super().estimate_projection_passes(width)

    def project_modes(self, bases: Mapping[int, Array]) -> Tensor:
        """Multiply by `bases[n]ᴴ` along each mode n: densely for a small result, else lazily."""
        composed_bases = {
            mode: self._bases[mode] @ basis if mode in self._bases else basis
            for mode, basis in bases.items()
        }
        projection = SparseTensor(self.entries, self._bases | composed_bases)
        if self._should_materialize(projection.shape, projection._bases):
            return DenseTensor(projection.materialize())
        return projection

    def _iter_projected_blocks(self, bases: Mapping[int, Array]) -> Iterator[tuple[Array, Array]]:
        """Project the stored entries onto `bases`, and yield the non-empty blocks in batches.

        A block is the dense subtensor at fixed indices in all modes that are not in `bases`.

        Yields:
            Those indices, of shape (ndim − len(bases), batch_size), and the blocks, of shape
            (batch_size, k_1, k_2, …), with an axis for each basis in the order of `bases`.
        """
        unprojected_modes = [mode for mode in self.storage_order if mode not in bases]
        groups = self.entries.group_by_modes(unprojected_modes, list(bases))
        stacked_bases = stack_conjugate_factors(list(bases.values()), self.dtype)
        widths = np.array([basis.shape[1] for basis in bases.values()])
        batch_size = max(PROJECTION_BATCH_ENTRIES // int(widths.prod()), 2)
        for start in range(0, groups.group_indices.shape[1], batch_size):
            stop = start + batch_size
            batch_offsets = groups.group_offsets[start : stop + 1]
            blocks = np.zeros((len(batch_offsets) - 1, widths[:-1].prod(), widths[-1]), self.dtype)
            accumulate_blocks = partial(
                load_kernels("tensors.sparse").add_kronecker_rows,
                batch_offsets,
                groups.factor_indices,
                groups.values,
                stacked_bases,
                widths,
                blocks,
            )
            replace(groups, group_offsets=batch_offsets).map_groups_parallel(accumulate_blocks)
            yield groups.group_indices[:, start:stop], blocks.reshape(-1, *widths)

    def materialize(self) -> Array:
        """Return a dense NumPy array of the entries, with any deferred projection applied."""
        result = np.zeros(self.shape, self.dtype)
        bases = dict(self._bases)
        if not bases:
            result[tuple(self.entries.indices)] = self.entries.values
        elif len(bases) < self.ndim:
            unprojected_modes = [mode for mode in self.storage_order if mode not in bases]
            result_view = result.transpose([*unprojected_modes, *bases])
            for block_indices, blocks in self._iter_projected_blocks(bases):
                result_view[tuple(block_indices)] = blocks
        else:
            # The widest mode is projected by a dense matrix product, which divides the work for
            # each entry by that width.
            widest_mode = max(
                self.storage_order, key=lambda n: (self.shape[n], -self.entries.shape[n])
            )
            widest_basis = bases.pop(widest_mode)
            result_view = np.moveaxis(result, widest_mode, 0)
            for (slice_indices,), blocks in self._iter_projected_blocks(bases):
                result_view += np.tensordot(widest_basis[slice_indices].conj(), blocks, axes=(0, 0))
        return result

    def _build_unfolding(self, modes: Sequence[int]) -> UnfoldingOperator:
        """Return the unfolding whose rows run over `modes`.

        It is dense if the tensor is small, and is projected or has several row modes. Otherwise it
        is sparse.
        """
        if self.size <= MAX_DENSIFIED_SIZE and (len(modes) > 1 or self._bases):
            return DenseUnfolding(DeferredArray(self.materialize()), modes)
        return SparseUnfolding(self, self.entries, self._bases, modes)

    def _solve_subspace(
        self, modes: Sequence[int], solve: Callable[[UnfoldingOperator], Subspace]
    ) -> Subspace:
        """Apply the eigensolver `solve` to the unfolding whose rows run over `modes`.

        For a large tensor, a single mode is solved without its empty slices if those are the
        majority. For several modes, only the eigenvalues of the result are valid.
        """
        if self.size <= MAX_DENSIFIED_SIZE:
            return super()._solve_subspace(modes, solve)
        if len(modes) == 1 and modes[0] not in self._bases:
            nonempty_indices, compact_entries = self.entries.drop_empty_slices(modes[0])
            if compact_entries is not None:
                subspace = solve(SparseTensor(compact_entries, self._bases)._build_unfolding(modes))
                get_basis = partial(_embed_basis, subspace, nonempty_indices, self.shape[modes[0]])
                return replace(subspace, get_basis=get_basis)
        if len(modes) > 1 and prod(self.shape[mode] for mode in modes) ** 2 > self.size:
            # The transpose has the same non-zero eigenvalues, and fewer rows.
            return solve(self._build_unfolding([n for n in self.storage_order if n not in modes]))
        return solve(self._build_unfolding(modes))

    def compute_slice_inner_products(self, slices: Array, mode: int) -> Array:
        """Return the inner product of each slice of `slices` with each of X, along `mode`.

        It is a sparse product, unless a mode is projected, in which case X is converted to dense.
        """
        if self._bases:
            return DenseTensor(self.to_array()).compute_slice_inner_products(slices, mode)
        other_modes = [n for n in self.storage_order if n != mode]
        operator = SparseUnfolding(self, self.entries, bases={}, modes=other_modes)
        return operator.contract_row_modes(unfold_tensor(slices, mode).conj())

    def compute_cp_slice_errors(self, factors_t: Sequence[Array], mode: int) -> Array:
        """Return ‖X − M‖² for each slice along `mode`, as ‖X‖² − 2 Re⟨X, M⟩ + ‖M‖² if X is large.

        M is the CP model with unit weights and the transposed factors `factors_t`.
        """
        if self.size <= MAX_DENSIFIED_SIZE:
            return DenseTensor(self.materialize()).compute_cp_slice_errors(factors_t, mode)
        factors_t = [
            factor_t.astype(np.result_type(self.dtype, factor_t)) for factor_t in factors_t
        ]
        # The kernel needs one dtype, so real data is made complex for a complex model.
        tensor = self if factors_t[0].dtype == self.dtype else self.scale_values(1 + 0j)
        ((_, mttkrp),) = tensor.iter_mttkrps(factors_t, [mode])
        grams = [compute_gram(factor_t) for factor_t in factors_t]
        gram = compute_hadamard_gram(grams, skip_mode=mode)
        explained = np.vecdot(factors_t[mode].T, (2 * mttkrp - gram @ factors_t[mode]).T)
        return self._subtract_from_slice_squared_norms(explained, mode)

    def compute_tucker_slice_errors(
        self, core: Array, bases: Mapping[int, Array], mode: int
    ) -> Array:
        """Return ‖X − M‖² for each slice along `mode`, as ‖X‖² − 2 Re⟨X, M⟩ + ‖M‖² if X is large.

        M is `core` multiplied by `bases[n]`, of shape (I_n, k_n), along each mode n in `bases`.
        """
        if self.size <= MAX_DENSIFIED_SIZE:
            return DenseTensor(self.materialize()).compute_tucker_slice_errors(core, bases, mode)
        if core.dtype.kind == "c" and self.dtype.kind != "c":
            return self.scale_values(1 + 0j).compute_tucker_slice_errors(core, bases, mode)

        # With orthonormal bases in the other modes, both terms can be computed from the core.
        orthonormal_bases = {}
        for other_mode, basis in bases.items():
            if other_mode != mode:
                orthonormal_bases[other_mode], triangle = np.linalg.qr(basis)
                core = compute_mode_product(core, triangle, other_mode)
        unfolded_core = unfold_tensor(core, mode)
        inner_products = self.project_modes(orthonormal_bases).compute_slice_inner_products(
            core, mode
        )
        if mode in bases:
            core_gram = compute_gram(unfolded_core)
            explained = np.vecdot(bases[mode], (2 * inner_products - core_gram @ bases[mode].T).T)
        else:
            model_squared_norms = compute_slice_squared_norms(unfolded_core, 0)
            explained = 2 * inner_products.diagonal() - model_squared_norms
        return self._subtract_from_slice_squared_norms(explained, mode)

    def _subtract_from_slice_squared_norms(self, explained: Array, mode: int) -> Array:
        """Return each slice's squared norm minus the real part of `explained`, clipped at 0.

        The slices are those of the stored entries along `mode`. `explained` has shape (I_mode,).
        """
        squared_norms = np.bincount(
            self.entries.indices[mode],
            weights=abs(self.entries.values) ** 2,
            minlength=self.shape[mode],
        )
        return np.asarray(np.maximum(squared_norms - explained.real, 0))


def _embed_basis(subspace: Subspace, row_indices: Array, n_rows: int, k: int) -> Array:
    """Return an orthonormal basis (n_rows, k) with the vectors of `subspace` at `row_indices`.

    Their other rows are zero. If `subspace` has fewer than k vectors, QR completes the basis.
    """
    compact_basis = subspace.get_basis(min(k, len(subspace.eigenvalues)))
    n_known = compact_basis.shape[1]
    basis = np.zeros((n_rows, k), compact_basis.dtype, order="F")
    basis[row_indices, :n_known] = compact_basis
    return basis if n_known == k else orthonormalize_columns(basis)
