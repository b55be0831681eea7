"""Results print on streams whose encoding lacks their characters."""

import io
import os
import subprocess
import sys
from contextlib import redirect_stdout

import pytest

import polyad
from tests.support.generators import make_noisy_cp, mask_random_entries

X, TRUE_MODEL = make_noisy_cp((12, 6, 8), 2, 30)


@pytest.mark.filterwarnings("ignore::polyad.DegeneracyWarning")
def test_every_result_prints_on_ascii_stream():
    fit = polyad.cp(X, 2)
    incomplete = mask_random_entries(X, 0.2)
    incomplete_fit = polyad.cp(incomplete, 4, constraints="nonnegative")
    results = [
        fit,
        fit.plan,
        fit.model,
        incomplete_fit,
        polyad.tucker(X, 2),
        polyad.cluster(X, 2, mode=0),
        polyad.certify(fit, X),
        polyad.certify(incomplete_fit, incomplete),
        polyad.cp_bounds(X, 2),
        polyad.select_rank(X),
        polyad.split_half(X, 2),
        polyad.replicate(fit, X),
        polyad.bootstrap(fit, X, n_resamples=2),
        polyad.report(fit, X),
        polyad.performance_index(TRUE_MODEL, fit),
        polyad.preprocess(X, center_across=0)[1],
    ]
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii")) as stream:
        print(*results, flush=True)
    assert rb"CP fit of rank 2 to a 12\xd76\xd78 tensor" in stream.buffer.getvalue()


def test_unencodable_labels_are_printed_as_escapes():
    code = "import numpy, polyad as p; print(p.cp(p.LabelledTensor(numpy.eye(2), '\\u65e5b'), 1))"
    process = subprocess.run(
        [sys.executable, "-c", code],
        capture_output=True,
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
    )
    assert b"\\u65e5, b" in process.stdout
