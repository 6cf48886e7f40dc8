"""Reads MNIST-style IDX files, gzipped or not."""

import gzip
import io
import math
import re
import struct
import zlib

import numpy as np

from classifier.config.dataset import Source
from classifier.data.examples import MAX_CLASSES, Examples
from classifier.data.sources.context import ReadContext
from classifier.errors import UserError
from classifier.runtime.files import files_at

MAX_BYTES = 8 * 2**30
_NAME = re.compile(r"(?!\.)(.+)[-_.](images|labels)[-_.]idx\d[-_.]\w+(\.gz)?", re.IGNORECASE)
_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4"}


def splits(source: Source, context: ReadContext) -> list[str]:
    if names := list(files_by_split(source.folder)):
        return names
    raise UserError(
        f"{source.folder}: has no IDX files. Name them like train-images-idx3-ubyte and "
        "train-labels-idx1-ubyte."
    )


def files_by_split(folder: str) -> dict[str, dict[str, str]]:
    """Returns the paths of the `images` and `labels` for each prefix, such as `train` or `t10k`."""
    files = files_at(folder)
    found = dict[str, dict[str, str]]()
    for name in files.names(folder):
        if (match := _NAME.fullmatch(name)) and not files.is_folder(f"{folder}/{name}"):
            found.setdefault(match[1], {}).setdefault(match[2].lower(), f"{folder}/{name}")
    return found


def read(source: Source, split: str | None, context: ReadContext) -> Examples:
    folder = source.folder
    paths = files_by_split(folder)[str(split)]
    for kind in ("images", "labels"):
        if kind not in paths:
            raise UserError(f"{folder}: has no {split}-{kind} file. Put it beside the other one.")
    images, labels = _read_array(paths["images"]), _read_array(paths["labels"])
    images = images[..., None] if images.ndim == 3 else images
    if images.dtype != np.uint8 or images.ndim != 4 or images.shape[3] not in (1, 3):
        raise UserError(f"{paths['images']}: should hold 8-bit grey or RGB images.")
    if labels.shape != images.shape[:1]:
        raise UserError(
            f"{paths['labels']}: has {labels.size:,} labels for the {len(images):,} images of "
            f"{paths['images']}. Use two files that belong together."
        )
    if labels.min() < 0 or int(labels.max()) >= MAX_CLASSES:
        raise UserError(f"{paths['labels']}: labels should be from 0 to {MAX_CLASSES - 1:,}.")
    return Examples.from_pixels(paths["images"], images, labels)


def _read_array(path: str) -> np.ndarray:
    try:
        data = files_at(path).read(path)
        # Gzip is detected by content, because browsers unpack a download and keep its name.
        stored = io.BytesIO(data)
        stream = gzip.GzipFile(fileobj=stored) if data[:2] == b"\x1f\x8b" else stored
        zero, code, rank = struct.unpack(">HBB", stream.read(4))
        if zero or code not in _TYPES:
            raise UserError(f"{path}: is not an IDX file of whole numbers. Download it again.")
        shape = struct.unpack(f">{rank}I", stream.read(4 * rank))
        dtype = np.dtype(_TYPES[code])
        size = math.prod(shape) * dtype.itemsize
        if not 0 < size <= MAX_BYTES:
            raise UserError(f"{path}: should hold from 1 byte to 8 GiB, but states {size:,} bytes.")
        body = stream.read(size + 1)
        if len(body) != size:
            raise EOFError
    except (struct.error, EOFError, zlib.error, gzip.BadGzipFile):
        raise UserError(f"{path}: is cut off or damaged. Download it again.") from None
    except OSError as error:
        raise UserError(f"{path}: cannot be read: {error.strerror}.") from None
    return np.frombuffer(body, dtype).reshape(shape)
