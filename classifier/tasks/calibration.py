"""Defines `Calibration`, which fits a task's temperature and thresholds to validation data."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

import numpy as np

from classifier.config.tasks import Decision
from classifier.errors import UserError
from classifier.tasks.recall import RecallTarget, targets_of
from classifier.tasks.records import Decided, Outputs, Rule, Scores
from classifier.tasks.thresholds import min_examples_for

if TYPE_CHECKING:
    from classifier.tasks.base import Task


class Calibration:
    """Fits a task's `Rule` to validation outputs, and checks the `decision` targets."""

    # True if a rule is fitted even when the config has no `decision` section.
    needs_rule: ClassVar[bool] = False

    def __init__(self, task: Task) -> None:
        self.task = task

    def check_targets(self, options: Decision, validation_labels: np.ndarray) -> None:
        """Raises a UserError, before training, if no model could meet a target on this data."""
        for target in targets_of(options.recall, self.task.class_names):
            if not self.is_positive(validation_labels, target).any():
                raise UserError(
                    f"decision.recall: the validation data has no image of {target.name}, so no "
                    "threshold can be fitted. Add validation images of that class, or remove the "
                    "target."
                )
        if not options.precision:
            return
        count = len(validation_labels)
        min_count = min_examples_for(options.precision)
        if count < min_count:
            raise UserError(
                f"decision.precision: {count:,} validation examples are too few to guarantee a "
                f"precision of {options.precision:g}, which needs at least {min_count:,}. Add "
                "validation data, or lower the target."
            )

    def is_positive(self, labels: np.ndarray, target: RecallTarget) -> np.ndarray:
        """Tells, for each example, whether its label makes it a positive for the recall target."""
        return np.isin(labels, target.classes)

    def fit_rule(self, outputs: Outputs, options: Decision) -> Rule:
        """Fits the temperature and thresholds that `options` ask for to validation outputs.

        A target that cannot be met raises no error. It is reported in the rule's `refusal` or
        `warnings`.
        """
        return Rule()

    def judge(self, labels: np.ndarray, decided: Decided, options: Decision) -> Scores:
        """Scores the answers that were accepted, as marked by `decided["is_accepted"]`.

        The result has the main metric, which is None if no answer was accepted. Under `targets`,
        it may have the measured `value` and the `target` of each precision or recall target.
        """
        return {}
