"""The dense problems on which polyad is timed beside its peers."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

import polyad
from benchmarks.requirements import load_tensor

NONNEGATIVE = {"constraints": "nonnegative"}


@dataclass(frozen=True)
class Case:
    """A timed problem.

    Attributes:
        name: The first cell of the table row.
        rank: The rank to fit.
        build_tensor: Maps a seed to the data.
        compute_target: Maps a seed to the J/‖X‖² to reach. None stands for polyad's own error.
        options: Keyword arguments of the fit.
    """

    name: str
    rank: int | tuple[int, ...]
    build_tensor: Callable
    compute_target: Callable = lambda seed: None
    options: dict = field(default_factory=dict)

    @property
    def label(self):
        """The unique name that --cases matches."""
        return f"{self.name}, rank {self.rank}"


def draw_noisy_cp(shape, rank, snr, seed, **model_options):
    """Return a random CP model plus Gaussian noise at `snr` dB, and that model."""
    truth = polyad.random_model(shape, rank, rng=[seed, 0], **model_options)
    return polyad.add_noise(truth.to_tensor(), snr, rng=[seed, 1]), truth


def mask_at_random(X, missing_fraction, seed):
    return np.where(np.random.default_rng(seed).random(X.shape) < missing_fraction, np.nan, X)


def make_synthetic_case(name, shape, rank, snr, missing_fraction=0, convert=None, **model_options):
    """Return a case whose target is the error reached from the true factors."""

    def draw_problem(seed):
        X, truth = draw_noisy_cp(shape, rank, snr, seed, **model_options)
        return mask_at_random(X, missing_fraction, [seed, 2]) if missing_fraction else X, truth

    def build_tensor(seed):
        X, _ = draw_problem(seed)
        return convert(X) if convert else X

    def compute_target(seed):
        X, truth = draw_problem(seed)
        return polyad.cp(X, rank, init=truth, solver="gauss-newton", tol=1e-10).relative_error ** 2

    return Case(name, rank, build_tensor, compute_target)


def make_measured_case(dataset_name, rank, target=None, **options):
    """Return a case on a data set, whose `target` is the lowest J/‖X‖² known."""
    return Case(dataset_name, rank, lambda _: load_tensor(dataset_name), lambda _: target, options)


def draw_pure_noise(shape, seed):
    return np.random.default_rng(seed).standard_normal(shape)


CP_CASES = [
    make_synthetic_case("300³, 20 dB", (300,) * 3, 20, 20),
    make_synthetic_case("100³, congruence 0.9, 30 dB", (100,) * 3, 10, 30, congruence=0.9),
    make_synthetic_case("50⁴, congruence 0.5, 20 dB", (50,) * 4, 10, 20, congruence=0.5),
    make_synthetic_case(
        "complex 64×64×200, congruence 0.7, 20 dB",
        (64, 64, 200),
        8,
        20,
        congruence=0.7,
        field="complex",
    ),
    make_measured_case("indian_pines", 10, 0.0058586),
    make_measured_case("att_faces", 8, 0.044760),
    make_measured_case("covid_serology", 3, 0.220612),
    make_measured_case("amino", 3, 0.00062743),
]

UNUSUAL_CP_CASES = [
    make_synthetic_case("4³, 20 dB", (4,) * 3, 2, 20),
    make_synthetic_case("complex 10³, 20 dB", (10,) * 3, 5, 20, field="complex"),
    make_synthetic_case("100000×10×8, 20 dB", (100_000, 10, 8), 4, 20),
    make_synthetic_case("10×100000×8, 20 dB", (10, 100_000, 8), 4, 20),
    make_synthetic_case("10×8×100000, 20 dB", (10, 8, 100_000), 4, 20),
    make_synthetic_case("500×400, 20 dB", (500, 400), 10, 20),
    make_synthetic_case("15⁵, 20 dB", (15,) * 5, 5, 20),
    make_synthetic_case("9⁶, 20 dB", (9,) * 6, 5, 20),
    make_synthetic_case("70³, 20 dB", (70,) * 3, 60, 20),
    make_synthetic_case("40³, 20 dB", (40,) * 3, 100, 20),
    make_synthetic_case("6³, 30 dB", (6,) * 3, 8, 30),
    make_synthetic_case("20³, 20 dB", (20,) * 3, 30, 20),
    Case("80³, pure noise", 5, partial(draw_pure_noise, (80,) * 3)),
    make_synthetic_case("150³ float32, 20 dB", (150,) * 3, 10, 20, convert=np.float32),
    make_synthetic_case("150³ Fortran, 20 dB", (150,) * 3, 10, 20, convert=np.asfortranarray),
    make_measured_case("wifi_csi", 3),
    make_measured_case("binalpha", 10),
]

REACH_TARGETS = [
    *[0.757631, 0.732207, 0.71028, 0.698449, 0.689782, 0.683488, 0.677162, 0.672517],
    *[0.667889, 0.663891, 0.659855, 0.656208, 0.653304, 0.650301, 0.647625],
]
NONNEGATIVE_CASES = [
    make_measured_case("amino", 3, 0.000632076, **NONNEGATIVE),
    make_measured_case("att_faces", 10, 0.0435658, **NONNEGATIVE),
    *(
        make_measured_case("reach", rank, target, **NONNEGATIVE)
        for rank, target in enumerate(REACH_TARGETS, start=1)
    ),
]

MISSING_CASES = [
    make_measured_case("kinetic", 4, 0.000818189),
    make_synthetic_case("100³, 20 dB, 50% missing", (100,) * 3, 5, 20, missing_fraction=0.5),
    make_synthetic_case("100³, 20 dB, 90% missing", (100,) * 3, 5, 20, missing_fraction=0.9),
    Case(
        "reach, 20% missing, non-negative",
        15,
        lambda _: mask_at_random(load_tensor("reach"), 0.2, seed=0),
        lambda _: 0.641672,
        NONNEGATIVE,
    ),
]

TUCKER_CASES = [
    replace(CP_CASES[0], rank=(20, 20, 20)),
    make_measured_case("indian_pines", (40, 40, 10)),
    make_measured_case("att_faces_112x92", (20, 20, 40)),
]

UNUSUAL_TUCKER_CASES = [
    case
    for case in [*UNUSUAL_CP_CASES, *CP_CASES]
    if case.name.startswith(
        ("4³", "complex 10³", "100000", "500", "9⁶", "70³", "80³", "covid", "amino")
    )
]
