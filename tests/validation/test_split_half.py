"""Split-half validation and replication of components."""

import numpy as np
import pytest

import polyad
from tests.support.generators import make_noisy_cp, make_unimodal_cp, mask_random_entries
from tests.support.spectra import make_heteroscedastic_spectra

X, TRUTH = make_noisy_cp((30, 12, 10), 3, 25)


def test_replicate_keeps_fit_options_and_returns_loadings():
    X = mask_random_entries(make_heteroscedastic_spectra(5, 0), 0.2)
    fit = polyad.cp(X, 3, constraints="nonnegative")
    replication = polyad.replicate(fit, X)
    assert replication.replicated.all()
    assert replication.loadings[1].shape == (8, 40, 3)
    assert replication.loadings[1].min() >= 0
    assert 0 < abs(replication.loadings[2] - fit.factors[2]).max() < 0.03
    assert polyad.replicate(polyad.cp(X, 4), X).replicated.sum() == 3


@pytest.mark.parametrize("mode", [0, 2])
@pytest.mark.parametrize("field", ["real", "complex"])
def test_split_half_validates_only_true_rank(field, mode):
    data = mask_random_entries(make_noisy_cp((24, 12, 24), 3, 25, field=field)[0], 0.1)
    result = polyad.split_half(data, 3, mode=mode)
    assert result.is_validated
    assert sorted(np.concatenate(result.halves)) == list(range(24))
    first_factors, second_factors = (fit.factors for fit in result.fits)
    cosines = [
        abs(np.vecdot(first_factors[n], second_factors[n][:, result.index.permutation], axis=0))
        for n in range(3)
        if n != mode
    ]
    assert result.index.value == pytest.approx(np.sum(2 - 2 * np.array(cosines)))
    assert result.match_score == pytest.approx(np.prod(cosines, axis=0).mean())
    assert not polyad.split_half(data, 4, mode=mode, n_splits=1, n_init=1).is_validated


def test_split_half_does_not_validate_zero_or_fully_fixed_model():
    assert not polyad.split_half(-abs(X), 2, constraints="nonnegative").is_validated
    with pytest.raises(polyad.InputError, match="nothing to disagree on"):
        polyad.split_half(X, 3, constraints={n: polyad.Fixed(TRUTH.factors[n]) for n in (1, 2)})


def test_split_half_splits_fixed_sample_factor():
    data, truth = make_unimodal_cp((20, 12, 10), 2, 30)
    constraints = {0: polyad.Fixed(truth.factors[0]), 1: "nonnegative"}
    assert polyad.split_half(data, 2, constraints=constraints).is_validated
