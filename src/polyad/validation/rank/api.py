"""`select_rank`: validate the arguments, and dispatch to a method of CP rank selection."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from typing import Any, NamedTuple

from polyad import checks
from polyad.errors import InputError
from polyad.fitting.cp.constraints import (
    ConstraintsByMode,
    parse_regularizers,
    validate_constraints,
)
from polyad.fitting.cp_fit.api import cp
from polyad.fitting.cp_fit.resolved_specification import ResolvedSpecification
from polyad.fitting.losses.names import LOSSES
from polyad.fitting.progress import show_progress_bar
from polyad.fitting.warning import without_fit_warnings
from polyad.problems.base import DataProblem
from polyad.problems.input_validation import validate_data
from polyad.solvers.constraints.base import Constraints
from polyad.tensors.inputs import as_tensor_input
from polyad.threads import thread_budget
from polyad.validation.fill_values import find_fill_value
from polyad.validation.groups import validate_groups
from polyad.validation.rank.choice import RankChoice, RankSearchContext
from polyad.validation.rank.evidence import DEFAULT_MAX_RANK, select_rank_by_evidence
from polyad.validation.rank.held_out import select_rank_by_held_out_error
from polyad.validation.rank.target import select_rank_by_target_error


class RankSelector(NamedTuple):
    """A method of rank selection.

    Attributes:
        select: Runs the method.
        default_max_rank: The highest rank that it considers if `max_rank` is None.
        supports_any_loss: Whether it works for losses other than least squares.
    """

    select: Callable[[RankSearchContext], RankChoice]
    default_max_rank: int
    supports_any_loss: bool = False


RANK_SELECTORS = {
    "replication": RankSelector(
        select_rank_by_evidence, default_max_rank=DEFAULT_MAX_RANK, supports_any_loss=True
    ),
    "held-out": RankSelector(select_rank_by_held_out_error, default_max_rank=30),
}
"""The method for each value of `criterion`."""

DEFAULT_MAX_RANK_FOR_TARGET = 100
"""The default `max_rank` with `max_relative_error`. It is high since that search bisects."""

MAX_FILL_RATIO = 1e6
"""The multiple of all other magnitudes above which least squares sees only the largest value."""


def select_rank(
    X: Any,
    *,
    constraints: ConstraintsByMode = None,
    loss: str = "squares",
    mode: int | str | None = None,
    groups: Any = None,
    criterion: str = "replication",
    max_rank: int | None = None,
    max_relative_error: float | None = None,
    mask: Any = None,
    entry_weights: Any = None,
    noise_covariance: Mapping[Any, Any] | None = None,
    rng: checks.Seed = 0,
    progress: bool = False,
) -> RankChoice:
    """Recommend a CP rank, and return it with its fit and the evidence for each rank.

    Components are added while each decreases the squared error by more than noise could. If the
    residual is then clearly white noise, that rank is selected. Otherwise it is the highest rank
    that halves of the samples reproduce, within a tolerance that grows with its gain over the next
    rank and with its residual. Ranks above 12 are fitted if a trial fit shows further components.

    With `max_relative_error`, error bounds exclude ranks, and fits find the lowest that meets it.

    Args:
        X: An array-like of order two or more.
        constraints: As in `cp`, except for `Fixed`. They apply to every fit.
        loss: As in `cp`. Only the default criterion supports a loss other than "squares".
        mode: The number or name of the sample mode. By default it is "sample", or else mode 0.
        groups: As in `bootstrap`. A group is never split between the halves.
        criterion: "replication" selects for interpretable components. "held-out" selects for
            prediction, by the error on entries held out in the pattern of the missing ones.
        max_rank: The highest rank to consider: by default 32, 30 if held-out, or 100 with a target.
        max_relative_error: A target for ‖X − M‖ / ‖X‖, where M is the model.
        mask: True where X was observed, or "stored".
        entry_weights: As in `cp`.
        noise_covariance: As in `cp`.
        rng: A seed or a NumPy generator.
        progress: Whether to show a progress bar.

    Raises:
        InputError: If no rank up to `max_rank` meets `max_relative_error`, or one value of X is
            over 1e6 times as large as all others, as an undeclared fill value is.

    Example:
        >>> import polyad
        >>> truth = polyad.random_model((20, 20, 20), 4, rng=0)
        >>> X = polyad.add_noise(truth.to_tensor(), snr=20, rng=1)
        >>> select_rank(X).rank, select_rank(X, max_relative_error=0.2).rank
        (4, 4)
    """
    selector = _resolve_selector(criterion, max_relative_error)
    loss_type = LOSSES[checks.validate_choice("loss", loss, LOSSES)]
    if not (loss_type.is_least_squares or selector.supports_any_loss):
        raise InputError(
            'max_relative_error and criterion="held-out" require loss="squares", '
            f"got loss={loss!r}."
        )
    if noise_covariance and criterion == "held-out":
        raise InputError(
            'criterion="held-out" cannot be used with noise_covariance: correlated entries cannot '
            "be held out independently. Use the default criterion."
        )
    if groups is not None and (criterion != "replication" or max_relative_error is not None):
        raise InputError(
            'groups must be None with max_relative_error or criterion="held-out", which do not '
            "split the samples."
        )
    if max_rank is None:
        max_rank = selector.default_max_rank
    max_rank = checks.validate_integer("max_rank", max_rank)
    generator = checks.validate_rng(rng)

    with (
        thread_budget.acquire_threads(),
        show_progress_bar("Choosing the rank", progress) as report_progress,
    ):
        tensor_input = as_tensor_input(X)
        data = validate_data(tensor_input, mask, entry_weights).whiten(noise_covariance)
        fill_value = find_fill_value(tensor_input, mask, entry_weights)
        if fill_value and fill_value.ratio > MAX_FILL_RATIO:
            raise InputError(f"X seems to hold a fill value: {fill_value.format_description()}.")
        regularizers = parse_regularizers(constraints, data.layout)
        all_constraints = chain(*regularizers.values())
        if any(constraint.fixed_factor_t is not None for constraint in all_constraints):
            raise InputError(
                "constraints must not contain Fixed: a Fixed factor sets the rank, so there is "
                "none to select. Call cp instead."
            )
        bound_loss = loss_type.from_data(data)

        @cache
        def get_specification(rank: int) -> ResolvedSpecification:
            """Return the loss and the constraints, validated for `rank`."""
            rank_constraints = validate_constraints(regularizers, data, rank, "auto")
            return ResolvedSpecification(rank_constraints, loss=bound_loss)

        rank_one_constraints = get_specification(1).constraints
        bound_loss.require_supported_options(rank_one_constraints)
        fit_rank = partial(
            without_fit_warnings(cp),
            tensor_input,
            constraints=constraints,
            loss=loss,
            rng=rng,
            mask=mask,
            entry_weights=entry_weights,
            noise_covariance=noise_covariance,
        )
        search = RankSearchContext(
            data=data,
            fit_rank=fit_rank,
            get_specification=get_specification,
            max_rank=min(max_rank, _compute_rank_limit(data.problem, rank_one_constraints)),
            requested_max_rank=max_rank,
            mode=data.layout.resolve_sample_mode(mode),
            rng=generator,
            groups=validate_groups(groups, data.layout, data.layout.resolve_sample_mode(mode)),
            report_progress=report_progress,
            has_bounds=loss_type.is_least_squares,
        )
        choice = selector.select(search)
    if fill_value and not bound_loss.discounts_outliers:
        return replace(choice, doubts=(fill_value.format_description(), *choice.doubts))
    return choice


def _resolve_selector(criterion: str, max_relative_error: float | None) -> RankSelector:
    """Return the search for `max_relative_error` if there is one, or else that of `criterion`."""
    selector = RANK_SELECTORS[checks.validate_choice("criterion", criterion, RANK_SELECTORS)]
    if max_relative_error is None:
        return selector
    if criterion != "replication":
        raise InputError(
            "Give either max_relative_error or criterion, not both: got "
            f"max_relative_error={max_relative_error!r} and criterion={criterion!r}."
        )
    target = checks.validate_fraction("max_relative_error", max_relative_error)
    select = partial(select_rank_by_target_error, max_relative_error=target)
    return RankSelector(select, DEFAULT_MAX_RANK_FOR_TARGET)


def _compute_rank_limit(problem: DataProblem, constraints: Constraints) -> int:
    """Return the highest useful CP rank for the shape of `problem`.

    One component per fibre along the longest mode fits any tensor exactly, and an orthogonal factor
    has at most as many columns as rows.
    """
    fiber_count = problem.size // max(problem.shape)
    orthogonal_mode_sizes = [
        problem.shape[mode]
        for mode, constraint in constraints.items()
        if constraint.enforces_orthogonality
    ]
    return min([fiber_count, *orthogonal_mode_sizes])
