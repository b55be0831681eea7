"""Reading of R data files."""

import struct

import numpy as np
import rdata
from numpy.testing import assert_array_equal

import polyad

VALUES = np.arange(60).reshape(3, 4, 5)


def test_load_reads_rdata_and_rds_arrays(tmp_path):
    counts = np.ma.masked_equal(VALUES.astype("i4"), 7)
    rdata.write_rda(tmp_path / "a.RData", {"note": "text", "study": {"counts": counts, "n": 3}})
    assert_array_equal(
        polyad.load(tmp_path / "a.RData", variable="study$counts"),
        np.where(VALUES == 7, np.nan, VALUES),
    )
    rdata.write_rds(tmp_path / "a.rds", VALUES * 1j)
    assert_array_equal(polyad.load(tmp_path / "a.rds"), VALUES * 1j)


def encode_words(*words):
    """Return 32-bit integers in R's XDR serialization."""
    return struct.pack(f">{len(words)}i", *words)


def encode_text(text):
    """Return a CHARSXP of ASCII text."""
    return encode_words(9 | 64 << 12, len(text)) + text.encode()


def encode_texts(*texts):
    """Return a character vector."""
    return encode_words(16, len(texts)) + b"".join(map(encode_text, texts))


def write_real_array(path, values, attributes):
    """Write the bits of 8-byte `values` as a double array, with the encoded `attributes`."""
    parts = [b"X\n", encode_words(2, 4 << 16, 0x20300, 14 | 1 << 9, values.size)]
    parts.append(values.astype(values.dtype.newbyteorder(">")).tobytes("F"))
    for name, value in {"dim": encode_words(13, values.ndim, *values.shape), **attributes}.items():
        parts += [encode_words(2 | 1 << 10, 1), encode_text(name), value]
    path.write_bytes(b"".join(parts) + encode_words(254))


def test_load_reads_integer64_as_integers(tmp_path):
    path, attributes = tmp_path / "a.rds", {"class": encode_texts("integer64")}
    values = np.array([[0, 1, -1], [2**62 + 1, -(2**51) - 5, 7]], np.int64)
    write_real_array(path, values, attributes)
    assert_array_equal(polyad.load(path).data, values, strict=True)
    write_real_array(path, np.array([[1, -(2**63)], [-3, 4]]), attributes)
    assert_array_equal(polyad.load(path).data, [[1, np.nan], [-3, 4]])


def test_load_reads_numeric_dimnames_as_numbers_and_codes_as_text(tmp_path):
    labels = [["250", "1e+05"], ["-0.5", "2"], ["007", "010"], ["1.1", "1.10"], ["1", "a"]]
    dimnames = encode_words(19, 5) + b"".join(encode_texts(*texts) for texts in labels)
    write_real_array(tmp_path / "a.rds", np.ones((2,) * 5), {"dimnames": dimnames})
    actual = [values.tolist() for values in polyad.load(tmp_path / "a.rds").coords.values()]
    assert actual == [[250, 100000], [-0.5, 2], *labels[2:]]
