"""Lower bounds for missing or weighted entries, computed from fully observed blocks."""

import numpy as np
import pytest
from scipy.sparse import coo_array

import polyad
from polyad.bounds.blocks import find_complete_subtensors, iter_complete_submatrices
from polyad.bounds.lower import compute_cp_lower_bounds_by_rank
from polyad.problems.input_validation import validate_data
from tests.support.generators import draw_normal, make_noisy_cp, mask_random_entries
from tests.support.reference import unfold

pytestmark = pytest.mark.filterwarnings(
    "ignore::polyad.DegeneracyWarning", "ignore::polyad.ConvergenceWarning"
)
COMPLETE_DATA, _ = make_noisy_cp((14, 15, 16), 3, 20)


@pytest.mark.parametrize("seed", range(20))
def test_blocks_are_fully_observed_and_disjoint(seed, monkeypatch):
    monkeypatch.setattr("polyad.bounds.blocks.MAX_SUBMATRIX_SIZE", 100)
    rng = np.random.default_rng(seed)
    observed = rng.random(rng.integers(5, 9, 3 + seed % 2)) > rng.choice([0.01, 0.05])
    for blocks in (
        iter_complete_submatrices(observed, [1], 2),
        iter_complete_submatrices(observed, [0, 2], 2),
        find_complete_subtensors(observed, 1),
    ):
        use_counts = np.zeros(observed.shape, int)
        for index in blocks:
            np.add.at(use_counts, index, 1)
        assert use_counts.any()
        assert (use_counts <= observed).all()


@pytest.mark.parametrize("field", ["real", "complex"])
def test_bounds_equal_submatrix_tail_when_fibres_are_missing(field):
    X = draw_normal(0, (20, 6, 5), field)
    observed = np.random.default_rng(0).random((1, 6, 5)) > 0.2
    eigenvalues = np.linalg.svd(unfold(X, 0)[:, observed.ravel()], compute_uv=False) ** 2
    bounds_by_rank = polyad.cp_bounds_by_rank(X, 8, mask=observed)
    for rank in (4, 8):
        for bounds in (
            bounds_by_rank[rank],
            polyad.cp_bounds(X, rank, mask=observed),
            polyad.tucker_bounds(X, (rank, None, None), mask=observed),
        ):
            assert bounds.lower == pytest.approx(eigenvalues[rank:].sum())
            assert bounds.upper is None
            assert "at least" in repr(bounds)
    assert (bounds_by_rank[4].b0, bounds_by_rank[4].b1, bounds_by_rank[4].b2) == (None, None, None)


@pytest.mark.parametrize("tighten", [False, True])
@pytest.mark.parametrize(
    ("missing_fraction", "min_bound_ratio"), [(0.002, 0.7), (0.03, 0.4), (0.2, 0.02)]
)
def test_lower_bound_is_valid_and_ignores_masked_values(missing_fraction, min_bound_ratio, tighten):
    X = mask_random_entries(COMPLETE_DATA, missing_fraction)
    masked_input = {"X": np.nan_to_num(X, nan=1e6), "mask": ~np.isnan(X)}
    for compute_bounds, decompose, rank_option in [
        (polyad.cp_bounds, polyad.cp, {"rank": 3}),
        (polyad.tucker_bounds, polyad.tucker, {"ranks": (3, 4, 3)}),
    ]:
        lower = compute_bounds(X, **rank_option, tighten=tighten).lower
        fit = decompose(X, **rank_option)
        assert min_bound_ratio * fit.squared_error < lower <= fit.squared_error
        assert compute_bounds(**masked_input, **rank_option, tighten=tighten).lower == lower
        assert (
            0.99 * lower < polyad.certify(fit, X, tighten=tighten).lower_bound <= fit.squared_error
        )


def test_lower_bound_stays_tight_with_one_missing_entry():
    X = COMPLETE_DATA.copy()
    X[1, 2, 3] = np.nan
    fit = polyad.cp(X, 3)
    certificate = polyad.certify(fit, X)
    assert 0 < certificate.gap < 0.1 < 1 - polyad.cp_bounds(X, 3).lower / fit.squared_error
    assert polyad.cp_bounds(X, 3, tighten=True).lower > 1.05 * polyad.cp_bounds(X, 3).lower


def test_lower_bound_with_separable_weights_equals_that_of_scaled_data():
    rng = np.random.default_rng(0)
    weights = rng.uniform(0.01, 5, (14, 1, 1)) * rng.uniform(0.5, 2, 16)
    expected = polyad.cp_bounds(COMPLETE_DATA * weights**0.5, 3).lower
    assert polyad.cp_bounds(COMPLETE_DATA, 3, entry_weights=weights).lower == pytest.approx(
        expected
    )
    fit = polyad.cp(COMPLETE_DATA, 3, entry_weights=weights)
    assert polyad.certify(fit, COMPLETE_DATA, entry_weights=weights).is_optimal


def test_lower_bound_scales_with_minimum_entry_weight():
    weights = np.random.default_rng(0).uniform(2, 3, COMPLETE_DATA.shape)
    lower = polyad.cp_bounds(COMPLETE_DATA, 3, entry_weights=weights).lower
    fit = polyad.cp(COMPLETE_DATA, 3, entry_weights=weights)
    assert 2 * polyad.cp_bounds(COMPLETE_DATA, 3).lower < lower < fit.squared_error
    weights[0, 0, 0] = 1e-320
    assert (
        0.9 * lower
        < polyad.cp_bounds(COMPLETE_DATA, 3, entry_weights=weights).lower
        < fit.squared_error
    )


def test_lower_bound_of_stored_entries_matches_dense_unless_very_sparse():
    X = mask_random_entries(COMPLETE_DATA, 0.02)
    sparse_data = coo_array(np.nan_to_num(X))
    assert polyad.cp_bounds(sparse_data, 3, mask="stored").lower == pytest.approx(
        polyad.cp_bounds(X, 3).lower
    )
    diagonal = coo_array((np.ones(5000), [np.arange(5000)] * 3))
    assert polyad.cp_bounds(diagonal, 3, mask="stored", tighten=True).lower == 0


def test_repr_reports_no_useful_bound_when_most_entries_are_missing():
    X = mask_random_entries(COMPLETE_DATA, 0.9)
    certificate = polyad.certify(polyad.cp(X, 3), X)
    assert certificate.is_optimal is None
    for result in (certificate, polyad.cp_bounds(X, 3)):
        assert "no useful lower bound" in " ".join(repr(result).split())


def test_lower_bounds_by_rank_accept_complete_data():
    expected = {
        rank: bounds.lower for rank, bounds in polyad.cp_bounds_by_rank(COMPLETE_DATA, 4).items()
    }
    assert compute_cp_lower_bounds_by_rank(
        validate_data(COMPLETE_DATA).problem, 4
    ) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "rank", "best_known_error", "min_bound_ratio"),
    [("sugar", 4, 0.000976, 0.565), ("portsurvey", 6, 0.00024963, 0.45)],
)
def test_lower_bound_reaches_known_ratio_on_real_spectra(
    load_dataset, name, rank, best_known_error, min_bound_ratio
):
    assert (
        min_bound_ratio * best_known_error
        < polyad.cp_bounds(load_dataset(name), rank).relative[0] ** 2
        < best_known_error
    )
