"""Scores the accepted answers of the regression task, which has no thresholds to fit."""

from __future__ import annotations

import numpy as np

from classifier.config.tasks import Decision
from classifier.tasks.calibration import Calibration
from classifier.tasks.records import Decided, Scores


class RegressionCalibration(Calibration):
    """Measures the mean absolute error on the images that are not `unfamiliar`."""

    def judge(self, labels: np.ndarray, decided: Decided, options: Decision) -> Scores:
        errors = np.abs(decided["value"] - labels)[decided["is_accepted"]]
        return {self.task.main: float(errors.mean()) if errors.size else None}
