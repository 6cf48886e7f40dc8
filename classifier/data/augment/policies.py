"""Implements RandAugment, AutoAugment and TrivialAugment.

The pixel operations are Model Garden's, but the randomness comes from each example's key.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from classifier.config import augmenter as config
from classifier.runtime.randomness import fold, for_each_key, uniform

# An operation takes an RGB image, a strength (1 is full strength) and a random number from -1 to 1,
# and returns an image.
ImageOperation = Callable[[tf.Tensor, tf.Tensor, tf.Tensor], tf.Tensor]
_GREY = [128, 128, 128]
_SMOOTHING_KERNEL = (1.0, 1.0, 1.0, 1.0, 5.0, 1.0, 1.0, 1.0, 1.0)


def operations(options: config.Policy) -> dict[str, ImageOperation]:
    """Returns the operations by name, with the magnitude ranges of the AutoAugment paper."""
    from official.vision.ops import augment as garden  # slow to import

    def enhance(make_baseline: Callable[[tf.Tensor], tf.Tensor]) -> ImageOperation:
        """Returns an operation that blends an image towards, or away from, a baseline image."""

        def blend(image: tf.Tensor, level: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
            start, end = tf.cast(make_baseline(image), tf.float32), tf.cast(image, tf.float32)
            return tf.saturate_cast(start + (0.1 + 1.8 * level) * (end - start), tf.uint8)

        return blend

    def scaled_int(level: tf.Tensor, limit: int) -> tf.Tensor:
        return tf.cast(level * limit, tf.int32)

    def mean_grey(image: tf.Tensor) -> tf.Tensor:
        # Model Garden's version wrongly uses the pixel count / 256 as the mean.
        return tf.reduce_mean(tf.cast(tf.image.rgb_to_grayscale(image), tf.float32))

    def smoothed(image: tf.Tensor) -> tf.Tensor:
        """Smooths the image as Pillow does, which leaves the border unchanged."""
        kernel = tf.tile(
            tf.reshape(tf.constant(_SMOOTHING_KERNEL) / 13, [3, 3, 1, 1]), [1, 1, 3, 1]
        )
        pixels = tf.nn.depthwise_conv2d(tf.cast(image, tf.float32)[None], kernel, [1] * 4, "SAME")
        is_inside = np.zeros([*image.shape[:2], 1], bool)
        is_inside[1:-1, 1:-1] = True
        return tf.where(is_inside, tf.saturate_cast(pixels[0], tf.uint8), image)

    def posterize(image: tf.Tensor, level: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
        return garden.posterize(
            image, tf.cast(tf.clip_by_value(scaled_int(level, 4), 1, 8), tf.uint8)
        )

    def solarize(image: tf.Tensor, level: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
        is_inverted = tf.cast(image, tf.int32) >= scaled_int(level, 256)
        return tf.bitwise.bitwise_xor(image, tf.cast(is_inverted, tf.uint8) * 255)

    def solarize_add(image: tf.Tensor, level: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
        added = tf.cast(image < 128, tf.int32) * scaled_int(level, 110)
        return tf.saturate_cast(tf.cast(image, tf.int32) + added, tf.uint8)

    def geometric(
        operation: Callable[..., tf.Tensor], limit: Callable[[tf.Tensor], float]
    ) -> ImageOperation:
        return lambda image, level, draw: operation(
            image, limit(image) * tf.where(draw < 0, -level, level)
        )

    def affine(image: tf.Tensor, xy: Any = 0.0, x0: Any = 0.0, yx: Any = 0.0, y0: Any = 0.0) -> Any:
        # Model Garden's wrappers carry a mask to paint the border grey, but its transform mirrors
        # the image there, so the mask is skipped.
        return garden.transform(image, [1.0, xy, x0, yx, 1.0, y0, 0.0, 0.0])

    def max_translation(axis: int) -> Callable[[tf.Tensor], float]:
        pixels = options.translate_pixels
        return lambda image: 0.45 * image.shape[axis] if pixels is None else pixels

    def cutout(image: tf.Tensor, level: tf.Tensor, draw: tf.Tensor) -> tf.Tensor:
        sides = image.shape[:2]
        limit = options.cutout_pixels
        half = tf.floor(level * (0.18 * min(sides) if limit is None else limit))
        centre = uniform(fold(tf.bitcast(draw, tf.uint32), tf.range(2))) * sides.as_list()
        offsets = (tf.range(sides[i], dtype=tf.float32) - tf.floor(centre[i]) for i in (0, 1))
        rows, columns = ((-half <= offset) & (offset < half) for offset in offsets)
        return tf.where((rows[:, None] & columns)[..., None], tf.constant(_GREY, tf.uint8), image)

    return {
        "Identity": lambda image, *_: image,
        "AutoContrast": lambda image, *_: garden.autocontrast(image),
        "Equalize": lambda image, *_: garden.equalize(image),
        "Posterize": posterize,
        "Solarize": solarize,
        "Color": enhance(tf.image.rgb_to_grayscale),
        "Contrast": enhance(mean_grey),
        "Brightness": enhance(tf.zeros_like),
        "Sharpness": enhance(smoothed),
        "Rotate": geometric(garden.rotate, lambda _: 30),
        "ShearX": geometric(lambda image, amount: affine(image, xy=amount), lambda _: 0.3),
        "ShearY": geometric(lambda image, amount: affine(image, yx=amount), lambda _: 0.3),
        "TranslateX": geometric(lambda image, amount: affine(image, x0=amount), max_translation(1)),
        "TranslateY": geometric(lambda image, amount: affine(image, y0=amount), max_translation(0)),
        "Invert": lambda image, *_: 255 - image,
        "SolarizeAdd": solarize_add,
        "Cutout": cutout,
    }


def apply_policy(images: tf.Tensor, keys: tf.Tensor, options: config.Policy) -> tf.Tensor:
    """Applies a random sequence of the policy's operations to each uint8 image."""
    table = operations(options)
    choices, levels = for_each_key(lambda keys: _draw(keys, options, list(table)), keys)
    signs = uniform(fold(keys[:, None], "sign", tf.range(choices.shape[1])), -1.0, 1.0)
    shape = [*images.shape[1:3], 3]

    def run(operation: ImageOperation, *arguments: tf.Tensor) -> tf.Tensor:
        return tf.reshape(operation(*arguments), shape)

    def transform(example: tuple[tf.Tensor, ...]) -> tf.Tensor:
        image, choice, level, sign = example

        def apply(layer: tf.Tensor, image: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            arguments = (image, level[layer], sign[layer])
            branches = [
                functools.partial(run, operation, *arguments) for operation in table.values()
            ]
            return layer + 1, tf.switch_case(choice[layer], branches)

        first = (0, tf.broadcast_to(image, shape))
        _, image = tf.while_loop(lambda layer, _: layer < choices.shape[1], apply, first)
        return image[..., : images.shape[3]]

    example = tf.TensorSpec(images.shape[1:], tf.uint8)
    return tf.map_fn(transform, (images, choices, levels, signs), fn_output_signature=example)


def _draw(
    keys: tf.Tensor, options: config.Augmenter, names: list[str]
) -> tuple[tf.Tensor, tf.Tensor]:
    """Draws each example's operation indices and strengths, both of shape [examples, layers]."""

    def draws(name: str, layers: int) -> tf.Tensor:
        return uniform(fold(keys[:, None], name, tf.range(layers)))

    def any_operation(layers: int) -> tf.Tensor:
        allowed = getattr(options, "operations", None) or config.PAPER_OPERATIONS
        picks = tf.cast(draws("operation", layers) * len(allowed), tf.int32)
        return tf.gather([names.index(name) for name in allowed], picks)

    if isinstance(options, config.RandAugment):
        layers = options.num_layers
        levels = tf.fill([keys.shape[0], layers], options.magnitude)
        if options.magnitude_std:
            noise = options.magnitude_std * tf.math.ndtri(draws("level", layers))
            levels = tf.clip_by_value(levels + noise, 0, 10)
        is_applied = draws("chance", layers) < options.probability
        return tf.where(is_applied, any_operation(layers), 0), levels / 10
    if isinstance(options, config.TrivialAugment):
        return any_operation(1), draws("level", 1)
    from official.vision.ops.augment import AutoAugment

    assert isinstance(options, config.AutoAugment)
    pairs = AutoAugment().available_policies[options.policy]
    policy = [[(names.index(name), *rest) for name, *rest in pair] for pair in pairs]
    chosen = tf.gather(
        tf.constant(policy, tf.float32), tf.cast(draws("pair", 1)[:, 0] * len(policy), tf.int32)
    )
    operation, chance, level = tf.unstack(chosen, axis=2)
    return tf.where(draws("chance", 2) < chance, tf.cast(operation, tf.int32), 0), level / 10
