"""Replaces the gradients of wide convolutions on the CPUs where that was measured to be faster.

On small feature maps, oneDNN's bfloat16 kernel gradient can take four times as long as the
equivalent matrix product. With AMX, it is also slower for 1x1 kernels on maps of any size. So the
input patches are gathered (im2col), and multiplied with the output's gradient. In float32 with
AVX2, arithmetic is the bottleneck, and Winograd's method needs less arithmetic.
"""

import functools
import math
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf
import tf_keras

from classifier.models.kernels import winograd
from classifier.runtime import private

# With more output positions than this, gathering the patches costs more than it saves.
_MAX_OUTPUT_POSITIONS = 16 * 16
_MIN_FILTERS = 128


def use_matrix_products(model: tf_keras.Model, every_pointwise: bool = False) -> None:
    """Makes wide convolutions on small maps compute their kernel gradient as a matrix product.

    With `every_pointwise`, all 1x1 convolutions do so too.
    """
    for layer in _plain_convolutions(model):
        positions = math.prod(layer.compute_output_shape(private.input_shape_of(layer))[1:3])
        is_small_and_wide = positions <= _MAX_OUTPUT_POSITIONS and layer.filters >= _MIN_FILTERS
        if is_small_and_wide or (every_pointwise and layer.kernel_size == (1, 1)):
            layer.convolution_op = functools.partial(
                _convolve, strides=layer.strides, padding=layer.padding.upper()
            )


def use_winograd(model: tf_keras.Model) -> None:
    """Lets float32 3x3 convolutions of stride 1 compute their gradients by Winograd's method."""
    for layer in _plain_convolutions(model):
        settings = (layer.kernel_size, layer.strides, layer.padding, layer.compute_dtype)
        if settings == ((3, 3), (1, 1), "same", "float32"):
            layer.convolution_op = winograd.convolve


def _plain_convolutions(model: tf_keras.Model) -> Iterator[tf_keras.layers.Conv2D]:
    """Yields the ungrouped, undilated, channels-last `Conv2D` layers whose input size is static."""
    for layer in private.all_layers(model):
        if type(layer) is tf_keras.layers.Conv2D:
            shape = private.input_shape_of(layer)
            settings = (layer.groups, layer.dilation_rate, layer.data_format)
            has_static_shape = shape and len(shape) == 4 and None not in shape[1:]
            if has_static_shape and settings == (1, (1, 1), "channels_last"):
                yield layer


def _convolve(
    images: tf.Tensor, kernel: tf.Tensor, strides: tuple[int, int], padding: str
) -> tf.Tensor:
    """Convolves as usual, but computes the kernel's gradient as one matrix product."""

    @private.custom_gradient
    def convolve(images: tf.Tensor, kernel: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        def gradients(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            images_gradient = tf.raw_ops.Conv2DBackpropInput(
                input_sizes=tf.shape(images),
                filter=kernel,
                out_backprop=upstream,
                strides=[1, *strides, 1],
                padding=padding,
            )
            # Without this dependency, the patches are gathered early and stay in memory.
            with tf.control_dependencies([upstream]):
                patches = _gather_patches(images, kernel.shape[:2], strides, output.shape[1:3])
            rows = tf.reshape(upstream, [-1, kernel.shape[3]])
            return images_gradient, tf.reshape(
                tf.matmul(patches, rows, transpose_a=True), kernel.shape
            )

        output = tf.nn.conv2d(images, kernel, strides, padding)
        return output, gradients

    if not images.shape[1:].is_fully_defined():
        return tf.nn.conv2d(images, kernel, strides, padding)
    return convolve(images, tf.convert_to_tensor(kernel))


def _gather_patches(
    images: tf.Tensor,
    window: tf.TensorShape,
    strides: tuple[int, int],
    output_sides: tf.TensorShape,
) -> tf.Tensor:
    """Returns a matrix whose rows are the flattened input patches, one for each output position.

    TensorFlow's `extract_patches` is many times slower.
    """
    sides = images.shape[1:3]
    channels = images.shape[3]
    if window == [1, 1] and strides == (1, 1):
        return tf.reshape(images, [-1, channels])
    indices, paddings = [], []
    for side, size, stride, count in zip(sides, window, strides, output_sides, strict=True):
        indices.append(stride * np.arange(count)[:, None] + np.arange(size))
        total_padding = max(indices[-1].max() + 1 - side, 0)  # 0 for `valid` padding
        paddings.append([total_padding // 2, total_padding - total_padding // 2])
    padded = tf.pad(images, [[0, 0], *paddings, [0, 0]])
    height, width = padded.shape[1:3]
    ids = indices[0][:, None, :, None] * width + indices[1][None, :, None, :]
    patches = tf.gather(tf.reshape(padded, [-1, height * width, channels]), ids.ravel(), axis=1)
    return tf.reshape(patches, [-1, math.prod(window) * channels])
