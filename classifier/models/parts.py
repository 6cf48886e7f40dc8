"""A network's backbone, its head and its blocks, for any Keras model."""

import re

import tensorflow as tf
import tf_keras

from classifier.models.factory import named_weights
from classifier.runtime import private

_BLOCK = re.compile(r"layer\d+\.\d+|block\d+(?=\.)|stack_\d+/block_\d+|bn\d+|tokens")


def head_names(network: tf_keras.Model) -> list[str]:
    """The weights of the last layer that has a kernel."""
    weights = named_weights(network)
    kernels = [name for name, weight in weights.items() if weight.shape.rank > 1] or [*weights]
    layer = kernels[-1].rpartition("/")[0]
    return [name for name in weights if name.rpartition("/")[0] == layer]


def depths_below_head(network: tf_keras.Model) -> dict[str, int]:
    """0 for the head, 1 for the block before it... Without blocks, each kernel begins one."""
    blocks, block_of = [""], {}
    for name, weight in named_weights(network).items():
        if match := _BLOCK.match(name):
            is_stem = match[0].startswith(("bn", "tokens"))
            blocks += [] if is_stem or match[0] in blocks else [match[0]]
        elif weight.shape.rank > 1:
            blocks.append(name)
        block_of[name] = len(blocks) - 1
    return {name: len(blocks) - 1 - block for name, block in block_of.items()}


def split(network: tf_keras.Model) -> tuple[tf_keras.Model, tf_keras.Model] | None:
    """Images to features, and features through dropout to logits, sharing the network's layers.

    None for a model whose layers are not a graph that ends in a dense layer.
    """
    last = network.layers[-1] if network.layers else None
    if not isinstance(last, tf_keras.layers.Dense):
        return None
    try:
        features, images, logits = last.input, network.input, network.output
        for layer in private.all_layers(network):
            if isinstance(layer, tf_keras.layers.Dropout) and layer in network.layers:
                features = layer.input if layer.output is features else features
        return tf_keras.Model(images, features), tf_keras.Model(features, logits)
    except (AttributeError, ValueError):
        return None


def cuts(network: tf_keras.Model) -> list[str] | None:
    """The hidden layers whose output is all that later layers see; None if there is no graph."""
    try:
        layers = [
            each for each in network.layers if not isinstance(each, tf_keras.layers.InputLayer)
        ]
        made_at = {id(network.input): -1} | {id(each.output): i for i, each in enumerate(layers)}
        earliest = [
            min(made_at.get(id(tensor), -1) for tensor in tf.nest.flatten(each.input))
            for each in layers
        ]
    except (AttributeError, ValueError):
        return None
    return [each.name for i, each in enumerate(layers[:-1]) if min(earliest[i + 1 :]) == i]
