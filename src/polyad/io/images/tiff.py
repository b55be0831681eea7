"""Reader of TIFF stacks, which applies the photometric, no-data and orientation tags."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from tifffile import COMPRESSION, PHOTOMETRIC

from polyad.algebra import Array
from polyad.errors import InputError
from polyad.io.images.pixels import apply_orientation, apply_palette
from polyad.io.stored import Axis, StoredArray, require_allocatable
from polyad.summary import format_shape

# Mode names by tifffile's axis code. S is the samples of a pixel. Any other code is named "page".
AXIS_NAMES = {"Y": "row", "X": "column", "S": "channel", "C": "channel", "T": "time", "Z": "depth"}
JPEG_COMPRESSIONS = (COMPRESSION.JPEG, COMPRESSION.OJPEG)  # Their decoder converts YCbCr to RGB.
# Photometric interpretations whose samples need no conversion.
DIRECT_PHOTOMETRICS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB, PHOTOMETRIC.MASK, PHOTOMETRIC.CFA)


def read_tiff_arrays(path: Path) -> Iterator[StoredArray]:
    """Yield the pages of a TIFF as one array, with the axes of its ImageJ or OME metadata."""
    yield read_tiff(path, keep_saved_shape=True)


def read_tiff(path: Path, *, keep_saved_shape: bool) -> StoredArray:
    """Read a TIFF, and stack its pages or series on a new axis 0 if there are several.

    Args:
        path: The file.
        keep_saved_shape: Whether an array that tifffile saved keeps its order of axes. In all other
            cases the colour axis is moved to the end.

    Raises:
        InputError: If the file is corrupted, or its images differ in shape.
    """
    with _open_tiff(path) as file:
        # Without metadata, tifffile groups pages into series by similarity, and not in file order.
        lacks_metadata = file.series[0].kind in ("generic", "uniform")
        parts: list[Any] = _list_image_pages(file) if lacks_metadata else list(file.series)
        require_allocatable(str(path), sum(part.nbytes for part in parts), path)
        keep_axis_order = keep_saved_shape and file.is_shaped
        images = [_decode_pixels(part, file, keep_axis_order=keep_axis_order) for part in parts]
    pixels, axis_codes = images[0]
    for index, (image, _) in enumerate(images):
        if image.shape != pixels.shape:
            raise InputError(
                f"{path}: image {index} has shape {format_shape(image.shape)}, but the first has "
                f"shape {format_shape(pixels.shape)}."
            )
    if len(images) > 1:
        pixels = np.stack([image for image, _ in images])
        axis_codes = f"I{axis_codes}"
    axes = [Axis(AXIS_NAMES.get(code, "page")) for code in axis_codes]
    return StoredArray.of(path.stem, pixels, axes)


def _list_image_pages(file: tifffile.TiffFile) -> list[Any]:
    """Return the pages that are not previews or masks, or all pages if there are no others.

    They are sorted by their PageNumber tags if those are distinct, and otherwise in file order.
    """
    all_pages = [page.aspage() for page in file.pages]
    pages = [page for page in all_pages if not (page.is_reduced or page.is_mask)] or all_pages
    page_by_number = {np.ravel(page.tags.valueof("PageNumber", 0))[0]: page for page in pages}
    if len(page_by_number) < len(pages):
        return pages
    return [page_by_number[number] for number in sorted(page_by_number)]


def _decode_pixels(
    part: Any, file: tifffile.TiffFile, *, keep_axis_order: bool
) -> tuple[Array, str]:
    """Return the pixels of `part`, a page or a series of `file`, and tifffile's code for each axis.

    The palette is applied, min-is-white values are inverted, GDAL_NODATA becomes NaN, and the image
    is made upright. The colour axis is moved to the end unless `keep_axis_order`.

    Raises:
        InputError: If the colour space is unsupported, as CMYK, Lab and raw YCbCr are.
    """
    page = part.keyframe
    pixels = part.asarray()
    axis_codes = part.axes
    photometric = page.photometric
    is_jpeg = photometric == PHOTOMETRIC.YCBCR and page.compression in JPEG_COMPRESSIONS
    # tifffile's `nodata` is 0 for a tag that it cannot cast, such as the minimum of float32.
    nodata_text = page.tags.valueof("GDAL_NODATA")
    is_missing = None
    if nodata_text:
        is_missing = pixels == float(nodata_text.replace(",", "."))

    # An ImageJ palette is only a display table for measured values.
    if photometric == PHOTOMETRIC.PALETTE and not file.is_imagej:
        shift_to_8_bits = 8 if page.colormap.max() > 255 else 0
        palette = (page.colormap.T >> shift_to_8_bits).astype(np.uint8)
        pixels = apply_palette(palette, pixels)
        axis_codes = axis_codes.ljust(pixels.ndim, "S")
    elif photometric == PHOTOMETRIC.MINISWHITE and pixels.dtype.kind in "bu":
        pixels = pixels ^ pixels.dtype.type(2**page.bitspersample - 1)
    elif photometric not in (*DIRECT_PHOTOMETRICS, PHOTOMETRIC.PALETTE) and not is_jpeg:
        color_space = getattr(photometric, "name", photometric)
        raise InputError(
            f"{file.filename} has the unsupported colour space {color_space}, with values of type "
            f"{pixels.dtype}. Save it as greyscale or RGB."
        )

    if is_missing is not None:
        pixels = pixels.astype(np.result_type(pixels.dtype, np.float32))
        pixels[is_missing] = np.nan
    if "S" in axis_codes and not keep_axis_order:
        pixels = np.moveaxis(pixels, axis_codes.index("S"), -1)
        axis_codes = axis_codes.replace("S", "") + "S"
    orientation = page.tags.valueof("Orientation", 1)
    if orientation != 1:
        pixels = apply_orientation(
            pixels, orientation, row_axis=axis_codes.index("Y"), column_axis=axis_codes.index("X")
        )
    return pixels, axis_codes


@contextmanager
def _open_tiff(path: Path) -> Iterator[tifffile.TiffFile]:
    """Open a TIFF, and raise InputError on exit if tifffile has logged an error.

    For a truncated file, tifffile only logs an error and drops pages.
    """
    error_log = BufferingHandler(capacity=1000)
    error_log.setLevel(logging.ERROR)
    tifffile.logger().addHandler(error_log)
    try:
        with tifffile.TiffFile(path) as file:
            yield file
    finally:
        tifffile.logger().removeHandler(error_log)
    if error_log.buffer:
        raise InputError(f"{path} is truncated or corrupted: {error_log.buffer[0].getMessage()}")
