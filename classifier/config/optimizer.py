"""Declares the `model.optimizer` and `model.learning_rate` sections."""

import itertools
from typing import ClassVar

from classifier.config import values as v
from classifier.config.section import Choice, ConfigError, Section, option

_DECAY = (
    "The weight decay coefficient. Biases and normalization weights (all one-dimensional "
    "weights) are not decayed."
)


class Optimizer(Section):
    """Holds the keys that all optimizers share."""

    name: str = option("", "")
    weight_decay: v.NonNegative = option(0.0, _DECAY)
    decay_all_weights: bool = option(
        False, "Apply `weight_decay` to biases and normalization weights too."
    )
    global_clipnorm: v.Positive | None = option(
        None, "Clip the gradients so that their global norm is at most this value."
    )
    clipvalue: v.Positive | None = option(
        None, "Clip each element of the gradients to this absolute value."
    )
    lookahead: bool = option(False, "Wrap the optimizer in Lookahead (Zhang et al. 2019).")
    lookahead_steps: v.Count = option(
        6, "The number of steps between two updates of Lookahead's slow weights."
    )
    lookahead_alpha: v.Share = option(
        0.5,
        "The fraction of the distance that Lookahead's slow weights move towards the fast "
        "weights in each update.",
    )
    moving_average_decay: v.Fraction | None = option(
        None,
        "Evaluate and export an exponential moving average of the weights, with this decay. 0 or "
        "null turns the average off.",
    )

    def check(self) -> None:
        for key in ("lookahead_steps", "lookahead_alpha"):
            if not self.lookahead and self.states(key):
                raise ConfigError(
                    key,
                    "has no effect without lookahead. Set lookahead: true, or remove the key.",
                    "lookahead",
                )


class SGD(Optimizer, name="sgd"):
    """Applies plain stochastic gradient descent. Weight decay is added to the gradient."""


class Momentum(Optimizer, name="momentum"):
    """Adds momentum to `sgd`."""

    momentum: v.Fraction = option(
        0.9, "The momentum: the fraction of the previous update that is kept."
    )
    nesterov: bool = option(False, "Use Nesterov momentum.")


class RMSprop(Optimizer, name="rmsprop"):
    """Divides the gradient by its running root mean square.

    Weight decay is added to the gradient.
    """

    rho: v.Fraction = option(0.9, "The decay rate of the running mean of the squared gradient.")
    momentum: v.Fraction = option(
        0.0, "The momentum: the fraction of the previous update that is kept."
    )
    epsilon: v.Positive = option(
        1e-7, "A small constant for numerical stability, added inside the square root."
    )


class Adam(Optimizer, name="adam"):
    """Applies Adam (Kingma and Ba 2015). Weight decay is added to the gradient."""

    beta_1: v.Fraction = option(0.9, "The decay rate of the running mean of the gradient.")
    beta_2: v.Fraction = option(
        0.999, "The decay rate of the running mean of the squared gradient."
    )
    epsilon: v.Positive = option(
        1e-7, "A small constant for numerical stability, added outside the square root."
    )


class AdamW(Adam, name="adamw"):
    """Applies Adam with decoupled weight decay: each step shrinks the weights by the learning rate
    times `weight_decay`.
    """

    weight_decay: v.NonNegative = option(0.05, _DECAY)


class LAMB(Adam, name="lamb"):
    """Adds a trust ratio for each layer to `adamw` (You et al. 2020)."""


class Muon(Adam, name="muon"):
    """Orthogonalizes the momentum of each kernel (Jordan et al. 2024), and scales the update to the
    size of AdamW's (Liu et al. 2025).

    The last layer, biases and normalization weights use AdamW.
    """

    weight_decay: v.NonNegative = option(0.05, _DECAY)
    momentum: v.Fraction = option(0.9, "The Nesterov momentum for the kernels.")


class LARS(Optimizer, name="lars"):
    """Adds a trust ratio for each layer to `momentum` (You et al. 2017)."""

    momentum: v.Fraction = option(
        0.9, "The momentum: the fraction of the previous update that is kept."
    )
    trust_coefficient: v.Positive = option(
        0.001, "The factor that multiplies each layer's trust ratio."
    )


OPTIMIZERS = Choice.of(SGD, Momentum, RMSprop, Adam, AdamW, LAMB, LARS, Muon, default="adamw")
DEFAULT_LEARNING_RATES = {
    "sgd": 0.1,
    "momentum": 0.02,
    "rmsprop": 1e-3,
    "adam": 1e-3,
    "adamw": 2e-3,
    "lamb": 1e-2,
    "lars": 2.0,
    "muon": 5e-3,
}


class Schedule(Section):
    """Holds the keys that all learning-rate schedules share."""

    depends_on_epochs: ClassVar[bool] = False

    name: str = option("", "")
    initial_lr: v.NonNegative | None = option(
        None,
        "The peak learning rate. The default depends on the optimizer: "
        + ", ".join(f"`{name}` {rate:g}" for name, rate in DEFAULT_LEARNING_RATES.items())
        + ".",
    )
    warmup_epochs: v.NonNegative = option(
        0.0, "The learning rate rises from 0 to its peak over this many epochs."
    )
    scale_by_batch_size: v.Positive | None = option(
        None,
        "If set, the peak learning rate is `initial_lr` times this factor times the global batch "
        "size.",
    )


class Constant(Schedule, name="constant"):
    """Keeps the learning rate at its peak."""


class Exponential(Schedule, name="exponential"):
    """Decays the learning rate as peak x `decay_rate`^(epoch / `decay_epochs`)."""

    decay_rate: v.Share = option(
        0.9, "The factor that multiplies the learning rate once every `decay_epochs`."
    )
    decay_epochs: v.NonNegative | None = option(
        None,
        "The number of epochs over which the learning rate falls by `decay_rate`. 0 or null "
        "turns the decay off.",
    )
    staircase: bool = option(
        False, "Decay in one jump every `decay_epochs`, instead of continuously."
    )


class Stepped(Schedule, name="stepped"):
    """Multiplies the peak learning rate by a constant for each interval between `boundaries`."""

    boundaries: v.Amounts = option((), "The epochs at which the multiplier changes.")
    multipliers: v.Amounts = option(
        (1.0,),
        "The multiplier of the peak learning rate for each interval. List one more multiplier "
        "than there are boundaries. The multipliers do not compound.",
    )
    warmup_lr: v.NonNegative | None = option(
        None, "The learning rate at the end of the warm-up. Default: the peak learning rate."
    )
    examples_per_epoch: v.Count | None = option(
        None,
        "The epoch size that Model Garden uses to place the boundaries. It does not affect "
        "training here, but a warning is logged if this run's epochs have a different length.",
    )

    def check(self) -> None:
        if any(a >= b for a, b in itertools.pairwise(self.boundaries)):
            raise ConfigError(
                "boundaries", "should be in increasing order. List each epoch once, earliest first."
            )
        if len(self.multipliers) != len(self.boundaries) + 1:
            raise ConfigError(
                "multipliers",
                f"should list {len(self.boundaries) + 1} values, one more than boundaries, not "
                f"{len(self.multipliers)}. The first applies before the first boundary.",
            )


class Cosine(Schedule, name="cosine"):
    """Decays the learning rate on a half cosine, from its peak to 0 at the end of training."""

    depends_on_epochs: ClassVar[bool] = True


class Linear(Schedule, name="linear"):
    """Decays the learning rate linearly, from its peak to 0 at the end of training."""

    depends_on_epochs: ClassVar[bool] = True


SCHEDULES = Choice.of(Constant, Exponential, Stepped, Cosine, Linear, default="cosine")
