"""Reads each file once before training, so that a bad one is named now and not hours in."""

import concurrent.futures
import io
import logging
import os
import warnings

import numpy as np
from PIL import Image, UnidentifiedImageError

from classifier.data.examples import FACTS, digest
from classifier.errors import UserError
from classifier.runtime.files import Entry, files_at
from classifier.runtime.hardware import usable_cpus

log = logging.getLogger(__name__)

MAX_FILE_BYTES = 512 * 2**20
_DECODED = ("JPEG", "MPO", "PNG", "GIF", "BMP", "WEBP")
_EXTENSIONS = (".jpg", ".jpeg", ".jfif", ".png", ".gif", ".bmp", ".webp")
_OTHER_EXTENSIONS = (".tif", ".tiff", ".heic", ".heif", ".avif", ".pgm", ".ppm")
_FORMATS = "JPEG, PNG, GIF, BMP or WebP"
_NO_IMAGE = (0, 0, 0, 0)
_CHUNK = 64


def is_image_name(name: str) -> bool:
    return name.lower().endswith(_EXTENSIONS + _OTHER_EXTENSIONS)


def inspect(files: list[tuple[str, Entry]], known: np.ndarray) -> np.ndarray:
    """The FACTS of each file; `channels` is 0 for one that is no image and doesn't claim to be."""
    facts = np.zeros(len(files), FACTS)
    stamps = (digest(os.fsencode(f"{path}:{e.size}:{e.modified_ns}")) for path, e in files)
    facts["stamp"] = np.fromiter(stamps, np.uint64, len(files))
    _, here, there = np.intersect1d(facts["stamp"], known["stamp"], return_indices=True)
    facts[here] = known[there]
    unread = np.flatnonzero(facts["channels"] == 0)
    if len(unread) >= 5_000:
        log.info(f"Reading {len(unread):,} files once, to check them.")

    def inspect_chunk(start: int) -> list[str]:
        problems = []
        for index in unread[start : start + _CHUNK]:
            try:
                facts[index] = (facts["stamp"][index], *_inspect(*files[index]))
            except Exception as error:  # Pillow's readers raise many kinds
                problems.append(f"{files[index][0]}: {getattr(error, 'strerror', None) or error}")
        return problems

    with warnings.catch_warnings(), concurrent.futures.ThreadPoolExecutor(usable_cpus()) as pool:
        warnings.simplefilter("ignore")
        chunks = pool.map(inspect_chunk, range(0, len(unread), _CHUNK))
        problems = [problem for chunk in chunks for problem in chunk]
    if problems:
        rest = [f"and {len(problems) - 20:,} more"] if len(problems) > 20 else []
        lines = "\n  ".join(problems[:20] + rest)
        raise UserError(f"these images cannot be read. Replace or remove them:\n  {lines}")
    return facts


def _inspect(path: str, entry: Entry) -> tuple[int, int, int, int]:
    if entry.size > MAX_FILE_BYTES:
        if is_image_name(path):
            raise ValueError(f"is over {MAX_FILE_BYTES // 2**20} MiB")
        return _NO_IMAGE
    data = files_at(path).read(path)
    try:
        image = Image.open(io.BytesIO(data))
    except UnidentifiedImageError:
        if is_image_name(path):
            raise ValueError(f"is not a {_FORMATS} image" if data else "is empty") from None
        return _NO_IMAGE
    if image.format not in _DECODED:
        if is_image_name(path):
            raise ValueError(f"is {image.format}; convert it to {_FORMATS}")
        return _NO_IMAGE
    width, height = image.size
    channels = 1 if image.mode in ("1", "L", "LA", "I", "I;16") else 3
    image.draft(image.mode, (1, 1))  # a JPEG is checked at an eighth of its size
    image.load()
    if image.format in ("GIF", "BMP", "WEBP"):
        _check_with_tensorflow(data)
    return digest(data), height, width, channels


def _check_with_tensorflow(data: bytes) -> None:
    """Of these formats, TensorFlow decodes fewer variants than Pillow."""
    import tensorflow as tf

    from classifier.data.decode import decode

    try:
        decode(tf.constant(data), (1, 1))
    except tf.errors.OpError:
        raise ValueError("is a variant that TensorFlow cannot decode; save it as PNG") from None
