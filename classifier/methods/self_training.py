"""Gradual self-training (Kumar, Ma and Liang 2020)."""

import logging
from collections.abc import Hashable

import tensorflow as tf

from classifier.config import methods as config
from classifier.config.timeline import Timeline
from classifier.data.batching.order import DataStage
from classifier.data.batching.pipeline import Batch
from classifier.data.examples import Examples, joined
from classifier.methods.base import Context, Method
from classifier.optim.hooks import Weights

log = logging.getLogger(__name__)


def in_stages(
    train: Examples, unlabelled: Examples, timeline: Timeline
) -> tuple[Examples, list[DataStage]]:
    """Both as one set for the pipeline, and which of its examples each stage takes."""
    first, *ends = timeline.stage_ends
    later = zip(unlabelled.members(), ends, strict=True)
    stages = [DataStage([len(train) + ids], end, is_labelled=False) for ids, end in later]
    both = joined({"train_dataset": train, "unlabelled_dataset": unlabelled})
    return both, [DataStage(train.members(), first), *stages]


class SelfTraining(Method):
    """Has a frozen copy of the model label each batch of the unlabelled stages."""

    def __init__(self, options: config.SelfTraining, context: Context) -> None:
        self.options, self.context = options, context
        self.milestones = context.timeline.stage_ends
        self.teacher = context.another_network()
        self.is_teaching = False

    def variables(self) -> Weights:
        return {f"teacher/{name}": weight for name, weight in self.teacher.weights.items()}

    def begin(self, step: int) -> None:
        """The teacher has the weights that would be evaluated now."""
        weights = {**self.context.network.weights, **self.context.copies.get("average", {})}
        for name, weight in self.teacher.weights.items():
            weight.assign(weights[name].numpy())

    def after_step(self, step: int) -> None:
        if step in self.milestones[:-1]:
            self.begin(step)

    def may_be_best(self, step: int) -> bool:
        return step > self.milestones[-2]

    def enter_phase(self, step: int) -> Hashable:
        if step in self.milestones:
            stage, end = next((n, end) for n, end in enumerate(self.milestones) if end > step)
            log.info(
                f"Unlabelled stage {stage} of {len(self.milestones) - 1}, to step {end:,}. "
                "Training accuracy is against the teacher."
            )
        self.is_teaching = step >= self.milestones[0]
        return self.is_teaching

    def prepare_batch(self, batch: Batch) -> Batch:
        if not self.is_teaching:
            return batch
        images = self.context.preprocessing.normalize(batch["images"])
        logits, temperature = self.teacher.infer(images), self.options.temperature
        labels, targets, confidence = self.context.task.objective.pseudo_labels(logits, temperature)
        is_kept = self._is_confident(confidence)
        return batch | {"labels": labels, "targets": tf.where(is_kept[:, None], targets, 0.0)}

    def _is_confident(self, own: tf.Tensor) -> tf.Tensor:
        """By rank in the global batch. Of two that tie, the earlier is the less confident."""
        size, replicas, replica = own.shape[0], self.context.replicas, 0
        everyone = own
        if replicas > 1:
            context = tf.distribute.get_replica_context()
            replica = context.replica_id_in_sync_group
            everyone = context.all_reduce("SUM", tf.one_hot(replica, replicas)[:, None] * own)
            everyone = tf.reshape(everyone, [-1])
        is_earlier = tf.range(size * replicas) < (replica * size + tf.range(size))[:, None]
        is_below = (everyone < own[:, None]) | ((everyone == own[:, None]) & is_earlier)
        ranks = tf.reduce_sum(tf.cast(is_below, tf.int32), axis=1)
        return ranks >= round(self.options.drop_least_confident * size * replicas)
