"""Fits the multilabel task's temperature and thresholds to validation outputs."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from classifier.config.tasks import Decision
from classifier.errors import UserError, listing
from classifier.tasks import recall
from classifier.tasks.calibration import Calibration
from classifier.tasks.multilabel.scoring import MultilabelScoring, tag_losses
from classifier.tasks.records import Decided, Outputs, Rule, Scores
from classifier.tasks.thresholds import NEVER, best_temperature, share

if TYPE_CHECKING:
    from classifier.tasks.multilabel import Multilabel

_MIN_POSITIVES = 10  # a tag with fewer validation positives keeps the threshold of 0.5


class MultilabelCalibration(Calibration):
    """Fits and checks the multilabel decision rule."""

    task: Multilabel
    needs_rule = True

    def is_positive(self, labels: np.ndarray, target: recall.RecallTarget) -> np.ndarray:
        if len(target.classes) > 1:
            raise UserError(
                f"decision.recall: {target.name} names several tags, but each tag has its own "
                "threshold. Give each tag a separate target."
            )
        return labels[:, target.classes[0]] > 0

    def fit_rule(self, outputs: Outputs, options: Decision) -> Rule:
        """Fits a threshold for each tag.

        A tag's recall target comes first, then the precision target, and otherwise the best F1.
        """
        scoring = MultilabelScoring(self.task)

        def loss(temperature: float) -> float:
            return tag_losses(outputs.scaled(1 / temperature)).sum()

        temperature = best_temperature(loss, scoring.errors(outputs)) if options.calibrate else 1.0
        recall_targets = self._recall_targets(options)
        rankings = scoring.rankings(outputs.scaled(1 / temperature))
        thresholds = []
        warnings: list[str] = []
        unmet: dict[str, str] = {}  # why each tag misses the precision target
        for name, ranking in zip(self.task.class_names, rankings, strict=True):
            if name in recall_targets:
                threshold = ranking.threshold_for_recall(recall_targets[name].recall)
                warnings += recall.sample_size_warnings(recall_targets[name], ranking.positives)
            elif options.precision:
                threshold = ranking.threshold_for_precision(options.precision)
                if threshold == NEVER:
                    unmet[name] = ranking.explain_unmet_precision(options.precision)
            elif ranking.positives >= _MIN_POSITIVES:
                threshold = ranking.threshold_for_f1()
            else:
                threshold = 0.5
            thresholds.append(threshold)
        rule = Rule(temperature, thresholds, warnings=warnings)
        if not unmet:
            return rule
        first_tag, explanation = next(iter(unmet.items()))
        advice = f"For {first_tag}, {explanation} Add validation data, or lower the target."
        if len(unmet) + len(recall_targets) == self.task.width:
            return rule._replace(refusal=f"decision.precision: no tag reaches the target. {advice}")
        warning = (
            "decision.precision: these tags miss the target, so they are never answered: "
            f"{listing(unmet)}. {advice}"
        )
        return rule._replace(warnings=[*warnings, warning])

    def judge(self, labels: np.ndarray, decided: Decided, options: Decision) -> Scores:
        task = self.task
        is_accepted = decided["is_accepted"]
        recall_targets = self._recall_targets(options)
        outcomes = {}
        columns = zip(task.class_names, decided["is_present"].T, labels.T, strict=True)
        for name, is_predicted, tag_labels in columns:
            is_known = tag_labels >= 0
            if name in recall_targets:
                outcomes[f"recall/{name}"] = recall.outcome(
                    recall_targets[name], is_predicted[is_known], tag_labels[is_known] > 0
                )
            elif options.precision:
                precision = share(tag_labels[is_predicted & is_accepted & is_known])
                outcomes[f"precision/{name}"] = {"value": precision, "target": options.precision}
        logits = task.logits_of(decided["probabilities"])
        accepted = Outputs(labels, logits).subset(is_accepted)
        score = task.scoring.metrics(accepted)[task.main] if is_accepted.any() else None
        return {task.main: score, "targets": outcomes}

    def _recall_targets(self, options: Decision) -> dict[str, recall.RecallTarget]:
        """Returns the recall targets, keyed by tag name."""
        targets = recall.targets_of(options.recall, self.task.class_names)
        return {target.name: target for target in targets}
