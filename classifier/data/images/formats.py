"""Checks one encoded image, and converts it if TensorFlow cannot decode it."""

from __future__ import annotations

import contextlib
import io
import re
import warnings
from collections.abc import Iterator
from typing import NamedTuple, cast

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from classifier.runtime.startup import Later, tf
from classifier.runtime.threads import shared

decoding = Later("classifier.data.images.decode")
MAX_FILE_BYTES = 512 * 2**20
MAX_JPEG_PIXELS = 500_000_000  # a JPEG is decoded at a reduced size
MAX_OTHER_PIXELS = 250_000_000
_CONVERTED_SIDE = 2048
_NATIVE = ("JPEG", "MPO", "PNG", "GIF", "BMP", "WEBP")  # those that TensorFlow may decode
# Of the other formats, some have no signature, and any file would pass for a damaged one.
_KNOWN_BY_CONTENT = ("JPEG", "PNG", "GIF", "BMP", "WEBP", "TIFF", "AVIF", "HEIF")
# These are films or data, or are drawn by another program.
_NO_STILLS = ("BUFR", "EPS", "FLI", "GRIB", "HDF5", "IPTC", "MPEG", "WMF")
_OF_FORMAT_1 = {
    "jpg",
    "jpeg",
    "jpe",
    "jfif",
    "png",
    "gif",
    "bmp",
    "webp",
    "tif",
    "tiff",
    "heic",
    "heif",
}
_FORMATS = {e[1:]: name for e, name in Image.registered_extensions().items() if name in Image.OPEN}
EXTENSIONS = _OF_FORMAT_1 | {"hif"} | {e for e, name in _FORMATS.items() if name not in _NO_STILLS}


class NoImage(ValueError):
    """The bytes are no image at all, as opposed to a damaged one."""


class Checked(NamedTuple):
    """Holds what decoding an image has shown."""

    height: int  # as the image is shown, after its EXIF orientation
    width: int
    channels: int
    converted: bytes | None  # a PNG that stands in for it
    bits: int = 0  # that the largest value of a 16-bit image needs
    is_turned: bool = False  # whether the file stores its height and width the other way round


def is_image_name(name: str) -> bool:
    return "." in name and name.rpartition(".")[2].lower() in EXTENSIONS


def was_read_in_format_1(name: str) -> bool:
    return not is_image_name(name) or name.rpartition(".")[2].lower() in _OF_FORMAT_1


@shared
def pillow_prepared() -> Iterator[None]:
    """Around `check`: with our pixel limits in place of Pillow's, and without its warnings."""
    pillow_heif.register_heif_opener()
    Image.init()
    limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    # `catch_warnings` would also undo what another thread does meanwhile.
    warnings.filterwarnings("ignore", module=r"PIL\.|pillow_heif\.")
    ours = warnings.filters[0]
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS = limit
        with contextlib.suppress(ValueError):
            cast(list, warnings.filters).remove(ours)


def check(data: bytes, bit_depth: int | None = None, may_be_litter: bool = False) -> Checked:
    """Decodes all of it. Pillow's readers raise errors of many kinds."""
    rare = () if may_be_litter else [name for name in Image.ID if name not in _NO_STILLS]
    try:
        image = Image.open(io.BytesIO(data), formats=(*_KNOWN_BY_CONTENT, *rare))
    except UnidentifiedImageError:
        raise NoImage("is not an image" if data else "is empty") from None
    except OSError as error:
        raise ValueError(f"is cut off or damaged ({error})") from None
    width, height = image.size
    is_jpeg = image.format in ("JPEG", "MPO")
    if width * height > (limit := MAX_JPEG_PIXELS if is_jpeg else MAX_OTHER_PIXELS):
        raise ValueError(f"is {width:,} x {height:,} pixels, over the limit of {limit:,}")
    channels = 1 if image.mode.split(";")[0] in ("1", "L", "LA", "I", "F") else 3
    is_deep = _has_16_bits(image)
    image.draft(image.mode, (1, 1))  # a JPEG is checked at an eighth of its size
    try:
        image.load()
    except (OSError, ValueError, EOFError) as error:  # the last two are libheif's
        raise ValueError(f"is cut off or damaged ({str(error).strip()})") from None
    if is_turned := _is_on_its_side(image):
        height, width = width, height
    if is_jpeg and image.mode != "CMYK" and data.rstrip(b"\0").endswith(b"\xff\xd9"):
        return Checked(height, width, channels, None, 0, is_turned)
    is_huge = not is_jpeg and width * height > (2 * _CONVERTED_SIDE) ** 2
    is_native = image.format in _NATIVE and (_is_whole if image.format == "PNG" else _decodes)(data)
    bits = _bits_used(image) if is_deep else 0
    if is_native and not is_huge:
        return Checked(height, width, channels, None, bits, is_turned)
    whole = Image.open(io.BytesIO(data)) if is_jpeg else image
    converted = as_png(whole, bit_depth if is_deep else None)
    return Checked(height, width, channels, converted, bits, is_turned)


def _is_on_its_side(loaded: Image.Image) -> bool:
    """Loading has already turned a TIFF or a HEIC, and removed its orientation."""
    try:
        return loaded.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    except Exception:  # damaged EXIF is ignored, as in decoding
        return False


def _has_16_bits(image: Image.Image) -> bool:
    """Before it is loaded: of colours, Pillow keeps only the high bytes."""
    is_netpbm = image.format == "PPM" and image.mode == "I"
    return (
        is_netpbm
        or image.mode.startswith("I;16")
        or any(
            re.search(r"(RGB|RGBA|LA);16[BLN]", str(tile[3])) for tile in getattr(image, "tile", ())
        )
    )


def _bits_used(image: Image.Image) -> int:
    if image.mode.startswith("I"):
        return max(int(np.asarray(image).max()).bit_length(), 1)
    return int(np.asarray(image.convert("RGB")).max()).bit_length() + 8


def _is_whole(png: bytes) -> bool:
    """Pillow shows a PNG with a wrong checksum, or without its end. TensorFlow refuses it."""
    try:
        Image.open(io.BytesIO(png)).verify()
    except (OSError, SyntaxError):
        return False
    return b"IEND\xaeB`\x82" in png


def _decodes(data: bytes) -> bool:
    """Of some formats, TensorFlow takes fewer variants than Pillow."""
    if data.startswith(b"BM") and data[28:30] not in (b"\x08\0", b"\x18\0"):
        return False  # it would take the spare byte of a 32-bit BMP for alpha
    return tensorflow_decodes(data)


def tensorflow_decodes(data: bytes) -> bool:
    try:
        decoding.decode(tf.constant(data), (1, 1))
    except tf.errors.OpError:
        return False
    return True


def as_png(image: Image.Image, bit_depth: int | None = None) -> bytes:
    """`bit_depth` is that of a 16-bit image's values."""
    if image.mode == "F" or (image.mode == "I" and image.format != "PPM"):
        raise ValueError("has 32-bit pixels, whose range is unknown; save it with 8 or 16 bits")
    image, unused_bits = ImageOps.exif_transpose(image), 16 - (bit_depth or 16)
    if image.mode.startswith("I"):
        image = Image.fromarray(np.minimum(np.asarray(image) >> 8 - unused_bits, 255).astype("u1"))
    elif unused_bits:
        image = image.convert("RGB").point(lambda value: min(value << unused_bits, 255))
    image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    image.thumbnail((_CONVERTED_SIDE, _CONVERTED_SIDE), Image.Resampling.BILINEAR)
    image.info.clear()  # or the orientation would be applied twice
    image.save(png := io.BytesIO(), "PNG", compress_level=1)
    return png.getvalue()
