"""Builds the heads of `model.head` on top of a family's graph. `inference/heads/` fits them."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
import tf_keras
from tf_keras import layers

from classifier.config.model import HeadName
from classifier.config.tasks import Link
from classifier.errors import UserError
from classifier.models.family import Graph
from classifier.models.layers import truncated_normal
from classifier.models.records import (
    ATTENTIVE_DROPOUT,
    ATTENTIVE_QUERIES,
    SMALLEST_PROBABILITY,
    STATISTICS,
    TOKENS,
)

VARIANCE_EPSILON = 1e-6
_SUMMARISED_BLOCKS = 4


class SharedNorm(layers.Layer):
    """Applies the backbone's final layer norm to the tokens of an earlier block."""

    def __init__(self, norm: layers.LayerNormalization, **options: Any) -> None:
        super().__init__(**options)
        self.get_norm = lambda: norm  # Keras would count an attribute's weights as this layer's.

    def call(self, tokens: tf.Tensor) -> tf.Tensor:
        return self.get_norm()(tokens)


class PatchTokens(layers.Layer):
    """Returns a transformer's tokens without the class token, or a feature map's positions."""

    def call(self, x: tf.Tensor) -> tf.Tensor:
        if x.shape.rank == 3:
            return x[:, 1:]
        _, rows, columns, width = x.shape
        return tf.reshape(x, [-1, rows * columns, width])


class TokenStatistics(layers.Layer):
    """Returns the class token, if any, and the patch tokens' mean, maximum and deviation."""

    def call(self, x: tf.Tensor) -> tf.Tensor:
        is_sequence = x.shape.rank == 3
        patches, axes = (x[:, 1:], [1]) if is_sequence else (x, [1, 2])
        centred = patches - tf.reduce_mean(patches, axes, keepdims=True)
        deviation = tf.sqrt(tf.reduce_mean(centred * centred, axes) + VARIANCE_EPSILON)
        statistics = [tf.reduce_mean(patches, axes), tf.reduce_max(patches, axes), deviation]
        return tf.concat([x[:, 0], *statistics] if is_sequence else statistics, axis=1)


class Standardise(layers.Layer):
    """Shifts and scales each channel by constants, which `model.finetune.fit_head` measures."""

    def build(self, shape: tf.TensorShape) -> None:
        self.mean = self.add_weight("mean", shape[-1:], initializer="zeros", trainable=False)
        self.factor = self.add_weight("scale", shape[-1:], initializer="ones", trainable=False)

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return (x - self.mean) * self.factor


class AttentivePooling(layers.Layer):
    """Returns one attention-weighted mean of the tokens for each learned query, concatenated."""

    def build(self, shape: tf.TensorShape) -> None:
        self.queries = self.add_weight(
            "queries", (shape[-1], ATTENTIVE_QUERIES), initializer=truncated_normal()
        )

    def call(self, tokens: tf.Tensor) -> tf.Tensor:
        _, count, width = tokens.shape
        scores = tf.reshape(tokens, [-1, width]) @ self.queries
        scores = tf.transpose(tf.reshape(scores, [-1, count, ATTENTIVE_QUERIES]), [0, 2, 1])
        return tf.reshape(tf.nn.softmax(scores) @ tokens, [-1, ATTENTIVE_QUERIES * width])


class MeanOfHeads(layers.Layer):
    """Returns the logits of the heads' mean probability, or the mean of their numbers.

    The first input is the pooled features, which no head may need. Taking them keeps their layers
    in the model, for `embed` and for the guard against unfamiliar images.
    """

    def __init__(self, link: Link, **options: Any) -> None:
        super().__init__(**options)
        self.link = link

    def call(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        _, *logits = inputs
        if len(logits) == 1:
            return logits[0]

        def mean(values: list[tf.Tensor]) -> tf.Tensor:
            # The rounding of a chain of additions would depend on the threads' timing.
            return tf.reduce_mean(tf.stack(values), 0)

        def log_mean(probabilities: list[tf.Tensor]) -> tf.Tensor:
            return tf.math.log(mean(probabilities) + SMALLEST_PROBABILITY)

        if self.link == "softmax":
            return log_mean([tf.nn.softmax(x) for x in logits])
        if self.link == "sigmoid":
            present, absent = ([tf.sigmoid(sign * x) for x in logits] for sign in (1.0, -1.0))
            return log_mean(present) - log_mean(absent)
        return mean(logits)


def with_heads(graph: Graph, names: Sequence[HeadName], link: Link) -> Graph:
    """Returns the graph with the mean of the named heads in place of its own linear head."""
    features = graph.blocks[-1]
    outputs = graph.logits.shape[1]
    block_outputs = _block_outputs(graph)
    last_tokens = graph.token_maps[-1] if graph.token_maps else block_outputs[-1]
    head_inputs = {}
    head_layers: list[layers.Layer] = []
    token_maps = list(graph.token_maps)

    def apply(x: Any, *new_layers: layers.Layer) -> Any:
        head_layers.extend(new_layers)
        for layer in new_layers:
            x = layer(x)
        return x

    def named(name: str) -> dict[str, str]:
        return {"name": name, "dtype": "float32"}  # Standardising would magnify 16-bit rounding.

    logits = [graph.logits] if "linear" in names else []
    if "multi_block" in names:
        maps = _evenly_spaced(block_outputs)[:-1]
        if graph.token_norm:
            maps = [SharedNorm(graph.token_norm, name=f"norm.{i}")(x) for i, x in enumerate(maps)]
            token_maps += maps
        statistics = [
            TokenStatistics(**named(f"multi_block.statistics{index}"))(x)
            for index, x in enumerate([*maps, last_tokens])
        ]
        if len(statistics) > 1:
            statistics = [layers.Concatenate(**named("multi_block.statistics"))(statistics)]
        head_inputs[STATISTICS] = statistics[0]
        standardise = Standardise(**named("multi_block.standardise"))
        dense = layers.Dense(outputs, kernel_initializer="zeros", **named("multi_block.logits"))
        logits.append(apply(head_inputs[STATISTICS], standardise, dense))
    if "attentive" in names:
        head_inputs[TOKENS] = PatchTokens(**named("attentive.tokens"))(last_tokens)
        attentive = apply(
            head_inputs[TOKENS],
            Standardise(**named("attentive.standardise")),
            AttentivePooling(**named("attentive.pool")),
            layers.Dropout(ATTENTIVE_DROPOUT, **named("attentive.dropout")),
            layers.Dense(outputs, **named("attentive.logits")),
        )
        logits.append(attentive)
    return graph._replace(
        logits=MeanOfHeads(link, **named("heads"))([features, *logits]),
        token_maps=token_maps,
        head_inputs=head_inputs,
        head_layers=head_layers,
    )


def _block_outputs(graph: Graph) -> list[Any]:
    """Returns each block's token sequence or feature map, without the stem's."""
    if graph.token_sequences:
        return list(graph.token_sequences)
    backbone = tf_keras.Model(graph.images, graph.blocks[-1])
    maps = [layer.output for layer in backbone.layers[1:] if len(layer.output.shape) == 4]
    maps = [x for x in maps if x.shape[1:3] != (1, 1)]
    if not maps:
        raise UserError(
            "model.head: this model has no feature map of several positions, so it can only have "
            "a linear head. Remove the key, or raise train_dataset.image_size."
        )
    earlier = [x for x in graph.blocks[1:-1] if len(x.shape) == 4 and x is not maps[-1]]
    return [*earlier, maps[-1]]


def _evenly_spaced(blocks: list[Any]) -> list[Any]:
    """Returns the block that ends each quarter of the network, without repeats."""
    quarters = range(1, _SUMMARISED_BLOCKS + 1)
    numbers = {-(-len(blocks) * quarter // _SUMMARISED_BLOCKS) for quarter in quarters}
    return [blocks[number - 1] for number in sorted(numbers)]
