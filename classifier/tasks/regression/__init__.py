"""Implements the regression task: one or more numbers for each image.

The network predicts standardised values, and is trained on their squared error.
"""

from __future__ import annotations

import numpy as np

from classifier.runtime.startup import tf
from classifier.tasks.base import Task
from classifier.tasks.records import Decided
from classifier.tasks.regression.calibration import RegressionCalibration
from classifier.tasks.regression.objective import RegressionObjective
from classifier.tasks.regression.presentation import RegressionPresentation
from classifier.tasks.regression.scoring import RegressionScoring


class Regression(Task):
    """Turns logits into numbers for each image."""

    objective_class = RegressionObjective
    scoring_class = RegressionScoring
    calibration_class = RegressionCalibration
    presentation_class = RegressionPresentation
    answer_name = "value"

    def activate(self, logits: tf.Tensor) -> tf.Tensor:
        return logits * self.float32_statistic("deviation") + self.float32_statistic("mean")

    def heatmap_target(self, logits: tf.Tensor) -> tf.Tensor:
        """Returns how far the most extreme prediction is from its mean, in standard deviations."""
        return tf.reduce_max(tf.abs(logits), axis=1)

    def logits_of(self, answers: np.ndarray) -> np.ndarray:
        return (answers - self.statistic("mean")) / self.statistic("deviation")

    def max_difference(self, answers: np.ndarray, other_answers: np.ndarray) -> float:
        """Returns the largest difference in standard deviations, ignoring float32's last digit."""
        gaps = np.abs(np.subtract(answers, other_answers)) - np.abs(np.spacing(other_answers))
        return float(np.maximum(gaps / self.statistic("deviation"), 0).max())

    def answers_differ(self, decided: Decided, other_decided: Decided) -> np.ndarray:
        """Counts values as different if they are over a tenth of a standard deviation apart."""
        gaps = np.abs(decided["value"] - other_decided["value"]) / self.statistic("deviation")
        return gaps.max(1) > 0.1

    def statistic(self, name: str) -> np.ndarray:
        """Returns the training labels' `mean`, `deviation` or `median`, for each target."""
        assert self.statistics
        return np.array(self.statistics[name])

    def float32_statistic(self, name: str) -> np.ndarray:
        return np.array(self.statistic(name), "f4")


TASK = Regression
