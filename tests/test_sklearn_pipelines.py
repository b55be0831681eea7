"""The scikit-learn estimators in pipelines and grid searches."""

import pickle

import numpy as np
import pytest
import xarray as xr
from sklearn.base import clone
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline

import polyad
from polyad.sklearn import CP, CenterScale, TensorKMeans, Tucker
from tests.support.generators import make_unimodal_cp, mask_random_entries

VALUES, TRUE_MODEL = make_unimodal_cp((24, 10, 8), 3, 30)
COORDS = {"sample": [f"s{n}" for n in range(24)], "nm": np.arange(300.0, 310)}
X = xr.DataArray(VALUES, COORDS, ("sample", "nm", "time"))


def test_score_ignores_unobserved_and_masked_entries():
    incomplete = VALUES.copy()
    with_outliers = VALUES.copy()
    incomplete[:, 2] = np.nan
    with_outliers[:, 2] = 1e6
    for estimator in (CP(1), TensorKMeans(2)):
        expected = pytest.approx(estimator.fit(incomplete).score(incomplete))
        assert estimator.score(with_outliers) == expected
        assert estimator.fit(VALUES).score(
            np.ma.masked_equal(with_outliers, 1e6)
        ) == estimator.score(incomplete)


@pytest.mark.parametrize("data", [mask_random_entries(VALUES, 0.1), X])
@pytest.mark.parametrize(
    ("estimator", "grid"),
    [(CP(), {"cp__rank": [1, 3]}), (Tucker(), {"tucker__ranks": [1, (3, 3), (3, 3, 3)]})],
)
def test_estimators_run_in_grid_search(estimator, grid, data):
    y = TRUE_MODEL.factors[0] @ [1, -2, 3]
    pipeline = make_pipeline(
        CenterScale(center=False, scale_within=2), estimator, LinearRegression()
    )
    search = GridSearchCV(pipeline, grid, cv=KFold(3, shuffle=True, random_state=0)).fit(data, y)
    assert search.best_score_ > 0.99 > search.cv_results_["mean_test_score"][0]
    restored = pickle.loads(pickle.dumps(search.best_estimator_))
    np.testing.assert_array_equal(restored.predict(data), search.predict(data))


def test_estimators_match_library_functions():
    model = clone(CP(3, constraints={1: polyad.Fixed(TRUE_MODEL.factors[1])}))
    fit = polyad.cp(X, 3, constraints=model.constraints)
    np.testing.assert_array_equal(model.fit_transform(X), fit.scores())
    np.testing.assert_allclose(model.inverse_transform(fit.scores()), fit.to_tensor())
    assert model.score(X) == pytest.approx(1 - fit.relative_error**2)
    assert model.get_feature_names_out().tolist() == ["cp0", "cp1", "cp2"]
    kmeans = pickle.loads(pickle.dumps(clone(TensorKMeans(3)).fit(X)))
    np.testing.assert_array_equal(kmeans.predict(X), polyad.cluster(X, 3, mode=0).labels)
    assert kmeans.score(X) == pytest.approx(-kmeans.inertia_)
    search = GridSearchCV(TensorKMeans(), {"n_clusters": [1, 4]}, cv=2).fit(VALUES[::-1])
    assert search.best_params_ == {"n_clusters": 4}
