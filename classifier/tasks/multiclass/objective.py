"""Defines the multiclass task's training targets and loss."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from classifier.runtime.startup import tf
from classifier.tasks.objective import HeadProblem, Objective, PseudoLabels
from classifier.tasks.records import Decided

if TYPE_CHECKING:
    from classifier.tasks.multiclass import Multiclass

# Classes count as imbalanced when the largest is at least this many times the median class size.
_IMBALANCE_RATIO = 3


class MulticlassObjective(Objective):
    """Computes softmax cross-entropy.

    A label is a class index. A target row has each class's weight, and is one-hot before mixing.
    """

    task: Multiclass
    step_metrics = ("accuracy", "top_5")
    labels_survive_cropping = True

    def targets(self, labels: tf.Tensor) -> tf.Tensor:
        return tf.one_hot(labels, self.task.width)

    def loss(self, logits: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        if self.task.class_weights:
            targets = targets * tf.constant(self.task.class_weights)
        if smoothing := self.task.label_smoothing:
            targets = (1 - smoothing) * targets + smoothing * tf.reduce_mean(
                targets, 1, keepdims=True
            )
        return -tf.reduce_sum(targets * tf.nn.log_softmax(logits), axis=1)

    def measure(self, logits: tf.Tensor, labels: tf.Tensor) -> list[tf.Tensor]:
        """Returns top-1 and top-5 correctness. As in argmax, the lower index wins a tie."""
        width = self.task.width
        label_logit = tf.reduce_sum(logits * tf.one_hot(labels, width), axis=1, keepdims=True)
        is_higher = logits > label_logit
        wins_tie = (logits == label_logit) & (tf.range(width) < labels[:, None])
        is_ahead = is_higher | wins_tie
        rank = tf.reduce_sum(tf.cast(is_ahead, tf.int32), axis=1)
        return [tf.cast(rank < top, tf.float32) for top in (1, 5)]

    def labels_of(self, decided: Decided) -> tf.Tensor:
        return tf.cast(decided["class_id"], tf.int32)

    def divergence(
        self, logits: tf.Tensor, teacher_logits: tf.Tensor, temperature: float
    ) -> tf.Tensor:
        log_student = tf.nn.log_softmax(logits / temperature)
        log_teacher = tf.nn.log_softmax(teacher_logits / temperature)
        terms = tf.exp(log_teacher) * (log_teacher - log_student)
        return temperature**2 * tf.reduce_sum(terms, axis=1)

    def pseudo_labels(self, logits: tf.Tensor, temperature: float | None) -> PseudoLabels:
        """Labels each image with its likeliest class. The range of its logits is the confidence."""
        labels = tf.argmax(logits, axis=1, output_type=tf.int32)
        targets = tf.nn.softmax(logits / temperature) if temperature else self.targets(labels)
        return PseudoLabels(labels, targets, tf.reduce_max(logits, 1) - tf.reduce_min(logits, 1))

    def balanced_weights(self, labels: np.ndarray) -> Sequence[float]:
        counts = np.bincount(labels, minlength=self.task.width).tolist()
        return tuple(len(labels) / self.task.width / max(count, 1) for count in counts)

    def is_uneven(self, labels: np.ndarray) -> bool:
        counts = np.sort(np.bincount(labels, minlength=self.task.width))
        return bool(counts[-1] >= _IMBALANCE_RATIO * counts[(len(counts) - 1) // 2])

    def head_problem(self, labels: np.ndarray) -> HeadProblem:
        weights = np.array(self.task.class_weights or [1.0] * self.task.width)
        return HeadProblem("softmax", labels, weights, labels)
