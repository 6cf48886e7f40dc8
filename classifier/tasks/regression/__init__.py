"""Numbers for each image. The network learns them standardised, by their squared error."""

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

    def evidence(self, logits: tf.Tensor) -> tf.Tensor:
        """The distance from the mean, of the target that is farthest from it."""
        return tf.reduce_max(tf.abs(logits), axis=1)

    def logits_of(self, answers: np.ndarray) -> np.ndarray:
        return (answers - self.statistic("mean")) / self.statistic("deviation")

    def distance(self, answers: np.ndarray, others: np.ndarray) -> float:
        """In deviations, beyond the last digit of float32."""
        gaps = np.abs(np.subtract(answers, others)) - np.abs(np.spacing(others))
        return float(np.maximum(gaps / self.statistic("deviation"), 0).max())

    def differs(self, decided: Decided, others: Decided) -> np.ndarray:
        """Numbers count as different if they are a tenth of the labels' deviation apart."""
        gaps = np.abs(decided["value"] - others["value"]) / self.statistic("deviation")
        return gaps.max(1) > 0.1

    def statistic(self, name: str) -> np.ndarray:
        assert self.statistics
        return np.array(self.statistics[name])

    def float32_statistic(self, name: str) -> np.ndarray:
        return np.array(self.statistic(name), "f4")


TASK = Regression
