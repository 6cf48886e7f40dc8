"""The one preprocessing, which training, evaluation and the exported model share."""

import dataclasses

import tensorflow as tf

from classifier.config.dataset import TrainDataset
from classifier.data.decode import decode

LUMA = (0.299, 0.587, 0.114)


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """Images stay uint8 up to the device, where `normalize` is the model's first step."""

    shape: tuple[int, int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop_fraction: float | None = None  # None keeps the whole image
    interpolation: str = "bilinear"

    @classmethod
    def of(cls, resolved: TrainDataset) -> "Preprocessing":
        size, channels = resolved.image_size, resolved.num_channels
        assert size and channels and resolved.mean and resolved.std
        height, width = (size, size) if isinstance(size, int) else size
        shape, interpolation = (height, width, channels), resolved.interpolation or "bilinear"
        return cls(shape, resolved.mean, resolved.std, resolved.crop_fraction, interpolation)

    @property
    def dtype(self) -> tf.DType:
        return tf.uint8

    def from_bytes(self, data: tf.Tensor) -> tf.Tensor:
        return self.from_pixels(decode(data, self.shape[:2])[None])[0]

    def from_pixels(self, images: tf.Tensor) -> tf.Tensor:
        """uint8 [N, any, any, 1 or 3] to uint8 [N, *shape]."""
        if self.crop_fraction:
            sides, target = tf.shape(images)[1:3], tf.constant(self.shape[:2], tf.float32)
            scale = self.crop_fraction * tf.reduce_min(tf.cast(sides, tf.float32) / target)
            kept = tf.maximum(tf.cast(tf.round(scale * target), tf.int32), 1)
            top, left = tf.unstack((sides - kept) // 2)
            images = images[:, top : top + kept[0], left : left + kept[1]]
        return self.resized(images)

    def resized(self, images: tf.Tensor) -> tf.Tensor:
        if images.shape[1:].as_list() == list(self.shape):
            return images
        pixels = tf.image.resize(images, self.shape[:2], self.interpolation, antialias=True)
        pixels = tf.broadcast_to(pixels, [tf.shape(pixels)[0], *self.shape[:2], 3])
        if self.shape[2] == 1:
            pixels = tf.reduce_sum(pixels * LUMA, axis=3, keepdims=True)
        return tf.ensure_shape(tf.saturate_cast(tf.round(pixels), tf.uint8), [None, *self.shape])

    def normalize(self, images: tf.Tensor) -> tf.Tensor:
        mean, std = tf.constant(self.mean), tf.constant(self.std)
        return (tf.cast(images, tf.float32) - 255 * mean) / (255 * std)
