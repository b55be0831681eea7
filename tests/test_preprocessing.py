"""Centring and scaling, and their inversion on data and on fits."""

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import polyad
from polyad import InputError, LabelledTensor
from tests.support.generators import draw_normal, make_noisy_cp, mask_random_entries

VALUES = polyad.random_model((5, 6, 4), 2, rng=0).to_tensor() * np.c_[[1, 10, 0.1, 5, 300]][:, None]
COORDS = {"sample": np.array(list("abcde")), "nm": np.arange(350.0, 299, -10)}
LABELED_TENSOR = LabelledTensor(VALUES, ("sample", "nm", "time"), COORDS, reading={"variable": "X"})
X, TRUE_MODEL = make_noisy_cp((30, 12, 10), 3, 25)


def test_preprocessing_metadata_round_trips_through_netcdf(tmp_path):
    Z, steps = polyad.preprocess(LABELED_TENSOR, scale_within="sample")
    Z.to_xarray().to_netcdf(tmp_path / "z.nc", engine="h5netcdf")
    loaded = LabelledTensor.of(xr.load_dataarray(tmp_path / "z.nc", engine="h5netcdf")[::-2])
    assert loaded.reading == {"variable": "X", "scaled within": "mode 'sample'"}
    restored = steps.invert(loaded)
    assert_allclose(np.asarray(restored), VALUES[::-2])
    assert restored.reading == LABELED_TENSOR.reading
    assert restored.scales == {}


@pytest.mark.parametrize("new_samples", [slice(2, None), slice(3, None)])
def test_apply_scales_new_samples_by_their_rms(new_samples):
    _, steps = polyad.preprocess(VALUES[:3], scale_within=0)
    assert_allclose(np.mean(steps.apply(VALUES[new_samples]) ** 2, axis=(1, 2)), 1)
    assert_allclose(steps.apply(2 * VALUES[:3], mode=2), 2 * steps.apply(VALUES[:3]))
    with pytest.raises(InputError, match="carry no scales"):
        steps.invert(VALUES[:2])


def test_invert_rejects_ambiguous_unlabeled_samples():
    Z, steps = polyad.preprocess(VALUES[:2], scale_within=0)
    assert_allclose(steps.invert(steps.apply(VALUES[:2])), VALUES[:2])
    other_batch = steps.apply(3 * VALUES[2:4])
    for ambiguous in (other_batch, Z):
        with pytest.raises(InputError, match="no labels that identify their batch"):
            steps.invert(ambiguous)


@pytest.mark.parametrize("mode", [0, 1])
@pytest.mark.parametrize("decompose", [polyad.cp, polyad.tucker])
def test_unscale_restores_data_units_of_fit(decompose, mode):
    noisy = VALUES * (1 + 0.01 * np.random.default_rng(0).standard_normal(VALUES.shape))
    Z, steps = polyad.preprocess(noisy, scale_within=mode)
    scaled = decompose(Z, 2)
    fit = steps.unscale(scaled)
    assert_allclose(fit.to_tensor(), scaled.to_tensor() * steps.scales)
    assert_allclose(np.linalg.norm(fit.factors[mode], axis=0), 1)
    assert_allclose(fit.squared_error, np.sum(((noisy - fit.to_tensor()) / steps.scales) ** 2))
    with pytest.raises(InputError, match="undone already"):
        steps.unscale(fit)


@pytest.mark.parametrize("field", ["real", "complex"])
def test_preprocess_centers_scales_and_inverts(field):
    data = mask_random_entries(draw_normal(0, (20, 6, 5), field) * np.arange(1, 6) + 7, 0.2)
    Z, steps = polyad.preprocess(data, center_across=0, scale_within=2)
    np.testing.assert_allclose(np.nanmean(Z, axis=0), 0, atol=1e-14)
    np.testing.assert_allclose(np.nanmean(abs(Z) ** 2, axis=(0, 1)), 1)
    np.testing.assert_allclose(steps.invert(Z), data)
    np.testing.assert_array_equal(steps.apply(data[:3]), Z[:3])
    with pytest.raises(polyad.InputError, match="any, 6, 5"):
        steps.apply(data[:, :1])


def test_preprocess_removes_offsets_and_preserves_rank():
    offset = TRUE_MODEL.to_tensor() + draw_normal(0, (1, 12, 10))
    offset[..., 4] = 0.1
    Z, _ = polyad.preprocess(offset, center_across=0, scale_within=2)
    assert polyad.cp(Z, 3).relative_error < 1e-12
    with pytest.raises(polyad.InputError, match="different modes"):
        polyad.preprocess(X, center_across=0, scale_within=0)
