"""Implements the multiclass task: one class for each image, by softmax and cross-entropy."""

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
        """Predicts the likeliest class, unless another class reaches its recall threshold."""
        if thresholds := self.rule.recall_thresholds:
            return {
                "probabilities": answers,
                "class_id": recall.predicted_classes(answers, thresholds),
            }
        return {"probabilities": answers, "class_id": arrays.argmax(answers)}

    def is_sure(self, decided: Decided) -> tf.Tensor:
        return self.confidence(decided) >= (self.rule.least_confidence or 0.0)

    def certainty(self, decided: Decided) -> np.ndarray:
        return self.confidence(decided)

    def heatmap_target(self, logits: tf.Tensor) -> tf.Tensor:
        """Returns the predicted class's logit minus the mean logit, which a softmax ignores."""
        class_ids = self.decide(self.activate(logits))["class_id"]
        return tf.gather(logits, class_ids, batch_dims=1) - tf.reduce_mean(logits, axis=1)

    def answers_differ(self, decided: Decided, other_decided: Decided) -> np.ndarray:
        return decided["class_id"] != other_decided["class_id"]

    def decode_litert_answer(self, indicators: np.ndarray) -> dict[str, np.ndarray]:
        return {"class_id": indicators.argmax(1)}

    def logits_of(self, answers: np.ndarray) -> np.ndarray:
        return np.log(np.maximum(answers, 1e-30)) * self.rule.temperature

    def confidence(self, decided: Decided) -> tf.Tensor:
        """Returns the probability of each image's predicted class."""
        is_predicted = decided["class_id"][:, None] == np.arange(self.width)
        return arrays.row_sum(decided["probabilities"] * arrays.cast(is_predicted, "float32"))


TASK = Multiclass
