"""Renders images for people to look at, as data URLs in a page or as PNG files."""

import base64
import io
import math

import numpy as np
from PIL import Image, ImageDraw, ImageOps, PngImagePlugin

from classifier.data import samples
from classifier.data.examples import Examples
from classifier.data.images import resizer
from classifier.runtime import ownership
from classifier.runtime.console import printable
from classifier.runtime.files import absolute, files_at

_TILE_SIDE = 128


def as_image(pixels: np.ndarray) -> Image.Image:
    """Converts pixels [H, W, 1 or 3] to an RGB Pillow image."""
    return Image.fromarray(np.broadcast_to(pixels, (*pixels.shape[:2], 3)).astype(np.uint8))


def photo_of(examples: Examples, index: int, side: int, bit_depth: int | None) -> Image.Image:
    """Returns an example's uncropped, upright image, shrunk to fit in `side` x `side` pixels."""
    (file,) = samples.files_of(examples, np.array([index]))
    image = as_image(resizer.decode(file, side // 2, bit_depth))
    image.thumbnail((side, side))
    return image


def data_url(image: Image.Image, kind: str = "png") -> str:
    """Encodes an image as a `data:` URL. `kind` is the file format, `png` or `jpeg`."""
    file = io.BytesIO()
    image.save(file, kind)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def contact_sheet(images: list[Image.Image], captions: list[str], columns: int = 8) -> Image.Image:
    """Lays the images out in a grid, with a caption under each image."""
    cell_width = _TILE_SIDE + 4
    cell_height = _TILE_SIDE + 20
    rows = math.ceil(len(images) / columns)
    sheet = Image.new("RGB", (columns * cell_width, rows * cell_height), "white")
    for index, (image, caption) in enumerate(zip(images, captions, strict=True)):
        row, column = divmod(index, columns)
        left = column * cell_width + 2
        top = row * cell_height + 2
        tile = ImageOps.contain(image, (_TILE_SIDE, _TILE_SIDE), Image.Resampling.NEAREST)
        sheet.paste(tile, (left, top))
        text = printable(caption)[:22].replace("\n", " ")
        ImageDraw.Draw(sheet).text((left, top + _TILE_SIDE + 2), text, fill="black")
    return sheet


def write_png(image: Image.Image, stem: str, taken: set[str] | None = None) -> str:
    """Writes the image as STEM.png, or else STEM-2.png and so on, and returns the path.

    An existing file is replaced only if this function wrote it and its path is not in `taken`.
    """
    info = PngImagePlugin.PngInfo()
    info.add_text("Software", "classifier")
    png = io.BytesIO()
    image.save(png, "PNG", pnginfo=info, compress_level=3)
    number = 1
    path = f"{stem}.png"
    while path in (taken or ()) or not ownership.is_replaceable(path, _is_written_by_classifier):
        number += 1
        path = f"{stem}-{number}.png"
    files_at(path).write(absolute(path), png.getvalue())
    return path


def _is_written_by_classifier(png: bytes) -> bool:
    return b"tEXtSoftware\0classifier" in png[:99]
