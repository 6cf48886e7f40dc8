"""Decodes and resizes images outside a graph. TensorFlow is imported only for unusual files."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from classifier.data.images import numpy_preprocessing
from classifier.data.images.preprocessing import Preprocessing
from classifier.runtime.startup import LazyModule, tf

tf_decoding = LazyModule("classifier.data.images.decode")
tf_preprocessing = LazyModule("classifier.data.images.tf_preprocessing")


def decode(data: bytes, needed_side: int, bit_depth: int | None) -> np.ndarray:
    """Decodes a file to upright uint8 [H, W, 3]. A JPEG far above `needed_side` is downscaled."""
    pixels = numpy_preprocessing.decode(data, needed_side)
    if pixels is None:
        return tf_decoding.decode_to_depth(data, [needed_side] * 2, bit_depth).numpy()
    return pixels


class Resizer:
    """Turns one file or array into the pixels that a network takes."""

    def __init__(self, preprocessing: Preprocessing) -> None:
        self.preprocessing = preprocessing

    def from_bytes(self, data: bytes) -> np.ndarray:
        if self.preprocessing.is_standard:
            pixels = numpy_preprocessing.decode(data, max(self.preprocessing.needed_size))
            if pixels is not None:
                return numpy_preprocessing.resize(pixels, self.preprocessing)
        return self._from_bytes_in_tensorflow(tf.constant(data)).numpy()

    def from_pixels(self, pixels: np.ndarray) -> np.ndarray:
        if self.preprocessing.is_standard:
            return numpy_preprocessing.resize(pixels, self.preprocessing)
        in_tensorflow = tf_preprocessing.in_tensorflow(self.preprocessing)
        return in_tensorflow.from_pixels(tf.constant(pixels[None])).numpy()[0]

    @functools.cached_property
    def _from_bytes_in_tensorflow(self) -> Callable[[Any], Any]:
        from_bytes = tf_preprocessing.in_tensorflow(self.preprocessing).from_bytes
        return tf.function(from_bytes, [tf.TensorSpec([], tf.string)], autograph=False)
