"""From the `model` section to a Keras model that maps normalised images to logits."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tf_keras

from classifier.config.model import MODEL_PARAMS, Model
from classifier.models import garden, simple
from classifier.models.custom import custom_model
from classifier.models.resnet import resnet
from classifier.models.vit import vit
from classifier.runtime import private
from classifier.runtime.precision import layers_in

_BUILDERS: dict[str, Callable[..., tf_keras.Model]] = {
    "mlp": simple.mlp,
    "convnet": simple.convnet,
    "strided_convnet": simple.strided_convnet,
    **{f"resnet{depth}": functools.partial(resnet, depth) for depth in (18, 34, 50, 101)},
    "efficientnet": garden.efficientnet,
    "vgg16": garden.vgg16,
    "vit": vit,
}


def build_network(
    config: Model,
    shape: tuple[int, int, int],
    classes: int,
    *,
    seed: int = 0,
    precision: str = "float32",
) -> tf_keras.Model:
    """The same seed gives the same weights, under the same names, with any strategy."""
    tf_keras.utils.set_random_seed(seed)
    tf_keras.backend.reset_uids()  # unnamed layers are `dense`, `dense_1`... every time
    params = config.model_params or {}
    assert config.name
    with layers_in(precision), tf.variable_creator_scope(_read_first_replica):
        if config.name in _BUILDERS:
            network = _BUILDERS[config.name](
                shape, classes, MODEL_PARAMS[config.name].parse(params)
            )
        else:
            network = custom_model(config.name, shape, classes, params)
    for layer in filter(_is_wider_than_its_input, private.all_layers(network)):
        private.compute_in_float32(layer)
    if config.sync_batch_norm:
        for layer in batch_norms(network):
            layer.synchronized, layer.fused = True, False
    return network


def inference_logits(network: tf_keras.Model, images: tf.Tensor, config: Model) -> tf.Tensor:
    """Of normalised images: what evaluation scores, and what the export serves."""
    logits = tf.cast(network(images, training=False), tf.float32)
    if not config.average_flips:
        return logits
    return (logits + tf.cast(network(tf.reverse(images, [2]), training=False), tf.float32)) / 2


def batch_norms(network: tf_keras.Model) -> list[tf_keras.layers.BatchNormalization]:
    layers = private.all_layers(network)
    return [layer for layer in layers if isinstance(layer, tf_keras.layers.BatchNormalization)]


def statistics_of(network: tf_keras.Model) -> list[tf.Variable]:
    """What a forward pass updates on each replica, such as batch norm's means."""
    return [w for w in network.weights if w.synchronization == tf.VariableSynchronization.ON_READ]


def named_weights(network: tf_keras.Model) -> dict[str, tf.Variable]:
    """By the names that checkpoints use, such as `conv1/kernel`, in the order of the layers."""
    named: dict[str, tf.Variable] = {}
    for weight in network.weights:
        name = base = weight.name.rpartition(":")[0]
        while name in named:
            name = f"{base}#{len(named)}"
        named[name] = weight
    return named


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
