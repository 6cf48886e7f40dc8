"""The EXIF orientation of a JPEG, PNG or WebP file, in TensorFlow operations only."""

import tensorflow as tf

_ORIENTATION_TAG = 0x0112


def upright(image: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    """As a viewer shows it."""
    if orientation >= 5:
        image = tf.transpose(image, [1, 0, 2])
    if tf.reduce_any(orientation == [2, 3, 6, 7]):
        image = tf.reverse(image, [1])
    if tf.reduce_any(orientation == [3, 4, 7, 8]):
        image = tf.reverse(image, [0])
    return image


@tf.function(input_signature=[tf.TensorSpec([], tf.string)])  # traced once, which takes a second
def orientation_of(data: tf.Tensor) -> tf.Tensor:
    """From 1 to 8; 1 if the file has none, or a damaged one."""
    file = _Bytes(data)
    tiff = _find_exif(file)
    if tiff < 0:
        return tf.constant(1, tf.int64)
    little = file.number(tiff, 1) == ord("I")
    directory = tiff + file.number(tiff + 4, 4, little)
    entries = directory + 2 + 12 * tf.range(file.number(directory, 2, little))
    values = file.number(entries + 8, 2, little)
    is_orientation = (file.number(entries, 2, little) == _ORIENTATION_TAG) & (values <= 8)
    return tf.reduce_max(tf.concat([values[is_orientation], [1]], 0))


def _find_exif(file: "_Bytes") -> tf.Tensor:
    """Where its TIFF header is, or -1. Each format is a chain of parts that state their length."""
    at, found = tf.constant(0, tf.int64), tf.constant(-1, tf.int64)
    if file.has(at, b"\xff\xd8"):
        at += 2
        while (
            at < file.size and file.has(at, b"\xff") and not file.has(at + 1, b"\xda") and found < 0
        ):
            found = tf.where(file.has(at + 1, b"\xe1") & file.has(at + 4, b"Exif"), at + 10, found)
            at += 2 + file.number(at + 2, 2)
    elif file.has(at, b"\x89PNG"):
        at += 8
        while at < file.size and not file.has(at + 4, b"IDAT") and found < 0:
            found = tf.where(file.has(at + 4, b"eXIf"), at + 8, found)
            at += 12 + file.number(at, 4)
    elif file.has(at + 8, b"WEBP"):
        at += 12
        while at < file.size and found < 0:
            found = tf.where(file.has(at, b"EXIF"), at + 8, found)
            at += 8 + (file.number(at + 4, 4, little_endian=True) + 1) // 2 * 2
    return tf.where((found >= 0) & file.has(found, b"Exif"), found + 6, found)


class _Bytes:
    """Reading past either end is no error: it repeats the last byte there."""

    def __init__(self, data: tf.Tensor) -> None:
        self.values = tf.io.decode_raw(data, tf.uint8)
        self.size = tf.size(self.values, tf.int64)

    def has(self, at: tf.Tensor, text: bytes) -> tf.Tensor:
        return tf.reduce_all(self._read(at, len(text)) == list(text))

    def number(
        self, at: tf.Tensor, length: int, little_endian: tf.Tensor | bool = False
    ) -> tf.Tensor:
        rising = [256**place for place in range(length)]
        weights, falling = tf.constant(rising, tf.int64), tf.constant(rising[::-1], tf.int64)
        return tf.reduce_sum(self._read(at, length) * tf.where(little_endian, weights, falling), -1)

    def _read(self, at: tf.Tensor, length: int) -> tf.Tensor:
        places = at[..., None] + tf.range(length, dtype=tf.int64)
        return tf.cast(tf.gather(self.values, tf.clip_by_value(places, 0, self.size - 1)), tf.int64)
