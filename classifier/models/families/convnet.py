"""Builds the default model, a small stack of 3x3 convolutions."""

import math
from typing import Literal

from classifier.config import values as v
from classifier.config.section import Section, option
from classifier.models.family import BN_MOMENTUM, Activation, Family, Graph, Shape


class Options(Section):
    """Holds the `model_params` of `convnet`."""

    filters: v.Counts | None = option(
        None,
        "The number of filters in each 3x3 convolution. Every other convolution, from the first, "
        "halves the image while it is larger than 4 pixels. Default: five convolutions, and two "
        "more for each doubling of the image size beyond 32 pixels.",
    )
    activation: Activation = option("relu", "The activation after each convolution.")
    pooling: Literal["max", "average"] = option("max", "The pooling that halves the image.")
    batch_norm: bool = option(True, "Apply batch norm before each activation.")
    dropout: v.Fraction = option(0.2, "The dropout rate before the last layer.")


def build(name: str, shape: Shape, outputs: int, options: Options) -> Graph:
    from tf_keras import layers

    pooling = {"max": layers.MaxPooling2D, "average": layers.AveragePooling2D}[options.pooling]
    images = layers.Input(shape, name="images")
    blocks = [images]
    for number, width in enumerate(options.filters or _default_filters(shape), 1):
        x = layers.Conv2D(
            width, 3, padding="same", use_bias=not options.batch_norm, name=f"conv{number}"
        )(blocks[-1])
        # Pooling comes first, so batch norm and the activation process a quarter of the values.
        if number % 2 and max(x.shape[1:3]) > 4:
            x = pooling(padding="same", name=f"pool{number}")(x)
        if options.batch_norm:
            x = layers.BatchNormalization(momentum=BN_MOMENTUM, name=f"bn{number}")(x)
        blocks.append(layers.Activation(options.activation, name=f"act{number}")(x))
    blocks[-1] = layers.Flatten(name="flatten")(blocks[-1])
    x = layers.Dropout(options.dropout, name="dropout")(blocks[-1])
    return Graph(images, blocks, layers.Dense(outputs, name="logits")(x))


def _default_filters(shape: Shape) -> list[int]:
    """Returns the default number of filters in each convolution for this image shape.

    For large images, the first layers are narrower, since width costs the most there, and the last
    layers are wider.
    """
    doublings = math.ceil(math.log2(max(*shape[:2], 32) / 32))
    if not doublings:
        return [32, 32, 64, 64, 96]
    return [16, 16, 32, 32, 64, 64, 128, *[128, 128] * (doublings - 1)]


FAMILY = Family(Options, build, default_side_range=(1, 64))
