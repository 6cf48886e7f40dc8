"""The one train step, the same under every strategy."""

from typing import Any

import tensorflow as tf
import tf_keras

from classifier.data.batching.pipeline import Batch
from classifier.methods.base import Microbatch
from classifier.models import replay
from classifier.models.network import Network
from classifier.optim.hooks import Gradients
from classifier.planning.plan import Plan
from classifier.runtime import private
from classifier.runtime.devices import gpu
from classifier.runtime.randomness import step_key
from classifier.training.state import TrainState

# A microbatch adds to three things: the gradients, the metrics, and the statistics' change.
Totals = tuple[Gradients, tf.Tensor, list[tf.Tensor]]


class Learner(tf_keras.Model):
    """Has the train step. `fit` is called on it, and users' callbacks get it as `self.model`."""

    steps_per_execution: Any

    def __init__(self, network: Network, plan: Plan, precision: str, device: str) -> None:
        super().__init__(name="learner", dtype="float32")
        replay.make_replayable(network.model)
        self.network, self.plan = network, plan
        self.keras_model = network.model  # so that Keras tracks it, and callbacks see its weights
        self.state = TrainState(network, plan, precision)
        self.is_for_gpu = device == "GPU"
        if self.is_for_gpu and plan.config.runtime.deterministic:
            gpu.unfuse(layer for layer in network.batch_norms if not layer.trainable)
        self.is_backbone_frozen = False  # for now: under `freeze_epochs`
        self.phase: object = None
        self.steps_per_loop = 1
        self.built = True

    def prepare_for(self, step: int) -> bool:
        """Called before each execution. True where the step's graph changes, and is traced anew."""
        is_frozen = step < self.plan.timeline.steps(self.plan.config.model.finetune.freeze_epochs)
        if is_frozen != self.is_backbone_frozen:
            self.is_backbone_frozen = is_frozen
            trained = {id(weight) for weight in self.state.trainable.values()}
            for layer in self.network.batch_norms:
                if any(id(weight) in trained for weight in layer.weights):
                    layer.trainable = not is_frozen
        phase = repr([is_frozen, *(method.enter_phase(step) for method in self.state.methods)])
        if is_new := phase != self.phase:
            self.phase = phase
            # Keras leaves the loop out of a function that is made while an execution is one step.
            length = self.steps_per_execution.numpy()
            self.steps_per_execution = self.steps_per_loop
            self.make_train_function(force=True)
            self.steps_per_execution = length
        return is_new

    def weights_in_training(self) -> dict[str, tf.Variable]:
        names = self.network.head if self.is_backbone_frozen else self.state.weights
        return {name: weight for name, weight in self.state.trainable.items() if name in names}

    def call(self, images: tf.Tensor, training: bool = False) -> tf.Tensor:
        """Pixels from 0 to 255, at the training size, to logits."""
        logits = self.keras_model(self.plan.preprocessing.normalize(images), training=training)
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
        return self._count(sums / self.plan.spec.global_batch)

    def _targets(self, batch: Batch) -> tf.Tensor:
        targets = self.plan.task.objective.targets(batch["labels"])
        if "own_shares" not in batch:
            return targets
        others = self.plan.task.objective.targets(batch["other_labels"])
        return others + batch["own_shares"][:, None] * (targets - others)

    def _replica_totals(self, batch: Batch, before: list[tf.Tensor]) -> Totals:
        """Each microbatch is treated as a replica would treat it."""
        count = self.plan.accumulation_steps
        size = self.plan.microbatch_size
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

        def add_microbatch(index: tf.Tensor, totals: Totals) -> tuple[tf.Tensor, Totals]:
            for statistic, old in zip(self.state.statistics, before, strict=True):
                statistic.assign(old)
            return index + 1, tf.nest.map_structure(tf.add, totals, totals_of(index))

        if count == 1:
            return totals_of(0)
        zeros = (
            {name: tf.zeros(w.shape) for name, w in self.weights_in_training().items()},
            tf.zeros(len(self.state.metrics)),
            [tf.zeros(statistic.shape) for statistic in before],
        )
        return tf.while_loop(
            lambda i, _: i < count, add_microbatch, (0, zeros), parallel_iterations=1
        )[1]

    def _gradients(self, microbatch: Batch) -> tuple[Gradients, tf.Tensor]:
        """This microbatch's share of the global batch's gradient, and its metrics' sums."""
        state, config, task = self.state, self.plan.config, self.plan.task
        keys = tf.bitcast(microbatch["keys"], tf.uint32)
        this = Microbatch(microbatch, step_key(config.seed, state.step))
        with tf.GradientTape() as tape, replay.keyed(keys, this.step_key):
            logits = self._logits(microbatch)
            losses = task.objective.loss(logits, microbatch["targets"])
            # Stacked, because a chain of additions is summed in another order in each process.
            terms = [tf.cast(tf.reduce_sum(loss), tf.float32) for loss in self.keras_model.losses]
            penalty = tf.reduce_sum(tf.stack(terms)) if terms else 0.0
            for method in state.methods:
                losses = method.losses(losses, this._replace(logits=logits))
            loss = tf.reduce_sum(losses + penalty)
            scale = state.loss_scale.scale if state.loss_scale else 1.0
            objective = loss * (scale / self.plan.spec.global_batch)
        weights = self.weights_in_training()
        gradients = private.gradients(tape, objective, weights)
        if not tf.executing_eagerly():
            state.traced_graph = tf.compat.v1.get_default_graph()
            if config.runtime.enable_xla and config.runtime.deterministic and self.is_for_gpu:
                gpu.spare_from_xla(state.traced_graph)
        dense = {
            name: tf.zeros(weights[name].shape) if found is None else tf.convert_to_tensor(found)
            for name, found in gradients.items()
        }
        return dense, tf.stack(
            [loss, *map(tf.reduce_sum, task.objective.measure(logits, microbatch["labels"]))]
        )

    def _logits(self, microbatch: Batch) -> tf.Tensor:
        if "images" in microbatch:
            return self.call(microbatch["images"], training=True)
        return tf.cast(self.network.halves[1](microbatch["features"], training=True), tf.float32)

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
        shown = self.plan.config.logged_metrics
        return {name: sums[i] / sums[-1] for i, name in enumerate(state.metrics) if name in shown}
