"""`resize: model_garden`: Model Garden's crops and resize, bit for bit.

It decodes JPEGs at full size, resizes without antialiasing, and does not round the result.
"""

from __future__ import annotations

from collections.abc import Sequence

from classifier.runtime.startup import tf

_PADDING = 32  # pixels that the centre crop leaves out, at the scale of the model's input


def centre_fraction(side: int) -> float:
    return side / (side + _PADDING)


def centre_window(sides: tf.Tensor, model_side: int) -> tf.Tensor:
    """Returns the [top, left, height, width] of the square that evaluation keeps."""
    shortest = tf.reduce_min(tf.cast(sides, tf.float32))
    kept = tf.maximum(tf.cast(centre_fraction(model_side) * shortest, tf.int32), [1, 1])
    return tf.concat([(sides - kept + 1) // 2, kept], 0)


def random_window(sides: tf.Tensor, seed: tf.Tensor, least_area: float) -> tf.Tensor:
    """Draws a training crop. Garden's settings also reject one under a tenth of the image."""
    corner, kept, _ = tf.image.stateless_sample_distorted_bounding_box(
        tf.concat([sides, [3]], 0),
        bounding_boxes=[[[0.0, 0.0, 1.0, 1.0]]],
        seed=seed,
        min_object_covered=0.1,
        aspect_ratio_range=[0.75, 1.33],
        area_range=[least_area, 1.0],
        use_image_if_no_bounding_boxes=True,
    )
    return tf.concat([corner[:2], kept[:2]], 0)


def resize(images: tf.Tensor, size: Sequence[int]) -> tf.Tensor:
    return tf.compat.v1.image.resize_bilinear(images, size)
