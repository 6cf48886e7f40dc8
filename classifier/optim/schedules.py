"""Implements learning-rate schedules, which map the number of updates made to the next rate."""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from classifier.config import optimizer as config
from classifier.config.timeline import Timeline


def make_schedule(
    options: config.Schedule, timeline: Timeline, batch: int
) -> Callable[[tf.Tensor], tf.Tensor]:
    """Returns a function from the step to the learning rate, including the warm-up.

    `batch` is the global batch size, by which `scale_by_batch_size` scales the peak rate.
    """
    assert options.initial_lr is not None
    peak = options.initial_lr * (
        options.scale_by_batch_size * batch if options.scale_by_batch_size else 1
    )
    warmup_lr = getattr(options, "warmup_lr", None)
    warmup_target = peak if warmup_lr is None else warmup_lr
    warmup_steps = float(timeline.steps(options.warmup_epochs))

    def rate(step: tf.Tensor) -> tf.Tensor:
        step = tf.cast(step, tf.int64)
        factor = _DECAYS[options.name](options, timeline, step)
        if warmup_steps:
            is_warming_up = step < timeline.first_step_at(options.warmup_epochs)
            warmup_rate = warmup_target * (tf.cast(step, tf.float32) / warmup_steps)
            return tf.where(is_warming_up, warmup_rate, peak * factor)
        return peak * factor

    return rate


def _constant(options: config.Schedule, timeline: Timeline, step: tf.Tensor) -> tf.Tensor:
    return tf.constant(1.0)


def _exponential(options: config.Exponential, timeline: Timeline, step: tf.Tensor) -> tf.Tensor:
    period = timeline.steps(options.decay_epochs or 0)
    if not period:
        return tf.constant(1.0)
    if options.staircase:  # Integer arithmetic ensures that no drop comes a step late.
        periods = tf.cast(step * period.denominator // period.numerator, tf.float32)
    else:
        periods = tf.cast(step, tf.float32) / float(period)
    return tf.exp(periods * math.log(options.decay_rate))


def _stepped(options: config.Stepped, timeline: Timeline, step: tf.Tensor) -> tf.Tensor:
    boundaries = tf.constant(
        [timeline.first_step_at(epoch) for epoch in options.boundaries], tf.int64
    )
    boundaries_passed = tf.reduce_sum(tf.cast(boundaries <= step, tf.int32))
    return tf.gather(tf.constant(options.multipliers, tf.float32), boundaries_passed)


def _linear(options: config.Schedule, timeline: Timeline, step: tf.Tensor) -> tf.Tensor:
    decay_steps = timeline.total_steps - timeline.steps(options.warmup_epochs)
    return tf.cast(timeline.total_steps - step, tf.float32) / float(
        decay_steps if decay_steps > 0 else 1
    )


def _cosine(options: config.Schedule, timeline: Timeline, step: tf.Tensor) -> tf.Tensor:
    # This equals (1 + cos(pi x)) / 2, but loses no precision near the end of the schedule.
    return tf.sin(math.pi / 2 * _linear(options, timeline, step)) ** 2


_DECAYS: dict[str, Callable[[Any, Timeline, tf.Tensor], tf.Tensor]] = {
    "constant": _constant,
    "exponential": _exponential,
    "stepped": _stepped,
    "linear": _linear,
    "cosine": _cosine,
}
