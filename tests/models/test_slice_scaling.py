"""Scaling the slices of a model scales the slices of its tensor."""

import numpy as np
import pytest

from polyad import CPModel, TuckerModel

RNG = np.random.default_rng(0)
FACTORS = [RNG.normal(size=(size, 2)) for size in (3, 4, 5)]
MODELS = {
    "cp": CPModel([2.0, 1.0], FACTORS),
    "tucker": TuckerModel(RNG.normal(size=(2, 2, 2)), FACTORS),
    "tucker-untruncated": TuckerModel(RNG.normal(size=(2, 4, 2)), [FACTORS[0], None, FACTORS[2]]),
}


@pytest.mark.parametrize("name", MODELS)
def test_scale_slices_multiplies_each_slice_by_its_scale(name):
    model, scales = MODELS[name], np.array([0.5, 1.0, 3.0, 10.0])
    expected = model.to_tensor() * scales[:, None]
    np.testing.assert_allclose(model.scale_slices(1, scales).to_tensor(), expected)


@pytest.mark.parametrize(
    ("name", "expected"), [("cp", 24), ("tucker", 32), ("tucker-untruncated", 32)]
)
def test_n_parameters_counts_core_and_factor_entries(name, expected):
    assert MODELS[name].n_parameters == expected
