"""`Network`: a Keras model, with a statement of what it is made of."""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import Any

import tensorflow as tf
import tf_keras

from classifier.models.family import Graph
from classifier.runtime import private


@dataclasses.dataclass(frozen=True, eq=False)
class Network:
    """A network maps normalised images to logits. Its weights are named as in checkpoints."""

    model: tf_keras.Model
    blocks: Sequence[Sequence[str]]  # from the image up; the head is in the last
    head: Sequence[str]
    no_decay: Collection[str]  # biases, norms and positions. The others are the kernels
    position_grids: Collection[str]  # [rows, columns, width]: resized for another image size
    features: Any  # the Keras tensor that the head starts from; None if there is no such graph
    antialiases_grids: bool = False
    token_maps: Sequence[Any] = ()
    is_built_in: bool = False

    @classmethod
    def of(cls, name: str, graph: Graph) -> "Network":
        images, blocks, logits, grids, antialiases, maps = graph
        model = tf_keras.Model(images, logits, name=name)
        weights = named_weights(model)
        names = {id(weight): key for key, weight in weights.items()}
        groups: list[list[str]] = [[]]
        for layer in model.layers:
            groups[-1] += [names[id(weight)] for weight in layer.weights]
            if groups[-1] and any(layer.output is end for end in blocks):
                groups.append([])
        positions = {names[id(grid)] for grid in grids}
        vectors = {key for key, weight in weights.items() if weight.shape.rank < 2}
        no_decay = vectors | positions
        parts = (groups, groups[-1], no_decay, positions, blocks[-1], antialiases, maps)
        return cls(model, *parts, is_built_in=True)

    @functools.cached_property
    def weights(self) -> dict[str, tf.Variable]:
        return named_weights(self.model)

    @property
    def kernels(self) -> list[str]:
        return [name for name in self.weights if name not in self.no_decay]

    @property
    def depths(self) -> dict[str, int]:
        """Each weight's distance from the head, in blocks."""
        return {name: depth for depth, block in enumerate(self.blocks[::-1]) for name in block}

    @property
    def has_linear_head(self) -> bool:
        """Whether the head is a kernel and a bias, on a vector of features."""
        if self.features is None or self.features.shape.rank != 2:
            return False
        outputs, shapes = self.model.output.shape[1], [self.weights[n].shape for n in self.head]
        return shapes == [(self.features.shape[1], outputs), (outputs,)]

    @property
    def batch_norms(self) -> list[tf_keras.layers.BatchNormalization]:
        layers = private.all_layers(self.model)
        return [layer for layer in layers if isinstance(layer, tf_keras.layers.BatchNormalization)]

    @property
    def statistics(self) -> list[tf.Variable]:
        """What a forward pass updates on each replica, such as batch norm's means."""
        on_read = tf.VariableSynchronization.ON_READ
        return [weight for weight in self.model.weights if weight.synchronization == on_read]

    @functools.cached_property
    def halves(self) -> tuple[tf_keras.Model, tf_keras.Model]:
        """Images to features, and features to logits, which share this network's layers."""
        with tf.init_scope():
            backbone = tf_keras.Model(self.model.input, self.features)
            return backbone, tf_keras.Model(self.features, self.model.output)

    @property
    def feature_map(self) -> Any:
        """The last Keras tensor that has rows and columns; None if there is no such graph."""
        layers = [] if self.features is None else self.halves[0].layers
        ends = (layer.get_output_at(-1) for layer in layers)
        maps = [x for x in ends if len(getattr(x, "shape", ())) == 4 and x.shape[1:3] != (1, 1)]
        return maps[-1] if maps else None

    def infer_with_features(self, images: tf.Tensor, average_flips: bool) -> Sequence[tf.Tensor]:
        """`infer`, and the pooled features of the images as they are, from the same pass."""
        features = self.halves[0](images, training=False)
        logits = tf.cast(self.halves[1](features, training=False), tf.float32)
        if average_flips:
            logits = (logits + self.infer(tf.reverse(images, [2]))) / 2
        return logits, pooled(features)

    def infer(self, images: tf.Tensor, average_flips: bool = False) -> tf.Tensor:
        """The float32 logits that evaluation scores, and that the export serves."""
        logits = tf.cast(self.model(images, training=False), tf.float32)
        return (logits + self.infer(tf.reverse(images, [2]))) / 2 if average_flips else logits


def pooled(features: Any) -> Any:
    """A vector for each image. Only a user's own model may have more than that."""
    inner = list(range(1, len(features.shape) - 1))
    return tf.reduce_mean(features, inner) if inner else features


def named_weights(model: tf_keras.Model) -> dict[str, tf.Variable]:
    """By the names that checkpoints use, such as `conv1/kernel`, in the order of the layers."""
    named: dict[str, tf.Variable] = {}
    for weight in model.weights:
        name = base = weight.name.rpartition(":")[0]
        while name in named:
            name = f"{base}#{len(named)}"
        named[name] = weight
    return named
