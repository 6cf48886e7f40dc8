"""Checks one encoded image, and converts it if TensorFlow cannot decode it."""

import contextlib
import io
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pillow_heif
import tensorflow as tf
from PIL import Image, ImageOps, UnidentifiedImageError

from classifier.data.decode import decode

MAX_FILE_BYTES = 512 * 2**20
MAX_JPEG_PIXELS = 500_000_000  # a JPEG is decoded at a reduced size
MAX_OTHER_PIXELS = 250_000_000
_CONVERTED_SIDE = 2048
_OPENED = ("JPEG", "PNG", "GIF", "BMP", "WEBP", "TIFF", "HEIF")
_EXTENSIONS = "jpg jpeg jpe jfif png gif bmp webp tif tiff heic heif avif"


class NoImage(ValueError):
    pass


class Checked(NamedTuple):
    height: int
    width: int
    channels: int
    converted: bytes | None  # a PNG that stands in for it


def is_image_name(name: str) -> bool:
    return "." in name and name.rpartition(".")[2].lower() in _EXTENSIONS.split()


@contextlib.contextmanager
def pillow_prepared() -> Iterator[None]:
    """Around `check`: with our pixel limits in place of Pillow's, and without its warnings."""
    pillow_heif.register_heif_opener()
    Image.init()
    limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        Image.MAX_IMAGE_PIXELS = limit


def check(data: bytes) -> Checked:
    """Decodes all of it. Pillow's readers raise errors of many kinds."""
    try:
        image = Image.open(io.BytesIO(data), formats=_OPENED)
    except UnidentifiedImageError:
        problem = "is not a JPEG, PNG, GIF, BMP, WebP, TIFF or HEIC image"
        raise NoImage(problem if data else "is empty") from None
    except OSError as error:
        raise ValueError(f"is cut off or damaged ({error})") from None
    width, height = image.size
    is_jpeg = image.format in ("JPEG", "MPO")
    if width * height > (limit := MAX_JPEG_PIXELS if is_jpeg else MAX_OTHER_PIXELS):
        raise ValueError(f"is {width:,} x {height:,} pixels, over the limit of {limit:,}")
    channels = 1 if image.mode.split(";")[0] in ("1", "L", "LA", "I", "F") else 3
    image.draft(image.mode, (1, 1))  # a JPEG is checked at an eighth of its size
    try:
        image.load()
    except OSError as error:
        raise ValueError(f"is cut off or damaged ({error})") from None
    if is_jpeg and image.mode != "CMYK" and data.rstrip(b"\0").endswith(b"\xff\xd9"):
        return Checked(height, width, channels, None)
    is_huge = not is_jpeg and width * height > (2 * _CONVERTED_SIDE) ** 2
    is_native = image.format == "PNG" or (image.format not in ("TIFF", "HEIF") and _decodes(data))
    if is_native and not is_huge:
        return Checked(height, width, channels, None)
    return Checked(
        height, width, channels, as_png(Image.open(io.BytesIO(data)) if is_jpeg else image)
    )


def _decodes(data: bytes) -> bool:
    """Of some formats, TensorFlow takes fewer variants than Pillow."""
    if data.startswith(b"BM") and data[28:30] not in (b"\x08\0", b"\x18\0"):
        return False  # it would take the spare byte of a 32-bit BMP for alpha
    try:
        decode(tf.constant(data), (1, 1))
    except tf.errors.OpError:
        return False
    return True


def as_png(image: Image.Image) -> bytes:
    image = ImageOps.exif_transpose(image)
    if image.mode == "F" or image.mode == "I":
        raise ValueError("has 32-bit pixels, whose range is unknown; save it with 8 or 16 bits")
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    image.thumbnail((_CONVERTED_SIDE, _CONVERTED_SIDE), Image.Resampling.BILINEAR)
    image.info.clear()  # or the orientation would be applied twice
    image.save(png := io.BytesIO(), "PNG", compress_level=1)
    return png.getvalue()
