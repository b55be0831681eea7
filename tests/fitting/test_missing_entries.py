"""CP and Tucker fits minimize the error over the observed entries and ignore the rest."""

import numpy as np
import pytest

import polyad
from tests.support import reference
from tests.support.generators import make_noisy_cp, make_unimodal_cp, mask_random_entries
from tests.support.reference import compute_observed_error

for_cp_and_tucker = pytest.mark.parametrize("decompose", [polyad.cp, polyad.tucker])
for_both_fields = pytest.mark.parametrize("field", ["real", "complex"])
COMPLETE_DATA, TRUE_MODEL = make_noisy_cp((12, 13, 14), 3, 30)
X = mask_random_entries(COMPLETE_DATA, 0.3)


def make_decaying_problem(shape, rank, seed, *, is_smooth):
    """Return (X, signal) for positive components of geometrically decreasing weight.

    X has 1% noise. If `is_smooth`, the columns of all modes but the first are Gaussian peaks.
    """
    rng = np.random.default_rng(seed)
    factors = [rng.random((shape[0], rank))]
    for size in shape[1:]:
        if is_smooth:
            centers = rng.random(rank)
            factors.append(np.exp(-(((np.linspace(0, 1, size)[:, None] - centers) / 0.25) ** 2)))
        else:
            factors.append(rng.random((size, rank)))
    signal = reference.build_cp_tensor(np.logspace(0, -1 if is_smooth else -2, rank), factors)
    return signal + 0.01 * signal.std() * rng.normal(size=shape), signal


@for_cp_and_tucker
@pytest.mark.parametrize("fill_value", [0, 1e300, np.inf])
def test_fit_ignores_masked_values(decompose, fill_value):
    observed = ~np.isnan(X)
    expected = decompose(X, 3)
    filled = np.where(observed, X, fill_value)
    masked = np.ma.masked_array(filled, ~observed)
    inputs = [
        masked,
        list(masked),
        [list(matrix) for matrix in masked],
        polyad.LabelledTensor(masked, "ijk"),
    ]
    for fit in [decompose(filled, 3, mask=observed), *(decompose(data, 3) for data in inputs)]:
        np.testing.assert_array_equal(fit.to_tensor(), expected.to_tensor())
    assert expected.squared_error == pytest.approx(compute_observed_error(X, expected.to_tensor()))
    assert expected.norm**2 == pytest.approx(np.nansum(X**2))
    assert expected.squared_error < compute_observed_error(X, TRUE_MODEL.to_tensor())


@for_cp_and_tucker
@for_both_fields
@pytest.mark.parametrize("seed", range(3))
def test_fit_recovers_exact_data_with_80_percent_missing(decompose, field, seed):
    exact, _ = make_noisy_cp((30, 30, 30), 3, None, seed, field=field)
    fit = decompose(mask_random_entries(exact, 0.8, seed), 3)
    assert fit.converged
    assert reference.compute_relative_error(exact, fit.to_tensor()) < 1e-6


@for_cp_and_tucker
@pytest.mark.parametrize(("scale", "dtype"), [(1e200, float), (1e-200, float), (1e25, "f4")])
def test_fit_error_is_invariant_to_scale_and_dtype(decompose, scale, dtype):
    fit = decompose((X * scale).astype(dtype), 3)
    assert fit.model.dtype == dtype
    assert fit.relative_error == pytest.approx(decompose(X, 3).relative_error, rel=1e-4)


@pytest.mark.parametrize(
    "options",
    [{"solver": "als"}, {"solver": "gauss-newton"}, {"init": "random"}, {"max_coherence": 0.9}],
)
def test_cp_reaches_same_minimum_with_every_solver_and_init(options):
    expected = polyad.cp(X, 3).squared_error
    assert polyad.cp(X, 3, **options).squared_error == pytest.approx(expected, rel=1e-4)


@for_cp_and_tucker
@pytest.mark.parametrize("data", [COMPLETE_DATA, X])
def test_unobserved_slices_do_not_change_other_factor_rows(decompose, data):
    padded_data = np.insert(np.insert(data, [0, 5], np.nan, axis=0), 3, np.nan, axis=2)
    fit = decompose(padded_data, 3)
    expected = decompose(data, 3)
    assert fit.unobserved == {0: (0, 6), 2: (3,)}
    np.testing.assert_array_equal(fit.factors[0], np.insert(expected.factors[0], [0, 5], 0, 0))
    np.testing.assert_array_equal(fit.factors[1], expected.factors[1])
    for scores in (fit.scores(0), fit.to_dataframe(0), fit.transform(padded_data)):
        assert np.flatnonzero(np.isnan(np.asarray(scores)).any(axis=1)).tolist() == [0, 6]
    assert polyad.certify(fit, padded_data).gap == pytest.approx(polyad.certify(expected, data).gap)
    assert "unobserved" in repr(fit)


def test_cp_reports_degenerate_component_in_missing_entries():
    # The best rank-one model of these entries has an infinite corner.
    data = np.array([[0, 1], [1, np.nan]])
    with pytest.warns(polyad.DegeneracyWarning, match="where X is missing"):
        fit = polyad.cp(data, 1)
    assert fit.degenerate_components == polyad.certify(fit, data).degenerate_components == ((0,),)


@pytest.mark.parametrize("max_error", [0.3, 0.05, 0.02, 0])
def test_tucker_meets_max_relative_error_on_observed_entries(max_error):
    fit = polyad.tucker(X, max_relative_error=max_error)
    assert compute_observed_error(X, fit.to_tensor()) ** 0.5 <= max(max_error, 1e-14) * fit.norm
    assert max_error < 0.05 or max(fit.ranks) <= 3


@pytest.mark.parametrize(
    ("options", "message_pattern"),
    [
        ({"mask": np.ones((12, 13))}, "shape"),
        ({"mask": np.full(X.shape, 0.5)}, "Pass weights as entry_weights"),
        ({"mask": np.isnan(X)}, "True means observed"),
        ({"solver": "sthosvd"}, "needs complete data"),
    ],
)
def test_tucker_rejects_invalid_mask_and_solver(options, message_pattern):
    with pytest.raises(polyad.InputError, match=message_pattern):
        polyad.tucker(X, 2, **options)


def test_cp_reaches_published_portsurvey_error_from_every_seed(load_dataset):
    data = load_dataset("portsurvey")
    fits = [polyad.cp(data, 6, constraints="nonnegative", rng=seed) for seed in range(5)]
    errors = [compute_observed_error(data, fit.to_tensor()) for fit in fits]
    assert max(errors) <= 0.0002497 * np.nansum(data**2)


@pytest.mark.parametrize("constraints", [None, "nonnegative"])
def test_compressed_cp_is_exact_with_shared_and_irregular_missing_entries(constraints):
    data, _ = make_unimodal_cp((150, 40, 30), 3, 25)
    data[:, np.tri(40, 30, -22, dtype=bool)] = np.nan
    data = mask_random_entries(data, 0.01)
    fit = polyad.cp(data, 3, constraints=constraints)
    assert "8×40×30 core" in repr(fit.plan)
    assert fit.squared_error == pytest.approx(compute_observed_error(data, fit.to_tensor()))
    for mode in range(3):
        assert fit.residuals(data, mode).sum() > (1 - 2e-6) * fit.squared_error


def test_cp_reaches_known_error_on_kinetic(load_dataset):
    data = load_dataset("kinetic")
    fit = polyad.cp(data, 4)
    assert fit.converged
    assert compute_observed_error(data, fit.to_tensor()) <= 0.000832 * np.nansum(data**2.0)


@pytest.mark.parametrize("seed", [0, 4, 12, 31])
def test_cp_recovers_missing_block(seed):
    X, signal = make_decaying_problem((12, 100, 40), 5, seed, is_smooth=False)
    X[:8, :60] = np.nan
    assert reference.compute_relative_error(signal, polyad.cp(X, 5).to_tensor()) < 0.01


@pytest.mark.parametrize("missing_pattern", ["random", "band"])
def test_tucker_recovers_weak_components_with_missing_entries(missing_pattern):
    X, signal = make_decaying_problem((300, 60, 20), 4, 2, is_smooth=True)
    band = abs(np.arange(60)[:, None] / 60 - np.arange(20) / 20) <= 0.15
    X = mask_random_entries(X, 0.7) if missing_pattern == "random" else np.where(band, np.nan, X)
    assert polyad.tucker(X, 4).squared_error < np.nansum((X - signal) ** 2)
