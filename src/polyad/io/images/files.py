"""Reader of a single image file, through Pillow or tifffile."""

import re
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
from PIL import ExifTags, Image

from polyad.algebra import Array
from polyad.errors import InputError
from polyad.io.images.pixels import apply_orientation, apply_palette
from polyad.io.images.tiff import read_tiff
from polyad.io.stored import Axis, StoredArray


def read_image(path: Path) -> StoredArray:
    """Return an image at its full bit depth, of shape (rows, columns) or (rows, columns, channels).

    The palette and the Exif orientation are applied. A TIFF may also have leading axes of pages.

    Raises:
        InputError: If the file is an animation.
    """
    if path.suffix.lower() in (".tif", ".tiff"):
        return read_tiff(path, keep_saved_shape=False)
    with Image.open(path, formats=["PNG", "JPEG", "BMP", "GIF", "PPM", "WEBP"]) as image:
        # MPO is a camera's JPEG with further embedded images, of which the first is read.
        if getattr(image, "n_frames", 1) > 1 and image.format != "MPO":
            raise InputError(f"{path} has several frames, but one is expected. Save it as a TIFF.")
        pixels = _decode_pixels(image, path)
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        pixels = apply_orientation(pixels, orientation, row_axis=0, column_axis=1)
    axis_names = ["row", "column", "channel"][: pixels.ndim]
    return StoredArray.of("", pixels, map(Axis, axis_names))


def _decode_pixels(image: Any, path: Path) -> Array:
    """Return the pixels of the Pillow `image` from `path`, with a palette or CMYK converted to RGB.

    Netpbm and 16-bit colour PNG are decoded without Pillow, which rescales the former to the full
    range and truncates the latter to 8 bits.
    """
    if image.format == "PPM" and image.mode in ("L", "I", "RGB"):
        return _decode_netpbm(image, path)
    if image.format == "PNG":
        raw_mode = str(image.tile[0][3])
        if ";16" in raw_mode and len(image.getbands()) > 1:
            return np.asarray(imagecodecs.png_decode(path.read_bytes()))
    if image.mode == "P":
        palette = np.array(image.getpalette(), np.uint8).reshape(-1, 3)
        return apply_palette(palette, np.asarray(image))
    return np.asarray(image.convert("RGB") if image.mode == "CMYK" else image)


def _decode_netpbm(image: Any, path: Path) -> Array:
    """Return the unscaled uint8 or uint16 samples of the PGM or PPM file `path`.

    The Pillow `image` supplies the shape and the length of the header.
    """
    data = path.read_bytes()
    header_length = image.tile[0][2]
    magic_number, *_, max_value = re.sub(rb"#.*", b"", data[:header_length]).split()
    dtype = np.dtype(">u2" if int(max_value) > 255 else "u1")
    shape = (image.height, image.width, 3) if image.mode == "RGB" else (image.height, image.width)
    if magic_number in (b"P2", b"P3"):  # The ASCII formats.
        samples = np.array(re.sub(rb"#.*", b"", data[header_length:]).split()).astype(dtype)
    else:
        samples = np.frombuffer(data, dtype, count=int(np.prod(shape)), offset=header_length)
    return samples.astype(dtype.newbyteorder("=")).reshape(shape)
