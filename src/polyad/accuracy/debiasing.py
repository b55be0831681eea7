"""Removal of the separation that noise causes between the estimated columns of a factor.

Noise separates two estimated columns that are truly equal, so the Cramér–Rao bound at the estimate
is finite although the components are not identifiable.
"""

import numpy as np
import scipy

from polyad.accuracy.fisher_information import INFORMATION_RIDGE, invert_slice_blocks
from polyad.algebra import Array, compute_gram, compute_hadamard_gram, normalize_rows
from polyad.models.common import compute_phases
from polyad.solvers.cp import Terms

# The noise in a Gram matrix is removed up to its mean plus this many standard deviations.
MARGIN_STANDARD_DEVIATIONS = 3
# Two columns count as equal if their distance is below √dof plus this, in units of the noise of one
# degree of freedom. It is wide because a fit chooses the mixing that separates them the most.
EQUAL_COLUMN_MARGIN = 5
# Columns with a lower congruence are distinct, however wide that margin is.
MIN_EQUAL_CONGRUENCE = 0.95
# A column of which a larger fraction is noise is left as it is. Subtraction would leave only its
# projection on the other columns, which would then seem to share its profile.
MAX_DEBIASED_NOISE_FRACTION = 0.5


def compute_slice_covariances(
    terms: Terms, entry_weights: Array | None, mode: int, is_free: Array
) -> Array:
    """Return the covariance of each slice of a unit-norm factor, given the other modes' factors.

    Args:
        terms: A model with R non-zero weights. The noise is white, of variance 1.
        entry_weights: The weight of each entry, with size 1 in modes along which it is constant.
            None stands for complete, unweighted data.
        mode: The mode of the factor, of size I.
        is_free: An (R,) mask of its fitted columns. The others have zero variance.

    Returns:
        An array of shape (I, R, R), or (1, R, R) if all slices have the same covariance.
    """
    rank = len(terms.weights)
    order = len(terms.factors_t)
    ridge = INFORMATION_RIDGE
    if entry_weights is None:
        grams = compute_hadamard_gram([*map(compute_gram, terms.factors_t)], skip_mode=mode)[None]
    else:
        operands: list[object] = [entry_weights, range(order)]
        for n, factor_t in enumerate(terms.factors_t):
            if n != mode:
                products = (factor_t.conj()[:, None] * factor_t).reshape(rank**2, -1)
                if entry_weights.shape[n] == 1:
                    products = products.sum(axis=1, keepdims=True)
                operands += [products, [order, n]]
        grams = np.einsum(*operands, [mode, order], optimize=True).reshape(-1, rank, rank)  # type: ignore[call-overload]
        ridge *= float(entry_weights.mean())
    is_free_pair = np.outer(is_free, is_free)
    covariances = invert_slice_blocks(grams * is_free_pair, ridge) * is_free_pair
    return np.asarray(covariances / np.outer(terms.weights, terms.weights))


def debias_factor(factor_t: Array, slice_covariances: Array, pair_inflations: Array) -> Array:
    """Return a nearby factor whose Gram matrix is that of `factor_t` minus its noise.

    The noise is the sum of `slice_covariances`, with the margin of a χ² variable that has the
    effective number of slices as its degrees of freedom. Negative eigenvalues are clipped at zero.
    Columns whose distance is within the noise are then made equal.

    Args:
        factor_t: The transposed unit-norm factor, of shape (R, I), as is the result.
        slice_covariances: (I, R, R), or (1, R, R) if shared: the covariance of each slice's error.
        pair_inflations: (R, R): the factor by which correlation reduces the number of independent
            slices, in the difference of two columns.
    """
    rank, size = factor_t.shape
    slice_variances = np.broadcast_to(slice_covariances.diagonal(0, 1, 2).real, (size, rank))
    column_variances = slice_variances.sum(axis=0)
    is_debiased = (column_variances > 0) & (column_variances < MAX_DEBIASED_NOISE_FRACTION)
    if rank == 1 or not is_debiased.any():
        return factor_t
    fractions = slice_variances[:, is_debiased] / column_variances[is_debiased]
    pair_dof = np.maximum(1 / (pair_inflations * (fractions**2).sum(axis=0).max()), 1)
    margin = 1 + MARGIN_STANDARD_DEVIATIONS * (2 / pair_dof.min()) ** 0.5
    is_debiased = margin * column_variances < MAX_DEBIASED_NOISE_FRACTION
    is_debiased_pair = np.outer(is_debiased, is_debiased)
    noise = size * slice_covariances.mean(axis=0) * is_debiased_pair
    gram = factor_t @ factor_t.conj().T

    eigenvalues, eigenvectors = np.linalg.eigh(gram - margin * noise)
    gram_root = eigenvectors * np.sqrt(np.maximum(eigenvalues, 0)) @ eigenvectors.conj().T
    left, _, right = np.linalg.svd(factor_t, full_matrices=False)
    debiased_factor_t, _ = normalize_rows(gram_root @ left @ right)

    # Clipping leaves two equal columns apart by their noise along the other columns.
    phases = compute_phases(gram)
    pair_margins = (1 + EQUAL_COLUMN_MARGIN / np.sqrt(pair_dof)) ** 2
    max_squared_distances = pair_margins * compute_squared_distances(noise, phases)
    is_within_noise = compute_squared_distances(gram, phases) < max_squared_distances
    is_equal = is_debiased_pair & is_within_noise & (abs(gram) > MIN_EQUAL_CONGRUENCE)
    _, labels = scipy.sparse.csgraph.connected_components(is_equal, directed=False)
    first_indices = np.equal.outer(labels, labels).argmax(axis=1)
    return np.asarray(debiased_factor_t[first_indices] * phases[range(rank), first_indices, None])


def compute_squared_distances(gram: Array, phases: Array) -> Array:
    """Return the (R, R) squared distances between vectors with this Hermitian `gram`.

    The vectors of each pair are first aligned by the unit multiplier in the (R, R) `phases`.
    """
    squared_norms = gram.diagonal().real
    return np.asarray(np.add.outer(squared_norms, squared_norms) - 2 * (gram * phases.conj()).real)
