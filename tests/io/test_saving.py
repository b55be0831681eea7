"""Round trips, exports and format versions of saved results."""

import json
from dataclasses import fields, is_dataclass

import numpy as np
import pandas as pd
import pytest
import scipy.io

import polyad
from tests.support.paths import SAVED_FITS_DIRECTORY
from tests.support.results import RESULT_FACTORIES, VALUES


def to_nested_containers(value):
    """Convert dataclasses to dicts and tuples to lists, recursively."""
    if is_dataclass(value):
        return {
            field.name: to_nested_containers(getattr(value, field.name)) for field in fields(value)
        }
    return [*map(to_nested_containers, value)] if isinstance(value, tuple) else value


@pytest.mark.parametrize("kind", RESULT_FACTORIES)
def test_save_round_trips_every_result_type(tmp_path, kind):
    result = RESULT_FACTORIES[kind]()
    assert polyad.save(result, tmp_path / "a.NPZ") == list(tmp_path.iterdir())
    loaded = polyad.load_fit(tmp_path / "a.NPZ")
    np.testing.assert_equal(to_nested_containers(loaded), to_nested_containers(result))
    assert repr(loaded) == repr(result)
    for suffix in ("mat", "csv", "npz", "mat", "csv", "npz"):
        assert all(path.stat().st_size for path in polyad.save(result, tmp_path / f"b.{suffix}"))


@pytest.mark.parametrize("kind", ["cp", "tucker", "clustering"])
@pytest.mark.parametrize("version", [1, 2, 3])
def test_load_fit_reads_every_format_version(kind, version):
    saved = polyad.load_fit(SAVED_FITS_DIRECTORY / f"version-{version}-{kind}.npz")
    model = saved.centroids[saved.labels] if kind == "clustering" else saved.to_tensor()
    assert np.nansum((VALUES - model) ** 2) == pytest.approx(saved.squared_error)
    assert saved.layout.unobserved == {0: (2,)}
    assert saved.layout.coords["=name"][1] == "β"


def test_load_fit_rejects_newer_or_corrupted_file(tmp_path):
    path = tmp_path / "a.npz"
    polyad.save(RESULT_FACTORIES["cp"](), path)
    with pytest.raises(polyad.InputError, match="load_fit"):
        polyad.load(path)
    with np.load(path) as archive:
        arrays = dict(archive)
    np.savez(path, **arrays | {"polyad_fit": json.dumps({"version": 99})})
    with pytest.raises(polyad.InputError, match=r"version 99.*newer polyad"):
        polyad.load_fit(path)
    np.savez(path, **arrays | {"factor_1": np.ones((3, 2))})
    with pytest.raises(polyad.InputError, match="not a valid saved fit"):
        polyad.load_fit(path)


def test_exports_reproduce_model_and_escape_formula_labels(tmp_path):
    fit = RESULT_FACTORIES["cp"]()
    first, second, _, weights, scores, *_ = polyad.save(fit, tmp_path / "a.csv")
    assert second.name == "a_day_night.csv"
    assert weights.name == "a_weights.csv"
    table = pd.read_csv(first, index_col=0)
    assert [table.index.name, *table.index[:4]] == ["'=name", "'=SUM(A1)", "β", "c", "'-d"]
    np.testing.assert_allclose(table, fit.to_dataframe(0))
    scaled = pd.read_csv(scores, index_col=0)
    assert [*table, *scaled] == ["loading_0", "loading_1", "score_0", "score_1"]
    np.testing.assert_allclose(scaled, table.to_numpy() * fit.weights)
    polyad.save(fit, tmp_path / "a.mat")
    variables = scipy.io.loadmat(tmp_path / "a.mat")
    model = polyad.CPModel(variables["weights"].ravel(), variables["factors"].ravel())
    np.testing.assert_array_equal(model.to_tensor(), fit.to_tensor())
