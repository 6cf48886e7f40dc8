"""Augments a batch of images. What happens to an image depends only on its own key."""

import math

import tensorflow as tf

from classifier.config.augmenter import Augmentation, Augmenter, Policy
from classifier.data.augment.policies import apply_policy
from classifier.data.images.preprocessing import LUMA
from classifier.data.images.tf_preprocessing import as_bytes
from classifier.runtime.randomness import fold, for_each_key, uniform

_MAX_STRETCH = 4 / 3


def augment(images: tf.Tensor, keys: tf.Tensor, options: Augmenter) -> tf.Tensor:
    """Augments images [N, H, W, C]. The result is uint8, unless no augmentation is configured."""
    if not isinstance(options, Augmentation):
        return images
    images = as_bytes(images)
    if options.crop < 1 or options.shift or options.rotate:
        images = _warp(images, fold(keys, "augment"), options)
    elif options.flip:
        images = _flip(images, uniform(fold(keys, "augment", "flip")) < 0.5)
    if options.color_jitter or options.hue:
        images = _recolour(images, fold(keys, "colour"), options)
    if isinstance(options, Policy):
        images = apply_policy(images, fold(keys, "policy"), options)
    return _erase(images, fold(keys, "erase"), options.erase) if options.erase else images


def crop_draws(keys: tf.Tensor) -> tf.Tensor:
    """Draws the 22 numbers that `random_crop` needs for all keys at once, which is faster."""
    return uniform(fold(keys[..., None], fold(0, "part", tf.range(22))))


def random_crop(sides: tf.Tensor, draws: tf.Tensor, min_area: float) -> tf.Tensor:
    """Returns an Inception-style crop [top, left, height, width] of an image of size `sides`.

    The first of ten random pairs of area and aspect ratio that fits is used. If none fits, as in a
    panorama, the area is kept and the aspect ratio is changed.
    """
    sides = tf.cast(sides, tf.float32)
    area_draws, aspect_draws, corner_draws = tf.split(draws, [10, 10, 2])
    areas = (min_area + (1 - min_area) * area_draws) * tf.reduce_prod(sides)
    heights = tf.sqrt(areas / _MAX_STRETCH ** (2 * aspect_draws - 1))
    fitting = tf.clip_by_value(heights, areas / sides[1], sides[0])
    chosen = tf.gather(tf.stack([fitting, areas / fitting], 1), tf.argmax(fitting == heights))
    crop_sides = tf.clip_by_value(tf.round(chosen), 1.0, sides)
    corner = tf.floor(corner_draws * (sides - crop_sides + 1))
    return tf.cast(tf.concat([tf.minimum(corner, sides - crop_sides), crop_sides], 0), tf.int32)


def rectangles(
    keys: tf.Tensor, size: tf.TensorShape, heights: tf.Tensor, widths: tf.Tensor
) -> tf.Tensor:
    """Returns bool [N, H, W] masks, each of one randomly placed rectangle.

    `heights` and `widths` are fractions of the image's sides.
    """

    def span(name: str, side: int, fractions: tf.Tensor) -> tf.Tensor:
        length = tf.round(tf.minimum(fractions, 1.0) * side)[:, None]
        start = tf.floor(uniform(fold(keys, name))[:, None] * (side - length + 1))
        positions = tf.range(side, dtype=tf.float32)
        return (start <= positions) & (positions < start + length)

    return span("top", size[0], heights)[:, :, None] & span("left", size[1], widths)[:, None, :]


def _flip(images: tf.Tensor, is_flipped: tf.Tensor) -> tf.Tensor:
    """Mirrors the images that `is_flipped` selects.

    Whole images are gathered, because a broadcasting `tf.where` is slower than decoding them.
    """
    chosen = tf.cast(tf.where(is_flipped)[:, 0], tf.int32)
    # `tf.reverse` is fast only in three dimensions.
    lines = tf.reshape(tf.gather(images, chosen), [-1, *images.shape[2:]])
    flipped = tf.reshape(tf.reverse(lines, [1]), [-1, *images.shape[1:]])
    count = tf.shape(images)[0]
    positions = count + tf.cumsum(tf.cast(is_flipped, tf.int32), exclusive=True)
    rows = tf.where(is_flipped, positions, tf.range(count))
    return tf.ensure_shape(tf.gather(tf.concat([images, flipped], 0), rows), images.shape)


def _erase(images: tf.Tensor, keys: tf.Tensor, chance: float) -> tf.Tensor:
    """Applies random erasing (Zhong et al. 2020) to each image with probability `chance`."""

    def sides(keys: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        is_erased = tf.cast(uniform(keys) < chance, tf.float32)
        area = uniform(fold(keys, "area"), 0.02, 1 / 3) * is_erased
        stretch = 3.0 ** uniform(fold(keys, "aspect"), -1.0, 1.0)
        return tf.sqrt(area * stretch), tf.sqrt(area / stretch)

    erased = rectangles(keys, images.shape[1:3], *for_each_key(sides, keys))
    return tf.where(erased[..., None], tf.constant(128, tf.uint8), images)


def _recolour(images: tf.Tensor, keys: tf.Tensor, options: Augmentation) -> tf.Tensor:
    """Jitters the brightness, contrast, saturation and hue."""

    def draw(name: str, limit: float) -> tf.Tensor:
        return uniform(fold(keys, name), -limit, limit)[:, None, None, None]

    def away_from(centre: tf.Tensor | float, pixels: tf.Tensor, name: str) -> tf.Tensor:
        return tf.clip_by_value(
            pixels + draw(name, options.color_jitter) * (pixels - centre), 0, 255
        )

    def grey(pixels: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(pixels * LUMA, axis=3, keepdims=True)

    pixels = away_from(0.0, tf.cast(images, tf.float32), "brightness")
    pixels = away_from(tf.reduce_mean(grey(pixels), (1, 2), keepdims=True), pixels, "contrast")
    pixels = away_from(grey(pixels), pixels, "saturation")
    if options.hue and images.shape[3] == 3:
        hsv = tf.image.rgb_to_hsv(pixels / 255)
        hue = (hsv[..., :1] + draw("hue", options.hue / 360)) % 1
        pixels = 255 * tf.image.hsv_to_rgb(tf.concat([hue, hsv[..., 1:]], axis=3))
    return as_bytes(pixels)


def _warp(images: tf.Tensor, keys: tf.Tensor, options: Augmentation) -> tf.Tensor:
    """Crops, shifts, rotates and flips in one affine transform, so that images blur only once."""
    height, width = images.shape[1:3]
    moved = tf.raw_ops.ImageProjectiveTransformV3(
        images=tf.cast(images, tf.float32),
        transforms=for_each_key(lambda keys: _affine_matrices(keys, height, width, options), keys),
        output_shape=[height, width],
        fill_value=0.0,
        interpolation="BILINEAR",
        fill_mode="NEAREST",
    )
    return tf.ensure_shape(as_bytes(moved), images.shape)


def _affine_matrices(keys: tf.Tensor, height: int, width: int, options: Augmentation) -> tf.Tensor:
    """Returns [N, 8] random transforms that map output pixels to input pixels."""

    def draw(name: str, low: float = -1.0, high: float = 1.0) -> tf.Tensor:
        return uniform(fold(keys, name), low, high)

    area = draw("area", options.crop, 1.0)
    # The crop's sides stay within the image, whatever its shape.
    stretch = tf.exp(draw("aspect") * tf.minimum(-tf.math.log(area), math.log(_MAX_STRETCH)))
    scale_x, scale_y = tf.sqrt(area * stretch), tf.sqrt(area / stretch)

    def centre(axis: str, side: int, scale: tf.Tensor) -> tf.Tensor:
        limit = round(options.shift * side)
        shift = tf.floor(draw(f"shift {axis}", 0, 2 * limit + 1)) - limit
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
    return tf.stack([xx, xy, x0, yx, yy, y0, zero, zero], axis=1)
