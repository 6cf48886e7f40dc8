"""From the `model` section to a `Network`."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tf_keras

from classifier.config.model import ModelSection
from classifier.models.custom import custom_network
from classifier.models.family import Shape, family_of
from classifier.models.network import Network
from classifier.runtime import private
from classifier.runtime.settings import layers_in, seeded


def build_network(
    config: ModelSection, shape: Shape, outputs: int, *, seed: int = 0, precision: str = "float32"
) -> Network:
    """The same seed gives the same weights, under the same names, with any strategy."""
    params = config.model_params or {}
    assert config.name
    with seeded(seed), layers_in(precision), tf.variable_creator_scope(_read_first_replica):
        if family := family_of(config.name):
            graph = family.build(config.name, shape, outputs, family.options.parse(params))
            network = Network.of(config.name, graph)
        else:
            network = custom_network(config.name, shape, outputs, params)
    for layer in filter(_is_wider_than_its_input, private.all_layers(network.model)):
        private.compute_in_float32(layer)
    for layer in network.batch_norms if config.sync_batch_norm else ():
        layer.synchronized, layer.fused = True, False
    return network


def _is_wider_than_its_input(layer: tf_keras.layers.Layer) -> bool:
    """In 16 bits, oneDNN leaves garbage in the gradient of kernel taps that see only padding."""
    kinds = (tf_keras.layers.Conv2D, tf_keras.layers.DepthwiseConv2D)
    if not isinstance(layer, kinds) or not (shape := private.built_for(layer)):
        return False
    sides = zip(shape[1:3], layer.kernel_size, layer.dilation_rate, strict=True)
    return any(side and side <= size // 2 * spacing for side, size, spacing in sides)


def _read_first_replica(create: Callable[..., tf.Variable], **options: Any) -> tf.Variable:
    """The train step keeps batch-norm statistics equal; averaging them again would round."""
    if options.get("synchronization") == tf.VariableSynchronization.ON_READ:
        options["aggregation"] = tf.VariableAggregation.ONLY_FIRST_REPLICA
    return create(**options)
