"""The one preprocessing, which training, evaluation and the exported model share."""

import dataclasses

import tensorflow as tf

from classifier.config.dataset import TrainDataset
from classifier.data.decode import decode

_LUMA = (0.299, 0.587, 0.114)


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """Images stay uint8 up to the device, where `normalize` is the model's first step."""

    shape: tuple[int, int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def of(cls, resolved: TrainDataset) -> "Preprocessing":
        size, channels = resolved.image_size, resolved.num_channels
        assert size and channels and resolved.mean and resolved.std
        height, width = (size, size) if isinstance(size, int) else size
        return cls((height, width, channels), resolved.mean, resolved.std)

    def from_bytes(self, data: tf.Tensor) -> tf.Tensor:
        return self.from_pixels(decode(data, self.shape[:2])[None])[0]

    def from_pixels(self, images: tf.Tensor) -> tf.Tensor:
        """uint8 [N, any, any, 1 or 3] to uint8 [N, *shape]. The whole image is kept."""
        if images.shape[1:].as_list() == list(self.shape):
            return images
        pixels = tf.image.resize(images, self.shape[:2], antialias=True)
        pixels = tf.broadcast_to(pixels, [tf.shape(pixels)[0], *self.shape[:2], 3])
        if self.shape[2] == 1:
            pixels = tf.reduce_sum(pixels * _LUMA, axis=3, keepdims=True)
        return tf.ensure_shape(tf.saturate_cast(tf.round(pixels), tf.uint8), [None, *self.shape])

    def normalize(self, images: tf.Tensor) -> tf.Tensor:
        mean, std = tf.constant(self.mean), tf.constant(self.std)
        return (tf.cast(images, tf.float32) - 255 * mean) / (255 * std)
