"""Reads the images of any `Examples` in this process, without the training pipeline."""

import functools
import io
import os
from collections.abc import Callable, Iterator

import numpy as np
from PIL import Image

from classifier.data.examples import Examples, checksum
from classifier.data.images.preprocessing import Preprocessing
from classifier.data.images.resizer import Resizer
from classifier.errors import UserError
from classifier.runtime.files import files_at
from classifier.runtime.hardware import usable_cpus
from classifier.runtime.stores.base import PARALLEL_REQUESTS
from classifier.runtime.threads import ahead

_SHARD_WINDOW = 512  # This many examples are fetched together, because a seek in a shard is slow.


def spread(examples: Examples, most: int) -> np.ndarray:
    """Returns up to `most` evenly spaced indices, since examples are often sorted by class."""
    return np.unique(np.linspace(0, len(examples) - 1, most).round().astype(int))


def files_of(examples: Examples, ids: np.ndarray) -> list[bytes]:
    """Returns the encoded image file of each example in `ids`. Raw pixels are encoded as PNG."""
    stored = examples.images[ids]
    if not examples.is_encoded:
        return [as_png(pixels) for pixels in stored]
    if examples.shards:
        return examples.shards.images_at(stored) if len(stored) else []
    return [files_at(path).read(path) for path in map(os.fsdecode, stored)]


def unchanged_files_of(
    examples: Examples, ids: np.ndarray, fetched: list[bytes] | None = None
) -> list[bytes]:
    """Returns `fetched` or `files_of`. Raises a UserError if a file has changed since indexing."""
    files = fetched or files_of(examples, ids)
    for index, data in zip(ids, files, strict=True):
        _require_unchanged(examples, index, data)
    return files


def as_png(pixels: np.ndarray) -> bytes:
    """Encodes uint8 pixels of shape [H, W] or [H, W, C] as a lossless PNG."""
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    png = io.BytesIO()
    image.save(png, "PNG", compress_level=0)
    return png.getvalue()


def resized_batches(
    examples: Examples, preprocessing: Preprocessing, batch_size: int
) -> Iterator[np.ndarray]:
    """Yields batches of resized images in order, while other threads prepare the next ones."""
    resizer = Resizer(preprocessing)

    def resize(ids: np.ndarray, files: list[bytes] | None) -> np.ndarray:
        if not examples.is_encoded:
            return np.stack([resizer.from_pixels(pixels) for pixels in examples.images[ids]])
        files = unchanged_files_of(examples, ids, files)
        return np.stack([resizer.from_bytes(data) for data in files])

    def tasks() -> Iterator[Callable[[], np.ndarray]]:
        window_size = batch_size * max(_SHARD_WINDOW // batch_size, 1)
        for start in range(0, len(examples), window_size):
            window = np.arange(start, min(start + window_size, len(examples)))
            fetched = files_of(examples, window) if examples.shards else []
            for offset in range(0, len(window), batch_size):
                batch = slice(offset, offset + batch_size)
                yield functools.partial(resize, window[batch], fetched[batch])

    is_remote = examples.is_encoded and not examples.shards and not examples.local_file()
    return ahead(tasks(), PARALLEL_REQUESTS if is_remote else usable_cpus())


def _require_unchanged(examples: Examples, index: int, data: bytes) -> None:
    """Raises an error if an image's bytes no longer have the checksum that indexing recorded."""
    expected = int(examples.facts["checksum"][index])
    if expected and expected != checksum(data):
        name = examples.origin if examples.shards else os.fsdecode(examples.images[index])
        raise UserError(f"{name}: has changed while it was in use. Run this again.")
