"""One small result of each type, for tests of saving."""

import numpy as np
import xarray as xr

import polyad
from tests.support.generators import make_unimodal_cp, mask_random_entries

VALUES = mask_random_entries(make_unimodal_cp((6, 7, 8), 2, 30)[0], 0.1)
VALUES[2] = np.nan
COORDS = {
    "=name": np.array(["=SUM(A1)", "β", "c", "-d", "e", "f"], object),
    "day/night": np.arange("2024-01-01", "2024-01-08", dtype="datetime64[D]"),
}
LABELLED_VALUES = xr.DataArray(VALUES, COORDS, (*COORDS, "k"))
RESULT_FACTORIES = {
    "cp": lambda: polyad.cp(LABELLED_VALUES, 2, constraints={1: "nonnegative"}),
    "complex": lambda: polyad.cp((LABELLED_VALUES * 1j).astype("F"), 2),
    "huber": lambda: polyad.cp(LABELLED_VALUES, 2, loss="huber"),
    "partly fixed": lambda: polyad.cp(
        LABELLED_VALUES,
        2,
        constraints={2: polyad.Fixed(np.ones((LABELLED_VALUES.shape[2], 2)) * [1, np.nan])},
    ),
    "array": lambda: polyad.cp(
        LABELLED_VALUES.fillna(1) * 1j,
        1,
        constraints={2: "vandermonde"},
        noise_covariance={2: np.eye(8) + 1},
    ),
    "poisson": lambda: polyad.cp(abs(LABELLED_VALUES), 2, loss="poisson"),
    "scaled": lambda: polyad.cp(polyad.preprocess(LABELLED_VALUES, scale_within=1)[0], 2),
    "factor clustering": lambda: polyad.cluster(LABELLED_VALUES, 2, mode=0, on="factor"),
    "tucker": lambda: polyad.tucker(LABELLED_VALUES, 2),
    "clustering": lambda: polyad.cluster(LABELLED_VALUES, 2, mode=0),
}
