"""Images that are packed into shards which Python reads: indexing them, and seeking to them."""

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
from classifier.data.images.rasters import PixelOptions, Unsettled
from classifier.data.sources.context import ReadContext, problem_of
from classifier.data.sources.layouts.layout import Item
from classifier.runtime.console import progress
from classifier.runtime.files import files_at
from classifier.runtime.hardware import usable_cpus
from classifier.runtime.startup import tf

_PARALLEL_READS = 8


class Container(Protocol):
    """Knows one format of shard. A span is where an image starts in its shard, and its length."""

    def span_of(self, item: Item) -> tuple[int, int]: ...

    def seekable(self, path: str, stamp: int, cache_dir: str) -> str:
        """Returns the shard, or a copy of it in the cache in which a seek costs less."""

    def images_at(self, path: str, spans: np.ndarray) -> Iterator[bytes]:
        """Yields the encoded files at those spans, which are sorted."""


@dataclasses.dataclass(frozen=True)
class PackedShards:
    """Is a `Shards`. Its places are (shard, start, length, whether to convert the file)."""

    paths: tuple[str, ...]
    container: Container
    options: PixelOptions

    def over(self, paths: tuple[str, ...]) -> PackedShards:
        return dataclasses.replace(self, paths=paths)

    def images_at(self, places: np.ndarray) -> list[bytes]:
        return list(self._fetch(places))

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
            files = self.container.images_at(self.paths[shard], places[at, 1:3])
            for index, data in zip(at, files, strict=True):
                is_converted = places[index, 3]
                found[index] = formats.check(data, self.options).converted if is_converted else data

        with (
            formats.decoders_prepared(),
            concurrent.futures.ThreadPoolExecutor(_PARALLEL_READS) as pool,
        ):
            list(pool.map(of_shard, np.unique(places[:, 0])))
        return found


def index(
    container: Container, items: list[Item], context: ReadContext
) -> tuple[np.ndarray, np.ndarray, PackedShards]:
    """The items come in the order of their shards and rows, and each has its shard's table."""
    by_shard = collections.defaultdict[str, list[int]](list)
    for at, item in enumerate(items):
        assert item.table
        by_shard[item.table.grid.path].append(at)
    shards = [(path, np.array(rows)) for path, rows in by_shard.items()]
    facts, places = np.zeros(len(items), FACTS), np.zeros((len(items), 4), np.int64)
    places[:, 1:3] = [container.span_of(item) for item in items]
    stamps = [
        cache.stamp(f"{path}:{container}{context.pixels.cache_key}", files_at(path).entry(path))
        for path in by_shard
    ]
    for number, (_, rows) in enumerate(shards):
        places[rows, 0] = number
        facts["stamp"][rows] = np.uint64(stamps[number]) + places[rows, 1].astype(np.uint64)
    _, here, there = np.intersect1d(facts["stamp"], context.known["stamp"], return_indices=True)
    facts[here] = context.known[there]
    problems, show = dict[str, str | Unsettled](), progress("Indexing", len(shards), "shards")

    def inspect(number: int) -> str:
        path, rows = shards[number]
        seekable = container.seekable(path, stamps[number], context.cache_dir)
        unread = rows[facts["channels"][rows] == 0]
        files = container.images_at(seekable, places[unread, 1:3])
        for row, data in zip(unread, files, strict=False):
            try:
                facts[row] = formats.check(data, context.pixels).facts(facts["stamp"][row], data)
            except Exception as error:  # the decoders raise errors of many kinds
                problems[items[row].path] = problem_of(error)
        show(number + 1)
        return seekable

    with (
        formats.decoders_prepared(),
        concurrent.futures.ThreadPoolExecutor(min(usable_cpus(), 8)) as pool,
    ):
        paths = tuple(pool.map(inspect, range(len(shards))))
    context.report({image: problems[image] for image in sorted(problems)}, len(items))
    places[:, 3] = facts["is_converted"]
    return facts, places, PackedShards(paths, container, context.pixels)
