"""Rank selection for CP under heteroscedastic or correlated noise, and on real data."""

import numpy as np
import pytest
import scipy

import polyad
from tests.support.generators import make_noisy_cp
from tests.support.spectra import make_heteroscedastic_spectra, make_spectra


@pytest.mark.parametrize("constraints", [None, "nonnegative"])
@pytest.mark.parametrize("mode", [0, 1])
def test_select_rank_is_not_inflated_by_heteroscedastic_noise(mode, constraints):
    choice = polyad.select_rank(make_heteroscedastic_spectra(mode, mode), constraints=constraints)
    assert (choice.rank, choice.is_weak, choice.candidates) == (3, False, (3,))
    assert choice.evidence[3].gain > 1  # The white-noise test alone would select rank 4.
    assert choice.evidence[2].replication > 0.99 > choice.evidence[3].replication
    assert bool(choice.fit.constraints) == bool(constraints)


def test_select_rank_is_not_inflated_by_autocorrelated_noise():
    X, rng = make_spectra(2)
    noise = scipy.signal.lfilter([1], [1, -0.85], rng.standard_normal(X.shape), 1)
    assert polyad.select_rank(X + 0.05 * noise).rank == 3


@pytest.mark.parametrize("constraints", [None, "nonnegative"])
def test_select_rank_is_not_inflated_by_shifting_peaks(constraints):
    X, rng = make_spectra(3, drift=0.006)
    choice = polyad.select_rank(X + 0.01 * rng.standard_normal(X.shape), constraints=constraints)
    assert choice.rank == 3
    assert any(row.has_copy for row in choice.evidence[3:])


def test_select_rank_is_not_inflated_by_single_outlier():
    X, _ = make_noisy_cp((20, 15, 10), 2, 30)
    X[3, 4, 5] += 5 * X.std()
    assert polyad.select_rank(X).rank == 2


def test_select_rank_uses_sample_mode_and_entry_weights():
    X = make_heteroscedastic_spectra(0, 0).transpose(1, 2, 0)
    assert polyad.select_rank(X, mode=2).evidence[2].replication > 0.99
    X, _ = make_noisy_cp((20, 15, 10), 2, 30)
    X[:, :, 0] += X.std() * np.outer(*(np.cos(np.arange(size)) for size in X.shape[:2]))
    weighted = polyad.select_rank(X, entry_weights=np.append(1e-6, np.ones(9)))
    assert (polyad.select_rank(X).rank, weighted.rank, weighted.fit.is_weighted) == (3, 2, True)


@pytest.mark.parametrize("seed", range(3))
def test_evidence_errors_decrease_with_rank_and_lie_within_bounds(seed):
    evidence = polyad.select_rank(make_heteroscedastic_spectra(seed, 1)[:12, ::4, ::3]).evidence
    assert (np.diff([row.relative_error for row in evidence]) <= 0).all()
    assert all(row.lower <= row.relative_error <= row.upper for row in evidence)


def test_select_rank_and_replicate_report_too_few_samples():
    choice = polyad.select_rank(make_heteroscedastic_spectra(4, 1)[:5])
    assert choice.rank == 3
    assert "5 samples are too few to halve" in choice.reason
    with pytest.raises(polyad.InputError, match="too few to halve"):
        polyad.replicate(choice.fit, make_heteroscedastic_spectra(4, 1)[:5])


@pytest.mark.parametrize(
    ("name", "ranks", "is_clear"),
    [("amino", {3}, True), ("dorrit", {4}, True), ("sugar", {4}, None), ("portsurvey", {6}, True)],
)
def test_select_rank_matches_published_rank_of_real_spectra(load_dataset, name, ranks, is_clear):
    choice = polyad.select_rank(load_dataset(name), constraints="nonnegative")
    assert choice.rank in ranks
    assert is_clear in (None, not choice.is_weak)


@pytest.mark.parametrize(("name", "published_rank"), [("girls", 3), ("tv", 3), ("shao2019", 2)])
def test_select_rank_is_nondegenerate_and_near_published_rank_on_noisy_tables(
    load_dataset, name, published_rank
):
    choice = polyad.select_rank(load_dataset(name))
    assert abs(choice.rank - published_rank) <= 1
    assert choice.is_weak
    assert not choice.fit.degenerate_components


def test_select_rank_is_weak_and_above_mean_without_true_rank():
    rng = np.random.default_rng(3)
    factors = [rng.standard_normal((size, 60)) for size in (40, 20, 20)]
    X = 10 + polyad.CPModel(np.arange(1, 61) ** -0.5, factors).to_tensor()
    choice = polyad.select_rank(X, max_rank=13)
    assert choice.rank > 1
    assert "structure remains" in choice.caveat()


def test_select_rank_lists_component_of_one_sample_as_candidate():
    rng = np.random.default_rng(0)
    factors = [rng.uniform(0.2, 1, (24, 3)), rng.random((25, 3)) ** 3, rng.random((20, 3)) ** 3]
    factors[0][:, 2] = 0.12 * (np.arange(24) == 5)
    signal = polyad.CPModel(None, factors).to_tensor()
    choice = polyad.select_rank(signal * (1 + 0.05 * rng.standard_normal(signal.shape)))
    assert 3 in choice.candidates
