"""Defines the train step, which is the same under every distribution strategy."""

from typing import Any, NamedTuple

import tensorflow as tf
import tf_keras

from classifier.data.batching.pipeline import Batch
from classifier.errors import UserError
from classifier.methods.base import Microbatch
from classifier.models import replay
from classifier.models.network import Network
from classifier.optim.hooks import Gradients
from classifier.planning.plan import Plan
from classifier.runtime import private
from classifier.runtime.devices import gpu
from classifier.runtime.randomness import step_key
from classifier.training.state import TrainState


class StepTotals(NamedTuple):
    """Holds the quantities that are summed over a step's microbatches and replicas."""

    gradients: Gradients
    metric_sums: tf.Tensor  # over examples, in the order of `TrainState.metrics`
    statistic_changes: list[tf.Tensor]  # of batch norm's moving means and variances


class Learner(tf_keras.Model):
    """Wraps a network in a Keras model with a custom train step.

    `fit` is called on this model, and the user's callbacks get it as `self.model`.
    """

    steps_per_execution: Any

    def __init__(self, network: Network, plan: Plan, precision: str, device: str) -> None:
        super().__init__(name="learner", dtype="float32")
        replay.make_replayable(network.model)
        self.network = network
        self.plan = plan
        # Keras tracks the model through this attribute, so that callbacks see its weights.
        self.keras_model = network.model
        self.state = TrainState(network, plan, precision)
        self.is_for_gpu = device == "GPU"
        if self.is_for_gpu and plan.config.runtime.deterministic:
            gpu.unfuse(layer for layer in network.batch_norms if not layer.trainable)
        self.is_backbone_frozen = False  # true only during `model.finetune.freeze_epochs`
        self.phase: object = None  # what the current train function was traced for
        self.steps_per_loop = 1
        self.last_step = plan.config.train.last_step  # `auto` may set this while the run trains.
        self.built = True

    def prepare_for(self, step: int) -> bool:
        """Sets the model up for the execution that starts at `step`.

        Returns True if the train function has to be traced again, because the backbone has been
        unfrozen or a training method has entered a new phase. The first call returns True too.
        """
        is_frozen = step < self.plan.timeline.steps(self.plan.config.model.finetune.freeze_epochs)
        if is_frozen != self.is_backbone_frozen:
            self.is_backbone_frozen = is_frozen
            trainable_ids = {id(weight) for weight in self.state.trainable.values()}
            for layer in self.network.batch_norms:
                if any(id(weight) in trainable_ids for weight in layer.weights):
                    layer.trainable = not is_frozen
        phase = repr([is_frozen, *(method.enter_phase(step) for method in self.state.methods)])
        if phase == self.phase:
            return False
        self.phase = phase
        # If `steps_per_execution` is 1 when Keras makes the train function, the function has no
        # loop, and can never make several steps. So it is made at the full length.
        execution_steps = self.steps_per_execution.numpy()
        self.steps_per_execution = self.steps_per_loop
        self.make_train_function(force=True)
        self.steps_per_execution = execution_steps
        return True

    def weights_in_training(self) -> dict[str, tf.Variable]:
        """Returns the weights that get gradients now: only the head's during `freeze_epochs`."""
        names = self.network.head if self.is_backbone_frozen else self.state.weights
        return {name: weight for name, weight in self.state.trainable.items() if name in names}

    def call(self, images: tf.Tensor, training: bool = False) -> tf.Tensor:
        """Returns float32 logits for images at the training size, with pixels from 0 to 255."""
        logits = self.keras_model(self.plan.preprocessing.normalize(images), training=training)
        return tf.cast(logits, tf.float32)

    def save(self, filepath: Any, *arguments: Any, **options: Any) -> None:
        if str(filepath).endswith((".keras", ".h5")):
            raise UserError(
                f"{filepath}: a callback cannot save this model in a form that Keras could load. "
                "Remove that call, and use the run's checkpoints or its export."
            )
        super().save(filepath, *arguments, **options)

    def train_step(self, batch: Batch) -> dict[str, tf.Tensor]:
        # Every operation waits for the batch, so a failure of the input changes no variable.
        with tf.control_dependencies([batch["labels"]]):
            return self._step(batch)

    def _step(self, batch: Batch) -> dict[str, tf.Tensor]:
        state = self.state
        microbatch_count = self.plan.replicas * self.plan.accumulation_steps
        batch = batch | {"targets": self._targets(batch)}
        for method in state.methods:
            batch = method.prepare_batch(batch)
        old_statistics = [tf.identity(statistic) for statistic in state.statistics]
        totals = self._replica_totals(batch, old_statistics)
        if self.plan.replicas > 1:
            totals = tf.distribute.get_replica_context().all_reduce("SUM", totals)
        gradients, metric_sums, changes = totals
        if microbatch_count > 1:
            for statistic, old, change in zip(
                state.statistics, old_statistics, changes, strict=True
            ):
                statistic.assign(old + change / microbatch_count)
        if state.loss_scale:
            self._update_unless_overflowed(gradients)
        else:
            self._update(gradients)
        return self._end_step(metric_sums / self.plan.spec.global_batch)

    def _targets(self, batch: Batch) -> tf.Tensor:
        """Returns the loss's targets, blended between two labels under mixup or CutMix."""
        targets = self.plan.task.objective.targets(batch["labels"])
        if "own_shares" not in batch:
            return targets
        other_targets = self.plan.task.objective.targets(batch["other_labels"])
        return other_targets + batch["own_shares"][:, None] * (targets - other_targets)

    def _replica_totals(self, batch: Batch, old_statistics: list[tf.Tensor]) -> StepTotals:
        """Splits this replica's batch into microbatches, and sums their totals.

        Each microbatch starts from `old_statistics`, as it would on a replica of its own, so that
        gradient accumulation gives the same result as more replicas.
        """
        count = self.plan.accumulation_steps
        size = self.plan.microbatch_size
        microbatches = {
            name: tf.reshape(values, [count, size, *values.shape[1:]])
            for name, values in batch.items()
        }

        def totals_of(index: tf.Tensor | int) -> StepTotals:
            microbatch = {name: values[index] for name, values in microbatches.items()}
            gradients, metric_sums = self._gradients(microbatch)
            changes = [
                statistic - old
                for statistic, old in zip(self.state.statistics, old_statistics, strict=True)
            ]
            return StepTotals(gradients, metric_sums, changes)

        def add_microbatch(index: tf.Tensor, totals: StepTotals) -> tuple[tf.Tensor, StepTotals]:
            for statistic, old in zip(self.state.statistics, old_statistics, strict=True):
                statistic.assign(old)
            return index + 1, tf.nest.map_structure(tf.add, totals, totals_of(index))

        if count == 1:
            return totals_of(0)
        zeros = StepTotals(
            {name: tf.zeros(weight.shape) for name, weight in self.weights_in_training().items()},
            tf.zeros(len(self.state.metrics)),
            [tf.zeros(statistic.shape) for statistic in old_statistics],
        )
        _, totals = tf.while_loop(
            lambda index, _: index < count, add_microbatch, (0, zeros), parallel_iterations=1
        )
        return totals

    def _gradients(self, batch: Batch) -> tuple[Gradients, tf.Tensor]:
        """Returns a microbatch's share of the global batch's gradient, and its metrics' sums."""
        state = self.state
        config = self.plan.config
        task = self.plan.task
        example_keys = tf.bitcast(batch["keys"], tf.uint32)
        microbatch = Microbatch(batch, step_key(config.seed, state.step))
        with tf.GradientTape() as tape, replay.keyed(example_keys, microbatch.step_key):
            logits = self._logits(batch)
            losses = task.objective.loss(logits, batch["targets"])
            # The terms are stacked, because each process would sum a chain of additions in a
            # different order.
            terms = [tf.cast(tf.reduce_sum(loss), tf.float32) for loss in self.keras_model.losses]
            penalty = tf.reduce_sum(tf.stack(terms)) if terms else 0.0
            for method in state.methods:
                losses = method.losses(losses, microbatch._replace(logits=logits))
            loss = tf.reduce_sum(losses + penalty)
            scale = state.loss_scale.scale if state.loss_scale else 1.0
            objective = loss * (scale / self.plan.spec.global_batch)
        weights = self.weights_in_training()
        gradients = private.gradients(tape, objective, weights)
        if not tf.executing_eagerly():
            state.traced_graph = tf.compat.v1.get_default_graph()
            if config.runtime.enable_xla and config.runtime.deterministic and self.is_for_gpu:
                gpu.exclude_nondeterministic_from_xla(state.traced_graph)
        dense_gradients = {
            name: (
                tf.zeros(weights[name].shape)
                if gradient is None
                else tf.convert_to_tensor(gradient)
            )
            for name, gradient in gradients.items()
        }
        metrics = task.objective.measure(logits, batch["labels"])
        return dense_gradients, tf.stack([loss, *map(tf.reduce_sum, metrics)])

    def _logits(self, batch: Batch) -> tf.Tensor:
        """Runs the whole model on images, or only the head on a frozen backbone's features."""
        if "images" in batch:
            return self.call(batch["images"], training=True)
        return self.network.logits_of_features(batch["features"], training=True)

    def _update(self, gradients: Gradients) -> None:
        state = self.state
        for hook in state.hooks:
            gradients = hook.before_update(gradients)
        state.optimizer.apply(gradients)
        for hook in state.hooks:
            hook.after_update(state.optimizer.updates)

    def _update_unless_overflowed(self, scaled_gradients: Gradients) -> None:
        """Unscales float16 gradients, applies them if they are finite, and adjusts the scale."""
        loss_scale = self.state.loss_scale
        assert loss_scale
        gradients = {name: scaled / loss_scale.scale for name, scaled in scaled_gradients.items()}
        is_finite = tf.reduce_all(
            [tf.reduce_all(tf.math.is_finite(gradient)) for gradient in gradients.values()]
        )
        tf.cond(is_finite, lambda: self._update(gradients), lambda: None)
        loss_scale.adjust(is_finite)

    def _end_step(self, step_means: tf.Tensor) -> dict[str, tf.Tensor]:
        """Adds the step's metrics to the running sums, notes divergence, and counts the step.

        Returns the epoch's running means, as Keras's own train step does.
        """
        state = self.state
        step = tf.identity(state.step)
        periods = {"line": self.plan.log_steps, "epoch": self.plan.timeline.steps_per_epoch}
        sums = {}
        for span, period in periods.items():
            earlier_sums = tf.where(step % period == 0, 0.0, state.sums[span])
            sums[span] = earlier_sums + tf.concat([step_means, [1.0]], 0)
            state.sums[span].assign(sums[span])
        diverges = (tf.identity(state.diverged_at) == 0) & ~tf.math.is_finite(step_means[0])
        state.diverged_at.assign(tf.where(diverges, step + 1, state.diverged_at))
        state.step.assign(step + 1)
        epoch_sums = sums["epoch"]
        return {
            name: epoch_sums[index] / epoch_sums[-1]
            for index, name in enumerate(state.metrics)
            if name in self.plan.config.logged_metrics
        }
