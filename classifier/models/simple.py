"""The small models."""

import math

import tf_keras
from tf_keras import layers

from classifier.config.model import ConvNetParams, MLPParams, StridedConvNetParams

Shape = tuple[int, int, int]
BN_MOMENTUM = 0.9  # at Keras's 0.99, the statistics are still wrong after hundreds of steps


def mlp(shape: Shape, classes: int, params: MLPParams) -> tf_keras.Model:
    images = layers.Input(shape, name="images")
    x = layers.Flatten(name="flatten")(images)
    for number, width in enumerate(params.hidden_sizes, 1):
        x = layers.Dense(width, use_bias=not params.batch_norm, name=f"dense{number}")(x)
        if params.batch_norm:
            x = layers.BatchNormalization(momentum=BN_MOMENTUM, name=f"bn{number}")(x)
        x = layers.Activation(params.activation, name=f"act{number}")(x)
        x = layers.Dropout(params.dropout, name=f"dropout{number}")(x)
    return tf_keras.Model(images, layers.Dense(classes, name="logits")(x), name="mlp")


def convnet(shape: Shape, classes: int, params: ConvNetParams) -> tf_keras.Model:
    pooling = {"max": layers.MaxPooling2D, "average": layers.AveragePooling2D}[params.pooling]
    x = images = layers.Input(shape, name="images")
    for number, width in enumerate(params.filters or _usual_filters(shape), 1):
        x = layers.Conv2D(
            width, 3, padding="same", use_bias=not params.batch_norm, name=f"conv{number}"
        )(x)
        # Pooling before the batch norm leaves that and the activation a quarter of the work.
        if number % 2 and max(x.shape[1:3]) > 4:
            x = pooling(padding="same", name=f"pool{number}")(x)
        if params.batch_norm:
            x = layers.BatchNormalization(momentum=BN_MOMENTUM, name=f"bn{number}")(x)
        x = layers.Activation(params.activation, name=f"act{number}")(x)
    x = layers.Dropout(params.dropout, name="dropout")(layers.Flatten(name="flatten")(x))
    return tf_keras.Model(images, layers.Dense(classes, name="logits")(x), name="convnet")


def strided_convnet(shape: Shape, classes: int, params: StridedConvNetParams) -> tf_keras.Model:
    """That of Kumar, Ma and Liang (2020)."""
    x = images = layers.Input(shape, name="images")
    for number, width in enumerate(params.filters, 1):
        x = layers.Conv2D(width, 5, 2, "same", activation="relu", name=f"conv{number}")(x)
    x = layers.Dropout(params.dropout, name="dropout")(x)
    x = layers.BatchNormalization(momentum=BN_MOMENTUM, name="bn")(x)
    logits = layers.Dense(classes, name="logits")(layers.Flatten(name="flatten")(x))
    return tf_keras.Model(images, logits, name="strided_convnet")


def _usual_filters(shape: Shape) -> list[int]:
    """Large images start narrower, where width costs the most, and end wider."""
    doublings = math.ceil(math.log2(max(*shape[:2], 32) / 32))
    if not doublings:
        return [32, 32, 64, 64, 96]
    return [16, 16, 32, 32, 64, 64, 128, *[128, 128] * (doublings - 1)]
