"""Reads and applies the EXIF orientation of a JPEG, PNG or WebP, in TensorFlow operations."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from classifier.runtime import private

_ORIENTATION_TAG = 0x0112


class _Chunk(NamedTuple):
    """Describes one chunk of an image file."""

    is_exif: tf.Tensor
    is_past_exif: tf.Tensor  # whether no EXIF data can follow
    length: tf.Tensor


def upright(image: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    """Rotates and mirrors an image by its EXIF orientation, as a viewer does."""
    turned = tf.cond(orientation >= 5, lambda: tf.transpose(image, [1, 0, 2]), lambda: image)
    is_reversed = tf.reduce_any(orientation == [[3, 4, 7, 8], [2, 3, 6, 7]], axis=1)
    axes = tf.where(is_reversed)[:, 0]
    return tf.cond(tf.size(axes) > 0, lambda: tf.reverse(turned, axes), lambda: turned)


@private.non_inlined_function(tf.TensorSpec([], tf.string))
def orientation_of(data: tf.Tensor) -> tf.Tensor:
    """Returns a file's EXIF orientation, from 1 to 8. A missing or damaged tag gives 1."""
    file = _ByteReader(data)
    tiff = _find_exif(file)

    def read() -> tf.Tensor:
        is_little_endian = file.number(tiff, 1) == ord("I")
        directory = tiff + file.number(tiff + 4, 4, is_little_endian)
        entries = directory + 2 + 12 * tf.range(file.number(directory, 2, is_little_endian))
        values = file.number(entries + 8, 2, is_little_endian)
        is_orientation = (file.number(entries, 2, is_little_endian) == _ORIENTATION_TAG) & (
            values <= 8
        )
        return tf.reduce_max(tf.concat([values[is_orientation], [1]], 0))

    return tf.cond(tiff < 0, lambda: _int64(1), read)


def _find_exif(file: "_ByteReader") -> tf.Tensor:
    """Walks the file's chunks, and returns the offset of the EXIF data's TIFF header, or -1."""

    def jpeg(offset: tf.Tensor) -> _Chunk:
        is_exif = file.has(offset + 1, b"\xe1") & file.has(offset + 4, b"Exif")
        is_past = ~file.has(offset, b"\xff") | file.has(offset + 1, b"\xda")
        return _Chunk(is_exif & ~is_past, is_past, 2 + file.number(offset + 2, 2))

    def png(offset: tf.Tensor) -> _Chunk:
        return _Chunk(
            file.has(offset + 4, b"eXIf"),
            file.has(offset + 4, b"IDAT"),
            12 + file.number(offset, 4),
        )

    def webp(offset: tf.Tensor) -> _Chunk:
        length = file.number(offset + 4, 4, little_endian=True)
        return _Chunk(file.has(offset, b"EXIF"), tf.constant(False), 8 + (length + 1) // 2 * 2)

    def walk(first: int, describe: Callable[[tf.Tensor], _Chunk], header_bytes: int) -> tf.Tensor:
        def step(offset: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            is_exif, is_past, length = describe(offset)
            after = tf.where(is_exif | is_past, file.size, offset + length)
            return after, tf.where(is_exif, offset + header_bytes, -1)

        return tf.while_loop(
            lambda offset, _: offset < file.size, step, (_int64(first), _int64(-1))
        )[1]

    signatures = ((0, b"\xff\xd8"), (0, b"\x89PNG"), (8, b"WEBP"))
    kinds = [*(file.has(_int64(offset), signature) for offset, signature in signatures), True]
    walks = (lambda: walk(2, jpeg, 10), lambda: walk(8, png, 8), lambda: walk(12, webp, 8))
    kind = tf.argmax(tf.stack(kinds), output_type=tf.int32)
    start = tf.switch_case(kind, [*walks, lambda: _int64(-1)])
    return tf.where((start >= 0) & file.has(start, b"Exif"), start + 6, start)


def _int64(number: int) -> tf.Tensor:
    return tf.constant(number, tf.int64)


class _ByteReader:
    """Reads a file's bytes in a graph. A read past either end repeats the byte at that end."""

    def __init__(self, data: tf.Tensor) -> None:
        self.values = tf.io.decode_raw(data, tf.uint8)
        self.size = tf.size(self.values, tf.int64)

    def has(self, offset: tf.Tensor, text: bytes) -> tf.Tensor:
        return tf.reduce_all(self._read(offset, len(text)) == list(text))

    def number(
        self, offset: tf.Tensor, length: int, little_endian: tf.Tensor | bool = False
    ) -> tf.Tensor:
        weights = [256**power for power in range(length)]
        little = tf.constant(weights, tf.int64)
        big = tf.constant(weights[::-1], tf.int64)
        return tf.reduce_sum(self._read(offset, length) * tf.where(little_endian, little, big), -1)

    def _read(self, offset: tf.Tensor, length: int) -> tf.Tensor:
        offsets = offset[..., None] + tf.range(length, dtype=tf.int64)
        return tf.cast(
            tf.gather(self.values, tf.clip_by_value(offsets, 0, self.size - 1)), tf.int64
        )
