"""The optimizers, all of Keras's current family. Weight decay spares biases and norms."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
import tf_keras

from classifier.config import optimizer as config


def is_kernel(weight: tf.Variable) -> bool:
    return weight.shape.rank > 1


class Slots(tf_keras.optimizers.Optimizer):
    """Remembers each slot by its own name and its weight, for checkpoints to name it."""

    def __init__(self, *, decay_factor: float = 0.0, **options: Any) -> None:
        super().__init__(jit_compile=False, **options)
        self.decay_factor = decay_factor
        # Not an attribute's own container, which Keras would track.
        object.__setattr__(self, "slots", {})

    def add_variable_from_reference(
        self, model_variable: tf.Variable, variable_name: str, *args: Any, **options: Any
    ) -> tf.Variable:
        slot = super().add_variable_from_reference(model_variable, variable_name, *args, **options)
        self.slots[variable_name, self._var_key(model_variable)] = slot
        return slot

    def slots_of(self, weight: tf.Variable) -> dict[str, tf.Variable]:
        key = self._var_key(weight)
        return {name: slot for (name, owner), slot in self.slots.items() if owner == key}

    def decayed(self, direction: tf.Tensor, weight: tf.Variable) -> tf.Tensor:
        decays = self.decay_factor and is_kernel(weight)
        return direction + self.decay_factor * weight if decays else direction


class _L2(Slots):
    """Decay as the papers and PyTorch have it. Keras's own `weight_decay` is AdamW's."""

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable) -> None:
        super().update_step(self.decayed(gradient, variable), variable)


class SGD(_L2, tf_keras.optimizers.SGD):
    pass


class RMSprop(_L2, tf_keras.optimizers.RMSprop):
    pass


class Adam(_L2, tf_keras.optimizers.Adam):
    pass


class AdamW(Slots, tf_keras.optimizers.Adam):
    def update_step(self, gradient: tf.Tensor, variable: tf.Variable) -> None:
        if self.decay_factor and is_kernel(variable):
            variable.assign_sub(variable * (self.learning_rate * self.decay_factor))
        super().update_step(gradient, variable)


class LAMB(Slots, tf_keras.optimizers.Adam):
    def update_step(self, gradient: tf.Tensor, variable: tf.Variable) -> None:
        slots, updates = self.slots_of(variable), tf.cast(self.iterations + 1, tf.float32)
        m = self.beta_1 * slots["m"] + (1 - self.beta_1) * gradient
        v = self.beta_2 * slots["v"] + (1 - self.beta_2) * tf.square(gradient)
        slots["m"].assign(m)
        slots["v"].assign(v)
        root = tf.sqrt(v / (1 - self.beta_2**updates)) + self.epsilon
        direction = self.decayed(m / (1 - self.beta_1**updates) / root, variable)
        variable.assign_sub(self.learning_rate * _trust(variable, tf.norm(direction)) * direction)


class LARS(Slots, tf_keras.optimizers.SGD):
    def __init__(self, *, trust_coefficient: float, **options: Any) -> None:
        super().__init__(**options)
        self.trust_coefficient = trust_coefficient

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable) -> None:
        size = tf.norm(gradient) + self.decay_factor * tf.norm(variable)
        trust = _trust(variable, size / self.trust_coefficient)
        super().update_step(trust * self.decayed(gradient, variable), variable)


def _trust(weight: tf.Variable, update_norm: tf.Tensor) -> tf.Tensor | float:
    """|w| over the update's size; 1 for biases and norms, and where either is zero."""
    if not is_kernel(weight):
        return 1.0
    norm = tf.norm(weight)
    return tf.where((norm > 0) & (update_norm > 0), tf.math.divide_no_nan(norm, update_norm), 1.0)


class _Rate(tf_keras.optimizers.schedules.LearningRateSchedule):
    """Follows the run's step, which a batch switch parts from the optimizer's count of updates."""

    def __init__(self, rate: Callable[[], tf.Tensor]) -> None:
        self.rate = rate

    def __call__(self, updates: tf.Tensor) -> tf.Tensor:
        return self.rate()

    def get_config(self) -> dict[str, Any]:
        return {}


_CLASSES: dict[str, type[Slots]] = {
    "sgd": SGD,
    "momentum": SGD,
    "rmsprop": RMSprop,
    "adam": Adam,
    "adamw": AdamW,
    "lamb": LAMB,
    "lars": LARS,
}


def make_optimizer(
    options: config.Optimizer, rate: Callable[[], tf.Tensor], weights: Sequence[tf.Variable]
) -> Slots:
    own = {k: v for k, v in options.to_dict().items() if k not in config.Optimizer.fields()}
    optimizer = _CLASSES[options.name](
        name=options.name, learning_rate=_Rate(rate), decay_factor=options.weight_decay, **own
    )
    optimizer.build(weights)
    return optimizer
