"""Randomised search for an invalid lower bound or optimality certificate.

Each seed draws a small problem, and fits it from random starts with an independent ALS. Three
models are certified: the best start after convergence, the worst start, and a perturbed copy of
the best. Errors are summed entry by entry. No bound may exceed the minimum error, and no model
whose error exceeds that minimum by more than the tolerance may be certified as optimal.
"""

from collections import Counter
from functools import reduce

import numpy as np

import polyad
from benchmarks.tables import Table

START_COUNT = 12
SWEEP_COUNT = 12
OPTIMALITY_RTOL = 1e-5


def draw_problem(rng):
    """Return the data, its entry weights (0 at missing entries), a rank, and the true model."""
    order = rng.choice([3, 3, 3, 4, 5])
    shape = rng.integers(2, {3: 8, 4: 5, 5: 4}[order], order)
    true_rank, field = int(rng.integers(1, 5)), str(rng.choice(["real", "complex"]))
    rank = max(true_rank + int(rng.choice([0, 0, 0, 0, -1, -1, -2, 1, 3])), 1)
    # Orthogonal components of equal weight give local minima that differ only by the noise.
    congruence = rng.choice([None, None, 0.0, 0.8]) if true_rank <= shape.min() else None
    truth = polyad.random_model(shape, true_rank, field=field, congruence=congruence, rng=rng)
    X, snr = truth.to_tensor(), rng.choice([None, 100, 60, 40, 30, 20, 15, 10, 0])
    if snr is not None:
        X = polyad.add_noise(X, snr, rng=rng)
    entry_weights = np.ones(shape)
    if rng.random() < 0.25:
        mask_shape = [size if rng.random() < 0.8 else 1 for size in shape]
        entry_weights *= rng.random(mask_shape) > rng.choice([0.01, 0.05, 0.3])
        entry_weights.flat[0] = 1
    if rng.random() < 0.1:
        weight_shape = [size if rng.random() < 0.5 else 1 for size in shape]
        entry_weights *= rng.uniform(0.2, 2, weight_shape)
    if rng.random() < 0.2:
        scales, dtype = [1, 1, 1e25, 1e-25], np.float32 if field == "real" else np.complex64
    else:
        scales, dtype = [1, 1, 1, 1e140, 1e-140], X.dtype
    scale = rng.choice(scales)
    scaled_truth = polyad.CPModel(truth.weights * scale, truth.factors)
    return (X * scale).astype(dtype), entry_weights, rank, scaled_truth


def draw_batched_factor(rng, size, rank, is_complex):
    if is_complex:
        return rng.standard_normal((START_COUNT, size, rank, 2)).view(np.complex128)[..., 0]
    return rng.standard_normal((START_COUNT, size, rank))


def compute_batched_khatri_rao(left, right):
    return (left[:, :, None] * right[:, None]).reshape(START_COUNT, -1, left.shape[-1])


def fit_random_starts(X, entry_weights, rank, rng):
    """Run batched ALS from START_COUNT random starts, and return the models by increasing error."""
    data_scale = float(abs(X).max())
    X = X.astype(np.result_type(X, float)) / data_scale
    entry_weights = entry_weights / entry_weights.max()
    factors = [draw_batched_factor(rng, size, rank, np.iscomplexobj(X)) for size in X.shape]
    imputed, is_weighted = (entry_weights * X)[None], (entry_weights != 1).any()
    for sweep in range(SWEEP_COUNT):
        for mode, size in enumerate(X.shape):
            design = reduce(compute_batched_khatri_rao, factors[:mode] + factors[mode + 1 :])
            adjoint = design.conj().mT
            rhs = adjoint @ np.moveaxis(imputed, mode + 1, -1).reshape(len(imputed), -1, size)
            gram = adjoint @ design
            factors[mode] = np.linalg.solve(gram + 1e-9 * gram * np.eye(rank), rhs).mT
        if is_weighted or sweep == SWEEP_COUNT - 1:
            models = (design @ factors[-1].mT).reshape(START_COUNT, *X.shape)
            imputed = models + entry_weights * (X - models)
    errors = (entry_weights * abs(X - models) ** 2).reshape(START_COUNT, -1).sum(axis=1)
    return [
        (np.full(rank, data_scale), [factor[start] for factor in factors])
        for start in errors.argsort()
    ]


def compute_squared_error(model, X, entry_weights):
    """Return the weighted squared error of a CP model, computed without polyad."""
    weights, factors = model
    components = (
        weight * reduce(np.multiply.outer, [factor[:, index].astype(complex) for factor in factors])
        for index, weight in enumerate(weights)
    )
    return float((entry_weights * abs(X - sum(components)) ** 2).sum())


def check_random_problem(seed):
    """Check the bounds and certificates of one random problem, and return counts of the checks.

    Raises:
        AssertionError: A lower bound exceeds an attained error, or a suboptimal model is certified.
    """
    rng = np.random.default_rng(seed)
    X, entry_weights, rank, truth = draw_problem(rng)
    options = {} if (entry_weights == 1).all() else {"entry_weights": entry_weights}
    tighten = bool(rng.random() < 0.01)

    best_start, *_, worst_start = fit_random_starts(X, entry_weights, rank, rng)
    fit = polyad.cp(
        X, rank, init=best_start, solver="gauss-newton", ridge=0, tol=1e-12, max_iter=6, **options
    )
    perturbed_weights = fit.weights * (1 + 10 ** rng.uniform(-5, -1) * rng.standard_normal(rank))
    models = [fit, worst_start, (perturbed_weights, fit.factors)]
    certificates = [polyad.certify(model, X, tighten=tighten, **options) for model in models]

    errors = [compute_squared_error(model, X, entry_weights) for model in models]
    other_models = [best_start, truth] if truth.rank <= rank else [best_start]
    min_error = min(*errors, *(compute_squared_error(m, X, entry_weights) for m in other_models))
    lower_bound = max(certificate.lower_bound for certificate in certificates)
    if tighten:
        lower_bound = max(lower_bound, polyad.cp_bounds(X, rank, tighten=True, **options).lower)
    assert lower_bound <= min_error, f"{seed=}: {lower_bound=} exceeds {min_error=}"

    squared_norm = float((entry_weights * abs(X.astype(complex)) ** 2).sum())
    rounding_error = (4 * max(float(np.finfo(X.dtype).eps), 1e-14)) ** 2 * squared_norm
    counts = Counter(trials=1, fits=len(models), poor=0, proved=0, weighted=int(bool(options)))
    for error, certificate in zip(errors, certificates, strict=True):
        if error * (1 - OPTIMALITY_RTOL) > min_error + rounding_error:
            assert not certificate.is_optimal, f"{seed=}: {error=} is certified, but {min_error=}"
            counts["poor"] += 1
        # A gap of 0 marks an exact fit, which needs no proof.
        counts["proved"] += bool(certificate.is_optimal and certificate.gap > 0)
    return counts


def print_search(options):
    """Print cumulative counts every 1,000 seeds. An invalid bound raises AssertionError."""
    table = Table(
        "seeds without a violation", "models", "suboptimal", "proved", "weighted problems"
    )
    seeds, counts = options.get_seeds(100_000), Counter()
    for seed in seeds:
        counts += check_random_problem(seed)
        if seed == seeds[-1] or counts["trials"] % 1000 == 0:
            cells = (counts[key] for key in ("fits", "poor", "proved", "weighted"))
            table.print_row(f"{seeds[0]} to {seed}", *cells)


TABLES = {"search": print_search}
