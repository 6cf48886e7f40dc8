"""Indexes and fetches images that are packed into Parquet or WebDataset shards."""

from __future__ import annotations

import collections
import concurrent.futures
import dataclasses
from collections.abc import Iterator
from typing import Protocol

import numpy as np

from classifier.data import cache
from classifier.data.examples import FACTS
from classifier.data.images import formats
from classifier.data.images.rasters import NeedsPixelOptions, PixelOptions
from classifier.data.sources.context import ReadContext, problem_of
from classifier.data.sources.layouts.layout import Item
from classifier.runtime.console import progress
from classifier.runtime.files import files_at
from classifier.runtime.hardware import usable_cpus
from classifier.runtime.startup import tf

_PARALLEL_READS = 8


class Container(Protocol):
    """Reads one shard format. A span is an image's start in its shard, and its length.

    A container's `repr` is part of each image's stamp, so renaming it makes runs index again.
    """

    def span_of(self, item: Item) -> tuple[int, int]: ...

    def seekable(self, path: str, stamp: int, cache_dir: str) -> str:
        """Returns the shard, or a copy of it in the cache in which a seek costs less."""

    def images_at(self, path: str, spans: np.ndarray) -> Iterator[bytes]:
        """Yields the encoded files at `spans`, which must be sorted."""


@dataclasses.dataclass(frozen=True)
class PackedShards:
    """Implements `Shards`. A place is (shard, start, length, whether to convert the file)."""

    paths: tuple[str, ...]
    container: Container
    options: PixelOptions

    def over(self, paths: tuple[str, ...]) -> PackedShards:
        return dataclasses.replace(self, paths=paths)

    def images_at(self, places: np.ndarray) -> list[bytes]:
        return list(self._fetch(places))

    def read(self, places: tf.Tensor, ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        unique_ids, rows = tf.unique(tf.reshape(tf.cast(ids, tf.int64), [-1]))
        files = tf.numpy_function(
            self._fetch, [tf.gather(places, unique_ids)], tf.string, stateful=False
        )
        return tf.ensure_shape(files, [None]), tf.reshape(rows, tf.shape(ids))

    def images(self, stored: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
        return tf.gather(stored, rows)

    def _fetch(self, places: np.ndarray) -> np.ndarray:
        """Returns the encoded file at each place, converted to PNG if it needs that."""
        images = np.empty(len(places), object)

        def fetch_shard(shard: int) -> None:
            indices = np.flatnonzero(places[:, 0] == shard)
            indices = indices[np.argsort(places[indices, 1], kind="stable")]
            files = self.container.images_at(self.paths[shard], places[indices, 1:3])
            for index, data in zip(indices, files, strict=True):
                is_converted = places[index, 3]
                images[index] = (
                    formats.check(data, self.options).converted if is_converted else data
                )

        with (
            formats.decoders_prepared(),
            concurrent.futures.ThreadPoolExecutor(_PARALLEL_READS) as pool,
        ):
            list(pool.map(fetch_shard, np.unique(places[:, 0])))
        return images


def index(
    container: Container, items: list[Item], context: ReadContext
) -> tuple[np.ndarray, np.ndarray, PackedShards]:
    """Checks every item's image. Returns the FACTS, the places and the reader of the shards.

    The items must be ordered by shard and row, and each must carry its shard's table.
    """
    by_shard = collections.defaultdict[str, list[int]](list)
    for position, item in enumerate(items):
        assert item.table
        by_shard[item.table.grid.path].append(position)
    shards = [(path, np.array(rows)) for path, rows in by_shard.items()]
    facts = np.zeros(len(items), FACTS)
    places = np.zeros((len(items), 4), np.int64)
    places[:, 1:3] = [container.span_of(item) for item in items]
    stamps = [
        cache.stamp(f"{path}:{container}{context.pixels.cache_key}", files_at(path).entry(path))
        for path in by_shard
    ]
    for number, (_, rows) in enumerate(shards):
        places[rows, 0] = number
        facts["stamp"][rows] = np.uint64(stamps[number]) + places[rows, 1].astype(np.uint64)
    _, matched, known_rows = np.intersect1d(
        facts["stamp"], context.known["stamp"], return_indices=True
    )
    facts[matched] = context.known[known_rows]
    problems = dict[str, str | NeedsPixelOptions]()
    show_progress = progress("Indexing", len(shards), "shards")

    def inspect(number: int) -> str:
        path, rows = shards[number]
        seekable = container.seekable(path, stamps[number], context.cache_dir)
        unread = rows[facts["channels"][rows] == 0]
        files = container.images_at(seekable, places[unread, 1:3])
        for row, data in zip(unread, files, strict=False):
            try:
                facts[row] = formats.check(data, context.pixels).facts(facts["stamp"][row], data)
            except Exception as error:  # The decoders raise errors of many kinds.
                problems[items[row].path] = problem_of(error)
        show_progress(number + 1)
        return seekable

    with (
        formats.decoders_prepared(),
        concurrent.futures.ThreadPoolExecutor(min(usable_cpus(), 8)) as pool,
    ):
        paths = tuple(pool.map(inspect, range(len(shards))))
    context.report({image: problems[image] for image in sorted(problems)}, len(items))
    places[:, 3] = facts["is_converted"]
    return facts, places, PackedShards(paths, container, context.pixels)
