"""The inequality on which the split bound and the optimality proof rest (see docs/proof.md).

Take linear maps Lₙ from tensors to matrices, with Σ ‖LₙT‖² ≤ ‖T‖², such that rank(LₙT) ≤ rₙ for
every model T. For any matrices Yₙ, called parts, with Σ Lₙ*(Yₙ) = X,

    ‖X − T‖² ≥ ‖X‖² − Σ sₙ²,

where sₙ², the *retained squared norm* of Yₙ, is the sum of its rₙ largest squared singular values.
"""

from collections.abc import Sequence

import numpy as np

from polyad.algebra import EPS, Array
from polyad.bounds.spectra import compute_rounding_slack
from polyad.tensors.protocol import Tensor

GAP_RTOL = 2e-6
"""A lower bound within this fraction of a model's squared error closes the gap, and ends a search.

It is well below `optimality.MAX_OPTIMAL_GAP`, under which a model is reported as optimal.
"""


def bound_retained_squared_norm(part: Tensor, modes: Sequence[int], rank: int) -> float:
    """Return an upper bound on the sum of the `rank` largest squared singular values of a matrix.

    The matrix is the unfolding of `part` whose rows run over `modes`. The bound is ‖part‖² minus
    the computed tail, plus the certified error of that tail.
    """
    subspace = part.compute_certified_subspace(modes, rank)
    retained_squared_norm = max(part.squared_norm - subspace.compute_tail_sum(rank), 0)
    return retained_squared_norm + subspace.compute_tail_error_bound(rank)


def bound_leading_eigenvalue_sum(
    gram: Array, rank: int, summation_length: int, squared_norm: float
) -> float:
    """Return the sum of the `rank` largest eigenvalues of `gram`, plus a bound on rounding error.

    Args:
        gram: A Hermitian matrix, of which only the lower triangle is read.
        rank: The number of eigenvalues to sum.
        summation_length: The number of products that were summed for each entry of `gram`.
        squared_norm: The squared norm of the operands of those products.
    """
    rounding_error = 2 * EPS * (summation_length + len(gram) + 8) * squared_norm
    return float(np.linalg.eigvalsh(gram)[-rank:].sum()) + rounding_error


def compute_error_lower_bound(
    tensor: Tensor, retained_squared_norm: float, growth_factor: float = 1.0
) -> float:
    """Return the bound ‖X‖² − Σ sₙ² on the squared error, less an allowance for rounding.

    Args:
        tensor: The data X.
        retained_squared_norm: An upper bound on Σ sₙ². If it is large, the result is negative.
        growth_factor: The norm of the terms from which the parts were computed, relative to ‖X‖.
            It multiplies the allowance.
    """
    rounding_slack = growth_factor * compute_rounding_slack(tensor)
    return tensor.squared_norm - retained_squared_norm - rounding_slack
