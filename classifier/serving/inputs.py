"""Turns every kind of input that `predict` accepts into encoded images the model can decode."""

import contextlib
import functools
import glob
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from classifier.config.dataset import Source
from classifier.data import cache, samples
from classifier.data.examples import checksum
from classifier.data.images import formats
from classifier.data.images.rasters import PixelOptions
from classifier.data.sources import archives, given, parquet, probe
from classifier.data.sources.layouts import listed
from classifier.data.sources.layouts.paths import Endings
from classifier.data.sources.layouts.tree import Tree, files_in_order
from classifier.data.sources.tables import formats as tables
from classifier.data.sources.tables.formats import is_table_name
from classifier.data.sources.tables.grid import Grid
from classifier.errors import StorageError, UserError
from classifier.runtime.files import absolute, files_at, is_remote
from classifier.runtime.packages import reason_of

# This file marks a folder of `--sort_into`, and holds the identity of the model.
SORTED_MARKER = ".sorted-by"


class Input(NamedTuple):
    """Stands for one image that has not been read yet."""

    path: str | None  # as it is shown in the results
    source: str | Callable[[], bytes]  # a file's absolute path, or a function that gives the bytes
    # True for a file that a folder or pattern turned up, and that has no image extension. If it is
    # not an image, it is skipped without an error.
    is_optional: bool = False
    id: str | None = None  # the id of the image's row, if it comes from a table
    is_decoded: bool = False  # True if given as pixels, so that the pixel options do not apply

    @property
    def identity(self) -> dict[str, Any]:
        """Returns the keys with which the image's result begins."""
        return {"path": self.path} if self.id is None else {"path": self.path, "id": self.id}

    def read(self) -> tuple[bytes, int]:
        """Returns the image's bytes, and its file's stamp. Without a file, the stamp is 0."""
        if not isinstance(self.source, str):
            return self.source(), 0
        data, entry = probe.read_with_entry(self.source)
        return data, cache.stamp("", entry)


class Loaded(NamedTuple):
    """Holds one image's encoded bytes, or the error that prevented reading them."""

    data: bytes | None
    error: str | None  # if `data` is None too, the file was an optional non-image
    stamp: int = 0
    checksum: int = 0  # of the file, before any conversion


def expand(
    inputs: Any, image_dir: str | None, options: PixelOptions, outputs: Sequence[str] = ()
) -> Iterator[Input]:
    """Yields an `Input` for each image in `inputs`, which is anything that `predict` accepts.

    A folder or a pattern yields nothing from `outputs`, which are files and folders being written.
    """
    if isinstance(inputs, str | os.PathLike):
        yield from _expand_path(os.fsdecode(inputs), image_dir, outputs)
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
            yield from expand(item, image_dir, options, outputs)
    else:
        kind = type(inputs).__name__
        raise UserError(
            "an image should be a path, bytes, a Pillow image or a uint8 array [H, W, C], "
            f"not {kind}."
        )


def load(item: Input, options: PixelOptions) -> Loaded:
    """Reads and checks one image, and converts it if the model cannot decode its format.

    A fault of the image is returned as `error`, but a store's failure is raised. Call this inside
    `formats.decoders_prepared`.
    """
    stamp = content = 0
    try:
        data, stamp = item.read()
        content = checksum(data)
        options = PixelOptions() if item.is_decoded else options
        converted = formats.check(data, options, item.is_optional).converted
        return Loaded(converted or data, None, stamp, content)
    except StorageError:
        raise
    except Exception as error:  # Pillow's readers raise errors of many kinds
        if item.is_optional and isinstance(error, formats.NoImage | FileNotFoundError):
            return Loaded(None, None, stamp, content)
        return Loaded(None, reason_of(error))


def stamps_of(items: Sequence[Input]) -> Iterator[int]:
    """Yields the stamp that `Input.read` would give for each input, without reading any."""
    for is_in_bucket, group in itertools.groupby(items, _is_in_bucket):
        if is_in_bucket:  # These requests are made in parallel.
            paths = [str(item.source) for item in group]
            yield from (cache.stamp("", entry) for entry in files_at(paths[0]).entries(paths))
        else:
            yield from map(_local_stamp, group)


def _is_in_bucket(item: Input) -> bool:
    return isinstance(item.source, str) and is_remote(item.source)


def _local_stamp(item: Input) -> int:
    with contextlib.suppress(OSError):
        if isinstance(item.source, str):
            return cache.stamp("", files_at(item.source).entry(item.source))
    return 0


def has_ids(path: str) -> bool:
    """Tells whether a path is a table or a folder of Parquet shards, whose rows have ids."""
    unpacked = archives.unpacked(absolute(os.path.expanduser(path)), cache.folder())
    if files_at(unpacked).is_folder(unpacked):
        return bool(parquet.shards_in(Tree(), unpacked))
    return is_table_name(unpacked)


def _expand_path(path: str, image_dir: str | None, outputs: Sequence[str]) -> Iterator[Input]:
    """Yields the images of an archive, folder, table, single file or glob pattern."""
    path = os.path.expanduser(path)
    files = files_at(path)
    unpacked = archives.unpacked(absolute(path), cache.folder())
    if unpacked != absolute(path):
        # Results name the place in the archive, not the unpacked copy in the cache.
        for item in _expand_path(unpacked, image_dir, outputs):
            yield item._replace(path=path + str(item.path).removeprefix(unpacked))
    elif files.is_folder(path):
        yield from _expand_folder(path.rstrip("/") or "/", outputs)
    elif is_table_name(path) and files.exists(path):
        if parquet.shards_in(Tree(), path):
            yield from _expand_shard(path)
        else:
            table_dir = os.path.dirname(absolute(path))
            yield from _expand_table(tables.read(path, None), table_dir, image_dir)
    elif files.exists(path) or glob.escape(path) == path:
        yield _file_input(path, is_discovered=False)
    else:
        yield from _expand_pattern(path, image_dir, outputs)


def _expand_folder(folder: str, outputs: Sequence[str]) -> Iterator[Input]:
    skipped = {os.path.realpath(each) for each in outputs}
    for path in files_in_order(folder, skipped, SORTED_MARKER):
        if path.lower().endswith(tables.PARQUET) and parquet.shards_in(Tree(), path):
            yield from _expand_shard(path)
        else:
            yield _file_input(path, is_discovered=True)


def _expand_pattern(pattern: str, image_dir: str | None, outputs: Sequence[str]) -> Iterator[Input]:
    written = tuple(f"{os.path.realpath(each)}/" for each in outputs)

    def is_output(match: str) -> bool:
        folder, name = os.path.split(match)  # The match itself may be a link out of an output.
        return bool(written) and f"{os.path.realpath(folder)}/{name}/".startswith(written)

    if is_remote(pattern):
        yield from _expand_pattern_in_bucket(pattern)
        return
    matches = sorted(itertools.filterfalse(is_output, glob.iglob(pattern, recursive=True)))
    if not matches:
        yield Input(pattern, _raise_no_match)
    folders = tuple(f"{match.rstrip('/')}/" for match in matches if os.path.isdir(match))
    for match in matches:
        if match.rstrip("/").startswith(folders):
            continue  # `**` matches both a folder and its contents, which must not come twice
        if os.path.isdir(match) or match.lower().endswith(tables.PARQUET):
            yield from _expand_path(match, image_dir, outputs)
        else:
            yield _file_input(match, is_discovered=True)


def _expand_pattern_in_bucket(pattern: str) -> Iterator[Input]:
    """Yields the files that match a pattern, or that are in a folder which does."""
    from fsspec.utils import glob_translate  # slow to import

    folder = os.path.dirname(re.split(r"[*?\[]", pattern)[0])
    matches = re.compile(f"{glob_translate(pattern)}|{glob_translate(pattern + '/**')}").match
    paths = list(filter(matches, files_in_order(folder, (), SORTED_MARKER)))
    if not paths:
        yield Input(pattern, _raise_no_match)
    for path in paths:
        if path.lower().endswith(tables.PARQUET):
            yield from _expand_path(path, None, ())
        else:
            yield _file_input(path, is_discovered=True)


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
    is_optional = is_discovered and not formats.is_image_name(path)
    # `abspath` would drop a `..` that follows a link.
    return Input(path, path if is_remote(path) else os.path.join(os.getcwd(), path), is_optional)


def _checked_pixels(pixels: np.ndarray) -> np.ndarray:
    """Checks an array's type and shape, and drops its channel axis if it has only one channel."""
    if pixels.dtype != np.uint8 or pixels.shape[2:] not in ((), (1,), (3,), (4,)):
        raise UserError(
            "an image should be a uint8 array [H, W], or [H, W, C] with 1, 3 or 4 channels, not "
            f"{pixels.dtype} {list(pixels.shape)}."
        )
    return pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
