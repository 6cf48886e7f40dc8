"""RandAugment, AutoAugment and TrivialAugment: Model Garden's pixel operations, with our draws."""

import functools
from collections.abc import Callable

import tensorflow as tf

from classifier.config import augmenter as config
from classifier.runtime.randomness import fold, uniform

# (an RGB image, a strength from 0 to 1, a sign) to an image
Operation = Callable[[tf.Tensor, tf.Tensor, tf.Tensor], tf.Tensor]
_GREY = [128, 128, 128]


def operations() -> dict[str, Operation]:
    """With the ranges of the AutoAugment paper; a translation goes up to 45% of the side."""
    from official.vision.ops import augment as garden  # slow to import

    def enhance(operation: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]) -> Operation:
        return lambda image, level, _: operation(image, 0.1 + 1.8 * level)

    def whole(level: tf.Tensor, most: int) -> tf.Tensor:
        return tf.cast(level * most, tf.int32)

    def contrast(image: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
        # Garden's takes the number of pixels over 256 for their mean.
        mean = tf.reduce_mean(tf.cast(tf.image.rgb_to_grayscale(image), tf.float32))
        return tf.saturate_cast(mean + factor * (tf.cast(image, tf.float32) - mean), tf.uint8)

    def posterize(image: tf.Tensor, level: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
        return garden.posterize(image, tf.cast(tf.maximum(whole(level, 4), 1), tf.uint8))

    def solarize(image: tf.Tensor, level: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
        return tf.where(tf.cast(image, tf.int32) < whole(level, 256), image, 255 - image)

    return {
        "Identity": lambda image, *_: image,
        "AutoContrast": lambda image, *_: garden.autocontrast(image),
        "Equalize": lambda image, *_: garden.equalize(image),
        "Posterize": posterize,
        "Solarize": solarize,
        "Color": enhance(garden.color),
        "Contrast": enhance(contrast),
        "Brightness": enhance(garden.brightness),
        "Sharpness": enhance(garden.sharpness),
        "Rotate": lambda image, level, sign: garden.wrapped_rotate(image, 30 * level * sign, _GREY),
        "ShearX": lambda image, level, sign: garden.shear_x(image, 0.3 * level * sign, _GREY),
        "ShearY": lambda image, level, sign: garden.shear_y(image, 0.3 * level * sign, _GREY),
        "TranslateX": lambda image, level, sign: garden.translate_x(
            image, 0.45 * image.shape[1] * level * sign, _GREY
        ),
        "TranslateY": lambda image, level, sign: garden.translate_y(
            image, 0.45 * image.shape[0] * level * sign, _GREY
        ),
        # Only AutoAugment's policy has the rest.
        "Invert": lambda image, *_: 255 - image,
        "SolarizeAdd": lambda image, level, _: tf.where(
            image < 128, image + tf.cast(110 * level, tf.uint8), image
        ),
    }


def apply_policy(images: tf.Tensor, keys: tf.Tensor, options: config.Augmenter) -> tf.Tensor:
    table = operations()
    choices, levels = _draw(keys, options, list(table))
    signs = tf.where(
        uniform(fold(keys[:, None], "sign", tf.range(choices.shape[1]))) < 0.5, -1.0, 1.0
    )
    shape = [*images.shape[1:3], 3]

    def run(operation: Operation, *arguments: tf.Tensor) -> tf.Tensor:
        return tf.reshape(operation(*arguments), shape)

    def transform(example: tuple[tf.Tensor, ...]) -> tf.Tensor:
        image, choice, level, sign = example
        image = tf.broadcast_to(image, shape)
        for layer in tf.range(choices.shape[1]):
            arguments = (image, level[layer], sign[layer])
            branches = [
                functools.partial(run, operation, *arguments) for operation in table.values()
            ]
            image = tf.switch_case(choice[layer], branches)
        return image[..., : images.shape[3]]

    example = tf.TensorSpec(images.shape[1:], tf.uint8)
    return tf.map_fn(transform, (images, choices, levels, signs), fn_output_signature=example)


def _draw(
    keys: tf.Tensor, options: config.Augmenter, names: list[str]
) -> tuple[tf.Tensor, tf.Tensor]:
    """Each example's operations and their strengths, [examples, layers]."""

    def draws(name: str, layers: int) -> tf.Tensor:
        return uniform(fold(keys[:, None], name, tf.range(layers)))

    def any_operation(layers: int) -> tf.Tensor:
        return tf.cast(draws("operation", layers) * names.index("Invert"), tf.int32)

    if isinstance(options, config.RandAugment):
        choices = any_operation(options.num_layers)
        return choices, tf.fill(tf.shape(choices), options.magnitude / 10)
    if isinstance(options, config.TrivialAugment):
        return any_operation(1), draws("level", 1)
    from official.vision.ops.augment import AutoAugment

    policy = [
        [(names.index(name), *rest) for name, *rest in pair] for pair in AutoAugment.policy_v0()
    ]
    chosen = tf.gather(
        tf.constant(policy, tf.float32), tf.cast(draws("pair", 1)[:, 0] * len(policy), tf.int32)
    )
    operation, chance, level = tf.unstack(chosen, axis=2)
    return tf.where(draws("chance", 2) < chance, tf.cast(operation, tf.int32), 0), level / 10
