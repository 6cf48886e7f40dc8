"""Whatever `predict` is given, as encoded files that the model can decode."""

import functools
import glob
import io
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from classifier.data import folder, formats, probe
from classifier.errors import UserError
from classifier.runtime.files import files_at


class Input(NamedTuple):
    path: str | None
    read: Callable[[], bytes]
    may_be_litter: bool = False  # found in a folder, and not named as an image


class Loaded(NamedTuple):
    path: str | None
    data: bytes | None
    error: str | None  # with no data either, it was litter


def expand(inputs: Any) -> Iterator[Input]:
    if isinstance(inputs, str | os.PathLike):
        yield from _at_path(os.fsdecode(inputs))
    elif isinstance(inputs, bytes | bytearray | memoryview):
        yield Input(None, lambda: bytes(inputs))
    elif isinstance(inputs, Image.Image):
        yield Input(None, lambda: formats.as_png(inputs))
    elif hasattr(inputs, "__array__") and 2 <= np.ndim(inputs) <= 3:
        pixels = _checked_pixels(np.asarray(inputs))
        yield Input(None, lambda: _png(pixels))
    elif isinstance(inputs, Iterable):
        for item in inputs:
            yield from expand(item)
    else:
        kind = type(inputs).__name__
        raise UserError(f"predict takes paths, bytes and uint8 arrays [H, W, C], not {kind}.")


def load(item: Input) -> Loaded:
    """Call it under `formats.pillow_prepared`."""
    try:
        data = item.read()
        return Loaded(item.path, formats.check(data).converted or data, None)
    except Exception as error:  # Pillow's readers raise errors of many kinds
        if item.may_be_litter and isinstance(error, formats.NoImage | FileNotFoundError):
            return Loaded(item.path, None, None)
        return Loaded(item.path, None, str(getattr(error, "strerror", None) or error))


def _at_path(path: str) -> Iterator[Input]:
    whole = os.path.expanduser(path)
    files = files_at(whole)
    if files.is_folder(whole):
        found = (f"{whole.rstrip('/')}/{name}" for name in folder.files_under(whole))
        yield from (_file(name, is_found=True) for name in found)
    elif files.exists(whole) or glob.escape(whole) == whole:
        yield _file(whole, is_found=False)
    elif not (matches := sorted(glob.glob(whole, recursive=True))):
        yield Input(whole, _no_match)
    else:
        folders = tuple(f"{match.rstrip('/')}/" for match in matches if os.path.isdir(match))
        for match in matches:
            if match.rstrip("/").startswith(folders):
                continue  # `**` matches a folder, and then all that is in it
            yield from _at_path(match) if os.path.isdir(match) else [_file(match, is_found=True)]


def _no_match() -> bytes:
    raise ValueError("matches no file")


def _file(path: str, is_found: bool) -> Input:
    read = functools.partial(probe.read_limited, path)
    return Input(path, read, is_found and not formats.is_image_name(path))


def _checked_pixels(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype != np.uint8 or pixels.shape[2:] not in ((), (1,), (3,), (4,)):
        raise UserError(
            "an image should be a uint8 array [H, W], or [H, W, C] with 1, 3 or 4 channels, not "
            f"{pixels.dtype} {list(pixels.shape)}."
        )
    return pixels[..., 0] if pixels.shape[2:] == (1,) else pixels


def _png(pixels: np.ndarray) -> bytes:
    Image.fromarray(pixels).save(png := io.BytesIO(), "PNG", compress_level=0)
    return png.getvalue()
