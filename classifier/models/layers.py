"""The layers that transformers need and Keras lacks."""

from typing import Any

import tensorflow as tf
import tf_keras
from tf_keras import layers


def small_values() -> tf_keras.initializers.Initializer:
    return tf_keras.initializers.TruncatedNormal(stddev=0.02)


class Tokens(layers.Layer):
    """Puts the class token, which includes its position, before the patches with theirs."""

    def build(self, shape: tf.TensorShape) -> None:
        self.position = self.add_weight("position", shape[1:], initializer=small_values())
        self.class_token = self.add_weight("class_token", shape[3:], initializer=small_values())

    def call(self, patches: tf.Tensor) -> tf.Tensor:
        _, rows, columns, width = patches.shape
        tokens = tf.reshape(patches + self.position, [-1, rows * columns, width])
        return tf.concat([tf.zeros_like(tokens[:, :1]) + self.class_token, tokens], axis=1)


class TokenPooling(layers.Layer):
    """Takes the class token, and perhaps the patches' mean after it."""

    def __init__(self, with_mean: bool, **options: Any) -> None:
        super().__init__(**options)
        self.with_mean = with_mean

    def call(self, tokens: tf.Tensor) -> tf.Tensor:
        if not self.with_mean:
            return tokens[:, 0]
        return tf.concat([tokens[:, 0], tf.reduce_mean(tokens[:, 1:], axis=1)], axis=1)


class Attention(layers.Layer):
    """Computes multi-head self-attention from the joined query, key and value."""

    def __init__(self, heads: int, **options: Any) -> None:
        super().__init__(**options)
        self.heads = heads

    def call(self, qkv: tf.Tensor) -> tf.Tensor:
        tokens, width = qkv.shape[1], qkv.shape[2] // 3
        size = width // self.heads
        by_head = tf.transpose(tf.reshape(qkv, [-1, tokens, 3 * self.heads, size]), [0, 2, 1, 3])
        query, key, value = tf.split(by_head, 3, axis=1)
        mixed = tf.transpose(self.mix(query * size**-0.5, key, value), [0, 2, 1, 3])
        return tf.reshape(mixed, [-1, tokens, width])

    def mix(self, query: tf.Tensor, key: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
        return tf.matmul(tf.nn.softmax(tf.matmul(query, key, transpose_b=True)), value)


class LayerScale(layers.Layer):
    """Multiplies each channel by a learnt factor."""

    def __init__(self, first: float = 1.0, **options: Any) -> None:
        super().__init__(**options)
        self.first = first

    def build(self, shape: tf.TensorShape) -> None:
        first = tf_keras.initializers.Constant(self.first)
        self.gamma = self.add_weight("gamma", shape[-1:], initializer=first)

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return x * self.gamma
