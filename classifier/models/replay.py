"""Makes the random layers of any Keras model draw from each example's own random key.

Dropout is then a function of the seed, the step and the example's position in the global batch. A
resumed run draws the same masks, and so does a run with another number of replicas.
"""

import collections
import contextlib
import dataclasses
import math
import re
import threading
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
import tf_keras

from classifier.runtime import private
from classifier.runtime.randomness import fold, uniform


@dataclasses.dataclass
class _MicrobatchKeys:
    """Holds the keys of the microbatch that is being traced, and counts each layer's draws."""

    examples: tf.Tensor
    step: tf.Tensor
    draws: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)


_tracing = threading.local()  # Each replica is traced in its own thread.


def make_replayable(model: tf_keras.Model) -> None:
    """Replaces each random layer's generator with one that uses the keys given to `keyed`."""
    for layer_index, layer in enumerate(filter(private.has_generator, private.all_layers(model))):
        private.change_generator_class(layer, _KeyedGenerator).layer_index = layer_index


@contextlib.contextmanager
def keyed(example_keys: tf.Tensor, step_key: tf.Tensor) -> Iterator[None]:
    """Makes replayable layers draw from these keys. Outside this context they behave as usual."""
    _tracing.keys = _MicrobatchKeys(example_keys, step_key)
    try:
        yield
    finally:
        _tracing.keys = None


def draw_seed(layer: tf_keras.layers.Layer) -> tf.Tensor:
    """Returns a new seed of two integers, for code that can't draw from the examples' own keys.

    The seed depends on the step and on the microbatch, so a resumed run draws it again.
    """
    keys: _MicrobatchKeys | None = getattr(_tracing, "keys", None)
    if not keys:
        return tf.random.uniform([2], maxval=2**24, dtype=tf.int32)
    layer_index = private.generator_of(layer).layer_index
    keys.draws[layer_index] += 1
    seed = fold(keys.examples[0], layer_index, "seed", keys.draws[layer_index], tf.range(2))
    return tf.cast(uniform(seed) * 2**24, tf.int32)


def unreplayable_layers(model: tf_keras.Model, graph: tf.Graph) -> list[str]:
    """Returns the names of the layers that have a stateful random operation in the traced step."""
    layer_names = {layer.name for layer in private.all_layers(model)}
    definition = graph.as_graph_def()
    functions = {f.signature.name: f.node_def for f in definition.library.function}

    def is_random(node: Any) -> bool:
        """Tells whether the node, or any function that it calls, is a stateful random operation."""
        if re.match(
            r"Random|Truncated|Parameterized|Multinomial|Stateful(?!Part)|Rng|SampleDist", node.op
        ):
            return True
        called = [f.name for attr in node.attr.values() for f in (attr.func, *attr.list.func)]
        return any(is_random(inner) for name in called for inner in functions.get(name, ()))

    scope_paths = (reversed(node.name.split("/")) for node in definition.node if is_random(node))
    innermost = (
        next((name for name in path if name in layer_names), model.name) for path in scope_paths
    )
    return list(dict.fromkeys(innermost))


class _KeyedGenerator(private.RandomGenerator):
    """Replaces a layer's random generator, and draws from the examples' keys."""

    layer_index: int

    def dropout(self, inputs: tf.Tensor, rate: float, noise_shape: Any = None) -> tf.Tensor:
        if not getattr(_tracing, "keys", None):
            return super().dropout(inputs, rate, noise_shape)
        mask_shape = tf.shape(inputs) if noise_shape is None else noise_shape
        is_kept = uniform(self._element_keys(mask_shape)) >= rate
        return inputs * tf.cast(tf.cast(is_kept, tf.float32) * (1 / (1 - rate)), inputs.dtype)

    def random_uniform(
        self,
        shape: Any,
        minval: Any = 0.0,
        maxval: Any = None,
        dtype: Any = None,
        nonce: Any = None,
    ) -> tf.Tensor:
        if not getattr(_tracing, "keys", None):
            return super().random_uniform(shape, minval, maxval, dtype, nonce)
        dtype = tf.as_dtype(dtype or tf.float32)
        low, high = (tf.cast(x, tf.float32) for x in (minval, 1.0 if maxval is None else maxval))
        values = low + uniform(self._element_keys(shape)) * (high - low)
        return tf.cast(tf.floor(values) if dtype.is_integer else values, dtype)

    def random_normal(
        self, shape: Any, mean: Any = 0.0, stddev: Any = 1.0, dtype: Any = None, nonce: Any = None
    ) -> tf.Tensor:
        if not getattr(_tracing, "keys", None):
            return super().random_normal(shape, mean, stddev, dtype, nonce)
        keys = self._element_keys(shape)  # for the Box-Muller transform
        radius = tf.sqrt(-2 * tf.math.log(1 - uniform(keys)))
        normal = radius * tf.cos(uniform(fold(keys, "angle"), 0, 2 * math.pi))
        return tf.cast(normal, dtype or tf.float32) * stddev + mean

    def _element_keys(self, shape: Any) -> tf.Tensor:
        """Returns one random key for each element of a noise tensor of this shape.

        Noise whose first axis is not the batch is shared by all examples, and uses the step's key.
        """
        keys: _MicrobatchKeys = _tracing.keys
        keys.draws[self.layer_index] += 1  # A layer may be called more than once.
        salt = fold(self.layer_index, "layer", keys.draws[self.layer_index])
        shape = tf.convert_to_tensor(shape, tf.int32)
        batch_size = keys.examples.shape[0]
        # `tf.zeros` infers the static size of an axis, even if the shape tensor is not constant.
        first_axis, *_ = tf.zeros(shape).shape.as_list() or [1]
        is_shared = first_axis is not None and first_axis % batch_size != 0
        base_keys = keys.step[None] if is_shared else keys.examples
        elements = tf.range(tf.reduce_prod(shape) // base_keys.shape[0])
        return tf.reshape(fold(fold(base_keys, salt)[:, None], elements), shape)
