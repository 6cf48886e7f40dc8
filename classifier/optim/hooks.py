"""Defines the hooks that the train step runs before and after any optimizer's update.

Hooks run on each replica, with the gradient of the global batch. All replicas hold the same values
and apply the same operations, so a hook assigns to its variables and never communicates.
"""

from collections.abc import Mapping

import tensorflow as tf

from classifier.config.optimizer import Optimizer

Weights = Mapping[str, tf.Variable]
Gradients = dict[str, tf.Tensor]  # keyed by weight name, without the frozen weights


class Hook:
    """Acts before and after each optimizer update, and may keep its own variables."""

    def variables(self) -> Weights:
        """Returns the variables that checkpoints must save, by their checkpoint names."""
        return {}

    def start(self) -> None:
        """Initialises the hook, once the model's starting weights are loaded."""

    def before_update(self, gradients: Gradients) -> Gradients:
        return gradients

    def after_update(self, updates: tf.Tensor) -> None:
        """Runs after each update. `updates` is the number of updates so far, including this one."""


class Clip(Hook):
    """Clips the gradient by value, and then by its global norm."""

    def __init__(self, value: float | None, norm: float | None) -> None:
        self.value, self.norm = value, norm

    def before_update(self, gradients: Gradients) -> Gradients:
        values = list(gradients.values())
        if self.value:
            values = [tf.clip_by_value(g, -self.value, self.value) for g in values]
        if self.norm:
            values = tf.clip_by_global_norm(values, self.norm)[0]
        return dict(zip(gradients, values, strict=True))


class Shadow(Hook):
    """Keeps a shadow copy of some weights, which checkpoints save under `prefix`."""

    prefix: str

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.copies = {
            name: tf.Variable(tf.zeros(weight.shape), trainable=False)
            for name, weight in weights.items()
        }

    def variables(self) -> Weights:
        return {f"{self.prefix}/{name}": copy for name, copy in self.copies.items()}

    def start(self) -> None:
        for name, copy in self.copies.items():
            copy.assign(self.weights[name].numpy())


class Lookahead(Shadow):
    """Pulls the weights back towards a slow copy every `period` updates (Zhang et al. 2019)."""

    prefix = "lookahead"

    def __init__(self, weights: Weights, period: int, alpha: float) -> None:
        super().__init__(weights)
        self.period, self.alpha = period, alpha

    def after_update(self, updates: tf.Tensor) -> None:
        def synchronise() -> None:
            for name, slow in self.copies.items():
                interpolated = slow + self.alpha * (self.weights[name] - slow)
                slow.assign(interpolated)
                self.weights[name].assign(interpolated)

        tf.cond(updates % self.period == 0, synchronise, lambda: None)


class MovingAverage(Shadow):
    """Keeps an exponential moving average of the weights and batch-norm statistics.

    The decay starts low, so that the initial weights do not dominate the average of a short run.
    """

    prefix = "average"

    def __init__(self, weights: Weights, decay: float) -> None:
        super().__init__({name: w for name, w in weights.items() if w.dtype == tf.float32})
        self.decay = decay

    def after_update(self, updates: tf.Tensor) -> None:
        count = tf.cast(updates, tf.float32)
        decay = tf.minimum(self.decay, (1 + count) / (10 + count))
        for name, average in self.copies.items():
            average.assign_sub((1 - decay) * (average - self.weights[name]))


def make_hooks(options: Optimizer, weights: Weights, trainable: Weights) -> list[Hook]:
    hooks: list[Hook] = []
    if options.clipvalue or options.global_clipnorm:
        hooks.append(Clip(options.clipvalue, options.global_clipnorm))
    if options.lookahead:
        hooks.append(Lookahead(trainable, options.lookahead_steps, options.lookahead_alpha))
    if options.moving_average_decay:
        hooks.append(MovingAverage(weights, options.moving_average_decay))
    return hooks
