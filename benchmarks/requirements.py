"""Optional requirements: the data sets under POLYAD_DATA, and third-party libraries."""

import os
import sys
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import numpy as np


class UnavailableError(Exception):
    """A data set or an optional library is not installed."""


@contextmanager
def skip_if_unavailable(name):
    """Catch UnavailableError, and report on stderr that `name` is skipped."""
    try:
        yield
    except UnavailableError as error:
        print(f"Skipped {name}: {error}", file=sys.stderr, flush=True)


def import_optional(module_name):
    try:
        return import_module(module_name)
    except ImportError as error:
        raise UnavailableError(f"cannot import {module_name} ({error}).") from error


def get_data_path(relative_path):
    if "POLYAD_DATA" not in os.environ:
        raise UnavailableError(f"POLYAD_DATA is not set, and {relative_path} is required.")
    path = Path(os.environ["POLYAD_DATA"], relative_path)
    if not path.exists():
        raise UnavailableError(f"{path} does not exist.")
    return path


def load_dataset(name):
    """Return the arrays of data/`name`.npz. The tensor is under the key "X"."""
    return np.load(get_data_path(f"data/{name}.npz"))


def load_tensor(name):
    """Return the tensor of a data set as float64 or complex128."""
    X = load_dataset(name)["X"]
    return X.astype(np.result_type(X, float))
