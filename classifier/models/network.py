"""Defines `Network`: a Keras model together with a description of its structure."""

import dataclasses
import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
import tf_keras

from classifier.models.family import Graph
from classifier.models.records import POOLED
from classifier.runtime import private


class ExpectedPixels(NamedTuple):
    """Holds the values that a model expects for black and for white."""

    low: float
    high: float
    reason: str  # the rest of a sentence that starts with the model's name


class StandIn(tf_keras.layers.Layer):
    """Holds the weights of a layer that is not from `tf_keras`, and says what kind it is.

    For batch norm it also has `momentum` and `synchronized`, and the layer obeys its `trainable`.
    """

    def __init__(self, *, name: str, trainable: bool, is_batch_norm: bool, is_dense: bool) -> None:
        super().__init__(name=name, trainable=trainable)
        self.is_batch_norm, self.is_dense = is_batch_norm, is_dense
        self.built = True


@dataclasses.dataclass(frozen=True, eq=False)
class Network:
    """Holds a model that maps normalised images to logits, and describes the model's parts.

    The fields refer to weights by the names that checkpoints use.
    """

    model: tf_keras.Model
    blocks: Sequence[Sequence[str]]  # each block's weights, input first; the last has the head
    head: Sequence[str]
    no_decay: Collection[str]  # biases, norms and position embeddings; all others are kernels
    position_grids: Collection[str]  # embeddings [rows, columns, width], resized with the image
    features: Any  # the Keras tensor that feeds the head; None if the model can't be split there
    antialiases_grids: bool = False  # as in `Graph`
    token_maps: Sequence[Any] = ()  # as in `Graph`
    is_built_in: bool = False
    head_inputs: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # as in `Graph`
    expected_pixels: ExpectedPixels | None = None  # set if the model works only on that range

    @classmethod
    def of(cls, name: str, graph: Graph) -> "Network":
        """Builds the network that a built-in family's graph describes."""
        model = tf_keras.Model(graph.images, graph.logits, name=name)
        weights = named_weights(model)
        name_by_id = {id(weight): key for key, weight in weights.items()}
        blocks: list[list[str]] = [[]]
        other_layers = [layer for layer in model.layers if layer not in graph.head_layers]
        for layer in (*other_layers, *graph.head_layers):
            blocks[-1] += [name_by_id[id(weight)] for weight in layer.weights]
            if blocks[-1] and any(layer.output is block_output for block_output in graph.blocks):
                blocks.append([])
        position_grids = {name_by_id[id(grid)] for grid in graph.position_grids}
        vectors = {key for key, weight in weights.items() if weight.shape.rank < 2}
        return cls(
            model,
            blocks,
            head=blocks[-1],
            no_decay=vectors | position_grids,
            position_grids=position_grids,
            features=graph.blocks[-1],
            antialiases_grids=graph.antialiases_grids,
            token_maps=graph.token_maps,
            is_built_in=True,
            head_inputs=graph.head_inputs,
        )

    @functools.cached_property
    def weights(self) -> dict[str, tf.Variable]:
        return named_weights(self.model)

    @property
    def kernels(self) -> list[str]:
        return [name for name in self.weights if name not in self.no_decay]

    @property
    def depths(self) -> dict[str, int]:
        """Maps each weight's name to its distance from the head, in blocks."""
        return {name: depth for depth, block in enumerate(self.blocks[::-1]) for name in block}

    @property
    def has_linear_head(self) -> bool:
        """Tells whether the head is just a kernel and a bias, applied to a feature vector."""
        if self.features is None or self.features.shape.rank != 2 or self.head_inputs:
            return False
        outputs = self.model.output.shape[1]
        shapes = [self.weights[name].shape for name in self.head]
        return shapes == [(self.features.shape[1], outputs), (outputs,)]

    @property
    def batch_norms(self) -> list[tf_keras.layers.BatchNormalization]:
        return [
            layer
            for layer in private.all_layers(self.model)
            if isinstance(layer, tf_keras.layers.BatchNormalization)
            or (isinstance(layer, StandIn) and layer.is_batch_norm)
        ]

    @property
    def statistics(self) -> list[tf.Variable]:
        """Lists the variables that a forward pass updates on each replica, such as moving means."""
        on_read = tf.VariableSynchronization.ON_READ
        return [weight for weight in self.model.weights if weight.synchronization == on_read]

    @functools.cached_property
    def backbone(self) -> tf_keras.Model:
        """Returns the layers from the images to a dict of the features and any `head_inputs`."""
        with tf.init_scope():
            return tf_keras.Model(self.model.input, {POOLED: self.features, **self.head_inputs})

    @functools.cached_property
    def _head(self) -> tf_keras.Model:
        with tf.init_scope():
            return tf_keras.Model([self.features, *self.head_inputs.values()], self.model.output)

    def logits_of_features(self, rows: tf.Tensor, training: bool = False) -> tf.Tensor:
        """Returns the head's float32 logits for rows from `encoder.JoinedFeatures`."""
        inputs = [rows]
        if self.head_inputs:
            shapes = [x.shape[1:].as_list() for x in (self.features, *self.head_inputs.values())]
            parts = tf.split(rows, [math.prod(shape) for shape in shapes], axis=1)
            inputs = [tf.reshape(x, [-1, *shape]) for x, shape in zip(parts, shapes, strict=True)]
        return tf.cast(self._head(inputs, training=training), tf.float32)

    @property
    def feature_map(self) -> Any:
        """Returns the backbone's last Keras tensor that has rows and columns, or None."""
        if self.features is None:
            return None
        outputs = (layer.get_output_at(-1) for layer in self.backbone.layers)
        maps = [x for x in outputs if len(getattr(x, "shape", ())) == 4 and x.shape[1:3] != (1, 1)]
        return maps[-1] if maps else None

    def infer_with_features(self, images: tf.Tensor, average_flips: bool) -> Sequence[tf.Tensor]:
        """Returns the logits of `infer` and the unflipped images' pooled features, in one pass."""
        outputs = self.backbone(images, training=False)
        inputs = [outputs[name] for name in (POOLED, *self.head_inputs)]
        logits = tf.cast(self._head(inputs, training=False), tf.float32)
        if average_flips:
            logits = (logits + self.infer(tf.reverse(images, [2]))) / 2
        return logits, pooled(outputs[POOLED])

    def infer(self, images: tf.Tensor, average_flips: bool = False) -> tf.Tensor:
        """Returns the float32 logits that evaluation scores and that the export serves."""
        logits = tf.cast(self.model(images, training=False), tf.float32)
        return (logits + self.infer(tf.reverse(images, [2]))) / 2 if average_flips else logits


def pooled(features: Any) -> Any:
    """Averages the features to one vector for each image.

    Only a user's own model can have features of higher rank.
    """
    inner_axes = list(range(1, len(features.shape) - 1))
    return tf.reduce_mean(features, inner_axes) if inner_axes else features


def named_weights(model: tf_keras.Model) -> dict[str, tf.Variable]:
    """Returns the weights in layer order, by their checkpoint names, such as `conv1/kernel`."""
    named: dict[str, tf.Variable] = {}
    for weight in model.weights:
        name = base = weight.name.rpartition(":")[0]
        while name in named:
            name = f"{base}#{len(named)}"
        named[name] = weight
    return named
