"""Fits the multiclass task's temperature and thresholds to validation outputs."""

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
        rule = Rule()
        if options.calibrate:
            rule = Rule(self._fit_temperature(outputs))
        if targets := recall.targets_of(options.recall, self.task.class_names):
            rule = self._with_recall_thresholds(rule, outputs, targets)
        if options.precision:
            rule = self._with_confidence_threshold(rule, outputs, options.precision)
        return rule

    def judge(self, labels: np.ndarray, decided: Decided, options: Decision) -> Scores:
        is_correct = decided["class_id"] == labels
        accuracy = share(is_correct[decided["is_accepted"]])
        outcomes = {}
        if options.precision:
            outcomes["precision"] = {"value": accuracy, "target": options.precision}
        for target in recall.targets_of(options.recall, self.task.class_names):
            is_predicted = np.isin(decided["class_id"], target.classes)
            is_positive = self.is_positive(labels, target)
            outcomes[f"recall/{target.name}"] = recall.outcome(target, is_predicted, is_positive)
        return {"accuracy": accuracy, "targets": outcomes}

    def _fit_temperature(self, outputs: Outputs) -> float:
        scoring = MulticlassScoring(self.task)

        def loss(temperature: float) -> float:
            return scoring.by_example(outputs.scaled(1 / temperature)).losses.mean()

        return best_temperature(loss, scoring.errors(outputs))

    def _with_recall_thresholds(
        self, rule: Rule, outputs: Outputs, targets: list[recall.RecallTarget]
    ) -> Rule:
        """Adds a threshold for each recall target, and a refusal if the targets conflict."""
        probabilities = self._decide(rule, outputs)["probabilities"]
        fitted = recall.fit_thresholds(probabilities, outputs.labels, targets)
        warnings: list[str] = []
        for target in targets:
            positives = int(self.is_positive(outputs.labels, target).sum())
            warnings += recall.sample_size_warnings(target, positives)
        rule = rule._replace(recall_thresholds=fitted.thresholds, warnings=warnings)
        if fitted.all_targets_hold:
            return rule
        names = [target.name for target in targets]
        return rule._replace(
            refusal=f"decision.recall: this model confuses {listing(names)} too often to meet all "
            "of their recall targets at once. Lower one of the targets, or give the classes one "
            f"shared target, as in {recall.SEPARATOR.join(names[:2])}."
        )

    def _with_confidence_threshold(self, rule: Rule, outputs: Outputs, precision: float) -> Rule:
        """Adds the lowest confidence that guarantees `precision`, and a refusal if none does."""
        decided = self._decide(rule, outputs)
        ranking = Ranking(self.task.confidence(decided), decided["class_id"] == outputs.labels)
        rule = rule._replace(least_confidence=ranking.threshold_for_precision(precision))
        if rule.least_confidence != NEVER or rule.refusal:
            return rule
        return rule._replace(
            refusal=f"decision.precision: {ranking.explain_unmet_precision(precision)} Add "
            "validation data, or lower the target."
        )

    def _decide(self, rule: Rule, outputs: Outputs) -> Decided:
        """Returns the probabilities and classes under `rule`'s temperature and thresholds."""
        task = dataclasses.replace(self.task, rule=rule)
        return task.decide(task.activate(np.asarray(outputs.logits, "f4")))
