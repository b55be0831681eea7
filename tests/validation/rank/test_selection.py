"""Rank selection for CP under white noise, or for a target error."""

import numpy as np
import pytest

import polyad
from tests.support.generators import draw_normal, make_noisy_cp, mask_random_entries


def test_select_rank_recovers_rank_of_random_problems():
    n_correct = 0
    for seed in range(100):
        rng = np.random.default_rng(seed)
        rank = int(rng.integers(2, 11))
        shape = rng.integers(15, 51, 3)
        weights = 10 ** rng.uniform(0, 1, rank)
        X, _ = make_noisy_cp(
            shape, rank, rng.uniform(10, 30), seed, weights, congruence=rng.uniform(0, 0.7)
        )
        n_correct += polyad.select_rank(X).rank == rank
    assert n_correct >= 95


@pytest.mark.parametrize("snr", [None, 20])
@pytest.mark.parametrize(
    ("shape", "field"), [((40, 50), "real"), ((9, 10, 11), "complex"), ((8, 7, 8, 7), "real")]
)
def test_select_rank_reports_strong_evidence_for_well_separated_rank(shape, field, snr):
    X, _ = make_noisy_cp(shape, 3, snr, field=field)
    choice = polyad.select_rank(X * 1e200)
    assert (choice.rank, choice.is_weak) == (3, False)
    assert choice.fit.relative_error == pytest.approx(
        polyad.cp(X, 3).relative_error, rel=1e-5, abs=1e-12
    )
    for row in choice.evidence:
        assert row.lower <= row.relative_error


def test_select_rank_reports_weak_evidence_for_noise_or_capped_rank():
    assert "noise" in polyad.select_rank(draw_normal(0, (20, 20, 20))).doubts[0]
    capped = polyad.select_rank(make_noisy_cp((20, 20, 20), 6, 30, congruence=0)[0], max_rank=3)
    assert "evidence is weak" in repr(capped)
    assert "max_rank" in capped.doubts[0]


@pytest.mark.parametrize("target", [0.9, 0.5, 0.3, 0.1])
def test_select_rank_returns_minimal_rank_for_target_error(target):
    X, _ = make_noisy_cp((12, 13, 14), 6, 30, congruence=0.1)
    min_rank = next(rank for rank in range(1, 7) if polyad.cp(X, rank).relative_error <= target)
    choice = polyad.select_rank(X, max_relative_error=target)
    assert choice.rank == min_rank
    assert choice.fit.relative_error <= target


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_relative_error": 0.01, "max_rank": 3}, "No CP model of rank 3"),
        ({"max_relative_error": 0.01, "max_rank": 8}, "No fit of rank 8"),
        ({"max_relative_error": 0}, "must be above"),
        ({"max_relative_error": 2}, "max_relative_error"),
        ({"max_rank": 0}, "max_rank"),
    ],
)
def test_select_rank_rejects_unreachable_or_invalid_target(options, message):
    with pytest.raises(polyad.InputError, match=message):
        polyad.select_rank(draw_normal(0, (8, 8, 8)), **options)


def test_select_rank_finds_three_components_in_amino(load_dataset):
    choice = polyad.select_rank(load_dataset("amino"))
    assert (choice.rank, choice.is_weak) == (3, False)
    assert polyad.core_consistency(choice.fit, load_dataset("amino")) == pytest.approx(
        99.9, abs=0.06
    )
    assert polyad.select_rank(load_dataset("amino").T).rank == 3


@pytest.mark.parametrize("seed", range(5))
def test_select_rank_is_correct_or_weak_on_tiny_tensor(seed):
    choice = polyad.select_rank(make_noisy_cp((3, 3, 3), 2, 30, seed)[0])
    assert choice.rank == 2 or choice.is_weak


def test_select_rank_recovers_rank_of_exact_nearly_collinear_data():
    factors = [
        np.arange(first, first + 2.0 * size).reshape(2, -1).T
        for first, size in [(1, 4), (2, 5), (3, 3)]
    ]
    assert polyad.select_rank(polyad.CPModel([3, 2], factors).to_tensor()).rank == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"criterion": "aic"}, "criterion"),
        ({"mode": 3}, "mode"),
        ({"constraints": {0: polyad.Fixed(np.ones((8, 1)))}}, "Fixed"),
        ({"criterion": "held-out", "max_relative_error": 0.5}, "not both"),
    ],
)
def test_select_rank_rejects_invalid_options(options, message):
    with pytest.raises(polyad.InputError, match=message):
        polyad.select_rank(make_noisy_cp((8, 8, 8), 2, 20)[0], **options)


@pytest.mark.parametrize("missing_fraction", [0, 0.5])
def test_select_rank_recovers_rank_with_held_out_criterion(missing_fraction):
    X, _ = make_noisy_cp((20, 18, 16), 3, 5, weights=[3, 2, 2])
    choice = polyad.select_rank(mask_random_entries(X, missing_fraction), criterion="held-out")
    assert choice.rank == 3
    assert choice.evidence[4].held_out_error > choice.evidence[4].relative_error


@pytest.mark.parametrize(("shape", "rank"), [((24, 20, 18), 14), ((14, 14, 13), 16)])
def test_select_rank_finds_uncentred_rank_above_initial_limit(shape, rank):
    rng = np.random.default_rng(5)
    model = polyad.CPModel(None, [rng.random((size, rank)) for size in shape])
    X = polyad.add_noise(model.to_tensor(), snr=50, rng=rng)
    choice = polyad.select_rank(X)
    assert (choice.rank, choice.is_weak) == (rank, False)
    assert polyad.select_rank(X, max_rank=5).is_weak


def test_select_rank_reports_max_rank_after_drop_of_gains():
    X, _ = make_noisy_cp((20, 20, 20), 7, 70, weights=[100, 100, 1, 1, 1, 1, 1], congruence=0)
    assert "no rank above 4" in polyad.select_rank(X, max_rank=4).doubts[0]


def test_select_rank_distinguishes_collinear_components_from_copies():
    choice = polyad.select_rank(make_noisy_cp((20, 25, 30), 3, 60, congruence=0.985)[0])
    assert (choice.rank, choice.is_weak, choice.evidence[2].has_copy) == (3, False, False)


def test_select_rank_names_fill_value_unless_it_is_excluded():
    X, _ = make_noisy_cp((12, 11, 10), 2, 30)
    X /= abs(X).max()
    X[1, 2, 3] = X[4, 5, 6] = -9999
    assert "the value -9999, in 2 of the entries" in polyad.select_rank(X, max_rank=4).doubts[0]
    X[X == -9999] = 1e20
    with pytest.raises(polyad.InputError, match=r"fill value: the value 1e\+20"):
        polyad.select_rank(X)
    for options in ({"mask": X < 2}, {"entry_weights": 1.0 * (X < 2)}):
        assert polyad.select_rank(X, **options).candidates == (2,)
