"""The vision transformer (Dosovitskiy et al. 2021), with DINOv2's layer scale as an option."""

from typing import Any

import tensorflow as tf
import tf_keras
from tf_keras import layers

from classifier.config.model import ViTParams
from classifier.errors import UserError


def vit(shape: tuple[int, int, int], classes: int, params: ViTParams) -> tf_keras.Model:
    width, patch = params.width, params.patch_size
    if min(shape[:2]) < patch:
        raise UserError(f"train_dataset.image_size: is less than a patch of {patch}. Raise it.")

    def dense(x: tf.Tensor, units: int, name: str, activation: str | None = None) -> tf.Tensor:
        return layers.Dense(units, activation, kernel_initializer=_small(), name=name)(x)

    def norm(x: tf.Tensor, name: str) -> tf.Tensor:
        return layers.LayerNormalization(epsilon=params.norm_epsilon, name=name)(x)

    def add(x: tf.Tensor, branch: tf.Tensor, scale_name: str, name: str) -> tf.Tensor:
        branch = _Scale(name=scale_name)(branch) if params.layer_scale else branch
        return layers.Add(name=name)([x, branch])

    images = layers.Input(shape, name="images")
    x = _Tokens(name="tokens")(layers.Conv2D(width, patch, patch, name="patches")(images))
    for block in (f"block{index}" for index in range(params.depth)):
        y = dense(norm(x, f"{block}.norm1"), 3 * width, f"{block}.qkv")
        y = dense(_Attention(params.heads, name=f"{block}.attention")(y), width, f"{block}.proj")
        x = add(x, y, f"{block}.scale1", f"{block}.add")
        y = dense(norm(x, f"{block}.norm2"), params.mlp_width or 4 * width, f"{block}.fc1", "gelu")
        x = add(x, dense(y, width, f"{block}.fc2"), f"{block}.scale2", block)

    def pool(tokens: tf.Tensor) -> tf.Tensor:
        if params.pooling == "token":
            return tokens[:, 0]
        return tf.concat([tokens[:, 0], tf.reduce_mean(tokens[:, 1:], axis=1)], axis=1)

    x = layers.Lambda(pool, name="pool")(norm(x, "norm"))
    x = layers.Dropout(params.dropout, name="dropout")(x)
    return tf_keras.Model(images, dense(x, classes, "logits"), name="vit")


def _small() -> tf_keras.initializers.Initializer:
    return tf_keras.initializers.TruncatedNormal(stddev=0.02)


class _Tokens(layers.Layer):
    """The class token, then the patches with their positions. The token includes its own."""

    def build(self, shape: tf.TensorShape) -> None:
        self.position = self.add_weight("position", shape[1:], initializer=_small())
        self.class_token = self.add_weight("class_token", shape[3:], initializer=_small())

    def call(self, patches: tf.Tensor) -> tf.Tensor:
        _, rows, columns, width = patches.shape
        tokens = tf.reshape(patches + self.position, [-1, rows * columns, width])
        return tf.concat([tf.zeros_like(tokens[:, :1]) + self.class_token, tokens], axis=1)


class _Attention(layers.Layer):
    def __init__(self, heads: int, **options: Any) -> None:
        super().__init__(**options)
        self.heads = heads

    def call(self, qkv: tf.Tensor) -> tf.Tensor:
        tokens, width = qkv.shape[1], qkv.shape[2] // 3
        size = width // self.heads
        by_head = tf.transpose(tf.reshape(qkv, [-1, tokens, 3 * self.heads, size]), [0, 2, 1, 3])
        query, key, value = tf.split(by_head, 3, axis=1)
        weights = tf.nn.softmax(tf.matmul(query * size**-0.5, key, transpose_b=True))
        mixed = tf.transpose(tf.matmul(weights, value), [0, 2, 1, 3])
        return tf.reshape(mixed, [-1, tokens, width])


class _Scale(layers.Layer):
    def build(self, shape: tf.TensorShape) -> None:
        self.gamma = self.add_weight("gamma", shape[-1:], initializer="ones")

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return x * self.gamma
