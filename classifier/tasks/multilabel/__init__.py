"""Implements the multilabel task: any number of tags for each image, each with its own sigmoid."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy.special import logit

from classifier.runtime.startup import tf
from classifier.tasks import arrays
from classifier.tasks.base import Task
from classifier.tasks.multilabel.calibration import MultilabelCalibration
from classifier.tasks.multilabel.objective import MultilabelObjective
from classifier.tasks.multilabel.presentation import MultilabelPresentation
from classifier.tasks.multilabel.scoring import MultilabelScoring
from classifier.tasks.records import Decided


class Multilabel(Task):
    """Turns logits into tags for each image."""

    objective_class = MultilabelObjective
    scoring_class = MultilabelScoring
    calibration_class = MultilabelCalibration
    presentation_class = MultilabelPresentation

    @property
    def thresholds(self) -> Sequence[float]:
        """Returns each tag's probability threshold, which is 0.5 until a rule is fitted."""
        return self.rule.thresholds or [0.5] * self.width

    def activate(self, logits: tf.Tensor) -> tf.Tensor:
        return arrays.sigmoid(logits / self.rule.temperature)

    def decide(self, answers: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"probabilities": answers, "is_present": answers >= np.array(self.thresholds, "f4")}

    def certainty(self, decided: Decided) -> np.ndarray:
        """Returns the certainty of each image's least certain tag."""
        probabilities = decided["probabilities"]
        return np.maximum(probabilities, 1 - probabilities).min(1)

    def logits_of(self, answers: np.ndarray) -> np.ndarray:
        return logit(np.clip(answers.astype(float), 1e-30, 1 - 1e-9)) * self.rule.temperature

    def answers_differ(self, decided: Decided, other_decided: Decided) -> np.ndarray:
        return (decided["is_present"] != other_decided["is_present"]).any(1)

    def decode_litert_answer(self, indicators: np.ndarray) -> dict[str, np.ndarray]:
        return {"is_present": indicators > 0.5}


TASK = Multilabel
