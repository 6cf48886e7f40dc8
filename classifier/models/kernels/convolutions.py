"""Faster gradients for wide convolutions on the CPUs where they have been measured to be so.

oneDNN's bfloat16 kernel gradient can take four times as long as its matrix product on
small feature maps; with AMX, it is slower for 1x1 kernels on maps of any size. So the patches are
gathered, and multiplied with the output's gradient. In float32 with AVX2, where arithmetic is the
limit, Winograd's method does less of it.
"""

import functools
import math
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf
import tf_keras

from classifier.models.kernels import winograd
from classifier.runtime import private

_MOST_POSITIONS = 16 * 16  # in the output. Beyond these, gathering costs more than it saves
_LEAST_FILTERS = 128


def use_matrix_products(model: tf_keras.Model, every_pointwise: bool = False) -> None:
    for layer in _plain_convolutions(model):
        positions = math.prod(layer.compute_output_shape(private.built_for(layer))[1:3])
        is_small_and_wide = positions <= _MOST_POSITIONS and layer.filters >= _LEAST_FILTERS
        if is_small_and_wide or (every_pointwise and layer.kernel_size == (1, 1)):
            layer.convolution_op = functools.partial(
                _convolve, strides=layer.strides, padding=layer.padding.upper()
            )


def use_winograd(model: tf_keras.Model) -> None:
    for layer in _plain_convolutions(model):
        kind = (layer.kernel_size, layer.strides, layer.padding, layer.compute_dtype)
        if kind == ((3, 3), (1, 1), "same", "float32"):
            layer.convolution_op = winograd.convolve


def _plain_convolutions(model: tf_keras.Model) -> Iterator[tf_keras.layers.Conv2D]:
    for layer in private.all_layers(model):
        if type(layer) is tf_keras.layers.Conv2D:
            shape = private.built_for(layer)
            kind = (layer.groups, layer.dilation_rate, layer.data_format)
            is_known = shape and len(shape) == 4 and None not in shape[1:]
            if is_known and kind == (1, (1, 1), "channels_last"):
                yield layer


def _convolve(
    images: tf.Tensor, kernel: tf.Tensor, strides: tuple[int, int], padding: str
) -> tf.Tensor:
    @private.custom_gradient
    def convolve(images: tf.Tensor, kernel: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        def gradients(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            of_images = tf.raw_ops.Conv2DBackpropInput(
                input_sizes=tf.shape(images),
                filter=kernel,
                out_backprop=upstream,
                strides=[1, *strides, 1],
                padding=padding,
            )
            with tf.control_dependencies([upstream]):  # or the patches are made early, and kept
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
