"""Whatever `predict` is given, as encoded files that the model can decode."""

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
    may_be_litter: bool = False  # found in a folder, and not named as an image
    id: str | None = None  # in its table
    is_decoded: bool = False  # whether it holds the pixels that the model is to see


class Loaded(NamedTuple):
    """Holds one image's encoded bytes, or why it has none."""

    path: str | None
    data: bytes | None
    error: str | None  # with no data either, it was litter
    id: str | None = None


def expand(inputs: Any, image_dir: str | None, options: PixelOptions) -> Iterator[Input]:
    if isinstance(inputs, str | os.PathLike):
        yield from _at_path(os.fsdecode(inputs), image_dir)
    elif given.is_frame(inputs):
        yield from _of_table([given.grid_of(inputs)], os.getcwd(), image_dir)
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
        raise UserError(f"predict takes paths, bytes and uint8 arrays [H, W, C], not {kind}.")


def load(item: Input, options: PixelOptions) -> Loaded:
    """Call it under `formats.decoders_prepared`."""
    try:
        data = item.read()
        options = PixelOptions() if item.is_decoded else options
        converted = formats.check(data, options, item.may_be_litter).converted
        return Loaded(item.path, converted or data, None, item.id)
    except Exception as error:  # Pillow's readers raise errors of many kinds
        if item.may_be_litter and isinstance(error, formats.NoImage | FileNotFoundError):
            return Loaded(item.path, None, None)
        return Loaded(item.path, None, str(getattr(error, "strerror", None) or error), item.id)


def has_ids(path: str) -> bool:
    """Whether it is a table or holds shards, whose rows have ids."""
    whole = archives.unpacked(absolute(os.path.expanduser(path)), cache.folder())
    is_folder = files_at(whole).is_folder(whole)
    return bool(parquet.shards_in(Tree(), whole)) if is_folder else is_table_name(whole)


def _at_path(path: str, image_dir: str | None) -> Iterator[Input]:
    whole = os.path.expanduser(path)
    files = files_at(whole)
    if (inner := archives.unpacked(absolute(whole), cache.folder())) != absolute(whole):
        found = _at_path(inner, image_dir)
        yield from (
            each._replace(path=whole + str(each.path).removeprefix(inner)) for each in found
        )
    elif files.is_folder(whole):
        tree, folder = Tree(), whole.rstrip("/") or "/"
        shards = set(parquet.shards_in(tree, folder))
        for name in sorted(tree.files(folder), key=lambda name: name.split("/")):
            yield from _of_shard(name) if name in shards else [_file(name, is_found=True)]
    elif is_table_name(whole) and files.exists(whole):
        if parquet.shards_in(Tree(), whole):
            yield from _of_shard(whole)
        else:
            yield from _of_table(
                tables.read(whole, None), os.path.dirname(absolute(whole)), image_dir
            )
    elif files.exists(whole) or glob.escape(whole) == whole:
        yield _file(whole, is_found=False)
    elif not (matches := sorted(glob.glob(whole, recursive=True))):
        yield Input(whole, _no_match)
    else:
        folders = tuple(f"{match.rstrip('/')}/" for match in matches if os.path.isdir(match))
        for match in matches:
            if match.rstrip("/").startswith(folders):
                continue  # `**` matches a folder, and then all that is in it
            is_whole = os.path.isdir(match) or match.lower().endswith(tables.PARQUET)
            yield from _at_path(match, image_dir) if is_whole else [_file(match, is_found=True)]


def _of_table(grids: list[Grid], home: str, image_dir: str | None) -> Iterator[Input]:
    """A row for each of its rows, in its order."""
    tree, image_dir = Tree(), image_dir and archives.unpacked(absolute(image_dir), cache.folder())
    place = listed.place_of(tree, home, Endings(tree, image_dir or home), image_dir)
    split = listed.split_of_table(grids[0].path)
    for item in listed.items_of(grids, Source(), place, split, needs_labels=False):
        yield _file(item.path, is_found=False)._replace(
            id=item.table.id_of(item.row) if item.table else None
        )


def _of_shard(path: str) -> Iterator[Input]:
    table = parquet.table_of(path, Source(), needs_labels=False)
    images = parquet.images_at(path, str(table.grid.image_column), range(len(table.rows)))
    for row, data in enumerate(images):
        yield Input(
            f"{path}#{row}", functools.partial(bytes, data), id=table.id_of(row) or str(row)
        )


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
