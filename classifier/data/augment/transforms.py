"""Random changes to a batch. What happens to an image depends only on its own key."""

import math

import tensorflow as tf

from classifier.config.augmenter import Augmentation, Augmenter, Policy
from classifier.data.augment.policies import apply_policy
from classifier.data.images.preprocessing import LUMA
from classifier.data.images.tf_preprocessing import as_bytes
from classifier.runtime.randomness import fold, for_each_key, uniform

_MAX_STRETCH = 4 / 3


def augment(images: tf.Tensor, keys: tf.Tensor, options: Augmenter) -> tf.Tensor:
    """[N, H, W, C] to the same, as uint8 if there is any augmentation."""
    if not isinstance(options, Augmentation):
        return images
    images = as_bytes(images)
    if options.crop < 1 or options.shift or options.rotate:
        images = _move(images, fold(keys, "augment"), options)
    elif options.flip:
        images = _flip(images, uniform(fold(keys, "augment", "flip")) < 0.5)
    if options.color_jitter or options.hue:
        images = _recolour(images, fold(keys, "colour"), options)
    if isinstance(options, Policy):
        images = apply_policy(images, fold(keys, "policy"), options)
    return _erase(images, fold(keys, "erase"), options.erase) if options.erase else images


def crop_draws(keys: tf.Tensor) -> tf.Tensor:
    """What `random_part` needs, for all keys at once: image by image, it is slow."""
    return uniform(fold(keys[..., None], fold(0, "part", tf.range(22))))


def random_crop(sides: tf.Tensor, draws: tf.Tensor, least_area: float) -> tf.Tensor:
    """Inception's crop, [top, left, height, width]: the first of ten areas and aspects that fits.

    If none does, as in a panorama, the aspect gives way.
    """
    sides = tf.cast(sides, tf.float32)
    for_areas, for_aspects, for_corner = tf.split(draws, [10, 10, 2])
    areas = (least_area + (1 - least_area) * for_areas) * tf.reduce_prod(sides)
    heights = tf.sqrt(areas / _MAX_STRETCH ** (2 * for_aspects - 1))
    fitting = tf.clip_by_value(heights, areas / sides[1], sides[0])
    chosen = tf.gather(tf.stack([fitting, areas / fitting], 1), tf.argmax(fitting == heights))
    kept = tf.clip_by_value(tf.round(chosen), 1.0, sides)
    corner = tf.floor(for_corner * (sides - kept + 1))
    return tf.cast(tf.concat([tf.minimum(corner, sides - kept), kept], 0), tf.int32)


def rectangles(
    keys: tf.Tensor, size: tf.TensorShape, heights: tf.Tensor, widths: tf.Tensor
) -> tf.Tensor:
    """bool [N, H, W]: a rectangle anywhere within each image, with sides as shares of its own."""

    def span(name: str, side: int, shares: tf.Tensor) -> tf.Tensor:
        length = tf.round(tf.minimum(shares, 1.0) * side)[:, None]
        start = tf.floor(uniform(fold(keys, name))[:, None] * (side - length + 1))
        places = tf.range(side, dtype=tf.float32)
        return (start <= places) & (places < start + length)

    return span("top", size[0], heights)[:, :, None] & span("left", size[1], widths)[:, None, :]


def _flip(images: tf.Tensor, is_flipped: tf.Tensor) -> tf.Tensor:
    """Whole images are copied: a `where` that broadcasts is slower than decoding them."""
    chosen = tf.cast(tf.where(is_flipped)[:, 0], tf.int32)
    lines = tf.reshape(tf.gather(images, chosen), [-1, *images.shape[2:]])  # quick only in 3-D
    flipped = tf.reshape(tf.reverse(lines, [1]), [-1, *images.shape[1:]])
    count = tf.shape(images)[0]
    places = count + tf.cumsum(tf.cast(is_flipped, tf.int32), exclusive=True)
    rows = tf.where(is_flipped, places, tf.range(count))
    return tf.ensure_shape(tf.gather(tf.concat([images, flipped], 0), rows), images.shape)


def _erase(images: tf.Tensor, keys: tf.Tensor, chance: float) -> tf.Tensor:
    """Random erasing (Zhong et al. 2020)."""

    def sides(keys: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        is_erased = tf.cast(uniform(keys) < chance, tf.float32)
        area = uniform(fold(keys, "area"), 0.02, 1 / 3) * is_erased
        stretch = 3.0 ** uniform(fold(keys, "aspect"), -1.0, 1.0)
        return tf.sqrt(area * stretch), tf.sqrt(area / stretch)

    erased = rectangles(keys, images.shape[1:3], *for_each_key(sides, keys))
    return tf.where(erased[..., None], tf.constant(128, tf.uint8), images)


def _recolour(images: tf.Tensor, keys: tf.Tensor, options: Augmentation) -> tf.Tensor:
    def draw(name: str, most: float) -> tf.Tensor:
        return uniform(fold(keys, name), -most, most)[:, None, None, None]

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


def _move(images: tf.Tensor, keys: tf.Tensor, options: Augmentation) -> tf.Tensor:
    """Crop, shift, turn and flip as one map from output to input pixels, so they blur once."""
    height, width = images.shape[1:3]
    moved = tf.raw_ops.ImageProjectiveTransformV3(
        images=tf.cast(images, tf.float32),
        transforms=for_each_key(lambda keys: _maps(keys, height, width, options), keys),
        output_shape=[height, width],
        fill_value=0.0,
        interpolation="BILINEAR",
        fill_mode="NEAREST",
    )
    return tf.ensure_shape(as_bytes(moved), images.shape)


def _maps(keys: tf.Tensor, height: int, width: int, options: Augmentation) -> tf.Tensor:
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
    return tf.stack([xx, xy, x0, yx, yy, y0, zero, zero], axis=1)
