"""Implements `resize: model_garden`, which matches Model Garden's crops and resize exactly.

Model Garden decodes JPEGs at full size, resizes without antialiasing, and does not round the
result.
"""

from __future__ import annotations

from collections.abc import Sequence

from classifier.runtime.startup import tf

_PADDING = 32  # pixels that the centre crop leaves out, at the scale of the model's input


def centre_fraction(side: int) -> float:
    """Returns the fraction of the shorter side that the centre crop keeps, for this input size."""
    return side / (side + _PADDING)


def centre_window(sides: tf.Tensor, model_side: int) -> tf.Tensor:
    """Returns the [top, left, height, width] of the square that evaluation keeps."""
    shortest = tf.reduce_min(tf.cast(sides, tf.float32))
    crop_size = tf.maximum(tf.cast(centre_fraction(model_side) * shortest, tf.int32), [1, 1])
    return tf.concat([(sides - crop_size + 1) // 2, crop_size], 0)


def random_window(sides: tf.Tensor, seed: tf.Tensor, min_area: float) -> tf.Tensor:
    """Samples a training crop, and returns its [top, left, height, width].

    Model Garden's settings also reject any crop that covers less than a tenth of the image.
    """
    corner, crop_size, _ = tf.image.stateless_sample_distorted_bounding_box(
        tf.concat([sides, [3]], 0),
        bounding_boxes=[[[0.0, 0.0, 1.0, 1.0]]],
        seed=seed,
        min_object_covered=0.1,
        aspect_ratio_range=[0.75, 1.33],
        area_range=[min_area, 1.0],
        use_image_if_no_bounding_boxes=True,
    )
    return tf.concat([corner[:2], crop_size[:2]], 0)


def resize(images: tf.Tensor, size: Sequence[int]) -> tf.Tensor:
    return tf.compat.v1.image.resize_bilinear(images, size)
