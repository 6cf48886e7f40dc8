"""The base class for a task's temperature and thresholds, fitted to validation outputs."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

import numpy as np

from classifier.config.tasks import Decision
from classifier.errors import UserError
from classifier.tasks.recall import Target, targets_of
from classifier.tasks.records import Decided, Outputs, Rule, Scores
from classifier.tasks.thresholds import fewest_for

if TYPE_CHECKING:
    from classifier.tasks.base import Task


class Calibration:
    """Fits a task's `Rule` to validation outputs, and checks the `decision` targets."""

    needs_rule: ClassVar[bool] = False  # even without a `decision` section

    def __init__(self, task: Task) -> None:
        self.task = task

    def check_targets(self, options: Decision, validation_labels: np.ndarray) -> None:
        """Refuses, before any training, targets that no model could meet on this data."""
        for target in targets_of(options.recall, self.task.class_names):
            if not self.is_positive(validation_labels, target).any():
                raise UserError(
                    f"decision.recall: the validation data has no image of {target.name}, so no "
                    "threshold can be fitted. Add some, or remove the target."
                )
        if not options.precision:
            return
        if (count := len(validation_labels)) < (fewest := fewest_for(options.precision)):
            raise UserError(
                f"decision.precision: {count:,} validation examples cannot assure "
                f"{options.precision:g}. That takes at least {fewest:,}. Add validation data, or "
                "lower the target."
            )

    def is_positive(self, labels: np.ndarray, target: Target) -> np.ndarray:
        """Returns whether each label is one that the recall target has to catch."""
        return np.isin(labels, target.classes)

    def fit_rule(self, outputs: Outputs, options: Decision) -> Rule:
        """To the validation outputs."""
        return Rule()

    def judge(self, labels: np.ndarray, decided: Decided, options: Decision) -> Scores:
        """Scores the answers where `decided["is_accepted"]`, and gives each target's value."""
        return {}
