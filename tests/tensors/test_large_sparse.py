"""Large sparse tensors are fitted and bounded without densification."""

import tracemalloc

import dask.array as da
import numpy as np
import pytest
from scipy.sparse import coo_array
from scipy.sparse.linalg import svds

import polyad
from polyad.problems.input_validation import validate_data


def make_block_sparse_tensor(shape, rank, block_size, seed=0):
    """Return a sparse tensor of exact rank `rank` whose components are small dense blocks."""
    rng = np.random.default_rng(seed)
    indices = []
    values = []
    for _ in range(rank):
        block_indices = [rng.choice(size, block_size, replace=False) for size in shape]
        indices.append([grid.ravel() for grid in np.meshgrid(*block_indices, indexing="ij")])
        values.append(
            polyad.CPModel(None, [rng.uniform(1, 2, (block_size, 1)) for _ in shape]).to_tensor()
        )
    return coo_array((np.ravel(values), tuple(np.hstack(indices))), shape=shape)


@pytest.mark.parametrize("constraints", [None, "nonnegative"])
@pytest.mark.parametrize(("shape", "block_size"), [((3000, 2000, 500), 8), ((200,) * 4, 5)])
def test_cp_recovers_sparse_blocks_within_memory_limit(shape, block_size, constraints):
    tensor = make_block_sparse_tensor(shape, 5, block_size)
    # Load the compiled kernels before memory is traced.
    polyad.cp(make_block_sparse_tensor((200,) * 3, 1, 2), 1)
    tracemalloc.start()
    fit = polyad.cp(tensor, 5, constraints=constraints)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (fit.converged, fit.relative_error < 1e-6, peak < 1e8) == (True, True, True)


@pytest.mark.parametrize("seed", range(3))
def test_iterative_lower_bound_is_valid_on_flat_spectrum(seed):
    rng = np.random.default_rng(seed)
    indices = rng.integers(1500, size=(3, 20_000))
    tensor = coo_array((rng.exponential(size=20_000), tuple(indices)), shape=(1500,) * 3)
    tensor.sum_duplicates()
    matrix = tensor.reshape(1500, -1).tocsc()[:, np.unique(indices[1:].T @ [1500, 1])]
    tail_energy = (tensor.data**2).sum() - (svds(matrix, 4, rng=0)[1] ** 2).sum()
    assert (
        0.85 * tail_energy
        < validate_data(tensor)
        .tensor.compute_certified_subspace([0], 4)
        .compute_tail_lower_bound(4)
        <= tail_energy
    )


def test_rounding_allowance_scales_with_nonzeros_not_shape():
    tensor = make_block_sparse_tensor((20_000, 30_000, 10_000, 10_000), 2, 2)
    assert polyad.tucker_bounds(tensor, 2).relative[1] < 1e-4
    core, factors = polyad.tucker(tensor, 2)
    assert polyad.certify((core * 1j, factors), tensor).relative_error == pytest.approx(2**0.5)


@pytest.mark.parametrize("decompose", [polyad.cp, polyad.tucker])
def test_fit_selects_largest_entries_of_diagonal_tensor(decompose):
    index = np.arange(1000)
    diagonal = coo_array((1 + 0.05 * (index < 5), (index,) * 3))
    assert decompose(diagonal, 5).squared_error == pytest.approx(995)


def test_oversized_results_and_unknown_chunk_sizes_are_rejected():
    index = np.arange(20_000)
    diagonal = coo_array((np.ones(20_000), (index,) * 3))
    chunked = da.ones((4, 4, 4))
    unknown_chunk_sizes = chunked[chunked[:, 0, 0] > 0]
    for call, message in [
        (lambda: polyad.cluster(diagonal, 2, mode=0), "Centroids are dense"),
        (lambda: polyad.tucker(diagonal, max_relative_error=0.5), "needs a rank of about"),
        (lambda: polyad.cp(unknown_chunk_sizes, 1), "compute_chunk_sizes"),
    ]:
        with pytest.raises(polyad.InputError, match=message):
            call()


def test_cp_of_real_sparse_data_matches_dense(data_directory):
    enron = polyad.load(data_directory / "enron.tns")
    expected = polyad.cp(np.asarray(enron), 4).squared_error
    assert polyad.cp(enron, 4).squared_error == pytest.approx(expected, rel=1e-4)
