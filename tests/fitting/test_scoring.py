"""Scores and residuals of new samples against a least-squares solve for each sample."""

import numpy as np
import pytest
from scipy.optimize import nnls

import polyad
from tests.support import reference
from tests.support.generators import (
    draw_normal,
    make_noisy_cp,
    make_unimodal_cp,
    mask_random_entries,
)
from tests.support.reference import unfold


def solve_each_sample(design, samples, solve):
    """Return (scores, squared_errors) from `solve` on the observed entries of each sample."""
    scores = []
    for sample in samples:
        observed = ~np.isnan(sample)
        scores.append(solve(design[observed], sample[observed])[0])
    scores = np.array(scores)
    return scores, np.nansum(abs(samples - scores @ design.T) ** 2, axis=1)


@pytest.mark.parametrize("missing_fraction", [0, 0.3])
@pytest.mark.parametrize("mode", range(3))
@pytest.mark.parametrize("kind", ["real", "complex", "nonnegative"])
def test_cp_transform_and_residuals_match_least_squares(kind, mode, missing_fraction):
    is_unconstrained = kind != "nonnegative"
    if is_unconstrained:
        complete, _ = make_noisy_cp((9, 10, 11), 3, 20, field=kind)
    else:
        complete, _ = make_unimodal_cp((9, 10, 11), 3, 20)
    X = mask_random_entries(complete, missing_fraction)
    fit = polyad.cp(X, 3, constraints=None if is_unconstrained else kind)
    np.testing.assert_allclose(fit.transform(X, mode), fit.scores(mode), atol=1e-4 * fit.norm)
    assert fit.residuals(X, mode).sum() == pytest.approx(fit.squared_error, rel=1e-5)
    new_samples = mask_random_entries(draw_normal(1, X.shape).take([0, 1], mode), missing_fraction)
    design = reference.build_design_matrix(fit.factors, mode)
    scores, residuals = solve_each_sample(
        design, unfold(new_samples, mode), np.linalg.lstsq if is_unconstrained else nnls
    )
    with pytest.warns(polyad.MisfitWarning):
        np.testing.assert_allclose(
            fit.transform(new_samples * 1e100, mode), scores * 1e100, atol=1e92
        )
    np.testing.assert_allclose(fit.residuals(new_samples * 1e100, mode), residuals * 1e200)


@pytest.mark.parametrize("missing_fraction", [0, 0.3])
@pytest.mark.parametrize("field", ["real", "complex"])
def test_tucker_transform_and_compress_match_least_squares(field, missing_fraction):
    X = mask_random_entries(make_noisy_cp((9, 10, 11), 3, 20, field=field)[0], missing_fraction)
    fit = polyad.tucker(X, (2, 3, 3), tol=1e-10)
    for mode in range(3):
        np.testing.assert_allclose(fit.transform(X, mode), fit.scores(mode), atol=1e-4 * fit.norm)
        assert fit.residuals(X, mode).sum() == pytest.approx(fit.squared_error, rel=1e-5)
    cores, _ = solve_each_sample(np.kron(*fit.factors[1:]), unfold(X, 0), np.linalg.lstsq)
    np.testing.assert_allclose(unfold(fit.compress(X), 0), cores, atol=1e-7)


def test_scoring_ignores_slices_unobserved_in_fit():
    X, _ = make_noisy_cp((9, 10, 11), 2, 30)
    incomplete = X.copy()
    incomplete[:, 3] = np.nan
    fit = polyad.cp(incomplete, 2)
    np.testing.assert_allclose(fit.residuals(X), fit.residuals(incomplete))
    assert np.isnan(fit.transform(X[:2] * np.nan)).all()


@pytest.mark.parametrize("constraint", ["unimodal", "orthogonal", polyad.Fixed(np.eye(9, 2) + 1)])
def test_transform_rejects_coupled_samples_and_wrong_shape(constraint):
    X, _ = make_unimodal_cp((9, 10, 11), 2, 30)
    fit = polyad.cp(X, 2, constraints={0: constraint})
    with pytest.raises(polyad.InputError, match="couples its samples"):
        fit.transform(X)
    with pytest.raises(polyad.InputError, match=r"\(9, any, 11\)"):
        fit.transform(X[1:], mode=1)


def test_misfit_warning_points_at_caller():
    X, _ = make_noisy_cp((9, 10, 11), 2, 30)
    for fit in (polyad.cp(X, 2), polyad.tucker(X, (2, 2, 2))):
        with pytest.warns(polyad.MisfitWarning) as caught:
            fit.transform(draw_normal(1, X.shape))
        assert caught[0].filename == __file__
