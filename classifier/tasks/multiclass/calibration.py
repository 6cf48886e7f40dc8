"""The multiclass task's temperature and thresholds, fitted to validation outputs."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from classifier.config.tasks import Decision
from classifier.errors import listing
from classifier.tasks import recall
from classifier.tasks.calibration import Calibration
from classifier.tasks.multiclass.scoring import MulticlassScoring
from classifier.tasks.records import Decided, Outputs, Rule, Scores
from classifier.tasks.thresholds import NEVER, Ranking, best_temperature, share

if TYPE_CHECKING:
    from classifier.tasks.multiclass import Multiclass


class MulticlassCalibration(Calibration):
    """Fits and checks the multiclass decision rule."""

    task: Multiclass

    def fit_rule(self, outputs: Outputs, options: Decision) -> Rule:
        labels, rule = outputs.labels, Rule()

        def decided() -> Decided:
            task = dataclasses.replace(self.task, rule=rule)
            return task.decide(task.activate(np.asarray(outputs.logits, "f4")))

        def loss(temperature: float) -> float:
            return (
                MulticlassScoring(self.task)
                .by_example(outputs.scaled(1 / temperature))
                .losses.mean()
            )

        if options.calibrate:
            rule = Rule(best_temperature(loss, self.task.scoring.errors(outputs)))
        if targets := recall.targets_of(options.recall, self.task.class_names):
            thresholds, all_hold = recall.fit_together(decided()["probabilities"], labels, targets)
            counts = ((each, int(self.is_positive(labels, each).sum())) for each in targets)
            warned = [line for pair in counts for line in recall.too_few(*pair)]
            rule = rule._replace(recall_thresholds=thresholds, warnings=warned)
            if not all_hold:
                names = [each.name for each in targets]
                rule = rule._replace(
                    refusal=f"decision.recall: this model confuses {listing(names)} too often for "
                    "their targets to hold at once. Lower one, or give them one target together, "
                    f"as in {recall.SEPARATOR.join(names[:2])}."
                )
        if options.precision:
            found = decided()
            ranking = Ranking(self.task.confidence(found), found["class_id"] == labels)
            rule = rule._replace(least_confidence=ranking.for_precision(options.precision))
            if rule.least_confidence == NEVER:
                why = ranking.why_no_precision(options.precision)
                fix = "Add validation data, or lower the target."
                rule = rule._replace(refusal=rule.refusal or f"decision.precision: {why} {fix}")
        return rule

    def judge(self, labels: np.ndarray, decided: Decided, options: Decision) -> Scores:
        is_right = decided["class_id"] == labels
        scores: Scores = {"accuracy": share(is_right[decided["is_accepted"]])}
        targets = {}
        if options.precision:
            targets["precision"] = {"value": scores["accuracy"], "target": options.precision}
        for target in recall.targets_of(options.recall, self.task.class_names):
            is_answered = np.isin(decided["class_id"], target.classes)
            is_positive = self.is_positive(labels, target)
            targets[f"recall/{target.name}"] = recall.outcome(target, is_answered, is_positive)
        return scores | {"targets": targets}
