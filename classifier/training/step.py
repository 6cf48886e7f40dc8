"""The one train step, the same under every strategy."""

from typing import Any

import tensorflow as tf
import tf_keras

from classifier.data.pipeline import Batch
from classifier.models import replay
from classifier.runtime.randomness import step_key
from classifier.training import scores
from classifier.training.plan import Plan
from classifier.training.state import METRICS, Variables, logged_metrics

# One part of a batch adds to three things: the gradients, the metrics, and the statistics' change.
Totals = tuple[list[tf.Tensor], tf.Tensor, list[tf.Tensor]]


class Learner(tf_keras.Model):
    """What `fit` is called on, and what users' callbacks get as `self.model`."""

    def __init__(self, network: tf_keras.Model, plan: Plan, precision: str) -> None:
        super().__init__(name="learner", dtype="float32")
        replay.make_replayable(network)
        self.network = network
        self.plan = plan
        self.state = Variables(network, plan, precision)
        self.built = True

    def call(self, images: tf.Tensor, training: bool = False) -> tf.Tensor:
        """Pixels from 0 to 255, at the training size, to logits."""
        logits = self.network(self.plan.preprocessing.normalize(images), training=training)
        return tf.cast(logits, tf.float32)

    def train_step(self, batch: Batch) -> dict[str, tf.Tensor]:
        with tf.control_dependencies([batch["labels"]]):  # if the input fails, nothing changes
            return self._step(batch)

    def _step(self, batch: Batch) -> dict[str, tf.Tensor]:
        state, parts = self.state, self.plan.replicas * self.plan.accumulation_steps
        before = [tf.identity(statistic) for statistic in state.statistics]
        totals = self._replica_totals(batch, before)
        if self.plan.replicas > 1:
            totals = tf.distribute.get_replica_context().all_reduce("SUM", totals)
        gradients, sums, changes = totals
        if parts > 1:
            for statistic, old, change in zip(state.statistics, before, changes, strict=True):
                statistic.assign(old + change / parts)
        if state.loss_scale:
            self._update_unless_overflowed(gradients)
        else:
            self._update(gradients)
        return self._count(sums / self.plan.record.global_batch)

    def _replica_totals(self, batch: Batch, before: list[tf.Tensor]) -> Totals:
        """Each part of an accumulated batch is treated as a replica would treat it."""
        count = self.plan.accumulation_steps
        size = self.plan.record.global_batch // self.plan.replicas // count
        parts = {name: tf.reshape(v, [count, size, *v.shape[1:]]) for name, v in batch.items()}

        def totals_of(index: tf.Tensor | int) -> Totals:
            gradients, sums = self._gradients({name: part[index] for name, part in parts.items()})
            return (
                gradients,
                sums,
                [s - old for s, old in zip(self.state.statistics, before, strict=True)],
            )

        def add_part(index: tf.Tensor, totals: Totals) -> tuple[tf.Tensor, Totals]:
            for statistic, old in zip(self.state.statistics, before, strict=True):
                statistic.assign(old)
            return index + 1, tf.nest.map_structure(tf.add, totals, totals_of(index))

        if count == 1:
            return totals_of(0)
        zeros = (
            [tf.zeros(weight.shape) for weight in self.state.trainable.values()],
            tf.zeros(len(METRICS)),
            [tf.zeros(statistic.shape) for statistic in before],
        )
        return tf.while_loop(lambda i, _: i < count, add_part, (0, zeros), parallel_iterations=1)[1]

    def _gradients(self, part: Batch) -> tuple[list[tf.Tensor], tf.Tensor]:
        """This part's share of the global batch's gradient, and its metrics' sums."""
        state, config, labels = self.state, self.plan.config, part["labels"]
        keys = tf.bitcast(part["keys"], tf.uint32)
        with tf.GradientTape() as tape, replay.keyed(keys, step_key(config.seed, state.step)):
            logits = self.call(part["images"], training=True)
            losses = self._cross_entropy(logits, labels)
            if "own_shares" in part:
                others = self._cross_entropy(logits, part["other_labels"])
                losses = others + part["own_shares"] * (losses - others)
            penalty = sum(tf.cast(tf.reduce_sum(loss), tf.float32) for loss in self.network.losses)
            loss = tf.reduce_sum(losses + penalty)
            scale = state.loss_scale.scale if state.loss_scale else 1.0
            objective = loss * (scale / self.plan.record.global_batch)
        weights = list(state.trainable.values())
        gradients = tape.gradient(objective, weights)
        if not tf.executing_eagerly():
            state.traced_graph = tf.compat.v1.get_default_graph()
        dense = [
            tf.zeros(weight.shape) if gradient is None else tf.convert_to_tensor(gradient)
            for gradient, weight in zip(gradients, weights, strict=True)
        ]
        return dense, tf.stack([loss, *map(tf.reduce_sum, scores.hits(logits, labels))])

    def _cross_entropy(self, logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        losses = scores.cross_entropy(logits, labels, self.plan.config.model.loss.label_smoothing)
        weights = self.plan.class_weights
        return losses * tf.gather(weights, labels) if weights else losses

    def _update(self, gradients: list[tf.Tensor]) -> None:
        state = self.state
        for hook in state.hooks:
            gradients = hook.before_update(gradients)
        pairs = zip(gradients, state.trainable.values(), strict=True)
        state.optimizer.apply_gradients(pairs, skip_gradients_aggregation=True)
        for hook in state.hooks:
            hook.after_update(state.optimizer.iterations)

    def _update_unless_overflowed(self, scaled: list[tf.Tensor]) -> None:
        loss_scale = self.state.loss_scale
        assert loss_scale
        gradients = [gradient / loss_scale.scale for gradient in scaled]
        is_finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(g)) for g in gradients])

        # The optimizer synchronises the replicas, which only a branch taken for all can contain.
        def branch(strategy: tf.distribute.Strategy, is_finite: Any, gradients: Any) -> None:
            def update() -> None:
                strategy.extended.call_for_each_replica(self._update, args=(gradients,))

            tf.cond(strategy.experimental_local_results(is_finite)[0], update, lambda: None)

        tf.distribute.get_replica_context().merge_call(branch, args=(is_finite, gradients))
        loss_scale.adjust(is_finite)

    def _count(self, means: tf.Tensor) -> dict[str, tf.Tensor]:
        """Ends the step. Returns the epoch's running means, as Keras does."""
        state, step = self.state, tf.identity(self.state.step)
        periods = {
            "line": self.plan.config.train.time_history.log_steps,
            "epoch": self.plan.timeline.steps_per_epoch,
        }
        for span, period in periods.items():
            sums = tf.where(step % period == 0, 0.0, state.sums[span]) + tf.concat(
                [means, [1.0]], 0
            )
            state.sums[span].assign(sums)
        diverges = (tf.identity(state.diverged_at) == 0) & ~tf.math.is_finite(means[0])
        state.diverged_at.assign(tf.where(diverges, step + 1, state.diverged_at))
        state.step.assign(step + 1)
        shown = logged_metrics(self.plan.config)
        return {name: sums[i] / sums[-1] for i, name in enumerate(METRICS) if name in shown}
