"""Layer norm, GELU and attention with their gradients written out, for float32 on a CPU.

TensorFlow fuses none of them in training, and its own gradients take about twice as many passes
over the activations.
"""

import functools
import math
from collections.abc import Callable

import tensorflow as tf
from tf_keras import Model, activations, layers

from classifier.models.layers import Attention
from classifier.runtime import private

_ROOT = -math.sqrt(2)  # GELU(x) is x erfc(x / _ROOT) / 2


def use_fewer_passes(model: Model) -> None:
    for layer in model.layers:
        kind = type(layer)
        if kind is layers.LayerNormalization and layer.center and layer.scale:
            if list(layer.axis) == [len(private.built_for(layer)) - 1]:
                layer.call = functools.partial(_layer_norm, layer)
        elif kind is layers.Dense and layer.use_bias and len(private.built_for(layer)) > 2:
            layer.call = functools.partial(_dense, layer)
        elif kind is Attention:
            layer.mix = _attention


def _dense(layer: layers.Dense, x: tf.Tensor) -> tf.Tensor:
    """As a matrix of rows, to which oneDNN adds the bias as it goes."""
    rows, (kernel, bias) = tf.reshape(x, [-1, x.shape[-1]]), layer.weights
    if layer.activation is activations.gelu:
        y = _scaled_gelu(tf.nn.bias_add(rows @ (kernel / _ROOT), bias / _ROOT))
    else:
        y = layer.activation(tf.nn.bias_add(tf.matmul(rows, kernel), bias))
    return tf.reshape(y, [-1, *x.shape[1:-1], layer.units])


@private.custom_gradient
def _scaled_gelu(t: tf.Tensor) -> tuple[tf.Tensor, Callable]:
    """GELU(t x _ROOT)."""
    factor = tf.math.erfc(t) * (_ROOT / 2)

    def gradient(upstream: tf.Tensor) -> tf.Tensor:
        with tf.control_dependencies([upstream]):  # or the slopes are made early, and kept
            bell = tf.exp(-tf.square(t))
        return (bell * t * (-_ROOT / math.sqrt(math.pi)) + factor) * upstream

    return t * factor, gradient


def _layer_norm(layer: layers.LayerNormalization, x: tf.Tensor) -> tf.Tensor:
    width = x.shape[-1]

    @private.custom_gradient
    def norm(rows: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        centred = rows - tf.reduce_mean(rows, 1, keepdims=True)
        inverse = tf.math.rsqrt(tf.reduce_mean(tf.square(centred), 1, True) + layer.epsilon)
        unit = centred * inverse

        def gradients(upstream: tf.Tensor) -> tuple[tf.Tensor, ...]:
            product, weights = upstream * unit, gamma[:, None] / width
            along, mean = product @ weights, upstream @ weights
            sums = (tf.raw_ops.BiasAddGrad(out_backprop=each) for each in (product, upstream))
            return (upstream * gamma - mean - unit * along) * inverse, *sums

        return tf.nn.bias_add(unit * gamma, beta), gradients

    weights = map(tf.convert_to_tensor, (layer.gamma, layer.beta))
    return tf.reshape(norm(tf.reshape(x, [-1, width]), *weights), [-1, *x.shape[1:]])


@private.custom_gradient
def _attention(query: tf.Tensor, key: tf.Tensor, value: tf.Tensor) -> tuple[tf.Tensor, Callable]:
    """Softmax's gradient needs a sum over keys, which the output has already (Dao et al. 2022)."""
    weights = tf.nn.softmax(tf.matmul(query, key, transpose_b=True))
    mixed = weights @ value

    def gradients(upstream: tf.Tensor) -> tuple[tf.Tensor, ...]:
        sums = tf.reduce_sum(upstream * mixed, -1, keepdims=True)
        scores = (tf.matmul(upstream, value, transpose_b=True) - sums) * weights
        of_key = tf.matmul(scores, query, transpose_a=True)
        return scores @ key, of_key, tf.matmul(weights, upstream, transpose_a=True)

    return mixed, gradients
