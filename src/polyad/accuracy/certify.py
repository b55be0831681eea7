"""`certify`: compute the certificate of a CP or Tucker model."""

from math import inf
from typing import Any, overload

import numpy as np

from polyad.accuracy.certificate import Certificate
from polyad.accuracy.identifiability import IdentifiabilityAnalysis
from polyad.accuracy.uniqueness import RankTolerances, check_uniqueness
from polyad.algebra import EPS, Array, compute_gram, compute_hadamard_gram, compute_max_off_diagonal
from polyad.bounds.lower import compute_cp_optimality_proof
from polyad.bounds.optimality import (
    ErrorMeasurement,
    OptimalityCertificate,
    TuckerCertificate,
    measure_tucker_error,
)
from polyad.errors import InputError
from polyad.fitting.cp_fit.resolved_specification import ResolvedSpecification
from polyad.fitting.losses.base import with_noise
from polyad.fitting.specification import get_specification
from polyad.fitting.tucker.result import TuckerFit
from polyad.models.cp import as_cp_model, validate_unit_terms
from polyad.models.tucker import TuckerModel, as_tucker_model
from polyad.problems.input_validation import validate_data_for_model
from polyad.problems.validated_data import ValidatedData
from polyad.solvers.cp import Terms
from polyad.solvers.degeneracy import find_degenerate_groups
from polyad.threads import thread_budget


@overload
def certify(
    model: TuckerFit | TuckerModel,
    X: Any,
    *,
    mask: Any = None,
    entry_weights: Any = None,
    tighten: bool = False,
) -> TuckerCertificate: ...


@overload
def certify(
    model: Any, X: Any = None, *, mask: Any = None, entry_weights: Any = None, tighten: bool = False
) -> Certificate: ...


def certify(
    model: Any, X: Any = None, *, mask: Any = None, entry_weights: Any = None, tighten: bool = False
) -> OptimalityCertificate:
    """Report a CP model's coherences, conditioning, uniqueness and degeneracy.

    Uniqueness is proved by Kruskal's condition Σ kₙ ≥ 2R + d − 1, with a margin for rounding
    error. Columns count as parallel or dependent only if they are so to within rounding error.

    With X, the certificate also bounds the gap between the model's error and the minimum for its
    rank, and reports which components the data determines. For a Tucker model it reports only
    that gap.

    Args:
        model: A fit, a model, a `(weights, factors)` pair or a pyttb ktensor; or a Tucker fit, a
            Tucker model or a `(core, factors)` pair.
        X: The data that `model` was fitted to. With missing values the gap is wider.
        mask: True where X was observed.
        entry_weights: As in `cp`. Required if the fit was made with them.
        tighten: Whether to narrow the gap by the split bound, as in `cp_bounds`.

    Raises:
        InputError: If a column is zero or not finite, or if X is omitted for a Tucker model or
            with `tighten`.

    Example:
        >>> certify((None, [np.eye(2)] * 3)).unique
        True
        >>> certify((None, [np.eye(2), np.eye(2), np.ones((2, 2))])).unique
        False
    """
    if tighten and X is None:
        raise InputError("tighten=True bounds the error on the data, so it needs X, but X is None.")
    tucker_model = as_tucker_model(model)
    if tucker_model is None:
        return _certify_cp_model(model, X, mask, entry_weights, tighten=tighten)
    if X is None:
        raise InputError(
            "A Tucker model is never unique, so only its error can be certified: pass X."
        )
    with thread_budget.acquire_threads():
        data = validate_data_for_model(model, tucker_model.shape, X, mask, entry_weights)
        measurement = measure_tucker_error(tucker_model, data, tighten=tighten)
    return TuckerCertificate(tucker_model.shape, measurement, tucker_model.ranks)


def _certify_cp_model(
    fit_or_model: Any, X: Any, mask: Any, entry_weights: Any, *, tighten: bool
) -> Certificate:
    """Compute the certificate of a CP model from the unvalidated arguments of `certify`."""
    model = as_cp_model("model", fit_or_model)
    specification = get_specification(fit_or_model, model)
    with thread_budget.acquire_threads():
        weights, factors_t = validate_unit_terms("model", model)
        grams = [compute_gram(factor_t) for factor_t in factors_t]
        component_gram = compute_hadamard_gram(grams)
        condition_number = _compute_condition_number(component_gram)

        uniqueness = check_uniqueness(weights, factors_t, RankTolerances.from_epsilon(model.eps))
        unique = uniqueness.unique
        reason = uniqueness.reason
        if unique is False and specification.generator_modes and weights.all():
            unique = None
            reason += ", but the vandermonde constraint may forbid that"

        degenerate_groups = find_degenerate_groups(weights, component_gram)
        measurement = None
        identifiability = None
        if X is not None:
            data = validate_data_for_model(fit_or_model, model.shape, X, mask, entry_weights)
            scaled_factors_t = data.to_problem_factors(weights, factors_t)
            terms = Terms.of(scaled_factors_t)
            resolved_specification = ResolvedSpecification.from_fit(fit_or_model, data)
            if not data.is_complete:
                degenerate_groups = terms.find_diverging_groups(data.problem)
            if specification.is_least_squares:
                squared_error = data.problem.compute_loss(scaled_factors_t)
                measurement = _measure_optimality_gap(
                    data, scaled_factors_t, squared_error, tighten=tighten
                )
                linearized = with_noise(data.problem, terms, squared_error)
                identifiability = IdentifiabilityAnalysis(linearized, terms, resolved_specification)
            else:
                identifiability = IdentifiabilityAnalysis(
                    resolved_specification.loss.linearised(data.problem, terms),
                    terms,
                    resolved_specification,
                )
        if not degenerate_groups:
            # A ridge suppresses the cancellation, so use the groups that the fit recorded.
            degenerate_groups = getattr(fit_or_model, "degenerate_components", ())
    return Certificate(
        shape=model.shape,
        measurement=measurement,
        rank=model.rank,
        coherences=tuple(map(compute_max_off_diagonal, grams)),
        closest_pairs=tuple(map(_find_closest_pair, grams)) if model.rank > 1 else (),
        component_coherence=compute_max_off_diagonal(component_gram),
        condition_number=condition_number,
        kruskal_ranks=uniqueness.kruskal_ranks,
        kruskal_ranks_are_exact=uniqueness.kruskal_ranks_are_exact,
        unique=unique,
        reason=reason,
        degenerate_components=degenerate_groups,
        loss=specification.loss,
        is_least_squares=specification.is_least_squares,
        _identifiability=identifiability,
    )


def _measure_optimality_gap(
    data: ValidatedData, factors_t: list[Array], squared_error: float, *, tighten: bool
) -> ErrorMeasurement:
    """Return a CP model's error together with a lower bound on the minimum for its rank.

    `factors_t`, of shapes (R, Iₙ), include the weights. They and their `squared_error` are in the
    units of `data.problem`. `tighten` adds the split bound.
    """
    proof = compute_cp_optimality_proof(data.problem, factors_t, squared_error, tighten=tighten)
    return ErrorMeasurement.from_squared_errors(data, squared_error, proof, tighten)


def _compute_condition_number(gram: Array) -> float:
    """Return λ_max/λ_min of an (R, R) Gram matrix of unit vectors, or infinity if λ_min ≤ R·ε."""
    eigenvalues = np.linalg.eigvalsh(gram)
    if eigenvalues[0] > len(gram) * EPS:
        return float(eigenvalues[-1] / eigenvalues[0])
    return inf


def _find_closest_pair(gram: Array) -> tuple[int, int]:
    """Return the indices p < q of the largest off-diagonal |`gram`[p, q]|, for an order ≥ 2."""
    row_indices, column_indices = np.triu_indices(len(gram), k=1)
    index = abs(gram[row_indices, column_indices]).argmax()
    return int(row_indices[index]), int(column_indices[index])
