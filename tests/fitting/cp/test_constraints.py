"""Constrained CP fits are feasible and optimal, alone, combined and with missing entries."""

import numpy as np
import pytest
from scipy.optimize import nnls
from tensorly.decomposition import non_negative_parafac_hals

import polyad
from tests.support import reference
from tests.support.generators import (
    draw_normal,
    make_noisy_cp,
    make_unimodal_cp,
    mask_random_entries,
)
from tests.support.reference import compute_observed_error, is_feasible, unfold

X, TRUE_MODEL = make_unimodal_cp((12, 20, 15), 3, 20)
NONNEGATIVE_UNIMODAL = ("nonnegative", "unimodal")


@pytest.mark.parametrize("missing_fraction", [0, 0.4])
@pytest.mark.parametrize(
    "constraints",
    [
        {0: "nonnegative"},
        dict.fromkeys(range(3), "nonnegative"),
        dict.fromkeys(range(3), "unimodal"),
        {0: "nonnegative", 1: NONNEGATIVE_UNIMODAL, 2: NONNEGATIVE_UNIMODAL},
        {2: polyad.Fixed(-5 * TRUE_MODEL.factors[2][:, ::-1])},
        {0: polyad.Fixed(TRUE_MODEL.factors[0]), 1: "unimodal", 2: "nonnegative"},
        {0: polyad.Fixed(TRUE_MODEL.factors[0]), 2: polyad.Fixed(TRUE_MODEL.factors[2])},
    ],
)
def test_cp_is_feasible_and_no_worse_than_feasible_true_model(constraints, missing_fraction):
    data = mask_random_entries(X, missing_fraction)
    fit = polyad.cp(data, 3, constraints=constraints)
    assert fit.converged
    assert all(
        is_feasible(fit.factors[mode], constraint) for mode, constraint in constraints.items()
    )
    assert fit.squared_error == pytest.approx(compute_observed_error(data, fit.to_tensor()))
    assert fit.squared_error <= compute_observed_error(data, TRUE_MODEL.to_tensor())


@pytest.mark.filterwarnings("ignore::polyad.DegeneracyWarning", "ignore::polyad.ConvergenceWarning")
@pytest.mark.parametrize("missing_fraction", [0, 0.2])
@pytest.mark.parametrize("constraints", ["nonnegative", {0: "unimodal", 1: "nonnegative"}])
def test_cp_random_start_is_invariant_to_data_scale(constraints, missing_fraction):
    options = {"constraints": constraints, "init": "random", "n_init": 2, "max_iter": 3}
    unscaled_error, downscaled_error, upscaled_error = (
        polyad.cp(mask_random_entries(X, missing_fraction) * scale, 3, **options).relative_error
        for scale in (1, 2.0**-60, 2.0**60)
    )
    assert downscaled_error == pytest.approx(unscaled_error)
    assert upscaled_error == pytest.approx(unscaled_error)


@pytest.mark.parametrize("field", ["real", "complex"])
def test_cp_recovers_orthogonal_mode_with_missing_entries(field):
    factors = [
        np.linalg.qr(draw_normal(0, (14, 3), field))[0],
        draw_normal(1, (12, 3)),
        draw_normal(2, (13, 3)),
    ]
    exact = reference.build_cp_tensor([3, 2, 1], factors)
    fit = polyad.cp(mask_random_entries(exact, 0.5), 3, constraints={0: "orthogonal"})
    assert is_feasible(fit.factors[0], "orthogonal")
    assert reference.compute_relative_error(exact, fit.to_tensor()) < 1e-8


@pytest.mark.filterwarnings("ignore::polyad.DegeneracyWarning", "ignore::polyad.ConvergenceWarning")
@pytest.mark.parametrize("seed", range(60))
def test_cp_satisfies_random_constraint_combinations(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(4, 8, rng.integers(2, 5))
    rank = int(rng.integers(1, 5))
    data = mask_random_entries(
        draw_normal(seed, shape) + rng.choice([-5, 0, 2]), rng.choice([0, 0.15]), seed
    )
    data = (data * rng.choice([1e-20, 1, 1e20])).astype(rng.choice(["f4", "f8"]))
    names = ["nonnegative", "unimodal", NONNEGATIVE_UNIMODAL, "orthogonal", "fixed"]
    names_by_mode = {
        n: names[rng.integers(5 if n else 4)] for n in range(len(shape)) if rng.random() < 0.8
    }
    constraints = {
        n: polyad.Fixed(draw_normal(n, (shape[n], rank))) if name == "fixed" else name
        for n, name in names_by_mode.items()
    }
    fit = polyad.cp(data, rank, constraints=constraints, max_iter=20, n_init=2)
    assert all(
        is_feasible(fit.factors[mode], constraint) for mode, constraint in constraints.items()
    )
    error = compute_observed_error(data, reference.build_cp_tensor(*fit))
    assert fit.squared_error == pytest.approx(error, rel=1e-4, abs=1e-8 * fit.norm**2)
    assert fit.relative_error <= 1 + 1e-6


@pytest.mark.parametrize("shape", [(10, 11, 12), (130, 130, 130)])
def test_nonnegative_cp_is_stationary_and_no_worse_than_tensorly(shape):
    data, _ = make_unimodal_cp(shape, 3, 10)
    fit = polyad.cp(data, 3, constraints="nonnegative")
    tensorly_tensor = non_negative_parafac_hals(data, 3, n_iter_max=20, random_state=0).to_tensor()
    assert fit.squared_error <= compute_observed_error(data, tensorly_tensor) * (1 + 1e-6)
    for mode in range(3):
        design = reference.build_design_matrix(fit.factors, mode)
        Q, R = np.linalg.qr(design)
        optimal_scores = np.array([nnls(R, row)[0] for row in unfold(data, mode) @ Q])
        assert np.linalg.norm(optimal_scores - fit.scores(mode)) < 1e-3 * np.linalg.norm(
            optimal_scores
        )


def test_cp_keeps_fixed_factor_in_unobserved_slice():
    data = X.copy()
    constraint = polyad.Fixed(TRUE_MODEL.factors[1])
    data[:, 4] = np.nan
    fit = polyad.cp(data, 3, constraints={1: constraint})
    assert is_feasible(fit.factors[1], constraint)
    assert (
        reference.compute_relative_error(TRUE_MODEL.to_tensor()[:, 4], fit.to_tensor()[:, 4]) < 0.05
    )


def test_nonnegative_cp_returns_zero_weights_for_nonpositive_data():
    for data in (np.zeros((4, 5, 6)), -np.ones((4, 5, 6))):
        fit = polyad.cp(data, 2, constraints="nonnegative")
        assert not fit.weights.any()
        assert all(is_feasible(factor, "nonnegative") for factor in fit.factors)


def test_unimodal_cp_fits_missing_triangle_and_keeps_exact_start():
    data, true_model = make_unimodal_cp((12, 30, 20), 3, None)
    data[:, np.tri(30, 20, -12, dtype=bool)] = np.nan
    constraints = {0: "nonnegative", 1: NONNEGATIVE_UNIMODAL, 2: NONNEGATIVE_UNIMODAL}
    assert polyad.cp(data, 3, constraints=constraints).relative_error < 1e-9
    assert (
        polyad.cp(data, 3, constraints=constraints, init=(None, true_model.factors)).history[0]
        < 1e-9
    )


def test_constrained_cp_reports_status_and_start_count():
    with pytest.warns(polyad.ConvergenceWarning):
        assert polyad.cp(X, 6, constraints="nonnegative", max_iter=2).status == "max_iter"
    assert polyad.cp(X, 3, constraints="nonnegative", n_init=6).n_starts == 6


@pytest.mark.parametrize(
    ("data", "options", "message_pattern"),
    [
        (X * 1j, {"constraints": "nonnegative"}, "complex.*nonnegative"),
        (X * 1j, {"constraints": {1: "unimodal"}}, "complex.*unimodal"),
        (X, {"constraints": {1: ("nonnegative", "orthogonal")}}, "cannot be combined in"),
        (X, {"constraints": {1: "smooth"}}, "smooth"),
        (X, {"constraints": {1: TRUE_MODEL.factors[1]}}, "Fixed"),
        (X, {"constraints": {2: "unimodal", -1: "nonnegative"}}, "twice"),
        (X, {"constraints": {0: polyad.Fixed(np.ones((12, 2)))}}, r"\(12, 3\)"),
        (X, {"constraints": {0: polyad.Fixed(1j * TRUE_MODEL.factors[0])}}, "complex"),
        (X, {"constraints": dict(enumerate(map(polyad.Fixed, TRUE_MODEL.factors)))}, "Every mode"),
        (X, {"constraints": "nonnegative", "max_coherence": 0.5}, "max_coherence"),
        (make_noisy_cp((2, 5, 5), 1, 9)[0], {"constraints": {0: "orthogonal"}}, "orthogonal"),
    ],
)
def test_cp_rejects_incompatible_constraints(data, options, message_pattern):
    with pytest.raises(polyad.InputError, match=message_pattern):
        polyad.cp(data, 3, **options)


def test_nonnegative_cp_recovers_amino_peaks_and_concentrations(data_directory):
    amino = np.load(data_directory / "amino.npz")
    fit = polyad.cp(amino["X"], 3, constraints="nonnegative")
    assert sorted(amino["emission"][fit.factors[1].argmax(axis=0)]) == [286, 305, 358]
    correlations = np.corrcoef(fit.scores().T, amino["concentrations"].T)[:3, 3:]
    assert correlations.max(axis=1).min() >= 0.998
