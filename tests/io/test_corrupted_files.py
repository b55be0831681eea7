"""Corrupted files either load or raise a specific InputError, within a memory limit."""

import json
import random
import re
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest

import polyad
from polyad import eem
from tests.support.paths import SAVED_FITS_DIRECTORY

LONG_TABLE = "subject,group,time,band,value\n" + "".join(
    f"s{a},g{a % 2},{b / 2},{300 + c},{(7 * a + 3 * b + c) / 11:.4f}\n"
    for a, b, c in np.ndindex(3, 3, 2)
)
SAMPLES = {
    "long.csv": LONG_TABLE,
    "decimal-commas.csv": "Title\n\n" + LONG_TABLE.replace(",", ";").replace(".", ","),
    "matrix.csv": ",1,2,3\n10,.5,.25,1\n20,2,3,4\n30,5,6,7.5\n",
    "frostt.tns": "1 1 1 1.5\n2 3 1 2\n3 2 2 -1\n",
    "sptensor.tns": "sptensor\n3\n3 3 2\n2\n1 1 1 1.5\n2 3 1 2\n",
    "tensor.tns": "tensor\n3\n2 2 2\n" + "1\n" * 8,
    "ktensor.tns": "ktensor\n2\n2 2\n2\n1 2\n" + "matrix\n2\n2 2\n1 2\n3 4\n" * 2,
}
TOKENS = ["", "0", "-1", "33", "1e400", "nan", "99999999999", "1,5", "1_0", "²", "matrix", "# "]
TOKENS += list('"\n\r\t;, \0−x')


def corrupt_text(text, rng):
    """Return `text` after random insertions, replacements and repetitions of tokens."""
    for _ in range(rng.choice([1, 1, 2, 5])):
        tokens = re.split(r"([\s,;])", text)
        index = rng.randrange(len(tokens))
        repeated = tokens[index : index + rng.randrange(12)] * rng.choice([2, 40])
        tokens[index : index + rng.choice([0, 1, 1, 9, 99])] = rng.choice(
            [[rng.choice(TOKENS)], repeated]
        )
        text = "".join(tokens)
    return text


def assert_reader_handles_corruption(read, path, text, seed, n_trials):
    """Assert that corrupted copies of `text` load or raise an unchained InputError, in 16 MiB."""
    rng = random.Random(seed)
    n_loaded = 0
    path.write_text(text)
    read(path)  # Exclude lazy imports from the memory measurement.
    tracemalloc.start()
    for _ in range(n_trials):
        path.write_bytes(corrupt_text(text, rng).encode())
        try:
            read(path)
            n_loaded += 1
        except polyad.InputError as error:
            if error.__cause__ is not None:
                pytest.fail(f"{path.read_text()!r} gave {error}")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 0 < n_loaded < n_trials
    assert peak < 2**24


@pytest.mark.parametrize("name", SAMPLES)
def test_load_handles_corrupted_text(tmp_path, name):
    assert_reader_handles_corruption(polyad.load, tmp_path / name, SAMPLES[name], name, 250)


@pytest.mark.parametrize("kind", ["cp", "tucker", "clustering"])
def test_load_fit_rejects_corrupted_file_or_returns_printable_result(tmp_path, kind):
    arrays = dict(np.load(SAVED_FITS_DIRECTORY / f"version-1-{kind}.npz"))
    header = json.loads(arrays.pop("polyad_fit").item())
    values = [None, -1, 1e300, "x", [], [None], {"7": [1]}]
    edits = [({**header, key: value}, arrays) for key in header for value in values]
    edits += [
        (header, {**arrays, key: replacement})
        for key, array in arrays.items()
        for replacement in (array[:1], array[None], array.astype(str), np.array(1))
    ]
    summaries = []
    for edited_header, edited_arrays in edits:
        np.savez(tmp_path / "fit.npz", polyad_fit=json.dumps(edited_header), **edited_arrays)
        with suppress(polyad.InputError):
            summaries.append(str(polyad.load_fit(tmp_path / "fit.npz")))
    assert 0 < len(summaries) < len(edits) / 2


@pytest.mark.parametrize("reader_name", ["read", "read_absorbance", "read_correction"])
def test_eem_readers_handle_corrupted_exports(tmp_path, reader_name):
    columns = range(250, 290, 10) if reader_name == "read" else ["value"]
    text = f"Sample: a\nnm,{','.join(map(str, columns))}\n" + "".join(
        f"{300 + 5 * i},{','.join(str((i + j + 1) / 64) for j in range(len(columns)))}\n"
        for i in range(8)
    )
    assert_reader_handles_corruption(
        getattr(eem, reader_name), tmp_path / "a.csv", text, reader_name, 150
    )
