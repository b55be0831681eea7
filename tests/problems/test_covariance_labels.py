"""Alignment of a labelled `noise_covariance` with the coordinates of the data."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import polyad

WAVELENGTHS = 300.1 + 2 * np.arange(7)
COVARIANCE = np.diag(np.arange(1.0, 8)) + 0.5 ** abs(np.arange(7)[:, None] - np.arange(7))
ROWS, COLUMNS = [3, 0, 6, 1, 5, 2, 4], [6, 5, 4, 3, 2, 1, 0]


def get_fitted_covariance(covariance, coordinates):
    values = polyad.random_model((5, len(coordinates), 4), 1, rng=0).to_tensor()
    X = xr.DataArray(values, {"nm": coordinates}, ["sample", "nm", "time"])
    return polyad.cp(X, 1, noise_covariance={"nm": covariance}).noise_covariance[1]


@pytest.mark.parametrize("labels", [WAVELENGTHS, list("abcdefg"), pd.date_range("2020", periods=7)])
@pytest.mark.parametrize("container", [pd.DataFrame, xr.DataArray])
@pytest.mark.parametrize("size", [7, 5])
def test_covariance_is_aligned_by_label(labels, container, size):
    covariance = container(pd.DataFrame(COVARIANCE, labels, labels).iloc[ROWS, COLUMNS])
    actual = get_fitted_covariance(covariance, labels[:size])
    np.testing.assert_array_equal(actual, COVARIANCE[:size, :size])


def test_covariance_labels_may_be_text_or_rounded_or_on_one_axis():
    matrix = COVARIANCE[np.ix_(ROWS, ROWS)]
    labels = WAVELENGTHS[ROWS]
    for covariance in [
        pd.DataFrame(matrix, labels.astype("f4"), labels.astype(str)),
        xr.DataArray(matrix, {"nm": labels}, ["nm", "other"]),
        pd.DataFrame(COVARIANCE),
    ]:
        np.testing.assert_array_equal(get_fitted_covariance(covariance, WAVELENGTHS), COVARIANCE)


@pytest.mark.parametrize("labels", [WAVELENGTHS + 0.5, WAVELENGTHS[[0, 0, 1, 2, 3, 4, 5]]])
def test_covariance_with_other_labels_is_rejected(labels):
    with pytest.raises(polyad.InputError, match="one column for each coordinate"):
        get_fitted_covariance(pd.DataFrame(COVARIANCE, labels, labels), WAVELENGTHS)


def test_default_index_that_could_be_coordinates_is_rejected():
    with pytest.raises(polyad.InputError, match="may be positions or the coordinates"):
        get_fitted_covariance(pd.DataFrame(COVARIANCE), ROWS)
