"""Implements the optimizers, as one update rule for each optimizer name.

Like a hook, the optimizer runs on each replica with the gradient of the global batch, and never
communicates. The rules use TensorFlow's fused kernels, which pass over each weight only once.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

import tensorflow as tf
import tf_keras

from classifier.config import optimizer as config
from classifier.errors import UserError

Slots = dict[str, tf.Variable]


@dataclasses.dataclass(frozen=True)
class _Update:
    """Holds all that a rule needs to update one weight."""

    weight: tf.Variable
    gradient: tf.Tensor
    rate: tf.Tensor
    decay: float
    is_kernel: bool
    beta_powers: tuple[tf.Tensor, ...]  # Adam's betas to the power of this weight's update count

    def with_weight_decay(self, direction: tf.Tensor) -> tf.Tensor:
        return direction + self.decay * self.weight if self.decay else direction


def _sgd(update: _Update, slots: Slots, options: config.SGD) -> None:
    tf.raw_ops.ResourceApplyGradientDescent(
        var=update.weight.handle, alpha=update.rate, delta=update.with_weight_decay(update.gradient)
    )


def _momentum(update: _Update, slots: Slots, options: config.Momentum | config.LARS) -> None:
    tf.raw_ops.ResourceApplyKerasMomentum(
        var=update.weight.handle,
        accum=slots["m"].handle,
        lr=update.rate,
        grad=update.with_weight_decay(update.gradient),
        momentum=options.momentum,
        use_nesterov=getattr(options, "nesterov", False),
    )


def _rmsprop(update: _Update, slots: Slots, options: config.RMSprop) -> None:
    tf.raw_ops.ResourceApplyRMSProp(
        var=update.weight.handle,
        ms=slots["velocity"].handle,
        mom=slots["momentum"].handle,
        lr=update.rate,
        rho=options.rho,
        momentum=options.momentum,
        epsilon=options.epsilon,
        grad=update.with_weight_decay(update.gradient),
    )


def _adam(update: _Update, slots: Slots, options: config.Adam) -> None:
    tf.raw_ops.ResourceApplyAdam(
        var=update.weight.handle,
        m=slots["m"].handle,
        v=slots["v"].handle,
        beta1_power=update.beta_powers[0],
        beta2_power=update.beta_powers[1],
        lr=update.rate,
        beta1=options.beta_1,
        beta2=options.beta_2,
        epsilon=options.epsilon,
        grad=update.with_weight_decay(update.gradient),
    )


def _adamw(update: _Update, slots: Slots, options: config.AdamW) -> None:
    if update.decay:
        update.weight.assign(update.weight * (1 - update.rate * update.decay), read_value=False)
    _adam(dataclasses.replace(update, decay=0.0), slots, options)


def _lamb(update: _Update, slots: Slots, options: config.LAMB) -> None:
    m = options.beta_1 * slots["m"] + (1 - options.beta_1) * update.gradient
    v = options.beta_2 * slots["v"] + (1 - options.beta_2) * tf.square(update.gradient)
    slots["m"].assign(m)
    slots["v"].assign(v)
    denominator = tf.sqrt(v / (1 - update.beta_powers[1])) + options.epsilon
    direction = update.with_weight_decay(m / (1 - update.beta_powers[0]) / denominator)
    update.weight.assign_sub(update.rate * _trust_ratio(update, tf.norm(direction)) * direction)


def _lars(update: _Update, slots: Slots, options: config.LARS) -> None:
    update_norm = tf.norm(update.gradient) + update.decay * tf.norm(update.weight)
    rate = update.rate * _trust_ratio(update, update_norm / options.trust_coefficient)
    _momentum(dataclasses.replace(update, rate=rate), slots, options)


def _muon(update: _Update, slots: Slots, options: config.Muon) -> None:
    """Applies Muon: Nesterov momentum, orthogonalised as a matrix, with decoupled weight decay."""
    m = options.momentum * slots["m"] + update.gradient
    slots["m"].assign(m, read_value=False)
    matrix = tf.reshape(update.gradient + options.momentum * m, [-1, m.shape[-1]])
    # This scale gives the update's elements a root mean square of about 0.2.
    scale = 0.2 * max(matrix.shape) ** 0.5
    step = tf.reshape(_orthogonalised(matrix), m.shape) * (update.rate * scale)
    update.weight.assign(update.weight * (1 - update.rate * update.decay) - step, read_value=False)


def _orthogonalised(matrix: tf.Tensor) -> tf.Tensor:
    """Applies five Newton-Schulz iterations, which bring the singular values close to 1."""
    if matrix.shape[0] < matrix.shape[1]:
        return tf.transpose(_orthogonalised(tf.transpose(matrix)))
    matrix = matrix * tf.math.rsqrt(tf.reduce_sum(tf.square(matrix)) + 1e-14)
    identity = tf.eye(matrix.shape[1])
    for _ in range(5):
        gram = tf.matmul(matrix, matrix, transpose_a=True)
        matrix @= 3.4445 * identity + gram @ (2.0315 * gram - 4.775 * identity)
    return matrix


def _trust_ratio(update: _Update, update_norm: tf.Tensor) -> tf.Tensor | float:
    """Returns the weight's norm divided by the update's norm, as LARS and LAMB use it.

    The ratio is 1 for biases and normalisation weights, and if either norm is zero.
    """
    if not update.is_kernel:
        return 1.0
    norm = tf.norm(update.weight)
    return tf.where((norm > 0) & (update_norm > 0), tf.math.divide_no_nan(norm, update_norm), 1.0)


# Maps each optimizer to its rule and its slots' names. Checkpoints store the slots by these names.
_RULES: dict[str, tuple[Callable[[_Update, Slots, Any], None], tuple[str, ...]]] = {
    "sgd": (_sgd, ()),
    "momentum": (_momentum, ("m",)),
    "rmsprop": (_rmsprop, ("velocity", "momentum")),
    "adam": (_adam, ("m", "v")),
    "adamw": (_adamw, ("m", "v")),
    "lamb": (_lamb, ("m", "v")),
    "lars": (_lars, ("m",)),
    "muon": (_muon, ("m",)),
}


class Optimizer:
    """Applies the configured update rule to named weights, and holds the rule's slot variables.

    `scales` gives learning-rate multipliers by weight name. `late` names the weights that are
    frozen at first, whose updates are counted separately for Adam's bias correction. Under Muon,
    the `head` and `no_decay` weights use AdamW.
    """

    def __init__(
        self,
        options: config.Optimizer,
        rate: Callable[[], tf.Tensor],
        weights: Mapping[str, tf.Variable],
        scales: Mapping[str, float],
        head: Collection[str],
        no_decay: Collection[str],
        late: Collection[str] = (),
    ) -> None:
        self.options = options
        self.rate = rate
        self.weights = weights
        self.scales = scales
        self.no_decay = no_decay
        self.late = late
        self.rules = {}
        self.slots = {}
        for name, weight in weights.items():
            uses_adamw = options.name == "muon" and (name in head or name in no_decay)
            self.rules[name], slot_names = _RULES["adamw" if uses_adamw else options.name]
            self.slots[name] = {
                slot: tf.Variable(tf.zeros(weight.shape), trainable=False) for slot in slot_names
            }
        self.for_keras = _KerasOptimizerStub(options.name, rate)
        self.updates = self.for_keras.iterations
        self.late_updates = tf.Variable(0, dtype=tf.int64, trainable=False)

    def variables(self) -> dict[str, tf.Variable]:
        """Returns the variables that checkpoints must save, by their checkpoint names."""
        named = {
            f"optimizer/{name}/{slot_name}": slot
            for name, slots in self.slots.items()
            for slot_name, slot in slots.items()
        }
        late = {"optimizer/late_updates": self.late_updates} if self.late else {}
        return named | {"optimizer/updates": self.updates} | late

    def apply(self, gradients: Mapping[str, tf.Tensor]) -> None:
        """Updates each weight that has a gradient, and counts one update."""
        options = self.options
        rate = self.rate()
        beta_powers = self._count_update(self.updates)
        late_beta_powers: tuple[tf.Tensor, ...] = ()
        if any(name in self.late for name in gradients):
            late_beta_powers = self._count_update(self.late_updates)
        for name, gradient in gradients.items():
            scale = self.scales.get(name, 1)
            is_kernel = name not in self.no_decay
            update = _Update(
                self.weights[name],
                gradient,
                rate=rate if scale == 1 else rate * scale,
                decay=options.weight_decay if options.decay_all_weights or is_kernel else 0.0,
                is_kernel=is_kernel,
                beta_powers=late_beta_powers if name in self.late else beta_powers,
            )
            self.rules[name](update, self.slots[name], options)

    def _count_update(self, updates: tf.Variable) -> tuple[tf.Tensor, ...]:
        """Increments the counter, and returns Adam's betas to that power, or () without betas."""
        updates.assign_add(1)
        if not isinstance(self.options, config.Adam):
            return ()
        count = tf.cast(updates, tf.float32)
        return self.options.beta_1**count, self.options.beta_2**count


class _KerasOptimizerStub(tf_keras.optimizers.Optimizer):
    """Stands in for the optimizer in Keras's `compile`, and shows callbacks the step and rate."""

    def __init__(self, name: str, rate: Callable[[], tf.Tensor]) -> None:
        super().__init__(name=name, jit_compile=False)
        self.rate = rate

    @property
    def learning_rate(self) -> tf.Tensor:
        return self.rate()

    @learning_rate.setter
    def learning_rate(self, _: object) -> None:
        raise UserError(
            "a callback sets the learning rate, which a resumed run could not restore. Remove the "
            "callback, and set a schedule in model.learning_rate."
        )
