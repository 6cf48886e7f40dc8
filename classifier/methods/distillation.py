"""Distillation (Hinton et al. 2015), on the student's own view of an image (Beyer et al. 2022)."""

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
    """Then the teacher's logits are computed once, and come with the batch."""
    return dataset.augmenter.name == "none"


def in_one_pool(train: Examples, unlabelled: Examples) -> tuple[Examples, list[DataStage]]:
    """Both as one set for the pipeline. The training environments share the unlabelled images."""
    both = joined({"train_dataset": train, "unlabelled_dataset": unlabelled})
    labels = np.concatenate([train.labels, train.kind.blank(len(unlabelled), train.class_names)])
    sets, others = train.members(), np.arange(len(train), len(both))
    members = [np.concatenate([ids, others[n :: len(sets)]]) for n, ids in enumerate(sets)]
    return dataclasses.replace(both, labels=labels), [DataStage(members)]


class Distillation(Method):
    """Blends the task's loss with the divergence from a frozen teacher, which is in the state."""

    def __init__(self, options: Distill, teacher: Teacher, context: Context) -> None:
        self.options, self.teacher, self.task = options, teacher, context.task
        self.needs_images = not teacher.is_asked_once

    def variables(self) -> Weights:
        return {f"teacher/{name}": weight for name, weight in self.teacher.network.weights.items()}

    def prepare_batch(self, batch: Batch) -> Batch:
        """An unlabelled image's training metrics are against the teacher's answer."""
        task, labels = self.task, batch["labels"]
        logits = self._logits(batch["images"]) if self.needs_images else batch["teacher_logits"]
        is_labelled = tf.reduce_any(tf.not_equal(task.objective.targets(labels), 0), axis=1)
        is_labelled = tf.reshape(is_labelled, [-1] + [1] * (labels.shape.rank - 1))
        labels = tf.where(
            is_labelled, labels, task.objective.labels_of(task.decide(task.activate(logits)))
        )
        return batch | {"teacher_logits": logits, "labels": labels}

    def losses(self, losses: tf.Tensor, microbatch: Microbatch) -> tf.Tensor:
        teachers, options = microbatch.batch["teacher_logits"], self.options
        divergence = self.task.objective.divergence(
            microbatch.logits, teachers, options.temperature
        )
        return (1 - options.weight) * losses + options.weight * divergence

    def _logits(self, images: tf.Tensor) -> tf.Tensor:
        *size, channels = self.teacher.preprocessing.shape
        images = tf.cast(images, tf.float32)
        if list(images.shape[1:3]) != size:
            images = tf.image.resize(images, size)
        if images.shape[3] > channels:
            images = tf.reduce_sum(images * LUMA, axis=3, keepdims=True)
        images = self.teacher.preprocessing.normalize(images * tf.ones(channels))
        return self.teacher.network.infer(images, self.teacher.average_flips)
