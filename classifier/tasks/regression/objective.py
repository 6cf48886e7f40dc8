"""Defines the regression task's training targets and loss."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from classifier.data.labels import NUMBERS
from classifier.runtime.startup import tf
from classifier.tasks.objective import HeadProblem, Objective

if TYPE_CHECKING:
    from classifier.tasks.regression import Regression


class RegressionObjective(Objective):
    """Computes the squared error of standardised values.

    A target row has every standardised value multiplied by its weight, followed by the weights.
    Before mixing, a weight is 1 for a known value and 0 for a missing value.
    """

    task: Regression
    step_metrics = ("mean_absolute_error",)

    def statistics_of(self, labels: np.ndarray) -> dict[str, list[float]]:
        deviations = np.where(np.ptp(labels, axis=0) > 0, labels.std(0), 1)
        statistics = {
            "mean": labels.mean(0),
            "deviation": deviations,
            "median": np.median(labels, 0),
        }
        return {name: values.tolist() for name, values in statistics.items()}

    def suggested_keys(self, labels: np.ndarray) -> dict[str, Any]:
        """Suggests monitoring r2 if there are several targets.

        The targets may have different units, and the largest would dominate the absolute error.
        """
        return {"evaluation.monitor": "r2"} if self.task.width > 1 else {}

    def head_problem(self, labels: np.ndarray) -> HeadProblem:
        targets = self.task.logits_of(labels).astype("f4")
        weights = np.ones(self.task.width)
        return HeadProblem("squared_error", targets, weights, NUMBERS.strata(labels))

    def targets(self, labels: tf.Tensor) -> tf.Tensor:
        is_known = tf.math.is_finite(labels)
        mean = self.task.float32_statistic("mean")
        deviation = self.task.float32_statistic("deviation")
        values = (labels - mean) / deviation
        return tf.concat([tf.where(is_known, values, 0.0), tf.cast(is_known, tf.float32)], 1)

    def loss(self, logits: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        weighted_values, weights = tf.split(targets, 2, axis=1)
        values = weighted_values / tf.maximum(weights, 1e-12)
        return tf.reduce_mean(weights * tf.square(logits - values), 1)

    def measure(self, logits: tf.Tensor, labels: tf.Tensor) -> list[tf.Tensor]:
        return [tf.reduce_mean(tf.abs(self.task.activate(logits) - labels), 1)]

    def divergence(
        self, logits: tf.Tensor, teacher_logits: tf.Tensor, temperature: float
    ) -> tf.Tensor:
        """Returns the squared difference: the KL divergence of two Gaussians of variance 1/2."""
        return tf.reduce_mean(tf.square(logits - teacher_logits), axis=1)
