"""Builds the small network used for gradual self-training (Kumar, Ma and Liang 2020)."""

from classifier.config import values as v
from classifier.config.section import Section, option
from classifier.models.family import BN_MOMENTUM, Family, Graph, Shape


class Options(Section):
    """Holds the `model_params` of `strided_convnet`."""

    filters: v.Counts = option(
        (32, 32, 32), "The number of filters in each 5x5, stride-2 convolution."
    )
    dropout: v.Fraction = option(
        0.5, "The dropout rate between the last convolution and batch norm."
    )


def build(name: str, shape: Shape, outputs: int, options: Options) -> Graph:
    from tf_keras import layers

    x = images = layers.Input(shape, name="images")
    blocks = [x]
    for number, width in enumerate(options.filters, 1):
        x = layers.Conv2D(width, 5, 2, "same", activation="relu", name=f"conv{number}")(x)
        blocks.append(x)
    x = layers.Dropout(options.dropout, name="dropout")(x)
    x = layers.BatchNormalization(momentum=BN_MOMENTUM, name="bn")(x)
    blocks[-1] = layers.Flatten(name="flatten")(x)
    return Graph(images, blocks, layers.Dense(outputs, name="logits")(blocks[-1]))


FAMILY = Family(Options, build, default_side_range=(1, 64))
