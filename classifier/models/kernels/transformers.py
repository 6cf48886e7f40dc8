"""Implements layer norm, GELU and attention with explicit gradients, for float32 on a CPU.

TensorFlow fuses none of these layers in training, and its automatic gradients make about twice as
many passes over the activations.
"""

import functools
import math
from collections.abc import Callable

import tensorflow as tf
from tf_keras import Model, activations, layers

from classifier.models.layers import Attention
from classifier.runtime import private

_MINUS_SQRT_2 = -math.sqrt(2)  # GELU(x) is x * erfc(x / _MINUS_SQRT_2) / 2.


def use_fewer_passes(model: Model) -> None:
    """Patches the model's layer norm, dense and attention layers to use this module's versions."""
    for layer in model.layers:
        layer_type = type(layer)
        if layer_type is layers.LayerNormalization and layer.center and layer.scale:
            if list(layer.axis) == [len(private.input_shape_of(layer)) - 1]:
                layer.call = functools.partial(_layer_norm, layer)
        elif (
            layer_type is layers.Dense and layer.use_bias and len(private.input_shape_of(layer)) > 2
        ):
            layer.call = functools.partial(_dense, layer)
        elif layer_type is Attention:
            layer.mix = _attention


def _dense(layer: layers.Dense, x: tf.Tensor) -> tf.Tensor:
    """Applies a dense layer as one 2-D matrix product, into which oneDNN fuses the bias."""
    rows = tf.reshape(x, [-1, x.shape[-1]])
    kernel, bias = layer.weights
    if layer.activation is activations.gelu:
        y = _scaled_gelu(tf.nn.bias_add(rows @ (kernel / _MINUS_SQRT_2), bias / _MINUS_SQRT_2))
    else:
        y = layer.activation(tf.nn.bias_add(tf.matmul(rows, kernel), bias))
    return tf.reshape(y, [-1, *x.shape[1:-1], layer.units])


@private.custom_gradient
def _scaled_gelu(t: tf.Tensor) -> tuple[tf.Tensor, Callable]:
    """Returns GELU(t * _MINUS_SQRT_2), and its gradient function."""
    factor = tf.math.erfc(t) * (_MINUS_SQRT_2 / 2)

    def gradient(upstream: tf.Tensor) -> tf.Tensor:
        # Without this dependency, the derivative is computed early and stays in memory.
        with tf.control_dependencies([upstream]):
            gaussian = tf.exp(-tf.square(t))
        return (gaussian * t * (-_MINUS_SQRT_2 / math.sqrt(math.pi)) + factor) * upstream

    return t * factor, gradient


def _layer_norm(layer: layers.LayerNormalization, x: tf.Tensor) -> tf.Tensor:
    width = x.shape[-1]

    @private.custom_gradient
    def norm(rows: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        centred = rows - tf.reduce_mean(rows, 1, keepdims=True)
        inverse_std = tf.math.rsqrt(tf.reduce_mean(tf.square(centred), 1, True) + layer.epsilon)
        normalised = centred * inverse_std

        def gradients(upstream: tf.Tensor) -> tuple[tf.Tensor, ...]:
            product = upstream * normalised
            weights = gamma[:, None] / width
            projection = product @ weights
            mean = upstream @ weights
            # These column sums are the gradients of gamma and beta.
            sums = (tf.raw_ops.BiasAddGrad(out_backprop=term) for term in (product, upstream))
            return (upstream * gamma - mean - normalised * projection) * inverse_std, *sums

        return tf.nn.bias_add(normalised * gamma, beta), gradients

    weights = map(tf.convert_to_tensor, (layer.gamma, layer.beta))
    return tf.reshape(norm(tf.reshape(x, [-1, width]), *weights), [-1, *x.shape[1:]])


@private.custom_gradient
def _attention(query: tf.Tensor, key: tf.Tensor, value: tf.Tensor) -> tuple[tf.Tensor, Callable]:
    """Returns the attention-weighted values, and their gradient function.

    The softmax's gradient needs a sum over the keys, which is cheaper to compute from the output
    (Dao et al. 2022).
    """
    weights = tf.nn.softmax(tf.matmul(query, key, transpose_b=True))
    mixed = weights @ value

    def gradients(upstream: tf.Tensor) -> tuple[tf.Tensor, ...]:
        sums = tf.reduce_sum(upstream * mixed, -1, keepdims=True)
        scores_gradient = (tf.matmul(upstream, value, transpose_b=True) - sums) * weights
        key_gradient = tf.matmul(scores_gradient, query, transpose_a=True)
        return scores_gradient @ key, key_gradient, tf.matmul(weights, upstream, transpose_a=True)

    return mixed, gradients
