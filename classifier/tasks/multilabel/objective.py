"""Defines the multilabel task's training targets and loss."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from classifier.data.labels import TAGS
from classifier.runtime.startup import tf
from classifier.tasks.objective import HeadProblem, Objective
from classifier.tasks.records import Decided

if TYPE_CHECKING:
    from classifier.tasks.multilabel import Multilabel


class MultilabelObjective(Objective):
    """Computes binary cross-entropy, averaged over the tags.

    A label row has 1, 0 or -1 (unknown) for each tag. A target row has every tag's positive weight,
    followed by every tag's negative weight. Both weights are 0 for an unknown tag.
    """

    task: Multilabel

    def balanced_weights(self, labels: np.ndarray) -> Sequence[float]:
        """Returns each tag's ratio of negatives to positives, as the weight of its positives."""
        positives = np.maximum((labels == 1).sum(0), 1)
        negatives = np.maximum((labels == 0).sum(0), 1)
        return tuple((negatives / positives).tolist())

    def head_problem(self, labels: np.ndarray) -> HeadProblem:
        weights = np.array(self.task.class_weights or [1.0] * self.task.width)
        return HeadProblem("sigmoids", labels, weights, TAGS.strata(labels))

    def targets(self, labels: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.concat([labels > 0, tf.equal(labels, 0)], 1), tf.float32)

    def loss(self, logits: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        positive, negative = tf.split(targets, 2, axis=1)
        if self.task.label_smoothing:
            shift = self.task.label_smoothing / 2 * (positive - negative)
            positive = positive - shift
            negative = negative + shift
        if self.task.class_weights:
            positive *= tf.constant(self.task.class_weights)
        losses = positive * tf.nn.softplus(-logits) + negative * tf.nn.softplus(logits)
        return tf.reduce_mean(losses, 1)

    def labels_of(self, decided: Decided) -> tf.Tensor:
        return tf.cast(decided["is_present"], tf.float32)

    def divergence(
        self, logits: tf.Tensor, teacher_logits: tf.Tensor, temperature: float
    ) -> tf.Tensor:
        """Returns T^2 x the binary KL divergence, averaged over the tags."""
        student = logits / temperature
        teacher = teacher_logits / temperature
        terms = (
            tf.sigmoid(teacher) * (teacher - student)
            + tf.nn.softplus(student)
            - tf.nn.softplus(teacher)
        )
        return temperature**2 * tf.reduce_mean(terms, axis=1)
