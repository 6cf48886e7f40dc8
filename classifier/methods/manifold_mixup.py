"""Implements manifold mixup (Verma et al. 2019).

The layer at which a step mixes is chosen by a tensor, so a new choice causes no retracing.
"""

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
    """Adds the loss of a second forward pass, which mixes pairs of examples at a random layer."""

    def __init__(self, options: config.ManifoldMixup, context: Context) -> None:
        self.options = options
        self.preprocessing = context.preprocessing
        self.task = context.task
        model = context.network.model
        if context.microbatch_size % 2:
            raise UserError(
                "train_dataset.batch_size: manifold mixup mixes examples in pairs, but each "
                f"microbatch has {context.microbatch_size}. Make that even, by changing the batch "
                "size or train.accumulation_steps."
            )
        cuts = _cut_layers(model)
        if cuts is None:
            raise UserError(
                f"{_KEY}: needs a functional or Sequential model, not a subclassed one. "
                "Change the model, or remove the key."
            )
        wanted = set(options.layers or ())
        if "auto" in wanted:
            wanted = wanted - {"auto"} | {"input", *_default_layers(context.network, cuts)}
        if unknown := sorted(wanted - {"input", *cuts}):
            raise UserError(
                f"{_KEY}: {unknown[0]} is not a layer that the whole image passes through: it does "
                "not exist, or a skip connection bypasses it. Use "
                f"{listing(['input', *cuts], 200)}."
            )
        self.layers = [name for name in ("input", *cuts) if name in wanted]
        hidden = [model.get_layer(name).output for name in self.layers if name != "input"]
        boundaries = [model.input, *hidden, model.output]
        self.segments = [
            tf_keras.Model(start, end) for start, end in itertools.pairwise(boundaries)
        ]
        self.statistics = context.network.statistics

    def draw(self, microbatch: Microbatch) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns this step's index into `layers`, and each example's own weight in its mix."""
        layer = tf.cast(uniform(fold(microbatch.step_key, "manifold")) * len(self.layers), tf.int32)
        keys = fold(tf.bitcast(microbatch.batch["keys"], tf.uint32), "manifold")
        return layer, draw_beta(keys, self.options.alpha, self.options.beta)

    def losses(self, losses: tf.Tensor, microbatch: Microbatch) -> tf.Tensor:
        layer, own_shares = self.draw(microbatch)
        clean_statistics = [tf.identity(statistic) for statistic in self.statistics]
        activations = self.preprocessing.normalize(microbatch.batch["images"])
        # `index` is the position in `layers` of a segment's input, or -1 if that is never mixed.
        first_index = 0 if "input" in self.layers else -1
        for index, segment in enumerate(self.segments, first_index):
            if index >= 0:
                activations = _mix_pairs(activations, tf.where(layer == index, own_shares, 1.0))
            activations = segment(activations, training=True)
        for statistic, value in zip(self.statistics, clean_statistics, strict=True):
            statistic.assign(value)  # Evaluation's statistics must come from unmixed images.
        mixed_losses = self.task.objective.loss(
            tf.cast(activations, tf.float32), _mix_pairs(microbatch.batch["targets"], own_shares)
        )
        return self.options.clean_weight * losses + mixed_losses


def _mix_pairs(values: tf.Tensor, own_shares: tf.Tensor) -> tf.Tensor:
    """Blends each example with its partner in the batch: 0 with 1, 2 with 3, and so on."""
    pairs = tf.reshape(values, [values.shape[0] // 2, 2, -1])
    partners = tf.reshape(tf.reverse(pairs, [1]), values.shape)
    partner_shares = tf.reshape(1 - own_shares, [-1] + [1] * (values.shape.rank - 1))
    return values + tf.cast(partner_shares, values.dtype) * (partners - values)


def _cut_layers(model: tf_keras.Model) -> list[str] | None:
    """Returns the names of the hidden layers that no skip connection bypasses.

    The model can be cut in two after each of these layers. Returns None for a subclassed model,
    which has no graph to inspect.
    """
    try:
        layers = [
            layer for layer in model.layers if not isinstance(layer, tf_keras.layers.InputLayer)
        ]
        producer_of = {id(model.input): -1}
        producer_of |= {id(layer.output): index for index, layer in enumerate(layers)}
        # For each layer, this is the index of the earliest layer whose output it reads.
        earliest_inputs = [
            min(producer_of.get(id(tensor), -1) for tensor in tf.nest.flatten(layer.input))
            for layer in layers
        ]
    except (AttributeError, ValueError):
        return None
    return [
        layer.name
        for index, layer in enumerate(layers[:-1])
        if min(earliest_inputs[index + 1 :]) == index
    ]


def _default_layers(network: Network, cuts: list[str]) -> list[str]:
    """Returns the two cut layers that are nearest to a quarter and to half of the model's depth.

    Depth is counted in layers that have kernels. Among cuts of equal depth, the last is chosen.
    """
    layers = network.model.layers
    kernel_ids = {id(network.weights[name]) for name in network.kernels}
    has_kernel = [any(id(weight) in kernel_ids for weight in layer.weights) for layer in layers]
    depths = np.cumsum(has_kernel)
    total_depth = depths[-1]
    depth_of = dict(zip((layer.name for layer in layers), depths, strict=True))
    last_cut_at = {depth_of[name]: name for name in cuts if 0 < depth_of[name] < total_depth}
    if not last_cut_at:
        return []

    def nearest_cut(target: float) -> str:
        # The 0.1 breaks a tie in favour of the deeper cut.
        return last_cut_at[min(last_cut_at, key=lambda depth: abs(depth - target - 0.1))]

    return [nearest_cut(total_depth / 4), nearest_cut(total_depth / 2)]
