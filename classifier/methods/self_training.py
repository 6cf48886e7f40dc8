"""Implements gradual self-training (Kumar, Ma and Liang 2020)."""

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


def make_self_training_stages(
    train: Examples, unlabelled: Examples, timeline: Timeline
) -> tuple[Examples, list[DataStage]]:
    """Joins labelled and unlabelled examples, and returns them with the stages that sample them.

    The first stage takes the labelled examples. Each later stage takes one unlabelled environment.
    """
    labelled_end, *unlabelled_ends = timeline.stage_ends
    stages = [DataStage(train.members(), labelled_end)]
    for ids, end in zip(unlabelled.members(), unlabelled_ends, strict=True):
        stages.append(DataStage([len(train) + ids], end, is_labelled=False))
    both = joined({"train_dataset": train, "unlabelled_dataset": unlabelled})
    return both, stages


class SelfTraining(Method):
    """Pseudo-labels the batches of each unlabelled stage with a frozen copy of the model."""

    def __init__(self, options: config.SelfTraining, context: Context) -> None:
        self.options = options
        self.context = context
        self.milestones = context.timeline.stage_ends
        self.teacher = context.another_network()
        self.is_teaching = False

    def variables(self) -> Weights:
        return {f"teacher/{name}": weight for name, weight in self.teacher.weights.items()}

    def begin(self, step: int) -> None:
        """Copies the model's weights, or their moving averages if there are any, to the teacher."""
        weights = {**self.context.network.weights, **self.context.copies.get("average", {})}
        for name, weight in self.teacher.weights.items():
            weight.assign(weights[name].numpy())

    def after_step(self, step: int) -> None:
        if step in self.milestones[:-1]:
            self.begin(step)

    def may_be_best(self, step: int) -> bool:
        """Tells whether `step` is in the last stage, which the best checkpoint must come from."""
        return step > self.milestones[-2]

    def enter_phase(self, step: int) -> Hashable:
        if step in self.milestones:
            stage, end = next(
                (index, end) for index, end in enumerate(self.milestones) if end > step
            )
            log.info(
                f"Unlabelled stage {stage} of {len(self.milestones) - 1} runs to step {end:,}. "
                "Training accuracy is now measured against the teacher's pseudo-labels."
            )
        self.is_teaching = step >= self.milestones[0]
        return self.is_teaching

    def prepare_batch(self, batch: Batch) -> Batch:
        """Pseudo-labels an unlabelled batch, and zeroes the least confident examples' targets."""
        if not self.is_teaching:
            return batch
        images = self.context.preprocessing.normalize(batch["images"])
        labels, targets, confidence = self.context.task.objective.pseudo_labels(
            self.teacher.infer(images), self.options.temperature
        )
        is_kept = self._is_confident(confidence)
        return batch | {"labels": labels, "targets": tf.where(is_kept[:, None], targets, 0.0)}

    def _is_confident(self, confidence: tf.Tensor) -> tf.Tensor:
        """Tells which of this replica's examples are not among the global batch's least confident.

        Of two examples with equal confidence, the earlier one counts as the less confident.
        """
        size = confidence.shape[0]
        replicas = self.context.replicas
        replica = 0
        global_confidence = confidence
        if replicas > 1:
            # Each replica fills in its own row, so the sum over replicas gathers all the rows.
            context = tf.distribute.get_replica_context()
            replica = context.replica_id_in_sync_group
            rows = context.all_reduce("SUM", tf.one_hot(replica, replicas)[:, None] * confidence)
            global_confidence = tf.reshape(rows, [-1])
        is_earlier = tf.range(size * replicas) < (replica * size + tf.range(size))[:, None]
        is_lower = global_confidence < confidence[:, None]
        is_tied = global_confidence == confidence[:, None]
        ranks = tf.reduce_sum(tf.cast(is_lower | (is_tied & is_earlier), tf.int32), axis=1)
        return ranks >= round(self.options.drop_least_confident * size * replicas)
