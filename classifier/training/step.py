"""The one train step, the same under every strategy."""

import tensorflow as tf
import tf_keras

from classifier.data.pipeline import Batch
from classifier.methods.base import Pass
from classifier.models import parts, replay
from classifier.models.factory import batch_norms
from classifier.optim.hooks import Gradients
from classifier.runtime.randomness import step_key
from classifier.training import scores
from classifier.training.plan import Plan
from classifier.training.state import METRICS, Variables, logged_metrics

# One part of a batch adds to three things: the gradients, the metrics, and the statistics' change.
Totals = tuple[Gradients, tf.Tensor, list[tf.Tensor]]


class Learner(tf_keras.Model):
    """What `fit` is called on, and what users' callbacks get as `self.model`."""

    def __init__(self, network: tf_keras.Model, plan: Plan, precision: str) -> None:
        super().__init__(name="learner", dtype="float32")
        replay.make_replayable(network)
        self.network = network
        self.plan = plan
        self.state = Variables(network, plan, precision)
        self.is_backbone_frozen = False  # for now: under `freeze_epochs`
        self.phase: object = None
        self.built = True

    def prepare_for(self, step: int) -> None:
        """Called before each execution. Where the step's graph has to change, it is traced anew."""
        is_frozen = step < self.plan.timeline.steps(self.plan.config.model.finetune.freeze_epochs)
        if is_frozen != self.is_backbone_frozen:
            self.is_backbone_frozen = is_frozen
            trained = {id(weight) for weight in self.state.trainable.values()}
            for layer in batch_norms(self.network):
                if any(id(weight) in trained for weight in layer.weights):
                    layer.trainable = not is_frozen
        phase = repr([is_frozen, *(method.enter_phase(step) for method in self.state.methods)])
        if phase != self.phase:
            self.phase = phase
            self.make_train_function(force=True)

    def weights_in_training(self) -> dict[str, tf.Variable]:
        names = self.state.head if self.is_backbone_frozen else self.state.weights
        return {name: weight for name, weight in self.state.trainable.items() if name in names}

    def call(self, images: tf.Tensor, training: bool = False) -> tf.Tensor:
        """Pixels from 0 to 255, at the training size, to logits."""
        logits = self.network(self.plan.preprocessing.normalize(images), training=training)
        return tf.cast(logits, tf.float32)

    def train_step(self, batch: Batch) -> dict[str, tf.Tensor]:
        with tf.control_dependencies([batch["labels"]]):  # if the input fails, nothing changes
            return self._step(batch)

    def _step(self, batch: Batch) -> dict[str, tf.Tensor]:
        state, shares = self.state, self.plan.replicas * self.plan.accumulation_steps
        batch = batch | {"targets": self._targets(batch)}
        for method in state.methods:
            batch = method.prepare_batch(batch)
        before = [tf.identity(statistic) for statistic in state.statistics]
        totals = self._replica_totals(batch, before)
        if self.plan.replicas > 1:
            totals = tf.distribute.get_replica_context().all_reduce("SUM", totals)
        gradients, sums, changes = totals
        if shares > 1:
            for statistic, old, change in zip(state.statistics, before, changes, strict=True):
                statistic.assign(old + change / shares)
        if state.loss_scale:
            self._update_unless_overflowed(gradients)
        else:
            self._update(gradients)
        return self._count(sums / self.plan.record.global_batch)

    def _targets(self, batch: Batch) -> tf.Tensor:
        classes = len(self.plan.record.class_names)
        targets = tf.one_hot(batch["labels"], classes)
        if "own_shares" not in batch:
            return targets
        others = tf.one_hot(batch["other_labels"], classes)
        return others + batch["own_shares"][:, None] * (targets - others)

    def _replica_totals(self, batch: Batch, before: list[tf.Tensor]) -> Totals:
        """Each part of an accumulated batch is treated as a replica would treat it."""
        count = self.plan.accumulation_steps
        size = self.plan.part_size
        pieces = {name: tf.reshape(v, [count, size, *v.shape[1:]]) for name, v in batch.items()}

        def totals_of(index: tf.Tensor | int) -> Totals:
            gradients, sums = self._gradients(
                {name: piece[index] for name, piece in pieces.items()}
            )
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
            {name: tf.zeros(w.shape) for name, w in self.weights_in_training().items()},
            tf.zeros(len(METRICS)),
            [tf.zeros(statistic.shape) for statistic in before],
        )
        return tf.while_loop(lambda i, _: i < count, add_part, (0, zeros), parallel_iterations=1)[1]

    def _gradients(self, part: Batch) -> tuple[Gradients, tf.Tensor]:
        """This part's share of the global batch's gradient, and its metrics' sums."""
        state, config, labels = self.state, self.plan.config, part["labels"]
        keys = tf.bitcast(part["keys"], tf.uint32)
        this = Pass(part, step_key(config.seed, state.step), self._cross_entropy)
        with tf.GradientTape() as tape, replay.keyed(keys, this.step_key):
            logits = self._logits(part)
            losses = self._cross_entropy(logits, part["targets"])
            # Stacked, because a chain of additions is summed in another order in each process.
            terms = [tf.cast(tf.reduce_sum(loss), tf.float32) for loss in self.network.losses]
            penalty = tf.reduce_sum(tf.stack(terms)) if terms else 0.0
            for method in state.methods:
                losses = method.losses(losses, this)
            loss = tf.reduce_sum(losses + penalty)
            scale = state.loss_scale.scale if state.loss_scale else 1.0
            objective = loss * (scale / self.plan.record.global_batch)
        weights = self.weights_in_training()
        gradients = tape.gradient(objective, weights)
        if not tf.executing_eagerly():
            state.traced_graph = tf.compat.v1.get_default_graph()
        dense = {
            name: tf.zeros(weights[name].shape) if found is None else tf.convert_to_tensor(found)
            for name, found in gradients.items()
        }
        return dense, tf.stack([loss, *map(tf.reduce_sum, scores.hits(logits, labels))])

    def _logits(self, part: Batch) -> tf.Tensor:
        if "images" in part:
            return self.call(part["images"], training=True)
        with tf.init_scope():
            halves = parts.split(self.network)
        assert halves
        return tf.cast(halves[1](part["features"], training=True), tf.float32)

    def _cross_entropy(self, logits: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        weights, loss = self.plan.class_weights, self.plan.config.model.loss
        targets = targets * tf.constant(weights) if weights else targets
        return scores.cross_entropy(logits, targets, loss.label_smoothing)

    def _update(self, gradients: Gradients) -> None:
        state = self.state
        for hook in state.hooks:
            gradients = hook.before_update(gradients)
        state.optimizer.apply(gradients)
        for hook in state.hooks:
            hook.after_update(state.optimizer.updates)

    def _update_unless_overflowed(self, scaled: Gradients) -> None:
        loss_scale = self.state.loss_scale
        assert loss_scale
        gradients = {name: gradient / loss_scale.scale for name, gradient in scaled.items()}
        is_finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(g)) for g in gradients.values()])
        tf.cond(is_finite, lambda: self._update(gradients), lambda: None)
        loss_scale.adjust(is_finite)

    def _count(self, means: tf.Tensor) -> dict[str, tf.Tensor]:
        """Ends the step. Returns the epoch's running means, as Keras does."""
        state, step = self.state, tf.identity(self.state.step)
        periods = {
            "line": self.plan.log_steps,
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
