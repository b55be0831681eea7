"""Random CP models, additive noise and example data, for experiments with a known model."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from polyad import checks
from polyad.algebra import Array, draw_gaussian, orthonormalize_columns
from polyad.errors import InputError
from polyad.models.common import get_result_dtype
from polyad.models.cp import CPModel
from polyad.models.labeled import LabelledTensor

# The valid values of `field`, and the dtype of the factors for each.
DTYPES_BY_FIELD = {"real": np.dtype(np.float64), "complex": np.dtype(np.complex128)}


def random_model(
    shape: Sequence[int],
    rank: int,
    *,
    field: str = "real",
    congruence: float | None = None,
    rng: checks.Seed = None,
) -> CPModel:
    """Draw a random CP model, with unit-norm columns and non-negative, descending weights.

    Args:
        shape: The size of each mode.
        rank: The number of components.
        field: "real" or "complex".
        congruence: The inner product of every two columns of a factor; the weights are then 1.
            By default the factors' entries are independent and Gaussian.
        rng: A seed or a NumPy generator. Without one, each call gives a different model.

    Example:
        >>> factor = random_model((8, 9, 10), 2, congruence=0.9).factors[0]
        >>> float(abs(factor[:, 0] @ factor[:, 1]).round(6))
        0.9
    """
    sizes = checks.validate_tensor_shape(shape)
    rank = checks.validate_integer("rank", rank)
    dtype = DTYPES_BY_FIELD[checks.validate_choice("field", field, DTYPES_BY_FIELD)]
    generator = checks.validate_rng(rng)
    checks.require_memory("The model", 4 * rank * sum(sizes) * dtype.itemsize, "Make it smaller.")
    factors = [draw_gaussian(generator, (size, rank), dtype) for size in sizes]
    if congruence is not None:
        congruence = checks.validate_fraction("congruence", congruence)
        if rank > min(sizes):
            raise InputError(
                f"congruence needs every mode's size to be at least the rank, {rank}, but shape "
                f"is {tuple(sizes)}."
            )
        # Orthonormal columns times this Cholesky factor have the requested Gram matrix.
        mixing = np.linalg.cholesky((1 - congruence) * np.eye(rank) + congruence).T
        factors = [orthonormalize_columns(factor) @ mixing for factor in factors]
    return CPModel(None, factors).normalised()


def add_noise(X: Any, snr: float, *, rng: checks.Seed = None) -> Array:
    """Return X plus Gaussian noise, circular if X is complex, at exactly this SNR.

    Args:
        X: An array-like.
        snr: 10 log₁₀(‖X‖² / ‖noise‖²), in decibels.
        rng: A seed other than the model's, or a NumPy generator. Without one, each call gives
            different noise.
    """
    signal = checks.validate_finite_array("X", X)
    snr = checks.validate_real("snr", snr, minimum=-300, maximum=3000)
    dtype = get_result_dtype(signal)
    signal = signal.astype(np.result_type(dtype, np.float64), copy=False)
    noise = draw_gaussian(checks.validate_rng(rng), signal.shape, dtype)
    # Dividing by the peak prevents overflow and underflow in the norm.
    peak = float(np.abs(signal).max(initial=0)) or 1.0
    norm_ratio = np.linalg.norm(signal.ravel() / peak) / (np.linalg.norm(noise.ravel()) or 1.0)
    noise *= peak * norm_ratio * 10 ** (-snr / 20)
    noise += signal
    return noise.astype(dtype, copy=False)


def generate_fluorescence_data(rng: checks.Seed = 0) -> tuple[LabelledTensor, CPModel]:
    """Return simulated fluorescence spectra of three dyes at an SNR of 25 dB, and the true model.

    The tensor has 20 samples × 201 emission × 81 excitation wavelengths. Each dye has a Gaussian
    band in both spectra, and uniformly distributed concentrations.
    """
    generator = checks.validate_rng(rng)
    emission = np.arange(250, 451)
    excitation = np.arange(220, 301)
    coords = {"emission (nm)": emission, "excitation (nm)": excitation}
    factors = [
        generator.uniform(5, 100, size=(20, 3)),
        _build_gaussian_bands(emission, centers=[300, 330, 375], widths=[14, 20, 28]),
        _build_gaussian_bands(excitation, centers=[245, 262, 274], widths=[10, 11, 14]),
    ]
    true_model = CPModel(None, factors).normalised()
    values = add_noise(true_model.to_tensor(), snr=25, rng=generator)
    return LabelledTensor(values, ("sample", *coords), coords), true_model


def _build_gaussian_bands(wavelengths: Array, centers: list[float], widths: list[float]) -> Array:
    """Return (I, R) Gaussians of height 1 at I `wavelengths`. `widths` are standard deviations."""
    return np.exp(-0.5 * ((wavelengths[:, None] - centers) / widths) ** 2)
