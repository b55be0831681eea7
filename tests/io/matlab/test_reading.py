"""Reading of MAT-files, including Tensor Toolbox, N-way Toolbox and DataSet objects."""

import struct

import numpy as np
import pytest
import scipy.io
from numpy.testing import assert_array_equal

import polyad
from polyad.io.matlab.variables import TENSOR_TOOLBOX_READERS
from tests.support.generators import draw_normal
from tests.support.matlab import build_matlab_object

VALUES = np.arange(60).reshape(3, 4, 5)
DENSE_VALUES = draw_normal(0, (4, 5, 6))


def encode_element(type_code, payload):
    """Return a MAT-file version 5 data element, padded to a multiple of 8 bytes."""
    return struct.pack("<2I", type_code, len(payload)) + payload.ljust(
        -(-len(payload) // 8) * 8, b"\0"
    )


def encode_array(matlab_class, *parts):
    """Return a miMATRIX element of class `matlab_class` with the subelements `parts`."""
    return encode_element(
        14, encode_element(6, struct.pack("<2I", matlab_class, 0)) + b"".join(parts)
    )


def test_load_reads_numeric_arrays_beside_opaque_objects(tmp_path):
    def encode_as_uint8(matlab_class, name):
        sizes = encode_element(5, struct.pack("<3i", *VALUES.shape))
        return encode_array(
            matlab_class,
            sizes,
            encode_element(1, name),
            encode_element(2, VALUES.astype("u1").tobytes("F")),
        )

    batches = build_matlab_object("dataset", data=np.fromiter([VALUES[0], VALUES[1]], object))
    path = tmp_path / "a.mat"
    scipy.io.savemat(path, {"s": {"z": VALUES[0] * 1j}, "batches": batches})
    with path.open("ab") as stream:
        for name in (b"table", b"datetime"):
            words = (encode_element(1, word) for word in (b"my_" + name, b"MCOS", name))
            stream.write(encode_array(17, *words, encode_as_uint8(13, b"")))
        stream.write(encode_as_uint8(6, b"X"))
    assert_array_equal(polyad.load(path).data, VALUES * 1.0, strict=True)
    assert_array_equal(polyad.load(path, variable="z"), VALUES[0] * 1j)
    assert_array_equal(polyad.load(path, variable="batches.data{2}"), VALUES[1])
    with pytest.raises(polyad.InputError, match=r"no tensor named.*'my_table'.*'my_datetime'"):
        polyad.load(path, variable="my_table")


def test_load_folds_nway_toolbox_matrix(tmp_path):
    unfolded = np.hstack([VALUES[:, :, k] for k in range(5)])
    path = tmp_path / "a.mat"
    scipy.io.savemat(path, {"X": unfolded, "DimX": VALUES.shape, "A": VALUES[0]})
    assert_array_equal(polyad.load(path), VALUES)
    scipy.io.savemat(path, {"X": unfolded, "DimX": (3, 4, 6)})
    assert "3×4×6" in polyad.load(path).reading["not folded"]


def test_load_reports_or_drops_dataset_exclusions(tmp_path):
    def build_cell_column(*rows):
        return np.fromiter(map(np.array, rows), object)[:, None]

    fields = {
        "include": build_cell_column([1, 3], [1, 2, 3, 4], [2, 3, 4]),
        "axisscale": build_cell_column([], [], range(5)),
    }
    path = tmp_path / "a.mat"
    scipy.io.savemat(path, {"d": build_matlab_object("dataset", data=VALUES, **fields)})
    complete = polyad.load(path)
    assert_array_equal(complete, VALUES)
    assert "1 of 3 along mode 0, 2 of 5 along mode 2" in complete.reading["excluded but kept"]
    subset = polyad.load(path, drop_excluded=True)
    assert_array_equal(subset, VALUES[::2, :, 1:4])
    assert subset.coords["mode_2"].tolist() == [1, 2, 3]


def test_load_reads_tensor_toolbox_objects_and_complex_arrays(tmp_path):
    model = polyad.random_model((3, 4, 5), 2)
    variables = {
        "z": DENSE_VALUES * 1j,
        "s": build_matlab_object(
            "sptensor", subs=[[1, 2, 1], [2, 1, 3]], vals=[[5], [7]], size=[2, 2, 4]
        ),
        "k": build_matlab_object(
            "ktensor", **{"lambda": model.weights, "u": np.fromiter(model.factors, object)}
        ),
    }
    path = tmp_path / "a.mat"
    scipy.io.savemat(path, variables)
    np.testing.assert_array_equal(polyad.load(path, variable="z"), DENSE_VALUES * 1j)
    np.testing.assert_allclose(polyad.load(path, variable="k"), model.to_tensor())
    sparse = np.asarray(polyad.load(path, variable="s"))
    assert sparse.shape == (2, 2, 4)
    assert sparse[0, 1, 0] == 5
    assert sparse[1, 0, 2] == 7
    assert sparse.sum() == 12
    with pytest.raises(polyad.InputError, match=r"'z' \(4×5×6.*'s' \(2×2×4.*'k' \(3×4×5"):
        polyad.load(path)


def test_load_reads_tensor_and_ttensor_objects(tmp_path):
    tensor = build_matlab_object("tensor", data=DENSE_VALUES, size=[4, 5, 6, 1])
    factors = [draw_normal(size, (size + 1, size)) for size in DENSE_VALUES.shape]
    core = build_matlab_object("tensor", data=DENSE_VALUES, size=DENSE_VALUES.shape)
    ttensor = build_matlab_object("ttensor", core=core, u=np.fromiter(factors, object))
    path = tmp_path / "a.mat"
    scipy.io.savemat(path, {"dense": tensor, "tucker": ttensor})
    assert_array_equal(polyad.load(path, variable="dense").data, DENSE_VALUES[..., None])
    expected = np.einsum("pqr,ip,jq,kr->ijk", DENSE_VALUES, *factors)
    np.testing.assert_allclose(polyad.load(path, variable="tucker"), expected)


@pytest.mark.parametrize(
    ("class_name", "fields"),
    [
        ("tensor", {"data": [1.0]}),
        ("tensor", {"data": [1.0], "size": "text"}),
        ("sptensor", {"size": [2, 2], "subs": "text", "vals": [1.0]}),
        ("ktensor", {"lambda": [1.0], "u": [1.0]}),
        ("ttensor", {"core": "text", "u": np.fromiter([np.eye(2)], object)}),
    ],
)
def test_load_reads_object_with_unexpected_fields_as_struct(tmp_path, class_name, fields):
    path = tmp_path / "a.mat"
    scipy.io.savemat(path, {"s": build_matlab_object(class_name, extra=VALUES, **fields)})
    assert_array_equal(polyad.load(path, variable="s.extra"), VALUES)


def test_load_does_not_hide_attribute_error_of_object_reader(tmp_path, monkeypatch):
    monkeypatch.setitem(TENSOR_TOOLBOX_READERS, "tensor", lambda fields, path: fields.misspelled)
    path = tmp_path / "a.mat"
    scipy.io.savemat(path, {"s": build_matlab_object("tensor", data=VALUES, size=VALUES.shape)})
    with pytest.raises(polyad.InputError, match="misspelled"):
        polyad.load(path)


def test_load_reads_array_beside_empty_function_handle(tmp_path):
    path = tmp_path / "a.mat"
    scipy.io.savemat(path, {"X": VALUES})
    with path.open("ab") as stream:
        stream.write(encode_array(16, encode_element(5, bytes(8)), encode_element(1, b"handle")))
    assert_array_equal(polyad.load(path), VALUES)
