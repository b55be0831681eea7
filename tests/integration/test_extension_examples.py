"""The loss, constraint, start and file format that docs/architecture.md gives as examples."""

import json
import re
import sys
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import numpy as np
import pytest
from scipy.sparse import coo_array
from typer.testing import CliRunner

import polyad
from polyad.cli.app import app
from polyad.fitting.cp.constraints import CONSTRAINTS
from polyad.fitting.cp.plan import INITS
from polyad.fitting.losses.names import LOSSES
from polyad.io.loading import READERS

RNG = np.random.default_rng(0)
INCREASING_FACTOR = np.linspace(0.1, 1, 12)[:, None] ** [0.3, 3]
TRUE_MODEL = polyad.CPModel(
    [900, 700], [RNG.random((14, 2)), INCREASING_FACTOR, RNG.random((9, 2))]
)
X = RNG.poisson(TRUE_MODEL.to_tensor()) * 1.0


@pytest.fixture(autouse=True)
def _register_extensions():
    """Execute the page's Python blocks, and restore the registries after the test."""
    page = (Path(__file__).parents[2] / "docs/architecture.md").read_text("utf-8")
    with ExitStack() as stack:
        for registry in (LOSSES, CONSTRAINTS, INITS, READERS):
            stack.enter_context(patch.dict(registry))
        sys.modules["extensions"] = module = ModuleType("extensions")
        stack.callback(sys.modules.pop, "extensions")
        exec("".join(re.findall(r"(?s)```python\n(.*?)```", page)), vars(module))
        yield


def test_custom_loss_fits_scores_and_certifies():
    fit = polyad.cp(X, 2, loss="shot-noise")
    assert fit.deviance == pytest.approx(polyad.cp(X, 2, entry_weights=1 / (1 + X)).squared_error)
    assert fit.squared_error == pytest.approx(((X - fit.to_tensor()) ** 2).sum())
    assert fit.transform(X) == pytest.approx(fit.scores(), rel=1e-3)
    assert polyad.certify(fit, X).determined.all()


def test_custom_loss_keeps_rank_and_rejects_unsupported_input():
    assert polyad.cp(X[:, :2, :2], 5, loss="shot-noise").rank == 5
    with pytest.raises(polyad.InputError, match="needs a NumPy array"):
        polyad.cp(coo_array(X), 2, loss="shot-noise")
    with pytest.raises(polyad.InputError, match="starts at random"):
        polyad.cp(X, 2, loss="poisson", init="positive")


@pytest.mark.parametrize("missing_fraction", [0, 0.3])
def test_custom_constraint_is_satisfied(missing_fraction):
    mask = np.random.default_rng(1).random(X.shape) >= missing_fraction
    fit = polyad.cp(X, 2, constraints={1: "rising"}, mask=mask)
    assert (np.diff(fit.factors[1], axis=0) >= 0).all()
    assert fit.squared_error < (mask * (X - TRUE_MODEL.to_tensor()) ** 2).sum()


@pytest.mark.parametrize("constraints", [None, "nonnegative"])
def test_custom_init_recovers_true_model(constraints):
    fit = polyad.cp(X, 2, init="positive", constraints=constraints)
    assert fit.plan.fields["starts"] == "positive"
    assert polyad.factor_match_score(TRUE_MODEL, fit) > 0.98


def test_cli_accepts_custom_loss_constraint_and_file_format(tmp_path):
    input_path = tmp_path / "x.json"
    input_path.write_text(json.dumps({"counts": X.tolist()}))
    options = "--loss shot-noise --constraint 1=rising --error-bars --json".split()  # noqa: SIM905
    outputs = "--out", str(tmp_path / "fit.npz"), "--report", str(tmp_path / "a.html")
    result = CliRunner().invoke(
        app, ["cp", str(input_path), *options, *outputs], catch_exceptions=False
    )
    output = json.loads(result.stdout)
    loaded_fit = polyad.load_fit(tmp_path / "fit.npz")
    assert (loaded_fit.rank, loaded_fit.loss, loaded_fit.constraints) == (
        2,
        "shot-noise",
        {1: "rising"},
    )
    assert min(output["validation"]["congruences"]) > 0.99
    assert 0 < np.median(output["error_bars"]["standard_errors"][2]) < 0.05
