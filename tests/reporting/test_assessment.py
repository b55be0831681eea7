"""The statements of a report that depend on the data: its mean, and fill values."""

import numpy as np
import pytest

import polyad
from polyad.reporting import verdict
from polyad.reporting.advice import build_cp_advice
from polyad.reporting.assessment import CPAssessment
from polyad.reporting.overview import DataOverview
from tests.support.generators import make_noisy_cp
from tests.support.spectra import make_heteroscedastic_spectra


def build_assessment(X, fit, choice=None, mode=0, **weighting_kwargs):
    tensor = polyad.LabelledTensor(X, ("sample", "row", "column"))
    return CPAssessment(tensor, fit, choice, mode, lambda **_: "", weighting_kwargs)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_centred_relative_error_matches_definition(is_weighted):
    X = 5 + make_noisy_cp((8, 9, 10), 2, 20)[0]
    X[0, 1, 2] = np.nan
    weights = np.random.default_rng(0).uniform(1, 9, X.shape) if is_weighted else np.ones(X.shape)
    options = {"entry_weights": weights} if is_weighted else {}
    fit = polyad.cp(X, 3, **options)
    mean = np.ma.average(np.ma.masked_invalid(X), 1, weights, keepdims=True).filled()
    errors = [np.nansum(weights * (X - model) ** 2) for model in (fit.model.to_tensor(), mean)]
    assessment = build_assessment(X, fit, mode=1, **options)
    assert assessment.centred_relative_error**2 == pytest.approx(errors[0] / errors[1])


def test_variance_finding_warns_if_mean_explains_more():
    rng = np.random.default_rng(0)
    X = rng.random((9, 10)) + 0.01 * rng.standard_normal((8, 9, 10))
    finding = verdict.build_cp_variance_finding(build_assessment(X, polyad.cp(X, 1)))
    assert finding.severity == "warning"
    assert "mean of the samples alone explains more" in finding.detail


def test_fill_value_is_first_finding_at_given_rank():
    X, _ = make_noisy_cp((8, 9, 10), 2, 20)
    assert not verdict.build_data_findings(build_assessment(X, polyad.cp(X, 1)))
    X[1, 2, 3] = 1e20
    assert "1e+20" in verdict.build_data_findings(build_assessment(X, polyad.cp(X, 1)))[0].detail


def test_advice_reports_structure_in_residuals_of_clear_rank():
    X = make_heteroscedastic_spectra(1, 1)
    choice = polyad.select_rank(X, constraints="nonnegative")
    assessment = build_assessment(X, choice.fit, choice)
    advice = build_cp_advice(assessment, DataOverview.from_tensor(assessment.X), None)
    assert "more than white noise" in advice[-1].text
