"""Rank selection for PARAFAC2."""

import numpy as np
import pytest

import polyad
from tests.support.parafac2 import compute_slices_error, make_parafac2_slices, make_shifted_peaks


@pytest.mark.parametrize(("rank", "missing"), [(1, 0), (3, 0), (2, 0.1)])
def test_select_parafac2_rank_recovers_true_rank(rank, missing):
    slices = make_parafac2_slices(rank=rank, noise=0.005, missing=missing)[0]
    choice = polyad.select_parafac2_rank(slices, constraints="nonnegative")
    assert (choice.rank, choice.is_weak) == (rank, False)
    assert choice.fit.relative_error == pytest.approx(
        compute_slices_error(slices, choice.fit.to_slices())
    )
    assert {(row.lower, row.core_consistency) for row in choice.evidence} == {(None, None)}


def test_select_parafac2_rank_uses_replication_under_correlated_noise():
    slices = make_parafac2_slices(n_slices=16, noise=0.003)[0]
    rng = np.random.default_rng(1)
    slices = [x + 0.01 * np.outer(*map(rng.standard_normal, x.shape)) for x in slices]
    choice = polyad.select_parafac2_rank(slices, constraints="nonnegative", max_rank=4)
    assert choice.rank == 2
    assert choice.evidence[1].replication > 0.98 > choice.evidence[2].replication


def test_select_parafac2_rank_reports_short_slice_that_limits_rank():
    first, *others = make_shifted_peaks(np.random.default_rng(0))
    choice = polyad.select_parafac2_rank([*others, first[18:19]])
    assert "slice 11 has too few rows" in choice.doubts[0]
