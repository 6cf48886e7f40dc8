"""Indexes where each record of a TFRecord file starts, and reads runs of records by offset."""

from __future__ import annotations

import contextlib
import dataclasses
import gzip
import itertools
import json
import os
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, Literal

import numpy as np

from classifier.config.dataset import AS_SHOWN
from classifier.data import cache
from classifier.data.account import Hint, WrongLabelKind
from classifier.data.examples import FACTS
from classifier.data.images import formats
from classifier.data.images.rasters import NeedsPixelOptions, PixelOptions
from classifier.data.sources.context import ReadContext
from classifier.data.sources.labels import hints
from classifier.errors import UserError, listing
from classifier.runtime.console import progress
from classifier.runtime.files import files_at, is_read_by_tensorflow, is_remote
from classifier.runtime.startup import LazyModule, tf
from classifier.runtime.stores import in_graph
from classifier.runtime.stores.base import in_parallel
from classifier.runtime.stores.gfile import store_errors

private = LazyModule("classifier.runtime.private")
BLOCK = 32  # how many consecutive examples are read with one seek
_FRAME_BYTES = 16  # a length and two checksums
_PARALLEL_READS = 16
_SIDES: tuple[Literal["left", "right"], ...] = ("left", "right")
_NOT_DECODED = "is in a form that TensorFlow cannot decode; store it as JPEG or PNG"
_MAX_READ_BYTES = 16 * 2**20


@dataclasses.dataclass(frozen=True)
class RecordShards:
    """Implements `Shards` for TFRecords. A place is (shard, record number, start, end byte)."""

    paths: tuple[str, ...]
    image_key: str

    def over(self, paths: tuple[str, ...]) -> RecordShards:
        return RecordShards(paths, self.image_key)

    def images_at(self, places: np.ndarray) -> list[bytes]:
        with private.parallel_iterators():
            records, rows = self.read(tf.constant(places), tf.range(len(places)))
        return list(self.images(records, rows).numpy())

    def read(self, places: tf.Tensor, ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Reads the records of `ids`, with one seek a block. Returns them, and each id's row.

        The records may take a gigabyte, so they are passed from step to step and never copied.
        """
        unique_ids = tf.unique(tf.sort(tf.reshape(tf.cast(ids, tf.int64), [-1]))).y
        shard, number, offset, end = tf.unstack(tf.gather(places, unique_ids), 4, axis=1)
        # A run is a sequence of records that one seek reads. The examples may be in any order, as
        # when features are computed, so a backward step or a long gap starts a new run.
        block = unique_ids // BLOCK * len(self.paths) + shard
        gaps = number[1:] - number[:-1]
        is_new = tf.not_equal(block[1:], block[:-1]) | (gaps < 1) | (gaps > BLOCK)
        run = tf.cumsum(tf.concat([[0], tf.cast(is_new, tf.int32)], 0))
        first, start, file = (
            tf.math.segment_min(column, run) for column in (number, offset, shard)
        )
        lengths = tf.math.segment_max(number, run) - first + 1
        sizes = tf.math.segment_max(end, run) - start
        runs = (tf.gather(self.paths, file), start, sizes, lengths)
        if all(map(is_read_by_tensorflow, map(os.fsdecode, self.paths))):
            records = _read_runs_in_tensorflow(*runs)
        else:
            records = in_graph.fetch(_read_runs_in_python, runs)
        rows = tf.gather(tf.cumsum(lengths, exclusive=True) - first, run) + number
        positions = tf.searchsorted(unique_ids, tf.reshape(tf.cast(ids, tf.int64), [-1]))
        return records, tf.reshape(tf.gather(rows, positions), tf.shape(ids))

    def images(self, records: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
        features = {self.image_key: tf.io.FixedLenFeature([], tf.string)}
        parsed = tf.io.parse_example(tf.gather(records, tf.reshape(rows, [-1])), features)
        return tf.reshape(parsed[self.image_key], tf.shape(rows))


def _read_runs_in_tensorflow(
    paths: tf.Tensor, starts: tf.Tensor, sizes: tf.Tensor, lengths: tf.Tensor
) -> tf.Tensor:
    """Returns the records of all runs. A run has `lengths` records, in `sizes` bytes."""

    def read_run(
        path: tf.Tensor, start: tf.Tensor, length: tf.Tensor, buffer: tf.Tensor
    ) -> tf.Tensor:
        variant = tf.raw_ops.TFRecordDatasetV2(
            filenames=[path], compression_type="", buffer_size=buffer, byte_offsets=[start]
        )
        records = tf.data.experimental.from_variant(variant, tf.TensorSpec([], tf.string))
        return records.take(length).batch(length, drop_remainder=True).get_single_element()

    # A run is fetched in reads of equal size, so that none goes far past its end.
    reads = -(-sizes // _MAX_READ_BYTES)
    runs = tf.data.Dataset.from_tensor_slices((paths, starts, lengths, -(-sizes // reads)))
    records = runs.map(read_run, _PARALLEL_READS).unbatch().batch(tf.reduce_sum(lengths))
    return records.get_single_element()


def _read_runs_in_python(
    paths: np.ndarray, starts: np.ndarray, sizes: np.ndarray, lengths: np.ndarray
) -> list[bytes]:
    """Does the same for a store that TensorFlow cannot read. Images have their own checksums."""

    def read_run(run: int) -> list[bytes]:
        path = os.fsdecode(paths[run])
        data = files_at(path).read_range(path, int(starts[run]), int(sizes[run]))
        records, offset = [], 0
        while offset + _FRAME_BYTES <= len(data):
            (length,) = struct.unpack_from("<Q", data, offset)
            records.append(data[offset + 12 : offset + 12 + length])
            offset += length + _FRAME_BYTES
        if len(records) != lengths[run] or offset != len(data):
            raise UserError(f"{path}: has changed while it was in use. Run the same command again.")
        return records

    return [record for records in in_parallel(read_run, range(len(paths))) for record in records]


class KnownShards:
    """Looks up the FACTS that an earlier job found in a shard."""

    def __init__(self, known: np.ndarray) -> None:
        known = known[known["shard_length"] > 0]
        known = known[np.lexsort((known["offset"], known["stamp"]))]
        stamps, offsets = known["stamp"], known["offset"]
        is_new = (stamps != np.roll(stamps, 1)) | (offsets != np.roll(offsets, 1))
        is_new[:1] = True
        self._known, self._stamps = known[is_new], stamps[is_new]

    def facts_of(self, stamp: int) -> np.ndarray | None:
        """Returns the FACTS of all the shard's records, or None unless all of them are known."""
        start, end = (self._stamps.searchsorted(np.uint64(stamp), side) for side in _SIDES)
        rows = self._known[start:end]
        return rows if len(rows) and len(rows) == rows["shard_length"][0] else None


def index(
    paths: list[str], image_key: str, label_key: str | None, context: ReadContext
) -> tuple[RecordShards, list[np.ndarray], dict[str, str]]:
    """Checks each record. Returns the reader, each shard's FACTS, and bad images' problems."""
    known = KnownShards(context.known)
    show_progress = progress("Indexing", len(paths), "shards")
    seekable = []
    facts = []
    problems = dict[str, str]()
    with formats.decoders_prepared():
        for done, path in enumerate(paths):
            entry = files_at(path).entry(path)
            stamp = cache.stamp(f"{path}:{image_key}:{label_key}", entry)
            seekable.append(_seekable(path, stamp, context.cache_dir))
            rows = known.facts_of(stamp)
            if rows is None:
                try:
                    rows = _inspect(path, seekable[-1], (image_key, label_key), problems)
                except _NotOneClass as error:
                    raise _with_hint(error, path, seekable[-1], str(label_key)) from None
                rows["stamp"] = stamp
                rows["shard_length"] = len(rows)
            facts.append(rows)
            show_progress(done + 1)
    return RecordShards(tuple(seekable), image_key), facts, problems


def features_at(path: str, offset: int) -> dict[str, tf.train.Feature]:
    """Returns the features of the record that starts at byte `offset`."""
    files = files_at(path)
    (length,) = struct.unpack("<Q", files.read_range(path, offset, 8))
    record = files.read_range(path, offset + 12, min(length, formats.MAX_FILE_BYTES))
    return dict(tf.train.Example.FromString(record).features.feature)


def size_of(path: str) -> int:
    entry = files_at(path).entry(path)
    return entry.size if entry else 0


def _seekable(path: str, stamp: int, cache_dir: str) -> str:
    """Returns the shard's path, or that of an unpacked copy in the cache if it is compressed."""
    from tensorboard.summary.writer.record_writer import masked_crc32c

    header = files_at(path).read_range(path, 0, 12)
    if not header or header[8:] == struct.pack("<I", masked_crc32c(header[:8])):
        return path
    if not header.startswith((b"\x1f\x8b", b"\x78")):
        raise UserError(f"{path}: is not a TFRecord file. Narrow `filenames` to the shards.")
    target = cache.entry_path(cache_dir, stamp, ".tfrecord")
    if not files_at(target).exists(target):
        try:
            with files_at(path).open(path) as file:
                cache.put(target, _inflated(file, is_gzip=header[0] == 0x1F))
        except (EOFError, zlib.error, gzip.BadGzipFile):
            raise UserError(f"{path}: is cut off or damaged. Copy it again.") from None
    return target


def _inflated(file: BinaryIO, is_gzip: bool) -> Iterator[bytes]:
    if is_gzip:
        stream = gzip.GzipFile(fileobj=file, mode="rb")
        yield from iter(lambda: stream.read(2**20), b"")
        return
    inflater = zlib.decompressobj()
    for chunk in iter(lambda: file.read(2**14), b""):
        yield inflater.decompress(chunk)
    if not inflater.eof:
        raise EOFError


def _records(path: str, seekable: str) -> Iterator[tuple[int, bytes]]:
    """Yields each record's offset and bytes. TensorFlow verifies the checksums.

    The records are read from `seekable`, and messages name `path`.
    """
    offset = 0
    size = size_of(seekable)
    damaged = UserError(f"{path}: is cut off or damaged. Copy it again.")
    too_long = UserError(f"{path}: is damaged, or has a record over the limit of 512 MiB.")
    # A remote file is not checked in advance, because that would take one request for each record.
    if not is_remote(seekable) and _longest_record(seekable, size) > formats.MAX_FILE_BYTES:
        raise too_long
    with files_at(seekable).read_by_tensorflow(seekable) as readable, store_errors("read", path):
        records = tf.data.TFRecordDataset(readable, buffer_size=min(size + 1, _MAX_READ_BYTES))
        try:
            for batch in records.batch(16).as_numpy_iterator():
                for record in batch:
                    if len(record) > formats.MAX_FILE_BYTES:
                        raise too_long
                    yield offset, record
                    offset += len(record) + _FRAME_BYTES
        except tf.errors.DataLossError:
            raise damaged from None
    if offset != size:
        raise damaged


def _longest_record(path: str, size: int) -> int:
    offset = longest = 0
    with open(path, "rb") as file:
        while offset + _FRAME_BYTES <= size:
            file.seek(offset)
            (length,) = struct.unpack("<Q", file.read(8))
            offset += length + _FRAME_BYTES
            longest = max(longest, length)
    return longest


def _inspect(
    path: str, seekable: str, keys: tuple[str, str | None], problems: dict[str, str]
) -> np.ndarray:
    """Returns the FACTS of a shard's records, and adds each bad image to `problems`."""
    rows = []
    for number, (offset, record) in enumerate(_records(path, seekable)):
        data, label = _image_and_label(record, keys, f"{path}: record {number}")
        try:
            checked = formats.check(data, PixelOptions(bands=AS_SHOWN))
            if checked.converted and not data.startswith(b"\x89PNG"):
                raise ValueError(_NOT_DECODED)
        except Exception as error:
            is_unsettled = isinstance(error, NeedsPixelOptions)
            problems[f"{path}: record {number}"] = _NOT_DECODED if is_unsettled else str(error)
            checked = formats.Checked(0, 0, 0, None)
        row = np.array(checked._replace(converted=None).facts(0, data), FACTS)
        row["offset"], row["label"] = offset, label
        rows.append(row.item())
    return np.array(rows, FACTS)


def values_of(path: str, seekable: str, keys: Sequence[str], cache_dir: str) -> list[list[Any]]:
    """Returns each record's values of the features `keys`, and caches them for later jobs."""
    stamp = cache.stamp(f"{path}:{keys}", files_at(path).entry(path))
    target = cache.entry_path(cache_dir, stamp, ".json")
    with contextlib.suppress(FileNotFoundError, ValueError):
        return list(json.loads(files_at(target).read(target)))
    rows = []
    seen = set[str]()
    for number, (_, record) in enumerate(_records(path, seekable)):
        features = _features(record, f"{path}: record {number}")
        seen.update(features)
        rows.append([value for key in keys for value in _values(features[key])])
    if rows and not seen.issuperset(keys):
        raise UserError(
            f"{path}: has no {keys[0]}. Set label_key to one of {listing(sorted(seen), 12)}."
        )
    cache.put(target, [json.dumps(rows).encode()])
    return rows


def _values(feature: tf.train.Feature) -> list[Any]:
    texts = [text.decode(errors="replace") for text in feature.bytes_list.value]
    return [*texts, *feature.int64_list.value, *feature.float_list.value]


def _features(record: bytes, place: str) -> Any:
    try:
        return tf.train.Example.FromString(record).features.feature
    except Exception:  # protobuf's DecodeError
        raise UserError(f"{place}: is not a tf.train.Example. Write the shards again.") from None


def _image_and_label(record: bytes, keys: tuple[str, str | None], place: str) -> tuple[bytes, int]:
    """Returns a record's encoded image and label. The label is 0 if its key is None."""
    features = _features(record, place)
    present = listing(sorted(features), 12)
    image_key, label_key = keys
    image = features[image_key].bytes_list.value
    if len(image) != 1:
        raise UserError(
            f"{place}: {image_key} is not one encoded image. Set image_key to one of {present}."
        )
    if label_key is None:
        return image[0], 0
    label = features[label_key].int64_list.value
    if len(label) != 1:
        raise _NotOneClass(
            f"{place}: {label_key} is not one whole number. Set label_key to one of {present}."
        )
    return image[0], label[0]


class _NotOneClass(UserError):
    """Signals that a record's label is not a single class."""


def _with_hint(error: _NotOneClass, path: str, seekable: str, key: str) -> UserError:
    """Returns the error with a hint of another task, if the labels look like tags or numbers."""
    records = itertools.islice(_records(path, seekable), 1000)
    rows = [_values(_features(record, path)[key]) for _, record in records]
    if any(len(row) > 1 for row in rows):
        return WrongLabelKind(str(error), hints.of_lists(rows))
    if all(row and isinstance(row[0], float) for row in rows):
        return WrongLabelKind(str(error), Hint("numbers", "they are stored as floats"))
    return UserError(str(error))
