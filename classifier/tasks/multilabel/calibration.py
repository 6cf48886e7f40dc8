"""The multilabel task's temperature and thresholds, fitted to validation outputs."""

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

FEWEST_POSITIVES = 10  # of a tag in the validation data, for a threshold of its own


class MultilabelCalibration(Calibration):
    """Fits and checks the multilabel decision rule."""

    task: Multilabel
    needs_rule = True

    def is_positive(self, labels: np.ndarray, target: recall.Target) -> np.ndarray:
        if len(target.classes) > 1:
            raise UserError(
                f"decision.recall: {target.name} names several tags, and each tag has a threshold "
                "of its own. Give each its own target."
            )
        return labels[:, target.classes[0]] > 0

    def fit_rule(self, outputs: Outputs, options: Decision) -> Rule:
        def loss(temperature: float) -> float:
            return tag_losses(outputs.scaled(1 / temperature)).sum()

        temperature = (
            best_temperature(loss, self.task.scoring.errors(outputs)) if options.calibrate else 1.0
        )
        targets = {
            each.name: each for each in recall.targets_of(options.recall, self.task.class_names)
        }
        rankings = MultilabelScoring(self.task).rankings(outputs.scaled(1 / temperature))
        thresholds, warnings, unreached = [], list[str](), dict[str, str]()
        for name, ranking in zip(self.task.class_names, rankings, strict=True):
            if name in targets:
                thresholds.append(ranking.for_recall(targets[name].recall))
                warnings += recall.too_few(targets[name], ranking.all_hits)
            elif options.precision:
                thresholds.append(ranking.for_precision(options.precision))
                if thresholds[-1] == NEVER:
                    unreached[name] = ranking.why_no_precision(options.precision)
            else:
                thresholds.append(ranking.for_f1() if ranking.all_hits >= FEWEST_POSITIVES else 0.5)
        rule = Rule(temperature, thresholds, warnings=warnings)
        if not unreached:
            return rule
        first, why = next(iter(unreached.items()))
        reason = f"For {first}, {why} Add validation data, or lower the target."
        if len(unreached) + len(targets) == self.task.width:
            return rule._replace(refusal=f"decision.precision: no tag reaches it. {reason}")
        warning = f"decision.precision: these tags are never answered: {listing(unreached)}."
        return rule._replace(warnings=[*warnings, f"{warning} {reason}"])

    def judge(self, labels: np.ndarray, decided: Decided, options: Decision) -> Scores:
        said, is_accepted, targets = decided["is_present"], decided["is_accepted"], {}
        recalls = {
            each.name: each for each in recall.targets_of(options.recall, self.task.class_names)
        }
        for name, is_answered, marks in zip(self.task.class_names, said.T, labels.T, strict=True):
            is_known = marks >= 0
            if name in recalls:
                pair = (is_answered[is_known], marks[is_known] > 0)
                targets[f"recall/{name}"] = recall.outcome(recalls[name], *pair)
            elif options.precision:
                value = share(marks[is_answered & is_accepted & is_known])
                targets[f"precision/{name}"] = {"value": value, "target": options.precision}
        accepted = Outputs(labels, self.task.logits_of(decided["probabilities"])).subset(
            is_accepted
        )
        score = self.task.scoring.metrics(accepted)[self.task.main] if is_accepted.any() else None
        return {self.task.main: score, "targets": targets}
