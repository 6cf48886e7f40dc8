"""Pictures for people: in a page, or as files that are known to be ours."""

import base64
import io

import numpy as np
from PIL import Image, ImageDraw, ImageOps, PngImagePlugin

from classifier.data import samples
from classifier.data.examples import Examples
from classifier.data.images import resizer
from classifier.runtime import ownership
from classifier.runtime.console import printable
from classifier.runtime.files import absolute, files_at

_SIDE = 128


def as_image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(np.broadcast_to(pixels, (*pixels.shape[:2], 3)).astype(np.uint8))


def photo_of(examples: Examples, index: int, side: int, bit_depth: int | None) -> Image.Image:
    """The whole of it, upright, and at most that large."""
    (file,) = samples.files_of(examples, np.array([index]))
    image = as_image(resizer.decode(file, side // 2, bit_depth))
    image.thumbnail((side, side))
    return image


def data_url(image: Image.Image, kind: str = "png") -> str:
    image.save(file := io.BytesIO(), kind)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def contact_sheet(images: list[Image.Image], captions: list[str], columns: int = 8) -> Image.Image:
    width, height = _SIDE + 4, _SIDE + 20
    sheet = Image.new("RGB", (columns * width, -(-len(images) // columns) * height), "white")
    for index, (image, caption) in enumerate(zip(images, captions, strict=True)):
        left, top = index % columns * width + 2, index // columns * height + 2
        sheet.paste(ImageOps.contain(image, (_SIDE, _SIDE), Image.Resampling.NEAREST), (left, top))
        text = printable(caption)[:22].replace("\n", " ")
        ImageDraw.Draw(sheet).text((left, top + _SIDE + 2), text, fill="black")
    return sheet


def write_png(image: Image.Image, stem: str, taken: set[str] | None = None) -> str:
    """As STEM.png, or else with a number: only a picture of ours, and not `taken`, is replaced."""
    (info := PngImagePlugin.PngInfo()).add_text("Software", "classifier")
    image.save(png := io.BytesIO(), "PNG", pnginfo=info, compress_level=3)
    number, path = 1, f"{stem}.png"
    while path in (taken or ()) or not ownership.is_replaceable(path, _is_our_picture):
        path = f"{stem}-{(number := number + 1)}.png"
    files_at(path).write(absolute(path), png.getvalue())
    return path


def _is_our_picture(png: bytes) -> bool:
    return b"tEXtSoftware\0classifier" in png[:99]
