"""Defines the layers that transformers need and Keras lacks."""

import math
from typing import Any

import tensorflow as tf
import tf_keras
from tf_keras import layers

from classifier.errors import UserError


def truncated_normal() -> tf_keras.initializers.Initializer:
    """Returns the usual initializer of transformers: a truncated normal with stddev 0.02."""
    return tf_keras.initializers.TruncatedNormal(stddev=0.02)


def dense(x: Any, units: int, name: str, activation: Any = None) -> Any:
    """Applies a new dense layer, which is initialised as a transformer's layers are."""
    return layers.Dense(units, activation, kernel_initializer=truncated_normal(), name=name)(x)


def embed_patches(images: Any, width: int, patch: int) -> Any:
    """Cuts the images into patches with a side of `patch`, and embeds each in `width` values."""
    if min(images.shape[1:3]) < patch:
        raise UserError(
            f"train_dataset.image_size: is less than a patch of {patch} pixels. Raise it."
        )
    return layers.Conv2D(width, patch, patch, name="patches")(images)


def gelu_tanh(x: tf.Tensor) -> tf.Tensor:
    """Applies the tanh approximation of GELU."""
    return tf.nn.gelu(x, approximate=True)


class Positions(layers.Layer):
    """Adds position embeddings to a map of patches."""

    def build(self, shape: tf.TensorShape) -> None:
        self.position = self.add_weight("position", shape[1:], initializer=truncated_normal())

    def call(self, patches: tf.Tensor) -> tf.Tensor:
        return patches + self.position


class Tokens(layers.Layer):
    """Adds position embeddings to the patches, flattens them, and prepends the class token.

    The class token has no separate position embedding: its weight already includes that.
    """

    def build(self, shape: tf.TensorShape) -> None:
        self.position = self.add_weight("position", shape[1:], initializer=truncated_normal())
        self.class_token = self.add_weight("class_token", shape[3:], initializer=truncated_normal())

    def call(self, patches: tf.Tensor) -> tf.Tensor:
        _, rows, columns, width = patches.shape
        tokens = tf.reshape(patches + self.position, [-1, rows * columns, width])
        return tf.concat([tf.zeros_like(tokens[:, :1]) + self.class_token, tokens], axis=1)


class TokenPooling(layers.Layer):
    """Returns the class token, concatenated with the mean patch token if `with_mean` is set."""

    def __init__(self, with_mean: bool, **options: Any) -> None:
        super().__init__(**options)
        self.with_mean = with_mean

    def call(self, tokens: tf.Tensor) -> tf.Tensor:
        if not self.with_mean:
            return tokens[:, 0]
        return tf.concat([tokens[:, 0], tf.reduce_mean(tokens[:, 1:], axis=1)], axis=1)


class Attention(layers.Layer):
    """Computes multi-head self-attention from the concatenated query, key and value.

    The tokens may be a sequence, or a map of rows and columns.
    """

    def __init__(self, heads: int, **options: Any) -> None:
        super().__init__(**options)
        self.heads = heads

    def call(self, qkv: tf.Tensor) -> tf.Tensor:
        tokens, width = math.prod(qkv.shape[1:-1]), qkv.shape[-1] // 3
        head_width = width // self.heads
        by_head = tf.transpose(
            tf.reshape(qkv, [-1, tokens, 3 * self.heads, head_width]), [0, 2, 1, 3]
        )
        query, key, value = tf.split(by_head, 3, axis=1)
        mixed = tf.transpose(self.mix(query * head_width**-0.5, key, value), [0, 2, 1, 3])
        return tf.reshape(mixed, [-1, *qkv.shape[1:-1], width])

    def mix(self, query: tf.Tensor, key: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
        """Returns the attention-weighted values.

        `kernels/transformers.py` may replace this method.
        """
        return tf.matmul(tf.nn.softmax(tf.matmul(query, key, transpose_b=True)), value)


class LearnedQueryPooling(layers.Layer):
    """Pools a map of concatenated keys and values, by multi-head attention from a learnt query."""

    def __init__(self, heads: int, **options: Any) -> None:
        super().__init__(**options)
        self.heads = heads

    def build(self, shape: tf.TensorShape) -> None:
        self.query = self.add_weight("query", [shape[-1] // 2], initializer=truncated_normal())

    def call(self, key_value: tf.Tensor) -> tf.Tensor:
        tokens, width = math.prod(key_value.shape[1:-1]), key_value.shape[-1] // 2
        head_width = width // self.heads
        by_head = tf.transpose(
            tf.reshape(key_value, [-1, tokens, 2 * self.heads, head_width]), [0, 2, 1, 3]
        )
        key, value = tf.split(by_head, 2, axis=1)
        query = tf.reshape(self.query * head_width**-0.5, [self.heads, 1, head_width])
        weights = tf.nn.softmax(tf.reduce_sum(query * key, 3))
        return tf.reshape(tf.reduce_sum(tf.expand_dims(weights, 3) * value, 2), [-1, width])


class RmsNorm(layers.Layer):
    """Scales each vector so that the root mean square of its values is 1."""

    epsilon = 1e-12

    def call(self, x: tf.Tensor) -> tf.Tensor:
        x = tf.cast(x, tf.float32)  # The squares may overflow in float16.
        scaled = x * tf.math.rsqrt(tf.reduce_mean(x * x, -1, keepdims=True) + self.epsilon)
        return tf.cast(scaled, self.compute_dtype)


class LayerScale(layers.Layer):
    """Multiplies each channel by a learnt factor."""

    def __init__(self, initial_value: float = 1.0, **options: Any) -> None:
        super().__init__(**options)
        self.initial_value = initial_value

    def build(self, shape: tf.TensorShape) -> None:
        initializer = tf_keras.initializers.Constant(self.initial_value)
        self.gamma = self.add_weight("gamma", shape[-1:], initializer=initializer)

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return x * self.gamma


def has_kernel_wider_than_input(convolution: Any, input_shape: Any) -> bool:
    """Tells whether a convolution has kernel taps that only ever see padding.

    In 16-bit precision, oneDNN leaves garbage in the gradient of such taps.
    """
    axes = zip(input_shape[1:3], convolution.kernel_size, convolution.dilation_rate, strict=True)
    return any(side and side <= size // 2 * dilation for side, size, dilation in axes)
