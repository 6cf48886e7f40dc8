"""Random changes to a batch. What happens to an image depends only on its own key."""

import math

import tensorflow as tf

from classifier.config.dataset import Augmenter, BasicAugmentation
from classifier.runtime.randomness import fold, uniform

_MAX_STRETCH = 4 / 3


def augment(images: tf.Tensor, keys: tf.Tensor, options: Augmenter) -> tf.Tensor:
    """uint8 [N, H, W, C] to the same."""
    if isinstance(options, BasicAugmentation):
        return _move(images, fold(keys, "augment"), options)
    return images


def _move(images: tf.Tensor, keys: tf.Tensor, options: BasicAugmentation) -> tf.Tensor:
    """Crop, shift, turn and flip as one map from output to input pixels, so they blur once."""
    height, width = images.shape[1:3]

    def draw(name: str, low: float = -1.0, high: float = 1.0) -> tf.Tensor:
        return uniform(fold(keys, name), low, high)

    area = draw("area", options.crop, 1.0)
    # The crop's sides stay within the image, whatever its shape.
    stretch = tf.exp(draw("aspect") * tf.minimum(-tf.math.log(area), math.log(_MAX_STRETCH)))
    scale_x, scale_y = tf.sqrt(area * stretch), tf.sqrt(area / stretch)

    def centre(axis: str, side: int, scale: tf.Tensor) -> tf.Tensor:
        most = round(options.shift * side)
        shift = tf.floor(draw(f"shift {axis}", 0, 2 * most + 1)) - most
        return (side - 1) / 2 + draw(f"crop {axis}") * (1 - scale) * side / 2 + shift

    centre_x, centre_y = centre("x", width, scale_x), centre("y", height, scale_y)
    if options.flip:
        scale_x = tf.where(draw("flip") < 0, -scale_x, scale_x)
    angle = draw("angle") * math.radians(options.rotate)
    xx, xy = tf.cos(angle) * scale_x, -tf.sin(angle) * scale_y
    yx, yy = tf.sin(angle) * scale_x, tf.cos(angle) * scale_y
    x0 = centre_x - xx * (width - 1) / 2 - xy * (height - 1) / 2
    y0 = centre_y - yx * (width - 1) / 2 - yy * (height - 1) / 2
    zero = tf.zeros_like(area)
    moved = tf.raw_ops.ImageProjectiveTransformV3(
        images=tf.cast(images, tf.float32),
        transforms=tf.stack([xx, xy, x0, yx, yy, y0, zero, zero], axis=1),
        output_shape=[height, width],
        fill_value=0.0,
        interpolation="BILINEAR",
        fill_mode="NEAREST",
    )
    return tf.ensure_shape(tf.saturate_cast(tf.round(moved), tf.uint8), images.shape)
