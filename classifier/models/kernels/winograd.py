"""Computes both gradients of a wide 3x3 convolution by Winograd's method (Lavin and Gray 2016).

A tile of m x m pixels takes (m + 2)^2 products instead of 9 m^2. The forward pass remains
TensorFlow's, because it must match evaluation and the export: one different rounding there can flip
a ReLU.
"""

import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from classifier.runtime import private

# Maps each tile size to its interpolation points, besides infinity. These points give the
# smallest rounding errors.
_POINTS = {3: (0, 1, -1, 2), 4: (0, 1, -1, 0.5, -2), 5: (0, 1, -1, 0.5, -0.5, 2)}
# Costs in multiply-adds of a large matrix product, fitted to oneDNN with AVX2.
_TRANSFORM_COST_PER_VALUE = 110
_DIRECT_COST = 17  # the direct method's cost for each pixel and pair of channels
_MAX_COST_RATIO = 0.85  # Winograd's method must cost less than this fraction of the direct method.


def convolve(images: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """Convolves with stride 1 and `same` padding, using Winograd gradients if they are cheaper."""
    size = best_tile(images.shape, kernel.shape[3]) if images.shape.is_fully_defined() else None
    if size is None:
        return tf.nn.conv2d(images, kernel, 1, "SAME")

    @private.custom_gradient
    def with_gradients(images: tf.Tensor, kernel: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        def backward(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            # Without this dependency, the tiles are gathered early and stay in memory.
            with tf.control_dependencies([upstream]):
                return gradients(images, kernel, upstream, size)

        return tf.nn.conv2d(images, kernel, 1, "SAME"), backward

    return with_gradients(images, tf.convert_to_tensor(kernel))


def best_tile(shape: tf.TensorShape, filters: int) -> int | None:
    """Returns the cheapest tile size, or None if the transforms cost about as much as they save."""
    batch, height, width, inputs = shape
    channel_pairs = inputs * filters

    def cost(size: int) -> int:
        tiles = batch * math.ceil(height / size) * math.ceil(width / size)
        transformed = tiles * (inputs + filters) + channel_pairs
        return (size + 2) ** 2 * (
            2 * tiles * channel_pairs + _TRANSFORM_COST_PER_VALUE * transformed
        )

    size = min(_POINTS, key=cost)
    return (
        size
        if cost(size) < _MAX_COST_RATIO * _DIRECT_COST * batch * height * width * channel_pairs
        else None
    )


def gradients(
    images: tf.Tensor, kernel: tf.Tensor, upstream: tf.Tensor, size: int
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the gradients of the images and of the kernel, using tiles of `size` pixels a side.

    The images' gradient is `upstream` convolved with the flipped kernel, and the kernel's gradient
    is the transpose of the same linear map. So one transform of `upstream` serves both.
    """
    image_transform, kernel_transform, upstream_transform = _transforms(size)
    points = len(kernel_transform)
    batch, height, width, inputs = images.shape
    filters = kernel.shape[3]
    x = tf.reshape(image_transform @ _tiles(images, size, 0), [points, -1, inputs])
    w = tf.reshape(kernel_transform @ tf.reshape(kernel, [9, -1]), [points, inputs, filters])
    u = tf.reshape(upstream_transform @ _tiles(upstream, size, 1), [points, -1, filters])
    kernel_gradient = kernel_transform.T @ tf.reshape(
        tf.matmul(x, u, transpose_a=True), [points, -1]
    )
    tiles_gradient = image_transform.T @ tf.reshape(tf.matmul(u, w, transpose_b=True), [points, -1])
    rows, columns = math.ceil(height / size), math.ceil(width / size)
    ids = np.arange(size**2 * x.shape[1], dtype=np.int32).reshape(size, size, -1)[..., :-1]
    ids = ids.reshape(size, size, batch, rows, columns).transpose(2, 3, 0, 4, 1)
    ids = ids.reshape(batch, rows * size, columns * size)[:, :height, :width]
    return tf.gather(tf.reshape(tiles_gradient, [-1, inputs]), ids), tf.reshape(
        kernel_gradient, kernel.shape
    )


def _transforms(size: int) -> list[np.ndarray]:
    """Returns the transform matrices of a flattened tile, a flipped kernel, and a padded tile."""

    def vandermonde(terms: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS[size], terms, increasing=True), np.eye(terms)[-1]])

    sides = (vandermonde(size), vandermonde(3)[:, ::-1], np.linalg.inv(vandermonde(size + 2)).T)
    return [np.kron(side, side).astype(np.float32) for side in sides]


def _tiles(maps: tf.Tensor, size: int, margin: int) -> tf.Tensor:
    """Gathers the feature maps into a matrix that has one row for each position in a tile.

    A row holds the channels of every tile, and then those of one spare tile. Without the spare
    tile, the row length is a multiple of a large power of two, and the rows evict each other from
    the CPU cache. With a margin, the spare tile is all zeros, so it adds nothing to a product.
    """
    _, height, width, channels = maps.shape
    paddings = [[margin, -side % size + margin] for side in (height, width)]
    if np.any(paddings):
        maps = tf.pad(maps, [[0, 0], *paddings, [0, 0]])
    pixels = np.arange(math.prod(maps.shape[:3]), dtype=np.int32).reshape(maps.shape[:3])
    offsets = list(np.ndindex(size + 2 * margin, size + 2 * margin))
    ids = [np.append(pixels[:, i : i + height : size, j : j + width : size], 0) for i, j in offsets]
    gathered = tf.gather(tf.reshape(maps, [-1, channels]), np.concatenate(ids).astype(np.int32))
    return tf.reshape(gathered, [len(offsets), -1])
