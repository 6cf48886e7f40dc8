"""Parquet shards with the images inside, as the Hugging Face Hub holds them."""

from __future__ import annotations

import collections
import concurrent.futures
import dataclasses
import io
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from classifier.config.dataset import Source
from classifier.data import cache
from classifier.data.examples import FACTS, checksum, digest
from classifier.data.images import formats
from classifier.data.sources import records
from classifier.data.sources.context import ReadContext
from classifier.data.sources.layouts import folders, splitting
from classifier.data.sources.layouts.layout import Item, Layout, Subset, is_many, two_fit
from classifier.data.sources.layouts.tree import Tree, within
from classifier.data.sources.tables import formats as tables
from classifier.data.sources.tables.table import Table, parse
from classifier.data.split_names import spelt_once
from classifier.errors import UserError, listing
from classifier.runtime.console import progress
from classifier.runtime.files import files_at
from classifier.runtime.hardware import usable_cpus
from classifier.runtime.startup import tf

# A seek goes to a row group. Past both of these, reading a few of its rows would waste too much.
_MOST_GROUP_ROWS, _MOST_GROUP_BYTES = 256, 2**24
_BATCH_ROWS = 32
_PARALLEL_READS = 8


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
    grid = dataclasses.replace(grid, header=header, image_column=column)
    return parse(grid, source, lambda _: False, needs_labels=needs_labels)


def find(source: Source, key: str, root: str, context: ReadContext) -> Layout:
    """A file's split is in its name, or in that of its folder."""
    if not (paths := shards_in(context.tree, root)):
        raise UserError(f"{key}.data_dir: {source.folder} has no Parquet file with images inside.")
    split_of = {path: _split_of(within(path, root)) if path != root else None for path in paths}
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
    layout = Layout(source.folder, description, {}, images)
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


def is_the_data(tree: Tree, path: str, key: str) -> bool:
    """Whether the path holds shards, and hardly any images of its own."""
    if not (paths := shards_in(tree, path)) or paths == [path]:
        return bool(paths)
    loose = sum(map(formats.is_image_name, tree.images(path)))
    if is_many(loose, loose + sum(tables.open_parquet(file).metadata.num_rows for file in paths)):
        raise two_fit(
            path,
            key,
            {"by its Parquet shards": "builder=parquet", "by its image files": "builder=folder"},
        )
    return True


def _split_of(name: str) -> str | None:
    return next(filter(None, map(records.split_of, reversed(name.split("/")))), None)


@dataclasses.dataclass(frozen=True)
class ParquetShards:
    """Reads rows, in Python. Their `Examples.images` hold (shard, row, whether to convert, 0)."""

    paths: tuple[str, ...]
    column: str
    bit_depth: int | None = None

    def over(self, paths: tuple[str, ...]) -> ParquetShards:
        return dataclasses.replace(self, paths=paths)

    def image_at(self, place: np.ndarray) -> bytes:
        return self._fetch(place[None])[0]

    def read(self, places: tf.Tensor, ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        wanted, at = tf.unique(tf.reshape(tf.cast(ids, tf.int64), [-1]))
        files = tf.numpy_function(
            self._fetch, [tf.gather(places, wanted)], tf.string, stateful=False
        )
        return tf.ensure_shape(files, [None]), tf.reshape(at, tf.shape(ids))

    def images(self, stored: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
        return tf.gather(stored, rows)

    def _fetch(self, places: np.ndarray) -> np.ndarray:
        found = np.empty(len(places), object)

        def of_shard(shard: int) -> None:
            at = np.flatnonzero(places[:, 0] == shard)
            at = at[np.argsort(places[at, 1], kind="stable")]
            for index, data in zip(
                at, images_at(self.paths[shard], self.column, places[at, 1]), strict=True
            ):
                found[index] = (
                    formats.check(data, self.bit_depth).converted if places[index, 2] else data
                )

        with (
            formats.pillow_prepared(),
            concurrent.futures.ThreadPoolExecutor(_PARALLEL_READS) as pool,
        ):
            list(pool.map(of_shard, np.unique(places[:, 0])))
        return found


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


def index(items: list[Item], context: ReadContext) -> tuple[np.ndarray, np.ndarray, ParquetShards]:
    """The items come in the order of their shards and rows."""
    by_table = collections.defaultdict(list)
    for at, item in enumerate(items):
        by_table[item.table].append(at)
    facts, places = np.zeros(len(items), FACTS), np.zeros((len(items), 4), np.int64)
    places[:, 1] = [item.row for item in items]
    shards = [
        (table.grid.path, str(table.grid.image_column), np.array(at))
        for table, at in by_table.items()
        if table
    ]
    stamps = [
        cache.stamp(f"{path}:{column}:{context.train.bit_depth}", files_at(path).entry(path))
        for path, column, _ in shards
    ]
    for number, (*_, rows) in enumerate(shards):
        places[rows, 0] = number
        facts["stamp"][rows] = np.uint64(stamps[number]) + places[rows, 1].astype(np.uint64)
    _, here, there = np.intersect1d(facts["stamp"], context.known["stamp"], return_indices=True)
    facts[here] = context.known[there]
    problems, show = dict[str, str](), progress("Indexing", len(shards), "shards")

    def inspect(number: int) -> str:
        path, column, at = shards[number]
        seekable = _seekable(path, column, stamps[number], context.cache_dir)
        unread = at[facts["channels"][at] == 0]
        for row, data in zip(unread, images_at(seekable, column, places[unread, 1]), strict=False):
            try:
                facts[row] = _facts(facts["stamp"][row], data, context.train.bit_depth)
            except Exception as error:  # Pillow's readers raise errors of many kinds
                problems[items[row].path] = str(error)
        show(number + 1)
        return seekable

    with (
        formats.pillow_prepared(),
        concurrent.futures.ThreadPoolExecutor(min(usable_cpus(), 8)) as pool,
    ):
        paths = tuple(pool.map(inspect, range(len(shards))))
    context.report(dict(sorted(problems.items())))
    places[:, 2] = facts["is_converted"]
    return facts, places, ParquetShards(paths, shards[0][1], context.train.bit_depth)


def _facts(stamp: int, data: bytes, bit_depth: int | None) -> tuple[Any, ...]:
    *shape, converted, bits, is_turned = formats.check(data, bit_depth)
    verified = 0 if converted else int(checksum(data))
    return (stamp, digest(data), *shape, bool(converted), 0, 0, 0, verified, bits, is_turned)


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
