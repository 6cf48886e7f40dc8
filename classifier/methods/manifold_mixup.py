"""Manifold mixup (Verma et al. 2019). The draw of a layer is data, so it causes no retracing."""

import itertools

import numpy as np
import tensorflow as tf
import tf_keras

from classifier.config import methods as config
from classifier.data.augment.mixing import draw_beta
from classifier.errors import UserError, listing
from classifier.methods.base import Context, Method, Microbatch
from classifier.models.network import Network
from classifier.runtime.randomness import fold, uniform

_KEY = "train.manifold_mixup.layers"


class ManifoldMixup(Method):
    """Adds the loss of a second pass, in which neighbours are mixed at a random layer."""

    def __init__(self, options: config.ManifoldMixup, context: Context) -> None:
        self.options, self.preprocessing, self.task = options, context.preprocessing, context.task
        model = context.network.model
        if context.microbatch_size % 2:
            raise UserError(
                f"train_dataset.batch_size: mixing pairs the examples, but the model sees "
                f"{context.microbatch_size} at a time. Make that even."
            )
        cuts = _cuts(model)
        if cuts is None:
            raise UserError(
                f"{_KEY}: needs a functional or Sequential model, not a subclassed one."
            )
        wanted = set(options.layers or ())
        if "auto" in wanted:
            wanted = wanted - {"auto"} | {"input", *_usual_layers(context.network, cuts)}
        if unknown := sorted(wanted - {"input", *cuts}):
            raise UserError(
                f"{_KEY}: {unknown[0]} is no layer that the whole image passes through. Use "
                f"{listing(['input', *cuts], 200)}."
            )
        self.layers = [name for name in ("input", *cuts) if name in wanted]
        hidden = [model.get_layer(name).output for name in self.layers if name != "input"]
        ends = [model.input, *hidden, model.output]
        self.segments = [tf_keras.Model(a, b) for a, b in itertools.pairwise(ends)]
        self.statistics = context.network.statistics

    def draw(self, microbatch: Microbatch) -> tuple[tf.Tensor, tf.Tensor]:
        """The index of this step's layer, and the share of itself that each example keeps."""
        layer = tf.cast(uniform(fold(microbatch.step_key, "manifold")) * len(self.layers), tf.int32)
        keys = fold(tf.bitcast(microbatch.batch["keys"], tf.uint32), "manifold")
        return layer, draw_beta(keys, self.options.alpha, self.options.beta)

    def losses(self, losses: tf.Tensor, microbatch: Microbatch) -> tf.Tensor:
        layer, own = self.draw(microbatch)
        of_clean_pass = [tf.identity(statistic) for statistic in self.statistics]
        x = self.preprocessing.normalize(microbatch.batch["images"])
        first = -1 if "input" not in self.layers else 0
        for index, segment in enumerate(self.segments, first):
            if index >= 0:
                x = _mixed(x, tf.where(layer == index, own, 1.0))
            x = segment(x, training=True)
        for statistic, value in zip(self.statistics, of_clean_pass, strict=True):
            statistic.assign(value)  # evaluation sees no mixed images
        mixed = self.task.objective.loss(
            tf.cast(x, tf.float32), _mixed(microbatch.batch["targets"], own)
        )
        return self.options.clean_weight * losses + mixed


def _mixed(x: tf.Tensor, own: tf.Tensor) -> tf.Tensor:
    """Each example with the one at its position XOR 1."""
    neighbours = tf.reshape(tf.reverse(tf.reshape(x, [x.shape[0] // 2, 2, -1]), [1]), x.shape)
    others = tf.cast(tf.reshape(1 - own, [-1] + [1] * (x.shape.rank - 1)), x.dtype)
    return x + others * (neighbours - x)


def _cuts(model: tf_keras.Model) -> list[str] | None:
    """The hidden layers whose output is all that later layers see; None if there is no graph."""
    try:
        layers = [each for each in model.layers if not isinstance(each, tf_keras.layers.InputLayer)]
        made_at = {id(model.input): -1} | {id(each.output): i for i, each in enumerate(layers)}
        earliest = [
            min(made_at.get(id(tensor), -1) for tensor in tf.nest.flatten(each.input))
            for each in layers
        ]
    except (AttributeError, ValueError):
        return None
    return [each.name for i, each in enumerate(layers[:-1]) if min(earliest[i + 1 :]) == i]


def _usual_layers(network: Network, cuts: list[str]) -> list[str]:
    """The last cuts before a kernel that have a quarter and half of the kernels below them."""
    layers, kernels = network.model.layers, {id(network.weights[name]) for name in network.kernels}
    counts = np.cumsum([any(id(w) in kernels for w in layer.weights) for layer in layers])
    below = dict(zip((layer.name for layer in layers), counts, strict=True))
    last_with = {below[name]: name for name in cuts if 0 < below[name] < counts[-1]}
    targets = (counts[-1] / 4, counts[-1] / 2) if last_with else ()
    return [last_with[min(last_with, key=lambda n: abs(n - t - 0.1))] for t in targets]
