"""Gives `TfPreprocessing`'s pixels for a usual JPEG or PNG, bit for bit, without TensorFlow.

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

_F = np.float32
_TURNS = dict(
    enumerate(
        (
            Image.Transpose.FLIP_LEFT_RIGHT,
            Image.Transpose.ROTATE_180,
            Image.Transpose.FLIP_TOP_BOTTOM,
            Image.Transpose.TRANSPOSE,
            Image.Transpose.ROTATE_270,
            Image.Transpose.TRANSVERSE,
            Image.Transpose.ROTATE_90,
        ),
        2,
    )
)


def resize(pixels: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    """Applies a standard preprocessing to one uint8 image [H, W, 1 or 3]."""
    shape, kernel = preprocessing.shape, preprocessing.interpolation
    if pixels.shape == shape and not preprocessing.crop_fraction:
        return pixels
    pixels = np.broadcast_to(pixels, (*pixels.shape[:2], 3))
    sides, target = np.array(pixels.shape[:2], _F), np.array(shape[:2], _F)
    if preprocessing.is_padded:
        kept = np.clip(np.rint((target / sides).min() * sides), 1, target).astype(int)
        field = _F(255) * np.broadcast_to(np.array(preprocessing.mean, _F), 3)
        margins = [(n // 2, n - n // 2) for n in target.astype(int) - kept]
        found = np.pad(_resized(pixels, kept, kernel) - field, [*margins, (0, 0)]) + field
    else:
        if share := preprocessing.crop_fraction:
            aspect = sides if preprocessing.is_squeezed else target
            kept = np.maximum(np.rint(_F(share) * (sides / aspect).min() * aspect), 1).astype(int)
            top, left = (sides.astype(int) - kept) // 2
            pixels = pixels[top : top + kept[0], left : left + kept[1]]
        found = _resized(pixels, shape[:2], kernel)
    if shape[2] == 1:
        red, green, blue = np.split(found * np.array(LUMA, _F), 3, axis=2)
        found = red + green + blue
    return np.rint(found, out=found).clip(0, 255, out=found).astype(np.uint8, order="C")


def decode(data: bytes, needed: int) -> np.ndarray | None:
    """Returns the upright uint8 [H, W, 3], or None for a file that only TensorFlow decodes alike.

    A JPEG is reduced as long as its shorter side stays at least twice `needed`.
    """
    is_jpeg = data.startswith(b"\xff\xd8")
    if not (is_jpeg or (data.startswith(b"\x89PNG") and data[24:25] == b"\x08")):
        return None
    reader = JpegImagePlugin.JpegImageFile if is_jpeg else PngImagePlugin.PngImageFile
    try:
        with decoders_prepared():
            image = reader(io.BytesIO(data))
            ratio = max(r for r in JPEG_RATIOS if r == 1 or min(image.size) // needed >= 2 * r)
            image.draft(image.mode, (image.width // ratio, image.height // ratio))
            image.load()
    except Exception:  # Pillow's readers raise errors of many kinds
        return None
    if image.mode == "CMYK":
        return None
    turn = _TURNS.get(_orientation(data, is_jpeg))
    upright = image if turn is None else image.transpose(turn)
    if not image.has_transparency_data:
        return np.asarray(upright if image.mode == "RGB" else upright.convert("RGB"))
    values = np.asarray(upright.convert("RGBA"), _F)
    alpha = values[..., 3:] * _F(1 / 255)
    return np.rint(values[..., :3] * alpha + 255 * (1 - alpha)).astype(np.uint8)


def _orientation(data: bytes, is_jpeg: bool) -> int:
    """As `exif.py` reads it. Pillow also looks in XMP, and makes other guesses at odd files."""

    def number(at: int, length: int, order: Any = "big") -> int:
        return int.from_bytes(data[at : at + length].ljust(length, data[-1:]), order)

    def chunk(at: int) -> tuple[bool, bool, int]:
        """Whether it is the EXIF, whether it is past any, and its length."""
        mark, name = data[at : at + 2], data[at + 4 : at + 8]
        if not is_jpeg:
            return name == b"eXIf", name == b"IDAT", 12 + number(at, 4)
        is_past = mark[:1] != b"\xff" or mark == b"\xff\xda"
        return (mark, name) == (b"\xff\xe1", b"Exif"), is_past, 2 + number(at + 2, 2)

    at = 2 if is_jpeg else 8
    while not (found := chunk(at))[0]:
        if found[1] or (at := at + found[2]) >= len(data):
            return 1
    tiff = at + (10 if is_jpeg else 8)
    tiff += 6 * data.startswith(b"Exif", tiff)
    order = "little" if number(tiff, 1) == ord("I") else "big"
    first = tiff + number(tiff + 4, 4, order) + 2
    entries = range(first, first + 12 * number(first - 2, 2, order), 12)
    values = (number(at + 8, 2, order) for at in entries if number(at, 2, order) == 0x0112)
    return max([1, *(value for value in values if value <= 8)])


def _resized(pixels: np.ndarray, size: Any, kernel: str) -> np.ndarray:
    """float32. The rows are filtered, and then the columns."""
    (height, width, _), (rows, columns) = pixels.shape, map(int, size)
    found = _filter(height, rows, kernel) @ pixels.reshape(height, -1).astype(_F)
    found = found.reshape(rows, width, 3).transpose(1, 2, 0).reshape(width, -1)
    return (_filter(width, columns, kernel) @ found).reshape(columns, 3, rows).transpose(2, 0, 1)


@functools.lru_cache(256)
def _filter(before: int, after: int, kernel: str) -> sparse.csr_array:
    """[after, before]: the weights of an antialiased resize along one axis."""
    step = _F(1 / float(_F(after) / _F(before)))
    stretch = max(step, _F(1))
    reach = stretch * (2 if kernel == "bicubic" else 1)
    centres = (np.arange(after, dtype=_F)[:, None] + 0.5) * step
    first, last = (
        np.clip(end, 0, before - 1)
        for end in (np.ceil(centres - reach - 0.5), np.floor(centres + reach - 0.5))
    )
    sources = first + np.arange(int((last - first).max()) + 1, dtype=_F)
    x, is_used = np.abs((sources + 0.5 - centres) * (1 / stretch)), sources <= last
    if kernel == "bicubic":
        far = np.where(x < 2, ((-0.5 * x + 2.5) * x - 4) * x + 2, 0)
        weights = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, far) * is_used
    else:
        weights = np.maximum(1 - x, 0) * is_used
    weights *= 1 / weights.cumsum(1)[:, -1:]
    starts = np.append(0, is_used.sum(1).cumsum())
    return sparse.csr_array(
        (weights[is_used], sources[is_used].astype(int), starts), (after, before)
    )
