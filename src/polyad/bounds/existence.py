"""The radius around a CP model within which components cannot diverge (see docs/proof.md)."""

from math import inf

import numpy as np

from polyad.algebra import EPS, compute_gram, compute_khatri_rao
from polyad.solvers.cp import Terms


def compute_closedness_radius(terms: Terms) -> float:
    """Return a distance from `terms` within which any limit of rank-R models has rank at most R.

    In the coordinates of the two best-conditioned factors, two linear combinations of the model's
    slices form a diagonal matrix pencil. As long as its eigenvalues are distinct, they determine
    those factors, and so keep every term bounded. The radius is the largest perturbation, in the
    Frobenius norm, that moves no eigenvalue by half their minimum chordal distance.

    Returns:
        The radius: infinite at rank 1, and about 0 if the eigenvalues are not separated. It is 0 if
        the model is a matrix, or fewer than two factors have independent columns.
    """
    rank = len(terms.weights)
    if rank == 1:
        return inf
    min_eigenvalues = [  # Lower bounds, which allow for rounding.
        np.linalg.eigvalsh(compute_gram(factor_t))[0] - 8 * rank**2 * EPS
        for factor_t in terms.factors_t
    ]
    *other_modes, second_mode, first_mode = np.argsort(min_eigenvalues)
    if not other_modes or min_eigenvalues[second_mode] <= 0:
        return 0.0
    slice_diagonals = terms.weights[:, None] * compute_khatri_rao(
        [terms.factors_t[mode] for mode in other_modes]
    )
    # Combine the slices so that the eigenvalues, as lines in the plane, are evenly spaced.
    angles = np.pi * np.arange(rank) / rank
    target_pairs = np.array([np.cos(angles), np.sin(angles)]).T
    coefficients = np.linalg.lstsq(slice_diagonals, target_pairs, rcond=1e-8)[0]
    eigenvalue_pairs = slice_diagonals @ coefficients
    pair_norms = np.linalg.norm(eigenvalue_pairs, axis=1)
    if not pair_norms.all():
        return 0.0
    cross_products = np.outer(*(eigenvalue_pairs.T / pair_norms))
    min_chordal_distance = (abs(cross_products - cross_products.T) + np.eye(rank)).min()
    inverse_sensitivity = (
        pair_norms.min()
        * np.sqrt(min_eigenvalues[first_mode] * min_eigenvalues[second_mode])
        / np.linalg.norm(coefficients)
    )
    return float(inverse_sensitivity * (min_chordal_distance - 1e-6) / 2)  # 1e-6 is for rounding.
