"""Parquet shards with the images inside, as the Hugging Face Hub holds them."""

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
from classifier.data.split_names import spelt_once
from classifier.errors import UserError, listing
from classifier.runtime.files import files_at

# A seek goes to a row group. Past both of these, reading a few of its rows would waste too much.
_MOST_GROUP_ROWS, _MOST_GROUP_BYTES = 256, 2**24
_BATCH_ROWS = 32


def shards_in(tree: Tree, path: str) -> list[str]:
    """The Parquet files, at or under the path, that have a column of images."""

    def has_images(file: str) -> bool:
        with tables.library_errors(file):
            return bool(tables.image_columns(tables.open_parquet(file)))

    found = tree.files(path) if files_at(path).is_folder(path) else [path]
    return [file for file in found if file.lower().endswith(tables.PARQUET) and has_images(file)]


def table_of(path: str, source: Source, needs_labels: bool = True) -> Table:
    with tables.library_errors(path):
        columns, grid = tables.image_columns(tables.open_parquet(path)), tables.read_parquet(path)
    wanted = (
        [source.image_key] if source.image_key else ["image", "img", *columns * (len(columns) == 1)]
    )
    if not (column := next((name for name in wanted if name in columns), None)):
        raise UserError(
            f"{path}: which column holds the image? Set image_key to one of {listing(columns)}."
        )
    header = [name if name == column or name not in columns else "" for name in grid.header or ()]
    grid = dataclasses.replace(grid, header=header, image_column=column, allows_blank=True)
    return parse(grid, source, lambda _: False, needs_labels=needs_labels)


def find(source: Source, key: str, root: str, context: ReadContext) -> Layout:
    """A file's split is in its name, or in that of its folder."""
    if not (paths := shards_in(context.tree, root)):
        raise UserError(f"{key}.data_dir: {source.folder} has no Parquet file with images inside.")
    split_of = {
        path: records.split_in_path(within(path, root)) if path != root else None for path in paths
    }
    for split in dict.fromkeys(split_of.values()):
        mine = [path for path in paths if split_of[path] == split]
        if len(homes := sorted({os.path.dirname(path) for path in mine})) > 1:
            raise UserError(
                f"{source.folder}: holds more than one data set. Set {key}.data_dir to one of "
                f"{listing(homes, 4)}."
            )
        records.check_series(homes[0], list(map(os.path.basename, mine)) * (paths != [root]))
    subsets, counts = list[Subset](), collections.Counter[str | None]()
    for path, split in split_of.items():
        if not split and any(split_of.values()):
            split = os.path.basename(path).partition("-")[0].partition(".")[0]
        items = list(_items(path, source, split, counts[split], not context.is_unlabelled))
        counts[split] += len(items)
        subsets.append(Subset(split, path + " and those beside it" * (len(paths) > 1), items))
    images = {item.path: "" for subset in subsets for item in subset.items}
    loose = context.tree.images(root) if paths != [root] else []
    images |= dict.fromkeys(filter(formats.is_image_name, loose), "beside the Parquet shards")
    description = f"{len(paths):,} Parquet shard{'s' * (len(paths) > 1)}"
    layout = Layout(
        source.folder, description, {}, images, root=root, is_packed=True, has_coded_labels=True
    )
    return splitting.assembled(layout, source, subsets, context)


def _items(
    path: str, source: Source, split: str | None, first: int, needs_labels: bool
) -> Iterator[Item]:
    """An image without a name is called by its number in the split, from `first`."""
    with tables.library_errors(path):
        if not tables.open_parquet(path).metadata.num_rows:
            return
    table, pattern = table_of(path, source, needs_labels), source.label_pattern
    for row in range(len(table.rows)):
        name, cell = table.cell(row, "path") or "", table.cell(row, "split")
        label = folders.search(pattern, name) if pattern else table.label(row)
        own = None if cell is None or split else spelt_once(cell)
        whole = f"{path}#{row}/{name}".rstrip("/")
        yield Item(whole, name or str(first + row), label, own, table, row)


@dataclasses.dataclass(frozen=True)
class _Column:
    """Is the `packed.Container` of one column of images. A span is a row."""

    name: str

    def span_of(self, item: Item) -> tuple[int, int]:
        return item.row, 1

    def seekable(self, path: str, stamp: int, cache_dir: str) -> str:
        return _seekable(path, self.name, stamp, cache_dir)

    def images_at(self, path: str, spans: np.ndarray) -> Iterator[bytes]:
        return images_at(path, self.name, spans[:, 0])


def images_at(path: str, column: str, rows: Sequence[int] | np.ndarray) -> Iterator[bytes]:
    """Of these sorted rows. Only their row groups are read, and each no further than is needed."""
    with tables.library_errors(path):
        file, rows = tables.open_parquet(path), np.asarray(rows)
        sizes = [file.metadata.row_group(n).num_rows for n in range(file.num_row_groups)]
        starts = np.cumsum([0, *sizes])
        groups = np.searchsorted(starts, rows, "right") - 1
        edges = np.flatnonzero(np.diff(groups, prepend=-1, append=-1))
        for begin, end in itertools.pairwise(edges):
            batches = file.iter_batches(
                _BATCH_ROWS, [int(groups[begin])], [column], use_threads=False
            )
            first, values = int(starts[groups[begin]]), list[Any]()
            for row in rows[begin:end].tolist():
                while row >= first + len(values):
                    first, values = first + len(values), next(batches).column(0)
                value = values[row - first].as_py()
                yield (value.get("bytes") if isinstance(value, dict) else value) or b""


def index(items: list[Item], context: ReadContext) -> tuple[np.ndarray, np.ndarray, Shards]:
    assert items[0].table
    return packed.index(_Column(str(items[0].table.grid.image_column)), items, context)


def _seekable(path: str, column: str, stamp: int, cache_dir: str) -> str:
    """The shard; or, if its row groups are too large to seek in, its images in the cache."""
    with tables.library_errors(path):
        about = tables.open_parquet(path).metadata
    groups = map(about.row_group, range(about.num_row_groups))
    if all(
        g.num_rows <= _MOST_GROUP_ROWS or g.total_byte_size <= _MOST_GROUP_BYTES for g in groups
    ):
        return path
    target = cache.entry_path(cache_dir, stamp, ".parquet")
    if not files_at(target).exists(target):
        cache.put(target, _regrouped(images_at(path, column, np.arange(about.num_rows)), column))
    return target


def _regrouped(images: Iterator[bytes], column: str) -> Iterator[bytes]:
    import pyarrow as pa
    import pyarrow.parquet

    sink, schema = io.BytesIO(), pa.schema([(column, pa.large_binary())])
    plain = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    with pyarrow.parquet.ParquetWriter(sink, schema, **plain) as writer:
        while batch := list(itertools.islice(images, _BATCH_ROWS)):
            writer.write_table(pa.table([batch], schema=schema))
            yield sink.getvalue()
            sink.seek(sink.truncate(0))
    yield sink.getvalue()
