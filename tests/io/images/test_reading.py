"""Reading of images and TIFF stacks, compared with Pillow and tifffile."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image, ImageOps

import polyad
from tests.support.generators import draw_normal

VALUES = np.arange(60).reshape(3, 4, 5)
RGB_PIXELS = np.moveaxis(VALUES, 0, -1).astype("u1") * 4
GRAY_PIXELS = RGB_PIXELS[..., 0]
RGB_PIXELS_16_BIT = RGB_PIXELS.astype("u2") * 250 + 1


def make_netpbm_writer(magic_number, max_value, values):
    """Return a function that writes `values` to a path as a 5×4 Netpbm image."""
    body = (
        values.astype(">u2").tobytes()
        if magic_number > 4
        else " ".join(map(str, values.flat)).encode()
    )
    return lambda path: path.write_bytes(
        f"P{magic_number}\n# note\n5 4\n{max_value}\n".encode() + body
    )


def write_with_palette(path):
    image = Image.fromarray(np.arange(20, dtype="u1").reshape(4, 5))
    image.putpalette(RGB_PIXELS.tobytes())
    image.save(path)


IMAGES = {
    "palette.tif": (write_with_palette, RGB_PIXELS),
    "palette.png": (write_with_palette, RGB_PIXELS),
    "greys.gif": (Image.fromarray(GRAY_PIXELS).save, GRAY_PIXELS),
    "lzw.tif": (
        lambda p: Image.fromarray(GRAY_PIXELS).save(p, compression="tiff_lzw"),
        GRAY_PIXELS,
    ),
    "inverted.tif": (
        lambda p: tifffile.imwrite(p, 65535 - RGB_PIXELS_16_BIT[..., 0], photometric="miniswhite"),
        RGB_PIXELS_16_BIT[..., 0],
    ),
    "bits.tif": (
        lambda p: tifffile.imwrite(p, GRAY_PIXELS > 30, photometric="miniswhite"),
        GRAY_PIXELS <= 30,
    ),
    "planar.tif": (
        lambda p: tifffile.imwrite(
            p, np.moveaxis(RGB_PIXELS_16_BIT, -1, 0), photometric="rgb", planarconfig="separate"
        ),
        RGB_PIXELS_16_BIT,
    ),
    "nodata.tif": (
        lambda p: tifffile.imwrite(p, GRAY_PIXELS, extratags=[(42113, "s", 0, "8", True)]),
        np.where(GRAY_PIXELS == 8, np.nan, GRAY_PIXELS),
    ),
    "16-bit.png": (
        lambda p: p.write_bytes(imagecodecs.png_encode(RGB_PIXELS_16_BIT.copy())),
        RGB_PIXELS_16_BIT,
    ),
    "16-bit-gray.png": (Image.fromarray(RGB_PIXELS_16_BIT[..., 0]).save, RGB_PIXELS_16_BIT[..., 0]),
    "16-bit.ppm": (make_netpbm_writer(6, 65535, RGB_PIXELS_16_BIT), RGB_PIXELS_16_BIT),
    "twelve-bits.pgm": (
        make_netpbm_writer(5, 4095, RGB_PIXELS_16_BIT[..., 0] // 16),
        RGB_PIXELS_16_BIT[..., 0] // 16,
    ),
    "ascii.ppm": (make_netpbm_writer(3, 65535, RGB_PIXELS_16_BIT), RGB_PIXELS_16_BIT),
}
DENSE_VALUES = draw_normal(0, (4, 5, 6))


@pytest.mark.parametrize("name", IMAGES)
def test_load_returns_displayed_pixel_values(tmp_path, name):
    write, expected = IMAGES[name]
    write(tmp_path / name)
    assert_array_equal(polyad.load(tmp_path).data[0], expected)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_load_applies_exif_orientation_like_pillow(tmp_path, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(RGB_PIXELS).save(tmp_path / "a.png", exif=exif)
    tifffile.imwrite(tmp_path / "b.tif", RGB_PIXELS, extratags=[(274, "H", 1, orientation, True)])
    with Image.open(tmp_path / "a.png") as image:
        assert_array_equal(polyad.load(tmp_path), [np.asarray(ImageOps.exif_transpose(image))] * 2)


def test_load_orders_tiff_pages_and_skips_previews(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        for page, compression in zip(VALUES, ["zlib", None, "zlib"], strict=True):
            file.write(page, compression=compression, metadata=None)
            file.write(page[::2, ::2], subfiletype=1, metadata=None)
    with tifffile.TiffWriter(tmp_path / "b.tif") as file:
        for number in (2, 0, 1):
            file.write(VALUES[number], metadata=None, extratags=[(297, "H", 2, (number, 3), True)])
    for name in ("a.tif", "b.tif"):
        assert_array_equal(polyad.load(tmp_path / name), VALUES)
    tifffile.imwrite(tmp_path / "c.tif", RGB_PIXELS, photometric="cielab")
    with pytest.raises(polyad.InputError, match="CIELAB"):
        polyad.load(tmp_path / "c.tif")


@pytest.mark.parametrize(
    ("dtype", "tag", "nodata_value"),
    [
        ("f4", "-3.4028234663852886e+38", np.finfo("f4").min),
        ("f4", "-3.40282346638529e+38", np.finfo("f4").min),
        ("f4", "-9999,1", -9999.1),
        ("i2", "-9999.0", -9999),
        ("u1", "-9999", None),
    ],
)
def test_load_masks_gdal_nodata_values(tmp_path, dtype, tag, nodata_value):
    pixels = VALUES[0].astype(dtype)
    expected = VALUES[0] * 1.0
    if nodata_value is not None:
        pixels[1, 1] = nodata_value
        expected[1, 1] = np.nan
    tifffile.imwrite(tmp_path / "a.tif", pixels, extratags=[(42113, "s", 0, tag, True)])
    assert_array_equal(polyad.load(tmp_path / "a.tif"), expected)


def test_load_stacks_image_directory_and_rejects_inconsistent_images(tmp_path):
    pixels = (abs(draw_normal(0, (3, 5, 6, 3))) * 50).astype(np.uint8)
    directory = tmp_path / "images"
    directory.mkdir()
    for name, image in zip(["1.png", "2.PNG", "license_plate.bmp"], pixels, strict=True):
        Image.fromarray(image).save(directory / name)
    (directory / "labels.csv").write_text("notes")
    np.testing.assert_array_equal(polyad.load(directory), pixels)
    first, *frames = map(Image.fromarray, pixels)
    first.save(directory / "11.png", save_all=True, append_images=frames)
    with pytest.raises(polyad.InputError, match="several frames"):
        polyad.load(directory)
    Image.fromarray(pixels[0, 1:]).save(directory / "11.png")
    with pytest.raises(polyad.InputError, match=r"11\.png is 4×6×3"):
        polyad.load(directory)


def test_load_reads_tiff_pages_and_rejects_truncated_file(tmp_path):
    for page in DENSE_VALUES:
        path = tmp_path / "a.TIF"
        tifffile.imwrite(path, page, append=True)
    np.testing.assert_array_equal(polyad.load(path), DENSE_VALUES)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4 - 20])
    with pytest.raises(polyad.InputError, match=r"a\.TIF"):
        polyad.load(path)
