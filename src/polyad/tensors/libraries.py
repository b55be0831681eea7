"""Identify the array inside a user's object and its library, without importing any library."""

from typing import Any

import numpy as np

from polyad.checks import get_array_library
from polyad.models.frames import FrameIndexer, is_pandas_object
from polyad.models.layout import is_labeled
from polyad.models.packing import decode_data_array, decode_file_variable

# From an array's library to the function that builds a `BackendTensor` from its `TensorInput`.
# The functions are listed by name, so that a backend is imported only when it is used.
BACKEND_FACTORIES = {
    "scipy": "polyad.tensors.sparse.tensor:build_sparse_tensor",
    "sparse": "polyad.tensors.sparse.tensor:build_sparse_tensor",
    "pyttb": "polyad.tensors.sparse.tensor:build_sparse_tensor",
    "dask": "polyad.tensors.chunked.tensor:build_chunked_tensor",
    "zarr": "polyad.tensors.chunked.tensor:build_chunked_tensor",
    "h5py": "polyad.tensors.chunked.tensor:build_chunked_tensor",
    "torch": "polyad.tensors.on_device:build_device_tensor",
    "cupy": "polyad.tensors.on_device:build_device_tensor",
}
# The libraries whose arrays are variables in an open file, and may have CF attributes to decode.
FILE_LIBRARIES = ("netCDF4", "h5netcdf", "h5py", "zarr")


def unwrap_array(X: Any) -> tuple[Any, str]:
    """Return the array inside `X`, and the name of that array's library.

    A pandas object is reshaped to a tensor. The CF packing and fill values of a `DataArray`, or of
    a variable in an open file, are applied. A `LabelledTensor` or a pyttb `tensor` gives its
    `data`. Any other object is returned unchanged.
    """
    if isinstance(X, np.ndarray):
        return X, "numpy"
    if is_pandas_object(X):
        return FrameIndexer.from_pandas(X).build_tensor(X), "numpy"

    library = get_array_library(X)
    is_labeled_container = is_labeled(X) and hasattr(X, "data") and not hasattr(X, "nnz")
    if library in FILE_LIBRARIES and hasattr(X, "shape"):
        values = decode_file_variable(X, library)
    elif is_labeled_container and library == "xarray":
        values = decode_data_array(X)
    elif is_labeled_container or type(X).__module__ == "pyttb.tensor":
        values = X.data
    else:
        values = X

    if values is X:
        return values, library
    if isinstance(values, np.ndarray):
        return values, "numpy"
    return values, get_array_library(values)


def should_use_backend(values: Any, library: str) -> bool:
    """Return True if `values`, from `library`, is sparse, chunked or on a device.

    Such an array is wrapped in a `BackendTensor`, and is never converted to a NumPy array.
    """
    if library not in BACKEND_FACTORIES or not hasattr(values, "shape"):
        return False
    return library != "pyttb" or hasattr(values, "subs")
