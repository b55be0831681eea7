"""A user's tensor is unwrapped, identified and validated once."""

import sys
from collections import Counter
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.sparse import coo_array

import polyad
from polyad.checks import get_array_library
from polyad.errors import InputError
from polyad.tensors.inputs import as_tensor_input
from polyad.tensors.libraries import unwrap_array

VALUES = polyad.random_model((8, 7, 6), 2, rng=0).to_tensor()
DIMS = ("sample", "emission", "excitation")
CONSTRUCTORS = {
    "ndarray": lambda: VALUES,
    "list": VALUES.tolist,
    "DataArray": lambda: xr.DataArray(VALUES, dims=DIMS),
    "sparse": lambda: coo_array(VALUES),
    "dask": lambda: pytest.importorskip("dask.array").from_array(VALUES),
    "torch": lambda: pytest.importorskip("torch").tensor(VALUES),
}


@contextmanager
def count_calls(*functions):
    """Yield a counter, by function, of the calls to `functions` from this thread."""
    functions_by_code = {function.__code__: function for function in functions}
    call_counts = Counter()

    def record_call(frame, event, _):
        if event == "call" and frame.f_code in functions_by_code:
            call_counts[functions_by_code[frame.f_code]] += 1

    previous_profiler = sys.getprofile()
    sys.setprofile(record_call)
    try:
        yield call_counts
    finally:
        sys.setprofile(previous_profiler)


@pytest.mark.parametrize("container", CONSTRUCTORS)
def test_cp_unwraps_and_identifies_input_once(container):
    X = CONSTRUCTORS[container]()
    with count_calls(unwrap_array, get_array_library) as call_counts:
        polyad.cp(X, 2)
    assert call_counts[unwrap_array] == 1
    assert call_counts[get_array_library] == (0 if container == "ndarray" else 1)


def test_preprocess_unwraps_input_once_and_keeps_its_type():
    with count_calls(unwrap_array) as call_counts:
        centered, _ = polyad.preprocess(xr.DataArray(VALUES, dims=DIMS), center_across="sample")
    assert call_counts[unwrap_array] == 1
    assert centered.dims == DIMS


@pytest.mark.parametrize(
    ("container", "expected_library"),
    [("list", "numpy"), ("DataArray", "numpy"), ("sparse", "scipy"), ("dask", "dask")],
)
def test_conversion_records_library_and_shape(container, expected_library):
    tensor_input = as_tensor_input(CONSTRUCTORS[container]())
    assert tensor_input.library == expected_library
    assert tensor_input.layout.shape == VALUES.shape


@pytest.mark.parametrize("container", CONSTRUCTORS)
def test_converted_input_is_returned_unchanged(container):
    tensor_input = as_tensor_input(CONSTRUCTORS[container]())
    assert as_tensor_input(tensor_input) is tensor_input
    assert as_tensor_input(tensor_input, align_to=tensor_input.layout) is tensor_input


def test_converted_input_is_transposed_to_match_layout():
    X = xr.DataArray(VALUES, dims=DIMS)
    transposed = as_tensor_input(X.transpose(*reversed(DIMS)))
    aligned = as_tensor_input(transposed, align_to=as_tensor_input(X).layout)
    assert aligned.layout.dims == DIMS
    np.testing.assert_array_equal(aligned.values, VALUES)


def test_converted_dataframe_columns_are_reordered_to_match_layout():
    frame = pd.DataFrame(VALUES[0, :, :3], columns=["a", "b", "c"])
    expected = as_tensor_input(frame)
    assert as_tensor_input(expected, align_to=expected.layout) is expected
    aligned = as_tensor_input(as_tensor_input(frame[["c", "a", "b"]]), align_to=expected.layout)
    np.testing.assert_array_equal(aligned.values, expected.values)


def test_require_dense_values_rejects_sparse_input():
    with pytest.raises(InputError, match=r"Calibration .* dense NumPy array.* sparse"):
        as_tensor_input(coo_array(VALUES)).require_dense_values("Calibration")
