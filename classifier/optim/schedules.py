"""Learning-rate schedules: the rate of the next update, from the number of updates made."""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from classifier.config import optimizer as config
from classifier.config.timeline import Timeline


def make_schedule(
    options: config.Schedule, timeline: Timeline, batch: int
) -> Callable[[tf.Tensor], tf.Tensor]:
    """`batch` is the global batch that the peak is scaled by."""
    assert options.initial_lr is not None
    peak = options.initial_lr * (
        options.scale_by_batch_size * batch if options.scale_by_batch_size else 1
    )
    stated = getattr(options, "warmup_lr", None)
    target = peak if stated is None else stated
    warmup_steps = float(timeline.steps(options.warmup_epochs))

    def rate(step: tf.Tensor) -> tf.Tensor:
        step = tf.cast(step, tf.int64)
        factor = _DECAYS[options.name](options, timeline, step)
        if warmup_steps:
            is_warming = step < timeline.first_step_at(options.warmup_epochs)
            rising = target * (tf.cast(step, tf.float32) / warmup_steps)
            return tf.where(is_warming, rising, peak * factor)
        return peak * factor

    return rate


def _constant(options: config.Schedule, timeline: Timeline, step: tf.Tensor) -> tf.Tensor:
    return tf.constant(1.0)


def _exponential(options: config.Exponential, timeline: Timeline, step: tf.Tensor) -> tf.Tensor:
    period = timeline.steps(options.decay_epochs or 0)
    if not period:
        return tf.constant(1.0)
    if options.staircase:  # in whole numbers, so that a jump is never a step late
        periods = tf.cast(step * period.denominator // period.numerator, tf.float32)
    else:
        periods = tf.cast(step, tf.float32) / float(period)
    return tf.exp(periods * math.log(options.decay_rate))


def _stepped(options: config.Stepped, timeline: Timeline, step: tf.Tensor) -> tf.Tensor:
    boundaries = tf.constant([timeline.first_step_at(b) for b in options.boundaries], tf.int64)
    passed = tf.reduce_sum(tf.cast(boundaries <= step, tf.int32))
    return tf.gather(tf.constant(options.multipliers, tf.float32), passed)


def _linear(options: config.Schedule, timeline: Timeline, step: tf.Tensor) -> tf.Tensor:
    span = timeline.total_steps - timeline.steps(options.warmup_epochs)
    return tf.cast(timeline.total_steps - step, tf.float32) / float(span if span > 0 else 1)


def _cosine(options: config.Schedule, timeline: Timeline, step: tf.Tensor) -> tf.Tensor:
    # (1 + cos(pi x)) / 2, in the form that keeps its digits near the end.
    return tf.sin(math.pi / 2 * _linear(options, timeline, step)) ** 2


_DECAYS: dict[str, Callable[[Any, Timeline, tf.Tensor], tf.Tensor]] = {
    "constant": _constant,
    "exponential": _exponential,
    "stepped": _stepped,
    "linear": _linear,
    "cosine": _cosine,
}
