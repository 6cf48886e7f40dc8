"""Builds the `tf_keras` model that owns a Keras 3 model's weights, and calls that model."""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
import tf_keras

from classifier.errors import UserError
from classifier.models import replay
from classifier.models.family import Shape
from classifier.models.keras3.parts import Part, all_layers, split, watching
from classifier.models.layers import has_kernel_wider_than_input
from classifier.models.network import StandIn
from classifier.runtime import private


class Wrapped(NamedTuple):
    """Holds the `tf_keras` model, and the tensor that feeds its head, if it has one."""

    model: tf_keras.Model
    features: Any


def wrap(model: keras.Model, shape: Shape, source: str) -> Wrapped:
    """Wraps a model that `parts.check` has accepted. `source` begins any error message."""
    changed = _try_training_pass(model, shape, source)
    names: set[str] = set()
    features = tensor = images = tf_keras.Input(shape)
    parts = split(model, shape)
    for part in parts:
        features = tensor
        tensor = _WrappedPart(part, changed, names)(tensor)
    is_split = parts[0].layers != [model]
    return Wrapped(tf_keras.Model(images, tensor, name=model.name), features if is_split else None)


def _try_training_pass(model: keras.Model, shape: Shape, source: str) -> set[int]:
    """Runs a training pass without effect, and returns the ids of the weights that it changes."""
    with _narrow_inputs_in_float32(model), keras.StatelessScope() as scope:
        model(np.zeros((2, *shape), np.float32), training=True)
    changed = [weight for weight in model.weights if scope.get_current_value(weight) is not None]
    for weight in changed:
        if weight.trainable or weight.dtype != "float32":
            raise UserError(
                f"{source} changes {weight.path} in its forward pass. Only a float32 weight that "
                "is not trainable may change there, so remove that layer."
            )
    return set(map(id, changed))


@contextlib.contextmanager
def _narrow_inputs_in_float32(model: keras.Model) -> Iterator[None]:
    """Moves each convolution that meets an input narrower than its kernel to float32, for good."""
    narrow = []

    def observe(layer: keras.Layer, inputs: tf.Tensor) -> None:
        if has_kernel_wider_than_input(layer, inputs.shape):
            narrow.append(layer)

    kinds = (keras.layers.Conv2D, keras.layers.DepthwiseConv2D, keras.layers.SeparableConv2D)
    watched = [x for x in all_layers(model) if type(x) in kinds and x.compute_dtype != "float32"]
    with watching(watched, observe):
        yield
    for layer in narrow:
        layer.dtype_policy = "float32"


class _Original:
    """Hides Keras 3's objects from `tf_keras`, which would count and save their variables."""

    def __init__(self, value: Any) -> None:
        self.value = value


class _LayerWeights(StandIn):
    """Owns the copies of one Keras 3 layer's own weights."""

    def __init__(self, layer: keras.Layer, changed: set[int], names: set[str]) -> None:
        is_batch_norm = isinstance(layer, keras.layers.BatchNormalization)
        super().__init__(
            name=_valid_name(layer.name),
            trainable=layer.trainable,
            is_batch_norm=is_batch_norm,
            is_dense=type(layer) is keras.layers.Dense,
        )
        if is_batch_norm:
            self.momentum, self.synchronized = layer.momentum, layer.synchronized
        copies = []
        for weight in _own_weights(layer):
            name = _valid_name(weight.path)
            while name in names:
                name += "_"
            names.add(name)
            # The train step averages the changes of such a statistic over the replicas.
            mode = "ON_READ" if id(weight) in changed else "AUTO"
            copy = tf.Variable(
                weight.numpy(),
                name=name,
                trainable=weight.trainable,
                synchronization=tf.VariableSynchronization[mode],
            )
            copies.append((weight, copy))
        self.own_variables = [copy for _, copy in copies]
        self.layer, self.copies = _Original(layer), _Original(copies)

    def pass_settings_on(self) -> None:
        """Gives a batch norm layer the settings that fine-tuning and `sync_batch_norm` change."""
        if self.is_batch_norm:
            self.layer.value.trainable = self.trainable
            self.layer.value.synchronized = self.synchronized


class _WrappedPart(tf_keras.Model):
    """Calls a part of the Keras 3 model with this model's weights and random keys."""

    def __init__(self, part: Part, changed: set[int], names: set[str]) -> None:
        super().__init__(name=part.name, autocast=False)
        layers = list(dict.fromkeys(x for layer in part.layers for x in all_layers(layer)))
        self.owners = [_LayerWeights(x, changed, names) for x in layers if _own_weights(x)]
        # Each of these gets a generator that draws from the examples' keys.
        self.seeder = tf_keras.layers.Dropout(0.0)
        self.dropouts = []
        for layer in layers:
            if type(layer).call is keras.layers.Dropout.call and layer.rate > 0:
                self.dropouts.append(tf_keras.layers.Dropout(layer.rate, layer.noise_shape))
                layer.call = functools.partial(_dropout, _Original(self.dropouts[-1]))
        unseeded = keras.random.SeedGenerator(0)  # for layers that draw without a seed
        weights = {id(weight) for layer in part.layers for weight in layer.weights}
        others = [x for layer in part.layers for x in layer.variables if id(x) not in weights]
        self.original = _Original((part.layers, unseeded, [unseeded.state, *others]))

    @property
    def weights(self) -> list[tf.Variable]:
        """Lists the weights in layer order. Keras would put all the trainable ones first."""
        return [copy for owner in self.owners for _, copy in owner.copies.value]

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        layers, unseeded, others = self.original.value
        copies = [pair for owner in self.owners for pair in owner.copies.value]
        values = [(weight, tf.convert_to_tensor(copy)) for weight, copy in copies]
        values += [(variable, self._value_of(variable, bool(training))) for variable in others]
        for owner in self.owners:
            owner.pass_settings_on()
        scope = keras.StatelessScope(values, collect_losses=True)
        with scope, private.keras3_default_seeds(unseeded):
            for layer in layers:
                inputs = layer(inputs, training=bool(training))
            penalties = _penalties(layers, scope) if training else []
        for penalty in penalties:
            self.add_loss(penalty)
        for (weight, copy), (_, before) in zip(copies, values, strict=False):
            if (after := scope.get_current_value(weight)) is not before and training:
                copy.assign(after)
        return inputs

    def _value_of(self, variable: keras.Variable, training: bool) -> tf.Tensor:
        """Returns a seed that depends on the step's keys, or zeros for any other state."""
        if training and variable.name == "seed_generator_state":
            return tf.cast(replay.draw_seed(self.seeder), variable.dtype)
        return tf.zeros(variable.shape, variable.dtype)


def _penalties(layers: list[keras.Layer], scope: keras.StatelessScope) -> list[tf.Tensor]:
    """Returns the losses that the layers have added, and those of their weights' regularizers."""
    weights = [weight for layer in layers for weight in layer.trainable_weights]
    regularized = [weight for weight in weights if weight.regularizer is not None]
    return [*scope.losses, *(x.regularizer(scope.get_current_value(x)) for x in regularized)]


def _dropout(stand_in: _Original, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
    """Replaces a Keras 3 dropout, so that an example's mask is the same on any replica."""
    return stand_in.value.call(tf.convert_to_tensor(inputs), training=True) if training else inputs


def _own_weights(layer: keras.Layer) -> list[keras.Variable]:
    inner = {id(weight) for x in all_layers(layer)[1:] for weight in x.weights}
    return [weight for weight in layer.weights if id(weight) not in inner]


def _valid_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_./-]", "_", name).lstrip("_/-")
