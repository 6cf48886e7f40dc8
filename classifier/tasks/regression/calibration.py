"""The regression task's temperature and thresholds, fitted to validation outputs."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from classifier.config.tasks import Decision
from classifier.tasks.calibration import Calibration
from classifier.tasks.records import Decided, Scores

if TYPE_CHECKING:
    from classifier.tasks.regression import Regression


class RegressionCalibration(Calibration):
    """Fits and checks the regression decision rule."""

    task: Regression

    def judge(self, labels: np.ndarray, decided: Decided, options: Decision) -> Scores:
        errors = np.abs(decided["value"] - labels)[decided["is_accepted"]]
        return {self.task.main: float(errors.mean()) if errors.size else None}
