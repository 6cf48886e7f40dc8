"""Builds a multilayer perceptron."""

from classifier.config import values as v
from classifier.config.section import Section, option
from classifier.models.family import BN_MOMENTUM, Activation, Family, Graph, Shape


class Options(Section):
    """Holds the `model_params` of `mlp`."""

    hidden_sizes: v.Counts = option(
        (256, 128), "The width of each hidden layer. An empty list gives a linear model."
    )
    activation: Activation = option("relu", "The activation after each hidden layer.")
    batch_norm: bool = option(False, "Apply batch norm before each activation.")
    dropout: v.Fraction = option(0.0, "The dropout rate after each hidden layer.")


def build(name: str, shape: Shape, outputs: int, options: Options) -> Graph:
    from tf_keras import layers

    images = layers.Input(shape, name="images")
    x = layers.Flatten(name="flatten")(images)
    blocks = [x]
    for number, width in enumerate(options.hidden_sizes, 1):
        x = layers.Dense(width, use_bias=not options.batch_norm, name=f"dense{number}")(x)
        if options.batch_norm:
            x = layers.BatchNormalization(momentum=BN_MOMENTUM, name=f"bn{number}")(x)
        blocks.append(layers.Activation(options.activation, name=f"act{number}")(x))
        x = layers.Dropout(options.dropout, name=f"dropout{number}")(blocks[-1])
    return Graph(images, blocks, layers.Dense(outputs, name="logits")(x))


FAMILY = Family(Options, build, default_side_range=(1, 64))
