"""Fixtures for the real data sets, which are read from $POLYAD_DATA/data."""

import os
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture(scope="session")
def data_directory():
    """The directory of the real data sets. The test is skipped if POLYAD_DATA is not set."""
    if "POLYAD_DATA" not in os.environ:
        pytest.skip("set POLYAD_DATA to the directory that contains data/ to test on real data")
    return Path(os.environ["POLYAD_DATA"], "data")


@pytest.fixture(scope="session")
def load_dataset(data_directory):
    """A function that returns the array "X" of the file `name`.npz in `data_directory`."""

    def load_array(name):
        return np.load(data_directory / f"{name}.npz")["X"]

    return load_array
