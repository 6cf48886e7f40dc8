"""One class for each image: a softmax, and cross-entropy."""

from __future__ import annotations

import numpy as np

from classifier.runtime.startup import tf
from classifier.tasks import arrays, recall
from classifier.tasks.base import Task
from classifier.tasks.multiclass.calibration import MulticlassCalibration
from classifier.tasks.multiclass.objective import MulticlassObjective
from classifier.tasks.multiclass.presentation import MulticlassPresentation
from classifier.tasks.multiclass.scoring import MulticlassScoring
from classifier.tasks.records import Decided


class Multiclass(Task):
    """Turns logits into one class for each image."""

    objective_class = MulticlassObjective
    scoring_class = MulticlassScoring
    calibration_class = MulticlassCalibration
    presentation_class = MulticlassPresentation

    def activate(self, logits: tf.Tensor) -> tf.Tensor:
        return arrays.softmax(logits / self.rule.temperature)

    def decide(self, answers: tf.Tensor) -> dict[str, tf.Tensor]:
        """A class that reaches its threshold comes before any that is merely the likeliest."""
        if thresholds := self.rule.recall_thresholds:
            return {
                "probabilities": answers,
                "class_id": recall.answered_classes(answers, thresholds),
            }
        return {"probabilities": answers, "class_id": arrays.argmax(answers)}

    def is_sure(self, decided: Decided) -> tf.Tensor:
        return self.confidence(decided) >= (self.rule.least_confidence or 0.0)

    def evidence(self, logits: tf.Tensor) -> tf.Tensor:
        """The answered class's logit, less the mean one, which a softmax ignores."""
        answered = tf.gather(logits, self.decide(self.activate(logits))["class_id"], batch_dims=1)
        return answered - tf.reduce_mean(logits, axis=1)

    def differs(self, decided: Decided, others: Decided) -> np.ndarray:
        return decided["class_id"] != others["class_id"]

    def decided_from(self, marks: np.ndarray) -> dict[str, np.ndarray]:
        return {"class_id": marks.argmax(1)}

    def logits_of(self, answers: np.ndarray) -> np.ndarray:
        return np.log(np.maximum(answers, 1e-30)) * self.rule.temperature

    def confidence(self, decided: Decided) -> tf.Tensor:
        is_answered = decided["class_id"][:, None] == np.arange(self.width)
        return arrays.total(decided["probabilities"] * arrays.cast(is_answered, "float32"))


TASK = Multiclass
