"""`bootstrap`: validate the arguments, and dispatch on the type of the fit."""

from functools import singledispatch
from typing import Any

from polyad import checks
from polyad.errors import InputError
from polyad.fitting.parafac2.result import Parafac2Fit
from polyad.models.cp import as_cp_model
from polyad.problems.input_validation import validate_data_for_model
from polyad.problems.parafac2 import SCORES_MODE
from polyad.threads import thread_budget
from polyad.validation.groups import validate_groups
from polyad.validation.resampling.cp import bootstrap_cp
from polyad.validation.resampling.intervals import RandomGenerators
from polyad.validation.resampling.parafac2 import Parafac2Resampler, bootstrap_parafac2
from polyad.validation.resampling.result import Bootstrap


def bootstrap(
    fit: Any,
    X: Any,
    *,
    mode: int | str | None = None,
    groups: Any = None,
    level: float = 0.95,
    n_resamples: int = 200,
    mask: Any = None,
    entry_weights: Any = None,
    rng: checks.Seed = 0,
    progress: bool = False,
) -> Bootstrap:
    """Return confidence intervals for a fit's loadings and scores, by the bootstrap (Efron 1979).

    Groups of samples are drawn with replacement. Each resample is refitted from the fit, with its
    constraints, and aligned to it by the exact performance index. An interval is the estimate ± a
    Student's t quantile times the standard error. A score's variance has two parts: that from the
    uncertainty of the loadings, and that from the noise in its sample, by White's sandwich formula.
    The noise may be heteroscedastic and correlated within a sample, though for PARAFAC2 only along
    the mode that shifts. Under a ridge, an interval is that of the unpenalized fit, extended to
    contain the estimate, and the standard error includes the bias.

    Args:
        fit: A CP fit, or a model that is a least-squares fit. Of a PARAFAC2 fit, the scores and the
            loadings get intervals, and those of mode 1 are NaN.
        X: The data that it was fitted to.
        mode: The number or name of the sample mode. By default it is "sample", or else mode 0.
        groups: The group of each sample, such as the subject of a technical replicate: an array; a
            Series, `DataArray` or mapping, which is aligned by label; or the name of a coordinate.
            By default, samples whose residuals are near copies form a group.
        level: The confidence level: the probability that an interval contains its true value.
        n_resamples: The number of resamples to refit.
        mask: True where X was observed.
        entry_weights: As in `cp`. Required if the fit was made with them.
        rng: A seed or a NumPy generator.
        progress: Whether to show a progress bar.

    Raises:
        InputError: If there are not at least two more groups than components.

    Example:
        >>> import polyad
        >>> truth = polyad.random_model((30, 15, 10), 2, rng=0)
        >>> X = polyad.add_noise(truth.to_tensor(), snr=20, rng=1)
        >>> intervals = bootstrap(polyad.cp(X, 2), X, n_resamples=50)
        >>> intervals.lower[1].shape, bool(intervals.standard_errors[1].max() < 0.02)
        ((15, 2), True)
    """
    n_resamples = checks.validate_integer("n_resamples", n_resamples, 2)
    generator = checks.validate_rng(rng)
    if checks.validate_fraction("level", level) == 0:
        raise InputError(f"level must be above 0, such as 0.95, got {level!r}.")
    rngs = generator.spawn(n_resamples)
    return _resample_fit(fit, X, mode, groups, mask, entry_weights, level, rngs, progress)


@singledispatch
def _resample_fit(
    fit: Any,
    X: Any,
    mode: int | str | None,
    groups: Any,
    mask: Any,
    entry_weights: Any,
    level: float,
    rngs: RandomGenerators,
    progress: bool,
) -> Bootstrap:
    """Run `bootstrap` with one resample per generator in `rngs`. The default is for a CP model."""
    model = as_cp_model("fit", fit)
    with thread_budget.acquire_threads():
        data = validate_data_for_model(fit, model.shape, X, mask, entry_weights)
        data = data.to_coordinate_format_if_faster()
        sample_mode = data.layout.resolve_sample_mode(mode)
        sample_groups = validate_groups(groups, data.layout, sample_mode)
        return bootstrap_cp(fit, model, data, sample_mode, sample_groups, level, rngs, progress)


@_resample_fit.register(Parafac2Fit)
def _resample_parafac2_fit(
    fit: Parafac2Fit,
    X: Any,
    mode: int | str | None,
    groups: Any,
    mask: Any,
    entry_weights: Any,
    level: float,
    rngs: RandomGenerators,
    progress: bool,
) -> Bootstrap:
    """Run `bootstrap` for a PARAFAC2 fit, whose samples are its unweighted slices."""
    if entry_weights is not None:
        raise InputError("entry_weights must be None for a PARAFAC2 fit, which has no weights.")
    if fit.layout.resolve_mode(mode or 0) != SCORES_MODE:
        raise InputError(f"A PARAFAC2 fit is resampled along mode 0 only, got mode={mode!r}.")
    with thread_budget.acquire_threads():
        return bootstrap_parafac2(
            fit, Parafac2Resampler(fit, X, mask, groups), level, rngs, progress
        )
