"""A saved fit keeps its specification, in the current format version and in the earlier ones."""

import copy
import json
from unittest.mock import patch

import numpy as np
import pytest

import polyad
from polyad.fitting.cp.constraints import CONSTRAINTS
from polyad.fitting.losses.huber import HuberLoss
from polyad.fitting.losses.names import LOSSES
from polyad.solvers.constraints.base import TRACE, ColumnConstraint
from tests.support.paths import SAVED_FITS_DIRECTORY

# The data of each version-3-<case>.npz, and the validation that polyad 0.2.0 gave of that file.
with np.load(SAVED_FITS_DIRECTORY / "version-3-validation.npz") as archive:
    REFERENCE = dict(archive)

# By case: the keys of each mode's constraints, and the loss.
EXPECTED_SPECIFICATIONS = {
    "partly-fixed": ({1: ["fixed", "nonnegative"]}, "squares"),
    "fixed": ({1: ["fixed"]}, "squares"),
    "vandermonde": ({1: ["vandermonde"]}, "squares"),
    "orthogonal": ({1: ["orthogonal"]}, "squares"),
    "unimodal": ({1: ["nonnegative unimodal"], 2: ["unimodal"]}, "squares"),
    "coherence-limit": ({}, "squares"),
    "chosen-ridge": ({}, "squares"),
    "huber": ({}, "huber"),
    "poisson": ({}, "poisson"),
    "noise-covariance": ({}, "squares"),
}


class Positive(ColumnConstraint):
    name = "positive"

    def best(self, targets, weights):
        return (targets / (weights + 1e-290)).clip(TRACE)


def read_header(path):
    with np.load(path) as archive:
        return json.loads(archive["polyad_fit"].item())


def rewrite_file(path, header, **replaced_arrays):
    with np.load(path) as archive:
        arrays = dict(archive)
    np.savez(path, **arrays | replaced_arrays | {"polyad_fit": json.dumps(header)})


def save_and_load(fit, path):
    polyad.save(fit, path)
    return polyad.load_fit(path)


@pytest.mark.parametrize("case", EXPECTED_SPECIFICATIONS)
def test_load_fit_migrates_version_3_to_specification(tmp_path, case):
    path = SAVED_FITS_DIRECTORY / f"version-3-{case}.npz"
    fit, old_header = polyad.load_fit(path), read_header(path)
    reloaded = save_and_load(fit, tmp_path / "fit.npz")
    assert reloaded.specification == fit.specification
    assert repr(reloaded) == repr(fit)

    header = read_header(tmp_path / "fit.npz")
    stored = header["specification"]
    keys = {
        int(mode): [entry["key"] for entry in entries]
        for mode, entries in stored["regularizers"].items()
    }
    assert (keys, stored["loss"]) == EXPECTED_SPECIFICATIONS[case]
    assert {name: header[name] for name in old_header} == old_header | {"version": 4}
    assert bool(fit.ridge_reason) == (case == "chosen-ridge")
    assert fit.is_coherence_limit_active == (case == "coherence-limit")
    expected_limit = pytest.approx(0.3, rel=1e-3) if case == "coherence-limit" else None
    assert fit.specification.max_coherence == expected_limit


@pytest.mark.parametrize("case", EXPECTED_SPECIFICATIONS)
def test_migrated_version_3_fit_reproduces_stored_validation(case):
    fit, X = polyad.load_fit(SAVED_FITS_DIRECTORY / f"version-3-{case}.npz"), REFERENCE[f"{case}_X"]
    actual = {
        "congruences": polyad.replicate(fit, X, n_splits=1).half_congruences,
        "standard_errors": polyad.bootstrap(fit, X, n_resamples=3).standard_errors[2],
        "angular_errors": polyad.certify(fit, X).angular_errors,
        "scores": fit.transform(X),
    }
    actual["standard_errors"] *= (1 - 1 / len(X)) ** 0.5  # 0.2.0 had no Bessel correction.
    for name, values in actual.items():
        np.testing.assert_allclose(values, REFERENCE[f"{case}_{name}"], rtol=1e-2, err_msg=name)


@pytest.mark.parametrize(("version", "ridge"), [(1, 0.0), (2, 1e-4)])
def test_load_fit_migrates_versions_1_and_2_to_specification(version, ridge):
    fit = polyad.load_fit(SAVED_FITS_DIRECTORY / f"version-{version}-cp.npz")
    regularizers = {1: (CONSTRAINTS["nonnegative"],)}
    assert fit.specification == polyad.ModelSpecification((2, 2, 2), regularizers, ridge=ridge)


def test_earlier_tucker_and_parafac2_files_have_specifications():
    assert polyad.load_fit(SAVED_FITS_DIRECTORY / "version-2-tucker.npz").specification.ranks == (
        2,
        None,
        2,
    )
    fit = polyad.load_fit(SAVED_FITS_DIRECTORY / "version-3-parafac2.npz")
    assert fit.specification == polyad.ModelSpecification((1, 1, 1))
    assert fit.plan.fields["starts"] == "SVD"
    untitled = polyad.load_fit(SAVED_FITS_DIRECTORY / "version-3-parafac2-nonnegative.npz")
    assert untitled.specification.nonnegative_modes == {0, 2}
    assert untitled.plan.title == fit.plan.title


@pytest.mark.parametrize("kind", ["cp", "tucker", "parafac2", "clustering"])
def test_save_rewrites_version_4_file_unchanged(tmp_path, kind):
    path = SAVED_FITS_DIRECTORY / f"version-4-{kind}.npz"
    (copy_path,) = polyad.save(polyad.load_fit(path), tmp_path / "copy.npz")
    assert read_header(copy_path) == read_header(path)
    with np.load(path) as original, np.load(copy_path) as copy:
        assert set(original) == set(copy)
        for name in set(original) - {"polyad_fit"}:
            np.testing.assert_array_equal(copy[name], original[name])


def test_unregistered_constraint_loads_and_rejects_refits(tmp_path):
    X = REFERENCE["fixed_X"]
    fit = polyad.cp(X, 2, constraints={1: Positive()})
    loaded = save_and_load(fit, tmp_path / "fit.npz")
    assert repr(loaded) == repr(fit)
    np.testing.assert_array_equal(loaded.transform(X), fit.transform(X))
    for refit in (polyad.certify, polyad.replicate, polyad.bootstrap):
        with pytest.raises(polyad.InputError, match="constraint 'positive' is not registered"):
            refit(loaded, X)

    polyad.save(loaded, tmp_path / "copy.npz")
    with patch.dict(CONSTRAINTS, positive=Positive()):
        assert polyad.certify(polyad.load_fit(tmp_path / "copy.npz"), X).determined.all()


def test_constraint_with_a_builtin_name_does_not_load_as_the_builtin(tmp_path):
    X, constraint = REFERENCE["fixed_X"], Positive()
    constraint.name = "nonnegative"
    loaded = save_and_load(polyad.cp(X, 2, constraints={1: constraint}), tmp_path / "fit.npz")
    assert loaded.constraints == {1: "nonnegative"}
    with pytest.raises(polyad.InputError, match="'Positive:nonnegative' is not registered"):
        polyad.replicate(loaded, X)


def test_unregistered_loss_loads_and_rejects_refits(tmp_path):
    X = REFERENCE["huber_X"]
    with patch.dict(LOSSES, robust=HuberLoss):
        fit = polyad.cp(X, 2, loss="robust")
    loaded = save_and_load(fit, tmp_path / "fit.npz")
    assert (loaded.loss, loaded.deviance, repr(loaded)) == ("robust", fit.deviance, repr(fit))
    with pytest.raises(polyad.InputError, match="loss 'robust' is not registered"):
        polyad.replicate(loaded, X)


@pytest.mark.parametrize(
    ("fields", "arrays", "message"),
    [
        ({"status": "done"}, {}, "field 'status': expected one of .*'converged'.*, got 'done'"),
        ({"kind": "ica"}, {}, "field 'kind': expected one of .*, got 'ica'"),
        ({"norm": -1}, {}, "field 'norm': expected a finite number >= 0, got -1"),
        ({"dims": ["a", "a", "b"]}, {}, "field 'dims': expected 3 distinct names, got"),
        ({"specification": {}}, {}, "Missing header field 'specification.ranks'"),
        ({}, {"fixed_1": np.ones((3, 2))}, r"'fixed_1': expected shape \(6, 2\), got \(3, 2\)"),
    ],
)
def test_invalid_field_error_gives_expected_and_actual_values(tmp_path, fields, arrays, message):
    (path,) = polyad.save(
        polyad.load_fit(SAVED_FITS_DIRECTORY / "version-4-cp.npz"), tmp_path / "fit.npz"
    )
    rewrite_file(path, read_header(path) | fields, **arrays)
    with pytest.raises(polyad.InputError, match=message):
        polyad.load_fit(path)


class Signed(ColumnConstraint):
    name = "signed"

    def __init__(self, sign):
        self.sign = sign

    def best(self, targets, weights):
        return self.sign * (self.sign * targets / (weights + 1e-290)).clip(TRACE)


def test_save_distinguishes_constraints_that_differ_only_in_parameters(tmp_path):
    X = -np.random.default_rng(0).random((5, 6, 4))
    fit = polyad.cp(X, 1, constraints={2: Signed(-1)})
    with patch.dict(CONSTRAINTS, above=Signed(1), below=Signed(-1)):
        loaded = save_and_load(fit, tmp_path / "registered.npz")
        assert loaded.specification.regularizers[2][0].sign == -1
    with patch.dict(CONSTRAINTS, above=Signed(1)):
        loaded = save_and_load(fit, tmp_path / "unregistered.npz")
        with pytest.raises(polyad.InputError, match="'signed' is not registered"):
            polyad.certify(loaded, X)


@pytest.mark.parametrize("case", EXPECTED_SPECIFICATIONS)
def test_copied_fit_saves_an_equal_specification(tmp_path, case):
    fit = polyad.load_fit(SAVED_FITS_DIRECTORY / f"version-3-{case}.npz")
    copied_fit = copy.deepcopy(fit)
    assert copied_fit.specification == fit.specification
    assert save_and_load(copied_fit, tmp_path / "fit.npz").specification == fit.specification


def test_cp_rejects_constraint_without_name():
    class Unnamed(ColumnConstraint):
        def best(self, targets, weights):
            return targets

    with pytest.raises(polyad.InputError, match="Unnamed defines none"):
        polyad.cp(np.ones((3, 3, 3)), 1, constraints={0: Unnamed()})
