"""Reader of R's .rda and .rds files.

rdata parses the file into a tree of nodes (`RObject`). Only numeric arrays and their names are
converted, so that an object of an unsupported class does not prevent reading the others.
"""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from rdata.conversion import SimpleConverter
from rdata.parser import RObjectType, parse_file

from polyad.algebra import Array
from polyad.io.options import ReadOptions
from polyad.io.stored import Axis, StoredArray
from polyad.io.tables.columns import Column

# R's logical, integer, double and complex vectors.
NUMERIC_TYPES = (RObjectType.LGL, RObjectType.INT, RObjectType.REAL, RObjectType.CPLX)
INTEGER64_NA = np.iinfo(np.int64).min  # The missing value of the bit64 package.


def read_r_arrays(path: Path, options: ReadOptions) -> list[StoredArray]:
    """Return the arrays of an R file, including those in lists, named as in R (`study$X`)."""
    # rdata warns about suffixes, and about classes that it skips.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        parsed = parse_file(path)
        encoding = options.encoding or parsed.extra.encoding or "utf-8"
        converter = SimpleConverter(default_encoding=encoding)
        # An .rda file is a pairlist of variables, and an .rds file is one unnamed object.
        variables = _convert_pairlist(parsed.object, converter) or {path.stem: parsed.object}
        return [
            array
            for name, node in variables.items()
            for array in _iter_node_arrays(name, node, converter)
        ]


def _convert_pairlist(node: Any, converter: SimpleConverter) -> dict[str, Any]:
    """Return the nodes of an R pairlist (a workspace, or attributes) by tag, or else {}."""
    items = {}
    while node is not None and node.info.type == RObjectType.LIST:
        tag = str(converter.convert(node.tag.referenced_object or node.tag))
        items[tag] = node.value[0]
        node = node.value[1]
    return items


def _read_element_names(node: Any, converter: SimpleConverter) -> list[str]:
    """Return the `names` attribute of an R list, or "" for each element if it has none."""
    names_node = _convert_pairlist(node.attributes, converter).get("names")
    if names_node is None:
        return [""] * len(node.value)
    return list(map(str, converter.convert(names_node)))


def _iter_node_arrays(name: str, node: Any, converter: SimpleConverter) -> Iterator[StoredArray]:
    """Yield the R object `node`, called `name`, as an array, or recursively a list's elements.

    NA becomes NaN. A data frame, a factor or any other non-numeric object yields a placeholder.
    """
    attrs = _convert_pairlist(node.attributes, converter)
    is_list = node.info.type == RObjectType.VEC
    if is_list and "row.names" in attrs:
        yield StoredArray.create_placeholder(f"{name} (a data frame: save it with write.csv)")
    elif is_list:
        elements = zip(_read_element_names(node, converter), node.value, strict=True)
        for position, (key, element) in enumerate(elements, start=1):
            element_name = f"{name}${key}" if key else f"{name}[[{position}]]"
            yield from _iter_node_arrays(element_name, element, converter)
    elif node.info.type in NUMERIC_TYPES and "levels" not in attrs:
        values = node.value
        if "class" in attrs and "integer64" in converter.convert(attrs["class"]):
            # The bit64 package stores the bits of each integer in a double.
            values = np.ma.masked_equal(np.asarray(values, np.float64).view(np.int64), INTEGER64_NA)
        if np.ma.is_masked(values):
            values = np.ma.filled(values * 1.0, np.nan)
        if values.dtype.kind in "fc":  # R's NA is a signalling NaN, which makes every sum warn.
            values = np.where(values == values, values, np.nan)
        shape = attrs["dim"].value if "dim" in attrs else -1
        axes = _convert_dimnames(attrs["dimnames"], converter) if "dimnames" in attrs else []
        yield StoredArray.of(name, np.asarray(values).reshape(shape, order="F"), axes)
    else:
        yield StoredArray.create_placeholder(name)


def _convert_dimnames(dimnames: Any, converter: SimpleConverter) -> list[Axis]:
    """Return an `Axis` with labels, or none for NULL, for each element of R's `dimnames`."""
    labels_by_mode = (converter.convert(node) for node in dimnames.value)
    return [
        Axis(name, None if labels is None else _parse_labels(list(map(str, labels))))
        for name, labels in zip(
            _read_element_names(dimnames, converter), labels_by_mode, strict=True
        )
    ]


def _parse_labels(texts: list[str]) -> Array:
    """Return `texts` as numbers if that loses nothing, since R stores all `dimnames` as text."""
    column = Column("", np.array(texts, object))
    labels = column.get_labels()
    return np.array(texts) if labels.dtype.kind == "U" else labels[column.codes]
