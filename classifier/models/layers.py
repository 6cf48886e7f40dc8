"""Defines the layers that transformers need and Keras lacks."""

from typing import Any

import tensorflow as tf
import tf_keras
from tf_keras import layers


def truncated_normal() -> tf_keras.initializers.Initializer:
    """Returns the usual initializer of transformers: a truncated normal with stddev 0.02."""
    return tf_keras.initializers.TruncatedNormal(stddev=0.02)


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
    """Computes multi-head self-attention from the concatenated query, key and value."""

    def __init__(self, heads: int, **options: Any) -> None:
        super().__init__(**options)
        self.heads = heads

    def call(self, qkv: tf.Tensor) -> tf.Tensor:
        tokens, width = qkv.shape[1], qkv.shape[2] // 3
        head_width = width // self.heads
        by_head = tf.transpose(
            tf.reshape(qkv, [-1, tokens, 3 * self.heads, head_width]), [0, 2, 1, 3]
        )
        query, key, value = tf.split(by_head, 3, axis=1)
        mixed = tf.transpose(self.mix(query * head_width**-0.5, key, value), [0, 2, 1, 3])
        return tf.reshape(mixed, [-1, tokens, width])

    def mix(self, query: tf.Tensor, key: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
        """Returns the attention-weighted values.

        `kernels/transformers.py` may replace this method.
        """
        return tf.matmul(tf.nn.softmax(tf.matmul(query, key, transpose_b=True)), value)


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
