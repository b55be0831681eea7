"""The scikit-learn estimators: API checks, pipelines and fit options."""

import numpy as np
import pytest
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

import polyad
from polyad.sklearn import CP, CenterScale, TensorKMeans, Tucker
from tests.support.generators import make_noisy_cp

X, TRUE_MODEL = make_noisy_cp((12, 6, 8), 2, 30)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("estimator", [CP(1), Tucker(1), TensorKMeans(2), CenterScale()], ids=repr)
def test_estimators_pass_sklearn_checks_except_complex_data_rejection(estimator):
    results = check_estimator(estimator, on_fail=None)
    failed = {result["check_name"] for result in results if result["status"] == "failed"}
    assert failed == {"check_complex_data"}


def test_pipeline_names_features_and_selects_rank():
    pipeline = make_pipeline(CenterScale(), CP(None, loss="huber")).set_output(transform="pandas")
    assert pipeline.fit_transform(X).columns.tolist() == ["cp0", "cp1"]
    assert pipeline.get_feature_names_out().tolist() == ["cp0", "cp1"]
    assert pipeline[-1].fit_.loss == "huber"


def test_estimators_accept_entry_weights_covariance_and_ridge():
    weights = np.linspace(1, 9, 8)
    covariance = {1: np.eye(6) + 0.5}
    pipeline = make_pipeline(CP(None))
    fit = polyad.cp(X, 2, entry_weights=weights)
    assert pipeline.fit_transform(X, cp__entry_weights=weights) == pytest.approx(fit.scores())
    assert pipeline.transform(X) == pytest.approx(fit.scores(), abs=1e-4)
    assert 1 - pipeline.score(X) == pytest.approx(fit.relative_error**2, rel=1e-4)
    with pytest.raises(polyad.InputError, match="entry_weights must be given for new samples"):
        CP().fit(X, entry_weights=abs(X)).transform(X)
    whitened = polyad.cp(X, 2, noise_covariance=covariance)
    explained = CP(noise_covariance=covariance).fit(X).score(X)
    assert 1 - explained == pytest.approx(whitened.relative_error**2, rel=1e-4)
    assert Tucker((2, 2, 2), ridge=1).fit(X).fit_.core == pytest.approx(
        polyad.tucker(X, 2).core / 2
    )
