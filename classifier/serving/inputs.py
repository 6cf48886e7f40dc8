"""Turns every kind of input that `predict` accepts into encoded images the model can decode."""

import functools
import glob
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from classifier.config.dataset import Source
from classifier.data import cache, samples
from classifier.data.images import formats
from classifier.data.images.rasters import PixelOptions
from classifier.data.sources import archives, given, parquet, probe
from classifier.data.sources.layouts import listed
from classifier.data.sources.layouts.paths import Endings
from classifier.data.sources.layouts.tree import Tree
from classifier.data.sources.tables import formats as tables
from classifier.data.sources.tables.formats import is_table_name
from classifier.data.sources.tables.grid import Grid
from classifier.errors import UserError
from classifier.runtime.files import absolute, files_at


class Input(NamedTuple):
    """Stands for one image that has not been read yet."""

    path: str | None
    read: Callable[[], bytes]
    # True for a file that a folder or pattern turned up, and that has no image extension. If it is
    # not an image, it is skipped without an error.
    is_optional: bool = False
    id: str | None = None  # the id of the image's row, if it comes from a table
    is_decoded: bool = False  # True if given as pixels, so that the pixel options do not apply


class Loaded(NamedTuple):
    """Holds one image's encoded bytes, or the error that prevented reading them."""

    path: str | None
    data: bytes | None
    error: str | None  # if `data` is None too, the file was an optional non-image
    id: str | None = None


def expand(inputs: Any, image_dir: str | None, options: PixelOptions) -> Iterator[Input]:
    """Yields an `Input` for each image in `inputs`, which is anything that `predict` accepts."""
    if isinstance(inputs, str | os.PathLike):
        yield from _expand_path(os.fsdecode(inputs), image_dir)
    elif given.is_frame(inputs):
        yield from _expand_table([given.grid_of(inputs)], os.getcwd(), image_dir)
    elif isinstance(inputs, bytes | bytearray | memoryview):
        yield Input(None, lambda: bytes(inputs))
    elif isinstance(inputs, Image.Image):
        yield Input(None, lambda: formats.convert(inputs, options), is_decoded=True)
    elif hasattr(inputs, "__array__") and 2 <= np.ndim(inputs) <= 3:
        pixels = _checked_pixels(np.asarray(inputs))
        yield Input(None, lambda: samples.as_png(pixels), is_decoded=pixels.shape[2:] != (4,))
    elif isinstance(inputs, Iterable):
        for item in inputs:
            yield from expand(item, image_dir, options)
    else:
        kind = type(inputs).__name__
        raise UserError(
            "an image should be a path, bytes, a Pillow image or a uint8 array [H, W, C], "
            f"not {kind}."
        )


def load(item: Input, options: PixelOptions) -> Loaded:
    """Reads and checks one image, and converts it if the model cannot decode its format.

    A failure is returned as `error`, not raised. Call this inside `formats.decoders_prepared`.
    """
    try:
        data = item.read()
        options = PixelOptions() if item.is_decoded else options
        converted = formats.check(data, options, item.is_optional).converted
        return Loaded(item.path, converted or data, None, item.id)
    except Exception as error:  # Pillow's readers raise errors of many kinds
        if item.is_optional and isinstance(error, formats.NoImage | FileNotFoundError):
            return Loaded(item.path, None, None)
        return Loaded(item.path, None, str(getattr(error, "strerror", None) or error), item.id)


def has_ids(path: str) -> bool:
    """Tells whether a path is a table or a folder of Parquet shards, whose rows have ids."""
    unpacked = archives.unpacked(absolute(os.path.expanduser(path)), cache.folder())
    if files_at(unpacked).is_folder(unpacked):
        return bool(parquet.shards_in(Tree(), unpacked))
    return is_table_name(unpacked)


def _expand_path(path: str, image_dir: str | None) -> Iterator[Input]:
    """Yields the images of an archive, folder, table, single file or glob pattern."""
    path = os.path.expanduser(path)
    files = files_at(path)
    unpacked = archives.unpacked(absolute(path), cache.folder())
    if unpacked != absolute(path):
        # Results name the place in the archive, not the unpacked copy in the cache.
        for item in _expand_path(unpacked, image_dir):
            yield item._replace(path=path + str(item.path).removeprefix(unpacked))
    elif files.is_folder(path):
        yield from _expand_folder(path.rstrip("/") or "/")
    elif is_table_name(path) and files.exists(path):
        if parquet.shards_in(Tree(), path):
            yield from _expand_shard(path)
        else:
            table_dir = os.path.dirname(absolute(path))
            yield from _expand_table(tables.read(path, None), table_dir, image_dir)
    elif files.exists(path) or glob.escape(path) == path:
        yield _file_input(path, is_discovered=False)
    else:
        yield from _expand_pattern(path, image_dir)


def _expand_folder(folder: str) -> Iterator[Input]:
    tree = Tree()
    shards = set(parquet.shards_in(tree, folder))
    for path in sorted(tree.files(folder), key=lambda path: path.split("/")):
        if path in shards:
            yield from _expand_shard(path)
        else:
            yield _file_input(path, is_discovered=True)


def _expand_pattern(pattern: str, image_dir: str | None) -> Iterator[Input]:
    matches = sorted(glob.glob(pattern, recursive=True))
    if not matches:
        yield Input(pattern, _raise_no_match)
    folders = tuple(f"{match.rstrip('/')}/" for match in matches if os.path.isdir(match))
    for match in matches:
        if match.rstrip("/").startswith(folders):
            continue  # `**` matches both a folder and its contents, which must not come twice
        if os.path.isdir(match) or match.lower().endswith(tables.PARQUET):
            yield from _expand_path(match, image_dir)
        else:
            yield _file_input(match, is_discovered=True)


def _expand_table(grids: list[Grid], table_dir: str, image_dir: str | None) -> Iterator[Input]:
    """Yields an input for each row of a table of image paths, in the table's order."""
    tree = Tree()
    if image_dir:
        image_dir = archives.unpacked(absolute(image_dir), cache.folder())
    place = listed.place_of(tree, table_dir, Endings(tree, image_dir or table_dir), image_dir)
    split = listed.split_of_table(grids[0].path)
    for item in listed.items_of(grids, Source(), place, split, needs_labels=False):
        row_id = item.table.id_of(item.row) if item.table else None
        yield _file_input(item.path, is_discovered=False)._replace(id=row_id)


def _expand_shard(path: str) -> Iterator[Input]:
    """Yields an input for each image that is embedded in a Parquet file."""
    table = parquet.table_of(path, Source(), needs_labels=False)
    images = parquet.images_at(path, str(table.grid.image_column), range(len(table.rows)))
    for row, data in enumerate(images):
        yield Input(
            f"{path}#{row}", functools.partial(bytes, data), id=table.id_of(row) or str(row)
        )


def _raise_no_match() -> bytes:
    raise ValueError("matches no file")


def _file_input(path: str, is_discovered: bool) -> Input:
    """Returns a file's input. `is_discovered` is False if the user named that very file."""
    read = functools.partial(probe.read_limited, path)
    return Input(path, read, is_optional=is_discovered and not formats.is_image_name(path))


def _checked_pixels(pixels: np.ndarray) -> np.ndarray:
    """Checks an array's type and shape, and drops its channel axis if it has only one channel."""
    if pixels.dtype != np.uint8 or pixels.shape[2:] not in ((), (1,), (3,), (4,)):
        raise UserError(
            "an image should be a uint8 array [H, W], or [H, W, C] with 1, 3 or 4 channels, not "
            f"{pixels.dtype} {list(pixels.shape)}."
        )
    return pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
