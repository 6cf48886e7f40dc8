"""The regression task's training targets and loss."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from classifier.data.labels import NUMBERS
from classifier.runtime.startup import tf
from classifier.tasks.objective import HeadProblem, Objective

if TYPE_CHECKING:
    from classifier.tasks.regression import Regression


class RegressionObjective(Objective):
    """A target has each standardised number times its mass, and then the masses."""

    task: Regression
    step_metrics = ("mean_absolute_error",)

    def statistics_of(self, labels: np.ndarray) -> dict[str, list[float]]:
        deviations = np.where(np.ptp(labels, axis=0) > 0, labels.std(0), 1)
        found = {"mean": labels.mean(0), "deviation": deviations, "median": np.median(labels, 0)}
        return {name: values.tolist() for name, values in found.items()}

    def suggested_keys(self, labels: np.ndarray) -> dict[str, Any]:
        """Of errors in different units, the largest would decide alone."""
        return {"evaluation.monitor": "r2"} if self.task.width > 1 else {}

    def head_problem(self, labels: np.ndarray) -> HeadProblem:
        y, strata = self.task.logits_of(labels).astype("f4"), NUMBERS.strata(labels)
        return HeadProblem("squared_error", y, np.ones(self.task.width), strata)

    def targets(self, labels: tf.Tensor) -> tf.Tensor:
        is_known = tf.math.is_finite(labels)
        values = (labels - self.task.float32_statistic("mean")) / self.task.float32_statistic(
            "deviation"
        )
        return tf.concat([tf.where(is_known, values, 0.0), tf.cast(is_known, tf.float32)], 1)

    def loss(self, logits: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        values, masses = tf.split(targets, 2, axis=1)
        return tf.reduce_mean(masses * tf.square(logits - values / tf.maximum(masses, 1e-12)), 1)

    def measure(self, logits: tf.Tensor, labels: tf.Tensor) -> list[tf.Tensor]:
        return [tf.reduce_mean(tf.abs(self.task.activate(logits) - labels), 1)]

    def divergence(self, logits: tf.Tensor, teachers: tf.Tensor, temperature: float) -> tf.Tensor:
        """The squared difference, which is that of two normal distributions of variance 1/2."""
        return tf.reduce_mean(tf.square(logits - teachers), axis=1)
