"""Builds a `Network` from the config's `model` section."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tf_keras

from classifier.config.model import ModelSection
from classifier.config.tasks import TASKS
from classifier.models.family import Shape, family_of
from classifier.models.heads import with_heads
from classifier.models.layers import has_kernel_wider_than_input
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
            from classifier.models.custom import custom_network  # Keras 3 is slow to import.

            network = custom_network(config.name, shape, outputs, params)
    for layer in filter(_needs_float32, private.all_layers(network.model)):
        private.compute_in_float32(layer)
    if config.sync_batch_norm:
        for layer in network.batch_norms:
            layer.synchronized = True
            layer.fused = False
    return network


def _needs_float32(layer: tf_keras.layers.Layer) -> bool:
    if not isinstance(layer, tf_keras.layers.Conv2D | tf_keras.layers.DepthwiseConv2D):
        return False
    input_shape = private.input_shape_of(layer)
    return bool(input_shape) and has_kernel_wider_than_input(layer, input_shape)


def _read_first_replica(create: Callable[..., tf.Variable], **options: Any) -> tf.Variable:
    """Creates variables so that batch-norm statistics are read from the first replica only.

    The train step keeps them equal on all replicas, and averaging them again would round them.
    """
    if options.get("synchronization") == tf.VariableSynchronization.ON_READ:
        options["aggregation"] = tf.VariableAggregation.ONLY_FIRST_REPLICA
    return create(**options)
