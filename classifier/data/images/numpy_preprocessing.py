"""Reproduces `TfPreprocessing` bit for bit on ordinary JPEGs and PNGs, without TensorFlow.

Each step rounds as TensorFlow's kernel does, in float32 and in the same order.
"""

import functools
import io
from typing import Any

import numpy as np
from PIL import Image, JpegImagePlugin, PngImagePlugin
from scipy import sparse

from classifier.data.images.formats import decoders_prepared
from classifier.data.images.preprocessing import JPEG_RATIOS, LUMA, Preprocessing

_float32 = np.float32
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def resize(pixels: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    """Applies a standard preprocessing to one uint8 image [H, W, 1 or 3]."""
    shape = preprocessing.shape
    kernel = preprocessing.interpolation
    if pixels.shape == shape and not preprocessing.crop_fraction:
        return pixels
    pixels = np.broadcast_to(pixels, (*pixels.shape[:2], 3))
    sides = np.array(pixels.shape[:2], _float32)
    target = np.array(shape[:2], _float32)
    if preprocessing.is_padded:
        kept_sides = np.clip(np.rint((target / sides).min() * sides), 1, target).astype(int)
        fill = _float32(255) * np.broadcast_to(np.array(preprocessing.mean, _float32), 3)
        margins = [(n // 2, n - n // 2) for n in target.astype(int) - kept_sides]
        resized = np.pad(_resized(pixels, kept_sides, kernel) - fill, [*margins, (0, 0)]) + fill
    else:
        if fraction := preprocessing.crop_fraction:
            aspect = sides if preprocessing.is_squeezed else target
            kept_sides = np.maximum(
                np.rint(_float32(fraction) * (sides / aspect).min() * aspect), 1
            ).astype(int)
            top, left = (sides.astype(int) - kept_sides) // 2
            pixels = pixels[top : top + kept_sides[0], left : left + kept_sides[1]]
        resized = _resized(pixels, shape[:2], kernel)
    if shape[2] == 1:
        red, green, blue = np.split(resized * np.array(LUMA, _float32), 3, axis=2)
        resized = red + green + blue
    return np.rint(resized, out=resized).clip(0, 255, out=resized).astype(np.uint8, order="C")


def decode(data: bytes, needed_side: int) -> np.ndarray | None:
    """Decodes a file to upright uint8 [H, W, 3], or returns None if that needs TensorFlow.

    A JPEG is downscaled as long as its shorter side stays at least twice `needed_side`.
    """
    is_jpeg = data.startswith(b"\xff\xd8")
    if not (is_jpeg or (data.startswith(b"\x89PNG") and data[24:25] == b"\x08")):
        return None
    reader = JpegImagePlugin.JpegImageFile if is_jpeg else PngImagePlugin.PngImageFile
    try:
        with decoders_prepared():
            image = reader(io.BytesIO(data))
            ratio = max(r for r in JPEG_RATIOS if r == 1 or min(image.size) // needed_side >= 2 * r)
            image.draft(image.mode, (image.width // ratio, image.height // ratio))
            image.load()
    except Exception:  # Pillow's readers raise errors of many kinds.
        return None
    if image.mode == "CMYK":
        return None
    transpose = _TRANSPOSE_BY_ORIENTATION.get(_orientation(data, is_jpeg))
    upright = image if transpose is None else image.transpose(transpose)
    if not image.has_transparency_data:
        return np.asarray(upright if image.mode == "RGB" else upright.convert("RGB"))
    values = np.asarray(upright.convert("RGBA"), _float32)
    alpha = values[..., 3:] * _float32(1 / 255)
    return np.rint(values[..., :3] * alpha + 255 * (1 - alpha)).astype(np.uint8)


def _orientation(data: bytes, is_jpeg: bool) -> int:
    """Reads the EXIF orientation exactly as `exif.py` does.

    Pillow's own reader also looks in XMP, and makes different guesses about malformed files.
    """

    def number(offset: int, length: int, order: Any = "big") -> int:
        return int.from_bytes(data[offset : offset + length].ljust(length, data[-1:]), order)

    def chunk(offset: int) -> tuple[bool, bool, int]:
        """Returns whether a chunk is the EXIF data, whether none can follow, and its length."""
        mark = data[offset : offset + 2]
        name = data[offset + 4 : offset + 8]
        if not is_jpeg:
            return name == b"eXIf", name == b"IDAT", 12 + number(offset, 4)
        is_past = mark[:1] != b"\xff" or mark == b"\xff\xda"
        return (mark, name) == (b"\xff\xe1", b"Exif"), is_past, 2 + number(offset + 2, 2)

    offset = 2 if is_jpeg else 8
    while True:
        is_exif, is_past, length = chunk(offset)
        if is_exif:
            break
        offset += length
        if is_past or offset >= len(data):
            return 1
    tiff = offset + (10 if is_jpeg else 8)
    if data.startswith(b"Exif", tiff):
        tiff += 6
    order = "little" if number(tiff, 1) == ord("I") else "big"
    first = tiff + number(tiff + 4, 4, order) + 2
    entries = range(first, first + 12 * number(first - 2, 2, order), 12)
    values = (
        number(offset + 8, 2, order) for offset in entries if number(offset, 2, order) == 0x0112
    )
    return max([1, *(value for value in values if value <= 8)])


def _resized(pixels: np.ndarray, size: Any, kernel: str) -> np.ndarray:
    """Resizes an image to float32 [*size, 3], first vertically and then horizontally."""
    height, width, _ = pixels.shape
    rows, columns = map(int, size)
    resized = _resize_weights(height, rows, kernel) @ pixels.reshape(height, -1).astype(_float32)
    resized = resized.reshape(rows, width, 3).transpose(1, 2, 0).reshape(width, -1)
    return (
        (_resize_weights(width, columns, kernel) @ resized)
        .reshape(columns, 3, rows)
        .transpose(2, 0, 1)
    )


@functools.lru_cache(256)
def _resize_weights(old_size: int, new_size: int, kernel: str) -> sparse.csr_array:
    """Returns the [new_size, old_size] weights of an antialiased resize along one axis."""
    step = _float32(1 / float(_float32(new_size) / _float32(old_size)))
    stretch = max(step, _float32(1))
    radius = stretch * (2 if kernel == "bicubic" else 1)
    centres = (np.arange(new_size, dtype=_float32)[:, None] + 0.5) * step
    first, last = (
        np.clip(end, 0, old_size - 1)
        for end in (np.ceil(centres - radius - 0.5), np.floor(centres + radius - 0.5))
    )
    sources = first + np.arange(int((last - first).max()) + 1, dtype=_float32)
    x = np.abs((sources + 0.5 - centres) * (1 / stretch))
    is_used = sources <= last
    if kernel == "bicubic":
        far = np.where(x < 2, ((-0.5 * x + 2.5) * x - 4) * x + 2, 0)
        weights = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, far) * is_used
    else:
        weights = np.maximum(1 - x, 0) * is_used
    weights *= 1 / weights.cumsum(1)[:, -1:]
    starts = np.append(0, is_used.sum(1).cumsum())
    return sparse.csr_array(
        (weights[is_used], sources[is_used].astype(int), starts), (new_size, old_size)
    )
