"""Invalid data and options raise an InputError that names the cause."""

import numpy as np
import pytest

import polyad
from tests.support.generators import make_noisy_cp

parametrize_decomposition = pytest.mark.parametrize("decompose", [polyad.cp, polyad.tucker])
X, _ = make_noisy_cp((6, 7, 8), 2, 30)


@parametrize_decomposition
@pytest.mark.parametrize(
    ("data", "message"),
    [
        (np.where(X > 1, np.inf, X), "infinite"),
        (np.where(X > 1, complex(0, -np.inf), X), "infinite"),
        (np.where(X > 1, np.inf, np.where(X < -1, np.nan, X)), "infinite"),
        (X * np.nan, "Every entry of X is missing"),
        (np.zeros((3, 0, 2)), "empty"),
        ([], "empty"),
        (np.ones(4), "modes"),
        (3.0, "modes"),
        (np.full((2, 2), "a"), "numeric"),
        (np.full((2, 2), None), "numeric"),
        ("data.npy", "numeric"),
        ([[1, 2], [3]], "rectangular"),
        (np.broadcast_to(1.0, (10**5,) * 3), "memory"),
        (np.full((9, 9), 1e308), "overflow"),
        (np.full((9, 9), 3e38, np.float32), "too large"),
    ],
)
def test_fit_rejects_invalid_data(decompose, data, message):
    with pytest.raises(polyad.InputError, match=message):
        decompose(data, 1)


@parametrize_decomposition
@pytest.mark.parametrize("rank", [0, -1, 2.5, "2", True, np.nan, np.inf])
def test_fit_rejects_invalid_rank(decompose, rank):
    with pytest.raises(polyad.InputError, match="rank"):
        decompose(X, rank)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 10**9}, "memory"),
        ({"solver": "lm"}, "solver must be one of"),
        ({"init": "nvecs"}, "init"),
        ({"init": polyad.random_model((6, 7, 9), 2)}, "init must have the shape"),
        ({"init": polyad.random_model((6, 7, 8), 3)}, "rank 3"),
        ({"init": polyad.random_model((6, 7, 8), 2, field="complex")}, "complex"),
        ({"init": [np.ones((n, 2)) for n in X.shape]}, r"\(None, factors\)"),
        ({"init": (None, [np.full((n, 2), np.nan) for n in X.shape])}, "finite"),
        ({"tol": -1}, "tol"),
        ({"max_iter": 0}, "max_iter"),
        ({"n_init": 0}, "n_init"),
        ({"rng": "seed"}, "rng"),
    ],
)
def test_cp_rejects_invalid_options(options, message):
    with pytest.raises(polyad.InputError, match=message):
        polyad.cp(X, **{"rank": 2, **options})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranks": (2, 8, 2)}, "mode 1 is above that mode's size, 7"),
        ({"ranks": (2, 2)}, "each of 3 modes"),
        ({"ranks": (2, 0, 2)}, r"ranks\[1\]"),
        ({}, "either"),
        ({"ranks": 2, "max_relative_error": 0.1}, "expected exactly one"),
        ({"max_relative_error": 5}, "max_relative_error"),
        ({"max_relative_error": np.nan}, "max_relative_error"),
    ],
)
def test_tucker_rejects_invalid_options(options, message):
    with pytest.raises(polyad.InputError, match=message):
        polyad.tucker(X, **options)
