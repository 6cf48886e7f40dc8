"""Implements dynamic loss scaling, which keeps float16 gradients from underflowing to zero."""

import tensorflow as tf

GROWTH_STEPS = 2000


class LossScale:
    """Holds the factor by which the loss is multiplied.

    Unless it is `fixed`, the scale halves at an overflow, and doubles after `GROWTH_STEPS` steps
    without an overflow.
    """

    def __init__(self, fixed: float | None = None) -> None:
        self.fixed = fixed
        self.scale = tf.Variable(fixed or 2.0**15, trainable=False)
        self.good_steps = tf.Variable(0, dtype=tf.int64, trainable=False)

    def variables(self) -> dict[str, tf.Variable]:
        if self.fixed:
            return {}
        return {"loss_scale/scale": self.scale, "loss_scale/good_steps": self.good_steps}

    def adjust(self, is_finite: tf.Tensor) -> None:
        """Updates the scale after a step.

        `is_finite` says whether the step's gradients were finite.
        """
        if self.fixed:
            return
        good_steps = tf.where(is_finite, self.good_steps + 1, tf.zeros([], tf.int64))
        factor = tf.where(is_finite, tf.where(good_steps >= GROWTH_STEPS, 2.0, 1.0), 0.5)
        self.scale.assign(tf.clip_by_value(self.scale * factor, 1.0, 2.0**24))
        self.good_steps.assign(good_steps % GROWTH_STEPS)
