"""Groups of dependent samples: the argument `groups`, and the detection of replicates."""

import numpy as np
import pandas as pd
import pytest
import scipy
import xarray as xr

import polyad
from polyad.models.layout import Layout
from polyad.validation import group_detection
from polyad.validation.groups import validate_groups

NAMES = list("abcdef")
SUBJECTS = ["x", "y", "x", "z", "y", "z"]
LABELED_DATA = xr.DataArray(
    np.ones((6, 2)), {"sample": NAMES, "subject": ("sample", SUBJECTS)}, ("sample", "channel")
)
LAYOUT = Layout.from_data(LABELED_DATA, LABELED_DATA.shape)


def make_replicates(seed, group_count=8, replicate_count=3, rank=2):
    """Return shuffled replicates that share most of their noise, their groups and the model."""
    rng = np.random.default_rng(seed)
    truth = polyad.random_model((group_count, 12, 9), rank, rng=rng)
    groups = rng.permutation(np.repeat(np.arange(group_count), replicate_count))
    X = polyad.add_noise(truth.to_tensor(), 20, rng=rng)[groups]
    return polyad.add_noise(X, 32, rng=rng), pd.factorize(groups)[0], truth


@pytest.mark.parametrize(
    "groups",
    [
        SUBJECTS,
        "subject",
        pd.Categorical(SUBJECTS),
        pd.Series(SUBJECTS),
        pd.Series([*SUBJECTS, "w"], [*NAMES, "g"]).iloc[[6, 1, 0, 5, 2, 3, 4]],
        dict(sorted(zip(NAMES, SUBJECTS, strict=True), key=lambda item: item[1])),
        LABELED_DATA.subject.sortby("subject"),
    ],
)
def test_validate_groups_aligns_by_label(groups):
    assert validate_groups(groups, LAYOUT, 0).indices.tolist() == [0, 1, 0, 2, 1, 2]


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        (SUBJECTS[:5], "6 samples.*has 5"),
        (3, "one-dimensional"),
        ("site", "'site'.*'subject'"),
        ([1, 1, np.nan, 2, 2, 3], "missing value for c"),
        (pd.Series(SUBJECTS, list("abcdeg")), "lacks f"),
        (pd.Series([*SUBJECTS, "w"], [*NAMES, "a"]), "repeats a"),
    ],
)
def test_validate_groups_rejects_invalid_input(groups, message):
    with pytest.raises(polyad.InputError, match=message):
        validate_groups(groups, LAYOUT, 0)


@pytest.mark.parametrize("is_given", [True, False])
def test_split_half_keeps_groups_together(is_given):
    X, groups, _ = make_replicates(0)
    X[-1] = np.nan
    result = polyad.split_half(X, 2, n_splits=1, groups=groups if is_given else None)
    assert result.groups.tolist() == [*groups[:-1], -1]
    first_groups, second_groups = (set(groups[half]) for half in result.halves)
    assert len(first_groups) == len(second_groups) == 4
    assert first_groups.isdisjoint(second_groups)


def test_replicate_rejects_component_of_one_group():
    weights, factors = polyad.random_model((8, 9, 7), 2, rng=0)
    factors[0][1:, 1] = 0
    X = polyad.add_noise(polyad.CPModel(weights, factors).to_tensor(), 30, rng=1)
    X = np.repeat(X, 2, axis=0)
    fit = polyad.cp(X, 2)
    assert polyad.replicate(fit, X, groups=range(16)).congruences.min() > 0.99
    assert polyad.replicate(fit, X).half_congruences.min() < 0.9


def test_bootstrap_of_replicates_has_nominal_coverage():
    coverages = []
    for seed in range(6):
        X, groups, truth = make_replicates(seed)
        fit = polyad.cp(X, 2)
        intervals = polyad.bootstrap(fit, X, n_resamples=25)
        assert intervals.groups.tolist() == groups.tolist()
        loadings = polyad.performance_index(fit, truth, skip_mode=0).aligned.factors[1]
        coverages.append((intervals.lower[1] <= loadings) & (loadings <= intervals.upper[1]))
    assert np.mean(coverages) > 0.9


def test_too_few_groups_are_rejected():
    X, _, _ = make_replicates(0, group_count=3, replicate_count=4)
    fit = polyad.cp(X, 2)
    for function in (polyad.bootstrap, polyad.replicate):
        with pytest.raises(polyad.InputError, match=r"12 samples in 3 groups \(detected"):
            function(fit, X)


def test_parafac2_bootstrap_detects_replicates():
    X, groups, _ = make_replicates(0, rank=1)
    intervals = polyad.bootstrap(polyad.parafac2(X, 1, n_init=1), X, n_resamples=2)
    assert intervals.groups.tolist() == groups.tolist()


@pytest.mark.parametrize("smoothing", [0, 10, 40])
def test_independent_residuals_are_not_grouped(smoothing):
    rng = np.random.default_rng(0)
    noise = scipy.ndimage.gaussian_filter(rng.standard_normal((50, 30, 200)), (0, 0, smoothing))
    noise *= rng.lognormal(0, 0.7, (50, 30, 1))
    assert sum(group_detection.cluster_near_copies(rows).has_replicates for rows in noise) <= 1


def test_copies_are_detected_across_blocks(monkeypatch):
    monkeypatch.setattr(group_detection, "MAX_BLOCK_SIZE", 64)
    sketches = np.tile(np.random.default_rng(0).standard_normal((128, 100)), (2, 1))
    assert group_detection.cluster_near_copies(sketches).indices.tolist() == [*range(128)] * 2
