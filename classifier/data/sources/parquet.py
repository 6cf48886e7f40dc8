"""Reads Parquet shards with embedded images, as the Hugging Face Hub stores them."""

from __future__ import annotations

import collections
import dataclasses
import io
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from classifier.config.dataset import Source
from classifier.data import cache
from classifier.data.examples import Shards
from classifier.data.images import formats
from classifier.data.sources import packed, records
from classifier.data.sources.context import ReadContext
from classifier.data.sources.layouts import folders, splitting
from classifier.data.sources.layouts.layout import Item, Layout, Subset
from classifier.data.sources.layouts.tree import Tree, within
from classifier.data.sources.tables import formats as tables
from classifier.data.sources.tables.table import Table, parse
from classifier.data.split_names import standardized_split
from classifier.errors import UserError, listing
from classifier.runtime.files import files_at

# A seek can only go to the start of a row group. If a group exceeds both limits, reading a few of
# its rows wastes too much, so the images are copied into smaller groups.
_MAX_GROUP_ROWS = 256
_MAX_GROUP_BYTES = 2**24
_BATCH_ROWS = 32


def shards_in(tree: Tree, path: str) -> list[str]:
    """Returns the Parquet files at or under `path` that have a column of images."""

    def has_images(file: str) -> bool:
        with tables.library_errors(file):
            return bool(tables.image_columns(tables.open_parquet(file)))

    found = tree.files(path) if files_at(path).is_folder(path) else [path]
    return [file for file in found if file.lower().endswith(tables.PARQUET) and has_images(file)]


def table_of(path: str, source: Source, needs_labels: bool = True) -> Table:
    """Reads a shard's table of labels, and finds its image column."""
    with tables.library_errors(path):
        columns = tables.image_columns(tables.open_parquet(path))
        grid = tables.read_parquet(path)
    if source.image_key:
        candidates = [source.image_key]
    else:
        candidates = columns if len(columns) == 1 else ["image", "img"]
    column = next((name for name in candidates if name in columns), None)
    if not column:
        raise UserError(
            f"{path}: which column holds the image? Set image_key to one of {listing(columns)}."
        )
    header = [name if name == column or name not in columns else "" for name in grid.header or ()]
    grid = dataclasses.replace(grid, header=header, image_column=column, allows_blank=True)
    return parse(grid, source, lambda _: False, needs_labels=needs_labels)


def find(source: Source, key: str, root: str, context: ReadContext) -> Layout:
    """Returns the layout of the shards at `root`. A shard's name or folder gives its split."""
    paths = shards_in(context.tree, root)
    if not paths:
        raise UserError(f"{key}.data_dir: {source.folder} has no Parquet file with images inside.")
    split_of = {
        path: records.split_in_path(within(path, root)) if path != root else None for path in paths
    }
    for split in dict.fromkeys(split_of.values()):
        split_paths = [path for path in paths if split_of[path] == split]
        parents = sorted({os.path.dirname(path) for path in split_paths})
        if len(parents) > 1:
            raise UserError(
                f"{source.folder}: holds more than one data set. Set {key}.data_dir to one of "
                f"{listing(parents, 4)}."
            )
        if paths != [root]:
            records.check_series(parents[0], list(map(os.path.basename, split_paths)))
    subsets = list[Subset]()
    counts = collections.Counter[str | None]()
    suffix = " and those beside it" if len(paths) > 1 else ""
    for path, split in split_of.items():
        if not split and any(split_of.values()):
            split = os.path.basename(path).partition("-")[0].partition(".")[0]
        items = list(_items(path, source, split, counts[split], not context.is_unlabelled))
        counts[split] += len(items)
        subsets.append(Subset(split, path + suffix, items))
    images = {item.path: "" for subset in subsets for item in subset.items}
    loose = context.tree.images(root) if paths != [root] else []
    images |= dict.fromkeys(filter(formats.is_image_name, loose), "beside the Parquet shards")
    description = f"{len(paths):,} Parquet {'shards' if len(paths) > 1 else 'shard'}"
    layout = Layout(
        source.folder, description, {}, images, root=root, is_packed=True, has_coded_labels=True
    )
    return splitting.assembled(layout, source, subsets, context)


def _items(
    path: str, source: Source, split: str | None, first: int, needs_labels: bool
) -> Iterator[Item]:
    """Yields a shard's items. An unnamed image is named by its row number plus `first`."""
    with tables.library_errors(path):
        if not tables.open_parquet(path).metadata.num_rows:
            return
    table = table_of(path, source, needs_labels)
    pattern = source.label_pattern
    for row in range(len(table.rows)):
        name = table.cell(row, "path") or ""
        cell = table.cell(row, "split")
        label = folders.search(pattern, name) if pattern else table.label(row)
        row_split = None if cell is None or split else standardized_split(cell)
        item_path = f"{path}#{row}/{name}".rstrip("/")
        yield Item(item_path, name or str(first + row), label, row_split, table, row)


@dataclasses.dataclass(frozen=True)
class _Column:
    """Implements `packed.Container` for one column of images. A span is one row."""

    name: str

    def span_of(self, item: Item) -> tuple[int, int]:
        return item.row, 1

    def seekable(self, path: str, stamp: int, cache_dir: str) -> str:
        return _seekable(path, self.name, stamp, cache_dir)

    def images_at(self, path: str, spans: np.ndarray) -> Iterator[bytes]:
        return images_at(path, self.name, spans[:, 0])


def images_at(path: str, column: str, rows: Sequence[int] | np.ndarray) -> Iterator[bytes]:
    """Yields the images in the sorted `rows`, and reads no more of each row group than needed."""
    with tables.library_errors(path):
        file = tables.open_parquet(path)
        rows = np.asarray(rows)
        sizes = [file.metadata.row_group(n).num_rows for n in range(file.num_row_groups)]
        starts = np.cumsum([0, *sizes])
        groups = np.searchsorted(starts, rows, "right") - 1
        edges = np.flatnonzero(np.diff(groups, prepend=-1, append=-1))
        for begin, end in itertools.pairwise(edges):
            batches = file.iter_batches(
                _BATCH_ROWS, [int(groups[begin])], [column], use_threads=False
            )
            first = int(starts[groups[begin]])
            values = list[Any]()
            for row in rows[begin:end].tolist():
                while row >= first + len(values):
                    first += len(values)
                    values = next(batches).column(0)
                value = values[row - first].as_py()
                yield (value.get("bytes") if isinstance(value, dict) else value) or b""


def index(items: list[Item], context: ReadContext) -> tuple[np.ndarray, np.ndarray, Shards]:
    assert items[0].table
    return packed.index(_Column(str(items[0].table.grid.image_column)), items, context)


def _seekable(path: str, column: str, stamp: int, cache_dir: str) -> str:
    """Returns the shard's path, or that of a cached copy if its row groups are too large."""
    with tables.library_errors(path):
        metadata = tables.open_parquet(path).metadata
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    if all(
        group.num_rows <= _MAX_GROUP_ROWS or group.total_byte_size <= _MAX_GROUP_BYTES
        for group in groups
    ):
        return path
    target = cache.entry_path(cache_dir, stamp, ".parquet")
    if not files_at(target).exists(target):
        cache.put(target, _regrouped(images_at(path, column, np.arange(metadata.num_rows)), column))
    return target


def _regrouped(images: Iterator[bytes], column: str) -> Iterator[bytes]:
    """Yields the bytes of a Parquet file that holds the images in small row groups."""
    import pyarrow as pa
    import pyarrow.parquet

    sink = io.BytesIO()
    schema = pa.schema([(column, pa.large_binary())])
    options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    with pyarrow.parquet.ParquetWriter(sink, schema, **options) as writer:
        while batch := list(itertools.islice(images, _BATCH_ROWS)):
            writer.write_table(pa.table([batch], schema=schema))
            yield sink.getvalue()
            sink.seek(sink.truncate(0))
    yield sink.getvalue()
