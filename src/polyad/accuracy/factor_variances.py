"""Cramér–Rao variances of a CP model's unit-norm factors, for noise of variance 1."""

from collections.abc import Mapping, Sequence

import numpy as np

from polyad.accuracy.fisher_information import (
    INFORMATION_RIDGE,
    FisherInformation,
    compute_constrained_covariance_root,
    invert_information,
)
from polyad.algebra import (
    Array,
    compute_gram,
    compute_hadamard_gram,
    compute_lq_triangle,
    normalize_rows,
)
from polyad.solvers.constraints.base import Constraints
from polyad.solvers.cp import Terms

MAX_PARAMETERS = 4000  # The largest order of an information matrix that is inverted by default.
MAX_ARRAY_ELEMENTS = 4e7  # The most elements in an intermediate array.


def compute_entry_variances(
    terms: Terms,
    entry_weights: Array,
    constraints: Constraints,
    covariance_roots: Mapping[int, Array],
) -> list[Array] | None:
    """Return the Cramér–Rao bound on the variance of each entry of the unit-norm factors.

    The longest unconstrained mode is eliminated by a Schur complement. An unidentifiable direction
    has a variance of the order of 1/`INFORMATION_RIDGE`.

    Args:
        terms: A model whose component weights are all non-zero.
        entry_weights: The weight of each entry, with size 1 in modes along which it is constant.
        constraints: The constraint of each mode. Only equality constraints change the bound.
        covariance_roots: For each whitened mode, the (Iₙ, Iₙ) square root of its noise covariance.
            The variances are those of the factor after multiplication by it and renormalization.

    Returns:
        An (R, Iₙ) array for each mode, or None above `MAX_PARAMETERS` or `MAX_ARRAY_ELEMENTS`.
    """
    equality_constraints = {n: c for n, c in constraints.items() if c.is_equality}
    bases = _compute_enclosing_bases(terms.factors_t, entry_weights, equality_constraints)
    factors_t = [f @ bases[n].conj() if n in bases else f for n, f in enumerate(terms.factors_t)]
    modes = range(len(factors_t))
    free_modes = [n for n in modes if n not in equality_constraints and n not in covariance_roots]
    eliminated_mode = max(free_modes, key=lambda n: factors_t[n].size, default=None)
    remaining = {n: factors_t[n] for n in modes if n != eliminated_mode}

    is_complex = factors_t[0].dtype.kind == "c"
    n_parameters = sum(f.size for f in remaining.values()) * (2 if is_complex else 1)
    n_elements = n_parameters * max(factor_t.size for factor_t in terms.factors_t)
    if n_parameters > MAX_PARAMETERS or n_elements > MAX_ARRAY_ELEMENTS:
        return None

    magnitudes = abs(terms.weights)[:, None]
    relative_magnitudes = magnitudes[..., None] / magnitudes.max()
    tangents = {
        n: relative_magnitudes * constraint.compute_tangents(terms.factors_t[n])
        for n, constraint in equality_constraints.items()
    }
    tangents |= {n: basis.conj().T @ tangents[n] for n, basis in bases.items()}

    mean_weight = entry_weights.mean()
    information = FisherInformation(factors_t, entry_weights / mean_weight)
    variances: dict[int, Array] = {}
    if eliminated_mode is None:
        matrix = information.to_matrix(scale_mode=0)
    else:
        matrix, slice_covariances, regression = information.eliminate_mode(
            eliminated_mode, INFORMATION_RIDGE
        )
        conditional_variances = slice_covariances.diagonal(0, 1, 2).real.T
        variances[eliminated_mode] = propagate_variances_through_normalization(
            factors_t[eliminated_mode], conditional_variances
        )
    root = compute_constrained_covariance_root(matrix, remaining, tangents, INFORMATION_RIDGE)
    mode_roots = dict(zip(remaining, split_by_mode(root, [*remaining.values()]), strict=True))
    if eliminated_mode is not None:
        mode_roots[eliminated_mode] = (regression @ root).reshape(
            *factors_t[eliminated_mode].shape, -1
        )

    for mode, projected_root in mode_roots.items():
        factor_t = terms.factors_t[mode]
        mode_root = bases[mode] @ projected_root if mode in bases else projected_root
        if mode in covariance_roots:
            factor_t, norms = normalize_rows(factor_t @ covariance_roots[mode].T)
            mode_root = covariance_roots[mode] @ mode_root / norms[:, None, None]
        variances[mode] = variances.get(mode, 0) + compute_tangential_variances(factor_t, mode_root)
    return [variances[mode] / (float(mean_weight) * magnitudes**2) for mode in modes]


def _compute_enclosing_bases(
    factors_t: Sequence[Array], entry_weights: Array, equality_constraints: Constraints
) -> dict[int, Array]:
    """Return an orthonormal (Iₙ, Kₙ) basis for each constrained mode that can be compressed.

    The basis spans the factor and its feasible perturbations. Compression preserves the Fisher
    information only if `entry_weights` is constant along the mode.
    """
    bases = {}
    for mode, constraint in equality_constraints.items():
        if entry_weights.shape[mode] == 1:
            basis = constraint.compute_enclosing_basis(factors_t[mode])
            if basis is not None:
                bases[mode] = basis
    return bases


def compute_column_variances(
    terms: Terms, constraints: Constraints, covariance_roots: Mapping[int, Array]
) -> Array | None:
    """Return the (d, R) sums of `compute_entry_variances` over each column, for complete data.

    Modes without whitening, and with no equality constraint but fixed columns, are compressed by
    QR to at most R slices, so the cost hardly depends on their sizes. The result is None if the
    compressed model is still too large.
    """
    free_masks = {
        n: np.asarray(~c.fixed_factor_t.any(axis=1))
        for n, c in constraints.items()
        if c.fixed_factor_t is not None
    }
    equality_modes = {n for n, c in constraints.items() if c.is_equality}
    uncompressed_modes = {*covariance_roots, *(equality_modes - set(free_masks))}
    compressed = [
        f if n in uncompressed_modes else compute_lq_triangle(f)
        for n, f in enumerate(terms.factors_t)
    ]
    entry_weights = np.ones((1,) * len(compressed))
    variances = compute_entry_variances(
        Terms(terms.weights, compressed), entry_weights, constraints, covariance_roots
    )
    if variances is None:
        return None
    in_span = np.array([mode_variances.sum(axis=1) for mode_variances in variances])
    out_of_span = compute_out_of_span_variances(
        terms.factors_t, compressed, INFORMATION_RIDGE, free_masks
    )
    return np.asarray(in_span + out_of_span / abs(terms.weights) ** 2)


def compute_out_of_span_variances(
    factors_t: Sequence[Array],
    compressed: Sequence[Array],
    ridge: float,
    free_masks: Mapping[int, Array] | None = None,
) -> Array:
    """Return the (d, R) variances of the columns in the dimensions that compression removed.

    For complete data those dimensions are decoupled from all other parameters. Each has the
    information Hₙ, the entrywise product of the other modes' Gram matrices.

    Args:
        factors_t: The transposed unit-norm factors, of shapes (R, Iₙ).
        compressed: The same factors in orthonormal bases of their spans.
        ridge: As in `invert_information`. The null space of Hₙ contributes nothing.
        free_masks: For each mode with fixed columns, an (R,) mask of the others.
    """
    grams = [compute_gram(factor_t) for factor_t in compressed]
    variances = np.zeros((len(grams), len(grams[0])))
    for mode, factor_t in enumerate(factors_t):
        n_removed = factor_t.shape[1] - compressed[mode].shape[1]
        is_free = (free_masks or {}).get(mode, np.ones(len(factor_t), bool))
        if n_removed and is_free.any():
            information = compute_hadamard_gram(grams, skip_mode=mode)[np.ix_(is_free, is_free)]
            # Hₙ has order R, so its rounding error is below that of the whole information matrix.
            root = invert_information(information, ridge=ridge, rtol=1e-15).root
            variances[mode, is_free] = n_removed * np.vecdot(root, root).real
    return variances


def split_by_mode(matrix: Array, factors_t: Sequence[Array]) -> list[Array]:
    """Split a (P, K) matrix with a row for each factor entry into an (R, Iₙ, K) array per mode."""
    blocks = np.split(matrix, np.cumsum([factor_t.size for factor_t in factors_t])[:-1])
    return [
        block.reshape(*factor_t.shape, matrix.shape[1])
        for block, factor_t in zip(blocks, factors_t, strict=True)
    ]


def compute_tangential_variances(factor_t: Array, covariance_root: Array) -> Array:
    """Return the (R, I) variances of a unit-norm factor, without the error along each column.

    `covariance_root`, of shape (R, I, K), is that of `factor_t`. It is overwritten.
    """
    covariance_root -= factor_t[..., None] * np.vecmat(factor_t, covariance_root)[:, None]
    return np.asarray(np.vecdot(covariance_root, covariance_root).real)


def propagate_variances_through_normalization(factor_t: Array, variances: Array) -> Array:
    """Return the (R, I) variances of a factor's entries after its columns are renormalized.

    To first order that is the diagonal of P·diag(v)·P, with P = I − aaᴴ, for each unit-norm row a
    of `factor_t` and the `variances` v of its independent errors. Both have shape (R, I).
    """
    squares = abs(factor_t) ** 2
    radial_variances = (squares * variances).sum(axis=1, keepdims=True)
    return np.asarray(np.maximum((1 - 2 * squares) * variances + squares * radial_variances, 0))
