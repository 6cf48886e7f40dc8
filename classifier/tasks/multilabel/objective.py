"""The multilabel task's training targets and loss."""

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
    """A target has each tag's mass of yes, and then of no. An unknown one has neither."""

    task: Multilabel

    def balanced_weights(self, labels: np.ndarray) -> Sequence[float]:
        have, lack = (np.maximum((labels == mark).sum(0), 1) for mark in (1, 0))
        return tuple((lack / have).tolist())

    def head_problem(self, labels: np.ndarray) -> HeadProblem:
        weights = np.array(self.task.class_weights or [1.0] * self.task.width)
        return HeadProblem("sigmoids", labels, weights, TAGS.strata(labels))

    def targets(self, labels: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.concat([labels > 0, tf.equal(labels, 0)], 1), tf.float32)

    def loss(self, logits: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        have, lack = tf.split(targets, 2, axis=1)
        if self.task.label_smoothing:
            moved = self.task.label_smoothing / 2 * (have - lack)
            have, lack = have - moved, lack + moved
        if self.task.class_weights:
            have *= tf.constant(self.task.class_weights)
        return tf.reduce_mean(have * tf.nn.softplus(-logits) + lack * tf.nn.softplus(logits), 1)

    def labels_of(self, decided: Decided) -> tf.Tensor:
        return tf.cast(decided["is_present"], tf.float32)

    def divergence(self, logits: tf.Tensor, teachers: tf.Tensor, temperature: float) -> tf.Tensor:
        """The mean over the tags."""
        own, theirs = logits / temperature, teachers / temperature
        terms = tf.sigmoid(theirs) * (theirs - own) + tf.nn.softplus(own) - tf.nn.softplus(theirs)
        return temperature**2 * tf.reduce_mean(terms, axis=1)
