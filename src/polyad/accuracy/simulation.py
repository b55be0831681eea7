"""`simulate`: Monte Carlo measurement of how accurately solvers recover a known CP model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import joblib
import numpy as np
import pandas as pd
from rich.console import Console
from rich.progress import track

from polyad import checks
from polyad.accuracy.certify import certify
from polyad.accuracy.cramer_rao import compute_cramer_rao_bounds, get_vandermonde_constraints
from polyad.accuracy.index import PerformanceIndex, performance_index
from polyad.accuracy.synthetic import add_noise, random_model
from polyad.algebra import Array, compute_squared_norm
from polyad.errors import InputError
from polyad.fitting.cp.constraints import ConstraintsByMode
from polyad.fitting.cp.plan import SOLVERS
from polyad.fitting.cp_fit.api import cp
from polyad.fitting.cp_fit.result import CPFit
from polyad.fitting.warning import without_fit_warnings
from polyad.models.cp import CPModel, as_cp_model
from polyad.models.layout import Layout
from polyad.solvers.constraints.vandermonde import VandermondeConstraint


def simulate(
    shape: Any,
    rank: int | None = None,
    *,
    constraints: ConstraintsByMode = None,
    snrs: Sequence[float] = (0, 10, 20, 30, 40),
    solvers: Sequence[str] = ("auto",),
    n_runs: int = 50,
    field: str = "real",
    congruence: float | None = None,
    max_iter: int = 1000,
    n_jobs: int | None = None,
    rng: checks.Seed = 0,
    progress: bool = False,
) -> pd.DataFrame:
    """Fit random or given CP models under noise, and score each fit against the true model.

    Each run draws a model, unless one is given, and new noise for each SNR. All solvers fit the
    same data. "auto" chooses its starts; the other solvers all use the same single random start.

    Args:
        shape: The size of each mode; or, without `rank`, the true model of every run.
        rank: The rank of the random models and of the fits.
        constraints: As in `cp`, for the fits and the bounds. They require a given model that
            satisfies them. The default is a fit's vandermonde constraints.
        snrs: The signal-to-noise ratios, in decibels.
        solvers: The solvers of `cp` to compare.
        n_runs: The number of runs.
        field: "real" or "complex".
        congruence: As in `random_model`.
        max_iter: As in `cp`.
        n_jobs: The number of processes, by default one for each core. Results do not depend on it.
        rng: A seed or a NumPy generator.
        progress: Whether to show a progress bar.

    Returns:
        A row for each solver, SNR and run, with the columns `solver`, `snr`, `run`, `exact_index`,
        `optimistic_index`, `bound` (the sum of the Cramér–Rao bounds), `error_n` and `bound_n` for
        each mode n, `relative_error`, `n_iter`, `status` and `proved`: whether `certify` proves
        the fit globally optimal. The mean of `proved` is the fraction of such runs. Each
        vandermonde mode n adds `angle_error_n`, the sum of the squared errors in the angles of its
        generators, and `angle_bound_n`.

    Example:
        >>> table = simulate((6, 6, 6), 2, snrs=[20, 40], n_runs=10, n_jobs=1)
        >>> means = table.groupby("snr")[["exact_index", "bound"]].mean()
        >>> bool((means.exact_index < 2 * means.bound).all())
        True
        >>> table.groupby("snr").proved.mean().to_dict()
        {20: 1.0, 40: 1.0}
    """
    solver_names = [solvers] if isinstance(solvers, str) else list(solvers)
    snr_values = checks.validate_finite_array("snrs", snrs).ravel().tolist()
    if not solver_names or not snr_values:
        raise InputError(
            "solvers and snrs must each list at least one value, but are "
            f"{solver_names} and {snr_values}."
        )
    for name in solver_names:
        checks.validate_choice("Each solver", name, ["auto", *SOLVERS])
    n_runs = checks.validate_integer("n_runs", n_runs)
    max_iter = checks.validate_integer("max_iter", max_iter)
    if n_jobs in (None, -1):
        n_workers = joblib.cpu_count()
    else:
        n_workers = checks.validate_integer("n_jobs", n_jobs)

    draw_model: Callable[..., CPModel]
    if rank is None:
        draw_model = partial(_get_fixed_model, _validate_true_model(shape, field, congruence))
        if constraints is None:
            constraints = get_vandermonde_constraints(shape)
    elif constraints:
        raise InputError(
            "constraints must be None with a shape and a rank, since random models are "
            "unconstrained. Pass a model that satisfies them: simulate(model, ...)."
        )
    else:
        draw_model = partial(random_model, shape, rank, field=field, congruence=congruence)
    # This validates the model and the constraints before any process starts.
    compute_cramer_rao_bounds(
        draw_model(rng=0), noise_variance=1, constraints=constraints, noise_covariance=None
    )
    design = _ExperimentDesign(draw_model, constraints, snr_values, solver_names, max_iter)

    run_rngs = checks.validate_rng(rng).spawn(n_runs)
    runs = joblib.Parallel(min(n_workers, n_runs), return_as="generator")(
        joblib.delayed(design.simulate_run)(run_index, run_rng)
        for run_index, run_rng in enumerate(run_rngs)
    )
    runs = track(runs, "Simulating", n_runs, console=Console(stderr=True), disable=not progress)
    records = [record for run_records in runs for record in run_records]
    records.sort(key=lambda record: (solver_names.index(record["solver"]), record["snr"]))
    return pd.DataFrame(records)


def _validate_true_model(fit_or_model: Any, field: str, congruence: float | None) -> CPModel:
    """Return the model passed to `simulate`, and reject options that apply to random models only.

    A fit with a noise covariance is rejected too, since the simulated noise is white.
    """
    model = as_cp_model("Without a rank, the first argument", fit_or_model)
    if field != "real" or congruence is not None:
        raise InputError(
            f"field={field!r} and congruence={congruence!r} apply only to random models. Omit "
            "both when you pass a model."
        )
    if getattr(fit_or_model, "noise_covariance", None):
        raise InputError(
            "simulate adds white noise, but the fit has a noise_covariance. Pass fit.model."
        )
    return model


def _get_fixed_model(model: CPModel, rng: checks.Seed) -> CPModel:
    """Return `model` and ignore `rng`: the replacement for `random_model` if a model is given."""
    return model


@dataclass(frozen=True)
class _ExperimentDesign:
    """The settings that all runs of `simulate` share. `draw_model(rng=...)` gives a true model."""

    draw_model: Callable[..., CPModel]
    constraints: ConstraintsByMode
    snrs: list[float]
    solvers: list[str]
    max_iter: int

    def simulate_run(self, run_index: int, rng: np.random.Generator) -> list[dict[str, Any]]:
        """Draw one true model, and return a row of `simulate`'s table for each SNR and solver."""
        true_model = self.draw_model(rng=rng)
        signal = true_model.to_tensor()
        signal_power = compute_squared_norm(signal) / signal.size
        layout = Layout.from_data(None, true_model.shape)
        # These bounds are for an SNR of 0 dB, and are proportional to the noise variance.
        column_bounds, angle_bounds = compute_cramer_rao_bounds(
            true_model, signal_power, self.constraints, noise_covariance=None
        )
        true_angles = {
            mode: VandermondeConstraint.from_layout(layout, mode).estimate_angles(
                true_model.factors[mode].T
            )
            for mode in angle_bounds
        }
        records = []
        for snr in self.snrs:
            X = add_noise(signal, snr, rng=rng)
            seed = int(rng.integers(2**32))
            noise_to_signal = 10 ** (-snr / 10)
            mode_bounds = column_bounds.sum(axis=1) * noise_to_signal
            for solver in self.solvers:
                fit = self._fit_model(X, true_model.rank, solver, seed)
                index = performance_index(true_model, fit)
                record = {"solver": solver, "snr": snr, "run": run_index}
                record |= _build_accuracy_columns(fit, X, index, mode_bounds)
                for mode, generators in fit.generators.items():
                    ratios = generators[index.permutation] * np.exp(-1j * true_angles[mode])
                    record[f"angle_error_{mode}"] = compute_squared_norm(np.angle(ratios))
                    record[f"angle_bound_{mode}"] = angle_bounds[mode].sum() * noise_to_signal
                records.append(record)
        return records

    def _fit_model(self, X: Array, rank: int, solver: str, seed: int) -> CPFit:
        """Fit CP without a ridge or warnings, from one random start unless `solver` is "auto"."""
        start_options: dict[str, Any] = {} if solver == "auto" else {"init": "random", "n_init": 1}
        return without_fit_warnings(cp)(
            X,
            rank,
            constraints=self.constraints,
            ridge=0,
            max_iter=self.max_iter,
            solver=solver,
            rng=seed,
            **start_options,
        )


def _build_accuracy_columns(
    fit: CPFit, X: Array, index: PerformanceIndex, mode_bounds: Array
) -> dict[str, Any]:
    """Return the columns of `simulate`'s table from `exact_index` to `proved`, for one fit to X.

    `index` compares `fit` with the true model. `mode_bounds`, of shape (d,), holds each mode's
    Cramér–Rao bounds summed over the components.
    """
    return {
        "exact_index": index.value,
        "optimistic_index": index.optimistic,
        "bound": mode_bounds.sum(),
        **{f"error_{mode}": error for mode, error in enumerate(index.per_mode)},
        **{f"bound_{mode}": bound for mode, bound in enumerate(mode_bounds)},
        "relative_error": fit.relative_error,
        "n_iter": fit.n_iter,
        "status": str(fit.status),
        "proved": bool(certify(fit, X).is_optimal),
    }
