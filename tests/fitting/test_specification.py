"""A fit stores its `ModelSpecification`, and every refit starts from it."""

import pickle
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest

import polyad
from polyad.fitting.cp.constraints import CONSTRAINTS
from polyad.fitting.cp_fit.resolved_specification import ResolvedSpecification
from polyad.problems.input_validation import validate_data_for_model
from polyad.solvers.constraints.base import TRACE, ColumnConstraint
from polyad.summary import Summary

RNG = np.random.default_rng(0)
FACTORS = [RNG.random((size, 2)) for size in (12, 6, 5)]
X = polyad.CPModel([9, 7], FACTORS).to_tensor() + 0.01 * RNG.standard_normal((12, 6, 5))
PARTLY_FIXED = polyad.Fixed(FACTORS[1] * [3, np.nan])


class Positive(ColumnConstraint):
    name = "positive"
    is_slice_separable = True

    def best(self, targets, weights):
        return (targets / (weights + 1e-290)).clip(TRACE)


def compute_validation(fit):
    return [
        polyad.replicate(fit, X, n_splits=1).half_congruences,
        polyad.bootstrap(fit, X, n_resamples=3).standard_errors[2],
        polyad.certify(fit, X).angular_errors,
        fit.transform(X),
    ]


def test_cp_stores_its_arguments_in_user_units():
    constraints = {-2: (PARTLY_FIXED, "nonnegative")}
    fit = polyad.cp(1e6 * X, 2, constraints=constraints, ridge=1e-3, entry_weights=4)
    regularizers = {1: (PARTLY_FIXED, CONSTRAINTS["nonnegative"])}
    assert fit.specification == polyad.ModelSpecification((2, 2, 2), regularizers, ridge=1e-3)
    assert fit.specification.regularizers[1][0] is PARTLY_FIXED
    assert fit.constraints == {1: "partly fixed, otherwise nonnegative"}
    assert (fit.free_columns, fit.ridge, fit.loss) == ({1: (1,)}, 1e-3, "squares")
    assert pickle.loads(pickle.dumps(fit)).specification == fit.specification


def test_tucker_and_parafac2_store_their_specifications():
    expected = polyad.ModelSpecification((2, None, 3), ridge=0.5)
    assert polyad.tucker(X, (2, None, 3), ridge=0.5).specification == expected
    specification = polyad.parafac2(X, 1, constraints="nonnegative").specification
    assert (specification.ranks, specification.nonnegative_modes) == ((1, 1, 1), {0, 2})


@pytest.mark.parametrize("max_coherence", [0.95, "auto"])
def test_inactive_coherence_limit_is_stored_and_applies_to_refits(max_coherence):
    fit = polyad.cp(X, 2, max_coherence=max_coherence)
    assert fit.specification.max_coherence == max_coherence
    assert not fit.is_coherence_limit_active
    limit = ResolvedSpecification.from_fit(
        fit, validate_data_for_model(fit, X.shape, X)
    ).coherence_limit
    assert limit.value == pytest.approx(0.99 if max_coherence == "auto" else max_coherence)


def test_unregistered_constraint_object_supports_validation():
    fit = polyad.cp(X, 2, constraints={0: Positive()})
    assert fit.constraints == {0: "positive"}
    assert polyad.certify(fit, X).determined.all()
    assert polyad.replicate(fit, X, n_splits=1).replicated.all()
    assert (polyad.bootstrap(fit, X, n_resamples=3).standard_errors[2] < 0.05).all()
    assert polyad.split_half(X, 2, n_splits=1, constraints={0: Positive()}).is_validated
    np.testing.assert_allclose(fit.transform(X), fit.scores(), rtol=1e-2, atol=1e-2)
    with pytest.warns(polyad.MisfitWarning):
        assert fit.transform(-X).max() < 1e-9


def test_constraint_display_names_do_not_affect_validation(tmp_path):
    def fit_and_reload():
        constraints = {0: "nonnegative", 1: (PARTLY_FIXED, "nonnegative")}
        polyad.save(polyad.cp(X, 2, constraints=constraints), tmp_path / "fit.npz")
        return polyad.load_fit(tmp_path / "fit.npz")

    expected = compute_validation(fit_and_reload())
    with patch.dict(vars(CONSTRAINTS["nonnegative"]), name="at least zero"):
        fit = fit_and_reload()
        assert fit.constraints[0] == "at least zero"
        np.testing.assert_equal(compute_validation(fit), expected)


def test_plan_text_does_not_affect_validation(tmp_path):
    fit = polyad.cp(X, 2, max_coherence=0.1)
    assert fit.is_coherence_limit_active
    polyad.save(replace(fit, plan=Summary("Reworded", {"method": "other"})), tmp_path / "fit.npz")
    reworded = polyad.load_fit(tmp_path / "fit.npz")
    np.testing.assert_equal(compute_validation(reworded), compute_validation(fit))
