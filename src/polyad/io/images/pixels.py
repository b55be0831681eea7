"""Palette lookup and orientation, which are the same for all image formats."""

import numpy as np

from polyad.algebra import Array


def apply_palette(palette: Array, indices: Array) -> Array:
    """Look up each pixel of `indices` in `palette`, of shape (n_colors, 3).

    The result has shape (*indices.shape, 3), or that of `indices` if all colours are greys. An
    index beyond the palette takes its last colour.
    """
    is_grayscale = (palette == palette[:, :1]).all()
    colors = palette[:, 0] if is_grayscale else palette
    return colors.take(indices, axis=0, mode="clip")


def apply_orientation(pixels: Array, orientation: int, row_axis: int, column_axis: int) -> Array:
    """Return an upright view of `pixels`, given their TIFF or Exif `orientation` tag (1 to 8)."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(row_axis, column_axis)
    if orientation in (3, 4, 7, 8):
        pixels = np.flip(pixels, row_axis)
    if orientation in (2, 3, 6, 7):
        pixels = np.flip(pixels, column_axis)
    return pixels
