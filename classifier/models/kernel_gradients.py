"""A faster gradient for the kernels of wide convolutions on small feature maps, on a CPU.

Without AMX, oneDNN's own reaches as little as a quarter of the speed of its matrix product there.
So the patches are gathered, and multiplied with the output's gradient. Nothing else changes.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf
import tf_keras

from classifier.runtime import hardware, private

_MOST_POSITIONS = 16 * 16  # in the output. Beyond these, gathering costs more than it saves
_LEAST_FILTERS = 128


def speed_up(network: tf_keras.Model, device: str, precision: str) -> None:
    if (device, precision) == ("CPU", "bfloat16") and "amx_bf16" not in hardware.cpu_flags():
        use_matrix_products(network)


def use_matrix_products(network: tf_keras.Model) -> None:
    for layer in private.all_layers(network):
        if type(layer) is tf_keras.layers.Conv2D and _gains(layer):
            layer.convolution_op = functools.partial(
                _convolve, strides=layer.strides, padding=layer.padding.upper()
            )


def _gains(layer: tf_keras.layers.Conv2D) -> bool:
    shape = private.built_for(layer)
    is_plain = (layer.groups, layer.dilation_rate, layer.data_format) == (
        1,
        (1, 1),
        "channels_last",
    )
    if not (is_plain and shape and len(shape) == 4 and None not in shape[1:]):
        return False
    positions = math.prod(layer.compute_output_shape(shape)[1:3])
    return positions <= _MOST_POSITIONS and layer.filters >= _LEAST_FILTERS


def _convolve(
    images: tf.Tensor, kernel: tf.Tensor, strides: tuple[int, int], padding: str
) -> tf.Tensor:
    @tf.custom_gradient
    def convolve(images: tf.Tensor, kernel: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        def gradients(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            of_images = tf.raw_ops.Conv2DBackpropInput(
                input_sizes=tf.shape(images),
                filter=kernel,
                out_backprop=upstream,
                strides=[1, *strides, 1],
                padding=padding,
            )
            patches = _patches(images, kernel.shape[:2], strides, output.shape[1:3])
            rows = tf.reshape(upstream, [-1, kernel.shape[3]])
            return of_images, tf.reshape(tf.matmul(patches, rows, transpose_a=True), kernel.shape)

        output = tf.nn.conv2d(images, kernel, strides, padding)
        return output, gradients

    if not images.shape[1:].is_fully_defined():
        return tf.nn.conv2d(images, kernel, strides, padding)
    return convolve(images, tf.convert_to_tensor(kernel))


def _patches(
    images: tf.Tensor, window: tf.TensorShape, strides: tuple[int, int], counts: tf.TensorShape
) -> tf.Tensor:
    """A row for each output position. TensorFlow's `extract_patches` is many times slower."""
    sides, channels = images.shape[1:3], images.shape[3]
    if window == [1, 1] and strides == (1, 1):
        return tf.reshape(images, [-1, channels])
    places, margins = [], []
    for side, size, stride, count in zip(sides, window, strides, counts, strict=True):
        places.append(stride * np.arange(count)[:, None] + np.arange(size))
        missing = max(places[-1].max() + 1 - side, 0)  # none under `valid`
        margins.append([missing // 2, missing - missing // 2])
    padded = tf.pad(images, [[0, 0], *margins, [0, 0]])
    height, width = padded.shape[1:3]
    ids = places[0][:, None, :, None] * width + places[1][None, :, None, :]
    patches = tf.gather(tf.reshape(padded, [-1, height * width, channels]), ids.ravel(), axis=1)
    return tf.reshape(patches, [-1, math.prod(window) * channels])
