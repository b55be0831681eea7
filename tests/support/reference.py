"""Slow reference definitions, written with einsum and SVDs, to test polyad against."""

from functools import reduce

import numpy as np

import polyad


def as_double(array):
    """Return the array as float64, or as complex128 if it is complex."""
    return np.asarray(array, np.result_type(np.asarray(array).dtype, np.float64))


def build_cp_tensor(weights, factors):
    """Return the dense tensor of a CP model with weights (R,) and factors (I_n, R)."""
    order = len(factors)
    operands = []
    for mode, factor in enumerate(factors):
        operands += [as_double(factor), [mode, order]]
    return np.einsum(as_double(weights), [order], *operands, range(order), optimize=True)


def build_tucker_tensor(core, factors):
    """Return the core multiplied in each mode n by factors[n], of shape (I_n, R_n)."""
    tensor = as_double(core)
    for mode, factor in enumerate(factors):
        tensor = np.moveaxis(np.tensordot(as_double(factor), tensor, (1, mode)), 0, mode)
    return tensor


def unfold(X, mode):
    """Return the unfolding of shape (X.shape[mode], -1), with the other modes in C order."""
    return np.moveaxis(X, mode, 0).reshape(X.shape[mode], -1)


def build_design_matrix(factors, mode):
    """Return the Khatri-Rao product of all factors but `mode`, in the column order of `unfold`."""
    other_factors = [factor for n, factor in enumerate(factors) if n != mode]
    rank = other_factors[0].shape[1]
    columns = [reduce(np.kron, [factor[:, r] for factor in other_factors]) for r in range(rank)]
    return as_double(np.array(columns).T)


def compute_mttkrp(X, factors, mode):
    """Return X contracted with the conjugates of all factors but `mode`, of shape (I_mode, R)."""
    order = X.ndim
    operands = []
    for other_mode, factor in enumerate(factors):
        if other_mode != mode:
            operands += [factor.conj(), [other_mode, order]]
    return np.einsum(X, range(order), *operands, [mode, order], optimize=True)


def compute_jacobian(factors):
    """Return the Jacobian of the flattened CP tensor, with columns by mode, component and row."""
    columns = []
    for mode, factor in enumerate(factors):
        for component, row in np.ndindex(factor.shape[::-1]):
            vectors = [matrix[:, [component]] for matrix in factors]
            vectors[mode] = np.eye(len(factor))[:, [row]]
            columns.append(build_cp_tensor([1], vectors).ravel())
    return np.array(columns).T


def compute_relative_error(X, model_tensor):
    """Return ‖X − model_tensor‖ / ‖X‖ in double precision."""
    return np.linalg.norm(as_double(X) - model_tensor) / np.linalg.norm(as_double(X))


def compute_observed_error(X, model_tensor):
    """Return the squared error over the entries of X that are not NaN."""
    return np.nansum(abs(as_double(X) - model_tensor) ** 2)


def run_textbook_als(X, weights, factors, n_sweeps):
    """Return the squared error after `n_sweeps` of unaccelerated ALS from the given model."""
    factors = [factors[0] * weights, *factors[1:]]
    for _ in range(n_sweeps):
        for mode in range(X.ndim):
            grams = [factor.T @ factor.conj() for n, factor in enumerate(factors) if n != mode]
            gram = np.prod(grams, axis=0)
            factors[mode] = compute_mttkrp(X, factors, mode) @ np.linalg.pinv(gram)
    return np.linalg.norm(X - build_cp_tensor(np.ones(len(weights)), factors)) ** 2


def compute_hosvd(X, ranks, sequential):
    """Return (core, factors) of the truncated HOSVD, or of ST-HOSVD if `sequential`."""
    core, factors = as_double(X), []
    for mode, rank in enumerate(ranks):
        source = core if sequential else as_double(X)
        factors.append(np.linalg.svd(unfold(source, mode), full_matrices=False)[0][:, :rank])
        core = np.moveaxis(np.tensordot(factors[-1].conj().T, core, (1, mode)), 0, mode)
    return core, factors


def is_feasible(factor, constraint):
    """Return True if `factor` satisfies `constraint`: a `Fixed`, a name or a tuple of names."""
    if isinstance(constraint, polyad.Fixed):
        normalized = constraint.matrix / np.linalg.norm(constraint.matrix, axis=0)
        return np.allclose(factor, normalized, atol=1e-7)
    differences = np.diff(factor, axis=0)
    has_decreased = np.maximum.accumulate(differences < 0, axis=0)
    is_satisfied = {
        "nonnegative": factor.min() >= 0,
        "unimodal": not (has_decreased & (differences > 0)).any(),
        "orthogonal": np.allclose(factor.conj().T @ factor, np.eye(factor.shape[1]), atol=1e-6),
    }
    return all(is_satisfied[name] for name in np.atleast_1d(constraint))
