"""TFRecord files: where each record starts, and reading runs of records from there."""

import dataclasses
import gzip
import os
import struct
import zlib
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
import tensorflow as tf
from tensorboard.summary.writer.record_writer import masked_crc32c

from classifier.data import cache, formats, probe
from classifier.data.examples import FACTS, digest
from classifier.data.reading import Reading
from classifier.errors import UserError, listing
from classifier.runtime.files import files_at, is_remote

BLOCK = 32  # examples that are read in one go
_FRAME_BYTES = 16  # a length and two checksums
_PARALLEL_READS = 16


@dataclasses.dataclass(frozen=True)
class Shards:
    """Of their examples, `Examples.images` holds (shard, number in it, byte offset)."""

    paths: tuple[str, ...]
    image_key: str

    def image_at(self, shard: int, offset: int) -> bytes:
        return features_at(self.paths[shard], offset)[self.image_key].bytes_list.value[0]

    def read(self, places: tf.Tensor, ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Records, with one seek for each block, and where among them each of the examples is.

        They may take a gigabyte, so they are moved from step to step, and never copied.
        """
        wanted = tf.unique(tf.sort(tf.reshape(tf.cast(ids, tf.int64), [-1]))).y
        shard, number, offset = tf.unstack(tf.gather(places, wanted), 3, axis=1)
        run = tf.unique(wanted // BLOCK * len(self.paths) + shard).idx
        first, start, file = (tf.math.segment_min(each, run) for each in (number, offset, shard))
        lengths = tf.math.segment_max(number, run) - first + 1

        def read_run(path: tf.Tensor, start: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
            variant = tf.raw_ops.TFRecordDatasetV2(
                filenames=[path], compression_type="", buffer_size=2**18, byte_offsets=[start]
            )
            records = tf.data.experimental.from_variant(variant, tf.TensorSpec([], tf.string))
            return records.take(length).batch(length).get_single_element()

        runs = tf.data.Dataset.from_tensor_slices((tf.gather(self.paths, file), start, lengths))
        records = runs.map(read_run, _PARALLEL_READS).unbatch().batch(tf.reduce_sum(lengths))
        rows = tf.gather(tf.cumsum(lengths, exclusive=True) - first, run) + number
        at = tf.searchsorted(wanted, tf.reshape(tf.cast(ids, tf.int64), [-1]))
        return records.get_single_element(), tf.reshape(tf.gather(rows, at), tf.shape(ids))

    def images(self, records: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
        features = {self.image_key: tf.io.FixedLenFeature([], tf.string)}
        parsed = tf.io.parse_example(tf.gather(records, tf.reshape(rows, [-1])), features)
        return tf.reshape(parsed[self.image_key], tf.shape(rows))


def index(
    paths: list[str], image_key: str, label_key: str, reading: Reading
) -> tuple[Shards, list[np.ndarray], list[str]]:
    """The FACTS of every record of each shard, and what is wrong with the images."""
    known = np.unique(reading.known[reading.known["shard_length"] > 0])
    known = known[np.lexsort((known["offset"], known["stamp"]))]
    stamps, show = np.ascontiguousarray(known["stamp"]), probe.progress("shards", len(paths))
    seekable, facts, problems = [], [], list[str]()
    with formats.pillow_prepared():
        for done, path in enumerate(paths):
            entry = files_at(path).entry(*os.path.split(path))
            stamp = np.uint64(probe.stamp(f"{path}:{image_key}:{label_key}", entry))
            seekable.append(_unpacked(path, int(stamp), reading.cache_dir))
            rows = known[stamps.searchsorted(stamp) : stamps.searchsorted(stamp, "right")]
            if not len(rows) or len(rows) != rows["shard_length"][0]:
                rows = _inspect(path, seekable[-1], (image_key, label_key), problems)
                rows["stamp"], rows["shard_length"] = stamp, len(rows)
            facts.append(rows)
            show(done)
    return Shards(tuple(seekable), image_key), facts, problems


def features_at(path: str, offset: int) -> dict[str, tf.train.Feature]:
    with _open(path) as file:
        file.seek(offset)
        (length,) = struct.unpack("<Q", file.read(12)[:8])
        return dict(tf.train.Example.FromString(file.read(length)).features.feature)


def _open(path: str) -> BinaryIO:
    return tf.io.gfile.GFile(path, "rb") if is_remote(path) else open(path, "rb")


def _unpacked(path: str, stamp: int, cache_dir: str) -> str:
    """There is no seeking in a compressed shard, so it is unpacked once, into the cache."""
    with _open(path) as file:
        header = file.read(12)
        if not header or header[8:] == struct.pack("<I", masked_crc32c(header[:8])):
            return path
        if not header.startswith((b"\x1f\x8b", b"\x78")):
            raise UserError(f"{path}: is not a TFRecord file. Narrow `filenames` to the shards.")
        target = cache.entry_path(cache_dir, stamp, ".tfrecord")
        if not files_at(target).exists(target):
            file.seek(0)
            try:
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
    """Each with its offset. Lengths are checked first, and then TensorFlow checks the checksums."""
    offsets, size = [0], files_at(seekable).entry(*os.path.split(seekable)).size
    damaged = UserError(f"{path}: is cut off or damaged. Copy it again.")
    with _open(seekable) as file:
        while offsets[-1] + _FRAME_BYTES <= size:
            file.seek(offsets[-1])
            (length,) = struct.unpack("<Q", file.read(8))
            if length > formats.MAX_FILE_BYTES:
                raise UserError(f"{path}: is damaged, or has a record over the limit of 512 MiB.")
            offsets.append(offsets[-1] + length + _FRAME_BYTES)
    if offsets.pop() != size:
        raise damaged
    try:
        batches = tf.data.TFRecordDataset(seekable).batch(16).as_numpy_iterator()
        yield from zip(offsets, (record for batch in batches for record in batch), strict=True)
    except tf.errors.DataLossError:
        raise damaged from None


def _inspect(path: str, seekable: str, keys: tuple[str, str], problems: list[str]) -> np.ndarray:
    rows = []
    for number, (offset, record) in enumerate(_records(path, seekable)):
        data, label = _image_and_label(record, keys, f"{path}: record {number}")
        try:
            height, width, channels, converted = formats.check(data)
            if converted and not data.startswith(b"\x89PNG"):
                raise ValueError(
                    "is in a form that TensorFlow cannot decode; store it as JPEG or PNG"
                )
        except Exception as error:
            problems.append(f"{path}: record {number}: {error}")
            height = width = channels = 0
        rows.append((0, digest(data), height, width, channels, False, offset, label, 0))
    return np.array(rows, FACTS)


def _image_and_label(record: bytes, keys: tuple[str, str], place: str) -> tuple[bytes, int]:
    try:
        features = tf.train.Example.FromString(record).features.feature
    except Exception:  # protobuf's DecodeError
        raise UserError(f"{place}: is not a tf.train.Example. Write the shards again.") from None
    present = listing(sorted(features), 12)
    image, label = features[keys[0]].bytes_list.value, features[keys[1]].int64_list.value
    for name, key, values in (("image", keys[0], image), ("label", keys[1], label)):
        if len(values) != 1:
            kind = "encoded image" if name == "image" else "whole number"
            raise UserError(
                f"{place}: {key} is not one {kind}. Set {name}_key to one of {present}."
            )
    return image[0], label[0]
