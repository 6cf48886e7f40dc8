"""Builds a `Network` from the config's `model` section."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tf_keras

from classifier.config.model import ModelSection
from classifier.config.tasks import TASKS
from classifier.models.custom import custom_network
from classifier.models.family import Shape, family_of
from classifier.models.heads import with_heads
from classifier.models.network import Network
from classifier.runtime import private
from classifier.runtime.settings import layer_precision, seeded


def build_network(
    config: ModelSection,
    shape: Shape,
    outputs: int,
    *,
    task: str = "multiclass",
    seed: int = 0,
    precision: str = "float32",
) -> Network:
    """Builds the configured network, with freshly initialised weights.

    The same seed gives the same weights, under the same names, with any distribution strategy.
    """
    params = config.model_params or {}
    assert config.name
    with seeded(seed), layer_precision(precision), tf.variable_creator_scope(_read_first_replica):
        if family := family_of(config.name):
            graph = family.build(config.name, shape, outputs, family.options.parse(params))
            if config.states("head"):
                graph = with_heads(graph, config.head, TASKS[task].link)
            network = Network.of(config.name, graph)
        else:
            network = custom_network(config.name, shape, outputs, params)
    for layer in filter(_has_kernel_wider_than_input, private.all_layers(network.model)):
        private.compute_in_float32(layer)
    if config.sync_batch_norm:
        for layer in network.batch_norms:
            layer.synchronized = True
            layer.fused = False
    return network


def _has_kernel_wider_than_input(layer: tf_keras.layers.Layer) -> bool:
    """Tells whether the layer is a convolution with kernel taps that only ever see padding.

    In 16-bit precision, oneDNN leaves garbage in the gradient of such taps.
    """
    if not isinstance(layer, tf_keras.layers.Conv2D | tf_keras.layers.DepthwiseConv2D):
        return False
    input_shape = private.input_shape_of(layer)
    if not input_shape:
        return False
    axes = zip(input_shape[1:3], layer.kernel_size, layer.dilation_rate, strict=True)
    return any(side and side <= size // 2 * dilation for side, size, dilation in axes)


def _read_first_replica(create: Callable[..., tf.Variable], **options: Any) -> tf.Variable:
    """Creates variables so that batch-norm statistics are read from the first replica only.

    The train step keeps them equal on all replicas, and averaging them again would round them.
    """
    if options.get("synchronization") == tf.VariableSynchronization.ON_READ:
        options["aggregation"] = tf.VariableAggregation.ONLY_FIRST_REPLICA
    return create(**options)
