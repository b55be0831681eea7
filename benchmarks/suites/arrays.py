"""Sensor arrays: angle errors against the Cramér–Rao bound, and time and memory by size."""

from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

import polyad
from benchmarks.families.generators import draw_complex_factor
from benchmarks.tables import Table, format_shape
from benchmarks.timing import measure_median_seconds, measure_peak_bytes

SNRS = (-5, 0, 10, 30)
ONE_VANDERMONDE_MODE = {0: "vandermonde"}
TWO_VANDERMONDE_MODES = {0: "vandermonde", 1: "vandermonde"}
SHAPES = {format_shape(s): s for s in [(16, 8, 1000), (16, 8, 10_000), (160, 8, 1000)]}
OPERATIONS = ("free fit", "Vandermonde", "Vandermonde, whitened", "bound")


def build_array_model(degrees, shape):
    """Return a sensor × subarray × time model, for linear subarrays 1.5 wavelengths apart."""
    phases = np.pi * np.sin(np.radians(degrees))
    symbols = np.random.default_rng(0).choice([1, 1j, -1, -1j], (shape[2], len(phases)))
    steering_factors = (
        np.exp(1j * np.outer(spacing * np.arange(size), phases))
        for size, spacing in zip(shape[:2], [1, 3], strict=True)
    )
    return polyad.CPModel(None, [*steering_factors, symbols])


def build_jammer_covariance(sensor_count):
    """Return the covariance, of mean variance 1, of white noise and a jammer 10 dB above it."""
    direction = np.exp(1j * np.pi * np.sin(np.radians(50)) * np.arange(sensor_count))
    return (np.eye(sensor_count) + 10 * np.outer(direction, direction.conj())) / 11


def compute_error_to_bound_ratio(truth, snr, run_count, constraints, covariance):
    """Return the RMS error of the mode-0 phases divided by the square root of their bound."""
    signal, rng = truth.to_tensor(), np.random.default_rng(1)
    variance = np.mean(abs(signal) ** 2) * 10 ** (-snr / 10)
    true_generators = truth.factors[0][1]
    options = {"constraints": constraints, "noise_covariance": {0: covariance}}
    cholesky_factor, squared_errors = np.linalg.cholesky(variance * covariance / 2), []
    for _ in range(run_count):
        noise = cholesky_factor @ draw_complex_factor(rng, len(signal), signal[0].size)
        fit = polyad.cp(signal + noise.reshape(signal.shape), truth.rank, **options)
        generators = fit.generators[0][polyad.performance_index(truth, fit).permutation]
        squared_errors.append(np.angle(generators / true_generators) ** 2)
    bound = polyad.generator_bound(truth, variance, **options)[0].mean()
    return (np.mean(squared_errors) / bound) ** 0.5


def print_angles(options):
    run_count = options.count or 150
    table = Table(f"RMS error over the bound, {run_count} runs", *(f"{snr} dB" for snr in SNRS))
    cases = {
        "the tutorial's array": ([-20, 10, 25], TWO_VANDERMONDE_MODES, np.eye(6)),
        "subarrays at unknown positions": ([-20, 10, 25], ONE_VANDERMONDE_MODE, np.eye(6)),
        "two sources 6° apart": ([-20, 10, 16], TWO_VANDERMONDE_MODES, np.eye(6)),
        "a jammer, whitened": ([-20, 10, 25], TWO_VANDERMONDE_MODES, build_jammer_covariance(6)),
    }
    for name, (degrees, constraints, covariance) in options.select_cases(cases):
        truth = build_array_model(degrees, (6, 4, 200))
        with threadpool_limits(1):
            ratios = [
                compute_error_to_bound_ratio(truth, snr, run_count, constraints, covariance)
                for snr in SNRS
            ]
        table.print_row(name, *(f"{ratio:.2f}" for ratio in ratios))


def prepare_operation(shape, operation, _seed):
    truth = build_array_model([-50, -20, 10, 25, 60], shape)
    fit = partial(polyad.cp, polyad.add_noise(truth.to_tensor(), 0, rng=1), 5)
    constrained_fit = partial(fit, constraints=TWO_VANDERMONDE_MODES)
    covariance = {0: build_jammer_covariance(shape[0])}
    return {
        "free fit": fit,
        "Vandermonde": constrained_fit,
        "Vandermonde, whitened": partial(constrained_fit, noise_covariance=covariance),
        "bound": partial(polyad.generator_bound, truth, 1, constraints=TWO_VANDERMONDE_MODES),
    }[operation]


def print_scaling(options):
    table = Table("rank 5, 0 dB", "data", "operation", "ms", "peak memory")
    for name, shape in options.select_cases(SHAPES):
        data_size = f"{np.prod(shape) * np.dtype(complex).itemsize / 1e6:.0f} MB"
        for operation in OPERATIONS:
            call = prepare_operation(shape, operation, options.seed)
            with threadpool_limits(1):
                seconds, (peak_bytes, _) = measure_median_seconds(call), measure_peak_bytes(call)
            cells = f"{1e3 * seconds:.3g}", f"{peak_bytes / 1e6:.1f} MB"
            table.print_row(name, data_size, operation, *cells)


TABLES = {"angles": print_angles, "scaling": print_scaling}
WORKLOADS = {
    f"{name}, {operation}": partial(prepare_operation, shape, operation)
    for name, shape in SHAPES.items()
    for operation in OPERATIONS
}
