"""Each storage format reports which of its values can be read without a pass over the data."""

import numpy as np
import pytest
from scipy.sparse import coo_array

from polyad.errors import InputError
from polyad.problems.input_validation import validate_data

VALUES = np.arange(24.0).reshape(2, 3, 4) % 3


def test_dense_tensor_returns_its_values():
    tensor = validate_data(VALUES).tensor
    np.testing.assert_array_equal(tensor.get_dense_values(), VALUES)
    np.testing.assert_array_equal(tensor.get_stored_values(), VALUES)
    assert tensor.get_coo_entries() is None
    tensor.require_dense("tighten=True", "")


def test_sparse_tensor_returns_only_its_nonzero_entries():
    tensor = validate_data(coo_array(VALUES)).tensor
    indices, values = tensor.get_coo_entries()
    np.testing.assert_array_equal(VALUES[tuple(indices)], values)
    assert len(tensor.get_stored_values()) == np.count_nonzero(VALUES)
    assert tensor.get_dense_values() is None
    np.testing.assert_array_equal(tensor.materialize(), VALUES)


def test_chunked_tensor_has_no_values_in_host_memory():
    dask_array = pytest.importorskip("dask.array")
    tensor = validate_data(dask_array.from_array(VALUES)).tensor
    assert tensor.get_stored_values() is None
    with pytest.raises(InputError, match=r"tighten=True .* Dask array.* Convert it\."):
        tensor.require_dense("tighten=True", "Convert it.")
