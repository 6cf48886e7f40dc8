"""Implements knowledge distillation (Hinton et al. 2015).

The teacher sees the same augmented view of each image as the student (Beyer et al. 2022).
"""

import dataclasses

import numpy as np
import tensorflow as tf

from classifier.config.dataset import TrainDataset
from classifier.config.model import Distill
from classifier.data.batching.order import DataStage
from classifier.data.batching.pipeline import Batch
from classifier.data.examples import Examples, joined
from classifier.data.images.preprocessing import LUMA
from classifier.methods.base import Context, Method, Microbatch, Teacher
from classifier.optim.hooks import Weights


def has_fixed_views(dataset: TrainDataset) -> bool:
    """Tells whether training has no augmentation, so that an image looks the same in every epoch.

    The teacher's logits are then computed once, and come with each batch.
    """
    return dataset.augmenter.name == "none"


def pool_with_unlabelled(train: Examples, unlabelled: Examples) -> tuple[Examples, list[DataStage]]:
    """Joins labelled and unlabelled examples, and returns them with one stage that samples both.

    The unlabelled examples get blank labels, and are dealt out evenly to the training environments.
    """
    both = joined({"train_dataset": train, "unlabelled_dataset": unlabelled})
    labels = np.concatenate([train.labels, train.kind.blank(len(unlabelled), train.class_names)])
    environments = train.members()
    unlabelled_ids = np.arange(len(train), len(both))
    members = [
        np.concatenate([ids, unlabelled_ids[index :: len(environments)]])
        for index, ids in enumerate(environments)
    ]
    return dataclasses.replace(both, labels=labels), [DataStage(members)]


class Distillation(Method):
    """Blends the task's loss with the student's divergence from a frozen teacher.

    The teacher's weights are saved in the student's checkpoints, so a resume needs no other run.
    """

    def __init__(self, options: Distill, teacher: Teacher, context: Context) -> None:
        self.options = options
        self.teacher = teacher
        self.task = context.task
        self.needs_images = not teacher.has_precomputed_logits

    def variables(self) -> Weights:
        return {f"teacher/{name}": weight for name, weight in self.teacher.network.weights.items()}

    def prepare_batch(self, batch: Batch) -> Batch:
        """Adds the teacher's logits, and labels unlabelled images with the teacher's predictions.

        Those labels are used only for the training metrics, and not for the loss.
        """
        task = self.task
        labels = batch["labels"]
        if self.needs_images:
            logits = self._teacher_logits(batch["images"])
        else:
            logits = batch["teacher_logits"]
        is_labelled = tf.reduce_any(tf.not_equal(task.objective.targets(labels), 0), axis=1)
        is_labelled = tf.reshape(is_labelled, [-1] + [1] * (labels.shape.rank - 1))
        predicted_labels = task.objective.labels_of(task.decide(task.activate(logits)))
        labels = tf.where(is_labelled, labels, predicted_labels)
        return batch | {"teacher_logits": logits, "labels": labels}

    def losses(self, losses: tf.Tensor, microbatch: Microbatch) -> tf.Tensor:
        options = self.options
        divergence = self.task.objective.divergence(
            microbatch.logits, microbatch.batch["teacher_logits"], options.temperature
        )
        return (1 - options.weight) * losses + options.weight * divergence

    def _teacher_logits(self, images: tf.Tensor) -> tf.Tensor:
        """Runs the teacher on the student's images, converted to its own size and channels."""
        *size, channels = self.teacher.preprocessing.shape
        images = tf.cast(images, tf.float32)
        if list(images.shape[1:3]) != size:
            images = tf.image.resize(images, size)
        if images.shape[3] > channels:
            images = tf.reduce_sum(images * LUMA, axis=3, keepdims=True)
        images = self.teacher.preprocessing.normalize(images * tf.ones(channels))
        return self.teacher.network.infer(images, self.teacher.average_flips)
