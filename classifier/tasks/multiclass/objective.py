"""The multiclass task's training targets and loss."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from classifier.runtime.startup import tf
from classifier.tasks.objective import HeadProblem, Objective
from classifier.tasks.records import Decided

if TYPE_CHECKING:
    from classifier.tasks.multiclass import Multiclass

_UNEVEN = 5  # the commonest class over the median one


class MulticlassObjective(Objective):
    """A label is a class's index, and a target is each class's share of the image."""

    task: Multiclass
    step_metrics = ("accuracy", "top_5")
    survives_reframing = True

    def targets(self, labels: tf.Tensor) -> tf.Tensor:
        return tf.one_hot(labels, self.task.width)

    def loss(self, logits: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        if self.task.class_weights:
            targets = targets * tf.constant(self.task.class_weights)
        if share := self.task.label_smoothing:
            targets = (1 - share) * targets + share * tf.reduce_mean(targets, 1, keepdims=True)
        return -tf.reduce_sum(targets * tf.nn.log_softmax(logits), axis=1)

    def measure(self, logits: tf.Tensor, labels: tf.Tensor) -> list[tf.Tensor]:
        """Ties go as in argmax."""
        own = tf.reduce_sum(logits * tf.one_hot(labels, self.task.width), axis=1, keepdims=True)
        is_ahead = (logits > own) | (
            (logits == own) & (tf.range(self.task.width) < labels[:, None])
        )
        rank = tf.reduce_sum(tf.cast(is_ahead, tf.int32), axis=1)
        return [tf.cast(rank < top, tf.float32) for top in (1, 5)]

    def labels_of(self, decided: Decided) -> tf.Tensor:
        return tf.cast(decided["class_id"], tf.int32)

    def divergence(self, logits: tf.Tensor, teachers: tf.Tensor, temperature: float) -> tf.Tensor:
        own, theirs = (tf.nn.log_softmax(each / temperature) for each in (logits, teachers))
        return temperature**2 * tf.reduce_sum(tf.exp(theirs) * (theirs - own), axis=1)

    def pseudo_labels(self, logits: tf.Tensor, temperature: float | None) -> Sequence[tf.Tensor]:
        labels = tf.argmax(logits, axis=1, output_type=tf.int32)
        targets = tf.nn.softmax(logits / temperature) if temperature else self.targets(labels)
        return labels, targets, tf.reduce_max(logits, 1) - tf.reduce_min(logits, 1)

    def balanced_weights(self, labels: np.ndarray) -> Sequence[float]:
        counts = np.bincount(labels, minlength=self.task.width).tolist()
        return tuple(len(labels) / self.task.width / max(count, 1) for count in counts)

    def suggested_keys(self, labels: np.ndarray) -> dict[str, Any]:
        counts = np.sort(np.bincount(labels, minlength=self.task.width))
        if counts[-1] < _UNEVEN * counts[(len(counts) - 1) // 2]:
            return {}
        return {"model.loss.class_weights": "balanced", "evaluation.monitor": "balanced_accuracy"}

    def head_problem(self, labels: np.ndarray) -> HeadProblem:
        weights = np.array(self.task.class_weights or [1.0] * self.task.width)
        return HeadProblem("softmax", labels, weights, labels)
